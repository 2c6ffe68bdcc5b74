"""The interface of a term of the deformable cost function, and the feature-difference data term."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..core.parallel import map_in_threads, split_range
from ..images.grid import Grid
from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume
from ..metrics.features import FEATURE_EXTRACTORS, compute_correlation_features
from ..transforms.displacement_field import DisplacementField, broadcast_per_axis, resample_aligned

# Tuned on the elastic_pairs benchmark.
POOLING_SIGMA = 0.8  # Node spacings. Gaussian over which a node averages the costs of its voxels.
HESSIAN_SCALE = 0.4  # Fraction of the Hessian at a perfect match that real image pairs reach.
ROBUST_COST_SCALE = 0.5  # Local cost at which a region has half the weight of a perfect match.
REFERENCE_COST = 0.5  # Local cost at which a region has weight 1.
ROBUST_COST_SIGMA = 0.8  # Node spacings. Smoothing of the local cost before it sets the weight.
GAIN_SIGMA = 1.1  # Node spacings. Window of the regression between the two stacks' features.
MAX_GAIN, MIN_GAIN_ENERGY = 1.5, 1e-3  # Both limit the gain where the moving stack has no structure.
CHUNK_VOXEL_COUNT = 1 << 18  # Voxels per task. Affects speed only.


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The quadratic model ``s'Hs - 2 f's`` of a cost at each node, in a further displacement ``s`` (mm).

    Attributes
    ----------
    descent_direction : ndarray, shape (dimension, layer_count, *control_grid.shape)
        ``f``, minus half the gradient, in 1/mm.
    hessian : ndarray, shape (dimension, dimension, layer_count, *control_grid.shape)
        ``H``, half the Gauss-Newton Hessian, in 1/mm².
    """

    descent_direction: np.ndarray
    hessian: np.ndarray

    def __add__(self, other: Linearisation) -> Linearisation:
        return Linearisation(self.descent_direction + other.descent_direction, self.hessian + other.hessian)


class CostTerm(Protocol):
    """A term of the cost function that `refine_field` minimises."""

    def linearise_cost(self, field: DisplacementField) -> Linearisation:
        """Model the cost of ``field.compose_with(s)`` for small ``s``."""


class DataTerm(CostTerm, Protocol):
    """A cost term that compares two stacks on ``grid``."""

    grid: Grid


@dataclass(eq=False)
class FeatureDifferenceCost:
    """The robust mean squared difference between the features of two stacks at one resolution.

    Attributes
    ----------
    grid : Grid
        The grid of both stacks.
    fixed, moving : ndarray, shape (channel_count, layer_count, *grid.shape)
        Feature channels.
    fixed_weights, moving_weights : ndarray, shape (layer_count, *grid.shape), optional
        Weight of each voxel, from 0 to 1. The default is 1.
    hessian_scale : float
        Fraction of the Hessian at a perfect match that the images are expected to reach.
    pooling_sigma : float
        Of the Gaussian over which a node averages the costs of its voxels, in node spacings.
    fits_gain : bool
        Whether the moving features are scaled by their local regression coefficient. Structure that only the moving
        stack has then exerts no force; otherwise the cost falls if that structure is compressed or pushed away.
    """

    grid: Grid
    fixed: np.ndarray
    moving: np.ndarray
    fixed_weights: np.ndarray | None = None
    moving_weights: np.ndarray | None = None
    hessian_scale: float = HESSIAN_SCALE
    pooling_sigma: float = POOLING_SIGMA
    fits_gain: bool = False

    def __post_init__(self) -> None:
        self._hessians: dict[Grid, tuple[np.ndarray, np.ndarray | int]] = {}

    @classmethod
    def from_stacks(cls, fixed: Volume, moving: Volume, data_term: str) -> FeatureDifferenceCost:
        """Extract the features that ``data_term``, a key of ``FEATURE_EXTRACTORS``, names."""
        if data_term == "correlation":
            fixed_features = compute_correlation_features(fixed, shared_fraction=moving.valid_fraction)
            moving_features = compute_correlation_features(moving, shared_fraction=fixed.valid_fraction)
        else:
            fixed_features, moving_features = (FEATURE_EXTRACTORS[data_term](stack) for stack in (fixed, moving))
        weights = fixed.compute_sample_weights(), moving.compute_sample_weights()
        return cls(fixed.grid, fixed_features, moving_features, *weights)

    def reverse_direction(self) -> FeatureDifferenceCost:
        """Return the cost in which fixed and moving are exchanged."""
        return replace(
            self,
            fixed=self.moving,
            moving=self.fixed,
            fixed_weights=self.moving_weights,
            moving_weights=self.fixed_weights,
        )

    def append_reverse(self) -> FeatureDifferenceCost:
        """Return the cost with twice the layers, in the second half of which fixed and moving are exchanged."""
        return replace(
            self,
            fixed=np.concatenate([self.fixed, self.moving], axis=1),
            moving=np.concatenate([self.moving, self.fixed], axis=1),
            fixed_weights=concatenate_weights(self.fixed_weights, self.moving_weights),
            moving_weights=concatenate_weights(self.moving_weights, self.fixed_weights),
        )

    def pool_to_nodes(self, values: np.ndarray, control_grid: Grid) -> np.ndarray:
        """Average per-voxel ``values`` around each node."""
        return resample_aligned(values, self.grid, control_grid, self.pooling_sigma)

    def compute_hessian(self, control_grid: Grid) -> np.ndarray:
        """Compute half the Hessian of each node's unweighted cost at a perfect match, in 1/mm²."""
        dimension, spacing = self.grid.dimension, self.grid.spacing
        gradient = compute_gradient(self.fixed, dimension)
        hessian = np.empty((dimension, dimension, self.fixed.shape[1], *control_grid.shape), np.float32)
        for row, column in itertools.combinations_with_replacement(range(dimension), 2):
            products = self.pool_to_nodes(_sum_channel_products(gradient[row], gradient[column]), control_grid)
            hessian[row, column] = hessian[column, row] = products / np.float32(spacing[row] * spacing[column])
        return hessian

    def linearise_cost(self, field: DisplacementField) -> Linearisation:
        """Linearise by iteratively reweighted least squares: a region that matches badly gets a low weight."""
        control_grid = field.control_grid
        if control_grid not in self._hessians:
            fixed_weights = (
                1 if self.fixed_weights is None else self.pool_to_nodes(self.fixed_weights, control_grid) ** 2
            )
            self._hessians = {control_grid: (self.hessian_scale * self.compute_hessian(control_grid), fixed_weights)}
        hessian, fixed_weights = self._hessians[control_grid]
        descent_direction, costs = self._compute_descent_and_cost(field)
        weights = field.compute_overlap_weights(self.grid, self.moving_weights) * fixed_weights
        weights *= np.float32(ROBUST_COST_SCALE + REFERENCE_COST)
        weights /= ROBUST_COST_SCALE + smooth_array(costs, [ROBUST_COST_SIGMA] * self.grid.dimension)
        return Linearisation(descent_direction * weights, hessian * weights)

    def _compute_descent_and_cost(self, field: DisplacementField) -> tuple[np.ndarray, np.ndarray]:
        """Return minus half the gradient of each node's mean squared difference, and that difference."""
        dimension, warped = self.grid.dimension, field.warp_stack(self.moving, self.grid)
        products = np.empty((dimension + 1, *warped.shape), np.float32)
        compute_gradient(warped, dimension, out=products[:-1])
        if self.fits_gain:
            warped *= self._fit_gain(warped, field.control_grid)
        np.subtract(self.fixed, warped, out=products[-1])
        flattened = products.reshape(dimension + 1, -1)

        def multiply_by_residual(chunk: slice) -> None:
            flattened[:-1, chunk] *= flattened[-1, chunk]
            flattened[-1, chunk] *= flattened[-1, chunk]

        map_in_threads(multiply_by_residual, split_range(flattened.shape[1], CHUNK_VOXEL_COUNT))
        pooled = self.pool_to_nodes(products[:, 0] if len(warped) == 1 else products.sum(axis=1), field.control_grid)
        return pooled[:-1] * broadcast_per_axis(1 / self.grid.spacing), pooled[-1]

    def _fit_gain(self, warped: np.ndarray, control_grid: Grid) -> np.ndarray:
        """Return, at each voxel, the factor on the ``warped`` features that best predicts the fixed ones around it."""
        products = np.stack([_sum_channel_products(features, warped) for features in (self.fixed, warped)])
        cross_energy, energy = resample_aligned(products, self.grid, control_grid, GAIN_SIGMA)
        return resample_aligned((cross_energy / (energy + MIN_GAIN_ENERGY)).clip(0, MAX_GAIN), control_grid, self.grid)


def concatenate_weights(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Concatenate the layers of two weight stacks of one shape. ``None`` stands for weights of 1."""
    if first is None:
        return None if second is None else np.concatenate([np.ones_like(second), second])
    return np.concatenate([first, np.ones_like(first) if second is None else second])


def _sum_channel_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[0] * second[0] if len(first) == 1 else np.einsum("c...,c...->...", first, second)
