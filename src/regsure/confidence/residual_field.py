"""Location of non-rigid motion of a voxel or more that remains after a linear registration.

A smooth displacement field is fitted by local correlation, coarse to fine. It is accepted only where it also improves
two measures that the fit did not optimise, and that different contrasts bias in different ways: edge agreement and
mutual information.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..images.grid import Grid
from ..images.interpolation import interpolate
from ..images.smoothing import smooth_array
from ..linear.alignment import Alignment
from ..linear.image_pair import ImagePair
from ..linear.solver import PoseProblem, PoseState
from ..linear.translation_search import build_bounding_grid
from ..metrics.histogram import (
    IntensityBins,
    apply_parzen_window,
    compute_mutual_information_cost,
    estimate_joint_density,
)
from ..metrics.orientation import compute_edge_features, compute_orientation_channels, compute_typical_magnitude
from ..metrics.sampling import SampledImage, Samples, sample_image
from .error_model import ScalarMap
from .pose_estimate import LOCAL_METRIC

# Unless another origin is given, the constants were chosen on warped phantoms against the rigid_coverage benchmark.
_NODE_COUNTS = {2: 120, 3: 700}  # Control points over the overlap, by dimension.
_MIN_NODE_SPACING_VOXELS = 4
_SAMPLE_COUNTS = {2: 20_000, 3: 50_000}
_MARGIN_VOXELS = 0.5
_ITERATION_COUNT = 4
_OVER_RELAXATION = 1.5  # Noise inflates the Gauss-Newton Hessian. Any factor under 2 still converges.
_WINDOW_SIGMA, _WIDE_WINDOW_SIGMA = 0.7, 2.0  # In control points.
_MIN_Z_SCORE = 4.0  # Reached by chance at one of 700 control points with a probability of 2%.
_MIN_RELATIVE_GAIN = 0.07  # Fraction of the mean edge agreement.
_MAX_EDGE_ENERGY_RATIO = 1.15
_MIN_LAYER_COHERENCE = 0.4  # Length of the mean edge orientation, from 0 (isotropic) to 1 (parallel).
_MAX_LAYER_DISTANCE_VOXELS = 4.0
_BIN_COUNT = 32


@dataclass(frozen=True, eq=False)
class ResidualField:
    """The displacement that remains at the control points of ``grid``.

    Attributes
    ----------
    grid : Grid
    lengths : ndarray
        Length of the displacement in mm, or 0 where ``is_sampled`` is false.
    is_sampled : ndarray of bool
        Whether a control point has enough samples.
    is_displaced : ndarray of bool
        Whether the displacement is significant and longer than differences in contrast could explain.
    """

    grid: Grid
    lengths: np.ndarray
    is_sampled: np.ndarray
    is_displaced: np.ndarray

    def compute_bound(self) -> ScalarMap:
        """Bound the distance, in mm, between tissue and its true match.

        The field is a windowed mean, which flattens peaks and misses finer motion. Each control point therefore gets
        1.5 times the longest displacement in its neighbourhood, and at least twice the root mean square.
        """
        neighbourhoods = np.lib.stride_tricks.sliding_window_view(np.pad(self.lengths, 1), (3,) * self.lengths.ndim)
        maxima = neighbourhoods.reshape(*self.lengths.shape, -1).max(axis=-1)
        maxima = np.where(maxima > 0, maxima, maxima.max())
        root_mean_square = np.sqrt(np.mean(self.lengths[self.is_sampled] ** 2))
        return ScalarMap(np.maximum(1.5 * maxima, 2 * root_mean_square), self.grid)


class NodeWindows:
    """Gaussian windows around the control points of ``grid``, over the patches of ``samples``."""

    def __init__(self, samples: Samples, grid: Grid) -> None:
        self.samples, self.grid = samples, grid
        self.patch_indices = grid.compute_indices(samples.group_by_patch(samples.points).mean(axis=1))
        self.nearest_nodes = np.ravel_multi_index(tuple(np.rint(self.patch_indices).astype(int)), grid.shape, "clip")

    def sum_patches(self, values: np.ndarray, sigma: float = _WINDOW_SIGMA) -> np.ndarray:
        """Sum ``values``, shape ``(..., patch_count)``, under each window, giving ``(..., *grid.shape)``."""
        rows = values.reshape(-1, len(self.nearest_nodes))
        sums = [np.bincount(self.nearest_nodes, row, self.grid.size) for row in rows]
        return smooth_array(np.reshape(sums, (*values.shape[:-1], *self.grid.shape)), [sigma] * self.grid.dimension)

    def displace_points(self, field: np.ndarray) -> np.ndarray:
        """Translate each patch by ``field``, shape ``(d, *grid.shape)``, and return the points."""
        points = self.samples.group_by_patch(self.samples.points) + interpolate(field, self.patch_indices)[:, None]
        return points.reshape(len(points), -1)


def estimate_residual_field(alignment: Alignment, matrix: np.ndarray) -> ResidualField | None:
    """Fit and test the displacement that remains at the pose ``matrix``. Return ``None`` if nothing overlaps."""
    pair, grid = alignment.pair, _build_control_grid(alignment)
    max_sample_count = _SAMPLE_COUNTS[pair.sampled_dimension]
    field = np.zeros((pair.dimension, *grid.shape), np.float32)
    is_significant, windows, best_agreement = np.zeros(grid.shape, bool), None, alignment.best_agreement
    coarsest_octave = int(np.clip(np.log2(grid.spacing[0] / alignment.spacing / 1.5), 0, 2))
    for octave in range(coarsest_octave, -1, -1):
        spacing = alignment.spacing * 2**octave
        sample_count = max_sample_count // 2 if octave == 2 else max_sample_count
        problem = pair.build_problem(LOCAL_METRIC, spacing, matrix, sample_count, _MARGIN_VOXELS)
        if problem is None:
            continue
        field = _refine_field(problem, matrix, NodeWindows(problem.samples, grid), field, 0.6 * spacing)
        windows = NodeWindows(pair.draw_samples(spacing, matrix, max_sample_count // 2, _MARGIN_VOXELS), grid)
        is_improved, agreement = _test_field(pair, spacing, matrix, windows, field)
        # Different contrasts shift edges in proportion to the blur, so only the finest level counts for them.
        is_significant = is_improved | is_significant if alignment.same_contrast else is_improved
        best_agreement = max(best_agreement, agreement)
    if windows is None:
        return None
    sample_counts = windows.sum_patches(np.ones(len(windows.nearest_nodes)))
    is_sampled = sample_counts > 0.3 * (sample_counts**2).sum() / sample_counts.sum()
    lengths = np.linalg.norm(field, axis=0) * is_sampled
    # The differences in contrast that keep the agreement below 1 also shift edges, by up to 2 voxels.
    threshold = alignment.spacing * float(np.clip(5 * (1 - best_agreement), 0.3, 2))
    is_displaced = is_significant & (lengths > threshold)
    if not alignment.same_contrast:
        is_displaced &= (lengths > _MAX_LAYER_DISTANCE_VOXELS * alignment.spacing) | ~_find_layers(windows)
    return ResidualField(grid, lengths, is_sampled, is_displaced)


def _build_control_grid(alignment: Alignment) -> Grid:
    fixed = alignment.pair.fixed
    spacing = alignment.compute_cell_size(_NODE_COUNTS[alignment.pair.sampled_dimension], _MIN_NODE_SPACING_VOXELS)
    return build_bounding_grid(fixed.sampling_mask.compute_points(), fixed.volume.grid.axes, spacing)


def _find_layers(windows: NodeWindows) -> np.ndarray:
    """Find parallel edges, such as scalp, skull and cortex. Across contrasts, one layer can match its neighbour."""
    features = compute_edge_features(windows.samples.fixed.gradient)
    mean_length = windows.sum_patches(np.linalg.norm(features, axis=0))
    return np.linalg.norm(windows.sum_patches(features), axis=0) > _MIN_LAYER_COHERENCE * mean_length


def _refine_field(
    problem: PoseProblem, matrix: np.ndarray, windows: NodeWindows, field: np.ndarray, max_step_length: float
) -> np.ndarray:
    """Take Gauss-Newton steps in which each control point solves for a translation of its window."""

    def evaluate_field(field: np.ndarray) -> PoseState:
        moving = sample_image(problem.moving, windows.displace_points(field), matrix)
        return PoseState(matrix, moving, problem.metric_function(moving.intensity))

    state, dimension = evaluate_field(field), len(field)
    vectors = problem.samples.group_by_patch(problem.compute_hessian_vectors(state))
    hessians = windows.sum_patches(np.einsum("akn,bkn->abn", vectors, vectors)) / _OVER_RELAXATION
    hessians = np.moveaxis(hessians, (0, 1), (-2, -1))
    # Damping, and a weak penalty on the displacement, determine the directions that a window's edges do not.
    curvatures = np.trace(hessians, axis1=-2, axis2=-1) / dimension
    damping = 0.1 * (curvatures + np.average(curvatures, weights=curvatures + 1e-20)) + 1e-20
    inverses = np.linalg.inv(hessians + damping[..., None, None] * np.eye(dimension, dtype=np.float32))
    for iteration in range(_ITERATION_COUNT):
        if iteration > 0:
            state = evaluate_field(field)
        gradients = problem.samples.group_by_patch(problem.compute_point_gradients(state)).sum(axis=1)
        steps = np.einsum("...ab,b...->a...", inverses, windows.sum_patches(gradients) + 0.15 * damping * field)
        field = field - steps * np.minimum(1, max_step_length / (np.linalg.norm(steps, axis=0) + 1e-12))
    return field.astype(np.float32)


def _test_field(
    pair: ImagePair, spacing: float, matrix: np.ndarray, windows: NodeWindows, field: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return where ``field`` improves the match significantly and substantially, and its overall edge agreement."""
    samples, moving = windows.samples, pair.moving.get_level(spacing)
    linear, displaced = (
        sample_image(moving, points, matrix) for points in (samples.points, windows.displace_points(field))
    )
    edge_threshold = compute_typical_magnitude(linear.gradient)
    fixed = compute_edge_features(samples.fixed.gradient)
    before, after = (compute_orientation_channels(image.gradient, edge_threshold) for image in (linear, displaced))
    factors = ((fixed, before), (fixed, after), (fixed, fixed), (before, before), (after, after))
    products = np.array([np.einsum("cn,cn->n", *factor_pair) for factor_pair in factors])
    gains = np.array([products[1] - products[0], _compute_information_gain(samples.fixed, linear, displaced)])
    variance_inflation = max(1.0, 2 * samples.count / samples.voxel_count)  # Neighbouring voxels share their noise.
    is_improved = np.zeros(windows.grid.shape, bool)
    for sigma in (_WINDOW_SIGMA, _WIDE_WINDOW_SIGMA):
        # The square of a Gaussian window is a narrower Gaussian window times this factor.
        squared_window_scale = (2 * np.sqrt(np.pi) * sigma) ** -len(field)
        variances = variance_inflation * squared_window_scale * windows.sum_patches(gains**2, sigma / 2**0.5)
        is_significant = (windows.sum_patches(gains, sigma) > _MIN_Z_SCORE * np.sqrt(variances)).all(axis=0)
        product_before, product_after, fixed_energy, energy_before, energy_after = windows.sum_patches(products, sigma)
        agreement_before = product_before / np.sqrt(fixed_energy * energy_before + 1e-12)
        agreement_after = product_after / np.sqrt(fixed_energy * energy_after + 1e-12)
        min_gain = _MIN_RELATIVE_GAIN * np.average(agreement_after, weights=fixed_energy + 1e-12)
        # A displacement onto an edge that was absent before, as from the scalp in MR to the brain in PET, is no match.
        keeps_edges = energy_after < _MAX_EDGE_ENERGY_RATIO * energy_before
        is_improved |= is_significant & (agreement_after - agreement_before > min_gain) & keeps_edges
    totals = products.sum(axis=1)
    return is_improved, float(totals[1] / np.sqrt(totals[2] * totals[4] + 1e-12))


def _compute_information_gain(fixed: SampledImage, before: SampledImage, after: SampledImage) -> np.ndarray:
    """Return each sample's gain in pointwise mutual information, under one density for both sets of samples."""
    rows = IntensityBins.from_intensities(fixed.intensity, _BIN_COUNT).locate(fixed.intensity)[0]
    moving_bins = IntensityBins.from_intensities(before.intensity, _BIN_COUNT)
    columns = moving_bins.locate(np.concatenate([before.intensity, after.intensity]))[0]
    bin_indices = np.array([np.tile(rows, 2), columns])
    bin_costs = compute_mutual_information_cost(estimate_joint_density(bin_indices, _BIN_COUNT))[1]
    cost_before, cost_after = interpolate(apply_parzen_window(bin_costs), bin_indices).reshape(2, -1)
    return cost_before - cost_after
