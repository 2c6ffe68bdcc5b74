"""The commands rigid, affine, apply, learn-prior and demo."""

import csv
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from commands import read_voxels, run_command
from regsure.images.grid import Grid, apply_affine
from regsure.transforms.matrices import build_field_transform, build_linear_transform, extract_matrix
from scans import TRUE_POSES, compute_max_error, simulate_head


@pytest.fixture
def pair_paths(tmp_path):
    paths = tmp_path / "tête fixe.nrrd", tmp_path / "Doe_Jane.nii.gz"
    for moved, path in enumerate(paths):
        image = sitk.Cast(simulate_head(2, bool(moved)) * 1000, sitk.sitkInt16)
        image.SetMetaData("descrip", "Doe^Jane")
        sitk.WriteImage(image, path)
    return paths


def test_rigid_writes_a_transform_that_reproduces_its_volume(pair_paths, tmp_path, capsys):
    output_directory = tmp_path / "out"
    (tmp_path / "targets.csv").write_text("label,x,y\n<b>=tumour,10,20\n")
    flags = ["--targets", tmp_path / "targets.csv", "--level", 0.9]
    assert run_command("rigid", *pair_paths, *flags, "-o", output_directory) == 0
    assert re.search(r"ok: typical error radius .* at 90%(.|\n)*cross-correlation", capsys.readouterr().out)
    transform, (fixed, moving) = sitk.ReadTransform(output_directory / "transform.tfm"), map(sitk.ReadImage, pair_paths)
    np.testing.assert_allclose(extract_matrix(transform), TRUE_POSES[2], atol=0.05)
    np.testing.assert_allclose(
        extract_matrix(sitk.ReadTransform(output_directory / "inverse.tfm")) @ extract_matrix(transform),
        np.eye(3),
        atol=1e-9,
    )
    assert read_voxels(output_directory / "registered.nii.gz").dtype == np.int16
    np.testing.assert_array_equal(
        read_voxels(output_directory / "registered.nii.gz"), read_voxels(sitk.Resample(moving, fixed, transform))
    )
    arguments = ["apply", output_directory / "transform.tfm", pair_paths[1], "--reference", pair_paths[0]]
    assert run_command(*arguments, "-o", tmp_path / "applied") == 0
    np.testing.assert_array_equal(
        read_voxels(tmp_path / "applied" / "resampled.nii.gz"), read_voxels(output_directory / "registered.nii.gz")
    )

    row = list(csv.reader((output_directory / "targets.csv").read_text("utf-8").splitlines()))[1]
    assert float(row[3]) == pytest.approx(regsure.load_linear_result(output_directory).error_radius([[10, 20]], 0.9)[0])
    report = (output_directory / "report.html").read_text("utf-8")
    assert "&lt;b&gt;=tumour" in report
    assert report.count("data:image/") >= 3
    assert not re.search("Doe[_^]", report + (output_directory / "result.json").read_text("utf-8"))
    assert "Doe" not in sitk.ReadImage(output_directory / "registered.nii.gz").GetMetaData("descrip")


def test_transform_only_writes_no_image_and_replacing_needs_overwrite(pair_paths, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert run_command("affine", *pair_paths, "-o", output_directory, "--transform-only") == 0
    assert not list(output_directory.glob("*.nii.gz"))
    assert run_command("rigid", *pair_paths, "-o", output_directory) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert regsure.load_linear_result(output_directory).model == "affine"
    assert run_command("rigid", *pair_paths, "-o", output_directory, "--overwrite") == 0
    assert regsure.load_linear_result(output_directory).model == "rigid"


def test_a_failed_result_is_written_and_bad_input_is_not(pair_paths, tmp_path, capsys):
    sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).random((99, 99))), tmp_path / "noise.mha")
    assert run_command("rigid", pair_paths[0], tmp_path / "noise.mha", "-o", tmp_path / "failed") == 3
    assert json.loads((tmp_path / "failed" / "result.json").read_text("utf-8"))["verdict"] == "failed"
    assert run_command("rigid", pair_paths[0], tmp_path / "absent.mha", "-o", tmp_path / "none") == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not (tmp_path / "none").exists()


def test_a_closed_output_pipe_changes_neither_the_result_nor_the_exit_status(pair_paths, tmp_path):
    command = [sys.executable, "-m", "regsure", "rigid", *pair_paths, "--transform-only", "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert regsure.load_result(tmp_path / "out").verdict == "ok"


def test_a_learned_prior_selects_the_metric_mla(tmp_path):
    images = {
        "t1": simulate_head(2, individual=1),
        "t2": simulate_head(2, False, "T2", 1, individual=1),
        "a": simulate_head(2),
        "b": simulate_head(2, True, "T2"),
    }
    paths = [tmp_path / f"{name}.nrrd" for name in images]
    for image, path in zip(images.values(), paths, strict=True):
        sitk.WriteImage(image, path)
    assert run_command("learn-prior", *paths[:2], "-o", tmp_path / "prior") == 0
    assert run_command("rigid", *paths[2:], "--prior", tmp_path / "prior" / "prior.json", "-o", tmp_path / "out") == 0
    result = regsure.load_linear_result(tmp_path / "out")
    assert result.metric == "mla"
    assert compute_max_error(result) < 0.2


@pytest.mark.parametrize("is_linear", [True, False])
def test_labels_and_points_are_mapped_in_both_directions(is_linear, tmp_path):
    grid = Grid.from_image(simulate_head(2))
    field = (apply_affine(TRUE_POSES[2], grid.compute_voxel_centres()) - grid.compute_voxel_centres()).reshape(
        2, *grid.shape
    )
    sitk.WriteTransform(
        build_linear_transform(TRUE_POSES[2]) if is_linear else build_field_transform(field, grid),
        tmp_path / "transform.h5",
    )
    labels = np.zeros(grid.shape, np.uint32)
    labels[40:60, 30:50], labels[40:60, 50:70] = 7, 2_000_001
    moved_labels = regsure.apply_to_image(
        tmp_path / "transform.h5", grid.create_image(labels), simulate_head(2), direction="fixed-to-moving"
    )
    assert read_voxels(moved_labels).dtype == np.uint32
    assert set(np.unique(read_voxels(moved_labels))) == {0, 7, 2_000_001}
    centre = grid.compute_points(np.array([[49.5], [39.5]]))
    centroid = grid.compute_points(np.argwhere(read_voxels(moved_labels) == 7).mean(axis=0)[:, None])
    np.testing.assert_allclose(centroid, apply_affine(TRUE_POSES[2], centre), atol=0.3)
    assert (
        np.mean(
            read_voxels(regsure.apply_to_image(tmp_path / "transform.h5", moved_labels, simulate_head(2))) == labels
        )
        > 0.995
    )

    (tmp_path / "points.csv").write_text("x,y\n10,20\n")
    arguments = ["apply", tmp_path / "transform.h5", tmp_path / "points.csv", "--direction", "fixed-to-moving"]
    assert run_command(*arguments, "-o", tmp_path / "a") == 0
    assert run_command("apply", tmp_path / "transform.h5", tmp_path / "a" / "points.csv", "-o", tmp_path / "b") == 0
    mapped_points = [np.loadtxt(tmp_path / name / "points.csv", delimiter=",", skiprows=1)[1:] for name in "ab"]
    np.testing.assert_allclose(mapped_points, [TRUE_POSES[2][:2] @ [10, 20, 1], [10, 20]], atol=0.01)


def test_the_demo_registers_pet_to_mr_within_its_radius(tmp_path):
    assert run_command("demo", "-o", tmp_path / "demo") == 0
    result = regsure.load_linear_result(tmp_path / "demo")
    true_matrix = extract_matrix(sitk.ReadTransform(tmp_path / "demo" / "truth.tfm"))
    assert result.verdict == "ok"
    assert compute_max_error(result, true_matrix) < result.typical_radius() < 1.5
