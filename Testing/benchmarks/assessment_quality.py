"""Speed of model quality at 1000 samples and radius 1.5: against a plain float32 loop, and on ten 3D brains."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.assessment.shuffle import (
    BLOCK_VALUE_COUNT,
    TileLayout,
    compute_neighbour_offsets,
    compute_shuffle_distances,
    quantise_intensities,
)
from regsure.core.parallel import map_in_threads, split_range
from regsure.images.grid import Grid

from .common import print_table, run_in_new_process, time_call
from .peer_groups import cache_greedy_template, list_subjects

IMAGE_COUNT = 10
SAMPLE_COUNT = 1000
LOOP_SAMPLE_COUNT = 100  # The loop takes the same time for each sample, so it is timed on these and scaled.


def compute_loop_distances(samples, originals, offsets):
    """Compute the shuffle distance in both directions for every pair, by a direct loop."""

    def compute_distance(image, padded_other):
        minima = np.full(image.shape, np.inf, np.float32)
        for offset in offsets:
            spans = zip(offset, image.shape, strict=True)
            window = tuple(slice(1 + step, 1 + step + length) for step, length in spans)
            np.minimum(minima, np.abs(image - padded_other[window]), out=minima)
        return minima.mean()

    padded_sets = [[(image, np.pad(image, 1, "edge")) for image in images] for images in (samples, originals)]
    return np.array(
        [
            (compute_distance(sample, padded_original), compute_distance(original, padded_sample))
            for (sample, padded_sample), (original, padded_original) in itertools.product(*padded_sets)
        ]
    )


def compute_tiled_distances(samples, originals, grid, offsets):
    tiles = TileLayout.from_mask(np.ones(grid.shape, bool), offsets, None)
    flat_indices = np.ravel_multi_index(tiles.indices, grid.shape)

    def lay_out_tiles(images):
        return np.stack([quantise_intensities(image.take(flat_indices)) for image in images])

    def compare_batch(batch):
        return compute_shuffle_distances(lay_out_tiles(samples[batch]), tiled_originals, tiles)

    tiled_originals = lay_out_tiles(originals)
    batches = split_range(len(samples), BLOCK_VALUE_COUNT // flat_indices.size)
    return np.concatenate(map_in_threads(compare_batch, batches), axis=1)


def benchmark_against_loop(cache_directory):
    rows = []
    for name in ("brain-slices", "hippocampus"):
        template_path, transform_paths = cache_greedy_template(name, IMAGE_COUNT, cache_directory)
        image_paths, template = list_subjects(name, IMAGE_COUNT)[0], sitk.ReadImage(template_path)
        aligned = [
            sitk.Resample(sitk.ReadImage(image_path, sitk.sitkFloat32), template, sitk.ReadTransform(str(path)))
            for image_path, path in zip(image_paths, transform_paths, strict=True)
        ]
        originals = np.stack([sitk.GetArrayFromImage(sitk.Normalize(image)) for image in aligned]).astype(np.float32)
        weights = np.random.default_rng(0).dirichlet(np.ones(IMAGE_COUNT), SAMPLE_COUNT).astype(np.float32)
        samples, grid = np.tensordot(weights, originals, 1), Grid.from_image(template)
        offsets = compute_neighbour_offsets(grid, 1.5, "sphere")
        timings = []
        for _ in range(3):
            expected, loop_time = time_call(
                compute_loop_distances, samples[:LOOP_SAMPLE_COUNT], originals, offsets.tolist()
            )
            actual, tiled_time = time_call(compute_tiled_distances, samples, originals, grid, offsets)
            _, call_time = time_call(regsure.model_quality, image_paths, transform_paths, template_path)
            timings.append((loop_time * SAMPLE_COUNT / LOOP_SAMPLE_COUNT, tiled_time, call_time))
        loop_time, tiled_time, call_time = np.median(timings, axis=0).tolist()
        difference = float(np.abs(actual[:, :LOOP_SAMPLE_COUNT].reshape(2, -1).T - expected).max())
        rows.append([name, loop_time, tiled_time, loop_time / tiled_time, difference, call_time, loop_time / call_time])
    print_table(["Data", "Loop, s", "Same distances, s", "Ratio", "Largest difference", "Whole call, s", "Ratio"], rows)


def register_brains(cache_directory):
    """Return the arguments of ``model_quality``. One coarse round suffices, since accuracy is not measured."""
    template, transforms = cache_greedy_template(
        "brains", IMAGE_COUNT, cache_directory, round_count=1, iterations="30x10x0", suffix=".nii"
    )
    return list_subjects("brains", IMAGE_COUNT)[0], transforms, template


def time_model_quality(*arguments):
    return time_call(regsure.model_quality, *arguments)


def benchmark_brains(cache_directory):
    (result, seconds), peak_megabytes = run_in_new_process(time_model_quality, *register_brains(cache_directory))
    print(f"{result}, {seconds:.1f} s, peak {peak_megabytes:.0f} MB", *result.notes, sep="\n")


def benchmark_tile_sampling(cache_directory):
    arguments = register_brains(cache_directory)
    for options in ({}, {"voxels": None}):
        result = regsure.model_quality(*arguments, samples=40, **options)
        print(f"{result.voxels:,} voxels: {result}")


def main():
    benchmarks = {"loop": benchmark_against_loop, "brains": benchmark_brains, "tiles": benchmark_tile_sampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=list(benchmarks))
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peer's registrations between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in [options.benchmark] if options.benchmark else ["loop", "brains"]:
            benchmarks[name](options.cache or Path(temporary_directory))


if __name__ == "__main__":
    main()
