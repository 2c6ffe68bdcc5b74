"""Alignment scores that are the same for every data term, and the verdict rules for overlap and distortion."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.verdict import Finding, FindingCode, Verdict
from ..metrics.features import correlate_channels
from .domain import get_voxel_weights
from .warped_level import WarpedLevel

# Design limits.
MIN_OVERLAP_FRACTION = 0.3
MAX_VOLUME_RATIO = 5.0
MAX_DISTORTED_FRACTION = 0.1


@dataclass(frozen=True)
class AlignmentScores:
    """The measurements behind the verdict of a deformable registration.

    Attributes
    ----------
    linear, elastic : float
        Correlation of edge orientations after the linear stage and after the deformation: 1 is perfect, 0 is chance.
    overlap : float
        Fraction of the fixed image's edges that map into the moving image.
    distorted : float
        Fraction of those edges at which the volume changes by more than ``MAX_VOLUME_RATIO``.
    """

    linear: float
    elastic: float
    overlap: float
    distorted: float


def compute_alignment_scores(pair: WarpedLevel) -> AlignmentScores:
    """Score the field of ``pair``."""
    fixed_edges, moving_edges = pair.level.orientations
    fixed_weights, moving_weights, overlap_weights = map(get_voxel_weights, (*pair.level.stacks, pair.warped))

    def correlate_edges(edges: np.ndarray, weights: np.ndarray) -> float:
        return correlate_channels(fixed_edges, edges, fixed_weights * (weights > 0.9))

    edge_energy = np.einsum("c...,c...->...", fixed_edges, fixed_edges) * fixed_weights
    shared_energy = edge_energy * overlap_weights
    volume_ratios = pair.dense_field.compute_jacobian_determinant()
    is_distorted = (volume_ratios > MAX_VOLUME_RATIO) | (volume_ratios < 1 / MAX_VOLUME_RATIO)
    return AlignmentScores(
        linear=correlate_edges(moving_edges, moving_weights),
        elastic=correlate_edges(pair.warped_orientations, overlap_weights),
        overlap=float(shared_energy.sum() / (edge_energy.sum() + 1e-9)),
        distorted=float(shared_energy[is_distorted].sum() / (shared_energy.sum() + 1e-9)),
    )


def check_overlap(scores: AlignmentScores) -> Finding | None:
    """Report a field that is mostly extrapolated."""
    if scores.overlap >= MIN_OVERLAP_FRACTION:
        return None
    return Finding(
        FindingCode.LOW_OVERLAP,
        Verdict.CHECK,
        f"Only {scores.overlap:.0%} of the fixed anatomy lies in the moving image. The rest is extrapolated.",
        {"overlap_fraction": scores.overlap, "threshold": MIN_OVERLAP_FRACTION},
    )


def check_distortion(scores: AlignmentScores) -> Finding | None:
    """Report widespread extreme compression or expansion."""
    if scores.distorted <= MAX_DISTORTED_FRACTION:
        return None
    return Finding(
        FindingCode.EXTREME_VOLUME_CHANGE,
        Verdict.CHECK,
        f"The volume of {scores.distorted:.0%} of the anatomy changes by a factor of more than {MAX_VOLUME_RATIO:g}. "
        "Raise `smoothness`.",
        {"distorted_fraction": scores.distorted, "threshold": MAX_DISTORTED_FRACTION},
    )
