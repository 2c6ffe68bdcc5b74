"""What every image reader returns, and the geometry and unit conversions that the readers share."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid, build_homogeneous_matrix
from ..images.image_content import is_label_map
from .limits import check_voxel_count
from .paths import InputPath

logger = logging.getLogger(__name__)

MAX_IGNORED_SHEAR_VOXELS = 0.05  # Well above the rounding of header values, and below what resampling would blur.

_MILLIMETRES_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("um", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("in", "inch", "inches"), 25.4),
    **dict.fromkeys(("å", "angstrom"), 1e-7),
    **dict.fromkeys(("", "pixel", "px", "voxel"), 1.0),  # An uncalibrated image has unit spacing.
}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("us", "μs", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}


@dataclass(frozen=True, eq=False)
class StoredImage:
    """An image in LPS mm, with what its format states about its axes.

    Attributes
    ----------
    image : SimpleITK.Image
        Any dimension, pixel type and component count.
    times : ndarray, shape (frame_count,), or None
        The time of each frame in seconds, if the format states it.
    is_volume : bool
        Whether the format states that the third axis is spatial, so that it cannot be time.
    """

    image: sitk.Image
    times: np.ndarray | None = None
    is_volume: bool = False


def get_millimetres_per_unit(unit: str, source: InputPath) -> float:
    """Look up a length unit. An unknown unit is an ``InputError``, since the image's scale would be wrong."""
    scale = _look_up_unit(unit, _MILLIMETRES_PER_UNIT)
    if scale is None:
        raise source.build_error(f"has the unknown length unit {unit!r}. Save it with a unit of nm, um, mm, cm or m.")
    return scale


def get_seconds_per_unit(unit: str) -> float | None:
    """Look up a time unit. Return ``None`` for another quantity, such as a flip angle or a cardiac phase."""
    return _look_up_unit(unit, _SECONDS_PER_UNIT)


def _look_up_unit(unit: str, scales: dict[str, float]) -> float | None:
    key = unit.strip().casefold()  # Case folding also maps the micro sign to the Greek mu.
    return scales.get(key, scales.get(key.removesuffix("s")))


def view_voxels(image: sitk.Image) -> np.ndarray:
    """Return a read-only view of the voxels that keeps ``image`` alive, which SimpleITK's own view does not."""
    interface = sitk.GetArrayViewFromImage(image).__array_interface__
    return np.asarray(SimpleNamespace(__array_interface__=interface, image=image))


def get_spatial_grid(grid: Grid) -> Grid:
    """Return the grid of one frame: ``grid`` without its axes beyond the third."""
    if grid.dimension <= 3:
        return grid
    return Grid(grid.shape[-3:], grid.to_physical[[0, 1, 2, -1]][:, -4:])


def split_frames(image: sitk.Image) -> list[sitk.Image]:
    """Split an image with more than three axes into its 3D frames."""
    grid = get_spatial_grid(Grid.from_image(image))
    voxels = sitk.GetArrayViewFromImage(image)
    return [grid.create_image(frame) for frame in voxels.reshape(-1, *voxels.shape[image.GetDimension() - 3 :])]


def join_frames(frames: Sequence[sitk.Image], times: np.ndarray | None) -> sitk.Image:
    """Join frames on one grid along a new last axis, whose spacing is the mean interval of ``times``, or else 1."""
    if len({frame.GetPixelID() for frame in frames}) > 1:
        frames = [sitk.Cast(frame, sitk.sitkFloat32) for frame in frames]
    times = np.arange(len(frames)) if times is None else times
    interval = float(times[-1] - times[0]) / max(len(times) - 1, 1)
    return sitk.JoinSeries(list(frames), float(times[0]), interval if interval > 0 else 1.0)


def get_axis_times(image: sitk.Image) -> np.ndarray | None:
    """Return the coordinates along the fourth axis of a 4D image, or ``None`` for another dimension."""
    if image.GetDimension() != 4:
        return None
    return image.GetOrigin()[3] + image.GetSpacing()[3] * np.arange(image.GetSize()[3])


def set_spatial_geometry(image: sitk.Image, to_lps: np.ndarray) -> None:
    """Set the geometry of the first two or three axes of ``image``.

    Parameters
    ----------
    image : SimpleITK.Image
        Modified in place. Its axes beyond the third keep their spacing and origin.
    to_lps : ndarray, shape (4, 4)
        The matrix from an index ``(i, j, k)`` to LPS mm. A 2D image gets its x and y rows, as in ITK.
    """
    dimension = image.GetDimension()
    spatial = slice(min(dimension, 3))
    spacing, origin, direction = np.array(image.GetSpacing()), np.array(image.GetOrigin()), np.eye(dimension)
    spacing[spatial] = np.linalg.norm(to_lps[:3, spatial], axis=0)
    origin[spatial] = to_lps[spatial, 3]
    direction[spatial, spatial] = to_lps[spatial, spatial] / spacing[spatial]
    if dimension == 2 and not np.allclose(direction.T @ direction, np.eye(2), atol=1e-4):
        direction = np.eye(2)  # A plane that is not axial has no 2D direction matrix.
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection(direction.ravel().tolist())


def validate_affine(matrix: np.ndarray, name: str) -> None:
    """Raise ``InputError`` unless the 4×4 index-to-physical ``matrix`` is finite and invertible."""
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise InputError(
            f"The {name} has a singular or non-finite orientation matrix, {matrix[:3].round(4).tolist()}. Correct its "
            "header."
        )


def remove_shear(image: sitk.Image, name: str) -> sitk.Image:
    """Resample an image whose axes are not orthogonal, as after gantry tilt, onto an orthogonal grid that covers it.

    The output keeps the first axis and the slice planes. An image without shear is returned unchanged. Label maps use
    nearest-neighbour interpolation and other images linear interpolation. Added voxels get the image's minimum.
    """
    sheared_grid = get_spatial_grid(Grid.from_image(image))
    rotation, triangle = np.linalg.qr(sheared_grid.to_physical[:-1, -2::-1])
    orthogonal_axes = (rotation * triangle.diagonal())[:, ::-1]
    grid = Grid(sheared_grid.shape, build_homogeneous_matrix(orthogonal_axes, sheared_grid.to_physical[:-1, -1]))
    if grid.is_close_to(sheared_grid, MAX_IGNORED_SHEAR_VOXELS):
        return image
    corner_indices = grid.compute_indices(sheared_grid.compute_corners()).round(3)
    start = np.floor(corner_indices.min(axis=1))
    grid = grid.regrid(np.ceil(corner_indices.max(axis=1)) - start + 1, start, 1.0)
    check_voxel_count(grid.size * math.prod(image.GetSize()[3:]), f"{name}, with its shear removed,")
    logger.warning("The %s has sheared axes, and was resampled to an orthogonal grid.", name)
    if image.GetDimension() <= 3:
        return _resample_frame(image, grid)
    frames = [_resample_frame(frame, grid) for frame in split_frames(image)]
    return join_frames(frames, get_axis_times(image))


def _resample_frame(image: sitk.Image, grid: Grid) -> sitk.Image:
    voxels = sitk.GetArrayViewFromImage(image)
    is_labels = is_label_map(image)
    is_scalar = image.GetNumberOfComponentsPerPixel() == 1
    size, origin, spacing, direction = grid.get_itk_geometry()
    resampled = sitk.Resample(
        image,
        size,
        sitk.Transform(grid.dimension, sitk.sitkIdentity),
        sitk.sitkNearestNeighbor if is_labels else sitk.sitkLinear,
        origin,
        spacing,
        direction,
        float(np.fmin.reduce(voxels, axis=None).real),
        sitk.sitkFloat32 if is_scalar and voxels.dtype.kind in "iu" and not is_labels else image.GetPixelID(),
        useNearestNeighborExtrapolator=not is_scalar and not is_labels,  # Displacement fields have no background.
    )
    for key in image.GetMetaDataKeys():  # They hold segment names, sequence times and the direction of a field.
        resampled.SetMetaData(key, get_metadata(image, key))
    return resampled


def get_metadata(image: sitk.Image, key: str, default: str = "") -> str:
    """Return a metadata value as valid Unicode. SimpleITK aborts if it is given back an undecodable one."""
    return str(image.GetMetaData(key)).encode(errors="replace").decode() if image.HasMetaDataKey(key) else default
