"""Motion correction of sequence nodes, and time-intensity curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..core.progress import ProgressCallback
from ..files.paths import PathLike
from ..images.resampling import Interpolation
from ..results.motion import MotionResult
from .console import SceneResult, run_in_scene, unwrap_result
from .job_request import DisplayConfig, JobRequest
from .nodes import Node, Scene, is_node_of_class
from .request_builder import (
    RequestBuilder,
    read_world_labels,
)
from .sequences import read_frame_times, read_sequence_frames, read_sequence_index


def correct_sequence(
    scene: Scene,
    sequence: Node,
    *,
    model: Literal["elastic", "rigid"] = "elastic",
    reference: int | Literal["mean"] | None = None,
    mask: Node | None = None,
    mask_segment: str | None = None,
    region: Node | None = None,
    region_segment: str | None = None,
    times: Sequence[float] | None = None,
    smoothness: float | None = None,
    targets: Node | None = None,
    level: float = 0.95,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Correct the motion of a sequence of volumes. The sequence is not modified.

    Parameters
    ----------
    sequence : vtkMRMLSequenceNode
    model, reference, smoothness, level, interpolation, transform_only
        As in `regsure.correct_motion`.
    mask : volume, segmentation or markups ROI, optional
        The region to compare.
    region : volume, segmentation or markups ROI, optional
        Where the time-intensity curves are measured: one curve for each label or segment.
    mask_segment, region_segment : str, optional
        One segment, by name or ID. By default all segments are used.
    targets : vtkMRMLMarkupsNode, optional
        Points of the corrected series, at which each frame gets an error radius.
    times : list of float, optional
        Each frame's time in seconds. By default it is read from an index in s, ms or min.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        The sequences ``nodes["corrected"]`` and ``nodes["transforms"]`` play in ``nodes["browser"]``.

    Examples
    --------
    >>> series = slicer.util.getFirstNodeByClassByName("vtkMRMLSequenceNode", "Perfusion")
    >>> GroupwiseRegLogic().correctMotion(series, reference=0).nodes["browser"].SetSelectedItemNumber(2)
    """
    return run_in_scene(build_motion_request, locals())


def build_motion_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of a motion correction. ``arguments`` are named as in `correct_sequence`."""
    builder = RequestBuilder(arguments)
    values = builder.values
    sequence = values.pop("sequence")
    values["frames"] = read_sequence_frames(sequence)
    if values.get("times") is None:
        values["times"] = read_frame_times(sequence)
    builder.convert_points("targets")
    builder.convert_mask("mask", "mask_segment")
    _convert_region(builder)
    display = DisplayConfig(
        title=f"{sequence.GetName()} {values['model']}",
        source_node_ids=[sequence.GetID()],
        sequence_index=read_sequence_index(sequence),
    )
    return builder.build_request("motion", display)


def measure_region_curves(
    scene: Scene,
    motion: SceneResult | MotionResult | PathLike,
    region: Node | None = None,
    *,
    region_segment: str | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Measure new time-intensity curves in a corrected series, without correcting it again.

    Parameters
    ----------
    motion : SceneResult, MotionResult or path
        The result of a motion correction, or the directory in which one was saved.
    region : volume, segmentation or markups ROI, optional
        Gives one curve for each label or segment. By default it is the region of the motion correction.
    region_segment : str, optional
        One segment, by name or ID.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step.

    Returns
    -------
    SceneResult
        Its ``nodes`` are the table ``"intensity"`` and the chart ``"time-intensity plot"``.

    Examples
    --------
    >>> series = slicer.util.getFirstNodeByClassByName("vtkMRMLSequenceNode", "Perfusion")
    >>> corrected = GroupwiseRegLogic().correctMotion(series, model="rigid")
    >>> GroupwiseRegLogic().measureCurves(corrected, getNode("Labels 1")).nodes["intensity"].GetName()
    'Curves intensity'
    """
    return run_in_scene(build_curve_request, locals())


def build_curve_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the region of a curve measurement. ``arguments`` are named as in `measure_region_curves`."""
    builder = RequestBuilder(arguments)
    builder.values["motion"] = unwrap_result(arguments["motion"])
    _convert_region(builder)
    return builder.build_request("curves", DisplayConfig("Curves"))


def _convert_region(builder: RequestBuilder) -> None:
    """Convert ``region``. Unless one segment is selected, the segments stay separate, so that each gets a curve."""
    is_segmentation = is_node_of_class(builder.values.get("region"), "vtkMRMLSegmentationNode")
    if is_segmentation and builder.values.get("region_segment") is None:
        builder.convert_node("region", read_world_labels)
    else:
        builder.convert_mask("region", "region_segment")
