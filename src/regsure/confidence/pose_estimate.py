"""The final pose of a pair, with its covariance."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core.progress import Progress
from ..linear.alignment import Alignment
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.initialisation import RELIABLE_EDGE_AGREEMENT
from ..linear.solver import PoseProblem, PoseState, minimise_cost
from ..metrics.similarity import PATCH_GEOMETRY
from ..transforms import lie_group
from .identifiability import split_directions
from .residual_variance import estimate_residual_variance
from .sandwich import (
    JACOBIAN_STEP_VOXELS,
    SOLVER_TOLERANCE_VOXELS,
    SandwichLayout,
    compute_interpolation_covariance,
    estimate_covariance,
    invert_score_jacobian,
)

logger = logging.getLogger(__name__)

LOCAL_METRIC = "local-ncc"
# Noise alone creates optima with about this standard error, so a larger one is unreliable.
MAX_STANDARD_ERROR_VOXELS = 0.5
# The remaining constants were chosen on the rigid_coverage benchmark.
_SAMPLE_COUNT = 40_000
_PATCH_SAMPLE_COUNTS = {2: 50_000, 3: 100_000}  # By dimension.
_MAX_PASS_COUNT = 8  # Deformed anatomy can put the optimum many voxels from that of a coarser level or another metric.
MARGIN_VOXELS = 1.5  # Nearer the border, smoothing has shifted the image.
_LONG_JACOBIAN_STEP_VOXELS = 0.5
# Of the squared distance between the local and the global optimum. Across contrasts, the local one keeps some bias.
_REMAINING_BIAS_FRACTION = 0.2
# An imprecise or weak local optimum that is further from the global one has drifted: it does not correct a bias.
_MAX_BIAS_VOXELS = 5.5
_MIN_IMPRECISE_ERROR_VOXELS = 0.2  # Simulated MR to PET stays under 0.2, and real CT to PET exceeds 0.24.
_MIN_AGREEMENT_GAIN = 0.02  # Optimisation raises the edge agreement of aligned PET/CT pairs by up to 0.017.
CONVERGED_STEP_VOXELS = 0.05  # A shorter Newton step counts as converged even if it exceeds the standard error.


@dataclass(frozen=True, eq=False, kw_only=True)
class PoseEstimate:
    """A pose and the covariance of the increment that would take it to the truth.

    Attributes
    ----------
    matrix : ndarray, shape (d + 1, d + 1)
    basis : ndarray, shape (p, d + 1, d + 1)
        The constrained twists. A unit increment displaces the overlap by 1 mm.
    covariance : ndarray, shape (p, p)
        In ``basis``, in mm².
    degrees_of_freedom : float
    converged : bool
    """

    matrix: np.ndarray
    basis: np.ndarray
    covariance: np.ndarray
    degrees_of_freedom: float
    converged: bool

    @property
    def total_variance(self) -> float:
        """Mean squared error of a point in the overlap, in mm²."""
        return float(np.trace(self.covariance))

    @property
    def max_standard_error(self) -> float:
        """Standard error along the least certain direction, in mm."""
        return float(np.sqrt(np.linalg.eigvalsh(self.covariance)[-1]))

    def widen_toward(self, matrix: np.ndarray, points: np.ndarray, fraction: float = 1.0) -> PoseEstimate:
        """Add ``fraction`` of the squared increment toward the pose ``matrix``, at ``points``, to the covariance."""
        increment = lie_group.fit_increment(self.matrix, matrix, self.basis, points)
        return replace(self, covariance=self.covariance + fraction * np.outer(increment, increment))

    def compute_modes(self, max_sigma: float = np.inf) -> np.ndarray:
        """Compute the ``modes`` of a ``LinearErrorModel``, limiting each to ``max_sigma`` mm."""
        variances, directions = np.linalg.eigh(self.covariance)
        increments = (directions * np.sqrt(variances.clip(0, max_sigma**2))).T
        return self.matrix @ np.tensordot(increments, self.basis, 1)


class Optimum(NamedTuple):
    """A metric's ``problem`` at the last level, and its ``state`` at the optimum."""

    problem: PoseProblem
    state: PoseState


@dataclass(frozen=True, eq=False, kw_only=True)
class FinalPose:
    """The result of ``estimate_pose``.

    Attributes
    ----------
    estimate : PoseEstimate
    unconstrained_twists : ndarray, shape (m, d + 1, d + 1)
        The twists that complete ``estimate.basis``.
    final_metric : str
        The metric of which ``estimate`` is the optimum.
    cost : float
        The cost of the alignment's own metric at its own optimum.
    local_optimum : Optimum or None
        That of ``LOCAL_METRIC``, if it was computed.
    keeps_start : bool
        Whether ``estimate`` is the starting pose, because the optimum did not match measurably better.
    is_residual_noise : bool
        Whether the images differ by noise alone, which rules out non-rigid motion.
    """

    estimate: PoseEstimate
    unconstrained_twists: np.ndarray
    final_metric: str
    cost: float
    local_optimum: Optimum | None
    keeps_start: bool
    is_residual_noise: bool


def estimate_pose(alignment: Alignment, debias: bool, progress: Progress) -> FinalPose | None:
    """Refine an alignment at its last level and estimate its covariance. Return ``None`` if nothing overlaps.

    If the contrasts differ, partial-volume effects shift each edge by a different distance in each image, which biases
    the optimum of a global metric. Local correlation removes most of that bias, but is more sensitive to noise. With
    ``debias`` it gives the final pose, unless the contrasts are equal and its estimate has the larger variance.
    """
    progress(0, "Refining")
    directions = split_directions(alignment)
    if directions is None:
        return None
    optimum = _find_optimum(alignment, alignment.metric, directions.matrix, directions.constrained)
    if optimum is None:
        return None
    problem, state = optimum
    progress(0.3, "Estimating the error")
    local_optimum = None
    # Without shading, outliers or motion, the residual is noise, and the local metric has nothing to correct.
    is_residual_noise = alignment.is_clean and estimate_residual_variance(alignment, problem, state) is None
    if debias and alignment.metric != LOCAL_METRIC and not is_residual_noise:
        local_optimum = _find_optimum(alignment, LOCAL_METRIC, state.matrix, directions.constrained)
    if local_optimum is None:
        estimate, final_metric = estimate_pose_error(alignment, problem, state), alignment.metric
    else:
        estimate, final_metric = _choose_estimate(alignment, optimum, local_optimum, progress)
    keeps_start = debias and _is_start_as_good(alignment, estimate)
    if keeps_start:
        estimate = replace(estimate.widen_toward(alignment.start, alignment.pair.probe_points), matrix=alignment.start)
    logger.info(
        "Final pose by %s: converged=%s, standard error %.2g mm, %d unconstrained directions",
        final_metric,
        estimate.converged,
        estimate.max_standard_error,
        len(directions.unconstrained),
    )
    return FinalPose(
        estimate=estimate,
        unconstrained_twists=directions.unconstrained,
        final_metric=final_metric,
        cost=state.derivatives.cost,
        local_optimum=local_optimum,
        keeps_start=keeps_start,
        is_residual_noise=is_residual_noise,
    )


def build_final_problem(alignment: Alignment, metric: str, matrix: np.ndarray) -> PoseProblem | None:
    """Sample ``metric`` at the last level with the full number of samples. Return ``None`` if nothing overlaps."""
    pair = alignment.pair
    max_sample_count = _PATCH_SAMPLE_COUNTS[pair.dimension] if metric in PATCH_GEOMETRY else _SAMPLE_COUNT
    return pair.build_problem(metric, alignment.spacing, matrix, max_sample_count, MARGIN_VOXELS)


def _find_optimum(alignment: Alignment, metric: str, start: np.ndarray, basis: np.ndarray) -> Optimum | None:
    """Optimise ``metric`` at the last level, with new samples whenever the pose has moved by a quarter voxel."""
    spacing, optimum = alignment.spacing, None
    tolerance = 10 * SOLVER_TOLERANCE_VOXELS * spacing  # The final Newton step gains the last digit.
    for _ in range(_MAX_PASS_COUNT):
        problem = build_final_problem(alignment, metric, start)
        if problem is None:
            break
        problem = replace(problem, basis=basis)
        state, _ = minimise_cost(
            problem, problem.evaluate(start), tolerance, spacing, max_iterations=20, max_distance=3 * spacing
        )
        optimum = Optimum(problem, state)
        distance = lie_group.compute_pose_distance(start, state.matrix, alignment.pair.probe_points)
        if distance < spacing / 4:
            break
        start = state.matrix
    return optimum


def _choose_estimate(
    alignment: Alignment, global_optimum: Optimum, local_optimum: Optimum, progress: Progress
) -> tuple[PoseEstimate, str]:
    """Return the better of the estimates by the alignment's metric and by local correlation, and its metric."""
    local, points = estimate_pose_error(alignment, *local_optimum), alignment.pair.probe_points
    distance = lie_group.compute_pose_distance(global_optimum.state.matrix, local.matrix, points)
    is_precise = _is_precise(local, alignment.spacing)
    is_reliable = is_precise and alignment.best_agreement >= RELIABLE_EDGE_AGREEMENT
    has_drifted = not is_reliable and distance > _MAX_BIAS_VOXELS * alignment.pair.finest_spacing
    if alignment.same_contrast or has_drifted or not is_precise:
        progress(0.7, "Estimating the error")
        estimate = estimate_pose_error(alignment, *global_optimum)
        is_better = (estimate.converged, -estimate.total_variance) >= (local.converged, -local.total_variance)
        if alignment.same_contrast:
            return (estimate, alignment.metric) if is_better else (local, LOCAL_METRIC)
        if has_drifted:
            return estimate.widen_toward(local.matrix, points), alignment.metric
        if is_better and _is_precise(estimate, alignment.spacing):
            # The bias is the part of the distance between the two estimates that noise does not explain.
            bias_fraction = max(0.0, 1 - local.total_variance / (distance**2 + 1e-30))
            return estimate.widen_toward(local.matrix, points, bias_fraction), alignment.metric
    return local.widen_toward(global_optimum.state.matrix, points, _REMAINING_BIAS_FRACTION), LOCAL_METRIC


def _is_start_as_good(alignment: Alignment, estimate: PoseEstimate) -> bool:
    """Test whether an imprecise estimate across contrasts gives no evidence against the starting pose."""
    pair, spacing = alignment.pair, alignment.spacing
    if alignment.same_contrast or estimate.total_variance < (_MIN_IMPRECISE_ERROR_VOXELS * spacing) ** 2:
        return False
    if lie_group.compute_pose_distance(estimate.matrix, alignment.start, pair.probe_points) > spacing:
        return False
    before, after = (
        compute_edge_agreement(pair, spacing, pose, _SAMPLE_COUNT).value for pose in (alignment.start, estimate.matrix)
    )
    return after - before < _MIN_AGREEMENT_GAIN


def _is_precise(estimate: PoseEstimate, spacing: float) -> bool:
    return estimate.converged and estimate.max_standard_error < MAX_STANDARD_ERROR_VOXELS * spacing


def estimate_pose_error(
    alignment: Alignment, problem: PoseProblem, state: PoseState, jacobian: np.ndarray | None = None
) -> PoseEstimate:
    """Estimate the covariance at an optimum, and take a last Newton step.

    ``jacobian`` is that of the score, if it is known already from a similar problem.
    """
    spacing = alignment.spacing
    if jacobian is not None:
        return _apply_sandwich(alignment, problem, state, jacobian)
    jacobian = problem.compute_score_jacobian(state, JACOBIAN_STEP_VOXELS * spacing)
    estimate = _apply_sandwich(alignment, problem, state, jacobian)
    if _is_precise(estimate, spacing):
        return estimate
    # The score of a poor match is rough and asymmetric, and needs a longer, central difference.
    jacobians = [problem.compute_score_jacobian(state, sign * _LONG_JACOBIAN_STEP_VOXELS * spacing) for sign in (1, -1)]
    return _apply_sandwich(alignment, problem, state, np.mean(jacobians, axis=0))


def _apply_sandwich(alignment: Alignment, problem: PoseProblem, state: PoseState, jacobian: np.ndarray) -> PoseEstimate:
    spacing = alignment.spacing
    inverse_jacobian, is_minimum = invert_score_jacobian(jacobian)
    (result,) = estimate_covariance(_PairSandwich(alignment, problem, inverse_jacobian), state)
    step_length = float(np.linalg.norm(result.newton_step))
    max_step_length = max(float(np.sqrt(np.trace(result.covariance))), CONVERGED_STEP_VOXELS * spacing)
    converged = is_minimum and step_length < max_step_length
    matrix = state.matrix
    if converged and step_length < spacing / 2:
        matrix = lie_group.apply_increment(matrix, problem.basis, result.newton_step)
    return PoseEstimate(
        matrix=matrix,
        basis=problem.basis,
        covariance=result.covariance,
        degrees_of_freedom=result.degrees_of_freedom,
        converged=converged,
    )


@dataclass(frozen=True, eq=False)
class _PairSandwich:
    """The ``SandwichProblem`` of a pair."""

    alignment: Alignment
    problem: PoseProblem
    inverse_jacobian: np.ndarray

    @property
    def layout(self) -> SandwichLayout:
        return SandwichLayout(
            samples=self.problem.samples,
            voxel_spacing=self.alignment.pair.fixed.get_level(self.alignment.spacing).grid.spacing,
            spacing=self.alignment.spacing,
            parameter_count=len(self.problem.basis),
            is_noise_only=self.alignment.same_contrast,
        )

    def compute_influences(self, state: PoseState) -> Iterator[np.ndarray]:
        samples = self.problem.samples
        gradients = samples.group_by_patch(self.problem.compute_point_gradients(state))
        scores = lie_group.compute_jacobian(self.problem.basis, samples.group_by_patch(samples.points), gradients)
        yield np.einsum("pq,qn->pn", self.inverse_jacobian, scores)

    def compute_interpolation_covariance(self, state: PoseState, pose_index: int) -> np.ndarray:
        pair = self.alignment.pair
        grids = pair.fixed.volume.grid, pair.moving.volume.grid
        return compute_interpolation_covariance(*grids, state.matrix, self.problem.basis, pair.probe_points)
