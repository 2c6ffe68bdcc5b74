"""Edge agreement: a measure of alignment that holds across modalities and that no linear metric optimises."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..metrics.orientation import correlate_orientations
from ..metrics.sampling import sample_image
from .image_pair import MIN_SAMPLE_COUNT, ImagePair

AGREEMENT_SAMPLE_COUNT = 5000  # Gives a sampling error of about 0.01.


@dataclass(frozen=True)
class EdgeAgreement:
    """The correlation of two images' unsigned gradient orientations at one pose and pyramid level.

    Attributes
    ----------
    value : float
        1 if all orientations coincide, and 0 on average for unrelated images.
    voxel_count : float
        Number of compared voxels.
    overlap : float
        Fraction of the smaller image's sampling mask that was compared.
    """

    value: float
    voxel_count: float
    overlap: float

    @property
    def evidence(self) -> float:
        """A score, proportional to a z-score, that ranks poses with different overlaps at one level."""
        return self.value * float(np.sqrt(self.voxel_count))


def compute_edge_agreement(
    pair: ImagePair, spacing: float, matrix: np.ndarray, max_sample_count: int = AGREEMENT_SAMPLE_COUNT
) -> EdgeAgreement:
    """Compute the edge agreement at the pose ``matrix`` and the pyramid level of ``spacing`` mm."""
    samples = pair.draw_samples(spacing, matrix, max_sample_count)
    if samples.count < MIN_SAMPLE_COUNT:
        return EdgeAgreement(0.0, 0.0, 0.0)
    moving = sample_image(pair.moving.get_level(spacing), samples.points, matrix)
    value = correlate_orientations(
        pair.project_gradient(samples.fixed.gradient), pair.project_gradient(moving.gradient)
    )
    return EdgeAgreement(value, samples.voxel_count, pair.compute_overlap(samples, spacing))
