"""A torso that breathes while contrast agent passes through its heart or kidneys, with the true motion.

It is difficult by design: chambers fill in turn, edges appear and reverse, the agent arrives later on one side, the
first frames are dark and noisy, the coil's bias field is static, and the organs slide along the body wall.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.validation import validate_choice
from ..images.grid import Grid, build_homogeneous_matrix
from ..images.interpolation import interpolate
from ..images.smoothing import smooth_array
from ..transforms.matrices import map_points
from .scanners import apply_scanner_resolution, simulate_mr

_FIELD_OF_VIEW = (120.0, 340.0, 340.0)  # mm, in array order; breathing is mostly along the second last axis
_DURATION_SECONDS = 45.0  # Covers the first pass and the start of the plateau.


class Tissue(NamedTuple):
    """Signal before the agent, and its passage: arrival and width in seconds, first-pass peak and late plateau."""

    base: float
    arrival: float = 20.0
    width: float = 8.0
    peak: float = 0.0
    plateau: float = 0.0

    def compute_signal(self, seconds: np.ndarray) -> np.ndarray:
        relative_time = np.maximum(seconds - self.arrival, 0) / self.width
        return (
            self.base
            + self.peak * (relative_time * np.exp(1 - relative_time)) ** 3
            + self.plateau * (1 - np.exp(-(relative_time**2) / 3))
        )


class Ellipsoid(NamedTuple):
    """An ellipsoid, in mm from the middle of the image. Later parts cover earlier ones."""

    name: str
    centre: tuple[float, float, float]
    radii: tuple[float, float, float]
    tissue: Tissue


_BODY_WALL = [
    Ellipsoid("fat", (0, 0, 0), (900, 158, 150), Tissue(0.42, plateau=0.02)),
    Ellipsoid("muscle", (0, 0, 0), (900, 147, 139), Tissue(0.12, plateau=0.05)),
]
_CAVITY_RADII = (900, 134, 124)  # mm. The inner surface of the body wall.


def _build_kidney(side: int) -> list[Ellipsoid]:
    y, x = 22 + 6 * side, 62 * side
    pyramids = [(-32, 2), (-14, 11), (8, 12), (29, 4)]
    return [
        Ellipsoid("organ", (0, y, x), (32, 54, 29), Tissue(0.16, 9, 5, 0.55, 0.38)),
        *(
            Ellipsoid("organ", (0, y + dy, x + dx * side), (19, 8, 9), Tissue(0.1, 17, 9, 0.1, 0.75))
            for dy, dx in pyramids
        ),
        Ellipsoid("organ", (0, y, x - 14 * side), (12, 18, 11), Tissue(0.07, 30, 6, 0, 0.9)),
    ]


_ORGANS = {
    "heart": [
        Ellipsoid("lung", (0, 0, 0), _CAVITY_RADII, Tissue(0.02, 8, 4, 0.1, 0.03)),
        Ellipsoid("liver", (0, 98, -30), (90, 52, 92), Tissue(0.14, 22, 9, 0.03, 0.25)),
        Ellipsoid("stomach", (0, 82, 72), (40, 26, 30), Tissue(0.24, 18, 8, 0.04, 0.05)),
        Ellipsoid("fat", (0, -8, -4), (62, 50, 68), Tissue(0.3, plateau=0.03)),
        Ellipsoid("organ", (0, -10, -24), (50, 41, 42), Tissue(0.11, 15, 8, 0.1, 0.12)),
        Ellipsoid("organ", (0, -10, -24), (46, 37, 38), Tissue(0.06, 5, 3.5, 0.95, 0.3)),
        Ellipsoid("organ", (0, -6, 20), (54, 37, 37), Tissue(0.11, 15, 7, 0.14, 0.14)),
        Ellipsoid("organ", (0, -6, 20), (44, 26, 26), Tissue(0.06, 10, 4.5, 0.85, 0.33)),
        *(Ellipsoid("organ", (0, y, 34), (20, 5, 5), Tissue(0.11, 15, 7, 0.14, 0.14)) for y in (-19, 8)),
        Ellipsoid("vessel", (0, -78, 44), (900, 11, 11), Tissue(0.06, 12, 4.5, 0.8, 0.3)),
        Ellipsoid("lesion", (0, 88, -36), (12, 12, 12), Tissue(0.09, 13, 6, 0.45, 0.25)),
    ],
    "kidney": [
        Ellipsoid("fat", (0, 0, 0), _CAVITY_RADII, Tissue(0.3, plateau=0.03)),
        Ellipsoid("liver", (0, -82, -48), (90, 50, 74), Tissue(0.2, 20, 9, 0.05, 0.25)),
        Ellipsoid("spleen", (0, -70, 70), (50, 34, 36), Tissue(0.13, 10, 7, 0.35, 0.3)),
        Ellipsoid("muscle", (0, 75, 0), (50, 70, 26), Tissue(0.12, plateau=0.05)),
        Ellipsoid("vessel", (0, -10, 6), (12, 75, 9), Tissue(0.07, 6, 3.5, 0.95, 0.3)),
        *_build_kidney(-1),
        *_build_kidney(1),
        Ellipsoid("lesion", (0, -80, -56), (12, 12, 12), Tissue(0.13, 11, 6, 0.5, 0.15)),
    ],
}
ORGANS = tuple(_ORGANS)


@dataclass(frozen=True, eq=False)
class PerfusionSeries:
    """``organ`` and ``lesion`` are masks of the body at rest, and ``times`` is in seconds.

    The tissue at point ``p`` of frame ``t`` rests at ``p + sum(breaths[t, k] * modes[k](p))``, in LPS mm.
    """

    frames: list[sitk.Image]
    times: np.ndarray
    organ: sitk.Image
    lesion: sitk.Image
    breaths: np.ndarray
    modes: np.ndarray

    def compute_rest_positions(self, index: int, points: np.ndarray) -> np.ndarray:
        """Compute the rest positions of the tissue at ``points`` ``(dimension, n)`` of the frame ``index``."""
        motion = np.tensordot(self.breaths[index], self.modes, 1)
        return points + interpolate(motion, Grid.from_image(self.organ).compute_indices(points))

    def compute_residual_motion(self, transforms: Sequence[sitk.Transform] | None) -> float:
        """Compute how far, on average in mm, the tissue at a point of the organ still moves after ``transforms``."""
        points = Grid.from_image(self.organ).compute_voxel_centres()[
            :, sitk.GetArrayViewFromImage(self.organ).ravel() > 0
        ]
        mapped_points = (
            [points] * len(self.frames)
            if transforms is None
            else [map_points(transform, points) for transform in transforms]
        )
        rest_positions = np.array(
            [self.compute_rest_positions(index, frame_points) for index, frame_points in enumerate(mapped_points)]
        )
        return float(np.linalg.norm(rest_positions - rest_positions.mean(axis=0), axis=1).mean())


def simulate_perfusion_series(
    organ: str = "kidney",
    dimension: int = 2,
    *,
    size: int = 192,
    frames: int = 30,
    breathing: float = 8.0,
    noise: float = 0.025,
    seed: int = 0,
) -> PerfusionSeries:
    """Simulate ``frames`` images, ``size`` voxels wide, with a breathing amplitude of about ``breathing`` mm."""
    organ = validate_choice("organ", organ, ORGANS)
    rng = np.random.default_rng(seed)
    step = (1, 2, 2)[-dimension:]
    shape = np.array([size // 5, 2 * size, 2 * size])[-dimension:]
    spacing = np.array(_FIELD_OF_VIEW[-dimension:]) / shape
    fine_grid = Grid(
        tuple(shape.tolist()), build_homogeneous_matrix(np.diag(spacing)[::-1], (-(shape - 1) * spacing / 2)[::-1])
    )
    coordinates = fine_grid.compute_voxel_centres()[::-1].reshape(dimension, *fine_grid.shape).astype(np.float32)
    ellipsoids = [Ellipsoid("air", (0, 0, 0), (1e4, 1e4, 1e4), Tissue(0.0)), *_BODY_WALL, *_ORGANS[organ]]
    labels = np.zeros(fine_grid.shape, np.intp)
    for label_value, ellipsoid in enumerate(ellipsoids):
        inside = _compute_relative_radius(coordinates, ellipsoid.centre, ellipsoid.radii) < 1
        labels[
            inside
            & (label_value <= len(_BODY_WALL) or _compute_relative_radius(coordinates, (0, 0, 0), _CAVITY_RADII) < 1)
        ] = label_value
    texture = 1 + 0.1 * _generate_random_field(rng, fine_grid, 3.0)
    delay = (1.5 * _generate_random_field(rng, fine_grid, 14.0) + coordinates[-1] / 60).clip(-5, 5)
    lags = np.rint((delay + 5) * 4).astype(np.intp)
    coil = 0.45 + 0.8 * np.exp(-((coordinates[-2] + 60) ** 2 + (coordinates[-1] - 110) ** 2) / (2 * 150**2))
    modes = _compute_motion_modes(coordinates)
    times = np.linspace(0, _DURATION_SECONDS, frames)
    breaths = breathing * _simulate_breathing(rng, times)
    images = []
    for seconds, breath in zip(times, breaths, strict=True):
        signals = np.array(
            [ellipsoid.tissue.compute_signal(seconds + 5 - np.arange(41) / 4) for ellipsoid in ellipsoids], np.float32
        )
        mapped_points = (coordinates + np.tensordot(breath.astype(np.float32), modes, 1)).reshape(dimension, -1)
        values = interpolate(signals[labels, lags] * texture, fine_grid.compute_indices(mapped_points[::-1])).reshape(
            fine_grid.shape
        )
        values, grid = apply_scanner_resolution(
            values * coil * (0.45 if seconds < 2 else 1), fine_grid, step, 1.3 * 340 / size
        )
        images.append(grid.create_image(1000 * simulate_mr(values, noise, rng)))

    def create_mask(name: str) -> sitk.Image:
        membership = np.array([ellipsoid.name == name for ellipsoid in ellipsoids], np.float32)[labels]
        return grid.create_image((apply_scanner_resolution(membership, fine_grid, step, 0.0)[0] > 0.5).astype(np.uint8))

    return PerfusionSeries(
        images,
        times,
        create_mask("organ"),
        create_mask("lesion"),
        breaths,
        apply_scanner_resolution(modes[:, ::-1], fine_grid, step, 0)[0],
    )


def _compute_relative_radius(
    coordinates: np.ndarray, centre: tuple[float, ...], radii: tuple[float, ...]
) -> np.ndarray:
    terms = zip(coordinates, centre[-len(coordinates) :], radii[-len(coordinates) :], strict=True)
    return np.sqrt(
        sum(((axis_coordinates - axis_centre) / radius) ** 2 for axis_coordinates, axis_centre, radius in terms)
    )


def _generate_random_field(rng: np.random.Generator, grid: Grid, sigma_mm: float) -> np.ndarray:
    field = smooth_array(rng.standard_normal(grid.shape, np.float32), sigma_mm / grid.spacing)
    return field / field.std()


def _compute_motion_modes(coordinates: np.ndarray) -> np.ndarray:
    """Compute two displacement modes: a main one that slides along the body wall, and a smaller, delayed one."""
    y, x = coordinates[-2], coordinates[-1]
    inside = 1 / (1 + np.exp((np.abs(x) - 118) / 3)) / (1 + (y / 150) ** 6)
    modes = np.zeros((2, *coordinates.shape), np.float32)
    modes[0, -2] = inside * (1 - y / 500 + x / 900)
    modes[0, -1] = 0.2 * inside + x / 1200
    modes[1, -2], modes[1, -1] = inside * x / 500, inside * (0.15 - y / 500)
    modes[:, :-2] = np.array([0.2 * inside, -0.1 * inside])[:, None]
    return modes


def _simulate_breathing(rng: np.random.Generator, times: np.ndarray) -> np.ndarray:
    """Simulate the amplitudes ``(frames, 2)`` of both modes: irregular breaths on a slow drift."""
    phase = np.cumsum(np.diff(times, prepend=0) * 2 * np.pi / rng.normal(5.5, 0.6, len(times))) + rng.uniform(0, 6)
    depth = rng.normal(1, 0.12, len(times))
    return np.column_stack([depth * np.sin(phase) + 0.3 * (times / _DURATION_SECONDS - 0.5), depth * np.cos(phase)])
