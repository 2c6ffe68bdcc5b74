"""The values of an overlap. Volumes are in mm³ (mm² in 2D), and distances and points in LPS mm."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.verdict import Finding
from ..labels.label_map import Label
from .distances import Point
from .tolerance import Tolerance


def convert_tanimoto_to_dice(tanimoto: float) -> float:
    """Convert a Tanimoto (Jaccard) coefficient to the Dice coefficient of the same sets."""
    return 2 * tanimoto / (1 + tanimoto)


@dataclass(frozen=True, repr=False, kw_only=True)
class LabelOverlap:
    """The overlap of one label. A value that was not requested, or does not exist, is ``None``.

    Attributes
    ----------
    label : int or str
        The label value if all maps agree on it, otherwise ``name``.
    name : str
        Display name.
    tanimoto, dice : float
        Accumulated over pairs of maps, from 0 to 1.
    standard_error : float or None
        Jackknife standard error of ``tanimoto``, from three maps up.
    weight : float
        The label's fraction of the denominator of the accumulated overlap.
    volumes : tuple of float
        The label's volume in each map, in mm³.
    centroids : tuple
        The label's centroid in each map, in the common space, in LPS mm; ``None`` for a map without the label.
    centroid_distance : float or None
        Distance between the two centroids, in mm. For more maps, the mean over the pairs that have the label.
    hausdorff, hd95, mean_surface_distance : float or None
        Maximum, 95th percentile and mean of the distances between the two surfaces, in mm.
    tolerance : Tolerance or None
        The overlap within the tolerance.
    """

    label: Label
    name: str
    tanimoto: float
    dice: float
    standard_error: float | None
    weight: float
    volumes: tuple[float, ...]
    centroids: tuple[Point | None, ...]
    centroid_distance: float | None
    hausdorff: float | None = None
    hd95: float | None = None
    mean_surface_distance: float | None = None
    tolerance: Tolerance | None = None

    def __repr__(self) -> str:
        return f"LabelOverlap({self.label!r}, tanimoto={self.tanimoto:.4f}, dice={self.dice:.4f})"


@dataclass(frozen=True)
class MapAgreement:
    """How well one label map agrees with the others.

    Attributes
    ----------
    name : str
        Display name of the map.
    tanimoto : float
        Accumulated over the pairs that include the map.
    outlier : bool
        Whether ``tanimoto`` is far below that of the other maps.
    missing : int
        Number of NaN or infinite voxels.
    """

    name: str
    tanimoto: float
    outlier: bool
    missing: int


@dataclass(frozen=True, eq=False, kw_only=True)
class OverlapScores:
    """The scores of a comparison. ``regsure.Overlap`` documents the fields."""

    tanimoto: float
    dice: float
    standard_error: float | None
    weighting: str
    labels: tuple[LabelOverlap, ...]
    absent: tuple[str, ...]
    maps: tuple[MapAgreement, ...]
    fuzzy: bool
    spacing: tuple[float, ...]
    tolerance: Tolerance | None
    findings: tuple[Finding, ...]
