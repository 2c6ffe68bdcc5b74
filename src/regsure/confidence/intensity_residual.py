"""The intensity residual after alignment, in the terms of Wang's thesis (2001) but estimated from the pair itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..linear.alignment import Alignment
from ..linear.edge_agreement import AGREEMENT_SAMPLE_COUNT
from ..linear.image_pair import MIN_SAMPLE_COUNT
from ..metrics.sampling import has_data, sample_image

_SAMPLED_VOXEL_COUNT = 14_000  # Gives the variance to about 2%.
_BLOCK_SIDES = {2: 24, 3: 12}  # Voxels, by dimension. At least twice _MAX_LAG.
# Voxels. Correlation up to the first lag counts as noise, and correlation from there to the second as systematic.
_MAX_NOISE_LAG, _MAX_LAG = 3, 6


@dataclass(frozen=True)
class IntensityResidual:
    """The difference between the moving intensity and its prediction from the fixed intensity.

    Attributes
    ----------
    voxels : float
        Number of compared voxels at the last pyramid level.
    effective_voxels : float
        The equivalent number of independent voxels.
    noise, systematic : float
        Root mean squares in the moving image's unit. The systematic part is correlated over several voxels.
    """

    voxels: float
    effective_voxels: float
    noise: float
    systematic: float


def describe_residual(alignment: Alignment, matrix: np.ndarray) -> IntensityResidual | None:
    """Describe the residual at the pose ``matrix`` from its autocovariance. Return ``None`` if nothing overlaps."""
    samples = alignment.pair.draw_samples(alignment.spacing, matrix, AGREEMENT_SAMPLE_COUNT)
    if samples.count < MIN_SAMPLE_COUNT:
        return None
    dimension = alignment.pair.sampled_dimension
    block_count = _SAMPLED_VOXEL_COUNT // _BLOCK_SIDES[dimension] ** dimension
    centres = samples.points[:, np.random.default_rng(0).integers(samples.count, size=block_count)]
    blocks = _sample_residual_blocks(alignment, matrix, centres)
    if blocks[1].sum() < MIN_SAMPLE_COUNT:
        return None
    padded_shape = tuple(length + min(length - 1, _MAX_LAG) for length in blocks.shape[2:])
    axes = range(-len(padded_shape), 0)
    power_spectra = (np.abs(np.fft.rfftn(blocks, padded_shape, axes)) ** 2).sum(axis=1)
    products, pair_counts = np.fft.irfftn(power_spectra, padded_shape, axes)
    axis_lags = [np.minimum(np.arange(length), length - np.arange(length)) for length in padded_shape]
    lags = np.sqrt(sum(axis_lag**2 for axis_lag in np.ix_(*axis_lags)))
    autocovariance = products / np.maximum(pair_counts, 1)
    variance = max(float(autocovariance.flat[0]), 1e-20)
    is_far = (lags > _MAX_NOISE_LAG) & (lags <= _MAX_LAG)
    systematic_variance = float(np.clip(products[is_far].sum() / max(pair_counts[is_far].sum(), 1), 0, variance))
    noise_variance = variance - systematic_variance
    # Satterthwaite's approximation: the sum of the squared autocorrelations divides the degrees of freedom.
    noise_autocovariance = autocovariance[(lags <= _MAX_NOISE_LAG) & (pair_counts > 0.5)] - systematic_variance
    voxels_per_independent_voxel = max(1.0, float((noise_autocovariance**2).sum() / (noise_variance**2 + 1e-40)))
    scale = alignment.pair.moving.volume.scale
    return IntensityResidual(
        voxels=samples.voxel_count,
        effective_voxels=samples.voxel_count / voxels_per_independent_voxel,
        noise=scale * noise_variance**0.5,
        systematic=scale * systematic_variance**0.5,
    )


def _sample_residual_blocks(alignment: Alignment, matrix: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the residual and its validity in blocks around ``centres``, with shape ``(2, block count, *block)``."""
    pair = alignment.pair
    fixed, moving = pair.fixed.get_level(alignment.spacing), pair.moving.get_level(alignment.spacing)
    shape = np.minimum(fixed.grid.shape, _BLOCK_SIDES[pair.sampled_dimension])
    corners = np.rint(fixed.grid.compute_indices(centres).T - (shape - 1) / 2).clip(0, fixed.grid.shape - shape).T
    indices = corners[:, :, None] + np.indices(tuple(shape)).reshape(len(shape), 1, -1)
    points = fixed.grid.compute_points(indices.reshape(len(shape), -1).astype(np.float32))
    is_valid = has_data(fixed, points) & has_data(moving, points, matrix)
    fixed_intensities = sample_image(fixed, points).intensity.astype(np.float64)
    moving_intensities = sample_image(moving, points, matrix).intensity
    design = np.vander(fixed_intensities - 0.5, 2 if alignment.same_contrast else 6) * is_valid[:, None]
    normal_matrix = np.einsum("na,nb", design, design)
    coefficients = np.linalg.lstsq(normal_matrix, np.einsum("na,n", design, moving_intensities))[0]
    residual = moving_intensities * is_valid - np.einsum("na,a", design, coefficients)
    return np.array([residual, is_valid], np.float32).reshape(2, centres.shape[1], *shape)
