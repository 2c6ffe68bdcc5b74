"""Content that does not move with the anatomy: burned-in annotations, and equipment such as a couch or a coil."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ..core.progress import Progress
from ..images.interpolation import interpolate_nearest, resample_affine
from ..images.smoothing import smooth_array
from ..images.volume import Volume
from ..metrics.orientation import correlate_orientations
from ..metrics.sampling import SamplingMask, draw_samples, sample_image
from ..transforms.lie_group import compute_pose_distance
from .alignment import Alignment, align_pair
from .image_pair import MIN_SAMPLE_COUNT, ImagePair

logger = logging.getLogger(__name__)

# The constants were chosen on brain slices and phantoms with synthetic text, coils and couches.
_MIN_ANNOTATION_VOXEL_COUNT = 30  # About two characters.
_MIN_ANNOTATION_OVERLAP = 0.8  # Jaccard index of the two images' brightest voxels.
_MAX_ANNOTATION_FRACTION = 0.25  # Of the image.
_FOREGROUND_LEVEL = 0.15  # Fraction of the intensity range above the background.
_BODY_SIGMA = 0.03  # Fraction of the image's longest side. Structures thinner than 2.3 sigma are not part of the body.
_MIN_EXTERIOR_FRACTION = 0.05  # Of the sampling mask.
_MIN_EXTERIOR_AGREEMENT = 0.4  # Edge agreement of equipment that appears in both images.
_MAX_BODY_AGREEMENT_RATIO = 0.7  # A body that matches this much worse than the exterior may be misaligned.
_MIN_AGREEMENT_CHANGE = 0.03  # Three times the sampling error of an edge agreement.
_CONCLUSIVE_AGREEMENT_CHANGE = 0.2
_MIN_POSE_CHANGE_VOXELS = 0.25
_SAMPLE_COUNT = 4000


def exclude_annotations(fixed: Volume, moving: Volume) -> tuple[Volume, Volume] | None:
    """Mark burned-in annotations as missing data in both volumes. Return ``None`` if there are none.

    An annotation consists of thin strokes that have each image's maximum intensity at the same voxels in both.
    """
    if fixed.grid.shape != moving.grid.shape:
        return None
    is_fixed_maximum = fixed.values == fixed.values.max()
    if (
        not _MIN_ANNOTATION_VOXEL_COUNT
        <= np.count_nonzero(is_fixed_maximum)
        <= _MAX_ANNOTATION_FRACTION * fixed.grid.size
    ):
        return None
    is_moving_maximum = moving.values == moving.values.max()
    is_annotation = is_fixed_maximum & is_moving_maximum
    voxel_count = np.count_nonzero(is_annotation)
    if voxel_count < _MIN_ANNOTATION_OVERLAP * np.count_nonzero(is_fixed_maximum | is_moving_maximum):
        return None
    in_plane = np.argsort(fixed.grid.shape, kind="stable")[-2:]
    density = smooth_array(is_annotation, np.isin(np.arange(fixed.grid.dimension), in_plane) * 1.0)
    if np.mean(density[is_annotation] > 0.9) > 0.25:  # A solid region, such as a label or saturated bone.
        return None
    is_valid = (density < 0.02).astype(np.float32)  # The margin of about 2 voxels covers antialiasing.
    remainders = [volume.values[is_valid > 0] for volume in (fixed, moving)]
    if any(values.size == 0 or np.ptp(values) == 0 for values in remainders):  # The strokes are the whole image.
        return None
    logger.info("Excluding %d voxels of burned-in annotation", voxel_count)
    return _invalidate_voxels(fixed, is_valid), _invalidate_voxels(moving, is_valid)


def exclude_equipment(alignment: Alignment, progress: Progress) -> Alignment | None:
    """Align the body alone if thin structures outside it move differently. Otherwise return ``None``."""
    pair = alignment.pair
    if pair.fixed.volume.mask is not None or pair.moving.volume.mask is not None:
        return None
    mask, spacing = pair.fixed.sampling_mask, max(pair.finest_spacing, pair.search_spacing / 4)
    coarse = pair.fixed.get_level(spacing)
    is_body = _find_body(coarse)
    if is_body is None:
        return None
    is_body_edge = np.zeros_like(mask.mask)
    is_body_edge[mask.mask] = interpolate_nearest(is_body, coarse.grid.compute_indices(mask.compute_points()))
    body, exterior = SamplingMask(is_body_edge, mask.grid), SamplingMask(mask.mask & ~is_body_edge, mask.grid)
    if min(exterior.physical_volume, body.physical_volume) < _MIN_EXTERIOR_FRACTION * mask.physical_volume:
        return None
    static_agreement = _compute_agreement(alignment, exterior, np.eye(pair.dimension + 1))
    moved_agreement = _compute_agreement(alignment, exterior, alignment.matrix)
    exterior_agreement = max(static_agreement, moved_agreement)
    if exterior_agreement < _MIN_EXTERIOR_AGREEMENT:
        return None
    is_static = static_agreement > moved_agreement - _MIN_AGREEMENT_CHANGE
    body_agreement = _compute_agreement(alignment, body, alignment.matrix)
    if not is_static and body_agreement > _MAX_BODY_AGREEMENT_RATIO * moved_agreement:
        return None
    body_pair = ImagePair.from_volumes(
        _restrict_to_body(pair.fixed.volume, coarse),
        _restrict_to_body(pair.moving.volume, pair.moving.get_level(spacing)),
        pair.config,
    )
    body_alignment = align_pair(body_pair, alignment.requested_metric, alignment.initial, progress)
    exterior_loss = exterior_agreement - _compute_agreement(alignment, exterior, body_alignment.matrix)
    body_gain = _compute_agreement(alignment, body, body_alignment.matrix) - body_agreement
    if exterior_loss < _MIN_AGREEMENT_CHANGE or body_gain < (-1 if is_static else 1) * _MIN_AGREEMENT_CHANGE:
        return None
    # A scalp is also a thin exterior structure, and across contrasts it prefers a slightly different pose.
    pose_change = compute_pose_distance(alignment.matrix, body_alignment.matrix, body_pair.probe_points)
    if pose_change < _MIN_POSE_CHANGE_VOXELS * pair.finest_spacing and exterior_loss < _CONCLUSIVE_AGREEMENT_CHANGE:
        return None
    logger.info("Excluding equipment: its edge agreement falls by %.2f when the body is aligned", exterior_loss)
    return body_alignment


def _invalidate_voxels(volume: Volume, is_valid: np.ndarray) -> Volume:
    valid_fraction = is_valid if volume.valid_fraction is None else is_valid * volume.valid_fraction
    return replace(volume, values=volume.values * is_valid, valid_fraction=valid_fraction)


def _find_body(volume: Volume) -> np.ndarray | None:
    """Find the thick foreground, with a margin and with its cavities filled. Return ``None`` if there is none."""
    grid, stride = volume.grid, max(1, volume.grid.size // 5000)
    low, high = np.percentile(volume.values.ravel()[::stride], [5, 99])
    sigma = _BODY_SIGMA * (np.array(grid.shape) * grid.spacing).max() / grid.spacing
    is_core = smooth_array(volume.values > low + _FOREGROUND_LEVEL * (high - low), sigma) > 0.75
    if not is_core.any():
        return None
    is_body = smooth_array(is_core, sigma) > 0.05  # The core lies 0.7 sigma inside the surface, and this 1 outside.
    enclosing_axis_count = np.zeros(grid.shape, np.uint8)
    for axis in range(grid.dimension):
        is_after_body = np.logical_or.accumulate(is_body, axis)
        is_before_body = np.flip(np.logical_or.accumulate(np.flip(is_body, axis), axis), axis)
        enclosing_axis_count += is_after_body & is_before_body
    return enclosing_axis_count >= 2


def _restrict_to_body(volume: Volume, coarse: Volume) -> Volume:
    is_body = _find_body(coarse)
    if is_body is None:
        return volume
    return replace(volume, mask=resample_affine(is_body.astype(np.float32), coarse.grid, volume.grid))


def _compute_agreement(alignment: Alignment, region: SamplingMask, matrix: np.ndarray) -> float:
    """Compute the edge agreement within ``region`` at the alignment's last level."""
    pair = alignment.pair
    fixed, moving = pair.fixed.get_level(alignment.spacing), pair.moving.get_level(alignment.spacing)
    samples = draw_samples(fixed, moving, region, matrix, _SAMPLE_COUNT)
    if samples.count < MIN_SAMPLE_COUNT:
        return 0.0
    gradients = samples.fixed.gradient, sample_image(moving, samples.points, matrix).gradient
    return correlate_orientations(*(pair.project_gradient(gradient) for gradient in gradients))
