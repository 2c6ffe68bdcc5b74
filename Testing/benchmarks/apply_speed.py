"""The speed of applying a deformable result: in reverse on a 1 mm brain, and forward on a 512×512×600 CT."""

import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import regsure
from benchmarks.common import get_data_directory, print_table
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform


def measure_times(function):
    """Return the result, the wall seconds and the CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    return function(), time.perf_counter() - wall_start, time.process_time() - cpu_start


def describe_difference(actual, expected):
    difference = np.abs(sitk.GetArrayViewFromImage(actual) - sitk.GetArrayViewFromImage(expected))
    return f"mean {difference.mean():.2g}, over 1 in {np.mean(difference > 1):.2g} of the voxels"


def compare_reverse_direction():
    fixed, moving = (sitk.ReadImage(get_data_directory("brains") / "images" / f"{number}.nii.gz") for number in (1, 2))
    result = regsure.register_elastic(fixed, moving)
    with tempfile.TemporaryDirectory() as directory:
        path = regsure.write_transform(result.transform, Path(directory, "transform.h5"))
        actual, *times = measure_times(lambda: regsure.apply_to_image(path, fixed, moving, direction="fixed-to-moving"))
    expected, *baseline_times = measure_times(lambda: regsure.apply_to_image(result.inverse, fixed, moving))
    return "fixed-to-moving, against result.inverse", *times, *baseline_times, describe_difference(actual, expected)


def compare_large_ct():
    grid = Grid((600, 512, 512), np.diag([0.7, 0.7, 0.6, 1])[:, [2, 1, 0, 3]])
    ct = sitk.ReadImage(get_data_directory("pet-ct-body") / "ct.nii.gz", sitk.sitkInt16)
    size, origin, spacing, direction = grid.get_itk_geometry()
    ct.SetOrigin(origin)
    ct.SetDirection(direction)
    ct = sitk.Resample(ct, size, sitk.Transform(), sitk.sitkLinear, origin, spacing, direction, -1000)
    control_grid = grid.regrid((100, 86, 86), (2, 1, 1), 6)
    field = 60 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *control_grid.shape)), (0, 4, 4, 4))
    affine = sitk.AffineTransform((0.99, 0.05, 0, -0.05, 0.99, 0.03, 0, -0.03, 1), (3, -2, 5))
    transform = sitk.CompositeTransform([affine, build_field_transform(field, control_grid)])
    actual, *times = measure_times(lambda: regsure.apply_to_image(transform, ct, ct))
    expected, *baseline_times = measure_times(lambda: sitk.Resample(ct, transform, sitk.sitkLinear, -1000))
    return "large CT, against ITK", *times, *baseline_times, describe_difference(actual, expected)


if __name__ == "__main__":
    columns = ["Case", "Seconds", "CPU seconds", "Baseline seconds", "Baseline CPU seconds", "Intensity difference"]
    print_table(columns, (compare() for compare in (compare_reverse_direction, compare_large_ct)))
