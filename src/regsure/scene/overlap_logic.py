"""Overlap of label nodes and model quality of volume nodes: the logic of RegOverlap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import SimpleITK as sitk

from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..files.segments import set_segment_metadata
from ..images.grid import Grid
from ..labels.label_mapping import LabelMapping
from .console import SceneResult, run_in_scene
from .job_request import DisplayConfig, JobRequest
from .node_writer import ALIGNED_VOLUME_ROLE
from .nodes import (
    Node,
    Scene,
    is_transformed_by,
    limit_field_grid,
    read_local_volume,
    read_parent_transform,
    read_transform_node,
    read_volume_node,
    validate_node_class,
)
from .request_builder import RequestBuilder, list_node_ids, list_node_names, read_local_labels, read_node_list
from .segmentations import find_segment_id, read_segments


def overlap_of_nodes(
    scene: Scene,
    nodes: Sequence[Node],
    *,
    segments: Sequence[str | None] | None = None,
    weighting: str = "equal",
    reference: Node | None = None,
    mask: Node | None = None,
    mask_segment: str | None = None,
    images: Sequence[Node] | None = None,
    colour_table: Node | None = None,
    labels: Sequence[int | str] | None = None,
    label_mapping: LabelMapping | None = None,
    include_background: bool = False,
    distances: bool = False,
    tolerance: float | None = None,
    level: float | None = None,
    kind: str = "auto",
    full_scale: float | None = None,
    first_label: int | None = None,
    names: Sequence[str] | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Score the overlap of label nodes as they are displayed, under any parent transforms.

    Parameters
    ----------
    nodes : list of segmentations, label map volumes or probability volumes
    segments : list of str or None, optional
        For segmentations: one segment of each node, by name or ID, to compare whatever the names. ``None`` is the
        union of a node's segments. A node can then be listed twice.
    reference : vtkMRMLVolumeNode, optional
        The grid to score on. By default it is the finest of ``nodes``, extended to contain all.
    mask : volume, segmentation or markups ROI, optional
        The region to score.
    mask_segment : str, optional
        One segment of ``mask``, by name or ID. By default all segments are used.
    images : list of vtkMRMLVolumeNode, optional
        Intensities for the complexity weighting: one volume, or one for each node under that node's transform.
    colour_table : vtkMRMLColorNode, optional
        Names for label values. By default a label map's own table is used, unless it is a built-in one.
    label_mapping : dict or list, optional
        Which labels correspond whatever their names, as in ``{"GTV": "GTV_Mass"}``. With a single node, it compares
        segments within that node.
    weighting, labels, include_background, distances, tolerance, level, kind, full_scale, first_label, names
        As in `regsure.overlap`.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` include the table ``"labels"`` and the map ``"disagreement"``.

    Examples
    --------
    >>> shown = RegOverlapLogic().overlap([getNode("Labels 1"), getNode("Labels 2")], distances=True)
    >>> 0 < shown.result.dice < 1
    True
    """
    return run_in_scene(build_overlap_request, locals())


def build_overlap_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of an overlap. ``arguments`` are named as in `overlap_of_nodes`."""
    builder = RequestBuilder(arguments)
    values = builder.values
    nodes = values.pop("nodes")
    if (segments := values.pop("segments", None)) is None:
        label_maps = read_node_list(nodes, "label map", read_local_labels)
    else:
        label_maps = _read_selected_segments(nodes, segments)
    reference_id = builder.add_label_maps(nodes, label_maps)
    values["images"] = _read_intensity_volumes(values.get("images") or [], nodes) or None
    builder.convert_mask("mask", "mask_segment")
    display = DisplayConfig("Overlap", list_node_ids(nodes), reference_id)
    return builder.build_request("overlap", display)


def _read_selected_segments(nodes: Sequence[Node], segments: Sequence[str | None]) -> list[sitk.Image]:
    """Return a one-segment segmentation for each node. All get one name, such as ``"GTV = GTV_Mass"``."""
    if isinstance(segments, str) or len(segments) != len(nodes):
        entry_count = 1 if isinstance(segments, str) else len(segments)
        raise InputError(f"`segments` has {entry_count} entries for {len(nodes)} nodes. Give one for each.")
    images, names = [], []
    for number, (node, segment) in enumerate(zip(nodes, segments, strict=True), 1):
        mask, grid = read_segments(node, input_name := f"segmentation {number}", segment)
        images.append(grid.create_image(mask))
        segment_id = None if segment is None else find_segment_id(node, input_name, segment)
        names.append((node if segment_id is None else node.GetSegmentation().GetSegment(segment_id)).GetName())
    common_name = " = ".join(dict.fromkeys(names))
    return [set_segment_metadata(image, [(common_name, 0, 1)]) for image in images]


def _read_intensity_volumes(volumes: Sequence[Node], label_nodes: Sequence[Node]) -> list[sitk.Image]:
    """The job takes a single image in world coordinates, and otherwise transforms each image with its label map."""
    if len(volumes) == 1:
        return [read_volume_node(volumes[0], "intensity volume")]
    if volumes and len(volumes) != len(label_nodes):
        raise InputError(f"`images` has {len(volumes)} volumes for {len(label_nodes)} maps. Give one, or one for each.")
    images = []
    for volume, label_node in zip(volumes, label_nodes, strict=False):
        validate_node_class(volume, "intensity volume", "a volume", "vtkMRMLVolumeNode")
        parent = label_node.GetParentTransformNode()
        if parent is not None and volume.GetParentTransformNode() is not parent:
            raise InputError(
                f"The volume {volume.GetName()} is not under the transform of its label map. Put it there."
            )
        images.append((read_volume_node if parent is None else read_local_volume)(volume, "intensity volume"))
    return images


def quality_of_nodes(
    scene: Scene,
    volumes: Sequence[Node],
    template: Node,
    *,
    transforms: Sequence[Node | None] | Mapping[str, Sequence[Node | None]] | None = None,
    mask: Node | None = None,
    mask_segment: str | None = None,
    samples: int | None = None,
    modes: int | None = None,
    distance: str | None = None,
    radius: float | None = None,
    neighbourhood: str | None = None,
    blur: float | None = None,
    keep_intensities: bool = False,
    voxels: int | None = None,
    seed: int | None = None,
    names: Sequence[str] | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Score a groupwise registration without labels, or rank several.

    Parameters
    ----------
    volumes : list of vtkMRMLVolumeNode
        The original volumes.
    template : vtkMRMLVolumeNode
        The volume to which they were registered.
    transforms : list of transform nodes, or dict of such lists, optional
        The node that aligns each volume to the template. By default it is the volume's parent. The lists of a
        dictionary are ranked.
    mask : volume, segmentation or markups ROI, optional
        The region to score. By default it is the template's foreground.
    mask_segment : str, optional
        One segment of ``mask``, by name or ID. By default all segments are used.
    samples, modes, distance, radius, neighbourhood, blur, keep_intensities, voxels, seed, names
        As in `regsure.model_quality`, whose defaults apply. ``keep_intensities`` is ``normalise=False``.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` are tables: ``"summary"``, ``"images"`` and ``"modes"``, or ``"ranking"``.

    Examples
    --------
    >>> volumes = [getNode(f"Subject {number}") for number in (1, 2, 3)]
    >>> RegOverlapLogic().quality(volumes, volumes[0], samples=100).result.specificity > 0
    True
    """
    return run_in_scene(build_quality_request, locals())


def build_quality_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of a quality score or a ranking. ``arguments`` are named as in `quality_of_nodes`."""
    builder = RequestBuilder(arguments)
    values = builder.values
    volumes, template, transforms = values.pop("volumes"), values["template"], values.get("transforms")
    values["images"] = images = read_node_list(volumes, "volume", read_local_volume)
    values["template"] = [read_volume_node(template, "template")]
    if transforms is None:
        transforms = [volume.GetParentTransformNode() for volume in volumes]
    registrations = transforms if isinstance(transforms, Mapping) else {"": transforms}
    for nodes in registrations.values():
        if len(nodes) != len(volumes):
            raise InputError(f"There are {len(nodes)} transforms for {len(volumes)} volumes. Select one for each.")
    grid = limit_field_grid(Grid.from_image(values["template"][0]))
    values["transforms"] = [
        _read_aligning_transform(node, volume, Grid.from_image(image), grid)
        for nodes in registrations.values()
        for node, volume, image in zip(nodes, volumes, images, strict=True)
    ]
    values["registrations"] = list(registrations)
    values["names"] = values.get("names") or list_node_names(volumes)
    builder.convert_mask("mask", "mask_segment")
    return builder.build_request("quality", DisplayConfig("Model quality", list_node_ids([*volumes, template])))


def match_transforms_to_volumes(volumes: Sequence[Node], transforms: Sequence[Node]) -> list[Node]:
    """Order ``transforms`` like ``volumes`` if RegSure computed one for each volume. Otherwise keep their order."""
    transforms_by_volume = {transform.GetNodeReference(ALIGNED_VOLUME_ROLE): transform for transform in transforms}
    if len(transforms) == len(volumes) and set(transforms_by_volume) == set(volumes):
        return [transforms_by_volume[volume] for volume in volumes]
    return list(transforms)


def _read_aligning_transform(node: Node | None, volume: Node, volume_grid: Grid, template_grid: Grid) -> sitk.Transform:
    """Return the transform from the template to the volume's local coordinates."""
    if node is None:
        return sitk.Transform()
    if is_transformed_by(volume, node):
        return read_transform_node(volume.GetParentTransformNode(), "transform", template_grid)
    transform = read_transform_node(node, "transform", template_grid)
    if node.GetNodeReference(ALIGNED_VOLUME_ROLE) is volume and volume.GetParentTransformNode() is not None:
        # RegSure computed this transform for the volume as displayed, so the volume's parents apply after it.
        return sitk.CompositeTransform([read_parent_transform(volume, volume_grid), transform])
    return transform
