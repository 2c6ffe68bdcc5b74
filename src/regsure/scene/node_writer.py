"""Creates the nodes that show a result."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import slicer
import vtk

from ..core.table import Table
from ..images.grid import build_homogeneous_matrix
from ..images.image_content import AIR_HOUNSFIELD_UNITS, is_ct
from .node_content import (
    ChartContent,
    EllipsoidsContent,
    NodeContent,
    ScalarMapContent,
    SceneOutput,
    SegmentationContent,
    SequenceContent,
    TransformContent,
    VolumeContent,
)
from .nodes import (
    Node,
    Scene,
    add_node,
    find_nodes_by_class,
    has_child_nodes,
    remove_nodes,
    set_image,
    set_table,
    set_transform_content,
    to_vtk_matrix,
)
from .segmentations import read_segment_colours, set_segments

# Node attributes and a reference role. They are stored in saved scenes.
KEY_ATTRIBUTE = "RegSure.key"
VERDICT_ATTRIBUTE = "RegSure.verdict"
FINDINGS_ATTRIBUTE = "RegSure.findings"  # Finding codes, separated by spaces.
ALIGNED_VOLUME_ROLE = "RegSure.aligns"  # From a transform to the volume that it was computed for.
BROWSER_KEY = "browser"

# The first that the scene has is used. Viridis is loaded from a file, which only the application includes.
_COLOUR_NODE_IDS = ("vtkMRMLColorTableNodeFileViridis.txt", "vtkMRMLPETProceduralColorNodePET-Rainbow2")
_CURVE_COLOURS = ((0.0, 0.45, 0.7), (0.84, 0.37, 0.0), (0.0, 0.62, 0.45), (0.8, 0.47, 0.65))  # Okabe-Ito palette.
_ELLIPSOID_COLOUR = (1.0, 0.25, 0.75)  # Magenta, which Viridis does not contain.
_TRANSPARENT_FRACTION = 1e-3  # Of a map's range. Less than one of the 256 colour levels.


def write_nodes(scene: Scene, output: SceneOutput, into: Mapping[str, Node] | None = None) -> dict[str, Node]:
    """Create a node for each content of ``output``. If an exception is raised, no new node remains.

    Parameters
    ----------
    scene : vtkMRMLScene
    output : SceneOutput
    into : mapping of str to node, optional
        Nodes to refill, by key. One is not reused if it has another class, is an input or is a parent transform.

    Returns
    -------
    dict of str to node
        The nodes by key.
    """
    existing_nodes = set(find_nodes_by_class(scene, "vtkMRMLNode"))
    writer = _NodeWriter(scene, output, into or {})
    try:
        for key, content in output.contents.items():
            writer.write_content(key, content() if callable(content) else content)
    except BaseException:
        remove_nodes(scene, [node for node in find_nodes_by_class(scene, "vtkMRMLNode") if node not in existing_nodes])
        raise
    return writer.nodes


class _NodeWriter:
    """Creates or reuses the nodes of one output."""

    def __init__(self, scene: Scene, output: SceneOutput, reusable_nodes: Mapping[str, Node]) -> None:
        self.nodes: dict[str, Node] = {}
        self._scene = scene
        self._output = output
        self._reusable_nodes = reusable_nodes

    def write_content(self, key: str, content: NodeContent) -> None:
        match content:
            case VolumeContent():
                self._write_volume(key, content)
            case ScalarMapContent():
                _set_scalar_map(self._acquire_node(key, "vtkMRMLScalarVolumeNode"), content)
            case SegmentationContent():
                colours = read_segment_colours(map(self._scene.GetNodeByID, self._output.input_node_ids))
                set_segments(self._acquire_node(key, "vtkMRMLSegmentationNode"), content.layers, colours)
            case TransformContent():
                self._write_transform(key, content)
            case EllipsoidsContent():
                self._write_ellipsoids(key, content)
            case Table():
                set_table(self._acquire_node(key, "vtkMRMLTableNode"), content).SetLocked(True)
            case ChartContent():
                self._write_chart(key, content)
            case SequenceContent():
                self._write_sequence(key, content)
            case str():
                self._acquire_node(key, "vtkMRMLTextNode").SetText(content, vtk.VTK_ENCODING_UTF_8)

    def _acquire_node(self, key: str, class_name: str) -> Node:
        node = self._reusable_nodes.get(key)
        if node is None or not self._is_reusable(node, class_name):
            node = add_node(self._scene, class_name, f"{self._output.title} {key}")
        node.SetAttribute(KEY_ATTRIBUTE, key)
        self.nodes[key] = node
        return node

    def _is_reusable(self, node: Node, class_name: str) -> bool:
        if not self._scene.IsNodePresent(node) or node.GetClassName() != class_name:
            return False
        return node.GetID() not in self._output.input_node_ids and not has_child_nodes(node)

    def _write_volume(self, key: str, content: VolumeContent) -> None:
        node = _set_volume(self._acquire_node(key, content.node_class_name), content)
        node.CreateDefaultDisplayNodes()
        label_source = self._scene.GetNodeByID(content.label_source_id or "")
        if label_source is not None and label_source.GetDisplayNode() is not None:
            node.GetDisplayNode().SetAndObserveColorNodeID(label_source.GetDisplayNode().GetColorNodeID())

    def _write_transform(self, key: str, content: TransformContent) -> None:
        node = set_transform_content(self._acquire_node(key, content.node_class_name), content)
        node.SetAndObserveTransformNodeID(None)
        is_volume_present = self._scene.GetNodeByID(content.aligned_node_id or "") is not None
        node.SetNodeReferenceID(ALIGNED_VOLUME_ROLE, content.aligned_node_id if is_volume_present else None)
        node.SetAttribute(VERDICT_ATTRIBUTE, content.verdict)
        node.SetAttribute(FINDINGS_ATTRIBUTE, " ".join(content.finding_codes))
        node.SetDescription(content.description)

    def _write_chart(self, key: str, content: ChartContent) -> None:
        chart = self._acquire_node(key, "vtkMRMLPlotChartNode")
        chart.RemoveAllPlotSeriesNodeIDs()
        for index, column_name in enumerate(content.y_columns):
            series = self._acquire_node(f"{key}: {column_name}", "vtkMRMLPlotSeriesNode")
            series.SetName(column_name.replace("_", " "))  # The legend shows the node's name.
            series.SetAndObserveTableNodeID(self.nodes[content.table_key].GetID())
            series.SetXColumnName(content.x_column)
            series.SetYColumnName(column_name)
            series.SetPlotType(slicer.vtkMRMLPlotSeriesNode.PlotTypeScatter)
            series.SetColor(*_CURVE_COLOURS[index % len(_CURVE_COLOURS)])
            series.SetLineStyle(series.LineStyleSolid if index < len(_CURVE_COLOURS) else series.LineStyleDash)
            chart.AddAndObservePlotSeriesNodeID(series.GetID())
        chart.SetTitle(key.capitalize())
        chart.SetXAxisTitle(content.x_title)
        chart.SetYAxisTitle(content.y_title)

    def _write_ellipsoids(self, key: str, content: EllipsoidsContent) -> None:
        node = self._acquire_node(key, "vtkMRMLModelNode")
        node.SetName(f"{self._output.title} {key} x{content.magnification:g}")
        node.SetAndObservePolyData(_build_ellipsoid_mesh(content))
        node.CreateDefaultDisplayNodes()
        display_node = node.GetDisplayNode()
        display_node.SetColor(*_ELLIPSOID_COLOUR)
        display_node.SetVisibility2D(True)
        display_node.SetSliceIntersectionThickness(2)

    def _write_sequence(self, key: str, content: SequenceContent) -> None:
        sequence = self._acquire_node(key, "vtkMRMLSequenceNode")
        with slicer.util.NodeModify(sequence):
            sequence.RemoveAllDataNodes()
            sequence.SetIndexName(content.index.name)
            sequence.SetIndexUnit(content.index.unit)
            sequence.SetIndexType(sequence.NumericIndex if content.index.is_numeric else sequence.TextIndex)
            for index_value, item in zip(content.index.values, content.items, strict=True):
                sequence.SetDataNodeAtValue(_create_sequence_item(item() if callable(item) else item), index_value)
        if sequence.GetDataNodeClassName() == "vtkMRMLLinearTransformNode" and sequence.GetStorageNode() is None:
            # The default storage format renames such a sequence and rounds its index values on reloading.
            sequence.SetAndObserveStorageNodeID(self._scene.AddNewNodeByClass("vtkMRMLSequenceStorageNode").GetID())
        browser = self.nodes.get(BROWSER_KEY) or self._acquire_node(BROWSER_KEY, "vtkMRMLSequenceBrowserNode")
        if browser.GetMasterSequenceNode() is None:
            browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
        elif not browser.IsSynchronizedSequenceNodeID(sequence.GetID(), True):
            browser.AddSynchronizedSequenceNodeID(sequence.GetID())
        slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)


def _create_sequence_item(content: VolumeContent | TransformContent) -> Node:
    node = getattr(slicer, content.node_class_name)()
    return _set_volume(node, content) if isinstance(content, VolumeContent) else set_transform_content(node, content)


def _set_volume(node: Node, content: VolumeContent | ScalarMapContent) -> Node:
    """Copy an image into a node. Slicer cannot compute a window from NaN, so such voxels become background."""
    voxels = slicer.util.arrayFromVolume(set_image(node, content.image))
    if voxels.dtype.kind == "f" and not (is_finite := np.isfinite(voxels)).all():
        voxels[~is_finite] = AIR_HOUNSFIELD_UNITS if is_ct(content.image) else 0
        slicer.util.arrayFromVolumeModified(node)
    return node


def _set_scalar_map(node: Node, content: ScalarMapContent) -> None:
    """Set the window before the voxels, so that Slicer computes no histogram, and add a legend."""
    node.CreateDefaultDisplayNodes()
    display_node, (minimum, maximum) = node.GetDisplayNode(), content.limits
    display_node.SetAndObserveColorNodeID(next(filter(node.GetScene().GetNodeByID, _COLOUR_NODE_IDS)))
    display_node.AutoWindowLevelOff()
    display_node.SetWindowLevelMinMax(minimum, maximum)
    display_node.SetThreshold(minimum + _TRANSPARENT_FRACTION * (maximum - minimum), 2 * maximum)
    display_node.SetApplyThreshold(content.transparent_minimum)
    _set_volume(node, content)
    legend = slicer.modules.colors.logic().AddDefaultColorLegendDisplayNode(node)
    legend.SetTitleText(content.legend)
    legend.SetLabelFormat("%.2g")


def _build_ellipsoid_mesh(content: EllipsoidsContent) -> vtk.vtkPolyData:
    sphere, meshes = vtk.vtkSphereSource(), vtk.vtkAppendPolyData()
    sphere.SetRadius(1)
    sphere.SetThetaResolution(32)
    sphere.SetPhiResolution(17)
    for centre, semi_axes in zip(content.centres, content.semi_axes, strict=True):
        right_handed_axes = semi_axes * np.sign(np.linalg.det(semi_axes))  # A reflection would reverse the normals.
        transform, ellipsoid = vtk.vtkTransform(), vtk.vtkTransformPolyDataFilter()
        transform.SetMatrix(to_vtk_matrix(build_homogeneous_matrix(content.magnification * right_handed_axes, centre)))
        ellipsoid.SetTransform(transform)
        ellipsoid.SetInputConnection(sphere.GetOutputPort())
        meshes.AddInputConnection(ellipsoid.GetOutputPort())
    meshes.Update()
    return meshes.GetOutput()
