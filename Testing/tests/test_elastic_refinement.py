"""Features, the Jacobi solver and the Gauss-Newton refinement."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from elastic_stacks import create_stack, create_texture
from regsure.elastic import refinement
from regsure.elastic.cost_terms import FeatureDifferenceCost
from regsure.elastic.jacobi_solver import GridLaplacian
from regsure.elastic.refinement import Regulariser, refine_field
from regsure.metrics.features import FEATURE_EXTRACTORS, compute_saliency
from regsure.transforms.displacement_field import DisplacementField, build_axis_aligned_grid, build_control_grid


def test_saliency_marks_an_outline_of_either_sign():
    radius = np.hypot(*(np.indices((64, 64)) - 31.5))
    disc = (radius < 16) + np.random.default_rng(0).normal(0, 0.02, radius.shape)
    saliency = compute_saliency(create_stack(disc))[0]
    np.testing.assert_allclose(compute_saliency(create_stack(1 - disc))[0], saliency, atol=1e-3)
    assert saliency.min() >= 0 and saliency.max() <= 1
    assert saliency[np.abs(radius - 16) < 1].mean() > 3 * saliency[radius < 8].mean()


@pytest.mark.parametrize("data_term", ["gradient", "saliency", "saliency-gradient", "self-similarity"])
def test_edge_features_are_invariant_to_contrast_inversion(data_term):
    values, extract_features = create_texture((14, 20, 18)), FEATURE_EXTRACTORS[data_term]
    expected = extract_features(create_stack(values))
    np.testing.assert_allclose(extract_features(create_stack(1 - values)), expected, atol=0.01)


def test_the_jacobi_solver_converges_to_the_dense_solution():
    rng, grid = np.random.default_rng(1), build_axis_aligned_grid((4, 5), np.array([2.0, 3.0]))
    factors = rng.normal(size=(2, 2, 20)).astype(np.float32)
    hessian = np.einsum("ikn,jkn->ijn", factors, factors)
    descent_direction, vectors = rng.normal(size=(2, 2, 20)).astype(np.float32)
    differences = np.vstack(
        [np.kron(np.diff(np.eye(4), axis=0) / 2, np.eye(5)), np.kron(np.eye(4), np.diff(np.eye(5), axis=0) / 3)]
    )
    dense_laplacian = np.kron(np.eye(2), differences.T @ differences)
    system = np.block([[np.diag(entry) for entry in row] for row in hessian]) + (1.5 + 0.4) * dense_laplacian
    expected = np.linalg.solve(system, descent_direction.ravel() - 1.5 * dense_laplacian @ vectors.ravel())

    laplacian = GridLaplacian(grid, 1)
    edge_weights, padded = laplacian.compute_edge_weights(np.full(20, 1.5, np.float32)), laplacian.pad_values(vectors)
    step = laplacian.solve_step(hessian, descent_direction, edge_weights, 0.4, padded, 200)

    np.testing.assert_allclose(step.ravel(), expected, atol=1e-4)
    assert laplacian.compute_squared_strain(padded).sum() == pytest.approx(((vectors @ differences.T) ** 2).sum(), 1e-5)


def test_a_strong_regulariser_preserves_the_linear_trend():
    moving = create_texture((48, 48), sigma=2)
    indices = np.indices(moving.shape)
    fixed = create_stack(ndimage.map_coordinates(moving, indices - 0.1 * (indices - 23.5), order=3))
    control_grid = build_control_grid(fixed.grid, 2)
    expected = -0.1 * (control_grid.compute_voxel_centres() - 23.5).reshape(2, 1, *control_grid.shape)
    cost = FeatureDifferenceCost.from_stacks(fixed, create_stack(moving), "correlation")
    field = refine_field(cost, DisplacementField(expected.astype(np.float32), control_grid), 12, smoothness=50)
    assert np.abs(field.vectors - expected).mean() < 0.1


def test_with_a_fitted_gain_structure_that_only_the_moving_image_has_exerts_no_force():
    shared, is_left = create_texture((48, 48), sigma=2), np.arange(48) < 24
    fixed = create_stack(np.where(is_left, shared, 0.5))
    cost = FeatureDifferenceCost.from_stacks(fixed, create_stack(shared), "gradient")
    field = DisplacementField.create_identity(build_control_grid(fixed.grid, 2), 1)
    plain_force, fitted_force = (
        np.abs(replace(cost, fits_gain=fits_gain).linearise_cost(field).descent_direction[..., 17:]).mean()
        for fits_gain in (False, True)
    )
    assert fitted_force < 0.05 * plain_force


def test_the_curvature_regulariser_biases_smooth_motion_less_by_exempting_its_low_pass(monkeypatch):
    moving = create_texture((64, 64), sigma=2)
    expected = 1.5 * np.sin(np.indices(moving.shape)[::-1] * 2 * np.pi / 64)
    fixed = create_stack(ndimage.map_coordinates(moving, np.indices(moving.shape) + expected, mode="nearest"))
    cost = FeatureDifferenceCost.from_stacks(fixed, create_stack(moving), "correlation")
    initial = DisplacementField(expected[:, None].astype(np.float32), fixed.grid)

    def measure_bias():
        field = refine_field(
            cost, initial.resample_to(build_control_grid(fixed.grid, 2)), 12, 40, regulariser=Regulariser.CURVATURE
        )
        return np.abs(field.resample_to(fixed.grid).vectors - initial.vectors).mean()

    bias = measure_bias()
    monkeypatch.setattr(refinement, "LOW_PASS_EXEMPTION", 0.0)
    assert bias < 0.6 * measure_bias()
