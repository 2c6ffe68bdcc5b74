"""Min-sum belief propagation for a Markov random field (MRF) on a grid.

Messages are passed in sweeps along each axis, one plane of nodes at a time, which is exact on a chain. A label is a
tuple of components and the pairwise cost is a sum over them, so a message needs one small minimum per component.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def compute_beliefs(
    unary_costs: np.ndarray, pairwise_costs: Sequence[Sequence[np.ndarray]], iteration_count: int = 2
) -> np.ndarray:
    """Estimate the min-marginal energy of each label at each node.

    Parameters
    ----------
    unary_costs : ndarray, shape (*label_shape, layer_count, *grid_shape)
        Data cost of each label at each node.
    pairwise_costs : nested sequence of ndarray
        ``pairwise_costs[axis][component][i, j, layer, *edge]`` is the cost of value ``i`` of that label component at
        a node and value ``j`` at the next node along ``axis``.
    iteration_count : int
        Number of forward and backward sweeps along every axis.

    Returns
    -------
    ndarray, shaped like ``unary_costs``
        The beliefs, shifted so that each node's minimum is 0.
    """
    component_count = len(pairwise_costs[0])
    axes = [axis for axis in range(len(pairwise_costs)) if unary_costs.shape[component_count + 1 + axis] > 1]
    beliefs = unary_costs.astype(np.float32)
    edge_costs = {axis: [_split_into_planes(cost, 3 + axis, 2) for cost in pairwise_costs[axis]] for axis in axes}
    messages: dict[int, np.ndarray] = {}
    for _ in range(iteration_count):
        for axis in axes:
            array_axis = component_count + 1 + axis
            transposed_shape = np.moveaxis(beliefs, array_axis, 0).shape
            planes = _split_into_planes(beliefs, array_axis, component_count)
            forward, backward = messages.setdefault(axis, np.zeros((2, *planes.shape), np.float32))
            planes -= forward
            planes -= backward
            for index in range(len(planes) - 1):
                costs = [cost[index] for cost in edge_costs[axis]]
                forward[index + 1] = _compute_message(planes[index] + forward[index], costs)
            for index in range(len(planes) - 1, 0, -1):
                costs = [cost[index - 1].swapaxes(0, 1) for cost in edge_costs[axis]]
                backward[index - 1] = _compute_message(planes[index] + backward[index], costs)
            planes += forward
            planes += backward
            beliefs = np.moveaxis(planes.reshape(transposed_shape), 0, array_axis)
    return beliefs - beliefs.min(axis=tuple(range(component_count)))


def select_best_labels(beliefs: np.ndarray, component_count: int) -> np.ndarray:
    """Return each node's label of lowest energy, as indices ``(component_count, layer_count, *grid_shape)``."""
    flat_labels = beliefs.reshape(-1, *beliefs.shape[component_count:]).argmin(axis=0)
    return np.stack(np.unravel_index(flat_labels, beliefs.shape[:component_count]))


def _split_into_planes(array: np.ndarray, plane_axis: int, label_axis_count: int) -> np.ndarray:
    """Rearrange to ``(plane_count, *label_shape, nodes_per_plane)``, so that every step reads contiguous memory."""
    planes = np.ascontiguousarray(np.moveaxis(array, plane_axis, 0), np.float32)
    return planes.reshape(*planes.shape[: 1 + label_axis_count], -1)


def _compute_message(energies: np.ndarray, component_costs: list[np.ndarray]) -> np.ndarray:
    """Minimise ``energies + pairwise cost`` over the sender's label, one component at a time."""
    shape, node_count, outer_size = energies.shape, energies.shape[-1], 1
    for cost in component_costs:
        energies = (energies.reshape(outer_size, len(cost), 1, -1, node_count) + cost[:, :, None]).min(axis=1)
        outer_size *= len(cost)
    energies = energies.reshape(-1, node_count)
    energies -= energies.min(axis=0)
    return energies.reshape(shape)
