"""Segmentation nodes and colour nodes. Reading a node never modifies it."""

from __future__ import annotations

import colorsys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import SimpleITK as sitk
import slicer
import vtk

from ..core.errors import InputError
from ..files.segments import Segment, set_segment_metadata
from ..images.grid import Grid
from ..images.resampling import resample_image
from .node_content import SegmentLayer
from .nodes import Node, is_node_of_class, read_image_data, resample_to_world, set_image, validate_node_class

type Colour = tuple[float, float, float]  # Red, green and blue, from 0 to 1.

_LABEL_MAP_REPRESENTATION = "Binary labelmap"
_FIRST_HUE = 0.55  # Blue.
_HUE_STEP = 0.38  # Of a turn. The golden angle, which keeps successive hues apart.


def read_segmentation_node(node: Node, input_name: str, parent: Node | None = None) -> sitk.Image:
    """Return all segments as a layered image with the metadata of a ``.seg.nrrd`` file.

    Only the transform node ``parent`` is applied, and not the node's own parent.
    """
    layers, grid, segments = _read_layers(node, input_name)
    voxels = layers[0] if len(layers) == 1 else np.stack(layers, axis=-1)
    return set_segment_metadata(resample_to_world(voxels, grid, parent, is_label_map=True), list(segments.values()))


def read_segments(node: Node, input_name: str, segment: str | None = None) -> tuple[np.ndarray, Grid]:
    """Return one segment, by ID or name, or the union of all, as 0 and 1 without any parent transform."""
    layers, grid, segments = _read_layers(node, input_name)
    selected = segments.values() if segment is None else [segments[find_segment_id(node, input_name, segment)]]
    mask = np.zeros(grid.shape, bool)
    for layer_index, layer in enumerate(layers):
        mask |= np.isin(layer, [entry.label_value for entry in selected if entry.layer == layer_index])
    return mask.view(np.uint8), grid


def read_segment_mask(node: Node, input_name: str, segment: str | None, parent: Node | None) -> sitk.Image:
    """Return one segment, by ID or name, or the union of all, as a binary image under the transform ``parent``."""
    mask, grid = read_segments(node, input_name, segment)
    if not mask.any():
        raise InputError(f"The {input_name} ({node.GetName()}) is empty. Paint the region to use, or select none.")
    return resample_to_world(mask, grid, parent, is_label_map=True)


def find_segment_id(node: Node, input_name: str, segment: str) -> str:
    """Return the ID of the segment whose ID or unique name is ``segment``."""
    segmentation = node.GetSegmentation()
    names = {segment_id: segmentation.GetSegment(segment_id).GetName() for segment_id in segmentation.GetSegmentIDs()}
    matching_ids = [segment] if segment in names else [key for key, name in names.items() if name == segment]
    if len(matching_ids) != 1:
        raise InputError(
            f"The {input_name} ({node.GetName()}) has {len(matching_ids)} segments named {segment!r}. "
            f"Choose one of: {', '.join(names.values())}."
        )
    return matching_ids[0]


def _read_layers(node: Node, input_name: str) -> tuple[list[np.ndarray], Grid, dict[str, Segment]]:
    """Return a copy of each layer on a common grid, that grid, and the segments by ID."""
    validate_node_class(node, input_name, "a segmentation", "vtkMRMLSegmentationNode")
    segmentation = node.GetSegmentation()
    if not segmentation.GetNumberOfSegments():
        raise InputError(f"The {input_name} ({node.GetName()}) has no segments. Add one, or select another node.")
    if not segmentation.ContainsRepresentation(_LABEL_MAP_REPRESENTATION):
        segmentation = slicer.vtkSegmentation()
        segmentation.DeepCopy(node.GetSegmentation())
        if not segmentation.CreateRepresentation(_LABEL_MAP_REPRESENTATION):
            raise InputError(
                f"The {input_name} ({node.GetName()}) cannot be converted to a binary label map. "
                "Export it as a label map volume."
            )
    segments = {}
    for segment_id in segmentation.GetSegmentIDs():
        segment = segmentation.GetSegment(segment_id)
        layer_index = segmentation.GetLayerIndex(segment_id, _LABEL_MAP_REPRESENTATION)
        segments[segment_id] = Segment(segment.GetName() or segment_id, layer_index, segment.GetLabelValue())
    layer_count = segmentation.GetNumberOfLayers(_LABEL_MAP_REPRESENTATION)
    non_empty_layers = {}
    for layer_index in range(layer_count):
        image_data = segmentation.GetLayerDataObject(layer_index, _LABEL_MAP_REPRESENTATION)
        if not image_data.IsEmpty() and image_data.GetPointData().GetScalars() is not None:
            ijk_to_ras = vtk.vtkMatrix4x4()
            image_data.GetImageToWorldMatrix(ijk_to_ras)
            non_empty_layers[layer_index] = read_image_data(image_data, ijk_to_ras)
    grid = _compute_enclosing_grid([layer_grid for _, layer_grid in non_empty_layers.values()])
    layers = [np.zeros(grid.shape, np.uint8)] * max(1, layer_count)
    for layer_index, (voxels, layer_grid) in non_empty_layers.items():
        if not layer_grid.is_close_to(grid):
            resampled = resample_image(layer_grid.create_image(voxels), grid, sitk.Transform(), "nearest")
            voxels = sitk.GetArrayFromImage(resampled)
        layers[layer_index] = voxels.copy()  # A view would outlive a converted copy of the segmentation.
    return layers, grid, segments


def _compute_enclosing_grid(grids: Sequence[Grid]) -> Grid:
    """Return the smallest grid on the first one's lattice that contains all. Slicer crops each layer separately."""
    if not grids:
        return Grid((1, 1, 1), np.eye(4))
    corner_indices = np.rint(grids[0].compute_indices(np.hstack([grid.compute_corners() for grid in grids])))
    return grids[0].regrid(np.ptp(corner_indices, axis=1) + 1, corner_indices.min(axis=1), 1.0)


def set_segments(node: Node, layers: Iterable[SegmentLayer], colours: Mapping[str, Colour] | None = None) -> Node:
    """Fill a segmentation node, which is drawn as outlines, and return it.

    Segments of different layers can overlap. ``colours`` are by segment name; other segments get distinct hues.
    """
    segmentation = node.GetSegmentation()
    segmentation.RemoveAllSegments()
    node.SetAndObserveTransformNodeID(None)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetOpacity2DFill(0.0)
    for layer in layers:
        segment_ids = vtk.vtkStringArray()
        for name in layer.names:
            hue = (_FIRST_HUE + _HUE_STEP * segmentation.GetNumberOfSegments()) % 1
            colour = (colours or {}).get(name, colorsys.hsv_to_rgb(hue, 0.6, 0.95))
            segment_ids.InsertNextValue(segmentation.AddEmptySegment("", name, colour))
        volume = set_image(slicer.vtkMRMLLabelMapVolumeNode(), layer.image)
        label_map, ijk_to_ras = slicer.vtkOrientedImageData(), vtk.vtkMatrix4x4()
        label_map.ShallowCopy(volume.GetImageData())
        volume.GetIJKToRASMatrix(ijk_to_ras)
        label_map.SetImageToWorldMatrix(ijk_to_ras)
        geometry = slicer.vtkSegmentationConverter.SerializeImageGeometry(label_map)
        segmentation.SetConversionParameter("Reference image geometry", geometry)
        slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(label_map, node, segment_ids)
    return node


def read_segment_colours(nodes: Iterable[Node | None]) -> dict[str, Colour]:
    """Return the colour of each segment name in the segmentations among ``nodes``. The first occurrence counts."""
    colours: dict[str, Colour] = {}
    for node in nodes:
        if node is not None and is_node_of_class(node, "vtkMRMLSegmentationNode"):
            for segment in map(node.GetSegmentation().GetSegment, node.GetSegmentation().GetSegmentIDs()):
                colours.setdefault(segment.GetName(), segment.GetColor())
    return colours


def read_colour_node_names(node: Node) -> dict[int, str]:
    """Return the name of each label value that a colour node defines."""
    validate_node_class(node, "colour table", "a colour table", "vtkMRMLColorNode")
    names = {label_value: node.GetColorName(label_value) for label_value in range(node.GetNumberOfColors())}
    return {label_value: name for label_value, name in names.items() if name and name != "(none)"}


def read_label_names(node: Node) -> dict[int, str] | None:
    """Return the names in a label map's colour table, unless that is a built-in table, whose names are arbitrary."""
    display_node = node.GetDisplayNode() if node.IsA("vtkMRMLLabelMapVolumeNode") else None
    colour_node = None if display_node is None else display_node.GetColorNode()
    if colour_node is None or colour_node.GetSingletonTag():
        return None
    return read_colour_node_names(colour_node)
