"""The data terms before and after contrast enhancement, beside a B-spline registration.

This repeats the comparison of Anitha and Veluchamy (2013) on simulated perfusion series.
"""

from functools import partial

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import print_table
from benchmarks.elastic_cases import KnownPair
from benchmarks.elastic_peers import run_elastix
from benchmarks.motion_cases import simulate_abdomen_series
from regsure.elastic.level_solver import DATA_TERMS
from regsure.images.grid import Grid
from regsure.phantoms.perfusion import simulate_perfusion_series

FRAME_INDICES_BY_PHASE = {"pre-pre": [(2, 3)], "pre-post": [(2, 12), (3, 20)], "post-post": [(12, 26), (24, 26)]}


def build_frame_pair(series, fixed_index, moving_index):
    """Pair two frames of a simulated series, scored over its organ."""
    grid = Grid.from_image(series.frames[fixed_index])
    truth = rest_positions = series.compute_rest_positions(fixed_index, grid.compute_voxel_centres())
    for _ in range(20):
        truth = truth - (series.compute_rest_positions(moving_index, truth) - rest_positions)
    is_organ = sitk.GetArrayFromImage(series.organ).ravel() > 0
    return KnownPair(series.frames[fixed_index], series.frames[moving_index], truth, is_organ)


def compute_similarities(pair, transform, bin_count=32):
    """Return the normalised mutual information and Woods' criterion over the whole image."""
    warped_image = sitk.Resample(pair.moving, transform)
    fixed, warped = (sitk.GetArrayFromImage(image).ravel() for image in (pair.fixed, warped_image))
    counts, bin_edges, _ = np.histogram2d(fixed, warped, bin_count)
    joint = counts / fixed.size
    entropies = [-(p[p > 0] * np.log(p[p > 0])).sum() for p in (joint.sum(axis=0), joint.sum(axis=1), joint)]
    groups = [warped[np.digitize(fixed, bin_edges[1:-1]) == index] for index in range(bin_count)]
    woods = sum(group.size * group.std() / group.mean() for group in groups if group.any()) / fixed.size
    return (entropies[0] + entropies[1]) / entropies[2], woods


def run_regsure(data_term, fixed, moving):
    return regsure.register_elastic(fixed, moving, data_term=data_term).transform


def measure_method(register, pair):
    transform = register(pair.fixed, pair.moving)
    return pair.compute_score(transform), *compute_similarities(pair, transform)


def main():
    all_series = [
        simulate_perfusion_series("heart"),
        simulate_perfusion_series("kidney", seed=1),
        simulate_abdomen_series(8),
    ]
    pairs_by_phase = [
        [build_frame_pair(series, *indices) for series in all_series for indices in frame_indices]
        for frame_indices in FRAME_INDICES_BY_PHASE.values()
    ]
    methods = {
        "none": lambda *_: sitk.AffineTransform(2),
        **{term or "default": partial(run_regsure, term) for term in (*DATA_TERMS, None)},
        "B-spline (elastix)": lambda *images: run_elastix(*images)[0],
    }
    rows = []
    for name, register in methods.items():
        scores = [np.array([measure_method(register, pair) for pair in pairs]) for pairs in pairs_by_phase]
        error, information, woods = np.vstack(scores).mean(axis=0)
        phase_errors = [f"{phase_scores[:, 0].mean():.2f}" for phase_scores in scores]
        rows.append([name, *phase_errors, f"{error:.2f}", f"{information:.3f}", woods])
    print_table(["Data term", *(f"{phase} (mm)" for phase in FRAME_INDICES_BY_PHASE), "All (mm)", "NMI", "Woods"], rows)


if __name__ == "__main__":
    main()
