"""Deformable templates: beside greedy, beside pairwise registration, as the cohort grows, and in another order.

Usage: group_templates [greedy] [brains] [cohort] [shuffled] [ranking] [extension] [coverage]
"""

import sys

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.transforms.inversion import unmap_points
from regsure.transforms.matrices import map_grid, map_points

from .common import print_table, run_in_new_process, time_call
from .group_cases import compute_pairwise_dice, simulate_warped_group
from .peer_groups import build_greedy_template, list_subjects

SUBJECT_COUNTS = {"hippocampus": 20, "brain-slices": 10}


def read_images(paths):
    return [sitk.ReadImage(path, sitk.sitkFloat32) for path in paths]


def compare_with_greedy():
    rows = []
    for data_set, subject_count in SUBJECT_COUNTS.items():
        image_paths, label_paths = list_subjects(data_set, subject_count)
        result, seconds = time_call(regsure.register_group, read_images(image_paths))
        template, transforms, greedy_seconds = build_greedy_template(read_images(image_paths))
        dice = compute_pairwise_dice(label_paths, result.template, result.transforms)
        greedy_dice = compute_pairwise_dice(label_paths, template, transforms)
        rows.append(
            [f"{subject_count} {data_set}", dice, greedy_dice, seconds, greedy_seconds, greedy_seconds / seconds]
        )
    print_table(["Group", "Dice", "greedy's", "Seconds", "greedy's", "Ratio"], rows)


def time_group(data_set, subject_count, with_dice):
    """Return the Dice, if it is requested, and the seconds, which include reading the files."""
    image_paths, label_paths = list_subjects(data_set, subject_count)
    result, seconds = time_call(regsure.register_group, image_paths)
    return compute_pairwise_dice(label_paths, result.template, result.transforms) if with_dice else None, seconds


def compare_with_pairs():
    (dice, seconds), peak_megabytes = run_in_new_process(time_group, "brains", 10, True)
    image_paths, label_paths = list_subjects("brains", 10)
    transforms, pair_seconds = [sitk.Transform()], []
    for path in image_paths[1:]:
        result, elapsed = time_call(regsure.register_elastic, image_paths[0], path)
        transforms.append(result.transform)
        pair_seconds.append(elapsed)
    pairwise_dice = compute_pairwise_dice(label_paths, sitk.ReadImage(image_paths[0]), transforms)
    rows = [
        ["group", dice, seconds, round(peak_megabytes)],
        ["all to one", pairwise_dice, 10 * np.mean(pair_seconds), ""],
    ]
    print_table(["10 brains", "Dice", "Seconds, for ten", "Peak MB"], rows)


def measure_scaling():
    rows = []
    for subject_count in (13, 130):
        (_, seconds), peak_megabytes = run_in_new_process(time_group, "hippocampus", subject_count, False)
        rows.append([subject_count, seconds, seconds / subject_count, round(peak_megabytes)])
    print_table(["Hippocampi", "Seconds", "For each", "Peak MB"], rows)


def measure_order_dependence():
    rows, paths, order = [], list_subjects("hippocampus", 8)[0], np.random.default_rng(0).permutation(8)
    for model in ("elastic", "rigid"):
        result = regsure.register_group(paths, model)
        shuffled = regsure.register_group([paths[index] for index in order], model)
        differences = [
            np.abs(map_grid(result.transforms[index], result.grid) - map_grid(transform, result.grid)).max()
            for index, transform in zip(order, shuffled.transforms, strict=True)
        ]
        rows.append([model, max(differences)])
    print_table(["8 hippocampi", "Largest difference, mm"], rows)


def rank_methods():
    """Repeat the comparison of the assessment paper. Congealing is affine here, so the affine group is listed too."""
    for data_set, subject_count in SUBJECT_COUNTS.items():
        image_paths, label_paths = list_subjects(data_set, subject_count)
        images = read_images(image_paths)
        groups = {
            "groupwise elastic": regsure.register_group(images),
            "groupwise affine": regsure.register_group(images, "affine"),
            "congealing, affine": regsure.register_group(images, "affine", metric="congealing"),
        }
        transforms = {method: list(group.transforms) for method, group in groups.items()}
        templates = {method: group.template for method, group in groups.items()}
        transforms["pairwise elastic"] = [regsure.register_elastic(images[0], image).transform for image in images]
        templates["pairwise elastic"] = images[0]
        rows = []
        for rank in regsure.rank_registrations(images, transforms, templates).rows:
            overlap, quality = regsure.overlap(label_paths, transforms=transforms[rank.name]), rank.quality
            scores = [
                (overlap.tanimoto, overlap.standard_error),
                (quality.specificity, quality.specificity_error),
                (quality.generalisation, quality.generalisation_error),
            ]
            rows.append([rank.name, *(f"{value:.4f} ± {error:.4f}" for value, error in scores)])
        print_table([f"{subject_count} {data_set}", "Tanimoto", "Specificity", "Generalisation"], rows)


def compare_extension():
    """Compare a group that is registered at once with one whose second half is added afterwards."""
    rows = []
    for data_set, subject_count in SUBJECT_COUNTS.items():
        paths, label_paths = list_subjects(data_set, subject_count)
        extended = regsure.extend_group(
            regsure.register_group(paths[: subject_count // 2]), paths[subject_count // 2 :]
        )
        results = regsure.register_group(paths), extended
        scores = [compute_pairwise_dice(label_paths, result.template, result.transforms) for result in results]
        rows.append([f"{subject_count} {data_set}", *scores])
    print_table(["Group", "Dice, at once", "Dice, half added"], rows)


def measure_coverage():
    """Score each member's radius against its true match, which the other members' mean match defines."""
    rows = []
    for data_set, rms_mm in (("brain-slices", 3.0), ("hippocampus", 1.5)):
        for noise_fraction in (0.02, 0.08):
            errors, radii = [], []
            for seed, image in enumerate(read_images(list_subjects(data_set, 3)[0])):
                rng = np.random.default_rng(seed)
                members, true_transforms = simulate_warped_group(image, rms_mm, noise_fraction, rng)
                result = regsure.register_group(members)
                values = sitk.GetArrayViewFromImage(result.template).ravel()
                is_anatomy = (values > 0.3 * values.mean()) & (sitk.GetArrayViewFromImage(result.coverage).ravel() > 5)
                points = rng.permutation(result.grid.compute_voxel_centres().T[is_anatomy])[:500].T
                matches = np.array([map_points(transform, points) for transform in result.transforms])
                sources = np.array([map_points(*pair) for pair in zip(true_transforms, matches, strict=True)])
                for index, estimate in enumerate(result.estimates):
                    expected = unmap_points(true_transforms[index], np.delete(sources, index, axis=0).mean(axis=0))
                    errors.append(np.linalg.norm(matches[index] - expected, axis=0))
                    radii.append(estimate.error_radius(points.T))
            coverage, width = np.mean(np.less_equal(errors, radii)), np.mean(radii) / np.percentile(errors, 95)
            rows.append([data_set, noise_fraction, np.mean(errors), 100 * coverage, width])
    print_table(["Known warps of", "Noise", "Mean error, mm", "Coverage, %", "Width"], rows)


STUDIES = {
    "greedy": compare_with_greedy,
    "brains": compare_with_pairs,
    "cohort": measure_scaling,
    "shuffled": measure_order_dependence,
    "ranking": rank_methods,
    "extension": compare_extension,
    "coverage": measure_coverage,
}

if __name__ == "__main__":
    for study_name in sys.argv[1:] or STUDIES:
        STUDIES[study_name]()
