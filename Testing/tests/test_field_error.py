"""The error radius and the verdict of a deformable registration, against known warps."""

import functools

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.stats import chi2
from scipy.stats import f as f_distribution

import regsure
from commands import read_voxels
from regsure import FindingCode
from regsure.confidence import calibration
from regsure.confidence.field_assessment import check_deformable_match, check_radius_peak
from regsure.confidence.match_evidence import MatchEvidence
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform, map_points

SHAPE = (128, 128)
INDICES = np.indices(SHAPE, float)
CENTRE = np.array([[64.0, 64.0]])
IS_CENTRAL = np.hypot(*(INDICES - 64)) < 26
PIXELS = np.random.default_rng(0).integers(12, 116, (2, 600))
POINTS = PIXELS[::-1].T.astype(float)


def draw_texture(seed, sigma=2.0):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), sigma, mode="wrap")
    return texture / texture.std()


def simulate_pair(image, seed=0, amplitude=2.0, noise=0.1, warp_sigma=14):
    """Return a fixed and a moving array, and the true matches of POINTS."""
    targets = INDICES + amplitude * np.stack([draw_texture([seed, axis], warp_sigma) for axis in range(2)])
    fixed_noise, moving_noise = np.random.default_rng(seed).normal(0, noise, (2, *SHAPE))
    fixed = ndimage.map_coordinates(image, targets, mode="grid-wrap") + fixed_noise
    return fixed, image + moving_noise, targets[:, *PIXELS][::-1].T


def measure_errors(result, matches):
    return np.linalg.norm(map_points(result.transform, POINTS.T).T - matches, axis=1)


def get_codes(result):
    return {finding.code for finding in result.findings}


@functools.cache
def register_textured_pair():
    fixed, moving, _ = simulate_pair(draw_texture(0))
    return regsure.register_elastic(fixed, moving)


@pytest.mark.parametrize(
    ("options", "smoothness"), [({}, 1), ({"noise": 0.6}, 1), ({"amplitude": 1.5, "warp_sigma": 7}, 30)], ids=str
)
def test_the_radius_covers_the_true_error_without_being_wide(options, smoothness):
    errors, radii = [], []
    for seed in range(2):
        fixed, moving, matches = simulate_pair(draw_texture(seed), seed, **options)
        result = regsure.register_elastic(fixed, moving, smoothness=smoothness)
        errors.append(measure_errors(result, matches))
        radii.append(result.error_radius(POINTS))
    assert np.mean(np.less_equal(errors, radii)) > 0.88
    assert np.mean(radii) < 2.5 * np.percentile(errors, 95)


@pytest.mark.parametrize("defect", ["no structure", "masked", "other content"])
def test_the_radius_grows_where_the_images_say_little(defect):
    image = draw_texture(0)
    fixed, moving, _ = simulate_pair(image * ~IS_CENTRAL if defect == "no structure" else image, noise=0.02)
    if defect == "other content":
        moving = np.where(IS_CENTRAL, draw_texture(9), moving)
    result = regsure.register_elastic(fixed, moving, fixed_mask=~IS_CENTRAL if defect == "masked" else None)
    assert result.error_radius(CENTRE)[0] > 4 * result.typical_radius()
    if defect == "other content":
        (finding,) = (finding for finding in result.findings if finding.code == FindingCode.LOCAL_UNCERTAINTY)
        assert np.hypot(finding.values["x_mm"] - 64, finding.values["y_mm"] - 64) < 30


def test_the_radius_grows_outside_the_image():
    radii = register_textured_pair().error_radius([[64, 64], [64, 200]])
    assert radii[1] > 10 * radii[0]


def test_the_map_the_covariance_and_other_levels_agree_with_the_radius():
    result = register_textured_pair()
    radii, degrees_of_freedom = result.error_radius(POINTS), calibration.DEGREES_OF_FREEDOM
    np.testing.assert_allclose(read_voxels(result.uncertainty)[*PIXELS], radii, rtol=0.01)
    np.testing.assert_allclose(result.point_covariance(POINTS)[:, 0, 0] * chi2.ppf(0.95, 2), radii**2, rtol=0.01)
    for level in (0.5, 0.99):
        expected = radii * np.sqrt(np.divide(*f_distribution.ppf([level, 0.95], 2, degrees_of_freedom)))
        np.testing.assert_allclose(result.error_radius(POINTS, level), expected, rtol=0.01)


def test_the_radius_and_the_verdict_do_not_depend_on_units():
    images = [sitk.GetImageFromArray(1000 * array) for array in simulate_pair(draw_texture(0))[:2]]
    for image in images:
        image.SetSpacing((0.01, 0.01))
    result, expected = regsure.register_elastic(*images), register_textured_pair()
    assert result.verdict == expected.verdict == "ok"
    assert 100 * result.typical_radius() == pytest.approx(expected.typical_radius(), rel=0.1)


def test_errors_of_a_single_slice_lie_in_its_plane():
    grid = Grid.from_image(sitk.Image(*SHAPE, 1, sitk.sitkUInt8))
    result = regsure.register_elastic(*(grid.create_image(a[None]) for a in simulate_pair(draw_texture(0))[:2]))
    variances = np.diag(result.point_covariance([[64, 64, 0]])[0])
    assert variances[0] == pytest.approx(variances[1]) and variances[2] < 1e-6 * variances[0]


def test_unrelated_images_fail_with_a_radius_as_large_as_the_anatomy():
    result = regsure.register_elastic(draw_texture(1, 4), draw_texture(2, 4))
    assert result.verdict != "ok"
    result = regsure.register_elastic(draw_texture(1, 1), draw_texture(2, 1))
    assert result.verdict == "failed"
    assert result.typical_radius() > 40


def test_a_periodic_pattern_has_competing_optima():
    pattern = ndimage.gaussian_filter(((INDICES % 32) < 6).any(axis=0).astype(float), 1, mode="wrap")
    result = regsure.register_elastic(*simulate_pair(pattern, amplitude=0.3, noise=0.02)[:2])
    assert FindingCode.COMPETING_OPTIMUM in get_codes(result)


def test_a_field_that_is_too_smooth_for_the_motion_is_not_ok():
    fixed, moving, matches = simulate_pair(draw_texture(0, 4), amplitude=4, warp_sigma=10)
    result = regsure.register_elastic(fixed, moving, smoothness=100)
    assert measure_errors(result, matches).mean() > 3
    assert FindingCode.LARGE_ERROR_RADIUS in get_codes(result)


def test_a_mirror_image_fails_although_a_deformation_matches_it():
    texture, is_inside = draw_texture(0, 4), np.hypot((INDICES[0] - 63.5) / 58, (INDICES[1] - 63.5) / 45) < 1
    nearly_symmetric = (texture + 0.6 * texture[:, ::-1] + 4) * is_inside
    result = regsure.register_elastic(nearly_symmetric, nearly_symmetric[:, ::-1])
    assert FindingCode.MIRROR_IMAGE in get_codes(result)
    assert result.typical_radius() > 40


def test_a_noisy_background_does_not_count_as_anatomy():
    image = (draw_texture(0, 3) + 3) * (np.hypot(*(INDICES - 64)) < 30)
    result = regsure.register_elastic(*simulate_pair(image, amplitude=0.3, noise=0.7)[:2])
    assert result.verdict == "ok"
    assert np.mean(np.linalg.norm(result.error_model.anatomy_points - 64, axis=1) < 42) > 0.9


def test_a_weak_match_fails_only_if_the_images_were_unrelated_before_the_deformation():
    error_model = register_textured_pair().error_model.add_radii(10.0)
    verdicts = [
        check_deformable_match(evidence, evidence, error_model, 1.0).severity
        for evidence in (MatchEvidence(0.3, 5.0, whitened_z_score) for whitened_z_score in (4.0, 18.0))
    ]
    assert verdicts == ["failed", "check"]


def test_a_wrong_non_linear_initial_transform_is_not_ok():
    image = (draw_texture(0, 4) + 4) * (np.hypot(*(INDICES - 63.5)) < 55)
    grid = Grid.from_image(sitk.GetImageFromArray(image))
    half_turn = build_field_transform((127 - 2 * grid.compute_voxel_centres()).reshape(2, *SHAPE), grid)
    result = regsure.register_elastic(image, image, initial=half_turn)
    (finding,) = (finding for finding in result.findings if "evidence_ratio" in finding.values)
    assert finding.code == FindingCode.COMPETING_OPTIMUM
    assert finding.values["distance_mm"] > 50


@pytest.mark.parametrize(("half_width", "expected_severity"), [(3, "ok"), (10, "check")])
def test_a_large_region_with_a_high_radius_is_not_ok(half_width, expected_severity):
    error_model = register_textured_pair().error_model
    shape = np.array(error_model.radius_map.grid.shape)
    is_central = np.abs(np.indices(shape) - shape[:, None, None] // 2).max(axis=0) <= half_width
    finding = check_radius_peak(error_model.add_radii(10.0 * is_central), 1.0)
    assert (finding.code, finding.severity) == (FindingCode.LOCAL_UNCERTAINTY, expected_severity)
