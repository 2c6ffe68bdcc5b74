"""Runs the command in the test's process, and reads the files that it wrote."""

import csv
from pathlib import Path

import SimpleITK as sitk

from regsure.cli import main

STORED_DIRECTORY = Path(__file__).parent / "stored"


def run_command(*arguments):
    """Run ``regsure`` with ``arguments`` of any type, and return its exit status."""
    return main([str(argument) for argument in arguments])


def read_voxels(source):
    """Return the array of an image or of an image file."""
    return sitk.GetArrayFromImage(source if isinstance(source, sitk.Image) else sitk.ReadImage(source))


def read_csv_rows(path):
    """Return each row of a table as text by column name."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def read_result_files(directory):
    """Return each file's content by its relative path. An HDF5 file holds a time stamp, so only its name counts."""
    return {
        path.relative_to(directory).as_posix(): None if path.suffix == ".h5" else path.read_bytes()
        for path in directory.rglob("*.*")
    }
