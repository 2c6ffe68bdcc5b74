"""The validation of Schestowitz and others: each measure's response to known perturbations of a good registration."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform

from .common import FIGURES, print_table
from .peer_groups import cache_greedy_template, list_subjects

DATA_SETS = ("brain-slices", "hippocampus")
DISPLACEMENTS_MM = np.array([0, 0.5, 1, 2, 3])  # Mean displacement of each level of perturbation.
KNOT_COUNT = 25


def compute_clamped_plate_kernel(points, knots):
    """Evaluate the biharmonic Green's function of the unit disc or ball, which has value and slope 0 at the rim."""
    distances = np.linalg.norm(points[:, None] - knots, axis=2).clip(1e-9)
    squared_norms = (points**2).sum(axis=1)[:, None]
    ratios = np.sqrt(squared_norms * (knots**2).sum(axis=1) - 2 * points @ knots.T + 1) / distances
    if points.shape[1] == 2:
        kernel = distances**2 * ((ratios**2 - 1) / 2 - np.log(ratios))
    else:
        kernel = distances * (ratios + 1 / ratios - 2)
    return np.where(squared_norms < 1, kernel, 0)


def draw_unit_field(template, rng):
    """Draw a clamped-plate spline that displaces the template's foreground by 1 mm on average."""
    grid, values = Grid.from_image(template), sitk.GetArrayViewFromImage(template).ravel()
    points, is_foreground = grid.compute_voxel_centres().T, values > 0.05 * values.max()
    points -= points[is_foreground].mean(axis=0)
    points /= 1.05 * np.linalg.norm(points[is_foreground], axis=1).max()
    # Farthest-point sampling: close knots with different displacements would fold the field.
    candidates = rng.choice(points[is_foreground], 4 * KNOT_COUNT, replace=False)
    knots = candidates[:1]
    while len(knots) < KNOT_COUNT:
        distances = np.linalg.norm(candidates[:, None] - knots, axis=2).min(axis=1)
        knots = np.vstack([knots, candidates[distances.argmax()]])
    coefficients = np.linalg.solve(compute_clamped_plate_kernel(knots, knots), rng.normal(size=knots.shape))
    field = compute_clamped_plate_kernel(points, knots) @ coefficients
    return (field / np.linalg.norm(field[is_foreground], axis=1).mean()).T.reshape(-1, *grid.shape)


def add_noise(image, rng):
    """Add Gaussian white noise with a standard deviation of 10% of the 99th percentile."""
    values = sitk.GetArrayFromImage(image)
    return Grid.from_image(image).create_image(values + rng.normal(0, 0.1 * np.percentile(values, 99), values.shape))


def measure_responses(data_set, options):
    """Return, by measure, its value and standard error, shape (draw_count, level_count, 2)."""
    template_path, transform_paths = cache_greedy_template(data_set, options.count, options.cache)
    template, transforms = sitk.ReadImage(template_path), [sitk.ReadTransform(str(path)) for path in transform_paths]
    images, labels = ([sitk.ReadImage(path) for path in paths] for paths in list_subjects(data_set, options.count))
    rng, grid = np.random.default_rng(0), Grid.from_image(template)
    image_sets = {"": images, ", 10% noise": [add_noise(image, rng) for image in images]}

    def compute_scores(registration):
        overlap = regsure.overlap(labels, transforms=registration, reference=template)
        scores = {"overlap": (overlap.tanimoto, overlap.standard_error)}
        for suffix, image_set in image_sets.items():
            quality = regsure.model_quality(image_set, registration, template, samples=options.samples)
            scores["specificity" + suffix] = quality.specificity, quality.specificity_error
            scores["generalisation" + suffix] = quality.generalisation, quality.generalisation_error
        return scores

    def perturb_transforms(displacement):
        warps = [build_field_transform(displacement * draw_unit_field(template, rng), grid) for _ in transforms]
        return [sitk.CompositeTransform([*pair]) for pair in zip(transforms, warps, strict=True)]

    baseline = compute_scores(transforms)
    draws = [
        [baseline, *(compute_scores(perturb_transforms(displacement)) for displacement in DISPLACEMENTS_MM[1:])]
        for _ in range(options.draws)
    ]
    return {measure: np.array([[scores[measure] for scores in draw] for draw in draws]) for measure in baseline}


def build_table_row(data_set, measure, responses):
    values, errors = responses[..., 0], responses[..., 1].mean(axis=0)
    worsening_sign, means = (-1 if measure == "overlap" else 1), values.mean(axis=0)
    sensitivity = np.mean(np.abs(means[1:] - means[0]) / (DISPLACEMENTS_MM[1:] * errors[1:]))
    is_monotonic = bool((worsening_sign * np.diff(means) > 0).all())
    monotonic_draws = f"{(worsening_sign * np.diff(values) > 0).all(axis=1).sum()} of {len(values)}"
    return [data_set, measure, *(f"{mean:.4f}" for mean in means), is_monotonic, monotonic_draws, sensitivity]


def plot_responses(results, path):
    from matplotlib import pyplot

    figure, axes_grid = pyplot.subplots(len(results), 3, figsize=(10, 2.7 * len(results)), layout="constrained")
    for axes_row, (data_set, responses) in zip(axes_grid, results.items(), strict=True):
        for axes, title in zip(axes_row, ("overlap", "specificity", "generalisation"), strict=True):
            for measure in [measure for measure in responses if measure.startswith(title)]:
                values, label = responses[measure][..., 0], measure.partition(", ")[2] or "no noise"
                axes.errorbar(
                    DISPLACEMENTS_MM, values.mean(axis=0), values.std(axis=0, ddof=1), marker=".", label=label
                )
            axes.set(title=f"{data_set}: {title}", xlabel="mean displacement, mm")
        axes_row[1].legend()
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10, help="the number of images of each data set")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peer's registrations between runs")
    parser.add_argument("--plot", type=Path, default=FIGURES / "assessment-validation.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.cache = options.cache or Path(temporary_directory)
        results = {data_set: measure_responses(data_set, options) for data_set in DATA_SETS}
    level_columns = [f"{displacement:g} mm" for displacement in DISPLACEMENTS_MM]
    print_table(
        ["Data", "Measure", *level_columns, "Monotonic", "Monotonic draws", "Sensitivity"],
        [build_table_row(data_set, *item) for data_set, responses in results.items() for item in responses.items()],
    )
    options.plot.parent.mkdir(exist_ok=True)
    plot_responses(results, options.plot)


if __name__ == "__main__":
    main()
