"""Conversion between single slices or thin slabs in 3D and 2D images."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..images.grid import Grid, build_homogeneous_matrix
from ..images.volume import Volume
from ..transforms.lie_group import build_rotation


def compute_plane_frames(fixed: Grid, moving: Grid, initial: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Compute, for each thin image, the 4 × 4 matrix from (u, v, height above its middle plane) to physical points.

    The moving frame is the fixed frame mapped by ``initial``, then rotated into the moving plane by the least angle.
    """
    fixed_normal, moving_normal = (grid.axes[:, np.argmin(grid.shape)] for grid in (fixed, moving))
    fixed_frame = _build_frame(np.delete(fixed.axes, np.argmin(fixed.shape), axis=1)[:, 1], fixed_normal, fixed.centre)
    mapped_u, mapped_v = (fixed_frame if initial is None else initial @ fixed_frame)[:3, :2].T
    mapped_normal = np.cross(mapped_u, mapped_v)
    mapped_normal /= np.linalg.norm(mapped_normal)
    moving_normal = moving_normal * np.copysign(1, moving_normal @ mapped_normal)
    axis = np.cross(mapped_normal, moving_normal)
    angle = np.arctan2(np.linalg.norm(axis), moving_normal @ mapped_normal)
    moving_u = build_rotation(np.zeros(3), axis * angle / (np.linalg.norm(axis) + 1e-300))[:3, :3] @ mapped_u
    return fixed_frame, _build_frame(moving_u / np.linalg.norm(moving_u), moving_normal, moving.centre)


def _build_frame(u_axis: np.ndarray, normal: np.ndarray, point_in_plane: np.ndarray) -> np.ndarray:
    axes = np.column_stack([u_axis, np.cross(normal, u_axis), normal])
    return build_homogeneous_matrix(axes, normal * (normal @ point_in_plane))


def project_to_2d(volume: Volume, frame: np.ndarray) -> Volume:
    """Average the slices of a thin volume onto a 2D grid in the (u, v) coordinates of ``frame``."""
    axis = int(np.argmin(volume.grid.shape))
    values, valid_fraction = volume.values.mean(axis=axis), None
    if volume.valid_fraction is not None:
        mean_fraction = volume.valid_fraction.mean(axis=axis)
        values, valid_fraction = values / np.maximum(mean_fraction, 1e-6), (mean_fraction > 0).astype(np.float32)
    to_plane = np.delete(np.delete(np.linalg.inv(frame) @ volume.grid.to_physical, 2, axis=0), axis, axis=1)
    mask = None if volume.mask is None else volume.mask.max(axis=axis)
    return replace(volume, values=values, grid=Grid(values.shape, to_plane), valid_fraction=valid_fraction, mask=mask)


def embed_matrices_in_3d(matrices: np.ndarray, height_scale: float) -> np.ndarray:
    """Extend homogeneous ``(..., 3, 3)`` matrices to ``(..., 4, 4)``, scaling the new axis by ``height_scale``."""
    matrices = np.insert(np.insert(matrices, 2, 0.0, axis=-1), 2, 0.0, axis=-2)
    matrices[..., 2, 2] = height_scale
    return matrices
