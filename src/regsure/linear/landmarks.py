"""The rigid pose that best maps paired points onto each other."""

from __future__ import annotations

import numpy as np

from ..core.errors import InputError
from ..images.grid import build_homogeneous_matrix
from ..transforms.matrices import find_nearest_rotation


def can_determine_pose(*point_sets: np.ndarray) -> bool:
    """Return whether each set of points ``(n, d)`` spans enough directions to determine a rotation."""
    return all(
        np.linalg.matrix_rank(points - points.mean(axis=0), rtol=1e-3) >= points.shape[1] - 1 for points in point_sets
    )


def fit_landmark_pose(fixed_points: np.ndarray, moving_points: np.ndarray) -> np.ndarray:
    """Fit the least-squares rigid matrix from fixed to moving points, both ``(n, d)`` in mm and in the same order."""
    point_count, dimension = fixed_points.shape
    if point_count != len(moving_points):
        raise InputError(
            f"There are {point_count} fixed and {len(moving_points)} moving landmarks. "
            "Give the same points, in the same order."
        )
    fixed_centroid, moving_centroid = fixed_points.mean(axis=0), moving_points.mean(axis=0)
    fixed_offsets, moving_offsets = fixed_points - fixed_centroid, moving_points - moving_centroid
    if not can_determine_pose(fixed_points, moving_points):
        minimum = "two distinct points" if dimension == 2 else "three points that are not collinear"
        raise InputError(f"The {point_count} landmarks do not determine a rotation. Give at least {minimum}.")
    rotation = find_nearest_rotation(moving_offsets.T @ fixed_offsets)
    return build_homogeneous_matrix(rotation, moving_centroid - rotation @ fixed_centroid)
