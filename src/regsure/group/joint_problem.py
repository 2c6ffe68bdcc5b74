"""The cost of all poses of a group at once (Wachinger and Navab 2009): a metric summed over pairs of members.

A step is one twist for each member, applied in template space, with the mean twist constrained to zero. Congealing
and voxel variance are functions of the intensities of all members at one point. Their derivatives are also sums over
pairs, with weights that depend on those intensities.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..images.volume import Volume
from ..metrics.orientation import correlate_orientations
from ..metrics.sampling import SampledImage, sample_image
from ..metrics.similarity import METRICS, MetricDerivatives, build_metric
from ..transforms import lie_group
from .shared_samples import SharedSamples

POINTWISE_METRICS = {"congealing": "entropy of the members' intensities at each voxel", "variance": "voxel variance"}
GROUP_METRICS = {name: METRICS[name] for name in ("ssd", "ncc", "local-ncc", "cr", "mi", "nmi")} | POINTWISE_METRICS

# The Parzen bandwidth of congealing, in standard deviations of an intensity difference, and its minimum as a fraction
# of the intensity range. Origin unknown.
_BANDWIDTH_SIGMAS, _MIN_BANDWIDTH = 3.0, 0.02
_SIGMA_PER_MEAN_DEVIATION = 1.25  # sqrt(pi / 2), for a normal distribution.
_BASIS_POINT_COUNT = 4000  # Points over which the twist basis is orthonormalised. Bounds the time.
_PAIR_SIGNS = np.array([[1, -1], [-1, 1]])  # A pair's cost depends on the difference of its two twists.


@dataclass(frozen=True, eq=False)
class PairTerm:
    """The metric between two members, at the patches that both cover.

    Attributes
    ----------
    fixed_index, moving_index : int
        The members.
    points : ndarray, shape (d, n)
        The sample points, in template space.
    fixed, moving : SampledImage
    derivatives : MetricDerivatives
    """

    fixed_index: int
    moving_index: int
    points: np.ndarray
    fixed: SampledImage
    moving: SampledImage
    derivatives: MetricDerivatives

    def compute_image_gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives (d, n) of each sample's cost by its displacement in the fixed and the moving image."""
        return (
            self.fixed.gradient * self.derivatives.fixed_derivative,
            self.moving.gradient * self.derivatives.moving_derivative,
        )

    def compute_esm_gradients(self) -> np.ndarray:
        """Return the symmetric (ESM) derivatives (d, n) for the moving member. The fixed member's are the negative."""
        fixed_gradients, moving_gradients = self.compute_image_gradients()
        return 0.5 * (moving_gradients - fixed_gradients)


@dataclass(frozen=True, eq=False)
class GroupState:
    """The members' ``samples`` under ``poses``, and for a pointwise metric each sample's Parzen density."""

    poses: np.ndarray
    samples: list[SampledImage]
    densities: list[np.ndarray] | None = None


class JointProblem:
    """A metric of a group near given poses, as a ``NewtonProblem``.

    A step has ``member_count * len(basis)`` elements. One of length 1 displaces the members by 1 mm, as a root mean
    square over all of them.

    Parameters
    ----------
    volumes : sequence of Volume
        The members at one pyramid level.
    shared : SharedSamples
    poses : ndarray, shape (n, d + 1, d + 1)
        The initial matrices from template points to member points.
    metric : str
        A key of ``GROUP_METRICS``.
    model : {"rigid", "affine"}
    method : {"esm", "gauss-newton"}
    """

    def __init__(
        self, volumes: Sequence[Volume], shared: SharedSamples, poses: np.ndarray, metric: str, model: str, method: str
    ) -> None:
        self.shared, self.method, self.member_count = shared, method, len(volumes)
        self._volumes, self._metric = volumes, metric
        points = shared.samples.points
        points = points[:, :: max(1, points.shape[1] // _BASIS_POINT_COUNT)].astype(np.float64)
        basis = lie_group.build_twist_basis(model, points, float(shared.spacing.min()) / 2)
        self.basis = basis * self.member_count**0.5
        self._ordered_pairs = list(shared.pairs)
        if metric == "cr":  # The correlation ratio is not symmetric.
            self._ordered_pairs += [(moving, fixed) for fixed, moving in shared.pairs]
        # Only the grids and intensity units are kept, because `volumes` may load its items lazily.
        self._headers = [replace(volume, values=np.empty(0), valid_fraction=None, mask=None) for volume in volumes]
        self.grids = [header.grid for header in self._headers]
        self._initial_samples = self._sample_members(poses)
        self.initial_state = self._add_densities(self._initial_samples)

    def apply_step(self, state: GroupState, step: np.ndarray) -> GroupState:
        """Evaluate the metric after ``step``, from which the mean twist is removed."""
        increments = step.reshape(self.member_count, -1)
        poses = [
            lie_group.apply_increment(pose, self.basis, increment)
            for pose, increment in zip(state.poses, increments - increments.mean(axis=0), strict=True)
        ]
        return self._add_densities(self._sample_members(np.array(poses)))

    def compute_score(self, state: GroupState) -> np.ndarray:
        """Compute the gradient of the summed cost with respect to a step."""
        score = np.zeros((self.member_count, len(self.basis)))
        for term in self.iterate_terms(state):
            if self.method == "esm":
                moving_score = lie_group.sum_jacobian(self.basis, term.points, term.compute_esm_gradients())
                fixed_score = -moving_score
            else:
                fixed_score, moving_score = (
                    lie_group.sum_jacobian(self.basis, term.points, gradients)
                    for gradients in term.compute_image_gradients()
                )
            score[term.fixed_index] += fixed_score
            score[term.moving_index] += moving_score
        return np.asarray(score - score.mean(axis=0)).ravel()

    def compute_hessian(self, state: GroupState) -> np.ndarray:
        """Compute the Gauss-Newton Hessian of the summed cost."""
        blocks = []
        for term in self.iterate_terms(state):
            moving_factor, fixed_factor = term.derivatives.compute_hessian_factors()
            vectors = -fixed_factor * term.fixed.gradient, moving_factor * term.moving.gradient
            if self.method == "esm":
                jacobian = lie_group.compute_jacobian(self.basis, term.points, (vectors[1] - vectors[0]) / 2)
                blocks.append(np.kron(_PAIR_SIGNS, np.einsum("pn,qn", jacobian, jacobian)))
            else:
                jacobian = np.vstack([lie_group.compute_jacobian(self.basis, term.points, side) for side in vectors])
                blocks.append(np.einsum("pn,qn", jacobian, jacobian))
        return self._assemble_blocks(blocks)

    def compute_score_jacobian(
        self, state: GroupState, step_length: float, on_iteration: Callable[[], None]
    ) -> np.ndarray:
        """Differentiate the ESM score by displacing each pair's moving member ``step_length`` mm along each twist."""
        parameter_count, increment = len(self.basis), step_length / self.member_count**0.5
        jacobians = np.zeros((len(self._ordered_pairs), parameter_count, parameter_count))
        for parameter_index, twist in enumerate(self.basis):
            for sign in (1, -1):
                on_iteration()
                displaced = self._sample_members(state.poses @ lie_group.compute_exponential(sign * increment * twist))
                scores = [
                    lie_group.sum_jacobian(self.basis, term.points, term.compute_esm_gradients())
                    for term in self.iterate_terms(state, displaced)
                ]
                jacobians[:, parameter_index] += sign * np.array(scores) / (2 * increment)
        return self._assemble_blocks([np.kron(_PAIR_SIGNS, (jacobian + jacobian.T) / 2) for jacobian in jacobians])

    def iterate_terms(self, state: GroupState, moving_state: GroupState | None = None) -> Iterator[PairTerm]:
        """Yield the term of each pair. The moving member's samples come from ``moving_state`` if it is given."""
        shared = self.shared
        for fixed_index, moving_index in self._ordered_pairs:
            fixed_patches = shared.find_common_patches(fixed_index, moving_index)
            moving_patches = shared.find_common_patches(moving_index, fixed_index)
            fixed = self._select_patches(state.samples[fixed_index], fixed_patches)
            moving = self._select_patches((moving_state or state).samples[moving_index], moving_patches)
            points = shared.select_points(shared.patch_indices[fixed_index].take(fixed_patches))
            if state.densities is None:
                voxel_count = shared.samples.voxel_count * fixed_patches.size / shared.coverage.shape[1]
                samples = replace(shared.samples, points=points, voxel_count=voxel_count, fixed=fixed)
                initial = shared.select_patches(self._initial_samples.samples[moving_index].intensity, moving_patches)
                headers = self._headers[fixed_index], self._headers[moving_index]
                derivatives = build_metric(self._metric, samples, *headers, initial)(moving.intensity)
            else:
                weights = 1 / state.densities[fixed_index].take(fixed_patches)
                weights += 1 / state.densities[moving_index].take(moving_patches)
                derivatives = self._differentiate_pointwise(fixed_index, moving_index, fixed, moving, weights)
            yield PairTerm(fixed_index, moving_index, points, fixed, moving, derivatives)

    def iterate_pair_samples(self, state: GroupState) -> Iterator[tuple[int, int, SampledImage, SampledImage]]:
        """Yield the two indices of each pair, and the two members' samples at their common patches."""
        for fixed_index, moving_index in self.shared.pairs:
            fixed, moving = (
                self._select_patches(state.samples[member], self.shared.find_common_patches(member, partner))
                for member, partner in ((fixed_index, moving_index), (moving_index, fixed_index))
            )
            yield fixed_index, moving_index, fixed, moving

    def compute_edge_agreements(self, state: GroupState) -> np.ndarray:
        """Compute each member's edge agreement with its partners, weighted by the size of each overlap."""
        totals, sample_counts = np.zeros((2, self.member_count))
        for fixed_index, moving_index, fixed, moving in self.iterate_pair_samples(state):
            members = [fixed_index, moving_index]
            totals[members] += fixed.intensity.size * correlate_orientations(fixed.gradient, moving.gradient)
            sample_counts[members] += fixed.intensity.size
        return np.asarray(totals / np.maximum(sample_counts, 1))

    @cached_property
    def intensity_scalings(self) -> np.ndarray:
        """The (gain, offset) of each member, shape (n, 2), that best equalises the mean and variance in overlaps."""
        statistics = []
        for _, _, fixed, moving in self.iterate_pair_samples(self._initial_samples):
            intensities = np.array([fixed.intensity, moving.intensity])
            statistics.append([fixed.intensity.size**0.5, *intensities.mean(axis=1), *intensities.std(axis=1)])
        weights, fixed_means, moving_means, fixed_sigmas, moving_sigmas = np.array(statistics, float).T
        fixed_indices, moving_indices = np.array(self.shared.pairs).T
        identity = np.eye(self.member_count)
        design = weights[:, None] * (identity[fixed_indices] - identity[moving_indices])
        solver = np.linalg.pinv(design.T @ design, 1e-10, hermitian=True) @ (design.T * weights)
        gains = np.exp(solver @ np.log((moving_sigmas + 1e-4) / (fixed_sigmas + 1e-4)))
        offsets = solver @ (gains[moving_indices] * moving_means - gains[fixed_indices] * fixed_means)
        return np.column_stack([gains, offsets])

    @cached_property
    def _bandwidth(self) -> float:
        """The Parzen bandwidth. Voxel variance is the limit of congealing for an infinite one."""
        if self._metric == "variance":
            return np.inf
        pairs = self.iterate_pair_samples(self._initial_samples)
        mean_deviation = float(np.median([np.abs(self._compute_differences(*pair)).mean() for pair in pairs]))
        return max(_MIN_BANDWIDTH, _BANDWIDTH_SIGMAS * _SIGMA_PER_MEAN_DEVIATION * mean_deviation)

    def _compute_differences(
        self, fixed_index: int, moving_index: int, fixed: SampledImage, moving: SampledImage
    ) -> np.ndarray:
        """Return the moving intensities minus the fixed ones, after ``intensity_scalings``."""
        fixed_gain, fixed_offset = self.intensity_scalings[fixed_index].tolist()
        moving_gain, moving_offset = self.intensity_scalings[moving_index].tolist()
        return np.asarray(
            moving_gain * moving.intensity - fixed_gain * fixed.intensity + (moving_offset - fixed_offset)
        )

    def _evaluate_kernel(self, differences: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * (differences / self._bandwidth) ** 2)

    def _differentiate_pointwise(
        self, fixed_index: int, moving_index: int, fixed: SampledImage, moving: SampledImage, weights: np.ndarray
    ) -> MetricDerivatives:
        """Return a pair's part of a pointwise metric, as a weighted squared difference."""
        differences = self._compute_differences(fixed_index, moving_index, fixed, moving)
        weights = weights * self._evaluate_kernel(differences)
        fixed_gain, moving_gain = self.intensity_scalings[[fixed_index, moving_index], 0].tolist()
        residuals, root_weights = weights * differences, np.sqrt(weights)
        return MetricDerivatives(
            cost=float(np.mean(residuals * differences)),
            fixed_derivative=-fixed_gain * residuals,
            moving_derivative=moving_gain * residuals,
            compute_hessian_factors=lambda: (moving_gain * root_weights, fixed_gain * root_weights),
        )

    def _add_densities(self, state: GroupState) -> GroupState:
        """For a pointwise metric, add the Parzen density of each intensity among the members' at the same point."""
        if self._metric not in POINTWISE_METRICS:
            return state
        densities = [np.ones(indices.size, np.float32) for indices in self.shared.patch_indices]
        for fixed_index, moving_index, fixed, moving in self.iterate_pair_samples(state):
            kernel = self._evaluate_kernel(self._compute_differences(fixed_index, moving_index, fixed, moving))
            densities[fixed_index][self.shared.find_common_patches(fixed_index, moving_index)] += kernel
            densities[moving_index][self.shared.find_common_patches(moving_index, fixed_index)] += kernel
        return replace(state, densities=densities)

    def _sample_members(self, poses: np.ndarray) -> GroupState:
        samples = [
            sample_image(volume, self.shared.select_points(patch_indices), pose)
            for volume, patch_indices, pose in zip(self._volumes, self.shared.patch_indices, poses, strict=True)
        ]
        return GroupState(poses, samples)

    def _select_patches(self, samples: SampledImage, patch_indices: np.ndarray) -> SampledImage:
        select_patches = self.shared.select_patches
        return SampledImage(
            select_patches(samples.intensity, patch_indices), select_patches(samples.gradient, patch_indices)
        )

    def _assemble_blocks(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Sum the pairs' (2p, 2p) ``blocks`` into one matrix, with the mean twist decoupled and regularised."""
        member_count, parameter_count = self.member_count, len(self.basis)
        parameters = range(parameter_count)
        matrix = np.zeros((member_count, parameter_count, member_count, parameter_count))
        for pair, block in zip(self._ordered_pairs, blocks, strict=True):
            matrix[np.ix_(pair, parameters, pair, parameters)] += block.reshape(2, parameter_count, 2, parameter_count)
        matrix -= matrix.mean(axis=0)
        matrix -= matrix.mean(axis=2, keepdims=True)
        mean_eigenvalue = np.abs(np.einsum("ipip", matrix)) / (member_count * parameter_count)
        matrix += mean_eigenvalue / member_count * np.eye(parameter_count)[:, None]
        return matrix.reshape(member_count * parameter_count, -1)
