"""Sequence nodes, read frame by frame in world coordinates."""

from __future__ import annotations

import SimpleITK as sitk

from ..core.errors import InputError
from ..files.stored_image import get_seconds_per_unit
from .node_content import SequenceIndex
from .nodes import Node, find_nodes_by_class, is_node_of_class, list_parent_transforms, read_volume_node


def find_browser(sequence: Node) -> Node | None:
    """Return the first browser that has a proxy node for ``sequence``."""
    browsers = find_nodes_by_class(sequence.GetScene(), "vtkMRMLSequenceBrowserNode")
    return next((browser for browser in browsers if browser.GetProxyNode(sequence) is not None), None)


def is_volume_sequence(node: Node | None) -> bool:
    """Return whether ``node`` is a sequence of one or more volumes."""
    if node is None or not is_node_of_class(node, "vtkMRMLSequenceNode") or not node.GetNumberOfDataNodes():
        return False
    return is_node_of_class(node.GetNthDataNode(0), "vtkMRMLVolumeNode")


def read_sequence_frames(sequence: Node) -> list[sitk.Image]:
    """Copy each frame under the parent transform of the sequence's proxy node, which can differ between frames."""
    if not is_volume_sequence(sequence):
        raise InputError("The sequence is not a sequence of volumes. Select one, or load the series as a Sequence.")
    browser = find_browser(sequence)
    parents = [] if browser is None else list_parent_transforms(browser.GetProxyNode(sequence))
    frame_indices = range(sequence.GetNumberOfDataNodes())

    def read_frame(index: int) -> sitk.Image:
        return read_volume_node(sequence.GetNthDataNode(index), f"frame {index}", parents[0] if parents else None)

    if browser is None or not any(browser.IsProxyNodeID(parent.GetID()) for parent in parents):
        return [read_frame(index) for index in frame_indices]
    # A parent transform is played by the same browser, so each frame must be selected before it is read.
    selected_item, master_sequence, frames = browser.GetSelectedItemNumber(), browser.GetMasterSequenceNode(), []
    try:
        for index in frame_indices:
            index_value = sequence.GetNthIndexValue(index)
            browser.SetSelectedItemNumber(master_sequence.GetItemNumberFromIndexValue(index_value, False))
            frames.append(read_frame(index))
    finally:
        browser.SetSelectedItemNumber(selected_item)
    return frames


def read_sequence_index(sequence: Node) -> SequenceIndex:
    """Return the index of a sequence node."""
    return SequenceIndex(
        values=[sequence.GetNthIndexValue(index) for index in range(sequence.GetNumberOfDataNodes())],
        name=sequence.GetIndexName(),
        unit=sequence.GetIndexUnit(),
        is_numeric=sequence.GetIndexType() == sequence.NumericIndex,
    )


def read_frame_times(sequence: Node) -> list[float] | None:
    """Return each frame's time in seconds, or ``None`` if the index is not a time."""
    index = read_sequence_index(sequence)
    seconds_per_unit = get_seconds_per_unit(index.unit) if index.is_numeric and index.unit else None
    if seconds_per_unit is None:
        return None
    return [seconds_per_unit * float(value) for value in index.values]
