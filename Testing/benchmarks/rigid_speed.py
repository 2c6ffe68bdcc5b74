"""The time and the target registration error of a rigid pair, beside elastix and greedy."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import print_table, time_call
from benchmarks.peers import register_with_elastix, register_with_greedy
from benchmarks.rigid_cases import compute_target_errors, make_brain_pair, make_hippocampus_pair

CASES = {"brains": (make_brain_pair, (8, 9, 10)), "hippocampus": (make_hippocampus_pair, range(120, 129))}
# The child process reads its own peak memory, because rusage would include that of this process.
COMMAND = (
    "import sys; from regsure.cli import main; main(sys.argv[1:]);"
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)


def register_with_regsure(fixed, moving):
    result, seconds = time_call(regsure.register_rigid, fixed, moving)
    return result.transform, seconds


def measure_command(fixed, moving, *options):
    """Return the command line, its seconds and its peak megabytes."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / name for name in ("fixed.nii.gz", "moving.nii.gz")]
        for image, path in zip((fixed, moving), paths, strict=True):
            sitk.WriteImage(image, path, True, 1)
        command = [sys.executable, "-c", COMMAND, "rigid", *paths, "-o", Path(directory) / "out", *options]
        process, seconds = time_call(subprocess.run, command, check=True, capture_output=True, text=True)
    return [" ".join(["regsure rigid", *options]), seconds, round(int(process.stdout.split()[-1]) / 1e3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES, nargs="?", default="brains")
    make_pair, subjects = CASES[parser.parse_args().case]
    methods = {
        "RegSure, with intervals": register_with_regsure,
        "elastix": register_with_elastix,
        "greedy": register_with_greedy,
    }
    runs = {name: [] for name in methods}
    for subject in subjects:
        fixed, moving, pose, points = make_pair(subject)
        for name, register in methods.items():
            transform, seconds = register(fixed, moving)
            runs[name].append((seconds, compute_target_errors(transform, pose, points).mean()))
    medians = {name: np.median(measurements, axis=0) for name, measurements in runs.items()}
    regsure_seconds = next(iter(medians.values()))[0]
    rows = [[name, seconds, seconds / regsure_seconds, error] for name, (seconds, error) in medians.items()]
    print_table(["Method", "Seconds", "Relative time", "TRE, mm"], rows)
    rows = [measure_command(fixed, moving), measure_command(fixed, moving, "--transform-only")]
    print_table(["Whole process", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
