"""The space in which a model is compared with its images: the template's grid, with each image's affine pose removed.

A pose is the affine least-squares fit to a transform, as a homogeneous matrix from indices of the reference space to
physical points of the image.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid, apply_affine, build_homogeneous_matrix
from ..images.interpolation import interpolate, interpolate_nearest, resample_affine
from ..images.pyramid import downsample_volume
from ..images.smoothing import smooth_array
from ..images.volume import Volume, compute_bounding_box
from ..labels.label_resampling import HEADER_TOLERANCE_VOXELS, compute_source_indices, validate_mapped_points
from ..transforms.inversion import find_preimages
from ..transforms.matrices import map_grid
from .weighting import compute_gradient_magnitude

logger = logging.getLogger(__name__)

# Limits that bound memory and time.
MAX_MODEL_VALUE_COUNT = 1 << 27  # Images times voxels: 512 MB of float32 textures.
MAX_POSE_POINT_COUNT = 1 << 13
MAX_WARP_POINT_COUNT = 1 << 19
MIN_DOWNSAMPLING_FACTOR = 1.25

# The remaining constants are empirical; the data that they were chosen on is not recorded.
FOREGROUND_THRESHOLD = 0.05  # Fraction of the template's intensity range.
DILATION_SIGMA_VOXELS = 2.0  # With the threshold below, smoothing dilates the foreground by 3.3 voxels.
DILATION_THRESHOLD = 0.05
CROP_MARGIN_VOXELS = 8
OUTSIDE_MASK_WEIGHT = 1e-2  # In the pose fit; it keeps the fit well conditioned for a thin or small mask.
MIN_IMAGE_COVERAGE = 0.9  # Fraction of the images that must have data at a scored voxel.
MIN_SHARED_VOXEL_COUNT = 16
MIN_SHARED_FRACTION = 0.05  # Of the mask.


@dataclass(frozen=True, eq=False)
class ReferenceSpace:
    """The template's grid, cropped around the voxels to be scored.

    Attributes
    ----------
    grid : Grid
    mask : ndarray of bool, shape ``grid.shape``
        The voxels to be scored.
    gradient_magnitude : ndarray, shape ``grid.shape``
        Of the template, per mm.
    is_downsampled : bool
        Whether ``grid`` is coarser than the template's, because the model would not fit in memory.
    """

    grid: Grid
    mask: np.ndarray
    gradient_magnitude: np.ndarray
    is_downsampled: bool

    @classmethod
    def from_template(cls, template: Volume, image_count: int) -> ReferenceSpace:
        """Build the space around the template's mask or, without one, its foreground dilated by about 3 voxels."""
        is_downsampled, dimension = False, template.grid.dimension
        while True:
            if template.mask is None:
                foreground = template.values > FOREGROUND_THRESHOLD
                mask = smooth_array(foreground, [DILATION_SIGMA_VOXELS] * dimension) > DILATION_THRESHOLD
            else:
                mask = template.mask >= 0.5
            if not mask.any():
                raise InputError("The `template` has no foreground to score. Give a `mask` that covers the anatomy.")
            box = compute_bounding_box(mask, CROP_MARGIN_VOXELS)
            size_ratio = image_count * mask[box].size / MAX_MODEL_VALUE_COUNT
            if size_ratio <= 1:
                gradient_magnitude = compute_gradient_magnitude(template.values[box], template.grid.spacing)
                return cls(template.grid.crop(box), mask[box].copy(), gradient_magnitude, is_downsampled)
            spacing = max(MIN_DOWNSAMPLING_FACTOR, size_ratio ** (1 / dimension)) * template.grid.spacing.min()
            logger.info("Downsampling the template to %.3g mm, so that the model fits in memory", spacing)
            template, is_downsampled = downsample_volume(template, spacing), True

    @property
    def warp_grid(self) -> Grid:
        """The grid of the model's warps."""
        return self._build_index_grid(MAX_WARP_POINT_COUNT)

    def fit_pose(self, transform: sitk.Transform) -> np.ndarray:
        """Fit the pose of a transform from template points to image points."""
        index_grid = self._build_index_grid(MAX_POSE_POINT_COUNT)
        indices, image_points = index_grid.compute_voxel_centres(), self._map_index_grid(transform, index_grid)
        validate_mapped_points(image_points)
        weights = np.where(interpolate_nearest(self.mask, indices), 1.0, OUTSIDE_MASK_WEIGHT)
        design_matrix = np.vstack([indices, np.ones(indices.shape[1])]) * weights
        coefficients = np.linalg.lstsq(design_matrix.T, (image_points * weights).T)[0].T
        return build_homogeneous_matrix(coefficients[:, :-1], coefficients[:, -1])

    def smooth_volume(self, volume: Volume, sigma: float) -> Volume:
        """Return ``volume`` at the resolution of this space, smoothed by a Gaussian of ``sigma`` voxels.

        Linear interpolation attenuates white noise between voxel centres and not on them. Without smoothing, the
        scores would depend on the sub-voxel position of each pose.
        """
        if self.is_downsampled:
            volume = downsample_volume(volume, float(self.grid.spacing.min()))
        sigmas = [sigma] * volume.grid.dimension
        valid_fraction = None if volume.valid_fraction is None else smooth_array(volume.valid_fraction, sigmas)
        return replace(volume, values=smooth_array(volume.values, sigmas), valid_fraction=valid_fraction)

    def resample_by_pose(self, volume: Volume, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Resample ``volume`` into this space by its pose. Return its values, and where it has data."""
        matrix = pose @ self.grid.to_index
        valid_fraction = volume.valid_fraction
        if valid_fraction is None:
            valid_fraction = np.ones(volume.grid.shape, np.float32)
        has_data = resample_affine(valid_fraction, volume.grid, self.grid, matrix, outside=0.0) > 0.99
        return resample_affine(volume.values, volume.grid, self.grid, matrix), has_data

    def compute_texture(self, volume: Volume, transform: sitk.Transform) -> np.ndarray:
        """Resample ``volume`` into this space by its whole transform."""
        return interpolate(volume.values, compute_source_indices(transform, volume.grid, self.grid))

    def compute_warp(self, transform: sitk.Transform, pose: np.ndarray) -> np.ndarray:
        """Compute the displacement, in voxels, from the posed image to its texture: (dimension, *warp_grid.shape)."""
        warp_grid = self.warp_grid
        indices = warp_grid.compute_voxel_centres()
        posed_indices = apply_affine(invert_pose(pose), self._map_index_grid(transform, warp_grid))
        forward = (posed_indices - indices).astype(np.float32)
        warp_shape, voxels_per_node = (-1, *warp_grid.shape), warp_grid.spacing[:, None].astype(np.float32)
        if np.abs(forward).max() <= HEADER_TOLERANCE_VOXELS:
            return np.zeros_like(forward).reshape(warp_shape)
        nodes, displacements = warp_grid.compute_indices(indices).astype(np.float32), forward / voxels_per_node
        preimages = find_preimages(displacements.reshape(warp_shape), nodes, nodes - displacements)
        return ((preimages - nodes) * voxels_per_node).reshape(warp_shape)

    def _build_index_grid(self, max_point_count: int) -> Grid:
        """Build a grid of about ``max_point_count`` points or fewer, whose physical space is this space's indices."""
        lengths = np.array(self.grid.shape)
        step = max(1.0, (self.grid.size / max_point_count) ** (1 / (lengths > 1).sum()))
        shape = np.maximum(np.ceil(lengths / step), np.minimum(lengths, 4)).astype(int)
        steps = np.where(lengths > 1, (lengths - 1) / np.maximum(shape - 1, 1), 1.0)
        return Grid(tuple(shape.tolist()), build_homogeneous_matrix(np.diag(steps)))

    def _map_index_grid(self, transform: sitk.Transform, index_grid: Grid) -> np.ndarray:
        return map_grid(transform, Grid(index_grid.shape, self.grid.to_physical @ index_grid.to_physical))


def invert_pose(pose: np.ndarray) -> np.ndarray:
    """Compute the pseudo-inverse of a pose. For a space of one slice, it projects points onto that slice."""
    linear_part = np.linalg.pinv(pose[:-1, :-1], 1e-8)
    return build_homogeneous_matrix(linear_part, -linear_part @ pose[:-1, -1])


def compute_shared_mask(mask: np.ndarray, coverage_counts: np.ndarray, image_count: int) -> np.ndarray:
    """Restrict ``mask`` to the voxels that most images cover, so that one short field of view does not limit all."""
    shared_mask = mask & (coverage_counts >= math.ceil(MIN_IMAGE_COVERAGE * image_count))
    shared_count = np.count_nonzero(shared_mask)
    if shared_count < max(MIN_SHARED_VOXEL_COUNT, MIN_SHARED_FRACTION * np.count_nonzero(mask)):
        raise InputError(
            f"The registered images have only {shared_count} voxels of the template in common. Check that "
            "`transforms` map template points to image points, or give a `mask` where all images have data."
        )
    return shared_mask
