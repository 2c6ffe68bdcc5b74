"""Linear resampling of a large image through a displacement field whose axes are parallel to the output grid's.

ITK interpolates the field anew at every voxel. Between parallel grids that interpolation separates by axis, which
leaves one gather for each voxel. The result equals ITK's up to float32 rounding of the sample positions.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.parallel import map_in_threads, split_rows
from .grid import Grid, build_homogeneous_matrix
from .interpolation import compute_affine_indices, interpolate

# Voxels. Below this size ITK takes under a second, and its result is reproducible to the last bit.
MIN_VOXEL_COUNT = 1 << 23
MAX_AXIS_DEVIATION = 1e-4  # Field nodes across the whole output grid. Less is treated as parallel.
_FLOAT32_PIXEL_TYPES = (sitk.sitkUInt8, sitk.sitkInt8, sitk.sitkUInt16, sitk.sitkInt16, sitk.sitkFloat32)


class ParallelField(NamedTuple):
    """The transform ``x -> matrix @ (x + u(x))`` on a grid whose axes are parallel to those of the field ``u``.

    ``displacements`` has shape (d, *field_shape), in LPS mm. ``node_indices`` holds, for each axis, the continuous
    field index of each of the grid's voxels.
    """

    matrix: np.ndarray
    displacements: np.ndarray
    node_indices: list[np.ndarray]

    def interpolate_rows(self, node_values: np.ndarray, rows: slice) -> np.ndarray:
        """Interpolate float32 values of shape (channels, *field_shape) at ``rows`` of the grid's first axis."""
        values = _interpolate_axis(node_values, 1, self.node_indices[0][rows])
        for axis in reversed(range(1, len(self.node_indices))):
            values = _interpolate_axis(values, axis + 1, self.node_indices[axis])
        return values

    def project_displacements(self, projection: np.ndarray) -> np.ndarray:
        """Return the displacements as float32, after ``matrix`` and then the homogeneous matrix ``projection``."""
        linear_part = (projection @ self.matrix)[:-1, :-1]
        return np.ascontiguousarray(np.einsum("ij,j...->i...", linear_part, self.displacements), np.float32)


def extract_parallel_field(transform: sitk.Transform, grid: Grid) -> ParallelField | None:
    """Split a displacement field followed by an affine transform. Return ``None`` for any other kind of transform."""
    transform = transform.Downcast()
    if not isinstance(transform, sitk.CompositeTransform) or transform.GetNumberOfTransforms() != 2:
        return None
    linear_step, field_step = (transform.GetNthTransform(index).Downcast() for index in range(2))
    if not isinstance(linear_step, sitk.AffineTransform) or not isinstance(field_step, sitk.DisplacementFieldTransform):
        return None
    field = field_step.GetDisplacementField()
    output_to_field = Grid.from_image(field).to_index @ grid.to_physical
    off_diagonal = output_to_field[:-1, :-1] * (1 - np.eye(grid.dimension))
    if (np.abs(off_diagonal) @ grid.shape).max() > MAX_AXIS_DEVIATION:
        return None
    linear_part = np.reshape(linear_step.GetMatrix(), (grid.dimension, -1))
    matrix = build_homogeneous_matrix(linear_part, linear_step.TransformPoint([0.0] * grid.dimension))
    node_indices = [
        output_to_field[axis, axis] * np.arange(length) + output_to_field[axis, -1]
        for axis, length in enumerate(grid.shape)
    ]
    return ParallelField(matrix, np.moveaxis(sitk.GetArrayFromImage(field), -1, 0), node_indices)


def resample_through_parallel_field(
    image: sitk.Image, grid: Grid, transform: sitk.Transform, fill: float
) -> sitk.Image | None:
    """Resample ``image`` as ``sitk.Resample`` does, or return ``None`` if the arguments are not of this kind.

    ``transform`` has to be a displacement field followed by an affine transform, as in a deformable result.
    """
    if grid.size < MIN_VOXEL_COUNT or image.GetPixelID() not in _FLOAT32_PIXEL_TYPES:
        return None
    field = extract_parallel_field(transform, grid)
    if field is None:
        return None
    image_grid, voxels = Grid.from_image(image), sitk.GetArrayViewFromImage(image)
    index_displacements = field.project_displacements(image_grid.to_index)
    output_to_image = image_grid.to_index @ field.matrix @ grid.to_physical
    first_row_indices = compute_affine_indices(output_to_image, grid.shape, slice(1))
    row_offsets = np.outer(output_to_image[:-1, 0], np.arange(grid.shape[0])).astype(np.float32)
    row_offsets = np.expand_dims(row_offsets, tuple(range(2, grid.dimension + 1)))
    output = np.empty(grid.shape, voxels.dtype)

    def resample_rows(rows: slice) -> None:
        indices = field.interpolate_rows(index_displacements, rows)
        indices += first_row_indices
        indices += row_offsets[:, rows]
        values = interpolate(voxels, indices)
        values[~image_grid.contains(indices)] = fill
        output[rows] = values  # Truncates towards zero, as ITK does.

    map_in_threads(resample_rows, split_rows(grid.shape))
    return grid.create_image(output)


def _interpolate_axis(values: np.ndarray, axis: int, indices: np.ndarray) -> np.ndarray:
    """Interpolate along one axis. As in ITK, the field is constant for half a node past its edge, and then zero."""
    last_index = values.shape[axis] - 1
    is_inside = (indices >= -0.5) & (indices < last_index + 0.5)
    clamped_indices = indices.clip(0, last_index)
    lower_indices = clamped_indices.astype(np.intp)
    fractions = clamped_indices - lower_indices
    weight_shape = (-1, *[1] * (values.ndim - axis - 1))
    lower, upper = values.take(lower_indices, axis), values.take(np.minimum(lower_indices + 1, last_index), axis)
    lower *= (is_inside * (1 - fractions)).astype(np.float32).reshape(weight_shape)
    upper *= (is_inside * fractions).astype(np.float32).reshape(weight_shape)
    lower += upper
    return lower
