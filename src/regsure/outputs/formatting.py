"""Text forms of verdicts, lengths and numbers."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.verdict import Verdict


def format_verdict_counts(verdicts: Sequence[str]) -> str:
    """Count each verdict, as in ``"7 ok, 2 to check"``."""
    labels = {Verdict.OK: "ok", Verdict.CHECK: "to check", Verdict.FAILED: "failed"}
    return ", ".join(f"{verdicts.count(verdict)} {label}" for verdict, label in labels.items() if verdict in verdicts)


def format_length(length: float) -> str:
    """Format a length in mm with two significant digits, or from 10 mm on as a whole number."""
    return f"{length:.2g} mm" if length < 10 else f"{length:.0f} mm"
