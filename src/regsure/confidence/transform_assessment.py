"""The error model and the findings of a transform that another program made.

The transform is compared with a reference: a registration of the same images whose own error is known. Its error is
its distance from the reference, plus the reference's error.
"""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..core.verdict import Finding, FindingCode, Verdict
from ..images.grid import Grid
from ..images.pyramid import limit_grid_size
from ..transforms.jacobian import JacobianStatistics
from ..transforms.matrices import map_grid
from .calibration import CALIBRATED_LEVEL
from .error_model import ErrorModel, ScalarMap
from .field_error import FieldErrorModel
from .verdict_rules import describe_position

MAX_MAP_POINT_COUNT = 300_000  # Twice the nodes that a deformable reference has at most.
# A distance d and a 95% radius r combine to sqrt(d² + r² + 2 c d r). This c is the one-sided 95% quantile on one axis
# over r, for the calibrated t distribution, so the result is exact for d = 0 and for d much larger than r.
AXIS_QUANTILE_RATIO = 0.55
# In voxels of the coarser image. A mean error of 3 voxels counts as wrong, and the reference may itself be off by 1.
MAX_MEAN_ERROR_VOXELS, MAX_MEAN_DISTANCE_VOXELS = 3.0, 2.0
# A distance of over 3 voxels and twice the reference's radius is a gross error. The limit is 3 of the sampled points.
SIGNIFICANT_RADIUS_RATIO, MAX_GROSS_ERROR_FRACTION = 2.0, 0.003
MAX_FOLDED_FRACTION = 1e-3  # Of the foreground. A design limit: dense fields often fold at a few isolated voxels.


def build_comparison_model(
    transform: sitk.Transform,
    reference: sitk.Transform,
    reference_model: ErrorModel,
    fixed_grid: Grid,
    anatomy_points: np.ndarray,
) -> tuple[FieldErrorModel, ScalarMap]:
    """Return the error model of ``transform``, and its distance in mm from ``reference``, over ``fixed_grid``."""
    grid = limit_grid_size(fixed_grid, MAX_MAP_POINT_COUNT)
    distances = np.linalg.norm(map_grid(transform, grid) - map_grid(reference, grid), axis=0)
    radii = reference_model.compute_point_errors(grid.compute_voxel_centres().T).compute_radii(CALIBRATED_LEVEL)
    combined_radii = np.sqrt(distances**2 + radii**2 + 2 * AXIS_QUANTILE_RATIO * distances * radii)

    def build_map(values: np.ndarray) -> ScalarMap:
        return ScalarMap(values.astype(np.float32).reshape(grid.shape), grid)

    model = FieldErrorModel(
        radius_map=build_map(radii), offset_map=build_map(combined_radii - radii), anatomy_points=anatomy_points
    )
    return model, build_map(distances)


def check_reference_distance(model: FieldErrorModel, distance_map: ScalarMap, voxel_size: float) -> Finding:
    """Grade the distance from the reference over the anatomy, and say where it is largest."""
    distances = distance_map.evaluate(model.anatomy_points)
    radii = model.radius_map.evaluate(model.anatomy_points)
    mean_distance, mean_radius = float(distances.mean()), float(radii.mean())
    is_gross_error = distances > np.maximum(MAX_MEAN_ERROR_VOXELS * voxel_size, SIGNIFICANT_RADIUS_RATIO * radii)
    position_text, position_values = describe_position(model.anatomy_points[distances.argmax()])
    values = {
        "mean_distance_mm": mean_distance,
        "max_distance_mm": float(distances.max()),
        "limit_mm": MAX_MEAN_DISTANCE_VOXELS * voxel_size,
        **position_values,
    }
    message = (
        f"The transform differs from RegSure's own registration of these images by {mean_distance:.3g} mm on average, "
        f"and by {distances.max():.3g} mm near {position_text}."
    )
    if mean_distance - mean_radius > MAX_MEAN_ERROR_VOXELS * voxel_size:
        remedy = "Check the transform's direction and coordinate system, or register again."
        return Finding(FindingCode.MISALIGNED, Verdict.FAILED, f"{message} {remedy}", values)
    if mean_distance > MAX_MEAN_DISTANCE_VOXELS * voxel_size or is_gross_error.mean() > MAX_GROSS_ERROR_FRACTION:
        return Finding(FindingCode.MISALIGNED, Verdict.CHECK, f"{message} Inspect the overlay there.", values)
    return Finding(FindingCode.AGREES_WITH_REFERENCE, Verdict.OK, message, values)


def check_folding(statistics: JacobianStatistics) -> Finding | None:
    """Report a transform that is not one-to-one, or that mirrors the image."""
    if statistics.folded_fraction == 0:
        return None
    position_text, position_values = describe_position(np.array(statistics.minimum_position))
    message = (
        f"The transform folds or mirrors {100 * statistics.folded_fraction:.2g}% of the fixed image's foreground. Its "
        f"Jacobian determinant falls to {statistics.minimum:.2g} near {position_text}."
    )
    severity = Verdict.CHECK if statistics.folded_fraction > MAX_FOLDED_FRACTION else Verdict.OK
    values = {"folded_fraction": statistics.folded_fraction, "limit": MAX_FOLDED_FRACTION, **position_values}
    return Finding(FindingCode.FOLDING, severity, message, values)


def check_landmark_errors(fixed_points: np.ndarray, errors: np.ndarray, voxel_size: float) -> Finding | None:
    """Report a large mean of the ``errors`` (n,) in mm at the landmarks ``fixed_points`` (n, d)."""
    limit = MAX_MEAN_ERROR_VOXELS * voxel_size
    if errors.mean() <= limit:
        return None
    position_text, position_values = describe_position(fixed_points[errors.argmax()])
    message = (
        f"The landmarks are {errors.mean():.3g} mm apart on average, and {errors.max():.3g} mm at {position_text}. "
        "Either the transform or the landmarks are wrong."
    )
    values = {"mean_tre_mm": float(errors.mean()), "limit_mm": limit, **position_values}
    return Finding(FindingCode.LARGE_LANDMARK_ERROR, Verdict.CHECK, message, values)
