"""``evaluate_registration``, ``regsure evaluate``, and scores against landmarks and labels."""

import csv
import functools
import pickle

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from commands import read_voxels, run_command
from regsure import FindingCode
from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix
from regsure.transforms import jacobian
from regsure.transforms.matrices import build_field_transform, build_linear_transform, map_points
from scans import TRUE_POSES, simulate_head

GRID = Grid.from_image(simulate_head(2))
POINTS = np.random.default_rng(0).uniform(-45, 45, (200, 2))
MOVED_POINTS = apply_affine(TRUE_POSES[2], POINTS.T).T
TRUE_POSE = build_linear_transform(TRUE_POSES[2], rigid=True)


def build_bump(centre, amplitude, sigma):
    """Return a Gaussian displacement along x, in mm."""
    distances = np.linalg.norm(GRID.compute_voxel_centres().T - centre, axis=1).reshape(GRID.shape)
    return build_field_transform(np.multiply.outer([amplitude, 0], np.exp(-0.5 * (distances / sigma) ** 2)), GRID)


def perturb_pose(bump):
    return sitk.CompositeTransform([TRUE_POSE, bump])


def measure_errors(transform):
    return np.linalg.norm(map_points(transform, POINTS.T).T - MOVED_POINTS, axis=1)


def get_findings(result):
    return {finding.code: finding for finding in result.findings}


@functools.cache
def build_labels(moved):
    return GRID.create_image(
        np.digitize(ndimage.gaussian_filter(read_voxels(simulate_head(2, moved)), 1), [0.2, 0.6]).astype(np.uint8)
    )


def test_the_true_transform_is_ok_with_a_small_radius():
    result = regsure.evaluate_registration(simulate_head(2), simulate_head(2, True), TRUE_POSE)
    assert (result.verdict, result.reference_model) == ("ok", "rigid")
    assert result.typical_radius() < 0.3
    assert result.jacobian_statistics.mean == pytest.approx(1)


def test_misaligned_images_fail_as_they_lie_with_a_radius_that_covers():
    result = regsure.evaluate_registration(simulate_head(2), simulate_head(2, True))
    errors = measure_errors(result.transform)
    assert get_findings(result)[FindingCode.MISALIGNED].severity == "failed"
    for level in (0.5, 0.99):
        np.testing.assert_allclose(result.error_radius(POINTS, level), errors, atol=0.5)


def test_a_local_error_is_covered_and_located():
    transform = perturb_pose(build_bump((20, -10), 10, 12))
    result = regsure.evaluate_registration(simulate_head(2), simulate_head(2, True), transform)
    errors, radii = measure_errors(transform), result.error_radius(POINTS)
    assert np.mean(errors <= radii) > 0.9
    assert np.mean(radii - errors) < 1.5
    assert result.verdict == "check"
    values = get_findings(result)[FindingCode.MISALIGNED].values
    assert np.hypot(values["x_mm"] - 20, values["y_mm"] + 10) < 8


def test_folding_is_reported():
    result = regsure.evaluate_registration(
        simulate_head(2), simulate_head(2, True), perturb_pose(build_bump((0, 0), 15, 6))
    )
    assert get_findings(result)[FindingCode.FOLDING].severity == "check"
    assert result.jacobian_statistics.minimum == pytest.approx(1 - 15 / 6 * np.exp(-0.5), abs=0.15)


def test_the_jacobian_matches_itks_across_slabs(monkeypatch):
    monkeypatch.setattr(jacobian, "SLAB_VOXEL_COUNT", 1000)
    transform = perturb_pose(build_bump((0, 0), 5, 10))
    field = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *GRID.get_itk_geometry())
    expected = read_voxels(sitk.DisplacementFieldJacobianDeterminant(field))
    actual = jacobian.compute_jacobian_determinants(transform, GRID)
    np.testing.assert_allclose(actual[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1e-4)


def test_no_transform_between_unrelated_images_is_accepted():
    noise = GRID.create_image(ndimage.gaussian_filter(np.random.default_rng(0).random(GRID.shape), 2))
    result = regsure.evaluate_registration(simulate_head(2), noise)
    assert result.verdict == "failed"
    assert result.typical_radius() > 30


def test_landmarks_and_labels_are_scored_and_the_result_loads_whole(tmp_path):
    transform = perturb_pose(build_bump((20, -10), 4, 15))
    labels = build_labels(False), build_labels(True)
    result = regsure.evaluate_registration(
        simulate_head(2), simulate_head(2, True), transform, landmarks=(POINTS, MOVED_POINTS), labels=labels
    )
    resampled = sitk.Resample(labels[1], transform, sitk.sitkNearestNeighbor)
    for copy in (result, pickle.loads(pickle.dumps(result)), regsure.load_result(result.save(tmp_path))):
        np.testing.assert_allclose(copy.landmark_errors, measure_errors(transform))
        np.testing.assert_allclose(copy.error_radius(POINTS), result.error_radius(POINTS), rtol=1e-5)
        np.testing.assert_array_equal(read_voxels(copy.registered_labels), read_voxels(resampled))
        assert copy.dice == pytest.approx(regsure.overlap([labels[0], resampled]).dice, abs=0.03)
        assert (copy.findings, copy.jacobian_statistics) == (result.findings, result.jacobian_statistics)


def test_landmarks_that_contradict_a_registration_give_check():
    result = regsure.register_rigid(
        simulate_head(2), simulate_head(2, True), test_landmarks=(POINTS, MOVED_POINTS + 10)
    )
    assert get_findings(result)[FindingCode.LARGE_LANDMARK_ERROR].severity == result.verdict == "check"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": sitk.Euler3DTransform()}, "3D"),
        ({"transform": build_bump((0, 0), np.nan, 5)}, "finite|number"),
        ({"landmarks": (POINTS, POINTS[1:])}, "200 fixed and 199 moving"),
        ({"labels": (np.ones((4, 4)), None)}, "moving labels"),
    ],
)
def test_unusable_input_is_refused(arguments, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.evaluate_registration(simulate_head(2), simulate_head(2, True), **arguments)


def test_the_command_takes_one_pair_or_a_list_with_landmarks_and_labels(tmp_path):
    for side, moved, points in (("f", False, POINTS), ("m", True, MOVED_POINTS)):
        sitk.WriteImage(simulate_head(2, moved), tmp_path / f"{side}.nrrd")
        sitk.WriteImage(build_labels(moved), tmp_path / f"{side}-labels.nrrd")
        np.savetxt(tmp_path / f"{side}.csv", points, delimiter=",")
    sitk.WriteTransform(TRUE_POSE, tmp_path / "true.tfm")
    images = tmp_path / "f.nrrd", tmp_path / "m.nrrd"
    assert run_command("evaluate", *images, tmp_path / "true.tfm", "-o", tmp_path / "true") == 0
    assert run_command("evaluate", *images, "-o", tmp_path / "identity") == 3

    shift = build_homogeneous_matrix(np.eye(2), np.array([5.0, 0.0]))
    sitk.WriteTransform(build_linear_transform(shift), tmp_path / "shift.tfm")
    sitk.WriteTransform(build_linear_transform(TRUE_POSES[2] @ np.linalg.inv(shift)), tmp_path / "rest.tfm")
    files = "f.nrrd,m.nrrd,f.csv,m.csv,f-labels.nrrd,m-labels.nrrd"
    header = "name,fixed,moving,fixed_landmarks,moving_landmarks,fixed_labels,moving_labels,transform,transform_2"
    (tmp_path / "list.csv").write_text(f"{header}\ngood,{files},shift.tfm,rest.tfm\nbad,{files},,\n")
    assert run_command("evaluate", tmp_path / "list.csv", "-o", tmp_path / "out") == 3
    aligned_row, misaligned_row = csv.DictReader((tmp_path / "out" / "pairs.csv").read_text("utf-8").splitlines())
    assert (aligned_row["verdict"], misaligned_row["verdict"]) == ("ok", "failed")
    assert float(aligned_row["mean_tre_mm"]) < 1e-6 and float(misaligned_row["mean_tre_mm"]) > 5
    assert float(aligned_row["dice"]) > 0.9 > float(misaligned_row["dice"])
    assert (tmp_path / "out" / aligned_row["folder"] / "labels.nii.gz").exists()
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert report.index(">bad<") < report.index(">good<")
