"""Quasi-Newton optimisation on the Lie group at one pyramid level."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.parallel import map_in_threads
from ..images.grid import build_homogeneous_matrix
from ..images.volume import Volume
from ..metrics.sampling import SampledImage, Samples, sample_image
from ..metrics.similarity import MetricDerivatives, MetricFunction
from ..transforms import lie_group

METHODS = ("esm", "gauss-newton")
# Below this many samples, an evaluation holds the GIL for most of its time. Measured on two cores.
_MIN_THREADED_SAMPLE_COUNT = 15_000
# Fraction of the mean Hessian eigenvalue. It keeps the step small along directions that the images do not constrain.
_DAMPING_RATIO = 1e-4


@dataclass(frozen=True, eq=False)
class PoseState:
    """The moving image's samples and the metric's derivatives at the pose ``matrix``."""

    matrix: np.ndarray
    moving: SampledImage
    derivatives: MetricDerivatives


@dataclass(frozen=True, eq=False)
class PoseProblem:
    """A metric on a constant set of samples, as a function of the pose.

    Attributes
    ----------
    samples : Samples
    moving : Volume
    metric_function : MetricFunction
    basis : ndarray, shape (p, d + 1, d + 1)
        Twists in which increments are expressed. A unit increment displaces the samples by 1 mm.
    fixed_gradient_weight : float
        Weight of the fixed image's gradient: 0.5 for efficient second-order minimisation (ESM), 0 for Gauss-Newton.
    """

    samples: Samples
    moving: Volume
    metric_function: MetricFunction
    basis: np.ndarray
    fixed_gradient_weight: float

    def evaluate(self, matrix: np.ndarray) -> PoseState:
        """Evaluate the metric at a pose."""
        moving = sample_image(self.moving, self.samples.points, matrix)
        return PoseState(matrix, moving, self.metric_function(moving.intensity))

    def apply_step(self, state: PoseState, step: np.ndarray) -> PoseState:
        """Evaluate the metric after an increment of the pose."""
        return self.evaluate(lie_group.apply_increment(state.matrix, self.basis, step))

    def compute_point_gradients(self, state: PoseState) -> np.ndarray:
        """Compute the derivative of each sample's cost with respect to its displacement, shape ``(d, n)``."""
        weight, derivatives = self.fixed_gradient_weight, state.derivatives
        gradients = state.moving.gradient * (np.float32(1 - weight) * derivatives.moving_derivative)
        # Displacing the moving image is equivalent to displacing the fixed image in the opposite direction.
        gradients -= self.samples.fixed.gradient * (np.float32(weight) * derivatives.fixed_derivative)
        return gradients

    def compute_score(self, state: PoseState) -> np.ndarray:
        """Compute n times the gradient of the cost with respect to the increment, shape ``(p,)``."""
        return lie_group.sum_jacobian(self.basis, self.samples.points, self.compute_point_gradients(state))

    def compute_score_jacobian(self, state: PoseState, step_length: float) -> np.ndarray:
        """Differentiate the score by finite differences of ``step_length`` mm, giving shape ``(p, p)``.

        Unlike the Gauss-Newton Hessian, this is not inflated by noise in the image gradients. Any twist is locally a
        translation, so one evaluation per axis serves all twists.
        """
        samples, dimension = self.samples, len(self.samples.points)
        points, gradients = samples.group_by_patch(samples.points), self.compute_point_gradients(state)
        centres = lie_group.make_homogeneous(points.mean(axis=1))

        def differentiate_along(axis: int) -> np.ndarray:
            translation = build_homogeneous_matrix(np.eye(dimension), step_length * np.eye(dimension)[axis])
            change = self.compute_point_gradients(self.evaluate(state.matrix @ translation)) - gradients
            score_changes = lie_group.compute_jacobian(self.basis, points, samples.group_by_patch(change))
            return np.einsum("pn,bn->pb", score_changes, centres) @ self.basis[:, axis].T

        map_axes = map_in_threads if samples.count > _MIN_THREADED_SAMPLE_COUNT else map
        jacobian = np.sum(list(map_axes(differentiate_along, range(dimension))), axis=0) / step_length
        return (jacobian + jacobian.T) / 2

    def compute_hessian_vectors(self, state: PoseState) -> np.ndarray:
        """Compute the vectors, shape ``(d, n)``, whose outer products are the samples' Gauss-Newton Hessians."""
        moving_factor, fixed_factor = state.derivatives.compute_hessian_factors()
        weight = self.fixed_gradient_weight
        moving_term = (1 - weight) * moving_factor * state.moving.gradient
        return moving_term + weight * fixed_factor * self.samples.fixed.gradient

    def compute_hessian(self, state: PoseState) -> np.ndarray:
        """Compute the Gauss-Newton Hessian, shape ``(p, p)``."""
        jacobian = lie_group.compute_jacobian(self.basis, self.samples.points, self.compute_hessian_vectors(state))
        return np.einsum("pn,qn", jacobian, jacobian).astype(np.float64)


class NewtonProblem[State](Protocol):
    """The interface that ``minimise_cost`` needs from a pair or a group. Steps are in mm."""

    def compute_score(self, state: State) -> np.ndarray: ...
    def compute_hessian(self, state: State) -> np.ndarray: ...
    def apply_step(self, state: State, step: np.ndarray) -> State: ...


def minimise_cost[State](
    problem: NewtonProblem[State],
    state: State,
    tolerance: float,
    max_step_length: float,
    max_iterations: int = 30,
    max_distance: float = np.inf,
    on_iteration: Callable[[], None] = lambda: None,
) -> tuple[State, bool]:
    """Minimise a cost by Gauss-Newton steps with damped BFGS updates, which correct the noise-inflated Hessian.

    Parameters
    ----------
    problem : NewtonProblem
    state
        The starting point.
    tolerance : float
        Step length at which the iteration has converged, in mm.
    max_step_length : float
        Initial trust radius, in mm.
    max_iterations : int
    max_distance : float
        Distance from the start, in mm, beyond which the iteration stops because the samples no longer fit the overlap.
    on_iteration : callable
        Called before each iteration. It may raise an exception to cancel.

    Returns
    -------
    state
        The last iterate.
    converged : bool
    """
    hessian = problem.compute_hessian(state)
    if not np.trace(hessian) > 0:
        return state, True
    damping = _DAMPING_RATIO * np.trace(hessian) / len(hessian) * np.eye(len(hessian))
    score = problem.compute_score(state)
    total_step, previous_step = np.zeros((2, len(hessian)))
    for _ in range(max_iterations):
        on_iteration()
        step = -np.linalg.solve(hessian + damping, score)
        step_length, previous_length = float(np.linalg.norm(step)), float(np.linalg.norm(previous_step))
        if step_length < tolerance:
            return state, True
        if step @ previous_step < -0.5 * step_length * previous_length:  # The previous step overshot.
            max_step_length = min(max_step_length, 0.7 * previous_length)
        previous_step = step = step * min(1.0, max_step_length / step_length)
        state = problem.apply_step(state, step)
        total_step += step
        if max_step_length < tolerance or np.linalg.norm(total_step) > max_distance:
            return state, max_step_length < tolerance
        previous_score, score = score, problem.compute_score(state)
        hessian = _update_hessian(hessian + 1e-3 * damping, step, score - previous_score)
    return state, False


def _update_hessian(hessian: np.ndarray, step: np.ndarray, score_change: np.ndarray) -> np.ndarray:
    """Apply the BFGS update with Powell's damping, which keeps ``hessian`` positive definite."""
    predicted_change = hessian @ step
    predicted_curvature, observed_curvature = step @ predicted_change, step @ score_change
    if observed_curvature < 0.3 * predicted_curvature:
        weight = 0.7 * predicted_curvature / (predicted_curvature - observed_curvature)
        score_change = weight * score_change + (1 - weight) * predicted_change
    return (
        hessian
        + np.outer(score_change, score_change) / (step @ score_change)
        - np.outer(predicted_change, predicted_change) / predicted_curvature
    )
