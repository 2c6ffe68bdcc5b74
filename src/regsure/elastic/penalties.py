"""Prior knowledge about a deformation: corresponding landmarks, and regions that move rigidly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..images.grid import Grid
from ..images.interpolation import interpolate, interpolate_nearest
from ..transforms.displacement_field import DisplacementField
from ..transforms.inversion import invert_field
from ..transforms.matrices import find_nearest_rotation
from .cost_terms import Linearisation

# Chosen so that a landmark is met to about half a voxel, even against the image data, without a spike in the field.
LANDMARK_WEIGHT = 10.0  # Per squared node spacing, at smoothness 1.
LANDMARK_SIGMA = 1.5  # Node spacings.


@dataclass(frozen=True, eq=False)
class LandmarkCost:
    """The squared distance between each mapped fixed landmark and its moving landmark.

    Each landmark's residual acts on the nodes around it under a Gaussian, so it shifts them without straining them.

    Attributes
    ----------
    fixed_points, moving_points : ndarray, shape (dimension, n)
        Stack coordinates, in mm.
    layers : ndarray of int, shape (n,)
        The layer of each pair.
    weight : float
        Factor on ``LANDMARK_WEIGHT``.
    """

    fixed_points: np.ndarray
    moving_points: np.ndarray
    layers: np.ndarray
    weight: float = 1.0

    def append_reverse(self, layer_count: int) -> LandmarkCost:
        """Add each pair in the opposite direction, for a field whose second ``layer_count`` layers are the reverse."""
        return LandmarkCost(
            np.hstack([self.fixed_points, self.moving_points]),
            np.hstack([self.moving_points, self.fixed_points]),
            np.concatenate([self.layers, self.layers + layer_count]),
            self.weight,
        )

    def linearise_cost(self, field: DisplacementField) -> Linearisation:
        """Sum the Gaussian-weighted residuals at each node."""
        grid = field.control_grid
        descent_direction, node_weights = np.zeros_like(field.vectors), np.zeros_like(field.vectors[0])
        axes = "ijk"[: grid.dimension]
        operands = ",".join(f"n{axis}" for axis in axes)
        for layer in np.unique(self.layers):
            is_in_layer = self.layers == layer
            fixed_points, moving_points = self.fixed_points[:, is_in_layer], self.moving_points[:, is_in_layer]
            indices = grid.compute_indices(fixed_points)
            residuals = moving_points - fixed_points - interpolate(field.vectors[:, layer], indices)
            kernels = [
                np.exp(-0.5 * ((np.arange(length) - index[:, None]) / LANDMARK_SIGMA) ** 2)
                for index, length in zip(indices, grid.shape, strict=True)
            ]
            channels = np.vstack([residuals, np.ones(residuals.shape[1])])
            sums = np.einsum(f"cn,{operands}->c{axes}", channels, *kernels, optimize=("greedy", 1 << 26))
            descent_direction[:, layer], node_weights[layer] = sums[:-1], sums[-1]
        scale = np.float32(LANDMARK_WEIGHT * self.weight / grid.spacing.min() ** 2)
        hessian = np.multiply.outer(np.eye(grid.dimension, dtype=np.float32), node_weights * scale)
        return Linearisation(descent_direction * scale, hessian)


class RigidityConstraint:
    """Projects a field onto those under which each connected region of a mask moves rigidly.

    Parameters
    ----------
    mask : ndarray of bool, shape (layer_count, *grid.shape)
        The rigid voxels of the fixed stack.
    grid : Grid
        Their grid, in stack coordinates.
    metric : ndarray, shape (dimension, dimension)
        Maps a stack vector to a vector of the length that it has in the moving image, after the linear stage.
    outer_field : DisplacementField, optional
        A field that is applied after the constrained one, and before the linear stage.
    """

    def __init__(
        self, mask: np.ndarray, grid: Grid, metric: np.ndarray, outer_field: DisplacementField | None = None
    ) -> None:
        from scipy import ndimage

        self._labels = np.stack([ndimage.label(layer, np.ones((3,) * grid.dimension))[0] for layer in mask])
        self._grid, self._metric = grid, metric
        self._outer_fields = None if outer_field is None else (outer_field, invert_field(outer_field))
        self._regions: dict[Grid, list[tuple[int, tuple[np.ndarray, ...]]]] = {}

    def project(self, field: DisplacementField, information: np.ndarray | None = None) -> DisplacementField:
        """Replace each region's displacements by their rigid fit. Layers beyond those of the mask are left free.

        ``information``, shaped like one component of ``field``, gives more weight to the nodes that the data determine.
        """
        grid, vectors = field.control_grid, field.vectors.copy()
        if grid not in self._regions:
            self._regions = {grid: self._find_region_nodes(grid)}
        for layer, nodes in self._regions[grid]:
            selection: tuple[Any, ...] = (slice(None), layer, *nodes)
            points = grid.compute_points(np.array(nodes, float))
            weights = np.ones(points.shape[1]) if information is None else information[layer][nodes] + 1e-12
            weights = (weights + weights.mean()) / (2 * weights.sum())
            targets = self._metric @ self._apply_outer(points + vectors[selection], layer, 0)
            offsets, target_centre = points - (points @ weights)[:, None], (targets @ weights)[:, None]
            rotation = find_nearest_rotation(((targets - target_centre) * weights) @ offsets.T)
            rigid_targets = np.linalg.solve(self._metric, rotation @ offsets + target_centre)
            vectors[selection] = self._apply_outer(rigid_targets, layer, 1) - points
        return DisplacementField(vectors, grid)

    def _apply_outer(self, points: np.ndarray, layer: int, direction: int) -> np.ndarray:
        """Map points through the outer field if ``direction`` is 0, or through its inverse if it is 1."""
        if self._outer_fields is None:
            return points
        field = self._outer_fields[direction]
        return points + interpolate(field.vectors[:, layer], field.control_grid.compute_indices(points))

    def _find_region_nodes(self, control_grid: Grid) -> list[tuple[int, tuple[np.ndarray, ...]]]:
        """List the layer and node indices of each region: the corners of the cells that hold its voxels."""
        from scipy import ndimage

        regions = []
        node_indices = self._grid.compute_indices(control_grid.compute_voxel_centres())
        window = 2 * np.rint(control_grid.spacing / self._grid.spacing).astype(int) + 1
        for layer, labels in enumerate(self._labels):
            # A node next to two regions belongs to the one that it lies in, if any.
            labels_at_nodes = interpolate_nearest(labels, node_indices)
            dilated_labels = interpolate_nearest(ndimage.maximum_filter(labels, window), node_indices)
            node_labels = np.where(labels_at_nodes > 0, labels_at_nodes, dilated_labels).reshape(control_grid.shape)
            regions += [(layer, nodes) for nodes in ndimage.value_indices(node_labels, ignore_value=0).values()]
        return regions
