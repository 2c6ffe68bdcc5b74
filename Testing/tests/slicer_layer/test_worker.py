"""The worker process and its messages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from processes import wait_until
from regsure import InputError
from regsure.files.points.point_list import PointList
from regsure.images.grid import Grid
from regsure.scene import worker_files
from regsure.scene.job_request import DisplayConfig, JobRequest
from regsure.scene.serialisation import deserialise_message, serialise_message
from regsure.scene.worker import Worker, WorkerError
from regsure.transforms.matrices import build_field_transform, map_points
from scene_cases import make_oblique
from worker_processes import is_running, wait_for_process_id

pytestmark = pytest.mark.usefixtures("temporary_directory")


def test_message_round_trip_keeps_every_value_without_pickle(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "message.json"
    image = make_oblique(sitk.GetImageFromArray(random.integers(0, 9, (3, 4, 5, 2), np.int16), isVector=True))[:, ::-1]
    image.SetMetaData("Segment0_Name", "Tumör")
    grid = Grid.from_image(image)
    field = build_field_transform(random.normal(size=(3, *grid.shape)), grid)
    chain = sitk.CompositeTransform([sitk.Euler3DTransform((1, 2, 3), 0.1, 0.2, 0.3), field])
    scalar_values = {"table": {3: "liver"}, "prior": Path("a b.json"), "pair": (1, np.float32(0.5)), "none": None}
    points = PointList(np.eye(3), ["a", "b", "c"])
    serialise_message(
        path, {"image": image, "chain": chain, "points": points, "scalar_values": scalar_values, "lazy": lambda: 4}
    )
    restored = deserialise_message(path)
    assert (
        restored["scalar_values"] == scalar_values
        and restored["lazy"]() == 4
        and restored["points"].labels == points.labels
    )
    assert sitk.Hash(restored["image"]) == sitk.Hash(image) and Grid.from_image(restored["image"]).is_close_to(
        grid, 1e-9
    )
    assert restored["image"].GetMetaData("Segment0_Name") == "Tumör"
    centres = grid.compute_voxel_centres()
    np.testing.assert_allclose(map_points(restored["chain"], centres), map_points(chain, centres))
    assert json.loads(path.read_text("utf-8"))
    with pytest.raises(TypeError, match="cannot be serialised"):
        serialise_message(path, {1, 2})
    with pytest.raises(ValueError, match="allow_pickle"):
        serialise_message(path, np.array([{}]))


def test_progress_ignores_an_incomplete_line():
    worker = Worker("overlap")
    try:
        assert worker.read_progress() == (0, "Starting")
        with (worker.directory / worker_files.PROGRESS).open("w") as stream:
            for text, expected in (
                ('[0.1, "a"]\n[0.2, "b"]\n[0.3,', (0.2, "b")),
                (' "c"]\n', (0.3, "c")),
                ("", (0.3, "c")),
            ):
                print(text, end="", file=stream, flush=True)
                assert worker.read_progress() == expected
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("flag_values", "error_type", "message"),
    [({"fixed": "absent.nrrd", "moving": "absent.nrrd"}, InputError, "does not exist"), ({}, WorkerError, "TypeError")],
)
def test_input_error_and_exception_each_give_one_line(temporary_directory, flag_values, error_type, message):
    worker = Worker("rigid")
    worker.submit_request(JobRequest("rigid", flag_values, DisplayConfig("Test")))
    wait_until(worker.has_exited)
    with pytest.raises(error_type, match=message) as raised:
        worker.read_output()
    worker.close()
    assert "\n" not in str(raised.value) and not list(temporary_directory.iterdir())


def test_close_terminates_the_interpreter_behind_a_launcher(temporary_directory, tmp_path, monkeypatch):
    launcher = tmp_path / "PythonSlicer"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    worker = Worker("rigid")
    process_id = wait_for_process_id(worker.directory)
    assert is_running(process_id) and not worker.has_exited()
    worker.close()
    wait_until(lambda: not is_running(process_id))
    assert worker.has_exited() and not list(temporary_directory.iterdir())


def test_worker_and_its_directory_do_not_outlive_a_killed_application(temporary_directory):
    code = "from regsure.scene.worker import Worker; w = Worker('rigid'); print(w.directory, flush=True); input()"
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as application:
        process_id = wait_for_process_id(Path(application.stdout.readline().strip()))
        assert is_running(process_id) and list(temporary_directory.iterdir())
        application.kill()
    wait_until(lambda: not is_running(process_id))
    assert not list(temporary_directory.iterdir())
