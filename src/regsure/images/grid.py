"""The geometry of an image: the mapping between array indices and physical space.

Indices are in array order (``[k, j, i]``), physical points are LPS millimetres in ``(x, y, z)`` order,
and a set of either is an array of shape ``(dimension, n)``.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

MIN_AXIS_LENGTH = 4  # Voxels. A shorter axis has too few interior voxels for central differences.
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Homogeneous, and equal to its inverse.
RAS_SIGNS = RAS_TO_LPS.diagonal()[:3]  # Multiplies a point or a vector to convert it between RAS and LPS.


def apply_affine(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a homogeneous ``matrix`` to ``points`` of shape ``(dimension, n)``, in their precision."""
    matrix = matrix.astype(np.float32 if points.dtype == np.float32 else np.float64)
    # einsum avoids BLAS, whose threads would compete with the thread pool.
    mapped = np.einsum("ij,jn->in", matrix[:-1, :-1], points)
    mapped += matrix[:-1, -1:]
    return mapped


def build_homogeneous_matrix(linear: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
    """Build the homogeneous matrix of ``x -> linear @ x + offset``."""
    matrix = np.eye(linear.shape[0] + 1, linear.shape[1] + 1)
    matrix[-1] = 0
    matrix[-1, -1] = 1
    matrix[:-1, :-1] = linear
    matrix[:-1, -1] = offset
    return matrix


@dataclass(frozen=True, eq=False)
class Grid:
    """The voxel lattice of an image.

    Attributes
    ----------
    shape : tuple of int
        The number of voxels along each axis, in array order.
    to_physical : ndarray, shape (dimension + 1, dimension + 1)
        The homogeneous matrix from array indices to LPS points in mm.
    """

    shape: tuple[int, ...]
    to_physical: np.ndarray

    @classmethod
    def from_image(cls, image: sitk.Image) -> Grid:
        dimension = image.GetDimension()
        axes = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
        return cls(image.GetSize()[::-1], build_homogeneous_matrix(axes[:, ::-1], np.array(image.GetOrigin())))

    @property
    def dimension(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def to_index(self) -> np.ndarray:
        return np.linalg.inv(self.to_physical)

    @cached_property
    def spacing(self) -> np.ndarray:
        """The voxel size in mm along each axis, in array order."""
        return np.linalg.norm(self.to_physical[:-1, :-1], axis=0)

    @property
    def axes(self) -> np.ndarray:
        """Unit vectors of the array's axes, as columns."""
        return self.to_physical[:-1, :-1] / self.spacing

    @property
    def centre(self) -> np.ndarray:
        return self.compute_corners().mean(axis=1)

    def compute_points(self, indices: np.ndarray) -> np.ndarray:
        """Convert continuous ``indices`` to physical points."""
        return apply_affine(self.to_physical, indices)

    def compute_indices(self, points: np.ndarray) -> np.ndarray:
        """Convert physical ``points`` to continuous indices."""
        return apply_affine(self.to_index, points)

    def compute_corners(self) -> np.ndarray:
        """Compute the physical centres of the corner voxels."""
        return self.compute_points(np.array(list(itertools.product(*[(0.0, length - 1.0) for length in self.shape]))).T)

    def compute_voxel_centres(self) -> np.ndarray:
        """Compute the physical centres of all voxels, in the order of the flattened array."""
        return self.compute_points(np.indices(self.shape, dtype=np.float64).reshape(self.dimension, -1))

    def contains(self, indices: np.ndarray, margin: float | np.ndarray = -0.5) -> np.ndarray:
        """Test which continuous ``indices`` lie at least ``margin`` voxels inside the outermost voxel centres."""
        is_inside = np.ones(indices.shape[1:], bool)
        for axis_indices, length, axis_margin in zip(
            indices, self.shape, np.broadcast_to(margin, self.dimension).tolist(), strict=True
        ):
            is_inside &= (axis_indices >= axis_margin) & (axis_indices <= length - 1 - axis_margin)
        return is_inside

    def is_close_to(self, other: Grid, tolerance: float = 1e-3) -> bool:
        """Test whether all voxels coincide within ``tolerance`` voxels, as when headers differ only by rounding."""
        if self.shape != other.shape:
            return False
        return bool(
            np.abs(self.compute_indices(other.compute_corners()) - self.compute_indices(self.compute_corners())).max()
            <= tolerance
        )

    def regrid(self, shape: Sequence[int], start: Sequence[float] | np.ndarray, step: float | np.ndarray) -> Grid:
        """Return the grid whose voxel ``i`` lies at index ``start + step * i`` of this one."""
        index_matrix = build_homogeneous_matrix(
            np.diag(np.broadcast_to(step, self.dimension)), np.asarray(start, float)
        )
        return Grid(tuple(int(length) for length in shape), self.to_physical @ index_matrix)

    def crop(self, box: Sequence[slice]) -> Grid:
        """Return the grid of ``array[box]``."""
        ranges = [range(*axis_slice.indices(length)) for axis_slice, length in zip(box, self.shape, strict=True)]
        return self.regrid(
            [len(span) for span in ranges], [span.start for span in ranges], np.array([span.step for span in ranges])
        )

    def get_itk_geometry(self) -> tuple[list[int], list[float], list[float], list[float]]:
        """Return size, origin, spacing and direction, as SimpleITK takes them."""
        origin = self.to_physical[:-1, -1].tolist()
        return list(self.shape[::-1]), origin, self.spacing[::-1].tolist(), self.axes[:, ::-1].ravel().tolist()

    def create_image(self, array: np.ndarray) -> sitk.Image:
        """Copy ``array`` into a SimpleITK image on this grid. An extra last axis holds vector components."""
        image = sitk.GetImageFromArray(array, isVector=array.ndim > self.dimension)
        _, origin, spacing, direction = self.get_itk_geometry()
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        return image
