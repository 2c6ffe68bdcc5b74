"""The points at which two images are compared: near edges, and jittered off the voxel centres of both.

At voxel centres, interpolation shifts and blurs an image by amounts that depend on the pose, which biases the
estimate toward or away from whole-voxel shifts. At jittered points these effects average out.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..images.grid import MIN_AXIS_LENGTH, Grid, apply_affine
from ..images.interpolation import interpolate, interpolate_nearest, interpolate_with_gradient
from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume

SINGLE_POINT_PATCH = (1, 0.0)  # The patch geometry of a global metric.
# Denser samples add time but almost no information. Chosen during development.
_MAX_POINTS_PER_VOXEL, _MAX_PATCHES_PER_VOXEL = 3.0, 1.0


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The voxels of a coarse ``grid`` that lie near edges, as the boolean array ``mask``."""

    mask: np.ndarray
    grid: Grid

    @functools.cached_property
    def voxel_indices(self) -> np.ndarray:
        """Indices of the selected voxels, shape ``(d, n)``."""
        return np.indices(self.mask.shape, np.float32).reshape(self.mask.ndim, -1).compress(self.mask.ravel(), axis=1)

    @property
    def physical_volume(self) -> float:
        """Volume of the selected voxels in mm³, or their area in 2D."""
        return float(self.voxel_indices.shape[1] * self.grid.spacing.prod())

    def compute_points(self, max_count: int | None = None) -> np.ndarray:
        """Compute the centres of the selected voxels in mm, shape ``(d, n)``, thinned to about ``max_count``."""
        stride = 1 if max_count is None else max(1, self.voxel_indices.shape[1] // max_count)
        return self.grid.compute_points(self.voxel_indices[:, ::stride].astype(np.float64))


@dataclass(frozen=True, eq=False)
class SampledImage:
    """An image's ``intensity``, shape ``(n,)``, and ``gradient``, shape ``(d, n)``, per mm of fixed space."""

    intensity: np.ndarray
    gradient: np.ndarray


@dataclass(frozen=True, eq=False)
class Samples:
    """Points of the fixed image, grouped into patches of k points. For a global metric k is 1.

    Attributes
    ----------
    points : ndarray, shape (d, k * patch_count)
        Physical positions in mm.
    offsets : ndarray, shape (d, k)
        Position of each point within its patch, in steps from the centre.
    patch_positions : ndarray, shape (d, patch_count)
        Patch centres in mm along the image's axes, from the lowest centre.
    voxel_count : float
        Number of voxels in the sampled region.
    fixed : SampledImage
        The fixed image at ``points``.
    """

    points: np.ndarray
    offsets: np.ndarray
    patch_positions: np.ndarray
    voxel_count: float
    fixed: SampledImage

    @property
    def count(self) -> int:
        """Number of points."""
        return self.points.shape[1]

    def group_by_patch(self, values: np.ndarray) -> np.ndarray:
        """Reshape per-point ``values`` from ``(..., k * patch_count)`` to ``(..., k, patch_count)``."""
        return values.reshape(*values.shape[:-1], self.offsets.shape[1], -1)

    def select_points(self, is_selected: np.ndarray) -> Samples:
        """Keep the patches in which every point ``is_selected``."""
        patch_size, patch_count = self.offsets.shape[1], self.patch_positions.shape[1]
        indices = np.flatnonzero(is_selected.reshape(patch_size, patch_count).all(axis=0))

        def select(values: np.ndarray) -> np.ndarray:
            patches = values.reshape(*values.shape[:-1], patch_size, patch_count).take(indices, axis=-1)
            return patches.reshape(*values.shape[:-1], patch_size * indices.size)

        positions = self.patch_positions.take(indices, axis=1)
        positions -= positions.min(axis=1, keepdims=True, initial=np.inf)
        voxel_count = self.voxel_count * indices.size / max(patch_count, 1)
        fixed = SampledImage(select(self.fixed.intensity), select(self.fixed.gradient))
        return Samples(select(self.points), self.offsets, positions, voxel_count, fixed)

    def assign_cells(self, cell_size: float | np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """Assign the patches to a lattice of about ``cell_size`` mm. Return their flat indices and its shape."""
        extent = self.patch_positions.max(axis=1) + 1e-3 * np.asarray(cell_size)
        shape = np.maximum(1, np.round(extent / cell_size)).astype(int)
        cells_per_mm = (shape / extent * (1 - 1e-6))[:, None].astype(np.float32)
        indices = (self.patch_positions * cells_per_mm).astype(np.intp)
        return np.ravel_multi_index(tuple(indices), tuple(shape)), tuple(shape.tolist())


def compute_physical_gradient(volume: Volume) -> np.ndarray:
    """Compute central differences per mm along the LPS axes, with shape ``(d, *volume.grid.shape)``."""
    to_index = volume.grid.to_index[:-1, :-1].astype(np.float32)
    return np.einsum("ab,a...->b...", to_index, compute_gradient(volume.values))


def compute_sampling_mask(volume: Volume) -> SamplingMask:
    """Select the usable voxels near edges. The threshold does not depend on the amount of background."""
    # The square root of the gradient magnitude lets faint edges count too.
    edge_strength = np.sqrt(np.sqrt((compute_physical_gradient(volume) ** 2).sum(axis=0)))
    if volume.valid_fraction is not None:
        edge_strength *= volume.valid_fraction > 0.5
    edge_strength = smooth_array(edge_strength, [1.0] * edge_strength.ndim)
    weights = volume.compute_sample_weights()
    is_usable = np.ones(edge_strength.shape, bool) if weights is None else weights >= 0.1 * weights.max()
    usable_strengths = edge_strength[is_usable]
    threshold = usable_strengths.mean()
    for _ in range(4):  # Converges to half the mean strength of the selected voxels.
        threshold = 0.5 * usable_strengths[usable_strengths >= min(threshold, usable_strengths.max())].mean()
    return SamplingMask(is_usable & (edge_strength >= threshold), volume.grid)


def sample_image(volume: Volume, points: np.ndarray, matrix: np.ndarray | None = None) -> SampledImage:
    """Interpolate ``volume`` at the fixed ``points``, shape ``(d, n)``, mapped through ``matrix``."""
    to_index = volume.grid.to_index if matrix is None else volume.grid.to_index @ matrix
    intensity, index_gradient = interpolate_with_gradient(volume.values, apply_affine(to_index, points))
    return SampledImage(intensity, np.einsum("ab,an->bn", to_index[:-1, :-1].astype(np.float32), index_gradient))


def has_data(volume: Volume, points: np.ndarray, matrix: np.ndarray | None = None, margin: float = 0.0) -> np.ndarray:
    """Test which ``points``, mapped through ``matrix``, lie on valid voxels inside the mask.

    Points must also be ``margin`` voxels from the image border, or as many as a short axis allows.
    """
    indices = apply_affine(volume.grid.to_index if matrix is None else volume.grid.to_index @ matrix, points)
    shape = np.array(volume.grid.shape)
    margins = np.where(shape < MIN_AXIS_LENGTH, -0.5, np.minimum(margin, (shape - MIN_AXIS_LENGTH) / 6))
    is_inside = volume.grid.contains(indices, margins)
    if volume.mask is not None:
        is_inside &= interpolate_nearest(volume.mask, indices) >= min(0.5, 0.5 * volume.mask.max())
    if volume.valid_fraction is not None:
        is_inside &= interpolate(volume.valid_fraction, indices) >= (0.97 if margin else 0.5)
    return is_inside


def draw_samples(
    fixed: Volume,
    moving: Volume,
    sampling_mask: SamplingMask,
    matrix: np.ndarray,
    max_sample_count: int,
    margin: float = 0.0,
    patch_geometry: tuple[int, float] = SINGLE_POINT_PATCH,
) -> Samples:
    """Draw stratified samples from the part of ``sampling_mask`` in which both images have data.

    Parameters
    ----------
    fixed, moving : Volume
    sampling_mask : SamplingMask
        Of the fixed image.
    matrix : ndarray, shape (d + 1, d + 1)
        Maps fixed points to moving points.
    max_sample_count : int
        Approximate upper limit on the number of points.
    margin : float
        Least distance from either image's border, in voxels.
    patch_geometry : (int, float)
        Number of points along a side of a patch, and their distance in voxels.
    """
    to_moving_index = moving.grid.to_index @ matrix @ sampling_mask.grid.to_physical
    max_overhang = 0.5 + sampling_mask.grid.spacing.max() / moving.grid.spacing
    is_near = np.zeros_like(sampling_mask.mask)
    is_near[sampling_mask.mask] = moving.grid.contains(
        apply_affine(to_moving_index, sampling_mask.voxel_indices), -max_overhang
    )
    samples = draw_fixed_samples(
        fixed, SamplingMask(is_near, sampling_mask.grid), max_sample_count, margin, patch_geometry
    )
    return samples.select_points(has_data(moving, samples.points, matrix, margin))


def draw_fixed_samples(
    fixed: Volume, sampling_mask: SamplingMask, max_sample_count: int, margin: float, patch_geometry: tuple[int, float]
) -> Samples:
    """Draw samples like ``draw_samples``, from the whole of ``sampling_mask`` and regardless of the moving image."""
    grid, (side_count, point_distance) = fixed.grid, patch_geometry
    is_thin_axis = np.array(grid.shape) < MIN_AXIS_LENGTH
    offsets = np.indices(tuple(np.where(is_thin_axis, 1, side_count)), np.float32).reshape(grid.dimension, -1)
    offsets -= offsets.mean(axis=1, keepdims=True)
    patch_size = offsets.shape[1]
    max_density = _MAX_PATCHES_PER_VOXEL if patch_size > 1 else _MAX_POINTS_PER_VOXEL
    centres, voxels_per_patch = _draw_patch_centres(grid, sampling_mask, max_sample_count // patch_size, max_density)
    stride = np.minimum(point_distance, np.array(grid.shape) / (3 * side_count))[:, None].astype(np.float32)
    points = grid.compute_points((centres[:, None] + (offsets * stride)[:, :, None]).reshape(grid.dimension, -1))
    positions = centres * grid.spacing[:, None].astype(np.float32)
    samples = Samples(points, offsets, positions, centres.shape[1] * voxels_per_patch, sample_image(fixed, points))
    return samples.select_points(has_data(fixed, points, None, margin))


def _draw_patch_centres(
    grid: Grid, sampling_mask: SamplingMask, max_count: int, max_density: float
) -> tuple[np.ndarray, float]:
    """Return continuous indices of ``grid`` on a jittered lattice, and the number of voxels per lattice cell."""
    mask_grid, mask_indices = sampling_mask.grid, sampling_mask.voxel_indices
    if not mask_indices.size:
        return mask_indices, 0.0
    corners = np.column_stack([mask_indices.min(axis=1) - 0.5, mask_indices.max(axis=1) + 0.5]).astype(np.float64)
    low, high = grid.compute_indices(mask_grid.compute_points(corners)).T
    density = min(max_density, max_count * grid.spacing.prod() / sampling_mask.physical_volume)
    is_thin_axis = np.array(grid.shape) < MIN_AXIS_LENGTH  # Along such an axis the points stay on the slices.
    step = np.where(is_thin_axis, 1.0, density ** (-1 / max(1, int((~is_thin_axis).sum()))))
    lattice_shape = np.maximum(1, np.ceil((high - low) / step - 1e-6)).astype(int)
    lattice = _build_jittered_lattice(tuple(lattice_shape.tolist()), tuple(is_thin_axis.tolist()))
    indices = lattice * step[:, None].astype(np.float32) + low[:, None].astype(np.float32)
    is_selected = interpolate_nearest(sampling_mask.mask, apply_affine(mask_grid.to_index @ grid.to_physical, indices))
    return indices.compress(is_selected, axis=1), float(step.prod())


@functools.lru_cache(maxsize=8)
def _build_jittered_lattice(shape: tuple[int, ...], is_thin_axis: tuple[bool, ...]) -> np.ndarray:
    lattice = np.indices(shape, np.float32).reshape(len(shape), -1)
    jitter = np.random.default_rng(0).random(lattice.shape, np.float32)
    jitter[list(is_thin_axis)] = 0.5
    return lattice + jitter
