"""Simultaneous poses and deformable templates, against known truth."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import regsure
from group_fixtures import (
    POSES,
    compute_relative_error,
    create_heads,
    create_shapes,
    move_header,
    register_heads,
    register_shapes,
)
from regsure import FindingCode
from regsure.group import pairwise_graph
from regsure.group.blending import RunningMean, WeightedImage, remove_from_mean
from regsure.group.joint_problem import GROUP_METRICS, JointProblem
from regsure.images.grid import Grid, apply_affine
from regsure.transforms.lie_group import compute_logarithms, compute_mean_frame
from regsure.transforms.matrices import build_linear_transform, extract_matrix, map_grid, map_points
from scans import PROBE_POINTS, build_pose, simulate_head


def list_codes(member):
    return [finding.code for finding in member.findings]


def create_noise(shape, sigma):
    return sitk.SmoothingRecursiveGaussian(sitk.GetImageFromArray(np.random.default_rng(0).random(shape)), sigma)


@pytest.mark.parametrize("metric", GROUP_METRICS)
def test_each_metric_finds_the_poses_about_their_mean(metric):
    result = regsure.register_group(create_heads(), "rigid", metric=metric)
    assert result.verdict == "ok"
    assert compute_relative_error(result, POSES) < 0.15
    twists = compute_logarithms(np.array([extract_matrix(transform) for transform in result.transforms]))
    np.testing.assert_allclose(np.mean(twists, axis=0), 0, atol=1e-6)


def test_gauss_newton_finds_affine_poses(monkeypatch):
    methods, compute_hessian = set(), JointProblem.compute_hessian

    def record_method(problem, state):
        methods.add(problem.method)
        return compute_hessian(problem, state)

    monkeypatch.setattr(JointProblem, "compute_hessian", record_method)
    poses = POSES @ [np.diag([1 + 0.04 * index, 1 - 0.03 * index, 1]) for index in range(4)]
    images = [
        sitk.Resample(simulate_head(2, seed=index), build_linear_transform(np.linalg.inv(pose)), sitk.sitkBSpline)
        for index, pose in enumerate(poses)
    ]
    assert compute_relative_error(regsure.register_group(images, "affine", method="gauss-newton"), poses) < 0.3
    assert methods == {"gauss-newton"}


def test_intervals_cover_the_true_poses_and_are_narrow():
    is_covered, widths = [], []
    for seed in range(6):
        result = regsure.register_group(create_heads(seed), "rigid")
        for estimate, true_pose in zip(result.poses, POSES @ compute_mean_frame(POSES), strict=True):
            centre, (low, high) = np.array(estimate.transform.GetCenter()), estimate.intervals().T
            expected = build_linear_transform(true_pose, centre, rigid=True).GetParameters()
            is_covered.append((low <= expected) & (expected <= high))
            widths.append((high - low)[1:])
    assert np.mean(is_covered) > 0.88
    assert np.max(widths) < 0.15


def test_a_member_of_a_rigid_group_with_a_wrong_scale_is_reported_and_its_radius_covers_the_error():
    poses = POSES.copy()
    poses[3] = poses[3] @ np.diag([1.05, 1.05, 1])
    result = regsure.register_group(
        [move_header(simulate_head(2, seed=index), pose) for index, pose in enumerate(poses)], "rigid"
    )
    assert result.verdicts[3] == "check"
    assert FindingCode.NON_RIGID_MOTION in list_codes(result.members[3])
    template_points = map_points(result.inverses[0], apply_affine(poses[0], PROBE_POINTS[2]))
    errors = np.linalg.norm(
        map_points(result.transforms[3], template_points) - apply_affine(poses[3], PROBE_POINTS[2]), axis=0
    )
    assert np.mean(errors < result.estimates[3].error_radius(template_points.T)) > 0.9
    assert errors.mean() > 5 * register_heads().estimates[3].typical_radius()


def test_a_member_that_does_not_match_fails_even_if_the_pairwise_stage_accepted_it(monkeypatch):
    monkeypatch.setattr(pairwise_graph, "is_reliable_alignment", lambda *_: True)
    grid = Grid.from_image(simulate_head(2))
    noise = grid.create_image(sitk.GetArrayFromImage(create_noise(grid.shape, 2)))
    result = regsure.register_group([*create_heads(), noise], "rigid")
    assert result.verdicts == ("ok",) * 4 + ("failed",)
    assert FindingCode.NO_MATCH in list_codes(result.members[4])
    assert not result.members[4].in_template
    assert result.estimates[4].typical_radius() > 100


def test_a_mirrored_member_of_a_rigid_group_is_named():
    images = create_heads()
    images[3] = Grid.from_image(images[3]).create_image(sitk.GetArrayFromImage(images[3])[:, ::-1])
    result = regsure.register_group(images, "rigid")
    assert result.verdicts == ("ok",) * 3 + ("failed",)
    assert list_codes(result.members[3]) == [FindingCode.MIRROR_IMAGE]


def test_a_mosaic_contains_every_view_and_names_the_disconnected_one():
    boxes = [np.s_[:70, :70], np.s_[40:, :70], np.s_[40:, 40:], np.s_[:70, 40:]]
    views = [move_header(simulate_head(2, seed=index)[box], POSES[index]) for index, box in enumerate(boxes)]
    noise = sitk.GetImageFromArray(np.random.default_rng(0).random((60, 60)))
    result = regsure.register_group([*views, noise], "rigid", names=[*"abcd", "noise"])
    assert compute_relative_error(result, POSES) < 0.4
    assert result.verdicts == ("ok",) * 4 + ("failed",)
    assert result.outliers == ("noise",)
    assert (result.findings[0].code, result.findings[0].values["member_index"]) == (FindingCode.DISCONNECTED_MEMBER, 4)
    assert np.ptp(result.intervals()[-1], axis=1)[1:].min() > 100
    to_head = sitk.CompositeTransform([build_linear_transform(np.linalg.inv(POSES[0])), result.transforms[0]])
    head = sitk.GetArrayFromImage(sitk.Resample(simulate_head(2, noise=0), result.template, to_head))
    assert np.corrcoef(head.ravel(), sitk.GetArrayViewFromImage(result.template).ravel())[0, 1] > 0.98


@pytest.mark.parametrize(("model", "degrees"), [("rigid", 180.0), ("rigid", 60.0), ("elastic", 180.0)])
def test_one_rotated_member_is_aligned_and_does_not_rotate_the_others(model, degrees):
    poses = np.array([*POSES[:3], build_pose(degrees, [0, 0])])
    result = regsure.register_group(
        [move_header(simulate_head(2, seed=index), pose) for index, pose in enumerate(poses)], model
    )
    assert compute_relative_error(result, poses) < (0.2 if model == "rigid" else 1.5)
    expected = apply_affine(poses[0] @ compute_mean_frame(poses[:3]), PROBE_POINTS[2])
    assert np.abs(map_points(result.transforms[0], PROBE_POINTS[2]) - expected).max() < 1


def test_a_deformable_template_matches_the_truth_within_its_radius_with_no_mean_deformation():
    true_transforms, result = create_shapes()[1], register_shapes()
    points = np.random.default_rng(0).uniform(20, 46, (2, 200))
    template_points = map_points(result.inverses[0], map_points(true_transforms[0], points))
    expected = np.array([map_points(transform, points) for transform in true_transforms])
    actual = np.array([map_points(transform, template_points) for transform in result.transforms])
    initial_error = np.linalg.norm(expected - expected[0], axis=1).mean()
    assert np.linalg.norm(actual - expected, axis=1).mean() < 0.25 * initial_error
    assert np.linalg.norm(actual.mean(axis=0) - template_points, axis=0).mean() < 0.1
    errors = np.linalg.norm(actual - expected, axis=1)[1:]
    radii = np.array([estimate.error_radius(template_points.T) for estimate in result.estimates])
    pair_radii = radii[1:] + radii[0]  # The first image locates the template points.
    assert np.mean(errors < pair_radii) > 0.9
    assert pair_radii.mean() < 3 * np.percentile(errors, 95)
    assert result.verdict == "ok"


def test_the_atlas_is_the_mean_of_the_resampled_labels_and_overlap_rises():
    result = register_shapes()
    memberships = [
        sitk.GetArrayFromImage(sitk.Resample(sitk.Cast(labels == 2, sitk.sitkFloat32), result.template, transform))
        for labels, transform in zip(create_shapes()[3], result.transforms, strict=True)
    ]
    expected = np.mean(memberships, axis=0)
    np.testing.assert_allclose(sitk.GetArrayFromImage(result.atlas.probability(2)), expected, atol=0.01)
    assert (sitk.GetArrayViewFromImage(result.atlas.most_likely)[expected > 0.55] == 2).all()
    assert result.overlap_after.tanimoto > result.overlap_before.tanimoto + 0.1


def test_neither_the_order_nor_an_executor_changes_the_transforms():
    result = register_shapes()
    with ThreadPoolExecutor(3) as executor:
        reversed_result = regsure.register_group(create_shapes()[0][::-1], executor=executor)
    for expected, actual in zip(result.transforms, reversed_result.transforms[::-1], strict=True):
        np.testing.assert_array_equal(map_grid(actual, result.grid), map_grid(expected, result.grid))


def test_the_template_contains_all_of_several_cropped_images():
    images, _, pattern, _ = create_shapes()
    boxes = itertools.cycle([np.s_[:56, :], np.s_[16:, :], np.s_[:, 12:]])
    result = regsure.register_group([image[box] for image, box in zip(images, boxes, strict=False)])
    template = sitk.GetArrayFromImage(sitk.Resample(result.template, pattern))
    assert np.corrcoef(template.ravel(), sitk.GetArrayViewFromImage(pattern).ravel())[0, 1] > 0.95


def test_a_masked_lesion_does_not_deform_its_member():
    images, true_transforms, *_ = create_shapes()
    is_lesion = np.hypot(*(np.indices((64, 72)) - 34.0)) < 7
    image = sitk.GetImageFromArray(np.where(is_lesion, 4, sitk.GetArrayFromImage(images[1])).astype(np.float32))
    masks = [None, sitk.GetImageFromArray((~is_lesion).astype(np.uint8)), None, None]
    result = regsure.register_group([images[0], image, *images[2:4]], masks=masks)
    points = np.random.default_rng(0).uniform(26, 42, (2, 100))
    template_points = map_points(result.inverses[0], map_points(true_transforms[0], points))
    errors = map_points(result.transforms[1], template_points) - map_points(true_transforms[1], points)
    assert np.linalg.norm(errors, axis=0).mean() < 0.7


def test_an_unrelated_image_is_named_and_left_out_of_the_template():
    result = regsure.register_group([*create_shapes()[0], create_noise((64, 72), 2)], names=[*"abcdef", "noise"])
    assert result.outliers == ("noise",)
    assert FindingCode.DISSIMILAR_MEMBER in list_codes(result.members[6])
    assert [member.in_template for member in result.members] == [True] * 6 + [False]


def test_a_cancelled_run_resumes_from_a_truncated_checkpoint(tmp_path):
    images, steps = create_shapes()[0], set()
    with pytest.raises(regsure.Cancelled):
        regsure.register_group(images, checkpoint=tmp_path, progress=lambda _, step: not step.startswith("Round 3"))
    (checkpoint_path,) = tmp_path.iterdir()
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-100])
    resumed = regsure.register_group(images, checkpoint=tmp_path, progress=lambda _, step: steps.add(step))
    assert not {"Aligning linearly", "Building the pyramids"} & steps
    np.testing.assert_array_equal(*(sitk.GetArrayFromImage(result.template) for result in (resumed, register_shapes())))
    regsure.register_group(images[3:], checkpoint=tmp_path, progress=lambda _, step: steps.add(step))
    assert "Aligning linearly" in steps


def test_every_unreadable_image_is_named_before_the_registration(tmp_path):
    (tmp_path / "truncated.nii").write_bytes(b"\x5c\x01\0\0")
    images, steps = [*create_heads(), tmp_path / "truncated.nii", tmp_path / "missing.nii"], set()
    with pytest.raises(regsure.InputError, match=r"(?s)2 inputs.*truncated.*missing"):
        regsure.register_group(images, progress=lambda _, step: steps.add(step))
    assert steps == {"Reading the images"}


def test_masks_and_choices_are_read_as_for_a_pair():
    images = create_heads()[:2]
    masks = [sitk.JoinSeries([sitk.BinaryDilate(image > 0.1, [3, 3])]) for image in images]
    result = regsure.register_group(images, "Rigid", masks=masks, metric="Local NCC")
    assert result.poses[0].metric == "local-ncc"
    assert compute_relative_error(result, POSES) < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "fluid"}, "`model` is 'fluid'"),
        ({"metric": "mi"}, "`metric` is 'mi', but it has no effect with the elastic model"),
        ({"model": "rigid", "smoothness": 2}, "`smoothness` is 2, but it has no effect with the rigid model"),
        ({"aligned": True, "transform_only": True}, "no effect with `transform_only`"),
        ({"rounds": 0}, "`rounds` is 0"),
        ({"labels": [np.ones((9, 9))] * 3}, "3 label maps for 4 images"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.register_group(create_heads(), **options)


@given(st.integers(0, 10_000))
def test_logarithms_invert_the_exponential_of_scipy(seed):
    rng = np.random.default_rng(seed)
    poses = np.array([build_pose(rng.uniform(-50, 50, 3), rng.uniform(-200, 200, 3)) for _ in range(3)])
    np.testing.assert_allclose(linalg.expm(compute_logarithms(poses)), poses, atol=1e-6)


@given(st.integers(0, 10_000))
def test_the_running_mean_equals_the_weighted_mean_and_variance(seed):
    values, weights = np.random.default_rng(seed).uniform(0.1, 1, (2, 5, 7, 6)).astype(np.float32)
    running_mean = RunningMean(with_variance=True)
    for image_values, image_weights in zip(values, weights, strict=True):
        running_mean.add_image(WeightedImage(image_values, image_weights))
    mean = np.average(values, 0, weights)
    np.testing.assert_allclose(running_mean.mean.values, mean, atol=1e-5)
    np.testing.assert_allclose(running_mean.compute_variance(), np.average((values - mean) ** 2, 0, weights), atol=1e-5)
    others = remove_from_mean(running_mean.mean, WeightedImage(values[0], weights[0]))
    np.testing.assert_allclose(others.values, np.average(values[1:], 0, weights[1:]), atol=1e-5)
