"""Assignment of label values to the channels of probability maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from ..core.verdict import Finding, FindingCode, Verdict
from .label_map import Label, LabelMap
from .run_length import RunLengthRegion, compute_region_box, decode_region

# Criteria for a background channel, both dimensionless. They are empirical; their origin is not recorded.
PROBABILITY_SUM_TOLERANCE = 0.02  # Of the mean sum of the channels around 1.
MIN_CORNER_PROBABILITY = 0.75  # Mean probability of the channel in the corner voxels.
MAX_SAMPLED_MAP_COUNT = 8  # Maps whose corners are examined, to bound the time.


def number_channels(label_maps: Sequence[LabelMap], first_label: int | None) -> tuple[list[LabelMap], list[Finding]]:
    """Replace channel numbers by label values, and drop the background channel.

    Parameters
    ----------
    label_maps : sequence of LabelMap
        Maps without channels are returned unchanged.
    first_label : int or None
        Label value of the first channel; 0 makes it the background. By default the background channel is detected,
        and the others are numbered from 1.

    Returns
    -------
    label_maps : list of LabelMap
    findings : list of Finding
        Which channel was detected as the background.
    """
    channel_maps = [label_map for label_map in label_maps if label_map.has_channels]
    if not channel_maps:
        return list(label_maps), []
    channel_counts = [len(label_map.regions) for label_map in channel_maps]
    if min(channel_counts) != max(channel_counts):
        raise InputError(
            f"The probability maps have {min(channel_counts)} and {max(channel_counts)} channels, so their labels "
            "cannot be matched. Give each map the same channels, or a named file for each label."
        )
    channels: list[Label] = list(range(1, channel_counts[0] + 1))
    findings = []
    if first_label is None:
        background = _find_background_channel(channel_maps)
        subject = "No channel" if background is None else f"Channel {background} of {len(channels)}"
        message = f"{subject} was taken as the background, and the others were numbered from 1."
        values = {"background_channel": background or 0}
        findings.append(Finding(FindingCode.CHANNELS_NUMBERED, Verdict.OK, message, values))
        channels, first_label = [channel for channel in channels if channel != background], 1
    label_values = {channel: value for value, channel in enumerate(channels, first_label) if value != 0}

    def renumber_regions(label_map: LabelMap) -> LabelMap:
        if not label_map.has_channels:
            return label_map
        return replace(label_map, regions={value: label_map.regions[key] for key, value in label_values.items()})

    return [renumber_regions(label_map) for label_map in label_maps], findings


def _find_background_channel(label_maps: Sequence[LabelMap]) -> Label | None:
    """Return the channel that fills the corners of the maps, if the channels sum to 1."""
    for label_map in label_maps:
        mean_sum = sum(region.volume for region in label_map.regions.values()) / label_map.grid.size
        if abs(mean_sum - 1) > PROBABILITY_SUM_TOLERANCE:
            return None
    for channel in label_maps[0].regions:
        corner_probabilities = [
            _compute_corner_probability(label_map.regions[channel], label_map.grid.shape)
            for label_map in label_maps[:MAX_SAMPLED_MAP_COUNT]
        ]
        if np.mean(corner_probabilities) > MIN_CORNER_PROBABILITY:
            return channel
    return None


def _compute_corner_probability(region: RunLengthRegion, shape: tuple[int, ...]) -> float:
    if not region.volume or compute_region_box(region, shape) != tuple(slice(0, length) for length in shape):
        return 0.0
    memberships, _ = decode_region(region, shape)
    return float(memberships[np.ix_(*[[0, -1]] * len(shape))].mean())
