"""Unsigned gradient orientation: a description of edges that does not depend on the modality."""

from __future__ import annotations

import numpy as np


def compute_orientation_channels(gradient: np.ndarray, edge_threshold: float) -> np.ndarray:
    """Compute the traceless part of the outer product of each normalised gradient.

    A gradient and its negative have the same channels.

    Parameters
    ----------
    gradient : ndarray, shape (d, ...)
    edge_threshold : float
        Gradients of a magnitude below this, in the unit of ``gradient``, are attenuated.

    Returns
    -------
    ndarray, shape (2, ...) in 2D or (5, ...) in 3D
    """
    direction = gradient / np.sqrt((gradient**2).sum(axis=0) + np.float32(edge_threshold**2 + 1e-20))
    x, y = direction[:2]
    channels = [x * x - y * y, 2 * x * y]
    if len(direction) == 3:
        z = direction[2]
        channels += [2 * x * z, 2 * y * z, (2 * z * z - x * x - y * y) * np.float32(3**-0.5)]
    return np.array(channels)


def compute_typical_magnitude(gradient: np.ndarray) -> float:
    """Compute the power mean, with exponent 1/2, of the magnitudes of ``gradient``, of shape ``(d, ...)``."""
    return float(np.sqrt(np.sqrt((gradient**2).sum(axis=0))).mean() ** 2)


def compute_edge_features(gradient: np.ndarray) -> np.ndarray:
    """Compute the orientation channels of ``gradient``, with its own typical magnitude as the edge threshold."""
    return compute_orientation_channels(gradient, compute_typical_magnitude(gradient))


def correlate_orientations(fixed_gradient: np.ndarray, moving_gradient: np.ndarray) -> float:
    """Correlate the orientations of two images' gradients, of shape ``(d, n)``, at the same points.

    The result is 1 if all orientations coincide, and 0 on average for unrelated images.
    """
    fixed, moving = compute_edge_features(fixed_gradient), compute_edge_features(moving_gradient)
    # Without centring, two images with thick slices would correlate in any pose.
    fixed -= fixed.mean(axis=1, keepdims=True)
    moving -= moving.mean(axis=1, keepdims=True)
    return float((fixed * moving).sum() / (np.sqrt((fixed**2).sum() * (moving**2).sum()) + 1e-20))
