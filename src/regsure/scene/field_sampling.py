"""Samples a transform as the RAS displacement field that a grid transform node holds."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..core.parallel import map_in_threads, split_rows
from ..images.field_resampling import extract_parallel_field
from ..images.grid import RAS_SIGNS, RAS_TO_LPS, Grid
from ..images.interpolation import compute_affine_indices


def sample_ras_displacements(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """Sample ``transform(x) - x`` at the voxel centres of a 3D grid: float32, shape (*grid.shape, 3), in RAS mm.

    A deformable result's field is parallel to ``grid``. It is interpolated one axis at a time, which is several times
    faster than ITK's evaluation of each point.
    """
    field = extract_parallel_field(transform, grid)
    if field is None:
        samples = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *grid.get_itk_geometry())
        return np.multiply(sitk.GetArrayViewFromImage(samples), RAS_SIGNS, dtype=np.float32)
    node_displacements = field.project_displacements(RAS_TO_LPS)
    index_to_linear_displacement = RAS_TO_LPS @ (field.matrix - np.eye(4)) @ grid.to_physical
    displacements = np.empty((*grid.shape, 3), np.float32)

    def sample_rows(rows: slice) -> None:
        components = field.interpolate_rows(node_displacements, rows)
        components += compute_affine_indices(index_to_linear_displacement, grid.shape, rows)
        for axis, component in enumerate(components):
            displacements[rows, ..., axis] = component

    map_in_threads(sample_rows, split_rows(grid.shape))
    return displacements
