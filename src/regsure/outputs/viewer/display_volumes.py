"""Images as 8-bit volumes on one display grid, whose axes run inferior-superior, anterior-posterior and right-left."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from PIL import Image

from ...images.grid import Grid, build_homogeneous_matrix
from ...images.resampling import resample_image
from ..slice_rendering import apply_grey_scale
from .content import PlacedImage

SURVEY_VOXEL_COUNT = 30_000  # Voxels of the coarse sample from which the foreground's bounding box is found.
MAX_AXIS_LENGTH = 640  # Voxels. The viewer's largest canvas has this many pixels.
FIGURE_SIZE = 300  # Pixels along the longest axis of a static picture, so that three fit in one row.
FOREGROUND_LEVEL = 16  # Of 255. Darker voxels are background, on which no map is drawn; chosen by eye.
# Dimensionless. An image this much blurrier than the other is functional. Chosen on four patients' PET, CT and MR.
MIN_HOT_BLUR_RATIO = 1.8


@dataclass(frozen=True)
class Plane:
    """A view in radiological orientation, as axes of a display volume."""

    name: str
    normal_axis: int
    row_axis: int
    column_axis: int
    is_row_flipped: bool

    def extract_slice(self, volume: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        """Extract the slice of ``volume`` through the voxel ``index``."""
        values = volume.take(index[self.normal_axis], self.normal_axis)
        return values[::-1] if self.is_row_flipped else values

    def get_slice_spacing(self, grid: Grid) -> float:
        return float(grid.spacing[self.normal_axis if grid.dimension == 3 else 0])

    def crop_middle_slice(self, grid: Grid) -> Grid:
        """Return the grid of the middle slice of a display ``grid``."""
        if grid.dimension == 2:
            return grid
        middle = grid.shape[self.normal_axis] // 2
        return grid.crop([slice(middle, middle + 1) if axis == self.normal_axis else slice(None) for axis in range(3)])

    def resize_picture(
        self, pixels: np.ndarray, grid: Grid, size: int = FIGURE_SIZE, *, is_nearest: bool = False
    ) -> np.ndarray:
        """Give a slice square pixels, ``size`` of which span the longest axis of ``grid``."""
        extents = grid.spacing * grid.shape
        lengths = np.ceil(size * extents / extents.max()).astype(int).tolist()
        width, height = lengths[self.column_axis - 3], lengths[self.row_axis - 3]
        method = Image.Resampling.NEAREST if is_nearest else Image.Resampling.BILINEAR
        return np.asarray(Image.fromarray(pixels).resize((width, height), method))


_PLANES = (Plane("Axial", 0, 1, 2, False), Plane("Coronal", 1, 0, 2, True), Plane("Sagittal", 2, 0, 1, True))


def list_planes(grid: Grid) -> list[Plane]:
    """List the views that show more than a line of voxels."""
    if grid.dimension == 2:
        return [Plane("Image", 0, 1, 2, False)]
    return [plane for plane in _PLANES if min(grid.shape[plane.row_axis], grid.shape[plane.column_axis]) > 1]


def build_display_grid(image: sitk.Image, max_voxel_count: float, region: Grid | None = None) -> Grid:
    """Cover ``region``, by default the foreground of ``image``, with at most ``max_voxel_count`` voxels."""
    if region is not None:
        return coarsen_grid(_orient_grid(region), max_voxel_count)
    grid = _orient_grid(Grid.from_image(image))
    survey_grid = coarsen_grid(grid, SURVEY_VOXEL_COUNT)
    survey = sample_volume(PlacedImage(image), survey_grid).reshape(survey_grid.shape)
    indices = np.argwhere(apply_grey_scale(survey) > FOREGROUND_LEVEL)
    if not indices.size:
        return coarsen_grid(grid, max_voxel_count)
    # A margin of two survey voxels keeps the outline of the anatomy in view.
    scale = np.divide(grid.shape, survey_grid.shape)
    starts, stops = (indices.min(axis=0) - 2).clip(0) * scale, np.ceil((indices.max(axis=0) + 3) * scale)
    box = [slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)]
    return coarsen_grid(grid.crop(box), max_voxel_count)


def coarsen_grid(grid: Grid, max_voxel_count: float) -> Grid:
    """Cover the box of ``grid`` with at most ``max_voxel_count`` voxels, coarsening the finest axes first."""
    extents = grid.spacing * grid.shape
    spacing = grid.spacing.min()
    shape = np.minimum(grid.shape, MAX_AXIS_LENGTH)
    while shape.prod() > max_voxel_count:
        spacing *= 1.03
        shape = np.minimum(shape, np.ceil(extents / spacing).astype(int))
    step = np.divide(grid.shape, shape)
    return grid.regrid(shape.tolist(), (step - 1) / 2, step)


def sample_volume(placed: PlacedImage, grid: Grid, interpolation: str = "linear") -> np.ndarray:
    """Sample an image as a float32 array of three axes, the first of length 1 in 2D. It is NaN outside the image."""
    transform = placed.load_transform(grid.dimension)
    values = resample_image(
        _reduce_channels(placed.load_image()), grid, transform, interpolation, np.nan, sitk.sitkFloat32
    )
    return sitk.GetArrayFromImage(values).reshape(-1, *grid.shape[-2:])


def choose_colours(fixed: sitk.Image, moving: sitk.Image) -> str:
    """Choose a hot colour map for a functional image over an anatomical one, and otherwise green and magenta."""
    fixed_blur, moving_blur = _estimate_blur(fixed), _estimate_blur(moving)
    if moving_blur > MIN_HOT_BLUR_RATIO * fixed_blur:
        return "hot-moving"
    return "hot-fixed" if fixed_blur > MIN_HOT_BLUR_RATIO * moving_blur else "green-magenta"


def _reduce_channels(image: sitk.Image) -> sitk.Image:
    """Return a scalar image: the magnitude of a complex one, or the mean of the colour channels without alpha."""
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.dtype.kind == "c":
        return sitk.ComplexToModulus(image)
    if voxels.ndim == image.GetDimension():
        return image
    return Grid.from_image(image).create_image(voxels[..., :3].mean(axis=-1, dtype=np.float32))


def _estimate_blur(image: sitk.Image) -> float:
    """Estimate the width of the finest detail in mm, as the ratio of first to second differences along one axis."""
    grid, image = Grid.from_image(image), _reduce_channels(image)
    # The axis of the second smallest spacing lies in the plane of the slices, whether these are thick or thin.
    axis = int(np.argsort(np.where(np.array(grid.shape) > 2, grid.spacing, np.inf))[grid.dimension - 2])
    lines = np.moveaxis(sitk.GetArrayViewFromImage(image), axis, -1)
    line_slices = tuple(slice(None, None, max(1, length // 32)) for length in lines.shape[:-1])
    differences = np.diff(np.nan_to_num(lines[line_slices].astype(np.float64), posinf=0, neginf=0))
    curvature = np.abs(np.diff(differences)).sum()
    return float(grid.spacing[axis] * np.abs(differences).sum() / curvature) if curvature else np.inf


def _orient_grid(grid: Grid) -> Grid:
    """Permute and flip the axes of ``grid`` so that they point as nearly as possible along S, P and L."""
    cosines = grid.axes[::-1]
    order = max(itertools.permutations(range(grid.dimension)), key=lambda order: np.abs(cosines[:, order]).trace())
    shape = np.take(grid.shape, order)
    is_flipped = cosines[:, order].diagonal() < 0
    flip = build_homogeneous_matrix(np.diag(np.where(is_flipped, -1.0, 1.0)), is_flipped * (shape - 1))
    return Grid(tuple(shape.tolist()), grid.to_physical[:, [*order, grid.dimension]] @ flip)
