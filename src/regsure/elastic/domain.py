"""The registration domain, and conversion between physical space and stack coordinates.

The domain is a box on the fixed grid. Stack coordinates are mm along its array axes. An axis that is too short for
through-plane motion comes first and indexes the stack's layers, so each of its slices is registered in its plane.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.errors import InputError
from ..core.statistics import compute_geometric_mean
from ..images.grid import MIN_AXIS_LENGTH, Grid, apply_affine
from ..images.interpolation import interpolate, resample_affine
from ..images.pyramid import compute_coarse_grid, downsample_volume
from ..images.volume import Volume, compute_bounding_box
from ..linear.image_pair import compute_resolution
from ..transforms.displacement_field import DisplacementField, build_axis_aligned_grid

MAX_VOXEL_COUNT = 12_000_000  # A larger domain is coarsened. Keeps the peak memory near 2 GB.
# The origin of the following values is unknown.
BACKGROUND_TOLERANCE = 0.03  # Fraction of the intensity range within which a voxel equals the background.
CONTENT_MARGIN, MASK_MARGIN = 0.02, 0.2  # Fractions of the box's length, added on each side.
OVERHANG_FRACTION = 0.1  # Fraction of the box's length by which it may extend past the fixed image.
MAX_OVERSAMPLING = 1.5  # Largest ratio between the resolutions of the domain and of an image.
MAX_ANISOTROPY = 1.25  # Largest ratio of the geometric mean spacing to the finest spacing.


@dataclass(frozen=True, eq=False)
class RegistrationDomain:
    """The region and resolution at which a deformation is estimated.

    Attributes
    ----------
    grid : Grid
        The box in physical space (LPS mm).
    is_layered : bool
        Whether the first axis of ``grid`` indexes independent layers, with no motion along it.
    """

    grid: Grid
    is_layered: bool

    @classmethod
    def from_grid(cls, grid: Grid, name: str) -> RegistrationDomain:
        """Create the domain that covers ``grid``. ``name`` identifies the image in an error message."""
        short_axes = [axis for axis, length in enumerate(grid.shape) if length < MIN_AXIS_LENGTH]
        if grid.dimension - len(short_axes) < 2:
            raise InputError(
                f"The {name} is only {' by '.join(map(str, grid.shape[::-1]))} voxels. Elastic registration needs at "
                f"least {MIN_AXIS_LENGTH} along two axes: use a larger region, or a rigid model."
            )
        order = short_axes + [axis for axis in range(grid.dimension) if axis not in short_axes]
        return cls(Grid(tuple(grid.shape[axis] for axis in order), grid.to_physical[:, [*order, -1]]), bool(short_axes))

    @property
    def layer_count(self) -> int:
        return self.grid.shape[0] if self.is_layered else 1

    @cached_property
    def stack_grid(self) -> Grid:
        """The grid of one layer, in stack coordinates."""
        first_axis = int(self.is_layered)
        return build_axis_aligned_grid(self.grid.shape[first_axis:], self.grid.spacing[first_axis:])

    def resample_to_stack(
        self, volume: Volume, matrix: np.ndarray | None = None, field: DisplacementField | None = None
    ) -> Volume:
        """Resample ``volume`` to a stack. ``field`` and then ``matrix`` map the domain's points to the volume's."""
        voxel_size = float(self.stack_grid.spacing.min())
        if volume.grid.spacing.min() < voxel_size / MAX_OVERSAMPLING and not self.is_layered:
            volume = downsample_volume(volume, voxel_size)
        mapped_grid = self.grid if matrix is None else Grid(self.grid.shape, matrix @ self.grid.to_physical)
        to_source = volume.grid.to_index @ mapped_grid.to_physical
        if field is not None:
            return self._warp_to_stack(volume, to_source, field)
        start = np.rint(to_source[:-1, -1]).astype(int)
        is_covered = volume.grid.contains(volume.grid.compute_indices(mapped_grid.compute_corners())).all()
        is_crop = is_covered and volume.grid.regrid(self.grid.shape, start, 1.0).is_close_to(mapped_grid)

        def resample_array(values: np.ndarray, outside: float | None = None) -> np.ndarray:
            if is_crop:
                values = values[tuple(map(slice, start, start + self.grid.shape))]
            else:
                values = resample_affine(values, volume.grid, self.grid, matrix, outside)
            return np.ascontiguousarray(values).reshape(self.layer_count, *self.stack_grid.shape)

        valid_fraction: np.ndarray | None
        if volume.valid_fraction is not None:
            valid_fraction = resample_array(volume.valid_fraction, 0.0)
        else:
            valid_fraction = None if is_covered else self._compute_coverage(volume.grid, to_source)
        mask = None if volume.mask is None else resample_array(volume.mask)
        return Volume(resample_array(volume.values), self.stack_grid, valid_fraction=valid_fraction, mask=mask)

    def to_stack_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert physical points ``(dimension, n)`` to stack coordinates in mm, and the nearest layer of each."""
        indices = self.grid.compute_indices(points)
        layers = np.rint(indices[0]).clip(0, self.layer_count - 1).astype(int)
        return self.stack_grid.compute_points(indices[int(self.is_layered) :]), layers

    def to_physical_grid(self, grid: Grid) -> Grid:
        """Convert a grid in stack coordinates to physical space. Layers, if any, become its first axis."""
        shape = list(grid.shape)
        start, step = grid.to_physical[:-1, -1] / self.stack_grid.spacing, grid.spacing / self.stack_grid.spacing
        if self.is_layered:
            shape, start, step = [self.layer_count, *shape], np.insert(start, 0, 0.0), np.insert(step, 0, 1.0)
        return self.grid.regrid(shape, start, step)

    def to_physical_field(self, field: DisplacementField) -> tuple[np.ndarray, Grid]:
        """Return the displacements ``(dimension, *grid.shape)`` in LPS mm, and their physical grid."""
        grid = self.to_physical_grid(field.control_grid)
        axes = self.grid.axes[:, int(self.is_layered) :].astype(np.float32)
        return np.einsum("ij,j...->i...", axes, field.vectors).reshape(-1, *grid.shape), grid

    def _warp_to_stack(self, volume: Volume, to_source: np.ndarray, field: DisplacementField) -> Volume:
        indices = field.resample_to(self.stack_grid).compute_target_indices(self.stack_grid)
        if self.is_layered:
            indices = np.concatenate([np.indices(self.grid.shape, np.float32)[:1], indices])
        indices = apply_affine(to_source, indices.reshape(self.grid.dimension, -1))
        indices = indices.reshape(-1, self.layer_count, *self.stack_grid.shape)
        valid_fraction = volume.grid.contains(indices).astype(np.float32)
        if volume.valid_fraction is not None:
            valid_fraction *= interpolate(volume.valid_fraction, indices)
        mask = None if volume.mask is None else interpolate(volume.mask, indices)
        return Volume(interpolate(volume.values, indices), self.stack_grid, valid_fraction=valid_fraction, mask=mask)

    def _compute_coverage(self, source: Grid, to_source: np.ndarray) -> np.ndarray:
        """Return 1 at the voxels inside ``source``. On each row they form one run, so only its ends are computed."""
        row_indices = np.indices((*self.grid.shape[:-1], 1), np.float64).reshape(self.grid.dimension, -1)
        row_starts, direction = apply_affine(to_source, row_indices), to_source[:-1, -2:-1]
        direction = np.where(np.abs(direction) < 1e-9, 1e-9, direction)
        crossings = (-0.5 - row_starts) / direction, (np.array(source.shape)[:, None] - 0.5 - row_starts) / direction
        first, last = np.minimum(*crossings).max(axis=0), np.maximum(*crossings).min(axis=0)
        columns = np.arange(self.grid.shape[-1], dtype=np.float32)
        is_inside = (columns >= first[:, None].astype(np.float32)) & (columns <= last[:, None].astype(np.float32))
        return is_inside.astype(np.float32).reshape(self.layer_count, *self.stack_grid.shape)


def get_voxel_weights(volume: Volume) -> np.ndarray:
    """Return the sample weight of every voxel, as an array even if all are 1."""
    weights = volume.compute_sample_weights()
    return np.ones_like(volume.values) if weights is None else weights


def build_sample_box(grid: Grid, sample_count: int) -> tuple[slice, ...]:
    """Return strided slices that select about ``sample_count`` voxels of ``grid``."""
    stride = max(1, round((grid.size / sample_count) ** (1 / grid.dimension)))
    return (slice(None, None, stride),) * grid.dimension


def estimate_background(volume: Volume) -> float:
    """Return the median intensity of the corner voxels."""
    return float(np.median(volume.values[np.ix_(*[[0, -1]] * volume.values.ndim)]))


def find_content_box(volume: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last index along each axis of the mask, or else of all that is not uniform background."""
    if volume.mask is not None:
        box = compute_bounding_box(volume.mask > 0)
        return np.array([span.start for span in box]), np.array([span.stop - 1 for span in box])
    strides = np.maximum(1, np.array(volume.grid.shape) // 64)
    samples = volume.values[tuple(slice(None, None, stride) for stride in strides)]
    is_content = np.abs(samples - estimate_background(volume)) > BACKGROUND_TOLERANCE
    box = compute_bounding_box(is_content if is_content.any() else ~is_content, 1)
    last = np.minimum(np.array([span.stop for span in box]) * strides, volume.grid.shape) - 1
    return np.array([span.start for span in box]) * strides, last


def build_pair_domain(fixed: Volume, moving: Volume, matrix: np.ndarray) -> RegistrationDomain:
    """Build a domain around the content of ``fixed``, extended past its border where ``moving`` continues.

    ``matrix`` maps fixed points to moving points.
    """
    first, last = find_content_box(fixed)
    length, shape = last - first + 1, np.array(fixed.grid.shape)
    margin = np.ceil(length * (CONTENT_MARGIN if fixed.mask is None else MASK_MARGIN)) + 2
    corners = np.sort(fixed.grid.compute_indices(apply_affine(np.linalg.inv(matrix), moving.grid.compute_corners())))
    lower_faces, upper_faces = (half.mean(axis=1) for half in np.hsplit(corners, 2))
    excess = np.array([-lower_faces, upper_faces - shape + 1])
    is_extended = (excess > 2 * OVERHANG_FRACTION * length) & (shape >= MIN_AXIS_LENGTH)
    lower_overhang, upper_overhang = np.where(is_extended, np.floor(OVERHANG_FRACTION * length), 0)
    low = np.where(first > 0, np.maximum(first - margin, 0), -lower_overhang)
    high = np.where(last < shape - 1, np.minimum(last + margin, shape - 1), shape - 1 + upper_overhang)
    domain = RegistrationDomain.from_grid(fixed.grid.regrid(high - low + 1, low, 1.0), "fixed image")
    return coarsen_domain(domain, MAX_VOXEL_COUNT, compute_resolution(moving.grid) / MAX_OVERSAMPLING)


def coarsen_domain(domain: RegistrationDomain, max_voxel_count: int, min_spacing: float = 0.0) -> RegistrationDomain:
    """Limit the voxel count and the anisotropy of ``domain``, with a spacing of at least ``min_spacing`` mm."""
    spacings = domain.stack_grid.spacing
    spacing = max(min_spacing, spacings.min(), compute_geometric_mean(spacings) / MAX_ANISOTROPY)
    while True:
        grid = compute_coarse_grid(domain.stack_grid, spacing)[0]
        if grid.size * domain.layer_count <= max_voxel_count or max(grid.shape) <= 2 * MIN_AXIS_LENGTH:
            return RegistrationDomain(domain.to_physical_grid(grid), domain.is_layered)
        spacing *= 1.1
