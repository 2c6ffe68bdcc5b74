"""Overlap within a tolerance: each region is dilated by a ball before it is intersected with the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.parallel import split_range
from ..images.grid import Grid
from ..labels.run_length import (
    RunLengthRegion,
    are_all_crisp,
    compute_union,
    decode_region,
    get_box_start,
    iterate_membership_blocks,
    list_flat_indices,
)
from .distances import build_search_tree, compute_surface_points

CURVE_INTERVAL_COUNT = 40  # Enough for a smooth chart. A design choice.
MIN_CURVE_LENGTH_VOXELS = 8  # In units of the smallest spacing.
MAX_BALL_VOXEL_COUNT = 2_000_000  # Of the cube around the ball; it bounds the time for fuzzy labels.
DISTANCE_TOLERANCE = 1e-6  # Relative. A voxel at exactly the tolerance counts despite rounding.

# Block sizes of the fuzzy dilation. They affect speed and memory only.
MAX_GATHER_SIZE = 1 << 20
FIRST_OFFSET_BLOCK_SIZE = 6
MAX_OFFSET_BLOCK_SIZE = 256


@dataclass(frozen=True, repr=False)
class Tolerance:
    """The overlap within a tolerance.

    Attributes
    ----------
    mm : float
        The tolerance, in mm.
    tanimoto : float
        Tanimoto coefficient within that tolerance.
    level : float
        The Tanimoto coefficient that defines ``distance``.
    distance : float or None
        Overlap distance: the smallest tolerance, in mm, at which the Tanimoto reaches ``level``; ``None`` if none does.
    curve : tuple of (float, float)
        Tolerance in mm and Tanimoto, at evenly spaced tolerances.
    """

    mm: float
    tanimoto: float
    level: float
    distance: float | None
    curve: tuple[tuple[float, float], ...]

    def __repr__(self) -> str:
        distance = "not reached" if self.distance is None else f"{self.distance:.3g} mm"
        return f"Tolerance({self.mm:g} mm: tanimoto={self.tanimoto:.4f}; distance to {self.level:g}: {distance})"


class IntersectionGains(NamedTuple):
    """The increase, in voxels, of the intersection summed over pairs when the tolerance reaches each distance in mm."""

    distances: np.ndarray
    gains: np.ndarray


def compute_curve_length(tolerance: float, grid: Grid) -> float:
    """Compute the largest tolerance of the curve, in mm."""
    return max(2 * tolerance, MIN_CURVE_LENGTH_VOXELS * float(grid.spacing.min()))


def build_tolerance(
    gains: IntersectionGains, intersection: float, union: float, *, tolerance: float, level: float, curve_length: float
) -> Tolerance:
    """Accumulate ``gains`` onto the ``intersection`` at tolerance 0, and sample the resulting Tanimoto curve."""
    order = np.argsort(gains.distances, kind="stable")
    distances = np.append(0, gains.distances[order])
    tanimotos = np.minimum((intersection + np.append(0, np.cumsum(gains.gains[order]))) / union, 1)

    def sample_curve(tolerances: np.ndarray) -> list[float]:
        return tanimotos[np.searchsorted(distances, tolerances * (1 + DISTANCE_TOLERANCE), "right") - 1].tolist()

    curve_tolerances = np.linspace(0, curve_length, CURVE_INTERVAL_COUNT + 1)
    sufficient_distances = distances[tanimotos >= level - 1e-9]
    return Tolerance(
        mm=tolerance,
        tanimoto=sample_curve(np.array([tolerance]))[0],
        level=level,
        distance=float(sufficient_distances[0]) if sufficient_distances.size else None,
        curve=tuple(zip(curve_tolerances.tolist(), sample_curve(curve_tolerances), strict=True)),
    )


def compute_intersection_gains(regions: Sequence[RunLengthRegion], grid: Grid, max_radius: float) -> IntersectionGains:
    """Compute how the intersection of one label grows with the tolerance.

    With D the dilation, ``max(min(DA, B), min(A, DB))`` equals ``min(DA, B) + min(A, DB) - min(A, B)``, so each map is
    dilated once against all others. Fuzzy labels are dilated up to ``max_radius`` mm, and crisp ones without limit.
    """
    union, is_crisp = compute_union(regions), are_all_crisp(regions)
    flat_indices = list_flat_indices(union.edges[:])
    map_indices = [index for index, region in enumerate(regions) if region.volume]
    if is_crisp:
        trees = {index: build_search_tree(compute_surface_points(regions[index], grid)) for index in map_indices}
    else:
        offsets, offset_lengths = _compute_ball_offsets(grid, max_radius)
    partial_gains = []
    for block, memberships in iterate_membership_blocks(regions, union):
        indices = np.column_stack(np.unravel_index(flat_indices[block], grid.shape))
        for map_index in map_indices:
            if is_crisp:
                is_outside = memberships[map_index] == 0
                distances, _ = trees[map_index].query(indices[is_outside] * grid.spacing)
                partial_gains.append(_sum_gains_by_distance(distances, memberships[:, is_outside].sum(axis=0)))
            else:
                other_memberships = np.delete(memberships, map_index, axis=0)
                gains = _compute_dilation_gains(regions[map_index], other_memberships, indices, offsets, grid.shape)
                partial_gains.append(_sum_gains_by_distance(offset_lengths, gains))
    return _sum_gains_by_distance(*(np.concatenate(column) for column in zip(*partial_gains, strict=True)))


def _compute_ball_offsets(grid: Grid, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero offsets (n, dimension) within ``radius`` mm, shortest first, and their lengths in mm."""
    half_widths = np.floor(radius / grid.spacing + DISTANCE_TOLERANCE)
    half_widths = np.minimum(half_widths, np.array(grid.shape) - 1).astype(int)
    if math.prod((2 * half_widths + 1).tolist()) > MAX_BALL_VOXEL_COUNT:
        raise InputError(
            f"The curve of `tolerance` extends to {radius:g} mm, which spans over {MAX_BALL_VOXEL_COUNT:,} voxels, the "
            "limit for fuzzy labels. Choose a smaller tolerance, or a coarser `reference` grid."
        )
    offsets = np.indices(2 * half_widths + 1).reshape(grid.dimension, -1).T - half_widths
    lengths = np.linalg.norm(offsets * grid.spacing, axis=1)
    order = np.argsort(lengths, kind="stable")[1:]
    order = order[lengths[order] <= radius * (1 + DISTANCE_TOLERANCE)]
    return offsets[order], lengths[order]


def _sum_gains_by_distance(distances: np.ndarray, gains: np.ndarray) -> IntersectionGains:
    distinct_distances, inverse = np.unique(distances[gains > 0].round(9), return_inverse=True)
    return IntersectionGains(distinct_distances, np.bincount(inverse, gains[gains > 0], distinct_distances.size))


def _compute_dilation_gains(
    region: RunLengthRegion,
    other_memberships: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
    shape: tuple[int, ...],
) -> np.ndarray:
    """Compute what each of ``offsets`` adds to ``min(DA, B)``, where A is ``region`` and B each other map.

    ``other_memberships`` (map_count - 1, n) are those of the voxels at ``indices`` (n, dimension).
    """
    half_widths = np.abs(offsets).max(axis=0, initial=0)
    memberships, box = decode_region(region, shape, margin=2 * half_widths)
    box_indices = indices - get_box_start(box)
    is_in_range = ((box_indices >= half_widths) & (box_indices < np.array(memberships.shape) - half_widths)).all(axis=1)
    strides = np.array(memberships.strides) // memberships.itemsize
    flat_indices, flat_offsets = box_indices[is_in_range] @ strides, offsets @ strides
    other_memberships, flat_memberships = other_memberships[:, is_in_range], memberships.ravel()
    dilated = flat_memberships[flat_indices]
    saturation = np.minimum(other_memberships.max(axis=0), flat_memberships.max())
    gains, active, start = np.zeros(len(offsets)), np.arange(len(flat_indices)), 0
    # A voxel becomes inactive once its dilated value is saturated, which takes few offsets in well aligned maps.
    while start < len(offsets) and (active := active[dilated[active] < saturation[active]]).size:
        offset_block = flat_offsets[start : start + min(start + FIRST_OFFSET_BLOCK_SIZE, MAX_OFFSET_BLOCK_SIZE)]
        for chunk in split_range(active.size, MAX_GATHER_SIZE // len(offset_block)):
            neighbours = flat_memberships.take(flat_indices[active[chunk]] + offset_block[:, None])
            is_rising = neighbours.max(axis=0) > dilated[active[chunk]]
            voxels = active[chunk][is_rising]
            running_maxima = np.maximum.accumulate(np.vstack([dilated[voxels], neighbours[:, is_rising]]), axis=0)
            rows, columns = np.nonzero(running_maxima[1:] > running_maxima[:-1])
            others = other_memberships[:, voxels[columns]]
            increments = np.minimum(others, running_maxima[rows + 1, columns])
            increments -= np.minimum(others, running_maxima[rows, columns])
            gains[start : start + len(offset_block)] += np.bincount(rows, increments.sum(axis=0), len(offset_block))
            dilated[voxels] = running_maxima[-1]
        start += len(offset_block)
    return gains
