"""The displacement fields of a series that has too few frames for a temporal model.

Each frame is registered to the last one as a pair. Enhancement shifts edges, so such a field is never exactly zero.
It is therefore kept only if it explains image differences that a change of contrast cannot.
"""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ..core.progress import Progress
from ..elastic.multiresolution import SMOOTHNESS_RANGE, ElasticConfig, estimate_field
from ..images.interpolation import interpolate_stack
from ..images.smoothing import smooth_array
from ..images.volume import Volume
from ..metrics.features import apply_high_pass
from ..transforms.displacement_field import DisplacementField
from ..transforms.inversion import invert_field
from .frames import select_frames

logger = logging.getLogger(__name__)

# The constants were chosen on the perfusion phantoms, and on brain slices 5 to 9 under simulated enhancement.
_SMOOTHNESS_FACTOR = 2.0  # High, so that an edge which appears with enhancement displaces the field little.
# The decrease in the mean logarithm of the residual variance, in any one region, from which a field is kept. Without
# motion it stayed below 0.09. A motion of a third of a voxel gave 0.1 to 0.35.
_MIN_REGIONAL_GAIN = 0.12
_REGION_FRACTION = 1 / 8  # The Gaussian sigma of a region, as a fraction of each axis.
_INTENSITY_KNOT_COUNT = 13  # Of the piecewise linear map between two frames' intensities.
_PREFILTER_SIGMA_VOXELS, _RESIDUAL_SIGMA_VOXELS = 0.8, 1.5
_REWEIGHTING_COUNT = 3


def register_short_series(frames: Volume, smoothness: float, progress: Progress) -> DisplacementField:
    """Estimate a displacement field for each layer of the stack ``frames``; their mean is zero."""
    frame_count, last_frame = len(frames.values), select_frames(frames, [-1])
    config = ElasticConfig("gradient", min(_SMOOTHNESS_FACTOR * smoothness, SMOOTHNESS_RANGE[1]))
    fixed = select_frames(frames, [-1] * (frame_count - 1))
    field = estimate_field(fixed, select_frames(frames, slice(frame_count - 1)), config, progress).field
    vectors = np.concatenate([field.vectors, np.zeros_like(field.vectors[:, :1])], axis=1)
    for index in range(frame_count - 1):
        if not _is_motion_significant(
            last_frame, select_frames(frames, [index]), field.select_layers(slice(index, index + 1))
        ):
            vectors[:, index] = 0
    centring_field = invert_field(DisplacementField(vectors.mean(axis=1, keepdims=True), field.control_grid))
    return DisplacementField(vectors, field.control_grid).compose_with(centring_field.vectors.repeat(frame_count, 1))


def _is_motion_significant(fixed: Volume, moving: Volume, field: DisplacementField) -> bool:
    """Test whether ``field`` improves the prediction of one frame from any function of the other's intensities."""
    grid = fixed.grid
    # Interpolation lowers the noise between voxels, which would favour any field. Jitter makes that loss equal.
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, (grid.dimension, 1, *grid.shape)).astype(np.float32)
    identity = DisplacementField.create_identity(grid, 1)

    def sample_frame(frame: Volume, frame_field: DisplacementField) -> Volume:
        values = smooth_array(frame.values, [_PREFILTER_SIGMA_VOXELS] * grid.dimension)
        return Volume(
            interpolate_stack(values, frame_field.resample_to(grid).compute_target_indices(grid) + jitter), grid
        )

    weights = field.resample_to(grid).compute_overlap_weights(grid, moving.compute_sample_weights())
    if (fixed_weights := fixed.compute_sample_weights()) is not None:
        weights *= fixed_weights
    reference, before, after = (
        sample_frame(fixed, identity),
        sample_frame(moving, identity),
        sample_frame(moving, field),
    )
    # Enhancement can merge two intensities into one, so the prediction may be possible in one direction only.
    residual_before, residual_after = min(
        (
            [_compute_residual(frame, reference, weights) for frame in (before, after)],
            [_compute_residual(reference, frame, weights) for frame in (before, after)],
        ),
        key=lambda residuals: np.average(np.minimum(*residuals), weights=weights + 1e-9),
    )
    noise_floor = np.median(residual_before) + 1e-6
    gains = weights * np.log((residual_before + noise_floor) / (residual_after + noise_floor))
    regional_gain = float(smooth_array(gains, _REGION_FRACTION * np.array(grid.shape)).max())
    logger.info("The field lowers the log residual variance of a region by up to %.3f", regional_gain)
    return regional_gain >= _MIN_REGIONAL_GAIN


def _compute_residual(source: Volume, target: Volume, weights: np.ndarray) -> np.ndarray:
    """Fit the detail of ``target`` robustly to a function of ``source``, and return the relative local residual."""
    knots = np.linspace(source.values.min(), source.values.max(), _INTENSITY_KNOT_COUNT)
    hat_functions = np.array([np.interp(source.values[0], knots, row) for row in np.eye(len(knots))], np.float32)
    design = apply_high_pass(replace(source, values=hat_functions)).reshape(len(knots), -1)
    detail, robust_weights = apply_high_pass(target), weights
    for _ in range(_REWEIGHTING_COUNT):
        weighted_design = design * robust_weights.ravel()
        coefficients = np.linalg.lstsq(weighted_design @ design.T, weighted_design @ detail.ravel(), 1e-5)[0]
        squared_residual = (detail - (coefficients @ design).reshape(detail.shape)) ** 2
        variance = smooth_array(squared_residual, [_RESIDUAL_SIGMA_VOXELS] * source.grid.dimension)
        robust_weights = weights / (variance + np.median(variance) + 1e-12)
    return np.asarray(variance / (detail.var() + 1e-12))
