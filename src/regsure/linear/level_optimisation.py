"""Optimisation of a pose at one pyramid level, with new samples whenever the overlap changes."""

from __future__ import annotations

import numpy as np

from ..metrics.similarity import PATCH_GEOMETRY
from ..transforms.lie_group import compute_pose_distance
from .image_pair import ImagePair
from .solver import minimise_cost

_MAX_PASS_COUNT, _MAX_ITERATIONS_PER_PASS = 8, 12  # Each pass moves about one voxel at most.
_TOLERANCE_VOXELS = 0.02  # Well inside the capture range of the next level.
PATCH_SAMPLE_FACTOR = 3  # The points of a patch are correlated, so a local metric needs more of them.
_ZERO_MEAN_METRICS = ("mi", "ncc", "cr", *PATCH_GEOMETRY)  # Their cost is 0 for unrelated images.


def optimise_level(
    pair: ImagePair, metric: str, spacing: float, matrix: np.ndarray, max_sample_count: int, model: str | None = None
) -> np.ndarray:
    """Find the optimum of ``metric`` nearest the pose ``matrix`` at the level of ``spacing`` mm.

    ``model`` overrides that of ``pair.config``. Without overlap, ``matrix`` is returned unchanged.
    """
    if metric in PATCH_GEOMETRY:
        max_sample_count *= PATCH_SAMPLE_FACTOR
    best_matrix, best_score = matrix, -np.inf
    for _ in range(_MAX_PASS_COUNT):
        problem = pair.build_problem(metric, spacing, matrix, max_sample_count, model=model)
        if problem is None:
            break
        state = problem.evaluate(matrix)
        score = -state.derivatives.cost
        if metric in _ZERO_MEAN_METRICS:  # Otherwise a shrinking overlap can improve the cost pass after pass.
            score *= problem.samples.voxel_count**0.5
        if score <= best_score:
            break
        best_matrix, best_score = matrix, score
        state, _ = minimise_cost(
            problem, state, _TOLERANCE_VOXELS * spacing, spacing, _MAX_ITERATIONS_PER_PASS, max_distance=spacing
        )
        matrix = state.matrix
        if compute_pose_distance(best_matrix, matrix, pair.probe_points) < 0.5 * spacing:
            return matrix
    return best_matrix
