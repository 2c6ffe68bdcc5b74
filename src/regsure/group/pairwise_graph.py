"""The initial poses of a linear group: a maximum spanning tree of pairwise alignments."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.array_store import ArrayStore, NamedArrays
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..images.volume import Volume
from ..linear.image_pair import ImagePair, LinearConfig, is_thin
from ..linear.initialisation import RELIABLE_EDGE_AGREEMENT, InitialisationConfig, initialise_pose
from .image_summary import ImageSummary

logger = logging.getLogger(__name__)

_PARTNER_COUNT = 3  # Pairs tried for each connected component in each pass, so the cost is linear in the group's size.
_GLOBAL_SEARCH_PASS_COUNT = 3  # Bounds the run time for a group that stays disconnected. Origin unknown.
# The limits below were chosen on the group_mosaic and group_templates benchmarks. Overlaps are fractions of the
# smaller image's anatomy.
_MIN_OVERLAP, _SMALL_OVERLAP, _LARGE_OVERLAP = 0.08, 0.2, 0.5
_SAME_EXTENT_OVERLAP = 0.7
_MIN_LARGE_OVERLAP_AGREEMENT = 0.2  # Wrong poses stay below this edge agreement if the overlap is large.
_MIN_HEADER_AGREEMENT = 0.3  # Two subjects that reach this near their headers' pose need no global search.
_OVERLAP_POINTS_PER_AXIS = 6


@dataclass(frozen=True, eq=False)
class PairwiseAlignment:
    """The ``matrix`` from points of member ``fixed_index`` to points of member ``moving_index``, and its scores."""

    fixed_index: int
    moving_index: int
    matrix: np.ndarray
    edge_agreement: float
    overlap_fraction: float

    @property
    def is_conclusive(self) -> bool:
        """Whether an alignment that started from the headers makes a global search unnecessary."""
        has_large_overlap = self.overlap_fraction > _LARGE_OVERLAP
        return self.edge_agreement >= (_MIN_HEADER_AGREEMENT if has_large_overlap else RELIABLE_EDGE_AGREEMENT)


def is_reliable_alignment(edge_agreement: float, overlap_fraction: float) -> bool:
    """Test whether ``edge_agreement`` exceeds what a wrong pose reaches, which is more for a smaller overlap."""
    limits = RELIABLE_EDGE_AGREEMENT, _MIN_LARGE_OVERLAP_AGREEMENT
    return edge_agreement >= float(np.interp(overlap_fraction, (_SMALL_OVERLAP, _LARGE_OVERLAP), limits))


def find_pairwise_alignments(
    summaries: Sequence[ImageSummary],
    volumes: Sequence[Volume],
    config: LinearConfig,
    runner: TaskRunner,
    checkpoint: ArrayStore,
    progress: Progress,
) -> list[PairwiseAlignment]:
    """Find enough reliable alignments between the members' coarse ``volumes`` to connect the group.

    The first pass optimises pairs that overlap by their headers. Later passes run a global search between components
    that are still separate.
    """
    member_count = len(summaries)
    thumbnails = np.array([summary.thumbnail for summary in summaries])
    header_overlaps = _compute_header_overlaps(summaries)
    priorities = header_overlaps + 1e-3 * thumbnails @ thumbnails.T  # Similarity breaks ties.
    pairs = _select_pairs(np.where(priorities > _MIN_OVERLAP, priorities, -np.inf), np.arange(member_count))
    progress_bounds = np.linspace(0, 1, _GLOBAL_SEARCH_PASS_COUNT + 2) ** 0.5
    alignments: list[PairwiseAlignment] = []

    def get_arguments(
        global_search: bool, pair_index: int
    ) -> tuple[Volume, Volume, LinearConfig, InitialisationConfig]:
        pair, identity = pairs[pair_index], np.eye(summaries[0].grid.dimension + 1)
        # Images of the same extent can match well in a wrong, symmetric pose, which only a global search rejects.
        header_search = InitialisationConfig(
            initial=identity,
            global_search=bool(header_overlaps[pair] > _SAME_EXTENT_OVERLAP),
            find_alternatives=False,
            conclusive_agreement=_MIN_HEADER_AGREEMENT,
        )
        return volumes[pair[0]], volumes[pair[1]], config, InitialisationConfig() if global_search else header_search

    for pass_index in range(_GLOBAL_SEARCH_PASS_COUNT + 1):
        global_search = pass_index > 0
        keys = [f"pair {pass_index}/{fixed_index} {moving_index}" for fixed_index, moving_index in pairs]
        pass_progress = progress.create_subrange(*progress_bounds[pass_index : pass_index + 2])
        runner.store_missing_results(
            checkpoint, keys, _align_pair, partial(get_arguments, global_search), pass_progress, "Aligning pairs"
        )
        for key, pair in zip(keys, pairs, strict=True):
            entry = checkpoint[key]
            edge_agreement, overlap_fraction = entry["scores"].tolist()
            if overlap_fraction >= _MIN_OVERLAP and is_reliable_alignment(edge_agreement, overlap_fraction):
                alignments.append(PairwiseAlignment(*pair, entry["matrix"], edge_agreement, overlap_fraction))
        accepted = [alignment for alignment in alignments if global_search or alignment.is_conclusive]
        components = compute_spanning_tree_poses(member_count, summaries[0].grid.dimension, accepted)[1]
        logger.debug("Pass %d: %d pairs, %d components", pass_index, len(pairs), len(np.unique(components)))
        priorities[components[:, None] == components] = -np.inf
        pairs = _select_pairs(priorities, components, int(np.bincount(components).argmax()))
        for pair in pairs:
            priorities[pair] = priorities[pair[::-1]] = -np.inf
    return alignments


def compute_spanning_tree_poses(
    member_count: int, dimension: int, alignments: Sequence[PairwiseAlignment]
) -> tuple[np.ndarray, np.ndarray]:
    """Chain the alignments with the highest edge agreement into a spanning forest (Kruskal).

    Returns
    -------
    poses : ndarray, shape (member_count, dimension + 1, dimension + 1)
        Map the points of each component's root to each member's points.
    components : ndarray, shape (member_count,)
        The index of each member's root.
    """
    poses, components = np.array([np.eye(dimension + 1)] * member_count), np.arange(member_count)
    for alignment in sorted(alignments, key=lambda alignment: -alignment.edge_agreement):
        fixed_index, moving_index = alignment.fixed_index, alignment.moving_index
        if components[fixed_index] != components[moving_index]:
            is_merged = components == components[moving_index]
            frame_change = np.linalg.solve(poses[moving_index], alignment.matrix @ poses[fixed_index])
            poses[is_merged] = poses[is_merged] @ frame_change
            components[is_merged] = components[fixed_index]
    return poses, components


def _compute_header_overlaps(summaries: Sequence[ImageSummary]) -> np.ndarray:
    """Return, for each pair of members, the larger fraction of one comparison box that lies inside the other."""
    boxes = [summary.comparison_box for summary in summaries]
    dimension = boxes[0].dimension
    lattice = np.indices((_OVERLAP_POINTS_PER_AXIS,) * dimension).reshape(dimension, -1)
    relative_points = (lattice + 0.5) / _OVERLAP_POINTS_PER_AXIS
    points = np.hstack([box.compute_points(relative_points * np.array(box.shape)[:, None] - 0.5) for box in boxes])
    fractions = np.array([box.contains(box.compute_indices(points)).reshape(len(boxes), -1).mean(1) for box in boxes])
    return np.maximum(fractions, fractions.T)


def _select_pairs(priorities: np.ndarray, components: np.ndarray, skipped_component: int = -1) -> list[tuple[int, int]]:
    """Select the pairs of highest finite priority that leave each component other than ``skipped_component``."""
    pairs = set()
    for component in np.setdiff1d(components, [skipped_component]):
        members = np.flatnonzero(components == component).tolist()
        candidates = np.where(components == component, -np.inf, priorities[members])
        for flat_index in np.argsort(-candidates, axis=None, kind="stable")[:_PARTNER_COUNT].tolist():
            row, partner = divmod(flat_index, len(components))
            if np.isfinite(candidates[row, partner]):
                pairs.add((min(members[row], partner), max(members[row], partner)))
    return sorted(pairs)


def _align_pair(
    fixed: Volume, moving: Volume, config: LinearConfig, search_config: InitialisationConfig, progress: Progress
) -> NamedArrays:
    if is_thin(moving.grid) and not is_thin(fixed.grid):  # The samples must lie within the thin image.
        entry = _align_pair(moving, fixed, config, search_config, progress)
        return entry | {"matrix": np.linalg.inv(entry["matrix"])}
    pose = initialise_pose(ImagePair.from_volumes(fixed, moving, config), search_config, progress)
    return {"matrix": pose.matrix, "scores": np.array([pose.agreement.value, pose.agreement.overlap])}
