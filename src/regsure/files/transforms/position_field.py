"""Fields that give the moving position of each fixed voxel, as SPM, NiftyReg and FSL define them."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid, apply_affine
from ...transforms.matrices import build_field_transform, build_linear_transform, fit_affine_matrix

MAX_FIT_SAMPLE_COUNT = 20_000  # Points. The fit only splits the field, so its precision does not affect the result.
MAX_CONDITION_NUMBER = 1e3  # Dimensionless. A fit beyond it, as for a single slice, is not used as the linear part.


def fit_affine_to_sample(source_points: np.ndarray, target_points: np.ndarray) -> np.ndarray:
    """Call `fit_affine_matrix` on a random sample of the points whose ``target_points`` are finite."""
    indices = np.random.default_rng(0).integers(source_points.shape[1], size=MAX_FIT_SAMPLE_COUNT)
    indices = indices[np.isfinite(target_points[:, indices]).all(axis=0)]
    return fit_affine_matrix(source_points[:, indices].astype(np.float64), target_points[:, indices])


def split_linear_part(positions: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Write ``positions``, shape (d, grid.size), as ``matrix @ (x + u(x))``; return the matrix and ``u``.

    ITK's fields are the identity outside their grid. With the linear part split off, the transform continues there
    as its affine fit, and so stays invertible. NaN, which SPM writes outside its domain, also gets the affine fit.
    """
    voxel_centres = grid.compute_voxel_centres()
    matrix = fit_affine_to_sample(voxel_centres, positions)
    singular_values = np.linalg.svd(matrix[:-1, :-1], compute_uv=False)
    if singular_values[0] >= MAX_CONDITION_NUMBER * singular_values[-1]:
        matrix = np.eye(len(matrix))
    displacements = apply_affine(np.linalg.inv(matrix), positions.astype(np.float64, copy=False)) - voxel_centres
    return matrix, np.nan_to_num(displacements, copy=False, posinf=0, neginf=0).reshape(-1, *grid.shape)


def build_position_transform(positions: np.ndarray, grid: Grid) -> sitk.Transform:
    """Build the transform that maps the voxel centres of ``grid`` to ``positions``, shape (d, grid.size), in LPS mm."""
    matrix, displacements = split_linear_part(positions, grid)
    return sitk.CompositeTransform([build_linear_transform(matrix), build_field_transform(displacements, grid)])
