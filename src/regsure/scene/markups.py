"""Markups nodes as point lists and masks: in world coordinates or, with ``is_local``, without parent transforms."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk
import slicer

from ..core.errors import InputError
from ..files.points.point_list import PointList
from ..images.grid import RAS_TO_LPS, Grid, build_homogeneous_matrix
from .nodes import Node, validate_node_class

# Voxels along each edge of an ROI's mask. The faces are exact; linear interpolation rounds the corners by 1/64 edge.
_ROI_VOXELS_PER_EDGE = 64


def read_markups_node(node: Node, input_name: str, *, is_local: bool = False) -> PointList:
    """Return the placed control points of a markups node, in LPS mm, with their labels."""
    validate_node_class(node, input_name, "a markups", "vtkMRMLMarkupsNode")
    indices = [
        index
        for index in range(node.GetNumberOfControlPoints())
        if node.GetNthControlPointPositionStatus(index) == node.PositionDefined
    ]
    if not indices:
        raise InputError(f"The {input_name} ({node.GetName()}) has no placed points. Place a point, or select none.")
    get_position = node.GetNthControlPointPosition if is_local else node.GetNthControlPointPositionWorld
    positions = np.array([list(get_position(index)) for index in indices])
    return PointList(positions @ RAS_TO_LPS[:3, :3], [node.GetNthControlPointLabel(index) for index in indices])


def read_roi_mask(node: Node, input_name: str, *, is_local: bool = False) -> sitk.Image:
    """Return a binary image, on the box's own axes, that is 1 inside a markups ROI."""
    size = np.array(node.GetSize())
    if not (size > 0).all():
        raise InputError(
            f"The {input_name} ({node.GetName()}) is an ROI of size {size.tolist()} mm. Place it, or select none."
        )
    if node.GetInsideOut():
        raise InputError(
            f"The {input_name} ({node.GetName()}) is an inside-out ROI, which has no outer boundary. "
            "Turn off Inside out, or use a segment."
        )
    voxels = np.pad(np.ones((_ROI_VOXELS_PER_EDGE,) * 3, np.uint8), 1)
    spacing = size / _ROI_VOXELS_PER_EDGE
    index_to_object = build_homogeneous_matrix(np.diag(spacing)[:, ::-1], -(size + spacing) / 2)
    object_to_ras = slicer.util.arrayFromVTKMatrix(
        node.GetObjectToNodeMatrix() if is_local else node.GetObjectToWorldMatrix()
    )
    return Grid(voxels.shape, RAS_TO_LPS @ object_to_ras @ index_to_object).create_image(voxels)
