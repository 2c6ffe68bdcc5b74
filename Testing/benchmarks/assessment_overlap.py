"""Overlap against SimpleITK and MedPy: agreement, speed, and scaling with the number of maps."""

import itertools
import sys
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import regsure

from .common import get_data_directory, print_table, time_call
from .peer_groups import list_subjects

MAP_COUNTS = (5, 10, 20, 40, 80)


def time_interleaved(repeat_count, *functions):
    """Return each function's median time in ms. Calls alternate, so that drift affects all functions alike."""
    seconds = [[time_call(function)[1] for function in functions] for _ in range(repeat_count)]
    return 1e3 * np.median(seconds, axis=0)


def run_simpleitk_on_pairs(label_maps):
    """Run SimpleITK's overlap filter on every pair, and return it with the last pair's measures."""
    overlap_filter = sitk.LabelOverlapMeasuresImageFilter()
    for pair in itertools.combinations(label_maps, 2):
        overlap_filter.Execute(*pair)
    return overlap_filter


def benchmark_speed():
    float_maps = [sitk.ReadImage(path) for path in list_subjects("brains", 10)[1]]
    integer_maps = [sitk.Cast(image, sitk.sitkUInt16) for image in float_maps]  # SimpleITK takes no floats.
    result, peer = regsure.overlap(float_maps[:2]), run_simpleitk_on_pairs(integer_maps[:2])
    difference = max(abs(row.dice - peer.GetDiceCoefficient(row.label)) for row in result.labels)
    print(f"Largest difference from SimpleITK in Dice, over {len(result.labels)} labels: {difference:.1e}\n")
    rows = []
    for map_count, repeat_count in ((2, 31), (10, 3)):
        peer_time, *times = time_interleaved(
            repeat_count,
            partial(run_simpleitk_on_pairs, integer_maps[:map_count]),
            partial(regsure.overlap, integer_maps[:map_count]),
            partial(regsure.overlap, float_maps[:map_count]),
        )
        for pixel_type, time in zip(("uint16", "float32"), times, strict=True):
            rows.append([map_count, pixel_type, round(time, 1), round(peer_time), peer_time / time])
    print_table(["Maps", "RegSure's input", "RegSure, ms", "SimpleITK on uint16, ms", "Ratio"], rows)
    masks = [sitk.GetArrayViewFromImage(image)[::2, ::2, ::2] > 0 for image in integer_maps]
    fuzzy_maps = [ndimage.gaussian_filter(mask.astype(np.float32), 1.0) for mask in masks]
    rows = []
    for name, label_maps in (("crisp, 100 labels, 1 mm", integer_maps), ("fuzzy, 1 label, 2 mm", fuzzy_maps)):
        calls = [partial(regsure.overlap, (label_maps * 8)[:map_count]) for map_count in MAP_COUNTS]
        rows.append([name, *map(round, time_interleaved(3, *calls))])
    print_table(["Maps, ms", *MAP_COUNTS], rows)


def compute_medpy_distances(images):
    from medpy.metric import binary

    arguments = [*map(sitk.GetArrayFromImage, images), images[0].GetSpacing()[::-1]]
    return [measure(*arguments) for measure in (binary.hd, binary.hd95, binary.assd)]


def benchmark_distances():
    paths = sorted(get_data_directory("four-readers").iterdir())
    differences, total_seconds = [], np.zeros(2)
    for pair in zip(paths[::4], paths[1::4], strict=True):
        images = [sitk.ReadImage(path) for path in pair]
        result, seconds = time_call(regsure.overlap, images, distances=True)
        expected, peer_seconds = time_call(compute_medpy_distances, images)
        row = result.labels[0]
        differences.append(np.subtract([row.hausdorff, row.hd95, row.mean_surface_distance], expected))
        total_seconds += seconds, peer_seconds
    print_table(
        ["four-readers pairs", "Largest difference, mm", "RegSure, s", "MedPy, s"],
        [[len(differences), np.abs(differences).max(), *total_seconds]],
    )
    pair = [sitk.ReadImage(path) for path in list_subjects("brains", 2)[1]]
    shift = sitk.TranslationTransform(3, (0.4, 1.2, -0.7))
    calls = {
        "distances": partial(regsure.overlap, pair, distances=True),
        "tolerance of 2 mm": partial(regsure.overlap, pair, tolerance=2),
        "disagreement map": partial(regsure.overlap, pair, disagreement=True),
        "a map against itself, shifted 1.4 mm": partial(regsure.overlap, pair[:1] * 2, transforms=shift),
        "the same, tolerance of 2 mm": partial(regsure.overlap, pair[:1] * 2, transforms=shift, tolerance=2),
    }
    print_table(["Two brains with", "s"], [[name, time_call(call)[1]] for name, call in calls.items()])


if __name__ == "__main__":
    benchmarks = {"speed": benchmark_speed, "distances": benchmark_distances}
    for benchmark_name in sys.argv[1:] or benchmarks:
        benchmarks[benchmark_name]()
