"""Coverage of the parameter intervals on real images that are moved by known amounts and given independent noise."""

import argparse

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import regsure
from benchmarks.common import get_data_directory, print_table
from regsure.images.grid import Grid
from regsure.transforms.lie_group import apply_increment, build_twist_basis
from regsure.transforms.matrices import build_linear_transform

CONDITIONS = (("white", "rigid"), ("correlated", "rigid"), ("speckle", "rigid"), ("white", "affine"))


def add_noise(values, kind, rng):
    if kind == "speckle":
        return (values.clip(0) + 0.05) * rng.gamma(8, 1 / 8, values.shape)
    if kind == "white":
        return values + rng.normal(0, 0.08, values.shape)
    noise = ndimage.gaussian_filter(rng.normal(size=values.shape), 1.5)
    return values + 0.05 * noise / noise.std()


def read_images():
    patient = get_data_directory("pet-ct-mr") / "STS_001"
    yield "Thigh CT slice", sitk.ReadImage(patient / "CT_image.nii.gz")[:, :, 30]
    yield "Thigh MR slice", sitk.ReadImage(patient / "MR_T1_image.nii.gz")[:, :, 30]
    yield "Hippocampus, 3D", sitk.ReadImage(min((get_data_directory("hippocampus") / "images").iterdir()))


def measure_coverage(image, noise_kind, model, pair_count):
    """Return the coverage of the 95% intervals in percent, their relative width, and the percentage called ok."""
    image = sitk.RescaleIntensity(sitk.SmoothingRecursiveGaussian(sitk.Cast(image, sitk.sitkFloat32), 0.6), 0, 1)
    grid = Grid.from_image(image)
    inner_grid = grid.crop([slice(3, -3)] * grid.dimension)  # The margin keeps empty corners out of view.
    reference = inner_grid.create_image(np.zeros(inner_grid.shape))
    register = regsure.register_rigid if model == "rigid" else regsure.register_affine
    basis, errors, half_widths, is_ok = build_twist_basis(model, grid.compute_corners()), [], [], []
    for seed in range(pair_count):
        rng = np.random.default_rng(seed)
        poses = [
            apply_increment(np.eye(grid.dimension + 1), basis, rng.uniform(-0.7, 0.7, len(basis))) for _ in range(2)
        ]
        views = [
            regsure.apply_to_image(build_linear_transform(pose), image, reference, interpolation="cubic")
            for pose in poses
        ]
        result = register(
            *(inner_grid.create_image(add_noise(sitk.GetArrayFromImage(view), noise_kind, rng)) for view in views)
        )
        truth = build_linear_transform(np.linalg.solve(poses[1], poses[0]), inner_grid.centre, rigid=model == "rigid")
        errors.append(np.subtract(result.transform.GetParameters(), truth.GetParameters()))
        half_widths.append(np.ptp(result.intervals(), axis=1) / 2)
        is_ok.append(result.verdict == "ok")
    widths = np.mean(half_widths, axis=0) / (1.96 * np.sqrt(np.mean(np.square(errors), axis=0)))
    return [100 * np.mean(np.abs(errors) <= half_widths), widths.mean(), 100 * np.mean(is_ok)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    pair_count = parser.parse_args().pairs
    rows = [
        [name, noise_kind, model, *measure_coverage(image, noise_kind, model, pair_count)]
        for name, image in read_images()
        for noise_kind, model in CONDITIONS
    ]
    print_table(["Image", "Noise", "Model", "95%", "Width", "ok"], rows)


if __name__ == "__main__":
    main()
