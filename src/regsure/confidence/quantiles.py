"""Quantiles of a Gaussian error whose covariance was estimated with a finite number of degrees of freedom."""

from __future__ import annotations

import functools

import numpy as np

from ..core.errors import InputError


def validate_level(level: float) -> None:
    """Raise ``InputError`` unless the confidence level is strictly between 0 and 1."""
    if not 0 < level < 1:
        raise InputError(f"The confidence level is {level}. Give a probability between 0 and 1, such as 0.95.")


@functools.lru_cache(maxsize=256)
def compute_f_quantile(numerator_freedom: float, denominator_freedom: float, level: float) -> float:
    """Compute a quantile of the F distribution by quadrature. Importing scipy takes longer than a registration."""
    log_edges = np.sinh(np.linspace(-5, 5, 2001))
    log_centres = (log_edges[1:] + log_edges[:-1]) / 2
    log_ratio = np.log1p(numerator_freedom / denominator_freedom * np.exp(log_centres))
    log_density = (numerator_freedom * log_centres - (numerator_freedom + denominator_freedom) * log_ratio) / 2
    upper_tail = np.cumsum((np.exp(log_density - log_density.max()) * np.diff(log_edges))[::-1]) + 1e-300
    return float(np.exp(np.interp(np.log((1 - level) * upper_tail[-1]), np.log(upper_tail), log_edges[-2::-1])))


def compute_half_widths(covariance: np.ndarray, degrees_of_freedom: float, level: float) -> np.ndarray:
    """Compute the half-width of each parameter's Student interval, shape ``(p,)``, from a ``(p, p)`` covariance."""
    validate_level(level)
    return np.sqrt(compute_f_quantile(1, degrees_of_freedom, level) * np.diag(covariance).clip(0))


def compute_hotelling_limit(parameter_count: int, degrees_of_freedom: float, level: float) -> float:
    """Compute the bound on the squared Mahalanobis distance that defines the joint confidence region."""
    validate_level(level)
    residual_freedom = max(2.0, degrees_of_freedom - parameter_count + 1)
    scale = parameter_count * max(degrees_of_freedom, residual_freedom) / residual_freedom
    return scale * compute_f_quantile(parameter_count, residual_freedom, level)


def compute_error_radii(covariances: np.ndarray, degrees_of_freedom: float, level: float) -> np.ndarray:
    """Compute the radius that contains each point's error with probability ``level``.

    The squared error is approximated by a shifted, scaled chi-square with the same first three moments.

    Parameters
    ----------
    covariances : ndarray, shape (n, d, d)
        Error covariance at each point, in mm².
    degrees_of_freedom : float
        Degrees of freedom of the covariance estimate.
    level : float
        Confidence level, strictly between 0 and 1.

    Returns
    -------
    ndarray, shape (n,)
        Error radius at each point, in mm.
    """
    validate_level(level)
    covariances = np.asarray(covariances, np.float64)
    trace = np.einsum("naa->n", covariances) + 1e-300
    normalised = covariances / trace[:, None, None]
    square_trace = np.einsum("nab,nab->n", normalised, normalised) + 1e-30
    cube_trace = np.einsum("nab,nbc,nca->n", normalised, normalised, normalised) + 1e-45
    effective_rank = (square_trace**3 / cube_trace**2).clip(1, 3)
    ranks = np.linspace(1, 3, 9).tolist()
    quantiles = [rank * compute_f_quantile(rank, rank * degrees_of_freedom, level) for rank in ranks]
    excess = np.interp(effective_rank, ranks, quantiles) - effective_rank
    squared_radii = 1 + excess * np.sqrt(square_trace / effective_rank)
    # The approximation fails only in the far lower tail, where the largest axis alone gives a lower bound.
    lower_bound = square_trace * compute_f_quantile(1, degrees_of_freedom, min(level, 0.5))
    return np.sqrt(trace * np.maximum(squared_radii, lower_bound))
