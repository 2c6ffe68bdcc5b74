"""Images that are already in memory: SimpleITK, nibabel and ANTs images, and numpy arrays.

nibabel and ANTs images are recognised by their attributes, so neither package is imported.
"""

from __future__ import annotations

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
import SimpleITK as sitk

from ...core.errors import InputError
from ...images.grid import RAS_TO_LPS
from ..limits import check_voxel_count
from ..stored_image import StoredImage, get_axis_times, remove_shear, set_spatial_geometry, validate_affine
from .nrrd import get_sequence_index

# An array (rows, columns, 3 or 4) is either a colour picture or a volume 3 or 4 voxels wide. These two limits are
# heuristic: smaller or darker arrays are more often thin volumes and label maps than pictures.
MIN_PICTURE_LENGTH = 16  # Pixels.
MIN_PICTURE_MAXIMUM = 64  # Of 255.

_STORABLE_TYPES = {"b1": "u1", "f2": "f4", "f16": "f8"}  # SimpleITK has no pixel type for the keys.
_MILLIMETRES_PER_NIFTI_UNIT = {"meter": 1e3, "micron": 1e-3}
_SECONDS_PER_NIFTI_UNIT = {"msec": 1e-3, "usec": 1e-6}


@runtime_checkable
class NibabelImage(Protocol):
    """A nibabel spatial image, such as ``nibabel.Nifti1Image``."""

    @property
    def affine(self) -> Any: ...

    @property
    def dataobj(self) -> Any: ...

    @property
    def header(self) -> Any: ...


@runtime_checkable
class AntsImage(Protocol):
    """An ``ants.ANTsImage``."""

    @property
    def origin(self) -> Any: ...

    @property
    def spacing(self) -> Any: ...

    @property
    def direction(self) -> Any: ...

    @property
    def has_components(self) -> bool: ...

    def numpy(self) -> Any: ...


def convert_in_memory_image(source: object, name: str) -> StoredImage:
    """Convert an image object or an array. A ``SimpleITK.Image`` is returned as it is, without a copy."""
    if isinstance(source, sitk.Image):
        check_voxel_count(source.GetNumberOfPixels(), name)
        times = get_sequence_index(source)
        return StoredImage(source, get_axis_times(source) if times is None else times)
    if isinstance(source, np.ndarray):
        return StoredImage(_convert_array(source, name, is_vector=is_colour_array(source, name)))
    if isinstance(source, NibabelImage):
        return convert_nibabel_image(source, name)
    if isinstance(source, AntsImage):
        image = _convert_ants_image(source, name)
        return StoredImage(image, get_axis_times(image))
    raise InputError(
        f"The {name} is a {type(source).__name__}. Give a path, a numpy array, or a SimpleITK, nibabel or ANTs image."
    )


def is_colour_array(array: np.ndarray, name: str) -> bool:
    """Return whether the last axis of ``array`` is RGB or RGBA. Raise ``InputError`` if that cannot be determined."""
    if array.ndim not in (3, 4) or array.shape[-1] not in (3, 4) or min(array.shape[-3:-1]) < MIN_PICTURE_LENGTH:
        return False
    if array.dtype == np.uint8:
        return bool(array.max(initial=0) >= MIN_PICTURE_MAXIMUM)
    if array.ndim == 3 and array.shape[-1] == 3 and (array.dtype.kind == "f" or array.dtype == np.uint16):
        raise InputError(
            f"The {name} is an array of {array.dtype} with shape {array.shape}, which could be an RGB picture or a "
            "volume 3 voxels wide. Convert a picture to uint8 or to grey, and a volume with "
            "SimpleITK.GetImageFromArray(array)."
        )
    return False


def convert_nibabel_image(source: Any, name: str) -> StoredImage:
    """Convert a nibabel image, whose array has the axes ``(i, j, k, t, component)`` and whose affine is RAS."""
    if not isinstance(source, NibabelImage) or source.affine is None:
        raise InputError(f"The {name} is a {type(source).__name__} without an affine. Give a volume that has one.")
    check_voxel_count(math.prod(source.dataobj.shape), name)
    try:
        voxels = np.asanyarray(source.dataobj)
    except (OSError, EOFError) as error:
        raise InputError(f"The {name} is truncated or damaged. Copy or export it again.") from error
    if type(source).__name__.startswith("Minc") and voxels.ndim == 4:
        voxels = np.moveaxis(voxels, 0, -1)  # nibabel keeps the time axis of MINC first.
    has_time_axis = voxels.ndim > 3
    is_vector = voxels.dtype.names is not None or (voxels.ndim == 5 and voxels.shape[4] > 1)
    if voxels.dtype.names is not None:
        voxels = np.stack([voxels[channel] for channel in voxels.dtype.names], axis=-1)
    axis_count = voxels.ndim - 1 if is_vector else voxels.ndim
    while axis_count > 3 and voxels.shape[axis_count - 1] == 1:
        axis_count -= 1
        voxels = voxels.squeeze(axis_count)
    image = _convert_array(_reverse_image_axes(voxels, axis_count), name, is_vector)

    header = source.header
    length_unit, time_unit = header.get_xyzt_units() if hasattr(header, "get_xyzt_units") else ("mm", "sec")
    if type(source).__name__ == "MGHImage":
        time_unit = "msec"
    if axis_count == 4 and len(header.get_zooms()) > 3 and header.get_zooms()[3] > 0:
        image.SetSpacing((1, 1, 1, float(header.get_zooms()[3]) * _SECONDS_PER_NIFTI_UNIT.get(time_unit, 1.0)))
    validate_affine(source.affine, name)
    to_lps = RAS_TO_LPS @ source.affine
    to_lps[:3] *= _MILLIMETRES_PER_NIFTI_UNIT.get(length_unit, 1.0)
    set_spatial_geometry(image, to_lps)
    return StoredImage(remove_shear(image, name), get_axis_times(image), is_volume=has_time_axis)


def _convert_ants_image(source: AntsImage, name: str) -> sitk.Image:
    """Convert an ANTs image, whose array has the axes ``(i, j, k, component)`` and whose geometry is ITK's."""
    voxels = _reverse_image_axes(source.numpy(), len(source.spacing))
    image = _convert_array(voxels, name, source.has_components)
    image.SetOrigin(source.origin)
    image.SetSpacing(source.spacing)
    image.SetDirection(np.ravel(source.direction).tolist())
    return image


def _reverse_image_axes(voxels: np.ndarray, axis_count: int) -> np.ndarray:
    """Reverse the first ``axis_count`` axes, and keep any component axis last."""
    return voxels.transpose(*reversed(range(axis_count)), *range(axis_count, voxels.ndim))


def _convert_array(array: np.ndarray, name: str, is_vector: bool) -> sitk.Image:
    """Copy ``array`` into an image with unit spacing. Masked elements become NaN."""
    axis_count = array.ndim - 1 if is_vector else array.ndim
    if not 2 <= axis_count <= 4 or array.size == 0 or array.dtype.kind not in "biuf":
        raise InputError(
            f"The {name} is an array of {array.dtype} with shape {array.shape}. Give 2D or 3D real numbers."
        )
    check_voxel_count(array.size, name)
    if np.ma.is_masked(array):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    type_code = array.dtype.str[1:]
    array = np.ascontiguousarray(array, _STORABLE_TYPES.get(type_code, type_code))
    return sitk.GetImageFromArray(array, isVector=is_vector)
