"""Displacement fields, fold removal and inversion, against scipy and SimpleITK."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from elastic_stacks import create_random_field
from regsure.images.interpolation import interpolate_stack, interpolate_with_gradient
from regsure.transforms.folding import remove_folds
from regsure.transforms.inversion import invert_field, unmap_points

SEEDS = st.integers(0, 10_000)
SHAPES = st.lists(st.integers(4, 9), min_size=2, max_size=3).map(tuple)


@given(SEEDS, SHAPES)
def test_stack_interpolation_equals_scipy_in_each_layer(seed, shape):
    rng = np.random.default_rng(seed)
    values, indices = rng.random((3, *shape)), rng.uniform(-1, 9, (len(shape), 3, 40))
    expected = [ndimage.map_coordinates(values[n], indices[:, n], order=1, mode="nearest") for n in range(3)]
    np.testing.assert_allclose(interpolate_stack(values, indices), expected, atol=1e-12)


@given(SEEDS, SHAPES, st.floats(0.5, 6))
def test_remove_folds_makes_the_jacobian_positive_between_nodes(seed, shape, amplitude):
    field = remove_folds(create_random_field(seed, shape, amplitude).taper_border())
    grid = field.control_grid
    indices = np.random.default_rng(seed).random((len(shape), 4000)) * (np.array(grid.shape)[:, None] - 1)
    for layer in range(field.layer_count):
        jacobians = interpolate_with_gradient(field.compute_target_indices(grid)[:, layer], indices)[1]
        assert np.linalg.det(jacobians.T).min() > 0


def test_remove_folds_returns_a_field_without_folds_unchanged():
    field = create_random_field(0, (8, 9), 0.3)
    assert remove_folds(field) is field


@given(SEEDS, SHAPES)
def test_a_field_composed_with_its_inverse_is_the_identity(seed, shape):
    field = remove_folds(create_random_field(seed, shape, 1.0).taper_border())
    assert np.abs(field.compose_with(invert_field(field).vectors).vectors).mean() < 0.01


def convert_to_image(field):
    image = sitk.GetImageFromArray(np.moveaxis(field.vectors[::-1, 0], 0, -1).astype(float), isVector=True)
    image.SetSpacing(field.control_grid.spacing[::-1].tolist())
    return image


def test_the_jacobian_determinant_equals_simpleitk():
    field, interior = create_random_field(3, (8, 9, 7), 0.5), (slice(1, -1),) * 3
    expected = sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(convert_to_image(field)))
    np.testing.assert_allclose(field.compute_jacobian_determinant()[0][interior], expected[interior], atol=1e-4)


def create_bspline_transform():
    transform = sitk.BSplineTransformInitializer(sitk.Image([40, 40, 40], sitk.sitkUInt8), [3, 3, 3])
    transform.SetParameters(np.random.default_rng(0).normal(0, 4, transform.GetNumberOfParameters()).tolist())
    return transform


def create_oblique_field_transform():
    image = convert_to_image(remove_folds(create_random_field(1, (8, 9, 7), 1.5).taper_border()))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, -0.1, 0.3).GetMatrix())
    return sitk.DisplacementFieldTransform(image)


@pytest.mark.parametrize("create_transform", [create_bspline_transform, create_oblique_field_transform])
def test_unmap_points_inverts_a_composite_transform(create_transform):
    rotation = sitk.Euler3DTransform((0, 0, 0), 2.5, 0.4, -1.0, (100, -50, 20))
    transform = sitk.CompositeTransform([rotation, create_transform()])
    expected = np.random.default_rng(0).uniform(10, 30, (200, 3))
    mapped = np.array([transform.TransformPoint(point) for point in expected.tolist()])
    np.testing.assert_allclose(unmap_points(transform, mapped.T).T, expected, atol=0.01)


def test_unmap_points_is_the_identity_outside_a_field():
    image = sitk.GetImageFromArray(np.full((10, 10, 2), 3.0), isVector=True)
    points = np.array([[6.0, 50.0], [7.0, 50.0]])
    np.testing.assert_allclose(unmap_points(sitk.DisplacementFieldTransform(image), points), [[3, 50], [4, 50]])
