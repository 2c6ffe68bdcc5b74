"""Deformable registration of two volumes: the linear stage, conversion to stacks, and field estimation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.progress import Progress
from ..images.grid import Grid, apply_affine
from ..images.pyramid import limit_grid_size
from ..images.volume import Volume
from ..linear.image_pair import ImagePair
from ..transforms.displacement_field import DisplacementField, build_control_grid
from ..transforms.folding import remove_folds
from ..transforms.inversion import unmap_points
from ..transforms.matrices import fit_affine_matrix, map_grid
from .deformation import Deformation
from .domain import RegistrationDomain, build_pair_domain
from .initialisation import run_linear_stage
from .level_solver import NODE_SPACING_VOXELS
from .masking import apply_mask
from .multiresolution import ElasticConfig, ElasticSolution, estimate_field
from .penalties import LandmarkCost, RigidityConstraint

AFFINE_FIT_POINT_COUNT = 4000  # Points. Not tuned: the field holds whatever the fit leaves.
LINEAR_STAGE_PROGRESS_FRACTION = 0.15  # About its share of the run time.


@dataclass(frozen=True, eq=False, kw_only=True)
class PairConstraints:
    """What is known about a pair before it is registered.

    Attributes
    ----------
    linear_model : str
        A member of ``LINEAR_MODELS``.
    initial_matrix : ndarray, shape (dimension + 1, dimension + 1), optional
        The pose from which the linear stage starts.
    initial_transform : SimpleITK.Transform, optional
        A non-linear transform from fixed to moving points, which replaces the linear stage.
    landmarks : (ndarray, ndarray), optional
        Corresponding fixed and moving points, each of shape (n, dimension), in LPS mm.
    rigid_mask : ndarray, optional
        1 at the voxels of the fixed volume that move rigidly, and otherwise 0.
    """

    linear_model: str = "auto"
    initial_matrix: np.ndarray | None = None
    initial_transform: sitk.Transform | None = None
    landmarks: tuple[np.ndarray, np.ndarray] | None = None
    rigid_mask: np.ndarray | None = None


def register_volumes(
    fixed: Volume,
    moving: Volume,
    config: ElasticConfig,
    constraints: PairConstraints,
    progress: Progress,
    coarse_pair: ImagePair | None = None,
) -> tuple[Deformation, ElasticSolution]:
    """Register two volumes deformably. ``coarse_pair`` is their `build_coarse_pair`, if the caller has it already.

    Returns
    -------
    deformation : Deformation
        The whole map from fixed to moving points.
    solution : ElasticSolution
        The stacks that were compared and the field between them. The moving stack is already resampled by the linear
        stage or the initial transform.
    """
    initial_transform, linear_model, matrix = (
        constraints.initial_transform,
        constraints.linear_model,
        constraints.initial_matrix,
    )
    if initial_transform is not None:
        linear_model, matrix = "none", _fit_linear_part(initial_transform, fixed.grid)
    linear_progress = progress.create_subrange(0, LINEAR_STAGE_PROGRESS_FRACTION)
    masked_fixed, moving, matrix = run_linear_stage(fixed, moving, linear_model, matrix, linear_progress, coarse_pair)
    domain = build_pair_domain(fixed, moving, matrix)
    initial_field = None if initial_transform is None else _sample_field(initial_transform, matrix, domain)
    stacks = domain.resample_to_stack(masked_fixed), domain.resample_to_stack(moving, matrix, initial_field)
    landmarks = rigidity = None
    if constraints.landmarks is not None:
        landmarks = _build_landmark_cost(*constraints.landmarks, matrix, initial_transform, domain)
    if constraints.rigid_mask is not None:
        mask = domain.resample_to_stack(Volume(constraints.rigid_mask, fixed.grid)).values > 0.25
        axes = matrix[:-1, :-1] @ domain.grid.axes[:, int(domain.is_layered) :]
        rigidity = RigidityConstraint(mask, domain.stack_grid, np.linalg.cholesky(axes.T @ axes).T, initial_field)
    solution = estimate_field(
        apply_mask(stacks[0]),
        apply_mask(stacks[1]),
        config,
        progress.create_subrange(LINEAR_STAGE_PROGRESS_FRACTION, 1),
        landmarks=landmarks,
        rigidity=rigidity,
    )
    field = solution.field
    if initial_field is not None:
        field = remove_folds(initial_field.compose_with(field.resample_to(initial_field.control_grid).vectors))
    return Deformation(matrix, domain, field), solution


def _fit_linear_part(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """Fit the least-squares affine matrix to ``transform`` over ``grid``."""
    sample_grid = limit_grid_size(grid, AFFINE_FIT_POINT_COUNT)
    points = sample_grid.compute_voxel_centres()
    displacements = map_grid(transform, sample_grid) - points
    if not np.isfinite(displacements).all():
        raise InputError("`initial` maps some points to NaN or infinity. Check the step that made it.")
    # Fitting the displacements leaves the identity along an axis of one voxel.
    matrix = fit_affine_matrix(points, displacements)
    matrix[:-1, :-1] += np.eye(grid.dimension)
    if np.linalg.cond(matrix[:-1, :-1]) > 1e3:
        raise InputError("`initial` collapses the fixed image to a plane or a point. Check the step that made it.")
    return matrix


def _sample_field(transform: sitk.Transform, matrix: np.ndarray, domain: RegistrationDomain) -> DisplacementField:
    """Return the field, without folds, for which ``matrix`` after the field approximates ``transform``."""
    control_grid = build_control_grid(domain.stack_grid, NODE_SPACING_VOXELS * domain.stack_grid.spacing.min())
    physical_grid = domain.to_physical_grid(control_grid)
    targets = apply_affine(np.linalg.inv(matrix), map_grid(transform, physical_grid))
    vectors = domain.to_stack_points(targets)[0] - domain.to_stack_points(physical_grid.compute_voxel_centres())[0]
    vectors = vectors.reshape(-1, domain.layer_count, *control_grid.shape).astype(np.float32)
    return remove_folds(DisplacementField(vectors, control_grid))


def _build_landmark_cost(
    fixed_points: np.ndarray,
    moving_points: np.ndarray,
    matrix: np.ndarray,
    initial_transform: sitk.Transform | None,
    domain: RegistrationDomain,
) -> LandmarkCost:
    if initial_transform is None:
        aligned_points = apply_affine(np.linalg.inv(matrix), moving_points.T)
    else:
        aligned_points = unmap_points(initial_transform, moving_points.T)
    stack_points, layers = domain.to_stack_points(fixed_points.T)
    return LandmarkCost(stack_points, domain.to_stack_points(aligned_points)[0], layers)
