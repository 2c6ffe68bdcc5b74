"""``fuse_labels``: the consensus of several label maps of one image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from ..assessment.fusion_rules import check_agreement, check_empty_labels, check_layers, check_staple
from ..assessment.overlap_scorer import OverlapConfig, score_overlap
from ..core.array_store import ArrayStore
from ..core.progress import Progress, ProgressCallback
from ..files.image_files import ImageSource
from ..labels.label_map import Label
from ..labels.label_volumes import measure_consensus_volumes
from ..labels.probability_maps import average_label_maps
from ..labels.staple import estimate_staple
from ..results.label_fusion import METHOD_NAMES, LabelFusion
from .label_inputs import (
    ColourTables,
    FullScale,
    LabelConfig,
    LabelMappingOption,
    LabelSource,
    TransformSources,
    ValueKind,
    load_aligned_maps,
)
from .options import Option, validate_options


@validate_options
def fuse_labels(
    label_maps: Sequence[LabelSource],
    method: Annotated[str, Option(choices=tuple(METHOD_NAMES))] = "vote",
    *,
    transforms: TransformSources | None = None,
    reference: ImageSource | None = None,
    labels: Sequence[Label] | None = None,
    label_mapping: LabelMappingOption | None = None,
    colour_table: ColourTables | None = None,
    kind: ValueKind = "auto",
    full_scale: FullScale | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> LabelFusion:
    """Fuse two or more label maps of one image, such as several readers' outlines, into a consensus.

    Parameters
    ----------
    label_maps : sequence of images, arrays or paths
        Label maps, probability maps or segmentations, 2D or 3D, on any grids.
    method : str
        A majority vote, or STAPLE, which weights each map by its estimated performance.
    transforms : sequence of SimpleITK.Transform or paths, optional
        From points of the common space to points of each map, or of each but the first; ``none`` is the identity.
        In Python, the identity is ``None``.
    reference : image or path, optional
        The grid of the result; by default the finest grid of the maps, extended to contain them all.
    labels : sequence of int or str, optional
        The label values or names to fuse; by default all.
    label_mapping : dict or sequence, optional
        The labels to fuse, whatever their values or names, as in ``GTV=GTV_Mass=3``. See `overlap`.
    colour_table : path, dict or sequence of them, optional
        Names for label values: one table, or one for each map.
    kind : str
        Whether the values are labels or probabilities.
    full_scale : float, optional
        The stored value that means a probability of 1.
    first_label : int, optional
        The label value of the first channel of probability maps; 0 makes it the background.
    names : sequence of str, optional
        Display names of the maps; by default their file names.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` cancels.

    Returns
    -------
    LabelFusion
        The consensus ``labels``, each label's probability and volume, and each map's agreement.

    Examples
    --------
    >>> import numpy as np
    >>> import SimpleITK as sitk
    >>> maps = [np.array([[0, 1, 1, 2]]), np.array([[0, 1, 2, 2]]), np.array([[1, 1, 2, 2]])]
    >>> sitk.GetArrayFromImage(regsure.fuse_labels(maps).labels).tolist()
    [[0, 1, 2, 2]]
    """
    progress_range = Progress(progress)
    config = LabelConfig(
        labels=labels,
        label_mapping=label_mapping,
        colour_table=colour_table,
        kind=kind,
        full_scale=full_scale,
        first_label=first_label,
    )
    with ArrayStore() as array_store:
        aligned = load_aligned_maps(
            label_maps,
            config,
            names=names,
            transforms=transforms,
            reference=reference,
            array_store=array_store,
            progress=progress_range.create_subrange(0, 0.4),
        )
        scores, _ = score_overlap(
            aligned,
            OverlapConfig(weighting="volume"),
            array_store=array_store,
            progress=progress_range.create_subrange(0.4, 0.5),
        )
        findings = [*scores.findings, *check_agreement(scores.dice)]
        staple = None
        if method == "staple":
            staple = estimate_staple(aligned, progress_range.create_subrange(0.5, 0.9))
            findings += check_staple(len(aligned.map_names), staple.converged)
        probabilities = average_label_maps(aligned) if staple is None else staple.probabilities
    progress_range(0.9, "Selecting the most probable labels")
    volumes = measure_consensus_volumes(probabilities, aligned)
    progress_range(1, "Fused the labels")
    return LabelFusion(
        probabilities=probabilities,
        volumes=volumes,
        dice=scores.dice,
        method=method,
        maps=scores.maps,
        sensitivity=None if staple is None else staple.sensitivities,
        specificity=None if staple is None else staple.specificities,
        findings=(*findings, *check_empty_labels(volumes), *check_layers(probabilities)),
    )
