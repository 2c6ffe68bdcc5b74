"""Report sections of an overlap: scores by label and by map, and the viewer of their disagreement."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from ..core.table import Table
from ..images.grid import Grid
from ..images.volume import compute_bounding_box
from .charts import render_bar_chart, render_matrix_chart
from .page import Html, render_paragraph, render_row, render_section, render_table
from .viewer.content import ViewerContent, ViewerMap
from .viewer.rendering import render_viewer
from .viewer.sampling import SampledViewer

MAX_BAR_COUNT = 25  # Keeps a chart readable.
SLICE_MARGIN_VOXELS = 3  # Context around the disagreement. Chosen by eye.
MIN_INTEGER_DISPLAY_VALUE = 1000  # Larger values are shown in full, without an exponent.
HEADING_WORDS = {"mm2": "mm²", "mm3": "mm³", "hd95": "HD95", "dice": "Dice", "tanimoto": "Tanimoto"}


def render_csv_table(table: Table) -> Html:
    """Render the table of a CSV file, with its column names as words."""
    headings = [" ".join(HEADING_WORDS.get(word, word) for word in column.split("_")) for column in table.columns]
    rows = [
        [round(cell) if isinstance(cell, float) and abs(cell) >= MIN_INTEGER_DISPLAY_VALUE else cell for cell in row]
        for row in table.rows
    ]
    return render_table(Table([heading[0].upper() + heading[1:] for heading in headings], rows))


def render_label_scores(
    names: Sequence[str], tanimotos: Sequence[float], standard_errors: Sequence[float], table: Table
) -> Html:
    """Render the labels with the lowest Tanimoto as bars, followed by ``table``."""
    parts = []
    if len(names) > 1:
        indices = np.argsort(tanimotos, kind="stable")[:MAX_BAR_COUNT]
        caption = "Labels, lowest first." if len(indices) == len(names) else f"The {len(indices)} lowest labels."
        if any(standard_errors):
            caption += " Error bars are standard errors."
        values, errors = np.take(tanimotos, indices), np.take(standard_errors, indices)
        bar_names = [names[index] for index in indices]
        parts.append(render_bar_chart(bar_names, values, "Tanimoto", caption, errors=errors, limits=(0, 1)))
    return render_section("Labels", *parts, render_csv_table(table))


def render_agreement(table: Table, pairwise: np.ndarray | None) -> Html:
    """Render ``maps.csv``, whose columns are name, Tanimoto and outlier, and the ``pairwise`` matrix if given."""
    names, tanimotos, outliers = zip(*table.rows, strict=True)
    indices = np.argsort(tanimotos, kind="stable")[:MAX_BAR_COUNT]
    charts = [
        render_bar_chart(
            [names[index] for index in indices],
            np.take(tanimotos, indices),
            "Tanimoto with the other maps",
            "The maps that agree least with the others. Outliers are red.",
            limits=(0, 1),
            marked=[position for position, index in enumerate(indices) if outliers[index] == "yes"],
        )
    ]
    if pairwise is not None:
        off_diagonal = np.where(np.eye(len(names), dtype=bool), np.nan, pairwise)
        charts.append(render_matrix_chart(names, off_diagonal, "The Tanimoto of each pair.", (0, 1)))
    return render_section("Maps", render_row(*charts))


def render_disagreement(image: sitk.Image) -> Html:
    """Render the viewer of the disagreement map, starting at the slices in which it has its largest sum."""
    values, grid, title = sitk.GetArrayViewFromImage(image), Grid.from_image(image), "Disagreement"
    if not values.any():
        return render_section(title, render_paragraph("None: the maps agree at every voxel."))
    axes = range(values.ndim)
    peak_index = [values.sum(axis=tuple(other for other in axes if other != axis)).argmax() for axis in axes]
    content = ViewerContent(
        fixed=image,
        maps=[ViewerMap("Fraction of pairs that differ", image, (0.0, 1.0), marks_maximum=True, is_sparse=True)],
        region=grid.crop(compute_bounding_box(values > 0, SLICE_MARGIN_VOXELS)),
        centre=grid.compute_points(np.array(peak_index, float)[:, None])[:, 0],
        fixed_range=(1.0, 2.0),  # Black everywhere, since there is no anatomy to show under the map.
    )
    return render_section(title, render_viewer(SampledViewer(content)))
