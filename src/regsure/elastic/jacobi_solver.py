"""The linear system of one Gauss-Newton step: a Hessian block per node plus a weighted graph Laplacian."""

from __future__ import annotations

import math

import numpy as np

from ..core.parallel import map_in_threads, split_range
from ..images.grid import Grid
from ..transforms.displacement_field import compute_cofactor

CHUNK_NODE_COUNT = 1 << 17  # Nodes per task. Affects speed only.
MAX_CHEBYSHEV_DEGREE = 12  # Caps the assumed spectral radius at 0.988, so that long runs still converge quickly.


class GridLaplacian:
    """The weighted Laplacian of a stack of control grids.

    Nodes are flattened, and along each axis edge ``n`` joins node ``n`` to its successor. *Padded* arrays have a
    margin of zeros at both ends of their last axis, so that the neighbours of a slice of nodes are also a slice.

    Parameters
    ----------
    control_grid : Grid
        The nodes of one layer.
    layer_count : int
        Number of layers, which are not connected to each other.
    edge_scales : ndarray, shape (dimension, layer_count, *control_grid.shape), optional
        Factor that `compute_edge_weights` applies to each edge.
    """

    def __init__(self, control_grid: Grid, layer_count: int, edge_scales: np.ndarray | None = None) -> None:
        self.dimension, self.node_count = control_grid.dimension, layer_count * control_grid.size
        self._strides = [math.prod(control_grid.shape[axis + 1 :]) for axis in range(self.dimension)]
        self._margin = self._strides[0]
        self._chunks = split_range(self.node_count, CHUNK_NODE_COUNT)
        weights = np.ones((self.dimension, layer_count, *control_grid.shape), np.float32)
        for axis, node_spacing in enumerate(control_grid.spacing):
            weights[axis] /= node_spacing**2
            np.moveaxis(weights[axis], 1 + axis, 0)[-1] = 0  # The last node of each line has no successor.
        self._unit_weights = self.pad_values(weights)
        self._scaled_weights = self._unit_weights if edge_scales is None else self.pad_values(weights * edge_scales)

    def pad_values(self, values: np.ndarray | None = None) -> np.ndarray:
        """Flatten and pad ``values`` of shape ``(channel_count, ...)``. The default is a field of zeros."""
        channel_count = self.dimension if values is None else len(values)
        padded = np.zeros((channel_count, self.node_count + 2 * self._margin), np.float32)
        if values is not None:
            padded[:, self._margin : -self._margin] = values.reshape(channel_count, -1)
        return padded

    def compute_squared_strain(self, padded_vectors: np.ndarray) -> np.ndarray:
        """Compute the squared Frobenius norm of the displacement gradient at each node, shape ``(node_count,)``."""
        edge_strains, node_strains = self.pad_values(), np.zeros(self.node_count, np.float32)

        def process_chunk(chunk: slice) -> None:
            for axis, stride in enumerate(self._strides):
                difference = self._get_view(padded_vectors, chunk, stride) - self._get_view(padded_vectors, chunk)
                np.multiply(
                    np.einsum("in,in->n", difference, difference),
                    self._get_view(self._unit_weights[axis], chunk),
                    out=self._get_view(edge_strains[axis], chunk),
                )

        map_in_threads(process_chunk, self._chunks)
        all_nodes = slice(0, self.node_count)
        for axis, stride in enumerate(self._strides):
            node_strains += self._get_view(edge_strains[axis], all_nodes)
            node_strains += self._get_view(edge_strains[axis], all_nodes, -stride)
        return 0.5 * node_strains

    def compute_edge_weights(self, node_weights: np.ndarray) -> np.ndarray:
        """Compute padded edge weights from the mean of ``node_weights`` at the two ends of each edge."""
        halves, edge_weights = self.pad_values(0.5 * node_weights[None])[0], self.pad_values()
        all_nodes = slice(0, self.node_count)
        for axis, stride in enumerate(self._strides):
            ends = self._get_view(halves, all_nodes), self._get_view(halves, all_nodes, stride)
            np.add(*ends, out=self._get_view(edge_weights[axis], all_nodes))
        edge_weights *= self._scaled_weights
        return edge_weights

    def solve_step(
        self,
        hessian: np.ndarray,
        descent_direction: np.ndarray,
        edge_weights: np.ndarray,
        update_weight: float,
        padded_vectors: np.ndarray,
        sweep_count: int,
    ) -> np.ndarray:
        """Approximate the step ``s`` that minimises ``s'Hs - 2 f's + w |∇(u + s)|² + v |∇s|²``.

        The method is block Jacobi iteration with Chebyshev acceleration. It needs no inner products over the nodes,
        so the layers stay independent.

        Parameters
        ----------
        hessian : ndarray, shape (dimension, dimension, ...)
            ``H``, a symmetric block per node.
        descent_direction : ndarray, shape (dimension, ...)
            ``f``, per node.
        edge_weights : ndarray
            ``w``, from `compute_edge_weights`.
        update_weight : float
            ``v``, the regularisation weight of the step itself.
        padded_vectors : ndarray
            ``u``, the current displacements in mm, from `pad_values`.
        sweep_count : int
            Number of Jacobi iterations.

        Returns
        -------
        ndarray, shape (dimension, node_count)
            The step, in mm.
        """
        dimension = self.dimension
        total_weights = edge_weights + np.float32(update_weight) * self._unit_weights
        hessian, descent_direction = hessian.reshape(dimension, dimension, -1), descent_direction.reshape(dimension, -1)
        inverse_blocks, right_side = np.empty_like(hessian), np.empty_like(descent_direction)
        current, previous = self.pad_values(), self.pad_values()

        def initialise_chunk(chunk: slice) -> None:
            diagonal_term = self._compute_degrees(edge_weights, chunk) * self._get_view(padded_vectors, chunk)
            right_side[:, chunk] = descent_direction[:, chunk] - diagonal_term
            self._add_neighbours(right_side[:, chunk], edge_weights, padded_vectors, chunk)
            # Blocks are divided by the degree before inversion, which keeps their determinants at 1 or more.
            inverse_degrees = 1 / self._compute_degrees(total_weights, chunk)
            blocks, inverses = hessian[:, :, chunk] * inverse_degrees, inverse_blocks[:, :, chunk]
            for axis in range(dimension):
                blocks[axis, axis] += 1
            for row in range(dimension):
                for column in range(row + 1):
                    inverses[row, column] = inverses[column, row] = compute_cofactor(blocks, row, column)
            inverses *= inverse_degrees / np.maximum(np.einsum("in,in->n", blocks[0], inverses[0]), 1)
            np.einsum("ijn,jn->in", inverses, right_side[:, chunk], out=self._get_view(current, chunk))

        def sweep_chunk(chunk: slice) -> None:
            total = right_side[:, chunk].copy()
            self._add_neighbours(total, total_weights, current, chunk)
            iterate = self._get_view(previous, chunk)
            update = np.einsum("ijn,jn->in", inverse_blocks[:, :, chunk], total)
            update -= iterate
            update *= relaxation_factor
            iterate += update

        map_in_threads(initialise_chunk, self._chunks)
        spectral_radius, relaxation_factor = 1 - 2 / (min(sweep_count, MAX_CHEBYSHEV_DEGREE) + 1) ** 2, 2.0
        for _ in range(sweep_count - 1):
            relaxation_factor = 1 / (1 - spectral_radius**2 * relaxation_factor / 4)
            map_in_threads(sweep_chunk, self._chunks)
            current, previous = previous, current
        return current[:, self._margin : -self._margin]

    def _get_view(self, padded: np.ndarray, chunk: slice, offset: int = 0) -> np.ndarray:
        return padded[..., self._margin + chunk.start + offset : self._margin + chunk.stop + offset]

    def _add_neighbours(
        self, total: np.ndarray, edge_weights: np.ndarray, padded_vectors: np.ndarray, chunk: slice
    ) -> None:
        """Add the edge-weighted sum of each node's neighbours to ``total``."""
        buffer = np.empty_like(total)
        start, stop = self._margin + chunk.start, self._margin + chunk.stop
        for weights, stride in zip(edge_weights, self._strides, strict=True):
            total += np.multiply(weights[start:stop], padded_vectors[:, start + stride : stop + stride], out=buffer)
            predecessors = slice(start - stride, stop - stride)
            total += np.multiply(weights[predecessors], padded_vectors[:, predecessors], out=buffer)

    def _compute_degrees(self, edge_weights: np.ndarray, chunk: slice) -> np.ndarray:
        """Sum the weights of the edges at each node."""
        degrees = self._get_view(edge_weights, chunk).sum(axis=0)
        for weights, stride in zip(edge_weights, self._strides, strict=True):
            degrees += self._get_view(weights, chunk, -stride)
        return degrees
