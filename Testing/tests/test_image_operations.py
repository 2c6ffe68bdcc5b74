"""Interpolation, smoothing and the pyramid against scipy and SimpleITK."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from regsure.images.grid import Grid, build_homogeneous_matrix
from regsure.images.interpolation import interpolate, interpolate_with_gradient, resample_affine
from regsure.images.pyramid import downsample_volume
from regsure.images.smoothing import compute_gradient, smooth_array
from regsure.images.volume import Volume
from regsure.transforms.inversion import unmap_points
from regsure.transforms.matrices import build_field_transform, build_linear_transform, map_grid, map_points

SHAPES = st.lists(st.integers(1, 40), min_size=2, max_size=3).map(tuple)


def create_oblique_grid(shape, spacing=(2.5, 1.0, 1.5)):
    axes = Rotation.from_rotvec([0.2, -0.3, 0.4]).as_matrix()
    return Grid(shape, build_homogeneous_matrix(axes * spacing, np.array([-30.0, 12.0, 40.0])))


@given(SHAPES)
def test_interpolation_equals_scipy(shape):
    rng = np.random.default_rng(1)
    values = rng.random((2, *shape))
    indices = rng.uniform(-2, 42, (len(shape), 300))
    expected = [ndimage.map_coordinates(channel, indices, order=1, mode="nearest") for channel in values]
    np.testing.assert_allclose(interpolate(values, indices), expected, atol=1e-12)


def test_interpolated_gradient_is_the_derivative():
    rng = np.random.default_rng(2)
    values, indices = rng.random((9, 8, 7)), rng.uniform(0, 6, (3, 70_000))
    value, gradient = interpolate_with_gradient(values, indices)
    for axis, step in enumerate(1e-9 * np.eye(3)):
        finite_difference = (interpolate(values, indices + step[:, None]) - value) / 1e-9
        np.testing.assert_allclose(gradient[axis], finite_difference, atol=1e-4)


@given(SHAPES, st.floats(0.4, 4))
def test_smoothing_equals_scipy_with_renormalised_edges(shape, sigma):
    values = np.random.default_rng(3).random(shape)
    smoothed, weights = (
        ndimage.gaussian_filter(array, sigma, mode="constant", truncate=3.5) for array in (values, np.ones(shape))
    )
    np.testing.assert_allclose(smooth_array(values, [sigma] * len(shape)), smoothed / weights, atol=1e-5)


def test_chunked_smoothing_and_gradient_equal_scipy_and_numpy():
    values = np.random.default_rng(4).random((2, 70, 90, 130), np.float32)
    expected = ndimage.gaussian_filter(values, (0, 2, 1, 1.5), truncate=3.5)
    interior = np.s_[:, 8:-8, 8:-8, 8:-8]
    np.testing.assert_allclose(smooth_array(values, [2, 1, 1.5])[interior], expected[interior], atol=1e-5)
    np.testing.assert_allclose(compute_gradient(values, 3), np.gradient(values, axis=(1, 2, 3)), atol=1e-6)


@pytest.mark.parametrize("spacing", [1.3, 2.0, 3.1])
def test_downsampling_preserves_a_linear_ramp(spacing):
    grid = create_oblique_grid((41, 64, 50))
    ramp = np.array([0.3, -0.2, 0.5])
    downsampled = downsample_volume(
        Volume((ramp @ grid.compute_voxel_centres()).reshape(grid.shape).astype(np.float32), grid), spacing
    )
    expected = (ramp @ downsampled.grid.compute_voxel_centres()).reshape(downsampled.grid.shape)
    np.testing.assert_allclose(downsampled.values[3:-3, 3:-3, 3:-3], expected[3:-3, 3:-3, 3:-3], atol=1e-3)


def test_affine_resampling_equals_simpleitk():
    source, target = create_oblique_grid((12, 20, 16)), create_oblique_grid((14, 15, 19), (-2.0, 1.2, 1.1))
    values = np.random.default_rng(5).random(source.shape, np.float32)
    matrix = build_homogeneous_matrix(Rotation.from_rotvec([0.1, 0, 0.1]).as_matrix(), np.array([15.0, 9, 8]))
    expected = sitk.Resample(
        source.create_image(values), target.create_image(np.zeros(target.shape)), build_linear_transform(matrix)
    )
    assert sitk.GetArrayViewFromImage(expected).any()
    actual = resample_affine(values, source, target, matrix, outside=0.0)
    np.testing.assert_allclose(actual, sitk.GetArrayViewFromImage(expected), atol=1e-4)


@given(st.floats(0.3, 2.6), st.floats(-4, 4))
def test_resampling_between_parallel_grids_equals_simpleitk(step, start):
    source = create_oblique_grid((12, 20, 16))
    target = source.regrid((14, 15, 19), np.array([start, -start, 1]) + 0.0137, np.array([step, 1, 1.3 * step]))
    values = np.random.default_rng(5).random(source.shape, np.float32)
    expected = sitk.Resample(
        source.create_image(values), target.create_image(np.zeros(target.shape)), defaultPixelValue=-1
    )
    actual = resample_affine(values, source, target, outside=-1.0)
    np.testing.assert_allclose(actual, sitk.GetArrayViewFromImage(expected), atol=1e-4)


def test_point_mapping_equals_simpleitk_and_is_inverted():
    grid = create_oblique_grid((12, 20, 16))
    field = 12 * smooth_array(np.random.default_rng(6).normal(size=(3, *grid.shape)), [3, 3, 3])
    shift = sitk.TranslationTransform(3, (4.0, -2.0, 1.0))
    transform = sitk.CompositeTransform([shift, build_field_transform(field, grid)])
    interior = grid.crop(np.s_[3:-3, 5:-5, 4:-4])
    points = interior.compute_voxel_centres()
    expected = np.array([transform.TransformPoint(point) for point in points.T.tolist()]).T
    np.testing.assert_allclose(map_points(transform, points), expected, atol=1e-9)
    np.testing.assert_allclose(map_grid(transform, interior), expected, atol=1e-9)
    np.testing.assert_allclose(unmap_points(transform, expected), points, atol=0.01)
