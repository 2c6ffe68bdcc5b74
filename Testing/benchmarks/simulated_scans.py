"""Simulated scans of two kinds of anatomy: the head phantom, and the MNI152 tissue maps that nilearn ships."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from benchmarks.rigid_cases import draw_pose
from regsure.phantoms import brain, scanners
from regsure.transforms.lie_group import build_rotation

# By dimension. Anatomies with an even index are phantoms, and the others are MNI152.
FINE_GRIDS = {2: brain.create_centred_grid((256, 256), 1.0), 3: brain.create_centred_grid((136, 176, 176), 1.25)}
ANATOMY_COUNTS = {2: 8, 3: 4}
POSE_COUNTS = {2: 16, 3: 2}
# The displacements and the post-reconstruction filter of Wang's thesis.
DEGREES, MILLIMETRES = (0.3, 0.8, 1.2, 3.3), (0.16, 0.8, 1.6, 2.4)
PET_FILTER_FWHM_MM = 5


@dataclass(frozen=True)
class PetProtocol:
    counts: float = 1e6
    window: str = "hann"
    grey_to_white: float = 4.0


@dataclass(frozen=True)
class MrProtocol:
    contrast: str
    downsampling_factor: int = 2
    noise: float = 0.03


def get_true_pose(dimension, anatomy, pose_index):
    """Return the true matrix. A ``pose_index`` of ``None`` is the pose of the fixed image."""
    if pose_index is None:
        return np.eye(dimension + 1)
    if dimension == 3:
        return draw_pose(np.random.default_rng([anatomy, pose_index]), np.zeros(3), max(DEGREES), max(MILLIMETRES))
    matrix = build_rotation(np.zeros(2), np.radians([DEGREES[pose_index % 4]]))
    matrix[:2, 2] = MILLIMETRES[pose_index // 4], MILLIMETRES[(pose_index + pose_index // 4) % 4]
    return matrix


def simulate_scan(protocol, dimension, anatomy, pose_index, rng):
    if isinstance(protocol, MrProtocol):
        signal, grid = compute_mr_signal(protocol, dimension, anatomy, pose_index)
        return grid.create_image(scanners.simulate_mr(signal, protocol.noise, rng))
    sinograms, grid = compute_pet_sinograms(protocol.grey_to_white, dimension, anatomy, pose_index)
    slices = scanners.simulate_pet(
        sinograms, protocol.counts, rng, protocol.window, PET_FILTER_FWHM_MM / grid.spacing[0]
    )
    return grid.create_image(slices.reshape(grid.shape))


@functools.lru_cache(maxsize=300)
def compute_mr_signal(protocol, dimension, anatomy, pose_index):
    intensities = {"T1": brain.T1, "T2": brain.T2}[protocol.contrast]
    signal = brain.render_intensities(compute_tissues(dimension, anatomy, pose_index), intensities)
    factor = protocol.downsampling_factor
    return scanners.apply_scanner_resolution(signal, FINE_GRIDS[dimension], factor, 0.8 * factor)


@functools.lru_cache(maxsize=300)
def compute_pet_sinograms(grey_to_white, dimension, anatomy, pose_index):
    tissues = compute_tissues(dimension, anatomy, pose_index)
    activity = brain.render_intensities(tissues, brain.get_tracer_uptake(grey_to_white))
    activity, grid = scanners.apply_scanner_resolution(activity, FINE_GRIDS[dimension], 2, 3.0)
    return scanners.compute_sinograms(activity), grid


def compute_tissues(dimension, anatomy, pose_index):
    grid, matrix = FINE_GRIDS[dimension], get_true_pose(dimension, anatomy, pose_index)
    if anatomy % 2 == 0:
        return brain.compute_tissue_fractions(grid, matrix, anatomy)
    maps = load_mni_tissues()
    if dimension == 2:
        maps = maps[:, 72 + 5 * anatomy]
    to_maps = brain.create_centred_grid(maps.shape[1:], 1.0).to_index @ np.linalg.inv(matrix) @ grid.to_physical
    tissues = np.zeros((len(brain.TISSUES), *grid.shape), np.float32)
    for index, fractions in enumerate(maps):
        tissues[index] = ndimage.affine_transform(fractions, to_maps, output_shape=grid.shape, order=5 - dimension)
    return tissues


@functools.cache
def load_mni_tissues():
    """Return the fractions of fluid, grey matter and white matter."""
    from nilearn import datasets

    loaders = (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template, datasets.load_mni152_brain_mask)
    grey, white, mask = (load(1).get_fdata().T for load in loaders)
    return np.array([(ndimage.gaussian_filter(mask, 0.7) - grey - white).clip(0), grey, white], np.float32)
