"""A deformable template: from coarse to fine, each member is registered to the mean of the others.

The mean is of the data term's feature channels, not of the intensities. The squared differences from it then sum to
those of all pairs, and it is small where the members disagree. A member is left out of its own target, because its
own features would hold it at its current position. All members move at once, so each takes ``(n - 1) / n`` of its step.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.array_store import ArrayStore, NamedArrays
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..elastic.cost_terms import FeatureDifferenceCost
from ..elastic.domain import RegistrationDomain
from ..elastic.level_solver import LARGE_IMAGE_VOXEL_COUNT
from ..elastic.masking import apply_mask
from ..elastic.model_selection import compute_noise_factor
from ..elastic.multiresolution import compute_level_spacings
from ..elastic.refinement import refine_field
from ..images.grid import Grid
from ..images.pyramid import ImagePyramid, compute_coarse_grid
from ..images.volume import Volume
from ..metrics.features import FEATURE_EXTRACTORS, compute_correlation_features
from ..transforms.displacement_field import DisplacementField, build_control_grid, resample_aligned
from ..transforms.folding import remove_folds
from ..transforms.inversion import invert_field
from .blending import RunningMean, WeightedImage, remove_from_mean
from .image_summary import ImageSummary, MemberSource
from .initialisation import TemplateInitialisation

logger = logging.getLogger(__name__)

# The constants below were chosen on the group_templates benchmark. Weights are dimensionless.
_REGULARISATION_WEIGHT = 1.47
_HESSIAN_SCALE, _POOLING_SIGMA = 0.6, 0.7  # The second is in node spacings.
_WIDE_WINDOW_WEIGHT = 2.4  # Higher than for a pair: between subjects, tissue classes correspond better than texture.
_CONTROL_SPACING_VOXELS, _ITERATION_COUNT, _FINEST_ITERATION_COUNT = 1.4, 6, 4
_LARGE_CONTROL_SPACING_VOXELS, _LARGE_ITERATION_COUNT = 2.0, 3  # At a level above LARGE_IMAGE_VOXEL_COUNT.
_FULL_WEIGHT_COVERAGE = 0.25  # Fraction of the other members that must cover a voxel for it to have full weight.
_ITERATION_OVERHEAD_VOXELS = 20_000  # The constant cost of an iteration, for the progress bar.


@dataclass(frozen=True, eq=False)
class TemplateRound:
    """One update of all members: ``iteration_count`` steps at the pyramid level that has ``grid``."""

    level_index: int
    grid: Grid
    control_grid: Grid
    iteration_count: int


@dataclass(frozen=True, eq=False)
class MeanImage:
    """The ``mean`` of ``member_count`` members."""

    mean: WeightedImage
    member_count: int

    def build_target(self, contribution: WeightedImage | None) -> WeightedImage:
        """Return the mean without a member's ``contribution``, with weight 1 where enough other members have data."""
        if contribution is None:
            target, member_count = self.mean, self.member_count
        else:
            target, member_count = remove_from_mean(self.mean, contribution), self.member_count - 1
        full_weight = np.float32(_FULL_WEIGHT_COVERAGE * member_count)
        return WeightedImage(target.values, np.minimum(target.weight / full_weight, 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class _MemberUpdate:
    """The input of ``_update_member``. Without a ``template``, the field is final for the round."""

    pyramid: NamedArrays
    field: DisplacementField | None
    is_included: bool
    smoothness: float
    template: MeanImage | None
    current_round: TemplateRound | None
    next_round: TemplateRound | None


class TemplateOptimiser:
    """Estimates each member's displacement field over ``initialisation.domain``.

    The result of every task is written to ``checkpoint``, and is not computed again if it is there already.
    ``round_count`` is the number of rounds at each pyramid level.
    """

    def __init__(
        self,
        summaries: Sequence[ImageSummary],
        initialisation: TemplateInitialisation,
        round_count: int,
        runner: TaskRunner,
        checkpoint: ArrayStore,
    ) -> None:
        self._summaries, self._initialisation = summaries, initialisation
        self._runner, self._checkpoint = runner, checkpoint
        self._members = range(len(summaries))
        level_rounds = _plan_levels(initialisation.domain.stack_grid)
        self._rounds = [level_round for level_round in reversed(level_rounds) for _ in range(round_count)]

    def optimise_fields(self, data_term: str, smoothness: float, progress: Progress) -> None:
        """Run all rounds."""
        initialisation = self._initialisation
        build_pyramid = partial(
            _build_feature_pyramid,
            initialisation.domain,
            initialisation.common_coverage,
            data_term,
        )
        self._runner.store_missing_results(
            self._checkpoint,
            [f"pyramid/{member}" for member in self._members],
            build_pyramid,
            lambda member: (self._summaries[member].source, initialisation.matrices[member]),
            progress.create_subrange(0, 0.13),
            "Building the pyramids",
        )
        costs = [plan.iteration_count * (plan.grid.size + _ITERATION_OVERHEAD_VOXELS) for plan in self._rounds]
        progress_bounds = 0.13 + 0.87 * np.cumsum([0, 0, *costs]) / sum(costs)
        template = None
        for round_index in range(-1, len(self._rounds)):
            round_progress = progress.create_subrange(*progress_bounds[round_index + 1 : round_index + 3])
            template = self._run_round(round_index, template, smoothness, round_progress)

    def read_field(self, member: int, round_index: int | None = None) -> DisplacementField:
        """Read a member's field after a round, by default the last."""
        round_index = len(self._rounds) - 1 if round_index is None else round_index
        vectors = self._checkpoint[f"round {round_index}/{member}"]["vectors"]
        return DisplacementField(vectors, self._rounds[round_index].control_grid)

    def load_intensities(self, member: int) -> Volume:
        """Read a member's intensities after its affine stage, over the domain."""
        entry = self._checkpoint.read(f"pyramid/{member}", "intensities", "0 weights")
        return Volume(
            entry["intensities"].astype(np.float32),
            self._initialisation.domain.stack_grid,
            valid_fraction=_unpack_weights(entry, 0),
        )

    def compute_centring_field(self, members: Sequence[int]) -> DisplacementField:
        """Return the inverse of the mean field of ``members``. Composed with it, their fields have a mean of zero."""
        total = sum(self.read_field(member).vectors.astype(np.float64) for member in members)
        mean_field = DisplacementField(np.asarray(total / len(members), np.float32), self._rounds[-1].control_grid)
        return invert_field(remove_folds(mean_field))

    def _run_round(
        self, round_index: int, template: MeanImage | None, smoothness: float, progress: Progress
    ) -> MeanImage | None:
        """Update every member and return the template of the next round. Round -1 only builds the first template."""
        key, is_included = f"round {round_index}", self._initialisation.is_included
        if key in self._checkpoint:
            return MeanImage(WeightedImage(**self._checkpoint[key]), int(is_included.sum()))
        next_round = self._rounds[round_index + 1] if round_index + 1 < len(self._rounds) else None

        def get_arguments(member: int) -> tuple[_MemberUpdate]:
            is_done = round_index < 0 or f"{key}/{member}" in self._checkpoint
            latest_index = round_index if is_done else round_index - 1
            rounds = None if is_done else self._rounds[round_index], next_round if is_included[member] else None
            prefixes = {f"{plan.level_index} " for plan in rounds if plan is not None}
            update = _MemberUpdate(
                pyramid=self._checkpoint.read(f"pyramid/{member}", *prefixes),
                field=None if latest_index < 0 else self.read_field(member, latest_index),
                is_included=is_included[member],
                smoothness=smoothness,
                template=None if is_done else template,
                current_round=rounds[0],
                next_round=rounds[1],
            )
            return (update,)

        displayed_index, running_mean = max(round_index, 0), RunningMean()
        spacing = self._rounds[displayed_index].grid.spacing.min()
        step = f"Round {displayed_index + 1} of {len(self._rounds)}, at {spacing:.2g} mm"
        logger.debug(step)
        tasks = map(get_arguments, self._members)
        results = self._runner.run_tasks(_update_member, tasks, len(self._members), progress, step)
        for member, (field, contribution) in enumerate(results):
            if field is not None:
                self._checkpoint[f"{key}/{member}"] = {"vectors": field.vectors}
            if contribution is not None:
                running_mean.add_image(contribution)
        if next_round is None:
            return None
        self._checkpoint[key] = {"values": running_mean.mean.values, "weight": running_mean.mean.weight}
        return MeanImage(running_mean.mean, int(is_included.sum()))


def _plan_levels(grid: Grid) -> list[TemplateRound]:
    """Return the round for each pyramid level of ``grid``, finest first."""
    rounds = []
    for level_index, spacing in enumerate(compute_level_spacings(grid)):
        grid = compute_coarse_grid(grid, spacing)[0]
        if grid.size > LARGE_IMAGE_VOXEL_COUNT:
            control_spacing, iteration_count = _LARGE_CONTROL_SPACING_VOXELS * spacing, _LARGE_ITERATION_COUNT
        else:
            control_spacing = _CONTROL_SPACING_VOXELS * spacing
            iteration_count = _FINEST_ITERATION_COUNT if level_index == 0 else _ITERATION_COUNT
        rounds.append(TemplateRound(level_index, grid, build_control_grid(grid, control_spacing), iteration_count))
    return rounds


def _build_feature_pyramid(
    domain: RegistrationDomain,
    common_coverage: Volume,
    data_term: str,
    source: MemberSource,
    matrix: np.ndarray,
    progress: Progress,
) -> NamedArrays:
    """Compute a member's features at every level, at reduced precision, and the intensities on which it is scored."""
    stack = apply_mask(domain.resample_to_stack(source.load_volume(), matrix))
    pyramid, noise_factor = ImagePyramid(stack, compute_level_spacings(domain.stack_grid)), compute_noise_factor(stack)
    entry: NamedArrays = {}
    for level_index in range(len(pyramid)):
        progress(level_index / len(pyramid), "")
        level = pyramid[level_index]
        if data_term == "correlation":
            coverage = resample_aligned(common_coverage.values, common_coverage.grid, level.grid)
            features = compute_correlation_features(level, _WIDE_WINDOW_WEIGHT, coverage)
        else:
            features = FEATURE_EXTRACTORS[data_term](level)
        entry[f"{level_index} features"] = features.astype(np.float16)
        entry[f"{level_index} noise factor"] = np.array(noise_factor)
        if (weights := level.compute_sample_weights()) is not None:
            entry[f"{level_index} weights"] = (255 * weights + 0.5).astype(np.uint8)
    entry["intensities"] = stack.values.astype(np.float16)
    return entry


def _unpack_weights(pyramid: NamedArrays, level_index: int) -> np.ndarray | None:
    weights = pyramid.get(f"{level_index} weights")
    return None if weights is None else weights * np.float32(1 / 255)


def _unpack_level(pyramid: NamedArrays, level_index: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the features and the voxel weights of one level of ``_build_feature_pyramid``, in float32."""
    return pyramid[f"{level_index} features"].astype(np.float32), _unpack_weights(pyramid, level_index)


def warp_weighted(
    values: np.ndarray, weights: np.ndarray | None, field: DisplacementField | None, grid: Grid
) -> WeightedImage:
    """Warp a stack on ``grid``, and its voxel ``weights``, by ``field``. ``None`` is the identity."""
    if field is None:
        return WeightedImage(values, np.ones((1, *grid.shape), np.float32) if weights is None else weights)
    overlap_weights = resample_aligned(field.compute_overlap_weights(grid, weights), field.control_grid, grid)
    return WeightedImage(field.warp_stack(values, grid), overlap_weights)


def _update_member(update: _MemberUpdate, progress: Progress) -> tuple[DisplacementField | None, WeightedImage | None]:
    """Return the member's field if it has changed, and its contribution to the next round's template if it has one."""
    field, new_field, plan = update.field, None, update.current_round
    if plan is not None and update.template is not None:
        features, weights = _unpack_level(update.pyramid, plan.level_index)
        initial = field and field.resample_to(plan.control_grid)
        contribution = warp_weighted(features, weights, initial, plan.grid) if update.is_included else None
        target = update.template.build_target(contribution)
        cost = FeatureDifferenceCost(
            plan.grid, target.values, features, target.weight, weights, _HESSIAN_SCALE, _POOLING_SIGMA
        )
        initial = initial or DisplacementField.create_identity(plan.control_grid, 1)
        weight = update.smoothness * _REGULARISATION_WEIGHT * float(update.pyramid[f"{plan.level_index} noise factor"])
        field = refine_field(cost, initial, plan.iteration_count, weight, None, partial(progress, 0.5, ""))
        if update.is_included:
            vectors = field.vectors + (initial.vectors - field.vectors) / np.float32(update.template.member_count)
            field = DisplacementField(vectors, field.control_grid)
        new_field = field
    if (plan := update.next_round) is None:
        return new_field, None
    features, weights = _unpack_level(update.pyramid, plan.level_index)
    return new_field, warp_weighted(features, weights, field and field.resample_to(plan.control_grid), plan.grid)
