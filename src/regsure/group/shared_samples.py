"""The sample points of a linear group: one set in template space, and the pairs of members that share them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..images.grid import Grid, apply_affine
from ..images.interpolation import interpolate_nearest
from ..images.pyramid import compute_coarse_grid
from ..images.volume import Volume
from ..linear.image_pair import MIN_SAMPLE_COUNT
from ..metrics.sampling import Samples, SamplingMask, draw_samples, has_data
from .template_grid import compute_index_bounds, compute_mean_grid, resize_grid_to_bounds

_PARTNER_COUNT = 6  # Pairs for each member: the cost is linear in the group's size, and 7 members have all pairs.
_MASK_VOXEL_COUNT = 60_000  # Size of the sampling mask for each member's field of view. Bounds the time.
_MIN_STRUCTURE_VOTE = 0.4  # Fraction of the members covering a voxel that must have an edge there. Origin unknown.
_OVERLAP_PATCH_COUNT = 4000  # Patches from which the overlaps of a large group are estimated. Bounds the time.


@dataclass(frozen=True, eq=False)
class SharedSamples:
    """Sample patches in template space, and the members that have data at each.

    Attributes
    ----------
    samples : Samples
        The patches. Their intensities are unused.
    spacing : ndarray, shape (d,)
        Spacing of the grid on which they were drawn, in mm.
    coverage : ndarray of bool, shape (members, patches)
        Whether the member, and at least one other, has data at the patch.
    patch_indices : list of ndarray
        For each member, the indices of the patches that it covers.
    pairs : list of (int, int)
        The pairs of members that the metric sums over.
    overlap_fractions : ndarray, shape (members,)
        The fraction of each member's structure that lies in another member's field of view.
    """

    samples: Samples
    spacing: np.ndarray
    coverage: np.ndarray
    patch_indices: list[np.ndarray]
    pairs: list[tuple[int, int]]
    overlap_fractions: np.ndarray

    def select_points(self, patch_indices: np.ndarray) -> np.ndarray:
        """Return the points (d, n) of the given patches, in LPS mm."""
        return self.select_patches(self.samples.points, patch_indices)

    def select_patches(self, values: np.ndarray, patch_indices: np.ndarray) -> np.ndarray:
        """Select the given patches from ``values``, whose last axis runs over sample points."""
        return self.samples.group_by_patch(values).take(patch_indices, -1).reshape(*values.shape[:-1], -1)

    def find_common_patches(self, member: int, partner: int) -> np.ndarray:
        """Return the indices into ``patch_indices[member]`` of the patches that ``partner`` also covers."""
        return np.flatnonzero(self.coverage[partner].take(self.patch_indices[member]))


def draw_shared_samples(
    volumes: Sequence[Volume],
    sampling_masks: Sequence[SamplingMask],
    poses: np.ndarray,
    max_sample_count: int,
    margin_voxels: float = 0.0,
    patch_geometry: tuple[int, float] = (1, 0.0),
) -> SharedSamples:
    """Draw about ``max_sample_count`` points for each member, near edges, where two or more members have data.

    ``poses`` (n, d + 1, d + 1) map template points to member points. ``margin_voxels`` and ``patch_geometry`` are
    those of ``draw_samples``.
    """
    grids = [volume.grid for volume in volumes]
    mean_grid = compute_mean_grid(grids, poses)
    lower, upper = compute_index_bounds(mean_grid, grids, poses)
    grid = resize_grid_to_bounds(mean_grid, lower.min(axis=0), upper.max(axis=0))
    voxels_per_mask_voxel = max(1.0, np.median([member_grid.size for member_grid in grids]) / _MASK_VOXEL_COUNT)
    mask_grid = compute_coarse_grid(grid, float(grid.spacing.min()) * voxels_per_mask_voxel ** (1 / grid.dimension))[0]
    mask, overlap_fractions, mean_coverage = _combine_sampling_masks(mask_grid, sampling_masks, poses)
    blank = Volume(np.zeros(grid.shape, np.float32), grid)
    identity, total_sample_count = np.eye(grid.dimension + 1), int(max_sample_count / mean_coverage)
    samples = draw_samples(blank, blank, mask, identity, total_sample_count, 0.0, patch_geometry)
    coverage = np.array(
        [
            samples.group_by_patch(has_data(volume, samples.points, pose, margin_voxels)).all(axis=0)
            for volume, pose in zip(volumes, poses, strict=True)
        ]
    )
    coverage &= coverage.sum(axis=0) > 1
    patch_indices = [np.flatnonzero(row) for row in coverage]
    return SharedSamples(samples, grid.spacing, coverage, patch_indices, _select_pairs(coverage), overlap_fractions)


def _combine_sampling_masks(
    grid: Grid, sampling_masks: Sequence[SamplingMask], poses: np.ndarray
) -> tuple[SamplingMask, np.ndarray, float]:
    """Return the group's mask on ``grid``, each member's overlap fraction, and the mean fraction that one covers."""
    points = grid.compute_voxel_centres().astype(np.float32)

    def locate_member(member: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices of the voxels in the member's field of view, and of those in its mask."""
        member_mask = sampling_masks[member]
        indices = apply_affine(member_mask.grid.to_index @ poses[member], points)
        in_view = np.flatnonzero(member_mask.grid.contains(indices))
        return in_view, in_view[interpolate_nearest(member_mask.mask, indices[:, in_view])]

    view_counts, structure_counts = np.zeros((2, grid.size), np.int32)
    for in_view, in_mask in map(locate_member, range(len(poses))):
        view_counts[in_view] += 1
        structure_counts[in_mask] += 1
    mask = (view_counts > 1) & (structure_counts >= _MIN_STRUCTURE_VOTE * view_counts)
    overlap_fractions = [
        np.count_nonzero(view_counts[in_mask] > 1) / max(1, in_mask.size)
        for _, in_mask in map(locate_member, range(len(poses)))
    ]
    mean_coverage = float(view_counts[mask].mean() / len(poses)) if mask.any() else 1.0
    return SamplingMask(mask.reshape(grid.shape), grid), np.array(overlap_fractions), mean_coverage


def _select_pairs(coverage: np.ndarray) -> list[tuple[int, int]]:
    """Pair each member with those that it overlaps most, and add a spanning tree to keep the graph connected."""
    stride = max(1, coverage.shape[1] // _OVERLAP_PATCH_COUNT) if len(coverage) > _PARTNER_COUNT + 1 else 1
    subsample = coverage[:, ::stride].astype(np.float32)
    common_counts = np.triu(subsample @ subsample.T * stride, 1)
    # Without the seeded jitter, all members of a fully overlapping cohort would select the same partners.
    jitter = np.random.default_rng(0).uniform(0.5, 1, common_counts.shape)
    scores = np.where(common_counts >= MIN_SAMPLE_COUNT, common_counts * jitter, 0)
    scores = scores + scores.T
    adjacency = _find_maximum_spanning_tree(scores)
    np.put_along_axis(adjacency, np.argsort(-scores, axis=1, kind="stable")[:, :_PARTNER_COUNT], True, axis=1)
    edges = np.argwhere(np.triu((adjacency | adjacency.T) & (scores > 0)))
    return [(fixed_index, moving_index) for fixed_index, moving_index in edges.tolist()]


def _find_maximum_spanning_tree(scores: np.ndarray) -> np.ndarray:
    """Return the directed adjacency matrix of the spanning tree with the highest total of ``scores`` (Prim)."""
    adjacency, in_tree = np.zeros(scores.shape, bool), np.zeros(len(scores), bool)
    parents, vertex = np.zeros(len(scores), int), 0
    for _ in range(len(scores) - 1):
        in_tree[vertex] = True
        parent_scores = scores[parents, range(len(scores))]
        parents[scores[vertex] > parent_scores] = vertex
        vertex = int(np.where(in_tree, -1, np.maximum(parent_scores, scores[vertex])).argmax())
        adjacency[parents[vertex], vertex] = True
    return adjacency
