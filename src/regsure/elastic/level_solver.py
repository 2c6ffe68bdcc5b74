"""Registration of two stacks at one pyramid level, in one direction or in both."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..images.pyramid import ImagePyramid
from ..images.volume import Volume
from ..metrics.features import FEATURE_EXTRACTORS, compute_orientation_features, compute_saliency, equalise_intensities
from ..transforms.displacement_field import (
    DisplacementField,
    build_control_grid,
    compute_vector_lengths,
    resample_aligned,
)
from ..transforms.folding import remove_folds
from ..transforms.inversion import invert_field
from .cost_terms import CostTerm, DataTerm, FeatureDifferenceCost, concatenate_weights
from .discrete_search import compute_saliency_edge_weights, search_displacements
from .jacobi_solver import GridLaplacian
from .mutual_information import MutualInformationCost
from .penalties import LandmarkCost, RigidityConstraint
from .refinement import Regulariser, refine_field

MUTUAL_INFORMATION_TERMS = ("mi", "gradient-mi")
DATA_TERMS = (*FEATURE_EXTRACTORS, *MUTUAL_INFORMATION_TERMS)

# Tuned on the tuning splits of the elastic_pairs benchmark.
LARGE_IMAGE_VOXEL_COUNT = 1_500_000  # A level this large resolves the anatomy so finely that little is left to do.
COARSE_ITERATION_COUNT, FINEST_ITERATION_COUNT = 8, 6
NODE_SPACING_VOXELS = 2
# The wide radius is for 2D levels that a finer search follows. Elsewhere it costs more time, and gains nothing.
SEARCH_RADIUS_VOXELS, WIDE_SEARCH_RADIUS_VOXELS = 3, 6
LEVEL_SMOOTHNESS_FACTOR = 1.3  # Per coarser level, where a wrong match does more harm.
PLANAR_SMOOTHNESS_FACTOR = 1.5  # In 2D, where fewer voxels act on a node.
# From this finest_smoothness_factor on, the finest level of a large image gets sparser nodes.
SMOOTH_FIELD_FACTOR, SMOOTH_FIELD_NODE_SPACING_VOXELS = 2.5, 3
CURVATURE_SMOOTHNESS_FACTOR = 7.0
CONSERVATIVE_NODE_SPACING_VOXELS = 6
CONSERVATIVE_SMOOTHNESS_FACTOR_BY_DIMENSION = {2: 14.0, 3: 1.8}
CONSERVATIVE_HESSIAN_SCALE = 0.3  # Replaces HESSIAN_SCALE: features that hardly correlate give a flat cost.
# The conservative model uses faint edges too, such as those of the skin and lungs in PET.
CONSERVATIVE_GRADIENT_SIGMA, CONSERVATIVE_ENERGY_FLOOR = 0.3, 0.01
SYMMETRY_TOLERANCE = 0.05  # Node spacings. Of the inverse with which a field is averaged; the next level refines it.
STIFFENING_STRAIN_LIMIT = 0.5  # Strain at which half of the extra regularisation of the finest level is left.


@dataclass(frozen=True)
class DeformationModel:
    """What is compared, and how strongly the field is regularised.

    Attributes
    ----------
    data_term : str
        A member of ``DATA_TERMS``.
    regulariser : Regulariser
        Only ``ROBUST`` has a discrete search. With the others, structure that only one image has exerts no force.
        ``DIFFUSION`` gives the conservative model, on a sparse control grid, for images that share little structure.
    finest_smoothness_factor : float
        Factor on the regularisation weight at the finest level.
    """

    data_term: str
    regulariser: Regulariser = Regulariser.ROBUST
    finest_smoothness_factor: float = 1.0

    @property
    def is_conservative(self) -> bool:
        return self.regulariser == Regulariser.DIFFUSION

    @property
    def feature_name(self) -> str:
        """The key of ``FEATURE_EXTRACTORS`` whose features are compared, or accompany mutual information."""
        return "gradient" if self.data_term in MUTUAL_INFORMATION_TERMS else self.data_term


@dataclass(frozen=True, eq=False)
class LevelSolution:
    """A field without folds at one level.

    Attributes
    ----------
    field : DisplacementField
        The forward layers, followed by the reverse layers if both directions were solved.
    inconsistency : float
        Mean distance in mm, weighted by saliency, between the forward field and the inverse of the reverse field before
        they were averaged. It is 0 for one direction.
    mean_displacement : float
        Mean length of the displacements in mm, with the same weights.
    reverse_field : DisplacementField, optional
        The reverse layers before averaging.
    """

    field: DisplacementField
    inconsistency: float = 0.0
    mean_displacement: float = 0.0
    reverse_field: DisplacementField | None = None


class PyramidLevel:
    """The fixed and the moving stack at one resolution, with the features that several steps share."""

    def __init__(self, fixed: Volume, moving: Volume) -> None:
        self.stacks, self.grid = (fixed, moving), fixed.grid
        self._costs: dict[str, FeatureDifferenceCost] = {}

    @cached_property
    def orientations(self) -> list[np.ndarray]:
        return [compute_orientation_features(stack) for stack in self.stacks]

    @cached_property
    def saliency(self) -> np.ndarray:
        """The saliency of the fixed layers, followed by that of the moving layers."""
        return np.concatenate(list(map(compute_saliency, self.stacks, self.orientations)))

    @cached_property
    def equalised_stacks(self) -> tuple[Volume, Volume]:
        return equalise_intensities(self.stacks[0]), equalise_intensities(self.stacks[1])

    def get_feature_cost(self, feature_name: str) -> FeatureDifferenceCost:
        """Return the forward cost for a key of ``FEATURE_EXTRACTORS``. It is built on first use."""
        if feature_name not in self._costs:
            if feature_name == "gradient":
                cost = self._build_cost(self.orientations)
            else:
                cost = FeatureDifferenceCost.from_stacks(*self.stacks, feature_name)
            self._costs[feature_name] = cost
        return self._costs[feature_name]

    def build_faint_cost(self, feature_name: str) -> FeatureDifferenceCost:
        """Build a forward cost in which faint structure counts nearly as much as strong structure."""
        if feature_name != "gradient":
            return FeatureDifferenceCost.from_stacks(*self.equalised_stacks, feature_name)
        parameters = CONSERVATIVE_GRADIENT_SIGMA, CONSERVATIVE_ENERGY_FLOOR
        return self._build_cost([compute_orientation_features(stack, *parameters) for stack in self.equalised_stacks])

    def _build_cost(self, features: list[np.ndarray]) -> FeatureDifferenceCost:
        fixed_weights, moving_weights = (stack.compute_sample_weights() for stack in self.stacks)
        return FeatureDifferenceCost(self.grid, features[0], features[1], fixed_weights, moving_weights)


class LevelSolver:
    """Runs the discrete search and the refinement on the levels of two pyramids. Level 0 is the finest.

    Parameters
    ----------
    fixed, moving : ImagePyramid
        Stacks on one grid.
    smoothness : float
        Factor on the regularisation weight.
    on_iteration : callable
        Called with the level's index before each step. It may raise to cancel.
    is_symmetric : bool
        Whether the coarse levels are solved in both directions and averaged.
    use_discrete_search : bool
        Whether the MRF search precedes the refinement.
    landmarks : LandmarkCost, optional
        A further cost term, in the forward direction.
    rigidity : RigidityConstraint, optional
        A constraint on the forward layers.
    """

    def __init__(
        self,
        fixed: ImagePyramid,
        moving: ImagePyramid,
        smoothness: float,
        on_iteration: Callable[[int], None],
        *,
        is_symmetric: bool,
        use_discrete_search: bool,
        landmarks: LandmarkCost | None,
        rigidity: RigidityConstraint | None,
    ) -> None:
        self.levels = [PyramidLevel(fixed[index], moving[index]) for index in range(len(fixed))]
        self.spacings, self.layer_count = fixed.spacings, len(fixed[0].values)
        self.is_large = fixed[0].values.size > LARGE_IMAGE_VOXEL_COUNT
        self._smoothness = smoothness
        self._on_iteration, self._landmarks, self._rigidity = on_iteration, landmarks, rigidity
        self._is_symmetric, self._use_discrete_search = is_symmetric, use_discrete_search

    def solve_levels(
        self, level_indices: Iterable[int], model: DeformationModel, start: LevelSolution | None = None
    ) -> LevelSolution:
        """Solve the levels in turn, from ``start`` or else from the identity."""
        solution = start or LevelSolution(DisplacementField.create_identity(self.levels[-1].grid, 2 * self.layer_count))
        for level_index in level_indices:
            solution = self._solve_level(level_index, model, solution.field)
        return solution

    def _solve_level(self, level_index: int, model: DeformationModel, field: DisplacementField) -> LevelSolution:
        self._on_iteration(level_index)
        level = self.levels[level_index]
        # The finest level costs more than all others together, and changes the field least.
        is_bidirectional = self._is_symmetric and (level_index > 0 or model.is_conservative or len(self.levels) == 1)
        layers = slice(self.layer_count * (2 if is_bidirectional else 1))
        node_spacing = self._get_node_spacing(level_index, model) * self.spacings[level_index]
        control_grid = build_control_grid(level.grid, node_spacing)
        field = field.select_layers(layers).resample_to(control_grid)
        smoothness = self._compute_smoothness(level_index, model)
        feature_cost, data_term, extra_terms = self._build_cost_terms(level, model, is_bidirectional, smoothness)
        saliency_level = self.levels[min(max(level_index, 1), len(self.levels) - 1)]
        saliency = saliency_level.saliency[layers]
        if self._needs_search(level_index, model):
            is_wide = level.grid.dimension == 2 and (level_index > 1 or len(self.levels) <= 3)
            radius = WIDE_SEARCH_RADIUS_VOXELS if is_wide else SEARCH_RADIUS_VOXELS
            search = search_displacements(feature_cost, field, saliency, radius, smoothness)
            field = field.compose_with(search.extract_best_field().resample_to(control_grid).vectors)
        node_saliency = resample_aligned(saliency, saliency_level.grid, control_grid, 0.5)
        edge_scales = compute_saliency_edge_weights(node_saliency)
        if level_index == 0 and model.finest_smoothness_factor != 1:
            edge_scales *= _compute_stiffening(field, model.finest_smoothness_factor)
        field = refine_field(
            data_term,
            field,
            COARSE_ITERATION_COUNT if level_index > 0 else FINEST_ITERATION_COUNT,
            smoothness,
            edge_scales,
            lambda: self._on_iteration(level_index),
            extra_terms=extra_terms,
            project=None if self._rigidity is None else self._rigidity.project,
            regulariser=model.regulariser,
        )
        field = remove_folds(field)
        if not is_bidirectional:
            return LevelSolution(field)
        # The statistics are taken where both images have structure.
        other_saliency = np.roll(node_saliency, self.layer_count, axis=0)
        weights = (node_saliency * field.warp_stack(other_saliency, control_grid)) ** 2
        weights *= field.compute_overlap_weights(level.grid, feature_cost.moving_weights)
        return _symmetrise_field(field, weights)

    def _compute_smoothness(self, level_index: int, model: DeformationModel) -> float:
        dimension = self.levels[0].grid.dimension
        if model.is_conservative:
            return self._smoothness * CONSERVATIVE_SMOOTHNESS_FACTOR_BY_DIMENSION[dimension]
        planar_factor = PLANAR_SMOOTHNESS_FACTOR if dimension == 2 else 1
        model_factor = CURVATURE_SMOOTHNESS_FACTOR if model.regulariser == Regulariser.CURVATURE else 1
        return self._smoothness * model_factor * planar_factor * LEVEL_SMOOTHNESS_FACTOR**level_index

    def _get_node_spacing(self, level_index: int, model: DeformationModel) -> int:
        """Return the distance between nodes, in voxels of the level."""
        if self._rigidity is not None or self._landmarks is not None:
            return NODE_SPACING_VOXELS
        if model.is_conservative:
            return CONSERVATIVE_NODE_SPACING_VOXELS
        if level_index == 0 and self.is_large and model.finest_smoothness_factor >= SMOOTH_FIELD_FACTOR:
            return SMOOTH_FIELD_NODE_SPACING_VOXELS
        return NODE_SPACING_VOXELS

    def _needs_search(self, level_index: int, model: DeformationModel) -> bool:
        if not self._use_discrete_search or model.regulariser != Regulariser.ROBUST or model.data_term == "mi":
            return False
        if level_index == len(self.levels) - 1:
            # With finer searches to come, the coarsest level is too ambiguous for one. In a small volume, the search
            # reaches no further than the refinement.
            return level_index < 2 and self.levels[0].grid.dimension == 2
        return level_index > 0

    def _build_cost_terms(
        self, level: PyramidLevel, model: DeformationModel, is_bidirectional: bool, smoothness: float
    ) -> tuple[FeatureDifferenceCost, DataTerm, list[CostTerm]]:
        """Return the cost for the discrete search, and the data term and further terms for the refinement."""
        if model.is_conservative:
            feature_cost = replace(level.build_faint_cost(model.feature_name), hessian_scale=CONSERVATIVE_HESSIAN_SCALE)
        else:
            feature_cost = level.get_feature_cost(model.feature_name)
        if model.regulariser != Regulariser.ROBUST:
            feature_cost = replace(feature_cost, fits_gain=True)
        if is_bidirectional:
            feature_cost = feature_cost.append_reverse()
        data_terms: list[DataTerm] = [] if model.data_term == "mi" else [feature_cost]
        if model.data_term in MUTUAL_INFORMATION_TERMS:
            fixed, moving = level.equalised_stacks
            if is_bidirectional:
                fixed, moving = _concatenate_stacks(fixed, moving), _concatenate_stacks(moving, fixed)
            data_terms.append(MutualInformationCost(fixed, moving))
        extra_terms: list[CostTerm] = [*data_terms[1:]]
        if self._landmarks is not None:
            landmarks = replace(self._landmarks, weight=max(1.0, smoothness))
            extra_terms.append(landmarks.append_reverse(self.layer_count) if is_bidirectional else landmarks)
        return feature_cost, data_terms[0], extra_terms


def _compute_stiffening(field: DisplacementField, factor: float) -> np.ndarray:
    """Return ``factor`` at each node, falling to 1 where ``field`` has found sliding or strong contraction."""
    laplacian = GridLaplacian(field.control_grid, field.layer_count)
    squared_strain = laplacian.compute_squared_strain(laplacian.pad_values(field.vectors))
    factors = 1 + (factor - 1) / (1 + (squared_strain / STIFFENING_STRAIN_LIMIT**2) ** 2)
    return factors.reshape(field.vectors.shape[1:])


def _concatenate_stacks(first: Volume, second: Volume) -> Volume:
    weights = concatenate_weights(first.compute_sample_weights(), second.compute_sample_weights())
    return Volume(np.concatenate([first.values, second.values]), first.grid, valid_fraction=weights)


def _symmetrise_field(field: DisplacementField, weights: np.ndarray) -> LevelSolution:
    """Average each direction with the inverse of the other. ``weights`` are per node, for the statistics."""
    grid = field.control_grid
    swapped = DisplacementField(np.roll(field.vectors, field.layer_count // 2, axis=1), grid)
    differences = invert_field(swapped, initial=field, tolerance=SYMMETRY_TOLERANCE).vectors - field.vectors
    averaged = DisplacementField(field.vectors + np.float32(0.5) * differences, grid)
    inconsistency, mean_displacement = (
        float((compute_vector_lengths(vectors) * weights).sum() / (weights.sum() + 1e-12))
        for vectors in (differences, averaged.vectors)
    )
    reverse_field = swapped.select_layers(slice(field.layer_count // 2))
    return LevelSolution(averaged, inconsistency, mean_displacement, reverse_field)
