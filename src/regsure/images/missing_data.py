"""Detection of voxels that hold no data: non-finite values, scanner padding and blank slices."""

from __future__ import annotations

import numpy as np

from ..core.parallel import map_in_threads, split_rows
from .field_of_view import find_field_of_view_padding

OUTLIER_FRACTION = 5e-4  # Of the voxels, at each end of the histogram: hot and dead voxels. Not tuned.
_SAMPLE_COUNT = 60_000  # Voxels. Each outlier tail then holds 30 samples.
# Padding lies below air by at least this fraction of the intensity range. CT's -2048 and -3024 exceed it.
_MIN_PADDING_GAP = 0.2
_PROBE_LENGTH = 24  # Voxels along each axis with which a slice is first tested for being constant.


def find_valid_voxels(array: np.ndarray) -> np.ndarray | None:
    """Return a boolean array that marks the voxels of ``array`` with data, or ``None`` if all have data."""
    is_valid = _find_finite_voxels(array)
    if is_valid is not None and not is_valid.any():
        return is_valid
    is_padding = _find_padding(array, is_valid)
    if is_padding is None:
        is_padding = find_field_of_view_padding(array)
    for is_missing in (is_padding, _find_blank_slices(array)):
        if is_missing is not None:
            is_valid = ~is_missing if is_valid is None else is_valid & ~is_missing
    return is_valid


def sample_intensities(array: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return a repeatable sample of the values of ``array`` inside the boolean ``mask``."""
    values = array.ravel() if mask is None else array[mask]
    if values.size <= 2 * _SAMPLE_COUNT:
        return values
    return values[np.sort(np.random.default_rng(0).integers(values.size, size=_SAMPLE_COUNT))]


def _find_finite_voxels(array: np.ndarray) -> np.ndarray | None:
    if array.dtype.kind != "f":
        return None
    if all(map_in_threads(lambda rows: np.isfinite(array[rows]).all(), split_rows(array.shape))):
        return None
    return np.isfinite(array)


def _find_padding(array: np.ndarray, is_finite: np.ndarray | None) -> np.ndarray | None:
    """Find voxels of one negative value far below all others, which scanners write outside their field of view."""
    sample = sample_intensities(array, is_finite)
    if sample.min() >= 0:
        return None
    sample = np.sort(sample).astype(np.float64)
    minimum = sample[0]
    others = sample[sample > minimum]
    if sample.size - others.size < 3 or others.size < 16:
        return None
    low, high = others[round(OUTLIER_FRACTION * others.size)], others[round(0.99 * (others.size - 1))]
    # Air lies above padding and is negative too. Without such values, the minimum is itself the air.
    if low >= 0 or low == high or low - minimum < _MIN_PADDING_GAP * min(high - low, -low):
        return None
    return array == array.dtype.type(minimum)


def _find_blank_slices(array: np.ndarray) -> np.ndarray | None:
    """Find runs of constant slices next to a slice full of anatomy. Other constant slices are background."""
    is_blank = None
    for axis in range(array.ndim):
        slices = np.moveaxis(array, axis, 0)
        strides = (slice(None, None, max(1, length // _PROBE_LENGTH)) for length in slices.shape[1:])
        probes = slices[:, *strides].reshape(len(slices), -1)
        constant_indices = np.flatnonzero((probes == probes[:, :1]).all(axis=1))
        if not 0 < constant_indices.size < len(slices):
            continue
        for run in np.split(constant_indices, np.flatnonzero(np.diff(constant_indices) > 1) + 1):
            value = probes[run[0], 0]
            foreground_fractions = (probes != value).mean(axis=1)
            borders_anatomy = any(
                foreground_fractions[index] > 0.5 * foreground_fractions.max() and np.unique(probes[index]).size > 4
                for index in (run[0] - 1, run[-1] + 1)
                if 0 <= index < len(slices)
            )
            if borders_anatomy and (blank_indices := [index for index in run if (slices[index] == value).all()]):
                if is_blank is None:
                    is_blank = np.zeros(array.shape, bool)
                np.moveaxis(is_blank, axis, 0)[blank_indices] = True
    return is_blank
