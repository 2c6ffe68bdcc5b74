"""Ranking of registrations of one set of images by specificity, with paired standard errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .model_scores import ModelScores, compute_standard_error

SIGNIFICANT_GAP = 2.0  # Standard errors: a two-sided test at about the 5% level.


@dataclass(frozen=True, kw_only=True)
class Rank[Scores: ModelScores]:
    """One registration in a ranking.

    Attributes
    ----------
    rank : int
        Position in order of specificity, from 1.
    name : str
        The registration's name.
    quality : ModelQuality
        Its scores.
    specificity_gap, generalisation_gap : float
        Its scores minus those of the first registration.
    specificity_gap_error, generalisation_gap_error : float
        Standard errors of the gaps, paired by sample and by image respectively.
    """

    rank: int
    name: str
    quality: Scores
    specificity_gap: float
    specificity_gap_error: float
    generalisation_gap: float
    generalisation_gap_error: float

    @property
    def clearly_worse(self) -> bool:
        """Whether specificity is significantly worse than the first's, and generalisation not significantly better."""
        return (
            self.specificity_gap > SIGNIFICANT_GAP * self.specificity_gap_error
            and self.generalisation_gap >= -SIGNIFICANT_GAP * self.generalisation_gap_error
        )


def rank_by_specificity[Scores: ModelScores](scores: Mapping[str, Scores]) -> tuple[Rank[Scores], ...]:
    """Rank registrations that were scored on the same voxels and with the same random draws."""
    names = sorted(scores, key=lambda name: scores[name].specificity)
    best, rows = scores[names[0]], []
    for rank, name in enumerate(names, 1):
        gaps_by_sample = scores[name].to_original - best.to_original
        gaps_by_image = scores[name].to_sample - best.to_sample
        row = Rank(
            rank=rank,
            name=name,
            quality=scores[name],
            specificity_gap=float(gaps_by_sample.mean()),
            specificity_gap_error=compute_standard_error(gaps_by_sample),
            generalisation_gap=float(gaps_by_image.mean()),
            generalisation_gap_error=compute_standard_error(gaps_by_image),
        )
        rows.append(row)
    return tuple(rows)
