"""Calibrate and score the error radius and the verdict of deformable registration.

Usage: error_calibration [calibrate] [score] [verdicts] [dice]

``calibrate`` prints the constants of ``confidence/calibration.py``. ``score`` applies the constants in that file to
other subjects, and then refits with each organ left out. ``verdicts`` and ``dice`` also use no calibration subject.
"""

import functools
import itertools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from scipy import optimize, special, stats

import regsure
from benchmarks.common import get_data_directory, print_table
from benchmarks.error_cases import SECTION_KIND, SPLITS, WARP_KINDS, list_cases, list_failure_cases
from regsure.confidence.calibration import CALIBRATED_LEVEL, SIGNAL_WEIGHTS, predict_radii
from regsure.confidence.error_model import ScalarMap
from regsure.confidence.error_signals import compute_error_signals
from regsure.core.progress import Progress
from regsure.elastic.warped_level import WarpedLevel
from regsure.transforms.matrices import map_points

PINBALL_SOFTNESS = 0.05  # Width of the loss's rounded corner, in natural logarithms.
# Lower bounds on the weights. Where the reverse solution is the right one, the error is the whole distance from it, so
# a weight below 1 could not cover it. The calibration has few such pairs, and few whose error comes from heavy noise,
# which only the relaxation shows.
MIN_WEIGHTS = dict.fromkeys(SIGNAL_WEIGHTS, 0.1) | {"inconsistency": 1.1, "relaxation": 1.15}
FITTED_LEVEL = 0.96  # Above CALIBRATED_LEVEL, because the coverage varies between kinds of data.
KIND_WEIGHTS = {"histology landmarks": 2.0, SECTION_KIND: 0.4}  # Each kind of known warp has the weight 1.
CALIBRATION_AMPLITUDE_SCALES, VERDICT_AMPLITUDE_SCALES = (0.4, 1.6), (0.25, 0.5, 1.5, 2.0)
GROSS_ERROR_VOXELS = 3


@dataclass
class Trial:
    """One registration. ``errors``, ``radii`` and each of ``signals`` have a value in mm for each scored point."""

    organ: str
    kind: str
    verdict: str
    voxel_size: float
    observer_error: float
    errors: np.ndarray
    radii: np.ndarray
    signals: dict | None = None

    @property
    def is_covered(self):
        return self.errors <= np.hypot(self.radii, self.observer_error)

    @property
    def category(self):
        if self.errors.mean() > GROSS_ERROR_VOXELS * self.voxel_size or self.is_covered.mean() < 0.8:
            return "wrong"
        return "right" if self.errors.mean() < self.voxel_size else "between"


def score_result(spec, case, result):
    """Compare a result for ``case`` with its truth."""
    errors = np.linalg.norm(map_points(result.transform, case.fixed_points.T).T - case.moving_points, axis=1)
    voxel_size = max(np.exp(np.log(image.GetSpacing()).mean()) for image in (case.fixed, case.moving))
    radii = result.error_radius(case.fixed_points)
    return Trial(spec.organ, spec.kind, result.verdict, voxel_size, case.observer_error, errors, radii)


def run_trial(spec, with_signals=False):
    case = spec.load()
    result = regsure.register_elastic(case.fixed, case.moving, moving_mask=case.moving_mask, **case.options)
    trial = score_result(spec, case, result)
    if with_signals:
        solution = result.solution
        pair = WarpedLevel.from_stacks(*solution.finest, solution.field)
        signals = compute_error_signals(pair, solution.model, Progress(), solution.reverse_field)
        grid = result.deformation.domain.to_physical_grid(signals.grid)
        scale = abs(np.linalg.det(result.linear_matrix)) ** (1 / grid.dimension)
        trial.signals = {
            name: scale * ScalarMap(values.reshape(grid.shape), grid).evaluate(case.fixed_points)
            for name, values in signals.lengths.items()
        }
    return trial


def run_trials(specs, with_signals=False):
    with ProcessPoolExecutor() as pool:
        return list(pool.map(functools.partial(run_trial, with_signals=with_signals), specs))


def list_scaled_cases(split, amplitude_scales, kinds):
    return [spec for scale in amplitude_scales for spec in list_cases(split, scale) if spec.kind in kinds]


@functools.cache
def run_split(split):
    specs = list_cases(split)
    if split == SPLITS[0]:
        specs += list_scaled_cases(split, CALIBRATION_AMPLITUDE_SCALES, (*WARP_KINDS, SECTION_KIND))
    return run_trials(specs, with_signals=True)


def fit_weights(trials, min_weights=MIN_WEIGHTS):
    """Fit the weights of the signals that ``min_weights`` names, by quantile regression on the log error."""
    point_counts = Counter(trial.kind for trial in trials for _ in trial.errors)
    point_weights = np.concatenate(
        [np.full(len(trial.errors), KIND_WEIGHTS.get(trial.kind, 1) / point_counts[trial.kind]) for trial in trials]
    )
    log_errors = np.log(np.concatenate([trial.errors for trial in trials]) + 1e-9)
    observer_variances = np.concatenate([np.full(len(trial.errors), trial.observer_error**2) for trial in trials])
    squares = np.vstack([np.column_stack([trial.signals[name] ** 2 for name in min_weights]) for trial in trials])

    def compute_loss(weights):
        residuals = log_errors - 0.5 * np.log(squares @ weights**2 + observer_variances)
        losses = PINBALL_SOFTNESS * special.softplus(residuals / PINBALL_SOFTNESS) - (1 - FITTED_LEVEL) * residuals
        return point_weights @ losses

    bounds = [(np.log(weight), None) for weight in min_weights.values()]
    solution = optimize.minimize(lambda logs: compute_loss(np.exp(logs)), np.ones(len(bounds)), bounds=bounds)
    return dict(zip(min_weights, np.exp(solution.x).tolist(), strict=True))


def fit_degrees_of_freedom(error_ratios):
    """Fit a t distribution, halfway between 2D and 3D, to quantiles of the error over the 95% radius."""
    levels = np.array([0.5, 0.8, 0.9, 0.99])

    def compute_loss(degrees_of_freedom):
        quantiles = stats.f.ppf([*levels, CALIBRATED_LEVEL], 2.5, degrees_of_freedom)
        return np.square(0.5 * np.log(quantiles[:-1] / quantiles[-1]) - np.log(np.quantile(error_ratios, levels))).sum()

    return optimize.minimize_scalar(compute_loss, bounds=(2, 50)).x


def compute_auc(scores, is_positive):
    return stats.mannwhitneyu(scores[is_positive], scores[~is_positive])[0] / is_positive.sum() / (~is_positive).sum()


def summarise_coverage(trials):
    """Return the case count, the coverage, and the mean radius over the errors' 95th percentile, in voxels."""
    errors = np.concatenate([trial.errors / trial.voxel_size for trial in trials])
    radii = np.concatenate([np.hypot(trial.radii, trial.observer_error) / trial.voxel_size for trial in trials])
    return [len(trials), f"{np.mean(errors <= radii):.1%}", float(radii.mean() / np.percentile(errors, 95))]


def print_coverage(trials, attribute):
    names = dict.fromkeys(getattr(trial, attribute) for trial in trials)
    rows = [[name, *summarise_coverage([t for t in trials if getattr(t, attribute) == name])] for name in names]
    print_table([attribute.capitalize(), "Pairs", "Coverage", "Width"], rows)


def print_calibration():
    trials = run_split(SPLITS[0])
    weights = fit_weights(trials)
    trials = [replace(trial, radii=predict_radii(trial.signals, weights)) for trial in trials]
    ratios = np.concatenate([trial.errors / trial.radii for trial in trials if trial.kind != SECTION_KIND])
    print_table(["Constant", "Value"], [*weights.items(), ["degrees of freedom", fit_degrees_of_freedom(ratios)]])
    print_coverage(trials, "kind")


def print_scores():
    trials = run_split(SPLITS[1])
    print_coverage(trials, "kind")
    trials = [trial for trial in trials if trial.kind != SECTION_KIND]
    errors, radii = (np.concatenate([getattr(t, name) / t.voxel_size for t in trials]) for name in ("errors", "radii"))
    print(f"AUC for errors over {GROSS_ERROR_VOXELS} voxels: {compute_auc(radii, errors > GROSS_ERROR_VOXELS):.3f}\n")
    refitted_trials = []
    for organ in dict.fromkeys(trial.organ for trial in trials):
        weights = fit_weights([trial for trial in run_split(SPLITS[0]) if trial.organ != organ])
        refitted_trials += [replace(t, radii=predict_radii(t.signals, weights)) for t in trials if t.organ == organ]
    print("With the organ left out of the calibration:")
    print_coverage(refitted_trials, "organ")


def print_verdicts():
    specs = list_scaled_cases(SPLITS[1], VERDICT_AMPLITUDE_SCALES, WARP_KINDS) + list_failure_cases(SPLITS[1])
    trials = [trial for trial in run_split(SPLITS[1]) if trial.kind != SECTION_KIND] + run_trials(specs)
    counts = Counter((trial.category, trial.verdict) for trial in trials)
    verdicts = list(regsure.Verdict)
    rows = [[name, *(counts[name, verdict] for verdict in verdicts)] for name in ("right", "between", "wrong")]
    print_table(["Result", *verdicts], rows)
    for trial in trials:
        if (trial.category, trial.verdict) in (("wrong", "ok"), ("right", "failed")):
            error = trial.errors.mean() / trial.voxel_size
            coverage = trial.is_covered.mean()
            print(f"{trial.verdict}: {trial.organ}, {trial.kind}: {error:.1f} voxels, {coverage:.0%} covered")


def print_dice_correlation():
    rows = []
    for name, subjects in (("hippocampus", slice(20, 100)), ("brain-slices", slice(4, None))):
        directory = get_data_directory(name)
        files = sorted((path.name for path in (directory / "images").iterdir()), key=lambda text: (len(text), text))
        files = files[subjects]
        pairs = list(itertools.combinations(files, 2) if len(files) < 10 else itertools.batched(files, 2))
        radii, dice_scores = [], []
        for pair in pairs:
            result = regsure.register_elastic(*(directory / "images" / file for file in pair))
            fixed_labels, moving_labels = (sitk.ReadImage(directory / "labels" / file) for file in pair)
            shared_labels = np.intersect1d(*map(sitk.GetArrayFromImage, (fixed_labels, moving_labels)))[1:]
            overlap = regsure.overlap(
                [fixed_labels, moving_labels], transforms=[result.transform], labels=shared_labels.astype(int).tolist()
            )
            radii.append(result.typical_radius())
            dice_scores.append(overlap.dice)
        rows.append([name, len(pairs), float(stats.spearmanr(radii, dice_scores)[0])])
    print_table(["Data", "Pairs", "Rank correlation of the typical radius with Dice"], rows)


SECTIONS = {
    "calibrate": print_calibration,
    "score": print_scores,
    "verdicts": print_verdicts,
    "dice": print_dice_correlation,
}
SECTION_NAMES = sys.argv[1:] or list(SECTIONS)

if __name__ == "__main__":
    for section_name in SECTION_NAMES:
        SECTIONS[section_name]()
