"""The content of a viewer, sampled onto its display grid as 8-bit volumes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...images.grid import Grid
from ..slice_rendering import (
    DisplayRange,
    apply_grey_scale,
    compute_display_range,
)
from .content import PlacedImage, ViewerContent, ViewerMap
from .display_volumes import (
    FOREGROUND_LEVEL,
    build_display_grid,
    choose_colours,
    coarsen_grid,
    list_planes,
    sample_volume,
)
from .outlines import Outlines

# Voxels. At about 0.3 bytes each as JPEG, these keep a report within 5 MB, and its rendering within about a second.
MAX_VOLUME_VOXEL_COUNT, MAX_TOTAL_VOXEL_COUNT, MAX_MAP_VOXEL_COUNT = 1_600_000, 8_000_000, 150_000
MAX_FRAME_COUNT = 64  # Leaves about 60,000 voxels for each stage of each frame.
MAX_MARKER_COUNT = 24  # Buttons. About one screen.
MAP_RANGE_PERCENTILE = 99  # A few extreme values would compress the colours of the rest. Chosen by eye.


@dataclass(frozen=True, eq=False)
class SampledMap:
    """A map on the coarse grid. ``values`` is NaN outside the foreground."""

    source: ViewerMap
    values: np.ndarray
    limits: DisplayRange


class SampledViewer:
    """The volumes of one viewer. Every image is sampled once, onto a display grid along the fixed image's axes."""

    def __init__(self, content: ViewerContent) -> None:
        self.content = content
        self.frame_indices = _select_frames(content)
        self.frames = [content.frames[index] for index in self.frame_indices]
        volume_count = 1 + sum(1 if frame.before is None else 2 for frame in self.frames)
        max_voxel_count = min(MAX_VOLUME_VOXEL_COUNT, MAX_TOTAL_VOXEL_COUNT / volume_count)
        self.grid = build_display_grid(content.fixed, max_voxel_count, content.region)
        self.map_grid = coarsen_grid(self.grid, MAX_MAP_VOXEL_COUNT)
        self.planes = list_planes(self.grid)
        fixed_values = sample_volume(PlacedImage(content.fixed), self.grid)
        self.fixed_range = content.fixed_range or compute_display_range(fixed_values)
        self.fixed_volume = apply_grey_scale(fixed_values, self.fixed_range)
        centre = self.grid.centre if content.centre is None else content.centre
        self.centre_index = tuple(locate_point(centre, self.grid))
        self.outlines = [Outlines.from_labels(labels, self.grid, index) for index, labels in enumerate(content.labels)]

    @property
    def shows_only_map(self) -> bool:
        return bool(self.content.maps) and not self.frames and not self.outlines

    @cached_property
    def frame_volumes(self) -> list[dict[str, np.ndarray]]:
        """For each frame, its grey volume by stage. A frame's two stages share a window, and so does a series."""
        values = [
            {stage: sample_volume(image, self.grid) for stage, image in stages.items() if image is not None}
            for stages in ({"before": frame.before, "after": frame.after} for frame in self.frames)
        ]
        if self.content.is_series:
            ranges = [compute_display_range(*(stages["after"] for stages in values))] * len(values)
        else:
            ranges = [compute_display_range(*stages.values()) for stages in values]
        return [
            {stage: apply_grey_scale(volume, display_range) for stage, volume in stages.items()}
            for stages, display_range in zip(values, ranges, strict=True)
        ]

    @cached_property
    def maps(self) -> list[SampledMap]:
        foreground = apply_grey_scale(sample_volume(PlacedImage(self.content.fixed), self.map_grid), self.fixed_range)
        sampled_maps = []
        for source in self.content.maps:
            interpolation = "nearest" if source.is_sparse else "linear"
            values = sample_volume(PlacedImage(source.image), self.map_grid, interpolation)
            is_drawn = values > 0 if source.is_sparse else foreground > FOREGROUND_LEVEL
            values[~(is_drawn & np.isfinite(values))] = np.nan
            upper_limit = float(np.nanpercentile(values, MAP_RANGE_PERCENTILE)) if np.isfinite(values).any() else 0.0
            sampled_maps.append(SampledMap(source, values, source.limits or (0.0, upper_limit or 1.0)))
        return sampled_maps

    @cached_property
    def colours(self) -> str:
        if len(self.frames) != 1:
            return "green-magenta"
        return choose_colours(self.content.fixed, self.frames[0].after.load_image())


def _select_frames(content: ViewerContent) -> list[int]:
    """Select the frames that have a marker, and up to ``MAX_FRAME_COUNT`` of the riskiest or of evenly spaced ones."""
    frame_count = len(content.frames)
    spaced_indices = np.linspace(0, frame_count - 1, min(frame_count, MAX_FRAME_COUNT)).round().astype(int).tolist()
    marked_indices = [marker.frame_index for marker in content.markers[:MAX_MARKER_COUNT]]
    selected_indices = {*(content.risk_order[:MAX_FRAME_COUNT] or spaced_indices), *marked_indices}
    return [index for index in range(frame_count) if index in selected_indices]


def locate_point(point: np.ndarray, grid: Grid) -> list[int]:
    """Return the three indices of the display voxel that is nearest to ``point``."""
    index = grid.compute_indices(np.asarray(point, float)[: grid.dimension, None])[:, 0]
    return [0] * (3 - grid.dimension) + np.rint(index).clip(0, np.subtract(grid.shape, 1)).astype(int).tolist()
