"""The report section of a motion correction."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid
from .page import Html, render_figure, render_paragraph, render_row, render_section
from .slice_rendering import apply_grey_scale, build_slice_planes, compute_display_range, extract_slice

PROFILE_WIDTH_PIXELS = 300  # This and the next two were chosen by eye.
MARKER_COLOUR = (255, 190, 40)
DOT_SPACING_PIXELS = 4


def render_time_profiles(
    frame_pairs: Iterable[tuple[sitk.Image, sitk.Image]], grid: Grid, region: np.ndarray, shifts: np.ndarray
) -> Html:
    """Render one line of the image over time, and the mean frame, before and after the correction.

    Parameters
    ----------
    frame_pairs : iterable of (SimpleITK.Image, SimpleITK.Image)
        Each scalar frame before and after the correction.
    grid : Grid
        The grid of the corrected series.
    region : ndarray of bool, shape grid.shape
        The line passes through this region, which is outlined.
    shifts : ndarray, shape (frames, d)
        Each frame's mean displacement in LPS mm. The line follows the axis along which they vary most.
    """
    voxels = np.array(np.nonzero(region), float)
    central_index = ((voxels - voxels.mean(axis=1, keepdims=True)) ** 2).sum(axis=0).argmin()
    centre = grid.compute_points(voxels[:, [central_index]])
    lines = [(plane, axis) for plane in build_slice_planes(grid, centre[:, 0]).values() for axis in (-2, -1)]
    plane, line_axis = max(lines, key=lambda line: round(float(np.std(shifts @ line[0].axes[:, line[1]])), 2))
    cross_axis = -1 if line_axis == -2 else -2
    line_index = int(np.clip(round(plane.compute_indices(centre)[cross_axis, 0]), 0, plane.shape[cross_axis] - 1))
    totals, line_values = np.zeros((2, *plane.shape[-2:])), []
    for frame_pair in frame_pairs:
        slices = np.array([extract_slice(frame, plane) for frame in frame_pair])
        totals += np.where(np.isfinite(slices), slices, 0)
        line_values.append(slices.take(line_index, axis=cross_axis))
    frame_indices = np.arange(PROFILE_WIDTH_PIXELS) * len(line_values) // PROFILE_WIDTH_PIXELS
    profiles = np.stack(line_values, axis=-1)[..., frame_indices]
    markers = _find_outline(extract_slice(grid.create_image(region.astype(np.uint8)), plane) > 0.5)
    np.moveaxis(markers, cross_axis, 0)[line_index, ::DOT_SPACING_PIXELS] = True
    profile_figures, mean_figures = [], []
    for stage, profile, total in zip(("before", "after"), profiles, totals, strict=True):
        profile_pixels = apply_grey_scale(profile, compute_display_range(profiles))
        profile_figures.append(render_figure(profile_pixels, stage.capitalize()))
        mean_pixels = apply_grey_scale(total, compute_display_range(totals))[..., None]
        marked_pixels = np.where(markers[..., None], MARKER_COLOUR, mean_pixels).astype(np.uint8)
        mean_figures.append(render_figure(marked_pixels, f"Mean of the frames, {stage}"))
    return render_section(
        "Time profiles",
        render_paragraph("The dotted line in each frame, from left to right. Without motion its edges are horizontal."),
        render_row(*profile_figures),
        render_row(*mean_figures),
    )


def _find_outline(mask: np.ndarray) -> np.ndarray:
    neighbours = [np.roll(mask, shift, axis) for shift in (1, -1) for axis in (0, 1)]
    return np.asarray(mask & ~np.all(neighbours, axis=0))
