"""Sort the frames of a DICOM series into volumes, and the volumes into time order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..paths import Choice, InputPath
from .frames import Frame

POSITION_TOLERANCE_MM = 1e-2  # Slices that are closer share a position. Decimal strings are more precise than this.
ORIENTATION_TOLERANCE = 1e-3  # For direction cosines, and for pixel spacing in mm.
# The trigger times of a gated perfusion series vary by a few ms, and the phases of a cine span most of a heartbeat.
MIN_TRIGGER_RANGE_SECONDS = 0.1
MAX_PHASE_INTERVAL_RATIO = 2.0  # Longest to shortest interval between cardiac phases. Heuristic.
_SECONDS_PER_DAY = 86400


def sort_into_volumes(frames: Sequence[Frame], source: InputPath, echoes_as_frames: bool) -> list[list[Frame]]:
    """Return one list for each time point, with its slices in order along the normal.

    Parameters
    ----------
    frames : sequence of Frame
        All frames of one series.
    source : InputPath
        Its ``stack``, ``type`` and ``echo`` selectors are applied.
    echoes_as_frames : bool
        Whether the echoes of a series without repeats in time are returned as its volumes, and need no selector.
    """
    frames = _select_stack(frames, source)
    frames = _select_image_type(frames, source)
    frames = _select_echo(frames, source, echoes_as_frames)
    positions = group_by_position(frames)
    repeat_counts = sorted({len(repeats) for repeats in positions})
    if len(repeat_counts) > 1:
        raise source.build_error(
            f"has from {repeat_counts[0]} to {repeat_counts[-1]} DICOM images at each slice position, so files are "
            "missing or extra. Export the series again."
        )
    if repeat_counts == [1]:
        return [[repeats[0] for repeats in positions]]
    return [list(volume) for volume in zip(*_sort_repeats(positions), strict=True)]


def group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group parallel frames by their position along the normal, in increasing order."""
    depths = np.array([frame.position for frame in frames]) @ frames[0].normal
    order = np.argsort(depths, kind="stable")
    starts = np.flatnonzero(np.diff(depths[order]) > POSITION_TOLERANCE_MM) + 1
    return [[frames[index] for index in indices] for indices in np.split(order, starts)]


def group_by_stack(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group frames that have the same size, orientation and pixel spacing. The largest group comes first."""
    identical_frames: dict[tuple[float, ...], list[Frame]] = defaultdict(list)
    for frame in frames:
        identical_frames[*frame.shape, frame.pixel_data.is_colour, *frame.orientation, *frame.spacing].append(frame)
    stacks: dict[tuple[float, ...], list[Frame]] = defaultdict(list)
    for key, members in identical_frames.items():
        similar_keys = (other for other in stacks if math.dist(key, other) <= ORIENTATION_TOLERANCE)
        stacks[next(similar_keys, key)].extend(members)
    return sorted(stacks.values(), key=len, reverse=True)


def compute_volume_times(volumes: Sequence[Sequence[Frame]]) -> np.ndarray | None:
    """Return each volume's time in seconds, or ``None`` if no time attribute increases from volume to volume.

    The candidates are the frame reference time, the acquisition time since the first volume, and the trigger time.
    Evenly spaced cardiac phases use the trigger time.
    """
    if len(volumes) < 2:
        return None
    first_slices = [volume[0] for volume in volumes]
    acquisition_times = _get_acquisition_times(first_slices)
    trigger_times = np.array([frame.trigger_time for frame in first_slices])
    candidates = [np.array([frame.relative_time for frame in first_slices]), acquisition_times - acquisition_times[0]]
    if _has_trigger_range(first_slices):
        candidates.insert(1 if _has_cardiac_phases(first_slices) else 2, trigger_times)
    return next((times.round(6) for times in candidates if (np.diff(times) > 0).all()), None)


def _select_stack(frames: Sequence[Frame], source: InputPath) -> list[Frame]:
    choices = []
    for number, stack in enumerate(group_by_stack(frames), 1):
        plane = ("sagittal", "coronal", "axial")[np.abs(stack[0].normal).argmax()]
        row_count, column_count = stack[0].shape
        description = f"{len(stack)} {plane} image(s) of {column_count}×{row_count} pixels"
        choices.append(Choice(stack, (str(number), plane), description))
    return source.select("stack", "DICOM stacks of different sizes or orientations", choices)


def _select_image_type(frames: list[Frame], source: InputPath) -> list[Frame]:
    groups: dict[str, list[Frame]] = defaultdict(list)
    for frame in frames:
        groups[frame.image_type].append(frame)
    return source.select("type", "DICOM image types", [Choice(group, (name,)) for name, group in groups.items()])


def _select_echo(frames: list[Frame], source: InputPath, echoes_as_frames: bool) -> list[Frame]:
    groups: dict[float, list[Frame]] = defaultdict(list)
    for frame in frames:
        groups[_replace_nan(round(frame.echo_time, 2))].append(frame)
    if len(groups) > 1 and "echo" not in source.selectors:
        repeat_count = max(map(len, group_by_position(frames)))
        if repeat_count == 1:  # The echo time varies between slices, which are not echoes of each other.
            return frames
        if echoes_as_frames and repeat_count == len(groups):
            return frames
    choices = [
        Choice(groups[echo_time], (str(number),), f"echo time {echo_time:g} ms")
        for number, echo_time in enumerate(sorted(groups), 1)
    ]
    return source.select("echo", "DICOM echoes", choices)


def _sort_repeats(positions: list[list[Frame]]) -> list[list[Frame]]:
    """Sort the frames at each position by time.

    The trigger time orders the phases of a cine, whose acquisition times are arbitrary. In a gated perfusion series it
    is constant up to jitter, and must not be used.
    """
    has_phases = all(map(_has_cardiac_phases, positions))
    has_trigger_range = all(map(_has_trigger_range, positions))
    sorted_positions = []
    for repeats in positions:
        keys = []
        for frame, acquisition_time in zip(repeats, _get_acquisition_times(repeats), strict=True):
            times = (
                round(frame.echo_time, 2),
                frame.temporal_index,
                frame.relative_time,
                frame.trigger_time if has_phases else 0.0,
                acquisition_time,
                frame.trigger_time if has_trigger_range else 0.0,
            )
            keys.append((*map(_replace_nan, times), frame.dimension_index, frame.instance_number, frame.index))
        sorted_positions.append([repeats[index] for index in sorted(range(len(repeats)), key=keys.__getitem__)])
    return sorted_positions


def _has_trigger_range(repeats: Sequence[Frame]) -> bool:
    return bool(np.ptp([frame.trigger_time for frame in repeats]) >= MIN_TRIGGER_RANGE_SECONDS)


def _has_cardiac_phases(repeats: Sequence[Frame]) -> bool:
    intervals = np.diff(sorted(frame.trigger_time for frame in repeats))
    return _has_trigger_range(repeats) and bool(intervals.max() <= MAX_PHASE_INTERVAL_RATIO * intervals.min())


def _get_acquisition_times(frames: Sequence[Frame]) -> np.ndarray:
    """Return the acquisition times. Times that pass midnight without a change of date are moved to the next day."""
    times = np.array([frame.acquisition_time for frame in frames])
    if not np.isnan(times).any() and np.ptp(times // _SECONDS_PER_DAY) == 0:
        times[times < times.max() - _SECONDS_PER_DAY * 0.75] += _SECONDS_PER_DAY
    return times


def _replace_nan(value: float) -> float:
    return 0.0 if math.isnan(value) else value
