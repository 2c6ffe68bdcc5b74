"""Transform nodes from and to the files of other tools."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..api.transform_conversion import write_transform
from ..core.errors import InputError
from ..core.validation import validate_choice
from ..files.paths import PathLike
from ..files.result_directory import check_output_file
from ..files.transforms.reading import INPUT_FORMATS, read_transform
from ..files.transforms.writing import OUTPUT_FORMATS
from ..images.grid import Grid
from ..images.pyramid import limit_grid_size
from ..transforms.matrices import build_linear_transform, extract_matrix
from .node_content import TransformContent
from .nodes import (
    Node,
    Scene,
    add_node,
    collect_nodes,
    is_node_of_class,
    list_storage_paths,
    read_local_volume,
    read_transform_node,
    read_volume_voxels,
    set_transform_content,
)

_FSL_IMAGE_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img")


def import_transform(
    scene: Scene,
    source: PathLike | Sequence[PathLike],
    *,
    format: str | None = None,
    fixed: Node | None = None,
    moving: Node | None = None,
) -> Node:
    """Read another tool's transform into a new node, which aligns the moving volume as its parent.

    Parameters
    ----------
    source : path or list of paths
        Any file that `regsure.read_transform` reads. A list is a chain, such as ANTs' ``[warp, affine]``.
    format : str, optional
        The convention of a file that does not state its own, as in `regsure.read_transform`.
    fixed : vtkMRMLVolumeNode, optional
        The volume on whose grid a non-linear transform is sampled.
    moving : vtkMRMLVolumeNode, optional
        FSL's formats need both volumes, loaded from the NIfTI files that FSL was given.

    Returns
    -------
    vtkMRMLTransformNode

    Examples
    --------
    >>> import numpy as np
    >>> np.savetxt("affine.mat", np.eye(4))
    >>> RegConfidenceLogic().importTransform("affine.mat", format="greedy").GetName()
    'affine'
    """
    format = None if format is None else validate_choice("format", format, INPUT_FORMATS)
    fixed_path, moving_path = _find_fsl_images(fixed, moving, is_required=format == "fsl")
    transform = read_transform(source, fixed=fixed_path, moving=moving_path, format=format)
    if transform.GetDimension() == 2:
        transform = _embed_in_3d(transform)
    content = TransformContent.from_transform(transform, None if transform.IsLinear() else _read_field_grid(fixed))
    first_path = source if isinstance(source, str | os.PathLike) else source[0]
    node = add_node(scene, content.node_class_name, Path(first_path).name.partition(".")[0] or "Transform")
    return set_transform_content(node, content)


def export_transform(
    scene: Scene,
    transform: Node,
    path: PathLike,
    *,
    format: str | None = None,
    fixed: Node | None = None,
    moving: Node | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a transform node, together with its parents, for ITK, ANTs, elastix or FSL.

    Parameters
    ----------
    transform : vtkMRMLTransformNode
    path : path
        The output file.
    format : {"itk", "displacement-field", "elastix", "fsl"}, optional
        As in `regsure.write_transform`.
    fixed : vtkMRMLVolumeNode, optional
        The volume on whose grid a field is sampled, and onto which transformix resamples.
    moving : vtkMRMLVolumeNode, optional
        FSL's formats need both volumes, loaded from the NIfTI files that FSL will be given.
    overwrite : bool
        Whether to replace an existing file. The file of an input node is never replaced.

    Returns
    -------
    Path

    Examples
    --------
    >>> transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    >>> RegConfidenceLogic().exportTransform(transform, "warp.nii.gz", fixed=getNode("MR")).name
    'warp.nii.gz'
    """
    is_non_linear = is_node_of_class(transform, "vtkMRMLTransformNode") and not transform.IsTransformToWorldLinear()
    mapping = read_transform_node(transform, "transform", _read_field_grid(fixed) if is_non_linear else None)
    format = None if format is None else validate_choice("format", format, OUTPUT_FORMATS)
    fixed_image: sitk.Image | Path | None
    if format == "fsl":
        fixed_image, moving_image = _find_fsl_images(fixed, moving, is_required=True)
    else:
        fixed_image, moving_image = None if fixed is None else read_local_volume(fixed, "fixed volume"), None
    input_paths = [file for node in collect_nodes([transform, fixed, moving]) for file in list_storage_paths(node)]
    check_output_file(Path(path), overwrite, input_paths)
    return write_transform(mapping, path, format=format, fixed=fixed_image, moving=moving_image, overwrite=overwrite)


def _read_field_grid(fixed: Node | None) -> Grid:
    if fixed is None:
        raise InputError("The transform is not linear, so it is sampled on the fixed volume. Select a fixed volume.")
    return limit_grid_size(read_volume_voxels(fixed, "fixed volume")[1])


def _find_fsl_images(fixed: Node | None, moving: Node | None, *, is_required: bool) -> tuple[Path | None, Path | None]:
    """Return the files of the two volumes.

    FSL's coordinates follow the voxel order of these files. Slicer reverses the slices of a left-handed image when it
    loads one, so the node's own grid could give a wrong transform.
    """
    paths: list[Path | None] = []
    for input_name, node in (("fixed volume", fixed), ("moving volume", moving)):
        volumes = [volume for volume in collect_nodes(node) if volume.IsA("vtkMRMLVolumeNode")]
        candidates = [
            path for volume in volumes if not volume.GetModifiedSinceRead() for path in list_storage_paths(volume)
        ]
        paths.append(next((path for path in candidates if path.name.endswith(_FSL_IMAGE_SUFFIXES)), None))
        if is_required and paths[-1] is None:
            raise InputError(
                f"The {input_name} is not an unmodified NIfTI file, whose voxel order FSL's formats depend on. "
                "Load the file that FSL uses, and select it."
            )
    return paths[0], paths[1]


def _embed_in_3d(transform: sitk.Transform) -> sitk.Transform:
    """Extend a linear 2D transform to the axial plane, in which Slicer loads a 2D image."""
    if not transform.IsLinear():
        raise InputError("The transform is 2D and not linear, which Slicer cannot hold. Use `regsure apply`.")
    matrix = np.eye(4)
    matrix[np.ix_([0, 1, 3], [0, 1, 3])] = extract_matrix(transform)
    return build_linear_transform(matrix)
