"""Known mappings between oblique, anisotropic grids of either handedness, for the tests of transform files."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def create_matrix(scales, degrees, translation):
    linear_part = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * scales
    return nib.affines.from_matvec(linear_part, translation)


# Voxel indices (i, j, k) to LPS mm. The fixed grid is left-handed and the moving grid right-handed.
FIXED_SIZE, FIXED_AFFINE = (16, 14, 10), create_matrix((-2, 2.5, 3.5), (10, -7, 20), (20, -12, -15))
MOVING_SIZE, MOVING_AFFINE = (22, 25, 18), create_matrix((3, 2.4, 3.2), (-8, 12, 5), (-28, -35, -20))
FIXED_TO_MOVING = create_matrix((1.05, 0.95, 1.02), (4, -9, 6), (3, -4, 2))
FIXED_INDICES = np.moveaxis(np.indices(FIXED_SIZE), 0, -1)
FIXED_POINTS = nib.affines.apply_affine(FIXED_AFFINE, [[3, 4, 2], [12, 9, 7], [7, 2, 5], [5, 11, 3]])


def map_linearly(points):
    return nib.affines.apply_affine(FIXED_TO_MOVING, points)


def map_nonlinearly(points):
    return map_linearly(points + 1.5 * np.sin(points[..., [1, 2, 0]] / 9))


def map_with_itk(transform, points=FIXED_POINTS):
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def create_affine_transform(matrix=FIXED_TO_MOVING):
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def create_image(voxels, affine):
    """Create an image from ``voxels`` indexed (i, j, k) or (i, j, k, component)."""
    image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def create_fixed_image():
    return create_image(np.random.default_rng(0).random(FIXED_SIZE), FIXED_AFFINE)


def create_moving_image():
    return create_image(np.random.default_rng(1).random(MOVING_SIZE), MOVING_AFFINE)


def create_warp():
    """Create ``map_nonlinearly`` without its linear part, as a displacement field transform on the fixed grid."""
    points = nib.affines.apply_affine(FIXED_AFFINE, FIXED_INDICES)
    return sitk.DisplacementFieldTransform(create_image(1.5 * np.sin(points[..., [1, 2, 0]] / 9), FIXED_AFFINE))


def create_bspline(order=3, seed=0):
    transform = sitk.BSplineTransformInitializer(create_moving_image(), (4, 4, 4), order)
    transform.SetParameters(np.random.default_rng(seed).normal(0, 2, transform.GetNumberOfParameters()).tolist())
    return transform


def convert_to_fsl_coordinates(points, affine, size):
    """FSL's definition: voxel index times spacing, with the first index reversed on a right-handed grid."""
    indices = nib.affines.apply_affine(np.linalg.inv(affine), points)
    if np.linalg.det(affine) > 0:
        indices[..., 0] = size[0] - 1 - indices[..., 0]
    return indices * nib.affines.voxel_sizes(affine)


def format_rows(matrix, separator=" "):
    return "".join(separator.join(f"{value:.12f}" for value in row) + "\n" for row in matrix)
