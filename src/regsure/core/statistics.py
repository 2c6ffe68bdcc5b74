"""Statistics that several packages share."""

from __future__ import annotations

import numpy as np

OUTLIER_Z_SCORE = 3.5  # Robust standard deviations below the median: the usual limit of the modified z-score.
MIN_OUTLIER_DROP = 0.15  # Fraction of the median, so that a group in close agreement has no outliers. Empirical.
MAD_TO_STANDARD_DEVIATION = 1.4826  # For a normal distribution.


def compute_geometric_mean(values: np.ndarray) -> float:
    """Compute the geometric mean of positive ``values``. Of a spacing, it is the side of a cube of equal volume."""
    return float(np.exp(np.log(values).mean()))


def find_outlier_indices(agreement: np.ndarray) -> list[int]:
    """Find the entries of ``agreement`` that lie far below its median."""
    median = np.median(agreement)
    standard_deviation = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(agreement - median))
    min_drop = max(OUTLIER_Z_SCORE * standard_deviation, MIN_OUTLIER_DROP * median)
    return np.flatnonzero(median - agreement > min_drop).tolist()
