"""Any point argument as a ``PointList`` in LPS mm."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..images.grid import Grid
from .paths import PathLike
from .points.delimited import parse_fcsv, parse_point_table
from .points.elastix import is_elastix_point_file, parse_elastix_points
from .points.markups import parse_markups
from .points.point_list import PointList
from .points.vtk_legacy import parse_vtk_points
from .tables import read_text

type PointSource = np.ndarray | Sequence[Sequence[float]] | PathLike

MAX_PLANE_THICKNESS_MM = 1e-3  # Slicer gives the points of a 2D image a third coordinate, constant up to rounding.
_POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".pts", ".fcsv", ".json", ".vtp")


def is_point_file(path: Path) -> bool:
    """Return whether ``path`` holds points and not an image. A ``.vtk`` file can hold either."""
    if path.suffix.lower() == ".vtk" and path.is_file():
        with path.open("rb") as stream:
            return b"STRUCTURED_POINTS" not in stream.read(1024)
    return path.suffix.lower() in _POINT_SUFFIXES


def read_points(source: PointSource | PointList, name: str, dimension: int, grid: Grid | None = None) -> PointList:
    """Read points as LPS mm, honouring the coordinate system and the unit that a file states.

    Parameters
    ----------
    source : array_like of shape (n, d), path or PointList
        Coordinates in LPS mm, or a markups, table, elastix or VTK file.
    name : str
        The argument's name in error messages.
    dimension : int
        The required number of coordinates.
    grid : Grid, optional
        The grid of the image in which the points lie. Only files of voxel indices need it.
    """
    if isinstance(source, PointList):
        points = source
    elif isinstance(source, str | os.PathLike):
        points = _read_point_file(Path(source), name, grid)
    else:
        try:
            coordinates = np.atleast_2d(np.asarray(source, np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The {name} are not numbers. Give one row of coordinates for each point.") from error
        points = PointList(coordinates, [str(index + 1) for index in range(len(coordinates))])
    positions = points.positions
    if positions.shape[1:] == (3,) and dimension == 2 and _is_planar(positions):
        positions = positions[:, :2]
    if positions.shape[1:] != (dimension,) or not np.isfinite(positions).all():
        raise InputError(
            f"The {name} have shape {positions.shape}. Give {dimension} finite coordinates for each point."
        )
    return replace(points, positions=positions)


def _is_planar(positions: np.ndarray) -> bool:
    return bool((np.abs(positions[:, 2] - positions[:1, 2]) < MAX_PLANE_THICKNESS_MM).all())


def _read_point_file(path: Path, name: str, grid: Grid | None) -> PointList:
    description, suffix = f"{name} ({path})", path.suffix.lower()
    if suffix == ".vtp":
        raise InputError(f"The {description} are in VTK's XML format, which is not supported. Save them as .vtk.")
    if suffix == ".vtk" and path.is_file():
        return parse_vtk_points(path.read_bytes(), description)
    text = read_text(path, name)
    if suffix == ".json":
        return parse_markups(text, description)
    if suffix == ".fcsv":
        return parse_fcsv(text, description)
    if is_elastix_point_file(text):
        return parse_elastix_points(text, description, grid)
    return parse_point_table(text, description)
