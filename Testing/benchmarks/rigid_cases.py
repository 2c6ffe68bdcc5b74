"""Pairs with known rigid motion, made from real images."""

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from benchmarks.common import get_data_directory
from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix
from regsure.phantoms.scanners import simulate_mr
from regsure.transforms.matrices import build_linear_transform, map_points


def draw_pose(rng, centre, max_degrees, max_millimetres, extreme=False):
    """Draw Euler angles and translations uniformly up to the limits or, if ``extreme``, at the limits."""
    draws = rng.choice([-1.0, 1.0], 6) if extreme else rng.uniform(-1, 1, 6)
    rotation = Rotation.from_euler("xyz", max_degrees * draws[:3], degrees=True).as_matrix()
    return build_homogeneous_matrix(rotation, centre - rotation @ centre + max_millimetres * draws[3:])


def move_anatomy(image, pose):
    """Resample the anatomy within its field of view, so that ``pose`` is the true transform."""
    return sitk.Resample(image, build_linear_transform(np.linalg.inv(pose)), sitk.sitkLinear)


def move_header(image, pose):
    """Return the same voxels on a grid that ``pose`` has moved."""
    grid = Grid.from_image(image)
    return Grid(grid.shape, pose @ grid.to_physical).create_image(sitk.GetArrayViewFromImage(image))


def add_rician_noise(image, sigma, rng):
    return Grid.from_image(image).create_image(simulate_mr(sitk.GetArrayViewFromImage(image), sigma, rng))


def read_normalised(path):
    """Return an image scaled to about 1, and about 2000 points of its foreground."""
    image = sitk.ReadImage(path, sitk.sitkFloat32)
    grid, values = Grid.from_image(image), sitk.GetArrayFromImage(image)
    indices = np.array(np.nonzero(values > 0), float)
    values /= np.percentile(values[values > 0], 99)
    return grid.create_image(values), grid.compute_points(indices[:, :: indices.shape[1] // 2000])


def read_two_contrasts(subject):
    """Return a 1 mm brain, its copy with inverted tissue contrast, and points inside it."""
    image, points = read_normalised(get_data_directory("brains") / "images" / f"{subject}.nii.gz")
    values = sitk.GetArrayViewFromImage(image)
    inverted = np.where(values > 0, 1.2 - values, 0).clip(0).astype(np.float32)
    return image, Grid.from_image(image).create_image(inverted), points


def make_brain_pair(subject, noise=0.03):
    """Return a fixed and a moving brain of different contrasts, the true matrix, and points to score."""
    rng = np.random.default_rng(subject)
    image, inverted, points = read_two_contrasts(subject)
    pose = draw_pose(rng, points.mean(axis=1), 10, 8)
    return add_rician_noise(image, noise, rng), add_rician_noise(move_anatomy(inverted, pose), noise, rng), pose, points


def make_hippocampus_pair(subject_index, noise=0.03):
    """Return a hippocampus crop and its moved copy, the true matrix, and points to score."""
    rng = np.random.default_rng(subject_index)
    image, points = read_normalised(sorted((get_data_directory("hippocampus") / "images").iterdir())[subject_index])
    pose = draw_pose(rng, points.mean(axis=1), 5, 3)
    return add_rician_noise(image, noise, rng), add_rician_noise(move_anatomy(image, pose), noise, rng), pose, points


def compute_target_errors(transform, pose, points):
    """Compute the distance, in mm, between ``transform`` and the true ``pose`` at each point."""
    return np.linalg.norm(map_points(transform, points) - apply_affine(pose, points), axis=0)
