"""A mosaic of four ultrasound views from random starts: its error beside a chain of pairs, and its intervals.

Usage: group_mosaic [START_COUNT [LAYOUT]], or group_mosaic plot.
"""

import itertools
import sys
from collections import Counter

import numpy as np

import regsure
from regsure.api.group_inputs import MemberInput
from regsure.core.progress import Progress
from regsure.core.task_runner import TaskRunner
from regsure.group.image_summary import summarise_images
from regsure.group.pose_optimiser import GroupPoseOptimiser
from regsure.group.pyramid_store import PyramidStore
from regsure.linear.image_pair import LinearConfig
from regsure.transforms.lie_group import compute_mean_frame
from regsure.transforms.matrices import build_linear_transform, extract_matrix

from .common import FIGURES, print_table, time_call
from .group_cases import compute_mosaic_error, simulate_ultrasound_views

ITERATION_COUNT = 25


def register_chain(views):
    matrices = [np.eye(4)]
    for pair in itertools.pairwise(views):
        matrices.append(extract_matrix(regsure.register_rigid(*pair).transform) @ matrices[-1])
    return matrices


def main(start_count="100", layout="square"):
    errors, seconds, parameter_errors, half_widths, verdicts = [], [], [], [], Counter()
    for seed in range(int(start_count)):
        views, true_matrices = simulate_ultrasound_views(seed, layout)
        result, group_seconds = time_call(regsure.register_group, views, "rigid")
        chain, chain_seconds = time_call(register_chain, views)
        group_matrices = [extract_matrix(transform) for transform in result.transforms]
        errors.append([compute_mosaic_error(matrices, true_matrices, views) for matrices in (group_matrices, chain)])
        seconds.append([group_seconds, chain_seconds])
        verdicts.update(map(str, result.verdicts))
        for pose, true_matrix in zip(result.poses, true_matrices @ compute_mean_frame(true_matrices), strict=True):
            expected = build_linear_transform(true_matrix, np.array(pose.transform.GetCenter()), rigid=True)
            parameter_errors.append(np.subtract(pose.transform.GetParameters(), expected.GetParameters()))
            half_widths.append(np.ptp(pose.intervals(), axis=1) / 2)
    columns = np.mean(errors, axis=0), np.median(errors, axis=0), np.max(errors, axis=0), np.mean(seconds, axis=0)
    rows = zip(["simultaneous", "chain of pairs"], *columns, strict=True)
    print_table([f"{start_count} starts, {layout}", "Mean error, voxels", "Median", "Worst", "Seconds"], rows)
    needed_half_widths = 1.96 * np.sqrt(np.mean(np.square(parameter_errors), axis=0))
    width_ratio = np.mean(np.median(half_widths, axis=0) / needed_half_widths)
    coverage = np.mean(np.abs(parameter_errors) <= half_widths)
    print(f"95% intervals cover {coverage:.1%}, at {width_ratio:.2f} times the needed width. {dict(verdicts)}")


def trace_convergence(views, true_matrices, method):
    """Return the error after each undamped step from the headers' poses, at the second coarsest level."""
    members = [MemberInput(str(index), view) for index, view in enumerate(views)]
    pyramids = PyramidStore(summarise_images(members, TaskRunner(), Progress()), TaskRunner(), Progress())
    config = LinearConfig("rigid", "esm" if method == "ESM" else "gauss-newton")
    optimiser = GroupPoseOptimiser(pyramids, range(len(views)), config)
    poses, errors = np.array([np.eye(4)] * len(views)), []
    for _ in range(ITERATION_COUNT + 1):
        errors.append(compute_mosaic_error(poses, true_matrices, views))
        problem = optimiser.build_problem(pyramids.coarsest_index - 1, poses, "ncc")
        score, hessian = problem.compute_score(problem.initial_state), problem.compute_hessian(problem.initial_state)
        if method == "steepest descent":  # With the step length that is optimal for the same quadratic model.
            step = score * (score @ score) / (score @ hessian @ score)
        else:
            step = np.linalg.solve(hessian, score)
        poses = problem.apply_step(problem.initial_state, -step).poses
    return errors


def plot_convergence():
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.2), layout="constrained")
    cases, rows = [simulate_ultrasound_views(seed) for seed in range(8)], []
    for method in ("ESM", "Gauss-Newton", "steepest descent"):
        errors = np.median([trace_convergence(*case, method) for case in cases], axis=0)
        axes.semilogy(errors, ".-", label=method)
        rows.append([method, *errors[::5]])
    axes.set(xlabel="Steps", ylabel="Median error, voxels")
    axes.legend()
    figure.savefig(FIGURES / "group-convergence.png", dpi=90)
    print_table(["Error by iteration", *range(0, ITERATION_COUNT + 1, 5)], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["plot"]:
        plot_convergence()
    else:
        main(*sys.argv[1:])
