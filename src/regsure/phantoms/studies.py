"""The brain phantom as a scanned study."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..transforms.lie_group import build_rotation
from .brain import T1, compute_tissue_fractions, create_centred_grid, get_tracer_uptake, render_intensities
from .scanners import apply_scanner_resolution, compute_sinograms, simulate_mr, simulate_pet


def simulate_pet_mr_study(seed: int = 0) -> tuple[sitk.Image, sitk.Image, np.ndarray]:
    """Return a 1.5 mm T1 image, a 3 mm PET of that head in another pose, and the matrix from MR to PET points."""
    rng = np.random.default_rng(seed)
    pose = build_rotation(np.zeros(3), np.radians([7.0, -4.0, 10.0]))
    pose[:3, 3] = 6.0, -9.0, 4.0
    mr_grid = create_centred_grid((104, 136, 116), 1.5)
    mr = mr_grid.create_image(
        simulate_mr(400 * render_intensities(compute_tissue_fractions(mr_grid, seed=seed), T1), 12.0, rng)
    )
    fine_grid = create_centred_grid((96, 144, 144), 1.5)
    activity, pet_grid = apply_scanner_resolution(
        render_intensities(compute_tissue_fractions(fine_grid, pose, seed), get_tracer_uptake()), fine_grid, 2, 3.0
    )
    return mr, pet_grid.create_image(simulate_pet(compute_sinograms(activity), 1e6, rng)), pose
