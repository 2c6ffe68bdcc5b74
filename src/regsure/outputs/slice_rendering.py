"""Slices of images as uint8 pictures with square pixels, in radiological orientation."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid, build_homogeneous_matrix
from ..images.image_content import AIR_HOUNSFIELD_UNITS, has_hounsfield_units
from ..images.resampling import resample_image
from .page import Html, escape_html, format_number, render_element

type DisplayRange = tuple[float, float]

# Each view's rightward and downward direction, in LPS.
VIEW_DIRECTIONS = {
    "Axial": ((1, 0, 0), (0, 1, 0)),
    "Coronal": ((1, 0, 0), (0, 0, -1)),
    "Sagittal": ((0, 1, 0), (0, 0, -1)),
}
DISPLAY_PERCENTILES = (0.5, 99.8)  # Leaves out hot and dead voxels, but not small PET lesions. Chosen by eye.
DISPLAY_SAMPLE_COUNT = 50_000  # Values. About 100 of them then lie above the upper percentile.
OVERLAY_OPACITY = 0.55  # Of a colour map over a grey image. Chosen by eye.
# RGB, from dark blue to red. The table interpolates 256 colours between the stops.
COLOUR_MAP_STOPS = np.array([(20, 20, 90), (20, 120, 200), (60, 190, 130), (250, 220, 50), (230, 70, 30)])
COLOUR_MAP_TABLE = np.column_stack(
    [np.interp(np.arange(256), np.linspace(0, 255, len(channel)), channel) for channel in COLOUR_MAP_STOPS.T]
).astype(np.float32)
# From black through red and yellow to white: the channels rise one after the other.
HOT_COLOUR_TABLE = (3 * np.arange(256, dtype=np.float32)[:, None] - [0, 255, 510]).clip(0, 255)
OPAQUE_HOT_LEVEL = 64  # Of 255. Lower levels fade out, so that the anatomy stays visible. Chosen by eye.


def build_slice_planes(grid: Grid, centre: np.ndarray | None = None, pixel_count: int = 300) -> dict[str, Grid]:
    """Build the planes through ``centre``, by view name: the image's own plane if it is flat, else three.

    The planes follow the image's axes. Its longest side spans ``pixel_count`` pixels.
    """
    centre = grid.centre if centre is None else centre
    if grid.dimension == 2:
        directions = {"Image": (grid.axes[:, 1], grid.axes[:, 0])}
    else:
        directions = {name: _find_nearest_axes(grid, view) for name, view in VIEW_DIRECTIONS.items()}
    corners = grid.compute_corners() - centre[:, None]
    pixel_size = float(np.max((np.array(grid.shape) - 1) * grid.spacing)) / (pixel_count - 1)
    planes = {}
    for name, (right, down) in directions.items():
        extents = [down @ corners, right @ corners]
        shape = tuple(round(np.ptp(extent) / pixel_size) + 1 for extent in extents)
        origin = centre + down * extents[0].min() + right * extents[1].min()
        if grid.dimension == 2:
            planes[name] = Grid(shape, build_homogeneous_matrix(pixel_size * np.column_stack([down, right]), origin))
        elif min(shape) > 1:
            axes = np.column_stack([np.cross(right, down), down, right])
            planes[name] = Grid((1, *shape), build_homogeneous_matrix(pixel_size * axes, origin))
    return planes


def _find_nearest_axes(grid: Grid, directions: tuple[tuple[int, ...], ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the two different signed axes of ``grid`` that are closest to the rightward and downward directions."""
    cosines = np.array(directions) @ grid.axes
    right_axis = np.abs(cosines[0]).argmax()
    down_axis = np.where(np.arange(3) == right_axis, -1, np.abs(cosines[1])).argmax()
    right = grid.axes[:, right_axis] * np.copysign(1, cosines[0, right_axis])
    down = grid.axes[:, down_axis] * np.copysign(1, cosines[1, down_axis])
    return right, down


def extract_slice(
    image: sitk.Image, plane: Grid, transform: sitk.Transform | None = None, interpolation: str = "linear"
) -> np.ndarray:
    """Sample ``image`` on ``plane``, through ``transform``. The 2D float array is NaN outside the image."""
    transform = transform or sitk.Transform(plane.dimension, sitk.sitkIdentity)
    values = resample_image(image, plane, transform, interpolation, np.nan, sitk.sitkFloat32)
    return sitk.GetArrayFromImage(values).reshape(plane.shape[-2:])


def compute_display_range(*arrays: np.ndarray) -> DisplayRange:
    """Compute one intensity range that suits all ``arrays``, from the values above their background or padding."""
    step = max(1, sum(array.size for array in arrays) // DISPLAY_SAMPLE_COUNT) | 1
    values = np.concatenate([array.ravel()[::step] for array in arrays])
    values = values[np.isfinite(values)]
    if has_hounsfield_units(values):
        values = np.maximum(values, AIR_HOUNSFIELD_UNITS)  # Lower values pad the field of view.
    minimum = float(values.min()) if values.size else 0.0
    if not (values > minimum).any():
        return minimum, minimum + 1
    low, high = np.percentile(values[values > minimum], DISPLAY_PERCENTILES).tolist()
    # A negative minimum far below the other values is padding. Any other minimum is the background, and stays black.
    is_padding = minimum < 0 and high > low > minimum + (high - low) / 4
    return (low if is_padding else minimum), high


def _normalise_values(values: np.ndarray, limits: DisplayRange) -> np.ndarray:
    """Map ``limits`` to 0 and 1, with clipping. NaN becomes 0."""
    return np.fmin(np.fmax((values - limits[0]) / ((limits[1] - limits[0]) or 1), 0), 1)


def apply_grey_scale(values: np.ndarray, limits: DisplayRange | None = None) -> np.ndarray:
    """Convert ``values`` to a grey uint8 picture."""
    return (255 * _normalise_values(values, limits or compute_display_range(values))).astype(np.uint8)


def blend_images(fixed: np.ndarray, moving: np.ndarray, colours: str = "green-magenta") -> np.ndarray:
    """Combine two grey pictures: as ``green-magenta``, or with ``hot-moving`` or ``hot-fixed`` over the other."""
    if colours == "green-magenta":
        return np.stack([moving, fixed, moving], axis=-1)
    grey, hot = (fixed, moving) if colours == "hot-moving" else (moving, fixed)
    opacity = 0.5 * np.minimum(hot / OPAQUE_HOT_LEVEL, 1)[..., None]
    return (opacity * HOT_COLOUR_TABLE[hot] + (1 - opacity) * grey[..., None]).astype(np.uint8)


def apply_colour_map(values: np.ndarray, limits: DisplayRange, background: np.ndarray | None = None) -> np.ndarray:
    """Convert ``values`` to an RGB picture, over a grey ``background`` if there is one. NaN is transparent."""
    colours = COLOUR_MAP_TABLE.take((255 * _normalise_values(values, limits)).astype(np.intp), axis=0)
    opacity = np.isfinite(values)[..., None] * np.float32(1.0 if background is None else OVERLAY_OPACITY)
    return (opacity * colours + (1 - opacity) * (0 if background is None else background[..., None])).astype(np.uint8)


def render_colour_bar(limits: DisplayRange, legend: str) -> Html:
    """Render the legend of `apply_colour_map`, preceded by the text ``legend``."""
    stops = ",".join(f"rgb({red},{green},{blue})" for red, green, blue in COLOUR_MAP_STOPS)
    bar = Html(
        f'<span style="display:inline-block;width:14rem;height:.8rem;background:linear-gradient(90deg,{stops})"></span>'
    )
    low, high = (format_number(limit, 2) for limit in limits)
    return render_element("p", escape_html(f"{legend}: {low} " if legend else f"{low} ", bar, f" {high}"))
