"""Read any image argument as a ``SimpleITK.Image`` in LPS mm."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid
from .dicom.detection import is_dicom_source
from .image_formats import itk, nibabel_formats, nifti, nrrd, png, tiff
from .image_formats.in_memory import AntsImage, NibabelImage, convert_in_memory_image
from .image_formats.nifti_header import read_nifti_header
from .paths import Choice, InputPath, PathLike, validate_input_file
from .segments import get_layers, get_segments, select_segment
from .stored_image import StoredImage, get_axis_times, remove_shear, split_frames

type ImageSource = sitk.Image | np.ndarray | NibabelImage | AntsImage | PathLike

LUMINANCE_WEIGHTS = np.array([0.2126, 0.7152, 0.0722], np.float32)  # Red, green and blue, from ITU-R BT.709.


def read_image(source: ImageSource, name: str = "image", *, series: int | str | None = None) -> sitk.Image:
    """Read one scalar 2D or 3D image, as every RegSure call reads its image arguments.

    Colour is converted to luminance, complex voxels to their magnitude, and a 4D image of one frame to 3D.

    Parameters
    ----------
    source : path, SimpleITK.Image, ndarray, nibabel image or ANTs image
        A path is an image file or a DICOM directory. It may end in selectors, such as ``#series=3``, ``#echo=2``,
        ``#frame=0`` or ``#segment=liver``. An array has the axes ``(z, y, x)`` and unit spacing.
    name : str
        What error messages call the image.
    series : int or str, optional
        The number, description or UID of a series in a DICOM directory. Equivalent to ``#series=``.

    Returns
    -------
    SimpleITK.Image
        A scalar image in LPS mm.

    Raises
    ------
    InputError
        If the source is missing, damaged or ambiguous, or has more than one frame.

    Examples
    --------
    >>> import numpy as np
    >>> import regsure
    >>> regsure.read_image(np.zeros((8, 16, 32))).GetSize()
    (32, 16, 8)
    """
    if series is not None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"series={series!r} needs a DICOM directory, but the {name} is a {type(source).__name__}.")
        source = f"{os.fspath(source)}#series={series}"
    return convert_to_scalar(read_single_image(source, name), name)


def read_single_image(source: ImageSource, name: str) -> sitk.Image:
    """Read one 2D or 3D image with its stored pixel type and components, refusing a series."""
    stored = read_stored_image(source, name)
    image = stored.image
    frame_count = _count_frames(stored)
    if frame_count > 1:
        raise InputError(
            f"The {name} is a series of {frame_count} frames, where one image is needed. Extract a frame, or append "
            "#frame=0 to its path."
        )
    return split_frames(image)[0] if image.GetDimension() > 3 else image


def read_raw_image(source: ImageSource, name: str) -> sitk.Image:
    """Read an image with its stored dimension, pixel type and components. ``name`` is used in messages."""
    return read_stored_image(source, name).image


def read_stored_image(
    source: ImageSource,
    name: str,
    *,
    is_series: bool = False,
    is_labels: bool = False,
    contour_grid: Grid | None = None,
) -> StoredImage:
    """Read an image, with what its format states about its axes.

    Parameters
    ----------
    source : ImageSource
        As for ``read_image``.
    name : str
        What error messages call the image.
    is_series : bool
        Whether to check the frame count in a file's header against the limit for a series.
    is_labels : bool
        Whether a SEG or RTSTRUCT in a DICOM directory takes precedence over the images beside it.
    contour_grid : Grid, optional
        A grid with which to align the voxels of a DICOM RTSTRUCT. Other formats have their own grid.
    """
    if not isinstance(source, str | os.PathLike):
        return convert_in_memory_image(source, name)
    input_path = InputPath.from_source(source, name, is_series)
    with input_path.translate_os_errors():
        stored = _read_path(input_path, is_labels, contour_grid)
    if "frame" in input_path.selectors:
        stored = _select_frame(stored, input_path)
    if "segment" in input_path.selectors:
        stored = replace(stored, image=select_segment(stored.image, input_path))
    input_path.validate_selectors_applied()
    return replace(stored, image=remove_shear(stored.image, name))


def is_image_source(source: object) -> TypeGuard[ImageSource]:
    """Return whether ``source`` is a path or an image object. An array is neither: it may be a stack of images."""
    return isinstance(source, str | os.PathLike | sitk.Image | NibabelImage | AntsImage)


def convert_to_scalar(image: sitk.Image, name: str) -> sitk.Image:
    """Return a scalar image: a complex image's magnitude, a colour image's luminance or a segmentation's union.

    An alpha component is ignored. ``name`` is used in messages.
    """
    if image.GetPixelID() in (sitk.sitkComplexFloat32, sitk.sitkComplexFloat64):
        return sitk.ComplexToModulus(image)
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.ndim == image.GetDimension():
        return image
    grid, component_count = Grid.from_image(image), voxels.shape[-1]
    if get_segments(image, name) is not None:
        return grid.create_image(get_layers(image).max(axis=0))
    is_grey_as_rgb = component_count in (3, 4) and (voxels[..., 1:3] == voxels[..., :1]).all()
    is_grey_with_alpha = component_count == 2 and voxels.dtype == np.uint8
    if component_count == 1 or is_grey_as_rgb or is_grey_with_alpha:
        return grid.create_image(voxels[..., 0])
    if component_count in (3, 4) and voxels.dtype.kind == "u":
        return grid.create_image(np.einsum("...c,c", voxels[..., :3], LUMINANCE_WEIGHTS))
    raise InputError(f"The {name} has {component_count} values per voxel, where one is needed. Extract a component.")


def _read_path(source: InputPath, is_labels: bool, contour_grid: Grid | None) -> StoredImage:
    """Dispatch on the file's name and content. Metadata keys cannot identify a format: converters copy them."""
    if (header := read_nifti_header(source.path)) is not None:
        return nifti.read_nifti(source, header)
    if is_dicom_source(source.path):
        from .dicom.reading import read_dicom_image  # Deferred: pydicom takes about 0.1 s to import.

        return read_dicom_image(source, is_labels, contour_grid)
    validate_input_file(source.path, source.name)
    if (format_name := nibabel_formats.identify_format(source.path)) is not None:
        return nibabel_formats.read_with_nibabel(source, format_name)
    if png.is_grey_with_alpha(source.path):
        return png.read_grey_channel(source)
    reader = itk.read_itk_header(source)
    match reader.GetImageIO():
        case "NrrdImageIO":
            return nrrd.read_nrrd(source, reader)
        case "TIFFImageIO":
            return tiff.read_tiff(source, reader)
        case "MINCImageIO":
            return itk.read_minc(source, reader)
        case _:
            image = itk.read_itk_voxels(source, reader)
            return StoredImage(image, get_axis_times(image))


def _count_frames(stored: StoredImage) -> int:
    """Count the frames along the axes beyond the third, or in the components of a sequence."""
    if stored.image.GetDimension() <= 3 and stored.times is not None:
        return len(stored.times)
    return math.prod(stored.image.GetSize()[3:])


def _select_frame(stored: StoredImage, source: InputPath) -> StoredImage:
    """Apply the ``frame`` selector to the time axis, or else to the components, or else to the third axis."""
    image = stored.image
    component_count = image.GetNumberOfComponentsPerPixel()
    has_frame_axis = image.GetDimension() > 3 or (stored.times is not None and component_count != len(stored.times))
    frame_count = image.GetSize()[-1] if has_frame_axis else component_count
    index = source.select("frame", "frames", [Choice(index, (str(index),)) for index in range(frame_count)])
    if has_frame_axis:
        image = split_frames(image)[index] if image.GetDimension() > 3 else image[:, :, index]
    elif component_count > 1:
        image = sitk.VectorIndexSelectionCast(image, index)
    return StoredImage(image, is_volume=True)
