"""Surface and centroid distances between regions, in mm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..images.grid import Grid
from ..labels.run_length import RunLengthRegion, compute_centroid, decode_region, get_box_start

Point = tuple[float, ...]


class SurfaceDistances(NamedTuple):
    """Statistics, in mm, of the distances from each surface to the other, pooled over both directions."""

    hausdorff: float
    hd95: float
    mean_surface_distance: float


def compute_surface_points(region: RunLengthRegion, grid: Grid) -> np.ndarray:
    """Compute the centres of the region's voxels that have a face neighbour outside it.

    A voxel is inside from a membership of 0.5. An axis of length 1 has no faces, so a single slice has an outline.

    Returns
    -------
    ndarray, shape (n, dimension)
        Positions in mm along the array axes of ``grid``.
    """
    if not region.volume:
        return np.empty((0, grid.dimension))
    memberships, box = decode_region(region, grid.shape, margin=1)
    is_inside = (memberships >= 0.5).ravel()
    is_interior = is_inside.copy()
    for axis in np.flatnonzero(np.array(grid.shape) > 1):
        stride = math.prod(memberships.shape[axis + 1 :])
        is_interior[stride:-stride] &= is_inside[: -2 * stride] & is_inside[2 * stride :]
    indices = np.column_stack(np.unravel_index(np.flatnonzero(is_inside & ~is_interior), memberships.shape))
    return (indices + get_box_start(box)) * grid.spacing


def build_search_tree(points: np.ndarray) -> Any:
    """Build a k-d tree of ``points``, shape (n, dimension), with settings that favour a short build time."""
    from scipy.spatial import cKDTree

    return cKDTree(points, leafsize=32, balanced_tree=False)


def compute_surface_distances(regions: Sequence[RunLengthRegion], grid: Grid) -> SurfaceDistances | None:
    """Compute the distances between the surfaces of two regions, or return ``None`` if one has no surface."""
    points_a, points_b = (compute_surface_points(region, grid) for region in regions)
    if not points_a.size or not points_b.size:
        return None
    distances_to_a, _ = build_search_tree(points_a).query(points_b)
    distances_to_b, _ = build_search_tree(points_b).query(points_a)
    distances = np.concatenate([distances_to_a, distances_to_b])
    return SurfaceDistances(float(distances.max()), float(np.percentile(distances, 95)), float(distances.mean()))


def compute_centroids(regions: Sequence[RunLengthRegion], grid: Grid) -> tuple[tuple[Point | None, ...], float | None]:
    """Compute the centroids of one label in several maps.

    Returns
    -------
    centroids : tuple
        For each map a point in LPS mm, or ``None`` if its region is empty.
    distance : float or None
        Mean distance between two centroids, in mm; ``None`` if fewer than two exist.
    """
    indices = [compute_centroid(region, grid.shape) for region in regions if region.volume]
    points = grid.compute_points(np.array(indices).T).T
    remaining_points = iter(points.tolist())
    centroids = tuple(tuple(next(remaining_points)) if region.volume else None for region in regions)
    if len(points) < 2:
        return centroids, None
    distances = np.sqrt(sum(np.subtract.outer(coordinates, coordinates) ** 2 for coordinates in points.T))
    return centroids, float(distances.sum() / (len(points) * (len(points) - 1)))
