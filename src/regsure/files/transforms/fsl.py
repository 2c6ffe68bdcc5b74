"""FSL's FLIRT matrices and FNIRT warps.

FSL works in scaled voxel coordinates: voxel index times spacing, with the first axis reversed if the image's
voxel-to-world matrix has a positive determinant. A matrix maps moving to fixed coordinates; a warp, fixed to moving.
"""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ...images.grid import RAS_TO_LPS, Grid, apply_affine, build_homogeneous_matrix
from ...transforms.chain import ChainStep, compose_steps
from ...transforms.matrices import build_linear_transform, extract_inverse_matrix, map_grid
from ..image_formats.nifti_header import HEADER_SIZE, build_header_layout
from .position_field import build_position_transform, fit_affine_to_sample
from .transform_file import Side, TransformFile, add_linear_transform, build_bspline_transform, get_voxel_matrix

# NIfTI intent codes, as FSL defines them.
DISPLACEMENT_INTENT, CUBIC_COEFFICIENT_INTENT = 2006, 2007
UNSUPPORTED_INTENTS = (2008, 2009, 2016, 2017, 2018)  # DCT and quadratic coefficients, and the files of TOPUP


def compute_fsl_matrix(grid: Grid) -> np.ndarray:
    """Compute the 4×4 matrix from LPS mm to the scaled voxel coordinates of a 3D ``grid``."""
    voxel_matrix = get_voxel_matrix(grid)
    scaling = build_homogeneous_matrix(np.diag(grid.spacing[::-1]))
    if np.linalg.det(voxel_matrix) > 0:
        scaling[0] = [-grid.spacing[-1], 0, 0, (grid.shape[-1] - 1) * grid.spacing[-1]]
    return scaling @ np.linalg.inv(voxel_matrix)


def convert_fsl_matrix(file: TransformFile, matrix: np.ndarray) -> sitk.Transform:
    """Convert a FLIRT matrix."""
    fixed_to_fsl, moving_to_fsl = (compute_fsl_matrix(_require_grid(file, side)) for side in ("fixed", "moving"))
    return build_linear_transform(file.invert_matrix(matrix @ moving_to_fsl) @ fixed_to_fsl)


def convert_fsl_warp(file: TransformFile, vectors: np.ndarray, grid: Grid) -> sitk.Transform:
    """Convert a relative or absolute warp, shape (3, *grid.shape). The file does not say which it is."""
    vectors = vectors.reshape(3, -1)
    fixed_coordinates = apply_affine(compute_fsl_matrix(grid), grid.compute_voxel_centres())
    # Read the wrong way, a relative warp scales volumes by about 0 and an absolute warp by about 8.
    slope = fit_affine_to_sample(fixed_coordinates, vectors)[:-1, :-1]
    absolute_scale, relative_scale = np.maximum(np.linalg.det([slope, slope + np.eye(3)]), np.finfo(float).tiny)
    is_absolute = abs(np.log(absolute_scale)) < abs(np.log(relative_scale))
    moving_coordinates = vectors if is_absolute else vectors + fixed_coordinates
    fsl_to_moving = np.linalg.inv(compute_fsl_matrix(_require_grid(file, "moving")))
    return build_position_transform(apply_affine(fsl_to_moving, moving_coordinates), grid)


def convert_fsl_coefficients(
    file: TransformFile, coefficients: np.ndarray, knot_spacing: np.ndarray, affine_matrix: np.ndarray
) -> sitk.Transform:
    """Convert the cubic B-spline of ``fnirt --cout``.

    Parameters
    ----------
    file : TransformFile
        The file.
    coefficients : ndarray, shape (3, nk, nj, ni)
        Displacements in scaled voxel coordinates. The knot with index 1 lies at the origin of those coordinates.
    knot_spacing : ndarray, shape (3,)
        The distance between knots along i, j and k, in mm.
    affine_matrix : ndarray, shape (4, 4)
        The FLIRT matrix to whose inverse the displacements are added.
    """
    # ITK's B-spline is zero unless all 4 knots of its support exist, so zero knots are added on every side.
    coefficients = np.pad(coefficients, [(0, 0)] + [(2, 2)] * 3)
    knots = Grid(coefficients.shape[1:], build_homogeneous_matrix(np.diag(knot_spacing)[:, ::-1], -3 * knot_spacing))
    transforms = [
        build_linear_transform(compute_fsl_matrix(_require_grid(file, "fixed"))),
        *add_linear_transform(build_bspline_transform(coefficients, knots), file.invert_matrix(affine_matrix)),
        build_linear_transform(np.linalg.inv(compute_fsl_matrix(_require_grid(file, "moving")))),
    ]
    return compose_steps([ChainStep(transform) for transform in transforms])


def format_fsl_matrix(transform: sitk.Transform, fixed_grid: Grid, moving_grid: Grid) -> str:
    """Format a linear transform as a FLIRT matrix, in FLIRT's layout of two spaces after each number."""
    fsl_to_moving = np.linalg.inv(compute_fsl_matrix(moving_grid))
    matrix = compute_fsl_matrix(fixed_grid) @ extract_inverse_matrix(transform) @ fsl_to_moving
    return "".join("".join(f"{value:.12g}  " for value in row) + "\n" for row in matrix)


def encode_fsl_warp(transform: sitk.Transform, fixed_grid: Grid, moving_grid: Grid) -> bytes:
    """Encode ``transform`` as the NIfTI file of a relative warp. ITK's writer cannot set FSL's intent code."""
    warp = apply_affine(compute_fsl_matrix(moving_grid), map_grid(transform, fixed_grid))
    warp -= apply_affine(compute_fsl_matrix(fixed_grid), fixed_grid.compute_voxel_centres())
    header = np.zeros((), build_header_layout("<"))
    header["sizeof_hdr"], header["vox_offset"], header["magic"] = HEADER_SIZE, HEADER_SIZE + 4, b"n+1"
    header["dim"] = (4, *fixed_grid.shape[::-1], 3, 1, 1, 1)
    header["pixdim"] = (1, *fixed_grid.spacing[::-1], 1, 1, 1, 1)
    header["datatype"], header["bitpix"], header["xyzt_units"] = 16, 32, 2  # float32, in mm
    header["intent_code"], header["sform_code"] = DISPLACEMENT_INTENT, 1
    header["srow"] = (RAS_TO_LPS @ get_voxel_matrix(fixed_grid))[:3].ravel()
    return header.tobytes() + bytes(4) + warp.astype("<f4").tobytes()


def _require_grid(file: TransformFile, side: Side) -> Grid:
    grid = file.require_grid(side, "is an FSL transform, which is relative to the voxel grids")
    if grid.dimension != 3:
        raise file.build_error(f"is an FSL transform, and the {side} image is {grid.dimension}D. Give a 3D image.")
    return grid
