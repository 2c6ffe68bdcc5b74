"""Separable Gaussian smoothing with resampling, as one banded matrix product for each axis; image gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.parallel import MAX_SERIAL_PRODUCT_SIZE, map_in_threads, split_range

_TRUNCATION_SIGMAS = 3.5  # The kernel's radius. It keeps 99.95% of the Gaussian's mass.
# The next four affect only the speed. The first three come from timing, the last from OpenBLAS's GEMM threshold.
_BAND_ROW_COUNT = 16  # Rows of the matrix in one band.
_MAX_DENSE_SIZE = 48 * 48  # Elements. A matrix up to this size is multiplied as one band.
_TASK_VOXEL_COUNT = 1 << 19  # Voxels in one task of the thread pool.

Bands = tuple[tuple[slice, slice, np.ndarray], ...]
SeparableFilter = list[tuple[int, Bands]]  # The negative index of each filtered axis, and its bands.


@functools.lru_cache(maxsize=2048)
def _build_gaussian_bands(length: int, sigma: float, output_length: int, start: float, step: float) -> Bands:
    """Build the bands (output rows, input columns, weights) of the matrix that samples at ``start + step * i``."""
    radius = math.ceil(_TRUNCATION_SIGMAS * sigma) + 1
    bands = []
    row_count = output_length if output_length * length <= _MAX_DENSE_SIZE else _BAND_ROW_COUNT
    for rows in split_range(output_length, row_count):
        centres = (start + step * np.arange(rows.start, rows.stop)).clip(0, length - 1)[:, None]
        columns = np.arange(
            max(0, math.floor(centres[0, 0]) - radius), min(length, math.ceil(centres[-1, 0]) + radius + 1)
        )
        # A Gaussian on each of the two nearest voxels, blended linearly: exact in position at any sigma.
        lower_indices = np.floor(centres)
        weights = np.zeros((len(centres), len(columns)))
        for voxel_indices, linear_weight in (
            (lower_indices, 1 - (centres - lower_indices)),
            (np.minimum(lower_indices + 1, length - 1), centres - lower_indices),
        ):
            distance = np.abs(columns - voxel_indices)
            kernel = np.exp(-0.5 * (distance / max(sigma, 1e-3)) ** 2) * (distance <= _TRUNCATION_SIGMAS * sigma + 0.5)
            weights += linear_weight * kernel / kernel.sum(axis=1, keepdims=True)
        nonzero_columns = np.flatnonzero(weights.any(axis=0))
        weights = np.ascontiguousarray(weights[:, nonzero_columns[0] : nonzero_columns[-1] + 1], np.float32)
        bands.append((rows, slice(int(columns[nonzero_columns[0]]), int(columns[nonzero_columns[-1]]) + 1), weights))
    return tuple(bands)


def _filter_axis(values: np.ndarray, axis: int, bands: Bands) -> np.ndarray:
    output_length, length = bands[-1][0].stop, values.shape[axis]
    outer_size, inner_size = math.prod(values.shape[:axis]), math.prod(values.shape[axis + 1 :])
    output_shape = (*values.shape[:axis], output_length, *values.shape[axis + 1 :])
    _, columns, weights = bands[0]
    line_count = outer_size if inner_size == 1 else inner_size
    if len(bands) == 1 and weights.size * line_count <= MAX_SERIAL_PRODUCT_SIZE and values.size <= _TASK_VOXEL_COUNT:
        # For a small array, the division into blocks and tasks would take longer than the product.
        if inner_size == 1:
            return (values.reshape(outer_size, length)[:, columns] @ weights.T).reshape(output_shape)
        return (weights @ values.reshape(outer_size, length, inner_size)[:, columns]).reshape(output_shape)
    source = values.reshape(outer_size, length, inner_size)
    out = np.empty((outer_size, output_length, inner_size), np.float32)
    block_size = max(1, MAX_SERIAL_PRODUCT_SIZE // bands[len(bands) // 2][2].size)
    task_line_count = max(1, _TASK_VOXEL_COUNT // max(output_length, length))

    # One matmul call processes many blocks, so that the threads seldom need the GIL.
    def filter_last_axis(task: tuple[slice, int]) -> None:
        chunk, task_block_size = task
        input_blocks = source[chunk].reshape(-1, task_block_size, length)
        output_blocks = out[chunk].reshape(-1, task_block_size, output_length)
        for rows, columns, weights in bands:
            np.matmul(input_blocks[..., columns], weights.T, out=output_blocks[..., rows])

    def filter_inner_axis(task: tuple[slice, slice, int]) -> None:
        outer, inner, task_block_size = task
        input_blocks, output_blocks = source[outer, :, inner], out[outer, :, inner]
        input_blocks = input_blocks.reshape(len(input_blocks), length, -1, task_block_size).swapaxes(1, 2)
        output_blocks = output_blocks.reshape(len(output_blocks), output_length, -1, task_block_size).swapaxes(1, 2)
        for rows, columns, weights in bands:
            np.matmul(weights, input_blocks[:, :, columns], out=output_blocks[:, :, rows])

    voxel_count = max(values.size, out.size)
    if inner_size == 1:
        _run_tasks(filter_last_axis, _split_into_blocks(outer_size, block_size, task_line_count), voxel_count)
    else:
        tasks = [
            (outer, *inner)
            for outer in split_range(outer_size, task_line_count // inner_size)
            for inner in _split_into_blocks(inner_size, block_size, task_line_count)
        ]
        _run_tasks(filter_inner_axis, tasks, voxel_count)
    return out.reshape(output_shape)


def _split_into_blocks(line_count: int, block_size: int, task_line_count: int) -> list[tuple[slice, int]]:
    """Split ``line_count`` lines into slices of about ``task_line_count``, each with a block size that divides it."""
    block_count = line_count // block_size
    spans = []
    if block_count:
        spans = [
            (slice(chunk.start * block_size, chunk.stop * block_size), block_size)
            for chunk in split_range(block_count, task_line_count // block_size)
        ]
    if remainder := line_count % block_size:
        spans.append((slice(block_count * block_size, line_count), remainder))
    return spans


def _run_tasks(function: Callable[[Any], None], tasks: list[Any], voxel_count: int) -> None:
    if voxel_count > _TASK_VOXEL_COUNT:
        map_in_threads(function, tasks)
    else:
        for task in tasks:
            function(task)


def smooth_array(
    values: np.ndarray,
    sigma: Sequence[float] | np.ndarray,
    *,
    shape: Sequence[int] | None = None,
    start: float | Sequence[float] | np.ndarray = 0.0,
    step: float | Sequence[float] | np.ndarray = 1.0,
) -> np.ndarray:
    """Smooth the last ``len(sigma)`` axes with a Gaussian of ``sigma`` voxels. Earlier axes are channels.

    With ``shape``, output voxel ``i`` is taken at input index ``start + step * i``, which shrinks or (with
    sigma 0, linearly) enlarges the array. The kernel is renormalised at the edges. The result is float32, and
    is ``values`` itself where there is nothing to do.
    """
    input_shape = values.shape[values.ndim - len(sigma) :]
    return apply_filter(values, build_filter(input_shape, sigma, input_shape if shape is None else shape, start, step))


def build_filter(
    input_shape: Sequence[int],
    sigma: Sequence[float] | np.ndarray,
    shape: Sequence[int],
    start: float | Sequence[float] | np.ndarray,
    step: float | Sequence[float] | np.ndarray,
) -> SeparableFilter:
    """Build the filter that `smooth_array` applies, for reuse on arrays whose last axes have ``input_shape``."""
    axis_parameters = np.empty((len(sigma), 3))
    axis_parameters[:, 0], axis_parameters[:, 1], axis_parameters[:, 2] = sigma, start, step
    stages = [
        (axis - len(sigma), _build_gaussian_bands(length, axis_sigma, int(shape[axis]), axis_start, axis_step))
        for axis, (length, (axis_sigma, axis_start, axis_step)) in enumerate(
            zip(input_shape, axis_parameters.tolist(), strict=True)
        )
        if (axis_sigma, shape[axis], axis_start, axis_step) != (0, length, 0, 1)
    ]
    # The last axis is the slowest to filter, so it is processed when the array is smallest.
    return stages[:: -1 if math.prod(shape) > math.prod(input_shape) else 1]


def apply_filter(values: np.ndarray, stages: SeparableFilter) -> np.ndarray:
    """Apply a filter from `build_filter`. The result is float32, and may be ``values`` itself."""
    values = np.ascontiguousarray(values, np.float32)
    for axis, bands in stages:
        values = _filter_axis(values, values.ndim + axis, bands)
    return values


def compute_gradient(values: np.ndarray, dimension: int | None = None, out: np.ndarray | None = None) -> np.ndarray:
    """Compute central differences along the last ``dimension`` axes, per voxel, as ``(dimension, *values.shape)``.

    The differences are one-sided at the edges.
    """
    dimension = dimension or values.ndim
    values = np.ascontiguousarray(values)
    gradient = np.empty((dimension, *values.shape), values.dtype) if out is None else out

    def differentiate_axis(axis: int) -> None:
        source, target = values.swapaxes(axis - dimension, 0), gradient[axis].swapaxes(axis - dimension, 0)
        if len(source) == 1:
            target[...] = 0
            return
        # The flat subtraction is wrong at both ends of each line, which are overwritten below.
        stride, flat = math.prod(values.shape[values.ndim - dimension + axis + 1 :]), values.reshape(-1)
        inner = gradient[axis].reshape(-1)[stride:-stride]
        np.subtract(flat[2 * stride :], flat[: -2 * stride], out=inner)
        inner *= 0.5
        target[0], target[-1] = source[1] - source[0], source[-1] - source[-2]

    _run_tasks(differentiate_axis, list(range(dimension)), values.size)
    return gradient
