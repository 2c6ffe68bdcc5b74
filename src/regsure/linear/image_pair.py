"""A fixed and a moving volume, with the pyramids and sampling masks that their alignment uses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..images.grid import MIN_AXIS_LENGTH, Grid, apply_affine
from ..images.pyramid import ImagePyramid, compute_coarse_grid, downsample_volume
from ..images.volume import Volume, compute_bounding_box
from ..metrics.sampling import (
    SINGLE_POINT_PATCH,
    Samples,
    SamplingMask,
    compute_sampling_mask,
    draw_fixed_samples,
    draw_samples,
    has_data,
    sample_image,
)
from ..metrics.similarity import PATCH_GEOMETRY, build_metric
from ..transforms.lie_group import build_twist_basis
from .solver import PoseProblem

MIN_SAMPLE_COUNT = 32  # Fewer samples cannot determine the 12 parameters of an affine pose.
# Voxels, by dimension, chosen on the rigid_speed and rigid_starts benchmarks.
_MAX_MASK_VOXEL_COUNTS = {2: 10_000, 3: 200_000}  # Of the level on which the sampling mask is computed.
_MIN_SEARCH_VOXEL_COUNTS = {2: 400, 3: 1500}  # Inside the sampling mask, at the level of the search.
_BLUR = 0.6  # Voxels of a coarser level. It exceeds the usual 0.5 to reduce aliasing.
_OCTAVE_COUNT = 12  # Reduces an axis of 16,000 voxels to 8.
_MIN_REUSE_OVERLAP = 0.7  # With more overlap, all poses share one set of samples and lose at most 30% of them.
_PROBE_POINT_COUNT = 500  # Gives the distance between two poses to a few percent.


@dataclass(frozen=True, eq=False)
class LinearConfig:
    """The options of a linear registration that apply at every level.

    Attributes
    ----------
    model : {"rigid", "affine"}
    method : {"esm", "gauss-newton"}
    prior : ndarray, optional
        The joint density that ``PRIOR_METRICS`` need, with the fixed image's bins along the first axis.
    """

    model: str = "rigid"
    method: str = "esm"
    prior: np.ndarray | None = None


class SampledPyramid(ImagePyramid):
    """A volume's pyramid from ``finest_spacing`` mm upward, and its ``sampling_mask``."""

    def __init__(self, volume: Volume, finest_spacing: float) -> None:
        self.volume, self.finest_spacing = _crop_to_mask(volume), finest_spacing
        octave_spacings = [finest_spacing * 2**octave for octave in range(_OCTAVE_COUNT)]
        super().__init__(downsample_volume(self.volume, finest_spacing), octave_spacings, _BLUR)

    @cached_property
    def sampling_mask(self) -> SamplingMask:
        """The voxels near edges, on a coarse level."""
        spacing, grid = self.finest_spacing, self.volume.grid
        while compute_coarse_grid(grid, spacing)[0].size > _MAX_MASK_VOXEL_COUNTS[_count_sampled_axes(grid)]:
            spacing *= 2
        return compute_sampling_mask(self.get_level(spacing))

    def find_search_spacing(self) -> float:
        """Find the coarsest spacing, in steps of half an octave, that keeps enough voxels to recognise the anatomy."""
        mask_fraction, grid = float(self.sampling_mask.mask.mean()), self.volume.grid
        min_voxel_count = _MIN_SEARCH_VOXEL_COUNTS[_count_sampled_axes(grid)]
        for step in range(1, 2 * _OCTAVE_COUNT):
            coarse_grid = compute_coarse_grid(grid, self.finest_spacing * 2 ** (step / 2))[0]
            if mask_fraction * coarse_grid.size < min_voxel_count:
                break
        return self.finest_spacing * 2 ** ((step - 1) / 2)


class ImagePair:
    """The two images of a linear registration.

    Attributes
    ----------
    fixed, moving : SampledPyramid
    config : LinearConfig
    finest_spacing : float
        The finest level at which the images are compared, in mm.
    dimension : int
    fixed_is_thin : bool
    sampled_dimension : int
        2 if the fixed image is thin, otherwise ``dimension``.
    probe_points : ndarray, shape (d, n)
        Fixed points near edges, at which distances between poses are measured.
    """

    def __init__(self, fixed: SampledPyramid, moving: SampledPyramid, config: LinearConfig) -> None:
        self.fixed, self.moving, self.config = fixed, moving, config
        self.finest_spacing = fixed.finest_spacing
        self.dimension = fixed.volume.grid.dimension
        self.fixed_is_thin = is_thin(fixed.volume.grid)
        self.sampled_dimension = 2 if self.fixed_is_thin else self.dimension
        self.probe_points = fixed.sampling_mask.compute_points(_PROBE_POINT_COUNT)
        self._fixed_samples: dict[tuple[float, int, float, tuple[int, float]], Samples] = {}

    @classmethod
    def from_volumes(cls, fixed: Volume, moving: Volume, config: LinearConfig, min_spacing: float = 0.0) -> ImagePair:
        """Build the pair at the resolution of the coarser image, or at ``min_spacing`` mm if that is coarser."""
        spacing = max(min_spacing, compute_resolution(fixed.grid), compute_resolution(moving.grid))
        return cls(SampledPyramid(fixed, spacing), SampledPyramid(moving, spacing), config)

    @cached_property
    def search_spacing(self) -> float:
        """The coarsest spacing, in mm, at which the anatomy of both images is recognisable."""
        return min(self.fixed.find_search_spacing(), self.moving.find_search_spacing())

    def draw_samples(
        self,
        spacing: float,
        matrix: np.ndarray,
        max_sample_count: int,
        margin: float = 0.0,
        patch_geometry: tuple[int, float] = SINGLE_POINT_PATCH,
    ) -> Samples:
        """Call ``metrics.sampling.draw_samples`` at the level of ``spacing`` mm."""
        fixed, moving = self.fixed.get_level(spacing), self.moving.get_level(spacing)
        mask, options = self.fixed.sampling_mask, (max_sample_count, margin, patch_geometry)
        if self._find_shared_probes(matrix).mean() < _MIN_REUSE_OVERLAP:
            return draw_samples(fixed, moving, mask, matrix, *options)
        if (key := (spacing, *options)) not in self._fixed_samples:
            self._fixed_samples[key] = draw_fixed_samples(fixed, mask, *options)
        samples = self._fixed_samples[key]
        return samples.select_points(has_data(moving, samples.points, matrix, margin))

    def build_problem(
        self,
        metric: str,
        spacing: float,
        matrix: np.ndarray,
        max_sample_count: int,
        margin: float = 0.0,
        model: str | None = None,
    ) -> PoseProblem | None:
        """Sample ``metric`` around the pose ``matrix`` at one level. Return ``None`` if the images hardly overlap."""
        patch_geometry = PATCH_GEOMETRY.get(metric, SINGLE_POINT_PATCH)
        samples = self.draw_samples(spacing, matrix, max_sample_count, margin, patch_geometry)
        if samples.patch_positions.shape[1] < MIN_SAMPLE_COUNT:
            return None
        fixed, moving = self.fixed.get_level(spacing), self.moving.get_level(spacing)
        subset = samples.points[:, :: max(1, samples.count // 4000)]
        initial_intensities = sample_image(moving, subset, matrix).intensity
        metric_function = build_metric(metric, samples, fixed, moving, initial_intensities, self.config.prior)
        basis = build_twist_basis(model or self.config.model, subset.astype(np.float64), spacing / 2)
        # A thin image has no gradient across its plane, so ESM cannot use it.
        fixed_gradient_weight = 0.5 if self.config.method == "esm" and not self.fixed_is_thin else 0.0
        return PoseProblem(samples, moving, metric_function, basis, fixed_gradient_weight)

    def compute_overlap(self, samples: Samples, spacing: float) -> float:
        """Compute the fraction of the smaller sampling mask that ``samples`` cover."""
        sampled_volume = float(samples.voxel_count * self.fixed.get_level(spacing).grid.spacing.prod())
        mask_volumes = self.fixed.sampling_mask.physical_volume, self.moving.sampling_mask.physical_volume
        return min(1.0, sampled_volume / min(mask_volumes))

    def select_shared_points(self, matrix: np.ndarray) -> np.ndarray:
        """Select the probe points that ``matrix`` maps into the moving image, or all if hardly any."""
        is_inside = self._find_shared_probes(matrix)
        return self.probe_points[:, is_inside] if is_inside.sum() > 8 else self.probe_points

    def project_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Project ``gradient``, shape ``(d, ...)``, onto the fixed image's plane if that image is thin."""
        if not self.fixed_is_thin:
            return gradient
        grid = self.fixed.volume.grid
        normal = grid.axes[:, np.argmin(grid.shape)].astype(np.float32)
        return gradient - np.multiply.outer(normal, np.einsum("a,a...->...", normal, gradient))

    def _find_shared_probes(self, matrix: np.ndarray) -> np.ndarray:
        grid = self.moving.volume.grid
        return grid.contains(apply_affine(grid.to_index @ matrix, self.probe_points))


def is_thin(grid: Grid) -> bool:
    """Test whether an axis of ``grid`` is too short to give a gradient."""
    return min(grid.shape) < MIN_AXIS_LENGTH


def compute_resolution(grid: Grid) -> float:
    """Compute the in-plane voxel size in mm: the second finest spacing among the axes that are not thin."""
    sampled_axes = np.argsort(grid.shape)[-_count_sampled_axes(grid) :]
    return float(np.sort(grid.spacing[sampled_axes])[1])


def _count_sampled_axes(grid: Grid) -> int:
    return max(2, sum(length >= MIN_AXIS_LENGTH for length in grid.shape))


def _crop_to_mask(volume: Volume) -> Volume:
    """Crop with a margin, so that the pyramid levels suit the size of the masked region."""
    if volume.mask is None:
        return volume
    margins = np.array([4 + (span.stop - span.start) // 8 for span in compute_bounding_box(volume.mask > 0)])
    return volume.crop(compute_bounding_box(volume.mask > 0, margins))


def build_coarse_pair(fixed: Volume, moving: Volume, spacing: float | None = None) -> ImagePair:
    """Build an affine pair whose finest level has ``spacing`` mm, by default twice the fixed image's resolution."""
    return ImagePair.from_volumes(fixed, moving, LinearConfig("affine"), spacing or 2 * compute_resolution(fixed.grid))
