"""``register_group``: an unbiased template or a mosaic, and every image's transform to it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np

from ..confidence.linear_fit import LinearFit
from ..core.array_store import ArrayStore
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..core.verdict import FindingCode
from ..files.paths import PathLike
from ..files.point_files import PointSource, read_points
from ..group.elastic_model import TemplateConfig
from ..group.image_summary import ImageSummary
from ..group.joint_problem import GROUP_METRICS
from ..group.pipeline import GroupConfig, GroupSolution, solve_group
from ..metrics.features import FEATURE_EXTRACTORS
from ..results.group import GroupResult
from ..results.group_member import Member
from ..results.linear import LinearEstimate
from ..results.overlap import Overlap
from ..results.pair import PairOutputConfig
from ..results.transform_estimate import DEFAULT_LEVEL
from ..version import __version__
from .group_inputs import GroupInputs, ImageSources, MemberInput, resolve_group_inputs, summarise_members
from .options import Option, reject_unused_options, validate_options
from .shared_options import ConfidenceLevel, Interpolation, Method, Smoothness

MODELS = ("elastic", "rigid", "affine")
# The linear models solve one dense system, here of 3,000 unknowns. The deformable limit bounds the checkpoint.
MAX_IMAGE_COUNTS = {"elastic": 2000, "rigid": 500, "affine": 250}
CHECKPOINT_FILE = "group.checkpoint"


@validate_options
def register_group(
    images: ImageSources,
    model: Annotated[str, Option(choices=MODELS)] = "elastic",
    *,
    labels: ImageSources | None = None,
    masks: ImageSources | None = None,
    names: Sequence[str] | None = None,
    metric: Annotated[str, Option(choices=("auto", *GROUP_METRICS))] | None = None,
    method: Method = "esm",
    data_term: Annotated[str, Option(choices=FEATURE_EXTRACTORS)] | None = None,
    smoothness: Smoothness = 1.0,
    rounds: Annotated[int, Option(minimum=1, maximum=20)] = 2,
    quality: bool = False,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    aligned: bool = False,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    executor: Executor | None = None,
    at_once: Annotated[int, Option(minimum=1)] | None = None,
    checkpoint: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> GroupResult:
    """Register a group of images to one another, giving an unbiased template or a mosaic.

    No image is the reference, and the order of the images does not change the result.

    Parameters
    ----------
    images : sequence of images, or path
        Two or more 2D or 3D images, a directory of them, or a CSV list.
    model : str
        The kind of transform. ``rigid`` and ``affine`` give parameter intervals, and join partly overlapping images.
    labels : sequence of images, or path, optional
        A label map for each image, or a directory of them, for an atlas and overlap scores. They do not affect the
        registration.
    masks : sequence of images, or path, optional
        A mask for each image, or a directory of them; only non-zero voxels are compared. An entry may be ``None``.
    names : sequence of str, optional
        What the outputs call the images; by default their file names.
    metric : str, optional
        The similarity metric of the rigid and affine models; by default it is chosen from the images.
    method : str
        The kind of second-order step of the rigid and affine models.
    data_term : str, optional
        The features that the elastic model compares; by default they are chosen from the images.
    smoothness : float
        The weight of the elastic model's regularisation; a larger one gives smoother fields.
    rounds : int
        The number of template updates at each pyramid level of the elastic model.
    quality : bool
        Also score the result without labels, by `model_quality`.
    targets : points or path, optional
        Template points at which to report each image's error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported intervals and radii.
    aligned : bool
        Also save each image resampled to the template's grid.
    interpolation : str, optional
        How the aligned images are resampled; by default ``nearest`` for a label map and otherwise ``linear``.
    transform_only : bool
        Save no image volumes.
    executor : concurrent.futures.Executor, optional
        Where the tasks for single images run; by default on threads.
    at_once : int, optional
        The number of tasks that are submitted to ``executor`` at a time.
    checkpoint : path, optional
        A directory for finished tasks. A later call with the same images and options resumes from it.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    GroupResult
        The template, and for each image the transform from template points to its points, with its error.

    Examples
    --------
    >>> group = regsure.register_group(["fixed.nii.gz", "moving.nii.gz"], "rigid")
    >>> group.names, len(group.estimates)
    (('fixed', 'moving'), 2)
    """
    metric = None if metric == "auto" else metric
    if model == "elastic":
        reject_unused_options(register_group, "with the elastic model", metric=metric, method=method)
    else:
        condition = f"with the {model} model"
        reject_unused_options(register_group, condition, data_term=data_term, smoothness=smoothness, rounds=rounds)
    if transform_only:
        reject_unused_options(register_group, "with `transform_only`", aligned=aligned)
    template_config = TemplateConfig(data_term=data_term, smoothness=smoothness, round_count=rounds)
    config = GroupConfig(model=model, metric=metric, method=method, template=template_config)
    inputs, progress_range = resolve_group_inputs(images, labels, masks, names), Progress(progress)
    if len(inputs.members) > MAX_IMAGE_COUNTS[model]:
        raise InputError(
            f"There are {len(inputs.members)} images, and the limit of the {model} model is {MAX_IMAGE_COUNTS[model]}. "
            "Build the template from a sample, and add the rest with extend-group (in Python, extend_group)."
        )
    runner = TaskRunner(executor, at_once or TaskRunner.max_pending_count)
    members, summaries = summarise_members(inputs.members, runner, progress_range.create_subrange(0, 0.04))
    runner = replace(runner, use_threads=all(summary.grid.size <= MAX_SMALL_IMAGE_VOXEL_COUNT for summary in summaries))
    points = None if targets is None else read_points(targets, "targets", summaries[0].grid.dimension)
    overlap_before = _score_initial_overlap(inputs, summaries, progress_range.create_subrange(0.04, 0.06))
    scoring_start = 0.8 if inputs.labels is not None or quality else 1.0
    solution = _solve_in_content_order(
        summaries, config, runner, checkpoint, progress_range.create_subrange(0.06, scoring_start)
    )
    grid = solution.grid
    result = GroupResult(
        model=model,
        grid=grid,
        template_images=tuple(map(grid.create_image, (solution.mean, solution.variance, solution.coverage))),
        members=tuple(
            _build_member(member, summary, solution, index, model)
            for index, (member, summary) in enumerate(zip(members, summaries, strict=True))
        ),
        overlap_before=overlap_before,
        saves_aligned=aligned,
        output_config=PairOutputConfig(
            level=level, targets=points, interpolation=interpolation, transform_only=transform_only
        ),
        input_paths=inputs.list_paths(),
    )
    result = _add_scores(result, inputs, quality, progress_range.create_subrange(scoring_start, 1))
    progress_range(1, "Registered")
    return result


def _solve_in_content_order(
    summaries: Sequence[ImageSummary],
    config: GroupConfig,
    runner: TaskRunner,
    checkpoint_directory: PathLike | None,
    progress: Progress,
) -> GroupSolution:
    """Process the members in the order of their hashes, so that the order of the input cannot affect the result."""
    order = sorted(range(len(summaries)), key=lambda index: summaries[index].digest)
    ordered = [summaries[index] for index in order]
    job_description = repr((__version__, config, [summary.digest for summary in ordered]))
    path = None if checkpoint_directory is None else Path(checkpoint_directory) / CHECKPOINT_FILE
    with ArrayStore(path, hashlib.sha256(job_description.encode()).hexdigest()) as checkpoint:
        solution = solve_group(ordered, config, runner, checkpoint, progress)
    input_order = np.argsort(order).tolist()
    return replace(
        solution,
        alignments=[solution.alignments[index] for index in input_order],
        estimates=[solution.estimates[index] for index in input_order],
    )


def _build_member(
    member: MemberInput, summary: ImageSummary, solution: GroupSolution, index: int, model: str
) -> Member:
    alignment, estimate = solution.alignments[index], solution.estimates[index]
    is_outlier = any(finding.code is FindingCode.OUTLIER_MEMBER for finding in alignment.findings)
    return Member(
        name=member.name,
        findings=estimate.findings if isinstance(estimate, LinearFit) else alignment.findings,
        agreement=alignment.edge_agreement,
        overlap=alignment.overlap_fraction,
        outlier=is_outlier or not alignment.in_template,
        in_template=alignment.in_template,
        missing=summary.missing_voxel_count,
        estimate_source=(
            LinearEstimate.from_fit(estimate, solution.grid, model) if isinstance(estimate, LinearFit) else estimate
        ),
        read_image=member.read_image,
    )


def _score_initial_overlap(
    inputs: GroupInputs, summaries: Sequence[ImageSummary], progress: Progress
) -> Overlap | None:
    """Score the label maps at their headers' poses. This runs first, so an unusable map is reported before the work."""
    if inputs.labels is None:
        return None
    from .label_overlap import overlap

    scores = overlap(inputs.labels, names=[member.name for member in inputs.members], progress=progress)
    label_dimension, image_dimension = len(scores.spacing), summaries[0].grid.dimension
    if label_dimension != image_dimension:
        raise InputError(
            f"The label maps are {label_dimension}D and the images {image_dimension}D. Give matching ones."
        )
    return replace(scores, comparison=None)


def _add_scores(result: GroupResult, inputs: GroupInputs, with_quality: bool, progress: Progress) -> GroupResult:
    """Add the atlas and the final overlap if there are label maps, and the model quality if it is requested."""
    if inputs.labels is not None:
        from .label_overlap import compute_overlap_with_atlas

        included = [member.in_template for member in result.members]
        overlap_after, atlas = compute_overlap_with_atlas(
            inputs.labels, result.transforms, result.template, result.names, included, progress.create_subrange(0, 0.5)
        )
        result = replace(result, overlap_after=overlap_after, atlas=atlas, atlas_map_count=sum(included))
    if with_quality:
        from .quality import model_quality

        quality_progress = progress.create_subrange(0.5, 1)
        scores = model_quality(
            result.images, result.transforms, result.template, names=result.names, progress=quality_progress
        )
        result = replace(result, quality=scores)
    return result
