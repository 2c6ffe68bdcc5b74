"""Decoding of arrays as label maps: whether their values are labels or probabilities, and each label's region."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..images.grid import Grid
from .label_map import Label, LabelMap
from .run_length import EMPTY_REGION, RunLengthRegion, encode_region

logger = logging.getLogger(__name__)

VALUE_KINDS = ("auto", "labels", "probabilities")

MAX_LABEL_COUNT = 65_535  # The labels that 16 bits can number, background excluded.
BYTE_FULL_SCALE = 255.0  # The stored value of probability 1 in an 8-bit probability map.

# Tolerances for stored values, in units of the values. They cover the rounding of file formats.
BINARY_ROUNDING_TOLERANCE = 1e-3  # Around 0 and 1, as in 0.9999.
LABEL_ROUNDING_TOLERANCE = 0.05  # Around larger label values, as when NIfTI scales 16-bit integers.
PROBABILITY_OVERSHOOT = 0.01  # Fraction of the full scale by which interpolation may leave the range 0 to 1.

# Sample and block sizes, in values. They affect speed only.
SAMPLE_COUNT = 1 << 11
SCAN_BLOCK_SIZE = 1 << 20

# Thresholds that separate integer probabilities from labels, all dimensionless. They are empirical; the data that they
# were chosen on is not recorded. In label maps with randomly ordered values, a third of the runs are monotonic.
MIN_MONOTONIC_RUN_FRACTION = 0.45
MIN_SHORT_RUN_FRACTION = 0.7  # Of runs of one or two voxels.
MAX_SMOOTH_STEP_RATIO = 0.25  # Median step between adjacent runs over the standard deviation of the values.
MIN_LEVEL_COUNT_OF_SHORT_RUNS = 16
MIN_LEVEL_COUNT_OF_LONG_RUNS = 128


@dataclass(frozen=True)
class LabelDecoder:
    """Converts arrays to label maps.

    Attributes
    ----------
    array_store : ArrayStore
        Holds the arrays of the regions.
    kind : {"auto", "labels", "probabilities"}
        What the values of a scalar array are.
    full_scale : float or None
        The stored value that means a probability of 1; by default 1 or 255, from the values.
    """

    array_store: ArrayStore
    kind: str = "auto"
    full_scale: float | None = None

    def decode_scalar(self, array: np.ndarray, grid: Grid, name: str) -> LabelMap:
        """Decode an array of label values, or of the probabilities of one label."""
        flat_array = array.ravel()
        sample = flat_array[:: max(1, flat_array.size // SAMPLE_COUNT) | 1]
        may_hold_labels = self.kind == "labels" or (self.kind == "auto" and self.full_scale is None)
        if may_hold_labels and _round_to_integers(np.nan_to_num(sample)) is not None:
            run_bounds, run_values, missing_count = _find_constant_runs(flat_array)
            integers = _round_to_integers(run_values)
            if integers is not None and (self.kind == "labels" or not _is_byte_probability(run_bounds, integers, name)):
                regions = self._group_runs_by_value(run_bounds, integers, name)
                logger.debug("Label map %s holds %d labels", name, len(regions))
                return LabelMap(name, grid, regions, missing_voxel_count=missing_count)
        if self.kind == "labels":
            raise InputError(
                f"The label map {name} holds fractions, but `kind` is 'labels'. If the map was resampled, give the "
                "original with its transform, or resample it by nearest-neighbour interpolation."
            )
        (region,), missing_count = self._encode_probabilities([array], name)
        return LabelMap(name, grid, {1: region}, is_anonymous=True, missing_voxel_count=missing_count)

    def decode_channels(
        self, arrays: Iterable[np.ndarray], grid: Grid, name: str, segment_names: Sequence[str] | None = None
    ) -> LabelMap:
        """Decode one array of probabilities for each label or named segment. Only one array is held at a time."""
        _validate_segment_names(segment_names or (), name)
        regions, missing_count = self._encode_probabilities(arrays, name)
        keys: Sequence[Label] = segment_names or range(1, len(regions) + 1)
        regions_by_key = dict(zip(keys, regions, strict=True))
        return LabelMap(name, grid, regions_by_key, has_channels=not segment_names, missing_voxel_count=missing_count)

    def decode_segments(
        self, layers: Iterable[np.ndarray], segments: Sequence[tuple[str, int, int]], grid: Grid, name: str
    ) -> LabelMap:
        """Decode a segmentation. Each of ``segments`` is a name, a layer index and a label value in that layer."""
        _validate_segment_names([segment_name for segment_name, _, _ in segments], name)
        layer_regions = [self._group_runs_by_value(*_find_constant_runs(layer.ravel())[:2], name) for layer in layers]
        regions: dict[Label, RunLengthRegion] = {}
        for segment_name, layer_index, label_value in segments:
            candidates = layer_regions[layer_index] if layer_index < len(layer_regions) else {}
            regions[segment_name] = candidates.get(label_value, EMPTY_REGION)
        return LabelMap(name, grid, regions)

    def _group_runs_by_value(
        self, run_bounds: np.ndarray, run_values: np.ndarray, name: str
    ) -> dict[Label, RunLengthRegion]:
        """Build the crisp region of each non-zero value."""
        run_indices = np.flatnonzero(run_values != 0)
        if not run_indices.size:
            return {}
        run_values = run_values.take(run_indices)
        fits_16_bits = run_values.min() > 0 and run_values.max() < 1 << 16  # numpy sorts such keys in linear time.
        order = np.argsort(run_values.astype(np.uint16) if fits_16_bits else run_values, kind="stable")
        run_indices, run_values = run_indices.take(order), run_values.take(order)
        edges = np.empty(2 * run_indices.size, np.int32)
        edges[::2], edges[1::2] = run_bounds.take(run_indices), run_bounds[1:].take(run_indices)
        first_runs = np.append(0, np.flatnonzero(run_values[1:] != run_values[:-1]) + 1)
        validate_label_count(first_runs.size, name)
        volumes = np.add.reduceat(edges[1::2] - edges[::2], first_runs, dtype=np.int32).tolist()
        label_edges = np.split(edges, 2 * first_runs[1:])
        return {
            int(label_value): RunLengthRegion(self.array_store.put(region_edges), float(volume))
            for label_value, volume, region_edges in zip(run_values[first_runs], volumes, label_edges, strict=True)
        }

    def _encode_probabilities(self, arrays: Iterable[np.ndarray], name: str) -> tuple[list[RunLengthRegion], int]:
        """Return the region of each array, on one common scale, and the number of non-finite voxels."""
        regions, missing_count, overall_minimum, maxima = [], 0, 0.0, []
        for array in arrays:
            minimum, maximum = float(array.min()), float(array.max())
            if not np.isfinite(minimum + maximum):
                is_finite = np.isfinite(array)
                missing_count += array.size - int(np.count_nonzero(is_finite))
                array = np.where(is_finite, array, 0)
                minimum, maximum = float(array.min()), float(array.max())
            overall_minimum = min(overall_minimum, minimum)
            maxima.append(maximum)
            upper_limit = 1 if maximum <= 1 + PROBABILITY_OVERSHOOT else self.full_scale or int(BYTE_FULL_SCALE)
            if maximum > upper_limit:
                array = np.minimum(array, upper_limit)
            regions.append(encode_region(array).move_to_store(self.array_store))
        full_scale = self._infer_full_scale(overall_minimum, max(maxima), name)
        logger.debug("Label map %s holds %d probability maps of full scale %g", name, len(regions), full_scale)
        return [region.rescale_values(full_scale) for region in regions], missing_count

    def _infer_full_scale(self, minimum: float, maximum: float, name: str) -> float:
        full_scale = self.full_scale
        if maximum <= 1 + PROBABILITY_OVERSHOOT and (full_scale is None or self.kind != "probabilities"):
            full_scale = 1.0  # A binary mask keeps its scale beside probability maps of another scale.
        elif full_scale is None and abs(maximum - BYTE_FULL_SCALE) < 0.5:
            full_scale = BYTE_FULL_SCALE
        if full_scale is None or (self.full_scale is None and minimum < -PROBABILITY_OVERSHOOT * full_scale):
            raise InputError(
                f"The label map {name} has values from {minimum:g} to {maximum:g}, which are neither label values in "
                "one channel nor probabilities from 0 to 1 or 255. If they are probabilities, give the value that "
                "means 1 with --full-scale (in Python, full_scale=). If the map was resampled, give the original with "
                "its transform."
            )
        return full_scale


def validate_label_count(label_count: int, name: str) -> None:
    """Raise ``InputError`` if the label map ``name`` has more than ``MAX_LABEL_COUNT`` labels."""
    if label_count > MAX_LABEL_COUNT:
        raise InputError(
            f"The label map {name} has {label_count:,} labels, over the limit of {MAX_LABEL_COUNT:,}. Check that it is "
            "not an intensity image."
        )


def _validate_segment_names(segment_names: Sequence[str], name: str) -> None:
    for segment_name, use_count in Counter(segment_names).items():
        if use_count > 1:
            raise InputError(
                f"The segmentation {name} has {use_count} segments named {segment_name!r}. Rename or merge them."
            )


def _find_constant_runs(flat_array: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the bounds and the values of the runs of equal values, and the count of non-finite voxels, set to 0."""
    bits = flat_array.view(f"u{flat_array.itemsize}")  # As bits, NaN equals itself.
    bound_blocks, value_blocks = [np.zeros(1, np.int32)], [flat_array[:1]]
    for start in range(1, flat_array.size, SCAN_BLOCK_SIZE):
        block = bits[start : start + SCAN_BLOCK_SIZE]
        change_indices = _find_sparse_nonzero(block != bits[start - 1 : start - 1 + block.size])
        value_blocks.append(flat_array[start:].take(change_indices))
        bound_blocks.append(np.add(change_indices, start, dtype=np.int32, casting="unsafe"))
    run_bounds = np.concatenate([*bound_blocks, np.array([flat_array.size], np.int32)])
    run_values = np.concatenate(value_blocks)
    if run_values.dtype.kind != "f" or (is_finite := np.isfinite(run_values)).all():
        return run_bounds, run_values, 0
    return run_bounds, np.where(is_finite, run_values, 0), int(np.diff(run_bounds)[~is_finite].sum())


def _find_sparse_nonzero(flags: np.ndarray) -> np.ndarray:
    """Compute ``np.flatnonzero(flags)`` by bytes and then by bits, which is faster when few flags are set."""
    packed = np.packbits(flags, bitorder="little")
    byte_indices = (packed != 0).nonzero()[0]
    indices = np.unpackbits(packed.take(byte_indices), bitorder="little").view(bool).nonzero()[0]
    skipped_bit_counts = (byte_indices - np.arange(byte_indices.size)) << 3
    indices += skipped_bit_counts.take(indices >> 3)
    return indices


def _round_to_integers(values: np.ndarray) -> np.ndarray | None:
    """Round ``values``, or return ``None`` if they differ from integers by more than a rounding error."""
    if values.dtype.kind != "f":
        return values
    integers = np.rint(values)
    if (integers == values).all():
        return integers
    tolerance = LABEL_ROUNDING_TOLERANCE if integers.max() > 1 else BINARY_ROUNDING_TOLERANCE
    return integers if np.abs(values - integers).max() <= tolerance else None


def _is_byte_probability(run_bounds: np.ndarray, run_values: np.ndarray, name: str) -> bool:
    """Return whether integers are probabilities from 0 to 255. Raise ``InputError`` if that is ambiguous.

    Along a row, probabilities change monotonically in short runs. Labels form long runs, with values in no order.
    """
    run_indices = np.arange(1, run_values.size - 1, max(1, run_values.size // SAMPLE_COUNT) | 1)
    run_indices = run_indices[run_values[run_indices] != 0]
    if not run_indices.size:
        return False
    previous, current, following = (run_values[run_indices + offset] for offset in (-1, 0, 1))
    level_count, maximum = np.unique(current).size, run_values.max()
    is_monotonic = ((previous < current) & (current < following)) | ((previous > current) & (current > following))
    has_ramps = is_monotonic.mean() > MIN_MONOTONIC_RUN_FRACTION
    has_short_runs = np.mean(run_bounds[run_indices + 1] - run_bounds[run_indices] <= 2) > MIN_SHORT_RUN_FRACTION
    has_small_steps = np.median(np.abs(current - previous.astype(float))) < MAX_SMOOTH_STEP_RATIO * current.std()
    has_many_levels = level_count > (MIN_LEVEL_COUNT_OF_SHORT_RUNS if has_short_runs else MIN_LEVEL_COUNT_OF_LONG_RUNS)
    has_byte_range = maximum == BYTE_FULL_SCALE
    if has_byte_range and run_values.min() >= 0 and has_ramps and has_many_levels:
        return True
    may_be_intensities = (has_ramps or has_small_steps) and has_short_runs and has_many_levels
    may_be_probabilities = has_byte_range and (
        (has_ramps and level_count > 2) or (has_short_runs and level_count > MIN_LEVEL_COUNT_OF_LONG_RUNS)
    )
    if may_be_intensities or may_be_probabilities:
        raise InputError(
            f"The label map {name} holds many integers up to {maximum:g} that could be labels, probabilities or "
            "grey levels. Specify --kind labels, or --full-scale with the value that means a probability of 1 (in "
            "Python, kind= or full_scale=)."
        )
    return False
