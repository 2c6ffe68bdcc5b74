"""Evaluate the transforms of greedy, ANTs and elastix on known warps, as they are and spoiled.

Usage: evaluation_peers [PEER ...]

The cases are the smaller ones of the scoring split. A transform is spoiled by a smooth random field whose root mean
square length is 2 to 5 voxels.
"""

import sys

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import print_table
from benchmarks.elastic_peers import PAIRWISE_PEERS
from benchmarks.error_calibration import compute_auc, score_result, summarise_coverage
from benchmarks.error_cases import SPLITS, draw_random_field, list_cases
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform

KINDS = ("noise", "sliding")
MAX_VOXEL_COUNT = 80_000


def perturb_transform(transform, grid, rng):
    voxel_size, extent = (np.exp(np.log(lengths).mean()) for lengths in (grid.spacing, grid.spacing * grid.shape))
    vectors = rng.uniform(2, 5) * voxel_size * draw_random_field(grid, extent / 8, rng)
    spoiled = sitk.CompositeTransform([transform, build_field_transform(vectors, grid)])
    spoiled.FlattenTransform()
    return spoiled


def score_peer(name, cases):
    """Return a table row for the peer's own transforms and one for the spoiled ones."""
    rng, trials, typical_radii = np.random.default_rng(0), {"as made": [], "spoiled": []}, []
    for spec, case in cases:
        transform = PAIRWISE_PEERS[name](case.fixed, case.moving)[0]
        spoiled = perturb_transform(transform, Grid.from_image(case.fixed), rng)
        for condition, candidate in zip(trials, (transform, spoiled), strict=True):
            result = regsure.evaluate_registration(case.fixed, case.moving, candidate)
            trials[condition].append(trial := score_result(spec, case, result))
            typical_radii.append(result.typical_radius() / trial.voxel_size)
    auc = float(compute_auc(np.array(typical_radii), np.arange(len(typical_radii)) % 2 == 1))
    return [
        [
            f"{name}, {condition}",
            *summarise_coverage(condition_trials),
            sum(trial.category == "wrong" for trial in condition_trials),
            sum(trial.verdict != "ok" for trial in condition_trials),
            sum((trial.category, trial.verdict) == ("wrong", "ok") for trial in condition_trials),
            auc if condition == "spoiled" else "",
        ]
        for condition, condition_trials in trials.items()
    ]


def main():
    cases = [(spec, spec.load()) for spec in list_cases(SPLITS[1]) if spec.kind in KINDS]
    cases = [(spec, case) for spec, case in cases if case.fixed.GetNumberOfPixels() <= MAX_VOXEL_COUNT]
    rows = (row for name in sys.argv[1:] or ("greedy", "ants", "elastix") for row in score_peer(name, cases))
    print_table(["Transforms", "Pairs", "Coverage", "Width", "Wrong", "Not ok", "Wrong and ok", "AUC"], rows)


if __name__ == "__main__":
    main()
