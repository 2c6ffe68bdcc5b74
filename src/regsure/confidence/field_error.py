"""The error model of a deformable transform: a calibrated radius at each node of a grid."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.progress import Progress
from ..elastic.domain import RegistrationDomain
from ..elastic.level_solver import DeformationModel
from ..elastic.warped_level import WarpedLevel
from ..images.grid import Grid
from ..transforms.displacement_field import DisplacementField
from .calibration import CALIBRATED_LEVEL, DEGREES_OF_FREEDOM, SIGNAL_WEIGHTS, predict_radii
from .error_model import PointErrors, ScalarMap
from .error_signals import compute_error_signals

logger = logging.getLogger(__name__)

GAUSSIAN_DEGREES_OF_FREEDOM = 1e4  # The t distribution's quantiles are then within 0.02% of the Gaussian's.
ANATOMY_POINT_COUNT = 1000  # The mean of this many radii varies by about 2% with the sample.
# Growth of the radius per mm beyond the grid, where the field is only extrapolated. Assumed, not calibrated: it is the
# strain of soft tissue under breathing.
EXTRAPOLATION_SLOPE = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class FieldErrorModel:
    """An isotropic, heavy-tailed error whose scale varies over the fixed image.

    Attributes
    ----------
    radius_map : ScalarMap
        The 95% radius in mm, over fixed space.
    anatomy_points : ndarray, shape (n, d)
        A sample of the structure that both images show, in fixed LPS mm, over which typical values are taken.
    offset_map : ScalarMap, optional
        A known displacement from the truth in mm, on the same grid. It is added to the radius at every level.
    plane_normal : ndarray, shape (3,), optional
        If slices were registered in their planes, their normal in moving space. The errors then lie in the plane.
    """

    radius_map: ScalarMap
    anatomy_points: np.ndarray
    offset_map: ScalarMap | None = None
    plane_normal: np.ndarray | None = None
    degrees_of_freedom: float = DEGREES_OF_FREEDOM

    def compute_radii(self, points: np.ndarray, level: float = CALIBRATED_LEVEL) -> np.ndarray:
        """Compute the radius in mm at ``level``. It equals that of `compute_point_errors`, without the covariances."""
        radii = self._compute_scales(points) * self._build_unit_errors().compute_radii(level)
        return np.asarray(radii if self.offset_map is None else radii + self.offset_map.evaluate(points))

    def compute_mean_radius(self, level: float = CALIBRATED_LEVEL) -> float:
        """Compute the mean radius over the anatomy, in mm, at ``level``."""
        return float(self.compute_radii(self.anatomy_points, level).mean())

    def compute_point_errors(self, points: np.ndarray) -> PointErrors:
        """Compute the errors at fixed ``points``, of shape ``(n, d)`` in LPS mm."""
        unit_errors = self._build_unit_errors()
        covariances = self._compute_scales(points)[:, None, None] ** 2 * unit_errors.covariances
        offsets = None if self.offset_map is None else self.offset_map.evaluate(points)
        return PointErrors(covariances, unit_errors.degrees_of_freedom, offsets)

    def compute_gaussian_covariances(self, points: np.ndarray) -> np.ndarray:
        """Compute the covariances, (n, d, d) in mm², of the Gaussian errors that have the same 95% radii."""
        unit_errors = replace(self._build_unit_errors(), degrees_of_freedom=GAUSSIAN_DEGREES_OF_FREEDOM)
        sigmas = self.compute_radii(points) / unit_errors.compute_radii(CALIBRATED_LEVEL)
        return np.asarray(sigmas[:, None, None] ** 2 * unit_errors.covariances)

    def _compute_scales(self, points: np.ndarray) -> np.ndarray:
        """Return the scale in mm of the t distribution at each point."""
        grid = self.radius_map.grid
        indices, shape = grid.compute_indices(points.T).T, np.array(grid.shape)
        overshoot = (np.abs(indices - (shape - 1) / 2) - shape / 2).clip(0) * grid.spacing
        radii = self.radius_map.evaluate(points) + EXTRAPOLATION_SLOPE * np.linalg.norm(overshoot, axis=1)
        return np.asarray(radii / self._build_unit_errors().compute_radii(CALIBRATED_LEVEL))

    def _build_unit_errors(self) -> PointErrors:
        """Return the distribution of one point's error at unit scale."""
        projection = np.eye(self.radius_map.grid.dimension)
        if self.plane_normal is not None:
            projection -= np.outer(self.plane_normal, self.plane_normal)
        # PointErrors counts the degrees of freedom per axis, and all axes share one scale here.
        return PointErrors(projection[None], self.degrees_of_freedom / round(np.trace(projection)))

    def compute_anatomy_size(self) -> float:
        """Compute the root mean square distance of the anatomy from its centre, in mm. It is at least one node."""
        return max(float(np.sqrt(self.anatomy_points.var(axis=0).sum())), float(self.radius_map.grid.spacing.min()))

    def add_radii(self, radii: np.ndarray | float) -> FieldErrorModel:
        """Return the model with ``radii`` mm, shaped like the map's values, added in quadrature."""
        values = np.hypot(self.radius_map.values, radii).astype(np.float32)
        return replace(self, radius_map=ScalarMap(values, self.radius_map.grid))

    def to_record(self) -> dict[str, Any]:
        """Convert the model to named arrays, as for an ``.npz`` file."""
        return {
            "kind": "field",
            **self.radius_map.to_record(),
            "offsets": np.zeros(0) if self.offset_map is None else self.offset_map.values,
            "anatomy_points": self.anatomy_points,
            "plane_normal": np.zeros(0) if self.plane_normal is None else self.plane_normal,
            "degrees_of_freedom": self.degrees_of_freedom,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> FieldErrorModel:
        """Reverse `to_record`."""
        radius_map, offsets = ScalarMap.from_record(record), np.array(record["offsets"], float)
        return cls(
            radius_map=radius_map,
            offset_map=ScalarMap(offsets, radius_map.grid) if offsets.size else None,
            anatomy_points=np.array(record["anatomy_points"], float),
            plane_normal=np.array(record["plane_normal"], float) if len(record["plane_normal"]) else None,
            degrees_of_freedom=float(record["degrees_of_freedom"]),
        )


@dataclass(frozen=True, eq=False)
class FieldErrors:
    """The 95% radii and the anatomy weights of a stack, each of shape ``(layer_count, *grid.shape)``."""

    grid: Grid
    radii: np.ndarray
    anatomy_weights: np.ndarray

    def build_model(
        self, domain: RegistrationDomain, matrix: np.ndarray | None = None, layers: slice = slice(None)
    ) -> FieldErrorModel:
        """Convert ``layers``, which make up one image of ``domain``, to physical space.

        ``matrix`` is the linear stage that follows the field. It scales the errors into moving space.
        """
        grid = domain.to_physical_grid(self.grid)
        linear_part = np.eye(grid.dimension) if matrix is None else matrix[:-1, :-1]
        scale = np.abs(np.linalg.det(linear_part)) ** (1 / grid.dimension)
        plane_normal = None
        if domain.is_layered:
            plane_normal = np.linalg.solve(linear_part.T, grid.axes[:, 0])
            plane_normal /= np.linalg.norm(plane_normal)
        # Systematic sampling in proportion to the weights, at fractions from a low-discrepancy sequence.
        cumulative_weights = np.cumsum(self.anatomy_weights[layers].ravel() + 1e-12, dtype=np.float64)
        fractions = np.arange(0.5, ANATOMY_POINT_COUNT) * (np.sqrt(5) - 1) / 2 % 1
        node_indices = np.searchsorted(cumulative_weights, fractions * cumulative_weights[-1])
        return FieldErrorModel(
            radius_map=ScalarMap((scale * self.radii[layers]).astype(np.float32).reshape(grid.shape), grid),
            anatomy_points=grid.compute_points(np.array(np.unravel_index(node_indices, grid.shape), float)).T,
            plane_normal=plane_normal,
        )


def estimate_field_errors(
    pair: WarpedLevel,
    model: DeformationModel | None = None,
    progress: Progress | None = None,
    reverse_field: DisplacementField | None = None,
    signal_weights: Mapping[str, float] = SIGNAL_WEIGHTS,
) -> FieldErrors:
    """Estimate the error of the field of ``pair``. `compute_error_signals` describes the other parameters."""
    signals = compute_error_signals(
        pair, model, progress or Progress(), reverse_field, with_relaxation="relaxation" in signal_weights
    )
    radii = predict_radii(signals.lengths, signal_weights)
    logger.debug("The 95%% radius of the field ranges from %.3g to %.3g mm", radii.min(), radii.max())
    return FieldErrors(signals.grid, radii, signals.anatomy_weights)
