"""Settings and scores of model quality: the specificity and generalisation of an appearance model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from ..core.verdict import Finding

MODE_STEPS = (-2, 0, 2)  # Standard deviations at which a mode is shown.


@dataclass(frozen=True, kw_only=True)
class QualityConfig:
    """The options of ``regsure.model_quality``, under the same names. Scores are comparable only if these are equal."""

    samples: int
    modes: int
    distance: str
    radius: float
    neighbourhood: str
    blur: float
    normalise: bool
    voxels: int | None
    seed: int


@dataclass(frozen=True, eq=False)
class Mode:
    """One mode of an appearance model.

    Attributes
    ----------
    variance_share : float
        The mode's fraction of the total variance.
    shape_share : float
        The fraction of the mode's variance that is shape, not intensity.
    slices : tuple of SimpleITK.Image
        A central slice at -2, 0 and +2 standard deviations; empty after the first four modes.
    """

    variance_share: float
    shape_share: float
    slices: tuple[sitk.Image, ...] = field(repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelScores:
    """The scores of one registration. ``regsure.ModelQuality`` documents the fields."""

    specificity: float
    specificity_error: float
    generalisation: float
    generalisation_error: float
    to_original: np.ndarray
    to_sample: np.ndarray
    images: tuple[str, ...]
    modes: tuple[Mode, ...]
    settings: QualityConfig
    voxels: int
    findings: tuple[Finding, ...]


def compute_standard_error(values: np.ndarray) -> float:
    """Compute the standard error of the mean of ``values``."""
    return float(values.std(ddof=1) / math.sqrt(len(values)))
