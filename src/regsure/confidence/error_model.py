"""The interface through which every transform estimate gives its error at any point."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ..images.grid import Grid
from ..images.interpolation import interpolate
from .quantiles import compute_error_radii


@dataclass(frozen=True, eq=False)
class PointErrors:
    """The distribution of the difference between the true and the estimated match of n fixed points.

    Attributes
    ----------
    covariances : ndarray, shape (n, d, d)
        In mm², along the LPS axes of moving space.
    degrees_of_freedom : float
        Of the covariance estimate. Fewer give heavier tails.
    radius_offsets : ndarray, shape (n,), optional
        A bound on a systematic displacement, in mm. It is added to the radius at every confidence level.
    """

    covariances: np.ndarray
    degrees_of_freedom: float
    radius_offsets: np.ndarray | None = None

    def compute_radii(self, level: float) -> np.ndarray:
        """Compute the radius, in mm, that contains each point's error with probability ``level``. Shape ``(n,)``."""
        radii = compute_error_radii(self.covariances, self.degrees_of_freedom, level)
        return radii if self.radius_offsets is None else radii + self.radius_offsets


class ErrorModel(Protocol):
    """The error of a transform: parametric for a linear one, on a control grid for an elastic one.

    An implementation is immutable and picklable.
    """

    def compute_point_errors(self, points: np.ndarray) -> PointErrors:
        """Compute the errors at fixed ``points``, of shape ``(n, d)`` in LPS mm."""
        ...

    def to_record(self) -> dict[str, Any]:
        """Convert the model to JSON values and arrays. The key ``kind`` identifies the implementation."""
        ...

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Reverse ``to_record``. Arrays may have become nested lists."""
        ...


@dataclass(frozen=True, eq=False)
class ScalarMap:
    """A smooth function of position, given by its ``values`` on a coarse ``grid``."""

    values: np.ndarray
    grid: Grid

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Interpolate at ``points``, of shape ``(n, d)`` in LPS mm. Beyond the grid, the border value repeats."""
        return interpolate(self.values.astype(np.float64), self.grid.compute_indices(points.T))

    def find_peak(self) -> tuple[float, np.ndarray]:
        """Find the largest value and its position, of shape ``(d,)``."""
        index = np.array(np.unravel_index(self.values.argmax(), self.grid.shape), float)
        return float(self.values.max()), self.grid.compute_points(index[:, None])[:, 0]

    def transform(self, matrix: np.ndarray) -> ScalarMap:
        """Move the map through a homogeneous matrix."""
        return ScalarMap(self.values, Grid(self.grid.shape, matrix @ self.grid.to_physical))

    def to_record(self) -> dict[str, Any]:
        """Convert the map to arrays with fixed keys."""
        return {"values": self.values, "to_physical": self.grid.to_physical}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ScalarMap:
        """Reverse ``to_record``."""
        values = np.array(record["values"], float)
        return cls(values, Grid(values.shape, np.array(record["to_physical"], float)))
