"""A list of labelled points, with what its file said besides their positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.table import Table

MILLIMETRES_PER_UNIT = {"mm": 1.0, "um": 1e-3, "µm": 1e-3, "cm": 10.0, "m": 1000.0}


@dataclass(frozen=True, eq=False)
class PointList:
    """Labelled points.

    Attributes
    ----------
    positions : ndarray, shape (n, d)
        Coordinates in LPS mm.
    labels : sequence of str
        One label for each point.
    extra_columns : mapping of str to sequence of str
        The other columns of the table that the points came from.
    markups : mapping or None
        The Slicer markups document that the points came from. Its defined control points are the rows of
        ``positions``.
    """

    positions: np.ndarray
    labels: Sequence[str]
    extra_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    markups: Mapping[str, Any] | None = None

    def to_table(self, **value_columns: np.ndarray) -> Table:
        """Return the label, the LPS coordinates and each of ``value_columns``, shape (n,), as a table."""
        values = np.column_stack([self.positions, *value_columns.values()]).tolist()
        rows = [[label, *row] for label, row in zip(self.labels, values, strict=True)]
        return Table(["label", *"lps"[: self.positions.shape[1]], *value_columns], rows)


def build_point_list(
    coordinates: Sequence[Sequence[float]] | np.ndarray,
    description: str,
    *,
    labels: Sequence[str] | None = None,
    is_ras: bool = False,
) -> PointList:
    """Build a point list from ``coordinates`` in mm. Without ``labels``, the points are numbered from 1."""
    if not len(coordinates):
        raise InputError(f"The {description} hold no points. Give at least one.")
    positions = np.array(coordinates, np.float64)
    if is_ras:
        positions[:, :2] *= -1
    return PointList(positions, labels or [str(index + 1) for index in range(len(positions))])
