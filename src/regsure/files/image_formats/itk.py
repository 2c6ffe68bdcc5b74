"""Image files that ITK reads: MetaImage, MINC 2, VTK, GIPL, pictures, and the voxels of most other formats."""

from __future__ import annotations

import math
import threading
from contextlib import nullcontext

import numpy as np
import SimpleITK as sitk

from ...images.grid import RAS_TO_LPS, Grid
from ..limits import check_voxel_count
from ..paths import InputPath
from ..stored_image import StoredImage, get_spatial_grid, set_spatial_geometry

# HDF5 is not thread-safe, and ITK calls it for every file whose format it has to detect.
HDF5_LOCK = threading.Lock()


def read_itk_header(source: InputPath) -> sitk.ImageFileReader:
    """Return a reader that has read the file's header. The image size is checked against the limit."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(source.path))
    try:
        with HDF5_LOCK:
            reader.SetImageIO(reader.GetImageIOFromFileName(str(source.path)))
            reader.ReadImageInformation()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise source.build_error(
            f"cannot be read as an image: it is damaged, truncated or in another format ({cause}). Export it again as "
            "NIfTI, NRRD, MetaImage or DICOM."
        ) from error
    check_voxel_count(math.prod(reader.GetSize()) * reader.GetNumberOfComponents(), f"{source.name} ({source.path})")
    source.check_frame_count(max(reader.GetNumberOfComponents(), *reader.GetSize()[2:][-1:], 1))
    return reader


def read_itk_voxels(source: InputPath, reader: sitk.ImageFileReader) -> sitk.Image:
    """Read the image whose header ``reader`` has read."""
    try:
        with HDF5_LOCK if reader.GetImageIO() in ("HDF5ImageIO", "MINCImageIO") else nullcontext():
            return reader.Execute()
    except RuntimeError as error:
        raise source.build_truncation_error() from error


def read_minc(source: InputPath, reader: sitk.ImageFileReader) -> StoredImage:
    """Read MINC 2. Its world coordinates are RAS, and ITK 5 returns them unconverted."""
    image = read_itk_voxels(source, reader)
    set_spatial_geometry(image, RAS_TO_LPS @ get_index_matrix(image))
    return StoredImage(image, is_volume=True)


def get_index_matrix(image: sitk.Image) -> np.ndarray:
    """Return the 4×4 matrix from an index ``(i, j, k)`` of ``image`` to its physical coordinates."""
    grid = get_spatial_grid(Grid.from_image(image))
    matrix = np.eye(4)
    matrix[: grid.dimension, : grid.dimension] = grid.to_physical[:-1, -2::-1]
    matrix[: grid.dimension, 3] = grid.to_physical[:-1, -1]
    return matrix
