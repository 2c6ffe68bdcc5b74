"""The sandwich covariance ``A⁻¹ V A⁻ᵀ`` of a pose, where A is the Jacobian of the score and V its covariance.

To first order, the error of a pose is the sum of the patches' influences, ``A⁻¹`` times their scores. Neighbouring
patches are correlated, so products of influences are summed under a Gaussian window. The window is as wide as leaves
enough effectively independent samples. The variance that the fit absorbs, and the degrees of freedom, follow from it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..images.grid import Grid, apply_affine
from ..metrics.sampling import Samples
from ..transforms.lie_group import make_homogeneous

SOLVER_TOLERANCE_VOXELS = 5e-4  # The precision of the optimiser in float32, and the floor of a standard error.
JACOBIAN_STEP_VOXELS = 0.15  # Of finite differences. Shorter steps measure noise, and longer ones saturate the score.
_MIN_EIGENVALUE_RATIO = 1e-3  # Limits the condition number of a pair's score Jacobian to 1000.
_INDEPENDENT_SAMPLES_PER_PARAMETER = 15  # Student's t is then within 3% of the normal quantile.
_CELLS_PER_SIGMA = 2  # Binning then widens the window by 2%.
_MAX_CELL_COUNT = 60_000  # Bounds the time for a mosaic.
INTERPOLATION_BIAS_VOXELS = 0.03  # The largest phase error of linear interpolation at 1.3 radians per voxel.


@dataclass(frozen=True, eq=False, kw_only=True)
class SandwichLayout:
    """Where the scores of a problem were sampled.

    Attributes
    ----------
    samples : Samples
    voxel_spacing : ndarray, shape (d,)
        Of the sampled pyramid level, in mm.
    spacing : float
        The nominal spacing of that level, in mm.
    parameter_count : int
        Of one pose.
    is_noise_only : bool
        Whether the residuals are noise, without a systematic part from different contrasts.
    pose_count : int
        Number of poses that are estimated together. A unit increment displaces one by ``sqrt(pose_count)`` mm.
    region_count : float
        Effective number of separate overlaps, each fitted by parameters of its own. It exceeds 1 in a mosaic.
    """

    samples: Samples
    voxel_spacing: np.ndarray
    spacing: float
    parameter_count: int
    is_noise_only: bool
    pose_count: int = 1
    region_count: float = 1.0


class SandwichProblem[State](Protocol):
    """The interface that ``estimate_covariance`` needs from a pair or a group."""

    @property
    def layout(self) -> SandwichLayout: ...

    def compute_influences(self, state: State) -> Iterable[np.ndarray]:
        """Yield, for each pose, the inverse score Jacobian times the patches' scores, shape ``(p, patch_count)``."""
        ...

    def compute_interpolation_covariance(self, state: State, pose_index: int) -> np.ndarray:
        """Call ``compute_interpolation_covariance`` for one pose, shape ``(p, p)``."""
        ...


@dataclass(frozen=True, eq=False)
class PoseCovariance:
    """The ``covariance`` of one pose's increment, its ``degrees_of_freedom``, and the remaining ``newton_step``."""

    covariance: np.ndarray
    degrees_of_freedom: float
    newton_step: np.ndarray


def estimate_covariance[State](problem: SandwichProblem[State], state: State) -> list[PoseCovariance]:
    """Estimate the covariance of each pose at ``state``: from the scores, the solver's tolerance and interpolation."""
    layout = problem.layout
    window = build_window(
        layout.samples, layout.voxel_spacing, round(layout.parameter_count * layout.region_count), 2 * layout.spacing
    )
    solver_variance = (SOLVER_TOLERANCE_VOXELS * layout.spacing) ** 2 / layout.pose_count
    results = []
    for pose_index, influences in enumerate(problem.compute_influences(state)):
        covariance, degrees_of_freedom = estimate_sum_covariance(
            influences,
            window,
            len(layout.voxel_spacing),
            is_noise_only=layout.is_noise_only,
            region_count=min(layout.region_count, max(1, layout.pose_count - 1)),
        )
        covariance += solver_variance * np.eye(layout.parameter_count)
        covariance += problem.compute_interpolation_covariance(state, pose_index)
        results.append(PoseCovariance(covariance, degrees_of_freedom, -influences.sum(axis=1)))
    return results


def invert_score_jacobian(jacobian: np.ndarray, pose_count: int = 1) -> tuple[np.ndarray, bool]:
    """Invert a symmetric score Jacobian, and tell whether it is positive definite.

    Small or negative eigenvalues are raised to a floor, which gives their directions a large variance. The floor falls
    with the square of ``pose_count``, as the least eigenvalue of a chain of overlapping images does.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(jacobian)
    min_eigenvalue = max(_MIN_EIGENVALUE_RATIO / pose_count**2 * np.abs(eigenvalues).max(), 1e-30)
    return eigenvectors / np.maximum(eigenvalues, min_eigenvalue) @ eigenvectors.T, bool(eigenvalues[0] > 0)


@dataclass(frozen=True, eq=False)
class Window:
    """A separable Gaussian window on a lattice: each patch's flat ``cell_indices``, and one of ``kernels`` per axis."""

    cell_indices: np.ndarray
    kernels: list[np.ndarray]

    def sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        """Sum ``values`` of shape ``(k, patch_count)`` within each cell, giving ``(k, cell_count)``."""
        cell_count = int(np.prod([len(kernel) for kernel in self.kernels]))
        return np.array([np.bincount(self.cell_indices, row, cell_count) for row in values])

    def sum_products(self, cell_sums: np.ndarray, power: int = 1) -> np.ndarray:
        """Sum the products of all pairs of cells, weighted by the window to a ``power``. The shape is ``(k, k)``."""
        smoothed = cell_sums.reshape(-1, *(len(kernel) for kernel in self.kernels))
        for kernel in self.kernels:
            smoothed = np.moveaxis(smoothed, 1, -1) @ kernel**power
        return np.einsum("an,bn", cell_sums, smoothed.reshape(cell_sums.shape))


def build_window(samples: Samples, voxel_spacing: np.ndarray, parameter_count: int, min_sigma: float) -> Window:
    """Build the window for an estimate of ``parameter_count`` parameters, with a sigma of at least ``min_sigma`` mm."""
    extent = samples.patch_positions.max(axis=1) + voxel_spacing
    window_volume = samples.voxel_count * voxel_spacing.prod() / (_INDEPENDENT_SAMPLES_PER_PARAMETER * parameter_count)
    # An axis shorter than the window lies wholly inside it, and the other axes share the remaining volume.
    for axis_index, length in enumerate(np.sort(extent)):
        width = window_volume ** (1 / (len(extent) - axis_index))
        window_volume /= min(length, width)
    sigma = max(width / np.sqrt(np.pi), min_sigma)
    cell_size = sigma / _CELLS_PER_SIGMA
    cell_size *= max(1.0, float(np.prod(np.maximum(extent / cell_size, 1)) / _MAX_CELL_COUNT) ** (1 / len(extent)))
    cell_indices, shape = samples.assign_cells(cell_size)
    axes = [np.arange(count) * length / count / sigma for count, length in zip(shape, extent, strict=True)]
    return Window(cell_indices, [np.exp(-0.5 * (positions[:, None] - positions) ** 2) for positions in axes])


def estimate_sum_covariance(
    influences: np.ndarray, window: Window, dimension: int, *, is_noise_only: bool = False, region_count: float = 1
) -> tuple[np.ndarray, float]:
    """Estimate the covariance of the sum of ``influences``, shape ``(p, patch_count)``, and its degrees of freedom.

    With ``is_noise_only``, correlation beyond the window is extrapolated. That would fail for systematic residuals,
    which are correlated along a whole outline but cancel around it. See ``SandwichLayout`` for ``region_count``.
    """
    parameter_count = len(influences)
    cell_sums, cell_weights = window.sum_by_cell(influences), window.sum_by_cell(influences**2)
    total_squares = cell_weights.sum(axis=1) + 1e-300
    cell_weights /= total_squares[:, None]

    def compute_retained_fraction(power: int) -> float:
        # At the optimum the influences sum to zero. Within one window they span about `dimension` parameters.
        absorbed_fraction = window.sum_products(cell_weights.mean(axis=0, keepdims=True), power).item()
        return max(0.1, 1 - region_count * absorbed_fraction * parameter_count / min(parameter_count, dimension))

    covariance = window.sum_products(cell_sums) / compute_retained_fraction(1)
    if is_noise_only:
        # Under Gaussian correlation the window retains (1 + x)^(-d/2) of the variance, and its square (1 + 2x)^(-d/2).
        narrow_covariance = window.sum_products(cell_sums, 2) / compute_retained_fraction(2)
        wide, narrow = (np.diag(matrix) @ (1 / total_squares) + 1e-300 for matrix in (covariance, narrow_covariance))
        ratio = float(np.clip((narrow / wide) ** (2 / dimension), 0.7, 1))
        covariance *= (ratio / (2 * ratio - 1)) ** (dimension / 2)
    effective_sample_count = 1 / max(np.diag(window.sum_products(cell_weights, 2)).mean(), 1e-6)
    return covariance, max(2.0, effective_sample_count * compute_retained_fraction(1))


def compute_lattice_phases(fixed: Grid, moving: Grid, matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Compute the phase, in radians along each moving axis, of the fixed voxel centres nearest ``points``.

    ``points`` and the result have shape ``(d, n)``. A phase of 0 means that ``matrix`` maps onto a moving voxel centre.
    """
    indices = np.rint(fixed.compute_indices(points))
    return 2 * np.pi * (apply_affine(moving.to_index @ matrix @ fixed.to_physical, indices) % 1)


def compute_interpolation_covariance(
    fixed: Grid, moving: Grid, matrix: np.ndarray, basis: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Compute the covariance, in ``basis``, of the bias that sampling causes if two lattices are nearly parallel.

    Interpolation displaces sharp edges by the sine of the lattice phase. If the phase varies slowly, this looks like
    motion, and the scores cannot reveal it. ``points``, of shape ``(d, n)``, are fixed points in the overlap.
    """
    # The offsets keep points on a coarser lattice from aliasing the phase.
    points = points + fixed.to_physical[:-1, :-1] @ np.random.default_rng(0).integers(-4, 5, points.shape)
    sines = np.sin(compute_lattice_phases(fixed, moving, matrix, points))
    voxel_steps = np.linalg.solve(matrix[:-1, :-1], moving.to_physical[:-1, :-1]).T
    displacements = INTERPOLATION_BIAS_VOXELS * voxel_steps[:, :, None] * sines[:, None]
    design = (basis[:, :-1] @ make_homogeneous(points)).reshape(len(basis), -1)
    # The threshold drops twists that hardly displace coplanar points.
    increments = np.linalg.lstsq(design.T, displacements.reshape(len(sines), -1).T, rcond=1e-3)[0]
    return np.asarray(increments @ increments.T)
