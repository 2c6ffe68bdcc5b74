"""Exclusion of voxels that have no counterpart: those outside a mask, and background that only one image has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..images.grid import Grid, apply_affine
from ..images.interpolation import interpolate_nearest
from ..images.smoothing import smooth_array
from ..images.volume import Volume
from ..transforms.displacement_field import build_control_grid, resample_aligned
from .domain import build_sample_box, estimate_background

BACKGROUND_SAMPLE_COUNT = 100_000  # Voxels. Gives about 45 samples along each axis in 3D.
# Chosen on stripped brains against each other, and against brains with a synthetic skull.
MIN_BACKGROUND_FRACTION = 0.1  # Of the image, for a constant value to count as removed background.
CONTENT_THRESHOLD = 0.15  # Fraction of the intensity range by which content differs from the background.
OUTLINE_MARGIN = 0.05  # Fraction of the foreground's size. The outlines of two subjects differ by less.
MAX_UNMATCHED_FRACTION = 0.1  # Of one image's content, beyond that margin in the other's background.
RETAINED_MARGIN = 0.015  # Fraction of the foreground's size. This much background is kept, to preserve the outline.
# A Gaussian-smoothed edge falls to this value at a distance of 1.5 sigma.
DILATION_THRESHOLD, DILATION_SIGMAS = 0.067, 1.5


def apply_mask(stack: Volume) -> Volume:
    """Treat the voxels outside the mask of ``stack`` as missing, so that no feature depends on their values.

    They are filled smoothly from their surroundings, which leaves no edge at the boundary of the mask.
    """
    if stack.mask is None:
        return stack
    weights = stack.mask if stack.valid_fraction is None else stack.mask * stack.valid_fraction
    weights = (weights > 0.9).astype(np.float32)
    return Volume(_inpaint(stack.values, weights, stack.grid), stack.grid, valid_fraction=weights)


def find_unmatched_background(volume: Volume, other: Volume, matrix: np.ndarray) -> float | None:
    """Return the constant background value of ``volume`` if ``other`` shows anatomy there, as around a stripped brain.

    ``matrix`` maps the points of ``other`` to those of ``volume``. Anatomy outside the grid of ``volume`` is ignored.
    """
    background = estimate_background(volume)
    sampled = volume.crop(build_sample_box(volume.grid, BACKGROUND_SAMPLE_COUNT))
    if np.mean(sampled.values == background) < MIN_BACKGROUND_FRACTION:
        return None
    is_near_foreground = _dilate_foreground(sampled, background, OUTLINE_MARGIN)
    box = build_sample_box(other.grid, BACKGROUND_SAMPLE_COUNT)
    is_content = np.abs(other.values[box] - estimate_background(other)) > CONTENT_THRESHOLD
    if (weights := other.compute_sample_weights()) is not None:
        is_content &= weights[box] > 0.5
    points = other.grid.crop(box).compute_voxel_centres()[:, is_content.ravel()]
    indices = sampled.grid.compute_indices(apply_affine(matrix, points))
    is_unmatched = ~interpolate_nearest(is_near_foreground, indices[:, sampled.grid.contains(indices)])
    return background if is_unmatched.sum() > MAX_UNMATCHED_FRACTION * is_unmatched.size else None


def mask_background(volume: Volume, background: float) -> Volume:
    """Remove the voxels that equal ``background`` from the mask of ``volume``, except near the foreground."""
    mask = _dilate_foreground(volume, background, RETAINED_MARGIN).astype(np.float32)
    return replace(volume, mask=mask if volume.mask is None else mask * volume.mask)


def _dilate_foreground(volume: Volume, background: float, margin: float) -> np.ndarray:
    """Mark the voxels within ``margin`` times the foreground's size of a region that differs from ``background``."""
    is_foreground, grid = volume.values != background, volume.grid
    size = (np.count_nonzero(is_foreground) * grid.spacing.prod()) ** (1 / grid.dimension)
    sigma = margin * size / DILATION_SIGMAS / grid.spacing
    return is_foreground | (smooth_array(is_foreground, sigma.round(2)) > DILATION_THRESHOLD)


def _inpaint(values: np.ndarray, weights: np.ndarray, grid: Grid) -> np.ndarray:
    """Blend a stack with its normalised convolution, recursively over coarser grids, where ``weights`` is below 1."""
    if max(grid.shape) <= 2:
        axes = tuple(range(1, values.ndim))
        estimate = (values * weights).sum(axes, keepdims=True) / (weights.sum(axes, keepdims=True) + np.float32(1e-12))
    else:
        coarse_grid = build_control_grid(grid, 2 * float(grid.spacing[np.array(grid.shape) > 2].min()))
        coarse_sums, coarse_weights = resample_aligned(np.stack([values * weights, weights]), grid, coarse_grid, 0.5)
        coarse_values = coarse_sums / np.maximum(coarse_weights, 1e-6)
        estimate = resample_aligned(
            _inpaint(coarse_values, np.minimum(4 * coarse_weights, 1), coarse_grid), coarse_grid, grid
        )
    return np.asarray(estimate + weights * (values - estimate))
