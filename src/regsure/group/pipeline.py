"""A groupwise registration with any model: from the members' summaries to their transforms and the template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..confidence.linear_fit import LinearFit
from ..confidence.verdict_rules import report_single_slices
from ..core.array_store import ArrayStore
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..elastic.deformation import Deformation
from ..images.grid import Grid
from ..linear.image_pair import LinearConfig
from .blending import RunningMean, WeightedImage, resample_weighted
from .elastic_model import TemplateConfig, register_elastic_group
from .image_summary import ImageSummary, MemberSource, ProjectedSource, find_plane_frames, summarise_images
from .linear_model import LinearMember, register_linear_group
from .member_alignment import MemberAlignment, add_outlier_findings
from .planar_embedding import PlanarEmbedding
from .stored_deformation import StoredDeformation
from .template_grid import build_template_grid

_REGISTRATION_FRACTION = 0.9  # Of the progress bar. The rest is for averaging the template.


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """The options of ``register_group`` that change its transforms. A checkpoint depends on them and on the images."""

    model: str
    metric: str | None
    method: str
    template: TemplateConfig


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupSolution:
    """The result of ``solve_group``.

    Attributes
    ----------
    grid : Grid
        The template's grid.
    mean, variance : ndarray
        Of the members' intensities on ``grid``, in the median of their units.
    coverage : ndarray
        The members' summed weight on ``grid``.
    alignments : list of MemberAlignment
    estimates : list of LinearFit or list of StoredDeformation
        Each member's transform with its error, by the model.
    """

    grid: Grid
    mean: np.ndarray
    variance: np.ndarray
    coverage: np.ndarray
    alignments: list[MemberAlignment]
    estimates: Sequence[LinearFit | StoredDeformation]


@dataclass(frozen=True, eq=False)
class _TemplateSpace:
    """The template's ``grid`` and the members' final ``alignments``, in physical space."""

    grid: Grid
    alignments: list[MemberAlignment]


def solve_group(
    summaries: Sequence[ImageSummary],
    config: GroupConfig,
    runner: TaskRunner,
    checkpoint: ArrayStore,
    progress: Progress,
) -> GroupSolution:
    """Register the members, in 2D if all are slices or thin slabs, and average them into the template."""
    working_summaries, embedding = summaries, None
    if (plane_frames := find_plane_frames(summaries)) is not None:
        embedding = PlanarEmbedding.from_frames(plane_frames, [summary.grid for summary in summaries])
        sources = [
            ProjectedSource(summary.source, frame) for summary, frame in zip(summaries, plane_frames, strict=True)
        ]
        working_summaries = summarise_images(sources, runner, progress.create_subrange(0, 0))
    registration_progress = progress.create_subrange(0, _REGISTRATION_FRACTION)
    estimates: Sequence[LinearFit | StoredDeformation]
    if config.model == "elastic":
        alignments, estimates = register_elastic_group(
            working_summaries, embedding, config.template, runner, checkpoint, registration_progress
        )
        space = _build_template_space(working_summaries, alignments, embedding)
    else:
        linear_config = LinearConfig(config.model, config.method)
        members = register_linear_group(
            working_summaries, linear_config, config.metric, runner, checkpoint, registration_progress
        )
        space = _build_template_space(working_summaries, [member.alignment for member in members], embedding)
        estimates = [_build_fit(member, index, space, embedding, config.model) for index, member in enumerate(members)]
    included = [index for index, alignment in enumerate(space.alignments) if alignment.in_template]

    def get_arguments(index: int) -> tuple[MemberSource, MemberAlignment, Deformation | None]:
        estimate = estimates[index]
        deformation = estimate.load_deformation() if isinstance(estimate, StoredDeformation) else None
        return summaries[index].source, space.alignments[index], deformation

    running_mean, resample_member = RunningMean(with_variance=True), partial(_resample_member, space.grid)
    averaging_progress = progress.create_subrange(_REGISTRATION_FRACTION, 1)
    tasks = map(get_arguments, included)
    for image in runner.run_tasks(resample_member, tasks, len(included), averaging_progress, "Averaging the template"):
        running_mean.add_image(image)
    included_summaries = [summaries[index] for index in included]
    gain, offset = _find_median_units(included_summaries, [space.alignments[index] for index in included])
    mean, coverage = running_mean.mean.values * gain + offset, running_mean.mean.weight
    mean[coverage == 0] = np.median([summary.intensity_offset for summary in included_summaries])
    return GroupSolution(
        grid=space.grid,
        mean=mean,
        variance=running_mean.compute_variance() * gain**2,
        coverage=coverage,
        alignments=space.alignments,
        estimates=estimates,
    )


def _build_fit(
    member: LinearMember, index: int, space: _TemplateSpace, embedding: PlanarEmbedding | None, model: str
) -> LinearFit:
    """Express the member at ``index`` in physical space."""
    error_model, findings = member.error_model, space.alignments[index].findings
    if embedding is not None:
        frames, is_single = (embedding.template_frame, embedding.member_frames[index]), embedding.slice_count == 1
        _, error_model = error_model.embed_in_3d(member.alignment.matrix, frames, space.grid, model, is_single)
        if is_single:
            findings = (*findings, report_single_slices())
    return LinearFit(space.alignments[index].matrix, error_model, findings, member.diagnostics)


def _build_template_space(
    summaries: Sequence[ImageSummary], alignments: Sequence[MemberAlignment], embedding: PlanarEmbedding | None
) -> _TemplateSpace:
    """Complete the members' findings, and build the grid around those in the template."""
    alignments = add_outlier_findings(alignments)
    if not any(alignment.in_template for alignment in alignments):  # The template then shows the headers' poses.
        alignments = [replace(alignment, in_template=True) for alignment in alignments]
    included = [index for index, alignment in enumerate(alignments) if alignment.in_template]
    grid = build_template_grid(
        [summaries[index].grid for index in included],
        [summaries[index].content_box for index in included],
        np.array([alignments[index].matrix for index in included]),
    )
    if embedding is None:
        return _TemplateSpace(grid, alignments)
    embedded = [
        replace(alignment, matrix=embedding.embed_pose(index, alignment.matrix))
        for index, alignment in enumerate(alignments)
    ]
    return _TemplateSpace(embedding.embed_grid(grid), embedded)


def _resample_member(
    grid: Grid, source: MemberSource, alignment: MemberAlignment, deformation: Deformation | None, progress: Progress
) -> WeightedImage:
    displacements = None if deformation is None else deformation.domain.to_physical_field(deformation.tapered_field)
    image = resample_weighted(source.load_volume(), grid, alignment.matrix, displacements)
    return image.rescale(alignment.intensity_scaling)


def _find_median_units(summaries: Sequence[ImageSummary], alignments: Sequence[MemberAlignment]) -> np.ndarray:
    """Return the median gain and offset, in float32, from the template's intensities to the members' original ones."""
    units = []
    for summary, alignment in zip(summaries, alignments, strict=True):
        gain = summary.intensity_scale / alignment.intensity_scaling[0]
        units.append([gain, summary.intensity_offset - gain * alignment.intensity_scaling[1]])
    return np.asarray(np.median(units, axis=0), np.float32)
