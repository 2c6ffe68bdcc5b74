"""Label fusion in which each atlas's vote is weighted by its local match to the target image.

This is patch-based weighted voting with a local search. At a voxel, each atlas votes with its memberships at that voxel
and at its face neighbours. A vote's weight is an inverse power of the mean squared difference between the target's
patch and the atlas's patch around the voting voxel, and falls with the error radius of the atlas's registration.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.array_store import ArrayStore, DiskArray
from ..core.progress import Progress
from ..images.grid import Grid
from ..images.interpolation import interpolate, resample_affine
from ..images.smoothing import smooth_array
from ..images.volume import Volume
from .label_map import AlignedLabelMaps
from .probability_maps import LabelProbabilities, assign_layers
from .run_length import (
    Box,
    RunLengthRegion,
    clip_box,
    compute_region_box,
    compute_union,
    decode_region,
    encode_region_in_box,
    expand_box,
    get_box_shape,
    get_box_start,
    shift_box,
)

# Tuned for mean Dice on the tuning subjects of the benchmark `assessment_segmentation`, where the optimum is flat.
# Lengths are in voxels of the smallest spacing. Intensities are in standard deviations of the target.
PATCH_SIGMA_VOXELS = 0.8
NORMALISATION_SIGMA_VOXELS = 4.0  # Of the local mean and variance that are removed before patches are compared.
NORMALISATION_VARIANCE_FLOOR = 1.0  # Keeps the noise of uniform regions from being amplified.
PATCH_DIFFERENCE_FLOOR = 0.01  # Mean squared differences far below it give equal weights.
WEIGHT_EXPONENT = 2.5
# A weight is about inversely proportional to the error radius. Larger exponents lowered the Dice, because the patch
# difference already measures much of the same error.
ERROR_RADIUS_EXPONENT = 0.5
CONTEXT_MARGIN_VOXELS = 4  # Around the labels, within which intensities are compared.

INTENSITY_BIN_COUNT = 16  # Of the mapping from atlas to target intensities; enough for a few tissue classes.
MAX_SAMPLE_COUNT = 1 << 18  # Voxels from which that mapping is estimated. It bounds the time.
MAX_SEARCH_SPACING_RATIO = 1.5  # Axes with a larger spacing, relative to the smallest, are not searched.
ZERO_TOLERANCE = 1e-12  # Guards divisions by a weight or a standard deviation of 0.


@dataclass(frozen=True, eq=False)
class WarpedAtlas:
    """The image of an atlas after registration to the target.

    Attributes
    ----------
    intensities : ndarray or DiskArray of float16, shape (voxel_count,)
        The image on the target's grid, flattened and scaled to about 0 to 1; NaN where the atlas has no data.
    error_radii : ndarray of float32, shape ``error_grid.shape``
        The 95% error radius of its registration, in mm.
    error_grid : Grid
        A coarse grid in the target's space.
    """

    intensities: np.ndarray | DiskArray
    error_radii: np.ndarray
    error_grid: Grid

    @classmethod
    def from_volume(
        cls, volume: Volume, source_indices: np.ndarray, error_map: sitk.Image, array_store: ArrayStore
    ) -> WarpedAtlas:
        """Sample ``volume`` at ``source_indices``, shape (dimension, *target_shape), and keep its ``error_map``."""
        intensities = interpolate(volume.values, source_indices).astype(np.float16)
        has_data = volume.grid.contains(source_indices)
        if volume.valid_fraction is not None:
            has_data &= interpolate(volume.valid_fraction, source_indices) >= 0.5
        intensities[~has_data] = np.nan
        return cls(array_store.put(intensities.ravel()), sitk.GetArrayFromImage(error_map), Grid.from_image(error_map))


def fuse_by_local_match(
    aligned: AlignedLabelMaps, atlases: Sequence[WarpedAtlas], target: Volume, progress: Progress
) -> tuple[LabelProbabilities, np.ndarray]:
    """Fuse the labels of registered atlases. An atlas does not vote where it has no data.

    Parameters
    ----------
    aligned : AlignedLabelMaps
        The labels of the atlases, on the grid of ``target``.
    atlases : sequence of WarpedAtlas
        Their images, in the same order.
    target : Volume
        The image that is segmented.
    progress : Progress

    Returns
    -------
    probabilities : LabelProbabilities
        The weighted mean of each label's votes.
    weight_fractions : ndarray, shape (atlas_count,)
        Each atlas's fraction of the weight, averaged over the voxels that any atlas labels. They sum to 1.
    """
    shape = aligned.grid.shape
    label_unions = [compute_union(row) for row in aligned.regions]
    foreground = compute_union(label_unions)
    matcher = _PatchMatcher(target, compute_region_box(foreground, shape))
    accumulators = [_VoteAccumulator(compute_region_box(union, shape), matcher) for union in label_unions]
    foreground_memberships, foreground_box = decode_region(foreground, shape)
    total_weight, sampled_weights = np.zeros(get_box_shape(matcher.box), np.float32), []
    sample_indices = tuple(
        indices[:: 1 + int(foreground.volume) * len(atlases) // MAX_SAMPLE_COUNT] + start
        for indices, start in zip(foreground_memberships.nonzero(), matcher.locate_start(foreground_box), strict=True)
    )
    for atlas_index, atlas in enumerate(atlases):
        progress(atlas_index / len(atlases), "Fusing the labels")
        weights = list(matcher.compute_weights(atlas))
        for accumulator, row in zip(accumulators, aligned.regions, strict=True):
            if row[atlas_index].volume:
                accumulator.add_votes(*decode_region(row[atlas_index], shape), weights)
        atlas_weight = np.sum(weights, axis=0)
        total_weight += atlas_weight
        sampled_weights.append(atlas_weight[sample_indices])
    np.maximum(total_weight, ZERO_TOLERANCE, out=total_weight)
    regions = [accumulator.encode_probabilities(total_weight, shape) for accumulator in accumulators]
    weight_sums = (np.array(sampled_weights) / total_weight[sample_indices]).sum(axis=1, dtype=np.float64)
    probabilities = LabelProbabilities(
        aligned.grid, aligned.labels, aligned.label_names, regions, assign_layers(aligned)
    )
    return probabilities, weight_sums / max(weight_sums.sum(), ZERO_TOLERANCE)


def compute_voxel_scale(grid: Grid) -> np.ndarray:
    """Compute the smallest spacing in voxels of each axis; 0 for an axis of length 1."""
    is_long_axis = np.array(grid.shape) > 1
    return np.where(is_long_axis, grid.spacing[is_long_axis].min() / grid.spacing, 0)


class _PatchMatcher:
    """Compares atlases with the target within ``box``: the labels, their context, and padding for the search."""

    def __init__(self, target: Volume, label_box: Box) -> None:
        self.grid: Grid = target.grid
        self.voxel_scale = compute_voxel_scale(self.grid)
        self.voxel_size = float((self.voxel_scale * self.grid.spacing).max())
        self.padding = (self.voxel_scale * MAX_SEARCH_SPACING_RATIO >= 1).astype(int)
        unit_offsets = np.diag(self.padding)[self.padding > 0]
        self.offsets = np.vstack([np.zeros_like(self.padding), unit_offsets, -unit_offsets])
        margins = np.ceil(CONTEXT_MARGIN_VOXELS * self.voxel_scale).astype(int)
        self.image_box = clip_box(expand_box(label_box, margins), self.grid.shape)
        self.box = expand_box(self.image_box, self.padding)
        self.target_values = target.values[self.image_box]
        self.target_has_data = np.ones(self.target_values.shape, bool)
        if target.valid_fraction is not None:
            self.target_has_data = target.valid_fraction[self.image_box] >= 0.5
        self.target_features = self._compute_features(self.target_values, self.target_has_data)

    def locate_start(self, box: Box) -> np.ndarray:
        """Return the first voxel of a box of the grid, as an index into arrays that fill ``self.box``."""
        return get_box_start(box) - get_box_start(self.box)

    def compute_weights(self, atlas: WarpedAtlas) -> Iterator[np.ndarray]:
        """Yield, for each of ``offsets``, the weight at voxel x of the atlas's memberships at x - offset."""
        slab_size = self.grid.size // self.grid.shape[0]
        rows = self.image_box[0]
        slabs = atlas.intensities[rows.start * slab_size : rows.stop * slab_size].reshape(-1, *self.grid.shape[1:])
        intensities = slabs[(slice(None), *self.image_box[1:])].astype(np.float32)
        has_data = np.isfinite(intensities)
        features = self._compute_features(self._map_intensities(intensities, has_data), has_data)
        has_data, target_has_data = self._pad_array(has_data, "constant"), self._pad_array(self.target_has_data, "edge")
        axes, precision = tuple(range(self.grid.dimension)), self._compute_precision(atlas)
        for offset in self.offsets:
            squared_differences = (np.roll(features, offset, axes) - self.target_features) ** 2 * target_has_data
            weights = smooth_array(squared_differences, PATCH_SIGMA_VOXELS * self.voxel_scale) + PATCH_DIFFERENCE_FLOOR
            yield weights**-WEIGHT_EXPONENT * precision * np.roll(has_data, offset, axes)

    def _compute_precision(self, atlas: WarpedAtlas) -> np.ndarray:
        """Compute the factor by which the registration's error lowers the weights, from 0 to 1, within ``self.box``."""
        radii = resample_affine(atlas.error_radii, atlas.error_grid, self.grid.crop(self.image_box))
        return self._pad_array((1 + (radii / self.voxel_size) ** 2) ** -ERROR_RADIUS_EXPONENT, "edge")

    def _map_intensities(self, intensities: np.ndarray, has_data: np.ndarray) -> np.ndarray:
        """Replace each atlas intensity by the mean target intensity at its voxels, so that contrasts may differ."""
        sample_indices = np.flatnonzero(has_data & self.target_has_data)
        if not sample_indices.size:
            return np.zeros_like(intensities)
        sample_indices = sample_indices[:: 1 + sample_indices.size // MAX_SAMPLE_COUNT]
        atlas_sample, target_sample = intensities.take(sample_indices), self.target_values.take(sample_indices)
        bin_edges = np.quantile(atlas_sample, np.arange(1, INTENSITY_BIN_COUNT) / INTENSITY_BIN_COUNT)
        bin_indices = np.searchsorted(bin_edges, atlas_sample)
        counts = np.bincount(bin_indices)
        atlas_means, target_means = (
            np.bincount(bin_indices, sample)[counts > 0] / counts[counts > 0]
            for sample in (atlas_sample, target_sample)
        )
        return np.interp(np.where(has_data, intensities, 0), atlas_means, target_means).astype(np.float32)

    def _compute_features(self, values: np.ndarray, has_data: np.ndarray) -> np.ndarray:
        """Standardise ``values``, remove their local mean and scale, and pad them to ``self.box``."""
        valid_values = values[has_data]
        if not valid_values.size:
            return np.zeros(get_box_shape(self.box), np.float32)
        values = np.where(has_data, (values - valid_values.mean()) / (valid_values.std() + ZERO_TOLERANCE), 0)
        sigmas = NORMALISATION_SIGMA_VOXELS * self.voxel_scale
        values = values - smooth_array(values, sigmas)
        return self._pad_array(values / np.sqrt(smooth_array(values**2, sigmas) + NORMALISATION_VARIANCE_FLOOR), "edge")

    def _pad_array(self, values: np.ndarray, mode: str) -> np.ndarray:
        return np.pad(values, np.column_stack([self.padding, self.padding]), mode)  # type: ignore[call-overload]


class _VoteAccumulator:
    """The weighted sum of one label's votes, within the box that they can reach."""

    def __init__(self, label_box: Box, matcher: _PatchMatcher) -> None:
        self.box = expand_box(label_box, matcher.padding)
        self.offsets, self.weight_start = matcher.offsets, get_box_start(matcher.box)
        self.total = np.zeros(get_box_shape(self.box), np.float32)

    def add_votes(self, memberships: np.ndarray, box: Box, weights: Sequence[np.ndarray]) -> None:
        """Add ``memberships``, which fill ``box``, shifted by each offset and multiplied by its ``weights``."""
        for offset, offset_weights in zip(self.offsets, weights, strict=True):
            votes = memberships * offset_weights[shift_box(box, offset - self.weight_start)]
            self.total[shift_box(box, offset - get_box_start(self.box))] += votes

    def encode_probabilities(self, total_weight: np.ndarray, shape: tuple[int, ...]) -> RunLengthRegion:
        """Divide the votes by ``total_weight``, and encode the part that lies in a grid of ``shape``."""
        box = clip_box(self.box, shape)
        votes = self.total[shift_box(box, -get_box_start(self.box))]
        return encode_region_in_box(np.minimum(votes / total_weight[shift_box(box, -self.weight_start)], 1), box, shape)
