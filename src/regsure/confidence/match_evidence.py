"""Evidence that two images match under a transform of any kind, from a comparison with misaligned copies.

The edge agreement that chance gives depends on the size, smoothness and content of the images. Here it is measured,
by correlating the gradient orientations of the fixed image with every circular shift of the warped moving image.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..images.grid import MIN_AXIS_LENGTH
from ..images.interpolation import resample_affine
from ..images.smoothing import compute_gradient
from ..images.volume import Volume
from ..linear.image_pair import ImagePair
from ..metrics.orientation import compute_orientation_channels, compute_typical_magnitude

_PEAK_RADIUS_VOXELS = 3  # Smaller shifts still correlate through blur, and do not count as misaligned.
_MIN_DISTANT_SHIFT = 0.15  # Of the field of view. Beyond it, only repeated structure still correlates.
MAX_MATCH_VOXEL_COUNT = 40_000  # Enough for a z-score far above any limit.
_COARSE_VOXEL_COUNT = 10_000  # A quarter of the work, and usually decisive for a clean pair.
_DECISIVE_Z_SCORE = 20.0  # The highest limit of the verdict rules.
_MIN_VOXEL_COUNT = 32  # Of the overlap. Fewer cannot give a correlation.


@dataclass(frozen=True)
class MatchEvidence:
    """The edge agreement of a fixed and a warped image, relative to that of misaligned copies.

    Attributes
    ----------
    agreement : float
        Correlation of the gradient orientations: 1 is perfect and 0 is chance.
    z_score : float
        The Fisher transform of ``agreement``, in standard deviations of the agreement of misaligned copies.
    whitened_z_score : float
        The same comparison after spectral whitening. A smooth outline resembles its own shifted copies, and this
        weights it no more than the detail. It is the more sensitive test for a transform with few parameters.
    best_distant_agreement : float
        The highest agreement of a copy that is shifted by more than 15% of the field of view.
    """

    agreement: float
    z_score: float
    whitened_z_score: float
    best_distant_agreement: float = 0.0


def measure_match(fixed: Volume, warped: Volume) -> MatchEvidence:
    """Measure the match of two volumes on one grid.

    Parameters
    ----------
    fixed : Volume
        A pyramid level. It needs no more than ``MAX_MATCH_VOXEL_COUNT`` voxels.
    warped : Volume
        The moving image at a similar resolution, resampled onto ``fixed.grid`` through the transform. Its
        ``valid_fraction`` must be 0 outside the moving image.
    """
    is_shared = np.ones(fixed.grid.shape, bool)
    for weights in (fixed.compute_sample_weights(), warped.compute_sample_weights()):
        if weights is not None:
            is_shared &= weights > 0.5 * weights.max()
    if np.count_nonzero(is_shared) < _MIN_VOXEL_COUNT:
        return MatchEvidence(0.0, 0.0, 0.0)
    shape, axes = fixed.grid.shape, tuple(range(-fixed.grid.dimension, 0))
    fixed_spectra, warped_spectra = (
        np.fft.rfftn(_compute_features(volume, is_shared), axes=axes) for volume in (fixed, warped)
    )
    cross_spectrum = (fixed_spectra.conj() * warped_spectra).sum(axis=0)
    power = np.sqrt((np.abs(fixed_spectra) ** 2).sum(axis=0) * (np.abs(warped_spectra) ** 2).sum(axis=0))
    # The mean power in the denominator keeps frequencies without signal from being amplified.
    whitened_spectrum = cross_spectrum * (power.mean() / (power + power.mean() + 1e-30))
    agreements, whitened = np.fft.irfftn(np.array([cross_spectrum, whitened_spectrum]), shape, axes)
    agreement = float(agreements.flat[0])
    relative_shifts = np.sqrt(sum(np.ix_(*[np.fft.fftfreq(length) ** 2 for length in shape])))
    return MatchEvidence(
        agreement=agreement,
        z_score=float(np.arctanh(np.clip(agreement, -0.99, 0.99))) / _compute_chance_sigma(agreements, is_shared),
        whitened_z_score=float(whitened.flat[0]) / _compute_chance_sigma(whitened, is_shared),
        best_distant_agreement=float(agreements[relative_shifts > _MIN_DISTANT_SHIFT].max(initial=0)),
    )


def _compute_chance_sigma(correlations: np.ndarray, is_shared: np.ndarray) -> float:
    """Estimate the standard deviation of a chance correlation from the ``correlations`` at all circular shifts."""
    axis_shifts = np.ix_(*[np.minimum(np.arange(length), length - np.arange(length)) for length in is_shared.shape])
    misaligned = correlations[sum(shifts**2 for shifts in axis_shifts) > _PEAK_RADIUS_VOXELS**2]
    if misaligned.size == 0:
        return np.inf
    # On average, only the fraction is_shared.mean() of a shifted copy's shared region lands on the shared region.
    return float(np.sqrt(np.mean(misaligned**2) / is_shared.mean())) + 1e-12


def measure_pose_match(pair: ImagePair, spacing: float, matrix: np.ndarray) -> MatchEvidence:
    """Call ``measure_match`` for the pose ``matrix``, within the overlap, at a level of at least ``spacing`` mm.

    A coarse level is tried first, and a finer one only if the evidence there is not decisive.
    """
    evidence = _measure_level(pair, spacing, matrix, _COARSE_VOXEL_COUNT)
    if evidence.whitened_z_score >= _DECISIVE_Z_SCORE:
        return evidence
    return max(
        evidence, _measure_level(pair, spacing, matrix, MAX_MATCH_VOXEL_COUNT), key=lambda match: match.whitened_z_score
    )


def _measure_level(pair: ImagePair, spacing: float, matrix: np.ndarray, max_voxel_count: int) -> MatchEvidence:
    points = pair.select_shared_points(matrix)
    while (fixed := _crop_to_points(pair.fixed.get_level(spacing), points)).grid.size > max_voxel_count:
        spacing *= 2**0.5
    moving = pair.moving.get_level(spacing)
    weights = moving.compute_sample_weights()
    weights = np.ones_like(moving.values) if weights is None else weights
    warped = Volume(
        resample_affine(moving.values, moving.grid, fixed.grid, matrix),
        fixed.grid,
        valid_fraction=resample_affine(weights, moving.grid, fixed.grid, matrix, outside=0.0),
    )
    return measure_match(fixed, warped)


def _crop_to_points(volume: Volume, points: np.ndarray) -> Volume:
    indices = volume.grid.compute_indices(points)
    starts, stops = (indices.min(axis=1) - _PEAK_RADIUS_VOXELS).clip(0), indices.max(axis=1) + _PEAK_RADIUS_VOXELS + 1
    return volume.crop(tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)))


def _compute_features(volume: Volume, is_shared: np.ndarray) -> np.ndarray:
    """Return orientation channels that are 0 outside ``is_shared``, and have a mean of 0 and a norm of 1."""
    gradient = compute_gradient(volume.values)
    for axis, (length, spacing) in enumerate(zip(volume.grid.shape, volume.grid.spacing.tolist(), strict=True)):
        gradient[axis] *= 1 / spacing if length >= MIN_AXIS_LENGTH else 0
    channels = compute_orientation_channels(gradient, compute_typical_magnitude(gradient[:, is_shared]))
    channels -= channels[:, is_shared].mean(axis=1).reshape(-1, *[1] * is_shared.ndim)
    channels *= is_shared
    return channels / np.float32(np.sqrt((channels**2).sum()) + 1e-20)
