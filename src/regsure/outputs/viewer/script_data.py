"""The JSON data that ``viewer.js`` reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..page import (
    format_number,
)
from ..slice_rendering import (
    COLOUR_MAP_TABLE,
    HOT_COLOUR_TABLE,
    OPAQUE_HOT_LEVEL,
    OVERLAY_OPACITY,
)
from .content import ViewerMarker
from .encoding import encode_intensity_volumes, encode_volume
from .sampling import MAX_MARKER_COUNT, SampledMap, SampledViewer, locate_point


def build_script_data(viewer: SampledViewer) -> dict[str, Any]:
    """Build the grid, the encoded volumes, the markers and the first state of the controls."""
    content = viewer.content
    volumes = [volume for stages in viewer.frame_volumes for volume in stages.values()]
    layers = iter(encode_intensity_volumes([viewer.fixed_volume, *volumes]))
    is_blended = bool(viewer.frames) and not content.is_series
    # A 2D grid gets a first axis of length 1.
    padding = 3 - viewer.grid.dimension
    return {
        "shape": viewer.fixed_volume.shape,
        "spacing": np.pad(viewer.grid.spacing, (padding, 0)).tolist(),
        "index_to_point": np.pad(viewer.grid.to_physical[:-1], [(0, 0), (padding, 0)]).tolist(),
        "planes": [asdict(plane) for plane in viewer.planes],
        "fixed": next(layers),
        "frames": [
            {"name": frame.name, "index": index} | {stage: next(layers) for stage in stages}
            for index, frame, stages in zip(viewer.frame_indices, viewer.frames, viewer.frame_volumes, strict=True)
        ],
        "maps": [_encode_map(sampled) for sampled in viewer.maps],
        "labels": [
            encode_volume(outlines.numbers)
            | {"colours": outlines.colours.tolist(), "is_registered": outlines.is_registered}
            for outlines in viewer.outlines
        ],
        "markers": _build_markers(viewer, content.markers[:MAX_MARKER_COUNT]),
        "initial_index": viewer.centre_index,
        "initial_mode": "blend" if is_blended else "moving",
        "initial_map": 0 if viewer.shows_only_map else "",
        "colours": viewer.colours,
        "is_series": content.is_series,
        "fixed_name": content.fixed_name,
        "moving_name": content.moving_name,
        "stage_names": {"before": content.before_name, "after": "after"},
        "hot_colours": HOT_COLOUR_TABLE.astype(int).tolist(),
        "opaque_hot_level": OPAQUE_HOT_LEVEL,
        "map_colours": COLOUR_MAP_TABLE.astype(int).tolist(),
        "map_opacity": OVERLAY_OPACITY,
    }


def _build_markers(viewer: SampledViewer, markers: Sequence[ViewerMarker]) -> list[dict[str, Any]]:
    maxima = []
    for map_index, sampled in enumerate(viewer.maps):
        if sampled.source.marks_maximum and np.isfinite(sampled.values).any():
            index = np.unravel_index(np.nanargmax(sampled.values), viewer.map_grid.shape)
            point = viewer.map_grid.compute_points(np.array(index, float)[:, None])[:, 0]
            text = f"the worst location ({sampled.source.legend}: {format_number(np.nanmax(sampled.values), 2)})"
            maxima.append({"text": text, "index": locate_point(point, viewer.grid), "map": map_index})
    entries = []
    for marker in markers:
        entry: dict[str, Any] = {"text": marker.text}
        if marker.point is not None:
            entry["index"] = locate_point(marker.point, viewer.grid)
        if marker.frame_index in viewer.frame_indices:
            entry["frame"] = viewer.frame_indices.index(marker.frame_index)
        if len(entry) == 1 and maxima:
            entry = maxima[0] | entry
        if len(entry) > 1:
            entries.append(entry)
    return [*maxima, *entries]


def _encode_map(sampled: SampledMap) -> dict[str, Any]:
    """Encode the values as the levels 1 to 255. Level 0 is transparent."""
    low, high = sampled.limits
    levels = np.nan_to_num(1.5 + 254 * ((sampled.values - low) / (high - low)).clip(0, 1)).astype(np.uint8)
    return encode_volume(levels) | {"legend": sampled.source.legend, "limits": (float(low), float(high))}
