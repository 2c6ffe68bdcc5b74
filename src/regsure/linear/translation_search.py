"""Exhaustive search over translations, by FFT cross-correlation of gradient orientations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.parallel import map_in_threads
from ..images.grid import Grid, apply_affine, build_homogeneous_matrix
from ..images.interpolation import resample_affine
from ..images.smoothing import compute_gradient
from ..images.volume import Volume
from ..metrics.orientation import compute_orientation_channels, compute_typical_magnitude
from .image_pair import ImagePair

_MAX_SHIFT_COUNT = 160_000  # Limits one FFT to a few milliseconds. A larger search uses a coarser spacing.
# Fraction of the smaller image's edge energy. Smaller overlaps are scored as if they had this size, because they can
# correlate strongly by chance. Chosen on the rigid_starts benchmark.
_MIN_OVERLAP = 0.15
_MAX_OUTLINE_POINT_COUNT = 3000  # Enough to find the bounding box of a sampling mask at any rotation.
_PEAK_RADIUS = 2  # Voxels. Shifts this close to a peak belong to that peak.


class Peak(NamedTuple):
    """A pose ``matrix`` and its ``score``: the correlation times the square root of the overlap's edge energy."""

    score: float
    matrix: np.ndarray


def build_bounding_grid(points: np.ndarray, axes: np.ndarray, spacing: float) -> Grid:
    """Build the isotropic grid along the unit vectors ``axes`` (columns) that spans ``points``, shape ``(d, n)``."""
    coordinates = axes.T @ points
    shape = np.round(np.ptp(coordinates, axis=1) / spacing).astype(int) + 1
    origin = (coordinates.min(axis=1) + coordinates.max(axis=1) - (shape - 1) * spacing) / 2
    return Grid(tuple(shape.tolist()), build_homogeneous_matrix(axes * spacing, axes @ origin))


class TranslationSearch:
    """Scores all translations of the moving image at a pyramid level of at least ``spacing`` mm."""

    def __init__(self, pair: ImagePair, spacing: float) -> None:
        self._pair = pair
        self._axes = pair.fixed.volume.grid.axes
        fixed_points = pair.fixed.sampling_mask.compute_points(_MAX_OUTLINE_POINT_COUNT)
        self._moving_points = pair.moving.sampling_mask.compute_points(_MAX_OUTLINE_POINT_COUNT)
        shift_range = np.ptp(self._axes.T @ fixed_points, axis=1) + np.ptp(self._moving_points, axis=1).max()
        while np.prod(shift_range / spacing) > _MAX_SHIFT_COUNT:
            spacing *= 2**0.5
        self._spacing = spacing
        self._fixed_grid = build_bounding_grid(fixed_points, self._axes, spacing)
        self._fixed_features = self._compute_features(pair.fixed.get_level(spacing), self._fixed_grid, None)
        self._fixed_spectra: dict[tuple[int, ...], np.ndarray] = {}

    def find_peaks(self, matrix: np.ndarray, peak_count: int) -> list[Peak]:
        """Find the best distinct poses that differ from ``matrix`` by a translation, best first."""
        fixed_grid = self._fixed_grid
        moving_points = apply_affine(np.linalg.inv(matrix), self._moving_points)
        moving_grid = build_bounding_grid(moving_points, self._axes, self._spacing)
        scores = self._score_shifts(
            self._compute_features(self._pair.moving.get_level(self._spacing), moving_grid, matrix)
        )
        shape, peaks = np.array(scores.shape), []
        for _ in range(peak_count):
            index = np.array(np.unravel_index(scores.argmax(), scores.shape))
            shift = np.where(index >= (shape + moving_grid.shape - fixed_grid.shape) / 2, index - shape, index)
            offset = moving_grid.compute_points(shift[:, None].astype(float))[:, 0] - fixed_grid.to_physical[:-1, -1]
            peaks.append(Peak(float(scores.max()), matrix @ build_homogeneous_matrix(np.eye(len(shape)), offset)))
            neighbourhood = (index[:, None] + np.arange(-_PEAK_RADIUS, _PEAK_RADIUS + 1)) % shape[:, None]
            scores[np.ix_(*neighbourhood)] = -np.inf
        return peaks

    def find_best_peaks(self, matrices: Sequence[np.ndarray], peak_count: int) -> list[Peak]:
        """Find the best poses over all translations of all ``matrices``, best first."""
        peak_lists = map_in_threads(lambda matrix: self.find_peaks(matrix, 2), matrices)
        return sorted((peak for peaks in peak_lists for peak in peaks), key=lambda peak: -peak.score)[:peak_count]

    def _compute_features(self, volume: Volume, grid: Grid, matrix: np.ndarray | None) -> np.ndarray:
        """Return the orientation channels on ``grid``, followed by their energy and by the data weight."""
        weights = volume.compute_sample_weights()
        weights = np.ones_like(volume.values) if weights is None else weights / weights.max()
        weights = resample_affine(weights, volume.grid, grid, matrix, outside=0.0)
        gradient = compute_gradient(resample_affine(volume.values, volume.grid, grid, matrix))
        if self._pair.fixed_is_thin:
            gradient[np.argmin(self._pair.fixed.volume.grid.shape)] = 0
        has_data = weights > 0.5
        edge_threshold = compute_typical_magnitude(gradient[:, has_data]) if has_data.any() else 1.0
        channels = compute_orientation_channels(gradient, edge_threshold)
        return np.array([*channels, (channels**2).sum(axis=0), np.ones_like(weights)]) * weights

    def _score_shifts(self, moving_features: np.ndarray) -> np.ndarray:
        """Return the score of each circular shift."""
        lengths = np.array([self._fixed_grid.shape, moving_features.shape[1:]])
        # The padding is incomplete: wrap-around only mixes shifts whose overlap is below _MIN_OVERLAP.
        shape = tuple((-(-(lengths.sum(axis=0) - lengths.min(axis=0) // 4) // 8) * 8).tolist())
        axes = range(1, 1 + len(shape))
        if shape not in self._fixed_spectra:
            self._fixed_spectra[shape] = np.fft.rfftn(self._fixed_features, shape, axes).conj()
        fixed, moving = self._fixed_spectra[shape], np.fft.rfftn(moving_features, shape, axes)
        spectra = np.array([(fixed[:-2] * moving[:-2]).sum(axis=0), fixed[-2] * moving[-1], fixed[-1] * moving[-2]])
        products, fixed_energy, moving_energy = np.fft.irfftn(spectra, shape, axes)
        min_energy = _MIN_OVERLAP * min(self._fixed_features[-2].sum(), moving_features[-2].sum())
        return products / np.sqrt(np.sqrt(np.maximum(fixed_energy * moving_energy, min_energy**2) + 1e-20))
