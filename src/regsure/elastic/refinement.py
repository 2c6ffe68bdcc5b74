"""Continuous refinement: Gauss-Newton steps on the cost terms plus a regulariser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import StrEnum

import numpy as np

from ..images.grid import Grid
from ..images.smoothing import smooth_array
from ..transforms.displacement_field import DisplacementField, broadcast_per_axis
from .cost_terms import CostTerm, DataTerm
from .jacobi_solver import GridLaplacian

# Dimensionless unless a unit is given. Tuned on the elastic_pairs benchmark.
REGULARISATION_WEIGHT = 0.31  # At smoothness 1 and REFERENCE_STRAIN, relative to a data cost near 1.
REFERENCE_STRAIN = 0.3
ROBUST_STRAIN_SCALE = 0.05  # Below this strain the regulariser is quadratic.
STRAIN_EXPONENT = 2 / 3  # Above it, the weight falls with this power of the squared strain.
UPDATE_SMOOTHNESS_WEIGHT = 0.3  # Weight of the squared gradient of each step.
MAX_STEP_VOXELS = 2.0
MOMENTUM = 0.65
JACOBI_SWEEP_COUNT = 7
TREND_UPDATE_INTERVAL = 4  # Iterations.
TREND_SAMPLE_COUNT = 2000  # Nodes per layer.
LOW_PASS_SIGMA = 2.0  # Node spacings.
LOW_PASS_EXEMPTION = 0.9  # Fraction of the low-pass field that the curvature regulariser does not penalise.


class Regulariser(StrEnum):
    """The penalty on the gradient of a displacement field."""

    ROBUST = "robust"
    """Its weight falls where the strain is high, so organs can slide. The field's linear trend is not penalised."""
    CURVATURE = "curvature"
    """Quadratic in the field minus most of its low-pass part. It suppresses noise and hardly biases smooth motion."""
    DIFFUSION = "diffusion"
    """Quadratic in the whole field."""


def refine_field(
    data_term: DataTerm,
    field: DisplacementField,
    iteration_count: int,
    smoothness: float,
    edge_scales: np.ndarray | None = None,
    on_iteration: Callable[[], None] = lambda: None,
    *,
    extra_terms: Sequence[CostTerm] = (),
    project: Callable[[DisplacementField, np.ndarray], DisplacementField] | None = None,
    regulariser: Regulariser = Regulariser.ROBUST,
) -> DisplacementField:
    """Compose ``field`` with ``iteration_count`` Gauss-Newton steps. The result may contain folds.

    Parameters
    ----------
    data_term : DataTerm
        The image similarity.
    field : DisplacementField
        The starting point. Its control grid is kept.
    iteration_count : int
        Number of steps.
    smoothness : float
        Factor on the regularisation weight.
    edge_scales : ndarray, shaped like ``field.vectors``, optional
        Further factor for the edge from each node to the next along each axis.
    on_iteration : callable
        Called before each step. It may raise to cancel.
    extra_terms : sequence of CostTerm
        Terms that are added to ``data_term``.
    project : callable, optional
        Enforces a constraint after each step. It also takes the trace of each node's Hessian.
    regulariser : Regulariser
    """
    laplacian = GridLaplacian(field.control_grid, field.layer_count, edge_scales)
    spacing = field.control_grid.spacing
    step = trend = np.zeros_like(field.vectors)
    for iteration in range(iteration_count):
        on_iteration()
        model = sum((term.linearise_cost(field) for term in extra_terms), data_term.linearise_cost(field))
        information = np.einsum("ii...->...", model.hessian)
        if regulariser != Regulariser.DIFFUSION and iteration % TREND_UPDATE_INTERVAL == 0:
            trend = fit_linear_trend(field, information)
        vectors = field.vectors - trend
        if regulariser == Regulariser.CURVATURE:
            vectors -= LOW_PASS_EXEMPTION * smooth_array(vectors, LOW_PASS_SIGMA * spacing.min() / spacing)
        vectors = laplacian.pad_values(vectors)
        node_weights = np.full(laplacian.node_count, REGULARISATION_WEIGHT * smoothness, np.float32)
        if regulariser == Regulariser.ROBUST:
            squared_strain = laplacian.compute_squared_strain(vectors) + ROBUST_STRAIN_SCALE**2
            node_weights *= (REFERENCE_STRAIN**2 / squared_strain) ** STRAIN_EXPONENT
        newton_step = laplacian.solve_step(
            model.hessian,
            model.descent_direction,
            laplacian.compute_edge_weights(node_weights),
            UPDATE_SMOOTHNESS_WEIGHT,
            vectors,
            JACOBI_SWEEP_COUNT,
        )
        step = limit_step_length(newton_step.reshape(step.shape) + MOMENTUM * step, data_term.grid, MAX_STEP_VOXELS)
        field = field.compose_with(step)
        if project is not None:
            field = project(field, information)
    return field


def limit_step_length(step: np.ndarray, grid: Grid, max_voxels: float) -> np.ndarray:
    """Scale the vectors of ``step`` (mm) smoothly, in place, to less than ``max_voxels`` voxels of ``grid``."""
    relative = step * broadcast_per_axis(1 / (max_voxels * grid.spacing))
    step /= np.sqrt(1 + np.einsum("i...,i...->...", relative, relative))
    return step


def fit_linear_trend(field: DisplacementField, information: np.ndarray) -> np.ndarray:
    """Fit the dominant linear part of ``field`` robustly, and return it shaped like ``field.vectors``.

    The regulariser ignores this part, so that correcting a poor linear stage costs nothing. ``information`` is the
    weight of each node, of shape ``(layer_count, *control_grid.shape)``.
    """
    grid = field.control_grid
    stride = max(1, round((grid.size / TREND_SAMPLE_COUNT) ** (1 / grid.dimension)))

    def sample_nodes(values: np.ndarray, shifted_axis: int | None = None) -> np.ndarray:
        box = [
            slice(1, None, stride) if axis == shifted_axis else slice(0, -1, stride) for axis in range(grid.dimension)
        ]
        return values[(..., *box)].reshape(*values.shape[: -grid.dimension], -1)

    spacings, vectors = grid.spacing.tolist(), sample_nodes(field.vectors)
    gradients = np.stack(
        [(sample_nodes(field.vectors, axis) - vectors) / spacings[axis] for axis in range(len(spacings))]
    )
    node_weights = sample_nodes(information) + np.float32(1e-12)
    weights = node_weights = node_weights / (node_weights + node_weights.mean(axis=1, keepdims=True))
    for _ in range(3):
        mean_gradient = (gradients * weights).sum(axis=-1, keepdims=True) / weights.sum(axis=-1, keepdims=True)
        squared_strain = ((gradients - mean_gradient) ** 2).sum(axis=(0, 1))
        weights = node_weights / (squared_strain + ROBUST_STRAIN_SCALE**2) ** STRAIN_EXPONENT
    coordinates = np.ix_(*[np.arange(n, dtype=np.float32) * mm for n, mm in zip(grid.shape, spacings, strict=True)])
    terms = (
        derivative.reshape(grid.dimension, -1, *[1] * grid.dimension) * coordinate
        for derivative, coordinate in zip(mean_gradient, coordinates, strict=True)
    )
    return np.asarray(sum(terms, next(terms)))
