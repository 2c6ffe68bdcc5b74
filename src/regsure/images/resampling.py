"""Resampling of images through a transform, such that any ITK program reproduces the result from the saved file."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.validation import validate_choice
from .field_resampling import resample_through_parallel_field
from .grid import Grid
from .image_content import AIR_HOUNSFIELD_UNITS, is_ct, is_label_map
from .segment_metadata import copy_segment_metadata, is_segmentation

logger = logging.getLogger(__name__)

type Interpolation = Literal["linear", "nearest", "cubic"]

INTERPOLATIONS = {"linear": sitk.sitkLinear, "nearest": sitk.sitkNearestNeighbor, "cubic": sitk.sitkBSpline}


def resample_output(
    image: sitk.Image,
    grid: Grid,
    transform: sitk.Transform,
    *,
    interpolation: str | None = None,
    fill: float | None = None,
) -> sitk.Image:
    """Resample an image that a user receives, keeping the meaning of its values.

    The pixel type, the colour channels, and a segmentation's layers, names and colours are kept.

    Parameters
    ----------
    image : SimpleITK.Image
        The image as it is stored, 2D or 3D.
    grid : Grid
        The output grid.
    transform : SimpleITK.Transform
        Maps points of ``grid`` to points of ``image``, in LPS mm.
    interpolation : {"linear", "nearest", "cubic"}, optional
        By default ``nearest`` for a label map and ``linear`` otherwise. A segmentation always gets ``nearest``.
    fill : float, optional
        The value outside ``image``. By default -1000 (air) for a CT and 0 otherwise.
    """
    return next(resample_frames([image], grid, [transform], interpolation=interpolation, fill=fill))


def resample_frames(
    frames: Iterable[sitk.Image],
    grid: Grid,
    transforms: Iterable[sitk.Transform],
    *,
    interpolation: str | None = None,
    fill: float | None = None,
) -> Iterator[sitk.Image]:
    """Yield each frame as ``resample_output`` would. The first frame that is not constant sets the defaults."""
    for frame, transform in zip(frames, transforms, strict=True):
        frame_interpolation = interpolation or ("nearest" if is_label_map(frame) else "linear")
        if is_segmentation(frame):
            frame_interpolation = "nearest"
        frame_fill = _choose_fill(frame) if fill is None else fill
        _validate_fill(frame_fill, frame)
        if (interpolation is None or fill is None) and not _is_constant(frame):
            interpolation, fill = frame_interpolation, frame_fill
            logger.info("Resampling with %s interpolation and fill value %g", interpolation, fill)
        output = resample_image(frame, grid, transform, frame_interpolation, frame_fill)
        copy_segment_metadata(frame, output)
        yield output


def resample_image(
    image: sitk.Image,
    grid: Grid,
    transform: sitk.Transform,
    interpolation: str = "linear",
    fill: float = 0.0,
    pixel_type: int = sitk.sitkUnknown,
) -> sitk.Image:
    """Resample ``image`` onto ``grid``, where ``transform`` maps points of ``grid`` to points of ``image``.

    The pixel type is kept unless ``pixel_type`` is given.
    """
    interpolator = INTERPOLATIONS[validate_choice("interpolation", interpolation, INTERPOLATIONS)]
    if not image.GetDimension() == grid.dimension == transform.GetDimension():
        raise InputError(
            f"The image is {image.GetDimension()}D, the reference {grid.dimension}D and the transform "
            f"{transform.GetDimension()}D. Give three of the same dimension."
        )
    if image.GetPixelID() in (sitk.sitkComplexFloat32, sitk.sitkComplexFloat64):  # ITK resamples no complex image.
        real_part = resample_image(sitk.ComplexToReal(image), grid, transform, interpolation, fill)
        imaginary_part = resample_image(sitk.ComplexToImaginary(image), grid, transform, interpolation)
        return sitk.RealAndImaginaryToComplex(real_part, imaginary_part)
    if interpolator == sitk.sitkLinear and pixel_type == sitk.sitkUnknown:
        output = resample_through_parallel_field(image, grid, transform, fill)
        if output is not None:
            return output
    size, origin, spacing, direction = grid.get_itk_geometry()
    return sitk.Resample(image, size, transform, interpolator, origin, spacing, direction, fill, pixel_type)


def _choose_fill(image: sitk.Image) -> float:
    return AIR_HOUNSFIELD_UNITS if is_ct(image) else 0.0


def _validate_fill(fill: float, image: sitk.Image) -> None:
    pixel_type = sitk.GetArrayViewFromImage(image).dtype
    if pixel_type.kind in "iu" and not np.iinfo(pixel_type).min <= fill <= np.iinfo(pixel_type).max:
        raise InputError(f"`fill` is {fill:g}, which the image's pixel type, {pixel_type}, cannot hold. Give another.")


def _is_constant(image: sitk.Image) -> bool:
    voxels = sitk.GetArrayViewFromImage(image)
    return bool(voxels.min() == voxels.max())
