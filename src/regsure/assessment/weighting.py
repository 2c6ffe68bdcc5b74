"""Accumulation of labels into one overlap (Crum, Camara and Hill 2006), and its jackknife over maps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..images.grid import Grid
from ..images.smoothing import compute_gradient
from ..labels.run_length import RunLengthRegion, decode_region

VOLUME_EXPONENTS = {"equal": 1, "volume": 0, "inverse-volume": 2}  # A label's weight is volume ** -exponent.
WEIGHTINGS = (*VOLUME_EXPONENTS, "complexity")


def divide_or_fill(numerator: np.ndarray, denominator: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
    """Divide where ``denominator`` is positive, and return ``fill_value`` elsewhere."""
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), fill_value), where=denominator > 0)


def compute_label_weights(weighting: str, volumes: np.ndarray, gradient_sums: np.ndarray) -> np.ndarray:
    """Compute label weights from volumes and gradient sums, each summed over maps. An empty label has weight 0."""
    if weighting == "complexity":
        return divide_or_fill(gradient_sums, volumes, 0.0)
    return divide_or_fill(np.ones(volumes.shape), volumes ** VOLUME_EXPONENTS[weighting] * (volumes > 0), 0.0)


def compute_gradient_magnitude(values: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute the gradient magnitude of an array, per mm. ``spacing`` is in mm, in array order."""
    gradient = compute_gradient(values)
    return np.sqrt(np.einsum("a...,a...,a->...", gradient, gradient, (spacing**-2).astype(gradient.dtype)))


def sum_gradient_in_region(region: RunLengthRegion, grid: Grid, gradient_magnitude: np.ndarray | None) -> float:
    """Sum an image's ``gradient_magnitude`` over a region or, without an image, the region's own gradient magnitude."""
    if not region.volume:
        return 0.0
    if gradient_magnitude is not None:
        memberships, box = decode_region(region, grid.shape)
        return float((memberships * gradient_magnitude[box]).sum(dtype=np.float64))
    # Not weighted by membership: a central difference spreads an edge over both sides, and is 0 on a thin line.
    memberships, _ = decode_region(region, grid.shape, margin=2 * (np.array(grid.shape) > 1))
    return float(compute_gradient_magnitude(memberships, grid.spacing).sum(dtype=np.float64))


@dataclass(frozen=True, eq=False)
class OverlapSums:
    """The sums over voxels from which all overlaps follow. Each array has shape (label_count, map_count).

    Attributes
    ----------
    weighting : {"equal", "volume", "inverse-volume", "complexity"}
        How labels are accumulated.
    volumes : ndarray
        Volume of each region, in voxels.
    intersections_by_map : ndarray
        Summed intersection of each region with the same label in all other maps, in voxels.
    gradient_sums : ndarray
        Gradient magnitude summed over each region; used by ``"complexity"`` only.
    """

    weighting: str
    volumes: np.ndarray
    intersections_by_map: np.ndarray
    gradient_sums: np.ndarray

    @property
    def map_count(self) -> int:
        return int(self.volumes.shape[1])

    @property
    def weights(self) -> np.ndarray:
        """Weight of each label."""
        return compute_label_weights(self.weighting, self.volumes.sum(axis=1), self.gradient_sums.sum(axis=1))

    @property
    def intersections(self) -> np.ndarray:
        """Intersection of each label, summed over pairs of maps."""
        return self.intersections_by_map.sum(axis=1) / 2

    @property
    def unions(self) -> np.ndarray:
        """Union of each label, summed over pairs of maps."""
        return (self.map_count - 1) * self.volumes.sum(axis=1) - self.intersections

    def compute_tanimoto(self) -> float:
        """Compute the Tanimoto coefficient accumulated over labels and pairs."""
        return min(1.0, float(self.weights @ self.intersections / (self.weights @ self.unions)))

    def compute_standard_errors(self) -> tuple[float, np.ndarray]:
        """Compute jackknife standard errors of the accumulated Tanimoto and of each label's.

        An error is NaN if leaving out a map leaves nothing to compare, as with two maps.
        """
        volumes, gradient_sums = _sum_other_maps(self.volumes), _sum_other_maps(self.gradient_sums)
        intersections = (self.intersections[:, None] - self.intersections_by_map).clip(0)
        has_pairs = (volumes > 0) & (self.map_count > 2)
        unions = np.where(has_pairs, (self.map_count - 2) * volumes - intersections, 0)
        weights = compute_label_weights(self.weighting, volumes, gradient_sums)
        accumulated = divide_or_fill((weights * intersections).sum(axis=0), (weights * unions).sum(axis=0))
        scale = np.sqrt(self.map_count - 1)
        return float(scale * accumulated.std()), scale * divide_or_fill(intersections, unions).std(axis=1)

    def compute_map_agreement(self) -> np.ndarray:
        """Compute each map's Tanimoto over the pairs that include it, shape (map_count,)."""
        unions = (self.map_count - 1) * self.volumes + _sum_other_maps(self.volumes) - self.intersections_by_map
        return np.minimum(divide_or_fill(self.weights @ self.intersections_by_map, self.weights @ unions, 0.0), 1)


def _sum_other_maps(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, keepdims=True) - values


def compute_pairwise_terms(
    weighting: str, intersections: np.ndarray, volumes: np.ndarray, gradient_sums: np.ndarray
) -> np.ndarray:
    """Compute one label's weighted intersection and union for each pair on its own, shape (2, map_count, map_count)."""
    pair_volumes = volumes[:, None] + volumes
    intersections = intersections + np.diag(volumes)
    weights = compute_label_weights(weighting, pair_volumes, gradient_sums[:, None] + gradient_sums)
    return weights * np.stack([intersections, pair_volumes - intersections])
