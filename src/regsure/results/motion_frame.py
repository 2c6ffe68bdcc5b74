"""One frame of a motion result, and its stored form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..confidence.linear_error import compute_ignorance_sigma
from ..confidence.quantiles import compute_half_widths
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.records import Record
from ..images.grid import Grid
from ..series.frames import FrameMotion
from .estimate_source import EstimateSource, SavedDeformation
from .findings import decode_findings, encode_findings
from .linear import LinearEstimate, LinearResult
from .stored import StoredResult
from .transform_estimate import DEFAULT_LEVEL

FRAME_STEM = "frame-{:04}"
MOTION_FILE = "motion.csv"
_UNCORRECTED_CODES = (FindingCode.BLANK_FRAME, FindingCode.SINGLE_FRAME)
_DEGREES_OF_FREEDOM_TABLE = np.geomspace(1, 1e4, 200)  # Interpolating in it gives a t quantile to 0.1%.


@dataclass(frozen=True, eq=False)
class FrameResult:
    """A frame's ``motion``, the source of its estimate, and its number of voxels without data."""

    motion: FrameMotion
    estimate_source: EstimateSource
    missing_voxel_count: int

    @property
    def fit(self) -> LinearResult | None:
        """The estimate of the rigid model, unless the frame was not corrected."""
        is_corrected = not any(finding.code in _UNCORRECTED_CODES for finding in self.motion.findings)
        if is_corrected and isinstance(self.estimate_source, LinearEstimate):
            return LinearResult.from_estimate(self.estimate_source)
        return None

    def to_record(self, level: float) -> Record:
        """Return the frame's entry in ``result.json``, with intervals at confidence ``level``."""
        motion, source = self.motion, self.estimate_source
        return (source.encode_estimate(level) if isinstance(source, LinearEstimate) else {}) | {
            "mean": motion.mean,
            "largest": motion.largest,
            "shift": motion.shift,
            "match": motion.match,
            "doubt": motion.doubt,
            "findings": encode_findings(motion.findings),
            "missing_voxels": self.missing_voxel_count,
        }


def decode_frames(record: Record, grid: Grid, stored: StoredResult) -> tuple[FrameResult, ...]:
    """Read the frames of a motion record, of any version."""
    entries = record["frames"]
    if record["format_version"] == 1:
        table_rows = stored.read_table(MOTION_FILE)
        entries = [
            _upgrade_frame(entry, row, record["model"], grid) for entry, row in zip(entries, table_rows, strict=True)
        ]
    frames = []
    for index, entry in enumerate(entries):
        motion = FrameMotion(
            entry["mean"], entry["largest"], tuple(entry["shift"]), entry["match"], decode_findings(entry)
        )
        source: EstimateSource
        if "parameters" in entry:
            source = LinearEstimate.decode_estimate(entry, grid)
        else:
            source = SavedDeformation(stored, FRAME_STEM.format(index))
        frames.append(FrameResult(motion, source, entry["missing_voxels"]))
    return tuple(frames)


def _upgrade_frame(entry: Record, table_row: Mapping[str, str], model: str, grid: Grid) -> dict[str, Any]:
    """Add the keys that version 1 lacks. It stores no estimate for an uncorrected frame of a rigid series."""
    code = FindingCode.BLANK_FRAME if entry["doubt"] == "is blank" else FindingCode.UNCLASSIFIED
    entry = entry | {
        "findings": encode_findings([Finding(code, Verdict.CHECK, entry["doubt"])] if entry["doubt"] else [])
    }
    if model != "rigid":
        return entry
    if "parameters" in entry:
        degrees_of_freedom = _recover_degrees_of_freedom(entry, table_row, grid.dimension)
    else:
        parameter_count, degrees_of_freedom = 3 * (grid.dimension - 1), _DEGREES_OF_FREEDOM_TABLE[-1]
        variances = [1.0] * (parameter_count - grid.dimension) + [compute_ignorance_sigma(grid) ** 2] * grid.dimension
        entry |= {"parameters": [0.0] * parameter_count, "covariance": np.diag(variances)}
    return entry | {
        "model": model,
        "centre": grid.centre,
        "degrees_of_freedom": degrees_of_freedom,
        "undetermined": (),
        **dict.fromkeys(["metric", "final_metric"], "unknown"),
        **dict.fromkeys(["metric_value", "overlap", "residual"]),
        "spacing": float(grid.spacing.min()),
        "edge_agreement": entry["match"],
        "missing": (0, entry["missing_voxels"]),
    }


def _recover_degrees_of_freedom(entry: Record, table_row: Mapping[str, str], dimension: int) -> float:
    """Find the degrees of freedom for which the stored covariance gives the interval in the stored table."""
    half_width = (float(table_row["translation x high 95%"]) - float(table_row["translation x low 95%"])) / 2
    variance = np.array([[entry["covariance"][-dimension][-dimension]]])
    half_widths = [compute_half_widths(variance, count, DEFAULT_LEVEL)[0] for count in _DEGREES_OF_FREEDOM_TABLE[::-1]]
    return float(np.interp(half_width, half_widths, _DEGREES_OF_FREEDOM_TABLE[::-1]))
