"""The commands on many images: a directory, a list of pairs, worker processes, a Dask cluster and a killed run."""

import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import SimpleITK as sitk

from commands import read_csv_rows, read_voxels, run_command
from processes import wait_until
from regsure.transforms.matrices import extract_matrix
from scans import TRUE_POSES, simulate_head
from shape_groups import simulate_group

SUBJECT_NAMES = [f"sujet é{index}" for index in range(8, 14)]  # Not ASCII, and in numeric but not in lexical order.
KILLED_RUN_SCRIPT = """
import os, pathlib, signal, sys
from regsure.jobs.registry import load_job

def kill_process_midway(fraction, step):
    if fraction > 0.5:
        os.kill(os.getpid(), signal.SIGKILL)

image_directory, output_directory = map(pathlib.Path, sys.argv[1:])
load_job("group").run_to_directory({"images": [image_directory]}, output_directory, progress=kill_process_midway)
"""


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A directory with ``images``, ``labels`` and, in ``expected``, the result of an uninterrupted run on threads."""
    directory = tmp_path_factory.mktemp("cohort")
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for name, image in zip(SUBJECT_NAMES, simulate_group((64, 72))[0], strict=True):
        sitk.WriteImage(image, directory / "images" / f"{name}.nii.gz")
        sitk.WriteImage(image > 1.5, directory / "labels" / f"{name}.nrrd")
    flags = ["--labels", directory / "labels", "--aligned", "-o", directory / "expected"]
    assert run_command("group", directory / "images", *flags) == 0
    return directory


def assert_expected_template(cohort, output_directory):
    expected = read_voxels(cohort / "expected" / "template.nii.gz")
    np.testing.assert_allclose(read_voxels(output_directory / "template.nii.gz"), expected, atol=1e-4)


def list_entry_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_a_directory_gives_a_template_an_atlas_and_transforms_that_reproduce_the_aligned_images(cohort):
    output_directory = cohort / "expected"
    record = json.loads((output_directory / "result.json").read_bytes())
    assert [member["name"] for member in record["images"]] == SUBJECT_NAMES
    assert record["overlap_after"]["dice"] > record["overlap_before"]["dice"]
    assert read_voxels(output_directory / record["atlas"][0]["file"]).max() == pytest.approx(1)
    template = sitk.ReadImage(output_directory / "template.nii.gz")
    for member in record["images"]:
        image = sitk.ReadImage(cohort / "images" / f"{member['name']}.nii.gz")
        expected = sitk.Resample(image, template, sitk.ReadTransform(output_directory / member["transform"]))
        np.testing.assert_allclose(read_voxels(output_directory / member["aligned"]), read_voxels(expected), atol=1e-4)
    assert list_entry_names(cohort) == ["expected", "images", "labels"]


def test_an_image_that_a_list_names_is_never_replaced(cohort, tmp_path, capsys):
    content = (cohort / "expected" / "template.nii.gz").read_bytes()
    (tmp_path / "template.nii.gz").write_bytes(content)
    (tmp_path / "list.txt").write_text(f"template.nii.gz\n{cohort / 'images' / SUBJECT_NAMES[0]}.nii.gz", "utf-8")
    assert run_command("group", tmp_path / "list.txt", "-o", tmp_path, "--overwrite") == 2
    assert "template.nii.gz" in capsys.readouterr().err
    assert (tmp_path / "template.nii.gz").read_bytes() == content


def test_worker_processes_give_the_same_template(cohort, tmp_path):
    assert run_command("group", cohort / "images", "--processes", 2, "-o", tmp_path / "out") == 0
    assert_expected_template(cohort, tmp_path / "out")


def test_a_killed_run_leaves_no_result_and_resumes(cohort, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, cohort / "images", tmp_path / "out"])
    assert process.returncode == -signal.SIGKILL
    assert list_entry_names(tmp_path) == ["out.regsure-checkpoint"]
    assert run_command("group", cohort / "images", "-o", tmp_path / "out") == 0
    assert_expected_template(cohort, tmp_path / "out")
    assert list_entry_names(tmp_path) == ["out"]


def test_a_dask_cluster_survives_a_worker_killed_midway(cohort, tmp_path):
    from distributed import Client, LocalCluster

    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        worker_process_id, task_counts_at_kill = next(iter(client.run(os.getpid).values())), []

        def kill_worker():
            wait_until(lambda: cluster.scheduler.n_tasks >= 20)
            os.kill(worker_process_id, signal.SIGKILL)
            task_counts_at_kill.append(cluster.scheduler.n_tasks)

        thread = threading.Thread(target=kill_worker)
        thread.start()
        flags = ["--scheduler", cluster.scheduler_address, "-o", tmp_path / "out"]
        assert run_command("group", cohort / "images", *flags) == 0
        thread.join()
        assert task_counts_at_kill[0] < cluster.scheduler.n_tasks
    assert_expected_template(cohort, tmp_path / "out")


@pytest.mark.parametrize(("command", "transform_name"), [("rigid", "transform.tfm"), ("elastic", "transform.h5")])
def test_a_list_of_pairs_gives_one_table_and_a_directory_for_each_pair(tmp_path, command, transform_name):
    images = {
        "fixed": simulate_head(2),
        "moved": simulate_head(2, True),
        "noise": simulate_head(2, noise=50),
        "blank": simulate_head(2) * 0,
    }
    for name, image in images.items():
        sitk.WriteImage(image, tmp_path / f"{name}.nrrd")
    lines = ["Name;Fixed;Moving", "=<b>1;fixed.nrrd;moved.nrrd", "2;fixed.nrrd;noise.nrrd", "3;fixed.nrrd;blank.nrrd"]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    output_directory = tmp_path / "out"
    assert run_command(command, tmp_path / "pairs.csv", "-o", output_directory) == 3
    moved_row, noise_row, blank_row = rows = read_csv_rows(output_directory / "pairs.csv")
    assert [row["verdict"] for row in rows] == ["ok", "failed", "failed"]
    assert moved_row["name"] == "'=<b>1"
    assert "constant" in blank_row["reasons"]
    report = (output_directory / "report.html").read_text("utf-8")
    assert f'<a href="{moved_row["folder"]}/report.html">=&lt;b&gt;1</a>' in report
    transform = sitk.ReadTransform(output_directory / moved_row["folder"] / transform_name)
    np.testing.assert_allclose(extract_matrix(transform)[:2, 2], TRUE_POSES[2][:2, 2], atol=0.5)
    max_radius = 0.2 if command == "rigid" else 4.0
    assert float(moved_row["error_radius_mm"]) < max_radius < float(noise_row["error_radius_mm"])
