"""What every transform reader receives, and the conversions that several formats share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import SimpleITK as sitk

from ...images.grid import RAS_TO_LPS, Grid
from ...transforms.matrices import build_linear_transform
from ..paths import InputPath

SIGNATURE_BYTE_COUNT = 4096  # Every supported format is recognisable within this many bytes.

type Side = Literal["fixed", "moving"]
type GridLoader = Callable[[Side], Grid | None]
"""Returns the grid of the fixed or the moving image, or ``None`` if it is unknown. Few formats call it."""


@dataclass(frozen=True, kw_only=True)
class TransformFile(InputPath):
    """A transform file and what the caller knows about it.

    Attributes
    ----------
    format : str or None
        The format that the caller stated.
    load_grid : GridLoader
        The grids of the two images that the transform relates.
    previous_path : Path or None
        The file of the previous step, if this file is a step of a chain.
    """

    format: str | None
    load_grid: GridLoader
    previous_path: Path | None = None

    def require_grid(self, side: Side, reason: str) -> Grid:
        """Return the grid of one image, or raise an error that gives ``reason`` as the need for it."""
        grid = self.load_grid(side)
        if grid is None:
            raise self.build_error(
                f"{reason}, so it needs the {side} image. Give `{side}` (--{side}). Inside a chain, or for a call "
                "without that option, first convert the file with `regsure convert-transform` or `read_transform`."
            )
        return grid

    def read_signature(self) -> str:
        """Read the start of the file, by which its format is recognised, with one character for each byte."""
        with self.path.open("rb") as stream:
            return stream.read(SIGNATURE_BYTE_COUNT).decode("latin-1")

    def read_text(self) -> str:
        """Read the file as text. Comments and embedded paths may be in any encoding."""
        return self.path.read_text(encoding="utf-8-sig", errors="replace")

    def parse_numbers(self, tokens: Iterable[str], field_name: str, count: int | None = None) -> np.ndarray:
        """Parse decimal or hexadecimal ``tokens`` as finite numbers, of which there must be ``count``."""
        try:
            numbers = np.array([float.fromhex(token) if "x" in token else float(token) for token in tokens])
        except ValueError:
            numbers = np.array([np.nan])
        if not np.isfinite(numbers).all():
            raise self.build_error(f"has values that are not numbers in {field_name}. Save it again.")
        if count is not None and numbers.size != count:
            raise self.build_error(
                f"is truncated or damaged: {field_name} has {numbers.size} values, expected {count}. Save it again."
            )
        return numbers

    def invert_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Invert a homogeneous matrix of this file."""
        if np.linalg.matrix_rank(matrix) < len(matrix):
            raise self.build_error("holds a singular matrix, which has no inverse. Check it for a scale of zero.")
        return np.linalg.inv(matrix)


def build_transform_from_ras(ras_matrix: np.ndarray) -> sitk.Transform:
    """Build the LPS transform of a 4×4 matrix that maps fixed to moving points in RAS."""
    return build_linear_transform(RAS_TO_LPS @ ras_matrix @ RAS_TO_LPS)


def get_voxel_matrix(grid: Grid) -> np.ndarray:
    """Return the homogeneous matrix from voxel indices in file order (i, j, k) to LPS mm."""
    return grid.to_physical[:, [*reversed(range(grid.dimension)), grid.dimension]]


def build_bspline_transform(coefficients: np.ndarray, grid: Grid, order: int = 3) -> sitk.Transform:
    """Build a B-spline transform from displacement ``coefficients``, shape (d, *grid.shape), in LPS mm."""
    return sitk.BSplineTransform([grid.create_image(np.array(axis, np.float64)) for axis in coefficients], order)


def add_linear_transform(bspline: sitk.Transform, matrix: np.ndarray) -> list[sitk.Transform]:
    """Return the chain for ``x -> matrix @ x + u(x)``, where ``u`` is the displacement of ``bspline``.

    The sum equals ``matrix @ (x + L⁻¹ u(x))`` with ``L`` the linear part, so only the coefficients change.
    """
    coefficients = np.reshape(bspline.GetParameters(), (bspline.GetDimension(), -1))
    scaled_bspline = sitk.Transform(bspline)
    scaled_bspline.SetParameters((np.linalg.pinv(matrix[:-1, :-1]) @ coefficients).ravel().tolist())
    return [scaled_bspline, build_linear_transform(matrix)]
