"""Local measurements, each a length, that predict the error of a displacement field.

All are computed from the two stacks and the field alone, so they serve pairs, group members and frames alike. They are
in the stacks' unit of length, and do not depend on the unit of intensity.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..core.progress import Progress
from ..elastic.domain import get_voxel_weights
from ..elastic.level_solver import DeformationModel
from ..elastic.multiresolution import ElasticConfig, estimate_field
from ..elastic.refinement import Regulariser, refine_field
from ..elastic.warped_level import WarpedLevel
from ..images.grid import Grid
from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume
from ..transforms.displacement_field import (
    DisplacementField,
    broadcast_per_axis,
    compute_vector_lengths,
    resample_aligned,
)

MAX_NODE_COUNT = 150_000  # Per layer. A denser field gets its signals on the half-resolution control grid.
# The following were chosen on the calibration split of the error_calibration benchmark. Sigmas are in voxels.
INCONSISTENCY_SIGMA = 1.5
RELAXATION_SIGMA, STRAIN_SIGMA = 2.0, 2.0
RELAXATION_ITERATION_COUNT = 5
# Of the robust regulariser. A field that a quadratic regulariser made is relaxed by the default weight already.
RELAXED_SMOOTHNESS, RELAXED_QUADRATIC_SMOOTHNESS = 0.25, 0.8
MIN_AGREEMENT = 0.1  # Lower correlations of edge orientation are all chance, and give the same mismatch.
STRAIN_ODDS_EXPONENT = 1.25  # Above 1, so that a mere change of contrast counts less than a change of anatomy.
SUPPORT_SIGMAS = (2, 4, 8, 16, 32)
SUPPORT_THRESHOLD = 0.2  # Of the typical edge energy. With this much matching structure around it, a node is supported.
ANATOMY_SIGMA, ANATOMY_THRESHOLD = 2.0, 0.5  # A node with this fraction of the typical edge energy is fully anatomy.
CONTRAST_SIGMA = 2.0  # Half-resolution voxels.
# Coarse contrast counts fully from this multiple of its lower quantile, and not at all below half of that. The limit, a
# fraction of the typical squared gradient, serves images without background. Chosen on brain slices with heavy noise.
NOISE_QUANTILE, NOISE_MARGIN, MAX_CONTRAST_THRESHOLD = 0.2, 8.0, 0.1
EPSILON = 1e-9


@dataclass(frozen=True, eq=False)
class ErrorSignals:
    """The predictors of a field's error. Each array has shape ``(layer_count, *grid.shape)``.

    Attributes
    ----------
    grid : Grid
        The nodes, in stack coordinates.
    lengths : mapping of str to ndarray
        ``inconsistency``
            The inverse consistency error against a reverse registration. It is large where the match is ambiguous.
        ``mean_inconsistency``
            Its mean over the anatomy, times the square root of the mismatch odds: the ratio of the disagreement of the
            aligned edges to their agreement. Where the anatomy itself differs, both directions can share an error.
        ``relaxation``
            How far the field moves under a weaker regulariser, which shows the motion that the regulariser hid.
        ``unexplained_strain``
            The change of the displacement over one voxel, times a power of the mismatch odds.
        ``unsupported_distance``
            About the distance to the nearest structure that both images show.
        ``voxel_size``
            The geometric mean of the spacing.
    anatomy_weights : ndarray
        From 0 in uniform or noisy background and outside the overlap and the masks to 1 among the fixed image's edges.
    """

    grid: Grid
    lengths: Mapping[str, np.ndarray]
    anatomy_weights: np.ndarray


def compute_error_signals(
    pair: WarpedLevel,
    model: DeformationModel | None,
    progress: Progress,
    reverse_field: DisplacementField | None = None,
    *,
    with_relaxation: bool = True,
) -> ErrorSignals:
    """Measure the signals of the field of ``pair``, with second solutions at half resolution.

    One is a reverse registration, with the field's ``model`` or the one that the images select. A caller that has it
    already passes it as ``reverse_field``, with its ``model``. The other is computed only ``with_relaxation``.
    """
    (fixed, moving), field, voxel_size = pair.level.stacks, pair.field, pair.voxel_size
    reverse_progress = Progress(lambda fraction, _: progress(fraction, "Estimating the error"))
    model = model and replace(model, finest_smoothness_factor=1.0)  # That level is not solved at half resolution.
    if reverse_field is None or model is None:
        reverse = estimate_field(moving, fixed, ElasticConfig(is_symmetric=False, model=model), reverse_progress)
        reverse_field, model = reverse.field, reverse.model
    coarse_field = field.resample_to(reverse_field.control_grid)
    nodes = field if field.control_grid.size <= MAX_NODE_COUNT else coarse_field
    grid = nodes.control_grid

    def smooth_nodes(values: np.ndarray, sigma: float) -> np.ndarray:
        return smooth_array(values, (sigma * voxel_size / grid.spacing).round(3))

    def compute_local_rms(vectors: np.ndarray, sigma: float) -> np.ndarray:
        return np.sqrt(smooth_nodes(compute_vector_lengths(vectors) ** 2, sigma))

    round_trip = reverse_field.resample_to(grid).compose_with(nodes.vectors)
    edge_energy, matched_energy, agreement = _measure_edges(pair, grid)

    # Each scale at which a node still lacks support adds its share to the distance.
    support_deficit, unsupported_distance = np.ones_like(edge_energy), np.zeros_like(edge_energy)
    matched_energy = smooth_nodes(matched_energy, 1).clip(0)
    for sigma in SUPPORT_SIGMAS:
        deficit = (1 - smooth_nodes(matched_energy, sigma) / SUPPORT_THRESHOLD).clip(0, 1) ** 2
        support_deficit = np.minimum(support_deficit, deficit)
        unsupported_distance += sigma * voxel_size / 2 * support_deficit
    edge_weights = (smooth_nodes(edge_energy, ANATOMY_SIGMA) / ANATOMY_THRESHOLD).clip(0, 1) ** 2
    spatial_axes, odds = tuple(range(-grid.dimension, 0)), (1 - agreement) / agreement
    round_trip_errors = compute_vector_lengths(round_trip.vectors)
    mean_inconsistency = (round_trip_errors * edge_weights).sum(spatial_axes, keepdims=True) / (
        edge_weights.sum(spatial_axes, keepdims=True) + np.float32(EPSILON)
    )
    gradients = compute_gradient(nodes.vectors, grid.dimension) * broadcast_per_axis(1 / grid.spacing)[:, None]
    strain = compute_local_rms(gradients.reshape(-1, *edge_energy.shape), STRAIN_SIGMA)
    lengths = {
        "voxel_size": np.full_like(edge_energy, voxel_size),
        "inconsistency": compute_local_rms(round_trip.vectors, INCONSISTENCY_SIGMA),
        "mean_inconsistency": np.broadcast_to(mean_inconsistency * np.sqrt(odds), edge_energy.shape),
        "unexplained_strain": strain * odds**STRAIN_ODDS_EXPONENT * voxel_size,
        "unsupported_distance": unsupported_distance,
    }
    if with_relaxation:
        cost = pair.level.get_feature_cost(model.feature_name)
        smoothness = RELAXED_SMOOTHNESS if model.regulariser == Regulariser.ROBUST else RELAXED_QUADRATIC_SMOOTHNESS
        relaxed_field = refine_field(cost, coarse_field, RELAXATION_ITERATION_COUNT, smoothness)
        relaxation = resample_aligned(relaxed_field.vectors - coarse_field.vectors, coarse_field.control_grid, grid)
        lengths["relaxation"] = compute_local_rms(relaxation, RELAXATION_SIGMA)
    return ErrorSignals(grid, lengths, edge_weights * _compute_contrast_weights(fixed, grid))


def _compute_contrast_weights(stack: Volume, grid: Grid) -> np.ndarray:
    """Weight each node by the coarse contrast around it. Background noise has edges, but no such contrast."""
    dimension, spacing = grid.dimension, stack.grid.spacing
    sigmas = (CONTRAST_SIGMA * spacing.min() / spacing).round(3)
    gradients = compute_gradient(smooth_array(stack.values, sigmas), dimension) * broadcast_per_axis(1 / spacing)
    energy = resample_aligned(smooth_array((gradients**2).sum(axis=0), sigmas), stack.grid, grid)
    spatial_axes = tuple(range(-dimension, 0))
    typical_energy = (energy**2).sum(spatial_axes, keepdims=True) / (energy.sum(spatial_axes, keepdims=True) + 1e-30)
    noise_energy = np.quantile(energy, NOISE_QUANTILE, spatial_axes, keepdims=True)
    threshold = np.minimum(NOISE_MARGIN * noise_energy, MAX_CONTRAST_THRESHOLD * typical_energy)
    return np.asarray((2 * energy / (threshold + 1e-30) - 1).clip(0, 1), np.float32)


def _measure_edges(pair: WarpedLevel, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compare the edge orientations of the fixed and the warped stack.

    Returns
    -------
    edge_energy, matched_energy : ndarray, shape (layer_count, *grid.shape)
        The fixed edges' energy, and its product with the moving edges', both relative to a typical edge.
    agreement : ndarray, shape (layer_count, 1, ...)
        The correlation of the orientations over each layer.
    """
    fixed, spatial_axes = pair.level.stacks[0], tuple(range(-grid.dimension, 0))
    shared_weights = get_voxel_weights(fixed) * get_voxel_weights(pair.warped)
    fixed_edges, moving_edges = pair.level.orientations[0], pair.warped_orientations
    fixed_energy, moving_energy, cross_energy = (
        np.einsum("c...,c...->...", first, second)
        for first, second in ((fixed_edges, fixed_edges), (moving_edges, moving_edges), (fixed_edges, moving_edges))
    )

    def sum_layers(values: np.ndarray) -> np.ndarray:
        return np.asarray(values.sum(spatial_axes, keepdims=True) + np.float32(EPSILON))

    norms = np.sqrt(sum_layers(fixed_energy * shared_weights) * sum_layers(moving_energy * shared_weights))
    agreement = ((cross_energy * shared_weights).sum(spatial_axes, keepdims=True) / norms).clip(MIN_AGREEMENT, 1)
    energies = np.stack([fixed_energy * shared_weights, cross_energy * shared_weights])
    edge_energy, matched_energy = resample_aligned(energies, fixed.grid, grid, 0.5)
    typical_energy = sum_layers(edge_energy**2) / sum_layers(edge_energy)
    return edge_energy / typical_energy, matched_energy / typical_energy, agreement
