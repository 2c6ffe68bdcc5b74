"""Real scans, which have no ground truth: cycle consistency, and repeatability after a known change of header."""

import argparse
import itertools

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import get_data_directory, print_table
from benchmarks.rigid_cases import compute_target_errors, draw_pose, move_header
from regsure.confidence.quantiles import compute_error_radii
from regsure.files.stored_image import split_frames
from regsure.images.grid import Grid
from regsure.transforms.matrices import extract_matrix, map_points


def select_bright_points(image, point_count=200):
    values = sitk.GetArrayViewFromImage(image)
    indices = np.array(np.nonzero(values > values.mean()), float)
    return Grid.from_image(image).compute_points(indices[:, :: indices.shape[1] // point_count])


def measure_cycles(cycle_count):
    """Compose the three registrations between three fMRI volumes, which should give the identity."""
    frames = split_frames(sitk.ReadImage(get_data_directory("fmri-repeats") / "bold_first60.nii.gz"))
    points, rng = select_bright_points(frames[0]), np.random.default_rng(0)
    errors, radii, is_ok = [], [], []
    for _ in range(cycle_count):
        indices = rng.choice(len(frames), 3, replace=False)
        results = [
            regsure.register_rigid(frames[start], frames[stop])
            for start, stop in itertools.pairwise([*indices, indices[0]])
        ]
        mapped_points, covariance = points, 0
        for result in results:
            covariance = covariance + result.point_covariance(mapped_points.T)
            mapped_points = map_points(result.transform, mapped_points)
            is_ok.append(result.verdict == "ok")
        errors.append(np.linalg.norm(mapped_points - points, axis=0))
        radii.append(compute_error_radii(covariance, min(result.degrees_of_freedom for result in results), 0.95))
    row = [
        cycle_count,
        100 * np.mean(np.less_equal(errors, radii)),
        np.mean(errors),
        np.mean(radii),
        100 * np.mean(is_ok),
    ]
    print_table(["Cycles", "Coverage, %", "Mean error, mm", "Mean 95% radius, mm", "ok, %"], [row])


def read_real_pairs():
    for patient in sorted(get_data_directory("pet-ct-mr").iterdir()):
        for modality in ("MR_T1", "PET"):
            images = (sitk.ReadImage(patient / f"{name}_image.nii.gz") for name in ("CT", modality))
            yield f"{patient.name} CT, {modality}", *images
    yield (
        "Body CT, PET",
        *(sitk.ReadImage(get_data_directory("pet-ct-body") / f"{name}.nii.gz") for name in ("ct", "pet")),
    )
    for paths in itertools.combinations(sorted(get_data_directory("epi-oblique").iterdir()), 2):
        name = "EPI " + ", ".join(path.name.split("_")[0] for path in paths)
        yield name, *(split_frames(sitk.ReadImage(path))[0] for path in paths)


def measure_repeatability(repeat_count):
    """Register each pair as it is, and again after moving one header by up to 15° and 15 mm."""
    rows, rng = [], np.random.default_rng(0)
    for name, fixed, moving in read_real_pairs():
        baseline, points = regsure.register_rigid(fixed, moving), select_bright_points(fixed)
        differences, verdicts = [], []
        for _ in range(repeat_count):
            header_pose = draw_pose(rng, Grid.from_image(moving).centre, 15, 15)
            result = regsure.register_rigid(fixed, move_header(moving, header_pose))
            expected = header_pose @ extract_matrix(baseline.transform)
            differences.append(compute_target_errors(result.transform, expected, points).mean())
            verdicts.append(result.verdict)
        displacement = compute_target_errors(baseline.transform, np.eye(4), points).mean()
        rows.append(
            [name, baseline.verdict, displacement, baseline.typical_radius(), max(differences), ", ".join(verdicts)]
        )
    print_table(
        ["Pair", "Verdict", "From the headers, mm", "Radius, mm", "Largest difference, mm", "Verdicts of repeats"], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    measure_cycles(arguments.cycles)
    measure_repeatability(arguments.repeats)


if __name__ == "__main__":
    main()
