"""The variance of smooth non-rigid motion that is too small to be located, but not to be measured.

At a pose, the score of a small cell is its Hessian times its residual displacement, plus noise. Smooth motion makes
the scores of nearby cells correlate and noise does not, so their mean product estimates the variance of the motion.

Different contrasts also displace edges, by dilating or eroding each structure. That moves rising and falling edges
in opposite directions, whereas motion moves both alike. Across contrasts, only products of a rising with a falling
edge are therefore used.
"""

from __future__ import annotations

import logging

import numpy as np

from ..images.grid import Grid, build_homogeneous_matrix
from ..images.smoothing import smooth_array
from ..linear.alignment import Alignment
from ..linear.solver import PoseProblem, PoseState
from ..linear.translation_search import build_bounding_grid
from .error_model import ScalarMap
from .sandwich import INTERPOLATION_BIAS_VOXELS, JACOBIAN_STEP_VOXELS, compute_lattice_phases

logger = logging.getLogger(__name__)

# Unless another origin is given, the constants were chosen on the calibration half of the rigid_verdicts benchmark.
_MIN_CELL_VOXELS = 3  # Cells that do not touch are this far apart, beyond the correlation of most noise.
_MAX_CELL_COUNTS = {2: 1000, 3: 3000}  # Inside the overlap, by dimension.
_LAG_SIGMA = 1.5  # Cells. Of the Gaussian that weights the products of two cells.
_MAP_SIGMA = 3.0  # Cells. Of the Gaussian over which the local variance is averaged.
_MIN_Z_SCORE = 2.0  # Exceeded by 2% of exactly rigid pairs.
_CONTRAST_BIAS_VOXELS = 0.05  # The apparent motion between rigid T1 and T2 phantoms reaches 0.043.
_VARIANCE_INFLATION = 1.5  # Motion decorrelates between cells, and large displacements saturate the score.


def estimate_residual_variance(alignment: Alignment, problem: PoseProblem, state: PoseState) -> ScalarMap | None:
    """Estimate the variance of the residual displacement along each axis, in mm², over fixed space.

    ``state`` is at the pose. The ``problem`` of a global metric mistakes shading for motion. Return ``None`` unless
    the mean variance is significant and exceeds the method's own bias. The map is nowhere below that mean.
    """
    grid = _build_cell_grid(alignment, problem.samples.points)
    cells = np.rint(grid.compute_indices(problem.samples.points)).astype(np.intp)
    cell_indices = np.ravel_multi_index(tuple(cells), grid.shape, "clip")
    gradients, vectors = problem.compute_point_gradients(state), problem.compute_hessian_vectors(state)
    hessian_gain = _measure_hessian_gain(alignment, problem, state, gradients, vectors)
    gradients = _remove_moire(alignment, problem, state, gradients, vectors)
    products, product_variances, weights = np.zeros((3, *grid.shape))
    for axis in range(grid.dimension):
        terms = np.vstack([gradients[axis], hessian_gain * vectors[axis] * vectors])
        # Each cell has one bin for its falling edges and one for its rising edges.
        bins = cell_indices + grid.size * (problem.samples.fixed.gradient[axis] > 0)
        sums = np.array([np.bincount(bins, row, 2 * grid.size) for row in terms]).reshape(len(terms), 2, *grid.shape)
        falling, rising = sums[:, 0], sums[:, 1]
        if alignment.same_contrast:
            falling = rising = falling + rising
        neighbour_sums = _sum_neighbours(rising)
        products += falling[0] * neighbour_sums[0]
        weights += (falling[1:] * neighbour_sums[1:]).sum(axis=0)
        product_variances += falling[0] ** 2 * _sum_neighbours(rising[:1] ** 2, power=2)[0]
    if not weights.sum() > 0:
        return None
    repeat_count = 2 if alignment.same_contrast else 1  # Each pair of cells then occurs in both orders.
    mean = float(products.sum() / weights.sum())
    z_score = float(products.sum() / np.sqrt(repeat_count * product_variances.sum() + 1e-300))
    logger.debug("Residual motion: variance %.3g mm² per axis, z-score %.1f", mean, z_score)
    min_sigma = INTERPOLATION_BIAS_VOXELS if alignment.same_contrast else _CONTRAST_BIAS_VOXELS
    if z_score < _MIN_Z_SCORE or mean < (min_sigma * alignment.pair.finest_spacing) ** 2:
        return None
    maps = np.array([products / mean, weights]) / weights.max()
    local_products, local_weights = smooth_array(maps, [_MAP_SIGMA] * grid.dimension)
    prior_weight = 0.2 * local_weights.max()  # Shrinks the estimate toward the mean where there are few edges.
    ratios = np.maximum((local_products + prior_weight) / (local_weights.clip(0) + prior_weight), 1)
    return ScalarMap(_VARIANCE_INFLATION * mean * ratios.astype(np.float64), grid)


def _build_cell_grid(alignment: Alignment, points: np.ndarray) -> Grid:
    cell_size = alignment.compute_cell_size(_MAX_CELL_COUNTS[alignment.pair.sampled_dimension], _MIN_CELL_VOXELS)
    subset = points[:, :: max(1, points.shape[1] // 4000)].astype(np.float64)
    return build_bounding_grid(subset, alignment.pair.fixed.volume.grid.axes, cell_size)


def _measure_hessian_gain(
    alignment: Alignment, problem: PoseProblem, state: PoseState, gradients: np.ndarray, vectors: np.ndarray
) -> float:
    """Return the ratio of the true to the Gauss-Newton curvature along a diagonal. Noise makes it less than 1."""
    pair = alignment.pair
    direction = pair.project_gradient(pair.fixed.volume.grid.axes.sum(axis=1))
    step = (JACOBIAN_STEP_VOXELS * alignment.spacing / np.linalg.norm(direction) * direction).astype(np.float32)
    shifted_state = problem.evaluate(state.matrix @ build_homogeneous_matrix(np.eye(pair.dimension), step))
    observed = step @ (problem.compute_point_gradients(shifted_state) - gradients).sum(axis=1)
    predicted = (np.einsum("a,an->n", step, vectors) ** 2).sum()
    return float(np.clip(observed / (predicted + 1e-30), 0.05, 1))


def _remove_moire(
    alignment: Alignment, problem: PoseProblem, state: PoseState, gradients: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Regress out the displacement that interpolation causes, which is smooth if the lattices are nearly parallel."""
    samples, moving_grid = problem.samples, alignment.pair.moving.volume.grid
    centres = samples.group_by_patch(samples.points).mean(axis=1)
    phases = compute_lattice_phases(alignment.pair.fixed.volume.grid, moving_grid, state.matrix, centres)
    directions = np.linalg.solve(state.matrix[:-1, :-1], moving_grid.axes).T.astype(np.float32)
    for direction, sines in zip(directions, np.sin(phases), strict=True):
        sines = np.tile(sines, samples.offsets.shape[1])
        response = np.einsum("a,an->n", direction, vectors) * sines
        amplitude = (np.einsum("a,an->n", direction, gradients) * sines).sum() / ((response**2).sum() + 1e-30)
        gradients = gradients - np.float32(amplitude) * response * vectors
    return gradients


def _sum_neighbours(values: np.ndarray, power: int = 1) -> np.ndarray:
    """Sum ``values``, shape ``(k, *cells)``, over the cells near each cell that do not touch it."""
    near, touching = values, values
    for length in values.shape[1:]:
        lags = np.abs(np.arange(length)[:, None] - np.arange(length))
        kernel = np.exp(-0.5 * power * (lags / _LAG_SIGMA) ** 2)
        near = np.moveaxis(near, 1, -1) @ kernel
        touching = np.moveaxis(touching, 1, -1) @ (kernel * (lags <= 1))
    return near - touching
