"""The fitted relation between the error signals of a displacement field and its error radius."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

CALIBRATED_LEVEL = 0.95
# Dimensionless. `error_calibration calibrate` in the benchmarks fits them by quantile regression on the logarithm of
# the error, on subjects that the scoring does not use. Fit them again after any change to the deformable engine.
SIGNAL_WEIGHTS = {
    "inconsistency": 1.1,
    "mean_inconsistency": 2.11,
    "relaxation": 1.15,
    "unexplained_strain": 16.0,
    "unsupported_distance": 0.906,
    "voxel_size": 0.1,
}
# Of the multivariate t distribution that gives other confidence levels. The same command fits it to the quantiles of
# the error over the radius.
DEGREES_OF_FREEDOM = 2.8


def predict_radii(lengths: Mapping[str, np.ndarray], weights: Mapping[str, float] = SIGNAL_WEIGHTS) -> np.ndarray:
    """Combine the signals in quadrature into the radius that contains the error with probability 95%."""
    return np.sqrt(sum((weight * lengths[name]) ** 2 for name, weight in weights.items()))
