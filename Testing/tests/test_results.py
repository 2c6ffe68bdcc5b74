"""Results of pairs are picklable, save what their commands save, and load whole."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from commands import STORED_DIRECTORY, read_result_files, read_voxels, run_command
from regsure.outputs.descriptors import EllipsoidsOutput
from regsure.transforms.matrices import map_points
from scans import simulate_head

TARGETS = np.array([[10.0, 20.0], [-30.0, 5.0]])
FUNCTION_NAMES = {"rigid": "register_rigid", "elastic": "register_elastic"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    sitk.WriteImage(simulate_head(2), directory / "Doe_fixed.nrrd")
    sitk.WriteImage(simulate_head(2, True), directory / "Doe_moving.nrrd")
    np.savetxt(directory / "targets.csv", TARGETS, delimiter=",")
    return directory / "Doe_fixed.nrrd", directory / "Doe_moving.nrrd", directory / "targets.csv"


@pytest.fixture(scope="module", params=FUNCTION_NAMES)
def saved(request, inputs, tmp_path_factory):
    """The command's name, the library's result, and the directory that it was saved to."""
    result = getattr(regsure, FUNCTION_NAMES[request.param])(*inputs[:2], targets=inputs[2], level=0.9)
    return request.param, result, result.save(tmp_path_factory.mktemp("saved") / "out")


def assert_same_result(actual, expected):
    assert type(actual) is type(expected)
    assert actual.findings == expected.findings
    assert actual.build_summary().format_text() == expected.build_summary().format_text()
    np.testing.assert_allclose(actual.error_radius(TARGETS), expected.error_radius(TARGETS), rtol=1e-5)
    np.testing.assert_array_equal(read_voxels(actual.registered), read_voxels(expected.registered))
    for name in ("transform", "inverse"):
        points = [map_points(getattr(result, name), TARGETS.T) for result in (actual, expected)]
        np.testing.assert_allclose(*points, atol=1e-4)


def test_save_writes_the_same_files_as_the_command(saved, inputs, tmp_path):
    command, _, directory = saved
    assert run_command(command, *inputs[:2], "--targets", inputs[2], "--level", 0.9, "-o", tmp_path) == 0
    assert read_result_files(tmp_path) == read_result_files(directory)


def test_a_loaded_result_equals_the_original_and_saves_the_same_files(saved, tmp_path):
    _, result, directory = saved
    loaded = regsure.load_result(directory)
    assert_same_result(loaded, result)
    assert read_result_files(loaded.save(tmp_path)) == read_result_files(directory)
    assert [output.key for output in loaded.list_outputs() if output.key] == [
        output.key for output in result.list_outputs() if output.key
    ]


def test_computed_and_loaded_results_are_picklable(saved):
    _, result, directory = saved
    for original in (result, regsure.load_result(directory)):
        assert_same_result(pickle.loads(pickle.dumps(original)), result)


def test_the_target_table_has_each_radius_and_match(saved):
    _, result, directory = saved
    table = np.loadtxt(directory / "targets.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(table[:, 3], result.error_radius(TARGETS, 0.9))
    np.testing.assert_allclose(table[:, 4:], [result.transform.TransformPoint(point) for point in TARGETS.tolist()])


def test_each_ellipsoid_is_about_as_large_as_its_radius(saved):
    _, result, _ = saved
    (ellipsoids,) = (output for output in result.list_outputs() if isinstance(output, EllipsoidsOutput))
    longest_semi_axes = np.linalg.norm(ellipsoids.load(), axis=1).max(axis=1)
    np.testing.assert_allclose(longest_semi_axes, result.error_radius(TARGETS, 0.9), rtol=0.35)


@pytest.mark.parametrize("command", FUNCTION_NAMES)
def test_transform_only_writes_no_volume_and_keeps_the_error_model(command, inputs, tmp_path):
    assert run_command(command, *inputs[:2], "--transform-only", "-o", tmp_path) == 0
    assert list(tmp_path.glob("*.nii.gz")) == []
    loaded = regsure.load_result(tmp_path)
    assert loaded.error_map().GetSize() == simulate_head(2).GetSize()
    with pytest.raises(regsure.InputError, match="transform_only"):
        _ = loaded.registered


def test_nearest_interpolation_creates_no_new_values():
    fixed, moving = simulate_head(2), simulate_head(2, True)
    registered = regsure.register_rigid(fixed, moving, interpolation="nearest").registered
    assert np.isin(read_voxels(registered), [0, *read_voxels(moving).ravel()]).all()


def test_save_never_replaces_an_input(inputs, tmp_path):
    regsure.register_rigid(*inputs[:2]).save(tmp_path)
    result = regsure.register_rigid(inputs[0], str(tmp_path / "registered.nii.gz"))
    with pytest.raises(regsure.InputError, match="belongs to an input"):
        result.save(tmp_path, overwrite=True)


def test_a_result_that_was_replaced_after_loading_is_not_mixed_with_the_new_one(inputs, tmp_path):
    loaded = regsure.load_result(regsure.register_rigid(*inputs[:2]).save(tmp_path))
    regsure.register_affine(*inputs[:2]).save(tmp_path, overwrite=True)
    with pytest.raises(regsure.InputError, match="replaced after it was loaded"):
        _ = loaded.registered


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"format": "other"}, "not a result"),
        ({"parameters": None}, "damaged"),
        ({"format": "regsure-elastic"}, "not a LinearResult"),
    ],
)
def test_an_unusable_record_is_refused(changes, message, tmp_path):
    shutil.copytree(STORED_DIRECTORY / "rigid-1", tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "result.json").read_text("utf-8"))
    (tmp_path / "result.json").write_text(json.dumps(record | changes))
    with pytest.raises(regsure.InputError, match=message):
        regsure.load_result(tmp_path, regsure.LinearResult)


def test_a_list_with_names_discloses_no_file_name_and_loads(inputs, tmp_path):
    sitk.WriteImage(sitk.Image(40, 40, sitk.sitkUInt8), tmp_path / "Doe_blank.nrrd")
    rows = f"name,fixed,moving\ngood,{inputs[0]},{inputs[1]}\nblank,{inputs[0]},Doe_blank.nrrd\n"
    (tmp_path / "list.csv").write_text(rows)
    assert run_command("rigid", tmp_path / "list.csv", "-o", tmp_path / "out") == 3
    paths = list((tmp_path / "out").rglob("*.*"))
    assert [path for path in paths if b"Doe_" in path.read_bytes() or "Doe_" in str(path)] == []
    table = list(csv.DictReader((tmp_path / "out" / "pairs.csv").read_text("utf-8").splitlines()))
    assert [(row["verdict"], row["codes"]) for row in table] == [("ok", ""), ("failed", "input_refused")]
    batch = regsure.load_result(tmp_path / "out", regsure.BatchResult)
    assert batch.load_pair(0).typical_radius() == pytest.approx(float(table[0]["error_radius_mm"]))
