"""Two stacks at half resolution under a displacement field: the input of every measurement of that field's quality."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.statistics import compute_geometric_mean
from ..images.pyramid import downsample_volume
from ..images.volume import Volume
from ..metrics.features import compute_orientation_features
from ..transforms.displacement_field import DisplacementField
from .level_solver import PyramidLevel


@dataclass(frozen=True, eq=False)
class WarpedLevel:
    """A pair of linearly aligned stacks and the field between them.

    Attributes
    ----------
    level : PyramidLevel
        The stacks at half the resolution at which they were registered.
    field : DisplacementField
        Maps the fixed stack to the moving stack.
    voxel_size : float
        The geometric mean of the spacing at full resolution, in mm.
    """

    level: PyramidLevel
    field: DisplacementField
    voxel_size: float

    @classmethod
    def from_stacks(
        cls, fixed: Volume, moving: Volume, field: DisplacementField, level: PyramidLevel | None = None
    ) -> WarpedLevel:
        """Halve the resolution of ``fixed`` and ``moving``, unless ``level`` holds them at that resolution already."""
        spacing = 2 * float(fixed.grid.spacing.min())
        level = level or PyramidLevel(downsample_volume(fixed, spacing), downsample_volume(moving, spacing))
        return cls(level, field, compute_geometric_mean(fixed.grid.spacing))

    @cached_property
    def dense_field(self) -> DisplacementField:
        """The field with a node at each voxel of the level."""
        return self.field.resample_to(self.level.grid)

    @cached_property
    def warped(self) -> Volume:
        """The moving stack under the field. Its ``valid_fraction`` is 0 outside the moving image and its mask."""
        moving, grid = self.level.stacks[1], self.level.grid
        overlap_weights = self.dense_field.compute_overlap_weights(grid, moving.compute_sample_weights())
        return Volume(self.dense_field.warp_stack(moving.values, grid), grid, valid_fraction=overlap_weights)

    @cached_property
    def warped_orientations(self) -> np.ndarray:
        """The edge orientation features of ``warped``."""
        return compute_orientation_features(replace(self.warped, valid_fraction=None))
