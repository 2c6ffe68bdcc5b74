"""The final poses of a linear group, each with its sandwich covariance relative to the mean pose."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..confidence.pose_estimate import CONVERGED_STEP_VOXELS, JACOBIAN_STEP_VOXELS, PoseEstimate
from ..confidence.sandwich import (
    SOLVER_TOLERANCE_VOXELS,
    SandwichLayout,
    compute_interpolation_covariance,
    estimate_covariance,
    invert_score_jacobian,
)
from ..core.progress import Progress
from ..images.grid import Grid
from ..linear.solver import minimise_cost
from ..transforms import lie_group
from .joint_problem import GroupState, JointProblem
from .template_grid import select_consistent_poses

# Noise makes the cost artificially sharp within a fraction of a voxel of the optimum, which a shorter finite
# difference would take for precision. Chosen on the group_mosaic benchmark.
_NOISY_JACOBIAN_STEP_VOXELS = 0.3
_MAX_GAUSS_NEWTON_ITERATIONS, _MAX_NEWTON_ITERATIONS = 8, 6  # Chosen on the group_mosaic benchmark.
_BIAS_POINT_COUNT, _BIAS_PARTNER_COUNT = 200, 3  # Over which the interpolation bias is averaged. They bound the time.


def estimate_poses(problem: JointProblem, spacing: float, is_noisy: bool, progress: Progress) -> list[PoseEstimate]:
    """Converge to the joint optimum and estimate each pose's covariance.

    The last iterations use the true Jacobian of the ESM score, because noise inflates the Gauss-Newton Hessian.
    ``spacing`` is that of the pyramid level in mm, and ``is_noisy`` says that noise dominates the residuals.
    """
    step_scale = problem.member_count**0.5  # The displacement of one member, in mm, for a unit step of that member.
    report_progress = partial(progress, 0, "Refining")
    state, _ = minimise_cost(
        problem, problem.initial_state, 0.01 * spacing, spacing, _MAX_GAUSS_NEWTON_ITERATIONS, np.inf, report_progress
    )
    problem.method = "esm"
    difference_step = spacing * (_NOISY_JACOBIAN_STEP_VOXELS if is_noisy else JACOBIAN_STEP_VOXELS)
    jacobian = problem.compute_score_jacobian(state, difference_step, partial(progress, 0.3, "Refining"))
    inverse_jacobian, _ = invert_score_jacobian(jacobian, problem.member_count)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        progress(0.8, "Refining")
        steps = -(inverse_jacobian @ problem.compute_score(state)).reshape(problem.member_count, -1)
        step_lengths = step_scale * np.linalg.norm(steps, axis=1)
        state = problem.apply_step(state, (steps / np.maximum(1, step_lengths / (spacing / 2))[:, None]).ravel())
        if step_lengths.max() < 4 * SOLVER_TOLERANCE_VOXELS * spacing:
            break
    covariances = estimate_covariance(_GroupSandwich(problem, inverse_jacobian, spacing, is_noisy, progress), state)
    estimates = []
    for pose, result, step_length in zip(state.poses, covariances, step_lengths, strict=True):
        covariance = result.covariance * step_scale**2
        max_standard_error = float(np.sqrt(np.linalg.eigvalsh(covariance)[-1]))
        estimate = PoseEstimate(
            matrix=pose,
            basis=problem.basis / step_scale,
            covariance=covariance,
            degrees_of_freedom=result.degrees_of_freedom,
            converged=bool(step_length < max(max_standard_error, CONVERGED_STEP_VOXELS * spacing)),
        )
        estimates.append(estimate)
    return estimates


@dataclass(frozen=True, eq=False)
class _GroupSandwich:
    """The ``SandwichProblem`` of a group."""

    problem: JointProblem
    inverse_jacobian: np.ndarray
    spacing: float
    is_noisy: bool
    progress: Progress

    @property
    def layout(self) -> SandwichLayout:
        shared = self.problem.shared
        mean_pair_patch_count = np.mean([shared.find_common_patches(*pair).size for pair in shared.pairs])
        return SandwichLayout(
            samples=shared.samples,
            voxel_spacing=shared.spacing,
            spacing=self.spacing,
            parameter_count=len(self.problem.basis),
            is_noise_only=self.is_noisy,
            pose_count=self.problem.member_count,
            region_count=float(shared.coverage.any(axis=0).sum() / mean_pair_patch_count),
        )

    def compute_influences(self, state: GroupState) -> Iterator[np.ndarray]:
        """Sum the scores of all pairs at each patch, because they share its noise."""
        problem, shared = self.problem, self.problem.shared
        parameter_count, group_by_patch = len(problem.basis), shared.samples.group_by_patch
        member_scores = [np.zeros((parameter_count, indices.size), np.float32) for indices in shared.patch_indices]
        for term in problem.iterate_terms(state):
            fixed_index, moving_index = term.fixed_index, term.moving_index
            gradients = group_by_patch(term.compute_esm_gradients())
            scores = lie_group.compute_jacobian(problem.basis, group_by_patch(term.points), gradients)
            member_scores[fixed_index][:, shared.find_common_patches(fixed_index, moving_index)] -= scores
            member_scores[moving_index][:, shared.find_common_patches(moving_index, fixed_index)] += scores
        blocks = self.inverse_jacobian.reshape(problem.member_count, parameter_count, -1, parameter_count)
        frame_blocks = blocks[select_consistent_poses(state.poses)].mean(axis=0)
        for member_blocks in (blocks - frame_blocks).astype(np.float32):
            self.progress(0.9, "Estimating the errors")
            influences = np.zeros((shared.coverage.shape[1], parameter_count), np.float32)
            for member, (patch_indices, scores) in enumerate(zip(shared.patch_indices, member_scores, strict=True)):
                influences[patch_indices] += scores.T @ member_blocks[:, member].T
            yield influences.T

    def compute_interpolation_covariance(self, state: GroupState, pose_index: int) -> np.ndarray:
        """Average the pairwise covariance over the member's partners."""
        problem, pose = self.problem, state.poses[pose_index]
        points = problem.shared.samples.points
        points = points[:, :: max(1, points.shape[1] // _BIAS_POINT_COUNT)].astype(np.float64)
        partners = [sum(pair) - pose_index for pair in problem.shared.pairs if pose_index in pair][:_BIAS_PARTNER_COUNT]
        member_grid, covariance = problem.grids[pose_index], np.zeros((len(problem.basis),) * 2)
        for partner in partners:
            grid = problem.grids[partner]
            to_template = np.linalg.solve(state.poses[partner], grid.to_physical)
            partner_grid = Grid(grid.shape, to_template)
            covariance += compute_interpolation_covariance(partner_grid, member_grid, pose, problem.basis, points)
        return covariance / max(1, len(partners))
