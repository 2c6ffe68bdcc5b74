"""What each group model estimates for one member, and the verdict rules that compare a member with the group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..confidence.verdict_rules import collect_findings
from ..core.errors import join_names
from ..core.statistics import find_outlier_indices
from ..core.verdict import Finding, FindingCode, Verdict, combine_verdicts

MIN_GROUP_SIZE = 2
# A member whose edge agreement after the affine stage is below this fraction of the group's median shows other
# anatomy. On the brain-slices and hippocampus data, related images reach 0.8 and unrelated slices at most 0.45.
MIN_RELATIVE_LINEAR_AGREEMENT = 0.6


@dataclass(frozen=True, eq=False, kw_only=True)
class MemberAlignment:
    """The linear part of a member's transform, and how well the member matches the group.

    Attributes
    ----------
    matrix : ndarray, shape (d + 1, d + 1)
        Maps template points to member points, in LPS mm.
    intensity_scaling : ndarray, shape (2,)
        The gain and offset from the member's normalised intensities to the template's.
    edge_agreement : float
        The correlation of its edge orientations with the other members': 1 is perfect, 0 is chance.
    overlap_fraction : float
        The fraction of the anatomy over which that was measured.
    findings : tuple of Finding
    in_template : bool
        Whether the member contributes to the template and to its coordinate frame.
    """

    matrix: np.ndarray
    intensity_scaling: np.ndarray
    edge_agreement: float
    overlap_fraction: float
    findings: tuple[Finding, ...]
    in_template: bool


def select_members(is_acceptable: np.ndarray) -> np.ndarray:
    """Return the boolean mask ``is_acceptable``, or a mask of all members if it leaves too few for a group."""
    return is_acceptable if is_acceptable.sum() >= MIN_GROUP_SIZE else np.ones_like(is_acceptable)


def add_outlier_findings(alignments: Sequence[MemberAlignment]) -> list[MemberAlignment]:
    """Add a finding to each member whose edge agreement is far below the others', unless it has failed already."""
    agreements = np.array([alignment.edge_agreement for alignment in alignments])
    return [
        alignment
        if combine_verdicts(alignment.findings) is Verdict.FAILED
        else replace(alignment, findings=collect_findings([check_outlier(agreements, member), *alignment.findings]))
        for member, alignment in enumerate(alignments)
    ]


def check_outlier(agreements: np.ndarray, member: int) -> Finding | None:
    """Report the ``member`` if its entry in the group's edge ``agreements`` is far below their median."""
    if len(agreements) <= MIN_GROUP_SIZE or member not in find_outlier_indices(agreements):
        return None
    agreement, median = float(agreements[member]), float(np.median(agreements))
    message = f"The image is an outlier: its edge agreement is {agreement:.2f}, and the group's median is {median:.2f}."
    values = {"agreement": agreement, "median_agreement": median}
    return Finding(FindingCode.OUTLIER_MEMBER, Verdict.CHECK, message, values)


def check_linear_agreement(agreement: float, median_agreement: float) -> Finding | None:
    """Report a member that matches far worse than the others before any deformation, which can hide a mismatch."""
    limit = MIN_RELATIVE_LINEAR_AGREEMENT * median_agreement
    if agreement >= limit:
        return None
    message = (
        f"After the affine stage its edge agreement is {agreement:.2f}, and the group's median is "
        f"{median_agreement:.2f}. Check that it shows the same anatomy in the same plane."
    )
    values = {"linear_agreement": agreement, "limit": limit}
    return Finding(FindingCode.DISSIMILAR_MEMBER, Verdict.CHECK, message, values)


def report_disconnected_member(partner_names: Sequence[str]) -> Finding:
    """Report a member outside the largest connected set. ``partner_names`` are the members that it does match."""
    if partner_names:
        cause = f"It matches only {join_names(sorted(partner_names))}, and not the rest"
    else:
        cause = "It overlaps no other image"
    message = f"{cause}, so it keeps the pose of its header. Add an image that overlaps both, or remove it."
    return Finding(FindingCode.DISCONNECTED_MEMBER, Verdict.FAILED, message)
