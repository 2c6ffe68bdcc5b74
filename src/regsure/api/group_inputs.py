"""The inputs of a group: a list of images, a directory or a CSV list, with any label maps, masks and names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from ..core.errors import InputError
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..files.image_files import ImageSource, read_raw_image
from ..files.manifests import find_images, is_manifest, read_image_manifest
from ..files.names import build_display_names, get_file_stem
from ..files.paths import PathLike
from ..group.image_summary import ImageSummary, summarise_images
from ..images.volume import Volume
from .inputs import list_sources, load_volume, reduce_dimension

type ImageSources = Iterable[ImageSource] | PathLike


@dataclass(frozen=True, eq=False)
class MemberInput:
    """One image of a group with its mask. With a ``dimension`` of 2, a single slice that is stored as 3D becomes 2D."""

    name: str
    image: ImageSource
    mask: ImageSource | None = None
    dimension: int = 3

    def load_volume(self) -> Volume:
        """Read the image and its mask for registration."""
        return load_volume(self.image, f"image {self.name}", self.mask, dimension=self.dimension)

    def read_image(self) -> sitk.Image:
        """Read the image as it is stored."""
        name = f"image {self.name}"
        return reduce_dimension(read_raw_image(self.image, name), self.dimension, name)


@dataclass(frozen=True, eq=False)
class GroupInputs:
    """The ``members`` of a group, and a label map for each if ``labels`` is not ``None``."""

    members: list[MemberInput]
    labels: list[Any] | None

    def list_paths(self) -> tuple[Path, ...]:
        """List the path of every image, mask and label map that is a file."""
        sources = [source for member in self.members for source in (member.image, member.mask)]
        return tuple(make_absolute(source) for source in (*sources, *(self.labels or ())) if _is_path(source))


def resolve_group_inputs(
    images: ImageSources,
    labels: ImageSources | None,
    masks: ImageSources | None,
    names: Sequence[str] | None,
    min_image_count: int = 2,
    earlier_names: Sequence[str] = (),
) -> GroupInputs:
    """Expand directories and lists to one entry for each image. No image is read.

    ``earlier_names`` are those of a group that the images are added to.
    """
    sources = list_sources(images)
    if len(sources) == 1 and is_manifest(sources[0]):
        rows = read_image_manifest(Path(sources[0]))
        sources = [row.files["image"] for row in rows]
        if names is None and any(row.name for row in rows):
            # A list with names must not fall back on a file name, which can identify a patient.
            names = [row.name or f"#{position}" for position, row in enumerate(rows, len(earlier_names) + 1)]
        if labels is None and any("labels" in row.files for row in rows):
            labels = [row.files.get("labels") for row in rows]  # type: ignore[misc]
        if masks is None and any("mask" in row.files for row in rows):
            masks = [row.files.get("mask") for row in rows]  # type: ignore[misc]
    elif len(sources) == 1 and _is_directory(sources[0]):
        directory = Path(sources[0])
        sources = list(find_images(directory)) or sources  # Without members, it may be one DICOM series.
        if len(sources) < min_image_count:
            raise InputError(
                f"The directory {directory} holds fewer than {min_image_count} images. Give a directory of NIfTI, "
                "NRRD, MetaImage or picture files, or one with a DICOM series in each subdirectory."
            )
    if len(sources) < min_image_count:
        raise InputError(
            f"`images` has {len(sources)} item(s), and needs {min_image_count} or more. Give a list of images, a "
            "directory or a CSV list. For the frames of one series, use motion (in Python, correct_motion)."
        )
    if names is None and earlier_names and not any(map(_is_path, sources)):
        names = [f"#{len(earlier_names) + position}" for position in range(1, len(sources) + 1)]
    names = build_display_names(sources, names)
    if used_names := set(names) & set(earlier_names):
        raise InputError(f"The group has an image named {min(used_names)} already. Give the new images `names`.")
    label_maps = None if labels is None else _match_to_images(labels, sources, names, "label map")
    for name, label_map in zip(names, label_maps or (), strict=False):
        if label_map is None:
            raise InputError(f"The image {name} has no label map. Give one for every image, or for none.")
    mask_sources = [None] * len(sources) if masks is None else _match_to_images(masks, sources, names, "mask")
    members = [
        MemberInput(name, make_absolute(image), make_absolute(mask))
        for name, image, mask in zip(names, sources, mask_sources, strict=True)
    ]
    return GroupInputs(members, label_maps)


def summarise_members(
    members: Sequence[MemberInput], runner: TaskRunner, progress: Progress, max_dimension: int = 3
) -> tuple[list[MemberInput], list[ImageSummary]]:
    """Read every member once. Beside 2D images, or under a ``max_dimension`` of 2, single slices become 2D."""
    summaries = summarise_images(members, runner, progress)
    dimensions = {summary.grid.dimension for summary in summaries}
    if max(dimensions) == min(*dimensions, max_dimension):
        return list(members), summaries
    planar_members = [replace(member, dimension=2) for member in members]
    return planar_members, summarise_images(planar_members, runner, progress.create_subrange(1, 1))


def make_absolute(source: Any) -> Any:
    """Make a path absolute, so that it stays valid in another working directory. Any other source is unchanged."""
    return Path(source).absolute() if _is_path(source) else source


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_directory(source: Any) -> bool:
    return _is_path(source) and Path(source).is_dir()


def _match_to_images(companions: Any, images: Sequence[Any], names: Sequence[str], kind: str) -> list[Any]:
    """Return one of ``companions`` for each image: from a list in order, or from a directory by file name."""
    sources = list_sources(companions)
    if len(sources) == 1 and _is_directory(sources[0]):
        path_by_stem = {get_file_stem(path): path for path in find_images(Path(sources[0]))}
        stems = [get_file_stem(image) if _is_path(image) else name for image, name in zip(images, names, strict=True)]
        if len(set(stems)) < len(stems):
            raise InputError(
                f"Two images share a file name, so a directory cannot give each its {kind}. List the files."
            )
        if missing_stems := [stem for stem in stems if stem not in path_by_stem]:
            raise InputError(
                f"The directory {sources[0]} has no {kind} named {missing_stems[0]}. Name each like its image, or list "
                "the files."
            )
        return [path_by_stem[stem] for stem in stems]
    if len(sources) != len(images):
        raise InputError(f"There are {len(sources)} {kind}s for {len(images)} images. Give one for each, in order.")
    return sources
