"""The verdict of a result, and the findings from which it is derived."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any


class Verdict(StrEnum):
    """How far a result can be trusted. Members compare equal to their strings, and are listed by rising severity."""

    OK = "ok"
    CHECK = "check"
    FAILED = "failed"

    @property
    def rank(self) -> int:
        """The sort key by severity: 0 for ``ok``, 1 for ``check`` and 2 for ``failed``."""
        return list(Verdict).index(self)


class FindingCode(StrEnum):
    """The stable identifier of a finding. Its value, the lower-case name, is stored in ``result.json``."""

    UNCLASSIFIED = auto()  # A reason loaded from a result of release 0.1.0, which stored no codes.
    LOW_OVERLAP = auto()

    # Linear registration
    CLEAR_MATCH = auto()
    WEAK_MATCH = auto()
    NO_MATCH = auto()
    COMPETING_OPTIMUM = auto()
    NOT_CONVERGED = auto()
    WEAK_DIRECTION = auto()
    UNDETERMINED_PARAMETERS = auto()
    NON_RIGID_MOTION = auto()
    SINGLE_SLICES = auto()
    MIRROR_IMAGE = auto()
    SCALE_MISMATCH = auto()
    STATIC_CONTENT = auto()
    INITIAL_POSE_KEPT = auto()

    # Deformable registration
    DEFORMABLE_MATCH = auto()
    WEAK_DEFORMABLE_MATCH = auto()
    NO_DEFORMABLE_MATCH = auto()
    EXTREME_VOLUME_CHANGE = auto()
    IN_PLANE_ONLY = auto()
    LARGE_ERROR_RADIUS = auto()
    LOCAL_UNCERTAINTY = auto()

    # Evaluation of a given transform
    AGREES_WITH_REFERENCE = auto()
    MISALIGNED = auto()
    FOLDING = auto()
    LARGE_LANDMARK_ERROR = auto()

    # Groups and series
    GROUP_MATCH = auto()
    OUTLIER_MEMBER = auto()
    DISSIMILAR_MEMBER = auto()
    DISCONNECTED_MEMBER = auto()
    SERIES_MATCH = auto()
    NO_SERIES_MATCH = auto()
    POOR_FRAME_MATCH = auto()
    FRAME_VOLUME_CHANGE = auto()
    BLANK_FRAME = auto()
    SINGLE_FRAME = auto()
    THIRD_AXIS_IS_TIME = auto()

    # Overlap, model quality and label fusion
    CHANNELS_NUMBERED = auto()
    SINGLE_LABELS_MATCHED = auto()
    NON_FINITE_LABELS = auto()
    EMPTY_LABEL_MAP = auto()
    LABEL_MISSING = auto()
    LABEL_ABSENT = auto()
    NO_LABEL_OVERLAP = auto()
    OUTLIER_LABEL_MAP = auto()
    COMPLEXITY_FROM_OUTLINE = auto()
    SURFACE_THRESHOLDED = auto()
    OVERLAP_LEVEL_NOT_REACHED = auto()
    MODEL_MISSING_VOXELS = auto()
    MODEL_PARTIAL_COVERAGE = auto()
    MODEL_SUBSAMPLED = auto()
    MODEL_DOWNSAMPLED = auto()
    LOW_LABEL_AGREEMENT = auto()
    EMPTY_FUSED_LABEL = auto()
    OVERLAPPING_LABELS = auto()
    FEW_LABEL_MAPS = auto()
    STAPLE_NOT_CONVERGED = auto()
    NO_USABLE_ATLAS = auto()
    ATLAS_EXCLUDED = auto()
    ATLASES_DOUBTFUL = auto()
    LABEL_TRUNCATED = auto()

    # Inputs and batches
    INPUT_REFUSED = auto()


@dataclass(frozen=True)
class Finding:
    """One observation about a result.

    Attributes
    ----------
    code : FindingCode
        What was observed. Scripts test this, because ``message`` can change between releases.
    severity : Verdict
        The best verdict that a result with this finding can have. ``Verdict.OK`` marks information.
    message : str
        The observation in words.
    values : mapping of str to float or str
        The measured values and thresholds. A key ends in its unit where it has one, as in ``radius_mm``.
    """

    code: FindingCode
    severity: Verdict
    message: str
    values: Mapping[str, float | str] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        """Convert the finding to its entry in ``result.json``. JSON has no infinity or NaN, so those are left out."""
        values = {name: value for name, value in self.values.items() if isinstance(value, str) or math.isfinite(value)}
        return {
            "code": self.code.value,
            "severity": self.severity.value,
            "message": self.message,
            "values": values,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Finding:
        """Reverse ``to_record``. A code from a later release becomes ``UNCLASSIFIED``."""
        code = FindingCode(record["code"]) if record["code"] in FindingCode else FindingCode.UNCLASSIFIED
        return cls(code, Verdict(record["severity"]), record["message"], record["values"])


def combine_verdicts(findings: Iterable[Finding]) -> Verdict:
    """Return the worst severity among ``findings``, or ``Verdict.OK`` if there are none."""
    return max((finding.severity for finding in findings), key=lambda severity: severity.rank, default=Verdict.OK)
