"""Report sections about model quality: scores by image and by registration, and the modes of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import SimpleITK as sitk

from ..images.grid import Grid
from .charts import render_bar_chart
from .overlap_report import MAX_BAR_COUNT
from .page import Html, render_element, render_figure, render_paragraph, render_row, render_section
from .slice_rendering import apply_grey_scale, build_slice_planes, compute_display_range, extract_slice

MODE_SLICE_PIXEL_COUNT = 260  # Along the longer side, so that three slices fit in one row of the page.


def render_image_distances(names: Sequence[str], distances: np.ndarray) -> Html:
    """Render the images with the largest distance to the nearest sample of the model."""
    indices = np.argsort(-distances, kind="stable")[:MAX_BAR_COUNT]
    caption = "The images that the model reproduces worst. Check the registration of any that stands out."
    bar_names = [names[index] for index in indices]
    chart = render_bar_chart(bar_names, distances[indices], "Distance to the nearest sample", caption)
    return render_section("Images", chart)


def render_score_bars(names: Sequence[str], scores: Mapping[str, Sequence[tuple[float, float]]]) -> Html:
    """Render one chart for each measure in ``scores``, which has a value and a standard error for each name."""
    charts = []
    for measure, pairs in scores.items():
        values, errors = np.array(pairs).T
        charts.append(render_bar_chart(names, values, measure, "Error bars are standard errors.", errors=errors))
    return render_row(*charts)


def render_mode(caption: str, slices: Mapping[int, sitk.Image]) -> Html:
    """Render the ``slices`` of one mode, which are keyed by their distance from the mean in standard deviations."""
    grid = Grid.from_image(next(iter(slices.values())))
    plane = next(iter(build_slice_planes(grid, None, MODE_SLICE_PIXEL_COUNT).values()))
    arrays = {step: extract_slice(image, plane) for step, image in slices.items()}
    display_range = compute_display_range(*arrays.values())
    figures = [
        render_figure(apply_grey_scale(values, display_range), f"{step:+d} standard deviations" if step else "Mean")
        for step, values in arrays.items()
    ]
    return render_element("div", render_paragraph(caption), render_row(*figures))
