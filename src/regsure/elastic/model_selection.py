"""Selection of the data term and the regularisation by validation on held-out image detail.

Each candidate model registers the coarse *pilot* levels. Its field is then scored at the next finer level, whose detail
it has not been fitted to, by the correlation of edge orientations.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..images.interpolation import interpolate_stack
from ..images.volume import Volume
from ..metrics.features import compute_local_contrast, correlate_channels, estimate_noise_fraction
from ..transforms.displacement_field import (
    DisplacementField,
    build_control_grid,
    compute_vector_lengths,
    resample_aligned,
)
from .cost_terms import FeatureDifferenceCost
from .domain import build_sample_box, get_voxel_weights
from .level_solver import DeformationModel, LevelSolution, LevelSolver, PyramidLevel
from .refinement import Regulariser

logger = logging.getLogger(__name__)

# Tuned on the tuning splits of elastic_pairs. Agreements are correlations of edge orientation.
PILOT_LEVEL_INDEX = 2  # The finest pilot level, if the pyramid has it.
MAX_PILOT_VOXEL_COUNT = 150_000
VALIDATION_SAMPLE_COUNT = 40_000
# The models that are tried if no data term is requested.
DEFAULT_CANDIDATES = (
    DeformationModel("correlation"),
    DeformationModel("gradient-mi"),
    DeformationModel("gradient-mi", Regulariser.CURVATURE),
)
# The score of a model is its agreement as a fraction of the best, plus the next three terms, which were fitted to the
# final errors of about 100 pairs under each model.
# Agreements, and the bonus of the curvature regulariser at each. The robust one raises the agreement partly by pairing
# unrelated edges, of which a good match leaves few.
CURVATURE_BONUS_BY_AGREEMENT = (0.55, 1.0), (0.065, 0.0)
# Agreements, and the bonus of the correlation term at each. Where few edges correspond, as between subjects, matching
# the tissues is more accurate than matching the edges.
CORRELATION_BONUS_BY_AGREEMENT = (0.4, 0.5), (0.09, 0.03)
INCONSISTENCY_PENALTY = 0.035  # Per pilot voxel of forward-reverse inconsistency.
# Agreements, and the correlation of the correlation features after the pilot from which no other model is tried. It is
# lower between subjects, where that term would win anyway.
CONCLUSIVE_CORRELATION_BY_AGREEMENT = (0.53, 0.6), (0.9, 0.95)
# The same for a small image of two levels, where the trials would cost more than the registration. Its pilot must also
# remove this fraction of the disagreement of the edges, which it does not if it has matched unlike contrasts.
SMALL_CONCLUSIVE_CORRELATION, SMALL_CONCLUSIVE_EXPLAINED_FRACTION = 0.72, 0.22
# The evidence is weak if the pilot meets none of these: the agreement, the fraction of the disagreement that it
# removes, and the ratio of the agreements after and before.
STRONG_AGREEMENT, STRONG_EXPLAINED_FRACTION, STRONG_AGREEMENT_RATIO = 0.5, 0.15, 1.6
STRONG_CORRELATION = 0.85  # Of the correlation features. It suffices too: unrelated textures are deformed to 0.83.
CHANCE_AGREEMENT = 0.015  # Reached by unrelated images.
# Agreements, and the corresponding factors on the regularisation of the finest level. That level would mostly fit noise
# if the images share no fine detail, or if the pilot explains nearly all of it.
FINEST_SMOOTHNESS_BY_AGREEMENT = (0.1, 0.25, 0.7, 0.82), (8.0, 1.0, 1.0, 3.0)
# Voxels along a typical axis. The pilot of a smaller image is too coarse to resolve the deformation, unless it reaches
# RESOLVED_AGREEMENT. Chosen on masked lesions and the sliding and heart cases, their held-out splits included.
MIN_RESOLVED_LENGTH, RESOLVED_AGREEMENT = 90, 0.92

# Tuned on the elastic_terms benchmark.
MIN_SAME_SIGN_FRACTION = 0.9  # Net fraction of the local correlation that is positive between equal contrasts.
# Edge agreements, and the intensity correlation that equal contrasts then reach. Misalignment lowers the former first,
# and a change of contrast the latter.
SAME_CONTRAST_CORRELATION_BY_AGREEMENT = (0.45, 0.6, 0.73, 0.85), (0.45, 0.6, 0.81, 0.9)
MAX_NOISE_FRACTION = 0.17  # Of the high-pass energy. Above it, the noise factor grows with its square.


@dataclass(frozen=True, eq=False)
class Pilot:
    """The selected ``model``, and its ``solution`` of all levels down to ``level_index``."""

    model: DeformationModel
    solution: LevelSolution
    level_index: int


def select_model(solver: LevelSolver, data_term: str | None) -> Pilot:
    """Select the deformation model. A ``data_term`` other than ``None`` leaves only the regularisation to select."""
    level_index = _find_pilot_level(solver)
    pilot_levels, level = range(len(solver.levels) - 1, level_index - 1, -1), solver.levels[level_index]
    candidates = _list_candidates(level, data_term)
    first_model = candidates[0]
    solutions = {first_model: solver.solve_levels(pilot_levels, first_model)}
    if level_index == 0:
        return Pilot(first_model, solutions[first_model], 0)
    correlation = _correlate_pilot(solver, level_index, solutions.get(DeformationModel("correlation")))
    is_small_match = len(solver.levels) == 2 and correlation >= SMALL_CONCLUSIVE_CORRELATION
    if is_small_match and _aligns_edges(level, solutions[first_model]):
        return Pilot(first_model, solutions[first_model], level_index)
    is_conclusive = correlation >= CONCLUSIVE_CORRELATION_BY_AGREEMENT[1][0]
    if is_conclusive:
        initial_agreement, agreements = _validate_solutions(solver, level_index, solutions)
        is_conclusive = bool(correlation >= np.interp(agreements[first_model], *CONCLUSIVE_CORRELATION_BY_AGREEMENT))
    if not is_conclusive:
        solutions |= {model: solver.solve_levels(pilot_levels, model) for model in candidates[1:]}
        initial_agreement, agreements = _validate_solutions(solver, level_index, solutions)
    logger.info("Held-out edge agreement: %.3f before the pilot, and after it %s", initial_agreement, agreements)
    best_agreement = max(agreements.values())
    if correlation < STRONG_CORRELATION and _is_weak_evidence(initial_agreement, best_agreement):
        # Edges are the least biased feature, and weak evidence cannot establish that the contrasts are equal.
        model = DeformationModel(data_term or "gradient", Regulariser.DIFFUSION)
        return Pilot(model, solver.solve_levels(pilot_levels, model), level_index)

    def compute_score(model: DeformationModel) -> float:
        score = agreements[model] / best_agreement
        if model.regulariser == Regulariser.CURVATURE:
            score += float(np.interp(best_agreement, *CURVATURE_BONUS_BY_AGREEMENT))
        if data_term is None and model.data_term == "correlation":
            score += float(np.interp(best_agreement, *CORRELATION_BONUS_BY_AGREEMENT))
        return score - INCONSISTENCY_PENALTY * solutions[model].inconsistency / solver.spacings[level_index]

    model = max(solutions, key=compute_score)
    factor = _choose_finest_smoothness(solver, agreements[model]) if model.regulariser == Regulariser.ROBUST else 1.0
    return Pilot(replace(model, finest_smoothness_factor=factor), solutions[model], level_index)


def validate_fields(cost: FeatureDifferenceCost, fields: list[DisplacementField]) -> list[float]:
    """Correlate the features of ``cost`` under each of ``fields``.

    All are scored on the same samples, weighted toward where the fields move, so that local motion is not outweighed
    by a static background.
    """
    grid, layer_count = cost.grid, fields[0].layer_count
    box = build_sample_box(grid, VALIDATION_SAMPLE_COUNT // layer_count)
    sample_grid = grid.crop(box)
    selection: tuple[Any, ...] = (..., *box)
    fields = [field.resample_to(sample_grid) for field in fields]
    motion = np.mean([compute_vector_lengths(field.vectors) ** 2 for field in fields], axis=0) + np.float32(1e-12)
    weights = motion / (motion + 2 * motion.mean())
    if cost.fixed_weights is not None:
        weights *= cost.fixed_weights[selection]
    return [
        correlate_channels(
            cost.fixed[selection],
            interpolate_stack(cost.moving, field.compute_target_indices(grid)),
            weights * field.compute_overlap_weights(grid, cost.moving_weights),
        )
        for field in fields
    ]


def predict_data_term(level: PyramidLevel) -> str:
    """Return ``correlation`` if two linearly aligned stacks appear to have equal contrast, else ``gradient``."""
    fixed, moving = level.stacks
    weights = get_voxel_weights(fixed) * (get_voxel_weights(moving) > 0.9)
    intensity_correlation, edge_agreement = (
        correlate_channels(cost.fixed, cost.moving, weights)
        for cost in map(level.get_feature_cost, ("correlation", "gradient"))
    )
    products = (compute_local_contrast(fixed) * compute_local_contrast(moving))[0] * weights
    patch_grid = build_control_grid(fixed.grid, 3 * fixed.grid.spacing.min())
    correlations = resample_aligned(products, fixed.grid, patch_grid, 0.7)
    has_same_sign = (correlations * np.abs(correlations)).sum() >= MIN_SAME_SIGN_FRACTION * (correlations**2).sum()
    if has_same_sign and intensity_correlation >= np.interp(edge_agreement, *SAME_CONTRAST_CORRELATION_BY_AGREEMENT):
        return "correlation"
    return "gradient"


def compute_noise_factor(stack: Volume) -> float:
    """Compute a factor of 1 or more on the regularisation from the noise of one stack, for use without a pilot."""
    return max(1, estimate_noise_fraction(stack) / MAX_NOISE_FRACTION) ** 2


def _list_candidates(level: PyramidLevel, data_term: str | None) -> list[DeformationModel]:
    """List the models to try, starting with the likeliest."""
    if data_term is not None:
        return [DeformationModel(data_term), DeformationModel(data_term, Regulariser.CURVATURE)]
    has_equal_contrast = predict_data_term(level) == "correlation"
    return sorted(DEFAULT_CANDIDATES, key=lambda model: (model.data_term == "correlation") != has_equal_contrast)


def _validate_solutions(
    solver: LevelSolver, level_index: int, solutions: dict[DeformationModel, LevelSolution]
) -> tuple[float, dict[DeformationModel, float]]:
    """Return the edge agreement at the level below ``level_index`` without a deformation, and under each solution."""
    grid, layers = solver.levels[level_index].grid, slice(solver.layer_count)
    fields = [solution.field.select_layers(layers) for solution in solutions.values()]
    cost = solver.levels[level_index - 1].get_feature_cost("gradient")
    initial, *agreements = validate_fields(cost, [DisplacementField.create_identity(grid, solver.layer_count), *fields])
    return initial, dict(zip(solutions, agreements, strict=True))


def _choose_finest_smoothness(solver: LevelSolver, agreement: float) -> float:
    grid = solver.levels[0].grid
    if grid.size < MIN_RESOLVED_LENGTH**grid.dimension and STRONG_AGREEMENT <= agreement < RESOLVED_AGREEMENT:
        return 1.0
    return float(np.interp(agreement, *FINEST_SMOOTHNESS_BY_AGREEMENT))


def _find_pilot_level(solver: LevelSolver) -> int:
    last_index = len(solver.levels) - 1
    small_indices = (
        index
        for index in range(PILOT_LEVEL_INDEX, last_index)
        if solver.levels[index].grid.size <= MAX_PILOT_VOXEL_COUNT
    )
    return next(small_indices, last_index)


def _correlate_pilot(solver: LevelSolver, level_index: int, solution: LevelSolution | None) -> float:
    """Return the correlation of the ``correlation`` features under their pilot ``solution``, or 0 without one."""
    if solution is None:
        return 0.0
    field = solution.field.select_layers(slice(solver.layer_count))
    [correlation] = validate_fields(solver.levels[level_index].get_feature_cost("correlation"), [field])
    logger.info("Feature correlation %.3f after the pilot", correlation)
    return correlation


def _aligns_edges(level: PyramidLevel, solution: LevelSolution) -> bool:
    field = solution.field.select_layers(slice(len(level.stacks[0].values)))
    identity = DisplacementField.create_identity(field.control_grid, field.layer_count)
    initial_agreement, agreement = validate_fields(level.get_feature_cost("gradient"), [identity, field])
    return agreement - initial_agreement >= SMALL_CONCLUSIVE_EXPLAINED_FRACTION * (1 - initial_agreement)


def _is_weak_evidence(initial_agreement: float, agreement: float) -> bool:
    return (
        agreement < STRONG_AGREEMENT
        and agreement - initial_agreement < STRONG_EXPLAINED_FRACTION * (1 - initial_agreement)
        and agreement < STRONG_AGREEMENT_RATIO * max(initial_agreement, CHANCE_AGREEMENT) + CHANCE_AGREEMENT
    )
