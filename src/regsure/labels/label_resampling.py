"""Partial-volume resampling of label maps: each label's membership is interpolated linearly."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.parallel import map_in_threads, split_rows
from ..images.grid import Grid, apply_affine, build_homogeneous_matrix
from ..images.interpolation import compute_affine_indices, interpolate
from ..images.volume import compute_bounding_box
from ..transforms.matrices import extract_inverse_matrix, extract_matrix, map_grid
from .label_map import LabelMap
from .run_length import (
    EMPTY_REGION,
    Box,
    RunLengthRegion,
    compute_region_box,
    decode_region,
    encode_region_in_box,
    get_box_shape,
    get_box_start,
    shift_box,
    shift_region,
)

HEADER_TOLERANCE_VOXELS = 1e-3  # Grids that differ by less are equal: file headers store rounded geometry.
ZERO_TOLERANCE = 1e-6  # Smaller memberships are float32 rounding errors of the interpolation.

# These sizes affect speed and memory only.
BLOCK_LENGTH_VOXELS = 8  # Side of the blocks whose source extent `_FieldSampler` tabulates.
MAPPED_VOXELS_PER_CALL = 1 << 20


def validate_mapped_points(points: np.ndarray) -> None:
    """Raise ``InputError`` if a transform mapped any point to NaN or infinity."""
    if not np.isfinite(points).all():
        raise InputError("A transform maps points to NaN or infinite values. Check the step that produced it.")


def compute_source_indices(transform: sitk.Transform, source_grid: Grid, target_grid: Grid) -> np.ndarray:
    """Map each voxel of ``target_grid`` to continuous indices of ``source_grid``: float32, (dimension, *shape)."""
    dimension = target_grid.dimension
    indices = np.empty((dimension, *target_grid.shape), np.float32)
    for rows in split_rows(target_grid.shape, MAPPED_VOXELS_PER_CALL):
        slab = target_grid.crop((rows, *[slice(None)] * (dimension - 1)))
        indices[:, rows] = source_grid.compute_indices(map_grid(transform, slab)).reshape(dimension, *slab.shape)
    return indices


def resample_label_map(
    label_map: LabelMap, transform: sitk.Transform | None, target_grid: Grid, array_store: ArrayStore
) -> LabelMap:
    """Resample each label of a map. Memberships are 0 outside the map's field of view.

    Parameters
    ----------
    label_map : LabelMap
        The map to resample.
    transform : SimpleITK.Transform or None
        From points of ``target_grid`` to points of the map; ``None`` is the identity.
    target_grid : Grid
        The grid of the result.
    array_store : ArrayStore
        Holds the arrays of the new regions.

    Returns
    -------
    LabelMap
        Crisp regions stay crisp where voxel centres map onto voxel centres.
    """
    source_grid = label_map.grid
    if transform is None and source_grid.is_close_to(target_grid):
        return label_map
    sampler: _AffineSampler | _FieldSampler
    if transform is None or transform.IsLinear():
        sampler = _AffineSampler(source_grid, transform, target_grid)
    else:
        sampler = _FieldSampler(source_grid, transform, target_grid)

    def resample_region(region: RunLengthRegion) -> RunLengthRegion:
        if not region.volume:
            return EMPTY_REGION
        if (offset := sampler.integer_offset) is not None:
            shifted_box = shift_box(compute_region_box(region, source_grid.shape), offset)
            spans = zip(shifted_box, target_grid.shape, strict=True)
            if all(span.start >= 0 and span.stop <= length for span, length in spans):
                shifted = shift_region(region, source_grid.shape, target_grid.shape, offset)
                return replace(shifted, edges=array_store.put(shifted.edges[:]))
        memberships, source_box = decode_region(region, source_grid.shape, margin=1)
        if (target_box := sampler.find_target_box(source_box)) is None:
            return EMPTY_REGION
        resampled = np.empty(get_box_shape(target_box), memberships.dtype)
        for rows in split_rows(resampled.shape):
            indices = sampler.compute_indices(target_box, rows, get_box_start(source_box))
            resampled[rows] = interpolate(memberships, indices)
        resampled[resampled < ZERO_TOLERANCE] = 0
        return encode_region_in_box(resampled, target_box, target_grid.shape).move_to_store(array_store)

    regions = map_in_threads(resample_region, label_map.regions.values())
    return replace(label_map, grid=target_grid, regions=dict(zip(label_map.regions, regions, strict=True)))


class _AffineSampler:
    """Maps target voxels to source indices by a matrix.

    ``integer_offset`` is the translation from source to target indices, if the matrix is one by whole voxels.
    """

    def __init__(self, source_grid: Grid, transform: sitk.Transform | None, target_grid: Grid) -> None:
        physical_matrix = np.eye(source_grid.dimension + 1)
        if transform is not None:
            extract_inverse_matrix(transform)  # Raises InputError for a singular matrix.
            physical_matrix = extract_matrix(transform)
        self.target_shape = target_grid.shape
        self.matrix = source_grid.to_index @ physical_matrix @ target_grid.to_physical
        rounded = np.rint(self.matrix)
        if (np.abs(self.matrix - rounded) @ np.append(target_grid.shape, 1)).max() <= HEADER_TOLERANCE_VOXELS:
            self.matrix = rounded
        translation = build_homogeneous_matrix(np.eye(source_grid.dimension), rounded[:-1, -1])
        self.integer_offset = -rounded[:-1, -1].astype(int) if np.array_equal(self.matrix, translation) else None

    def find_target_box(self, source_box: Box) -> Box | None:
        """Return a box around the target voxels that map into ``source_box``, or ``None`` if there are none."""
        corners = np.array(list(itertools.product(*[(span.start, span.stop - 1) for span in source_box])), float).T
        indices = apply_affine(np.linalg.inv(self.matrix), corners)
        start = np.ceil(indices.min(axis=1)).clip(0)
        stop = np.minimum(np.floor(indices.max(axis=1)) + 1, self.target_shape)
        if not (start < stop).all():
            return None
        return tuple(map(slice, start.astype(int).tolist(), stop.astype(int).tolist()))

    def compute_indices(self, target_box: Box, rows: slice, source_start: np.ndarray) -> np.ndarray:
        """Compute the source indices, relative to ``source_start``, of ``rows`` of ``target_box``."""
        matrix = self.matrix @ build_homogeneous_matrix(np.eye(len(target_box)), get_box_start(target_box))
        matrix[:-1, -1] -= source_start
        return compute_affine_indices(matrix, get_box_shape(target_box), rows)


class _FieldSampler:
    """As ``_AffineSampler``, for any transform, which is evaluated once for all labels."""

    integer_offset = None

    def __init__(self, source_grid: Grid, transform: sitk.Transform, target_grid: Grid) -> None:
        self.indices = compute_source_indices(transform, source_grid, target_grid)
        self.block_minima, self.block_maxima = self._reduce_blocks(np.minimum), self._reduce_blocks(np.maximum)
        validate_mapped_points(self.block_minima + self.block_maxima)

    def _reduce_blocks(self, reduction: np.ufunc) -> np.ndarray:
        # Along the first spatial axis, slab by slab is faster than reduceat.
        starts = range(0, self.indices.shape[1], BLOCK_LENGTH_VOXELS)
        slabs = [reduction.reduce(self.indices[:, start : start + BLOCK_LENGTH_VOXELS], axis=1) for start in starts]
        blocks = np.stack(slabs, axis=1)
        for axis in range(2, blocks.ndim):
            blocks = reduction.reduceat(blocks, np.arange(0, blocks.shape[axis], BLOCK_LENGTH_VOXELS), axis=axis)
        return blocks

    def find_target_box(self, source_box: Box) -> Box | None:
        intersects = np.ones(self.block_minima.shape[1:], bool)
        for minima, maxima, span in zip(self.block_minima, self.block_maxima, source_box, strict=True):
            intersects &= (maxima > span.start) & (minima < span.stop - 1)
        if not intersects.any():
            return None
        return tuple(
            slice(BLOCK_LENGTH_VOXELS * span.start, min(BLOCK_LENGTH_VOXELS * span.stop, length))
            for span, length in zip(compute_bounding_box(intersects), self.indices.shape[1:], strict=True)
        )

    def compute_indices(self, target_box: Box, rows: slice, source_start: np.ndarray) -> np.ndarray:
        origin = source_start.astype(np.float32).reshape(-1, *[1] * len(target_box))
        return self.indices[(slice(None), *target_box)][:, rows] - origin
