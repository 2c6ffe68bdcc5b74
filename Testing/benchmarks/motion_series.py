"""The deformable model of ``correct_motion`` beside its peers.

Usage: motion_series CASE [PEER ...], where CASE is a key of SERIES or of STUDIES, and PEER a key of METHODS.
"""

import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.confidence.calibration import SIGNAL_WEIGHTS, predict_radii
from regsure.images.grid import Grid
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.series.elastic_model import JOINT_SIGNAL_WEIGHTS
from regsure.transforms.matrices import map_points

from .common import FIGURES, get_data_directory, print_table, time_call
from .elastic_pairs import compute_folded_fraction, compute_round_trip_error
from .elastic_peers import register_to_one_frame, run_ants, run_elastix_groupwise, run_greedy
from .error_calibration import Trial, fit_weights, print_coverage
from .group_cases import simulate_warped_group
from .motion_cases import (
    compute_body_mask,
    compute_lesion_volume_change,
    compute_t1_residual,
    read_molli_slices,
    simulate_abdomen_series,
)
from .peer_groups import list_subjects

CALIBRATION_SEEDS, SCORING_SEED = (1, 3), 22
SERIES = {
    "heart": partial(simulate_perfusion_series, "heart", size=256, seed=11),
    "kidney": partial(simulate_perfusion_series, "kidney", size=256, seed=12),
    "abdomen": partial(simulate_abdomen_series, seed=13),
    "heart-3d": partial(simulate_perfusion_series, "heart", 3, size=96, frames=20, seed=14),
    "kidney-3d": partial(simulate_perfusion_series, "kidney", 3, size=96, frames=20, seed=15),
}


def run_regsure(frames):
    result, seconds = time_call(regsure.correct_motion, frames)
    return result.transforms, seconds


# Each returns the transforms and the seconds. Pairwise peers register to the last frame, which has fully enhanced.
METHODS = {
    "none": lambda frames: ([sitk.AffineTransform(frames[0].GetDimension())] * len(frames), 0.0),
    "regsure": run_regsure,
    "greedy": lambda frames: register_to_one_frame(run_greedy, frames, len(frames) - 1),
    "ants": lambda frames: register_to_one_frame(run_ants, frames, len(frames) - 1),
    "elastix-groupwise": run_elastix_groupwise,
}


def score_known_motion(case, method_names):
    rows = []
    for breathing in (8.0, 0.0):
        series = SERIES[case](breathing=breathing)
        for name in method_names:
            transforms, seconds = METHODS[name](series.frames)
            folded_percent = 100 * np.mean(
                [compute_folded_fraction(transform, series.frames[0]) for transform in transforms]
            )
            scores = series.compute_residual_motion(transforms), compute_lesion_volume_change(series, transforms)
            rows.append([case, breathing, name, *scores, folded_percent, seconds])
    print_table(
        ["Series", "Breathing", "Method", "Residual motion, mm", "Lesion volume, %", "Folded, %", "Seconds"], rows
    )


def score_molli(method_names):
    slices, times = read_molli_slices()
    rows = []
    for name in method_names:
        residuals, folded_fractions, total_seconds = [], [], 0.0
        for frames in slices:
            transforms, seconds = METHODS[name](frames)
            corrected = [sitk.Resample(frame, transform) for frame, transform in zip(frames, transforms, strict=True)]
            residuals.append(f"{compute_t1_residual(corrected, times, compute_body_mask(frames)):.2f}")
            folded_fractions += [compute_folded_fraction(transform, frames[0]) for transform in transforms]
            total_seconds += seconds
        rows.append([name, *residuals, 100 * np.mean(folded_fractions), total_seconds])
    print_table(["Method", "Slice 1 residual, %", "Slice 2 residual, %", "Folded, %", "Seconds"], rows)
    result = regsure.correct_motion(slices[0])
    errors = [
        compute_round_trip_error(*pair, slices[0][-1]) for pair in zip(result.transforms, result.inverses, strict=True)
    ]
    print(f"Inverse consistency: {np.mean(errors):.3f} voxels.")


def score_prostate(method_names, frame_stride=3):
    """Correct every third frame of a real series, as it is and under a known displacement.

    The error is the difference between the two results, which isolates the known displacement from any real motion.
    """
    image = sitk.ReadImage(get_data_directory("prostate-dce") / "1.nii.gz", sitk.sitkFloat32)
    frames = [image[..., index] for index in range(0, image.GetSize()[3], frame_stride)]
    grid = Grid.from_image(frames[0])
    offsets = grid.compute_voxel_centres().T - grid.centre
    envelope = np.exp(-(offsets**2).sum(axis=1) / (2 * 50**2)).reshape(*grid.shape, 1)
    displacement = 4 * envelope * (grid.axes[:, 1] + 0.3 * grid.axes[:, 2])  # In mm, within the slices.
    amplitudes = np.sin(1.3 * (len(frames) - 1 - np.arange(len(frames))))
    warps = [sitk.DisplacementFieldTransform(grid.create_image(scale * displacement)) for scale in amplitudes]
    warped = [sitk.Resample(frame, warp, sitk.sitkBSpline) for frame, warp in zip(frames, warps, strict=True)]
    points = (offsets[(np.abs(offsets @ grid.axes) < [15, 30, 30]).all(axis=1)][::20] + grid.centre).T
    rows = []
    for name in method_names:
        start = time.process_time()
        transforms, seconds = METHODS[name](frames)
        cpu_seconds = time.process_time() - start
        warped_transforms, _ = METHODS[name](warped)
        positions = np.array([map_points(transform, points) for transform in transforms])
        recovered = [
            map_points(warp, map_points(transform, points))
            for warp, transform in zip(warps, warped_transforms, strict=True)
        ]
        motions = (positions, recovered - positions)
        rows.append(
            [
                name,
                *(np.linalg.norm(motion - motion.mean(0), axis=1).mean() for motion in motions),
                seconds,
                cpu_seconds,
            ]
        )
    print_table(
        [f"{len(frames)} frames of prostate-dce", "Motion found, mm", "Error, mm", "Seconds", "CPU seconds"], rows
    )


def score_radii(result, points, map_to_rest):
    """Return the errors and the radii (frames, n) at ``points``. The mean over the frames defines the true match."""
    positions = np.array(
        [map_to_rest(index, map_points(transform, points)) for index, transform in enumerate(result.transforms)]
    )
    radii = np.array([estimate.error_radius(points.T) for estimate in result.estimates])
    return np.linalg.norm(positions - positions.mean(axis=0), axis=1), radii


def list_coverage_cases(seed, frame_counts=(3, 12)):
    """Yield breathing, and independent warps, which the temporal prior does not expect.

    Each case is a name, the frames, the scored points, and the map from a frame's points to their rest positions.
    """
    for name, simulate_series in SERIES.items():
        series = simulate_series(breathing=8.0, seed=seed)
        is_organ = sitk.GetArrayViewFromImage(series.organ).ravel() > 0
        points = Grid.from_image(series.organ).compute_voxel_centres()[:, is_organ][:, ::7]
        yield name, series.frames, points, series.compute_rest_positions
    image = sitk.ReadImage(list_subjects("brain-slices", 10)[0][seed % 10], sitk.sitkFloat32)
    points = Grid.from_image(image).compute_voxel_centres()[:, sitk.GetArrayViewFromImage(image).ravel() > 0][:, ::50]
    for frame_count in frame_counts:
        frames, warps = simulate_warped_group(image, 2.0, 0.05, np.random.default_rng(seed), frame_count)
        yield (
            f"{frame_count} independent warps",
            frames,
            points,
            lambda index, matches, warps=warps: map_points(warps[index], matches),
        )


def fit_signal_weights(_):
    """Print ``JOINT_SIGNAL_WEIGHTS``. A signal is the radius of a run in which it alone has a weight."""
    trials = []
    for seed in CALIBRATION_SEEDS:
        for name, frames, *truth in list_coverage_cases(seed, [12]):
            signals = {}
            for signal in SIGNAL_WEIGHTS:
                with mock.patch.dict(JOINT_SIGNAL_WEIGHTS, {signal: 1.0}, clear=True):
                    errors, radii = score_radii(regsure.correct_motion(frames), *truth)
                signals[signal] = radii.ravel()
            trials.append(Trial(name, name, "", 1.0, 0.0, errors.ravel(), radii.ravel(), signals))
    for names in (SIGNAL_WEIGHTS, [name for name in SIGNAL_WEIGHTS if name != "relaxation"]):
        weights = fit_weights(trials, dict.fromkeys(names, 0.01))
        print_table(["Signal", "Weight"], weights.items())
        print_coverage([replace(trial, radii=predict_radii(trial.signals, weights)) for trial in trials], "kind")


def measure_coverage(_):
    scores = {
        name: score_radii(regsure.correct_motion(frames), *truth)
        for name, frames, *truth in list_coverage_cases(SCORING_SEED)
    }
    rows = [
        [
            case,
            errors.mean(),
            100 * np.mean(errors <= radii),
            radii.mean() / np.percentile(errors, 95),
            np.percentile(errors / radii, 95),
        ]
        for case, (errors, radii) in scores.items()
    ]
    print_table(["Series", "Mean error, mm", "Coverage, %", "Width", "Factor for 95%"], rows)


def measure_memory(_):
    """Trace the peak of numpy, which is the working memory: ITK holds the frames and the output."""
    rows, series = [], simulate_perfusion_series("kidney", 3, size=160, frames=6)
    for frame_count in (12, 48):
        with tempfile.TemporaryDirectory() as directory:
            for index, frame in enumerate(series.frames):
                sitk.WriteImage(frame, f"{directory}/{index}.nii")
            tracemalloc.start()
            regsure.correct_motion([f"{directory}/{index % 6}.nii" for index in range(frame_count)])
            output_megabytes = frame_count * series.frames[0].GetNumberOfPixels() * 4 / 1e6
            rows.append([frame_count, output_megabytes, tracemalloc.get_traced_memory()[1] / 1e6])
            tracemalloc.stop()
    print_table(["Frames", "Output, MB", "Working memory, MB"], rows)


def plot_profiles(_):
    from matplotlib import pyplot

    series = SERIES["heart"]()
    result = regsure.correct_motion(series.frames)
    _, all_axes = pyplot.subplots(1, 5, figsize=(10, 2.3), layout="tight")
    for axes, index in zip(all_axes[:3], (2, 6, 11), strict=True):
        axes.imshow(sitk.GetArrayFromImage(series.frames[index]), "gray", vmax=800)
        axes.set_title(f"Frame {index}")
    for axes, stage, frames in zip(all_axes[3:], ("Before", "After"), (series.frames, result.frames), strict=True):
        profile = np.transpose([sitk.GetArrayFromImage(frame)[60:200, 143] for frame in frames])
        axes.imshow(profile, "gray", vmax=800, aspect="auto")
        axes.set_title(f"{stage}: a column in time", fontsize=10)
    for axes in all_axes:
        axes.axis("off")
    pyplot.savefig(FIGURES / "motion-profiles.png", dpi=70)


STUDIES = {
    "molli": score_molli,
    "prostate": score_prostate,
    "calibration": fit_signal_weights,
    "coverage": measure_coverage,
    "memory": measure_memory,
    "plot": plot_profiles,
}

if __name__ == "__main__":
    case_name, *peer_names = sys.argv[1:]
    STUDIES.get(case_name, partial(score_known_motion, case_name))(["none", "regsure", *peer_names])
