"""How often the intervals contain the truth, and how wide they are, on simulated pairs."""

import argparse

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, stats

import regsure
from benchmarks.common import FIGURES, print_table
from benchmarks.rigid_cases import compute_target_errors
from benchmarks.simulated_scans import (
    ANATOMY_COUNTS,
    POSE_COUNTS,
    MrProtocol,
    PetProtocol,
    get_true_pose,
    simulate_scan,
)
from regsure.metrics.similarity import METRICS, PRIOR_METRICS
from regsure.phantoms.scanners import FILTERS
from regsure.transforms.matrices import build_linear_transform

LEVELS = (0.9, 0.95, 0.99)
THESIS_VOXEL_COUNT = 768
DEFAULT_PAIR_COUNTS = {"thesis": 400, "ratios": 400, "mr": 200, "metrics": 200, "3d": 200}
COLUMNS = [
    "Condition",
    "90%",
    "95%",
    "99%",
    "Worst 95%",
    "Width",
    "Widest",
    "Joint",
    "Radius",
    "Its width",
    "RMS mm",
    "ok",
]


def list_conditions(study):
    """Return the name, the dimension, the fixed and the moving protocol, and the options of each row."""
    if study == "thesis":
        protocols = [PetProtocol(counts, window) for counts in (5e5, 1e6, 2e6) for window in FILTERS]
        return [(f"{protocol.counts:.0e}, {protocol.window}", 2, protocol, protocol, {}) for protocol in protocols]
    if study == "ratios":
        return [
            (f"{ratio}:1, {counts:.0e}", 2, PetProtocol(counts), PetProtocol(counts, "hann", ratio), {})
            for ratio in (2, 3)
            for counts in (5e5, 2e6)
        ]
    if study == "3d":
        t1, t2, pet = MrProtocol("T1", 1), MrProtocol("T2", 1), PetProtocol()
        return [("PET, PET", 3, pet, pet, {}), ("T1, T2", 3, t1, t2, {}), ("T1, PET", 3, t1, pet, {})]
    protocols = MrProtocol("T1"), MrProtocol("T2")
    if study == "mr":
        return [("T1, T2", 2, *protocols, {}), ("T1, T2, debias=False", 2, *protocols, {"debias": False})]
    rng = np.random.default_rng(1)
    prior = regsure.learn_prior(
        [[simulate_scan(protocol, 2, anatomy, None, rng) for protocol in protocols] for anatomy in (8, 9)]
    )
    return [
        (metric, 2, *protocols, {"metric": metric, "prior": prior if metric in PRIOR_METRICS else None})
        for metric in METRICS
        if metric not in ("ssd", "ncc")
    ]


def compute_regression_half_widths(fixed, moving, result):
    """Compute 95% half-widths by ordinary regression over the head: for independent voxels, and as in the thesis."""
    fixed_values = sitk.GetArrayFromImage(fixed).astype(float)
    warped_values = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, result.transform, sitk.sitkBSpline))
    is_head = ndimage.binary_fill_holes(ndimage.gaussian_filter(fixed_values, 2) > 0.15 * fixed_values.max())
    x, y = result.fixed_grid.compute_voxel_centres().reshape(2, *fixed_values.shape)
    gradient_y, gradient_x = np.gradient(fixed_values, *result.fixed_grid.spacing)
    jacobian = np.array([x * gradient_y - y * gradient_x, gradient_x, gradient_y])[:, is_head]
    scale = ((fixed_values - warped_values)[is_head] ** 2).sum() * np.diag(np.linalg.inv(jacobian @ jacobian.T))
    voxel_counts = is_head.sum(), THESIS_VOXEL_COUNT
    return [stats.t.ppf(0.975, count - 3) * np.sqrt(scale / (count - 3)) for count in voxel_counts]


def run_trials(condition_index, dimension, protocols, options, pair_count, with_regression):
    points = np.random.default_rng(0).uniform(-50, 50, (dimension, 40))
    trials = []
    for trial_index in range(pair_count):
        rng = np.random.default_rng([condition_index, trial_index])
        repeat_index, anatomy = divmod(trial_index, ANATOMY_COUNTS[dimension])
        pose_index = repeat_index % POSE_COUNTS[dimension]
        fixed = simulate_scan(protocols[0], dimension, anatomy, None, rng)
        moving = simulate_scan(protocols[1], dimension, anatomy, pose_index, rng)
        result = regsure.register_rigid(fixed, moving, **options)
        matrix = get_true_pose(dimension, anatomy, pose_index)
        truth = build_linear_transform(matrix, np.array(result.transform.GetCenter()), rigid=True)
        trials.append(
            {
                "parameter_errors": np.subtract(result.transform.GetParameters(), truth.GetParameters()),
                "half_widths": [np.ptp(result.intervals(level), axis=1) / 2 for level in LEVELS],
                "is_in_region": result.contains(truth),
                "point_errors": compute_target_errors(result.transform, matrix, points),
                "radii": result.error_radius(points.T),
                "is_ok": result.verdict == "ok",
                "regression": compute_regression_half_widths(fixed, moving, result) if with_regression else [],
            }
        )
    return {key: np.array([trial[key] for trial in trials]) for key in trials[0]}


def summarise_trials(trials):
    """Return the cells of ``COLUMNS`` after the first.

    An interval's width is its mean 95% half-width over 1.96 RMS errors. The radius's width is its mean over the 95th
    percentile of the errors.
    """
    absolute_errors, point_errors = np.abs(trials["parameter_errors"])[:, None], trials["point_errors"]
    coverage = 100 * (absolute_errors <= trials["half_widths"]).mean(axis=0)
    widths = trials["half_widths"][:, 1].mean(axis=0) / (1.96 * np.sqrt((trials["parameter_errors"] ** 2).mean(axis=0)))
    cells = [
        *coverage.mean(axis=1),
        coverage[1].min(),
        widths.mean(),
        widths.max(),
        100 * trials["is_in_region"].mean(),
        100 * (point_errors <= trials["radii"]).mean(),
        trials["radii"].mean() / np.percentile(point_errors, 95),
        np.sqrt((point_errors**2).mean()),
        100 * trials["is_ok"].mean(),
    ]
    if trials["regression"].size:
        cells += list(100 * (absolute_errors <= trials["regression"]).mean(axis=(0, 2)))
    return cells


def plot_coverage(rows):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.8), layout="constrained")
    axes.axhspan(92, 98, color="0.9")
    for column, label in ((2, "RegSure"), (-1, f"Thesis, n = {THESIS_VOXEL_COUNT}"), (-2, "Independent voxels")):
        axes.plot([row[0] for row in rows], [row[column] for row in rows], "o", label=label)
    axes.set(ylabel="Coverage of 95% intervals, %", ylim=(25, 101))
    axes.tick_params("x", labelrotation=90)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(FIGURES / "rigid-coverage.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=DEFAULT_PAIR_COUNTS)
    parser.add_argument("--pairs", type=int, help=f"for each condition; by default {DEFAULT_PAIR_COUNTS}")
    arguments = parser.parse_args()
    is_thesis, pair_count = arguments.study == "thesis", arguments.pairs or DEFAULT_PAIR_COUNTS[arguments.study]
    rows = []
    for index, (name, dimension, *protocols, options) in enumerate(list_conditions(arguments.study)):
        rows.append([name, *summarise_trials(run_trials(index, dimension, protocols, options, pair_count, is_thesis))])
    print_table([*COLUMNS, "Independent", "Thesis"] if is_thesis else COLUMNS, rows)
    if is_thesis:
        plot_coverage(rows)


if __name__ == "__main__":
    main()
