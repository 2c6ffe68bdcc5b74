"""Similarity metrics on scattered samples, each as a cost with derivatives with respect to both intensities."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..images.interpolation import interpolate
from ..images.smoothing import compute_gradient
from ..images.volume import Volume
from . import histogram
from .histogram import PRIOR_BINS, CostAndDerivative, IntensityBins
from .sampling import Samples

METRICS = {
    "ssd": "mean squared difference",
    "ncc": "normalised cross-correlation",
    "local-ncc": "local correlation",
    "cr": "correlation ratio",
    "local-cr": "local correlation ratio",
    "woods": "Woods' ratio uniformity",
    "entropy": "joint entropy",
    "mi": "mutual information",
    "nmi": "normalised mutual information",
    "mla": "log-likelihood under the prior",
    "kl": "divergence from the prior",
}
# For each local metric: the points along a side of a patch, and their distance in voxels. These are the smallest
# patches that leave a residual after the fit; wider ones remove less of the bias between contrasts.
PATCH_GEOMETRY = {"local-ncc": (3, 1.0), "local-cr": (4, 1.2)}
PRIOR_METRICS = ("mla", "kl")
HIGHER_IS_BETTER = ("ncc", "local-ncc", "cr", "local-cr", "mi", "nmi", "mla")
_HISTOGRAM_COSTS: dict[str, Callable[..., CostAndDerivative]] = {
    "cr": histogram.compute_correlation_ratio_cost,
    "woods": histogram.compute_woods_cost,
    "entropy": histogram.compute_entropy_cost,
    "mi": histogram.compute_mutual_information_cost,
    "nmi": histogram.compute_normalised_mutual_information_cost,
    "mla": histogram.compute_prior_likelihood_cost,
    "kl": histogram.compute_prior_divergence_cost,
}


@dataclass(frozen=True, eq=False)
class MetricDerivatives:
    """A metric's cost and derivatives at one set of moving intensities.

    Attributes
    ----------
    cost : float
        Lower is better.
    fixed_derivative, moving_derivative : ndarray, shape (n,)
        n times the derivative of the cost with respect to each sample's fixed and moving intensity.
    compute_hessian_factors : callable
        Returns ``(a, b)`` such that, near the optimum, a sample's cost is about ``(a dm - b df)² / 2`` for changes
        ``dm`` and ``df`` of its moving and fixed intensity.
    """

    cost: float
    fixed_derivative: np.ndarray
    moving_derivative: np.ndarray
    compute_hessian_factors: Callable[[], tuple[np.ndarray | float, np.ndarray | float]]


type MetricFunction = Callable[[np.ndarray], MetricDerivatives]


def build_metric(
    metric: str,
    samples: Samples,
    fixed: Volume,
    moving: Volume,
    initial_intensities: np.ndarray,
    prior: np.ndarray | None = None,
) -> MetricFunction:
    """Build the function from the moving intensities at ``samples`` to the metric's cost and derivatives.

    Parameters
    ----------
    metric : str
        A key of ``METRICS``.
    samples : Samples
    fixed, moving : Volume
        Only their intensity scales are used.
    initial_intensities : ndarray, shape (m,)
        Moving intensities near the pose at which the metric will be used. They determine the histogram bins.
    prior : ndarray, optional
        Joint density over ``PRIOR_BINS``, for ``PRIOR_METRICS``.
    """
    intensities = samples.fixed.intensity
    if metric == "ssd":
        return functools.partial(_compute_squared_difference, intensities, fixed, moving)
    if metric == "ncc":
        return functools.partial(_compute_correlation, *_standardise_intensities(intensities))
    if metric in PATCH_GEOMETRY:
        return _LocalRegressionMetric(samples, quadratic=metric == "local-cr")
    compute_cost = _HISTOGRAM_COSTS[metric]
    if metric in PRIOR_METRICS:
        return _HistogramMetric(functools.partial(compute_cost, prior=prior), intensities, PRIOR_BINS, PRIOR_BINS)
    # The optimal bin count of a histogram grows as the cube root of its sample count.
    bin_count = int(np.clip(1.5 * min(samples.count, samples.voxel_count) ** (1 / 3), 12, 64))
    fixed_bins = IntensityBins.from_intensities(intensities, bin_count)
    # The correlation ratio and Woods' ratio use variances of the moving intensity, so its bins must be uniform.
    moving_bins = IntensityBins.from_intensities(initial_intensities, bin_count, uniform=metric in ("cr", "woods"))
    return _HistogramMetric(compute_cost, intensities, fixed_bins, moving_bins)


def convert_cost_to_value(metric: str, cost: float, fixed_scale: float) -> float:
    """Convert a cost to the metric's conventional value. ``fixed_scale`` is the fixed ``Volume.scale``."""
    if metric == "ssd":
        return cost * fixed_scale**2
    if metric in PATCH_GEOMETRY:
        explained_fraction = 1 - float(np.exp(2 * cost))
        return explained_fraction if metric == "local-cr" else max(explained_fraction, 0) ** 0.5
    return -cost if metric in HIGHER_IS_BETTER else cost


def _compute_squared_difference(
    fixed_intensities: np.ndarray, fixed: Volume, moving: Volume, moving_intensities: np.ndarray
) -> MetricDerivatives:
    """Compute the mean squared difference of the original intensities, divided by the fixed range squared."""
    gain, offset = moving.scale / fixed.scale, (moving.offset - fixed.offset) / fixed.scale
    difference = moving_intensities * np.float32(gain) + np.float32(offset) - fixed_intensities
    factors = (np.sqrt(2) * gain, np.sqrt(2))
    cost = float(np.mean(difference**2))
    return MetricDerivatives(cost, -2 * difference, np.float32(2 * gain) * difference, lambda: factors)


def _standardise_intensities(intensities: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the z-scores and the standard deviation."""
    centred = intensities - intensities.mean()
    sigma = float(np.sqrt(np.mean(centred**2))) + 1e-6
    return centred / sigma, sigma


def _compute_correlation(fixed: np.ndarray, fixed_sigma: float, moving_intensities: np.ndarray) -> MetricDerivatives:
    """Compute the negative absolute correlation with the z-scores ``fixed``, so that an inverted image aligns too."""
    moving, moving_sigma = _standardise_intensities(moving_intensities)
    correlation = float(np.mean(fixed * moving))
    sign = -1.0 if correlation < 0 else 1.0
    return MetricDerivatives(
        cost=-abs(correlation),
        fixed_derivative=(abs(correlation) * fixed - sign * moving) / fixed_sigma,
        moving_derivative=(abs(correlation) * moving - sign * fixed) / moving_sigma,
        compute_hessian_factors=lambda: (1 / moving_sigma, sign / fixed_sigma),
    )


class _HistogramMetric:
    """A cost of the joint density, differentiated through the Parzen window."""

    def __init__(
        self,
        compute_cost: Callable[[np.ndarray], CostAndDerivative],
        fixed_intensities: np.ndarray,
        fixed_bins: IntensityBins,
        moving_bins: IntensityBins,
    ) -> None:
        self.compute_cost, self.moving_bins = compute_cost, moving_bins
        self.rows, self.row_derivative = fixed_bins.locate(fixed_intensities)

    def __call__(self, moving_intensities: np.ndarray) -> MetricDerivatives:
        columns, column_derivative = self.moving_bins.locate(moving_intensities)
        bin_indices = np.array([self.rows, columns])
        cost, bin_costs = self.compute_cost(histogram.estimate_joint_density(bin_indices, self.moving_bins.count))
        cost_gradient = compute_gradient(histogram.apply_parzen_window(bin_costs).astype(np.float32))
        along_rows, along_columns = interpolate(cost_gradient, bin_indices)

        def compute_hessian_factors() -> tuple[np.ndarray, np.ndarray]:
            hessian = compute_gradient(cost_gradient, 2)
            limit, moving_factor = np.sqrt(hessian[0, 0].clip(0)), np.sqrt(hessian[1, 1].clip(0))
            fixed_factor = (-hessian[0, 1] / (moving_factor + 1e-6)).clip(-limit, limit)
            moving_factor, fixed_factor = interpolate(np.array([moving_factor, fixed_factor]), bin_indices)
            return moving_factor * column_derivative, fixed_factor * self.row_derivative

        return MetricDerivatives(
            cost, along_rows * self.row_derivative, along_columns * column_derivative, compute_hessian_factors
        )


class _LocalRegressionMetric:
    """Linear or ``quadratic`` regression of the moving intensity on the fixed intensity within each patch.

    The cost is half the mean logarithm of the unexplained fraction of the variance, which weights each patch by the
    quality of its fit.
    """

    def __init__(self, samples: Samples, *, quadratic: bool) -> None:
        self.samples = samples
        linear_term = self._centre_patches(samples.fixed.intensity)
        variance = _compute_patch_covariance(linear_term, linear_term)
        # The ridge terms, relative to mean_variance, stop a nearly constant patch from explaining anything.
        mean_variance = float(variance.mean()) + 1e-12
        self.regressors = [linear_term]
        self.regressor_derivatives = [np.ones_like(variance)]
        self.regressor_variances = [variance + 0.01 * mean_variance]
        if quadratic:
            projection = _compute_patch_covariance(linear_term**2, linear_term) / (variance + 1e-12)
            quadratic_term = linear_term**2 - variance - projection * linear_term  # Orthogonal to linear_term.
            self.regressors.append(quadratic_term)
            self.regressor_derivatives.append(2 * linear_term - projection)
            quadratic_variance = _compute_patch_covariance(quadratic_term, quadratic_term)
            self.regressor_variances.append(quadratic_variance + (0.1 * mean_variance) ** 2)

    def _centre_patches(self, intensities: np.ndarray) -> np.ndarray:
        patches = self.samples.group_by_patch(intensities)
        return patches - patches.mean(axis=0)

    def __call__(self, moving_intensities: np.ndarray) -> MetricDerivatives:
        centred = self._centre_patches(moving_intensities)
        residual, slope = centred, np.float32(0)
        for regressor, derivative, variance in zip(
            self.regressors, self.regressor_derivatives, self.regressor_variances, strict=True
        ):
            coefficient = _compute_patch_covariance(centred, regressor) / variance
            residual, slope = residual - coefficient * regressor, slope + coefficient * derivative
        total = _compute_patch_covariance(centred, centred)
        unexplained = _compute_patch_covariance(residual, centred)
        # Without min_variance, a patch with a tiny residual would outweigh all others.
        min_variance = np.float32(0.25 * unexplained.mean() + 1e-3 * total.mean() + 1e-12)
        total, unexplained = total + min_variance, unexplained + min_variance
        weighted_residual = residual / unexplained

        def compute_hessian_factors() -> tuple[np.ndarray, np.ndarray]:
            moving_factor = np.broadcast_to(np.sqrt((1 / unexplained - 1 / total).clip(0)), centred.shape)
            return moving_factor.ravel(), np.broadcast_to(slope / np.sqrt(unexplained), centred.shape).ravel()

        return MetricDerivatives(
            cost=0.5 * float(np.log(unexplained / total).mean()),
            fixed_derivative=(weighted_residual * -slope).ravel(),
            moving_derivative=(weighted_residual - centred / total).ravel(),
            compute_hessian_factors=compute_hessian_factors,
        )


def _compute_patch_covariance(centred: np.ndarray, other_centred: np.ndarray) -> np.ndarray:
    """Return the mean product over each patch of two arrays of shape ``(patch size, patch count)``."""
    return np.einsum("kn,kn->n", centred, other_centred) / np.float32(len(centred))
