"""Pack the segments of a SEG or an RTSTRUCT into the layers of one segmentation image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid
from ..limits import check_voxel_count
from ..paths import Choice, InputPath
from ..segments import Segment, set_segment_metadata

type SliceMasks = Mapping[int, np.ndarray]
"""One segment: a boolean array ``(rows, columns)`` for each slice index that it occupies."""


def select_segment_names(names: Mapping[int, str], source: InputPath) -> dict[int, str]:
    """Return distinct names by segment number: all of them, or the one that the ``segment`` selector picks."""
    name_counts = Counter(names.values())
    distinct_names = {
        number: name if name and name_counts[name] == 1 else f"{name or 'Segment'} {number}"
        for number, name in names.items()
    }
    if "segment" not in source.selectors:
        return distinct_names
    choices = [Choice({number: name}, (name, str(number))) for number, name in distinct_names.items()]
    return source.select("segment", "segments", choices)


def pack_layers(names: Mapping[int, str], masks: Iterable[SliceMasks], grid: Grid, source: InputPath) -> sitk.Image:
    """Build a segmentation in which each segment is in the first layer where it overlaps no other.

    ``names`` maps each segment's number to its name, and ``masks`` has the segments in the same order. The label
    values are the segment numbers, if all of those are from 1 to 65,535, and otherwise positions from 1.
    """
    label_values = list(names) if 0 < min(names) <= max(names) < 1 << 16 else list(range(1, len(names) + 1))
    layers: list[np.ndarray] = []
    segments = []
    for name, label_value, slice_masks in zip(names.values(), label_values, masks, strict=True):
        overlaps = (any(layer[index][mask].any() for index, mask in slice_masks.items()) for layer in layers)
        layer_index = next((index for index, has_overlap in enumerate(overlaps) if not has_overlap), len(layers))
        if layer_index == len(layers):
            check_voxel_count(grid.size * (len(layers) + 1), f"{source.name} ({source.path})")
            layers.append(np.zeros(grid.shape, np.min_scalar_type(max(label_values))))
        for index, mask in slice_masks.items():
            layers[layer_index][index][mask] = label_value
        segments.append(Segment(name, layer_index, label_value))
    return set_segment_metadata(grid.create_image(np.stack(layers, axis=-1) if layers[1:] else layers[0]), segments)
