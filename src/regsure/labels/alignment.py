"""Resampling of matched labels of several maps to their common grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ..core.array_store import ArrayStore
from ..core.errors import InputError, join_names
from ..core.parallel import map_in_threads
from ..core.progress import Progress
from ..core.verdict import Finding, FindingCode, Verdict
from ..images.grid import Grid
from .correspondence import LabelCorrespondence
from .label_map import AlignedLabelMaps, LabelMap
from .label_resampling import resample_label_map
from .run_length import EMPTY_REGION, RegionTable, RunLengthRegion, mask_region, merge_regions


def align_label_maps(
    label_maps: Sequence[LabelMap],
    correspondences: Sequence[LabelCorrespondence],
    transforms: Sequence[sitk.Transform | None],
    grid: Grid,
    *,
    mask: np.ndarray | None = None,
    array_store: ArrayStore,
    progress: Progress,
) -> AlignedLabelMaps:
    """Resample the matched labels of each map to ``grid``, and drop the labels that are then empty in all maps.

    Parameters
    ----------
    label_maps : sequence of LabelMap
        The maps, each on its own grid.
    correspondences : sequence of LabelCorrespondence
        The labels to keep.
    transforms : sequence of SimpleITK.Transform or None
        For each map, from points of ``grid`` to points of the map. One is held at a time.
    grid : Grid
        The common grid.
    mask : ndarray of bool, shape ``grid.shape``, optional
        Voxels outside it belong to no label.
    array_store : ArrayStore
        Holds the arrays of the regions.
    progress : Progress
        Updated once for each map.
    """
    regions_by_map = []
    for map_index, label_map in enumerate(label_maps):
        progress(map_index / len(label_maps), "Resampling the label maps")
        selected_map = select_regions(label_map, map_index, correspondences)
        regions = list(resample_label_map(selected_map, transforms[map_index], grid, array_store).regions.values())
        if mask is not None:
            regions = map_in_threads(lambda region: mask_region(region, mask).move_to_store(array_store), regions)
        regions_by_map.append(regions)
    return replace(collect_aligned_maps(label_maps, correspondences, regions_by_map, grid), mask=mask)


def select_regions(label_map: LabelMap, map_index: int, correspondences: Sequence[LabelCorrespondence]) -> LabelMap:
    """Return the map with one region, possibly empty, under the index of each of ``correspondences``."""
    regions = [
        merge_regions(
            [label_map.regions.get(key, EMPTY_REGION) for key in correspondence.keys.get(map_index, ())],
            label_map.grid.shape,
        )
        for correspondence in correspondences
    ]
    return replace(label_map, regions=dict(enumerate(regions)))


def collect_aligned_maps(
    label_maps: Sequence[LabelMap],
    correspondences: Sequence[LabelCorrespondence],
    regions_by_map: Sequence[Sequence[RunLengthRegion]],
    grid: Grid,
) -> AlignedLabelMaps:
    """Collect regions on ``grid``, indexed ``[map_index][label_index]``, and report what is missing from them."""
    present, region_table, absent_labels = [], [], []
    for label_index, correspondence in enumerate(correspondences):
        regions = [map_regions[label_index] for map_regions in regions_by_map]
        if any(region.volume for region in regions):
            present.append(correspondence)
            region_table.append(regions)
        else:
            absent_labels.append(correspondence.name)
    if not present:
        searched = f" (searched for: {join_names(absent_labels)})" if absent_labels else ""
        raise InputError(
            f"None of the maps has a label{searched}. Check that they are not empty, and check `labels`, "
            "`label_mapping`, `mask`, `reference` and `transforms` if you gave them."
        )
    return AlignedLabelMaps(
        grid=grid,
        map_names=tuple(label_map.name for label_map in label_maps),
        labels=tuple(correspondence.label for correspondence in present),
        label_names=tuple(correspondence.name for correspondence in present),
        regions=region_table,
        absent_labels=tuple(absent_labels),
        missing_voxel_counts=tuple(label_map.missing_voxel_count for label_map in label_maps),
        findings=tuple(_report_missing_data(label_maps, region_table, absent_labels)),
    )


def _report_missing_data(
    label_maps: Sequence[LabelMap], region_table: RegionTable, absent_labels: Sequence[str]
) -> list[Finding]:
    has_label = np.array([[region.volume > 0 for region in regions] for regions in region_table])
    findings = []
    for map_index, label_map in enumerate(label_maps):
        if voxel_count := label_map.missing_voxel_count:
            message = f"{voxel_count:,} voxels of {label_map.name} are NaN or infinite, and count as background."
            values: dict[str, float | str] = {"map": label_map.name, "voxel_count": voxel_count}
            findings.append(Finding(FindingCode.NON_FINITE_LABELS, Verdict.OK, message, values))
        if not has_label[:, map_index].any():
            message = f"{label_map.name} has none of the labels."
            findings.append(Finding(FindingCode.EMPTY_LABEL_MAP, Verdict.CHECK, message, {"map": label_map.name}))
    if label_count := int(np.count_nonzero(~has_label.all(axis=1))):
        message = f"Labels missing from at least one map: {label_count}. They count as empty in such a map."
        findings.append(Finding(FindingCode.LABEL_MISSING, Verdict.OK, message, {"label_count": label_count}))
    if absent_labels:
        message = f"Left out, because no map has them: {join_names(absent_labels)}."
        findings.append(Finding(FindingCode.LABEL_ABSENT, Verdict.OK, message, {"label_count": len(absent_labels)}))
    return findings
