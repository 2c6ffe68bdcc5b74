"""The verdict rules that are particular to series: a frame compared with the others, and the series as a whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.errors import join_names
from ..core.verdict import Finding, FindingCode, Verdict
from .frames import FrameMotion

# The limits were chosen on the perfusion phantoms, on noise and on series with unrelated frames.
MIN_MATCH, MIN_RELATIVE_MATCH = 0.25, 0.6  # Of a frame: absolute, and as a fraction of the series' median.
MIN_MEDIAN_MATCH = 0.2
MAX_VOLUME_CHANGE = 0.25  # Root mean square of the logarithm of the Jacobian determinant, over the anatomy.


def check_frame_match(match: float, median_match: float) -> Finding | None:
    """Report a frame that the other frames predict poorly."""
    limit = max(MIN_MATCH, MIN_RELATIVE_MATCH * median_match)
    if match >= limit:
        return None
    message = f"The frame matches the other frames poorly (correlation {match:.2f}, limit {limit:.2f})."
    return Finding(FindingCode.POOR_FRAME_MATCH, Verdict.CHECK, message, {"match": match, "limit": limit})


def check_volume_change(volume_change: float) -> Finding | None:
    """Report a field that compresses or expands tissue more than breathing does."""
    if volume_change <= MAX_VOLUME_CHANGE:
        return None
    message = f"The field changes the tissue's volume by about {volume_change:.0%}. Raise `smoothness`."
    values = {"volume_change": volume_change, "limit": MAX_VOLUME_CHANGE}
    return Finding(FindingCode.FRAME_VOLUME_CHANGE, Verdict.CHECK, message, values)


def report_uncorrected_frame(is_blank: bool) -> Finding:
    """Report a frame that keeps the identity transform."""
    if is_blank:
        return Finding(FindingCode.BLANK_FRAME, Verdict.CHECK, "The frame is blank, so it was not corrected.")
    message = "No other frame shows anatomy, so the frame was not corrected."
    return Finding(FindingCode.SINGLE_FRAME, Verdict.CHECK, message)


def summarise_frames(motions: Sequence[FrameMotion]) -> list[Finding]:
    """Return the findings of a series: one for its median match, and one for each kind of doubtful frame.

    A frame that fails makes the series ``check``, because the other frames remain usable.
    """
    frames_by_code: dict[FindingCode, dict[int, Finding]] = {}
    for index, motion in enumerate(motions):
        for finding in motion.findings:
            if finding.severity != Verdict.OK:
                frames_by_code.setdefault(finding.code, {})[index] = finding
    findings = [_merge_frame_findings(frame_findings) for frame_findings in frames_by_code.values()]
    if matches := [motion.match for motion in motions if motion.match]:
        findings.append(_check_median_match(float(np.median(matches))))
    return findings


def _merge_frame_findings(findings_by_frame: dict[int, Finding]) -> Finding:
    """Return the first frame's finding, with a list of all frames that have one of its kind."""
    (first_index, finding), *other_frames = findings_by_frame.items()
    message = f"Frame {first_index}, counted from 0: {finding.message}"
    if other_frames:
        message += f" Also frames: {join_names([str(index) for index, _ in other_frames])}."
    values = {**finding.values, "frame": first_index, "frame_count": len(findings_by_frame)}
    return Finding(finding.code, Verdict.CHECK, message, values)


def _check_median_match(median_match: float) -> Finding:
    message = f"The median frame matches its reference image at {median_match:.2f} (1 is perfect, 0 is chance)."
    values = {"match": median_match, "limit": MIN_MEDIAN_MATCH}
    if median_match >= MIN_MEDIAN_MATCH:
        return Finding(FindingCode.SERIES_MATCH, Verdict.OK, message, values)
    message += " The frames share too little structure. Check that they belong to one series."
    return Finding(FindingCode.NO_SERIES_MATCH, Verdict.FAILED, message, values)
