"""A transform with its error model: the result for a pair, for a member of a group, or for a frame of a series."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from ..confidence.error_model import ErrorModel
from ..confidence.field_error import FieldErrorModel
from ..core.errors import InputError
from ..files.point_files import PointSource, read_points
from ..images.grid import Grid
from ..images.interpolation import resample_affine
from ..images.pyramid import limit_grid_size
from ..transforms.inversion import invert_transform
from .findings import HasFindings

DEFAULT_LEVEL = 0.95
TYPICAL_RADIUS_POINTS_PER_AXIS = 7  # The median over 7 points per axis is stable for a smooth radius.
ERROR_MAP_POINTS_PER_AXIS = 33  # A parametric radius is nearly linear between these.
MAX_FIELD_MAP_POINT_COUNT = 500_000  # A few times the number of nodes that a FieldErrorModel has at most.
ROUNDED_MANTISSA_BITS = 15  # Of float32's 23. The rest give three digits, and a compressed file a tenth of the size.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TransformEstimate(HasFindings):
    """A transform from fixed (or template) points to moving points, and how far it may be from the truth.

    Points have shape (n, d) and are in LPS mm, in the fixed image. They may also be the path of a point file.

    Attributes
    ----------
    transform : SimpleITK.Transform
        Maps fixed points to moving points, so that ``SimpleITK.Resample(moving, fixed, transform)`` is aligned.
    fixed_grid : Grid
        The grid of the fixed image.
    error_model : ErrorModel or None
        The distribution of the error at any point. Deformable results that release 0.1 saved have none.
    findings, verdict, reasons
        As on `Result`.
    load_inverse : callable or None
        Computes or reads the inverse. Without it, ``transform`` is inverted numerically.

    Examples
    --------
    >>> estimate = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz")
    >>> estimate.error_radius([estimate.fixed_grid.centre]).shape
    (1,)
    """

    transform: sitk.Transform
    fixed_grid: Grid
    error_model: ErrorModel | None
    load_inverse: Callable[[], sitk.Transform] | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(verdict='{self.verdict}')"

    @cached_property
    def inverse(self) -> sitk.Transform:
        """The transform from moving points to fixed points, computed on first use."""
        return invert_transform(self.transform, self.fixed_grid) if self.load_inverse is None else self.load_inverse()

    def error_radius(self, points: PointSource, level: float = DEFAULT_LEVEL) -> np.ndarray:
        """Compute how close each point's true match lies to its estimated match, with probability ``level``.

        Parameters
        ----------
        points : array_like, shape (n, d), or path
            Fixed points in LPS mm.
        level : float
            The confidence level, strictly between 0 and 1.

        Returns
        -------
        ndarray, shape (n,)
            The radius at each point, in mm.
        """
        return self._get_error_model().compute_point_errors(self._read_positions(points)).compute_radii(level)

    def point_covariance(self, points: PointSource) -> np.ndarray:
        """Compute the covariance of each fixed point's match in the moving image: shape (n, d, d), in mm².

        A deformable model has heavier tails than a Gaussian. It returns the Gaussian with the same 95% radius.
        """
        if isinstance(self.error_model, FieldErrorModel):
            return self.error_model.compute_gaussian_covariances(self._read_positions(points))
        return self._get_error_model().compute_point_errors(self._read_positions(points)).covariances

    def typical_radius(self, level: float = DEFAULT_LEVEL) -> float:
        """Compute one error radius in mm for the whole transform.

        For a linear model it is the median over the fixed image. For a deformable one it is the mean over the anatomy
        that both images show, so that a region that matches badly raises it.
        """
        if isinstance(self.error_model, FieldErrorModel):
            return self.error_model.compute_mean_radius(level)
        points = self._build_sparse_grid(TYPICAL_RADIUS_POINTS_PER_AXIS).compute_voxel_centres().T
        return float(np.median(self.error_radius(points, level)))

    def error_map(self, level: float = DEFAULT_LEVEL, *, coarse: bool = False) -> sitk.Image:
        """Compute the error radius as an image.

        Parameters
        ----------
        level : float
            The confidence level, strictly between 0 and 1.
        coarse : bool
            Return the sparse grid on which the radius is computed, instead of interpolating it.

        Returns
        -------
        SimpleITK.Image
            The radius in mm as float32, on the fixed grid. Past 33 million voxels the grid is sparser.
        """
        if isinstance(self.error_model, FieldErrorModel):
            sparse_grid = limit_grid_size(self.fixed_grid, MAX_FIELD_MAP_POINT_COUNT)
            radii = self.error_model.compute_radii(sparse_grid.compute_voxel_centres().T, level)
        else:
            sparse_grid = self._build_sparse_grid(ERROR_MAP_POINTS_PER_AXIS)
            radii = self.error_radius(sparse_grid.compute_voxel_centres().T, level)
        radii = radii.reshape(sparse_grid.shape).astype(np.float32)
        if coarse:
            return sparse_grid.create_image(radii)
        output_grid = limit_grid_size(self.fixed_grid)
        radii = resample_affine(radii, sparse_grid, output_grid)
        radii.view(np.uint32)[...] |= np.uint32((1 << ROUNDED_MANTISSA_BITS) - 1)  # Rounds up, never down.
        return output_grid.create_image(radii)

    def _get_error_model(self) -> ErrorModel:
        if self.error_model is None:
            raise InputError("This result was saved by RegSure 0.1 without an error model. Run the registration again.")
        return self.error_model

    def _read_positions(self, points: PointSource) -> np.ndarray:
        return read_points(points, "points", self.fixed_grid.dimension, self.fixed_grid).positions

    def _build_sparse_grid(self, max_length: int) -> Grid:
        """Return a grid with the extent of the fixed one and at most ``max_length`` points per axis."""
        fixed_shape = np.array(self.fixed_grid.shape)
        shape = np.minimum(fixed_shape, max_length)
        step = np.maximum(fixed_shape - 1, 1) / np.maximum(shape - 1, 1)
        return self.fixed_grid.regrid(shape.tolist(), np.zeros(len(shape)), step)
