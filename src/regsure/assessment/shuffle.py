"""Shuffle and Euclidean distances between two sets of images (Schestowitz and others).

The shuffle distance from A to B is the mean over voxels x of the smallest ``|A(x) - B(x + offset)|`` in a
neighbourhood. Images are 16-bit integers laid out as tiles with a border, so that each neighbour is a constant offset
in a flat array.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..core.parallel import split_range
from ..images.grid import Grid
from ..images.volume import compute_bounding_box
from ..labels.run_length import get_box_shape, get_box_start

DISTANCES = ("shuffle", "euclidean")
NEIGHBOURHOODS = ("sphere", "box", "slice")

QUANTISATION_LEVELS = 2000  # Integer steps per standard deviation of intensity.
MAX_QUANTISED_VALUE = 16_000  # The difference of two such values fits 16 bits.
MAX_INT32_SUM_LENGTH = 1 << 16  # The sum of this many differences fits 32 bits.
BLOCK_VALUE_COUNT = 1 << 19  # Per numpy call: enough to amortise the GIL, few enough for the cache.
TILE_VOXEL_COUNT = 14**3  # A compromise between the cost of the borders and the number of tiles. Empirical.


def compute_neighbour_offsets(grid: Grid, radius: float, neighbourhood: str) -> np.ndarray:
    """Compute the voxel offsets, shape (n, dimension), shorter in mm than ``radius`` times the smallest spacing.

    ``"box"`` uses the maximum norm. ``"slice"`` is a disc perpendicular to the axis of the largest spacing.
    """
    is_searched_axis = np.array(grid.shape) > 1
    relative_spacing = (grid.spacing / grid.spacing[is_searched_axis].min()).round(3)
    if neighbourhood == "slice" and is_searched_axis.sum() == 3:
        is_searched_axis[relative_spacing.argmax()] = False
    half_widths = np.where(is_searched_axis, math.ceil(radius), 0)
    offsets = np.indices((2 * half_widths + 1).tolist()).reshape(grid.dimension, -1).T - half_widths
    norm_order = np.inf if neighbourhood == "box" else 2
    return offsets[np.linalg.norm(offsets * relative_spacing, norm_order, axis=1) < radius]


@dataclass(frozen=True, eq=False)
class TileLayout:
    """A flat layout of tiles with borders.

    Attributes
    ----------
    indices : ndarray, shape (dimension, n)
        The voxel at each position of the layout.
    is_scored : ndarray of bool, shape (n,)
        Whether the position is in the mask and not in a border.
    flat_offsets : list of int
        The offset of each neighbour within the layout.
    """

    indices: np.ndarray
    is_scored: np.ndarray
    flat_offsets: list[int]

    @classmethod
    def from_mask(
        cls, mask: np.ndarray, offsets: np.ndarray, max_voxel_count: int | None, detail: np.ndarray | None = None
    ) -> TileLayout:
        """Cover ``mask`` with tiles or, if it is larger, about ``max_voxel_count`` of its voxels.

        The sample is stratified by the sum of ``detail`` in each tile, so it represents textured and uniform parts.
        """
        dimension, border, box = mask.ndim, np.abs(offsets).max(axis=0), compute_bounding_box(mask)
        extent = np.array(get_box_shape(box))
        tile_shape = np.minimum(extent, round(TILE_VOXEL_COUNT ** (1 / max(1, (extent > 1).sum()))))
        tile_counts = -(-extent // tile_shape)

        def sum_by_tile(values: np.ndarray) -> np.ndarray:
            padded = np.pad(values, [(0, width) for width in tile_counts * tile_shape - extent])
            tiled = padded.reshape(np.column_stack([tile_counts, tile_shape]).ravel())
            return tiled.sum(axis=tuple(range(1, 2 * dimension, 2)))

        is_occupied = sum_by_tile(mask[box]) > 0
        tile_starts = np.argwhere(is_occupied) * tile_shape
        occupied_count = sample_count = len(tile_starts)
        if max_voxel_count is not None:
            sample_count = math.ceil(occupied_count * max_voxel_count / np.count_nonzero(mask))
        if sample_count < occupied_count:
            tile_detail = sum_by_tile(mask[box] if detail is None else mask[box] * detail[box])[is_occupied]
            ranks = ((np.arange(sample_count) + 0.5) * occupied_count / sample_count).astype(int)
            tile_starts = tile_starts[np.sort(np.argsort(tile_detail, kind="stable")[ranks])]
        elif np.prod(extent + 2 * border) < occupied_count * np.prod(tile_shape + 2 * border):
            tile_starts, tile_shape = np.zeros((1, dimension), int), extent  # One tile has fewer border voxels.
        padded_shape = tile_shape + 2 * border
        local_indices = np.indices(padded_shape).reshape(dimension, 1, -1) - border[:, None, None]
        indices = local_indices + (tile_starts + get_box_start(box)).T[:, :, None]
        clamped = indices.clip(0, np.array(mask.shape)[:, None, None] - 1)
        is_core = (local_indices >= 0) & (local_indices < tile_shape[:, None, None]) & (indices == clamped)
        is_scored = is_core.all(axis=0) & mask[tuple(clamped)]
        strides = [math.prod(padded_shape[axis + 1 :]) for axis in range(dimension)]
        return cls(clamped.reshape(dimension, -1), is_scored.ravel(), (offsets @ strides).tolist())

    def restrict_to(self, mask: np.ndarray) -> TileLayout:
        """Return the same tiles, scored only within ``mask``."""
        return TileLayout(self.indices, self.is_scored & mask[tuple(self.indices)], self.flat_offsets)


def quantise_intensities(values: np.ndarray) -> np.ndarray:
    """Convert standardised intensities to int16, clipped at 8 standard deviations."""
    scaled = values * np.float32(QUANTISATION_LEVELS)
    return np.rint(scaled.clip(-MAX_QUANTISED_VALUE, MAX_QUANTISED_VALUE, out=scaled), out=scaled).astype(np.int16)


def compute_shuffle_distances(samples: np.ndarray, originals: np.ndarray, tiles: TileLayout) -> np.ndarray:
    """Compute shuffle distances in both directions, which share their absolute differences.

    Parameters
    ----------
    samples, originals : ndarray of int16, shape (image_count, n)
        Quantised images in the layout of ``tiles``.
    tiles : TileLayout

    Returns
    -------
    ndarray, shape (2, sample_count, original_count)
        From each sample to each original, and from each original to each sample, in standard deviations.
    """
    length, padding = samples.shape[1], max(tiles.flat_offsets)
    initial_minima = tiles.is_scored * np.int16(np.iinfo(np.int16).max)  # Voxels that are not scored stay at 0.
    sums = np.empty((2, len(samples), len(originals)))
    # The borders separate the samples, so a block of them is one flat array, compared with copies of an original.
    for rows in split_range(len(samples), BLOCK_VALUE_COUNT // length):
        block = samples[rows].ravel()
        padded_copies, padded_differences = np.zeros((2, block.size + 2 * padding), np.int16)
        differences, minima = padded_differences[padding:][: block.size], np.empty((2, block.size), np.int16)
        minima_by_sample = minima.reshape(2, -1, length)
        for index, original in enumerate(originals):
            padded_copies[padding:][: block.size].reshape(-1, length)[...] = original
            minima_by_sample[...] = initial_minima
            for offset in tiles.flat_offsets:
                np.subtract(block, padded_copies[padding + offset :][: block.size], out=differences)
                np.abs(differences, out=differences)
                np.minimum(minima[0], differences, out=minima[0])
                np.minimum(minima[1], padded_differences[padding - offset :][: block.size], out=minima[1])
            chunks = split_range(length, MAX_INT32_SUM_LENGTH)
            partial_sums = [minima_by_sample[..., chunk].sum(axis=-1, dtype=np.int32) for chunk in chunks]
            sums[:, rows, index] = np.sum(partial_sums, axis=0, dtype=np.float64)
    return sums / (QUANTISATION_LEVELS * np.count_nonzero(tiles.is_scored))


def compute_euclidean_distances(samples: np.ndarray, originals: np.ndarray, tiles: TileLayout) -> np.ndarray:
    """Compute root mean square differences, with the arguments and result shape of ``compute_shuffle_distances``."""
    scored_samples = samples[:, tiles.is_scored].astype(np.float64)
    distances = np.empty((len(samples), len(originals)))
    for index, original in enumerate(originals):
        differences = scored_samples - original[tiles.is_scored]
        distances[:, index] = np.sqrt(np.einsum("sv,sv->s", differences, differences) / scored_samples.shape[1])
    return np.stack([distances, distances]) / QUANTISATION_LEVELS
