"""Shows volumes, sequences and charts in Slicer's views."""

from __future__ import annotations

import slicer

from ..scene.nodes import Node, find_nodes_by_class, is_node_of_class
from ..scene.sequences import find_browser, is_volume_sequence

_FOREGROUND_OPACITY = 0.5


def isChart(node: Node) -> bool:
    """Return whether ``node`` is a plot chart."""
    return is_node_of_class(node, "vtkMRMLPlotChartNode")


def isViewable(node: Node) -> bool:
    """Return whether ``showNode`` accepts ``node``."""
    return isChart(node) or is_volume_sequence(node) or is_node_of_class(node, "vtkMRMLVolumeNode")


def showNode(node: Node, background: Node | None, *, fit: bool) -> None:
    """Show a chart in the plot view, or a volume over ``background`` (default: the current background).

    With ``fit``, the slice views are fitted to the background.
    """
    if isChart(node):
        slicer.modules.plots.logic().ShowChartInLayout(node)
        return
    volume = _activateVolume(node)
    if is_node_of_class(volume, "vtkMRMLLabelMapVolumeNode"):
        slicer.util.setSliceViewerLayers(label=volume)
        volume = None
    backgroundVolume = _activateVolume(background) or _findCurrentBackground() or volume
    if backgroundVolume is None:
        return
    foregroundVolume = None if volume is backgroundVolume else volume
    slicer.util.setSliceViewerLayers(
        background=backgroundVolume, foreground=foregroundVolume, foregroundOpacity=_FOREGROUND_OPACITY
    )
    if fit:
        _fitSliceViews(backgroundVolume)


def _fitSliceViews(volume: Node) -> None:
    imageData = volume.GetImageData()
    if imageData is not None and 1 in imageData.GetDimensions():
        for sliceNode in find_nodes_by_class(slicer.mrmlScene, "vtkMRMLSliceNode"):
            sliceNode.RotateToVolumePlane(volume)  # Otherwise an oblique single slice is drawn as a line.
    slicer.util.setSliceViewerLayers(fit=True)


def _activateVolume(node: Node | None) -> Node | None:
    """Return a volume itself, or a sequence's proxy volume after selecting its browser in the toolbar."""
    if not is_node_of_class(node, "vtkMRMLSequenceNode"):
        return node
    if (browser := find_browser(node)) is None:
        return None
    slicer.modules.sequences.showSequenceBrowser(browser)
    return browser.GetProxyNode(node)


def _findCurrentBackground() -> Node | None:
    scene = slicer.mrmlScene
    compositeNodes = find_nodes_by_class(scene, "vtkMRMLSliceCompositeNode")
    volumes = [scene.GetNodeByID(node.GetBackgroundVolumeID() or "") for node in compositeNodes]
    return next(filter(None, volumes), None)
