"""Varied rigid pairs with a known true transform, made from real images. One in five has no correct rigid pose.

The calibration split and the scoring split share no subject.
"""

import functools
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.common import get_data_directory
from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix
from regsure.transforms.lie_group import build_rotation

SPLITS = ("calibration", "scoring")
ORGANS = ("brain slice", "abdomen slice", "heart slice", "CT slice", "histology", "brain", "hippocampus")
SOLVABLE_KINDS = ("plain", "noisy", "correlated noise", "PET-like", "any rotation", "partial", "warp", "spacing")
UNSOLVABLE_KINDS = ("other subject", "other organ", "mirrored", "scaled", "large warp", "wrong start", "symmetric")
CONTRASTS = (([0, 2], [0, 2]), ([0, 0.08, 0.25, 0.65, 1, 2], [0, 0.1, 1.3, 0.8, 0.45, 0.3]), ([0, 1.3], [1.3, 0]))


@dataclass(frozen=True)
class Case:
    """``true_points`` match the fixed ``points``, both ``(d, n)``. They are ``None`` if nothing matches."""

    organ: str
    kind: str
    fixed: sitk.Image
    moving: sitk.Image
    points: np.ndarray
    true_points: np.ndarray | None
    initial_matrix: np.ndarray | None


@functools.cache
def read_source(organ, split, subject_index):
    """Return a subject's intensities, scaled to about 1, on an axis-aligned grid centred at the origin."""
    subject_index += 5 * SPLITS.index(split)

    def read_subject(pattern):
        directory, _, pattern = pattern.partition("/")
        paths = sorted(get_data_directory(directory).glob(pattern))
        return sitk.ReadImage(paths[subject_index], sitk.sitkFloat32)

    if organ == "CT slice":
        patient = "STS_001" if split == "calibration" else "STS_003"
        image = sitk.ReadImage(get_data_directory("pet-ct-mr") / patient / "CT_image.nii.gz", sitk.sitkFloat32)
        image = sitk.Clamp(image[:, :, 5 + 9 * (subject_index % 5)], lowerBound=-400, upperBound=400)
    elif organ == "histology":
        image = read_subject("histology/*/*.jpg")
        image = sitk.BinShrink(-image, [max(image.GetSize()) // 180] * 2)
    elif organ in ("abdomen slice", "heart slice"):
        image = read_subject("abdomen-mr/images/*" if organ == "abdomen slice" else "cardiac/*/fixed.nii.gz")
        image = image[:, :, image.GetDepth() // 2]
    elif organ == "brain":
        image = sitk.BinShrink(read_subject("brains/images/*"), [4] * 3)
    else:
        image = read_subject("brain-slices/images/*" if organ == "brain slice" else "hippocampus/images/*")
    values = sitk.GetArrayFromImage(image)
    values -= values.min()
    values /= np.percentile(values[values > 0], 95)
    spacing = np.diag(image.GetSpacing()[::-1])[::-1]
    return values, Grid(values.shape, build_homogeneous_matrix(spacing, -spacing @ np.subtract(values.shape, 1) / 2))


def draw_pose(dimension, max_degrees, max_shift, rng):
    axis = rng.normal(size=2 * dimension - 3)
    pose = build_rotation(np.zeros(dimension), np.radians(rng.uniform(0, max_degrees)) * axis / np.linalg.norm(axis))
    pose[:-1, -1] = rng.uniform(-max_shift, max_shift, dimension)
    return pose


def draw_noise(shape, sigma, correlation_length, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), correlation_length)
    return sigma * noise / noise.std()


def draw_warp(grid, rms_voxels, rng):
    """Return a smooth displacement at each voxel, shape ``(d, grid.size)``, in mm."""
    sigma = rng.uniform(0.1, 0.2) * max(grid.shape)
    noise = rng.normal(size=(grid.dimension, *grid.shape))
    axes = range(1, noise.ndim)
    spectrum = ndimage.fourier_gaussian(np.fft.fftn(noise, axes=axes), [0] + [sigma] * grid.dimension)
    field = np.fft.ifftn(spectrum, axes=axes).real.reshape(grid.dimension, -1)
    field -= field.mean(axis=1, keepdims=True)
    return field * rms_voxels * grid.spacing.min() / np.sqrt((field**2).sum(axis=0).mean())


def make_symmetric(values, order):
    rotations = [ndimage.rotate(values, 360 * step / order, reshape=False, order=1) for step in range(order)]
    return np.mean(rotations, axis=0)


def make_case(split, index):
    """Make the pair number ``index``. The fixed image is a resampled copy, and the moving header is moved too."""
    rng = np.random.default_rng([SPLITS.index(split), index])
    organ, subject_index = ORGANS[rng.integers(len(ORGANS))], int(rng.integers(5))
    kinds = UNSOLVABLE_KINDS if index % 5 == 4 else SOLVABLE_KINDS
    kind = kinds[index // 5 % len(kinds) if index % 5 == 4 else rng.integers(len(kinds))]
    values, grid = read_source(organ, split, subject_index)
    dimension, voxel_size = grid.dimension, grid.spacing.min()
    if kind == "symmetric":
        values = make_symmetric(values, 2)
    source_points = apply_affine(draw_pose(dimension, 6, voxel_size, rng), grid.compute_voxel_centres())
    if kind in ("warp", "large warp"):
        source_points += draw_warp(grid, rng.uniform(0.2, 0.8) if kind == "warp" else rng.uniform(5, 7), rng)
    fixed = ndimage.map_coordinates(values, grid.compute_indices(source_points), mode="nearest").reshape(grid.shape)
    fixed_box = [slice(2, -2)] * dimension  # The border of the copy repeats voxels.
    moving, moving_grid = values, grid
    if kind == "other subject":
        moving, moving_grid = read_source(organ, split, (subject_index + 2) % 5)
    elif kind == "other organ":
        others = [other for other in (ORGANS[:5] if dimension == 2 else ORGANS[5:]) if other != organ]
        moving, moving_grid = read_source(others[rng.integers(len(others))], split, subject_index)
    elif kind == "mirrored":
        moving = np.flip(moving, rng.integers(dimension))
    elif kind == "partial":
        axis = rng.integers(dimension)
        fixed_box[axis] = slice(2, int(0.7 * grid.shape[axis]))
        box = tuple(slice(int(0.3 * length) if other == axis else 0, None) for other, length in enumerate(grid.shape))
        moving, moving_grid = moving[box], grid.crop(box)
    moving = np.interp(moving, *CONTRASTS[rng.integers(len(CONTRASTS))])
    if kind == "PET-like":
        moving = ndimage.gaussian_filter(moving, 1.5) + draw_noise(moving.shape, 0.06, 1.2, rng)
    noise = {"noisy": (rng.uniform(0.1, 0.25), 0), "correlated noise": (0.06, 1.2)}.get(
        kind, (rng.uniform(0.01, 0.06), 0)
    )
    fixed, moving = (image + draw_noise(image.shape, *noise, rng) for image in (fixed, moving))
    extent = voxel_size * min(grid.shape)
    header_pose = draw_pose(dimension, 180 if kind in ("any rotation", "symmetric") else 15, 0.08 * extent, rng)
    if kind in ("spacing", "scaled"):
        factor = 1 + rng.uniform(-1.5, 1.5) / max(grid.shape) if kind == "spacing" else rng.choice([0.7, 1.3, 2, 1e-3])
        header_pose = header_pose @ build_homogeneous_matrix(factor * np.eye(dimension))
    initial_matrix = None
    if kind == "wrong start":
        initial_matrix = header_pose @ build_rotation(
            np.zeros(dimension), np.eye(2 * dimension - 3)[0] * rng.uniform(1.5, np.pi)
        )
    is_scored = np.zeros(grid.shape, bool)
    is_scored[tuple(fixed_box)] = (values > 0.15)[tuple(fixed_box)]
    scored = rng.choice(np.flatnonzero(is_scored), 200)
    has_match = kind not in ("other subject", "other organ", "mirrored")
    return Case(
        organ=organ,
        kind=kind,
        fixed=grid.crop(fixed_box).create_image(fixed[tuple(fixed_box)].astype(np.float32)),
        moving=Grid(moving.shape, header_pose @ moving_grid.to_physical).create_image(moving.astype(np.float32)),
        points=grid.compute_voxel_centres()[:, scored],
        true_points=apply_affine(header_pose, source_points[:, scored]) if has_match else None,
        initial_matrix=initial_matrix,
    )
