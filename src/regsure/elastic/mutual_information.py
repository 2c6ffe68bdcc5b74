"""Mutual information as a data term of deformable registration."""

from __future__ import annotations

import itertools

import numpy as np

from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume
from ..transforms.displacement_field import DisplacementField, broadcast_per_axis, resample_aligned
from .cost_terms import POOLING_SIGMA, Linearisation

# Tuned on the tuning splits of elastic_pairs.
BIN_COUNT = 24
MOVING_BIN_OVERSAMPLING = 4  # Sub-bins per bin of the moving intensity, whose derivative is needed.
PARZEN_SIGMA = 1.0  # Bins.
OUTLIER_RATIO = 0.05  # Added to p(f, m) / (p(f) p(m)), so that an intensity pair that is seldom seen exerts no force.
COST_WEIGHT = 0.3  # Per nat, relative to a feature-difference cost near 1.


class MutualInformationCost:
    """Minus the mutual information of each layer of two stacks, whose values must lie between 0 and 1.

    The joint histogram is estimated again at every linearisation. The Hessian is the Fisher information of the moving
    intensity given the fixed one, so a weak intensity relation gives a weak term.
    """

    def __init__(self, fixed: Volume, moving: Volume) -> None:
        self.grid = fixed.grid
        self._fixed_weights, self._moving_weights = fixed.compute_sample_weights(), moving.compute_sample_weights()
        self._moving_bins = moving.values.clip(0, 1) * np.float32(BIN_COUNT - 1)
        layer_offsets = BIN_COUNT * np.arange(len(fixed.values)).reshape(-1, *[1] * self.grid.dimension)
        self._histogram_rows = np.rint(fixed.values.clip(0, 1) * (BIN_COUNT - 1)).astype(np.intp) + layer_offsets

    def linearise_cost(self, field: DisplacementField) -> Linearisation:
        """Linearise the pointwise mutual information of each voxel, and pool it to the nodes of ``field``."""
        grid, control_grid, dimension = self.grid, field.control_grid, self.grid.dimension
        weights = resample_aligned(field.compute_overlap_weights(grid, self._moving_weights), control_grid, grid)
        if self._fixed_weights is not None:
            weights = weights * self._fixed_weights
        warped_bins = field.warp_stack(self._moving_bins, grid)
        shape = (field.layer_count, BIN_COUNT, BIN_COUNT * MOVING_BIN_OVERSAMPLING)
        cells = self._histogram_rows * shape[2] + (warped_bins * MOVING_BIN_OVERSAMPLING + 0.5).astype(np.intp)
        histogram = np.bincount(cells.ravel(), weights.ravel(), int(np.prod(shape))).reshape(shape)
        scores, fisher_information = _compute_scores(histogram)

        gradient = compute_gradient(warped_bins, dimension) * broadcast_per_axis(1 / grid.spacing)
        weights = weights * np.float32(COST_WEIGHT)
        forces = gradient * (scores.take(cells) * weights)
        weighted_gradient = gradient * (fisher_information.take(self._histogram_rows) * weights)
        hessian = np.empty((dimension, *field.vectors.shape), np.float32)
        for row, column in itertools.combinations_with_replacement(range(dimension), 2):
            products = weighted_gradient[row] * gradient[column]
            hessian[row, column] = hessian[column, row] = resample_aligned(products, grid, control_grid, POOLING_SIGMA)
        return Linearisation(resample_aligned(forces, grid, control_grid, POOLING_SIGMA), hessian)


def _compute_scores(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivative of the pointwise mutual information by the moving bin, and its mean square in each row."""
    density = smooth_array(histogram, [PARZEN_SIGMA, PARZEN_SIGMA * MOVING_BIN_OVERSAMPLING])
    density /= density.sum(axis=(1, 2), keepdims=True) + np.float32(1e-12)
    fixed_marginal, moving_marginal = density.sum(axis=2, keepdims=True), density.sum(axis=1, keepdims=True)
    pointwise_information = np.log(density / (fixed_marginal * moving_marginal + 1e-12) + OUTLIER_RATIO)
    scores = np.gradient(pointwise_information, axis=2) * MOVING_BIN_OVERSAMPLING
    return scores, (density * scores**2).sum(axis=2) / (fixed_marginal[..., 0] + 1e-12)
