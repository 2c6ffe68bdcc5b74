"""The Lie group operations against scipy."""

import numpy as np
import pytest
from scipy.linalg import expm

from regsure.transforms import lie_group
from scans import PROBE_POINTS, TRUE_POSES, build_pose

DISTANT_POINTS = PROBE_POINTS[3] + 300


@pytest.mark.parametrize("model", lie_group.MODELS)
def test_exponential_equals_scipy(model):
    basis = lie_group.build_twist_basis(model, DISTANT_POINTS)
    twist = np.tensordot(np.random.default_rng(0).normal(0, 30, len(basis)), basis, 1)
    np.testing.assert_allclose(lie_group.compute_exponential(twist), expm(twist), atol=1e-8)


@pytest.mark.parametrize("model", lie_group.MODELS)
def test_unit_increment_displaces_points_by_one_millimetre(model):
    for twist in lie_group.build_twist_basis(model, DISTANT_POINTS):
        pose = lie_group.compute_exponential(1e-4 * twist)
        assert lie_group.compute_pose_distance(pose, np.eye(4), DISTANT_POINTS) == pytest.approx(1e-4, rel=1e-3)


def test_logarithm_inverts_exponential():
    pose = TRUE_POSES[3] @ np.diag([1.2, 0.9, 1, 1])
    np.testing.assert_allclose(expm(lie_group.compute_logarithms(pose[None])[0]), pose, atol=1e-7)


@pytest.mark.parametrize("half_turn", [np.diag([-1.0, -1, 1]), np.diag([-1.0, 1, -1, 1])])
def test_logarithm_of_half_turn_is_finite_and_reproduces_it(half_turn):
    np.testing.assert_allclose(expm(lie_group.compute_logarithms(half_turn[None])[0]), half_turn, atol=2e-3)


def test_mean_frame_centres_poses():
    poses = np.array([TRUE_POSES[3], build_pose([20, 0, 5], [1, 2, 3]), np.eye(4)])
    twists = lie_group.compute_logarithms(poses @ lie_group.compute_mean_frame(poses))
    np.testing.assert_allclose(np.mean(twists, axis=0), 0, atol=1e-7)
