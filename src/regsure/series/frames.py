"""The input of both motion models, and their summary of each frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.verdict import Finding, Verdict, combine_verdicts
from ..images.grid import Grid
from ..images.volume import Volume


@dataclass(frozen=True, eq=False)
class FrameSource:
    """A series whose frames are loaded on demand.

    Attributes
    ----------
    frame_count : int
    load_volume : callable
        Returns the frame at an index, or ``None`` if it is blank.
    grid : Grid
        The grid of the corrected series.
    mask : ndarray or None
        The voxels of ``grid`` that are compared.
    reference_index : int or None
        The frame whose position the corrected series keeps, or ``None`` for the mean position.
    """

    frame_count: int
    load_volume: Callable[[int], Volume | None]
    grid: Grid
    mask: np.ndarray | None = None
    reference_index: int | None = None


@dataclass(frozen=True)
class FrameMotion:
    """The displacement of one frame from the corrected series, over the anatomy.

    Attributes
    ----------
    mean, largest : float
        The mean and the maximum length of the displacement, in mm.
    shift : tuple of float
        The mean displacement vector, in LPS mm.
    match : float
        The correlation of the frame's fine structure with its reference image: 1 is perfect, 0 is chance.
    findings : tuple of Finding
        The outcome of the frame's checks.
    """

    mean: float
    largest: float
    shift: tuple[float, ...]
    match: float
    findings: tuple[Finding, ...] = ()

    @classmethod
    def from_displacements(
        cls, displacements: np.ndarray, weights: np.ndarray, match: float, findings: tuple[Finding, ...]
    ) -> FrameMotion:
        """Summarise ``displacements`` (d, n) in LPS mm. ``weights`` (n,) are the amount of anatomy at each point."""
        lengths, weights = np.linalg.norm(displacements, axis=0), weights / weights.sum()
        return cls(
            mean=float(lengths @ weights),
            largest=float(lengths[weights >= 0.5 * weights.mean()].max()),
            shift=tuple((displacements @ weights).tolist()),
            match=float(match),
            findings=findings,
        )

    @property
    def verdict(self) -> Verdict:
        """The worst severity among the findings."""
        return combine_verdicts(self.findings)

    @property
    def doubt(self) -> str:
        """The messages of the findings that make the verdict worse than ``ok``; empty if there are none."""
        return " ".join(finding.message for finding in self.findings if finding.severity != Verdict.OK)


def select_frames(frames: Volume, indices: slice | list[int]) -> Volume:
    """Select layers of a stack of frames. The stack's mask, if it has one, is a single layer for all frames."""
    values = frames.values[indices]
    return Volume(
        values,
        frames.grid,
        valid_fraction=None if frames.valid_fraction is None else frames.valid_fraction[indices],
        mask=None if frames.mask is None else np.broadcast_to(frames.mask, values.shape),
    )
