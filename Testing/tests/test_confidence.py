"""The intervals and the error radius of a linear registration, and each term of its covariance."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import regsure
from regsure.confidence import pose_estimate
from regsure.confidence.linear_error import LinearErrorModel
from regsure.confidence.quantiles import compute_error_radii, compute_f_quantile
from regsure.confidence.sandwich import Window, estimate_sum_covariance
from regsure.core.progress import Progress
from regsure.core.verdict import FindingCode
from regsure.images.grid import Grid, apply_affine
from regsure.images.volume import prepare_volume
from regsure.linear.alignment import align_pair
from regsure.linear.image_pair import ImagePair, LinearConfig
from regsure.phantoms.brain import get_tracer_uptake, render_intensities
from regsure.phantoms.scanners import apply_scanner_resolution, compute_sinograms, simulate_pet
from regsure.transforms.lie_group import compute_pose_distance
from regsure.transforms.matrices import build_field_transform, build_linear_transform, map_points
from scans import (
    PHANTOM_GRIDS,
    PROBE_POINTS,
    TRUE_POSES,
    build_pose,
    compute_point_errors,
    compute_tissues,
    get_findings,
    move_header,
    simulate_head,
)


@pytest.fixture(scope="module")
def result():
    return regsure.register_rigid(simulate_head(3), simulate_head(3, True))


def register_warped(dimension, contrast, compute_displacements):
    """Register a warped head. Return the result, and its true error at ``POINTS``."""
    grid, points = Grid.from_image(simulate_head(dimension)), PROBE_POINTS[dimension]
    displacements = compute_displacements(grid.compute_voxel_centres())
    warp = build_field_transform(displacements.reshape(dimension, *grid.shape), grid)
    result = regsure.register_rigid(
        sitk.Resample(simulate_head(dimension), warp, sitk.sitkBSpline), simulate_head(dimension, True, contrast)
    )
    true_points = apply_affine(TRUE_POSES[dimension], map_points(warp, points))
    return result, np.linalg.norm(map_points(result.transform, points) - true_points, axis=0)


def compute_waves(points):
    return np.sin(np.roll(points, 1, axis=0) / 22)


def compute_bump(points):
    return np.exp(-((points - 25) ** 2).sum(axis=0) / (2 * 22**2)) * np.eye(len(points))[:, :1]


def test_intervals_cover_the_truth_under_correlated_pet_noise():
    activities = [render_intensities(compute_tissues(2, moved), get_tracer_uptake()) for moved in (False, True)]
    scans = [apply_scanner_resolution(activity, PHANTOM_GRIDS[2], 2, 3.0) for activity in activities]
    sinograms, grid = [compute_sinograms(activity) for activity, _ in scans], scans[0][1]
    truth = build_linear_transform(TRUE_POSES[2], grid.centre, rigid=True)
    rng, errors, half_widths, is_in_region = np.random.default_rng(0), [], [], []
    for _ in range(60):
        images = [grid.create_image(simulate_pet(sinogram, 1e6, rng, "hann", 2.5)[0]) for sinogram in sinograms]
        result = regsure.register_rigid(*images)
        errors.append(np.subtract(result.transform.GetParameters(), truth.GetParameters()))
        half_widths.append(np.ptp(result.intervals(0.9), axis=1) / 2)
        is_in_region.append(result.contains(truth, 0.9))
    assert 0.82 <= np.mean(np.abs(errors) <= half_widths) <= 0.97
    assert 0.78 <= np.mean(is_in_region) < 1
    relative_widths = np.mean(half_widths, axis=0) / (1.645 * np.sqrt(np.mean(np.square(errors), axis=0)))
    assert 0.8 < relative_widths.mean() < 1.25


def test_sum_covariance_includes_correlation_beyond_the_window():
    side, window_sigma, noise_sigma = 96, 5.0, 2.0
    kernel = np.exp(-0.5 * ((np.arange(side)[:, None] - np.arange(side)) / window_sigma) ** 2)
    window = Window(np.arange(side**2), [kernel, kernel])
    white_noise = np.random.default_rng(0).normal(size=(100, 1, side, side))
    # Periodic smoothing preserves the sum, whose variance is therefore side**2.
    influences = ndimage.gaussian_filter(white_noise, (0, 0, noise_sigma, noise_sigma), mode="wrap").reshape(100, 1, -1)
    influences -= influences.mean(axis=2, keepdims=True)
    variances = [estimate_sum_covariance(draw, window, 2, is_noise_only=True)[0].item() for draw in influences]
    assert np.mean(variances) == pytest.approx(side**2, rel=0.13)


def test_radius_covers_interpolation_bias_of_parallel_lattices():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(400, 400)), 2.5)
    result = regsure.register_rigid(texture[1::4, ::4], texture[::4, ::4])
    errors = compute_point_errors(result, build_pose(0, [0, 0.25]), PROBE_POINTS[2] + 50)
    assert errors.min() > 0.005
    assert (errors < result.error_radius(PROBE_POINTS[2].T + 50)).all()


@pytest.mark.parametrize(("final_metric", "bias_fraction"), [("local-ncc", 0.2), ("mi", 1)])
def test_covariance_includes_contrast_bias(monkeypatch, final_metric, bias_fraction):
    """With negligible noise, the variance is a fraction of the squared distance between the two metrics' optima."""
    volumes = prepare_volume(simulate_head(2), "fixed"), prepare_volume(simulate_head(2, True, "T2"), "moving")
    alignment = align_pair(ImagePair.from_volumes(*volumes, LinearConfig()), None, None)
    matrices = [pose_estimate.estimate_pose(alignment, debias, Progress()).estimate.matrix for debias in (False, True)]
    estimate_pose_error = pose_estimate.estimate_pose_error

    def estimate_without_noise(alignment, problem, state):
        is_local = problem.samples.offsets.shape[1] > 1
        estimate = estimate_pose_error(alignment, problem, state)
        return replace(estimate, covariance=1e-8 * np.eye(3), converged=is_local == (final_metric == "local-ncc"))

    monkeypatch.setattr(pose_estimate, "estimate_pose_error", estimate_without_noise)
    final_pose = pose_estimate.estimate_pose(alignment, True, Progress())
    squared_bias = compute_pose_distance(*matrices, alignment.pair.probe_points) ** 2
    assert final_pose.final_metric == final_metric
    assert final_pose.estimate.total_variance == pytest.approx(bias_fraction * squared_bias, rel=0.3)


@pytest.mark.parametrize(("dimension", "contrast"), [(2, "T1"), (2, "T2"), (3, "T1")])
@pytest.mark.parametrize(("amplitude", "compute_pattern"), [(4, compute_waves), (9, compute_bump)])
def test_large_warp_is_reported_and_covered(dimension, contrast, amplitude, compute_pattern):
    result, errors = register_warped(dimension, contrast, lambda points: amplitude * compute_pattern(points))
    finding = get_findings(result)[FindingCode.NON_RIGID_MOTION]
    assert finding.severity == "check"
    assert np.mean(errors <= result.error_radius(PROBE_POINTS[dimension].T)) >= 0.9
    if compute_pattern is compute_bump:
        assert np.hypot(finding.values["x_mm"] - 25, finding.values["y_mm"] - 25) < 25


@pytest.mark.parametrize(("dimension", "contrast"), [(2, "T1"), (2, "T2"), (3, "T1")])
def test_subvoxel_warp_is_ok_and_covered_without_excess(dimension, contrast):
    result, errors = register_warped(dimension, contrast, lambda points: 0.5 * compute_waves(points))
    radii = result.error_radius(PROBE_POINTS[dimension].T)
    assert result.verdict == "ok"
    assert np.mean(errors <= radii) >= 0.9
    assert radii.mean() < 2.5 * np.percentile(errors, 95)


def test_spacing_error_of_one_percent_is_covered():
    scaling = np.diag([1.01, 1.01, 1])
    result = regsure.register_rigid(simulate_head(2), move_header(simulate_head(2, True, "T2"), scaling))
    assert (compute_point_errors(result, scaling @ TRUE_POSES[2]) <= result.error_radius(PROBE_POINTS[2].T)).all()


def test_dilation_by_another_contrast_is_not_taken_for_motion():
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(160, 160)), 8)
    blobs /= blobs.std()
    noise = np.random.default_rng(1).normal(0, 0.02, (2, 160, 160))
    # Each structure's edge lies at another threshold, so all of them appear dilated.
    result = regsure.register_rigid(np.tanh(5 * blobs) + noise[0], -np.tanh(5 * (blobs - 0.05)) + noise[1])
    assert result.error_model.residual_variance is None


def test_error_model_survives_pickling_and_json():
    model = register_warped(2, "T1", lambda points: 0.5 * compute_waves(points))[0].error_model
    record = json.loads(json.dumps(model.to_record(), default=np.ndarray.tolist))
    expected = model.compute_point_errors(PROBE_POINTS[2].T).compute_radii(0.95)
    for copy in (pickle.loads(pickle.dumps(model)), LinearErrorModel.from_record(record)):
        np.testing.assert_array_equal(copy.compute_point_errors(PROBE_POINTS[2].T).compute_radii(0.95), expected)


@given(st.floats(1, 12), st.floats(2, 1e5), st.floats(0.01, 0.9999))
def test_f_quantile_equals_scipy(numerator_freedom, denominator_freedom, level):
    expected = stats.f.ppf(level, numerator_freedom, denominator_freedom)
    assert compute_f_quantile(numerator_freedom, denominator_freedom, level) == pytest.approx(expected, rel=1e-3)


@given(st.lists(st.floats(1e-3, 1), min_size=2, max_size=3), st.sampled_from([0.5, 0.9, 0.95, 0.99]))
def test_radius_is_quantile_of_error_length(sigmas, level):
    draws = np.random.default_rng(0).normal(size=(100_000, len(sigmas))) * sigmas
    expected = np.quantile(np.linalg.norm(draws, axis=1), level)
    assert compute_error_radii(np.diag(np.square(sigmas))[None], 1e6, level)[0] == pytest.approx(expected, rel=0.05)


def test_radius_matches_parameter_covariance_propagated_by_simpleitk(result):
    draws = np.random.default_rng(0).multivariate_normal(result.transform.GetParameters(), result.covariance, 3000)
    point, perturbed, mapped_points = [70.0, -50.0, 40.0], sitk.Euler3DTransform(result.transform), []
    for parameters in draws:
        perturbed.SetParameters(parameters.tolist())
        mapped_points.append(perturbed.TransformPoint(point))
    distances = np.linalg.norm(np.subtract(mapped_points, result.transform.TransformPoint(point)), axis=1)
    assert result.error_radius([point])[0] == pytest.approx(np.quantile(distances, 0.95), rel=0.06)


def test_error_map_equals_radius_and_levels_are_nested(result):
    expected = result.error_radius(result.fixed_grid.compute_voxel_centres().T[::97], 0.9)
    np.testing.assert_allclose(sitk.GetArrayFromImage(result.error_map(0.9)).ravel()[::97], expected, rtol=0.03)
    assert (np.ptp(result.intervals(0.99), axis=1) > np.ptp(result.intervals(0.9), axis=1)).all()
    with pytest.raises(regsure.InputError, match="between 0 and 1"):
        result.intervals(95)


def test_identical_images_give_identity_and_positive_interval():
    result = regsure.register_rigid(simulate_head(2), simulate_head(2))
    assert result.verdict == "ok"
    assert (result.intervals()[:, 0] < 0).all()
    assert (result.intervals()[:, 1] > 0).all()
    assert result.typical_radius() < 0.01


def test_intensity_residual_separates_noise_from_systematic_part():
    signal, grid = sitk.GetArrayFromImage(simulate_head(2, noise=0)), Grid.from_image(simulate_head(2))
    white_noise = np.random.default_rng(0).normal(0, 0.03, (2, *signal.shape))
    correlated_noise = ndimage.gaussian_filter(white_noise, (0, 1.2, 1.2)) * 4
    shading = 1 + 0.3 * np.sin(np.arange(signal.shape[1]) / 12)

    def describe_residual(fixed, moving):
        return regsure.register_rigid(grid.create_image(fixed), grid.create_image(moving)).diagnostics.residual

    white, correlated = describe_residual(*signal + white_noise), describe_residual(*signal + correlated_noise)
    shaded = describe_residual(signal + white_noise[0], signal * shading + white_noise[1])
    assert white.effective_voxels > 0.85 * white.voxels
    assert correlated.effective_voxels == pytest.approx(correlated.voxels / (2 * np.pi * 1.2**2), rel=0.35)
    assert white.noise == pytest.approx(0.03 * np.sqrt(2), rel=0.1)
    assert white.systematic < 0.2 * white.noise
    assert shaded.systematic > shaded.noise
