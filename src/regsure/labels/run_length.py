"""Run-length encoding of one label of one label map.

A run is a range of indices of the flattened array. ``edges`` is always the sorted array ``start, stop, start, stop,
...`` of a set of runs, where ``stop`` is exclusive. A membership is the fraction of a voxel, from 0 to 1, that belongs
to the label. A region is crisp if all its memberships are 1, and fuzzy otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.array_store import ArrayStore, DiskArray
from ..core.parallel import split_range

Box = tuple[slice, ...]
"""An axis-aligned range of voxel indices, one slice for each array axis."""

# Block sizes of `iterate_membership_blocks`. They affect speed only: 2**17 float64 values (1 MB) fit the L2 cache.
BLOCK_VALUE_COUNT = 1 << 17
MIN_BLOCK_VOXEL_COUNT = 1 << 12


@dataclass(frozen=True, eq=False)
class RunLengthRegion:
    """The voxels of one label. Read the arrays by slicing them, because they may be on disk.

    Attributes
    ----------
    edges : ndarray or DiskArray of int32, shape (2 * run_count,)
        Start and stop of each run.
    volume : float
        Sum of the memberships, in voxels.
    values : ndarray or DiskArray, shape (voxel_count,), or None
        Stored value of each voxel in the runs; ``None`` for a crisp region.
    full_scale : float
        The stored value that means a membership of 1.
    """

    edges: np.ndarray | DiskArray
    volume: float
    values: np.ndarray | DiskArray | None = None
    full_scale: float = 1.0

    def __reduce__(self) -> tuple[Any, ...]:
        values = None if self.values is None else self.values[:]
        return RunLengthRegion, (self.edges[:], self.volume, values, self.full_scale)

    def move_to_store(self, array_store: ArrayStore) -> RunLengthRegion:
        """Return the same region with its arrays held by ``array_store``."""
        values = None if self.values is None else array_store.put(self.values[:])
        return RunLengthRegion(array_store.put(self.edges[:]), self.volume, values, self.full_scale)

    def rescale_values(self, full_scale: float) -> RunLengthRegion:
        """Return the region in which the stored value ``full_scale`` means a membership of 1."""
        if full_scale == self.full_scale:
            return self
        values = np.ones(int(self.volume), np.uint8) if self.values is None else self.values
        return RunLengthRegion(self.edges, self.volume * self.full_scale / full_scale, values, full_scale)


EMPTY_REGION = RunLengthRegion(np.empty(0, np.int32), 0.0)

RegionTable = Sequence[Sequence[RunLengthRegion]]
"""Regions on one grid, indexed ``[label_index][map_index]``."""


def are_all_crisp(regions: Sequence[RunLengthRegion]) -> bool:
    """Return whether no region has a fractional membership."""
    return all(region.values is None for region in regions)


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Return the number of voxels of ``box`` along each axis."""
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


def get_box_start(box: Box) -> np.ndarray:
    """Return the index of the first voxel of ``box``, shape (dimension,)."""
    return np.array([axis_slice.start for axis_slice in box])


def shift_box(box: Box, offset: np.ndarray) -> Box:
    """Return ``box`` translated by ``offset`` voxels."""
    steps = offset.tolist()
    return tuple(slice(span.start + step, span.stop + step) for span, step in zip(box, steps, strict=True))


def expand_box(box: Box, margins: np.ndarray) -> Box:
    """Return ``box`` with ``margins`` voxels added to both sides of each axis."""
    return tuple(
        slice(span.start - width, span.stop + width) for span, width in zip(box, margins.tolist(), strict=True)
    )


def clip_box(box: Box, shape: tuple[int, ...]) -> Box:
    """Return the part of ``box`` that lies in an array of ``shape``."""
    return tuple(slice(max(span.start, 0), min(span.stop, length)) for span, length in zip(box, shape, strict=True))


def encode_region(memberships: np.ndarray) -> RunLengthRegion:
    """Encode the positive values of an array."""
    padded_mask = np.zeros(memberships.size + 2, bool)
    mask = padded_mask[1:-1].reshape(memberships.shape)
    np.greater(memberships, 0, out=mask)
    edges = np.flatnonzero(padded_mask[1:] != padded_mask[:-1]).astype(np.int32)
    values = memberships[mask]
    if (values == 1).all():
        return RunLengthRegion(edges, float(values.size))
    return RunLengthRegion(edges, float(values.sum(dtype=np.float64)), values)


def encode_region_in_box(memberships: np.ndarray, box: Box, shape: tuple[int, ...]) -> RunLengthRegion:
    """Encode ``memberships``, which fill ``box``, as a region of an array of ``shape``."""
    return shift_region(encode_region(memberships), memberships.shape, shape, get_box_start(box))


def shift_region(
    region: RunLengthRegion, shape: tuple[int, ...], target_shape: tuple[int, ...], offset: np.ndarray
) -> RunLengthRegion:
    """Translate a region by ``offset`` whole voxels into an array of ``target_shape``, in which it must fit."""
    first_voxels, lengths = _split_runs_by_row(region.edges[:], shape)
    return replace(region, edges=_build_edges(first_voxels + offset[:, None], lengths, target_shape))


def compute_region_box(region: RunLengthRegion, shape: tuple[int, ...]) -> Box:
    """Compute the bounding box of a non-empty region of an array of ``shape``."""
    return _compute_run_box(*_split_runs_by_row(region.edges[:], shape), margin=0)


def compute_centroid(region: RunLengthRegion, shape: tuple[int, ...]) -> np.ndarray:
    """Compute the membership-weighted mean index of a non-empty region, shape (dimension,)."""
    first_voxels, lengths = _split_runs_by_row(region.edges[:], shape)
    if region.values is None:
        run_weights = lengths.astype(np.float64)
        moment_in_runs = run_weights @ (run_weights - 1) / 2
    else:
        values = region.values[:].astype(np.float64)
        run_weights = np.add.reduceat(values, np.cumsum(lengths) - lengths)
        moment_in_runs = np.einsum("v,v", values, _concatenate_ranges(np.zeros_like(lengths), lengths))
    moments = np.einsum("an,n->a", first_voxels, run_weights)
    moments[-1] += moment_in_runs
    return moments / run_weights.sum()


def decode_region(
    region: RunLengthRegion, shape: tuple[int, ...], margin: int | np.ndarray = 0
) -> tuple[np.ndarray, Box]:
    """Decode a non-empty region within its bounding box.

    Parameters
    ----------
    region : RunLengthRegion
        A region of an array of ``shape``.
    shape : tuple of int
        Shape of that array.
    margin : int or ndarray, shape (dimension,)
        Voxels added to each side of the box, which may then extend past the array.

    Returns
    -------
    memberships : ndarray
        Floating-point memberships that fill ``box``.
    box : Box
        The bounding box with its margin.
    """
    first_voxels, lengths = _split_runs_by_row(region.edges[:], shape)
    box = _compute_run_box(first_voxels, lengths, margin)
    box_shape = get_box_shape(box)
    box_edges = _build_edges(first_voxels - get_box_start(box)[:, None], lengths, box_shape)
    mask = decode_runs(box_edges, 0, math.prod(box_shape)).reshape(box_shape)
    if region.values is None:
        return mask.astype(np.float32), box
    memberships = np.zeros(box_shape, np.result_type(region.values.dtype, np.float32))
    memberships[mask] = np.divide(region.values[:], region.full_scale, dtype=memberships.dtype)
    return memberships, box


def sum_regions(regions: Sequence[RunLengthRegion], shape: tuple[int, ...]) -> tuple[np.ndarray, Box]:
    """Sum the memberships of regions, not all empty, within their common bounding box."""
    box = compute_region_box(compute_union(regions), shape)
    total = np.zeros(get_box_shape(box), np.float32 if are_all_crisp(regions) else np.float64)
    for region in regions:
        if region.volume:
            memberships, region_box = decode_region(region, shape)
            total[shift_box(region_box, -get_box_start(box))] += memberships
    return total, box


def merge_regions(regions: Sequence[RunLengthRegion], shape: tuple[int, ...]) -> RunLengthRegion:
    """Merge several labels of one map into one: their summed memberships, clipped at 1."""
    regions = [region for region in regions if region.volume]
    if len(regions) < 2:
        return regions[0] if regions else EMPTY_REGION
    if are_all_crisp(regions):
        return compute_union(regions)
    total, box = sum_regions(regions, shape)
    return encode_region_in_box(np.minimum(total, 1, out=total), box, shape)


def decode_dense(region: RunLengthRegion, shape: tuple[int, ...]) -> np.ndarray:
    """Decode a region into a floating-point array of ``shape``."""
    if not region.volume:
        return np.zeros(shape, np.float32)
    memberships, box = decode_region(region, shape)
    dense = np.zeros(shape, memberships.dtype)
    dense[box] = memberships
    return dense


def mask_region(region: RunLengthRegion, mask: np.ndarray) -> RunLengthRegion:
    """Return the part of a region that lies in ``mask``, a boolean array of the region's grid."""
    if not region.volume:
        return region
    memberships, box = decode_region(region, mask.shape)
    return encode_region_in_box(memberships * mask[box], box, mask.shape)


def decode_runs(edges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return whether each flat index from ``start`` to ``stop`` lies in a run."""
    first_edge, last_edge = np.searchsorted(edges, [start, stop])
    lengths = np.diff(np.concatenate([[start], edges[first_edge:last_edge], [stop]]))
    return np.repeat((np.arange(first_edge, last_edge + 1) & 1).astype(bool), lengths)


def list_flat_indices(edges: np.ndarray) -> np.ndarray:
    """List the flat index of every voxel in the runs."""
    return _concatenate_ranges(edges[::2], edges[1::2] - edges[::2])


def compute_union(regions: Sequence[RunLengthRegion]) -> RunLengthRegion:
    """Compute the crisp region of the voxels that have a positive membership in any of ``regions``."""
    edges = np.concatenate([region.edges[:] for region in regions])
    starts, stops = np.sort(edges[::2]), np.sort(edges[1::2])
    has_gap = starts[1:] > stops[:-1]
    starts, stops = np.append(starts[:1], starts[1:][has_gap]), np.append(stops[:-1][has_gap], stops[-1:])
    return RunLengthRegion(np.column_stack([starts, stops]).ravel(), float((stops - starts).sum()))


def iterate_membership_blocks(
    regions: Sequence[RunLengthRegion], union: RunLengthRegion
) -> Iterator[tuple[slice, np.ndarray]]:
    """Decode regions side by side, one block of voxels at a time.

    Parameters
    ----------
    regions : sequence of RunLengthRegion
        Regions on one grid, not all empty.
    union : RunLengthRegion
        ``compute_union(regions)``.

    Yields
    ------
    block : slice
        A range of ``list_flat_indices(union.edges)``.
    memberships : ndarray of float64, shape (region_count, block_length)
        The membership of each region at those voxels.
    """
    union_edges = union.edges[:]
    packed_stops = np.cumsum(union_edges[1::2] - union_edges[::2])
    skipped_counts = (union_edges[1::2] - packed_stops).astype(np.int32)
    packed_edges = []  # Each region's edges as indices into the voxels of the union.
    for region in regions:
        edges = region.edges[:]
        union_run_indices = np.searchsorted(union_edges[::2], edges[::2], "right") - 1
        packed_edges.append(edges - np.repeat(skipped_counts[union_run_indices], 2))
    read_offsets = [0] * len(regions)
    for block in split_range(int(packed_stops[-1]), max(MIN_BLOCK_VOXEL_COUNT, BLOCK_VALUE_COUNT // len(regions))):
        memberships = np.zeros((len(regions), block.stop - block.start))
        for index, (region, row) in enumerate(zip(regions, memberships, strict=True)):
            mask = decode_runs(packed_edges[index], block.start, block.stop)
            if region.values is None:
                row[:] = mask
                continue
            voxel_count = int(np.count_nonzero(mask))
            row[mask] = region.values[read_offsets[index] : read_offsets[index] + voxel_count]
            read_offsets[index] += voxel_count
            if region.full_scale != 1:
                row /= region.full_scale
        yield block, memberships


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _split_runs_by_row(edges: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Split runs at row ends. Return each run's first voxel, shape (dimension, run_count), and its length."""
    starts, stops, row_length = edges[::2], edges[1::2], shape[-1]
    rows = starts // row_length
    row_counts = (stops - 1) // row_length - rows + 1
    if (row_counts > 1).any():
        row_starts = _concatenate_ranges(rows, row_counts) * row_length
        starts = np.maximum(starts.repeat(row_counts), row_starts)
        stops = np.minimum(stops.repeat(row_counts), row_starts + row_length)
    # Division by a scalar is vectorised, and several times faster than np.unravel_index.
    first_voxels = np.empty((len(shape), starts.size), np.int32)
    first_voxels[-1] = starts
    for axis in range(len(shape) - 1, 0, -1):
        np.floor_divide(first_voxels[axis], shape[axis], out=first_voxels[axis - 1])
        first_voxels[axis] -= first_voxels[axis - 1] * shape[axis]
    return first_voxels, stops - starts


def _build_edges(first_voxels: np.ndarray, lengths: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    edges = np.ravel_multi_index(tuple(first_voxels), shape).astype(np.int32).repeat(2)
    edges[1::2] += lengths
    return edges


def _compute_run_box(first_voxels: np.ndarray, lengths: np.ndarray, margin: int | np.ndarray) -> Box:
    start, stop = first_voxels.min(axis=1), first_voxels.max(axis=1) + 1
    stop[-1] = (first_voxels[-1] + lengths).max()
    return tuple(map(slice, (start - margin).tolist(), (stop + margin).tolist()))
