"""Inversion of non-linear transforms, by one damped Newton solver."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import SimpleITK as sitk

from ..core.parallel import map_in_threads, split_range
from ..images.grid import Grid, apply_affine
from ..images.interpolation import interpolate_stack, interpolate_with_gradient
from .displacement_field import (
    MIN_JACOBIAN_DETERMINANT,
    DisplacementField,
    broadcast_per_axis,
    compute_cofactor,
    compute_determinant,
    compute_vector_lengths,
)
from .matrices import build_field_transform, build_linear_transform, extract_inverse_matrix, map_points

# Takes points (dimension, n). Returns their displacements, and its derivatives (by axis, component, n).
DisplacementFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

NODE_TOLERANCE = 0.01  # Node spacings. Well below the interpolation error between nodes.
POINT_TOLERANCE = 1e-4  # Voxels of the field, or mm for a transform without a grid.
MAX_ITERATIONS = 40  # Newton steps. A limit for points in a fold, which never converge.
MAX_STEP_NODES = 2.0  # Initial trust radius in node spacings: the derivative of a multilinear field is local.
TRUST_RADIUS_DECAY = 0.6  # Applied after each step that does not lower the residual.
FINITE_DIFFERENCE_STEP = 0.01  # mm
CHUNK_POINT_COUNT = 1 << 17  # Points per task. Affects speed only.
# Voxels. Targets for the mean round-trip error within a region that the anatomy mostly fills, and otherwise for the
# mean of the largest quarter of the errors. Both keep the mean over the anatomy under 0.1.
REGION_ROUND_TRIP_TOLERANCE, ROUND_TRIP_TOLERANCE = 0.038, 0.07
ROUND_TRIP_SAMPLE_COUNT = 4000
MAX_INVERSE_NODE_COUNT = 6_000_000  # 144 MB as an ITK field.


def find_preimages(
    displacements: np.ndarray,
    target_indices: np.ndarray,
    initial_indices: np.ndarray,
    tolerance: float = NODE_TOLERANCE,
) -> np.ndarray:
    """Solve ``x + displacements(x) = target`` for each target.

    Parameters
    ----------
    displacements : ndarray, shape (dimension, *shape)
        A field in units of its own nodes, with components in array order. Its border values extend outward.
    target_indices, initial_indices : ndarray, shape (dimension, n)
        The targets and a starting point for each, as continuous node indices.
    tolerance : float
        Largest accepted residual along any axis, in nodes.

    Returns
    -------
    ndarray, shape (dimension, n)
        The solutions. Where the solver does not converge, as in a fold, the iterate with the smallest residual.
    """
    last_index = np.array(displacements.shape[1:], displacements.dtype)[:, None] - 1

    def evaluate_field(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, derivatives = interpolate_with_gradient(displacements, indices)
        derivatives *= ((indices >= 0) & (indices <= last_index))[:, None]
        return values, derivatives

    return _solve_newton(evaluate_field, target_indices, initial_indices, tolerance, MAX_STEP_NODES)


def invert_field(
    field: DisplacementField,
    control_grid: Grid | None = None,
    initial: DisplacementField | None = None,
    tolerance: float = NODE_TOLERANCE,
) -> DisplacementField:
    """Invert a field without folds.

    Parameters
    ----------
    field : DisplacementField
        The field to invert.
    control_grid : Grid, optional
        Nodes of the inverse. The default is those of ``field``.
    initial : DisplacementField, optional
        An approximate inverse, which saves iterations.
    tolerance : float
        Largest accepted residual along any axis, in nodes of ``field``.
    """
    source_grid, control_grid = field.control_grid, control_grid or field.control_grid
    dimension, layer_count = source_grid.dimension, field.layer_count
    displacements = np.ascontiguousarray((field.vectors * broadcast_per_axis(1 / source_grid.spacing)).swapaxes(0, 1))
    identity = DisplacementField.create_identity(control_grid, 1)
    targets = identity.compute_target_indices(source_grid).reshape(dimension, -1)
    initial = (initial or DisplacementField(-field.vectors, source_grid)).resample_to(control_grid)
    indices = initial.compute_target_indices(source_grid).reshape(dimension, layer_count, -1)

    def solve_chunk(task: tuple[int, slice]) -> None:
        layer, chunk = task
        preimages = find_preimages(displacements[layer], targets[:, chunk], indices[:, layer, chunk], tolerance)
        indices[:, layer, chunk] = preimages - targets[:, chunk]

    map_in_threads(
        solve_chunk, itertools.product(range(layer_count), split_range(control_grid.size, CHUNK_POINT_COUNT))
    )
    vectors = indices.reshape(dimension, layer_count, *control_grid.shape)
    vectors *= broadcast_per_axis(source_grid.spacing)
    return DisplacementField(vectors, control_grid)


def invert_field_densely(field: DisplacementField, voxel_size: float, region: Grid | None = None) -> DisplacementField:
    """Invert ``field`` on a grid so dense that a round trip is exact to a small fraction of ``voxel_size`` (mm).

    The inverse of a multilinear field is not multilinear, so on the same nodes it is exact at the nodes only. The round
    trip is tested within the extent of ``region``, by default that of the field.
    """
    inverse, grid = invert_field(field), field.control_grid
    last_index = np.array(grid.shape) - 1
    samples = np.random.default_rng(0).random((grid.dimension, field.layer_count, ROUND_TRIP_SAMPLE_COUNT), np.float32)
    low, high = grid.compute_indices((region or grid).compute_corners()[:, [0, -1]]).T.astype(np.float32)
    samples = low[:, None, None] + samples * (high - low)[:, None, None]
    forward = interpolate_stack(field.vectors, samples)
    mapped_samples = samples + forward / grid.spacing[:, None, None]
    for _ in range(2):
        inverse_indices = mapped_samples * (grid.spacing / inverse.control_grid.spacing)[:, None, None]
        errors = np.sort(
            compute_vector_lengths(forward + interpolate_stack(inverse.vectors, inverse_indices)), axis=None
        )
        if region is None:
            error_ratio = errors[-errors.size // 4 :].mean() / (ROUND_TRIP_TOLERANCE * voxel_size)
        else:
            error_ratio = errors.mean() / (REGION_ROUND_TRIP_TOLERANCE * voxel_size)
        max_factor = (MAX_INVERSE_NODE_COUNT / (field.layer_count * inverse.control_grid.size)) ** (1 / grid.dimension)
        # The error falls with about the 1.4th power of the node density.
        density_factor = min(1.1 * error_ratio**0.7, max_factor)
        if error_ratio <= 1 or density_factor < 1.1:
            break
        cell_counts = np.ceil((np.array(inverse.control_grid.shape) - 1) * density_factor).astype(int)
        dense_grid = grid.regrid((cell_counts + 1).tolist(), [0.0] * grid.dimension, last_index / cell_counts)
        inverse = invert_field(field, dense_grid, inverse)
    return inverse


def unmap_points(transform: sitk.Transform, points: np.ndarray) -> np.ndarray:
    """Find the points that ``transform``, of any class, maps to ``points`` of shape ``(dimension, n)``, in LPS mm."""
    points = np.asarray(points, np.float64)
    if transform.IsLinear():
        return apply_affine(extract_inverse_matrix(transform), points)
    transform = transform.Downcast()
    if isinstance(transform, sitk.CompositeTransform):
        for index in range(transform.GetNumberOfTransforms()):
            points = unmap_points(transform.GetNthTransform(index), points)
        return points
    if isinstance(transform, sitk.DisplacementFieldTransform):
        return _unmap_through_field(transform.GetDisplacementField(), points)

    def evaluate_transform(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        displacements = map_points(transform, positions) - positions
        probes = [positions + offset[:, None] for offset in FINITE_DIFFERENCE_STEP * np.eye(len(positions))]
        differences = np.stack([map_points(transform, probe) - probe - displacements for probe in probes])
        return displacements, differences / FINITE_DIFFERENCE_STEP

    displacements = map_points(transform, points) - points
    max_step = max(float(np.abs(displacements).max(initial=0)), FINITE_DIFFERENCE_STEP)
    return _solve_newton(evaluate_transform, points, points - displacements, POINT_TOLERANCE, max_step)


def invert_transform(transform: sitk.Transform, grid: Grid) -> sitk.Transform:
    """Invert any transform: exactly if it is linear, otherwise as a displacement field on ``grid``."""
    if transform.IsLinear():
        return build_linear_transform(extract_inverse_matrix(transform))
    points = grid.compute_voxel_centres()
    return build_field_transform((unmap_points(transform, points) - points).reshape(-1, *grid.shape), grid)


def _unmap_through_field(field_image: sitk.Image, points: np.ndarray) -> np.ndarray:
    """Invert an ITK displacement field, which is zero outside its grid, at ``points``."""
    grid = Grid.from_image(field_image)
    displacements = np.einsum(
        "ij,...j->i...", grid.to_index[:-1, :-1], sitk.GetArrayViewFromImage(field_image), order="C"
    )
    targets = grid.compute_indices(points)

    def solve_chunk(chunk: slice) -> np.ndarray:
        chunk_targets = targets[:, chunk]
        initial = chunk_targets - interpolate_stack(displacements[:, None], chunk_targets[:, None])[:, 0]
        return find_preimages(displacements, chunk_targets, initial, POINT_TOLERANCE)

    indices = np.hstack(
        [targets[:, :0], *map_in_threads(solve_chunk, split_range(targets.shape[1], CHUNK_POINT_COUNT))]
    )
    return np.where(grid.contains(indices) | grid.contains(targets), grid.compute_points(indices), points)


def _solve_newton(
    evaluate: DisplacementFunction, targets: np.ndarray, initial: np.ndarray, tolerance: float, max_step: float
) -> np.ndarray:
    """Solve ``x + evaluate(x) = target`` by Newton steps within a trust radius that starts at ``max_step``."""
    axes = range(len(targets))
    solutions, iterates = initial.copy(), initial.copy()
    best_norms: np.ndarray = np.full(targets.shape[1], np.inf, initial.dtype)
    trust_radii: np.ndarray = np.full_like(best_norms, max_step)
    active: np.ndarray = np.arange(targets.shape[1])
    for _ in range(MAX_ITERATIONS):
        displacements, jacobians = evaluate(iterates)
        residuals = targets - iterates - displacements
        norms = np.abs(residuals).max(axis=0)
        has_improved = norms < best_norms
        solutions[:, active[has_improved]] = iterates[:, has_improved]
        best_norms = np.minimum(best_norms, norms)
        trust_radii = np.where(has_improved, trust_radii, TRUST_RADIUS_DECAY * trust_radii)
        unconverged = np.flatnonzero(norms > tolerance)
        if not unconverged.size:
            break
        active, best_norms, trust_radii, targets, iterates, residuals, jacobians = (
            array.take(unconverged, -1)
            for array in (active, best_norms, trust_radii, targets, iterates, residuals, jacobians)
        )
        jacobians[axes, axes] += 1
        steps = np.stack(
            [sum(compute_cofactor(jacobians, row, column) * residuals[column] for column in axes) for row in axes]
        )
        steps /= np.maximum(compute_determinant(jacobians), MIN_JACOBIAN_DETERMINANT)
        iterates += steps / np.maximum(1, np.abs(steps).max(axis=0) / trust_radii)
    return solutions
