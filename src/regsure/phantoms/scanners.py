"""Simulated PET (sinograms, Poisson counts, filtered back-projection) and MR (Rician noise)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..images.grid import Grid
from ..images.smoothing import smooth_array

FWHM_PER_SIGMA = 2.3548  # 2 sqrt(2 ln 2), for a Gaussian.
# Windows on the ramp, as functions of frequency over the Nyquist frequency.
FILTERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hann": lambda x: 0.5 + 0.5 * np.cos(np.pi * x),
    "ramp": np.ones_like,
    "butterworth": lambda x: 1 / np.sqrt(1 + x**10),
    "hamming": lambda x: 0.54 + 0.46 * np.cos(np.pi * x),
    "parzen": lambda x: np.where(x < 0.5, 1 - 6 * x**2 * (1 - x), 2 * (1 - x) ** 3),
    "shepp-logan": lambda x: np.sinc(x / 2),
}


def apply_scanner_resolution(
    values: np.ndarray, grid: Grid, step: int | tuple[int, ...], fwhm: float
) -> tuple[np.ndarray, Grid]:
    """Blur ``values`` by ``fwhm`` mm, and resample them to voxels ``step`` times as large."""
    steps = np.broadcast_to(step, grid.dimension)
    coarse_grid = grid.regrid((np.array(grid.shape) // steps).tolist(), (steps - 1) / 2, steps)
    sigma = fwhm / FWHM_PER_SIGMA / grid.spacing
    return smooth_array(values, sigma, shape=coarse_grid.shape, start=(steps - 1) / 2, step=steps), coarse_grid


def compute_sinograms(activity: np.ndarray) -> np.ndarray:
    """Compute the noise-free sinograms ``(slices, angles, bins)`` of square slices."""
    size = activity.shape[-1]
    return (_build_back_projector(size).T @ activity.reshape(-1, size * size).T).T.reshape(-1, size, size)


def simulate_pet(
    sinograms: np.ndarray, counts: float, rng: np.random.Generator, window: str = "hann", smoothing: float = 0.0
) -> np.ndarray:
    """Reconstruct slices from Poisson samples of ``sinograms``, with ``counts`` events in the most active slice.

    ``smoothing`` is the FWHM, in voxels, of a Gaussian applied afterwards.
    """
    size = sinograms.shape[-1]
    gain = counts / sinograms.sum(axis=(1, 2)).max()
    measured = rng.poisson(sinograms.clip(0).astype(np.float64) * gain) / gain
    # The ramp comes from its spatial kernel, which preserves the mean.
    lag = np.abs(np.fft.fftfreq(2 * size, 1 / (2 * size)))
    kernel = np.where(lag == 0, 0.25, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2)
    response = np.fft.rfft(kernel).real * FILTERS[window](np.linspace(0, 1, size + 1))
    filtered = np.fft.irfft(np.fft.rfft(measured, 2 * size) * response)[..., :size].astype(np.float32)
    slices = (_build_back_projector(size) @ filtered.reshape(-1, size * size).T).T.reshape(-1, size, size) * (
        np.pi / size
    )
    return smooth_array(slices, [smoothing / FWHM_PER_SIGMA] * 3)


def simulate_mr(signal: np.ndarray, noise: float, rng: np.random.Generator) -> np.ndarray:
    """Simulate the magnitude image, with Gaussian noise of standard deviation ``noise`` on both channels."""
    real, imaginary = np.float32(noise) * rng.standard_normal((2, *signal.shape), np.float32)
    return np.hypot(signal + real, imaginary).astype(np.float32)


@functools.lru_cache(maxsize=2)
def _build_back_projector(size: int) -> Any:
    """Build the sparse matrix from a sinogram of ``size`` angles and bins to the pixels of the inscribed circle."""
    from scipy import sparse

    row, column = np.indices((size, size), np.float32).reshape(2, -1, 1) - np.float32((size - 1) / 2)
    angles = np.arange(size, dtype=np.float32) * np.float32(np.pi / size)
    position = (column * np.cos(angles) + row * np.sin(angles) + np.float32((size - 1) / 2)).clip(0, size - 1.001)
    lower_bins = position.astype(np.int32)
    fractions = position - lower_bins.astype(np.float32)
    weights = np.stack([1 - fractions, fractions], axis=-1) * (np.hypot(row, column) < size / 2 - 1)[..., None]
    bins = (lower_bins + size * np.arange(size, dtype=np.int32))[..., None] + np.array([0, 1], np.int32)
    starts = np.arange(size * size + 1) * 2 * size
    return sparse.csr_array((weights.ravel(), bins.ravel(), starts), shape=(size * size, size * size))
