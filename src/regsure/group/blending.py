"""Resampling of group members to the template grid, and their running weighted mean and variance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.parallel import map_in_threads, split_range, split_rows
from ..images.grid import MIN_AXIS_LENGTH, Grid
from ..images.interpolation import compute_affine_indices, interpolate, resample_affine
from ..images.pyramid import downsample_volume
from ..images.volume import Volume

_CHUNK_VOXEL_COUNT = 1 << 16  # The temporaries of this many voxels fit in the CPU cache.
_STATISTICS_VOXEL_COUNT = 50_000  # Gives a mean and a standard deviation to within 0.5%.
# Fraction of an image's length over which its weight rises from each face; hides a mosaic's seams. Origin unknown.
_FEATHER_FRACTION = 0.1
_MASKED_OUT_WEIGHT = 1e-3  # Dimensionless. A masked-out voxel is visible only where no other image has data.
_MAX_UNFILTERED_SPACING_RATIO = 1.5  # Target over source spacing. Above it, the source is low-pass filtered first.


@dataclass(frozen=True, eq=False)
class WeightedImage:
    """An image on the template grid with a weight for each voxel.

    Attributes
    ----------
    values : ndarray, shape (..., *weight.shape)
        Intensities. Leading axes are feature channels.
    weight : ndarray
        Non-negative weight of each voxel; 0 where the image has no data.
    """

    values: np.ndarray
    weight: np.ndarray

    def rescale(self, intensity_scaling: np.ndarray) -> WeightedImage:
        """Return ``gain * values + offset`` for ``intensity_scaling = (gain, offset)``."""
        gain, offset = np.asarray(intensity_scaling, np.float32)
        return WeightedImage(self.values * gain + offset, self.weight)

    def fit_intensity_scaling(self, target: WeightedImage) -> np.ndarray:
        """Return the (gain, offset) that gives this image the mean and variance of ``target`` in their overlap."""
        subsample = slice(None, None, max(1, self.values.size // _STATISTICS_VOXEL_COUNT) | 1)
        weight = self.weight.ravel()[subsample] * np.minimum(target.weight.ravel()[subsample], 1) + 1e-12
        values = np.array([self.values.ravel()[subsample], target.values.ravel()[subsample]], float)
        means = np.average(values, axis=1, weights=weight)
        deviations = np.sqrt(np.average((values - means[:, None]) ** 2, axis=1, weights=weight)) + 1e-4
        gain = deviations[1] / deviations[0]
        return np.array([gain, means[1] - gain * means[0]])


def resample_weighted(
    volume: Volume, grid: Grid, matrix: np.ndarray, displacements: tuple[np.ndarray, Grid] | None = None
) -> WeightedImage:
    """Sample ``volume`` at ``matrix @ (x + u(x))`` for each voxel ``x`` of ``grid``, with one interpolation.

    Parameters
    ----------
    volume : Volume
        The source image. Its mask and missing voxels lower the weight.
    grid : Grid
        The target grid.
    matrix : ndarray, shape (d + 1, d + 1)
        Maps target points to source points, in LPS mm.
    displacements : (ndarray of shape (d, *field_grid.shape), Grid), optional
        The field ``u`` in LPS mm, and its grid. By default ``u`` is zero.
    """
    if volume.grid.spacing.min() < grid.spacing.min() / _MAX_UNFILTERED_SPACING_RATIO:
        volume = downsample_volume(volume, float(grid.spacing.min()))
    to_source_index = volume.grid.to_index @ matrix
    index_offsets = None
    if displacements is not None:
        vectors, field_grid = displacements
        index_vectors = np.einsum("ij,j...->i...", to_source_index[:-1, :-1].astype(np.float32), vectors)
        index_offsets = resample_affine(index_vectors, field_grid, grid)
    output = WeightedImage(np.empty(grid.shape, np.float32), np.ones(grid.shape, np.float32))

    def resample_rows(rows: slice) -> None:
        indices = compute_affine_indices(to_source_index @ grid.to_physical, grid.shape, rows)
        if index_offsets is not None:
            indices += index_offsets[:, rows]
        values, weight = interpolate(volume.values, indices), output.weight[rows]
        for axis_indices, length in zip(indices, volume.grid.shape, strict=True):
            border_distance = length / 2 - np.abs(axis_indices - (length - 1) / 2)
            if length < MIN_AXIS_LENGTH:
                weight *= border_distance > 0
            else:
                weight *= (border_distance / max(1.0, _FEATHER_FRACTION * length)).clip(0, 1)
        if volume.valid_fraction is not None:
            valid_fraction = interpolate(volume.valid_fraction, indices)
            values /= np.maximum(valid_fraction, 0.5)
            weight *= (2 * valid_fraction - 1).clip(0)
        if volume.mask is not None:
            weight *= np.maximum(interpolate(volume.mask, indices), _MASKED_OUT_WEIGHT)
        output.values[rows] = values

    map_in_threads(resample_rows, split_rows(grid.shape))
    return output


class RunningMean:
    """The weighted mean, and optionally the variance, of images that are added one at a time (West 1979).

    Attributes
    ----------
    mean : WeightedImage
        The mean so far. Its weight is the sum of the added weights.
    """

    def __init__(self, *, with_variance: bool = False) -> None:
        self.mean = WeightedImage(np.zeros(0), np.zeros(0))
        self._squared_deviations = np.zeros(0)
        self._with_variance = with_variance

    @classmethod
    def from_statistics(cls, mean: WeightedImage, variance: np.ndarray) -> RunningMean:
        """Continue from the ``mean`` and ``variance`` of earlier images. ``mean`` is updated in place."""
        running_mean = cls(with_variance=True)
        running_mean.mean, running_mean._squared_deviations = mean, (variance * mean.weight).ravel()
        return running_mean

    def add_image(self, image: WeightedImage) -> None:
        """Update the statistics. With a variance, ``image`` must have one channel."""
        if not self.mean.values.size:
            self.mean = WeightedImage(np.zeros_like(image.values), np.zeros_like(image.weight))
            if self._with_variance:
                self._squared_deviations = np.zeros(image.values.size, np.float32)
        means, values = (array.reshape(-1, image.weight.size) for array in (self.mean.values, image.values))
        total_weights, weights = self.mean.weight.reshape(-1), image.weight.reshape(-1)
        for chunk in split_range(weights.size, _CHUNK_VOXEL_COUNT):
            total_weights[chunk] += weights[chunk]
            deviation = values[:, chunk] - means[:, chunk]
            means[:, chunk] += deviation * (weights[chunk] / np.maximum(total_weights[chunk], 1e-20))
            if self._with_variance:
                self._squared_deviations[chunk] += weights[chunk] * deviation[0] * (values[0, chunk] - means[0, chunk])

    def compute_variance(self) -> np.ndarray:
        """Return the weighted population variance at each voxel."""
        total_weight = np.maximum(self.mean.weight, 1e-20)
        return (self._squared_deviations.reshape(total_weight.shape) / total_weight).clip(0)


def remove_from_mean(mean: WeightedImage, image: WeightedImage) -> WeightedImage:
    """Return the leave-one-out mean: ``mean`` without the contribution of ``image``."""
    weight = mean.weight - image.weight
    weight[weight < 1e-3 * mean.weight] = 0  # The remainder would be mostly rounding error.
    weight_ratio = image.weight / np.where(weight > 0, weight, np.inf)
    return WeightedImage(mean.values + (mean.values - image.values) * weight_ratio, weight)
