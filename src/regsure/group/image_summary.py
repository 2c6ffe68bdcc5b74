"""The first pass over a group: each member is read once, validated and summarised. No voxels are kept."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..core.errors import InputError, raise_input_errors
from ..core.progress import Progress
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..elastic.domain import find_content_box
from ..images.grid import Grid, build_homogeneous_matrix
from ..images.interpolation import resample_affine
from ..images.smoothing import smooth_array
from ..images.volume import Volume
from ..linear.image_pair import is_thin
from ..linear.planes import compute_plane_frames, project_to_2d

_THUMBNAIL_LENGTH = {2: 24, 3: 8}  # Voxels along each axis, by dimension: a feature vector of about 500 values.
_THUMBNAIL_OVERSAMPLING = 3  # Samples for each thumbnail voxel along each axis, against aliasing.


class MemberSource(Protocol):
    """A picklable reference to a member's image, which is loaded whenever a task needs it."""

    @property
    def name(self) -> str: ...

    def load_volume(self) -> Volume: ...


@dataclass(frozen=True, eq=False)
class ProjectedSource:
    """A slice or a thin slab as a 2D image. ``plane_frame`` (4, 4) maps (u, v, height) to LPS points."""

    source: MemberSource
    plane_frame: np.ndarray

    @property
    def name(self) -> str:
        return self.source.name

    def load_volume(self) -> Volume:
        return project_to_2d(self.source.load_volume(), self.plane_frame)


@dataclass(frozen=True, eq=False)
class ImageSummary:
    """What the group algorithms need to know about a member without loading it.

    Attributes
    ----------
    source : MemberSource
    digest : str
        A hash of the intensities, the mask and the geometry.
    grid : Grid
    content_box : Grid
        The part of ``grid`` that is not uniform background.
    comparison_box : Grid
        The bounding box of the mask, or ``content_box`` without one.
    thumbnail : ndarray, shape (n,)
        ``comparison_box`` at a low resolution along the LPS axes, with zero mean and unit norm.
    missing_voxel_count : int
    intensity_scale, intensity_offset : float
        An original intensity is ``intensity_scale * value + intensity_offset`` for a value of the loaded volume.
    """

    source: MemberSource
    digest: str
    grid: Grid
    content_box: Grid
    comparison_box: Grid
    thumbnail: np.ndarray
    missing_voxel_count: int
    intensity_scale: float
    intensity_offset: float


def summarise_images(sources: Sequence[MemberSource], runner: TaskRunner, progress: Progress) -> list[ImageSummary]:
    """Summarise every member, or raise one ``InputError`` that names all members that cannot be used."""
    step = "Reading the images"
    outcomes = list(runner.map_items(_summarise_image, sources[:1], progress.create_subrange(0, 0), step))
    is_small = isinstance(outcomes[0], ImageSummary) and outcomes[0].grid.size <= MAX_SMALL_IMAGE_VOXEL_COUNT
    outcomes += replace(runner, use_threads=is_small).map_items(_summarise_image, sources[1:], progress, step)
    raise_input_errors([outcome for outcome in outcomes if isinstance(outcome, str)])
    # A summary from another process holds a copy of its source, which may be a whole image.
    return [
        replace(outcome, source=source)
        for outcome, source in zip(outcomes, sources, strict=True)
        if isinstance(outcome, ImageSummary)
    ]


def find_plane_frames(summaries: Sequence[ImageSummary]) -> np.ndarray | None:
    """Return each member's plane frame (n, 4, 4) if all members are slices or thin slabs, and else ``None``."""
    if not all(is_thin(summary.grid) for summary in summaries):
        return None
    return np.array([compute_plane_frames(summaries[0].grid, summary.grid, None)[1] for summary in summaries])


def _summarise_image(source: MemberSource) -> ImageSummary | str:
    """Return the summary, or the error message if the image cannot be used."""
    try:
        volume = source.load_volume()
    except InputError as error:
        return str(error)
    content_box = _find_box(replace(volume, mask=None))
    comparison_box = content_box if volume.mask is None else _find_box(volume)
    return ImageSummary(
        source=source,
        digest=_hash_volume(volume),
        grid=volume.grid,
        content_box=content_box,
        comparison_box=comparison_box,
        thumbnail=_build_thumbnail(volume, comparison_box),
        missing_voxel_count=int(volume.missing_voxel_count),
        intensity_scale=volume.scale,
        intensity_offset=volume.offset,
    )


def _hash_volume(volume: Volume) -> str:
    digest = hashlib.sha256()
    for array in (volume.values, volume.valid_fraction, volume.mask):
        digest.update(b"none" if array is None else np.ascontiguousarray(array).data)
    digest.update(repr((volume.scale, volume.offset, volume.grid.get_itk_geometry())).encode())
    return digest.hexdigest()


def _find_box(volume: Volume) -> Grid:
    first_index, last_index = find_content_box(volume)
    return volume.grid.regrid(last_index - first_index + 1, first_index, 1.0)


def _build_thumbnail(volume: Volume, box: Grid) -> np.ndarray:
    dimension, corners = box.dimension, box.compute_corners()
    length, factor = _THUMBNAIL_LENGTH[dimension], _THUMBNAIL_OVERSAMPLING
    spacing = np.maximum(np.ptp(corners, axis=1), box.spacing.min()) / (factor * length - 1)
    fine_grid = Grid((factor * length,) * dimension, build_homogeneous_matrix(np.diag(spacing), corners.min(axis=1)))
    values = resample_affine(volume.values, volume.grid, fine_grid)
    thumbnail = smooth_array(
        values, [factor / 2] * dimension, shape=[length] * dimension, start=(factor - 1) / 2, step=float(factor)
    ).ravel()
    thumbnail -= thumbnail.mean()
    return thumbnail / (np.linalg.norm(thumbnail) + np.float32(1e-9))
