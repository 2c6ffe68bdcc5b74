"""Loading of label maps in any supported form, and the options that all calls on label maps share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import SimpleITK as sitk

from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..core.verdict import Finding
from ..files.colour_tables import ColourTableSource, read_colour_table
from ..files.image_files import ImageSource, is_image_source
from ..files.label_files import find_label_files, is_structure_set, read_grid, read_label_file
from ..files.names import build_display_names
from ..files.transforms.reading import TransformSource, read_transform
from ..images.grid import Grid
from ..labels.alignment import align_label_maps
from ..labels.channels import number_channels
from ..labels.common_grid import compute_common_grid
from ..labels.correspondence import LabelCorrespondence, match_labels, select_labels
from ..labels.decoding import VALUE_KINDS, LabelDecoder, validate_label_count
from ..labels.label_map import AlignedLabelMaps, Label, LabelMap
from ..labels.label_mapping import LabelMapping, parse_label_mapping, resolve_label_mapping
from ..labels.label_resampling import resample_label_map
from ..labels.run_length import EMPTY_REGION, decode_dense, merge_regions
from .inputs import list_sources
from .options import Option

MAX_MAP_COUNT = 2000  # It bounds the pairwise matrix, at 32 MB.
MAX_CONCURRENT_READ_COUNT = 4  # Files that are held decompressed at one time.


def _parse_transform_argument(text: str) -> str | None:
    return None if text == "none" else text


type LabelSource = ImageSource | Mapping[Label, ImageSource] | Sequence[ImageSource]
"""An image or file; or one for each label, as a directory, a dictionary by name or value, or a list."""

type TransformSources = Annotated[
    Sequence[TransformSource | None] | TransformSource, Option(parse=_parse_transform_argument)
]
type ColourTables = ColourTableSource | Sequence[ColourTableSource | None]
type LabelMappingOption = Annotated[LabelMapping, Option(kind="text", many=True)]
type ValueKind = Annotated[str, Option(choices=VALUE_KINDS)]
type FullScale = Annotated[float, Option(minimum=0, exclusive=True)]


@dataclass(frozen=True, kw_only=True)
class LabelConfig:
    """How label maps are decoded and matched: the options of ``regsure.overlap``, under the same names."""

    labels: Sequence[Label] | None = None
    label_mapping: LabelMapping | None = None
    colour_table: ColourTables | None = None
    kind: str = "auto"
    full_scale: float | None = None
    first_label: int | None = None


class LazyTransforms(Sequence[sitk.Transform | None]):
    """A transform or ``None`` for each map. A file is read at each access, because many fields would not fit in memory.

    ``sources`` has an entry for each of ``map_names``, or for each but the first.
    """

    def __init__(self, sources: TransformSources | None, map_names: Sequence[str], dimension: int) -> None:
        map_count = len(map_names)
        entries: Any = [sources] if isinstance(sources, sitk.Transform | str | os.PathLike) else sources
        if not isinstance(entries, Sequence):
            entries = [None] * map_count if entries is None else list(entries)
        if len(entries) not in (map_count - 1, map_count):
            raise InputError(
                f"There are {len(entries)} transforms for {map_count} label maps. Give one for each map, or for each "
                "but the first."
            )
        self.sources, self.map_names, self.dimension = entries, map_names, dimension

    def __len__(self) -> int:
        return len(self.map_names)

    def __getitem__(self, index: int) -> sitk.Transform | None:  # type: ignore[override]
        name = f"transform of {self.map_names[index]}"
        source_index = index - (len(self) - len(self.sources))
        if source_index < 0 or (source := self.sources[source_index]) is None:
            return None
        transform = read_transform(source, name=name)
        validate_dimension(transform.GetDimension(), name, self.dimension)
        return transform


def validate_dimension(
    dimension: int, name: str, expected_dimension: int, reference_name: str = "the first label map"
) -> None:
    """Raise ``InputError`` if the input ``name`` does not have the dimension of the input ``reference_name``."""
    if dimension != expected_dimension:
        raise InputError(
            f"The {name} is {dimension}D but {reference_name} is {expected_dimension}D. Give inputs of one dimension."
        )


def load_aligned_maps(
    sources: Sequence[LabelSource],
    config: LabelConfig,
    *,
    names: Sequence[str] | None,
    transforms: TransformSources | None = None,
    reference: ImageSource | None = None,
    mask: LabelSource | None = None,
    array_store: ArrayStore,
    progress: Progress,
) -> AlignedLabelMaps:
    """Read two or more label maps, match their labels and resample them to one grid.

    With a label mapping, a single source is compared with itself. The other parameters are those of
    ``regsure.overlap``.
    """
    sources = list_sources(sources)
    if len(sources) == 1 and config.label_mapping is not None:
        sources *= max(map(len, parse_label_mapping(config.label_mapping)))
        if names is not None and len(names) == 1:
            names = [names[0]] * len(sources)
    if not 2 <= len(sources) <= MAX_MAP_COUNT:
        raise InputError(
            f"`label_maps` needs 2 to {MAX_MAP_COUNT} maps, and has {len(sources)}. Give a list with one entry for "
            "each map. To compare labels within one map, give `label_mapping`."
        )
    map_names = build_display_names(sources, names)
    grid = None if reference is None else read_grid(reference, "reference image")
    label_maps, correspondences, findings = load_matched_maps(
        sources, map_names, config, array_store, progress.create_subrange(0, 0.55), grid if transforms is None else None
    )
    dimension = label_maps[0].grid.dimension
    lazy_transforms = LazyTransforms(transforms, map_names, dimension)
    if grid is None:
        grid = compute_common_grid(label_maps, lazy_transforms)
    else:
        validate_dimension(grid.dimension, "reference image", dimension)
    aligned = align_label_maps(
        label_maps,
        correspondences,
        lazy_transforms,
        grid,
        mask=None if mask is None else _load_mask(mask, grid, array_store),
        array_store=array_store,
        progress=progress.create_subrange(0.55, 1),
    )
    return replace(aligned, findings=(*findings, *aligned.findings))


def load_matched_maps(
    sources: Sequence[LabelSource],
    names: Sequence[str],
    config: LabelConfig,
    array_store: ArrayStore,
    progress: Progress,
    contour_grid: Grid | None = None,
) -> tuple[list[LabelMap], list[LabelCorrespondence], list[Finding]]:
    """Read label maps, each on its own grid. Return them, their matched labels, and what was assumed.

    An RTSTRUCT has no grid. It is aligned with ``contour_grid``, or else with the first map that has one.
    """
    if contour_grid is None and any(map(is_structure_set, sources)):
        contour_grid = _find_contour_grid(sources, names)
    mapping_rows = None if config.label_mapping is None else parse_label_mapping(config.label_mapping)
    label_names = _read_colour_tables(config.colour_table, len(sources))
    decoder = LabelDecoder(array_store, config.kind, config.full_scale)

    def load_named_map(index: int) -> LabelMap:
        label_map = _load_label_map(sources[index], names[index], decoder, contour_grid)
        return replace(label_map, label_names=label_names[index])

    runner = TaskRunner(max_pending_count=MAX_CONCURRENT_READ_COUNT, use_threads=True)
    label_maps = list(runner.map_items(load_named_map, range(len(sources)), progress, "Reading the label maps"))
    for label_map in label_maps:
        validate_dimension(label_map.grid.dimension, f"label map {label_map.name}", label_maps[0].grid.dimension)
    label_maps, findings = number_channels(label_maps, config.first_label)
    if mapping_rows is None:
        correspondences, matching_findings = match_labels(label_maps)
        findings += matching_findings
    else:
        correspondences = resolve_label_mapping(mapping_rows, label_maps)
    if (labels := config.labels) is not None:
        correspondences = select_labels(correspondences, [labels] if isinstance(labels, str | int) else labels)
    return label_maps, correspondences, findings


def _find_contour_grid(sources: Sequence[LabelSource], names: Sequence[str]) -> Grid | None:
    """Return the grid of the first label map that is one image or file, other than an RTSTRUCT."""
    for source, name in zip(sources, names, strict=True):
        is_directory = isinstance(source, str | os.PathLike) and Path(source).is_dir()
        if is_image_source(source) and not is_directory and not is_structure_set(source):
            return read_grid(source, f"label map {name}")
    return None


def _read_colour_tables(colour_table: ColourTables | None, map_count: int) -> list[Mapping[int, str]]:
    sources: Any = colour_table if isinstance(colour_table, list | tuple) else [colour_table]
    if len(sources) not in (1, map_count):
        raise InputError(f"There are {len(sources)} colour tables for {map_count} maps. Give one, or one for each.")
    tables = [{} if source is None else read_colour_table(source) for source in sources]
    return [tables[index % len(tables)] for index in range(map_count)]


def _load_label_map(
    source: LabelSource, name: str, decoder: LabelDecoder, contour_grid: Grid | None = None
) -> LabelMap:
    if isinstance(source, Mapping):
        return _load_label_files(source, name, decoder)
    if isinstance(source, Sequence) and not isinstance(source, str):
        return replace(_load_label_files(dict(enumerate(source, 1)), name, decoder), has_channels=len(source) > 1)
    if isinstance(source, str | os.PathLike) and Path(source).is_dir() and (paths := find_label_files(Path(source))):
        return _load_label_files({int(key) if key.isdecimal() else key: paths[key] for key in paths}, name, decoder)
    label_file = read_label_file(source, name, contour_grid)
    validate_label_count(label_file.channel_count, name)
    if label_file.segments is not None:
        return decoder.decode_segments(label_file.channels, label_file.segments, label_file.grid, name)
    if label_file.channel_count == 1 and label_file.channel_names is None:
        return decoder.decode_scalar(next(iter(label_file.channels)), label_file.grid, name)
    return decoder.decode_channels(label_file.channels, label_file.grid, name, label_file.channel_names)


def _load_label_files(sources: Mapping[Label, ImageSource], name: str, decoder: LabelDecoder) -> LabelMap:
    """Load a map that has one mask or probability map for each label."""
    if not sources:
        raise InputError(f"The label map {name} is an empty list. Give a file for each label.")
    single_maps: list[LabelMap] = []
    for label, source in sources.items():
        single_map = _load_label_map(source, f"{name}: {label}", decoder)
        single_maps.append(single_map)
        validate_dimension(single_map.grid.dimension, f"label map {single_map.name}", single_maps[0].grid.dimension)
        if len(single_map.regions) > 1:
            raise InputError(
                f"The file {single_map.name} should hold one label, and holds {len(single_map.regions)}. Give a map of "
                "several labels by itself. For probabilities, give the value that means 1 with --full-scale (in "
                "Python, full_scale=)."
            )
    grid = compute_common_grid(single_maps, [None] * len(single_maps))
    regions = {}
    for label, single_map in zip(sources, single_maps, strict=True):
        if label != 0:
            resampled = resample_label_map(single_map, None, grid, decoder.array_store)
            regions[label] = next(iter(resampled.regions.values()), EMPTY_REGION)
    missing_voxel_count = sum(single_map.missing_voxel_count for single_map in single_maps)
    return LabelMap(name, grid, regions, missing_voxel_count=missing_voxel_count)


def _load_mask(source: LabelSource, grid: Grid, array_store: ArrayStore) -> np.ndarray:
    """Return the voxels of ``grid`` that lie at least half inside any label of ``source``."""
    label_map = _load_label_map(source, "given as `mask`", LabelDecoder(array_store))
    validate_dimension(label_map.grid.dimension, "mask", grid.dimension)
    regions = resample_label_map(label_map, None, grid, array_store).regions
    mask = decode_dense(merge_regions(list(regions.values()), grid.shape), grid.shape) >= 0.5
    if not mask.any():
        raise InputError("The mask is empty, or lies outside the label maps. Check `mask`, or leave it out.")
    return mask
