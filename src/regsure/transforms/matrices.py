"""Conversion between SimpleITK transforms and arrays. Points have shape ``(d, n)`` and are in LPS mm."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid, apply_affine, build_homogeneous_matrix
from ..images.interpolation import interpolate

_MAX_CONDITION_NUMBER = 1e9  # An inverse in float64 then keeps seven digits.


def extract_matrix(transform: sitk.Transform) -> np.ndarray:
    """Extract the homogeneous matrix, of shape ``(d + 1, d + 1)``, of a linear transform of any class."""
    dimension = transform.GetDimension()
    mapped = np.array([transform.TransformPoint(row) for row in np.eye(dimension + 1, dimension).tolist()])
    return build_homogeneous_matrix((mapped[:-1] - mapped[-1]).T, mapped[-1])


def build_linear_transform(
    matrix: np.ndarray, centre: np.ndarray | None = None, *, rigid: bool = False
) -> sitk.Transform:
    """Build the affine transform, or if ``rigid`` the Euler transform, with this ``matrix`` and ``centre``."""
    dimension = len(matrix) - 1
    centre = np.zeros(dimension) if centre is None else centre
    linear = matrix[:-1, :-1]
    transform: sitk.Euler2DTransform | sitk.Euler3DTransform | sitk.AffineTransform
    if rigid:
        transform = sitk.Euler2DTransform() if dimension == 2 else sitk.Euler3DTransform()
        transform.SetMatrix(find_nearest_rotation(linear).ravel().tolist())
    else:
        transform = sitk.AffineTransform(dimension)
        transform.SetMatrix(linear.ravel().tolist())
    transform.SetCenter(centre.tolist())
    transform.SetTranslation((linear @ centre + matrix[:-1, -1] - centre).tolist())
    return transform


def find_nearest_rotation(linear: np.ndarray) -> np.ndarray:
    """Find the proper rotation nearest the ``(d, d)`` matrix ``linear`` in the Frobenius norm."""
    left, _, right = np.linalg.svd(linear)
    left[:, -1] *= np.sign(np.linalg.det(left @ right))
    return left @ right


def fit_affine_matrix(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fit the homogeneous matrix that maps ``points`` to ``values``, both of shape ``(d, n)``, by least squares.

    The slope is 0 along a direction in which the points do not vary, such as the normal of a single slice.
    """
    centre = points.mean(axis=1)
    design = np.vstack([points - centre[:, None], np.ones(points.shape[1])])
    coefficients = np.linalg.lstsq(design.T, values.T, rcond=1e-8)[0].T
    return build_homogeneous_matrix(coefficients[:, :-1], coefficients[:, -1] - coefficients[:, :-1] @ centre)


def build_field_transform(field: np.ndarray, grid: Grid) -> sitk.Transform:
    """Build the transform ``x -> x + field(x)`` from a field of shape ``(d, *grid.shape)`` in LPS mm."""
    return sitk.DisplacementFieldTransform(grid.create_image(np.moveaxis(field, 0, -1).astype(np.float64, order="C")))


def map_points(transform: sitk.Transform, points: np.ndarray) -> np.ndarray:
    """Apply ``transform.TransformPoint`` to every point."""
    points = np.asarray(points, np.float64)
    if transform.IsLinear():
        return apply_affine(extract_matrix(transform), points)
    transform = transform.Downcast()
    if isinstance(transform, sitk.CompositeTransform):
        for index in reversed(range(transform.GetNumberOfTransforms())):
            points = map_points(transform.GetNthTransform(index), points)
        return points
    if isinstance(transform, sitk.DisplacementFieldTransform):
        image = transform.GetDisplacementField()
        grid = Grid.from_image(image)
        indices = grid.compute_indices(points)
        field = np.moveaxis(sitk.GetArrayViewFromImage(image), -1, 0)
        return points + interpolate(field, indices) * grid.contains(indices)
    return np.array([transform.TransformPoint(point) for point in points.T.tolist()]).reshape(-1, len(points)).T


def map_grid(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """Map each voxel centre of ``grid`` through ``transform``, giving shape ``(d, grid.size)``."""
    if transform.IsLinear():
        return map_points(transform, grid.compute_voxel_centres())
    field = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *grid.get_itk_geometry())
    return grid.compute_voxel_centres() + sitk.GetArrayViewFromImage(field).reshape(-1, grid.dimension).T


def extract_inverse_matrix(transform: sitk.Transform) -> np.ndarray:
    """Extract the inverse of a linear transform's matrix. Raise ``InputError`` if it is singular."""
    matrix = extract_matrix(transform)
    if (condition_number := np.linalg.cond(matrix[:-1, :-1])) > _MAX_CONDITION_NUMBER:
        raise InputError(
            f"The transform has no inverse: its matrix is singular (condition number {condition_number:.0e}, "
            f"limit {_MAX_CONDITION_NUMBER:.0e}). Check the transform for a scale of zero."
        )
    return np.linalg.inv(matrix)
