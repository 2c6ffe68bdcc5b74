"""Every feature through the library, the command and the scene, at three sizes. Each runs in a new process.

Usage: interfaces [FEATURE ...] [SIZE ...] [--keep DIRECTORY], where DIRECTORY keeps the generated inputs between runs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import SimpleITK as sitk

import regsure
from benchmarks.common import print_table, run_in_new_process, time_call
from benchmarks.interface_cases import FEATURES, SIZES, write_rotation
from regsure.files.file_writer import write_file
from regsure.files.image_files import read_raw_image
from regsure.files.stored_image import split_frames

REPEAT_BUDGET_SECONDS = 3


def time_library(name, paths):
    """Return the seconds of the call and of reading its inputs. Imports are done before the clock starts."""
    for public_name in regsure.__all__:
        getattr(regsure, public_name)
    images, reading = time_call(lambda: [read_raw_image(path, "input") for path in paths])
    return time_call(FEATURES[name].library, images)[1], reading


def time_command(arguments, output_directory):
    """Return the seconds and the peak megabytes of the whole process."""

    def run_command():
        command = [sys.executable, "-m", "regsure", *arguments, "-o", output_directory]
        return os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)

    shutil.rmtree(output_directory, ignore_errors=True)
    (_, status, usage), seconds = time_call(run_command)
    assert os.waitstatus_to_exitcode(status) in (0, 3), arguments
    return seconds, round(usage.ru_maxrss / 1e3)


def time_writing(output_directory):
    """Return the seconds of writing the command's images and transforms again, from memory."""
    total = 0.0
    for path in [path for path in output_directory.rglob("*") if path.suffix in (".gz", ".h5", ".tfm")]:
        content = sitk.ReadImage(path) if path.suffix == ".gz" else sitk.ReadTransform(path)
        total += time_call(write_file, path.with_name(f"again-{path.name}"), content)[1]
    return total


def time_scene(name, paths, cache):
    """Return the seconds from input nodes to result nodes."""
    import slicer
    import vtk

    import regsure.scene.group_logic
    import regsure.scene.motion_logic
    import regsure.scene.overlap_logic  # noqa: F401
    from regsure.scene.nodes import add_node, set_image
    from slicer_scene import start_scene

    def create_node(image):
        if image.GetDimension() == 3:
            kind = "LabelMap" if name.startswith("overlap") else "Scalar"
            return set_image(add_node(slicer.mrmlScene, f"vtkMRML{kind}VolumeNode", "input"), image)
        sequence = add_node(slicer.mrmlScene, "vtkMRMLSequenceNode", "input")
        for index, frame in enumerate(split_frames(image)):
            sequence.SetDataNodeAtValue(set_image(slicer.vtkMRMLScalarVolumeNode(), frame), str(index))
        return sequence

    vtk.vtkLogger.SetStderrVerbosity(vtk.vtkLogger.VERBOSITY_OFF)  # slicer-core logs that it has no colour files.
    _logic = start_scene(cache)
    return time_call(FEATURES[name].scene, [create_node(sitk.ReadImage(path)) for path in paths])[1]


def run_fastest(function, *arguments):
    """Return the figures of the fastest of up to three runs. The first figure of a run is its time in seconds."""
    runs = [time_call(function, *arguments)]
    while len(runs) < 3 and sum(seconds for _, seconds in runs) < REPEAT_BUDGET_SECONDS:
        runs.append(time_call(function, *arguments))
    return min(figures for figures, _ in runs)


def measure_feature(name, size, directory):
    feature, output_directory = FEATURES[name], directory / "out"
    paths = run_in_new_process(feature.inputs, size, directory)[0]
    (library, reading), _ = run_fastest(run_in_new_process, time_library, name, paths)
    command, peak = run_fastest(time_command, feature.command(paths, write_rotation(directory)), output_directory)
    writing = run_in_new_process(time_writing, output_directory)[0]
    scene = run_in_new_process(time_scene, name, paths, directory)[0] if feature.scene else ""
    return [name, size, library, reading, writing, command, peak, scene]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    names, sizes = (
        [choice for choice in choices if choice in options.only] or choices for choices in (FEATURES, SIZES)
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = (
            measure_feature(name, size, options.keep or Path(temporary_directory)) for name in names for size in sizes
        )
        columns = ["Feature", "Size", "Library", "Reading", "Writing", "Command", "Peak MB", "Scene"]
        print_table(columns, rows)


if __name__ == "__main__":
    main()
