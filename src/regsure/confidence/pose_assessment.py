"""The findings and the error model of a pair's pose, from the evidence that the images give for it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..core.verdict import Finding, FindingCode, Verdict, combine_verdicts
from ..linear.alignment import Alignment
from ..linear.initialisation import RELIABLE_EDGE_AGREEMENT
from ..transforms import lie_group
from . import verdict_rules
from .geometry_mismatch import measure_mirrored_agreement, measure_scale_factor
from .linear_error import LinearErrorModel, build_ignorance_model, compute_ignorance_sigma
from .match_evidence import measure_pose_match
from .pose_estimate import MAX_STANDARD_ERROR_VOXELS, FinalPose, PoseEstimate
from .residual_motion import NonRigidMotion, assess_non_rigid_motion

_POSSIBLE_EVIDENCE_RATIO = 0.65  # Of another optimum. Chosen on the rigid_starts benchmark.
_MAX_WEAK_ALTERNATIVE_COUNT = 4  # A search of all rotations finds ten or more optima in unrelated images.


@dataclass(frozen=True, eq=False)
class PoseAssessment:
    """The ``error_model`` of a pose, the ``findings`` about it as a whole, and its ``non_rigid_motion`` if any."""

    error_model: LinearErrorModel
    findings: tuple[Finding, ...]
    non_rigid_motion: NonRigidMotion | None = None


def assess_pose(alignment: Alignment, final_pose: FinalPose | None) -> PoseAssessment:
    """Apply the verdict rules to a pose. A finding about the optimum also widens the error model."""
    agreement = alignment.agreement
    matrix = alignment.matrix if final_pose is None else final_pose.estimate.matrix
    overlap_finding = verdict_rules.check_overlap(agreement.overlap, 0 if final_pose is None else agreement.voxel_count)
    if final_pose is None or (overlap_finding is not None and overlap_finding.severity is Verdict.FAILED):
        return _build_failure(alignment, matrix, [_check_scale(alignment, matrix, is_matched=False), overlap_finding])
    estimate = final_pose.estimate
    evidence_ratio, competing_matrix = _find_competing_optimum(alignment, final_pose)
    match_finding = verdict_rules.check_match(
        measure_pose_match(alignment.pair, alignment.spacing, matrix),
        is_distinct=_is_distinct(alignment, final_pose, evidence_ratio),
        has_competitor=evidence_ratio > verdict_rules.MAX_EVIDENCE_RATIO,
        is_corroborated=_agrees_with_headers(alignment, matrix),
    )
    is_matched = match_finding is None and evidence_ratio <= _POSSIBLE_EVIDENCE_RATIO
    mirrored_agreement = measure_mirrored_agreement(alignment, matrix, is_matched)
    if mirrored_agreement is not None:
        return _build_failure(
            alignment, matrix, [verdict_rules.report_mirror_image(mirrored_agreement, agreement.value)]
        )
    if match_finding is not None and match_finding.severity is Verdict.FAILED:
        return _build_failure(alignment, matrix, [_check_scale(alignment, matrix, is_matched=False), match_finding])
    motion = None
    if not final_pose.is_residual_noise:
        motion = assess_non_rigid_motion(alignment, matrix, final_pose.local_optimum)
    may_be_scaled = not is_matched or (motion is not None and motion.is_large)
    max_evidence_ratio = verdict_rules.MAX_EVIDENCE_RATIO if match_finding is None else _POSSIBLE_EVIDENCE_RATIO
    competing_distance = lie_group.compute_pose_distance(matrix, competing_matrix, alignment.pair.probe_points)
    findings = verdict_rules.collect_findings(
        [
            _check_scale(alignment, matrix, is_matched=True) if may_be_scaled else None,
            match_finding,
            overlap_finding,
            verdict_rules.report_initial_pose_kept() if final_pose.keeps_start else None,
            verdict_rules.check_competing_optimum(evidence_ratio, competing_distance, max_evidence_ratio),
            verdict_rules.check_convergence(estimate.converged)
            or verdict_rules.check_precision(estimate.max_standard_error, alignment.spacing),
        ]
    )
    if combine_verdicts(findings) is Verdict.FAILED:
        return _build_failure(alignment, matrix, list(findings))
    ignorance_sigma = compute_ignorance_sigma(alignment.pair.fixed.volume.grid)
    extra_modes = build_extra_error_modes(estimate, findings, alignment.spacing, competing_matrix)
    error_model = LinearErrorModel(
        modes=np.vstack([estimate.compute_modes(ignorance_sigma), *extra_modes]),
        unconstrained_modes=ignorance_sigma * matrix @ final_pose.unconstrained_twists,
        degrees_of_freedom=estimate.degrees_of_freedom,
        residual_variance=None if motion is None else motion.variance,
        residual_bound=None if motion is None else motion.bound,
    )
    return PoseAssessment(error_model, findings, motion)


def add_residual_motion(
    error_model: LinearErrorModel, alignment: Alignment, matrix: np.ndarray
) -> tuple[LinearErrorModel, Finding | None]:
    """Add the non-rigid motion at the pose ``matrix`` to its ``error_model``, and return the finding about it."""
    motion = assess_non_rigid_motion(alignment, matrix)
    if motion is None:
        return error_model, None
    error_model = replace(error_model, residual_variance=motion.variance, residual_bound=motion.bound)
    return error_model, verdict_rules.report_non_rigid_motion(motion)


def build_extra_error_modes(
    estimate: PoseEstimate, findings: tuple[Finding, ...], spacing: float, competing_matrix: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the error modes that ``findings`` add: for a weak match, non-convergence or a competing optimum."""
    competing_matrix = estimate.matrix if competing_matrix is None else competing_matrix
    voxel_modes = spacing * estimate.matrix @ estimate.basis
    modes_by_code = {
        FindingCode.WEAK_MATCH: MAX_STANDARD_ERROR_VOXELS * voxel_modes,
        FindingCode.NOT_CONVERGED: voxel_modes,
        FindingCode.COMPETING_OPTIMUM: (competing_matrix - estimate.matrix)[None],
    }
    return [modes_by_code[finding.code] for finding in findings if finding.code in modes_by_code]


def _check_scale(alignment: Alignment, matrix: np.ndarray, *, is_matched: bool) -> Finding | None:
    if is_matched and alignment.pair.config.model == "affine":
        return None
    scale_factor = measure_scale_factor(alignment, matrix, is_matched)
    return None if scale_factor is None else verdict_rules.report_scale_mismatch(scale_factor)


def _build_failure(alignment: Alignment, matrix: np.ndarray, findings: list[Finding | None]) -> PoseAssessment:
    """Give every parameter an interval as wide as the image."""
    pair = alignment.pair
    grid = max(pair.fixed.volume.grid, pair.moving.volume.grid, key=compute_ignorance_sigma)
    error_model = build_ignorance_model(pair.config.model, matrix, grid, pair.probe_points)
    return PoseAssessment(error_model, verdict_rules.collect_findings(findings))


def _is_distinct(alignment: Alignment, final_pose: FinalPose, evidence_ratio: float) -> bool:
    """Test whether the optimum is well defined and clearly better than all others."""
    estimate = final_pose.estimate
    # The best of many weak optima stands out from the others even if the images are unrelated.
    is_best_of_many = len(alignment.alternatives) > _MAX_WEAK_ALTERNATIVE_COUNT
    is_chance_optimum = is_best_of_many and alignment.best_agreement < RELIABLE_EDGE_AGREEMENT
    return (
        estimate.converged
        and (not is_chance_optimum or _agrees_with_headers(alignment, estimate.matrix))
        and estimate.max_standard_error <= 2 * alignment.spacing
        and evidence_ratio <= _POSSIBLE_EVIDENCE_RATIO
        and alignment.agreement.overlap >= verdict_rules.MIN_RELIABLE_OVERLAP
    )


def _agrees_with_headers(alignment: Alignment, matrix: np.ndarray) -> bool:
    """A global search finds a weak match in any two images, but seldom within two voxels of the headers' pose."""
    distance = lie_group.compute_pose_distance(np.eye(len(matrix)), matrix, alignment.pair.probe_points)
    return alignment.initial is None and alignment.agreement.overlap > 0.5 and distance < 2 * alignment.spacing


def _find_competing_optimum(alignment: Alignment, final_pose: FinalPose) -> tuple[float, np.ndarray]:
    """Return the evidence ratio and the pose of the best other optimum, or 0 and the final pose if there is none.

    An optimum that differs mainly along unconstrained directions is the same optimum.
    """
    matrix, twists, points = final_pose.estimate.matrix, final_pose.unconstrained_twists, alignment.pair.probe_points
    for alternative in sorted(alignment.alternatives, key=lambda alternative: -alternative.evidence_ratio):
        distance = lie_group.compute_pose_distance(matrix, alternative.matrix, points)
        nearest_matrix = lie_group.move_toward(alternative.matrix, matrix, twists, points)
        if lie_group.compute_pose_distance(matrix, nearest_matrix, points) > max(2 * alignment.spacing, distance / 2):
            return alternative.evidence_ratio, alternative.matrix
    return 0.0, matrix
