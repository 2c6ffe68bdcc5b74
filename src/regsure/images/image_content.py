"""Classification of an image by its voxel values: label map, CT or other intensity image."""

from __future__ import annotations

import math

import numpy as np
import SimpleITK as sitk

from .segment_metadata import is_segmentation

AIR_HOUNSFIELD_UNITS = -1000.0
MAX_SAMPLE_COUNT = 50_000  # Voxels. A fraction estimated from this many has a standard error below 0.003.
INTEGER_TOLERANCE = 1e-3  # Label values stored as floats, such as 0.9999, deviate by less.
# The next three are fractions of neighbouring voxel pairs. Origin: parcels 2 voxels wide have 0.3 to 0.5 equal pairs,
# and Gaussian noise reaches 0.5 only when its standard deviation is below 0.6 grey levels.
CERTAIN_EQUAL_FRACTION = 0.5
MIN_EQUAL_FRACTION = 0.15
MAX_ISOLATED_PAIR_FRACTION = 0.05
MAX_NEGATIVE_LABEL_COUNT = 50  # Negative labels are rare markers, such as -1 for "ignore"; not tuned.
MIN_PEAK_FRACTION = 0.002  # Of all voxels. Smaller histogram peaks are taken for artefacts; not tuned.
MIN_PEAK_TO_TAIL_RATIO = 4  # Dimensionless. A phase image has a flat histogram, with ratio 1; not tuned.
# Histogram bins in HU, of equal width for each material: the tail below its peak, the peak, and the valley above it.
AIR_BIN_EDGES = (-1500, -1100, -700, -300)
FAT_BIN_EDGES = (-190, -130, -70, -10)


def is_label_map(image: sitk.Image) -> bool:
    """Return whether ``image`` holds label values, which interpolation would corrupt.

    A label map holds integers, and its typical value forms regions of equal voxels. In an intensity image, a
    neighbour is about as likely to have the next grey level as the same one. Every value counts equally, so a
    probability map with a large plateau is not a label map.
    """
    if is_segmentation(image):
        return True
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.dtype.kind == "c":
        return False
    sample = np.nan_to_num(_sample_voxels(voxels).astype(np.float64), posinf=0, neginf=0)
    # A CT that was enlarged by repeating its voxels has regions too, but more negative values than any label map.
    if not _is_integral(sample) or np.unique(sample[sample < 0]).size > MAX_NEGATIVE_LABEL_COUNT:
        return False
    if voxels.ndim > image.GetDimension():
        channel_count = min(voxels.shape[-1], 3)
        return all(_has_label_regions(voxels[..., channel]) for channel in range(channel_count))
    return _has_label_regions(voxels)


def is_ct(image: sitk.Image) -> bool:
    """Return whether ``image`` is in Hounsfield units."""
    return has_hounsfield_units(sitk.GetArrayViewFromImage(image))


def has_hounsfield_units(voxels: np.ndarray) -> bool:
    """Return whether the histogram of ``voxels`` has a peak at air or at fat."""
    if voxels.dtype.kind not in "if" or voxels.dtype.itemsize == 1:
        return False
    sample = _sample_voxels(voxels)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return False
    # Scanners pad the region outside the reconstruction circle with one value below air, such as -2048.
    if sample.min() < AIR_BIN_EDGES[1]:
        sample = sample[sample > sample.min()]
    # Fat has a range of values, unlike the single -100 with which some label maps mark voxels to ignore.
    fat_values = sample[(sample > FAT_BIN_EDGES[1]) & (sample < FAT_BIN_EDGES[2])]
    return _has_peak(sample, AIR_BIN_EDGES) or (_has_peak(sample, FAT_BIN_EDGES) and np.unique(fat_values).size > 1)


def _has_peak(sample: np.ndarray, bin_edges: tuple[int, ...]) -> bool:
    """Return whether the middle of three histogram bins is a peak."""
    tail_count, peak_count, valley_count = np.histogram(sample, bin_edges)[0]
    return bool(peak_count > max(MIN_PEAK_FRACTION * sample.size, MIN_PEAK_TO_TAIL_RATIO * tail_count, valley_count))


def _has_label_regions(voxels: np.ndarray) -> bool:
    """Return whether the foreground of a scalar array consists of regions of equal integers."""
    values, neighbours = _sample_foreground(voxels)
    if not _is_integral(values):
        return False
    levels, level_indices = np.unique(np.rint(values), return_inverse=True)
    is_foreground = np.isfinite(neighbours)
    if levels.size < 2 or is_foreground.mean() < MAX_ISOLATED_PAIR_FRACTION:
        return True  # a binary mask, or isolated seed voxels
    rank_steps = np.abs(np.searchsorted(levels, np.rint(neighbours)) - level_indices)
    is_equal = np.rint(neighbours) == np.rint(values)
    axis_fractions = []
    for is_axis_equal, is_axis_foreground in zip(is_equal, is_foreground, strict=True):
        pair_counts = np.bincount(level_indices, is_axis_foreground)
        fractions = np.bincount(level_indices, is_axis_equal)[pair_counts > 0] / pair_counts[pair_counts > 0]
        axis_fractions.append(np.median(fractions) if fractions.size else 0.0)
    # The second best axis is unaffected both by thick slices and by duplicated slices.
    equal_fraction = sorted(axis_fractions)[-2:][0]
    next_level_count = np.count_nonzero((rank_steps == 1) & is_foreground)
    if equal_fraction > CERTAIN_EQUAL_FRACTION:
        return True
    return bool(equal_fraction > MIN_EQUAL_FRACTION and np.count_nonzero(is_equal) > next_level_count)


def _sample_foreground(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample the voxels that differ from the most frequent value.

    Returns their values, shape (n,), and the next voxel along each axis, shape (axes, n). A neighbour that is
    background or outside the array is NaN.
    """
    voxels = voxels.squeeze()
    levels, counts = np.unique(_sample_voxels(voxels), return_counts=True)
    background = levels[counts.argmax()]
    step = _choose_step(voxels.size, voxels.size * (1 - counts.max() / counts.sum()))
    candidates = voxels.reshape(-1)[::step]
    selected = np.flatnonzero((candidates != background) & np.isfinite(candidates))
    indices = np.unravel_index(selected * step, voxels.shape or (1,))
    neighbours = np.empty((voxels.ndim, selected.size))
    for axis, length in enumerate(voxels.shape):
        neighbour = voxels[(*indices[:axis], (indices[axis] + 1) % length, *indices[axis + 1 :])]
        neighbours[axis] = np.where((neighbour != background) & (indices[axis] + 1 < length), neighbour, np.nan)
    return candidates[selected].astype(np.float64), neighbours


def _sample_voxels(voxels: np.ndarray) -> np.ndarray:
    return voxels.reshape(-1)[:: _choose_step(voxels.size, voxels.size)]


def _choose_step(voxel_count: int, eligible_count: float) -> int:
    """Choose a sampling step that is coprime to every axis length, so that the sample covers each axis evenly."""
    step = max(1, int(eligible_count / MAX_SAMPLE_COUNT))
    while math.gcd(step, voxel_count) > 1:
        step += 1
    return step


def _is_integral(values: np.ndarray) -> bool:
    """Return whether all values are integers. Small values, such as diffusivities in mm²/s, are not zeros."""
    deviations = np.abs(values - np.rint(values))
    return bool((deviations <= INTEGER_TOLERANCE).all() and (np.rint(values).any() or not deviations.any()))
