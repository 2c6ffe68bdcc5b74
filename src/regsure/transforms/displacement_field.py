"""Displacement fields on a control grid, in stack coordinates.

The deformable engine works on stacks of independent images of shape ``(layer_count, *grid.shape)``: one layer for
a pair, one per slice for a slab that is too thin for through-plane motion, one per frame for a series. Stack grids
are axis-aligned, with coordinates in mm in array order. A field has the shape
``(dimension, layer_count, *control_grid.shape)`` and maps ``x`` to ``x + field(x)``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..images.grid import Grid, build_homogeneous_matrix
from ..images.interpolation import interpolate_stack
from ..images.smoothing import SeparableFilter, apply_filter, build_filter, compute_gradient

# Volume ratio below which a cell counts as folded. A design limit: 25-fold compression is beyond any tissue.
MIN_JACOBIAN_DETERMINANT = 0.04
GRID_CACHE_SIZE = 32  # Pairs of grids. One pyramid level uses about six.


def build_axis_aligned_grid(shape: Sequence[int], spacing: np.ndarray) -> Grid:
    """Build a grid with its origin at zero and ``spacing`` (mm, array order) along the coordinate axes."""
    return Grid(tuple(shape), build_homogeneous_matrix(np.diag(spacing)))


def build_control_grid(grid: Grid, node_spacing: float) -> Grid:
    """Build a grid of nodes about ``node_spacing`` mm apart, from the first voxel of ``grid`` to the last.

    No axis is sampled more densely than in ``grid``.
    """
    last_index = np.array(grid.shape) - 1
    cell_counts = np.maximum(1, np.rint(last_index / np.maximum(1, node_spacing / grid.spacing)))
    return grid.regrid((cell_counts + 1).astype(int).tolist(), np.zeros(grid.dimension), last_index / cell_counts)


def resample_aligned(values: np.ndarray, source: Grid, target: Grid, sigma: float = 0.0) -> np.ndarray:
    """Resample ``values`` between two axis-aligned grids, with a Gaussian of ``sigma`` target voxels."""
    return apply_filter(values, _build_resampling_filter(source, target, sigma))


@functools.lru_cache(maxsize=GRID_CACHE_SIZE)
def _build_resampling_filter(source: Grid, target: Grid, sigma: float) -> SeparableFilter:
    start, step = _relate_grids(source, target)
    return build_filter(source.shape, (sigma * step).round(6), target.shape, start.round(6), step.round(9))


@functools.lru_cache(maxsize=GRID_CACHE_SIZE)
def _compute_node_indices(grid: Grid, control_grid: Grid) -> tuple[np.ndarray, ...]:
    """Return the continuous indices in ``grid`` of the nodes along each axis, shaped to broadcast against them."""
    axes = zip(control_grid.shape, *_relate_grids(grid, control_grid), strict=True)
    return np.ix_(*[(start + step * np.arange(length)).astype(np.float32) for length, start, step in axes])


def _relate_grids(source: Grid, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return ``start`` and ``step`` such that voxel ``i`` of ``target`` has the index ``start + step * i``."""
    offset = target.to_physical[:-1, -1] - source.to_physical[:-1, -1]
    return offset / source.spacing, target.spacing / source.spacing


def broadcast_per_axis(values: np.ndarray) -> np.ndarray:
    """Reshape one value per axis so that it broadcasts against a field's vectors."""
    return values.astype(np.float32).reshape(-1, *[1] * (len(values) + 1))


def compute_vector_lengths(vectors: np.ndarray) -> np.ndarray:
    """Compute the Euclidean norm over the first axis."""
    return np.sqrt(np.einsum("i...,i...->...", vectors, vectors))


def compute_determinant(matrices: Sequence[Sequence[np.ndarray]] | np.ndarray) -> np.ndarray:
    """Compute the determinants of 2 by 2 or 3 by 3 matrices whose entries ``matrices[row][column]`` are arrays."""
    if len(matrices) == 2:
        return matrices[0][0] * matrices[1][1] - matrices[0][1] * matrices[1][0]
    terms = (matrices[0][column] * compute_cofactor(matrices, 0, column) for column in range(3))
    return sum(terms, next(terms))


def compute_cofactor(matrices: Sequence[Sequence[np.ndarray]] | np.ndarray, row: int, column: int) -> np.ndarray:
    """Compute one signed cofactor of matrices that are laid out as for `compute_determinant`."""
    if len(matrices) == 2:
        minor = matrices[1 - row][1 - column]
        return minor if row == column else -minor
    upper, lower = matrices[(row + 1) % 3], matrices[(row + 2) % 3]
    left, right = (column + 1) % 3, (column + 2) % 3
    return upper[left] * lower[right] - upper[right] * lower[left]


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """Displacements at the nodes of a control grid, interpolated multilinearly between them.

    Attributes
    ----------
    vectors : ndarray, shape (dimension, layer_count, *control_grid.shape)
        Displacements in mm, float32, with components in array order.
    control_grid : Grid
        Node positions in stack coordinates.
    """

    vectors: np.ndarray
    control_grid: Grid

    @classmethod
    def create_identity(cls, control_grid: Grid, layer_count: int) -> DisplacementField:
        """Create a field of zero displacements."""
        return cls(np.zeros((control_grid.dimension, layer_count, *control_grid.shape), np.float32), control_grid)

    @property
    def layer_count(self) -> int:
        return int(self.vectors.shape[1])

    def resample_to(self, control_grid: Grid) -> DisplacementField:
        """Interpolate the field at the nodes of another control grid."""
        if control_grid is self.control_grid:
            return self
        return DisplacementField(resample_aligned(self.vectors, self.control_grid, control_grid), control_grid)

    def select_layers(self, layers: slice) -> DisplacementField:
        """Return a view of some layers."""
        return DisplacementField(self.vectors[:, layers], self.control_grid)

    def compute_target_indices(self, grid: Grid) -> np.ndarray:
        """Map each node through the field, and return the results as continuous indices of ``grid``."""
        indices = self.vectors * broadcast_per_axis(1 / grid.spacing)
        for axis, node_indices in enumerate(_compute_node_indices(grid, self.control_grid)):
            indices[axis] += node_indices
        return indices

    def warp_stack(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """Evaluate ``values(x + field(x))`` for a stack on ``grid``, which the control grid must cover."""
        return interpolate_stack(values, resample_aligned(self.compute_target_indices(grid), self.control_grid, grid))

    def compute_overlap_weights(self, grid: Grid, sample_weights: np.ndarray | None) -> np.ndarray:
        """Compute a weight from 0 to 1 per node: 0 if it maps outside ``grid`` or to zero ``sample_weights``."""
        indices = self.compute_target_indices(grid)
        if sample_weights is None:
            weights = np.ones(indices.shape[1:], np.float32)
        else:
            weights = interpolate_stack(sample_weights, indices) ** 2
        for axis_indices, length in zip(indices, grid.shape, strict=True):
            weights *= ((length + 1) / 2 - np.abs(axis_indices - (length - 1) / 2)).clip(0, 1)
        return weights

    def compose_with(self, inner_vectors: np.ndarray) -> DisplacementField:
        """Return the field that first displaces each node by ``inner_vectors`` (mm) and then applies this field."""
        indices = DisplacementField(inner_vectors, self.control_grid).compute_target_indices(self.control_grid)
        vectors = interpolate_stack(self.vectors, indices)
        vectors += inner_vectors
        return DisplacementField(vectors, self.control_grid)

    def compute_jacobian_determinant(self) -> np.ndarray:
        """Compute the local volume ratio at each node, by central differences."""
        indices = self.compute_target_indices(self.control_grid)
        return compute_determinant(compute_gradient(indices, self.control_grid.dimension))

    def taper_border(self) -> DisplacementField:
        """Extend the field with a margin in which it falls linearly to zero.

        ITK takes a field to be zero outside its grid, so an untapered field is discontinuous there.
        """
        margins = []
        for axis, node_spacing in enumerate(self.control_grid.spacing):
            face_displacements = np.abs(self.vectors.take([0, -1], 2 + axis))
            # The normal component must decay with a slope under 1, or it folds. Tangential components only shear.
            margins.append(
                2 + int((2 * face_displacements[axis].max() + 0.5 * face_displacements.max()) / node_spacing)
            )
        vectors = np.pad(self.vectors, [(0, 0), (0, 0), *zip(margins, margins, strict=True)], "edge")
        for axis, margin in enumerate(margins):
            indices = np.arange(vectors.shape[2 + axis], dtype=np.float32)
            ramp = (np.minimum(indices, indices[::-1]) / (margin - 1)).clip(0, 1)
            vectors *= ramp.reshape(-1, *[1] * (len(margins) - 1 - axis))
        return DisplacementField(vectors, self.control_grid.regrid(vectors.shape[2:], -np.array(margins), 1.0))
