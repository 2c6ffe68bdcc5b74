"""The parameters of ITK's Euler and affine transforms."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from .matrices import extract_matrix


def list_parameter_names(transform: sitk.Transform) -> list[str]:
    """Name the parameters in the order of ``transform.GetParameters()``, such as ``rotation x`` or ``matrix xy``."""
    axes = "xyz"[: transform.GetDimension()]
    if isinstance(transform, sitk.AffineTransform):
        names = [f"matrix {row}{column}" for row in axes for column in axes]
    else:
        names = [f"rotation {axis}" for axis in ("z" if len(axes) == 2 else axes)]
    return names + [f"translation {axis}" for axis in axes]


def compute_matrix_derivatives(transform: sitk.Transform) -> np.ndarray:
    """Differentiate the homogeneous matrix with respect to each parameter, giving shape ``(p, d + 1, d + 1)``.

    Each entry is linear in a parameter, or in its sine and cosine, so a central difference with a unit step is exact.
    """
    parameters, copy = np.array(transform.GetParameters()), type(transform)(transform)

    def evaluate_matrix(values: np.ndarray) -> np.ndarray:
        copy.SetParameters(values.tolist())
        return extract_matrix(copy)

    derivatives = []
    for name, step in zip(list_parameter_names(transform), np.eye(len(parameters)), strict=True):
        divisor = 2 * np.sin(1) if name.startswith("rotation") else 2
        derivatives.append((evaluate_matrix(parameters + step) - evaluate_matrix(parameters - step)) / divisor)
    return np.array(derivatives)
