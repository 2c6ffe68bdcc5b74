"""Similarity metrics that are functions of the joint density ``p[fixed bin, moving bin]``.

Each cost function returns the cost (lower is better) and its derivative with respect to ``p``, which is the cost of
one more sample in each bin. The metrics follow Zöllei, Fisher and Wells, "An Introduction to Statistical Methods of
Medical Image Registration".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..images.interpolation import interpolate_with_gradient, locate_cells
from ..images.smoothing import smooth_array

type CostAndDerivative = tuple[float, np.ndarray]

# These three were chosen during development, and their sensitivity has not been measured.
_MAPPING_SEGMENT_COUNT = 128  # Linear segments of the mapping from intensity to bin.
_RANGE_PADDING = 0.05  # Fraction of the intensity range added at each end, for the Parzen window.
_UNIFORM_FRACTION = 0.01  # Weight of a uniform density, which keeps logarithms finite and limits outliers' influence.


@dataclass(frozen=True, eq=False)
class IntensityBins:
    """A monotonic mapping from intensity to a continuous bin index.

    Attributes
    ----------
    count : int
        Number of bins.
    low, high : float
        Intensities of the first and the last bin.
    mapping : ndarray
        Bin index at evenly spaced intensities from ``low`` to ``high``.
    """

    count: int
    low: float
    high: float
    mapping: np.ndarray

    @classmethod
    def from_intensities(cls, intensities: np.ndarray, count: int, uniform: bool = False) -> IntensityBins:
        """Fit ``count`` bins to the central 99.6% of ``intensities``.

        Unless ``uniform`` is set, the density of the bins is the square root of that of the intensities: halfway
        between equal widths and equal counts. This resolves soft tissue in CT and PET.
        """
        ordered = np.sort(intensities[:: max(1, intensities.size // 4000)])
        tail_count = ordered.size // 500
        low, high = float(ordered[tail_count]), float(ordered[-1 - tail_count])
        padding = _RANGE_PADDING * max(high - low, 1e-3)
        low, high = low - padding, high + padding
        density = np.ones(_MAPPING_SEGMENT_COUNT)
        if not uniform:
            histogram = np.diff(np.searchsorted(ordered, np.linspace(low, high, _MAPPING_SEGMENT_COUNT + 1)))
            density = np.sqrt(smooth_array(histogram + 0.1 * histogram.mean(), [2.5]))
        mapping = np.zeros(_MAPPING_SEGMENT_COUNT + 1, np.float32)
        mapping[1:] = density.cumsum() * ((count - 1) / density.sum())
        return cls(count, low, high, mapping)

    def locate(self, intensities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the continuous bin index of each intensity, and its derivative with respect to the intensity."""
        segments_per_unit = np.float32((len(self.mapping) - 1) / (self.high - self.low))
        positions = (intensities - np.float32(self.low)) * segments_per_unit
        indices, derivatives = interpolate_with_gradient(self.mapping, positions[None])
        return indices, derivatives[0] * segments_per_unit


# Uniform bins over the scaled intensities of a Volume. Stored priors depend on these values.
PRIOR_BINS = IntensityBins(48, -0.25, 1.25, np.array([0, 47], np.float32))


def apply_parzen_window(table: np.ndarray) -> np.ndarray:
    """Smooth a joint histogram with a Gaussian of one bin."""
    return smooth_array(table, [1.0, 1.0]).astype(np.float64)


def estimate_joint_density(bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
    """Estimate the Parzen density, ``(bin_count, bin_count)``, from continuous ``bin_indices`` of shape ``(2, n)``."""
    cells, (row_stride, column_stride), (row_fraction, column_fraction) = locate_cells((bin_count,) * 2, bin_indices)
    product = row_fraction * column_fraction
    histogram = np.zeros(bin_count**2)
    for offset, weights in (
        (0, 1 - row_fraction - column_fraction + product),
        (column_stride, column_fraction - product),
        (row_stride, row_fraction - product),
        (row_stride + column_stride, product),
    ):
        histogram[offset:] += np.bincount(cells, weights, histogram.size)[: histogram.size - offset]
    density = apply_parzen_window(histogram.reshape(bin_count, bin_count)).clip(0)
    return (1 - _UNIFORM_FRACTION) * density / density.sum() + _UNIFORM_FRACTION / density.size


def compute_entropy_cost(density: np.ndarray) -> CostAndDerivative:
    """Compute the entropy of ``density``, in nats."""
    return compute_prior_likelihood_cost(density, density)


def _sum_marginal_entropies(density: np.ndarray) -> CostAndDerivative:
    fixed_entropy, fixed_derivative = compute_entropy_cost(density.sum(axis=1, keepdims=True))
    moving_entropy, moving_derivative = compute_entropy_cost(density.sum(axis=0, keepdims=True))
    return fixed_entropy + moving_entropy, fixed_derivative + moving_derivative


def compute_mutual_information_cost(density: np.ndarray) -> CostAndDerivative:
    """Compute the negative mutual information, in nats."""
    joint, joint_derivative = compute_entropy_cost(density)
    marginal, marginal_derivative = _sum_marginal_entropies(density)
    return joint - marginal, joint_derivative - marginal_derivative


def compute_normalised_mutual_information_cost(density: np.ndarray) -> CostAndDerivative:
    """Compute the negative ratio of the summed marginal entropies to the joint entropy."""
    joint, joint_derivative = compute_entropy_cost(density)
    marginal, marginal_derivative = _sum_marginal_entropies(density)
    return -marginal / joint, (marginal / joint * joint_derivative - marginal_derivative) / joint


def _compute_row_moments(density: np.ndarray, intensities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probability, mean and variance of each row, with ``intensities`` as the columns' values."""
    probability = density.sum(axis=1, keepdims=True)
    mean = (density * intensities).sum(axis=1, keepdims=True) / probability
    return probability, mean, (density * (intensities - mean) ** 2).sum(axis=1, keepdims=True) / probability


def compute_correlation_ratio_cost(density: np.ndarray) -> CostAndDerivative:
    """Compute the negative correlation ratio of the moving intensity given the fixed intensity."""
    intensities = np.arange(density.shape[1])
    probability, mean, variance = _compute_row_moments(density, intensities)
    _, total_mean, total_variance = _compute_row_moments(density.sum(axis=0, keepdims=True), intensities)
    unexplained = float((probability * variance).sum() / total_variance.item())
    derivative = ((intensities - mean) ** 2 - unexplained * (intensities - total_mean) ** 2) / total_variance
    return unexplained - 1, derivative


def compute_woods_cost(density: np.ndarray) -> CostAndDerivative:
    """Compute Woods' ratio uniformity. Intensities are measured from below the lowest bin, so they are positive."""
    intensities = np.arange(density.shape[1]) + 0.25 * density.shape[1]
    probability, mean, variance = _compute_row_moments(density, intensities)
    sigma, deviation = np.sqrt(variance), intensities - mean
    derivative = (deviation**2 + variance) / (2 * sigma * mean) - sigma * deviation / mean**2
    return float((probability * sigma / mean).sum()), derivative


def compute_prior_likelihood_cost(density: np.ndarray, prior: np.ndarray) -> CostAndDerivative:
    """Compute the mean negative log-likelihood of ``density`` under ``prior``."""
    derivative = -np.log(prior)
    return float((density * derivative).sum()), derivative


def compute_prior_divergence_cost(density: np.ndarray, prior: np.ndarray) -> CostAndDerivative:
    """Compute the Kullback-Leibler divergence of ``density`` from ``prior``."""
    derivative = np.log(density / prior)
    return float((density * derivative).sum()), derivative
