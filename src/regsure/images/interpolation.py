"""Multilinear and nearest-neighbour interpolation in any dimension, by flat gathers on the thread pool."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..core.parallel import THREAD_COUNT, map_in_threads, split_range, split_rows
from .grid import Grid, apply_affine
from .smoothing import smooth_array

# Points per task, from timing on two cores: smaller chunks fit the cache better, but contend for the GIL.
_MIN_CHUNK_POINT_COUNT, _MAX_CHUNK_POINT_COUNT = 40_000, 1 << 17

# glibc keeps twice as much free memory as the largest block that it has released, up to this size. Releasing such a
# block once saves the page faults of every later temporary array, about a twentieth of a small registration's time.
np.empty(30 << 20, np.uint8)


@dataclass(frozen=True, eq=False)
class _CellLayout:
    """The constants of `locate_cells` for one array shape. The limits have the shape ``(dimension, 1)``."""

    strides: list[int]
    float_strides: np.ndarray
    max_indices: np.ndarray
    max_corners: np.ndarray
    corner_shifts: list[int]


@functools.lru_cache(maxsize=256)
def _build_cell_layout(shape: tuple[int, ...], index_type: np.dtype) -> _CellLayout:
    strides = [math.prod(shape[axis + 1 :]) if length > 1 else 0 for axis, length in enumerate(shape)]
    max_indices = np.array(shape, index_type)[:, None] - 1
    # float32 represents integers exactly only up to 2**24.
    float_strides = np.array(strides, index_type if math.prod(shape) <= 2**24 else np.float64)
    corner_shifts = [sum(shifts) for shifts in itertools.product(*[(0, stride) for stride in strides])]
    return _CellLayout(strides, float_strides, max_indices, (max_indices - 1).clip(0), corner_shifts)


def locate_cells(shape: tuple[int, ...], indices: np.ndarray) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Locate the cells of an array of ``shape`` that enclose continuous ``indices`` ``(dimension, n)``.

    Indices outside the array are clamped to it.

    Returns
    -------
    corner_offsets : ndarray of intp, shape (n,)
        The flat index of each cell's first corner.
    strides : list of int
        The flat distance to the next corner along each axis.
    fractions : ndarray, shape (dimension, n)
        The position in the cell along each axis, from 0 to 1.
    """
    layout = _build_cell_layout(shape, indices.dtype)
    # With two limits, clip is vectorised. np.minimum against a scalar is not, and takes three times as long.
    fractions = indices.clip(0, layout.max_indices)
    corners = fractions.clip(0, layout.max_corners)
    np.floor(corners, out=corners)
    fractions -= corners
    return np.einsum("a,an->n", layout.float_strides, corners).astype(np.intp), layout.strides, fractions


def _blend_corners(corner_values: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    """Reduce ``corner_values`` ``(2**dimension, ..., n)``, in binary order, one axis at a time. They are overwritten.

    ``out[0]`` receives the values, and any further entries of ``out`` the derivative along each axis.
    """
    terms = [corner_values]
    for fraction in fractions:
        half, blended_terms = len(terms[0]) // 2, []
        for term_index, term in enumerate(terms):
            lower, differences = term[:half], term[half:]
            differences -= lower
            is_derivative = term_index == 0 and len(out) > 1
            increments = np.multiply(differences, fraction, out=None if is_derivative else differences)
            target = out[term_index : term_index + 1] if half == 1 else lower
            blended_terms.append(np.add(lower, increments, out=target))
        terms = [*blended_terms, terms[0][half:]] if len(out) > 1 else blended_terms
    if len(out) > 1:
        out[-1] = terms[-1][0]


def _interpolate(values: np.ndarray, indices: np.ndarray, with_gradient: bool, stacked: bool = False) -> np.ndarray:
    dimension = len(indices)
    shape = values.shape[-dimension:]
    channels = np.ascontiguousarray(values).reshape(-1, math.prod(values.shape[-dimension - stacked :]))
    points = indices.reshape(dimension, -1)
    points = points if points.dtype.kind == "f" else points.astype(np.float64)
    points_per_image = max(1, math.prod(indices.shape[1 + stacked :]))
    value_type = values.dtype if values.dtype.kind == "f" else np.dtype(np.float32)
    out = np.empty((1 + dimension * with_gradient, len(channels), points.shape[1]), value_type)
    corner_shifts = _build_cell_layout(shape, points.dtype).corner_shifts

    def interpolate_chunk(chunk: slice) -> None:
        corner_offsets, _, fractions = locate_cells(shape, points[:, chunk])
        # The points of image i of a stack are read i images further along the flat array.
        for image_index in range(max(1, chunk.start // points_per_image), -(-chunk.stop // points_per_image)):
            start = image_index * points_per_image - chunk.start
            corner_offsets[max(0, start) : start + points_per_image] += image_index * math.prod(shape)
        fractions = fractions.astype(value_type, copy=False)
        for batch in split_range(len(channels), _MIN_CHUNK_POINT_COUNT // max(1, len(corner_offsets))):
            corner_values = np.empty((len(corner_shifts), batch.stop - batch.start, len(corner_offsets)), values.dtype)
            for channel, flat_values in enumerate(channels[batch]):
                for corner, shift in enumerate(corner_shifts):
                    flat_values[shift:].take(corner_offsets, None, corner_values[corner, channel], "wrap")
            _blend_corners(corner_values.astype(value_type, copy=False), fractions, out[:, batch, chunk])

    chunk_point_count = min(max(-(-points.shape[1] // THREAD_COUNT), _MIN_CHUNK_POINT_COUNT), _MAX_CHUNK_POINT_COUNT)
    map_in_threads(interpolate_chunk, split_range(points.shape[1], chunk_point_count))
    return out.reshape(out.shape[:1] + values.shape[: -dimension - stacked] + indices.shape[1:])


def interpolate(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Interpolate ``values`` at continuous ``indices`` of shape ``(dimension, ...)``, clamped to the array.

    Leading axes of ``values`` beyond ``dimension`` are channels, and are the leading axes of the result. Integer
    values give float32.
    """
    return _interpolate(values, indices, False)[0]


def interpolate_stack(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """As ``interpolate`` for a stack of images: ``values[..., n, *space]`` is read at ``indices[:, n]``."""
    return _interpolate(values, indices, False, stacked=True)[0]


def interpolate_with_gradient(values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As ``interpolate``, with the interpolant's derivative by each index, of shape ``(dimension, ...)``."""
    values_and_gradient = _interpolate(values, indices, True)
    return values_and_gradient[0], values_and_gradient[1:]


def interpolate_nearest(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Read ``values`` of any type at the voxels nearest to continuous ``indices``, clamped to the array."""
    return values[
        tuple(
            (axis_indices + 0.5).clip(0, length - 1).astype(np.intp)
            for axis_indices, length in zip(indices, values.shape, strict=True)
        )
    ]


def compute_affine_indices(matrix: np.ndarray, shape: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
    """Apply ``matrix`` to the indices of ``rows`` of an array of ``shape``, as float32 ``(dimension, *shape)``."""
    row_indices = np.arange(shape[0])[rows]
    plane = np.indices((1, *shape[1:]), dtype=np.float64).reshape(len(shape), -1)
    plane = apply_affine(matrix, plane).astype(np.float32)
    row_offsets = (matrix[:-1, :1] * row_indices).astype(np.float32)
    return (row_offsets[:, :, None] + plane[:, None, :]).reshape(len(matrix) - 1, len(row_indices), *shape[1:])


def resample_affine(
    values: np.ndarray, source: Grid, target: Grid, matrix: np.ndarray | None = None, outside: float | None = None
) -> np.ndarray:
    """Resample finite float ``values`` from ``source`` to ``target``. ``matrix`` maps target points to source points.

    Points more than half a voxel past the edge get ``outside``, or the edge's value if that is ``None``.
    """
    to_source = source.to_index @ (target.to_physical if matrix is None else matrix @ target.to_physical)
    values, step = np.ascontiguousarray(values), to_source.diagonal()[:-1]
    if values.dtype == np.float32 and step.min() > 0 and np.abs(to_source[:-1, :-1] - np.diag(step)).max() < 1e-9:
        return _resample_separably(values, target.shape, to_source[:-1, -1].round(9), step.round(12), outside)
    channels = values.shape[: -source.dimension]
    out = np.empty(channels + target.shape, values.dtype)

    def resample_rows(rows: slice) -> None:
        indices = compute_affine_indices(to_source, target.shape, rows)
        block = interpolate(values, indices)
        if outside is not None:
            block[..., ~source.contains(indices)] = outside
        out[(slice(None),) * len(channels) + (rows,)] = block

    map_in_threads(resample_rows, split_rows(target.shape))
    return out


def _resample_separably(
    values: np.ndarray, shape: tuple[int, ...], start: np.ndarray, step: np.ndarray, outside: float | None
) -> np.ndarray:
    """Resample between parallel grids, where interpolation separates into one matrix product for each axis."""
    out = smooth_array(values, np.zeros(len(shape)), shape=shape, start=start, step=step)
    out = out.copy() if out is values else out
    if outside is None:
        return out
    for axis in range(-len(shape), 0):
        centre_index = (values.shape[axis] - 1) / 2
        is_outside = np.abs(start[axis] + step[axis] * np.arange(shape[axis]) - centre_index) > centre_index + 0.5
        np.moveaxis(out, axis, 0)[is_outside] = outside
    return out
