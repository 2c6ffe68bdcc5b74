"""Rigid and affine registration against known motion."""

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from regsure.core.verdict import FindingCode
from regsure.images.volume import prepare_volume
from regsure.linear.image_pair import ImagePair, LinearConfig
from regsure.metrics.similarity import METRICS, PRIOR_METRICS
from regsure.phantoms.brain import T1, compute_tissue_fractions, render_intensities
from regsure.transforms.matrices import build_linear_transform, extract_matrix, map_points
from scans import (
    PHANTOM_GRIDS,
    PROBE_POINTS,
    TRUE_POSES,
    build_pose,
    compute_max_error,
    get_findings,
    move_header,
    simulate_head,
)


@pytest.fixture(scope="module")
def prior():
    pairs = [
        (simulate_head(2, individual=index), simulate_head(2, contrast="T2", seed=1, individual=index))
        for index in (1, 2)
    ]
    return regsure.learn_prior(pairs)


@pytest.mark.parametrize(("dimension", "transform_class"), [(2, sitk.Euler2DTransform), (3, sitk.Euler3DTransform)])
def test_rigid_motion_is_recovered(dimension, transform_class):
    result = regsure.register_rigid(simulate_head(dimension), simulate_head(dimension, True))
    assert isinstance(result.transform, transform_class)
    assert (result.verdict, result.metric, list(get_findings(result))) == ("ok", "ncc", [FindingCode.CLEAR_MATCH])
    assert compute_max_error(result) < 0.1
    moving_points = map_points(result.transform, PROBE_POINTS[dimension])
    np.testing.assert_allclose(map_points(result.inverse, moving_points), PROBE_POINTS[dimension], atol=1e-9)


@pytest.mark.parametrize("dimension", [2, 3])
def test_affine_motion_is_recovered(dimension):
    stretch = np.eye(dimension + 1)
    stretch[:2, :2] = [[1.08, 0.05], [0, 0.94]]
    pose = TRUE_POSES[dimension] @ stretch
    moving = sitk.Resample(
        simulate_head(dimension, seed=1), build_linear_transform(np.linalg.inv(pose)), sitk.sitkBSpline
    )
    result = regsure.register_affine(simulate_head(dimension), moving)
    assert isinstance(result.transform, sitk.AffineTransform)
    assert result.verdict == "ok"
    assert compute_max_error(result, pose) < 0.25
    assert result.intervals().shape == (dimension * (dimension + 1), 2)
    assert np.ptp(result.intervals(), axis=1).max() < 0.4


@pytest.mark.parametrize("metric", METRICS)
def test_metric_has_its_optimum_at_the_true_pose(metric, prior):
    moving = simulate_head(2, True, "T1" if metric in ("ssd", "ncc") else "T2")
    metric_prior = prior if metric in PRIOR_METRICS else None
    result = regsure.register_rigid(simulate_head(2), moving, metric=metric, prior=metric_prior, debias=False)
    assert result.diagnostics.final_metric == metric
    assert compute_max_error(result) < 0.8


@pytest.mark.parametrize("metric", METRICS)
def test_metric_derivative_matches_finite_difference(metric, prior):
    volumes = prepare_volume(simulate_head(2), "fixed"), prepare_volume(simulate_head(2, True), "moving")
    pair = ImagePair.from_volumes(*volumes, LinearConfig(prior=prior.density))
    problem = pair.build_problem(metric, 4.0, TRUE_POSES[2], 20_000)
    state = problem.evaluate(build_pose(8.0, [5.5, -5.0]))
    derivative = state.derivatives.moving_derivative
    step = 3e-3 * derivative / derivative.std()
    forward, backward = (problem.metric_function(state.moving.intensity + sign * step).cost for sign in (1, -1))
    assert (forward - backward) / 2 == pytest.approx(np.mean(derivative * step), rel=0.3)


def test_metric_values_equal_numpy():
    fixed, moving = (prepare_volume(simulate_head(2, noise=0.1, seed=seed), "image") for seed in (0, 1))
    pair = ImagePair.from_volumes(fixed, moving, LinearConfig())
    ncc, ssd = (pair.build_problem(metric, 2.0, np.eye(3), 5000) for metric in ("ncc", "ssd"))
    state = ncc.evaluate(np.eye(3))
    fixed_values, moving_values = ncc.samples.fixed.intensity, state.moving.intensity
    assert -state.derivatives.cost == pytest.approx(np.corrcoef(fixed_values, moving_values)[0, 1], rel=1e-4)
    difference = fixed_values * fixed.scale + fixed.offset - moving_values * moving.scale - moving.offset
    assert ssd.evaluate(np.eye(3)).derivatives.cost * fixed.scale**2 == pytest.approx(np.mean(difference**2), rel=1e-4)


def test_different_contrasts_use_mutual_information_and_are_debiased():
    biased, default = (
        regsure.register_rigid(simulate_head(2), simulate_head(2, True, "T2"), debias=debias)
        for debias in (False, True)
    )
    assert (default.metric, default.diagnostics.final_metric) == ("mi", "local-ncc")
    assert compute_max_error(default) < min(0.2, compute_max_error(biased))


def test_gauss_newton_and_esm_are_distinct_estimators_that_agree():
    esm, gauss_newton = (
        regsure.register_rigid(simulate_head(2), simulate_head(2, True), method=name)
        for name in ("esm", "gauss-newton")
    )
    assert max(compute_max_error(esm), compute_max_error(gauss_newton)) < 0.1
    assert compute_max_error(gauss_newton, extract_matrix(esm.transform)) > 1e-3


@pytest.mark.parametrize(
    ("degrees", "translation"),
    [([30, -30, 30], [430, -230, 30]), ([180, 0, 0], [0, 0, 0]), ([0, 0, 180], [0, 0, 0]), ([70, 90, -40], [9, 0, 0])],
)
def test_search_finds_any_orientation(degrees, translation):
    header_pose = build_pose(degrees, translation)
    result = regsure.register_rigid(simulate_head(3), move_header(simulate_head(3, True, "T2"), header_pose))
    assert compute_max_error(result, header_pose @ TRUE_POSES[3]) < 1.5


@pytest.mark.parametrize("dimension", [2, 3])
def test_half_overlap_is_enough(dimension):
    fixed, moving = simulate_head(dimension), simulate_head(dimension, True)
    row_count, header_pose = fixed.GetHeight(), build_pose([20] * (2 * dimension - 3), [25] * dimension)
    result = regsure.register_rigid(
        fixed[:, : 2 * row_count // 3], move_header(moving[:, row_count // 3 :], header_pose)
    )
    assert result.verdict == "ok"
    assert compute_max_error(result, header_pose @ TRUE_POSES[dimension]) < 0.3


def test_initial_transform_or_landmarks_select_among_equal_optima():
    y, x = np.indices((96, 96))
    grating, expected = np.sin(x * np.pi / 6) * np.sin(y * np.pi / 8), build_pose(0, [12, 0])
    approximate = build_linear_transform(build_pose(0, [13, 1]))
    landmarks = PROBE_POINTS[2][:, :3].T, map_points(approximate, PROBE_POINTS[2][:, :3]).T
    assert compute_max_error(regsure.register_rigid(grating, grating, initial=approximate), expected) < 0.1
    assert compute_max_error(regsure.register_rigid(grating, grating, landmarks=landmarks), expected) < 0.1


@pytest.mark.parametrize("option", ["fixed_mask", "moving_mask"])
def test_mask_selects_one_of_two_motions(option):
    poses = TRUE_POSES[2], build_pose(7.0, [4.3, 4.0])
    halves = [render_intensities(compute_tissue_fractions(PHANTOM_GRIDS[2], pose), T1) for pose in poses]
    moving = PHANTOM_GRIDS[2].create_image(np.where(np.arange(224) < 112, *halves))
    mask_grid, columns = PHANTOM_GRIDS[2].regrid((45, 45), (2, 2), 5.0), np.arange(45)
    for pose, is_selected in zip(poses, (columns < 19, columns > 26), strict=True):
        mask = mask_grid.create_image(np.broadcast_to(is_selected, mask_grid.shape).astype(np.uint8))
        assert compute_max_error(regsure.register_rigid(simulate_head(2), moving, **{option: mask}), pose) < 0.25


def test_equal_input_gives_equal_output():
    result, repeated = (regsure.register_rigid(simulate_head(2), simulate_head(2, True, "T2")) for _ in range(2))
    assert result.transform.GetParameters() == repeated.transform.GetParameters()
    np.testing.assert_array_equal(result.covariance, repeated.covariance)


def test_progress_rises_to_one_and_can_cancel():
    fractions = []
    regsure.register_rigid(
        simulate_head(2), simulate_head(2, True), progress=lambda fraction, step: fractions.append(fraction)
    )
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    with pytest.raises(regsure.Cancelled):
        regsure.register_rigid(simulate_head(2), simulate_head(2, True), progress=lambda fraction, step: fraction < 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "best"}, "`metric` is 'best'"),
        ({"metric": "kl"}, "needs a prior"),
        ({"method": "powell"}, "`method` is 'powell'"),
        ({"initial": sitk.Euler3DTransform()}, "not a linear 2D"),
        ({"initial": build_linear_transform(np.diag([-1.0, 1, 1]))}, "mirrors"),
        ({"landmarks": ([[0, 0], [1, 1]], [[0, 0]])}, "2 fixed and 1 moving"),
        ({"landmarks": ([[0, 0], [0, 0]], [[0, 0], [1, 1]])}, "do not determine a rotation"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.register_rigid(simulate_head(2), simulate_head(2, True), **options)


def test_prior_round_trips_and_rejects_unaligned_pairs(prior, tmp_path):
    np.testing.assert_array_equal(regsure.load_prior(prior.save(tmp_path / "prior")).density, prior.density)
    with pytest.raises(regsure.InputError, match="pair 1 are not aligned"):
        regsure.learn_prior([(simulate_head(2), move_header(simulate_head(2, True), build_pose(30, [25, 25])))])
