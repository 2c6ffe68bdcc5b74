"""Converts the arguments of a console call or a panel, which include nodes, to a `JobRequest`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid
from .job_request import DisplayConfig, JobRequest
from .markups import read_markups_node, read_roi_mask
from .nodes import (
    Node,
    collect_nodes,
    is_node_of_class,
    list_parent_transforms,
    list_storage_paths,
    read_local_volume,
    read_parent_transform,
    read_volume_node,
    validate_node_class,
)
from .segmentations import read_colour_node_names, read_label_names, read_segment_mask, read_segmentation_node

_MAX_LISTED_PAIRS = 3  # Keeps a note to one line.


class RequestBuilder:
    """Holds arguments by name while their nodes are replaced with copies of the nodes' data.

    An argument that is neither converted nor removed passes to the job unchanged, as the flag of the same name.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.values = dict(arguments)
        input_nodes = collect_nodes(self.values)
        self._input_nodes = [*input_nodes, *(parent for node in input_nodes for parent in list_parent_transforms(node))]

    def convert_node(self, name: str, read_node: Callable[[Node, str], Any]) -> None:
        """Replace an optional node with ``read_node(node, input_name)``."""
        if (node := self.values.get(name)) is not None:
            self.values[name] = read_node(node, name.replace("_", " "))

    def convert_points(self, name: str, *, is_local: bool = False) -> None:
        """Replace an optional markups node with its points. ``is_local`` leaves out its parent transforms."""
        self.convert_node(name, partial(read_markups_node, is_local=is_local))

    def convert_mask(self, name: str, segment_argument: str, *, is_local: bool = False) -> None:
        """Replace an optional mask node with an image, consuming the argument that selects its segment."""
        segment = self.values.pop(segment_argument, None)
        if segment is not None and not is_node_of_class(self.values.get(name), "vtkMRMLSegmentationNode"):
            raise InputError(
                f"`{segment_argument}` is {segment!r}, but `{name}` is not a segmentation. Give one, or leave out "
                f"`{segment_argument}`."
            )
        self.convert_node(name, partial(read_mask_node, segment=segment, is_local=is_local))

    def add_label_maps(self, nodes: Sequence[Node], local_images: Sequence[sitk.Image]) -> str | None:
        """Set the label maps of a job that aligns them itself, with their transforms, names and reference grid.

        ``local_images`` are the contents of ``nodes`` without parent transforms. Returns the reference node's ID.
        """
        self.values["label_maps"] = list(local_images)
        self.values["transforms"] = [
            read_parent_transform(node, Grid.from_image(image)) for node, image in zip(nodes, local_images, strict=True)
        ]
        self.values["names"] = self.values.get("names") or list_node_names(nodes)
        self.convert_label_options(nodes)
        reference = self.values.get("reference")
        self.convert_node("reference", read_volume_node)
        return None if reference is None else str(reference.GetID())

    def convert_label_options(self, nodes: Sequence[Node]) -> None:
        """Set ``colour_table`` and ``kind`` from what the label nodes state about their values."""
        colour_node = self.values.get("colour_table")
        label_names = None if colour_node is None else read_colour_node_names(colour_node)
        self.values["colour_table"] = [label_names or read_label_names(node) for node in nodes]
        if self.values.get("kind", "auto") == "auto" and all(node.IsA("vtkMRMLLabelMapVolumeNode") for node in nodes):
            self.values["kind"] = "labels"

    def preserve_labels(self, volumes: Sequence[Node]) -> None:
        """Select nearest-neighbour interpolation if all ``volumes`` are label maps."""
        if not volumes or not all(volume.IsA("vtkMRMLLabelMapVolumeNode") for volume in volumes):
            return
        if self.values.get("interpolation") not in (None, "nearest"):
            raise InputError(
                f"`interpolation` is {self.values['interpolation']!r}, which would create new values in the label map "
                f"{volumes[0].GetName()}. Choose nearest, or leave it out."
            )
        self.values["interpolation"] = "nearest"

    def pop_magnification(self) -> float | None:
        """Remove and return the argument ``magnification``. 0, like ``None``, means automatic."""
        magnification = self.values.pop("magnification", None)
        if magnification is not None and not 0 <= magnification < math.inf:
            raise InputError(f"`magnification` is {magnification!r}. Give a positive number, or leave it out.")
        return magnification or None

    def build_request(self, job_name: str, display: DisplayConfig) -> JobRequest:
        """Return the request."""
        return JobRequest(
            job_name,
            self.values,
            display,
            input_node_ids=[node.GetID() for node in self._input_nodes],
            input_paths=[path for node in self._input_nodes for path in list_storage_paths(node)],
        )


def read_mask_node(node: Node, input_name: str, segment: str | None = None, *, is_local: bool = False) -> sitk.Image:
    """Return a volume, a markups ROI, or one or all segments, as a mask: in the world unless ``is_local``."""
    class_names = ("vtkMRMLVolumeNode", "vtkMRMLSegmentationNode", "vtkMRMLMarkupsROINode")
    validate_node_class(node, input_name, "a volume, segmentation or ROI", *class_names)
    if node.IsA("vtkMRMLSegmentationNode"):
        return read_segment_mask(node, input_name, segment, None if is_local else node.GetParentTransformNode())
    if node.IsA("vtkMRMLMarkupsROINode"):
        return read_roi_mask(node, input_name, is_local=is_local)
    return (read_local_volume if is_local else read_volume_node)(node, input_name)


def read_world_labels(node: Node, input_name: str) -> sitk.Image:
    """Return a segmentation, with its segments' names, or a label map volume, in world coordinates."""
    if is_node_of_class(node, "vtkMRMLSegmentationNode"):
        return read_segmentation_node(node, input_name, node.GetParentTransformNode())
    return read_volume_node(node, input_name)


def read_local_labels(node: Node, input_name: str) -> sitk.Image:
    """Return a segmentation, with its segments' names, or a volume, without applying its parent transforms."""
    validate_node_class(node, input_name, "a segmentation or volume", "vtkMRMLSegmentationNode", "vtkMRMLVolumeNode")
    if node.IsA("vtkMRMLSegmentationNode"):
        return read_segmentation_node(node, input_name)
    return read_local_volume(node, input_name)


def read_node_list[Value](nodes: Iterable[Node], kind: str, read_node: Callable[[Node, str], Value]) -> list[Value]:
    """Read each node. Error messages call them ``kind`` 1, ``kind`` 2 and so on."""
    return [read_node(node, f"{kind} {number}") for number, node in enumerate(nodes, 1)]


def list_node_ids(nodes: Iterable[Node]) -> list[str]:
    """Return each node's ID."""
    return [node.GetID() for node in nodes]


def select_label_map_ids(sources: Mapping[str, Node | None]) -> dict[str, str]:
    """Given the node that each output key is resampled from, return the IDs of those that are label map volumes."""
    return {key: node.GetID() for key, node in sources.items() if node and node.IsA("vtkMRMLLabelMapVolumeNode")}


def list_node_names(nodes: Iterable[Node]) -> list[str]:
    """Return each node's name."""
    return [node.GetName() for node in nodes]


def describe_parented_volumes(volumes: Iterable[Node]) -> list[str]:
    """Return a note if any volume has a parent, which putting the volume under its new transform would replace."""
    names = ", ".join(volume.GetName() for volume in volumes if volume.GetParentTransformNode() is not None)
    if not names:
        return []
    return [f"Registered under a parent transform: {names}. Put that parent, not the volume, under the new transform."]


def describe_pairing(kind: str, nodes: Sequence[Node | None], volumes: Sequence[Node]) -> str:
    """Return a note that lets the user check two lists that are paired only by index."""
    pairs = [f"{node.GetName()} with {volume.GetName()}" for node, volume in zip(nodes, volumes, strict=False) if node]
    ending = ", and so on" if len(pairs) > _MAX_LISTED_PAIRS else ""
    return f"{kind} were paired in order: {', '.join(pairs[:_MAX_LISTED_PAIRS])}{ending}."
