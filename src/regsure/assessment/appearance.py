"""The appearance model: one principal component analysis (PCA) of warps and textures together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.parallel import MAX_SERIAL_PRODUCT_SIZE, split_range
from ..images.grid import Grid
from ..images.interpolation import interpolate, interpolate_nearest

# Variances below these are rounding errors of float32 inputs.
MIN_TOTAL_VARIANCE = 1e-9  # Per voxel, in mm² for warps and squared standard deviations for textures.
MIN_MODE_VARIANCE = 1e-7  # Dimensionless: warps and textures each have a total variance of 1.

# These sizes affect speed and memory only.
SAMPLE_BATCH_SIZE = 5  # Samples synthesised in one pass over the modes.
MAX_BATCH_VALUE_COUNT = 1 << 24
GRAM_BLOCK_VALUE_COUNT = 1 << 20
IN_PLACE_BLOCK_WIDTH = 1 << 16
MAX_PRODUCT_WIDTH = 4096


@dataclass(frozen=True, eq=False)
class AppearanceModel:
    """A linear model of shape and intensity.

    Attributes
    ----------
    textures : ndarray, shape (1 + mode_count, *shape)
        The mean registered image, then each mode at one standard deviation.
    warps : ndarray, shape (1 + mode_count, dimension, *warp_grid.shape)
        The mean warp, then each mode, in voxels.
    warp_grid : Grid
        The grid of the warps; its physical space is the index space of the textures.
    loadings : ndarray, shape (image_count, mode_count)
        Orthonormal weights of the images in each mode.
    variance_fractions : ndarray, shape (mode_count,)
        Each mode's fraction of the total variance.
    shape_fractions : ndarray, shape (mode_count,)
        The fraction of each mode's variance that is shape.
    """

    textures: np.ndarray
    warps: np.ndarray
    warp_grid: Grid
    loadings: np.ndarray
    variance_fractions: np.ndarray
    shape_fractions: np.ndarray

    @classmethod
    def from_examples(
        cls,
        textures: np.ndarray,
        warps: np.ndarray,
        warp_grid: Grid,
        mask: np.ndarray,
        spacing: np.ndarray,
        max_mode_count: int,
    ) -> AppearanceModel:
        """Fit the model within ``mask``, with equal total variance of shape and texture.

        ``textures`` and ``warps`` have one entry for each image, and are overwritten. ``spacing`` is in mm.
        """
        image_count = len(textures)
        warp_mask = interpolate_nearest(mask, warp_grid.compute_voxel_centres())
        if not warp_mask.any():
            warp_mask[...] = True
        shape_gram = sum(_compute_gram(warps[:, axis], warp_mask) * length**2 for axis, length in enumerate(spacing))
        shape_gram, texture_gram = (
            gram / np.trace(gram) if np.trace(gram) > MIN_TOTAL_VARIANCE else np.zeros((image_count, image_count))
            for gram in (shape_gram, _compute_gram(textures, mask.ravel()))
        )
        variances, eigenvectors = np.linalg.eigh(shape_gram + texture_gram)
        mode_indices = np.flatnonzero(variances > MIN_MODE_VARIANCE)[::-1][:max_mode_count]
        loadings = eigenvectors[:, mode_indices]
        # The sign of an eigenvector is arbitrary; make its largest entry positive.
        loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(len(mode_indices))])
        weights = np.vstack([np.full(image_count, 1 / image_count), loadings.T / math.sqrt(image_count - 1)])
        return cls(
            textures=_combine_rows_in_place(weights.astype(np.float32), textures),
            warps=_combine_rows_in_place(weights.astype(np.float32), warps),
            warp_grid=warp_grid,
            loadings=loadings,
            variance_fractions=variances[mode_indices] / max(variances.sum(), 1),
            shape_fractions=np.einsum("im,ij,jm->m", loadings, shape_gram, loadings) / variances[mode_indices],
        )

    def draw_coefficients(self, sample_count: int, seed: int) -> np.ndarray:
        """Draw standard normal mode coefficients, shape (sample_count, mode_count).

        They are drawn as weights of the images, so similar models give similar samples whatever their modes' order.
        """
        return np.random.default_rng(seed).standard_normal((sample_count, len(self.loadings))) @ self.loadings

    def sample_warps(self, indices: np.ndarray) -> np.ndarray:
        """Interpolate the warps at voxel ``indices`` (dimension, n), and add ``indices`` to the mean warp."""
        sampled_warps = interpolate(self.warps, self.warp_grid.compute_indices(indices.astype(np.float32)))
        sampled_warps[0] += indices
        return sampled_warps

    def synthesise_images(self, coefficients: np.ndarray, sampled_warps: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, for each row of ``coefficients``, the warped texture at the voxels of ``sample_warps``."""
        weights = np.column_stack([np.ones(len(coefficients)), coefficients]).astype(np.float32)
        for batch in split_range(len(weights), min(SAMPLE_BATCH_SIZE, MAX_BATCH_VALUE_COUNT // self.textures[0].size)):
            textures = _combine_rows(weights[batch], self.textures)
            yield from map(interpolate, textures, _combine_rows(weights[batch], sampled_warps))


def _compute_gram(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the Gram matrix of the mean-centred ``rows``, averaged over the voxels of the flat ``mask``."""
    rows = rows.reshape(len(rows), -1)
    gram = np.zeros((len(rows), len(rows)))
    for columns in split_range(rows.shape[1], GRAM_BLOCK_VALUE_COUNT // len(rows)):
        block = rows[:, columns][:, mask[columns]].astype(np.float64)
        block -= block.mean(axis=0)
        gram += np.einsum("iv,jv->ij", block, block)
    return gram / np.count_nonzero(mask)


def _combine_rows(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compute ``weights @ rows`` as a stack of small products, so that BLAS threads do not compete with the pool."""
    flat_rows = rows.reshape(len(rows), -1)
    output = np.empty((len(weights), flat_rows.shape[1]), np.float32)
    block_width = max(1, min(MAX_SERIAL_PRODUCT_SIZE // weights.size, MAX_PRODUCT_WIDTH))
    stacked_width = flat_rows.shape[1] // block_width * block_width

    def stack_blocks(array: np.ndarray) -> np.ndarray:
        return array[:, :stacked_width].reshape(len(array), -1, block_width).swapaxes(0, 1)

    np.matmul(weights, stack_blocks(flat_rows), out=stack_blocks(output))
    np.matmul(weights, flat_rows[:, stacked_width:], out=output[:, stacked_width:])
    return output.reshape(len(weights), *rows.shape[1:])


def _combine_rows_in_place(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    flat_rows = rows.reshape(len(rows), -1)
    for columns in split_range(flat_rows.shape[1], IN_PLACE_BLOCK_WIDTH):
        flat_rows[: len(weights), columns] = _combine_rows(weights, flat_rows[:, columns])
    return rows[: len(weights)]
