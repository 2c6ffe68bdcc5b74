"""Read a time series in any of the ways that it is stored."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid, build_homogeneous_matrix
from .dicom.detection import is_dicom_source, is_readable_dicom_file
from .image_files import ImageSource, convert_to_scalar, is_image_source, read_single_image, read_stored_image
from .limits import check_frame_count
from .paths import InputPath
from .stored_image import StoredImage, join_frames

type SeriesSource = ImageSource | Sequence[ImageSource]


@dataclass(frozen=True, eq=False)
class ImageSeries:
    """A series whose frames are read on demand.

    Attributes
    ----------
    frame_count : int
    read_stored_frame : callable
        Takes a frame index and returns a 2D or 3D image with its stored pixel type and channels.
    times : ndarray, shape (frame_count,), or None
        The time of each frame in seconds, if the source states it.
    source_grid : Grid or None
        The grid of the source, if that is a 3D image whose third axis is time.
    """

    frame_count: int
    read_stored_frame: Callable[[int], sitk.Image]
    times: np.ndarray | None = None
    source_grid: Grid | None = None

    def read_frame(self, index: int) -> sitk.Image:
        """Read a frame as a scalar image."""
        return convert_to_scalar(self.read_stored_frame(index), f"frame {index}")

    def join_frames(self, frames: Sequence[sitk.Image]) -> sitk.Image:
        """Join ``frames`` into one image whose last axis is time, with the geometry of the source."""
        image = join_frames(frames, self.times)
        if self.source_grid is not None:
            _, origin, spacing, direction = self.source_grid.get_itk_geometry()
            image.SetOrigin(origin)
            image.SetSpacing(spacing)
            image.SetDirection(direction)
        return image


def read_series(source: SeriesSource, times: Sequence[float] | None = None, name: str = "series") -> ImageSeries:
    """Open a time series.

    Parameters
    ----------
    source : image or sequence of images
        A list of frames, a 4D image, a Slicer sequence, a DICOM file or directory, or a 3D image whose third axis is
        time. A 3D image is one frame if its format states that the third axis is spatial.
    times : sequence of float, optional
        The time of each frame in seconds. Overrides the times in the source.
    name : str
        What error messages call the series.
    """
    if is_image_source(source) or isinstance(source, np.ndarray):
        series = _open_single_source(source, name)
    elif not isinstance(source, Sequence) or not source:
        raise InputError(f"The {name} is a {type(source).__name__} without frames. Give an image or a list of frames.")
    elif len(source) == 1 and isinstance(source[0], str | os.PathLike):
        series = _open_single_source(source[0], name)
    else:
        sources = list(source)
        check_frame_count(len(sources))
        _validate_dicom_frames(sources, name)
        series = ImageSeries(len(sources), lambda index: read_single_image(sources[index], f"frame {index}"))
    check_frame_count(series.frame_count)
    if times is None:
        return series
    if len(times) != series.frame_count or not np.isfinite(times).all():
        raise InputError(
            f"`times` has {len(times)} values for {series.frame_count} frames. Give one finite time for each frame."
        )
    return replace(series, times=np.array(times, float))


def _validate_dicom_frames(sources: Sequence[ImageSource], name: str) -> None:
    """Raise ``InputError`` if the listed frames are the slices of one DICOM volume, as a wildcard can give."""
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    if len(paths) < len(sources) or not all(map(is_readable_dicom_file, paths)):
        return
    from .dicom.reading import is_slice_stack  # Deferred: pydicom takes about 0.1 s to import.

    if is_slice_stack(paths):
        raise InputError(
            f"The {len(paths)} files of the {name} are DICOM slices at different positions, so they are one volume and "
            "not a time series. Give a series that repeats its slice positions."
        )


def _open_single_source(source: ImageSource, name: str) -> ImageSeries:
    if isinstance(source, str | os.PathLike):
        input_path = InputPath.from_source(source, name)
        with input_path.translate_os_errors():
            if is_dicom_source(input_path.path):
                return _open_dicom(input_path)
    stored = read_stored_image(source, name, is_series=True)
    image = stored.image
    dimension, component_count = image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    voxel_type = sitk.GetArrayViewFromImage(image).dtype
    is_sequence = stored.times is not None and len(stored.times) == component_count
    is_colour = component_count <= 4 and voxel_type == np.uint8 and not is_sequence
    if dimension <= 3 and component_count > 1 and not is_colour and voxel_type.kind != "c":
        return ImageSeries(component_count, lambda index: sitk.VectorIndexSelectionCast(image, index), stored.times)
    if dimension == 2 or (dimension == 3 and (stored.is_volume or is_sequence)):
        return ImageSeries(1, lambda _: image)
    if dimension > 4:
        raise InputError(f"The {name} has size {image.GetSize()}. Give one with a single axis besides space.")
    return _split_last_axis(stored)


def _open_dicom(source: InputPath) -> ImageSeries:
    from .dicom.reading import open_dicom_series  # Deferred: pydicom takes about 0.1 s to import.

    series = open_dicom_series(source)
    source.validate_selectors_applied()
    return ImageSeries(len(series.volumes), series.read_volume, series.times)


def _split_last_axis(stored: StoredImage) -> ImageSeries:
    image, grid = stored.image, Grid.from_image(stored.image)
    frame_grid = Grid(grid.shape[1:], np.delete(grid.to_physical, -2, axis=0)[:, 1:])
    if grid.dimension == 3 and not np.allclose(frame_grid.spacing, grid.spacing[1:]):
        # The slices are not axial, so they have no 2D direction matrix.
        frame_grid = Grid(frame_grid.shape, build_homogeneous_matrix(np.diag(grid.spacing[1:])[::-1]))

    def read_frame(index: int) -> sitk.Image:
        return frame_grid.create_image(sitk.GetArrayViewFromImage(image)[index])

    return ImageSeries(grid.shape[0], read_frame, stored.times, grid if grid.dimension == 3 else None)
