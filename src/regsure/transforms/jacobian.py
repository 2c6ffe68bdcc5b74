"""The Jacobian determinant of any transform, and its statistics."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid
from .chain import sample_displacements
from .displacement_field import compute_determinant
from .matrices import extract_matrix

SLAB_VOXEL_COUNT = 1 << 20  # Bounds the temporary arrays to about 200 MB.


@dataclass(frozen=True)
class JacobianStatistics:
    """The Jacobian determinant over the foreground of the fixed image.

    Attributes
    ----------
    minimum, mean, maximum : float
        Ratios of moving volume to fixed volume.
    log_standard_deviation : float
        Of the natural logarithm of the positive determinants. It is 0 for a linear transform.
    folded_fraction : float
        The fraction of the voxels whose determinant is not positive.
    minimum_position : tuple of float
        The fixed point of the minimum, in LPS mm.
    """

    minimum: float
    mean: float
    maximum: float
    log_standard_deviation: float
    folded_fraction: float
    minimum_position: tuple[float, ...]


def compute_jacobian_determinants(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """Compute the determinant at each voxel of ``grid`` by central differences, as float32 of shape ``grid.shape``."""
    determinants = np.empty(grid.shape, np.float32)
    if transform.IsLinear():
        determinants[...] = np.linalg.det(extract_matrix(transform))
        return determinants
    index_axes = grid.to_physical[:-1, :-1]
    slab_length = max(1, SLAB_VOXEL_COUNT * grid.shape[0] // grid.size)
    for start in range(0, grid.shape[0], slab_length):
        stop = min(start + slab_length, grid.shape[0])
        padded_start = max(0, start - 1)
        slab_grid = grid.crop([slice(padded_start, stop + 1), *[slice(None)] * (grid.dimension - 1)])
        displacements = sample_displacements(transform, slab_grid)
        columns = [
            np.gradient(displacements, axis=1 + axis) if length > 1 else np.zeros_like(displacements)
            for axis, length in enumerate(slab_grid.shape)
        ]
        for axis, column in enumerate(columns):
            column += index_axes[:, axis].reshape(-1, *[1] * grid.dimension)
        slab_determinants = compute_determinant(np.array(columns)) / np.linalg.det(index_axes)
        determinants[start:stop] = slab_determinants[start - padded_start : stop - padded_start]
    return determinants


def compute_jacobian_statistics(determinants: np.ndarray, grid: Grid, is_foreground: np.ndarray) -> JacobianStatistics:
    """Summarise ``determinants`` over the voxels of ``grid`` where ``is_foreground``, of which there must be one."""
    values = determinants[is_foreground]
    positive_values = values[values > 0]
    minimum_index = np.unravel_index(np.where(is_foreground, determinants, np.inf).argmin(), grid.shape)
    return JacobianStatistics(
        minimum=float(values.min()),
        mean=float(values.mean(dtype=np.float64)),
        maximum=float(values.max()),
        log_standard_deviation=float(np.log(positive_values).std(dtype=np.float64)) if positive_values.size else 0.0,
        folded_fraction=1 - positive_values.size / values.size,
        minimum_position=tuple(grid.compute_points(np.array(minimum_index, float)[:, None])[:, 0].tolist()),
    )
