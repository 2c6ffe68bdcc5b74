"""Dense image features whose squared difference is the data term of a deformable registration.

Each extractor takes a stack (see `regsure.transforms.displacement_field`) and returns float32 channels of shape
``(channel_count, layer_count, *grid.shape)``. The channels have a mean square near 1 where the image has structure,
and fall toward 0 where it has only noise.

Unless a comment says otherwise, the constants were tuned on the ``elastic_pairs`` and ``elastic_terms`` benchmarks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume
from ..transforms.displacement_field import broadcast_per_axis, build_control_grid, resample_aligned
from .histogram import IntensityBins
from .orientation import compute_orientation_channels

LOCAL_SIGMA = 1.2  # Voxels. Gaussian window of a local mean or variance.
REGIONAL_SIGMA = 24  # Voxels. Wide enough to separate tissues, and narrow enough to follow coil shading.
REGIONAL_WEIGHT = 2.1  # Amplitude of the regional contrast relative to the local contrast.
REGIONAL_VARIANCE_FLOOR = 0.75  # Times the mean regional variance.
MEAN_ENERGY_FLOOR, NOISE_ENERGY_FLOOR = 0.1, 3.0  # Times the mean local energy; times its lowest decile.
GRADIENT_SIGMA = 0.6  # Voxels. Smoothing before differentiation.
SALIENCY_SIGMA = 0.8  # Voxels.
SALIENCY_ORIENTATION_WEIGHT = 0.65  # Fraction. Orientation survives a change of contrast better than intensity does.
PATCH_SIGMA = 0.7  # Voxels. Patch of the self-similarity descriptor.
ENERGY_SAMPLE_COUNT = 8000  # Voxels per layer from which energy statistics are estimated.
NOISE_SLAB_VOXEL_COUNT = 100_000  # Voxels. Limits the time of the noise estimate; not tuned.


def estimate_noise_fraction(stack: Volume) -> float:
    """Estimate the fraction of the high-pass energy that is noise, from a central slab of ``stack``."""
    length = stack.grid.shape[0]
    row_count = max(12, NOISE_SLAB_VOXEL_COUNT * length // stack.values.size)
    box = (slice(None), slice(max(0, (length - row_count) // 2), (length + row_count) // 2))
    valid_fraction = None if stack.valid_fraction is None else stack.valid_fraction[box]
    slab = Volume(stack.values[box], stack.grid, valid_fraction=valid_fraction)
    mean, lowest_decile = _compute_energy_statistics(_compute_local_mean(apply_high_pass(slab) ** 2, slab))
    return float(lowest_decile.sum() / mean.sum())


def correlate_channels(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    """Compute the correlation, from -1 to 1, between two sets of channels under per-voxel ``weights``."""
    weights = weights.ravel()
    flattened = [channels.reshape(len(channels), -1) for channels in (first, second)]
    # Without centring, the edge orientations of thick slices would correlate under any transform.
    first, second = (
        channels - np.einsum("cn,n->c", channels, weights)[:, None] / (weights.sum() + 1e-9) for channels in flattened
    )
    weighted = first * weights
    variance_product = np.einsum("cn,cn", weighted, first) * np.einsum("cn,cn", second * weights, second)
    return float(np.einsum("cn,cn", weighted, second) / (np.sqrt(variance_product) + 1e-9))


def apply_high_pass(stack: Volume, sigma: float = LOCAL_SIGMA) -> np.ndarray:
    """Subtract the local mean over ``sigma`` voxels. The result is 0 where the stack has no data."""
    if stack.valid_fraction is None:
        return stack.values - _compute_local_mean(stack.values, stack, sigma)
    weighted_mean = _compute_local_mean(stack.values * stack.valid_fraction, stack, sigma)
    mean_weight = _compute_local_mean(stack.valid_fraction, stack, sigma)
    return (stack.values - weighted_mean / np.maximum(mean_weight, 1e-4)) * stack.valid_fraction


def equalise_intensities(stack: Volume) -> Volume:
    """Map the intensities to 0 to 1, halfway to a uniform histogram. This raises the soft tissue of CT and PET."""
    values = stack.values.ravel()
    is_valid = None if stack.valid_fraction is None else stack.valid_fraction.ravel() > 0.5
    bins = IntensityBins.from_intensities(values if is_valid is None or not is_valid.any() else values[is_valid], 2)
    return replace(stack, values=bins.locate(values)[0].reshape(stack.values.shape))


def compute_intensity_features(stack: Volume) -> np.ndarray:
    """Standardise each layer's intensities to mean 0 and standard deviation 2."""
    weights = np.ones_like(stack.values) if stack.valid_fraction is None else stack.valid_fraction
    mean_weight = _compute_layer_mean(weights) + np.float32(1e-9)
    centred = stack.values - _compute_layer_mean(stack.values * weights) / mean_weight
    return (centred * (2 / np.sqrt(_compute_layer_mean(centred**2 * weights) / mean_weight + np.float32(1e-9))))[None]


def compute_local_contrast(stack: Volume) -> np.ndarray:
    """Normalise to zero local mean and unit local variance. The squared difference is then ``2 (1 - local NCC)``."""
    contrast = apply_high_pass(stack)
    variance = _compute_local_mean(contrast * contrast, stack)
    variance += _compute_energy_floor(variance)
    contrast /= np.sqrt(variance, out=variance)
    return contrast[None]


def compute_correlation_features(
    stack: Volume, regional_weight: float = REGIONAL_WEIGHT, shared_fraction: np.ndarray | None = None
) -> np.ndarray:
    """Add the local contrast, which matches texture, to the regional contrast, which matches tissues.

    Parameters
    ----------
    stack : Volume
        The images.
    regional_weight : float
        Amplitude of the regional contrast.
    shared_fraction : ndarray, optional
        Where the other image has data, from 0 to 1. Regional statistics use only these voxels; otherwise a tissue's
        feature value would depend on the field of view.
    """
    grid, weights = stack.grid, stack.valid_fraction
    if shared_fraction is not None:
        weights = shared_fraction if weights is None else weights * shared_fraction
    coarse_grid = build_control_grid(grid, REGIONAL_SIGMA / 2 * grid.spacing.min())

    def compute_regional_mean(values: np.ndarray) -> np.ndarray:
        return smooth_array(resample_aligned(values, grid, coarse_grid, 0.3), [2.0] * grid.dimension)

    weighted = stack.values if weights is None else stack.values * weights
    mean_weight = 1 if weights is None else np.maximum(compute_regional_mean(weights), 1e-6)
    mean = compute_regional_mean(weighted) / mean_weight
    variance = np.maximum(compute_regional_mean(weighted * stack.values) / mean_weight - mean**2, 0)
    gain = regional_weight / np.sqrt(variance + REGIONAL_VARIANCE_FLOOR * _compute_layer_mean(variance) + 1e-9)
    features = compute_local_contrast(stack)
    features += resample_aligned(gain, coarse_grid, grid) * stack.values
    features -= resample_aligned(gain * mean, coarse_grid, grid)
    return features


def compute_orientation_features(
    stack: Volume, sigma: float = GRADIENT_SIGMA, energy_floor: float = MEAN_ENERGY_FLOOR
) -> np.ndarray:
    """Encode unsigned edge orientation. Between two strong edges the cost follows the squared sine of their angle.

    The stack is smoothed by ``sigma`` voxels. Edges with less than ``energy_floor`` times the mean energy fade.
    """
    spacing = stack.grid.spacing
    gradient = compute_gradient(_compute_local_mean(stack.values, stack, sigma), stack.grid.dimension)
    gradient *= broadcast_per_axis(spacing.min() / spacing)
    if stack.valid_fraction is not None:
        # The boundary of the valid region is not an edge of the anatomy.
        gradient *= _compute_local_mean(stack.valid_fraction, stack, 0.8) > 0.97
    energy = _compute_local_mean(np.einsum("i...,i...->...", gradient, gradient), stack)
    gradient /= np.sqrt(0.5 * energy + _compute_energy_floor(energy, energy_floor))
    return 2 * compute_orientation_channels(gradient, 1.0)


def compute_saliency(stack: Volume, orientations: np.ndarray | None = None) -> np.ndarray:
    """Compute the local contrast in intensity and in edge orientation, from 0 to 1, shaped like ``stack.values``.

    ``orientations`` is the result of `compute_orientation_features`, if the caller has it already.
    """
    if orientations is None:
        orientations = compute_orientation_features(stack)
    orientations = orientations - _compute_local_mean(orientations, stack)
    saliency = np.zeros_like(stack.values)
    for contrast, weight in (
        (apply_high_pass(stack) ** 2, 1 - SALIENCY_ORIENTATION_WEIGHT),
        (np.einsum("i...,i...->...", orientations, orientations), SALIENCY_ORIENTATION_WEIGHT),
    ):
        energy = _compute_local_mean(contrast, stack, SALIENCY_SIGMA)
        saliency += weight * energy / (energy + _compute_layer_mean(energy) + np.float32(1e-12))
    return saliency


def compute_saliency_features(stack: Volume) -> np.ndarray:
    """Scale the saliency map to about unit variance."""
    return 6 * compute_saliency(stack)[None]


def compute_saliency_orientation_features(stack: Volume) -> np.ndarray:
    """Concatenate the saliency and orientation features, with a quarter and three quarters of the variance."""
    return np.concatenate([0.5 * compute_saliency_features(stack), 0.85 * compute_orientation_features(stack)])


def compute_self_similarity_features(stack: Volume) -> np.ndarray:
    """Compare each voxel's patch with those of its neighbours, after the MIND descriptor (Heinrich et al. 2012)."""
    dimension, spacing, valid_fraction = stack.grid.dimension, stack.grid.spacing, stack.valid_fraction
    distances = np.empty((2 * dimension, *stack.values.shape), np.float32)
    for axis in range(dimension):
        differences = np.diff(stack.values, axis=1 + axis) ** 2 * np.float32(spacing.min() / spacing[axis])
        if valid_fraction is not None:
            differences *= np.delete(valid_fraction, 0, 1 + axis) * np.delete(valid_fraction, -1, 1 + axis) > 0.9
        differences = _compute_local_mean(differences, stack, PATCH_SIGMA)
        indices = np.arange(stack.values.shape[1 + axis])
        for side in (0, 1):
            differences.take(indices - side, axis=1 + axis, mode="clip", out=distances[2 * axis + side])
    mean_distance = distances.mean(axis=0)
    distances /= -(mean_distance + _compute_energy_floor(mean_distance))
    similarities = np.exp(distances, out=distances)
    similarities -= similarities.mean(axis=0)
    return similarities * np.float32(5 / dimension**0.5)


FEATURE_EXTRACTORS: dict[str, Callable[[Volume], np.ndarray]] = {
    "correlation": compute_correlation_features,
    "self-similarity": compute_self_similarity_features,
    "intensity": compute_intensity_features,
    "saliency": compute_saliency_features,
    "gradient": compute_orientation_features,
    "saliency-gradient": compute_saliency_orientation_features,
}


def _compute_local_mean(values: np.ndarray, stack: Volume, sigma: float = LOCAL_SIGMA) -> np.ndarray:
    """Smooth by ``sigma`` voxels along the finest axis, and by fewer along coarser axes."""
    spacing = stack.grid.spacing
    return smooth_array(values, sigma * np.sqrt(spacing.min() / spacing))


def _compute_layer_mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=tuple(range(1, values.ndim)), keepdims=True)


def _compute_energy_statistics(energy: np.ndarray) -> np.ndarray:
    """Return the mean and the lowest decile of each layer's local energy, without empty background."""
    flattened, statistics = energy.reshape(len(energy), -1), []
    stride = max(1, flattened.shape[1] // ENERGY_SAMPLE_COUNT) | 1  # Odd, to avoid sampling a single column.
    for layer in flattened[:, ::stride]:
        samples = np.sort(layer[layer > 1e-4 * layer.mean()])
        statistics.append((samples.mean(), samples[samples.size // 10]) if samples.size else (1.0, 0.0))
    return np.array(statistics, np.float32).T.reshape(2, -1, *[1] * (energy.ndim - 1))


def _compute_energy_floor(energy: np.ndarray, mean_fraction: float = MEAN_ENERGY_FLOOR) -> np.ndarray:
    """Return the local energy below which structure is attenuated. The lowest decile estimates the noise."""
    mean, lowest_decile = _compute_energy_statistics(energy)
    return np.asarray(mean_fraction * mean + NOISE_ENERGY_FLOOR * lowest_decile + np.float32(1e-12))
