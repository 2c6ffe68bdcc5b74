"""Rigid and affine transforms as Lie groups.

A pose is a homogeneous matrix of shape ``(d + 1, d + 1)``. A twist is an element of the Lie algebra: a matrix of the
same shape whose last row is zero. An increment is a vector of coefficients in a basis of twists. Points have shape
``(d, n)`` and are in mm.
"""

from __future__ import annotations

import itertools

import numpy as np

from ..images.grid import apply_affine
from .matrices import find_nearest_rotation

MODELS = ("rigid", "affine")
# Radians. The matrix square root does not converge at a rotation of exactly pi, and converges in 20 iterations here.
_MAX_LOGARITHM_ANGLE = np.pi - 1e-3


def build_twist_basis(model: str, points: np.ndarray, point_sigma: float = 0.0) -> np.ndarray:
    """Build a basis of the model's twists that is orthonormal in the displacement of ``points``.

    A unit increment along any twist displaces the points by 1 mm (root mean square). Translations come first.

    Parameters
    ----------
    model : {"rigid", "affine"}
    points : ndarray, shape (d, n)
    point_sigma : float
        Each point counts as a Gaussian of this standard deviation in mm, so that coplanar points give a full basis.

    Returns
    -------
    ndarray, shape (p, d + 1, d + 1)
    """
    dimension = len(points)
    identity = np.eye(dimension + 1)
    basis = [np.outer(identity[axis], identity[-1]) for axis in range(dimension)]
    if model == "affine":
        entries = itertools.product(range(dimension), repeat=2)
        basis += [np.outer(identity[row], identity[column]) for row, column in entries]
    else:
        planes = itertools.combinations(range(dimension), 2)
        basis += [np.outer(identity[b], identity[a]) - np.outer(identity[a], identity[b]) for a, b in planes]
    homogeneous_points = make_homogeneous(points)
    moments = np.einsum("an,bn", homogeneous_points, homogeneous_points) / points.shape[1]
    moments[:-1, :-1] += point_sigma**2 * np.eye(dimension)
    gram = np.einsum("pab,bc,qac->pq", basis, moments, basis)
    return np.tensordot(np.linalg.inv(np.linalg.cholesky(gram)), basis, 1)


def make_homogeneous(points: np.ndarray) -> np.ndarray:
    """Append a row of ones to ``points``, giving shape ``(d + 1, n)``."""
    return np.vstack([points, np.ones(points.shape[1])])


def compute_exponential(twist: np.ndarray) -> np.ndarray:
    """Compute the matrix exponential of a twist by scaling, a Taylor series and squaring."""
    squaring_count = max(0, int(np.ceil(np.log2(np.abs(twist[:-1, :-1]).sum() + 1e-12))) + 2)
    scaled_twist = twist / 2**squaring_count
    pose = term = np.eye(len(twist))
    for order in range(1, 12):
        term = term @ scaled_twist / order
        pose = pose + term
    return np.linalg.matrix_power(pose, 2**squaring_count)


def compute_logarithms(matrices: np.ndarray) -> np.ndarray:
    """Compute the twist of each pose in ``matrices``, of shape ``(n, d + 1, d + 1)``.

    Four square roots (Denman-Beavers iteration) are followed by the series of the inverse hyperbolic tangent. A half
    turn has no principal logarithm, and is treated as a rotation by 1 milliradian less.
    """
    matrices = np.array(matrices, float)
    eigenvalue_angles = np.abs(np.angle(np.linalg.eigvals(matrices[:, :-1, :-1]))).max(axis=1)
    for index in np.flatnonzero(eigenvalue_angles > _MAX_LOGARITHM_ANGLE):
        matrices[index, :-1, :-1] = _shorten_half_turn(matrices[index, :-1, :-1])
    identity = np.eye(matrices.shape[1])
    for _ in range(4):
        inverse = identity
        for _ in range(40):
            previous = matrices
            matrices, inverse = (matrices + np.linalg.inv(inverse)) / 2, (inverse + np.linalg.inv(matrices)) / 2
            if np.abs(matrices - previous).max() < 1e-9:
                break
    ratio = (matrices - identity) @ np.linalg.inv(matrices + identity)
    return np.asarray(32 * sum(np.linalg.matrix_power(ratio, power) / power for power in range(1, 14, 2)))


def _shorten_half_turn(linear_part: np.ndarray) -> np.ndarray:
    """Return the rotation by ``_MAX_LOGARITHM_ANGLE`` about the rotation axis of ``linear_part``."""
    rotation = find_nearest_rotation(linear_part)
    axis = np.linalg.eigh(rotation + rotation.T)[1][:, -1] if len(rotation) == 3 else np.ones(1)
    return build_rotation(np.zeros(len(rotation)), _MAX_LOGARITHM_ANGLE * axis)[:-1, :-1]


def apply_increment(matrix: np.ndarray, basis: np.ndarray, increment: np.ndarray) -> np.ndarray:
    """Compose ``matrix`` with the exponential of ``increment``, which acts first (in fixed space)."""
    return matrix @ compute_exponential(np.einsum("p,pab->ab", increment, basis))


def fit_increment(start: np.ndarray, target: np.ndarray, basis: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Fit the increment that takes the pose ``start`` to ``target``: first order, least squares at ``points``."""
    homogeneous_points = make_homogeneous(points)
    displacements = np.linalg.solve(start, target) @ homogeneous_points - homogeneous_points
    return np.linalg.lstsq((basis @ homogeneous_points).reshape(len(basis), -1).T, displacements.ravel())[0]


def move_toward(matrix: np.ndarray, target: np.ndarray, twists: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Move the pose ``matrix`` along ``twists`` only, until it is nearest ``target`` at ``points``."""
    if len(twists) == 0:
        return matrix
    for _ in range(8):  # fit_increment is exact only to first order.
        matrix = apply_increment(matrix, twists, fit_increment(matrix, target, twists, points))
    return matrix


def build_rotation(centre: np.ndarray, rotation_vector: np.ndarray) -> np.ndarray:
    """Build the pose that rotates about ``centre``. ``rotation_vector`` is in radians, with one element in 2D."""
    twist = np.zeros((len(centre) + 1,) * 2)
    if len(centre) == 2:
        twist[:-1, :-1] = np.array([[0, -1], [1, 0]]) * rotation_vector[0]
    else:
        twist[:-1, :-1] = np.cross(np.eye(3), rotation_vector)
    twist[:-1, -1] = -twist[:-1, :-1] @ centre
    return compute_exponential(twist)


def compute_pose_distance(matrix: np.ndarray, other_matrix: np.ndarray, points: np.ndarray) -> float:
    """Compute the root mean square distance, in mm, between the images of ``points`` under two poses."""
    return float(np.sqrt((apply_affine(matrix - other_matrix, points) ** 2).sum(axis=0).mean()))


def compute_jacobian(basis: np.ndarray, points: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Compute the derivative of an image's intensity at each point with respect to each twist.

    Parameters
    ----------
    basis : ndarray, shape (p, d + 1, d + 1)
    points, gradient : ndarray, shape (d, n) or (d, k, n)
        Positions and the image gradient there. With three axes, the derivatives are summed over groups of k points.

    Returns
    -------
    ndarray, shape (p, n)
    """
    points, gradient = (array.reshape(len(array), -1, array.shape[-1]) for array in (points, gradient))
    moments = np.concatenate([np.einsum("akn,bkn->abn", gradient, points), gradient.sum(axis=1)[:, None]], axis=1)
    return np.einsum("pab,abn->pn", basis[:, :-1].astype(np.float32), moments)


def sum_jacobian(basis: np.ndarray, points: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Sum ``compute_jacobian`` over the points without forming it. The result has shape ``(p,)``."""
    moments = np.column_stack([np.einsum("an,bn", gradient, points), gradient.sum(axis=1)])
    return np.einsum("pab,ab->p", basis[:, :-1], moments)


def compute_mean_frame(matrices: np.ndarray) -> np.ndarray:
    """Compute the change of frame ``F`` for which the logarithms of ``matrices @ F`` have a mean of zero."""
    frame = np.eye(matrices.shape[1])
    for _ in range(30):
        mean_twist = compute_logarithms(matrices @ frame).mean(axis=0)
        frame = frame @ compute_exponential(-mean_twist)
        if np.abs(mean_twist).max() < 1e-10:
            break
    return frame
