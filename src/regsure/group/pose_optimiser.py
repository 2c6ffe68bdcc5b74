"""Simultaneous rigid or affine poses of a group, from coarse to fine."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..confidence.pose_estimate import LOCAL_METRIC, PoseEstimate
from ..core.progress import Progress
from ..linear.alignment import MIN_AGREEMENT_RATIO, check_intensity_linearity
from ..linear.image_pair import LinearConfig
from ..linear.level_optimisation import PATCH_SAMPLE_FACTOR
from ..linear.solver import minimise_cost
from ..metrics.sampling import SINGLE_POINT_PATCH
from ..metrics.similarity import PATCH_GEOMETRY
from .joint_problem import JointProblem
from .pose_covariance import estimate_poses
from .pyramid_store import PyramidStore
from .shared_samples import draw_shared_samples
from .template_grid import compute_template_frame

logger = logging.getLogger(__name__)

DEFAULT_METRIC = "mi"
# The constants below were chosen on the group_mosaic and group_templates benchmarks.
_LEVEL_SAMPLE_COUNT, _FINAL_SAMPLE_COUNT, _MIN_SAMPLE_COUNT = 8000, 40_000, 3000  # For each member.
_TOTAL_SAMPLE_COUNT = 400_000  # A large group has fewer samples for each member, but more partners.
# Smoothing shifts an image near its border. With noisy images that matters less than the size of a narrow overlap.
_MARGIN_VOXELS, _NOISY_MARGIN_VOXELS = 1.5, 0.5
_MAX_NOISY_AGREEMENT = 0.6  # Below this mean edge agreement, noise dominates the residuals.
_MIN_LEVEL_AGREEMENT = 0.12  # A level above this mean edge agreement is used, however much the coarser one had.
_MIN_SAME_CONTRAST_FRACTION = 0.75  # Of the pairs, for the group to count as one contrast.
_MAX_UNCONVERGED_FRACTION = 0.1  # Of the members. With more, another metric or level is tried.
_TOLERANCE_VOXELS, _MAX_LEVEL_ITERATIONS = 0.02, 12


@dataclass(frozen=True, eq=False, kw_only=True)
class PoseSolution:
    """The joint optimum of a connected set of members.

    Attributes
    ----------
    estimates : list of PoseEstimate
        Map template points to member points.
    intensity_scalings : ndarray, shape (n, 2)
        Each member's gain and offset.
    edge_agreements, overlap_fractions : ndarray, shape (n,)
        At the level with the highest mean edge agreement.
    final_metric : str
        The metric of which the poses are the optimum.
    level_index : int
        The pyramid level at which they are.
    """

    estimates: list[PoseEstimate]
    intensity_scalings: np.ndarray
    edge_agreements: np.ndarray
    overlap_fractions: np.ndarray
    final_metric: str
    level_index: int

    @property
    def is_converged(self) -> bool:
        """Whether nearly all poses converged."""
        unconverged_count = sum(not estimate.converged for estimate in self.estimates)
        return unconverged_count <= _MAX_UNCONVERGED_FRACTION * len(self.estimates)

    @property
    def total_variance(self) -> float:
        """The sum of the members' mean squared errors, in mm²."""
        return sum(estimate.total_variance for estimate in self.estimates)


@dataclass(frozen=True, eq=False)
class _LevelOptimum:
    level_index: int
    poses: np.ndarray
    intensity_scalings: np.ndarray
    edge_agreements: np.ndarray
    overlap_fractions: np.ndarray


class GroupPoseOptimiser:
    """Optimises the poses of the given ``members`` of ``pyramids``."""

    def __init__(self, pyramids: PyramidStore, members: Sequence[int], config: LinearConfig) -> None:
        self._pyramids, self._members, self._config = pyramids, members, config

    def optimise_poses(self, poses: np.ndarray, metric: str | None, progress: Progress) -> PoseSolution | None:
        """Find the joint optimum nearest ``poses`` (n, d + 1, d + 1). Return ``None`` if the members hardly overlap.

        Without a ``metric``, the final one is local correlation if the contrasts differ, as for a pair, and otherwise
        the more precise of correlation and mutual information.
        """
        poses = poses @ compute_template_frame(poses)
        if metric is not None:
            final_metrics = [metric]
        else:
            final_metrics = ["ncc", DEFAULT_METRIC] if self._has_same_contrast(poses) else [LOCAL_METRIC]
        optima = self._descend_pyramid(poses, metric or DEFAULT_METRIC, progress.create_subrange(0, 0.3))
        solutions: list[PoseSolution] = []
        for optimum in optima[::-1][:2]:
            for final_metric in final_metrics:
                remaining = 0.7 * 0.5 ** len(solutions)
                metric_progress = progress.create_subrange(1 - remaining, 1 - remaining / 2)
                if (solution := self._finalise_poses(optimum, final_metric, metric_progress)) is not None:
                    solutions.append(solution)
            if any(solution.is_converged for solution in solutions):
                break
        if not solutions:
            return None
        best = min(solutions, key=lambda solution: (not solution.is_converged, solution.total_variance))
        logger.info(
            "Final poses by %s at level %d, converged=%s", best.final_metric, best.level_index, best.is_converged
        )
        clearest = max(optima, key=lambda optimum: optimum.edge_agreements.mean())
        return replace(best, edge_agreements=clearest.edge_agreements, overlap_fractions=clearest.overlap_fractions)

    def build_problem(
        self,
        level_index: int,
        poses: np.ndarray,
        metric: str,
        max_sample_count: int = _LEVEL_SAMPLE_COUNT,
        margin_voxels: float = 0,
    ) -> JointProblem | None:
        """Sample ``metric`` around ``poses`` at one level. Return ``None`` if the members hardly overlap."""
        sample_count = min(max_sample_count, max(_MIN_SAMPLE_COUNT, _TOTAL_SAMPLE_COUNT // len(poses)))
        if metric in PATCH_GEOMETRY:
            sample_count *= PATCH_SAMPLE_FACTOR
        volumes = self._pyramids.get_volumes(level_index, self._members)
        masks = self._pyramids.get_sampling_masks(self._members)
        patch_geometry = PATCH_GEOMETRY.get(metric, SINGLE_POINT_PATCH)
        shared = draw_shared_samples(volumes, masks, poses, sample_count, margin_voxels, patch_geometry)
        if not shared.pairs:
            return None
        return JointProblem(volumes, shared, poses, metric, self._config.model, self._config.method)

    def _has_same_contrast(self, poses: np.ndarray) -> bool:
        problem = self.build_problem(self._pyramids.coarsest_index, poses, DEFAULT_METRIC)
        if problem is None:
            return False
        pairs = problem.iterate_pair_samples(problem.initial_state)
        is_linear = [check_intensity_linearity(fixed.intensity, moving.intensity)[0] for _, _, fixed, moving in pairs]
        return bool(np.mean(is_linear) > _MIN_SAME_CONTRAST_FRACTION)

    def _descend_pyramid(self, poses: np.ndarray, metric: str, progress: Progress) -> list[_LevelOptimum]:
        """Return the optimum of each level, coarsest first, down to the last level that noise does not dominate."""
        optima: list[_LevelOptimum] = []
        for level_index in range(self._pyramids.coarsest_index, -1, -1):
            spacing, problem = self._pyramids.get_spacing(level_index), self.build_problem(level_index, poses, metric)
            if problem is None:
                continue
            state, _ = minimise_cost(
                problem,
                problem.initial_state,
                tolerance=_TOLERANCE_VOXELS * spacing,
                max_step_length=spacing,
                max_iterations=_MAX_LEVEL_ITERATIONS,
                on_iteration=partial(progress, 0.5**level_index, f"Aligning all images at {spacing:.2g} mm"),
            )
            agreements = problem.compute_edge_agreements(state)
            logger.debug("Mean edge agreement %.2f at %.3g mm", agreements.mean(), spacing)
            previous_agreement = optima[-1].edge_agreements.mean() if optima else -np.inf
            if agreements.mean() < min(_MIN_LEVEL_AGREEMENT, MIN_AGREEMENT_RATIO * previous_agreement):
                break
            poses = state.poses @ compute_template_frame(state.poses)
            overlaps = problem.shared.overlap_fractions
            optima.append(_LevelOptimum(level_index, poses, problem.intensity_scalings, agreements, overlaps))
        return optima

    def _finalise_poses(self, optimum: _LevelOptimum, metric: str, progress: Progress) -> PoseSolution | None:
        """Converge at the level of ``optimum`` with the full number of samples, and estimate the covariances."""
        is_noisy = bool(optimum.edge_agreements.mean() < _MAX_NOISY_AGREEMENT)
        margin_voxels = _NOISY_MARGIN_VOXELS if is_noisy else _MARGIN_VOXELS
        problem = self.build_problem(optimum.level_index, optimum.poses, metric, _FINAL_SAMPLE_COUNT, margin_voxels)
        if problem is None:
            return None
        estimates = estimate_poses(problem, self._pyramids.get_spacing(optimum.level_index), is_noisy, progress)
        frame = compute_template_frame(np.array([estimate.matrix for estimate in estimates]))
        basis = np.linalg.inv(frame) @ estimates[0].basis @ frame
        return PoseSolution(
            estimates=[replace(estimate, matrix=estimate.matrix @ frame, basis=basis) for estimate in estimates],
            intensity_scalings=optimum.intensity_scalings,
            edge_agreements=optimum.edge_agreements,
            overlap_fractions=optimum.overlap_fractions,
            final_metric=metric,
            level_index=optimum.level_index,
        )
