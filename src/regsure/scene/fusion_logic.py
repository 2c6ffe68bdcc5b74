"""Fusion of label nodes, and segmentation of a volume node from atlases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..core.progress import ProgressCallback
from ..labels.label_mapping import LabelMapping
from .console import SceneResult, run_in_scene
from .job_request import DisplayConfig, JobRequest
from .nodes import Node, Scene, read_volume_node
from .request_builder import (
    RequestBuilder,
    describe_pairing,
    list_node_ids,
    list_node_names,
    read_local_labels,
    read_node_list,
    read_world_labels,
)


def fuse_nodes(
    scene: Scene,
    nodes: Sequence[Node],
    method: Literal["vote", "staple"] = "vote",
    *,
    reference: Node | None = None,
    colour_table: Node | None = None,
    labels: Sequence[int | str] | None = None,
    label_mapping: LabelMapping | None = None,
    kind: str = "auto",
    full_scale: float | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Fuse label nodes, as they are displayed under any parent transforms, into a consensus segmentation.

    Parameters
    ----------
    nodes : list of segmentations, label map volumes or probability volumes
    reference : vtkMRMLVolumeNode, optional
        The grid of the result. By default it is the finest of ``nodes``, extended to contain all.
    colour_table : vtkMRMLColorNode, optional
        Names for label values. By default a label map's own table is used, unless it is a built-in one.
    method, labels, label_mapping, kind, full_scale, first_label, names
        As in `regsure.fuse_labels`.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` include the segmentation ``"labels"``, the map ``"uncertainty"`` and the table ``"volumes"``.

    Examples
    --------
    >>> readers = [getNode(f"Labels {number}") for number in (1, 2, 3)]
    >>> RegOverlapLogic().fuseLabels(readers, "staple").nodes["labels"].GetName()
    'Consensus staple labels'
    """
    return run_in_scene(build_fusion_request, locals())


def build_fusion_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of a fusion. ``arguments`` are named as in `fuse_nodes`."""
    builder = RequestBuilder(arguments)
    nodes = builder.values.pop("nodes")
    reference_id = builder.add_label_maps(nodes, read_node_list(nodes, "label map", read_local_labels))
    display = DisplayConfig(f"Consensus {arguments['method']}", list_node_ids(nodes), reference_id)
    return builder.build_request("fuse", display)


def segment_volume(
    scene: Scene,
    volume: Node,
    atlas_volumes: Sequence[Node],
    atlas_labels: Sequence[Node],
    *,
    mask: Node | None = None,
    mask_segment: str | None = None,
    colour_table: Node | None = None,
    smoothness: float = 1.0,
    labels: Sequence[int | str] | None = None,
    label_mapping: LabelMapping | None = None,
    kind: str = "auto",
    full_scale: float | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Segment a volume by registering labelled atlases to it. All nodes are read as they are displayed.

    Parameters
    ----------
    volume : vtkMRMLVolumeNode
    atlas_volumes : list of vtkMRMLVolumeNode
    atlas_labels : list of segmentations, label map volumes or probability volumes
        The labels of each atlas, in the same order.
    mask : volume, segmentation or markups ROI, optional
        The region of ``volume`` to which the atlases are registered.
    mask_segment : str, optional
        One segment of ``mask``, by name or ID. By default all segments are used.
    colour_table : vtkMRMLColorNode, optional
        Names for label values. By default a label map's own table is used, unless it is a built-in one.
    smoothness, labels, label_mapping, kind, full_scale, first_label, names
        As in `regsure.segment_from_atlases`.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` include the segmentation ``"labels"``, the map ``"uncertainty"`` and the table ``"volumes"``.

    Examples
    --------
    >>> volumes, labels = ([getNode(f"{kind} {number}") for number in (2, 3)] for kind in ("Subject", "Labels"))
    >>> GroupwiseRegLogic().segmentFromAtlases(getNode("Subject 1"), volumes, labels).nodes["labels"].GetName()
    'Subject 1 atlas labels'
    """
    return run_in_scene(build_atlas_request, locals())


def build_atlas_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of an atlas segmentation. ``arguments`` are named as in `segment_volume`."""
    builder = RequestBuilder(arguments)
    values = builder.values
    volume, atlas_volumes, label_nodes = values.pop("volume"), values.pop("atlas_volumes"), values["atlas_labels"]
    values["image"] = read_volume_node(volume, "volume")
    values["atlas_images"] = read_node_list(atlas_volumes, "atlas volume", read_volume_node)
    values["atlas_labels"] = read_node_list(label_nodes, "atlas label map", read_world_labels)
    values["names"] = values.get("names") or list_node_names(atlas_volumes)
    builder.convert_label_options(label_nodes)
    builder.convert_mask("mask", "mask_segment")
    display = DisplayConfig(
        title=f"{volume.GetName()} atlas",
        source_node_ids=list_node_ids([volume, *atlas_volumes]),
        background_node_id=volume.GetID(),
        notes=[describe_pairing("Labels", label_nodes, atlas_volumes)],
    )
    return builder.build_request("segment", display)
