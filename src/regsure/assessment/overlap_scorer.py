"""Generalised overlap of aligned label maps (Crum, Camara and Hill 2006), with its findings."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.parallel import map_in_threads
from ..core.progress import Progress
from ..core.statistics import find_outlier_indices
from ..core.verdict import Finding, FindingCode, Verdict
from ..labels.label_map import AlignedLabelMaps
from ..labels.run_length import are_all_crisp, decode_dense, encode_region, merge_regions
from .comparison import RegionComparison
from .distances import compute_centroids
from .overlap_scores import LabelOverlap, MapAgreement, OverlapScores, convert_tanimoto_to_dice
from .weighting import OverlapSums, sum_gradient_in_region

logger = logging.getLogger(__name__)

BACKGROUND_NAME = "background"
DEFAULT_OVERLAP_LEVEL = 0.95  # The Tanimoto that defines the overlap distance.


@dataclass(frozen=True, kw_only=True)
class OverlapConfig:
    """The options of ``regsure.overlap`` that select the measures, under the same names."""

    weighting: str = "equal"
    include_background: bool = False
    distances: bool = False
    tolerance: float | None = None
    level: float = DEFAULT_OVERLAP_LEVEL


def score_overlap(
    aligned: AlignedLabelMaps,
    config: OverlapConfig,
    *,
    gradient_magnitudes: Iterable[np.ndarray] | None = None,
    array_store: ArrayStore,
    progress: Progress,
) -> tuple[OverlapScores, RegionComparison]:
    """Score aligned label maps against each other.

    Parameters
    ----------
    aligned : AlignedLabelMaps
        Two or more maps.
    config : OverlapConfig
    gradient_magnitudes : iterable of ndarray, optional
        For the complexity weighting, the image gradient of each map on the common grid. One is held at a time.
    array_store : ArrayStore
        Holds the background regions.
    progress : Progress

    Returns
    -------
    scores : OverlapScores
    comparison : RegionComparison
        Computes the pairwise matrix and the disagreement map, while ``array_store`` is open.
    """
    findings, label_count = list(aligned.findings), len(aligned.labels)
    if config.include_background:
        aligned = _add_background(aligned, array_store, progress.create_subrange(0, 0.15))
    gradient_sums = np.zeros((len(aligned.labels), len(aligned.map_names)))
    if config.weighting == "complexity":
        gradient_sums = _sum_gradients(aligned, gradient_magnitudes, progress.create_subrange(0.15, 0.3))
        if gradient_magnitudes is None:
            message = "No images were given, so the complexity of a label is that of its outline."
            findings.append(Finding(FindingCode.COMPLEXITY_FROM_OUTLINE, Verdict.OK, message))
    comparison = RegionComparison.from_regions(
        aligned.grid,
        aligned.regions,
        config.weighting,
        gradient_sums,
        has_background=len(aligned.labels) > label_count,
        progress=progress.create_subrange(0.3, 0.55),
    )
    sums, is_fuzzy = comparison.sums, not all(map(are_all_crisp, aligned.regions))
    standard_error, label_errors = sums.compute_standard_errors()
    rows, tanimoto, tolerance = _build_label_rows(aligned, sums, label_errors), sums.compute_tanimoto(), None
    logger.info("Tanimoto %.4f over %d labels of %d maps", tanimoto, len(rows), sums.map_count)
    if tanimoto == 0:
        message = (
            "The maps do not overlap at all. Check their origins and any transforms. If their labels have different "
            "values or names, give a label mapping."
        )
        findings.append(Finding(FindingCode.NO_LABEL_OVERLAP, Verdict.CHECK, message))
    if config.distances:
        for index, distances in enumerate(comparison.compute_surface_distances(progress.create_subrange(0.55, 0.75))):
            if distances is not None:
                rows[index] = replace(rows[index], **distances._asdict())
        if is_fuzzy:
            message = "The surface of a fuzzy label lies where its membership crosses 0.5."
            findings.append(Finding(FindingCode.SURFACE_THRESHOLDED, Verdict.OK, message))
    if config.tolerance is not None:
        tolerance_progress = progress.create_subrange(0.75, 1)
        tolerance, label_tolerances = comparison.compute_tolerances(config.tolerance, config.level, tolerance_progress)
        rows = [replace(row, tolerance=value) for row, value in zip(rows, label_tolerances, strict=True)]
        if tolerance.distance is None:
            message = f"The Tanimoto does not reach {config.level:g} at any tolerance that was searched."
            findings.append(
                Finding(FindingCode.OVERLAP_LEVEL_NOT_REACHED, Verdict.OK, message, {"level": config.level})
            )
    maps = _build_map_rows(aligned, sums)
    scores = OverlapScores(
        tanimoto=tanimoto,
        dice=convert_tanimoto_to_dice(tanimoto),
        standard_error=_convert_nan_to_none(standard_error),
        weighting=config.weighting,
        labels=tuple(rows),
        absent=aligned.absent_labels,
        maps=maps,
        fuzzy=is_fuzzy,
        spacing=tuple(aligned.grid.spacing[::-1].tolist()),
        tolerance=tolerance,
        findings=(*findings, *_report_outliers(maps)),
    )
    return scores, comparison


def _add_background(aligned: AlignedLabelMaps, array_store: ArrayStore, progress: Progress) -> AlignedLabelMaps:
    """Insert label 0, the complement of all other labels within the mask, unless it is empty in all maps."""
    shape, backgrounds = aligned.grid.shape, []
    for map_index, map_regions in enumerate(zip(*aligned.regions, strict=True)):
        progress(map_index / len(aligned.map_names), "Finding the background")
        memberships = 1 - decode_dense(merge_regions(map_regions, shape), shape)
        if aligned.mask is not None:
            memberships *= aligned.mask
        backgrounds.append(encode_region(memberships).move_to_store(array_store))
    if not any(region.volume for region in backgrounds):
        return aligned
    return replace(
        aligned,
        labels=(0, *aligned.labels),
        label_names=(BACKGROUND_NAME, *aligned.label_names),
        regions=[backgrounds, *aligned.regions],
    )


def _sum_gradients(
    aligned: AlignedLabelMaps, gradient_magnitudes: Iterable[np.ndarray] | None, progress: Progress
) -> np.ndarray:
    """Sum the gradient magnitude over each region, shape (label_count, map_count)."""
    map_count, columns = len(aligned.map_names), []
    gradients: Iterable[np.ndarray | None] = [None] * map_count if gradient_magnitudes is None else gradient_magnitudes
    for map_index, gradient_magnitude in enumerate(gradients):
        progress(map_index / map_count, "Measuring the complexity of the labels")
        sum_gradient = partial(sum_gradient_in_region, grid=aligned.grid, gradient_magnitude=gradient_magnitude)
        columns.append(map_in_threads(sum_gradient, [row[map_index] for row in aligned.regions]))
    if not np.any(columns):
        raise InputError(
            "`images` are constant, or have no data, inside every label. Check them, or choose another `weighting`."
        )
    return np.array(columns).T


def _build_label_rows(aligned: AlignedLabelMaps, sums: OverlapSums, standard_errors: np.ndarray) -> list[LabelOverlap]:
    tanimotos = np.minimum(sums.intersections / sums.unions, 1).tolist()
    denominators = sums.weights * sums.unions
    weights, volumes = denominators / denominators.sum(), sums.volumes * aligned.grid.spacing.prod()
    rows = []
    for index, regions in enumerate(aligned.regions):
        centroids, centroid_distance = compute_centroids(regions, aligned.grid)
        row = LabelOverlap(
            label=aligned.labels[index],
            name=aligned.label_names[index],
            tanimoto=tanimotos[index],
            dice=convert_tanimoto_to_dice(tanimotos[index]),
            standard_error=_convert_nan_to_none(float(standard_errors[index])),
            weight=float(weights[index]),
            volumes=tuple(volumes[index].tolist()),
            centroids=centroids,
            centroid_distance=centroid_distance,
        )
        rows.append(row)
    return rows


def _build_map_rows(aligned: AlignedLabelMaps, sums: OverlapSums) -> tuple[MapAgreement, ...]:
    agreement = sums.compute_map_agreement()
    outlier_indices = find_outlier_indices(agreement)
    return tuple(
        MapAgreement(name, float(agreement[index]), index in outlier_indices, aligned.missing_voxel_counts[index])
        for index, name in enumerate(aligned.map_names)
    )


def _report_outliers(maps: Sequence[MapAgreement]) -> list[Finding]:
    outlier_names = [row.name for row in maps if row.outlier]
    if not outlier_names:
        return []
    message = f"Outliers: {', '.join(outlier_names)}. They agree far less with the other maps than those do."
    return [Finding(FindingCode.OUTLIER_LABEL_MAP, Verdict.CHECK, message, {"map_count": len(outlier_names)})]


def _convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else value
