"""Discrete search: an MRF over whole-voxel displacements, with data costs at salient nodes only.

After Anitha and Veluchamy (2013); ``docs/elastic.md`` lists the departures.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..core.parallel import map_in_threads, split_range
from ..images.grid import Grid
from ..images.smoothing import smooth_array
from ..transforms.displacement_field import DisplacementField, build_control_grid
from .cost_terms import FeatureDifferenceCost
from .mrf import compute_beliefs, select_best_labels

# Dimensionless unless a unit is given. Tuned on the elastic_pairs benchmark.
NODE_SPACING_VOXELS = 3
SALIENT_NODE_FRACTION = 0.5  # The other nodes have no data cost and follow their neighbours.
PROPAGATION_ITERATION_COUNT = 1  # A second iteration changes no benchmark score.
PAIRWISE_WEIGHT = 1.0
PAIRWISE_STRAIN_SCALE = 0.2  # Rounds off the total variation near zero strain, so that labels do not tie.
MIN_EDGE_WEIGHT = 0.35  # Across a large step in saliency.
SALIENCY_STEP_SCALE = 0.15  # Step in saliency at which an edge's weight is halfway to MIN_EDGE_WEIGHT.
DISPLACEMENT_PENALTY = 0.02  # Per voxel. Among equal matches, the nearest wins.
BLOCK_RADIUS = 0.4  # Node spacings.
MAX_RADIUS_FRACTION_BY_DIMENSION = {2: 1 / 8, 3: 1 / 12}  # Of the image's length along an axis.
LABEL_SMOOTHING_SIGMA = 0.5  # Node spacings.
MAX_COST_COUNT = 1_000_000  # Labels times nodes, per layer. Limits time and memory; nodes are spread out to meet it.
CHUNK_VOXEL_COUNT = 300_000  # Voxels per task. Affects speed only.


@dataclass(frozen=True, eq=False)
class DiscreteSearchResult:
    """The solved MRF.

    Attributes
    ----------
    control_grid : Grid
        The MRF's nodes.
    label_displacements : list of ndarray
        For each axis, the displacement in mm of each value of that label component.
    beliefs : ndarray, shape (*label_shape, layer_count, *control_grid.shape)
        Min-marginal energies.
    """

    control_grid: Grid
    label_displacements: list[np.ndarray]
    beliefs: np.ndarray

    def extract_best_field(self) -> DisplacementField:
        """Return the lightly smoothed displacements of the best labels, to compose with the searched field."""
        dimension = self.control_grid.dimension
        labels = select_best_labels(self.beliefs, dimension)
        vectors = np.stack([values[label] for values, label in zip(self.label_displacements, labels, strict=True)])
        return DisplacementField(smooth_array(vectors, [LABEL_SMOOTHING_SIGMA] * dimension), self.control_grid)


def compute_saliency_edge_weights(saliency: np.ndarray) -> np.ndarray:
    """Weight the edge from each node to the next along each axis: 1 for equal saliency, less across a boundary.

    ``saliency`` has the shape ``(layer_count, *grid_shape)``, and the result has one more leading axis.
    """
    steps = np.stack(
        [np.diff(saliency, axis=axis, append=saliency.take([-1], axis)) for axis in range(1, saliency.ndim)]
    )
    return MIN_EDGE_WEIGHT + (1 - MIN_EDGE_WEIGHT) / (1 + (steps / SALIENCY_STEP_SCALE) ** 2)


def search_displacements(
    cost: FeatureDifferenceCost, field: DisplacementField, saliency: np.ndarray, search_radius: int, smoothness: float
) -> DiscreteSearchResult:
    """Evaluate every whole-voxel displacement that could be composed with ``field``.

    Parameters
    ----------
    cost : FeatureDifferenceCost
        The features to compare.
    field : DisplacementField
        The current estimate.
    saliency : ndarray, shape (layer_count, *cost.grid.shape)
        Saliency of the fixed stack, from 0 to 1.
    search_radius : int
        Largest displacement along each axis, in units of the finest spacing of ``cost.grid``.
    smoothness : float
        Factor on the pairwise cost.
    """
    grid, voxel_size = cost.grid, float(cost.grid.spacing.min())
    max_radii = np.ceil(np.array(grid.shape) * MAX_RADIUS_FRACTION_BY_DIMENSION[grid.dimension] - 1e-9)
    radii = np.minimum(np.ceil(search_radius * voxel_size / grid.spacing - 0.25), max_radii).astype(int)
    label_displacements = [
        np.arange(-radius, radius + 1, dtype=np.float32) * np.float32(spacing)
        for radius, spacing in zip(radii, grid.spacing, strict=True)
    ]
    affordable_spacing = (grid.size * np.prod(2 * radii + 1) / MAX_COST_COUNT) ** (1 / grid.dimension)
    control_grid = build_control_grid(grid, max(NODE_SPACING_VOXELS, affordable_spacing) * voxel_size)
    node_field, node_saliency = field.resample_to(control_grid), cost.pool_to_nodes(saliency, control_grid)
    node_weights = node_field.compute_overlap_weights(grid, cost.moving_weights)
    if cost.fixed_weights is not None:
        node_weights *= cost.pool_to_nodes(cost.fixed_weights, control_grid)
    scores = (node_saliency * node_weights).reshape(len(node_saliency), -1)
    salient_nodes = np.flatnonzero(scores > np.quantile(scores, 1 - SALIENT_NODE_FRACTION, axis=1, keepdims=True))
    unary_costs = _compute_block_costs(cost, field, control_grid, salient_nodes, radii) * node_weights
    for axis, displacements in enumerate(label_displacements):
        penalties = DISPLACEMENT_PENALTY / voxel_size * np.abs(displacements)
        unary_costs += penalties.reshape(-1, *[1] * (unary_costs.ndim - 1 - axis))
    edge_weights = compute_saliency_edge_weights(node_saliency) * np.float32(PAIRWISE_WEIGHT * smoothness)
    beliefs = compute_beliefs(
        unary_costs, _compute_pairwise_costs(node_field, label_displacements, edge_weights), PROPAGATION_ITERATION_COUNT
    )
    return DiscreteSearchResult(control_grid, label_displacements, beliefs)


def _compute_pairwise_costs(
    field: DisplacementField, label_displacements: list[np.ndarray], edge_weights: np.ndarray
) -> list[list[np.ndarray]]:
    """Compute the total variation of ``field`` plus the labels, in the layout that `compute_beliefs` takes."""
    costs: list[list[np.ndarray]] = []
    for axis, node_spacing in enumerate(field.control_grid.spacing.tolist()):
        weights = np.delete(edge_weights[axis], -1, 1 + axis)
        costs.append([])
        for displacements, differences in zip(label_displacements, np.diff(field.vectors, axis=2 + axis), strict=True):
            label_differences = (displacements - displacements[:, None])[(..., *[None] * weights.ndim)]
            strains = (label_differences + differences) / node_spacing
            costs[axis].append(weights * np.sqrt(strains**2 + PAIRWISE_STRAIN_SCALE**2))
    return costs


def _compute_block_costs(
    cost: FeatureDifferenceCost, field: DisplacementField, control_grid: Grid, nodes: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Compute each label's mean squared difference over a block at the flat indices ``nodes``, and 0 elsewhere."""
    grid, layer_count = cost.grid, cost.fixed.shape[1]
    voxels_per_node = control_grid.spacing / grid.spacing
    block_radii = np.maximum(1, np.rint(BLOCK_RADIUS * voxels_per_node)).astype(int)
    block_shape, label_shape = tuple(2 * block_radii + 1), tuple(2 * radii + 1)

    def build_windows(values: np.ndarray, margins: np.ndarray) -> np.ndarray:
        padded = np.pad(values, [(0, 0), (0, 0), *zip(margins, margins, strict=True)], "reflect")
        return sliding_window_view(padded, tuple(2 * margins + 1), tuple(range(2, 2 + grid.dimension)))

    fixed_windows = build_windows(cost.fixed, block_radii)
    moving_windows = build_windows(field.warp_stack(cost.moving, grid), block_radii + radii)
    layers, *node_indices = np.unravel_index(nodes, (layer_count, *control_grid.shape))
    voxel_indices = [
        np.rint(index * step).astype(int) for index, step in zip(node_indices, voxels_per_node, strict=True)
    ]
    costs = np.zeros((*label_shape, layer_count * control_grid.size), np.float32)
    label_axes, block_axes = "ijk"[: grid.dimension], "xyz"[: grid.dimension]

    def process_chunk(chunk: slice) -> None:
        selection: tuple[Any, ...] = (slice(None), layers[chunk], *(indices[chunk] for indices in voxel_indices))
        # With the node axis last, every product below runs over contiguous memory.
        blocks, neighbourhoods = (
            np.ascontiguousarray(np.moveaxis(windows[selection], 1, -1)) for windows in (fixed_windows, moving_windows)
        )
        shifted = sliding_window_view(neighbourhoods, block_shape, tuple(range(1, 1 + grid.dimension)))
        cross_products = np.einsum(f"c{label_axes}n{block_axes},c{block_axes}n->{label_axes}n", shifted, blocks)
        energies = np.einsum("c...,c...->...", neighbourhoods, neighbourhoods)
        for axis, width in enumerate(block_shape):
            energies = sliding_window_view(energies, width, axis).sum(axis=-1)
        # The fixed block's energy is the same for every label, so it is omitted.
        block_costs = (energies - 2 * cross_products) / np.float32(np.prod(block_shape))
        costs[..., nodes[chunk]] = block_costs - block_costs.min(axis=tuple(range(grid.dimension)))

    if nodes.size:
        chunk_size = max(64, CHUNK_VOXEL_COUNT // int(np.prod(2 * (block_radii + radii) + 1)))
        map_in_threads(process_chunk, split_range(nodes.size, chunk_size))
    return costs.reshape(*label_shape, layer_count, *control_grid.shape)
