"""What the discrete search and the symmetric levels add, and how well the two directions agree.

Usage: elastic_ablation CASE ..., with the cases of ``elastic_pairs``.
"""

import sys

import numpy as np

from benchmarks.common import print_table
from benchmarks.elastic_pairs import CASES, compute_round_trip_error
from regsure.core.progress import Progress
from regsure.elastic.multiresolution import ElasticConfig
from regsure.elastic.pipeline import PairConstraints, register_volumes
from regsure.images.volume import prepare_volume

CONFIGS = {
    "default": ElasticConfig(),
    "no discrete search": ElasticConfig(use_discrete_search=False),
    "one direction": ElasticConfig(is_symmetric=False),
}


def measure_config(pair, config):
    """Return the score, and the inverse consistency error in voxels against a run with the images exchanged."""
    volumes = prepare_volume(pair.fixed, "fixed image"), prepare_volume(pair.moving, "moving image")
    forward, reverse = (
        register_volumes(*ordered, config, PairConstraints(), Progress())[0].build_transform()
        for ordered in (volumes, volumes[::-1])
    )
    return pair.compute_score(forward), compute_round_trip_error(forward, reverse, pair.fixed)


def main(*cases):
    rows = []
    for case in cases:
        pairs = list(CASES[case]())
        for name, config in CONFIGS.items():
            score, inconsistency = np.mean([measure_config(pair, config) for pair in pairs], axis=0).tolist()
            rows.append([case, name, f"{score:.4f}", inconsistency])
    print_table(["Case", "Engine", "Dice or mean error", "Inverse consistency error (voxels)"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
