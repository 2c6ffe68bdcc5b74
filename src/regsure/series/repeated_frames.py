"""Fast rigid registration of frames that repeat one contrast on one grid, as in fMRI.

All such frames are registered to one reference image, so they share its pyramid, its sample points and the Jacobian
of the score. A frame that does not match the reference closely is rejected, and needs the pipeline for pairs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..confidence.pose_estimate import JACOBIAN_STEP_VOXELS, MARGIN_VOXELS, PoseEstimate, estimate_pose_error
from ..images.volume import Volume
from ..linear.alignment import Alignment, check_intensity_linearity, describe_pose
from ..linear.image_pair import ImagePair, LinearConfig, SampledPyramid, compute_resolution
from ..linear.solver import PoseProblem, PoseState, minimise_cost
from ..metrics.orientation import correlate_orientations
from ..metrics.sampling import SampledImage, has_data
from ..metrics.similarity import build_metric

METRIC = "ncc"
# The constants were chosen on the first 20 volumes of fmri-repeats and on phantoms.
MIN_EDGE_AGREEMENT = 0.8  # From which a frame counts as a repeat of the reference.
_MIN_OVERLAP_FRACTION = 0.7  # Of the samples. A frame that has moved further needs a search for competing poses.
_MIN_SHARED_JACOBIAN_OVERLAP = 0.95  # A frame that covers this fraction of the samples uses the example's Jacobian.
_COARSE_SAMPLE_COUNT, _FINE_SAMPLE_COUNT = 3000, 25_000
_COARSE_TOLERANCE_VOXELS, _FINE_TOLERANCE_VOXELS = 0.02, 0.01  # A final Newton step gains the remaining digits.
_MAX_ITERATION_COUNT = 12


@dataclass(frozen=True, eq=False)
class RepeatEstimate:
    """A frame's pose relative to the reference, its edge agreement, and the fraction of the samples that it covers."""

    pose: PoseEstimate
    edge_agreement: float
    overlap_fraction: float
    missing_voxel_count: int


@dataclass(frozen=True, eq=False)
class _Optimum:
    problem: PoseProblem
    state: PoseState
    edge_agreement: float
    overlap_fraction: float


class RepeatRegistration:
    """Registers frames to ``reference``. ``example`` is a typical frame at the reference's position."""

    def __init__(self, reference: Volume, example: Volume) -> None:
        self.spacing = compute_resolution(reference.grid)
        self._reference = SampledPyramid(reference, self.spacing)
        pair, self._identity = self._build_pair(example), np.eye(reference.grid.dimension + 1)
        self._example_grid = example.grid
        self._coarse_spacing = max(pair.search_spacing / 2, 2 * self.spacing)
        self._alignment = replace(describe_pose(pair, self._identity), spacing=self.spacing, same_contrast=True)
        self._coarse_problem = pair.build_problem(
            METRIC, self._coarse_spacing, self._identity, _COARSE_SAMPLE_COUNT, MARGIN_VOXELS
        )
        self._fine_problem = pair.build_problem(METRIC, self.spacing, self._identity, _FINE_SAMPLE_COUNT, MARGIN_VOXELS)

    def _build_pair(self, frame: Volume) -> ImagePair:
        return ImagePair(self._reference, SampledPyramid(frame, self.spacing), LinearConfig())

    def describe_frame(self, frame: Volume, matrix: np.ndarray) -> Alignment:
        """Describe the match of ``frame`` at the pose ``matrix``."""
        return describe_pose(self._build_pair(frame), matrix)

    def find_pose(self, frame: Volume) -> np.ndarray | None:
        """Return the matrix from reference points to points of ``frame``, or ``None`` if it is not a repeat."""
        optimum = self._optimise_pose(frame)
        return None if optimum is None else optimum.state.matrix

    def estimate_pose(self, frame: Volume) -> RepeatEstimate | None:
        """Estimate the pose of ``frame`` with its covariance, or return ``None`` if it is not a repeat."""
        if (optimum := self._optimise_pose(frame)) is None:
            return None
        overlap_fraction = optimum.overlap_fraction
        jacobian = overlap_fraction * self._score_jacobian if overlap_fraction > _MIN_SHARED_JACOBIAN_OVERLAP else None
        pose = estimate_pose_error(self._alignment, optimum.problem, optimum.state, jacobian)
        if not pose.converged:
            return None
        return RepeatEstimate(pose, optimum.edge_agreement, overlap_fraction, frame.missing_voxel_count)

    @cached_property
    def _score_jacobian(self) -> np.ndarray:
        problem = self._fine_problem
        assert problem is not None
        return problem.compute_score_jacobian(problem.evaluate(self._identity), JACOBIAN_STEP_VOXELS * self.spacing)

    def _optimise_pose(self, frame: Volume) -> _Optimum | None:
        if self._coarse_problem is None or self._fine_problem is None or not frame.grid.is_close_to(self._example_grid):
            return None
        pyramid = SampledPyramid(frame, self.spacing)
        coarse_problem = replace(self._coarse_problem, moving=pyramid.get_level(self._coarse_spacing))
        coarse = _find_minimum(coarse_problem, self._identity, self._coarse_spacing, _COARSE_TOLERANCE_VOXELS)
        # The match is judged at the coarse level, where aliasing between two voxel lattices does not lower it.
        fixed = coarse_problem.samples.fixed
        agreement = correlate_orientations(fixed.gradient, coarse.moving.gradient)
        if agreement < MIN_EDGE_AGREEMENT or not check_intensity_linearity(fixed.intensity, coarse.moving.intensity)[0]:
            return None
        problem = _select_overlap(self._fine_problem, pyramid.get_level(self.spacing), coarse.matrix)
        if problem is None:
            return None
        state = _find_minimum(problem, coarse.matrix, self.spacing, _FINE_TOLERANCE_VOXELS)
        return _Optimum(problem, state, agreement, problem.samples.count / self._fine_problem.samples.count)


def _find_minimum(problem: PoseProblem, matrix: np.ndarray, spacing: float, tolerance_voxels: float) -> PoseState:
    initial_state = problem.evaluate(matrix)
    return minimise_cost(problem, initial_state, tolerance_voxels * spacing, spacing, _MAX_ITERATION_COUNT)[0]


def _select_overlap(problem: PoseProblem, moving: Volume, matrix: np.ndarray) -> PoseProblem | None:
    """Return ``problem`` for ``moving``, on the samples that it covers at ``matrix``, or ``None`` if too few remain."""
    samples = problem.samples
    indices = np.flatnonzero(has_data(moving, samples.points, matrix, MARGIN_VOXELS))
    if indices.size < _MIN_OVERLAP_FRACTION * samples.count:
        return None
    fixed = SampledImage(samples.fixed.intensity.take(indices), samples.fixed.gradient.take(indices, axis=1))
    samples = replace(
        samples,
        points=samples.points.take(indices, axis=1),
        patch_positions=samples.patch_positions.take(indices, axis=1),
        voxel_count=samples.voxel_count * indices.size / samples.count,
        fixed=fixed,
    )
    metric_function = build_metric(METRIC, samples, moving, moving, fixed.intensity)
    return replace(problem, samples=samples, moving=moving, metric_function=metric_function)
