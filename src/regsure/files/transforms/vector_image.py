"""Transforms that are stored as images of vectors. The header tells which tool's convention the vectors follow."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from ...core.errors import InputError
from ...images.grid import RAS_TO_LPS, Grid, build_homogeneous_matrix
from ...transforms.chain import ChainStep
from ...transforms.matrices import build_field_transform
from ..image_files import read_raw_image
from ..image_formats.nifti import read_nifti_values
from ..image_formats.nifti_header import NiftiHeader, read_nifti_header
from ..stored_image import validate_affine
from . import fsl, niftyreg
from .position_field import build_position_transform, fit_affine_to_sample
from .transform_file import TransformFile

RAS_DISPLACEMENT_INTENT, VECTOR_INTENT = 1006, 1007  # NIFTI_INTENT_DISPVECT and NIFTI_INTENT_VECTOR
# Dimensionless. Vectors are positions if they follow the voxel's position this closely. A displacement field would
# have to collapse the image or enlarge it by a factor of 1.5 along every axis to do so.
MAX_POSITION_SLOPE_ERROR = 0.5
_SLICER_DIRECTION_KEY = "displacement field type"


def read_vector_image(file: TransformFile) -> ChainStep:
    """Read a displacement field, a position field or a grid of spline coefficients."""
    header = read_nifti_header(file.path)
    if header is None:
        return _read_itk_field(file)
    vectors, grid = _read_nifti_vectors(file, header)
    field_format = file.format or _detect_format(file, header, vectors, grid)
    if field_format == "fsl":
        return ChainStep(_convert_fsl_file(file, header, vectors, grid))
    if field_format in ("spm", "niftyreg", "ras-displacement-field"):
        vectors[:2] *= -1
    if field_format == "spm":
        return ChainStep(build_position_transform(vectors.reshape(grid.dimension, -1), grid))
    if field_format == "niftyreg":
        field_type = float(header.fields["intent_p1"])
        return ChainStep(niftyreg.convert_niftyreg_field(file, vectors.reshape(grid.dimension, -1), grid, field_type))
    _validate_finite(vectors, f"{file.name} ({file.path})")
    return ChainStep(build_field_transform(vectors, grid))


def convert_itk_field(image: sitk.Image, description: str) -> ChainStep:
    """Convert an image of LPS displacements. Slicer marks a field that it saved inverted as ``modeling``."""
    if image.GetNumberOfComponentsPerPixel() != image.GetDimension() or "float" not in image.GetPixelIDTypeAsString():
        raise InputError(f"The {description} is an image, not a displacement field. Give a transform.")
    _validate_finite(sitk.GetArrayViewFromImage(image), description)
    is_inverted = image.HasMetaDataKey(_SLICER_DIRECTION_KEY) and image.GetMetaData(_SLICER_DIRECTION_KEY) == "modeling"
    return ChainStep(sitk.DisplacementFieldTransform(sitk.Cast(image, sitk.sitkVectorFloat64)), is_inverted)


def _read_itk_field(file: TransformFile) -> ChainStep:
    """Read a field that is not NIfTI. ITK converts the grid of a NRRD file in RAS space, but not its vectors."""
    if file.format in ("fsl", "niftyreg", "spm"):
        raise file.build_error(f"is not a NIfTI file, which the format {file.format!r} requires. Check the path.")
    image = read_raw_image(file.path, file.name)
    step = convert_itk_field(image, f"{file.name} ({file.path})")
    if file.format == "ras-displacement-field":
        vectors = np.moveaxis(sitk.GetArrayFromImage(image), -1, 0)
        vectors[:2] *= -1
        return replace(step, transform=build_field_transform(vectors, Grid.from_image(image)))
    if file.format is None and re.search(r"(?mi)^space: *(right-anterior-superior|RAS)", file.read_signature()):
        raise file.build_error(
            "is a NRRD field in RAS space, whose vectors tools read differently. Put ras-displacement-field: or, for "
            "LPS vectors, displacement-field: before the path."
        )
    return step


def _validate_finite(vectors: np.ndarray, description: str) -> None:
    if not np.isfinite(vectors).all():
        raise InputError(f"The {description} has displacements that are NaN or infinite. Compute it again.")


def _read_nifti_vectors(file: TransformFile, header: NiftiHeader) -> tuple[np.ndarray, Grid]:
    """Read the vectors as they are stored, shape (d, *grid.shape), from the fourth or the fifth axis."""
    size = (*header.shape, 1, 1, 1, 1)[:5]
    dimension = size[3] * size[4]
    has_vectors = min(size[3:]) == 1 and (dimension == 3 or (dimension, size[2]) == (2, 1))
    if not has_vectors or header.scalar_type is None or len(header.shape) > 5:
        raise file.build_error(f"is an image of size {header.shape}, not a displacement field. Give a transform file.")
    validate_affine(header.to_ras, f"{file.name} ({file.path})")
    voxel_matrix = RAS_TO_LPS @ header.to_ras
    linear_part = voxel_matrix[:dimension, :dimension]
    grid = Grid(size[:dimension][::-1], build_homogeneous_matrix(linear_part[:, ::-1], voxel_matrix[:dimension, -1]))
    return read_nifti_values(file, header).reshape(dimension, *grid.shape).astype(np.float64), grid


def _detect_format(file: TransformFile, header: NiftiHeader, vectors: np.ndarray, grid: Grid) -> str:
    intent_code, intent_name = int(header.fields["intent_code"]), _decode_text(header.fields["intent_name"])
    if intent_name == niftyreg.INTENT_NAME:
        return "niftyreg"
    if intent_code in (fsl.DISPLACEMENT_INTENT, fsl.CUBIC_COEFFICIENT_INTENT, *fsl.UNSUPPORTED_INTENTS):
        return "fsl"
    description = _decode_text(header.fields["descrip"])
    if intent_name == "Mapping" or (re.match("i?y_", file.path.name) and "deformation" in description.lower()):
        return "spm"
    if intent_code == RAS_DISPLACEMENT_INTENT:
        return "ras-displacement-field"
    position_system = _detect_positions(vectors, grid)
    if position_system == "RAS" and re.match("i?y_", file.path.name):
        return "spm"
    if intent_code == VECTOR_INTENT and position_system is None:
        return "displacement-field"
    raise file.build_error(
        "is a vector field whose header does not state its convention. Put one of these before the path: "
        "displacement-field: (LPS displacements: ITK, ANTs, greedy), ras-displacement-field:, spm: (RAS positions) "
        "or fsl: (a FNIRT warp)."
    )


def _detect_positions(vectors: np.ndarray, grid: Grid) -> str | None:
    """Return ``RAS`` or ``LPS`` if the vectors look like positions in that system, and otherwise ``None``."""
    slope = fit_affine_to_sample(grid.compute_voxel_centres(), vectors.reshape(grid.dimension, -1))[:-1, :-1]
    for system, signs in (("RAS", (-1, -1, 1)), ("LPS", (1, 1, 1))):
        if np.abs(np.diag(slope) - signs[: grid.dimension]).max() < MAX_POSITION_SLOPE_ERROR:
            return system
    return None


def _convert_fsl_file(file: TransformFile, header: NiftiHeader, vectors: np.ndarray, grid: Grid) -> sitk.Transform:
    fields = header.fields
    if fields["intent_code"] in fsl.UNSUPPORTED_INTENTS or grid.dimension != 3:
        raise file.build_error(
            f"is an FSL file with intent code {fields['intent_code']}, which is not supported. Convert it to a 3D warp "
            "with `fnirtfileutils --withaff`."
        )
    if fields["intent_code"] != fsl.CUBIC_COEFFICIENT_INTENT:
        return fsl.convert_fsl_warp(file, vectors, grid)
    # FNIRT stores the knot spacing in voxels as pixdim, the voxel size as intent_p1 to 3, and its affine as the sform.
    knot_spacing = fields["pixdim"][1:4] * np.array(
        [fields["intent_p1"], fields["intent_p2"], fields["intent_p3"]], float
    )
    affine_matrix = np.vstack([fields["srow"].reshape(3, 4), [0, 0, 0, 1]])
    return fsl.convert_fsl_coefficients(file, vectors, knot_spacing, affine_matrix)


def _decode_text(field: Any) -> str:
    return bytes(field).partition(b"\0")[0].decode("latin-1")
