"""Images, label maps, series and points mapped through a transform or a chain, in either direction."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..files.image_files import ImageSource, read_raw_image
from ..files.point_files import PointSource, is_point_file, read_points
from ..files.points.point_list import PointList
from ..files.series import ImageSeries, SeriesSource, read_series
from ..files.transforms.reading import TransformSource, get_single_chain, read_chains, read_spatial_grid
from ..images.grid import Grid
from ..images.resampling import resample_frames, resample_output
from ..images.segment_metadata import get_output_suffix
from ..results.application import ApplyResult
from ..transforms.chain import (
    ChainStep,
    compose_steps,
    get_chain_dimension,
    invert_steps,
    map_points_through_chain,
)
from .options import Option, validate_options
from .shared_options import Interpolation

MOVING_TO_FIXED, FIXED_TO_MOVING = "moving-to-fixed", "fixed-to-moving"
MIN_AMBIGUOUS_STEP_COUNT = 3  # A chain of two steps, such as ANTs' pair, is common; a series of two frames is not.

type Direction = Annotated[str, Option(choices=(MOVING_TO_FIXED, FIXED_TO_MOVING))]


@validate_options
def apply_to_image(
    transform: TransformSource,
    image: SeriesSource,
    reference: ImageSource | None = None,
    *,
    direction: Direction = MOVING_TO_FIXED,
    interpolation: Interpolation | None = None,
    fill: float | None = None,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    progress: ProgressCallback | None = None,
) -> sitk.Image:
    """Resample an image, a label map or a series onto the grid of ``reference``, with one interpolation.

    Parameters
    ----------
    transform : path, SimpleITK.Transform, matrix, or a list of these
        Maps fixed points to moving points, whichever the ``direction``. See `read_transform`. A series can have one
        transform for each frame: see `read_frame_transforms`.
    image : path, image, or a list of frames
        What to resample. The pixel type, colour channels and a segmentation's segments are kept.
    reference : path or image
        The output grid. With one transform for each frame, it is by default that of the series.
    direction : {"moving-to-fixed", "fixed-to-moving"}
        The space of ``image`` and the space of ``reference``.
    interpolation : {"linear", "nearest", "cubic"}, optional
        By default ``nearest`` for a label map and ``linear`` otherwise.
    fill : float, optional
        The value outside ``image``. By default -1000 (air) for a CT and 0 otherwise.
    fixed, moving : path or image, optional
        The images between which an FSL transform was estimated, if their grids are not those of ``image`` and
        ``reference``.
    progress : callable, optional
        Called with the completed fraction and a description. Returning ``False`` cancels.

    Returns
    -------
    SimpleITK.Image
        The resampled image. A series has time as its last axis.

    Examples
    --------
    >>> shift = sitk.TranslationTransform(3, (5, 0, 0))
    >>> regsure.apply_to_image(shift, "moving.nii.gz", "fixed.nii.gz").GetDimension()
    3
    """
    progress_range = Progress(progress)
    progress_range(0, "Reading the inputs")
    is_frame_list = isinstance(image, list | tuple)
    source_image: Any = image[0] if isinstance(image, list | tuple) and image else image
    target_image = source_image if reference is None else reference
    if fixed is None:
        fixed = target_image if direction == MOVING_TO_FIXED else source_image
    if moving is None:
        moving = source_image if direction == MOVING_TO_FIXED else target_image
    chains = read_chains(transform, fixed=fixed, moving=moving)
    if reference is None and len(chains) == 1:
        raise InputError(
            "An image is resampled onto a grid. Give `reference` (--reference), an image of the other space."
        )
    if direction == FIXED_TO_MOVING:
        chains = [invert_steps(chain) for chain in chains]
    dimension = get_chain_dimension(chains[0])
    grid = read_spatial_grid(target_image, "reference image", dimension, is_series=len(chains) > 1)
    if len(chains) == 1 and not is_frame_list:
        image = read_raw_image(source_image, "image")
        if image.GetDimension() <= dimension:
            progress_range(0.3, "Resampling")
            mapping = compose_steps(chains[0], grid.spacing.min())
            return resample_output(image, grid, mapping, interpolation=interpolation, fill=fill)
    series = read_series(image)
    _validate_frame_count(transform, len(chains), series.frame_count)
    return _resample_series(series, chains, grid, interpolation, fill, progress_range)


@validate_options
def apply_to_points(
    transform: TransformSource,
    points: PointSource,
    *,
    direction: Direction = MOVING_TO_FIXED,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
) -> np.ndarray:
    """Map points from one image's space to the other's.

    Parameters
    ----------
    transform : path, SimpleITK.Transform, matrix, or a list of these
        Maps fixed points to moving points, whichever the ``direction``. See `read_transform`.
    points : path or array_like of shape (n, d)
        A point file, or coordinates in LPS mm.
    direction : {"moving-to-fixed", "fixed-to-moving"}
        The space of ``points`` and the space of the result.
    fixed, moving : path or image, optional
        The two images, which only FSL transforms and files of voxel indices need.

    Returns
    -------
    ndarray, shape (n, d)
        The mapped points in LPS mm.

    Examples
    --------
    >>> regsure.apply_to_points(sitk.TranslationTransform(3, (5, 0, 0)), [[10, 20, 30]]).tolist()
    [[5.0, 20.0, 30.0]]
    """
    return _map_point_list(transform, points, direction, fixed, moving).positions


@validate_options
def apply_transform(
    transform: TransformSource,
    source: Annotated[SeriesSource | PointList, Option(kind="file", many=False)],
    *,
    reference: ImageSource | None = None,
    direction: Direction = MOVING_TO_FIXED,
    labels: bool = False,
    interpolation: Interpolation | None = None,
    fill: float | None = None,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    progress: ProgressCallback | None = None,
) -> ApplyResult:
    """Map an image, a label map, a series or points through a transform or a chain, in either direction.

    This is the ``apply`` command: `apply_to_image` or `apply_to_points`, with a result that can be saved.

    Parameters
    ----------
    transform : path, SimpleITK.Transform, matrix, or a list of these
        The transform, or the steps of a chain, from fixed to moving points; a path can start with inverse: or with a
        format such as fsl:.
    source : path or image
        The image, label map, series or point file to map.
    reference : path or image, optional
        The image whose grid the output gets; points do not need it.
    direction : {"moving-to-fixed", "fixed-to-moving"}
        The space of the source and the space of the output.
    labels : bool
        Treat the source as a label map, whatever its values.
    interpolation : {"linear", "nearest", "cubic"}, optional
        By default nearest for a label map and linear otherwise.
    fill : float, optional
        The value outside the source; by default -1000 for a CT and 0 otherwise.
    fixed : path or image, optional
        The fixed image of an FSL transform or of voxel indices, if it is neither the source nor the reference.
    moving : path or image, optional
        The moving image of an FSL transform or of voxel indices, if it is neither the source nor the reference.
    progress : callable, optional
        Called with the completed fraction and a description. Returning ``False`` cancels.

    Returns
    -------
    ApplyResult

    Examples
    --------
    >>> shift = sitk.TranslationTransform(3, (5, 0, 0))
    >>> regsure.apply_transform(shift, "moving.nii.gz", reference="fixed.nii.gz").output_name
    'resampled.nii.gz'
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else Path()
    if isinstance(source, PointList) or is_point_file(path):
        if direction == MOVING_TO_FIXED and fixed is None:
            fixed = reference
        elif direction == FIXED_TO_MOVING and moving is None:
            moving = reference
        points = _map_point_list(transform, source if isinstance(source, PointList) else path, direction, fixed, moving)
        return ApplyResult(direction=direction, output_name="points.csv", content=points)
    image = apply_to_image(
        transform,
        source,
        reference,
        direction=direction,
        interpolation="nearest" if labels else interpolation,
        fill=fill,
        fixed=fixed,
        moving=moving,
        progress=progress,
    )
    suffix = get_output_suffix(image, default=".nrrd" if path.suffix.lower() == ".nrrd" else ".nii.gz")
    return ApplyResult(direction=direction, output_name=f"resampled{suffix}", content=image)


def _map_point_list(
    transform: TransformSource,
    source: PointSource | PointList,
    direction: str,
    fixed: ImageSource | None,
    moving: ImageSource | None,
) -> PointList:
    chain = get_single_chain(read_chains(transform, fixed=fixed, moving=moving), "transform")
    dimension = get_chain_dimension(chain)
    source_image = moving if direction == MOVING_TO_FIXED else fixed
    grid = None if source_image is None else read_spatial_grid(source_image, "image of the points", dimension)
    points = read_points(source, "points", dimension, grid)
    steps = invert_steps(chain) if direction == MOVING_TO_FIXED else chain
    return replace(points, positions=map_points_through_chain(steps, points.positions.T).T)


def _validate_frame_count(transform: TransformSource, chain_count: int, frame_count: int) -> None:
    if chain_count not in (1, frame_count):
        raise InputError(
            f"The transform holds {chain_count} transforms, one for each frame, and the image has {frame_count} "
            "frames. Give the series that they belong to, or one with as many frames."
        )
    step_count = len(transform) if isinstance(transform, list | tuple) else 1
    if chain_count == 1 and step_count == frame_count >= MIN_AMBIGUOUS_STEP_COUNT:
        raise InputError(
            f"The {frame_count} transforms could be a chain, or one for each of the {frame_count} frames. For a chain, "
            "combine them with `compose_transforms` or `regsure convert-transform`. For frames, give their directory "
            "or `read_frame_transforms(transforms)`."
        )


def _resample_series(
    series: ImageSeries,
    chains: list[list[ChainStep]],
    grid: Grid,
    interpolation: str | None,
    fill: float | None,
    progress_range: Progress,
) -> sitk.Image:
    def read_frame(index: int) -> sitk.Image:
        progress_range(index / series.frame_count, "Resampling the frames")
        return series.read_stored_frame(index)

    transforms: Iterator[sitk.Transform] = (compose_steps(chain, grid.spacing.min()) for chain in chains)
    if len(chains) == 1:
        transforms = itertools.repeat(next(transforms), series.frame_count)
    frames = map(read_frame, range(series.frame_count))
    outputs = list(resample_frames(frames, grid, transforms, interpolation=interpolation, fill=fill))
    if len(outputs) == 1:
        return outputs[0]
    if series.source_grid is not None and not grid.is_close_to(Grid.from_image(series.read_frame(0))):
        series = replace(series, source_grid=None)  # The pose of the source's plane does not apply to another grid.
    return series.join_frames(outputs)
