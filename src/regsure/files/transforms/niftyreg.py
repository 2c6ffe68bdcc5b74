"""NiftyReg's non-linear transforms: NIfTI files with the intent name ``NREG_TRANS`` and vectors in RAS mm."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid
from ...transforms.matrices import build_linear_transform
from .position_field import build_position_transform, split_linear_part
from .transform_file import TransformFile, build_bspline_transform

INTENT_NAME = "NREG_TRANS"
# Values of the header field intent_p1, from NiftyReg's NREG_TRANS_TYPE. The values 3 to 5 are velocity fields.
POSITION_FIELD, DISPLACEMENT_FIELD, CUBIC_SPLINE_GRID, LINEAR_SPLINE_GRID = 0, 1, 2, 6


def convert_niftyreg_field(file: TransformFile, vectors: np.ndarray, grid: Grid, field_type: float) -> sitk.Transform:
    """Convert a field or a control point grid. ``vectors`` has shape (d, grid.size) and is already in LPS mm."""
    if field_type in (POSITION_FIELD, LINEAR_SPLINE_GRID):
        return build_position_transform(vectors, grid)
    if field_type == DISPLACEMENT_FIELD:
        return build_position_transform(vectors + grid.compute_voxel_centres(), grid)
    if field_type == CUBIC_SPLINE_GRID:
        matrix, coefficients = split_linear_part(vectors, grid)
        # The first voxel of the fixed image lies exactly on the border of the spline's support. One more control
        # point on every side keeps it inside in spite of rounding.
        coefficients = np.pad(coefficients, [(0, 0)] + [(1, 1)] * grid.dimension, mode="edge")
        padded_grid = grid.regrid(coefficients.shape[1:], [-1] * grid.dimension, 1)
        bspline = build_bspline_transform(coefficients, padded_grid)
        return sitk.CompositeTransform([build_linear_transform(matrix), bspline])
    raise file.build_error(
        f"is a NiftyReg velocity field (intent_p1 {field_type:g}), which is not supported. Convert it with "
        "`reg_transform -ref FIXED -def`."
    )
