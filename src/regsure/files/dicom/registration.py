"""DICOM Spatial Registration and Deformable Spatial Registration objects (PS3.3, C.20.2 and C.20.3)."""

from __future__ import annotations

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset

from ...images.grid import Grid, build_homogeneous_matrix
from ..paths import Choice, InputPath, PathLike
from ..stored_image import validate_affine
from .attributes import Attributes, get_items, translate_parsing_errors


def read_dicom_registration(path: PathLike, name: str) -> sitk.Transform:
    """Read a registration object as a transform from fixed points to moving points, in LPS mm.

    The fixed space is the object's own frame of reference, and the moving space is the one that is registered to it.

    Parameters
    ----------
    path : path
        If the object registers several frames of reference, the selector ``#registration=N`` picks one.
    name : str
        What error messages call the transform.
    """
    source = InputPath.from_source(path, name)
    with translate_parsing_errors(source, "spatial registration"):
        dataset = pydicom.dcmread(source.path, stop_before_pixels=True, force=True)
        if "DeformableRegistrationSequence" in dataset:
            transform = _read_deformable_registration(dataset, source)
        elif "RegistrationSequence" in dataset:
            transform = _read_matrix_registration(dataset, source)
        else:
            raise source.build_error(
                f"is a DICOM file of modality {Attributes(dataset).get_text('Modality') or 'unknown'} that holds no "
                "spatial registration. Give a REG object or another transform file."
            )
    source.validate_selectors_applied()
    return transform


def _read_matrix_registration(dataset: Dataset, source: InputPath) -> sitk.Transform:
    """Each item's matrices map its frame of reference to the object's, so the transform is their inverse."""
    items = get_items(dataset, "RegistrationSequence")
    matrices = [_multiply_matrices(get_items(item, "MatrixRegistrationSequence", "MatrixSequence")) for item in items]
    object_frame_uid = dataset.get("FrameOfReferenceUID")
    choices = [
        Choice(matrix, (str(number),), f"frame of reference {item.get('FrameOfReferenceUID', 'not stated')}")
        for number, (item, matrix) in enumerate(zip(items, matrices, strict=True), 1)
        if not (
            item.get("FrameOfReferenceUID", object_frame_uid) == object_frame_uid and np.allclose(matrix, np.eye(4))
        )
    ]
    if not matrices:
        raise ValueError("RegistrationSequence is empty")
    matrix = source.select("registration", "registrations", choices or [Choice(matrices[0], ("1",))])
    validate_affine(matrix, f"{source.name} ({source.path})")
    return _build_affine_transform(np.linalg.inv(matrix))


def _read_deformable_registration(dataset: Dataset, source: InputPath) -> sitk.Transform:
    """A point ``x`` of the object's frame of reference maps to ``post @ (pre @ x + displacement(x))``."""
    choices = [
        Choice(item, (str(number),), f"frame of reference {item.get('SourceFrameOfReferenceUID', 'not stated')}")
        for number, item in enumerate(get_items(dataset, "DeformableRegistrationSequence"), 1)
        if get_items(item, "DeformableRegistrationGridSequence")
    ]
    if not choices:
        raise ValueError("no item has a DeformableRegistrationGridSequence")
    item = source.select("registration", "registrations", choices)
    pre_matrix = _multiply_matrices(get_items(item, "PreDeformationMatrixRegistrationSequence"))
    post_matrix = _multiply_matrices(get_items(item, "PostDeformationMatrixRegistrationSequence"))
    grid_item = item.DeformableRegistrationGridSequence[0]
    attributes = Attributes(grid_item)
    directions = np.reshape(attributes.get_numbers("ImageOrientationPatient"), (2, 3))
    axes = np.column_stack([*directions, np.cross(*directions)]) * attributes.get_numbers("GridResolution")
    shape = tuple(int(length) for length in attributes.get_numbers("GridDimensions")[::-1])
    origin = np.reshape(attributes.get_numbers("ImagePositionPatient"), 3)
    grid = Grid(shape, build_homogeneous_matrix(axes[:, ::-1], origin))
    for matrix in (pre_matrix, post_matrix, grid.to_physical):
        validate_affine(matrix, f"{source.name} ({source.path})")
    if np.linalg.det(pre_matrix) < 0:
        # MIM 6.0 reverses the grid's slice order in this way. Applied as the standard says, it would mirror the image.
        raise source.build_error(
            "is a DICOM deformable registration whose pre-deformation matrix is a reflection, so the position of its "
            "grid is ambiguous. Export the registration as a displacement field."
        )
    byte_order = ">" if dataset.file_meta.get("TransferSyntaxUID") == pydicom.uid.ExplicitVRBigEndian else "<"
    displacements = np.frombuffer(grid_item.VectorGridData, f"{byte_order}f4").reshape(*shape, 3)
    # NaN marks a point without a defined displacement. Moving the displacement before the pre-matrix keeps both
    # matrices in effect outside the grid, where ITK takes the displacement as 0.
    displacements = np.nan_to_num(displacements.astype(np.float64)) @ np.linalg.inv(pre_matrix[:3, :3]).T
    field = sitk.DisplacementFieldTransform(grid.create_image(displacements))
    return sitk.CompositeTransform([_build_affine_transform(post_matrix @ pre_matrix), field])


def _multiply_matrices(items: list[Dataset]) -> np.ndarray:
    """Return the product of the items' 4×4 matrices. The first item's is applied first."""
    product = np.eye(4)
    for item in items:
        product = np.reshape(Attributes(item).get_numbers("FrameOfReferenceTransformationMatrix"), (4, 4)) @ product
    return product


def _build_affine_transform(matrix: np.ndarray) -> sitk.Transform:
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
