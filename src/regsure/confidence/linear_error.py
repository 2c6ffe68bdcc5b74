"""The error model of a rigid or affine transform."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid, apply_affine
from ..linear.planes import embed_matrices_in_3d
from ..transforms.lie_group import build_twist_basis, make_homogeneous
from ..transforms.parameters import compute_matrix_derivatives, list_parameter_names
from .error_model import PointErrors, ScalarMap

# A parameter is undetermined if, along an unconstrained direction, it causes at least this fraction of the displacement
# that the dominant parameter causes. Chosen so that a slightly oblique direction names one parameter.
_MIN_UNDETERMINED_CONTRIBUTION = 0.3
_NOMINAL_DEGREES_OF_FREEDOM = 30.0  # For a covariance that is assumed and not estimated.


def compute_ignorance_sigma(grid: Grid) -> float:
    """Compute the standard deviation, in mm, of an undetermined displacement: half the image's longest side."""
    return float((np.array(grid.shape) * grid.spacing).max() / 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearErrorModel:
    """The error of a matrix from fixed to moving points, and the non-rigid motion that no such matrix describes.

    Attributes
    ----------
    modes : ndarray, shape (k, d + 1, d + 1)
        The error of the matrix is the sum of these, each times an independent standard normal variable.
    unconstrained_modes : ndarray, shape (m, d + 1, d + 1)
        Further modes, as large as the image, along directions that the images do not constrain.
    degrees_of_freedom : float
        Of the covariance estimate.
    residual_variance : ScalarMap, optional
        Variance of small non-rigid motion along each axis, in mm², over fixed space.
    residual_bound : ScalarMap, optional
        Bound on detected non-rigid displacement, in mm, over fixed space.
    plane_normal : ndarray, shape (3,), optional
        The moving image's normal if both images are single slices. Point errors then lie within the plane.
    """

    modes: np.ndarray
    unconstrained_modes: np.ndarray
    degrees_of_freedom: float
    residual_variance: ScalarMap | None = None
    residual_bound: ScalarMap | None = None
    plane_normal: np.ndarray | None = None

    @classmethod
    def from_parameter_covariance(
        cls,
        transform: sitk.Transform,
        covariance: np.ndarray,
        degrees_of_freedom: float,
        *,
        residual_bound: ScalarMap | None = None,
        plane_normal: np.ndarray | None = None,
    ) -> LinearErrorModel:
        """Build the model from the covariance of an Euler or affine transform's ITK parameters."""
        # The variances span many orders of magnitude, so the correlation matrix is decomposed instead.
        sigmas = np.sqrt(np.diag(covariance)) + 1e-150
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / sigmas[:, None] / sigmas)
        factors = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T * sigmas
        modes = np.tensordot(factors, compute_matrix_derivatives(transform), 1)
        return cls(
            modes=modes,
            unconstrained_modes=modes[:0],
            degrees_of_freedom=degrees_of_freedom,
            residual_bound=residual_bound,
            plane_normal=plane_normal,
        )

    def compute_point_errors(self, points: np.ndarray) -> PointErrors:
        """Compute the errors at fixed ``points``, of shape ``(n, d)`` in LPS mm."""
        points = np.asarray(points, np.float64)
        dimension = points.shape[1]
        projection = np.eye(dimension)
        if self.plane_normal is not None:
            projection -= np.outer(self.plane_normal, self.plane_normal)
        modes = projection @ np.vstack([self.modes, self.unconstrained_modes])[:, :-1]
        # The covariance is a quadratic form in the homogeneous coordinates of the point.
        coefficients = np.einsum("kai,kbj->ijab", modes, modes).reshape(-1, dimension, dimension)
        coordinates = make_homogeneous(points.T)
        monomials = (coordinates[:, None] * coordinates).reshape(len(coefficients), -1)
        covariances = np.einsum("mn,mab->nab", monomials, coefficients)
        if self.residual_variance is not None:
            covariances += self.residual_variance.evaluate(points)[:, None, None] * projection
        offsets = None if self.residual_bound is None else self.residual_bound.evaluate(points)
        return PointErrors(covariances, self.degrees_of_freedom, offsets)

    def compute_parameter_covariance(self, transform: sitk.Transform) -> np.ndarray:
        """Compute the covariance, shape ``(p, p)``, of the ITK parameters of the estimated ``transform``."""
        factors = _convert_to_parameters(np.vstack([self.modes, self.unconstrained_modes]), transform)
        return factors.T @ factors

    def find_undetermined_parameters(self, transform: sitk.Transform, fixed_grid: Grid) -> tuple[str, ...]:
        """Name the ITK parameters of the estimated transform that change along an unconstrained direction."""
        corners = make_homogeneous(fixed_grid.compute_corners())
        displacement_per_unit = np.linalg.norm(compute_matrix_derivatives(transform) @ corners, axis=(1, 2))
        contributions = np.abs(_convert_to_parameters(self.unconstrained_modes, transform)) * displacement_per_unit
        limits = _MIN_UNDETERMINED_CONTRIBUTION * contributions.max(axis=1, keepdims=True)
        names = list_parameter_names(transform)
        return tuple(names[index] for index in np.flatnonzero((contributions > limits).any(axis=0)))

    def change_frames(self, fixed_change: np.ndarray, moving_change: np.ndarray | None = None) -> LinearErrorModel:
        """Return the model of ``moving_change @ matrix @ fixed_change``, if this is the model of ``matrix``."""
        moving_change = np.eye(len(fixed_change)) if moving_change is None else moving_change
        to_new_frame = np.linalg.inv(fixed_change)
        normal = self.plane_normal
        if normal is not None:
            normal = np.linalg.solve(moving_change[:-1, :-1].T, normal)
            normal /= np.linalg.norm(normal)
        return replace(
            self,
            modes=moving_change @ self.modes @ fixed_change,
            unconstrained_modes=moving_change @ self.unconstrained_modes @ fixed_change,
            residual_variance=self.residual_variance and self.residual_variance.transform(to_new_frame),
            residual_bound=self.residual_bound and self.residual_bound.transform(to_new_frame),
            plane_normal=normal,
        )

    def invert(self, matrix: np.ndarray) -> LinearErrorModel:
        """Return the model of the inverse of ``matrix``, if this is the model of ``matrix``."""
        inverse = np.linalg.inv(matrix)
        return self.change_frames(inverse, inverse)

    def embed_in_3d(
        self, matrix: np.ndarray, frames: tuple[np.ndarray, np.ndarray], fixed_grid: Grid, model: str, is_single: bool
    ) -> tuple[np.ndarray, LinearErrorModel]:
        """Convert a 2D ``matrix`` and this model of it to 3D. Motion out of the plane is unconstrained.

        Parameters
        ----------
        matrix : ndarray, shape (3, 3)
        frames : (ndarray, ndarray)
            The fixed and the moving frame from ``compute_plane_frames``.
        fixed_grid : Grid
            The 3D grid of the fixed image.
        model : {"rigid", "affine"}
        is_single : bool
            Whether both images are single slices.

        Returns
        -------
        matrix : ndarray, shape (4, 4)
        error_model : LinearErrorModel
        """
        fixed_frame, moving_frame = frames
        plane_matrix, to_plane, identity = embed_matrices_in_3d(matrix, 1.0), np.linalg.inv(fixed_frame), np.eye(4)
        centre = apply_affine(to_plane, fixed_grid.centre[:, None])[:, 0]
        translation = compute_ignorance_sigma(fixed_grid) * np.outer(identity[2], identity[3])
        tilts = [np.outer(identity[2], identity[axis] - centre[axis] * identity[3]) for axis in (0, 1)]
        shears = [np.outer(identity[axis], identity[2]) for axis in range(3)]
        twists = [*tilts, *shears] if model == "affine" else [tilts[0] - shears[0], tilts[1] - shears[1]]
        out_of_plane_modes = plane_matrix @ np.array([translation, *twists])
        plane_model = replace(
            self,
            modes=embed_matrices_in_3d(self.modes, 0.0),
            unconstrained_modes=np.vstack([embed_matrices_in_3d(self.unconstrained_modes, 0.0), out_of_plane_modes]),
            residual_variance=self.residual_variance and _embed_map(self.residual_variance),
            residual_bound=self.residual_bound and _embed_map(self.residual_bound),
            plane_normal=identity[2, :3] if is_single else None,
        )
        return moving_frame @ plane_matrix @ to_plane, plane_model.change_frames(to_plane, moving_frame)

    def to_record(self) -> dict[str, Any]:
        """Convert the model to JSON values and arrays."""
        return {
            "kind": "linear",
            "dimension": self.modes.shape[-1] - 1,
            "modes": self.modes,
            "unconstrained_modes": self.unconstrained_modes,
            "degrees_of_freedom": self.degrees_of_freedom,
            "residual_variance": self.residual_variance and self.residual_variance.to_record(),
            "residual_bound": self.residual_bound and self.residual_bound.to_record(),
            "plane_normal": self.plane_normal,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> LinearErrorModel:
        """Reverse ``to_record``."""
        shape = (-1, record["dimension"] + 1, record["dimension"] + 1)
        return cls(
            modes=np.array(record["modes"], float).reshape(shape),
            unconstrained_modes=np.array(record["unconstrained_modes"], float).reshape(shape),
            degrees_of_freedom=float(record["degrees_of_freedom"]),
            residual_variance=record["residual_variance"] and ScalarMap.from_record(record["residual_variance"]),
            residual_bound=record["residual_bound"] and ScalarMap.from_record(record["residual_bound"]),
            plane_normal=None if record["plane_normal"] is None else np.array(record["plane_normal"], float),
        )


def build_ignorance_model(
    model: str, matrix: np.ndarray, grid: Grid, points: np.ndarray | None = None
) -> LinearErrorModel:
    """Build an error as large as ``grid`` for the pose ``matrix``, at fixed ``points`` (d, n) or the grid's corners."""
    basis = build_twist_basis(model, grid.compute_corners() if points is None else points, float(grid.spacing.min()))
    modes = compute_ignorance_sigma(grid) * matrix @ basis
    return LinearErrorModel(modes=modes, unconstrained_modes=modes[:0], degrees_of_freedom=_NOMINAL_DEGREES_OF_FREEDOM)


def _convert_to_parameters(modes: np.ndarray, transform: sitk.Transform) -> np.ndarray:
    """Express changes of the matrix as changes of the ITK parameters, with shape ``(len(modes), p)``."""
    derivatives = compute_matrix_derivatives(transform)
    to_parameters = np.linalg.pinv(derivatives.reshape(len(derivatives), -1), 1e-12)
    return modes.reshape(len(modes), derivatives[0].size) @ to_parameters


def _embed_map(scalar_map: ScalarMap) -> ScalarMap:
    """Extend a 2D map to one 3D slice at height 0."""
    to_physical = embed_matrices_in_3d(scalar_map.grid.to_physical, 1.0)[:, [2, 0, 1, 3]]
    return ScalarMap(scalar_map.values[None], Grid((1, *scalar_map.grid.shape), to_physical))
