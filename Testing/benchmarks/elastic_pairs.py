"""Accuracy and speed of ``register_elastic`` beside its peers.

Usage: elastic_pairs CASE [PEER ...]

CASE is a key of ``CASES``. A hard case runs its held-out split, or its tuning split with the suffix ``:tuning``.
"""

import sys
from functools import partial

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import print_table, read_peak_megabytes, time_call
from benchmarks.elastic_cases import LabelledPair, load_labelled_pairs, simulate_sliding_pairs
from benchmarks.elastic_hard_cases import HARD_CASES
from benchmarks.elastic_peers import PAIRWISE_PEERS
from regsure.images.grid import Grid
from regsure.transforms.matrices import map_points

CASES = {
    "brains": partial(load_labelled_pairs, "brains", 3),
    "hippocampus": partial(load_labelled_pairs, "hippocampus", 20),
    "brain-slices": partial(load_labelled_pairs, "brain-slices"),
    "sliding": simulate_sliding_pairs,
    **{name: partial(load_pairs, True) for name, load_pairs in HARD_CASES.items()},
    **{f"{name}:tuning": partial(load_pairs, False) for name, load_pairs in HARD_CASES.items()},
}


def compute_folded_fraction(transform, image):
    """Return the fraction of voxels whose Jacobian determinant is not positive, as ITK samples the transform."""
    grid = Grid.from_image(image)
    field = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *grid.get_itk_geometry())
    # ITK's filter ignores the image's direction, so the vectors are rotated into the grid's axes first.
    vectors = sitk.GetArrayViewFromImage(field) @ grid.axes[:, ::-1].astype(np.float32)
    determinants = sitk.DisplacementFieldJacobianDeterminant(grid.create_image(vectors))
    return float((sitk.GetArrayViewFromImage(determinants) <= 0).mean())


def compute_round_trip_error(transform, inverse, image):
    """Return the mean error of ``inverse`` after ``transform`` over the anatomy, in units of the finest spacing."""
    grid, values = Grid.from_image(image), sitk.GetArrayViewFromImage(image)
    indices = np.array(np.nonzero(values > values.mean()))
    points = grid.compute_points(indices[:, :: 1 + indices.shape[1] // 20_000].astype(float))
    errors = np.linalg.norm(map_points(inverse, map_points(transform, points)) - points, axis=0)
    return errors.mean() / grid.spacing.min()


def measure_transform(pair, transform):
    """Return the score, the 95th percentile of the error (NaN for labels) and the folded percentage."""
    percentile = np.nan if isinstance(pair, LabelledPair) else np.percentile(pair.compute_errors(transform), 95)
    return pair.compute_score(transform), percentile, 100 * compute_folded_fraction(transform, pair.fixed)


def run_regsure(fixed, moving):
    result, seconds = time_call(regsure.register_elastic, fixed, moving)
    peak_megabytes = read_peak_megabytes()
    inverse, inverse_seconds = time_call(getattr, result, "inverse")
    round_trip_error = compute_round_trip_error(result.transform, inverse, fixed)
    print(
        f"{result.verdict}, {result.data_term}. Peak memory so far {peak_megabytes:.0f} MB. The inverse takes "
        f"{inverse_seconds:.2f} s, with a round trip of {round_trip_error:.3f} voxels."
    )
    return result.transform, seconds


def main(case, *peer_names):
    methods = {"none": lambda fixed, _: (sitk.AffineTransform(fixed.GetDimension()), 0.0), "RegSure": run_regsure}
    methods |= {name: PAIRWISE_PEERS[name] for name in peer_names}
    measurements = {name: [] for name in methods}
    warm_up_image = sitk.GaussianSource(sitk.sitkFloat32, (40, 40, 40))
    regsure.register_elastic(warm_up_image, warm_up_image)  # Imports are not timed, for the peers either.
    for pair in CASES[case]():
        for name, register in methods.items():
            transform, seconds = register(pair.fixed, pair.moving)
            measurements[name].append([*measure_transform(pair, transform), seconds])
    rows, regsure_seconds = [], np.mean(measurements["RegSure"], axis=0)[-1]
    for name, values in measurements.items():
        print(name, np.round(values, 3)[:, 0])
        score, percentile, folded_percentage, seconds = np.mean(values, axis=0).tolist()
        rows.append([name, f"{score:.4f}", percentile, folded_percentage, seconds, float(seconds / regsure_seconds)])
    print_table(["Method", "Dice or mean error", "95th percentile", "Folded %", "Seconds", "Times ours"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
