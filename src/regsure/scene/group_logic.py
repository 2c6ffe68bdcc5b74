"""Groupwise registration of volume nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..files.paths import PathLike
from ..images.resampling import Interpolation
from ..results.group import GroupResult
from ..results.loading import load_result
from .console import SceneResult, run_in_scene, unwrap_result
from .job_request import DisplayConfig, JobRequest
from .nodes import Node, Scene, read_volume_node
from .request_builder import (
    RequestBuilder,
    describe_pairing,
    describe_parented_volumes,
    list_node_ids,
    list_node_names,
    read_mask_node,
    read_node_list,
    read_world_labels,
    select_label_map_ids,
)


def register_volumes(
    scene: Scene,
    volumes: Sequence[Node],
    *,
    model: Literal["elastic", "rigid", "affine"] = "elastic",
    labels: Sequence[Node] | None = None,
    masks: Sequence[Node | None] | None = None,
    names: Sequence[str] | None = None,
    metric: str | None = None,
    method: str | None = None,
    data_term: str | None = None,
    smoothness: float | None = None,
    rounds: int | None = None,
    quality: bool = False,
    aligned: bool = False,
    targets: Node | None = None,
    level: float = 0.95,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    processes: int | None = None,
    scheduler: str | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Register volumes to one another as they are displayed, and build their template. None is modified.

    Parameters
    ----------
    volumes : list of vtkMRMLVolumeNode
    model : {"elastic", "rigid", "affine"}
    labels : list of label map volumes or segmentations, optional
        One for each volume. They give an atlas and the overlap before and after, and do not affect the registration.
    masks : list of volumes, segmentations, markups ROIs or None, optional
        The region to compare in each volume.
    names : list of str, optional
        The volumes' names in tables and keys. By default they are the nodes' names.
    targets : vtkMRMLMarkupsNode, optional
        Points of the template, at which each volume gets an error radius.
    metric, method, data_term, smoothness, rounds, quality, level, interpolation, transform_only
        As in `regsure.register_group`.
    aligned : bool
        Whether to create each volume resampled onto the template.
    processes, scheduler
        As in the command ``regsure group``.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` include ``"template"``, ``"variance"`` and, for each volume, ``"NAME transform"``.

    Examples
    --------
    >>> group = GroupwiseRegLogic().registerGroup([getNode("Subject 1"), getNode("Subject 2")])
    >>> group.nodes["template"].GetName()
    'Group elastic template'
    """
    return run_in_scene(build_group_request, locals())


def build_group_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of a group. ``arguments`` are named as in `register_volumes`."""
    builder = RequestBuilder(arguments)
    return builder.build_request("group", _convert_members(builder, arguments["model"]))


def extend_template(
    scene: Scene,
    group: SceneResult | GroupResult | PathLike,
    volumes: Sequence[Node],
    *,
    labels: Sequence[Node] | None = None,
    masks: Sequence[Node | None] | None = None,
    names: Sequence[str] | None = None,
    targets: Node | None = None,
    level: float = 0.95,
    aligned: bool = False,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    processes: int | None = None,
    scheduler: str | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Add volumes to an existing template, without registering its members again.

    Parameters
    ----------
    group : SceneResult, GroupResult or path
        The result of a groupwise registration, or the directory in which one was saved.
    volumes : list of vtkMRMLVolumeNode
        The new volumes.
    labels, masks, names, targets, level, aligned, interpolation, transform_only, processes, scheduler, into, progress
        As in ``registerGroup``. The lists have one entry for each new volume.

    Returns
    -------
    SceneResult
        Its ``nodes`` are those of ``registerGroup``, for the earlier and the new members.

    Examples
    --------
    >>> group = GroupwiseRegLogic().registerGroup([getNode("Subject 1"), getNode("Subject 2")])
    >>> GroupwiseRegLogic().extendGroup(group, [getNode("Subject 3")]).result.names
    ('Subject 1', 'Subject 2', 'Subject 3')
    """
    return run_in_scene(build_extension_request, locals())


def build_extension_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the volumes that are added to a template. ``arguments`` are named as in `extend_template`."""
    builder = RequestBuilder(arguments)
    group = builder.values["group"] = unwrap_result(arguments["group"])
    earlier = group if isinstance(group, GroupResult) else load_result(group, GroupResult)
    display = _convert_members(builder, earlier.model)
    source_node_ids = [*[None] * len(earlier.members), *display.source_node_ids]
    return builder.build_request("extend-group", replace(display, source_node_ids=source_node_ids))


def _convert_members(builder: RequestBuilder, model: str) -> DisplayConfig:
    """Convert the volumes with their labels, masks and targets, and return how to show the group."""
    values = builder.values
    volumes, labels, masks = values.pop("volumes"), values.pop("labels", None), values.pop("masks", None)
    values["images"] = read_node_list(volumes, "volume", read_volume_node)
    if len(set(volumes)) < len(volumes):
        raise InputError("A volume is in `volumes` twice, which would bias the template. Give each once.")
    values["names"] = values.get("names") or list_node_names(volumes)
    notes = describe_parented_volumes(volumes)
    if labels:
        values["labels"] = read_node_list(labels, "label map", read_world_labels)
        notes.append(describe_pairing("Label maps", labels, volumes))
    if masks:
        values["masks"] = read_node_list(masks, "mask", lambda node, name: node and read_mask_node(node, name))
        notes.append(describe_pairing("Masks", masks, volumes))
    builder.convert_points("targets")
    builder.preserve_labels(volumes)
    aligned_keys = [f"{name} aligned" for name in values["names"]]
    return DisplayConfig(
        title=f"Group {model}",
        source_node_ids=list_node_ids(volumes),
        label_source_ids=select_label_map_ids(dict(zip(aligned_keys, volumes, strict=False))),
        notes=notes,
    )
