"""The volume of each fused label, with a range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .label_map import AlignedLabelMaps, Label
from .probability_maps import LabelProbabilities
from .run_length import compute_region_box

RANGE_LEVEL = 0.95  # The probability that the range of a segmented volume contains the true volume.


@dataclass(frozen=True, kw_only=True)
class LabelVolume:
    """The volume of one label, in mm³ (mm² in 2D).

    Attributes
    ----------
    label : int or str
        The label value if all maps agree on it, otherwise ``name``.
    name : str
        Display name.
    value : int
        The label's value in the fused label map.
    volume : float
        The volume of the voxels at which it is the most probable label.
    low, high : float or None
        The range of the volume, which always contains ``volume``. For `fuse_labels`, the smallest and the largest
        volume in any map. For `segment_from_atlases`, a 95% prediction interval; ``None`` for a single atlas.
    """

    label: Label
    name: str
    value: int
    volume: float
    low: float | None
    high: float | None


def measure_consensus_volumes(probabilities: LabelProbabilities, aligned: AlignedLabelMaps) -> tuple[LabelVolume, ...]:
    """Measure each label of a consensus. Its range is that of the fused maps."""
    map_volumes = _tabulate_volumes(aligned)
    return _build_volumes(probabilities, np.column_stack([map_volumes.min(axis=1), map_volumes.max(axis=1)]))


def measure_segmented_volumes(probabilities: LabelProbabilities, aligned: AlignedLabelMaps) -> tuple[LabelVolume, ...]:
    """Measure each label of a segmentation from the registered atlases ``aligned``.

    The image's true labels are taken as exchangeable with those of one more registered atlas. The range is therefore
    Student's prediction interval for one further volume, from the volumes of the registered atlases.
    """
    from scipy.special import stdtrit

    atlas_count, atlas_volumes = len(aligned.map_names), _tabulate_volumes(aligned)
    if atlas_count < 2:
        return _build_volumes(probabilities, None)
    quantile = stdtrit(atlas_count - 1, (1 + RANGE_LEVEL) / 2)
    half_widths = quantile * atlas_volumes.std(axis=1, ddof=1) * np.sqrt(1 + 1 / atlas_count)
    means = atlas_volumes.mean(axis=1)
    return _build_volumes(probabilities, np.column_stack([np.maximum(means - half_widths, 0), means + half_widths]))


def _tabulate_volumes(aligned: AlignedLabelMaps) -> np.ndarray:
    return np.array([[region.volume for region in row] for row in aligned.regions]) * aligned.grid.spacing.prod()


def _build_volumes(probabilities: LabelProbabilities, ranges: np.ndarray | None) -> tuple[LabelVolume, ...]:
    """Build the rows. ``ranges``, shape (label_count, 2), are extended to contain each label's own volume."""
    voxel_volume, rows = float(probabilities.grid.spacing.prod()), []
    for index, (region, value) in enumerate(zip(probabilities.regions, probabilities.numbers, strict=True)):
        volume = 0.0
        if region.volume:
            layer = probabilities.label_layers[probabilities.layers[index]]
            volume = int(np.count_nonzero(layer[compute_region_box(region, layer.shape)] == value)) * voxel_volume
        row = LabelVolume(
            label=probabilities.labels[index],
            name=probabilities.names[index],
            value=value,
            volume=volume,
            low=None if ranges is None else min(volume, float(ranges[index, 0])),
            high=None if ranges is None else max(volume, float(ranges[index, 1])),
        )
        rows.append(row)
    return tuple(rows)
