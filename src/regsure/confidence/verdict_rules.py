"""The rules from which pairs, groups and series get their verdicts.

Each rule takes measured values and returns a ``Finding``, or ``None`` if it has nothing to report. The verdict is the
worst severity among the findings.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ..core.verdict import Finding, FindingCode, Verdict
from .match_evidence import MatchEvidence
from .pose_estimate import MAX_STANDARD_ERROR_VOXELS
from .residual_motion import NonRigidMotion

# The limits of this module were chosen on the rigid_starts benchmark and the calibration half of rigid_verdicts.
MIN_OVERLAP, MIN_RELIABLE_OVERLAP = 0.1, 0.25  # Fractions of the smaller image's anatomy.
_MIN_VOXEL_COUNT = 100
# The best pose of unrelated images has a whitened z-score of up to 6.2, and a wrong pose of like anatomy up to 12.
# Correct poses reach 23 or more on simulated pairs, and 12 to 25 on real CT against PET or MR.
_MIN_Z_SCORE, _MIN_CONTESTED_Z_SCORE = 7.0, 12.0
_MIN_DISTINCT_Z_SCORE, _MIN_INDISTINCT_Z_SCORE = 14.0, 20.0
_MIN_CORROBORATED_Z_SCORE = 4.0  # For a pose that was not selected from many.
_UNMISTAKABLE_AGREEMENT = 0.75  # Such a match has a low z-score only if shifted copies match too, as in a grating.
_MAX_CORRECTABLE_SCALE = 1.5  # Beyond this factor, a rigid pose has no meaning.
MAX_EVIDENCE_RATIO = 0.8  # Of a competing optimum to the selected one.


def collect_findings(findings: Iterable[Finding | None]) -> tuple[Finding, ...]:
    """Drop the rules that had nothing to report, and sort the rest by falling severity."""
    reported = [finding for finding in findings if finding is not None]
    return tuple(sorted(reported, key=lambda finding: -finding.severity.rank))


def describe_position(position: np.ndarray) -> tuple[str, dict[str, float]]:
    """Return a fixed point, in LPS mm, as text for a message and as entries of ``Finding.values``."""
    coordinates = np.asarray(position, float).tolist()
    text = f"({', '.join(f'{coordinate:.3g}' for coordinate in coordinates)}) mm LPS"
    return text, dict(zip(("x_mm", "y_mm", "z_mm"), coordinates, strict=False))


def check_overlap(
    overlap: float, voxel_count: float = np.inf, *, min_reliable_overlap: float = MIN_RELIABLE_OVERLAP
) -> Finding | None:
    """Report a small ``overlap``, as a fraction of the smaller image's anatomy, or a small compared ``voxel_count``."""
    if overlap < min(MIN_OVERLAP, min_reliable_overlap / 2) or voxel_count < _MIN_VOXEL_COUNT:
        voxels = f" ({voxel_count:.0f} voxels)" if np.isfinite(voxel_count) else ""
        message = (
            f"The overlap is too small: {overlap:.0%} of the smaller image's anatomy{voxels}. Check that both images "
            "show the same part of the body, enlarge any mask, or give an initial transform."
        )
        return Finding(FindingCode.LOW_OVERLAP, Verdict.FAILED, message, {"overlap": overlap, "limit": MIN_OVERLAP})
    if overlap < min_reliable_overlap:
        message = f"The overlap is small: {overlap:.0%} of the smaller image's anatomy. Inspect the overlay."
        values = {"overlap": overlap, "limit": min_reliable_overlap}
        return Finding(FindingCode.LOW_OVERLAP, Verdict.CHECK, message, values)
    return None


def check_match(
    evidence: MatchEvidence, *, is_distinct: bool = True, has_competitor: bool = False, is_corroborated: bool = False
) -> Finding | None:
    """Report a match that is not clearly better than that of misaligned copies of the same images.

    A transform needs less evidence if it ``is_distinct``: well defined and better than other optima. It fails more
    readily if it ``has_competitor`` of equal evidence, unless it ``is_corroborated`` by independent information, such
    as the image headers.
    """
    strong_limit = _MIN_DISTINCT_Z_SCORE if is_distinct else _MIN_INDISTINCT_Z_SCORE
    if evidence.whitened_z_score >= strong_limit:
        return None
    limit = _MIN_CONTESTED_Z_SCORE if has_competitor else _MIN_Z_SCORE
    if is_corroborated:
        limit = _MIN_CORROBORATED_Z_SCORE
    values = {"agreement": evidence.agreement, "z_score": evidence.whitened_z_score}
    measurement = (
        f"the edge agreement of {evidence.agreement:.2f} is {evidence.whitened_z_score:.1f} standard deviations "
        "above that of misaligned copies"
    )
    if evidence.whitened_z_score < limit and evidence.agreement < _UNMISTAKABLE_AGREEMENT:
        message = (
            f"The images do not match: {measurement}. They may be unrelated, share too little structure, "
            "or need an initial transform."
        )
        return Finding(FindingCode.NO_MATCH, Verdict.FAILED, message, {**values, "limit": limit})
    message = f"The match is weak: {measurement}. This may be a wrong optimum."
    return Finding(FindingCode.WEAK_MATCH, Verdict.CHECK, message, {**values, "limit": strong_limit})


def check_competing_optimum(
    evidence_ratio: float, distance: float, limit: float = MAX_EVIDENCE_RATIO
) -> Finding | None:
    """Report another optimum, ``distance`` mm away, whose evidence is ``evidence_ratio`` times the selected one's."""
    if evidence_ratio <= limit:
        return None
    comparison = "better" if evidence_ratio > 1.05 else "almost as well"
    message = f"Another pose, {distance:.3g} mm away, fits {comparison}, so this may be a wrong optimum."
    values = {"evidence_ratio": evidence_ratio, "distance_mm": distance, "limit": limit}
    return Finding(FindingCode.COMPETING_OPTIMUM, Verdict.CHECK, message, values)


def check_convergence(converged: bool) -> Finding | None:
    """Report an optimiser that did not converge."""
    if converged:
        return None
    return Finding(FindingCode.NOT_CONVERGED, Verdict.CHECK, "The optimiser did not converge to a single optimum.")


def check_precision(max_standard_error: float, spacing: float) -> Finding | None:
    """Report a direction whose standard error is a large fraction of the voxel ``spacing``. Both are in mm."""
    limit = MAX_STANDARD_ERROR_VOXELS * spacing
    if max_standard_error <= limit:
        return None
    message = (
        f"One direction is weakly constrained (standard error {max_standard_error:.2g} mm), "
        "so its interval is approximate."
    )
    values = {"standard_error_mm": max_standard_error, "limit_mm": limit}
    return Finding(FindingCode.WEAK_DIRECTION, Verdict.CHECK, message, values)


def check_undetermined_parameters(parameter_names: Sequence[str]) -> Finding | None:
    """Report parameters that the images do not constrain."""
    if not parameter_names:
        return None
    names = ", ".join(parameter_names)
    message = f"The images do not constrain {names}. These parameters are undetermined, and keep their initial values."
    return Finding(FindingCode.UNDETERMINED_PARAMETERS, Verdict.CHECK, message, {"parameters": names})


def report_non_rigid_motion(motion: NonRigidMotion) -> Finding:
    """Report non-rigid motion. If it is smaller than a voxel, the finding is information only."""
    position_text, position_values = describe_position(motion.position)
    message = (
        f"The anatomy moved non-rigidly: about {motion.displacement:.2g} mm remains near {position_text}. "
        "The error radius includes this. The parameter intervals describe only the best overall fit."
    )
    values = {"displacement_mm": motion.displacement, **position_values}
    return Finding(FindingCode.NON_RIGID_MOTION, Verdict.CHECK if motion.is_large else Verdict.OK, message, values)


def report_mirror_image(mirrored_agreement: float, agreement: float) -> Finding:
    """Report that a reflection raises the edge agreement from ``agreement`` to ``mirrored_agreement``."""
    message = (
        f"One image is a mirror image of the other: a reflection raises the edge agreement from {agreement:.2f} to "
        f"{mirrored_agreement:.2f}. Check the orientation in both headers, and that both show the same body side."
    )
    values = {"agreement": agreement, "mirrored_agreement": mirrored_agreement}
    return Finding(FindingCode.MIRROR_IMAGE, Verdict.FAILED, message, values)


def report_scale_mismatch(scale_factor: float) -> Finding:
    """Report that the moving anatomy is ``scale_factor`` times as large as the fixed anatomy."""
    is_correctable = 1 / _MAX_CORRECTABLE_SCALE < scale_factor < _MAX_CORRECTABLE_SCALE
    remedy = "Check the voxel spacing in both headers, or use an affine transform."
    message = (
        f"The anatomy is {scale_factor:.3g} times as large in the moving image as in the fixed image. "
        f"{remedy if is_correctable else 'Check the voxel spacing and its unit in both headers.'}"
    )
    severity = Verdict.CHECK if is_correctable else Verdict.FAILED
    return Finding(FindingCode.SCALE_MISMATCH, severity, message, {"scale_factor": scale_factor})


def report_static_content(kind: str) -> Finding:
    """Report that content of the ``kind`` ``annotation`` or ``equipment`` was excluded from the comparison."""
    description = {
        "annotation": "Burned-in text or graphics",
        "equipment": "A structure outside the body, such as a couch or coil,",
    }[kind]
    message = f"{description} did not move with the anatomy, and was excluded from the comparison."
    return Finding(FindingCode.STATIC_CONTENT, Verdict.OK, message, {"kind": kind})


def report_initial_pose_kept() -> Finding:
    """Report that the result is the starting pose."""
    message = "The images give no evidence against the initial pose, so it was kept."
    return Finding(FindingCode.INITIAL_POSE_KEPT, Verdict.OK, message)


def report_single_slices() -> Finding:
    """Report that two single slices were registered within their plane."""
    message = (
        "The single slices were registered within their plane. Motion out of the plane is undetermined, "
        "and the error radius does not include it."
    )
    return Finding(FindingCode.SINGLE_SLICES, Verdict.OK, message)


def report_clear_match(agreement: float, overlap: float) -> Finding:
    """Summarise a match against which no rule has a finding."""
    message = (
        f"There is one clear optimum, with an edge agreement of {agreement:.2f} over {overlap:.0%} of the anatomy."
    )
    return Finding(FindingCode.CLEAR_MATCH, Verdict.OK, message, {"agreement": agreement, "overlap": overlap})
