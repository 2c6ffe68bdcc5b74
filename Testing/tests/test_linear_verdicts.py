"""Each finding of a linear registration, on input that must raise it and on input that must not."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from regsure.confidence import pose_assessment, pose_estimate
from regsure.confidence.match_evidence import MatchEvidence, measure_match
from regsure.confidence.pose_assessment import assess_pose
from regsure.confidence.pose_estimate import build_final_problem, estimate_pose, estimate_pose_error
from regsure.confidence.residual_field import estimate_residual_field
from regsure.core.progress import Progress
from regsure.core.verdict import FindingCode
from regsure.images.grid import Grid
from regsure.images.volume import prepare_volume
from regsure.linear.alignment import align_pair, describe_pose
from regsure.linear.image_pair import ImagePair, LinearConfig
from regsure.linear.initialisation import AlternativeOptimum
from regsure.transforms.matrices import build_linear_transform
from scans import (
    PROBE_POINTS,
    TRUE_POSES,
    build_pose,
    compute_max_error,
    compute_point_errors,
    get_findings,
    map_voxels,
    move_header,
    simulate_head,
)


def build_pair(fixed, moving):
    return ImagePair.from_volumes(prepare_volume(fixed, "fixed"), prepare_volume(moving, "moving"), LinearConfig())


def draw_texture(shape, sigma, seed):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return texture / texture.std()


@pytest.fixture(scope="module")
def alignment():
    return align_pair(build_pair(simulate_head(2), simulate_head(2, True)), None, None)


@pytest.mark.parametrize(("shape", "sigma"), [((96, 96), 0), ((96, 96), 3), ((24, 24, 24), 2)])
def test_unrelated_images_fail_with_wide_radius(shape, sigma):
    result = regsure.register_rigid(draw_texture(shape, sigma, 0), draw_texture(shape, sigma, 1))
    assert result.verdict == "failed"
    assert result.error_radius([[12.0] * len(shape)])[0] > 20


@pytest.mark.parametrize("sigma", [0.7, 1.5, 3])
def test_z_score_of_unrelated_images_has_about_unit_variance_at_any_smoothness(sigma):
    # The crop removes the border, at which smoothing aligns the edges of all textures.
    textures = [draw_texture((88, 88), sigma, seed)[12:-12, 12:-12] for seed in range(41)]
    volumes = [prepare_volume(sitk.GetImageFromArray(texture), "image") for texture in textures]
    matches = [measure_match(*volumes[index : index + 2]) for index in range(40)]
    assert np.sqrt(np.mean([match.z_score**2 for match in matches])) == pytest.approx(1, abs=0.3)
    # Whitening amplifies the border of a very smooth image, which coincides only without a shift.
    assert 0.7 < np.sqrt(np.mean([match.whitened_z_score**2 for match in matches])) < 1.6


def test_smooth_outline_of_another_contrast_is_a_clear_match():
    result = regsure.register_rigid(simulate_head(2), simulate_head(2, True, "T2", noise=0.15))
    assert list(get_findings(result)) == [FindingCode.CLEAR_MATCH]


def test_low_agreement_over_many_voxels_is_ok():
    shared = draw_texture((200, 200), 1, 0)
    result = regsure.register_rigid(
        shared + draw_texture(shared.shape, 1, 1), shared + draw_texture(shared.shape, 1, 2)
    )
    assert result.diagnostics.edge_agreement < 0.3
    assert result.verdict == "ok"
    assert compute_max_error(result, np.eye(3), PROBE_POINTS[2] + 100) < 0.2


def test_another_subject_is_not_ok():
    result = regsure.register_rigid(simulate_head(3), simulate_head(3, individual=1))
    assert result.verdict != "ok"
    assert result.typical_radius() > 2


def test_weak_match_fails_unless_headers_corroborate_it():
    shared = draw_texture((48, 48), 2, 0)
    fixed, moving = (sitk.GetImageFromArray(shared + 1.4 * draw_texture(shared.shape, 2, seed)) for seed in (1, 2))
    assert get_findings(regsure.register_rigid(fixed, moving))[FindingCode.WEAK_MATCH].severity == "check"
    moving.SetOrigin((9, 0))
    assert get_findings(regsure.register_rigid(fixed, moving))[FindingCode.NO_MATCH].severity == "failed"


@pytest.mark.parametrize(("shift", "severity"), [(400, "failed"), (82, "check")])
def test_low_overlap_is_reported(shift, severity):
    texture = draw_texture((100, 182), 1.5, 0)
    result = regsure.register_rigid(
        texture[:, :100], texture[:, 82:], initial=sitk.TranslationTransform(2, (-shift, 0))
    )
    assert result.verdict == get_findings(result)[FindingCode.LOW_OVERLAP].severity == severity


def test_non_convergence_is_reported_and_widens_the_radius(alignment):
    problem = build_final_problem(alignment, "ncc", alignment.matrix)
    estimate = estimate_pose_error(alignment, problem, problem.evaluate(alignment.matrix @ build_pose(0, [0.8, 0])))
    assessment = assess_pose(alignment, replace(estimate_pose(alignment, True, Progress()), estimate=estimate))
    assert [(finding.code, finding.severity) for finding in assessment.findings] == [("not_converged", "check")]
    assert assessment.error_model.compute_point_errors(PROBE_POINTS[2].T).compute_radii(0.95).min() > 2


def test_weak_direction_is_reported(alignment):
    final_pose = estimate_pose(alignment, True, Progress())
    estimate = replace(final_pose.estimate, covariance=np.diag([1e-4, 1e-4, (0.6 * alignment.spacing) ** 2]))
    findings = assess_pose(alignment, replace(final_pose, estimate=estimate)).findings
    assert [(finding.code, finding.severity) for finding in findings] == [("weak_direction", "check")]


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("parameter", ["translation z", "rotation z"])
def test_unconstrained_parameter_of_cylinder_or_disc_keeps_its_initial_value(noise, parameter):
    rng = np.random.default_rng(2)
    _, y, x = np.indices((32, 40, 40)) - 19.5
    is_cylinder = parameter == "translation z"
    shapes = [np.hypot(x - shift, 1.5 * y) < 13 if is_cylinder else np.hypot(x - shift, y)[0] < 14 for shift in (0, 2)]
    result = regsure.register_rigid(*(shape + noise * rng.normal(size=shape.shape) for shape in shapes))
    assert (result.verdict, result.undetermined) == ("check", (parameter,))
    assert get_findings(result)[FindingCode.UNDETERMINED_PARAMETERS].values["parameters"] == parameter
    values = dict(zip(result.parameter_names, result.transform.GetParameters(), strict=True))
    assert values[parameter] == pytest.approx(0, abs=0.1)
    assert values["translation x"] == pytest.approx(2, abs=0.15)
    assert np.ptp(result.intervals(), axis=1)[result.parameter_names.index(parameter)] > 3


def test_periodic_pattern_has_competing_optimum():
    y, x = np.indices((96, 96))
    result = regsure.register_rigid(np.sin(x / 2) * np.sin(y / 3), np.sin(x / 2 + 1) * np.sin(y / 3))
    assert result.verdict == get_findings(result)[FindingCode.COMPETING_OPTIMUM].severity == "check"
    assert result.typical_radius() > 6


@pytest.mark.parametrize("shape", [(80, 80), (24, 48, 48)])
def test_rotational_symmetry_has_competing_optimum_even_if_the_start_fits(shape):
    texture = draw_texture(shape, 2, 0)
    symmetric = sum(np.rot90(texture, turn_count, axes=(-2, -1)) for turn_count in range(4))
    result = regsure.register_rigid(symmetric, symmetric + 0.05 * draw_texture(shape, 0, 1))
    assert get_findings(result)[FindingCode.COMPETING_OPTIMUM].values["evidence_ratio"] > 0.9


@pytest.mark.parametrize("axis", [0, 1])
def test_mirror_image_is_named(axis):
    result = regsure.register_rigid(
        simulate_head(2), map_voxels(simulate_head(2, True), lambda values: np.flip(values, axis))
    )
    assert result.verdict == get_findings(result)[FindingCode.MIRROR_IMAGE].severity == "failed"


@pytest.mark.parametrize("factor", [1e-3, 0.5, 1.04, 10])
def test_scale_mismatch_is_named_with_its_factor(factor):
    result = regsure.register_rigid(simulate_head(2), move_header(simulate_head(2, True), np.diag([factor, factor, 1])))
    assert result.verdict == ("check" if factor == 1.04 else "failed")
    assert get_findings(result)[FindingCode.SCALE_MISMATCH].values["scale_factor"] == pytest.approx(factor, rel=0.02)


def test_separate_motion_of_one_part_is_located():
    grid = Grid.from_image(simulate_head(2))
    is_part = (np.linalg.norm(grid.compute_voxel_centres() - 25, axis=0) < 24).reshape(grid.shape)
    fixed = map_voxels(simulate_head(2), lambda values: np.where(is_part, np.roll(values, 2, axis=-1), values))
    finding = get_findings(regsure.register_rigid(fixed, simulate_head(2, True)))[FindingCode.NON_RIGID_MOTION]
    assert np.hypot(finding.values["x_mm"] - 25, finding.values["y_mm"] - 25) < 25


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_result_does_not_depend_on_the_unit_of_length(unit):
    images = simulate_head(2), move_header(simulate_head(2, True, "T2"), np.diag([1.01, 1.01, 1]))
    expected = regsure.register_rigid(*images)
    result = regsure.register_rigid(*(move_header(image, np.diag([unit, unit, 1])) for image in images))
    assert list(get_findings(result)) == list(get_findings(expected))
    assert result.typical_radius() == pytest.approx(unit * expected.typical_radius(), rel=0.05)


def test_displaced_layers_of_another_contrast_are_not_motion():
    radii = np.hypot(*(np.indices((160, 160)) - 79.5))
    interior = draw_texture(radii.shape, 2, 0) * (radii < 30)

    def draw_head(sign, layer_offset, seed):
        layers = 2 * np.sin((radii - layer_offset) / 2.5) * np.exp(-(((radii - 58) / 18) ** 8))
        return sitk.GetImageFromArray(sign * (interior + layers) + 0.05 * draw_texture(radii.shape, 0, seed))

    def has_motion(sign):
        alignment = describe_pose(build_pair(draw_head(1, 0, 1), draw_head(sign, 1.5, 2)), np.eye(3))
        return estimate_residual_field(alignment, np.eye(3)).is_displaced.any()

    assert has_motion(1)
    assert not has_motion(-1)


def test_imprecise_match_across_contrasts_keeps_initial_pose():
    shared = draw_texture((64, 64), 4, 0)
    result = regsure.register_rigid(
        *(sign * shared + 0.6 * draw_texture(shared.shape, 4, 2 + sign) for sign in (1, -1))
    )
    assert FindingCode.INITIAL_POSE_KEPT in get_findings(result)
    assert compute_max_error(result, np.eye(3)) < 1e-9


def test_burned_in_text_is_excluded():
    is_text = np.random.default_rng(0).random((112, 112)) < 0.4
    is_text[24:-24] = False
    images = [
        map_voxels(simulate_head(2, *options), lambda values: np.where(is_text, 2, values))
        for options in ((), (True, "T2"))
    ]
    result = regsure.register_rigid(*images)
    assert (result.verdict, get_findings(result)[FindingCode.STATIC_CONTENT].values["kind"]) == ("ok", "annotation")
    assert compute_max_error(result) < 0.3


@pytest.mark.parametrize("pose", [build_pose(0.5, [1.5, -1]), build_pose(6, [8, -5])])
def test_static_coil_is_excluded(pose):
    head = sitk.ConstantPad(simulate_head(2, noise=0), (24, 24), (24, 24))
    radii = np.hypot(*(np.indices((160, 160)) - 79.5))
    coil = sum(np.exp(-(((radii - radius) / 1.2) ** 2)) for radius in (66, 74))
    moved = sitk.Resample(head, build_linear_transform(np.linalg.inv(pose)), sitk.sitkBSpline)
    fixed = map_voxels(head, lambda values: values + coil + 0.02 * draw_texture(radii.shape, 0, 0))
    moving = map_voxels(moved, lambda values: values + coil + 0.02 * draw_texture(radii.shape, 0, 1))
    result = regsure.register_rigid(fixed, moving)
    assert (result.verdict, get_findings(result)[FindingCode.STATIC_CONTENT].values["kind"]) == ("ok", "equipment")
    assert compute_point_errors(result, pose).max() < 0.1


@pytest.mark.parametrize("padding", [0, -1000])
@pytest.mark.parametrize("dimension", [2, 3])
def test_padding_around_cone_beam_field_of_view_is_excluded(dimension, padding):
    def simulate_cone_beam(values):
        y, x = np.indices(values.shape[-2:]) - (np.array(values.shape[-2:]) - 1)[:, None, None] / 2
        return np.where(np.hypot(y, x) < 0.49 * min(y.shape), (values * 1500 - 1020).clip(-1000), padding)

    crop = {2: np.s_[18:-18, 18:-18], 3: np.s_[7:-7, 10:-10, :]}[dimension]  # The field of view cuts through the head.
    result = regsure.register_rigid(
        *(map_voxels(simulate_head(dimension, moved)[crop], simulate_cone_beam) for moved in (False, True))
    )
    assert result.verdict == "ok"
    assert min(result.diagnostics.missing) > 0
    assert compute_max_error(result, TRUE_POSES[dimension]) < 0.2


def test_a_local_optimum_that_has_drifted_widens_the_radius_and_does_not_move_the_pose(monkeypatch):
    find_optimum = pose_estimate._find_optimum

    def find_drifted_optimum(alignment, metric, start, basis):
        problem, state = find_optimum(alignment, metric, start, basis)
        is_local = metric == pose_estimate.LOCAL_METRIC
        return pose_estimate.Optimum(problem, problem.evaluate(start @ build_pose([0], [25, 0])) if is_local else state)

    monkeypatch.setattr(pose_estimate, "_find_optimum", find_drifted_optimum)
    monkeypatch.setattr(pose_estimate, "_is_precise", lambda *_: False)
    result = regsure.register_rigid(simulate_head(2), simulate_head(2, True, "T2"))
    assert compute_max_error(result) < 1
    assert result.typical_radius() > 25


@pytest.mark.parametrize(("optimum_count", "is_weak"), [(2, False), (12, True)])
def test_the_best_of_many_weak_optima_needs_more_evidence(monkeypatch, optimum_count, is_weak):
    alignment = align_pair(build_pair(simulate_head(2), simulate_head(2, True)), None, None)
    final_pose = estimate_pose(alignment, True, Progress())
    alternatives = [AlternativeOptimum(build_pose([90], [0, 0]), 0.3)] * optimum_count
    monkeypatch.setattr(pose_assessment, "measure_pose_match", lambda *_: MatchEvidence(0.4, 15.0, 15.0))
    findings = assess_pose(replace(alignment, alternatives=alternatives, best_agreement=0.3), final_pose).findings
    assert (FindingCode.WEAK_MATCH in [finding.code for finding in findings]) == is_weak
