"""Conversion between MRML nodes (RAS) and the library's images, transforms and tables (LPS).

A function that reads a node never modifies it. Its ``input_name`` is the name of the input in error messages.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer
import vtk
from vtk.util import numpy_support

from ..core.errors import InputError
from ..core.parallel import split_rows
from ..core.table import Table
from ..images.grid import RAS_TO_LPS, Grid, apply_affine
from ..images.interpolation import interpolate, interpolate_nearest
from ..transforms.matrices import build_field_transform, build_linear_transform
from .node_content import TransformContent

type Node = Any  # A vtkMRMLNode. Slicer's wrapped classes have no type stubs.
type Scene = Any  # A vtkMRMLScene.

_REVERSE_AXES = np.eye(4)[:, [2, 1, 0, 3]]  # Converts array order (k, j, i) to IJK, and back.
_ORTHOGONALITY_TOLERANCE = 1e-4  # Cosine of the angle between two axes. Allows for matrices stored with six digits.
_INDEX_TOLERANCE = 1e-3  # Voxels. Keeps rounding errors from adding a row to a grid.
_BOUNDS_SAMPLES_PER_AXIS = 9  # Points that locate a grid's bounds under a smooth transform. Not tuned.
_CHUNK_VOXEL_COUNT = 1 << 20  # Voxels resampled at a time, which limits each coordinate array to 24 MB.
_MAX_INPUT_FIELD_POINT_COUNT = 1 << 22  # Limits the field of each input transform node to 100 MB.
_FIELD_MARGIN_VOXELS = 2  # Covers the interpolation kernel and the rounding of the bounds.


def add_node(scene: Scene, class_name: str, name: str) -> Node:
    """Add an empty node, with a numeric suffix on ``name`` if that name is in use."""
    return scene.AddNewNodeByClass(class_name, scene.GenerateUniqueName(name))


def remove_nodes(scene: Scene, nodes: Iterable[Node]) -> None:
    """Remove nodes together with their display and storage nodes."""
    for node in nodes:
        owned_nodes = [*get_referenced_nodes(node, "display"), *get_referenced_nodes(node, "storage")]
        for removed_node in (node, *owned_nodes):
            if scene.IsNodePresent(removed_node):
                scene.RemoveNode(removed_node)


def find_nodes_by_class(scene: Scene, class_name: str) -> list[Node]:
    """Return the nodes of a class or its subclasses, in scene order."""
    return [node for node in scene.GetNodes() if node.IsA(class_name)]


def collect_nodes(value: Any) -> list[Node]:
    """Return the MRML nodes in ``value``, which can be a node or nested lists, tuples and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [node for item in value for node in collect_nodes(item)]
    return [value] if isinstance(value, slicer.vtkMRMLNode) else []


def get_referenced_nodes(node: Node, role: str) -> list[Node]:
    """Return the nodes that ``node`` references under ``role`` and that are still in the scene."""
    references = [node.GetNthNodeReference(role, index) for index in range(node.GetNumberOfNodeReferences(role))]
    return [reference for reference in references if reference is not None and reference.GetScene() is not None]


def set_referenced_nodes(node: Node, role: str, references: Iterable[Node]) -> None:
    """Replace the references of ``node`` under ``role``."""
    node.RemoveNodeReferenceIDs(role)
    for reference in references:
        node.AddNodeReferenceID(role, reference.GetID())


def list_storage_paths(node: Node) -> list[Path]:
    """Return the files that a node was last loaded from or saved to."""
    storage_node = node.GetStorageNode() if node.IsA("vtkMRMLStorableNode") else None
    if storage_node is None or not storage_node.GetFileName():
        return []
    other_names = map(storage_node.GetFullNameFromNthFileName, range(storage_node.GetNumberOfFileNames()))
    return [Path(name) for name in (storage_node.GetFullNameFromFileName(), *other_names)]


def list_parent_transforms(node: Node) -> list[Node]:
    """Return the transform nodes above ``node``, nearest first."""
    parents = []
    while node.IsA("vtkMRMLTransformableNode") and (node := node.GetParentTransformNode()) is not None:
        parents.append(node)
    return parents


def is_transformed_by(node: Node, transform_node: Node) -> bool:
    """Return whether ``transform_node`` is a direct or indirect parent of ``node``."""
    return transform_node in list_parent_transforms(node)


def has_child_nodes(node: Node) -> bool:
    """Return whether ``node`` is the parent transform of any node."""
    candidates = find_nodes_by_class(node.GetScene(), "vtkMRMLTransformableNode")
    return any(candidate.GetTransformNodeID() == node.GetID() for candidate in candidates)


def is_node_of_class(node: Any, *class_names: str) -> bool:
    """Return whether ``node``, which can be any value, is an MRML node of one of the classes."""
    return isinstance(node, slicer.vtkMRMLNode) and any(node.IsA(class_name) for class_name in class_names)


def validate_node_class(node: Any, input_name: str, expected: str, *class_names: str) -> None:
    """Raise ``InputError`` unless ``node`` has one of the classes, which ``expected`` describes ("a volume")."""
    if is_node_of_class(node, *class_names):
        return
    if isinstance(node, slicer.vtkMRMLNode):
        actual = f"{node.GetName()}, a {node.GetClassName()}"
    else:
        actual = "None" if node is None else f"a {type(node).__name__}"
    raise InputError(f"The {input_name} ({actual}) is not {expected} node. Select {expected}.")


def to_vtk_matrix(array: np.ndarray) -> Any:
    """Convert an array of shape (4, 4) to a ``vtkMatrix4x4``."""
    return slicer.util.vtkMatrixFromArray(array)


def _transform_points(source: Node | None, target: Node | None, points: np.ndarray) -> np.ndarray:
    """Map LPS points, shape (3, n), between the spaces under two transform nodes. ``None`` is the world."""
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source, target, transform)
    source_points, target_points = vtk.vtkPoints(), vtk.vtkPoints()
    ras_points = np.ascontiguousarray(apply_affine(RAS_TO_LPS, points).T)
    source_points.SetData(numpy_support.numpy_to_vtk(ras_points, deep=True))
    target_points.SetDataTypeToDouble()
    transform.TransformPoints(source_points, target_points)
    return apply_affine(RAS_TO_LPS, numpy_support.vtk_to_numpy(target_points.GetData()).T)


def _read_matrix_to_world(transform_node: Node | None) -> np.ndarray | None:
    """Return the LPS matrix from the space under a transform node to the world, or ``None`` for a non-linear chain."""
    if transform_node is None:
        return np.eye(4)
    if not transform_node.IsTransformToWorldLinear():
        return None
    return RAS_TO_LPS @ slicer.util.arrayFromTransformMatrix(transform_node, toWorld=True) @ RAS_TO_LPS


def compute_world_grid(grid: Grid, parent: Node | None) -> Grid:
    """Return the grid, on the lattice of ``grid``, that contains ``grid`` as the transform node ``parent`` maps it."""
    axis_indices = [np.linspace(0, length - 1, _BOUNDS_SAMPLES_PER_AXIS) for length in grid.shape]
    points = grid.compute_points(np.array(np.meshgrid(*axis_indices)).reshape(3, -1))
    world_indices = grid.compute_indices(_transform_points(parent, None, points))
    start = np.floor(world_indices.min(axis=1) + _INDEX_TOLERANCE)
    stop = np.ceil(world_indices.max(axis=1) - _INDEX_TOLERANCE) + 1
    return grid.regrid(stop - start, start, 1.0)


def resample_to_world(voxels: np.ndarray, grid: Grid, parent: Node | None, *, is_label_map: bool) -> sitk.Image:
    """Apply a parent transform to voxels.

    A transform that keeps the axes orthogonal changes only the geometry. Any other resamples the voxels.

    Parameters
    ----------
    voxels : ndarray, shape (k, j, i) or (k, j, i, components)
    grid : Grid
        Geometry of ``voxels`` in the space under ``parent``.
    parent : vtkMRMLTransformNode or None
    is_label_map : bool
        Whether to use nearest-neighbour interpolation.

    Returns
    -------
    SimpleITK.Image
        A copy in world coordinates. Outside the data, label maps and colour images are 0 and other images are NaN.
    """
    matrix = _read_matrix_to_world(parent)
    if matrix is not None:
        world_grid = Grid(grid.shape, matrix @ grid.to_physical)
        if np.abs(world_grid.axes.T @ world_grid.axes - np.eye(3)).max() < _ORTHOGONALITY_TOLERANCE:
            return world_grid.create_image(voxels)
    world_grid, is_scalar = compute_world_grid(grid, parent), voxels.ndim == 3
    components = np.moveaxis(voxels.reshape(*grid.shape, -1), -1, 0)
    components = np.ascontiguousarray(components, voxels.dtype if is_label_map else np.float32)
    interpolator = interpolate_nearest if is_label_map else interpolate
    output = np.empty((*world_grid.shape, len(components)), components.dtype if is_scalar else voxels.dtype)
    for rows in split_rows(world_grid.shape, _CHUNK_VOXEL_COUNT):
        points = world_grid.crop((rows, slice(None), slice(None))).compute_voxel_centres()
        indices = grid.compute_indices(_transform_points(None, parent, points))
        values = np.stack([interpolator(component, indices) for component in components], axis=-1)
        values[~grid.contains(indices)] = np.nan if is_scalar and not is_label_map else 0
        if values.dtype.kind == "f" and output.dtype.kind != "f":
            values = np.rint(values)
        output[rows] = values.reshape(output[rows].shape)
    return world_grid.create_image(output[..., 0] if is_scalar else output)


def read_image_data(image_data: Any, ijk_to_ras: Any) -> tuple[np.ndarray, Grid]:
    """Return a view on the voxels of a ``vtkImageData``, whose extent need not start at 0, and their grid."""
    voxels = numpy_support.vtk_to_numpy(image_data.GetPointData().GetScalars())
    shape, start = image_data.GetDimensions()[::-1], image_data.GetExtent()[4::-2]
    grid = Grid(shape, RAS_TO_LPS @ slicer.util.arrayFromVTKMatrix(ijk_to_ras) @ _REVERSE_AXES)
    return voxels.reshape(shape + voxels.shape[1:]), grid.regrid(shape, start, 1.0)


def read_volume_voxels(node: Node, input_name: str) -> tuple[np.ndarray, Grid]:
    """Return a view on the voxels of a volume node, and their grid without any parent transform."""
    validate_node_class(node, input_name, "a volume", "vtkMRMLVolumeNode")
    image_data = node.GetImageData()
    if image_data is None or image_data.GetPointData().GetScalars() is None:
        raise InputError(f"The {input_name} ({node.GetName()}) has no voxels. Select a loaded volume.")
    ijk_to_ras = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(ijk_to_ras)
    return read_image_data(image_data, ijk_to_ras)


def read_local_volume(node: Node, input_name: str) -> sitk.Image:
    """Copy a volume node without applying its parent transforms."""
    voxels, grid = read_volume_voxels(node, input_name)
    return grid.create_image(voxels)


def read_volume_node(node: Node, input_name: str, parent: Node | None = None) -> sitk.Image:
    """Copy a volume node in world coordinates. ``parent`` replaces its own parent, for the items of a sequence."""
    voxels, grid = read_volume_voxels(node, input_name)
    is_label_map = bool(node.IsA("vtkMRMLLabelMapVolumeNode"))
    return resample_to_world(voxels, grid, parent or node.GetParentTransformNode(), is_label_map=is_label_map)


def read_transform_node(node: Node, input_name: str, grid: Grid | None = None) -> sitk.Transform:
    """Return the resampling transform of a node and its parents: from the world to the space under the node.

    A non-linear transform is sampled on ``grid``, and is refused without one.
    """
    validate_node_class(node, input_name, "a transform", "vtkMRMLTransformNode")
    matrix = _read_matrix_to_world(node)
    if matrix is not None:
        return build_linear_transform(np.linalg.inv(matrix))
    if grid is None:
        raise InputError(f"The {input_name} ({node.GetName()}) is not linear. Select a linear transform.")
    displacements = np.empty((3, *grid.shape), np.float32)
    for rows in split_rows(grid.shape, _CHUNK_VOXEL_COUNT):
        points = grid.crop((rows, slice(None), slice(None))).compute_voxel_centres()
        displacements[:, rows] = (_transform_points(None, node, points) - points).reshape(3, -1, *grid.shape[1:])
    return build_field_transform(displacements, grid)


def limit_field_grid(grid: Grid) -> Grid:
    """Return ``grid``, or a coarser grid with the same corners if a field on it would be too large."""
    if grid.size <= _MAX_INPUT_FIELD_POINT_COUNT:
        return grid
    shape = np.array(grid.shape)
    coarse_shape = np.ceil(shape * (_MAX_INPUT_FIELD_POINT_COUNT / grid.size) ** (1 / 3)).astype(int).clip(2)
    return grid.regrid(coarse_shape.tolist(), np.zeros(3), np.maximum(shape - 1, 1) / (coarse_shape - 1))


def read_parent_transform(node: Node, grid: Grid) -> sitk.Transform | None:
    """Return the transform from the world to the space of a node whose data lie on ``grid``, if it has a parent."""
    parent = node.GetParentTransformNode()
    if parent is None:
        return None
    # A field is zero outside its grid, so it must cover the data both before and after the transform.
    corners = np.hstack([grid.compute_corners(), compute_world_grid(grid, parent).compute_corners()])
    corner_indices = grid.compute_indices(corners).round()
    shape = np.ptp(corner_indices, axis=1) + 1 + 2 * _FIELD_MARGIN_VOXELS
    field_grid = grid.regrid(shape, corner_indices.min(axis=1) - _FIELD_MARGIN_VOXELS, 1.0)
    return read_transform_node(parent, "parent transform", limit_field_grid(field_grid))


def _create_image_data(array: np.ndarray) -> Any:
    """Copy an array of shape (k, j, i) or (k, j, i, components) to a ``vtkImageData``."""
    image_data = vtk.vtkImageData()
    image_data.SetDimensions(array.shape[2::-1])
    image_data.GetPointData().SetScalars(numpy_support.numpy_to_vtk(array.reshape(-1, *array.shape[3:]), deep=True))
    return image_data


def set_voxels(node: Node, voxels: np.ndarray, grid: Grid) -> Node:
    """Copy voxels in world coordinates into a volume node, and return the node."""
    node.SetIJKToRASMatrix(to_vtk_matrix(RAS_TO_LPS @ grid.to_physical @ _REVERSE_AXES))
    node.SetAndObserveImageData(_create_image_data(voxels))
    node.SetAndObserveTransformNodeID(None)
    return node


def set_image(node: Node, image: sitk.Image) -> Node:
    """Copy a 3D image into a volume node, and return the node."""
    return set_voxels(node, sitk.GetArrayViewFromImage(image), Grid.from_image(image))


def set_transform(node: Node, transform: sitk.Transform, grid: Grid | None = None) -> Node:
    """Store a fixed-to-moving transform in a node that is to be the moving volume's parent, and return the node.

    A non-linear transform is sampled on ``grid``.
    """
    return set_transform_content(node, TransformContent.from_transform(transform, grid))


def set_transform_content(node: Node, content: TransformContent) -> Node:
    """Store a RAS matrix or displacement field as the node's transform from its parent, and return the node."""
    if (grid := content.grid) is None:
        node.SetMatrixTransformFromParent(to_vtk_matrix(content.array))
        return node
    displacements = _create_image_data(content.array)
    displacements.SetSpacing(grid.spacing[::-1])
    displacements.SetOrigin((RAS_TO_LPS @ grid.to_physical)[:3, 3])
    directions = np.eye(4)
    directions[:3, :3] = RAS_TO_LPS[:3, :3] @ grid.axes[:, ::-1]
    transform = slicer.vtkOrientedGridTransform()
    transform.SetDisplacementGridData(displacements)
    transform.SetGridDirectionMatrix(to_vtk_matrix(directions))
    transform.SetInterpolationModeToLinear()
    node.SetAndObserveTransformFromParent(transform)
    return node


def _create_table_column(cells: list[Any]) -> Any:
    """Create a column of strings if any cell is text, or else of doubles with NaN for an empty cell."""
    if any(isinstance(cell, str) for cell in cells):
        column = vtk.vtkStringArray()
        for cell in cells:
            column.InsertNextValue("" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell))
    else:
        column = vtk.vtkDoubleArray()
        for cell in cells:
            column.InsertNextValue(np.nan if cell is None else cell + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    return column


def set_table(node: Node, table: Table) -> Node:
    """Replace the columns of a table node, and return the node."""
    with slicer.util.NodeModify(node):
        node.RemoveAllColumns()
        for column_index, column_name in enumerate(table.columns):
            column = _create_table_column([row[column_index] for row in table.rows])
            column.SetName(column_name)
            node.AddColumn(column)
            node.SetColumnTitle(column_name, column_name.replace("_", " "))
        node.SetUseColumnTitleAsColumnHeader(True)
    return node
