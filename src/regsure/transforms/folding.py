"""Detection and removal of folds in a displacement field.

A cell is folded if the Jacobian determinant at one of its corners is below ``MIN_JACOBIAN_DETERMINANT``.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..core.parallel import map_in_threads, split_range
from ..images.smoothing import smooth_array
from .displacement_field import MIN_JACOBIAN_DETERMINANT, DisplacementField, broadcast_per_axis, compute_determinant

# These affect only the run time and how local the repair is: the loop ends when no fold is left. Origin unknown.
MAX_LOCAL_ITERATIONS = 60
DILATION_INTERVAL = 4  # Iterations between relaxations that include the neighbours of the folded cells' nodes.
RELAXATION_FACTOR = 0.6  # Fraction of the distance to the neighbours' mean that a node moves per iteration.
GLOBAL_SIGMA, GLOBAL_SCALE = 0.6, 0.98  # Nodes; dimensionless. Applied to the whole field if local relaxation fails.
CHUNK_CELL_COUNT = 1 << 16  # Cells per task. Affects speed only.


def remove_folds(field: DisplacementField) -> DisplacementField:
    """Relax the nodes of folded cells toward the mean of their neighbours until no fold is left.

    A field without folds is returned as it is.
    """
    grid = field.control_grid
    strides = np.array([math.prod(grid.shape[axis + 1 :]) for axis in range(grid.dimension)])
    corner_offsets = np.array(list(itertools.product((0, 1), repeat=grid.dimension))) @ strides
    # A cell is identified by the flat index of its first corner.
    is_cell = np.tile(np.pad(np.ones(np.array(grid.shape) - 1, bool), (0, 1)).ravel(), field.layer_count)
    while True:
        positions = field.compute_target_indices(grid).reshape(grid.dimension, -1)
        folded_cells = _find_folded_cells(positions, corner_offsets, is_cell)
        if not folded_cells.size:
            return field
        displacements = (field.vectors * broadcast_per_axis(1 / grid.spacing)).reshape(grid.dimension, -1)
        for iteration in range(1, MAX_LOCAL_ITERATIONS + 1):
            nodes = np.unique(folded_cells[:, None] + corner_offsets)
            if iteration % DILATION_INTERVAL == 0:
                nodes = np.unique(_find_neighbours(nodes, grid.shape, strides))
            neighbour_mean = displacements[:, _find_neighbours(nodes, grid.shape, strides)].mean(axis=1)
            update = RELAXATION_FACTOR * (neighbour_mean - displacements[:, nodes])
            displacements[:, nodes] += update
            positions[:, nodes] += update
            cells = np.unique((nodes[:, None] - corner_offsets).clip(0))
            cells = cells[is_cell[cells]]
            folded_cells = cells[_detect_folds([positions.take(cells + offset, 1) for offset in corner_offsets])]
            if not folded_cells.size:
                break
        vectors = displacements.reshape(field.vectors.shape) * broadcast_per_axis(grid.spacing)
        if not folded_cells.size:
            return DisplacementField(vectors, grid)
        field = DisplacementField(GLOBAL_SCALE * smooth_array(vectors, [GLOBAL_SIGMA] * grid.dimension), grid)


def _detect_folds(corners: list[np.ndarray]) -> np.ndarray:
    """Return whether each cell is folded, given its corner positions ``(dimension, cell_count)`` in binary order."""
    axis_bits = [1 << shift for shift in reversed(range(len(corners[0])))]
    edges = {
        (corner, bit): corners[corner | bit] - corners[corner]
        for corner in range(len(corners))
        for bit in axis_bits
        if not corner & bit
    }
    determinants = (
        compute_determinant([edges[corner & ~bit, bit] for bit in axis_bits]) for corner in range(len(corners))
    )
    minimum = next(determinants)
    for determinant in determinants:
        np.minimum(minimum, determinant, out=minimum)
    return minimum < MIN_JACOBIAN_DETERMINANT


def _find_folded_cells(positions: np.ndarray, corner_offsets: np.ndarray, is_cell: np.ndarray) -> np.ndarray:
    """Return the flat indices of all folded cells."""

    def search_chunk(chunk: slice) -> np.ndarray:
        corners = [positions[:, chunk.start + offset : chunk.stop + offset] for offset in corner_offsets]
        return chunk.start + np.flatnonzero(_detect_folds(corners) & is_cell[chunk])

    chunks = split_range(positions.shape[1] - corner_offsets[-1], CHUNK_CELL_COUNT)
    return np.concatenate(map_in_threads(search_chunk, chunks))


def _find_neighbours(nodes: np.ndarray, shape: tuple[int, ...], strides: np.ndarray) -> np.ndarray:
    """Return flat indices ``(2 * dimension, node_count)``. A border node replaces its own missing neighbour."""
    lengths, strides = np.array(shape)[:, None], strides[:, None]
    indices = nodes // strides % lengths
    return nodes + np.vstack([np.where(indices > 0, -strides, 0), np.where(indices < lengths - 1, strides, 0)])
