"""Read label maps as arrays, with the segment names that their files give."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..images.grid import Grid
from .dicom.detection import is_readable_dicom_file
from .image_files import ImageSource, read_stored_image
from .image_formats.nifti import read_nifti_channels
from .image_formats.nifti_header import read_nifti_header
from .names import PICTURE_SUFFIXES, VOLUME_SUFFIXES, get_file_stem
from .paths import InputPath, split_selectors
from .segments import Segment, get_layers, get_segments, has_probabilities
from .stored_image import get_spatial_grid, view_voxels


@dataclass(frozen=True, eq=False)
class LabelFile:
    """The contents of a label map file.

    Attributes
    ----------
    grid : Grid
        The 2D or 3D grid of each channel.
    channel_count : int
    channels : iterable of ndarray
        Yields each channel or segmentation layer once, with shape ``grid.shape``.
    segments : sequence of Segment, or None
        The segments of a binary segmentation.
    channel_names : sequence of str, or None
        The segment names of a probability segmentation, one for each channel.
    """

    grid: Grid
    channel_count: int
    channels: Iterable[np.ndarray]
    segments: Sequence[Segment] | None = None
    channel_names: Sequence[str] | None = None


def read_label_file(source: ImageSource, name: str, contour_grid: Grid | None = None) -> LabelFile:
    """Read a scalar, vector or 4D image, a Slicer segmentation, or a DICOM SEG or RTSTRUCT.

    Parameters
    ----------
    source : ImageSource
        A 4D array has its channels first.
    name : str
        The label map's name in error messages.
    contour_grid : Grid, optional
        A grid with which to align the voxels of an RTSTRUCT.
    """
    name = f"label map {name}"
    if (label_file := _open_nifti_channels(source, name)) is not None:
        return label_file
    image = read_stored_image(source, name, is_labels=True, contour_grid=contour_grid).image
    grid, voxels = get_spatial_grid(Grid.from_image(image)), view_voxels(image)
    if voxels.dtype.kind == "c":
        raise InputError(f"The {name} holds complex numbers. Give labels or probabilities.")
    segments = get_segments(image, name)
    channel_names = None
    if segments and has_probabilities(image):
        channel_names = [segment.name for segment in segments]
        segments = None
    if voxels.ndim == image.GetDimension():
        channels = voxels.reshape(-1, *grid.shape)
    elif image.GetDimension() > 3:
        raise InputError(f"The {name} has both frames and components, with shape {voxels.shape}. Give one frame.")
    else:
        channels = get_layers(image)
        if segments is None and len(channels) in (2, 3, 4) and voxels.dtype == np.uint8:
            channels = _decode_colours(channels, _is_picture(source))
    return LabelFile(grid, len(channels), map(np.ascontiguousarray, channels), segments, channel_names)


def read_grid(source: ImageSource, name: str) -> Grid:
    """Read the 2D or 3D grid of an image, a series or a label map."""
    if (label_file := _open_nifti_channels(source, name)) is not None:
        return label_file.grid
    return get_spatial_grid(Grid.from_image(read_stored_image(source, name).image))


def is_structure_set(source: object) -> bool:
    """Return whether ``source`` is the path of a DICOM RTSTRUCT file, which has no grid of its own."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = split_selectors(source)[0]
    if not is_readable_dicom_file(path):
        return False
    from .dicom.instances import read_instance  # Deferred: pydicom takes about 0.1 s to import.

    return read_instance(path).modality == "RTSTRUCT"


def find_label_files(directory: Path) -> dict[str, Path]:
    """Return the volume files in ``directory`` by their stems. A DICOM directory has none."""
    paths = sorted(
        path for path in directory.iterdir() if path.name.lower().endswith(VOLUME_SUFFIXES) and path.name[0] != "."
    )
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        if (other_path := paths_by_stem.setdefault(get_file_stem(path), path)) != path:
            raise InputError(
                f"The directory {directory} holds one label in two formats, {other_path.name} and {path.name}. Keep "
                "one file for each label."
            )
    return paths_by_stem


def _open_nifti_channels(source: ImageSource, name: str) -> LabelFile | None:
    """Open a NIfTI file of several channels without reading its voxels. Return ``None`` for any other source."""
    if not isinstance(source, str | os.PathLike):
        return None
    input_path = InputPath.from_source(source, name)
    with input_path.translate_os_errors():
        header = None if input_path.selectors else read_nifti_header(input_path.path)
        if header is None or (grid_and_channels := read_nifti_channels(input_path, header)) is None:
            return None
    grid, channels = grid_and_channels
    return LabelFile(grid, math.prod(header.shape[3:]), channels)


def _is_picture(source: ImageSource) -> bool:
    """Return whether the components of ``source`` are colours. An array has components only if it is RGB."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in PICTURE_SUFFIXES
    return isinstance(source, np.ndarray)


def _decode_colours(channels: np.ndarray, is_picture: bool) -> np.ndarray:
    """Reduce grey that is stored as colour to one channel. In a picture, each colour is the label ``0xRRGGBB``."""
    is_grey_with_alpha = len(channels) == 2 and is_picture
    if is_grey_with_alpha or (len(channels) > 2 and (channels[1:3] == channels[0]).all()):
        return channels[:1]
    if is_picture:
        return np.einsum("c...,c", channels[:3], np.array([1 << 16, 1 << 8, 1], np.int32))[None]
    return channels
