"""``overlap``: the generalised overlap of two or more label maps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..assessment.overlap_scorer import DEFAULT_OVERLAP_LEVEL, OverlapConfig, score_overlap
from ..assessment.weighting import WEIGHTINGS, compute_gradient_magnitude
from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..files.image_files import ImageSource, read_image
from ..images.resampling import resample_image
from ..images.volume import prepare_volume
from ..labels.label_map import AlignedLabelMaps, Label
from ..labels.probability_maps import LabelProbabilities, average_label_maps
from ..results.overlap import Overlap
from .label_inputs import (
    ColourTables,
    FullScale,
    LabelConfig,
    LabelMappingOption,
    LabelSource,
    LazyTransforms,
    TransformSources,
    ValueKind,
    load_aligned_maps,
    validate_dimension,
)
from .options import Option, validate_options


@validate_options
def overlap(
    label_maps: Sequence[LabelSource],
    weighting: Annotated[str, Option(choices=WEIGHTINGS)] = "equal",
    *,
    transforms: TransformSources | None = None,
    reference: ImageSource | None = None,
    mask: Annotated[LabelSource, Option(many=False)] | None = None,
    labels: Sequence[Label] | None = None,
    label_mapping: LabelMappingOption | None = None,
    include_background: bool = False,
    images: Sequence[ImageSource] | ImageSource | None = None,
    distances: bool = False,
    tolerance: Annotated[float, Option(minimum=0)] | None = None,
    level: Annotated[float, Option(minimum=0.01, maximum=1)] = DEFAULT_OVERLAP_LEVEL,
    pairwise: Annotated[bool, Option(on_command_line=False)] = False,
    disagreement: Annotated[bool, Option(on_command_line=False)] = False,
    colour_table: ColourTables | None = None,
    kind: ValueKind = "auto",
    full_scale: FullScale | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> Overlap:
    """Score two or more label maps, probability maps or segmentations against each other.

    The Tanimoto and Dice coefficients are computed for each label, and accumulated over labels and pairs of maps
    (Crum, Camara and Hill 2006).

    Parameters
    ----------
    label_maps : sequence of images, arrays or paths
        The maps, 2D or 3D, on any grids: a file for each, or a directory with a file for each label.
        With ``label_mapping``, one map is enough.
    weighting : str
        How labels are accumulated.
    transforms : sequence of SimpleITK.Transform or paths, optional
        From points of the common space to points of each map, or of each but the first; ``none`` is the identity.
        In Python, the identity is ``None``.
    reference : image or path, optional
        The grid to score on; by default the finest grid of the maps, extended to contain them all.
    mask : image, array or path, optional
        Score only the voxels inside this mask. It may be on any grid.
    labels : sequence of int or str, optional
        The label values or names to score; by default all.
    label_mapping : dict or sequence, optional
        The labels to compare, whatever their values or names, as in ``GTV=GTV_Mass`` or ``1,2=7``.
        In Python also ``{"GTV": "GTV_Mass"}``, or rows with an entry for each map: ``[([1, 2], 7)]``.
        Several labels in one entry are merged. Labels that are not mapped are left out.
    include_background : bool
        Score the voxels outside all labels as label 0.
    images : image or sequence of images, optional
        Intensities for the complexity weighting: one image for each map, or one in the common space.
    distances : bool
        For two maps, add the Hausdorff distance, HD95 and the mean surface distance.
    tolerance : float, optional
        Add the overlap within this distance in mm, its curve, and the overlap distance.
    level : float
        The Tanimoto that the overlap distance must reach.
    pairwise, disagreement : bool
        Compute this member of the result now, with progress, instead of on first use.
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
    Overlap

    Examples
    --------
    >>> import numpy as np
    >>> first, second = np.zeros((2, 10, 10), np.uint8)
    >>> first[2:8, 2:6], second[2:8, 4:8] = 1, 7
    >>> row = regsure.overlap([first, second], label_mapping={1: 7}).labels[0]
    >>> round(row.dice, 3), row.volumes, row.centroid_distance
    (0.5, (24.0, 24.0), 2.0)
    """
    progress_range = Progress(progress)
    label_config = LabelConfig(
        labels=labels,
        label_mapping=label_mapping,
        colour_table=colour_table,
        kind=kind,
        full_scale=full_scale,
        first_label=first_label,
    )
    config = OverlapConfig(
        weighting=weighting,
        include_background=include_background,
        distances=distances,
        tolerance=tolerance,
        level=level,
    )
    array_store = ArrayStore()  # It closes when the result, which may read regions from it, is deleted.
    aligned = load_aligned_maps(
        label_maps,
        label_config,
        names=names,
        transforms=transforms,
        reference=reference,
        mask=mask,
        array_store=array_store,
        progress=progress_range.create_subrange(0, 0.55),
    )
    if distances and len(aligned.map_names) > 2:
        raise InputError(
            f"`distances` is for two maps, and there are {len(aligned.map_names)}. For a group, give `tolerance`."
        )
    scores, comparison = score_overlap(
        aligned,
        config,
        gradient_magnitudes=None if images is None else _load_gradient_magnitudes(images, aligned, transforms),
        array_store=array_store,
        progress=progress_range.create_subrange(0.55, 0.85),
    )
    if pairwise:
        comparison.get_pairwise_matrix(progress_range.create_subrange(0.85, 0.92))
    if disagreement:
        comparison.get_disagreement(progress_range.create_subrange(0.92, 1))
    progress_range(1, "Measured the overlap")
    return Overlap(**vars(scores), comparison=comparison)


def compute_overlap_with_atlas(
    label_maps: Sequence[LabelSource],
    transforms: TransformSources,
    reference: ImageSource,
    names: Sequence[str],
    included: Sequence[bool],
    progress: Progress,
) -> tuple[Overlap, LabelProbabilities]:
    """Score a group's label maps in its template space, and average the ``included`` ones into a probabilistic atlas.

    The other parameters are those of `overlap`. The overlap has no pairwise matrix and no disagreement map.
    """
    with ArrayStore() as array_store:
        aligned = load_aligned_maps(
            label_maps,
            LabelConfig(),
            names=names,
            transforms=transforms,
            reference=reference,
            array_store=array_store,
            progress=progress.create_subrange(0, 0.7),
        )
        scores, _ = score_overlap(
            aligned, OverlapConfig(), array_store=array_store, progress=progress.create_subrange(0.7, 1)
        )
        return Overlap(**vars(scores)), average_label_maps(aligned, np.flatnonzero(included).tolist())


def _load_gradient_magnitudes(
    images: Sequence[ImageSource] | ImageSource, aligned: AlignedLabelMaps, transforms: TransformSources | None
) -> Iterator[np.ndarray]:
    """Yield, for each map, the gradient magnitude of its image on the common grid."""
    sources = list(images) if isinstance(images, Sequence) and not isinstance(images, str) else [images]
    grid, map_names = aligned.grid, aligned.map_names
    if len(sources) not in (1, len(map_names)):
        raise InputError(f"There are {len(sources)} images for {len(map_names)} label maps. Give one, or one for each.")
    lazy_transforms = LazyTransforms(transforms if len(sources) > 1 else None, map_names, grid.dimension)
    for index, map_name in enumerate(map_names):
        if index < len(sources):
            name = f"image of {map_name}"
            volume = prepare_volume(read_image(sources[index], name), name)
            validate_dimension(volume.grid.dimension, name, grid.dimension)
            transform = lazy_transforms[index] or sitk.Transform(grid.dimension, sitk.sitkIdentity)
            image = volume.grid.create_image(compute_gradient_magnitude(volume.values, volume.grid.spacing))
            gradient_magnitude = sitk.GetArrayFromImage(resample_image(image, grid, transform))
        yield gradient_magnitude
