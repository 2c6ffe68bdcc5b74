"""The probability of each label at each voxel: a probabilistic atlas, or the outcome of label fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError, join_names
from ..images.grid import Grid
from ..images.smoothing import smooth_array
from .correspondence import normalise_label_name
from .label_map import AlignedLabelMaps, Label
from .run_length import (
    EMPTY_REGION,
    Box,
    RegionTable,
    RunLengthRegion,
    are_all_crisp,
    compute_union,
    decode_dense,
    decode_region,
    encode_region_in_box,
    expand_box,
    get_box_start,
    shift_box,
    sum_regions,
)

# A tie goes to the label that is more probable in the neighbourhood. The weight is below one vote of 2,000 maps.
TIE_BREAK_WEIGHT = 1e-4
TIE_BREAK_SIGMA_VOXELS = 1.0
# Labels of one map overlap where their memberships sum to more. The margin over 1 absorbs 8-bit rounding.
MAX_MEMBERSHIP_SUM = 1.1


@dataclass(frozen=True, eq=False, repr=False)
class LabelProbabilities:
    """The probability of each label on one grid.

    Attributes
    ----------
    grid : Grid
        The grid of the probabilities.
    labels : tuple of int or str
        The label values, or the names of segments.
    names : tuple of str
        Display name of each label.
    regions : sequence of RunLengthRegion
        The probabilities of each label.
    layers : tuple of int
        The layer of each label. Labels of one layer exclude each other; labels of different layers may overlap.
    """

    grid: Grid
    labels: tuple[Label, ...]
    names: tuple[str, ...]
    regions: Sequence[RunLengthRegion]
    layers: tuple[int, ...]

    def __repr__(self) -> str:
        return f"LabelProbabilities({len(self.labels)} labels)"

    @property
    def numbers(self) -> tuple[int, ...]:
        """The value of each label in ``most_likely``: its own or, if any label has only a name, its position from 1."""
        values = tuple(label for label in self.labels if isinstance(label, int))
        return values if len(values) == len(self.labels) else tuple(range(1, len(self.labels) + 1))

    def probability(self, label: Label) -> sitk.Image:
        """Return the probability of the label with this value or name, as a float32 image from 0 to 1."""
        names = [normalise_label_name(name) for name in self.names]
        if label in self.labels:
            index = self.labels.index(label)
        elif normalise_label_name(str(label)) in names:
            index = names.index(normalise_label_name(str(label)))
        else:
            raise InputError(f"There is no label {label!r}. Choose from: {join_names(self.names)}.")
        return self.grid.create_image(decode_dense(self.regions[index], self.grid.shape).astype(np.float32, copy=False))

    @cached_property
    def most_likely(self) -> sitk.Image:
        """The entry of ``numbers`` of each voxel's most probable label, or 0 where the background is more probable.

        Where layers overlap, the later layer, which holds the smaller labels, is on top.
        """
        labels, *other_layers = self.label_layers
        for layer_labels in other_layers:
            labels = np.where(layer_labels != 0, layer_labels, labels)
        return self.grid.create_image(labels)

    @cached_property
    def label_layers(self) -> list[np.ndarray]:
        """For each layer, the entry of ``numbers`` of each voxel's most probable label."""
        dtype = np.result_type(np.uint8, *map(np.min_scalar_type, self.numbers))
        return [
            select_most_probable(
                [self.regions[index] for index in indices], np.array(self.numbers, dtype)[indices], self.grid.shape
            )
            for indices in group_by_layer(self.layers)
        ]

    def compute_uncertainty(self) -> np.ndarray:
        """Compute the probability that a voxel's most probable label is wrong; over layers, the largest."""
        uncertainty = np.zeros(self.grid.shape, np.float32)
        for indices in group_by_layer(self.layers):
            background, maximum = np.ones(self.grid.shape, np.float32), np.zeros(self.grid.shape, np.float32)
            for region in (self.regions[index] for index in indices):
                if region.volume:
                    probabilities, box = decode_region(region, self.grid.shape)
                    background[box] -= probabilities
                    np.maximum(maximum[box], probabilities, out=maximum[box])
            np.maximum(uncertainty, 1 - np.maximum(maximum, background), out=uncertainty)
        return uncertainty


def group_by_layer(layers: Sequence[int]) -> list[list[int]]:
    """Return the label indices of each layer."""
    return [[index for index, layer in enumerate(layers) if layer == current] for current in sorted(set(layers))]


def select_most_probable(regions: Sequence[RunLengthRegion], values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return, for each voxel, the entry of ``values`` of the most probable of mutually exclusive ``regions``.

    The background, with value 0, has the probability that the regions leave.
    """
    background_scores = np.full(shape, 1 + TIE_BREAK_WEIGHT, np.float32)
    best_scores, selected = np.zeros(shape, np.float32), np.zeros(shape, values.dtype)
    for region, value in zip(regions, values, strict=True):
        if not region.volume:
            continue
        scores, box = _compute_tie_broken_scores(region, shape)
        background_scores[box] -= scores
        selected[box][scores > best_scores[box]] = value
        np.maximum(best_scores[box], scores, out=best_scores[box])
    selected[background_scores >= best_scores] = 0
    return selected


def _compute_tie_broken_scores(region: RunLengthRegion, shape: tuple[int, ...]) -> tuple[np.ndarray, Box]:
    margins = np.where(np.array(shape) > 1, round(2 * TIE_BREAK_SIGMA_VOXELS), 0)
    probabilities, padded_box = decode_region(region, shape, margins)
    scores = probabilities + TIE_BREAK_WEIGHT * smooth_array(probabilities, [TIE_BREAK_SIGMA_VOXELS] * len(shape))
    box = expand_box(padded_box, -margins)
    return scores[shift_box(box, -get_box_start(padded_box))].astype(np.float32, copy=False), box


def average_regions(regions: Sequence[RunLengthRegion], shape: tuple[int, ...]) -> RunLengthRegion:
    """Compute the mean membership of one label over maps."""
    if not any(region.volume for region in regions):
        return EMPTY_REGION
    total, box = sum_regions(regions, shape)
    return encode_region_in_box(np.minimum(total / len(regions), 1).astype(np.float32, copy=False), box, shape)


def average_label_maps(aligned: AlignedLabelMaps, map_indices: Sequence[int] | None = None) -> LabelProbabilities:
    """Compute each label's mean membership over the maps at ``map_indices``, by default all: a vote."""
    indices = range(len(aligned.map_names)) if map_indices is None else map_indices
    regions = [average_regions([row[index] for index in indices], aligned.grid.shape) for row in aligned.regions]
    return LabelProbabilities(aligned.grid, aligned.labels, aligned.label_names, regions, assign_layers(aligned))


def assign_layers(aligned: AlignedLabelMaps) -> tuple[int, ...]:
    """Assign labels to layers so that no two labels of one layer overlap in any map. Larger labels come first."""
    regions, shape = aligned.regions, aligned.grid.shape
    if not _has_overlap(regions, shape):
        return (0,) * len(regions)
    layer_rows: list[list[Sequence[RunLengthRegion]]] = []
    layers = [0] * len(regions)
    for index in np.argsort([-sum(region.volume for region in row) for row in regions], kind="stable").tolist():
        row = regions[index]
        free_layers = (layer for layer, rows in enumerate(layer_rows) if not _has_overlap([*rows, row], shape))
        layers[index] = next(free_layers, len(layer_rows))
        if layers[index] == len(layer_rows):
            layer_rows.append([])
        layer_rows[layers[index]].append(row)
    return tuple(layers)


def _has_overlap(regions: RegionTable, shape: tuple[int, ...]) -> bool:
    """Return whether the memberships of the labels sum to more than 1 in any map."""
    for map_regions in zip(*regions, strict=True):
        present = [region for region in map_regions if region.volume]
        if len(present) < 2:
            continue
        if are_all_crisp(present):
            if sum(region.volume for region in present) > compute_union(present).volume:
                return True
        elif sum_regions(present, shape)[0].max() > MAX_MEMBERSHIP_SUM:
            return True
    return False
