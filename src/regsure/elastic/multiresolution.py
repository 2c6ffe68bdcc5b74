"""Coarse-to-fine estimation of the displacement field between two stacks."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import numpy as np

from ..core.errors import InputError
from ..core.progress import Progress
from ..core.statistics import compute_geometric_mean
from ..core.validation import validate_choice
from ..images.grid import Grid
from ..images.pyramid import ImagePyramid
from ..images.volume import Volume
from ..transforms.displacement_field import DisplacementField
from ..transforms.folding import remove_folds
from .level_solver import DATA_TERMS, DeformationModel, LevelSolution, LevelSolver, PyramidLevel
from .model_selection import Pilot, select_model
from .penalties import LandmarkCost, RigidityConstraint

logger = logging.getLogger(__name__)

SMOOTHNESS_RANGE = (0.01, 100.0)  # Dimensionless. A design limit of two decades around the default.
MIN_COARSEST_LENGTH = 16  # Voxels along a typical axis. Tuned on the elastic_pairs benchmark.
# The error of a conservative field combines its forward-reverse inconsistency with the distance in voxels by which
# unlike modalities displace an edge. Chosen on aligned and on warped PET/CT, like the exponent of the shrinkage.
EDGE_BIAS_VOXELS, SHRINKAGE_EXPONENT = 0.8, 4


@dataclass(frozen=True)
class ElasticConfig:
    """The settings of `estimate_field`.

    Attributes
    ----------
    data_term : str, optional
        A member of ``DATA_TERMS``. By default it is selected from the images.
    smoothness : float
        Factor on the regularisation weight, within ``SMOOTHNESS_RANGE``.
    use_discrete_search : bool
        Whether the MRF search precedes the refinement at the coarse levels.
    is_symmetric : bool
        Whether the coarse levels are solved in both directions and averaged.
    model : DeformationModel, optional
        Replaces the model selection, and ``data_term``.
    """

    data_term: str | None = None
    smoothness: float = 1.0
    use_discrete_search: bool = True
    is_symmetric: bool = True
    model: DeformationModel | None = None

    def __post_init__(self) -> None:
        if self.data_term is not None:
            object.__setattr__(self, "data_term", validate_choice("data_term", self.data_term, DATA_TERMS))
        low, high = SMOOTHNESS_RANGE
        if not low <= self.smoothness <= high:
            raise InputError(f"`smoothness` is {self.smoothness}. Choose {low:g} to {high:g}; 1 suits most images.")


@dataclass(frozen=True, eq=False)
class ElasticSolution:
    """The result of `estimate_field`.

    Attributes
    ----------
    field : DisplacementField
        Maps the fixed stack to the moving stack, without folds.
    model : DeformationModel
        The model that was selected.
    smoothness : float
        As in the configuration.
    finest : (Volume, Volume)
        The fixed and the moving stack at level 0.
    half_level : PyramidLevel, optional
        Level 1 with its features, if there is one.
    reverse_field : DisplacementField, optional
        An independent registration of the moving stack to the fixed one at level 1, if the pilot has computed one.
    """

    field: DisplacementField
    model: DeformationModel
    smoothness: float
    finest: tuple[Volume, Volume]
    half_level: PyramidLevel | None
    reverse_field: DisplacementField | None = None

    @property
    def data_term(self) -> str:
        return self.model.data_term


def compute_level_spacings(grid: Grid, min_length: int = MIN_COARSEST_LENGTH) -> list[float]:
    """List spacings in mm, doubling from that of ``grid`` while a typical axis keeps ``min_length`` voxels."""
    spacings = [float(grid.spacing.min())]
    extent = compute_geometric_mean(np.array(grid.shape) * grid.spacing)
    while extent / spacings[-1] >= 2 * min_length:
        spacings.append(2 * spacings[-1])
    return spacings


def estimate_field(
    fixed: Volume,
    moving: Volume,
    config: ElasticConfig,
    progress: Progress,
    *,
    landmarks: LandmarkCost | None = None,
    rigidity: RigidityConstraint | None = None,
) -> ElasticSolution:
    """Estimate the field that maps the stack ``fixed`` to the stack ``moving``, which is on the same grid."""
    spacings = compute_level_spacings(fixed.grid)
    solver = LevelSolver(
        ImagePyramid(fixed, spacings),
        ImagePyramid(moving, spacings),
        config.smoothness,
        _LevelProgress(progress, spacings),
        is_symmetric=config.is_symmetric,
        use_discrete_search=config.use_discrete_search,
        landmarks=landmarks,
        rigidity=rigidity,
    )
    if config.model is None:
        pilot = select_model(solver, config.data_term)
    else:
        pilot = Pilot(config.model, solver.solve_levels([], config.model), len(spacings))
    model = pilot.model
    logger.info("Deformable registration on %d levels, from %.3g mm, with %s", len(spacings), spacings[-1], model)
    # A conservative field has too few nodes to gain from a very fine level.
    last_index = 1 if model.is_conservative and solver.is_large and rigidity is None else 0
    solution = solver.solve_levels(range(pilot.level_index - 1, last_index - 1, -1), model, pilot.solution)
    field = solution.field.select_layers(slice(solver.layer_count))
    if model.is_conservative and config.is_symmetric and landmarks is None:
        factor = _compute_shrinkage(solution, spacings[0])
        field = DisplacementField(field.vectors * np.float32(factor), field.control_grid)
    if rigidity is not None:
        field = rigidity.project(field)
    field = DisplacementField(np.ascontiguousarray(field.vectors), field.control_grid)
    if rigidity is not None or solution.reverse_field is not None:  # Projection and averaging can fold the field.
        field = remove_folds(field)
    # Below the coarsest level, both directions start from a common field.
    reverse_field = pilot.solution.reverse_field if len(spacings) == 2 and not model.is_conservative else None
    half_level = solver.levels[1] if len(spacings) > 1 else None
    return ElasticSolution(field, model, config.smoothness, solver.levels[0].stacks, half_level, reverse_field)


def _compute_shrinkage(solution: LevelSolution, voxel_size: float) -> float:
    """Return the factor, from 0 to 1, that removes a field which is hardly larger than its own error."""
    error = math.hypot(solution.inconsistency, EDGE_BIAS_VOXELS * voxel_size)
    factor = 1 - (error / max(solution.mean_displacement, error)) ** SHRINKAGE_EXPONENT
    logger.info(
        "Mean displacement %.3g mm, forward-reverse inconsistency %.3g mm: the field is scaled by %.2f",
        solution.mean_displacement,
        solution.inconsistency,
        factor,
    )
    return factor


class _LevelProgress:
    """Reports a fraction that never falls, although model selection repeats the coarse levels."""

    def __init__(self, progress: Progress, spacings: list[float]) -> None:
        self._progress, self._spacings, self._fraction = progress, spacings, 0.0

    def __call__(self, level_index: int) -> None:
        # Each level takes about half of the time up to its end. Each step covers part of what is left of its range.
        end = 0.5**level_index
        self._fraction = self._fraction + 0.15 * max(0.0, end - self._fraction)
        self._progress(self._fraction, f"Matching at {self._spacings[level_index]:.2g} mm")
