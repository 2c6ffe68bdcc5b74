"""``segment_from_atlases``: registration of labelled atlases to an image, and fusion of their labels."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..assessment import fusion_rules
from ..assessment.overlap_scorer import OverlapConfig, score_overlap
from ..assessment.overlap_scores import OverlapScores
from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..core.verdict import Finding, Verdict, combine_verdicts
from ..files.image_files import ImageSource, read_image
from ..files.names import build_display_names
from ..images.grid import Grid
from ..images.volume import Volume
from ..labels.alignment import collect_aligned_maps, select_regions
from ..labels.correspondence import LabelCorrespondence
from ..labels.intensity_refinement import refine_by_intensity
from ..labels.label_map import AlignedLabelMaps, Label, LabelMap
from ..labels.label_resampling import compute_source_indices, resample_label_map
from ..labels.label_volumes import measure_segmented_volumes
from ..labels.local_fusion import WarpedAtlas, fuse_by_local_match
from ..labels.run_length import RunLengthRegion, compute_centroid, compute_union
from ..results.atlas_segmentation import AtlasContribution, AtlasSegmentation
from .elastic_registration import register_elastic
from .inputs import list_sources, load_volume, reduce_dimension
from .label_inputs import (
    MAX_MAP_COUNT,
    ColourTables,
    FullScale,
    LabelConfig,
    LabelMappingOption,
    LabelSource,
    ValueKind,
    load_matched_maps,
    validate_dimension,
)
from .options import Option, validate_options
from .shared_options import Smoothness

logger = logging.getLogger(__name__)


@validate_options
def segment_from_atlases(
    image: ImageSource,
    atlas_images: Annotated[Sequence[ImageSource], Option(positional=False)],
    atlas_labels: Annotated[Sequence[LabelSource], Option(positional=False)],
    *,
    mask: ImageSource | None = None,
    smoothness: Smoothness = 1.0,
    labels: Sequence[Label] | None = None,
    label_mapping: LabelMappingOption | None = None,
    colour_table: ColourTables | None = None,
    kind: ValueKind = "auto",
    full_scale: FullScale | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> AtlasSegmentation:
    """Segment an image by registering labelled atlases to it and fusing their labels.

    Each atlas is registered with `register_elastic`, and its labels are resampled as fuzzy memberships. Its vote at a
    voxel is weighted by how well it matches the image there, and by its registration's error radius. Atlases whose
    registration failed are left out.

    Parameters
    ----------
    image : image, array or path
        The 2D or 3D image to segment.
    atlas_images : sequence of images, arrays or paths
        Images of the same anatomy in other subjects or at other times, on any grids and of any contrast.
    atlas_labels : sequence of images, arrays or paths
        The label map or segmentation of each atlas, in the same order.
    mask : image, array or path, optional
        Register the atlases only where this mask of ``image`` is non-zero.
    smoothness : float
        The weight of the registrations' regularisation; a larger one gives smoother fields.
    labels : sequence of int or str, optional
        The label values or names to segment; by default all.
    label_mapping : dict or sequence, optional
        The labels that correspond between atlases, whatever their values or names, as in ``liver=Liver_1=6``.
        See `overlap`.
    colour_table : path, dict or sequence of them, optional
        Names for label values: one table, or one for each atlas.
    kind : str
        Whether the values of ``atlas_labels`` are labels or probabilities.
    full_scale : float, optional
        The stored value that means a probability of 1.
    first_label : int, optional
        The label value of the first channel of probability maps; 0 makes it the background.
    names : sequence of str, optional
        Display names of the atlases; by default the file names of their images.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` cancels.

    Returns
    -------
    AtlasSegmentation
        The ``labels`` on the grid of ``image``, each label's probability and volume with a range, and a verdict.

    Examples
    --------
    >>> import SimpleITK as sitk
    >>> atlas = sitk.ReadImage("moving.nii.gz")
    >>> result = regsure.segment_from_atlases("fixed.nii.gz", [atlas], [sitk.OtsuThreshold(atlas, 0, 1)])
    >>> result.labels.GetSize() == sitk.ReadImage("fixed.nii.gz").GetSize()
    True
    """
    progress_range = Progress(progress)
    image_sources, label_sources = list_sources(atlas_images), list_sources(atlas_labels)
    if len(image_sources) != len(label_sources) or not 1 <= len(image_sources) <= MAX_MAP_COUNT:
        raise InputError(
            f"There are {len(image_sources)} `atlas_images` and {len(label_sources)} `atlas_labels`. Give 1 to "
            f"{MAX_MAP_COUNT} atlases, each with an image and a label map, in the same order."
        )
    atlas_names = build_display_names(image_sources, names)
    config = LabelConfig(
        labels=labels,
        label_mapping=label_mapping,
        colour_table=colour_table,
        kind=kind,
        full_scale=full_scale,
        first_label=first_label,
    )
    with ArrayStore() as array_store:
        label_maps, correspondences, findings = load_matched_maps(
            label_sources, atlas_names, config, array_store, progress_range.create_subrange(0, 0.05)
        )
        target_image = _read_in_dimension(image, "image to segment", label_maps[0])
        target = load_volume(target_image, "image to segment", mask)
        registrar = _AtlasRegistrar(target_image, target, mask, smoothness, correspondences, array_store)
        atlases = registrar.register_atlases(image_sources, label_sources, label_maps, progress_range)
        candidate_indices = _list_candidates(atlases)
        aligned, scores = registrar.compare_atlases([atlases[index] for index in candidate_indices])
        agreements = {} if scores is None else dict(zip(candidate_indices, scores.maps, strict=True))
        used_indices = [index for index in candidate_indices if not (agreements and agreements[index].outlier)]
        used_atlases = [atlases[index] for index in used_indices]
        if used_indices != candidate_indices:
            aligned, scores = registrar.compare_atlases(used_atlases)
        probabilities, weights = fuse_by_local_match(
            aligned, [atlas.image for atlas in used_atlases], target, progress_range.create_subrange(0.85, 0.95)
        )
    progress_range(0.95, "Refining the labels")
    probabilities = refine_by_intensity(probabilities, target)
    volumes = measure_segmented_volumes(probabilities, aligned)
    weight_by_index = dict(zip(used_indices, weights.tolist(), strict=True))
    contributions = tuple(
        AtlasContribution(
            name=atlas.label_map.name,
            findings=atlas.findings,
            used=index in weight_by_index,
            weight=weight_by_index.get(index, 0.0),
            agreement=agreements[index].tanimoto if index in agreements else None,
        )
        for index, atlas in enumerate(atlases)
    )
    verdicts, is_used = [atlas.verdict for atlas in contributions], [atlas.used for atlas in contributions]
    findings += [*fusion_rules.check_atlases(atlas_names, verdicts, is_used), *aligned.findings]
    if scores is not None:
        findings += fusion_rules.check_agreement(scores.dice)
    findings += fusion_rules.check_empty_labels(volumes)
    findings += [*fusion_rules.check_layers(probabilities), *fusion_rules.check_truncated_labels(probabilities)]
    progress_range(1, "Segmented")
    return AtlasSegmentation(
        probabilities=probabilities,
        volumes=volumes,
        dice=None if scores is None else scores.dice,
        atlases=contributions,
        image=target_image,
        findings=tuple(findings),
    )


@dataclass(frozen=True, eq=False)
class _RegisteredAtlas:
    """An atlas's original label map; its image and regions on the target's grid; and its registration's findings."""

    label_map: LabelMap
    image: WarpedAtlas
    regions: list[RunLengthRegion]
    findings: tuple[Finding, ...]


@dataclass(frozen=True, eq=False)
class _AtlasRegistrar:
    """Registers atlases to one target image, and compares their labels there."""

    target_image: sitk.Image
    target: Volume
    mask: ImageSource | None
    smoothness: float
    correspondences: Sequence[LabelCorrespondence]
    array_store: ArrayStore

    def register_atlases(
        self,
        image_sources: Sequence[ImageSource],
        label_sources: Sequence[LabelSource],
        label_maps: Sequence[LabelMap],
        progress: Progress,
    ) -> list[_RegisteredAtlas]:
        """Register each atlas. Small images are processed side by side."""
        selected_maps = [select_regions(item, index, self.correspondences) for index, item in enumerate(label_maps)]
        regions_by_map = [list(label_map.regions.values()) for label_map in selected_maps]
        # It raises InputError if no map has a selected label, before any registration starts.
        collect_aligned_maps(label_maps, self.correspondences, regions_by_map, self.target.grid)
        has_geometry = [not isinstance(source, np.ndarray) for source in label_sources]
        runner = TaskRunner(use_threads=self.target.grid.size <= MAX_SMALL_IMAGE_VOXEL_COUNT)
        arguments = zip(image_sources, selected_maps, has_geometry, strict=True)
        task_progress, step = progress.create_subrange(0.05, 0.85), "Registering the atlases"
        return list(runner.run_tasks(self._register_atlas, arguments, len(label_maps), task_progress, step))

    def compare_atlases(self, atlases: Sequence[_RegisteredAtlas]) -> tuple[AlignedLabelMaps, OverlapScores | None]:
        """Collect the registered labels of ``atlases`` and, if there are several, score their overlap."""
        aligned = collect_aligned_maps(
            [atlas.label_map for atlas in atlases],
            self.correspondences,
            [atlas.regions for atlas in atlases],
            self.target.grid,
        )
        if len(atlases) < 2:
            return aligned, None
        config = OverlapConfig(weighting="volume")
        return aligned, score_overlap(aligned, config, array_store=self.array_store, progress=Progress())[0]

    def _register_atlas(
        self, image_source: ImageSource, label_map: LabelMap, has_geometry: bool, progress: Progress
    ) -> _RegisteredAtlas:
        name = f"image of the atlas {label_map.name}"
        atlas_image = _read_in_dimension(image_source, name, label_map)
        volume = load_volume(atlas_image, name)
        if not has_geometry and label_map.grid.shape == volume.grid.shape:
            label_map = replace(label_map, grid=volume.grid)
        _validate_labels_in_image(label_map, volume.grid)
        result = register_elastic(
            self.target_image, atlas_image, fixed_mask=self.mask, smoothness=self.smoothness, progress=progress
        )
        logger.info("Registered the atlas %s: %s", label_map.name, result.verdict)
        source_indices = compute_source_indices(result.transform, volume.grid, self.target.grid)
        warped_image = WarpedAtlas.from_volume(volume, source_indices, result.error_map(coarse=True), self.array_store)
        del source_indices
        regions = resample_label_map(label_map, result.transform, self.target.grid, self.array_store).regions
        return _RegisteredAtlas(label_map, warped_image, list(regions.values()), result.findings)


def _list_candidates(atlases: Sequence[_RegisteredAtlas]) -> list[int]:
    """List the atlases whose registration did not fail or, if all failed, all, so that the result can be inspected."""
    indices = [index for index, atlas in enumerate(atlases) if combine_verdicts(atlas.findings) != Verdict.FAILED]
    return indices or list(range(len(atlases)))


def _read_in_dimension(source: ImageSource, name: str, label_map: LabelMap) -> sitk.Image:
    """Read a scalar image, which must have the dimension of ``label_map``."""
    image = reduce_dimension(read_image(source, name), label_map.grid.dimension, name)
    validate_dimension(image.GetDimension(), name, label_map.grid.dimension, f"the label map of {label_map.name}")
    return image


def _validate_labels_in_image(label_map: LabelMap, image_grid: Grid) -> None:
    foreground = compute_union(list(label_map.regions.values()))
    if not foreground.volume:
        return
    centroid = label_map.grid.compute_points(compute_centroid(foreground, label_map.grid.shape)[:, None])
    if not image_grid.contains(image_grid.compute_indices(centroid)).all():
        raise InputError(
            f"The labels of the atlas {label_map.name} lie outside its image. Check that `atlas_images` and "
            "`atlas_labels` are in the same order, and check their origins."
        )
