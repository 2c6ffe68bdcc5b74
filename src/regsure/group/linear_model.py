"""The rigid and the affine model of a group: each member's pose, its error model and its findings."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..confidence import verdict_rules
from ..confidence.geometry_mismatch import measure_mirrored_agreement
from ..confidence.linear_error import LinearErrorModel, build_ignorance_model
from ..confidence.linear_fit import Diagnostics
from ..confidence.match_evidence import measure_pose_match
from ..confidence.pose_assessment import add_residual_motion, build_extra_error_modes
from ..confidence.pose_estimate import PoseEstimate
from ..core.array_store import ArrayStore
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..core.verdict import Verdict, combine_verdicts
from ..images.volume import Volume
from ..linear.alignment import describe_pose
from ..linear.image_pair import ImagePair, LinearConfig
from ..linear.initialisation import RELIABLE_EDGE_AGREEMENT
from .blending import RunningMean, WeightedImage, remove_from_mean, resample_weighted
from .image_summary import ImageSummary
from .member_alignment import MIN_GROUP_SIZE, MemberAlignment, report_disconnected_member
from .pairwise_graph import compute_spanning_tree_poses, find_pairwise_alignments, is_reliable_alignment
from .pose_optimiser import DEFAULT_METRIC, GroupPoseOptimiser, PoseSolution
from .pyramid_store import PyramidStore
from .template_grid import build_template_grid

logger = logging.getLogger(__name__)

# Fraction of a member's anatomy. It is lower than for a pair, because a mosaic's images overlap little by design.
# Chosen on the group_mosaic benchmark.
_MIN_RELIABLE_OVERLAP = 0.1
_MIN_REFERENCE_WEIGHT = 0.1  # Summed weight of the other members at which a voxel of their mean counts as data.


@dataclass(frozen=True, eq=False)
class LinearMember:
    """One member's pose, the error of that pose relative to the template frame, and how it was measured."""

    alignment: MemberAlignment
    error_model: LinearErrorModel
    diagnostics: Diagnostics


def register_linear_group(
    summaries: Sequence[ImageSummary],
    config: LinearConfig,
    metric: str | None,
    runner: TaskRunner,
    checkpoint: ArrayStore,
    progress: Progress,
) -> list[LinearMember]:
    """Register the largest set of members that overlaps connect. The others fail, and keep their headers' poses."""
    pyramids = PyramidStore(summaries, runner, progress.create_subrange(0, 0.1))
    coarse_volumes = pyramids.get_volumes(max(0, pyramids.coarsest_index - 1))
    pair_progress = progress.create_subrange(0.1, 0.4)
    alignments = find_pairwise_alignments(summaries, coarse_volumes, config, runner, checkpoint, pair_progress)
    poses, components = compute_spanning_tree_poses(len(summaries), summaries[0].grid.dimension, alignments)
    members = [
        _build_disconnected_member(summaries, components, index, config.model, metric, pyramids.get_spacing(0))
        for index in range(len(summaries))
    ]
    connected = np.flatnonzero(components == np.bincount(components).argmax()).tolist()
    register_members = partial(_register_members, members, summaries, pyramids, poses, config, metric, runner)
    registered = register_members(connected, progress.create_subrange(0.4, 0.95))
    matched = [index for index, member in registered.items() if member.alignment.in_template]
    if len(matched) < len(registered):
        logger.info("Repeating the optimisation without %d failed members", len(registered) - len(matched))
        registered |= register_members(matched, progress.create_subrange(0.95, 1))
    return [registered.get(index, member) for index, member in enumerate(members)]


def _register_members(
    members: Sequence[LinearMember],
    summaries: Sequence[ImageSummary],
    pyramids: PyramidStore,
    initial_poses: np.ndarray,
    config: LinearConfig,
    metric: str | None,
    runner: TaskRunner,
    connected: list[int],
    progress: Progress,
) -> dict[int, LinearMember]:
    """Optimise and assess the ``connected`` members, and return them by index. The result is empty without overlap."""
    if len(connected) < MIN_GROUP_SIZE:
        return {}
    optimiser = GroupPoseOptimiser(pyramids, connected, config)
    solution = optimiser.optimise_poses(initial_poses[connected], metric, progress.create_subrange(0, 0.8))
    if solution is None:
        return {}
    volumes, spacing = pyramids.get_volumes(solution.level_index, connected), pyramids.get_spacing(solution.level_index)
    poses = np.array([estimate.matrix for estimate in solution.estimates])
    content_boxes = [summaries[index].content_box for index in connected]
    grid = build_template_grid([volume.grid for volume in volumes], content_boxes, poses)

    def resample_member(index: int) -> WeightedImage:
        return resample_weighted(volumes[index], grid, poses[index]).rescale(solution.intensity_scalings[index])

    running_mean, step = RunningMean(), "Assessing the members"
    for index in range(len(connected)):
        progress(0.8, step)
        running_mean.add_image(resample_member(index))

    def get_arguments(index: int) -> tuple[LinearMember, PoseEstimate, Volume, Volume]:
        others = remove_from_mean(running_mean.mean, resample_member(index))
        has_data = others.weight > _MIN_REFERENCE_WEIGHT
        reference = Volume(others.values * has_data, grid, valid_fraction=has_data.astype(np.float32))
        member = _set_pose(members[connected[index]], solution, index, spacing)
        return member, solution.estimates[index], reference, volumes[index]

    tasks, assessment_progress = map(get_arguments, range(len(connected))), progress.create_subrange(0.8, 1)
    return dict(
        zip(connected, runner.run_tasks(_assess_member, tasks, len(connected), assessment_progress, step), strict=True)
    )


def _assess_member(
    member: LinearMember, estimate: PoseEstimate, reference: Volume, volume: Volume, progress: Progress
) -> LinearMember:
    """Apply the verdict rules of a pair to a member's ``volume`` and ``reference``, the mean of the other members.

    A member that fails keeps its error model, which is as wide as the image, and stays out of the template.
    """
    alignment, matrix = member.alignment, estimate.matrix
    agreement, overlap = alignment.edge_agreement, alignment.overlap_fraction
    if reference.valid_fraction is None or not reference.valid_fraction.any():
        return member
    match = describe_pose(ImagePair.from_volumes(reference, volume, LinearConfig()), matrix)
    evidence = measure_pose_match(match.pair, match.spacing, matrix)
    mirrored_agreement = measure_mirrored_agreement(match, matrix, agreement >= RELIABLE_EDGE_AGREEMENT)
    if mirrored_agreement is not None:
        mirror_finding = verdict_rules.report_mirror_image(mirrored_agreement, match.agreement.value)
        return replace(member, alignment=replace(alignment, findings=(mirror_finding,)))
    findings = verdict_rules.collect_findings(
        [
            # The pairwise alignment that connected the member to the group corroborates its pose.
            verdict_rules.check_match(
                evidence, is_distinct=is_reliable_alignment(agreement, overlap), is_corroborated=True
            ),
            verdict_rules.check_overlap(overlap, min_reliable_overlap=_MIN_RELIABLE_OVERLAP),
            verdict_rules.check_convergence(estimate.converged)
            or verdict_rules.check_precision(estimate.max_standard_error, member.diagnostics.spacing),
        ]
    )
    if combine_verdicts(findings) is Verdict.FAILED:
        return replace(member, alignment=replace(alignment, findings=findings))
    modes = np.vstack(
        [estimate.compute_modes(), *build_extra_error_modes(estimate, findings, member.diagnostics.spacing)]
    )
    error_model = LinearErrorModel(
        modes=modes, unconstrained_modes=modes[:0], degrees_of_freedom=estimate.degrees_of_freedom
    )
    error_model, motion_finding = add_residual_motion(error_model, match, matrix)
    findings = verdict_rules.collect_findings([*findings, motion_finding])
    if combine_verdicts(findings) is Verdict.OK:
        findings = (verdict_rules.report_clear_match(agreement, overlap), *findings)
    return LinearMember(replace(alignment, findings=findings, in_template=True), error_model, member.diagnostics)


def _build_disconnected_member(
    summaries: Sequence[ImageSummary],
    components: np.ndarray,
    index: int,
    model: str,
    metric: str | None,
    spacing: float,
) -> LinearMember:
    summary, partners = summaries[index], np.flatnonzero(components == components[index]).tolist()
    finding = report_disconnected_member([summaries[partner].source.name for partner in partners if partner != index])
    alignment = MemberAlignment(
        matrix=np.eye(summary.grid.dimension + 1),
        intensity_scaling=np.array([1.0, 0.0]),
        edge_agreement=0.0,
        overlap_fraction=0.0,
        findings=(finding,),
        in_template=False,
    )
    diagnostics = Diagnostics(
        metric=metric or DEFAULT_METRIC,
        metric_value=None,
        final_metric=metric or DEFAULT_METRIC,
        spacing=spacing,
        edge_agreement=0.0,
        overlap=0.0,
        missing=(0, summary.missing_voxel_count),
        residual=None,
    )
    return LinearMember(alignment, build_ignorance_model(model, alignment.matrix, summary.grid), diagnostics)


def _set_pose(member: LinearMember, solution: PoseSolution, index: int, spacing: float) -> LinearMember:
    """Give a disconnected ``member`` the pose and the scores at ``index`` of ``solution``."""
    matrix = solution.estimates[index].matrix
    agreement, overlap = float(solution.edge_agreements[index]), float(solution.overlap_fractions[index])
    alignment = replace(
        member.alignment,
        matrix=matrix,
        intensity_scaling=solution.intensity_scalings[index],
        edge_agreement=agreement,
        overlap_fraction=overlap,
    )
    diagnostics = replace(
        member.diagnostics,
        final_metric=solution.final_metric,
        spacing=spacing,
        edge_agreement=agreement,
        overlap=overlap,
    )
    return LinearMember(alignment, member.error_model.change_frames(matrix), diagnostics)
