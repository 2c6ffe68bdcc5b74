"""Images with known geometry, and a comparison in physical space, for the tests of the readers."""

import numpy as np
import SimpleITK as sitk

from regsure.images.grid import Grid

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
VOXELS = np.random.default_rng(0).integers(1, 900, (6, 10, 12)).astype(np.int16)


def build_affine(spacing=(1.5, 2.0, 3.0), degrees=(0, 0, 0), origin=(10, 20, -30)):
    """Return the 4×4 matrix from (i, j, k) to LPS mm."""
    affine = np.eye(4)
    rotation = sitk.Euler3DTransform((0, 0, 0), *np.radians(degrees).tolist()).GetMatrix()
    affine[:3] = np.column_stack([np.reshape(rotation, (3, 3)) * spacing, origin])
    return affine


AXIAL = build_affine()
OBLIQUE = build_affine(degrees=(20, -35, 50))


def build_image(voxels, affine):
    return Grid(voxels.shape[:3], affine[:, [2, 1, 0, 3]]).create_image(voxels)


def compute_positions(shape, affine):
    """Return the voxel centres of an array (k, j, i) in LPS mm, with shape (*shape, 3)."""
    return np.moveaxis(np.indices(shape)[::-1], 0, -1) @ affine[:3, :3].T + affine[:3, 3]


def evaluate_ramp(positions):
    """Evaluate a linear function of position, which linear interpolation reproduces exactly."""
    return 1000 + positions @ [3.1, 5.3, 7.7]


def assert_voxels_at_positions(image, expected, affine):
    """Assert that ``image`` has the voxels ``expected`` at the positions of ``affine``, in any axis order."""
    indices = Grid.from_image(image).compute_indices(compute_positions(expected.shape[:3], affine).reshape(-1, 3).T)
    np.testing.assert_allclose(indices, np.rint(indices), atol=2e-3)
    assert image.GetNumberOfPixels() == indices.shape[1]
    assert indices.min() > -0.5
    actual = sitk.GetArrayViewFromImage(image)[tuple(np.rint(indices).astype(int))]
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-6)


def assert_ramp_at_positions(image, positions, tolerance=0.01):
    points = positions.reshape(-1, 3)
    actual = [image.EvaluateAtPhysicalPoint(point) for point in points.tolist()]
    np.testing.assert_allclose(actual, evaluate_ramp(points), atol=tolerance)


def stack_frames(series):
    return np.array([sitk.GetArrayFromImage(series.read_frame(index)) for index in range(series.frame_count)])
