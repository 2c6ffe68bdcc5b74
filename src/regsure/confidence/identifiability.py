"""Directions of motion that the images do not constrain, such as along a cylinder or around a disc.

Noise and the voxel lattice create a shallow optimum even along such a direction, so curvature cannot identify it.
A long step can: along an unconstrained direction, the edge agreement does not fall.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..linear.alignment import Alignment
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.initialisation import SEARCH_SAMPLE_COUNT
from ..transforms import lie_group

# These limits were chosen on synthetic cylinders and discs, against the heads of the rigid_coverage benchmark.
_MAX_EIGENVALUE_RATIO = 0.25  # Directions with a larger fraction of the greatest curvature are not tested.
_MIN_COARSE_RETENTION = 0.92  # Fraction of the edge agreement that remains after a long, unconstrained step.
_MIN_FINE_RETENTION = 0.85  # Lower, because the staircase of voxels agrees best at the optimum.


@dataclass(frozen=True, eq=False)
class DirectionSplit:
    """A twist basis split in two, and the pose ``matrix`` with the unconstrained directions reset to the start."""

    constrained: np.ndarray
    unconstrained: np.ndarray
    matrix: np.ndarray


def split_directions(alignment: Alignment) -> DirectionSplit | None:
    """Find the unconstrained directions at an alignment. Return ``None`` if the images hardly overlap."""
    pair, matrix = alignment.pair, alignment.matrix
    spacing = max(alignment.spacing, 2**1.5 * pair.finest_spacing)  # Coarse enough to hide the staircase of voxels.
    problem = pair.build_problem("mi", spacing, matrix, SEARCH_SAMPLE_COUNT) or pair.build_problem(
        "mi", alignment.spacing, matrix, SEARCH_SAMPLE_COUNT
    )
    if problem is None:
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(problem.compute_score_jacobian(problem.evaluate(matrix), 0.4 * spacing))
    twists = np.tensordot(eigenvectors.T, problem.basis, 1)
    is_unconstrained = eigenvalues < _MAX_EIGENVALUE_RATIO * eigenvalues[-1]
    is_unconstrained[-1] = False
    if is_unconstrained.any():
        anatomy_radius = float(np.sqrt(problem.samples.points.var(axis=1).sum()))
        step_length = _choose_step_length(alignment, twists[-1], spacing, anatomy_radius)
        # Fine detail, such as the gyri inside a round head, may constrain what the outline does not.
        fine_spacing = max(alignment.spacing, 2**0.5 * pair.finest_spacing)
        for index in np.flatnonzero(is_unconstrained):
            twist = step_length * twists[index]
            is_unconstrained[index] = (
                _compute_retention(alignment, twist, spacing) > _MIN_COARSE_RETENTION
                and _compute_retention(alignment, twist, fine_spacing) > _MIN_FINE_RETENTION
            )
    matrix = lie_group.move_toward(matrix, alignment.start, twists[is_unconstrained], pair.probe_points)
    return DirectionSplit(twists[~is_unconstrained], twists[is_unconstrained], matrix)


def _choose_step_length(alignment: Alignment, stiffest_twist: np.ndarray, spacing: float, radius: float) -> float:
    """Return three times the step that halves the edge agreement along ``stiffest_twist``, up to ``radius / 2``."""
    length = spacing
    while length < radius / 6 and _compute_retention(alignment, length * stiffest_twist, spacing) > 0.5:
        length *= 1.5
    return min(3 * length, radius / 2)


def _compute_retention(alignment: Alignment, twist: np.ndarray, spacing: float) -> float:
    """Return the fraction of the edge agreement that remains after ``twist``, averaged over both signs."""
    poses = (alignment.matrix @ lie_group.compute_exponential(sign * twist) for sign in (0, 1, -1))
    centre, forward, backward = (
        compute_edge_agreement(alignment.pair, spacing, pose, SEARCH_SAMPLE_COUNT).value for pose in poses
    )
    return (forward + backward) / (2 * max(centre, 1e-6))
