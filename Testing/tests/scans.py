"""Small simulated scans with known motion."""

import functools

import numpy as np
import SimpleITK as sitk

from regsure.images.grid import Grid, apply_affine
from regsure.phantoms.brain import T1, T2, compute_tissue_fractions, create_centred_grid, render_intensities
from regsure.phantoms.scanners import apply_scanner_resolution, simulate_mr
from regsure.transforms.lie_group import build_rotation
from regsure.transforms.matrices import map_points

# By dimension: the grid on which the phantom is drawn, and fixed points inside its brain.
PHANTOM_GRIDS = {2: create_centred_grid((224, 224), 1.0), 3: create_centred_grid((88, 112, 100), 2.0)}
PROBE_POINTS = {dimension: np.random.default_rng(0).uniform(-45, 45, (dimension, 30)) for dimension in (2, 3)}


def build_pose(degrees, translation):
    """Return the matrix of a rotation vector about the origin, followed by a translation."""
    matrix = build_rotation(np.zeros(len(translation)), np.radians(np.atleast_1d(degrees)))
    matrix[:-1, -1] = translation
    return matrix


TRUE_POSES = {2: build_pose(7.0, [4.3, -6.1]), 3: build_pose([5.0, -3.0, 8.0], [4.3, -6.1, 2.7])}


@functools.cache
def compute_tissues(dimension, moved=False, individual=0):
    return compute_tissue_fractions(PHANTOM_GRIDS[dimension], TRUE_POSES[dimension] if moved else None, individual)


def simulate_head(dimension, moved=False, contrast="T1", seed=0, noise=0.02, individual=0):
    """Return an MR image with voxels of 2 mm in 2D and 4 mm in 3D. A ``moved`` head is at ``TRUE_POSES``."""
    signal = render_intensities(compute_tissues(dimension, moved, individual), {"T1": T1, "T2": T2}[contrast])
    signal, grid = apply_scanner_resolution(
        signal, PHANTOM_GRIDS[dimension], 2, float(PHANTOM_GRIDS[dimension].spacing[0]) * 1.5
    )
    return grid.create_image(simulate_mr(signal, noise, np.random.default_rng([seed, moved])))


def compute_max_error(result, pose=None, points=None):
    """Return the largest distance, in mm, between the result and the true ``pose`` at ``points``."""
    return compute_point_errors(result, pose, points).max()


def compute_point_errors(result, pose=None, points=None):
    dimension = result.transform.GetDimension()
    pose, points = (
        TRUE_POSES[dimension] if pose is None else pose,
        PROBE_POINTS[dimension] if points is None else points,
    )
    return np.linalg.norm(map_points(result.transform, points) - apply_affine(pose, points), axis=0)


def move_header(image, matrix):
    """Return the same voxels on a grid that ``matrix`` has moved."""
    grid = Grid.from_image(image)
    return Grid(grid.shape, matrix @ grid.to_physical).create_image(sitk.GetArrayFromImage(image))


def map_voxels(image, function):
    """Return an image on the same grid whose array is ``function`` of the array of ``image``."""
    return Grid.from_image(image).create_image(function(sitk.GetArrayFromImage(image)))


def get_findings(result):
    """Return the findings of a result by their codes."""
    return {finding.code: finding for finding in result.findings}
