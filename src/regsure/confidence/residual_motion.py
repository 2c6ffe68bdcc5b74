"""The non-rigid motion that remains at a pose, in the form in which the error radius and the verdict use it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..linear.alignment import Alignment
from .error_model import ScalarMap
from .pose_estimate import LOCAL_METRIC, Optimum, build_final_problem
from .residual_field import estimate_residual_field
from .residual_variance import estimate_residual_variance

# A field is not fitted to a clean match with less motion than this, because it could not pass its own threshold.
_MIN_FIELD_DISPLACEMENT_VOXELS = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class NonRigidMotion:
    """Significant non-rigid motion. Exactly one of ``variance`` and ``bound`` is given.

    Attributes
    ----------
    displacement : float
        The largest displacement, in mm.
    position : ndarray, shape (d,)
        The fixed point at which it occurs.
    is_large : bool
        Whether it exceeds a voxel.
    variance, bound : ScalarMap or None
        The ``residual_variance`` and the ``residual_bound`` of a ``LinearErrorModel``.
    """

    displacement: float
    position: np.ndarray
    is_large: bool
    variance: ScalarMap | None = None
    bound: ScalarMap | None = None


def assess_non_rigid_motion(
    alignment: Alignment, matrix: np.ndarray, local_optimum: Optimum | None = None
) -> NonRigidMotion | None:
    """Measure the non-rigid motion at the pose ``matrix``. Return ``None`` if there is no evidence of any.

    Motion of less than a voxel is measured by its variance, and larger motion by fitting a field. ``local_optimum``
    is the local metric's problem and state at about that pose, if they are known already.
    """
    if local_optimum is None and (problem := build_final_problem(alignment, LOCAL_METRIC, matrix)) is not None:
        local_optimum = Optimum(problem, problem.evaluate(matrix))
    variance = local_optimum and estimate_residual_variance(alignment, *local_optimum)
    voxel_size, dimension = alignment.pair.finest_spacing, alignment.pair.sampled_dimension
    max_displacement = _compute_displacement_limit(alignment)
    small_motion = None
    if variance:
        peak_variance, position = variance.find_peak()
        # The variance is a local mean, so it counts as large only at twice the limit for a located displacement.
        displacement = float(np.sqrt(dimension * peak_variance))
        is_large = displacement > 2 * max_displacement
        small_motion = NonRigidMotion(
            displacement=displacement, position=position, is_large=is_large, variance=variance
        )
    if alignment.is_clean and (
        small_motion is None or small_motion.displacement < _MIN_FIELD_DISPLACEMENT_VOXELS * voxel_size
    ):
        return small_motion
    field = estimate_residual_field(alignment, matrix)
    if field is None or not field.is_displaced.any():
        return small_motion
    displacement, position = ScalarMap(field.lengths * field.is_displaced, field.grid).find_peak()
    is_large = displacement > max_displacement
    if small_motion is not None and not is_large:
        return small_motion
    return NonRigidMotion(displacement=displacement, position=position, is_large=is_large, bound=field.compute_bound())


def _compute_displacement_limit(alignment: Alignment) -> float:
    """Return one voxel in mm, plus the half slice by which thick slices can displace an oblique surface."""
    pair = alignment.pair
    grids = (pair.fixed.volume.grid, pair.moving.volume.grid)
    slice_thickness = max(float(grid.spacing[np.array(grid.shape) > 1].max()) for grid in grids)
    return pair.finest_spacing + max(0.0, slice_thickness - pair.finest_spacing) / 2
