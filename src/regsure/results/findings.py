"""The findings of a result, and their stored form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.verdict import Finding, FindingCode, Verdict, combine_verdicts
from ..files.records import Record


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HasFindings:
    """Derives ``verdict`` and ``reasons`` from ``findings``, so that the three cannot disagree."""

    findings: tuple[Finding, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The worst severity among the findings: ``"ok"``, ``"check"`` or ``"failed"``."""
        return combine_verdicts(self.findings)

    @property
    def reasons(self) -> tuple[str, ...]:
        """The message of each finding."""
        return tuple(finding.message for finding in self.findings)


def encode_findings(findings: Iterable[Finding]) -> list[Record]:
    """Convert findings to their stored form."""
    return [finding.to_record() for finding in findings]


def decode_findings(record: Mapping[str, Any]) -> tuple[Finding, ...]:
    """Read the ``findings`` of a record.

    Version 1 of each format has only ``verdict`` and ``reasons``. Each reason then becomes a finding with the code
    ``UNCLASSIFIED`` and the verdict as its severity.
    """
    if "findings" not in record:
        severity = Verdict(record.get("verdict", Verdict.OK))
        reasons = record.get("reasons") or ([] if severity is Verdict.OK else ["No reason was stored."])
        return tuple(Finding(FindingCode.UNCLASSIFIED, severity, reason, {}) for reason in reasons)
    return tuple(map(Finding.from_record, record["findings"]))
