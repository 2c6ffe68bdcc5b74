"""A procedural head. It is a function of position, so it can be drawn in any pose without interpolation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..core.parallel import map_in_threads, split_rows
from ..images.grid import Grid, build_homogeneous_matrix

TISSUES = ("fluid", "grey", "white", "bone", "scalp")
T1 = {"fluid": 0.2, "grey": 0.62, "white": 0.95, "bone": 0.08, "scalp": 0.8}
T2 = {"fluid": 1.0, "grey": 0.55, "white": 0.36, "bone": 0.05, "scalp": 0.45}

_SEMI_AXES = (66.0, 84.0, 60.0)  # mm. The size of an adult brain.
_SLICE_HEIGHT = 6.0  # mm. The height at which a 2D grid cuts the head.
# Centre and semi-axes, in mm, of the right-hand one of each pair.
_VENTRICLES = (((9, -16, 8), (5, 20, 9)), ((17, 30, 4), (6, 15, 8)))
_NUCLEI = (((26, -10, 2), (7, 16, 12)), ((11, 12, -2), (8, 11, 12)))


def create_centred_grid(shape: Sequence[int], spacing: float | Sequence[float]) -> Grid:
    """Create an axis-aligned grid centred on the origin. ``shape`` and ``spacing`` are in array order."""
    axes = np.diag(np.broadcast_to(spacing, len(shape)).astype(float))[::-1]
    return Grid(tuple(shape), build_homogeneous_matrix(axes, -axes @ (np.array(shape) - 1) / 2))


def compute_tissue_fractions(grid: Grid, pose: np.ndarray | None = None, seed: int = 0) -> np.ndarray:
    """Compute the fraction of each of ``TISSUES`` in each voxel, as ``(5, *grid.shape)``. ``seed`` selects the subject.

    ``pose`` is the homogeneous matrix that moves the head: the true transform from a scan without ``pose`` to this one.
    """
    to_head = grid.to_physical if pose is None else np.linalg.inv(pose) @ grid.to_physical
    if grid.dimension == 2:
        plane_matrix, to_head = to_head, np.eye(4)
        to_head[:3] = [[0, *plane_matrix[0]], [0, *plane_matrix[1]], [1, 0, 0, _SLICE_HEIGHT]]
    shape = (1, *grid.shape)[-3:]
    edge_width = 0.6 * float(grid.spacing.min())
    out = np.empty((len(TISSUES), *shape), np.float32)

    def render_rows(rows: slice) -> None:
        out[:, rows] = _compute_fractions(Grid(shape, to_head).crop((rows, slice(None), slice(None))), edge_width, seed)

    map_in_threads(render_rows, split_rows(shape, 1 << 16))
    return out.reshape(-1, *grid.shape)


def render_intensities(tissues: np.ndarray, values: Mapping[str, float]) -> np.ndarray:
    """Render tissue fractions with the intensity of each tissue in ``values``. Omitted tissues are 0."""
    return np.einsum("t,t...", np.array([values.get(name, 0) for name in TISSUES], np.float32), tissues)


def get_tracer_uptake(grey_to_white: float = 4.0) -> dict[str, float]:
    """Return relative tracer concentrations typical of FDG."""
    return {"grey": grey_to_white, "white": 1.0}


def _compute_fractions(grid: Grid, edge_width: float, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    position = grid.compute_voxel_centres().astype(np.float32).reshape(3, *grid.shape)
    position += np.array([2.0 * _generate_wave_field(grid, 90, rng) for _ in range(3)])  # Breaks the symmetry.
    mirrored = np.array([np.abs(position[0]), position[1], position[2]])

    def compute_membership(depth: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(depth / edge_width)

    def compute_union_depth(ellipsoids: Sequence[tuple[Sequence[float], Sequence[float]]]) -> np.ndarray:
        return np.max([_compute_ellipsoid_depth(mirrored, centre, axes) for centre, axes in ellipsoids], axis=0)

    position[0] *= 1 - position[1] / 700  # Narrows the forehead.
    depth = _compute_ellipsoid_depth(position, (0, 0, 0), _SEMI_AXES)
    # Sulci follow the zero level of a wave field, and close toward the centre.
    sulcus = (
        np.minimum(6.0 * np.abs(_generate_wave_field(grid, 38, rng)), mirrored[0])
        - 0.9
        + np.maximum(depth - 17, 0) * 0.6
    )
    below_surface = np.minimum(depth, sulcus)
    brain = compute_membership(below_surface) * compute_membership(-compute_union_depth(_VENTRICLES))
    white = (
        brain
        * compute_membership(below_surface - 3.2 - 0.5 * _generate_wave_field(grid, 60, rng))
        * compute_membership(-compute_union_depth(_NUCLEI))
    )
    cavity, skull, head = compute_membership(depth + 2.5), compute_membership(depth + 8), compute_membership(depth + 13)
    return np.array([cavity - brain, brain - white, white, skull - cavity, head - skull]).clip(0, 1)


def _compute_ellipsoid_depth(position: np.ndarray, centre: Sequence[float], semi_axes: Sequence[float]) -> np.ndarray:
    """Approximate the signed distance in mm to an ellipsoid's surface, positive inside."""
    scaled = [(row - axis_centre) / axis for row, axis_centre, axis in zip(position, centre, semi_axes, strict=True)]
    radius = np.sqrt(sum(row**2 for row in scaled)) + np.float32(1e-6)
    gradient_norm = np.sqrt(sum((row / axis) ** 2 for row, axis in zip(scaled, semi_axes, strict=True))) + np.float32(
        1e-8
    )
    return np.asarray((1 - radius) * radius / gradient_norm)


def _generate_wave_field(grid: Grid, wavelength: float, rng: np.random.Generator, wave_count: int = 24) -> np.ndarray:
    """Sum random plane waves to unit variance. On a grid, each wave separates into one factor for each axis."""
    vectors = rng.normal(size=(wave_count, 3))
    vectors *= (
        2 * np.pi / wavelength * rng.uniform(0.8, 1.2, (wave_count, 1)) / np.linalg.norm(vectors, axis=1, keepdims=True)
    )
    angular_frequencies = vectors @ grid.to_physical[:3]
    k, j, i = (
        np.exp(1j * np.outer(np.arange(length), angular_frequencies[:, axis])) for axis, length in enumerate(grid.shape)
    )
    phase = np.exp(1j * (angular_frequencies[:, 3] + rng.uniform(0, 2 * np.pi, wave_count)))
    return (((k * phase)[:, None] * j) @ i.T).real.astype(np.float32) * np.float32(np.sqrt(2 / wave_count))
