"""Downsampling of grids and volumes, and the multiresolution pyramid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .grid import MIN_AXIS_LENGTH, Grid
from .smoothing import smooth_array
from .volume import Volume

MAX_MAP_VOXEL_COUNT = 1 << 25  # Limits a smooth output map, such as the error map, to 128 MiB of float32.
VOXEL_BLUR = 0.5  # Voxels. The sigma of the Gaussian blur that an image is assumed to have on its own grid.
_MIN_DOWNSAMPLING_FACTOR = 1.2  # A smaller factor adds interpolation blur and saves little time. Not tuned.
_MIN_SIGMA = 0.3  # Voxels. Below this, a Gaussian gives each neighbour a weight under 0.4%.


class ImagePyramid:
    """A volume at several spacings. Each level is computed from the next finer one, when it is first requested.

    Parameters
    ----------
    volume : Volume
        Level 0.
    spacings : sequence of float
        The spacing of every level in mm, finest first. The first entry describes ``volume``.
    blur : float
        The total Gaussian sigma of each coarser level, in its own voxels.
    """

    def __init__(self, volume: Volume, spacings: Sequence[float], blur: float = VOXEL_BLUR) -> None:
        self.spacings = tuple(spacings)
        self._blur = blur
        self._levels = {self.spacings[0]: volume}

    def __len__(self) -> int:
        return len(self.spacings)

    def __getitem__(self, level_index: int) -> Volume:
        return self.get_level(self.spacings[level_index])

    def get_level(self, spacing: float) -> Volume:
        """Return the volume at ``spacing`` mm, which may lie between or above ``spacings``."""
        for level_spacing, level in self._levels.items():
            if math.isclose(spacing, level_spacing, rel_tol=1e-6):
                return level
        finer_spacings = [candidate for candidate in self.spacings if candidate < spacing * (1 - 1e-6)]
        source = self.get_level(max(finer_spacings, default=self.spacings[0]))
        self._levels[spacing] = downsample_volume(source, spacing, self._blur)
        return self._levels[spacing]


def compute_coarse_grid(grid: Grid, spacing: float) -> tuple[Grid, np.ndarray, np.ndarray]:
    """Compute the grid of about ``spacing`` mm over the extent of ``grid``. Coarser axes keep their voxels.

    Returns
    -------
    coarse_grid : Grid
    start, step : ndarray, shape (dimension,)
        Voxel ``i`` of ``coarse_grid`` lies at index ``start + step * i`` of ``grid``.
    """
    lengths = np.array(grid.shape)
    step = np.maximum(1.0, np.minimum(spacing / grid.spacing, lengths / MIN_AXIS_LENGTH))
    step[step < _MIN_DOWNSAMPLING_FACTOR] = 1.0
    shape = np.ceil(lengths / step - 1e-3).astype(int)
    step = lengths / shape
    start = (step - 1) / 2
    return grid.regrid(shape.tolist(), start, step), start, step


def limit_grid_size(grid: Grid, max_voxel_count: int = MAX_MAP_VOXEL_COUNT) -> Grid:
    """Return ``grid``, or a coarser grid over the same extent with at most ``max_voxel_count`` voxels."""
    coarse_grid, spacing = grid, float(grid.spacing.min())
    while coarse_grid.size > max_voxel_count:
        spacing *= 1.25
        coarse_grid = compute_coarse_grid(grid, spacing)[0]
    return coarse_grid


def downsample_volume(volume: Volume, spacing: float, blur: float = VOXEL_BLUR) -> Volume:
    """Resample ``volume`` to about ``spacing`` mm, with a total Gaussian sigma of ``blur`` output voxels.

    Normalised convolution keeps voxels without data from contributing.
    """
    grid, start, step = compute_coarse_grid(volume.grid, spacing)
    target_sigma = blur * np.minimum(np.maximum(spacing / volume.grid.spacing, step), 2 * step)
    sigma = np.sqrt(np.maximum(target_sigma**2 - VOXEL_BLUR**2, 0))
    sigma[(sigma < _MIN_SIGMA) | (np.array(volume.grid.shape) == 1)] = 0

    def downsample_array(array: np.ndarray) -> np.ndarray:
        return smooth_array(array, sigma, shape=grid.shape, start=start, step=step)

    mask = None if volume.mask is None else downsample_array(volume.mask)
    if volume.valid_fraction is None:
        return replace(volume, values=downsample_array(volume.values), grid=grid, mask=mask)
    valid_fraction = downsample_array(volume.valid_fraction)
    values = downsample_array(volume.values * volume.valid_fraction) / np.maximum(valid_fraction, 1e-6)
    return replace(volume, values=values, grid=grid, valid_fraction=valid_fraction, mask=mask)
