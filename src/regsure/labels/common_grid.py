"""The grid on which several label maps are compared or fused."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid
from ..transforms.inversion import unmap_points
from ..transforms.matrices import extract_inverse_matrix
from .label_map import LabelMap
from .label_resampling import HEADER_TOLERANCE_VOXELS, validate_mapped_points
from .run_length import compute_region_box, compute_union

logger = logging.getLogger(__name__)

MAX_COMMON_VOXEL_COUNT = 1 << 28  # One float32 array on such a grid takes 1 GB.
EXTENT_SAMPLES_PER_AXIS = 5  # More than the corners, because a non-linear transform bends the faces of a grid.


class _Footprint(NamedTuple):
    """A map's grid in the common space and, if it has a transform, points (dimension, n) that span it there, in mm."""

    grid: Grid
    extent_points: np.ndarray | None


def compute_common_grid(label_maps: Sequence[LabelMap], transforms: Sequence[sitk.Transform | None]) -> Grid:
    """Compute the finest grid of the maps that have no transform, extended to contain all maps.

    The result does not depend on the order of the maps.

    Parameters
    ----------
    label_maps : sequence of LabelMap
        Maps of one dimension.
    transforms : sequence of SimpleITK.Transform or None
        For each map, from points of the common space to points of the map. One is held at a time.

    Returns
    -------
    Grid
        It covers the fields of view or, if that takes too many voxels, only the labels.
    """
    non_empty_indices = [
        index
        for index, label_map in enumerate(label_maps)
        if any(region.volume for region in label_map.regions.values())
    ]
    if not non_empty_indices:
        return label_maps[0].grid
    max_voxel_count = max(MAX_COMMON_VOXEL_COUNT, *(label_map.grid.size for label_map in label_maps))
    for get_grid in (lambda label_map: label_map.grid, _crop_grid_to_labels):
        footprints = [_compute_footprint(get_grid(label_maps[index]), transforms[index]) for index in non_empty_indices]
        grid = _compute_enclosing_grid(footprints)
        if grid.size <= max_voxel_count:
            logger.debug("Common grid: shape %s, spacing %s mm", grid.shape, grid.spacing)
            return grid
    raise InputError(
        f"The labels are so far apart that their common grid has {grid.size:,} voxels, over the limit of "
        f"{max_voxel_count:,}. Check the origins and transforms of the maps, or choose the grid with --reference (in "
        "Python, reference=)."
    )


def _crop_grid_to_labels(label_map: LabelMap) -> Grid:
    foreground = compute_union(list(label_map.regions.values()))
    return label_map.grid.crop(compute_region_box(foreground, label_map.grid.shape))


def _compute_enclosing_grid(footprints: Sequence[_Footprint]) -> Grid:
    untransformed = [grid for grid, extent_points in footprints if extent_points is None]
    if len(untransformed) == len(footprints) and all(grid.is_close_to(untransformed[0]) for grid in untransformed[1:]):
        return untransformed[0]
    # Voxel volumes are compared to four digits; the matrix breaks ties independently of the order of the maps.
    finest_grid = min(
        untransformed or [footprint.grid for footprint in footprints],
        key=lambda grid: (float(f"{grid.spacing.prod():.4g}"), grid.to_physical.ravel().tolist()),
    )
    points = [_sample_extent(grid, finest_grid) if points is None else points for grid, points in footprints]
    indices = finest_grid.compute_indices(np.hstack(points))
    validate_mapped_points(indices)
    first_index = np.ceil(indices.min(axis=1) - 1 + 2 * HEADER_TOLERANCE_VOXELS)
    last_index = np.floor(indices.max(axis=1) + 1 - 2 * HEADER_TOLERANCE_VOXELS)
    return finest_grid.regrid(last_index - first_index + 1, first_index, 1.0)


def _compute_footprint(grid: Grid, transform: sitk.Transform | None) -> _Footprint:
    if transform is None:
        return _Footprint(grid, None)
    if (field_grid := _find_field_grid(transform)) is None:
        extent_points = unmap_points(transform, _sample_extent(grid, grid))
    else:
        extent_points = field_grid.compute_corners()
    if transform.IsLinear():
        mapped_grid = Grid(grid.shape, extract_inverse_matrix(transform) @ grid.to_physical)
        if np.allclose(mapped_grid.axes.T @ mapped_grid.axes, np.eye(grid.dimension), atol=1e-6):
            return _Footprint(mapped_grid, extent_points)
    return _Footprint(grid, extent_points)


def _sample_extent(grid: Grid, target_grid: Grid) -> np.ndarray:
    """Sample points (dimension, n) over ``grid`` and the margin that interpolation on a finer ``target_grid`` adds."""
    margins = (1 - np.abs(grid.to_index @ target_grid.to_physical)[:-1, :-1].max(axis=1)).clip(0)
    if 1 in target_grid.shape:  # Single slices stay in their plane.
        margins[np.array(grid.shape) == 1] = 0
    axis_indices = [
        np.linspace(-margin, length - 1 + margin, EXTENT_SAMPLES_PER_AXIS)
        for length, margin in zip(grid.shape, margins, strict=True)
    ]
    return grid.compute_points(np.array(list(itertools.product(*axis_indices))).T)


def _find_field_grid(transform: sitk.Transform) -> Grid | None:
    """Return the grid of the displacement field that ``transform`` applies first, which bounds its domain."""
    if transform.IsLinear():
        return None
    transform = transform.Downcast()
    if isinstance(transform, sitk.CompositeTransform):
        return _find_field_grid(transform.GetNthTransform(transform.GetNumberOfTransforms() - 1))
    if isinstance(transform, sitk.DisplacementFieldTransform):
        return Grid.from_image(transform.GetDisplacementField())
    return None
