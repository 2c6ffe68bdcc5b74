"""Read a DICOM file or directory as an image or as a time series."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import uid

from ...images.grid import Grid
from ..limits import check_voxel_count
from ..paths import Choice, InputPath
from ..stored_image import StoredImage, join_frames
from .frames import Frame
from .instances import LABEL_CLASSES, SEGMENTATION_CLASSES, Instance, find_series, read_instance
from .pixels import PixelReader
from .segmentation import read_segmentation
from .sorting import compute_volume_times, group_by_position, sort_into_volumes
from .structure_set import read_structure_set
from .volumes import read_volume


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """An image series whose headers have been read and sorted. ``volumes`` has the slices of each time point."""

    source: InputPath
    volumes: list[list[Frame]]
    pixel_reader: PixelReader

    @property
    def times(self) -> np.ndarray | None:
        """The time of each volume in seconds, if the headers give it."""
        return compute_volume_times(self.volumes)

    def read_volume(self, index: int) -> sitk.Image:
        """Read the voxels of one time point."""
        return read_volume(self.volumes[index], self.source, self.pixel_reader)


def open_dicom_series(source: InputPath) -> DicomSeries:
    """Read the headers of a time series, and none of its voxels."""
    instances = find_series(source)
    if instances[0].sop_class in LABEL_CLASSES:
        raise source.build_error(f"is a DICOM {instances[0].modality}, not an image series. Give the images.")
    return _sort_series(instances, source, echoes_as_frames=True)


def is_slice_stack(paths: Sequence[Path]) -> bool:
    """Return whether ``paths`` are single-slice files of one series, each at a position of its own."""
    instances = [read_instance(path) for path in paths]
    frames = [frame for instance in instances for frame in instance.frames]
    is_one_series = len({instance.series_uid for instance in instances}) == 1
    return is_one_series and len(frames) == len(paths) == len(group_by_position(frames))


def read_dicom_image(source: InputPath, prefer_labels: bool, contour_grid: Grid | None) -> StoredImage:
    """Read a series as a 3D image, or as a 4D one if it repeats its slice positions; or read a SEG or an RTSTRUCT."""
    instances = find_series(source, prefer_labels or "segment" in source.selectors)
    if instances[0].sop_class in SEGMENTATION_CLASSES:
        return StoredImage(read_segmentation(instances[0], source), is_volume=True)
    if instances[0].sop_class == uid.RTStructureSetStorage:
        return StoredImage(read_structure_set(instances[0], source, contour_grid), is_volume=True)
    series = _sort_series(instances, source, echoes_as_frames=False)
    volume_count = len(series.volumes)
    if volume_count == 1 or "frame" in source.selectors:
        index = source.select("frame", "frames", [Choice(index, (str(index),)) for index in range(volume_count)])
        return StoredImage(series.read_volume(index), is_volume=True)
    first_volume = series.volumes[0]
    voxel_count = volume_count * len(first_volume) * math.prod(first_volume[0].shape)
    check_voxel_count(voxel_count, f"{source.name} ({source.path})")
    images = [series.read_volume(index) for index in range(volume_count)]
    grid = Grid.from_image(images[0])
    if not all(grid.is_close_to(Grid.from_image(image), 0.1) for image in images[1:]):
        raise source.build_error(
            f"is a DICOM series of {volume_count} frames on different grids. Append #frame=0 to the path to read one."
        )
    for image in images[1:]:
        image.CopyInformation(images[0])
    return StoredImage(join_frames(images, series.times), series.times, is_volume=True)


def _sort_series(instances: list[Instance], source: InputPath, echoes_as_frames: bool) -> DicomSeries:
    frames = [frame for instance in instances for frame in instance.frames]
    return DicomSeries(source, sort_into_volumes(frames, source, echoes_as_frames), PixelReader(source.name))
