"""Progress reporting and cancellation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .errors import Cancelled

ProgressCallback = Callable[[float, str], object]
"""Called with the completed fraction (0 to 1) and the name of the current step. Returning ``False`` cancels the job."""


@dataclass(frozen=True)
class Progress:
    """The range ``start`` to ``end`` of a job's progress. It is a ``ProgressCallback``, so a nested job can take it."""

    callback: ProgressCallback | None = None
    start: float = 0.0
    end: float = 1.0

    def __call__(self, fraction: float, step: str) -> None:
        if self.callback is not None and self.callback(self._compute_overall_fraction(fraction), step) is False:
            raise Cancelled(f"Cancelled while: {step}")

    def create_subrange(self, start: float, end: float) -> Progress:
        """Return the range between the fractions ``start`` and ``end`` of this one."""
        return Progress(self.callback, self._compute_overall_fraction(start), self._compute_overall_fraction(end))

    def _compute_overall_fraction(self, fraction: float) -> float:
        return self.start + (self.end - self.start) * fraction


NULL_PROGRESS = Progress()  # Reports to no callback.
