"""Time-intensity curves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid
from ..images.pyramid import compute_coarse_grid
from ..images.smoothing import smooth_array

# The radius of the default region, as a fraction of the image's longest side and at least in voxels. It is about
# 7 mm in an abdominal field of view, which fits inside the aorta or a ventricle.
_RADIUS_FRACTION, _MIN_RADIUS_VOXELS = 1 / 48, 1.5
_MAX_FRAME_COUNT = 64  # Frames from which the temporal variance is estimated. Bounds the time.


def compute_region_mean(frame: sitk.Image, voxel_indices: np.ndarray) -> float | None:
    """Return the mean of the finite voxels of ``frame`` at the flat ``voxel_indices``, or ``None`` without any."""
    values = sitk.GetArrayViewFromImage(frame).take(voxel_indices).astype(np.float64)
    values = values[np.isfinite(values)]
    return float(values.mean()) if values.size else None


def find_max_variance_region(frames: Sequence[sitk.Image]) -> np.ndarray:
    """Return the mask of a small ball, away from the border, where the intensity varies most over ``frames``."""
    grid = Grid.from_image(frames[0])
    longest_side = float((np.array(grid.shape) * grid.spacing).max())
    radius = max(_RADIUS_FRACTION * longest_side, _MIN_RADIUS_VOXELS * float(grid.spacing.min()))
    coarse_grid, start, step = compute_coarse_grid(grid, radius / 2)
    coarse_frames = []
    for frame in frames[:: 1 + len(frames) // _MAX_FRAME_COUNT]:
        values = np.nan_to_num(sitk.GetArrayViewFromImage(frame), posinf=0, neginf=0)
        sigma = radius / 2 / grid.spacing
        coarse_frames.append(smooth_array(values, sigma, shape=coarse_grid.shape, start=start, step=step))
    is_interior = coarse_grid.contains(np.indices(coarse_grid.shape), np.array(coarse_grid.shape) // 8)
    peak = np.unravel_index((np.std(coarse_frames, axis=0) * is_interior).argmax(), coarse_grid.shape)
    squared_offsets = [
        (((np.arange(length) - round(centre)) * spacing) ** 2).astype(np.float32)
        for length, centre, spacing in zip(grid.shape, start + step * peak, grid.spacing, strict=True)
    ]
    return np.asarray(sum(np.ix_(*squared_offsets)) <= radius**2)
