"""Label maps: one map on its own grid, and several maps with matched labels on a common grid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..core.verdict import Finding
from ..images.grid import Grid
from .run_length import RunLengthRegion

Label = int | str
"""A label value, or the name of a segment."""


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The regions of one label map, probability map or segmentation.

    Attributes
    ----------
    name : str
        Display name of the map.
    grid : Grid
        The grid of the regions.
    regions : dict
        The region of each label value or segment name.
    label_names : mapping of int to str
        Names of label values, from a colour table.
    is_anonymous : bool
        Whether the map is a scalar probability map: one region, stored under 1, with no label value of its own.
    has_channels : bool
        Whether the keys of ``regions`` are channel numbers, from 1, and not yet label values.
    missing_voxel_count : int
        Number of NaN or infinite voxels, which belong to no label.
    """

    name: str
    grid: Grid
    regions: dict[Label, RunLengthRegion]
    label_names: Mapping[int, str] = field(default_factory=dict)
    is_anonymous: bool = False
    has_channels: bool = False
    missing_voxel_count: int = 0


@dataclass(frozen=True, eq=False)
class AlignedLabelMaps:
    """Several label maps on one grid, with their labels matched. Each label is non-empty in at least one map.

    Attributes
    ----------
    grid : Grid
        The common grid.
    map_names : tuple of str
        Display name of each map.
    labels : tuple of int or str
        The value of each label if all maps agree on it, otherwise its name.
    label_names : tuple of str
        Display name of each label.
    regions : list of list of RunLengthRegion
        Indexed ``[label_index][map_index]``.
    absent_labels : tuple of str
        Names of the labels that were declared or requested, and that no map has.
    missing_voxel_counts : tuple of int
        Number of NaN or infinite voxels of each map.
    findings : tuple of Finding
        What was assumed or found missing when the maps were read and matched.
    mask : ndarray of bool, shape ``grid.shape``, or None
        The voxels to which the regions were restricted.
    """

    grid: Grid
    map_names: tuple[str, ...]
    labels: tuple[Label, ...]
    label_names: tuple[str, ...]
    regions: list[list[RunLengthRegion]]
    absent_labels: tuple[str, ...]
    missing_voxel_counts: tuple[int, ...]
    findings: tuple[Finding, ...]
    mask: np.ndarray | None = None
