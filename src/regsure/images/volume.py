"""An image prepared for registration: normalised float32 intensities with a validity map and a mask."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.parallel import map_in_threads, split_rows
from .grid import Grid
from .interpolation import resample_affine
from .missing_data import OUTLIER_FRACTION, find_valid_voxels, sample_intensities

_CLIP_MARGIN = 0.5  # Intensity ranges beyond each end of the range, at which outliers are clipped. Not tuned.
_MASK_ZERO_TOLERANCE = 1e-3  # Interpolation leaves values this small where a floating-point mask was 0.


@dataclass(frozen=True, eq=False)
class Volume:
    """A scalar image with normalised intensities.

    Attributes
    ----------
    values : ndarray of float32, shape (..., *grid.shape)
        Intensities, nearly all between 0 and 1. ``values * scale + offset`` is the original intensity.
    grid : Grid
    offset, scale : float
    valid_fraction : ndarray of float32, optional
        The fraction of each voxel that holds data. ``None`` means 1 everywhere.
    mask : ndarray of float32, optional
        The fraction of each voxel inside the user's mask. ``None`` means 1 everywhere.
    missing_voxel_count : int
        The number of voxels of the original image that hold no data.
    """

    values: np.ndarray
    grid: Grid
    offset: float = 0.0
    scale: float = 1.0
    valid_fraction: np.ndarray | None = None
    mask: np.ndarray | None = None
    missing_voxel_count: int = 0

    def compute_sample_weights(self) -> np.ndarray | None:
        """Return the fraction of each voxel that holds data and is inside the mask; ``None`` means 1 everywhere."""
        if self.valid_fraction is None:
            return self.mask
        return self.valid_fraction if self.mask is None else self.valid_fraction * self.mask

    def crop(self, box: tuple[slice, ...]) -> Volume:
        """Return a contiguous copy of the voxels in ``box``, at the same physical positions."""
        return replace(
            self,
            values=np.ascontiguousarray(self.values[box]),
            grid=self.grid.crop(box),
            valid_fraction=None if self.valid_fraction is None else np.ascontiguousarray(self.valid_fraction[box]),
            mask=None if self.mask is None else np.ascontiguousarray(self.mask[box]),
        )


def compute_bounding_box(mask: np.ndarray, margin: int | np.ndarray = 0) -> tuple[slice, ...]:
    """Compute the smallest box around a non-empty boolean ``mask``, widened by ``margin`` voxels within the array."""
    box = []
    for axis, axis_margin in enumerate(np.broadcast_to(margin, mask.ndim).tolist()):
        indices = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        start, stop = int(indices[0]) - axis_margin, int(indices[-1]) + 1 + axis_margin
        box.append(slice(max(0, start), min(mask.shape[axis], stop)))
    return tuple(box)


def prepare_volume(image: sitk.Image, name: str, mask: sitk.Image | None = None) -> Volume:
    """Convert a scalar ``image`` and its optional ``mask``, on any grid, to a ``Volume``.

    ``name``, such as "fixed image", identifies the image in error messages.
    """
    array = sitk.GetArrayViewFromImage(image)
    grid = Grid.from_image(image)
    mask_weights = None if mask is None else resample_mask(grid, mask, name)
    is_valid = is_sampled = find_valid_voxels(array)
    if is_valid is not None and not is_valid.any():
        raise InputError(f"The {name} holds only NaN or infinite values. Check the step that made it.")
    if mask_weights is not None:
        is_sampled = mask_weights > 0.5 if is_valid is None else is_valid & (mask_weights > 0.5)
        if not is_sampled.any():
            raise InputError(f"The {name} has no data inside its mask. Choose a mask that covers the anatomy.")
    low, high = _estimate_intensity_range(array, is_sampled)
    if low == high:
        # The mask can lie inside one uniform object, whose outline is then the structure to align.
        low, high = _estimate_intensity_range(array, is_valid)
    if low == high:
        raise InputError(f"The {name} is constant: every voxel is {low:g}. Choose an image that shows anatomy.")
    volume = Volume(_normalise_intensities(array, low, high, is_valid), grid, low, high - low, mask=mask_weights)
    if is_valid is None:
        return volume
    missing_voxel_count = array.size - int(np.count_nonzero(is_valid))
    return replace(volume, valid_fraction=is_valid.astype(np.float32), missing_voxel_count=missing_voxel_count)


def resample_mask(grid: Grid, mask: sitk.Image, name: str) -> np.ndarray:
    """Resample the non-zero voxels of ``mask`` to ``grid``, the grid of the image ``name``, as float32 0 and 1."""
    if mask.GetDimension() != grid.dimension:
        raise InputError(
            f"The {name} is {grid.dimension}D but its mask is {mask.GetDimension()}D. Use a matching mask."
        )
    array = sitk.GetArrayViewFromImage(mask)
    is_inside = np.abs(np.nan_to_num(array)) > _MASK_ZERO_TOLERANCE if array.dtype.kind == "f" else array != 0
    if not is_inside.any():
        raise InputError(
            f"The mask of the {name} is empty: every voxel is 0. Paint the region to use, or leave it out."
        )
    mask_grid = Grid.from_image(mask)
    if not mask_grid.is_close_to(grid):
        is_inside = resample_affine(is_inside.astype(np.float32), mask_grid, grid, outside=0.0) >= 0.5
        if not is_inside.any():
            raise InputError(f"The mask of the {name} lies outside that image. Check the mask's origin and spacing.")
    return is_inside.astype(np.float32)


def _estimate_intensity_range(array: np.ndarray, mask: np.ndarray | None) -> tuple[float, float]:
    """Estimate the minimum and maximum inside the boolean ``mask``, without hot or dead voxels."""
    sample = np.sort(sample_intensities(array, mask))
    outlier_count = min(max(2, round(OUTLIER_FRACTION * sample.size)), (sample.size - 1) // 2)
    low, high = sample[outlier_count], sample[-1 - outlier_count]
    if low == high:  # The object is smaller than the outlier fraction, on a constant background.
        values = array if mask is None else array[mask]
        low, high = values.min(), values.max()
    return float(low), float(high)


def _normalise_intensities(array: np.ndarray, low: float, high: float, is_valid: np.ndarray | None) -> np.ndarray:
    """Map ``low`` to 0 and ``high`` to 1 in float32, clip outliers, and set invalid voxels to 0."""
    values = np.empty(array.shape, np.float32)
    margin = _CLIP_MARGIN * (high - low)

    def normalise_rows(rows: slice) -> None:
        block = values[rows]
        if array.dtype.itemsize <= 2 or array.dtype == np.float32:  # float32 holds these types exactly.
            np.subtract(array[rows], np.float32(low), out=block)
            block.clip(-margin, high - low + margin, out=block)
            block *= np.float32(1 / (high - low))
        else:
            block[...] = (array[rows].astype(np.float64).clip(low - margin, high + margin) - low) / (high - low)
        if is_valid is not None:
            block[~is_valid[rows]] = 0

    map_in_threads(normalise_rows, split_rows(array.shape))
    return values
