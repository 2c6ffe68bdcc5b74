"""Candidate rotations for the search for an initial pose, and a fast way to rank them."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from ..images.grid import build_homogeneous_matrix
from ..metrics.orientation import compute_edge_features, compute_orientation_channels, compute_typical_magnitude
from ..metrics.sampling import Samples, has_data, sample_image
from .image_pair import MIN_SAMPLE_COUNT, ImagePair

MAX_NEAR_ANGLE = np.radians(56)  # A rotation by 30° about each of three axes is at most 54° in total.
# Radians. The optimiser converges from about 15°, and these lattices leave no rotation further from a node.
_ANGLE_STEP, _NEAR_LATTICE_STEP = np.radians(15), np.radians(27)
_FULL_LATTICE_STEP = np.radians(32)  # Coarser, because the whole of SO(3) is only screened: 1,500 rotations.
SCREENING_SAMPLE_COUNT = 400  # Gives a sampling error of about 0.03, which is enough to rank rotations.
_SCREENED_ROTATION_COUNT = 8  # The best rotations of the screening that get a search over translations.


def list_near_poses(pair: ImagePair, matrix: np.ndarray) -> list[np.ndarray]:
    """List poses that cover all rotations of ``matrix`` in 2D, or those up to ``MAX_NEAR_ANGLE`` in 3D."""
    if pair.dimension == 2:
        rotations = _build_rotations(np.arange(-12, 12)[:, None] * _ANGLE_STEP)
    else:
        rotations = _build_lattice_rotations(_NEAR_LATTICE_STEP, MAX_NEAR_ANGLE)
    return [rotate_pose(matrix, rotation, pair.probe_points.mean(axis=1)) for rotation in rotations]


def list_far_poses(pair: ImagePair, spacing: float, matrix: np.ndarray) -> list[np.ndarray]:
    """List likely 3D poses at any rotation from ``matrix``. Their translations are arbitrary.

    They are the 23 rotations of the fixed image's axes onto each other, which wrong headers produce, and the
    rotations that match best when the centroids of the two images coincide.
    """
    centroid, axes = pair.probe_points.mean(axis=1), pair.fixed.volume.grid.axes
    permutations = (
        np.eye(3)[list(order)] * signs
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    )
    rotations = [axes @ turn @ np.linalg.inv(axes) for turn in permutations if np.linalg.det(turn) > 0][1:]
    poses = [rotate_pose(matrix, rotation, centroid) for rotation in rotations]
    return poses + [pose for _, pose in find_centred_poses(pair, spacing, matrix)]


def find_centred_poses(pair: ImagePair, spacing: float, matrix: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Screen all 3D rotations of ``matrix`` with the centroids of the two images superimposed.

    Returns
    -------
    list of (float, ndarray)
        For the best few rotations, best first: the correlation relative to that without rotation, and the pose.
    """
    centroid, centred_matrix = pair.probe_points.mean(axis=1), align_centroids(pair, matrix)
    samples = pair.draw_samples(spacing, centred_matrix, SCREENING_SAMPLE_COUNT // 2)
    if samples.count < MIN_SAMPLE_COUNT:
        return []
    rotations = np.array([np.eye(3), *_build_lattice_rotations(_FULL_LATTICE_STEP, np.pi)])
    correlations = screen_rotations(pair, spacing, samples, centred_matrix, rotations, centroid)
    ratios = correlations / max(float(correlations[0]), 1e-3)
    indices = np.argsort(-ratios)[:_SCREENED_ROTATION_COUNT]
    return [(float(ratios[index]), rotate_pose(centred_matrix, rotations[index], centroid)) for index in indices]


def find_symmetric_poses(pair: ImagePair, spacing: float, matrix: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Find the rotations of ``matrix`` that a symmetry of the anatomy could make as good, or better.

    A symmetry axis passes through the centroid and is a principal axis, so only rotations about those are screened.

    Returns
    -------
    list of (float, ndarray)
        For each local maximum, best first: its correlation relative to that of ``matrix``, and its pose.
    """
    samples = pair.draw_samples(spacing, matrix, SCREENING_SAMPLE_COUNT)
    if samples.count < MIN_SAMPLE_COUNT:
        return []
    points = pair.select_shared_points(matrix)
    centroid = points.mean(axis=1)
    axes = np.ones((1, 1)) if pair.dimension == 2 else np.linalg.eigh(np.cov(points))[1].T
    angles = np.arange(24) * _ANGLE_STEP
    rotations = _build_rotations((axes[:, None] * angles[:, None]).reshape(-1, len(axes)))
    correlations = screen_rotations(pair, spacing, samples, matrix, rotations, centroid).reshape(len(axes), -1)
    is_maximum = (correlations > np.roll(correlations, 1, axis=1)) & (correlations >= np.roll(correlations, -1, axis=1))
    is_maximum[:, 0] = False
    ratios = correlations.ravel() / max(float(correlations[0, 0]), 1e-3)
    indices = sorted(np.flatnonzero(is_maximum), key=lambda index: -ratios[index])
    return [(float(ratios[index]), rotate_pose(matrix, rotations[index], centroid)) for index in indices]


def screen_rotations(
    pair: ImagePair, spacing: float, samples: Samples, matrix: np.ndarray, rotations: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    """Correlate gradient orientations at ``samples`` for ``matrix`` after each rotation about ``centre``.

    ``rotations`` are orthogonal matrices of shape ``(k, d, d)``, and the result has shape ``(k,)``. Samples that
    leave the moving image count as uncorrelated.
    """
    moving, rotations = pair.moving.get_level(spacing), rotations.astype(np.float32)
    centre = centre.astype(np.float32)[:, None]
    points = np.einsum("kab,bn->akn", rotations, samples.points - centre).reshape(pair.dimension, -1) + centre
    gradient = sample_image(moving, points, matrix).gradient.reshape(pair.dimension, len(rotations), -1)
    gradient = pair.project_gradient(np.einsum("kab,akn->bkn", rotations, gradient))
    is_inside = has_data(moving, points, matrix).reshape(len(rotations), -1)
    fixed_gradient = pair.project_gradient(samples.fixed.gradient)
    edge_threshold = compute_typical_magnitude(sample_image(moving, samples.points, matrix).gradient)
    moving_features = compute_orientation_channels(gradient * is_inside, edge_threshold)
    fixed_features = compute_edge_features(fixed_gradient)
    fixed_features -= fixed_features.mean(axis=1, keepdims=True)
    products = np.einsum("cn,ckn->k", fixed_features, moving_features)
    moving_energy = np.einsum("ckn,ckn->k", moving_features, moving_features)
    return products / np.sqrt((fixed_features**2).sum() * np.maximum(moving_energy, 0.5 * moving_energy.max()) + 1e-20)


def align_centroids(pair: ImagePair, matrix: np.ndarray) -> np.ndarray:
    """Translate ``matrix`` so that it maps the centroid of the fixed image's edges to that of the moving image's."""
    linear_part, moving_centroid = matrix[:-1, :-1], pair.moving.sampling_mask.compute_points().mean(axis=1)
    return build_homogeneous_matrix(linear_part, moving_centroid - linear_part @ pair.probe_points.mean(axis=1))


def rotate_pose(matrix: np.ndarray, rotation: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Compose ``matrix`` with the ``(d, d)`` ``rotation``, which acts first, about the fixed point ``centre``."""
    return matrix @ build_homogeneous_matrix(rotation, centre - rotation @ centre)


@functools.cache
def _build_lattice_rotations(step: float, max_angle: float) -> np.ndarray:
    """Return the 3D rotations whose rotation vectors lie on a body-centred cubic lattice."""
    half_width = int(max_angle / step) + 1
    nodes = np.indices((2 * half_width + 1,) * 3).reshape(3, -1).T - half_width
    vectors = np.vstack([nodes, nodes + 0.5]) * step
    return _build_rotations(vectors[np.linalg.norm(vectors, axis=1) <= max_angle])


def _build_rotations(vectors: np.ndarray) -> np.ndarray:
    """Convert rotation vectors, ``(k, 1)`` in 2D or ``(k, 3)`` in 3D, to matrices by Rodrigues' formula."""
    if vectors.shape[1] == 1:
        return _build_rotations(vectors * [0, 0, 1])[:, :2, :2]
    angles = np.linalg.norm(vectors, axis=1)[:, None, None]
    generators = np.cross(np.eye(3), vectors[:, None]) / np.maximum(angles, 1e-12)
    return np.eye(3) + np.sin(angles) * generators + (1 - np.cos(angles)) * generators @ generators
