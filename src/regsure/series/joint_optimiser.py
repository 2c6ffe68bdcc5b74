"""Joint optimisation of all frames' displacement fields, under a temporal prior that is learnt from the fields.

Physiological motion has few temporal modes, such as a breathing cycle and its phase lag. The prior is the fields' own
covariance over time: it is weak along those modes and strong along all others, and it tends to zero when nothing
moves. One change of temporal basis diagonalises both the prior and the Hessian of the cost. Each mode is then solved
like the field of a pair.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from ..core.parallel import map_in_threads, split_rows
from ..core.progress import Progress
from ..core.statistics import compute_geometric_mean
from ..elastic.jacobi_solver import GridLaplacian
from ..elastic.multiresolution import compute_level_spacings
from ..elastic.refinement import limit_step_length
from ..images.grid import Grid
from ..images.pyramid import ImagePyramid, downsample_volume
from ..images.smoothing import compute_gradient
from ..images.volume import Volume
from ..transforms.displacement_field import DisplacementField, broadcast_per_axis, build_control_grid
from .initialisation import initialise_motion
from .temporal_pca import SeparableHessian, TemporalPcaCost

logger = logging.getLogger(__name__)

# The constants below were tuned on the perfusion phantoms and the MOLLI kidney series. Those without a unit in their
# name or comment are dimensionless, and a dictionary's key is the image dimension.
_INITIAL_LENGTH_VOXELS = {2: 48, 3: 24}  # The geometric mean of the axes' lengths, for the discrete search.
_COARSEST_LENGTH_VOXELS = {2: 40, 3: 20}  # Likewise, at the coarsest pyramid level.
_CONTROL_SPACING_VOXELS = 4.0  # At the finest level.
_CONTROL_SPACING_RATIO = 0.75  # Multiplies the control spacing in voxels at each coarser level.
_REGULARISATION_WEIGHT = {2: 1.2, 3: 4.8}  # Proportional to the number of voxels for each control point.
# Frame counts, and the weight of the prior at each. A shorter series holds less evidence of motion and gets a weaker
# prior, but below 8 frames enhancement is taken for motion unless the weight rises again.
_PRIOR_WEIGHT_BY_FRAME_COUNT = (5, 8, 30), (0.5, 0.27, 1.0)
_VOLUME_PENALTY_WEIGHT = 1.0  # Of the squared divergence, relative to the squared displacement gradient.
_TRANSLATION_SCALE = 0.3  # Of the longest side: a translation of this length is penalised like a strain of 1.
_MIN_PRIOR_STRAIN, _INITIAL_PRIOR_STRAIN = 0.002, 0.02  # Allowed along every mode: always, and at the first level.
_MAX_PRIOR_STRAIN = 0.05  # The prior saturates here, however large the motion.
_ISOTROPIC_PRIOR_FRACTION = 0.04  # Of the motion's variance: allowed along every mode.
_ROBUST_STRAIN_SCALE = 0.3  # Of the mean squared strain: above it the regularisation weakens, so organs can slide.
_ITERATION_COUNT, _JACOBI_SWEEP_COUNT = 10, 12  # For each level, and for each iteration.
_HESSIAN_UPDATE_INTERVAL = 3  # Iterations.
_MOMENTUM, _DAMPING = 0.6, 0.1
_MAX_STEP_VOXELS = 1.0

_CHUNK_POINT_COUNT = 1 << 15  # Control points that one thread solves at a time.


@dataclass(frozen=True, eq=False)
class _Regulariser:
    """The settings of the prior at one pyramid level.

    ``translation_length`` is the translation that is penalised like a strain of 1, in the units of the grid.
    """

    weight: float
    translation_length: float
    min_strain: float
    is_adaptive: bool


def optimise_fields(frames: Volume, smoothness: float, progress: Progress) -> DisplacementField:
    """Estimate a displacement field for each layer of the stack ``frames``; their mean is zero.

    ``smoothness`` multiplies the regularisation weight. The series needs enough frames to have time curves.
    """
    grid, frame_count = frames.grid, len(frames.values)
    pyramid = ImagePyramid(frames, compute_level_spacings(grid, _COARSEST_LENGTH_VOXELS[grid.dimension]))
    extent = np.array(grid.shape) * grid.spacing
    side_length = compute_geometric_mean(extent)
    coarse_frames = downsample_volume(frames, side_length / _INITIAL_LENGTH_VOXELS[grid.dimension])
    field = initialise_motion(coarse_frames, progress.create_subrange(0, 0.3))
    prior_weight = float(np.interp(frame_count, *_PRIOR_WEIGHT_BY_FRAME_COUNT))
    weight = smoothness * _REGULARISATION_WEIGHT[grid.dimension] * prior_weight
    coarsest_index, progress_start = max(1, len(pyramid) - 1), 0.3
    for level_index in range(coarsest_index, -1, -1):
        level = pyramid[min(level_index, len(pyramid) - 1)]
        logger.debug("Optimising %d frames on a grid of shape %s.", frame_count, level.grid.shape)
        control_spacing = _CONTROL_SPACING_VOXELS * _CONTROL_SPACING_RATIO**level_index * level.grid.spacing.min()
        # On a coarse level the evidence for real motion can be too weak to keep it in an adaptive prior.
        regulariser = _Regulariser(
            weight=weight / 2**level_index,
            translation_length=_TRANSLATION_SCALE * float(extent.max()),
            min_strain=_INITIAL_PRIOR_STRAIN if level_index == coarsest_index else _MIN_PRIOR_STRAIN,
            is_adaptive=level_index == 0,
        )
        progress_end = 0.3 + 0.7 / 2**level_index
        field = field.resample_to(build_control_grid(level.grid, control_spacing))
        level_progress = progress.create_subrange(progress_start, progress_end)
        field = _optimise_level(TemporalPcaCost(level), field, regulariser, level_progress)
        progress_start = progress_end
    return field


def _optimise_level(
    cost: TemporalPcaCost, field: DisplacementField, regulariser: _Regulariser, progress: Progress
) -> DisplacementField:
    """Take Gauss-Newton steps with momentum."""
    step = np.zeros_like(field.vectors)
    for iteration in range(_ITERATION_COUNT):
        progress(iteration / _ITERATION_COUNT, "Aligning the frames together")
        update_hessian = iteration % _HESSIAN_UPDATE_INTERVAL == 0
        cost.fit_basis(field, update_weights=update_hessian)
        descent, new_hessian = cost.linearise_cost(field, with_hessian=update_hessian)
        if new_hessian is not None:
            hessian, structure_weights = new_hessian, new_hessian.compute_structure_weights()
        if regulariser.is_adaptive or iteration == 0:
            prior_covariance = _estimate_prior_covariance(field, structure_weights, regulariser)
        modes, mode_curvatures = _compute_temporal_modes(cost.basis.compute_precision(), hessian, prior_covariance)
        newton_step = _solve_step(field, descent, hessian, modes, mode_curvatures, structure_weights, regulariser)
        step = limit_step_length(newton_step + _MOMENTUM * step, cost.grid, _MAX_STEP_VOXELS)
        vectors = field.vectors + step
        field = DisplacementField(vectors - vectors.mean(axis=1, keepdims=True), field.control_grid)
        cost.equalise_noise()
    return field


def _compute_strains(component: np.ndarray, control_grid: Grid) -> np.ndarray:
    """Return the spatial derivatives (d, layers, ...) of one vector ``component`` (layers, ...)."""
    return compute_gradient(component, control_grid.dimension) / broadcast_per_axis(control_grid.spacing)


def _estimate_prior_covariance(
    field: DisplacementField, structure_weights: np.ndarray, regulariser: _Regulariser
) -> np.ndarray:
    """Return the covariance (frames, frames) of the fields' strains and scaled displacements."""
    frame_count, root_weights = field.vectors.shape[1], np.sqrt(structure_weights)
    covariance = np.zeros((frame_count, frame_count))
    for component in field.vectors:
        for values in (*_compute_strains(component, field.control_grid), component / regulariser.translation_length):
            rows = (values * root_weights).reshape(frame_count, -1)
            covariance += rows @ rows.T
    min_variance = regulariser.min_strain**2 + _ISOTROPIC_PRIOR_FRACTION * np.trace(covariance) / frame_count
    variances, modes = np.linalg.eigh(covariance + min_variance * np.eye(frame_count))
    saturated_variances = variances / (1 + variances / (frame_count * _MAX_PRIOR_STRAIN**2))
    return np.asarray(modes * saturated_variances @ modes.T)


def _compute_temporal_modes(
    precision: np.ndarray, hessian: SeparableHessian, prior_covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return zero-mean modes (frames, frames - 1) that whiten the prior, and the cost's curvature along each."""
    frame_count = len(precision)
    temporal_hessian = precision * hessian.temporal
    temporal_hessian += _DAMPING * np.diag(np.diag(temporal_hessian))
    zero_mean_basis = np.linalg.qr((np.eye(frame_count) - 1 / frame_count)[:, :-1])[0]
    whitening = zero_mean_basis @ np.linalg.cholesky(zero_mean_basis.T @ prior_covariance @ zero_mean_basis)
    curvatures, rotation = np.linalg.eigh(whitening.T @ temporal_hessian @ whitening)
    return whitening @ rotation, curvatures.clip(0).astype(np.float32)


def _solve_step(
    field: DisplacementField,
    descent: np.ndarray,
    hessian: SeparableHessian,
    modes: np.ndarray,
    mode_curvatures: np.ndarray,
    structure_weights: np.ndarray,
    regulariser: _Regulariser,
) -> np.ndarray:
    """Return the Gauss-Newton step for ``field.vectors``, from one spatial system for each temporal mode."""
    control_grid, dimension = field.control_grid, field.control_grid.dimension

    def change_basis(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        flat_vectors = vectors.reshape(dimension, matrix.shape[1], -1)
        return (matrix.astype(np.float32) @ flat_vectors).reshape(dimension, -1, *control_grid.shape)

    amplitudes = change_basis(np.linalg.solve(modes.T @ modes, modes.T), field.vectors)
    mode_descent = change_basis(modes.T, descent)
    squared_strain = sum((_compute_strains(component, control_grid) ** 2).sum(axis=(0, 1)) for component in amplitudes)
    relative_strain = squared_strain / ((squared_strain * structure_weights).sum() + 1e-12)
    point_weights = regulariser.weight * np.sqrt((1 + _ROBUST_STRAIN_SCALE) / (_ROBUST_STRAIN_SCALE + relative_strain))
    translation_weight = np.float32(regulariser.weight / regulariser.translation_length**2)
    volume_weight = _VOLUME_PENALTY_WEIGHT * regulariser.weight
    mode_steps = np.empty_like(amplitudes)

    def solve_chunk(chunk: slice) -> None:
        mode_count, amplitude = chunk.stop - chunk.start, amplitudes[:, chunk]
        laplacian = GridLaplacian(control_grid, mode_count)
        blocks = hessian.spatial[:, :, None] * mode_curvatures[chunk].reshape(-1, *[1] * dimension)
        blocks[range(dimension), range(dimension)] += translation_weight
        right_side = mode_descent[:, chunk] - translation_weight * amplitude
        right_side += _compute_volume_descent(amplitude, control_grid) * np.float32(volume_weight)
        edge_weights = laplacian.compute_edge_weights(np.tile(point_weights.ravel(), mode_count))
        # The volume penalty is explicit, not part of the system. Smoothing the step by this weight keeps it stable.
        step_smoothness = 0.7 * volume_weight
        solution = laplacian.solve_step(
            blocks, right_side, edge_weights, step_smoothness, laplacian.pad_values(amplitude), _JACOBI_SWEEP_COUNT
        )
        mode_steps[:, chunk] = solution.reshape(right_side.shape)

    map_in_threads(solve_chunk, split_rows(amplitudes.shape[1:], _CHUNK_POINT_COUNT))
    return change_basis(modes, mode_steps)


def _compute_volume_descent(vectors: np.ndarray, control_grid: Grid) -> np.ndarray:
    """Return the negative gradient of half the squared divergence, which keeps enhancing tissue at its volume."""
    dimension, inverse_spacing = control_grid.dimension, broadcast_per_axis(1 / control_grid.spacing)
    divergence = np.einsum("ii...->...", compute_gradient(vectors * inverse_spacing, dimension))
    interior = (slice(None), *[slice(1, -1)] * dimension)
    # Zero padding around the interior points makes this the exact adjoint; otherwise the border is unstable.
    padded = np.pad(divergence[interior], [(0, 0), *[(2, 2)] * dimension])
    return compute_gradient(padded, dimension)[(slice(None), *interior)] * inverse_spacing
