"""How well the verdict separates right from wrong rigid results, over varied pairs with a known truth.

A result is right if its mean error is under one voxel and its 95% radius covers at least 80% of the points. It is
misaligned if its mean error is over three voxels or no true transform exists, and undercovered if it is not misaligned
but its radius covers less.
"""

import argparse
from collections import Counter

import numpy as np

import regsure
from benchmarks.common import print_table
from benchmarks.rigid_verdict_cases import SPLITS, make_case
from regsure.transforms.matrices import build_linear_transform, map_points

OUTCOMES = ("right", "inexact", "undercovered", "misaligned")
VERDICTS = ("ok", "check", "failed")


def score_case(case):
    """Return the result, its outcome, and the error and the 95% radius at each point in voxels."""
    initial = None if case.initial_matrix is None else build_linear_transform(case.initial_matrix)
    result = regsure.register_rigid(case.fixed, case.moving, initial=initial)
    voxel_size = min(case.fixed.GetSpacing())
    radii = result.error_radius(case.points.T) / voxel_size
    errors = np.full_like(radii, np.inf)
    if case.true_points is not None:
        errors = np.linalg.norm(map_points(result.transform, case.points) - case.true_points, axis=0) / voxel_size
    if errors.mean() > 3:
        outcome = "misaligned"
    elif np.mean(errors <= radii) < 0.8:
        outcome = "undercovered"
    else:
        outcome = "right" if errors.mean() < 1 else "inexact"
    return result, outcome, errors, radii


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SPLITS, default="scoring")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--verbose", action="store_true", help="print every run")
    arguments = parser.parse_args()
    counts, runs_by_kind = Counter(), {}
    for index in range(arguments.runs):
        case = make_case(arguments.split, index)
        result, outcome, errors, radii = score_case(case)
        counts[outcome, result.verdict] += 1
        runs_by_kind.setdefault(case.kind, []).append((result, errors, radii))
        if arguments.verbose:
            codes = " ".join(finding.code for finding in result.findings)
            print(
                f"{case.kind}, {case.organ}, run {index}: {outcome}, {result.verdict}, error {errors.mean():.3f}, "
                f"radius {radii.mean():.3f}, {codes}",
                flush=True,
            )
    print_table(
        ["Outcome", *VERDICTS], [[outcome, *(counts[outcome, verdict] for verdict in VERDICTS)] for outcome in OUTCOMES]
    )
    rows = []
    for kind, runs in sorted(runs_by_kind.items()):
        results, errors, radii = zip(*runs, strict=True)
        coverage = 100 * np.mean(np.array(errors) <= np.array(radii))
        width = np.median(np.mean(radii, axis=1) / np.percentile(np.minimum(errors, 1e9), 95, axis=1))
        codes = Counter(finding.code.value for result in results for finding in result.findings)
        common_codes = ", ".join(f"{code} {count}" for code, count in codes.most_common(3))
        rows.append([kind, len(runs), sum(result.verdict == "ok" for result in results), coverage, width, common_codes])
    print_table(["Kind", "Runs", "ok", "Coverage, %", "Median width", "Findings"], rows)


if __name__ == "__main__":
    main()
