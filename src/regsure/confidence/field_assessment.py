"""The error model and the findings of one deformable alignment: a pair, a member of a group or a frame of a series.

No rule compares a similarity with a fixed threshold. The agreement is compared with what shifted copies of the same
images reach, at a resolution that follows the size of the anatomy, and the calibrated radius with the voxel size and
with the size of the anatomy.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.progress import Progress
from ..core.statistics import compute_geometric_mean
from ..core.verdict import Finding, FindingCode, Verdict, combine_verdicts
from ..elastic.domain import RegistrationDomain
from ..elastic.initialisation import find_linear_pose
from ..elastic.level_solver import DeformationModel
from ..elastic.verdict import AlignmentScores, check_distortion, check_overlap, compute_alignment_scores
from ..elastic.warped_level import WarpedLevel
from ..images.grid import apply_affine
from ..images.pyramid import downsample_volume
from ..images.volume import Volume
from ..linear.alignment import describe_pose
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.image_pair import ImagePair, is_thin
from ..transforms.displacement_field import DisplacementField
from ..transforms.matrices import map_points
from .field_error import FieldErrorModel, estimate_field_errors
from .geometry_mismatch import find_symmetry_reflection, measure_mirrored_agreement, measure_scale_factor
from .match_evidence import MatchEvidence, measure_match
from .verdict_rules import (
    MAX_EVIDENCE_RATIO,
    check_competing_optimum,
    collect_findings,
    describe_position,
    report_mirror_image,
    report_scale_mismatch,
)

logger = logging.getLogger(__name__)

# Set on the calibration split of the error_calibration benchmark, between the values of related and unrelated pairs.
EVIDENCE_VOXELS_PER_AXIS = 48
MIN_Z_SCORE = 7.0  # Standard deviations of the misaligned copies' agreement, after the deformation.
MIN_LINEAR_Z_SCORE = 9.0  # The same before it. A deformation raises the agreement of unrelated images too.
CONCLUSIVE_AGREEMENT = 0.75  # No unrelated pair was deformed to this correlation at the evidence's resolution.
MIN_WHITENED_Z_SCORE = 10.0  # Before the deformation. Unrelated pairs stay under 8, and aligned PET/CT exceeds 17.
MAX_MEAN_RADIUS_VOXELS = 4.0  # The mean radius is at least 1.4 times the mean error, which should be under 3 voxels.
MAX_RELATIVE_RADIUS = 0.25  # Of the root mean square distance of the anatomy from its centre.
LOCAL_RADIUS_VOXELS, LOCAL_RADIUS_RATIO = 6.0, 2.0  # A peak above both, the second over the mean, is reported.
MAX_LOCAL_FRACTION = 0.04  # Of the anatomy. A larger region above both limits often holds a gross error.
MIN_COMPETING_POSE_DISTANCE = 0.5  # Of the anatomy's RMS radius. A nearer pose can be the same optimum. Not tuned.
DIAMETER_PER_RMS_RADIUS = 2 * 2**0.5  # Exact for a disc, and 10% too large for a ball.


@dataclass(frozen=True, eq=False)
class FieldAssessment:
    """What `assess_field` returns. After the verdict ``failed``, the radius is as large as the anatomy."""

    error_model: FieldErrorModel
    scores: AlignmentScores
    findings: tuple[Finding, ...]


def assess_field(
    pair: WarpedLevel,
    domain: RegistrationDomain,
    *,
    matrix: np.ndarray | None = None,
    model: DeformationModel | None = None,
    reverse_field: DisplacementField | None = None,
    voxel_size: float = 0.0,
    coarse_pair: ImagePair | None = None,
    progress: Progress | None = None,
) -> FieldAssessment:
    """Estimate the error of the field of ``pair``, and apply the verdict rules.

    Parameters
    ----------
    pair : WarpedLevel
        Stacks of one image each, in ``domain``.
    domain : RegistrationDomain
        Relates the stacks to physical space.
    matrix : ndarray, shape (d + 1, d + 1), optional
        The linear stage that follows the field.
    model : DeformationModel, optional
        That of the field, which a reverse registration also uses. By default the images select it.
    reverse_field : DisplacementField, optional
        That reverse registration, at half the resolution, if the caller has it already.
    voxel_size : float
        The voxel size in mm of the coarser image, if the stacks are finer than that.
    coarse_pair : ImagePair, optional
        The fixed and the moving image in physical space. With ``matrix``, they are tested for a mirror image and for a
        wrong scale, which a deformation can hide.
    """
    error_model = estimate_field_errors(pair, model, progress, reverse_field).build_model(domain, matrix)
    voxel_size, scores = max(voxel_size, pair.voxel_size), compute_alignment_scores(pair)
    fixed, moving, warped = (_convert_to_volume(stack, domain) for stack in (*pair.level.stacks, pair.warped))
    initial_evidence, evidence = measure_match(fixed, moving), measure_match(fixed, warped)
    logger.info("Evidence before the deformation: %s; after it: %s", initial_evidence, evidence)
    match_finding = check_deformable_match(initial_evidence, evidence, error_model, voxel_size)
    findings = [match_finding, check_overlap(scores), check_distortion(scores)]
    if coarse_pair is not None and matrix is not None and not domain.is_layered:
        findings.append(check_geometry(coarse_pair, matrix, is_matched=match_finding.severity == Verdict.OK))
    if combine_verdicts(collect_findings(findings)) == Verdict.FAILED:
        error_model = error_model.add_radii(DIAMETER_PER_RMS_RADIUS * error_model.compute_anatomy_size())
    else:
        findings += [check_radius(error_model, voxel_size), check_radius_peak(error_model, voxel_size)]
    if domain.is_layered:
        message = "Through-plane motion is undetermined, because there are fewer than four slices. It is set to zero."
        findings.append(Finding(FindingCode.IN_PLANE_ONLY, Verdict.OK, message))
    return FieldAssessment(error_model, scores, collect_findings(findings))


def _convert_to_volume(stack: Volume, domain: RegistrationDomain) -> Volume:
    """Convert a stack of ``domain`` to physical space, at a resolution that follows its extent."""
    grid = stack.grid
    spacing = compute_geometric_mean(grid.spacing * grid.shape) / EVIDENCE_VOXELS_PER_AXIS
    if spacing > grid.spacing.min():
        stack = downsample_volume(stack, spacing)
    physical_grid, weights = domain.to_physical_grid(stack.grid), stack.compute_sample_weights()
    valid_fraction = None if weights is None else weights.reshape(physical_grid.shape)
    return Volume(stack.values.reshape(physical_grid.shape), physical_grid, valid_fraction=valid_fraction)


def check_deformable_match(
    initial_evidence: MatchEvidence, evidence: MatchEvidence, error_model: FieldErrorModel, voxel_size: float
) -> Finding:
    """Decide whether the images show the same anatomy, in one clear alignment."""
    radii = error_model.compute_radii(error_model.anatomy_points)
    relative_radius = float(np.median(radii)) / error_model.compute_anatomy_size()
    values = {
        "agreement": evidence.agreement,
        "z_score": evidence.z_score,
        "linear_z_score": initial_evidence.z_score,
        "whitened_linear_z_score": initial_evidence.whitened_z_score,
        "best_distant_agreement": evidence.best_distant_agreement,
        "relative_radius": relative_radius,
    }
    summary = (
        f"Edge orientations correlate at {evidence.agreement:.2f}, which is {evidence.z_score:.0f} standard "
        "deviations above misaligned copies of the images"
    )
    is_imprecise = radii.mean() > MAX_MEAN_RADIUS_VOXELS * voxel_size
    is_fitted_by_chance = initial_evidence.z_score < MIN_Z_SCORE and relative_radius > MAX_RELATIVE_RADIUS
    is_related = initial_evidence.whitened_z_score >= MIN_WHITENED_Z_SCORE
    if is_imprecise and not is_related and (evidence.z_score < MIN_Z_SCORE or is_fitted_by_chance):
        message = (
            f"No match was found. {summary}, and the error radius is {relative_radius:.0%} of the anatomy's radius. "
            "Check that both images show the same anatomy, or give an initial transform."
        )
        return Finding(FindingCode.NO_DEFORMABLE_MATCH, Verdict.FAILED, message, values)
    if evidence.best_distant_agreement > MAX_EVIDENCE_RATIO * evidence.agreement:
        message = f"{summary}. A shifted copy fits about as well, so this may be a wrong optimum."
        return Finding(FindingCode.COMPETING_OPTIMUM, Verdict.CHECK, message, values)
    if initial_evidence.z_score < MIN_LINEAR_Z_SCORE and evidence.agreement < CONCLUSIVE_AGREEMENT:
        message = f"{summary}. Unrelated images can be deformed that far: inspect the overlay."
        return Finding(FindingCode.WEAK_DEFORMABLE_MATCH, Verdict.CHECK, message, values)
    return Finding(FindingCode.DEFORMABLE_MATCH, Verdict.OK, f"{summary}.", values)


def check_geometry(pair: ImagePair, matrix: np.ndarray, is_matched: bool) -> Finding | None:
    """Report a mirror image or, if the deformation found no clear match, a wrong scale."""
    if is_thin(pair.fixed.volume.grid) or is_thin(pair.moving.volume.grid):
        return None
    if is_matched and find_symmetry_reflection(pair, matrix) is None:
        return None
    alignment = describe_pose(pair, matrix)
    if (agreement := measure_mirrored_agreement(alignment, matrix, is_matched)) is not None:
        return report_mirror_image(agreement, alignment.agreement.value)
    if not is_matched and (scale_factor := measure_scale_factor(alignment, matrix, is_matched)) is not None:
        return report_scale_mismatch(scale_factor)
    return None


def check_unconstrained_pose(
    pair: ImagePair, transform: sitk.Transform, matrix: np.ndarray, error_model: FieldErrorModel
) -> tuple[Finding | None, FieldErrorModel]:
    """Test a result whose linear stage ``matrix`` came from the user's start, against a global search.

    If the search finds a better pose far from ``transform``, the radius is widened to include that pose.
    """
    searched_pose = find_linear_pose(pair, None, Progress())
    points = error_model.anatomy_points.T
    distances = np.linalg.norm(apply_affine(searched_pose.matrix, points) - map_points(transform, points), axis=0)
    distance = float(np.median(distances))
    if distance <= MIN_COMPETING_POSE_DISTANCE * error_model.compute_anatomy_size():
        return None, error_model
    evidence = compute_edge_agreement(pair, searched_pose.spacing, matrix).evidence
    evidence_ratio = searched_pose.agreement.evidence / max(evidence, 1e-6)
    finding = check_competing_optimum(evidence_ratio, distance, 1 / MAX_EVIDENCE_RATIO)
    return finding, error_model if finding is None else error_model.add_radii(float(np.quantile(distances, 0.95)))


def check_radius(error_model: FieldErrorModel, voxel_size: float) -> Finding | None:
    """Report a mean radius over the anatomy that allows a mean error of about three voxels or more."""
    mean_radius = error_model.compute_mean_radius()
    limit = MAX_MEAN_RADIUS_VOXELS * voxel_size
    if mean_radius <= limit:
        return None
    message = (
        f"The 95% error radius averages {mean_radius:.3g} mm, which is {mean_radius / voxel_size:.1f} voxels. Check on "
        "the error map that it is small enough where you need it."
    )
    return Finding(
        FindingCode.LARGE_ERROR_RADIUS, Verdict.CHECK, message, {"radius_mm": mean_radius, "limit_mm": limit}
    )


def check_radius_peak(error_model: FieldErrorModel, voxel_size: float) -> Finding | None:
    """Report where the radius is far above the rest of the anatomy's: as information if that region is small."""
    radii = error_model.compute_radii(error_model.anatomy_points)
    peak_index = int(radii.argmax())
    fraction = float(np.mean(radii > max(LOCAL_RADIUS_VOXELS * voxel_size, LOCAL_RADIUS_RATIO * radii.mean())))
    if fraction == 0:
        return None
    position_text, position_values = describe_position(error_model.anatomy_points[peak_index])
    message = f"The match is least certain near {position_text}, where the 95% radius is {radii[peak_index]:.3g} mm."
    values = {"radius_mm": float(radii[peak_index]), "fraction": fraction, **position_values}
    if fraction <= MAX_LOCAL_FRACTION:
        return Finding(FindingCode.LOCAL_UNCERTAINTY, Verdict.OK, message, values)
    message += f" It is far above the rest in {fraction:.0%} of the anatomy: inspect the overlay there."
    return Finding(FindingCode.LOCAL_UNCERTAINTY, Verdict.CHECK, message, values)
