"""Stack the sorted slices of one time point into an image."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ...core.parallel import map_in_threads
from ...images.grid import Grid, build_homogeneous_matrix
from ...images.image_content import is_label_map
from ..limits import check_voxel_count
from ..paths import InputPath
from ..stored_image import remove_shear
from .frames import Frame
from .pixels import PixelReader

logger = logging.getLogger(__name__)

MAX_POSITION_ERROR = 0.1  # In slice spacings. Admits positions that were rounded to 0.1 mm at 1 mm spacing.
MIN_GAP_RATIO = 1.5  # Halfway between a regular slice spacing and the double spacing left by one missing slice.
MAX_UPSAMPLING_FACTOR = 8  # Limits the slice count when one very small spacing occurs among large ones.


def read_volume(frames: Sequence[Frame], source: InputPath, pixel_reader: PixelReader) -> sitk.Image:
    """Read slices that are sorted along their normal as one 3D image, in the units of their rescale.

    Uneven slice spacing and gantry tilt are resampled to a regular, orthogonal grid.

    Raises
    ------
    InputError
        If slices are missing, or their positions do not lie on a line.
    """
    first_frame = frames[0]
    positions = np.array([frame.position for frame in frames])
    depths = (positions - positions[0]) @ first_frame.normal
    check_voxel_count(len(frames) * math.prod(first_frame.shape), f"{source.name} ({source.path})")
    if len(frames) == 1:
        direction, regular_depths = first_frame.normal, depths
        slice_spacing = get_nominal_spacing(first_frame)
    else:
        direction = (positions[-1] - positions[0]) / depths[-1]
        regular_depths = _compute_regular_depths(frames, depths, source)
        slice_spacing = regular_depths[1]
        deviation = np.linalg.norm(positions - positions[0] - np.outer(depths, direction), axis=1).max()
        if deviation > MAX_POSITION_ERROR * max(slice_spacing, *first_frame.spacing):
            raise source.build_error(
                f"has DICOM slices whose positions are up to {deviation:.3g} mm off one line, so they do not form one "
                "stack. Export each stack as its own series."
            )

    voxels = _read_voxels(frames, pixel_reader)
    if len(depths) != len(regular_depths) or np.abs(depths - regular_depths).max() > MAX_POSITION_ERROR * slice_spacing:
        check_voxel_count(len(regular_depths) * voxels[0].size, f"{source.name}, at its finest slice spacing,")
        logger.warning("The %s has uneven slice spacing, and was resampled to %.3g mm.", source.name, slice_spacing)
        voxels = _interpolate_slices(voxels, depths, regular_depths)
    axes = np.column_stack([direction * slice_spacing, *first_frame.steps])
    grid = Grid(voxels.shape[:3], build_homogeneous_matrix(axes, positions[0]))
    return remove_shear(grid.create_image(voxels), source.name)


def get_nominal_spacing(frame: Frame) -> float:
    """Return the stated slice spacing or thickness in mm, or else 1."""
    return next((abs(value) for value in (frame.slice_spacing, frame.thickness) if abs(value) > 0), 1.0)


def find_isolated_gaps(spacings: np.ndarray) -> np.ndarray:
    """Return which spacings between consecutive slices are much larger than both of their neighbours."""
    if len(spacings) < 2:
        return np.zeros(len(spacings), bool)
    padded = np.pad(spacings, 1)
    return spacings > MIN_GAP_RATIO * np.maximum(padded[:-2], padded[2:])


def _compute_regular_depths(frames: Sequence[Frame], depths: np.ndarray, source: InputPath) -> np.ndarray:
    """Return evenly spaced depths from the first slice to the last, at the finest spacing if that is uneven."""
    spacings = np.diff(depths)
    even_depths = np.linspace(0, depths[-1], len(depths))
    if np.abs(depths - even_depths).max() <= MAX_POSITION_ERROR * even_depths[1]:
        return even_depths
    # A larger spacing is part of the protocol if the slices are that thick or their neighbours are as far apart,
    # unless the instance numbers skip there too.
    thicknesses = np.nan_to_num([frame.thickness for frame in frames])
    is_uncovered = spacings > (1 + MAX_POSITION_ERROR) * np.maximum(thicknesses[:-1], thicknesses[1:])
    number_steps = np.abs(np.diff([frame.instance_number for frame in frames]))
    skips_numbers = number_steps > number_steps[spacings.argmin()]
    is_gap = (find_isolated_gaps(spacings) & is_uncovered) | (
        skips_numbers & (spacings > MIN_GAP_RATIO * spacings.min())
    )
    if is_gap.any():
        raise source.build_error(
            f"has DICOM slices from {spacings.min():.3g} to {spacings.max():.3g} mm apart, with a gap after "
            f"{frames[is_gap.argmax()].pixel_data.path.name}, so files may be missing. Export the series again, or "
            "load it in Slicer and save it as one volume."
        )
    interval_count = min(math.ceil(depths[-1] / spacings.min() - 1e-3), MAX_UPSAMPLING_FACTOR * len(spacings))
    return np.linspace(0, depths[-1], interval_count + 1)


def _read_voxels(frames: Sequence[Frame], pixel_reader: PixelReader) -> np.ndarray:
    """Return the rescaled slices, with shape ``(slices, rows, columns)`` and a last axis for colour."""
    if frames[0].pixel_data.is_colour:
        return np.stack([pixel_reader.read_frame(frame.pixel_data, frame.index)[frame.region] for frame in frames])
    voxels = np.empty((len(frames), *frames[0].shape), _select_voxel_type(frames))
    indices_by_file: dict[Path, list[int]] = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_file[frame.pixel_data.path].append(index)

    def read_file(indices: list[int]) -> None:
        for index in indices:
            frame, output = frames[index], voxels[index]
            output[...] = pixel_reader.read_frame(frame.pixel_data, frame.index)[frame.region]
            if frame.slope != 1:
                output *= frame.slope
            if frame.intercept != 0:
                output += output.dtype.type(frame.intercept)

    map_in_threads(read_file, indices_by_file.values())
    return voxels


def _select_voxel_type(frames: Sequence[Frame]) -> np.dtype:
    """Return the smallest integer type that holds every possible rescaled value, or float32."""
    encodings = {
        (frame.pixel_data.kind, frame.pixel_data.value_range, frame.slope, frame.intercept) for frame in frames
    }
    if any(kind == "f" or slope != 1 or not float(intercept).is_integer() for kind, _, slope, intercept in encodings):
        return np.dtype(np.float32)
    limits = [
        value
        for _, (minimum, maximum), _, offset in encodings
        for value in (minimum + offset, maximum + offset, offset)
    ]
    for dtype in map(np.dtype, ("u1", "u2", "i2", "u4", "i4")):
        if np.iinfo(dtype).min <= min(limits) and max(limits) <= np.iinfo(dtype).max:
            return dtype
    return np.dtype(np.float32)


def _interpolate_slices(voxels: np.ndarray, depths: np.ndarray, output_depths: np.ndarray) -> np.ndarray:
    """Interpolate along the first axis: by nearest neighbour for labels, and otherwise linearly."""
    indices = np.interp(output_depths, depths, np.arange(len(depths)))
    if is_label_map(sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)):
        return voxels[np.rint(indices).astype(int)]
    output = np.empty((len(output_depths), *voxels.shape[1:]), np.float32)
    for output_slice, index in zip(output, indices, strict=True):
        lower = min(int(index), len(depths) - 2)
        weight = np.float32(index - lower)
        output_slice[...] = (1 - weight) * voxels[lower] + weight * voxels[lower + 1]
    return output.round().astype(voxels.dtype) if voxels.ndim == 4 else output
