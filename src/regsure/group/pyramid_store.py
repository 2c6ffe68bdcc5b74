"""The pyramids of all members of a linear group, computed once and kept on disk."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..core.array_store import ArrayStore, NamedArrays
from ..core.lazy_sequence import LazySequence
from ..core.progress import Progress
from ..core.statistics import compute_geometric_mean
from ..core.task_runner import TaskRunner
from ..images.grid import Grid
from ..images.volume import Volume
from ..linear.image_pair import SampledPyramid, compute_resolution
from ..metrics.sampling import SamplingMask
from .image_summary import ImageSummary, MemberSource

# Voxels along a typical axis at the coarsest level, by dimension. Chosen on the group_mosaic benchmark.
_COARSEST_LENGTH_VOXELS = {2: 20, 3: 12}
_CACHED_VOLUME_COUNT = 8  # A group of up to this size is read once for each level, and a larger one at every step.


class PyramidStore:
    """The levels 0 to ``coarsest_index`` of each member, and its sampling mask."""

    def __init__(self, summaries: Sequence[ImageSummary], runner: TaskRunner, progress: Progress) -> None:
        self._member_count = len(summaries)
        self._finest_spacing = float(np.median([compute_resolution(summary.grid) for summary in summaries]))
        self._store = ArrayStore()
        self._read_volume = functools.lru_cache(_CACHED_VOLUME_COUNT)(functools.partial(_read_volume, self._store))
        boxes = [summary.comparison_box for summary in summaries]
        side_length = np.median([compute_geometric_mean(box.spacing * box.shape) for box in boxes])
        coarsest_spacing = side_length / _COARSEST_LENGTH_VOXELS[boxes[0].dimension]
        self.coarsest_index = max(0, math.floor(math.log2(coarsest_spacing / self._finest_spacing)))
        spacings = [self.get_spacing(level_index) for level_index in range(self.coarsest_index + 1)]
        build_entries = functools.partial(_build_entries, spacings)
        sources = [summary.source for summary in summaries]
        for member, entries in enumerate(runner.map_items(build_entries, sources, progress, "Building the pyramids")):
            for name, entry in entries.items():
                self._store[f"{member}/{name}"] = entry

    def get_spacing(self, level_index: int) -> float:
        """Return the spacing of a level, in mm."""
        return float(self._finest_spacing * 2**level_index)

    def get_volumes(self, level_index: int, members: Sequence[int] | None = None) -> Sequence[Volume]:
        """Return one level of the given ``members``, by default of all, as a sequence that reads on access."""
        selected = range(self._member_count) if members is None else members
        return LazySequence(len(selected), lambda index: self._read_volume(f"{selected[index]}/{level_index}"))

    def get_sampling_masks(self, members: Sequence[int]) -> Sequence[SamplingMask]:
        """Return the sampling masks of ``members``, as a sequence that reads on access."""

        def read_mask(index: int) -> SamplingMask:
            entry = self._store[f"{members[index]}/sampling mask"]
            return SamplingMask(entry["mask"], Grid(entry["mask"].shape, entry["to_physical"]))

        return LazySequence(len(members), read_mask)


def _build_entries(spacings: Sequence[float], source: MemberSource) -> dict[str, NamedArrays]:
    pyramid = SampledPyramid(source.load_volume(), spacings[0])
    sampling_mask = pyramid.sampling_mask
    entries = {"sampling mask": {"mask": sampling_mask.mask, "to_physical": sampling_mask.grid.to_physical}}
    for level_index, spacing in enumerate(spacings):
        volume = pyramid.get_level(spacing)
        arrays = {
            "values": volume.values,
            "valid_fraction": volume.valid_fraction,
            "mask": volume.mask,
            "to_physical": volume.grid.to_physical,
            "intensity_units": np.array([volume.offset, volume.scale]),
        }
        entries[str(level_index)] = {name: array for name, array in arrays.items() if array is not None}
    return entries


def _read_volume(store: ArrayStore, key: str) -> Volume:
    entry = store[key]
    offset, scale = entry["intensity_units"].tolist()
    grid = Grid(entry["values"].shape, entry["to_physical"])
    return Volume(entry["values"], grid, offset, scale, entry.get("valid_fraction"), entry.get("mask"))
