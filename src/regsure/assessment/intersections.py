"""Intersections of one label across maps: sums of ``min(A, B)`` over voxels, for memberships A and B.

All results are in voxels. Unions need no pass of their own, because ``max(A, B) = A + B - min(A, B)``.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..labels.run_length import (
    RunLengthRegion,
    are_all_crisp,
    compute_union,
    iterate_membership_blocks,
    list_flat_indices,
)

MAX_PAIR_LOOP_MAP_COUNT = 24  # Up to this many maps, a loop over pairs is faster than sorting. It affects speed only.


def sum_intersections_by_map(regions: Sequence[RunLengthRegion]) -> np.ndarray:
    """Sum each map's intersections with all other maps, shape (map_count,), in time near linear in ``map_count``."""
    if are_all_crisp(regions):
        return _sum_crisp_intersections(regions)
    if len(regions) <= MAX_PAIR_LOOP_MAP_COUNT:
        return compute_pairwise_intersections(regions).sum(axis=1)
    total = np.zeros(len(regions))
    for _, memberships in iterate_membership_blocks(regions, compute_union(regions)):
        total += _sum_fuzzy_intersections(memberships)
    return total


def compute_pairwise_intersections(regions: Sequence[RunLengthRegion]) -> np.ndarray:
    """Compute the intersection of every two maps, shape (map_count, map_count), with zeros on the diagonal."""
    map_count, is_crisp = len(regions), are_all_crisp(regions)
    if is_crisp and map_count == 2:
        return np.fliplr(np.diag(_sum_crisp_intersections(regions)))
    upper_triangle = np.zeros((map_count, map_count))
    for _, memberships in iterate_membership_blocks(regions, compute_union(regions)):
        if is_crisp:
            upper_triangle += np.triu(memberships @ memberships.T, 1)
            continue
        for index in range(map_count - 1):
            upper_triangle[index, index + 1 :] += np.minimum(memberships[index], memberships[index + 1 :]).sum(axis=1)
    return upper_triangle + upper_triangle.T


def compute_mean_differences(regions: Sequence[RunLengthRegion]) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the voxels where regions may differ, and the mean over pairs of ``|A - B|`` there."""
    map_count = len(regions)
    pair_count = map_count * (map_count - 1) / 2
    if are_all_crisp(regions):
        edges = np.concatenate([region.edges[:] for region in regions])
        order = edges.argsort(kind="stable")
        edges, vote_counts = edges[order], np.cumsum(1 - 2 * (order[:-1] & 1))
        disputed = np.flatnonzero((vote_counts > 0) & (vote_counts < map_count))
        runs = np.column_stack([edges[disputed], edges[disputed + 1]])
        differences = (vote_counts * (map_count - vote_counts) / pair_count).astype(np.float32)[disputed]
        return list_flat_indices(runs.ravel()), differences.repeat(runs[:, 1] - runs[:, 0])
    union, blocks = compute_union(regions), []
    for _, memberships in iterate_membership_blocks(regions, union):
        # The k-th smallest membership is the minimum of its pairs with the map_count - 1 - k larger ones.
        summed_minima = np.einsum("m,mv->v", np.arange(map_count - 1.0, -1, -1), np.sort(memberships, axis=0))
        summed_differences = (map_count - 1) * memberships.sum(axis=0) - 2 * summed_minima
        blocks.append((summed_differences / pair_count).astype(np.float32))
    return list_flat_indices(union.edges[:]), np.concatenate(blocks)


def _sum_crisp_intersections(regions: Sequence[RunLengthRegion]) -> np.ndarray:
    edges_by_map = [region.edges[:] for region in regions]
    edges = np.concatenate(edges_by_map)
    if len(regions) == 2:
        # The merged edges of two regions are the edges of their symmetric difference.
        edges.sort(kind="stable")
        difference_volume = (edges[1::2] - edges[::2]).sum()
        return np.full(2, (regions[0].volume + regions[1].volume - difference_volume) / 2)
    # A sweep over all edges. Each sort key holds the flat index, then the map index, then a bit that marks a stop.
    keys = edges.astype(np.int64) << 32
    keys += np.repeat(2 * np.arange(len(regions)), [map_edges.size for map_edges in edges_by_map])
    keys[1::2] += 1
    keys.sort()
    signs = 1 - 2 * (keys & 1)
    other_map_counts = np.cumsum(signs[:-1]) - 1
    cumulative_overlap = np.append(0, np.cumsum(other_map_counts * np.diff(keys >> 32)))
    return np.bincount((keys & 0xFFFFFFFF) >> 1, -signs * cumulative_overlap, len(regions))


def _sum_fuzzy_intersections(memberships: np.ndarray) -> np.ndarray:
    """Sum the minima of each map with all others, for float64 ``memberships`` (map_count, voxel_count)."""
    map_count = len(memberships)
    index_mask = (1 << map_count.bit_length()) - 1
    # The map index replaces the last bits of the mantissa, because a sort is much faster than an argsort.
    keys = np.bitwise_and(memberships.view(np.int64).T, ~index_mask, order="C")
    keys |= np.arange(map_count)
    keys.sort(axis=1)
    map_indices = keys & index_mask
    keys -= map_indices
    ascending = keys.view(np.float64)
    # A map's minimum with a smaller membership is that membership, and with a larger one its own.
    summed_minima = np.cumsum(ascending, axis=1) + ascending * (map_count - 2 - np.arange(map_count))
    return np.bincount(map_indices.ravel(), summed_minima.ravel(), map_count)
