"""Segmentation from atlases against a majority vote and ANTs' joint label fusion.

The vote and "ANTs' fusion" use RegSure's registrations. "ANTs' pipeline" registers with SyN. The fusion has ANTsPy's
defaults, which gave a higher Dice on the tuning subjects than Pearson's metric with beta 2 and rho 0.1.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import regsure

from .common import get_data_directory, print_table, time_call

ATLAS_COUNT = 10
# Subject indices. The atlases are the first ten subjects, without the target.
TARGET_INDICES = {
    "tuning": {"hippocampus": range(10, 18), "brain-slices": range(4)},
    "held-out": {"hippocampus": range(120, 130), "brain-slices": range(4, 10)},
}


def list_subjects(data_set):
    """List the image path and the label path of each subject, in numeric order."""
    directory = get_data_directory(data_set)
    paths = sorted((directory / "images").iterdir(), key=lambda path: (len(path.name), path.name))
    return [(path, directory / "labels" / path.name) for path in paths]


def compute_mean_dice(labels, truth):
    """Compute the mean Dice over the labels of ``truth``. Both are arrays."""
    masks = [(labels == value, truth == value) for value in np.unique(truth[truth > 0])]
    return float(np.mean([2 * (mask & expected).sum() / (mask.sum() + expected.sum()) for mask, expected in masks]))


def register_atlases(target_path, atlases):
    """Return the image, label map and RegSure's transform of each atlas whose registration did not fail."""
    results = [regsure.register_elastic(target_path, image_path) for image_path, _ in atlases]
    return [
        (*map(sitk.ReadImage, paths), result.transform)
        for paths, result in zip(atlases, results, strict=True)
        if result.verdict != "failed"
    ]


def convert_to_ants(image):
    """Convert a 2D or 3D SimpleITK image to a float32 ANTs image."""
    import ants

    direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))
    values = sitk.GetArrayFromImage(image).T.astype(np.float32)
    return ants.from_numpy(values, image.GetOrigin(), image.GetSpacing(), direction)


def normalise_for_ants(image):
    """Convert an image to ANTs, scaled by its 99th percentile: ANTs' default patch metric needs one scale."""
    return convert_to_ants(image) / float(np.percentile(sitk.GetArrayViewFromImage(image), 99))


def fuse_with_ants(target, images, label_maps):
    """Run joint label fusion on registered ANTs images, within the union of the labels. Return an array."""
    import ants

    mask = target.new_image_like(np.any([labels.numpy() > 0 for labels in label_maps], axis=0).astype(np.float32))
    shifted_maps = [labels + 1 for labels in label_maps]  # The background then competes like any other label.
    with tempfile.TemporaryDirectory() as directory:
        fusion = ants.joint_label_fusion(target, mask, images, label_list=shifted_maps, output_prefix=f"{directory}/")
    return (fusion["segmentation"].numpy().T - 1).clip(0)


def segment_with_ants(target_image, atlases):
    """Run ANTs' own pipeline: SyN registration of each atlas, then joint label fusion. Return an array."""
    import ants

    target, images, label_maps = normalise_for_ants(target_image), [], []
    with tempfile.TemporaryDirectory() as directory:
        for image_path, label_path in atlases:
            moving = normalise_for_ants(sitk.ReadImage(image_path))
            result = ants.registration(target, moving, "SyN", outprefix=f"{directory}/")
            images.append(result["warpedmovout"])
            labels = convert_to_ants(sitk.ReadImage(label_path))
            label_maps.append(ants.apply_transforms(target, labels, result["fwdtransforms"], "genericLabel"))
    return fuse_with_ants(target, images, label_maps)


def run_cached(cache_path, function, *arguments):
    """Return the labels that ``function`` computes and its seconds, from ``cache_path`` if that exists."""
    if not cache_path.exists():
        labels, seconds = time_call(function, *arguments)
        np.savez_compressed(cache_path, labels=labels, seconds=seconds)
    with np.load(cache_path) as cached:
        return cached["labels"], float(cached["seconds"])


def evaluate_target(data_set, target_index, cache_directory):
    """Return the target's figures by column name and, for each label, its range's coverage and relative width."""
    subjects = list_subjects(data_set)
    image_path, truth_path = subjects[target_index]
    atlases = [subject for index, subject in enumerate(subjects[:ATLAS_COUNT]) if index != target_index]
    target, truth = sitk.ReadImage(image_path), sitk.GetArrayFromImage(sitk.ReadImage(truth_path))
    result, seconds = time_call(regsure.segment_from_atlases, image_path, *zip(*atlases, strict=True))
    registered = register_atlases(image_path, atlases)
    label_maps = [
        sitk.Resample(labels, target, transform, sitk.sitkNearestNeighbor) for _, labels, transform in registered
    ]
    vote = regsure.fuse_labels(label_maps, kind="labels").labels if len(label_maps) > 1 else label_maps[0]
    images = [
        sitk.Resample(sitk.Cast(image, sitk.sitkFloat32), target, transform) for image, _, transform in registered
    ]
    fusion_labels, fusion_seconds = run_cached(
        cache_directory / f"{data_set}-{target_index}-fusion.npz",
        fuse_with_ants,
        normalise_for_ants(target),
        list(map(normalise_for_ants, images)),
        list(map(convert_to_ants, label_maps)),
    )
    pipeline_path = cache_directory / f"{data_set}-{target_index}-pipeline.npz"
    pipeline_labels, pipeline_seconds = run_cached(pipeline_path, segment_with_ants, target, atlases)
    figures = {
        "RegSure": compute_mean_dice(sitk.GetArrayFromImage(result.labels), truth),
        "Majority vote": compute_mean_dice(sitk.GetArrayFromImage(vote), truth),
        "ANTs' fusion": compute_mean_dice(fusion_labels, truth),
        "ANTs' pipeline": compute_mean_dice(pipeline_labels, truth),
        "RegSure, s": seconds,
        "ANTs' fusion, s": fusion_seconds,
        "ANTs' pipeline, s": pipeline_seconds,
    }
    ranges = []
    for row in result.volumes:
        if true_volume := np.count_nonzero(truth == row.value) * np.prod(target.GetSpacing()):
            is_covered = row.low - 1e-6 <= true_volume <= row.high + 1e-6
            ranges.append((is_covered, (row.high - row.low) / true_volume))
    return figures, ranges


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=list(TARGET_INDICES["held-out"]))
    parser.add_argument("--split", choices=list(TARGET_INDICES), default="held-out")
    parser.add_argument("--count", type=int, help="the number of targets of each data set; by default all")
    parser.add_argument("--cache", type=Path, help="a directory that keeps ANTs' results between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = options.cache or Path(temporary_directory)
        for data_set in options.data_sets:
            indices = TARGET_INDICES[options.split][data_set][: options.count]
            figures, ranges = zip(
                *(evaluate_target(data_set, index, cache_directory) for index in indices), strict=True
            )
            means = [f"{np.mean([row[column] for row in figures]):.4g}" for column in figures[0]]
            is_covered, widths = np.concatenate(ranges).T
            coverage = f"{int(is_covered.sum())} of {is_covered.size}"
            print_table(
                ["Data", "Targets", *figures[0], "Volumes in range", "Median width of range"],
                [[data_set, len(indices), *means, coverage, f"{np.median(widths):.0%}"]],
            )


if __name__ == "__main__":
    main()
