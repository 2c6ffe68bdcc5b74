"""Group and motion results: pickling, saving, loading, and the calls that take a saved result."""

import json
import pickle

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from commands import STORED_DIRECTORY, read_csv_rows
from group_fixtures import (
    POSES,
    compute_relative_error,
    correct_phantom,
    correct_repeats,
    create_heads,
    create_phantom,
    create_repeats,
    create_shapes,
    register_heads,
    register_shapes,
)
from regsure.cli import main
from regsure.transforms.matrices import map_grid, map_points

RESULT_FACTORIES = {
    "deformable group": register_shapes,
    "rigid group": register_heads,
    "deformable series": lambda: correct_phantom("kidney", 8.0),
    "rigid series": correct_repeats,
}


def assert_equal_images(actual, expected):
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), atol=1e-6)
    np.testing.assert_allclose(actual.GetOrigin(), expected.GetOrigin(), atol=1e-3)


def write_images(images, directory, stem):
    paths = [directory / f"{stem}{index}.nii.gz" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        sitk.WriteImage(image, path)
    return [str(path) for path in paths]


@pytest.mark.parametrize("kind", RESULT_FACTORIES)
def test_a_result_is_equal_after_pickling_and_after_saving_and_loading(kind, tmp_path):
    original = RESULT_FACTORIES[kind]()
    unpickled = pickle.loads(pickle.dumps(original))
    loaded = pickle.loads(pickle.dumps(regsure.load_result(unpickled.save(tmp_path / "out"))))
    grid, points = original.grid, original.grid.compute_voxel_centres()[:, ::97].T
    for copy in (unpickled, loaded):
        assert (type(copy), copy.findings, repr(copy)) == (type(original), original.findings, repr(original))
        for name in ("transforms", "inverses"):
            np.testing.assert_allclose(
                *(map_grid(getattr(result, name)[2], grid) for result in (copy, original)), atol=1e-4
            )
        np.testing.assert_allclose(
            *(result.estimates[2].error_radius(points) for result in (copy, original)), rtol=1e-3
        )
        if "series" in kind:
            assert_equal_images(copy.frames[2], original.frames[2])
            assert (copy.motions, copy.time_curve()) == (original.motions, original.time_curve())
        else:
            assert_equal_images(copy.template, original.template)
            assert copy.verdicts == original.verdicts


def test_a_loaded_group_has_its_atlas_overlap_and_aligned_images(tmp_path):
    original = register_shapes()
    loaded = regsure.load_result(original.save(tmp_path / "out"), regsure.GroupResult)
    assert_equal_images(loaded.atlas.probability(2), original.atlas.probability(2))
    assert_equal_images(loaded.atlas.most_likely, original.atlas.most_likely)
    assert_equal_images(loaded.aligned[1], original.aligned[1])
    assert loaded.overlap_after.labels[1].dice == original.overlap_after.labels[1].dice


def test_a_deformable_group_of_version_1_loads():
    directory = STORED_DIRECTORY / "group-elastic-1"
    result = regsure.load_result(directory)
    assert (result.names, result.verdict, result.atlas.labels) == (("head0", "head1", "head2"), "ok", (1, 2, 3))
    assert_equal_images(result.atlas.probability(2), sitk.ReadImage(directory / "atlas/2_2.nii.gz"))
    assert_equal_images(result.aligned[1], sitk.ReadImage(directory / "aligned/2_head1.nii.gz"))
    assert result.overlap_after.dice == pytest.approx(0.78975, abs=1e-5)
    assert result.overlap_before.labels[0].dice == float(read_csv_rows(directory / "overlap.csv")[1]["dice_before"])
    expected = sitk.ReadTransform(directory / "transforms/3_head2.h5")
    np.testing.assert_allclose(map_grid(result.transforms[2], result.grid), map_grid(expected, result.grid), atol=1e-4)


def test_a_rigid_group_of_version_1_loads():
    directory = STORED_DIRECTORY / "group-rigid-1"
    result, entry = (
        regsure.load_result(directory),
        json.loads((directory / "result.json").read_text("utf-8"))["images"][1],
    )
    np.testing.assert_allclose(result.intervals()[1], entry["intervals"], rtol=1e-6)
    assert result.estimates[1].typical_radius() == pytest.approx(entry["typical_error_radius_mm"], rel=1e-3)


@pytest.mark.parametrize(("model", "suffix"), [("elastic", ".h5"), ("rigid", ".tfm")])
def test_a_motion_result_of_version_1_loads(model, suffix):
    directory = STORED_DIRECTORY / f"motion-{model}-1"
    result = regsure.load_result(directory)
    assert_equal_images(result.series(), sitk.ReadImage(directory / "corrected.nii.gz"))
    expected = sitk.ReadTransform(directory / f"transforms/frame-0001{suffix}")
    np.testing.assert_allclose(map_grid(result.transforms[1], result.grid), map_grid(expected, result.grid), atol=1e-4)
    table, stored_row = result.motion_table(), read_csv_rows(directory / "motion.csv")[1]
    row = dict(zip(table.columns, table.rows[1], strict=True))
    numeric_columns = [column for column in stored_row if isinstance(row[column], float)]
    assert len(numeric_columns) == (5 if model == "elastic" else 14)
    for column in numeric_columns:
        assert row[column] == pytest.approx(float(stored_row[column]), abs=1e-3)
    assert result.doubtful == json.loads((directory / "result.json").read_text("utf-8"))["doubtful"]
    assert result.time_curve().rows[1][2] == float(read_csv_rows(directory / "curve.csv")[1]["before"])


def test_the_curves_command_gives_one_curve_for_each_label_of_a_saved_series(tmp_path):
    series, result = create_phantom("kidney", 8.0), correct_phantom("kidney", 8.0)
    labels = sitk.Maximum(sitk.Cast(series.organ > 0, sitk.sitkUInt8), 5 * sitk.Cast(series.lesion > 0, sitk.sitkUInt8))
    (labels_path,), directory = write_images([labels], tmp_path, "labels"), result.save(tmp_path / "motion")
    assert main(["curves", str(directory), labels_path, "-o", str(tmp_path / "curves"), "-q"]) == 0
    row, frame = read_csv_rows(tmp_path / "curves/curve.csv")[9], sitk.GetArrayFromImage(result.frames[9])
    for value in (1, 5):
        assert float(row[f"label {value} after"]) == pytest.approx(
            frame[sitk.GetArrayFromImage(labels) == value].mean()
        )
    assert regsure.load_result(tmp_path / "curves").table.rows[9][-1] == float(row["label 5 after"])


def test_the_motion_command_keeps_the_timing_and_its_transforms_reproduce_the_frames(tmp_path):
    frames = [sitk.JoinSeries([frame]) for frame in create_phantom().frames]
    (path,), directory = write_images([sitk.JoinSeries(frames, 0, 2.5)], tmp_path, "série "), tmp_path / "out"
    assert main(["motion", path, "--interpolation", "cubic", "-o", str(directory), "-q"]) == 0
    corrected = sitk.ReadImage(directory / "corrected.nii.gz")
    assert (corrected.GetSize(), corrected.GetSpacing()[3]) == ((96, 96, 1, 16), 2.5)
    expected = sitk.Resample(frames[6], sitk.ReadTransform(directory / "transforms/frame-0006.h5"), sitk.sitkBSpline)
    np.testing.assert_allclose(
        sitk.GetArrayViewFromImage(corrected)[6], sitk.GetArrayViewFromImage(expected), atol=0.05
    )
    assert regsure.load_result(directory).times[2] == 5.0
    assert "Time profiles" in (directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["group", "motion"])
def test_transform_only_writes_no_image(command, tmp_path):
    paths, directory = write_images(create_repeats()[0][:2], tmp_path, "head"), tmp_path / "out"
    assert main([command, *paths, "--model", "rigid", "--transform-only", "-o", str(directory), "-q"]) == 0
    assert not list(directory.rglob("*.nii.gz"))
    assert isinstance(regsure.load_result(directory).transforms[1], sitk.Euler2DTransform)


def test_a_rigid_series_tabulates_intervals_and_framewise_displacement(tmp_path):
    result = correct_repeats()
    row = read_csv_rows(result.save(tmp_path / "out") / "motion.csv")[2]
    assert float(row["translation x low 95%"]) < float(row["translation x (mm)"]) < float(row["translation x high 95%"])
    assert float(row["framewise displacement (mm)"]) == result.framewise_displacement[2]


@pytest.mark.parametrize("register", [regsure.register_group, regsure.correct_motion])
def test_the_error_map_and_the_targets_give_the_radii_of_the_estimates(register, tmp_path):
    result = register(create_repeats()[0][:3], model="rigid", targets=[[30.0, -20.0]], level=0.8)
    directory = result.save(tmp_path / "out")
    expected = [estimate.error_radius([[30.0, -20.0]], 0.8)[0] for estimate in result.estimates]
    assert [float(row["error_radius_mm"]) for row in read_csv_rows(directory / "targets.csv")] == pytest.approx(
        expected
    )
    error_map = sitk.ReadImage(directory / "error_radius.nii.gz")
    assert error_map.EvaluateAtPhysicalPoint((30.0, -20.0)) == pytest.approx(max(expected), rel=0.05)


def test_an_image_added_to_a_saved_rigid_group_gets_its_true_pose(tmp_path):
    images, directory = create_heads(), tmp_path / "extended"
    earlier, (path,) = regsure.register_group(images[:3], "rigid"), write_images(images[3:], tmp_path, "new")
    assert main(["extend-group", str(earlier.save(tmp_path / "earlier")), path, "-o", str(directory), "-q"]) == 0
    result = regsure.load_result(directory)
    assert (result.names, result.verdict) == (("#1", "#2", "#3", "new0"), "ok")
    assert compute_relative_error(result, POSES) < 0.15
    np.testing.assert_array_equal(result.intervals()[:3], earlier.intervals())
    assert sitk.GetArrayViewFromImage(result.coverage).max() == pytest.approx(4)
    with pytest.raises(regsure.InputError, match="named new0 already"):
        regsure.extend_group(result, [path])


def test_images_added_to_a_saved_template_join_its_atlas_unless_they_fail(tmp_path):
    images, true_transforms, _, labels = create_shapes()
    earlier = regsure.register_group(images[:5], labels=labels[:5])
    noise = sitk.GetImageFromArray(np.random.default_rng(0).random((64, 72)))
    result = regsure.extend_group(earlier.save(tmp_path / "earlier"), [images[5], noise], labels=labels[4:][::-1])
    result = regsure.load_result(result.save(tmp_path / "extended"))
    assert (result.verdicts[5:], result.outliers) == (("ok", "failed"), ("#7",))
    points = np.random.default_rng(0).uniform(20, 46, (2, 100))
    template_points = map_points(result.inverses[0], map_points(true_transforms[0], points))
    errors = map_points(result.transforms[5], template_points) - map_points(true_transforms[5], points)
    assert np.linalg.norm(errors, axis=0).mean() < 0.6
    membership = sitk.Resample(sitk.Cast(labels[5] == 2, sitk.sitkFloat32), result.template, result.transforms[5])
    expected = (5 * sitk.GetArrayFromImage(earlier.atlas.probability(2)) + sitk.GetArrayFromImage(membership)) / 6
    np.testing.assert_allclose(sitk.GetArrayFromImage(result.atlas.probability(2)), expected, atol=0.01)


def test_saving_never_replaces_an_input_that_a_list_names(tmp_path):
    directory = regsure.register_group(create_heads()[:2], "rigid", aligned=True).save(tmp_path / "out")
    paths = sorted((directory / "aligned").iterdir())
    (tmp_path / "list.csv").write_text("\n".join(["image", *map(str, paths)]))
    with pytest.raises(regsure.InputError, match="input"):
        regsure.register_group(tmp_path / "list.csv", "rigid").save(directory, overwrite=True)
    assert all(path.exists() for path in paths)


def test_a_list_with_names_keeps_every_file_name_out_of_the_outputs(tmp_path):
    paths = write_images(create_heads()[:2], tmp_path, "JaneDoe")
    (tmp_path / "list.csv").write_text(f"image,name\n{paths[0]},subject\n{paths[1]},\n")
    directory = regsure.register_group(tmp_path / "list.csv", "rigid").save(tmp_path / "out")
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert not [path for path in files if "JaneDoe" in path.name or b"JaneDoe" in path.read_bytes()]


def test_colour_images_stay_in_colour(tmp_path):
    frames = [sitk.Cast(sitk.RescaleIntensity(frame), sitk.sitkUInt8) for frame in create_repeats()[0][:2]]
    images = [sitk.Compose(frame, frame, frame * 0) for frame in frames]
    group, motion = regsure.register_group(images, "rigid", aligned=True), regsure.correct_motion(images, model="rigid")
    aligned = regsure.load_result(group.save(tmp_path / "group")).aligned[1]
    for image in (aligned, regsure.load_result(motion.save(tmp_path / "motion")).frames[1]):
        channel_maxima = sitk.GetArrayFromImage(image).max(axis=(0, 1))
        assert channel_maxima[0] > 200
        assert channel_maxima[2] == 0


def test_the_demo_reports_the_true_motion(tmp_path, capsys):
    assert main(["demo", "--case", "heart-2d", "-o", str(tmp_path / "demo"), "-q"]) == 0
    assert "truly moves by 5" in capsys.readouterr().out
    assert sitk.ReadImage(tmp_path / "demo" / "series.nii.gz").GetSize() == (192, 192, 30)
