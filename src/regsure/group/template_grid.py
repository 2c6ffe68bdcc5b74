"""The coordinate frame and the voxel grid of the template."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ..images.grid import Grid, apply_affine, build_homogeneous_matrix
from ..images.pyramid import limit_grid_size
from ..transforms.lie_group import compute_mean_frame

MAX_TEMPLATE_VOXEL_COUNT = 1 << 26  # 268 MB in float32. A larger template gets a coarser spacing.
_MARGIN_VOXELS, _MARGIN_FRACTION = 2, 0.03  # Added around the content: voxels, plus a fraction of its length.
# A rotation from the medoid pose is an outlier above this multiple of the median rotation, which is first limited to
# the range below. Chosen by reasoning: patient positioning varies by under 20 degrees, header errors by 90 or more.
_OUTLIER_ROTATION_RATIO = 3.0
_OUTLIER_ROTATION_DEGREES = (20.0, 80.0)


def select_consistent_poses(poses: np.ndarray) -> np.ndarray:
    """Return the indices of the ``poses`` (n, d + 1, d + 1) whose rotation is not an outlier, the medoid first."""
    dimension = poses.shape[1] - 1
    left, _, right = np.linalg.svd(poses[:, :-1, :-1])
    rotations = (left @ right).reshape(len(poses), -1)
    # The trace of a rotation by an angle a is d - 2 + 2 cos(a), in 2D and in 3D.
    angles = np.degrees(np.arccos(((rotations @ rotations.T - dimension + 2) / 2).clip(-1, 1)))
    medoid_angles = angles[angles.sum(axis=1).argmin()]
    max_angle = np.clip(_OUTLIER_ROTATION_RATIO * np.median(medoid_angles), *_OUTLIER_ROTATION_DEGREES)
    order = np.argsort(medoid_angles, kind="stable")
    return order[medoid_angles[order] <= max_angle]


def compute_template_frame(poses: np.ndarray) -> np.ndarray:
    """Return the matrix ``F`` for which the consistent poses of ``poses @ F`` have a mean twist of zero.

    A member with an outlying rotation, such as a prone scan among supine ones, does not rotate the template.
    """
    consistent_poses = poses[select_consistent_poses(poses)]
    medoid_inverse = np.linalg.inv(consistent_poses[0])
    return np.asarray(medoid_inverse @ compute_mean_frame(consistent_poses @ medoid_inverse))


def compute_mean_grid(grids: Sequence[Grid], poses: np.ndarray) -> Grid:
    """Return a grid with the mean orientation and median spacing of the ``grids`` whose ``poses`` are consistent.

    Its axis order, shape and origin are those of the first such grid.
    """
    grids = [grids[index] for index in np.sort(select_consistent_poses(poses))]
    reference = grids[0]
    permutations = [list(order) for order in itertools.permutations(range(reference.dimension))]
    axes, spacings = [], []
    for grid in grids:
        cosines = reference.axes.T @ grid.axes
        order = permutations[int(np.argmax([np.abs(cosines[:, order]).trace() for order in permutations]))]
        axes.append(grid.axes[:, order] * np.copysign(1, cosines[:, order].diagonal()))
        spacings.append(grid.spacing[order])
    left, _, right = np.linalg.svd(np.mean(axes, axis=0))
    linear_part = left @ right * np.median(spacings, axis=0)
    return Grid(reference.shape, build_homogeneous_matrix(linear_part, reference.to_physical[:-1, -1]))


def compute_index_bounds(
    grid: Grid, boxes: Sequence[Grid], poses: np.ndarray, *, use_face_centres: bool = False
) -> np.ndarray:
    """Compute the extent of each member's box in the index space of a template grid.

    Parameters
    ----------
    grid : Grid
        A grid in template space.
    boxes : sequence of n Grid
        A box in the space of each member.
    poses : ndarray, shape (n, d + 1, d + 1)
        Map template points to member points.
    use_face_centres : bool
        Bound the centres of a box's faces and not its corners, which gives a rotated box a tighter extent.

    Returns
    -------
    ndarray, shape (2, n, d)
        The lower and the upper continuous index along each axis.
    """
    corner_indices = np.array(
        [
            np.sort(grid.compute_indices(apply_affine(np.linalg.inv(pose), box.compute_corners())), axis=1)
            for box, pose in zip(boxes, poses, strict=True)
        ]
    )
    lower, upper = np.split(corner_indices, 2, axis=2)
    if use_face_centres:
        return np.array([lower.mean(axis=2), upper.mean(axis=2)])
    return np.array([lower[..., 0], upper[..., -1]])


def resize_grid_to_bounds(grid: Grid, lower: np.ndarray, upper: np.ndarray) -> Grid:
    """Crop or extend ``grid`` to the continuous indices ``lower`` to ``upper``, to within a quarter of a voxel."""
    start = np.floor(lower + 0.25)
    return grid.regrid(np.maximum(np.ceil(upper - 0.25) - start + 1, 1).tolist(), start, 1.0)


def build_template_grid(grids: Sequence[Grid], content_boxes: Sequence[Grid], poses: np.ndarray) -> Grid:
    """Return a grid around all ``content_boxes``, with a margin where the fields of view ``grids`` allow one."""
    mean_grid = compute_mean_grid(grids, poses)
    content_lower, content_upper = compute_index_bounds(mean_grid, content_boxes, poses)
    view_lower, view_upper = compute_index_bounds(mean_grid, grids, poses)
    lower, upper = content_lower.min(axis=0), content_upper.max(axis=0)
    margin = _MARGIN_VOXELS + _MARGIN_FRACTION * (upper - lower)
    lower, upper = (
        np.maximum(lower - margin, view_lower.min(axis=0)),
        np.minimum(upper + margin, view_upper.max(axis=0)),
    )
    return limit_grid_size(resize_grid_to_bounds(mean_grid, lower, upper), MAX_TEMPLATE_VOXEL_COUNT)
