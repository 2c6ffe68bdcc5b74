"""One coarse head under several known warps, with tissue labels: a small group for demos and tests."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..images.interpolation import interpolate
from ..images.smoothing import smooth_array
from ..transforms.inversion import invert_transform
from ..transforms.lie_group import build_rotation
from ..transforms.matrices import build_field_transform
from .brain import T1, compute_tissue_fractions, create_centred_grid, render_intensities
from .scanners import simulate_mr


@dataclass(frozen=True, eq=False)
class WarpedHeads:
    """``labels`` number fluid, grey and white matter from 1. ``inverses[i]`` maps points of head i to the template."""

    template: sitk.Image
    images: list[sitk.Image]
    labels: list[sitk.Image]
    inverses: list[sitk.Transform]

    def compute_transform(self, index: int) -> sitk.Transform:
        """Compute the transform from template points to points of the head ``index``."""
        return invert_transform(self.inverses[index], _GRID)


_GRID = create_centred_grid((54, 70, 58), 3.0)


def simulate_warped_heads(head_count: int, *, warp: float = 2.5, pose: float = 3.0, seed: int = 0) -> WarpedHeads:
    """Simulate heads that are deformed by about ``warp`` mm, and rotated and shifted by ``pose`` degrees and mm."""
    rng, tissues, points = (
        np.random.default_rng(seed),
        compute_tissue_fractions(_GRID, seed=seed),
        _GRID.compute_voxel_centres(),
    )
    heads = WarpedHeads(_GRID.create_image(400 * render_intensities(tissues, T1)), [], [], [])
    for _ in range(head_count):
        displacement = np.array(
            [smooth_array(rng.standard_normal(_GRID.shape, np.float32), np.full(3, 5.0)) for _ in range(3)]
        )
        displacement *= warp / np.linalg.norm(displacement[:, 10:-10, 10:-10, 10:-10], axis=0).mean()
        rotation = build_rotation(np.zeros(3), np.radians(rng.normal(0, pose, 3)))[:3, :3]
        source = rotation @ points + rng.normal(0, pose, (3, 1)) + displacement.reshape(3, -1)
        fractions = interpolate(tissues, _GRID.compute_indices(source)).reshape(tissues.shape)
        brain = fractions[:3]
        heads.images.append(_GRID.create_image(simulate_mr(400 * render_intensities(fractions, T1), 6.0, rng)))
        heads.labels.append(
            _GRID.create_image(((brain.argmax(axis=0) + 1) * (brain.sum(axis=0) > 0.5)).astype(np.uint8))
        )
        heads.inverses.append(build_field_transform((source - points).reshape(displacement.shape), _GRID))
    return heads
