"""``correct_motion`` on the breathing, enhancing phantom and on repeated scans."""

import dataclasses

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from benchmarks.elastic_pairs import compute_folded_fraction, compute_round_trip_error
from benchmarks.motion_cases import compute_lesion_volume_change
from group_fixtures import correct_phantom, correct_repeats, create_phantom, create_repeats
from regsure import FindingCode
from regsure.images.grid import Grid
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.series import joint_optimiser, rigid_model
from regsure.transforms.matrices import map_grid, map_points
from scans import PROBE_POINTS


def select_organ_points(series):
    return Grid.from_image(series.organ).compute_voxel_centres()[:, sitk.GetArrayFromImage(series.organ).ravel() > 0]


def compute_mean_deviation(positions):
    """Return the mean distance of ``positions`` (frames, d, n) from their mean over the frames."""
    return np.linalg.norm(positions - np.mean(positions, axis=0), axis=1).mean()


def compute_errors(actual, expected, points):
    return np.linalg.norm(map_points(actual, points) - map_points(expected, points), axis=0)


def test_the_true_motion_of_the_phantom_reproduces_its_frames():
    moving, static = (simulate_perfusion_series(size=96, frames=5, breathing=depth, noise=0) for depth in (8.0, 0.0))
    grid = Grid.from_image(static.frames[0])
    points = grid.compute_voxel_centres()
    field = (moving.compute_rest_positions(3, points) - points).T.reshape(*grid.shape, 2)
    warped = sitk.Resample(static.frames[3], sitk.DisplacementFieldTransform(grid.create_image(field)))
    after, before = (
        np.abs(sitk.GetArrayFromImage(frame - moving.frames[3])).mean() for frame in (warped, static.frames[3])
    )
    assert after < 0.35 * before


@pytest.mark.parametrize("organ", ["heart", "kidney"])
def test_breathing_is_removed_without_folds(organ):
    series, result = create_phantom(organ, 8.0), correct_phantom(organ, 8.0)
    assert series.compute_residual_motion(result.transforms) < 0.7 < 4 < series.compute_residual_motion(None)
    assert result.verdict == "ok"
    assert max(compute_folded_fraction(transform, series.frames[0]) for transform in result.transforms) == 0
    pairs = zip(result.transforms, result.inverses, strict=True)
    assert (
        np.mean([compute_round_trip_error(transform, inverse, series.frames[-1]) for transform, inverse in pairs]) < 0.1
    )
    mean_positions = np.mean([map_grid(transform, result.grid) for transform in result.transforms], axis=0)
    assert np.abs(mean_positions - result.grid.compute_voxel_centres()).max() < 0.05


@pytest.mark.parametrize("organ", ["heart", "kidney"])
def test_enhancement_is_not_taken_for_motion(organ):
    series, result = create_phantom(organ, 0.0), correct_phantom(organ, 0.0)
    assert series.compute_residual_motion(result.transforms) < 0.1
    assert compute_lesion_volume_change(series, result.transforms) < 1


@pytest.mark.parametrize("reference", [None, 5])
def test_the_radius_of_a_frame_covers_its_error(reference):
    series = create_phantom("kidney", 8.0)
    result, points = correct_phantom("kidney", 8.0, reference), select_organ_points(series)
    positions = np.array(
        [
            series.compute_rest_positions(index, map_points(transform, points))
            for index, transform in enumerate(result.transforms)
        ]
    )
    errors = np.linalg.norm(positions - (positions.mean(axis=0) if reference is None else positions[reference]), axis=1)
    radii = np.array([estimate.error_radius(points.T) for estimate in result.estimates])
    assert np.mean(errors <= radii) > 0.9
    assert radii.mean() < 2.5 * np.percentile(errors, 95)


def test_the_volume_penalty_limits_the_growth_of_an_enhancing_lesion(monkeypatch):
    series = create_phantom("kidney", 8.0)
    volume_change = compute_lesion_volume_change(series, correct_phantom("kidney", 8.0).transforms)
    monkeypatch.setattr(joint_optimiser, "_VOLUME_PENALTY_WEIGHT", 0.0)
    assert volume_change < 0.8 * compute_lesion_volume_change(series, regsure.correct_motion(series.frames).transforms)


@pytest.mark.parametrize("frame_indices", [[3, 14], [3, 12, 25], [2, 9, 16, 27], [2, 7, 12, 18, 23, 28]])
@pytest.mark.parametrize("breathing", [8, 0])
def test_a_few_phases_are_enough(frame_indices, breathing):
    full_series = simulate_perfusion_series("kidney", breathing=breathing, seed=7)
    frames = [full_series.frames[index] for index in frame_indices]
    series = dataclasses.replace(full_series, frames=frames, breaths=full_series.breaths[frame_indices])
    result = regsure.correct_motion(frames)
    assert series.compute_residual_motion(result.transforms) < (0.9 if breathing else 0.1)
    assert result.verdict == "ok"


def test_breathing_is_removed_in_3d():
    series = simulate_perfusion_series("kidney", 3, size=64, frames=10)
    transforms = regsure.correct_motion(series.frames).transforms
    assert series.compute_residual_motion(transforms) < 0.25 * series.compute_residual_motion(None)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_motion_does_not_depend_on_the_unit_of_length(factor):
    expected = correct_phantom("kidney", 8.0)
    scaled_grid = Grid(expected.grid.shape, np.diag([factor, factor, 1]) @ expected.grid.to_physical)
    frames = [scaled_grid.create_image(sitk.GetArrayFromImage(frame)) for frame in create_phantom("kidney", 8.0).frames]
    actual = regsure.correct_motion(frames)
    difference = map_grid(actual.transforms[3], scaled_grid) / factor - map_grid(expected.transforms[3], expected.grid)
    assert np.abs(difference).mean() < 0.01


def test_the_reference_frame_keeps_its_position():
    series = create_phantom()
    result = correct_phantom("kidney", 8.0, 5)
    np.testing.assert_allclose(*(sitk.GetArrayFromImage(source.frames[5]) for source in (result, series)), atol=1e-3)
    assert series.compute_residual_motion(result.transforms) < 0.7


def test_the_time_curve_recovers_that_of_the_static_phantom():
    series, static = create_phantom("kidney", 8.0), create_phantom("kidney", 0.0)
    lesion = sitk.GetArrayFromImage(series.lesion) > 0
    expected = np.array([sitk.GetArrayFromImage(frame)[lesion].mean() for frame in static.frames])
    before, after = np.array([row[2:] for row in correct_phantom("kidney", 8.0).time_curve(series.lesion).rows]).T
    assert np.abs(after - expected).mean() < 0.5 * np.abs(before - expected).mean()


def test_blank_and_unrelated_frames_are_reported_and_do_not_affect_the_others():
    series = create_phantom()
    frames, grid = list(series.frames), Grid.from_image(series.frames[0])
    incomplete = sitk.GetArrayFromImage(frames[9])
    incomplete[10:20, 40:50] = np.nan
    noise = np.random.default_rng(0).normal(size=grid.shape).astype(np.float32)
    frames[0], frames[7], frames[9] = frames[0] * 0, grid.create_image(noise), grid.create_image(incomplete)
    result = regsure.correct_motion(frames)
    assert (result.verdict, result.doubtful) == ("check", [0, 7])
    frame_by_code = {finding.code: finding.values.get("frame") for finding in result.findings}
    assert (frame_by_code[FindingCode.BLANK_FRAME], frame_by_code[FindingCode.POOR_FRAME_MATCH]) == (0, 7)
    assert (result.missing[0], result.missing[9]) == (grid.size, 100)
    assert result.estimates[0].typical_radius() > 100
    points = select_organ_points(series)
    positions = [
        series.compute_rest_positions(index, map_points(transform, points))
        for index, transform in enumerate(result.transforms)
        if index not in result.doubtful
    ]
    assert compute_mean_deviation(positions) < 0.8
    assert "is blank" in result.products()["report.html"]()


def test_frames_on_other_grids_and_intensity_scales_give_the_same_physical_result():
    series = create_phantom()
    frames = [frame[4:, ::-1] * 7 - 900 if index % 2 else frame for index, frame in enumerate(series.frames)]
    result = regsure.correct_motion(frames)
    assert series.compute_residual_motion(result.transforms) < 0.7
    assert all(Grid.from_image(frame).is_close_to(Grid.from_image(frames[0])) for frame in result.frames)


def test_a_mask_confines_the_comparison():
    series = create_phantom()
    mask = sitk.BinaryDilate(series.organ, [6, 6])
    is_moving = sitk.GetArrayFromImage(sitk.BinaryDilate(mask, [4, 4])) > 0
    background, grid = sitk.GetArrayFromImage(series.frames[-1]).T, Grid.from_image(mask)
    frames = [
        grid.create_image(np.where(is_moving, sitk.GetArrayFromImage(frame), background)) for frame in series.frames
    ]
    assert series.compute_residual_motion(regsure.correct_motion(frames, mask=mask).transforms) < 0.7


def test_the_slices_of_a_thin_slab_are_corrected_separately():
    moving, static = create_phantom("kidney", 8.0), create_phantom("kidney", 0.0)
    slabs = [sitk.JoinSeries(list(slices), 0, 10) for slices in zip(moving.frames, static.frames, strict=True)]
    transforms, points = regsure.correct_motion(slabs).transforms, select_organ_points(moving)
    for height, series in ((0, moving), (10, static)):
        slice_points = np.vstack([points, np.full(points.shape[1], height)])
        mapped = np.array([map_points(transform, slice_points) for transform in transforms])
        positions = [series.compute_rest_positions(index, mapped[index, :2]) for index in range(len(mapped))]
        assert compute_mean_deviation(positions) < 0.7
        np.testing.assert_allclose(mapped[:, 2], height)


@pytest.mark.parametrize("model", ["elastic", "rigid"])
def test_noise_fails_and_a_single_frame_is_unchanged(model):
    assert regsure.correct_motion(np.random.default_rng(0).normal(size=(3, 32, 32)), model=model).verdict == "failed"
    frame = create_phantom().frames[0]
    result = regsure.correct_motion([frame], model=model)
    assert (result.verdict, result.findings[0].code, result.fits) == ("check", FindingCode.SINGLE_FRAME, (None,))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(result.frames[0]), sitk.GetArrayFromImage(frame))


def test_the_rigid_model_finds_the_poses_of_enhancing_frames_within_its_radius():
    rng, series = np.random.default_rng(0), create_phantom("kidney", 0.0, 8)
    poses = [sitk.Euler2DTransform((0, 0), rng.normal(0, 0.05), rng.normal(0, 4, 2).tolist()) for _ in range(7)]
    frames = [
        sitk.Resample(series.frames[index], pose.GetInverse(), sitk.sitkBSpline) for index, pose in enumerate(poses)
    ]
    result = regsure.correct_motion([*frames, series.frames[-1]], model="rigid", reference=7)
    points = result.grid.compute_corners() / 4
    errors = np.array([compute_errors(result.transforms[index], pose, points) for index, pose in enumerate(poses)])
    radii = np.array([fit.error_radius(points.T) for fit in result.fits[:7]])
    assert errors.mean() < 0.6
    assert np.mean(errors < radii) > 0.8
    assert np.median(radii) < 2


def test_repeated_frames_skip_the_pipeline_for_pairs_and_lie_within_their_radius(monkeypatch):
    monkeypatch.delattr(rigid_model, "fit_linear")
    frames, poses = create_repeats()
    result = regsure.correct_motion(frames, model="rigid", reference=0)
    true_transforms = [sitk.CompositeTransform([pose, poses[0].GetInverse()]) for pose in poses]
    errors = np.array(
        [compute_errors(*pair, PROBE_POINTS[2]) for pair in zip(result.transforms, true_transforms, strict=True)]
    )
    radii = np.array([estimate.error_radius(PROBE_POINTS[2].T) for estimate in result.estimates])
    assert result.verdict == "ok"
    assert np.mean(errors[1:] < radii[1:]) > 0.9
    assert radii.max() < 0.3


def test_a_scaled_frame_among_repeats_has_a_radius_that_covers_its_error():
    frames, poses = create_repeats()
    scaling = sitk.ScaleTransform(2, (1.012, 1.012))
    frames = [*frames[:-1], sitk.Resample(frames[-1], scaling.GetInverse(), sitk.sitkBSpline)]
    result = regsure.correct_motion(frames, model="rigid", reference=0)
    true_transform = sitk.CompositeTransform([scaling, poses[-1], poses[0].GetInverse()])
    errors = compute_errors(result.transforms[-1], true_transform, PROBE_POINTS[2])
    assert np.mean(errors < result.estimates[-1].error_radius(PROBE_POINTS[2].T)) > 0.9
    assert result.estimates[1].error_radius(PROBE_POINTS[2].T).mean() < errors.mean()


def test_framewise_displacement_follows_the_definition_of_power():
    poses, result = create_repeats()[1], correct_repeats()
    true_transforms = [sitk.CompositeTransform([pose, poses[0].GetInverse()]) for pose in poses]
    translations = np.array([transform.TransformPoint(result.grid.centre.tolist()) for transform in true_transforms])
    angles = np.array([pose.GetAngle() for pose in poses])
    expected = np.abs(np.diff(translations, axis=0)).sum(axis=1) + 50 * np.abs(np.diff(angles))
    np.testing.assert_allclose(result.framewise_displacement, [0, *expected], atol=0.1)
    with pytest.raises(regsure.InputError, match="needs the rigid model"):
        _ = correct_phantom("kidney", 8.0).framewise_displacement


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "affine"}, "`model` is 'affine'"),
        ({"model": "rigid", "smoothness": 2}, "no effect with the rigid model"),
        ({"reference": 16}, "from 0 to 15"),
        ({"reference": "first"}, "'first'"),
        ({"times": [1, 2]}, "2 values for 16 frames"),
        ({"region": np.zeros((96, 96))}, "`region` is empty"),
        ({"frames": []}, "without frames"),
        ({"frames": np.zeros((3, 20, 20))}, "Every frame"),
        ({"frames": [np.eye(20), np.ones((5, 20, 20))]}, "frame 1 is 3D"),
        ({"frames": np.zeros((2001, 4, 4))}, "limit of 2,000"),
    ],
)
def test_unusable_input_is_refused(options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.correct_motion(**{"frames": create_phantom().frames, **options})


def test_progress_rises_and_can_cancel_and_equal_input_gives_equal_output():
    frames, fractions = create_phantom().frames, []
    result = regsure.correct_motion(frames, progress=lambda fraction, _: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert result.transforms[3].GetParameters() == correct_phantom("kidney", 8.0).transforms[3].GetParameters()
    with pytest.raises(regsure.Cancelled):
        regsure.correct_motion(frames, progress=lambda fraction, _: fraction < 0.5)
