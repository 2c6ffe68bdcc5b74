"""Embedding in 3D of the results for a group of slices or thin slabs, which is registered in 2D."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..images.grid import Grid, build_homogeneous_matrix
from ..linear.planes import embed_matrices_in_3d
from .template_grid import compute_template_frame


@dataclass(frozen=True, eq=False)
class PlanarEmbedding:
    """The planes of the members and of the template. A frame maps (u, v, height) to LPS points, in mm.

    Attributes
    ----------
    member_frames : ndarray, shape (n, 4, 4)
    template_frame : ndarray, shape (4, 4)
    slice_count : int
        The number of slices of the template.
    slice_spacing : float
        Their spacing in mm, signed so that their order is that of the first member.
    """

    member_frames: np.ndarray
    template_frame: np.ndarray
    slice_count: int
    slice_spacing: float

    @classmethod
    def from_frames(cls, member_frames: np.ndarray, grids: Sequence[Grid]) -> PlanarEmbedding:
        """Put the template in the mean plane, with the median slice count and slice spacing of the 3D ``grids``."""
        slabs = [(min(grid.shape), grid.spacing[np.argmin(grid.shape)]) for grid in grids]
        slice_count, slice_spacing = np.median(slabs, axis=0).tolist()
        sign = np.sign(member_frames[0, :3, 2] @ grids[0].axes[:, np.argmin(grids[0].shape)])
        to_first_plane = compute_template_frame(member_frames @ np.linalg.inv(member_frames[0]))
        template_frame = np.linalg.inv(to_first_plane) @ member_frames[0]
        return cls(member_frames, template_frame, round(slice_count), float(sign * slice_spacing))

    def embed_pose(self, member: int, pose: np.ndarray) -> np.ndarray:
        """Convert a member's 2D ``pose`` (3, 3) to the matrix (4, 4) from template points to its points."""
        return self.member_frames[member] @ embed_matrices_in_3d(pose, 1.0) @ np.linalg.inv(self.template_frame)

    def embed_grid(self, grid: Grid) -> Grid:
        """Convert a 2D ``grid`` in the template plane to a 3D grid whose first axis runs over the slices."""
        to_plane = embed_matrices_in_3d(grid.to_physical, self.slice_spacing)[:, [2, 0, 1, 3]]
        centring = build_homogeneous_matrix(np.eye(3), np.array([(1 - self.slice_count) / 2, 0, 0]))
        return Grid((self.slice_count, *grid.shape), self.template_frame @ to_plane @ centring)
