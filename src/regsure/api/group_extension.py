"""``extend_group``: further images for an existing template."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..confidence.verdict_rules import collect_findings
from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.task_runner import TaskRunner
from ..core.verdict import Finding, Verdict, combine_verdicts
from ..elastic.deformation import Deformation
from ..files.paths import PathLike
from ..files.point_files import PointSource, read_points
from ..group.blending import RunningMean, WeightedImage, resample_weighted
from ..group.member_alignment import check_outlier
from ..group.stored_deformation import StoredDeformation, store_error_model
from ..images.grid import Grid
from ..labels.probability_maps import LabelProbabilities
from ..labels.run_length import decode_dense, encode_region
from ..results.estimate_source import EstimateSource
from ..results.group import GroupResult
from ..results.group_member import Member
from ..results.linear import LinearEstimate
from ..results.loading import load_result
from ..results.pair import PairOutputConfig
from ..results.transform_estimate import DEFAULT_LEVEL
from ..transforms.matrices import extract_matrix
from .elastic_registration import register_elastic
from .group_inputs import GroupInputs, ImageSources, MemberInput, resolve_group_inputs, summarise_members
from .linear_registration import register_affine, register_rigid
from .options import Option, reject_unused_options, validate_options
from .shared_options import ConfidenceLevel, Interpolation

MIN_TEMPLATE_COVERAGE = 0.05  # Summed weight of the members below which a template voxel has no data.


@validate_options
def extend_group(
    group: GroupResult | PathLike,
    images: ImageSources,
    *,
    labels: ImageSources | None = None,
    masks: ImageSources | None = None,
    names: Sequence[str] | None = None,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    aligned: bool = False,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    executor: Executor | None = None,
    at_once: Annotated[int, Option(minimum=1)] | None = None,
    progress: ProgressCallback | None = None,
) -> GroupResult:
    """Add images to an existing template, without registering its members again.

    Each image is registered to the template as a pair, with the group's model. The template keeps its grid and its
    coordinates, so the earlier transforms stay valid. Its mean, variance and coverage then include the new images.

    Parameters
    ----------
    group : GroupResult or path
        A group result, or the directory in which one was saved.
    images : sequence of images, or path
        One or more images, a directory of them, or a CSV list.
    labels : sequence of images, or path, optional
        A label map for each new image, or a directory of them, to add to the atlas.
    masks : sequence of images, or path, optional
        A mask for each new image, or a directory of them; only non-zero voxels are compared.
    names : sequence of str, optional
        What the outputs call the new images; by default their file names.
    targets : points or path, optional
        Template points at which to report each image's error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported intervals and radii.
    aligned : bool
        Also save each new image resampled to the template's grid, and any aligned images of ``group``.
    interpolation : str, optional
        How the aligned images are resampled; by default ``nearest`` for a label map and otherwise ``linear``.
    transform_only : bool
        Save no image volumes.
    executor : concurrent.futures.Executor, optional
        Where the registrations run; by default in this process.
    at_once : int, optional
        The number of tasks that are submitted to ``executor`` at a time.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    GroupResult
        The earlier members followed by the new ones. It has no overlap or quality scores, which need all inputs.

    Examples
    --------
    >>> directory = regsure.register_group(["fixed.nii.gz", "moving.nii.gz"], "rigid").save("template")
    >>> regsure.extend_group(directory, ["moving.nii.gz"], names=["follow-up"]).names
    ('fixed', 'moving', 'follow-up')
    """
    if transform_only:
        reject_unused_options(extend_group, "with `transform_only`", aligned=aligned)
    earlier = group if isinstance(group, GroupResult) else load_result(group, GroupResult)
    inputs = resolve_group_inputs(images, labels, masks, names, min_image_count=1, earlier_names=earlier.names)
    grid, progress_range = earlier.grid, Progress(progress)
    points = None if targets is None else read_points(targets, "targets", grid.dimension, grid)
    runner = TaskRunner(executor, at_once or TaskRunner.max_pending_count)
    new_inputs, summaries = summarise_members(
        inputs.members, runner, progress_range.create_subrange(0, 0.05), grid.dimension
    )
    if summaries[0].grid.dimension != grid.dimension:
        raise InputError("The new images are 2D and the template is 3D. Give images of the template's dimension.")
    mean, variance, coverage = map(sitk.GetArrayFromImage, (earlier.template, earlier.variance, earlier.coverage))
    template = grid.create_image(np.where(coverage < MIN_TEMPLATE_COVERAGE, np.nan, mean).astype(np.float32))
    register_member = partial(_register_member, earlier.model, template, WeightedImage(mean.copy(), coverage.copy()))
    running_mean, store = RunningMean.from_statistics(WeightedImage(mean, coverage), variance), ArrayStore()
    tasks, step = ((member_input,) for member_input in new_inputs), "Registering the new images"
    registrations = runner.run_tasks(
        register_member, tasks, len(new_inputs), progress_range.create_subrange(0.05, 0.9), step
    )
    new_members = []
    for member_input, registration in zip(new_inputs, registrations, strict=True):
        new_members.append(_build_member(member_input, registration, earlier, store))
        if new_members[-1].in_template:
            running_mean.add_image(registration.image)
    statistics = running_mean.mean.values, running_mean.compute_variance(), running_mean.mean.weight
    result = GroupResult(
        model=earlier.model,
        grid=grid,
        template_images=tuple(map(grid.create_image, statistics)),
        members=(*earlier.members, *new_members),
        atlas=earlier.atlas,
        atlas_map_count=earlier.atlas_map_count,
        saves_aligned=aligned,
        output_config=PairOutputConfig(
            level=level, targets=points, interpolation=interpolation, transform_only=transform_only
        ),
        input_paths=inputs.list_paths(),
    )
    result = _extend_atlas(result, inputs, progress_range.create_subrange(0.9, 1))
    progress_range(1, "Registered")
    return result


@dataclass(frozen=True, eq=False)
class _Registration:
    """One image's ``estimate``, its findings and scores, and the ``image`` in the template's grid and intensities."""

    estimate: LinearEstimate | tuple[Deformation, FieldErrorModel]
    findings: tuple[Finding, ...]
    agreement: float
    overlap: float
    missing_voxel_count: int
    image: WeightedImage


def _register_member(
    model: str, template: sitk.Image, mean: WeightedImage, member_input: MemberInput, progress: Progress
) -> _Registration:
    image, volume, grid = member_input.read_image(), member_input.load_volume(), Grid.from_image(template)
    estimate: LinearEstimate | tuple[Deformation, FieldErrorModel]
    if model == "elastic":
        result = register_elastic(template, image, moving_mask=member_input.mask, progress=progress)
        assert result.deformation is not None
        assert isinstance(result.error_model, FieldErrorModel)
        deformation, findings = result.deformation, result.findings
        estimate, scores = (deformation, result.error_model), (result.match.elastic, result.match.overlap)
        displacements = deformation.domain.to_physical_field(deformation.tapered_field)
        resampled = resample_weighted(volume, grid, deformation.matrix, displacements)
    else:
        register_pair = register_rigid if model == "rigid" else register_affine
        pair_result = register_pair(template, image, moving_mask=member_input.mask, progress=progress)
        estimate = LinearEstimate(**{field.name: getattr(pair_result, field.name) for field in fields(LinearEstimate)})
        findings, scores = estimate.findings, (estimate.diagnostics.edge_agreement, estimate.diagnostics.overlap)
        resampled = resample_weighted(volume, grid, extract_matrix(estimate.transform))
    rescaled = resampled.rescale(resampled.fit_intensity_scaling(mean))
    return _Registration(estimate, findings, *scores, int(volume.missing_voxel_count), rescaled)


def _build_member(
    member_input: MemberInput, registration: _Registration, earlier: GroupResult, store: ArrayStore
) -> Member:
    """Complete the findings by a comparison with the earlier members, and move a deformation to ``store``."""
    agreements = [member.agreement for member in earlier.members if member.in_template]
    outlier_finding = check_outlier(np.array([*agreements, registration.agreement]), len(agreements))
    findings, estimate = collect_findings([outlier_finding, *registration.findings]), registration.estimate
    in_template = combine_verdicts(findings) is not Verdict.FAILED
    source: EstimateSource
    if isinstance(estimate, LinearEstimate):
        source = replace(estimate, findings=findings)
    else:
        source = StoredDeformation.from_deformation(store, member_input.name, estimate[0])
        store_error_model(store, member_input.name, estimate[1])
    return Member(
        name=member_input.name,
        findings=findings,
        agreement=registration.agreement,
        overlap=registration.overlap,
        outlier=outlier_finding is not None or not in_template,
        in_template=in_template,
        missing=registration.missing_voxel_count,
        estimate_source=source,
        read_image=member_input.read_image,
    )


def _extend_atlas(result: GroupResult, inputs: GroupInputs, progress: Progress) -> GroupResult:
    """Average the label maps of the new members that are in the template into the atlas."""
    first_index = len(result.members) - len(inputs.members)
    included = [index for index, member in enumerate(result.members[first_index:]) if member.in_template]
    if inputs.labels is None or not included:
        return result
    from .label_overlap import compute_overlap_with_atlas

    indices = included * 2 if len(included) == 1 else included  # Two maps are the least, and have the same mean.
    _, new_atlas = compute_overlap_with_atlas(
        [inputs.labels[index] for index in indices],
        [result.transforms[first_index + index] for index in indices],
        result.template,
        [f"{inputs.members[index].name} ({position})" for position, index in enumerate(indices, 1)],
        [True] * len(indices),
        progress,
    )
    map_count = result.atlas_map_count + len(included)
    if result.atlas is not None:
        new_atlas = _mix_atlases(result.atlas, new_atlas, len(included) / map_count)
    return replace(result, atlas=new_atlas, atlas_map_count=map_count)


def _mix_atlases(earlier: LabelProbabilities, new: LabelProbabilities, new_weight: float) -> LabelProbabilities:
    """Return the weighted mean of two atlases. A label that one of them lacks has probability 0 there."""
    attributes = dict(zip(earlier.labels, zip(earlier.names, earlier.layers, strict=True), strict=True))
    for label, name, layer in zip(new.labels, new.names, new.layers, strict=True):
        attributes.setdefault(label, (name, layer))
    regions = []
    for label in attributes:
        probabilities = np.zeros(earlier.grid.shape, np.float32)
        for atlas, weight in ((earlier, 1 - new_weight), (new, new_weight)):
            if label in atlas.labels:
                probabilities += np.float32(weight) * decode_dense(
                    atlas.regions[atlas.labels.index(label)], atlas.grid.shape
                )
        regions.append(encode_region(np.minimum(probabilities, 1)))
    names, layers = zip(*attributes.values(), strict=True)
    return LabelProbabilities(earlier.grid, tuple(attributes), names, regions, layers)
