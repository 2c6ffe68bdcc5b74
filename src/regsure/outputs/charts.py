"""Line, bar and matrix charts as inline SVG. All text is escaped, and values that are not finite are left out.

Coordinates and sizes are in SVG pixels.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .page import Html, escape_html, render_element, render_figure
from .slice_rendering import apply_colour_map, render_colour_bar

SERIES_COLOURS = ("#1f6fb5", "#d9730d", "#23863f", "#9c3fb0", "#8a6d3b", "#0f9aa8")
BAR_COLOUR, HIGHLIGHT_COLOUR, GRID_COLOUR, TEXT_COLOUR = "#6aa5d8", "#c42b2b", "#e1e5eb", "#1c2330"
MAX_LABEL_LENGTH = 30  # Characters. A longer label loses its middle.
MEAN_CHARACTER_WIDTH = 6.6  # Pixels, in the 12-pixel system font.
ROW_HEIGHT = 18  # Pixels, of a bar or a legend entry.
MAX_LABELLED_MATRIX_SIZE = 40  # Rows. Labels of more rows would not fit the page's width.
MAX_ANNOTATED_MATRIX_SIZE = 12  # Rows. Up to this size the cells are large enough to show their values.


def render_line_chart(
    x: ArrayLike,
    series: Mapping[str, ArrayLike],
    x_label: str,
    y_label: str,
    caption: str,
    *,
    limits: tuple[float, float] | None = None,
) -> Html:
    """Render one line over ``x`` for each named series. ``limits`` fixes the vertical range."""
    x = np.asarray(x, float)
    y_by_name = {name: np.asarray(values, float) for name, values in series.items()}
    left, right, top, bottom = 62, 450, 12, 222
    x_ticks = _compute_ticks(x)
    y_ticks = _compute_ticks(np.concatenate([*y_by_name.values()]) if limits is None else np.array(limits))

    def scale_x(values: np.ndarray) -> np.ndarray:
        return np.interp(values, x_ticks[[0, -1]], [left, right])

    def scale_y(values: np.ndarray) -> np.ndarray:
        return np.interp(values, y_ticks[[0, -1]], [bottom, top])

    elements = [
        _render_text((left + right) / 2, bottom + 36, x_label),
        _render_text(14, (top + bottom) / 2, y_label, vertical=True),
    ]
    for tick, pixel_x in zip(x_ticks, scale_x(x_ticks), strict=True):
        elements += [_render_line(pixel_x, top, pixel_x, bottom), _render_text(pixel_x, bottom + 16, f"{tick:g}")]
    for tick, pixel_y in zip(y_ticks, scale_y(y_ticks), strict=True):
        elements.append(_render_line(left, pixel_y, right, pixel_y))
        elements.append(_render_text(left - 6, pixel_y + 4, f"{tick:g}", "end"))
    has_legend = len(y_by_name) > 1
    for index, (name, y) in enumerate(y_by_name.items()):
        colour = SERIES_COLOURS[index % len(SERIES_COLOURS)]
        elements.append(_render_polyline(scale_x(x), scale_y(y), colour))
        if has_legend:
            legend_y = top + 8 + ROW_HEIGHT * index
            elements.append(_render_line(right + 10, legend_y, right + 26, legend_y, colour, 3))
            elements.append(_render_text(right + 31, legend_y + 4, _truncate_label(name), "start"))
    legend_width = 20 + _estimate_label_width(list(y_by_name)) if has_legend else 0
    return _render_svg(right + 20 + legend_width, bottom + 44, elements, caption)


def render_bar_chart(
    names: Sequence[str],
    values: ArrayLike,
    label: str,
    caption: str,
    *,
    errors: ArrayLike | None = None,
    limits: tuple[float, float] | None = None,
    marked: Collection[int] = (),
) -> Html:
    """Render a horizontal bar for each name, with error bars of ``errors`` each way. Indices in ``marked`` are red."""
    values = np.asarray(values, float)
    errors = np.zeros(len(values)) if errors is None else np.nan_to_num(np.asarray(errors, float))
    ticks = _compute_ticks(np.concatenate([[0], values - errors, values + errors] if limits is None else [limits]))
    left = _estimate_label_width(names) + 12
    right, bottom = left + 320, 6 + ROW_HEIGHT * len(names)
    elements = [_render_text((left + right) / 2, bottom + 34, label)]
    for tick, x in zip(ticks, np.linspace(left, right, len(ticks)), strict=True):
        elements += [_render_line(x, 4, x, bottom), _render_text(x, bottom + 15, f"{tick:g}")]
    for index, (name, value, error) in enumerate(zip(names, values, errors, strict=True)):
        y = 5 + ROW_HEIGHT * (index + 0.5)
        elements.append(_render_text(left - 6, y + 4, _truncate_label(name), "end"))
        if not math.isfinite(value):
            continue
        start, end, low, high = np.interp([0, value, value - error, value + error], ticks[[0, -1]], [left, right])
        elements.append(_render_line(start, y, end, y, HIGHLIGHT_COLOUR if index in marked else BAR_COLOUR, 13))
        if error:
            elements.append(_render_line(low, y, high, y, TEXT_COLOUR))
            elements += [_render_line(x, y - 4, x, y + 4, TEXT_COLOUR) for x in (low, high)]
    return _render_svg(right + 20, bottom + 42, elements, caption)


def render_matrix_chart(names: Sequence[str], values: np.ndarray, caption: str, limits: tuple[float, float]) -> Html:
    """Render a square matrix in colour, with its legend. A large one is a picture without labels."""
    colours = np.where(np.isfinite(values)[..., None], apply_colour_map(values, limits), 255).astype(np.uint8)
    legend = render_colour_bar(limits, "")
    if len(names) > MAX_LABELLED_MATRIX_SIZE:
        zoom = max(1, 520 // len(names))
        return render_element("div", render_figure(colours.repeat(zoom, 0).repeat(zoom, 1), caption), legend)
    is_annotated = len(names) <= MAX_ANNOTATED_MATRIX_SIZE
    margin, cell_size = _estimate_label_width(names) + 12, 38 if is_annotated else 15
    elements = []
    for index, label in enumerate(map(_truncate_label, names)):
        offset = margin + cell_size * (index + 0.5) + 4
        elements.append(_render_text(margin - 6, offset, label, "end"))
        elements.append(_render_text(offset, margin - 6, label, "start", vertical=True))
    for row, column in np.argwhere(np.isfinite(values)).tolist():
        x, y, colour = margin + cell_size * column, margin + cell_size * (row + 0.5), colours[row, column]
        elements.append(_render_line(x, y, x + cell_size - 1, y, "#" + colour.tobytes().hex(), cell_size - 1))
        if is_annotated:
            text_colour = "#000" if colour[1] > 140 else "#fff"  # The green channel dominates brightness.
            elements.append(_render_text(x + cell_size / 2, y + 4, f"{values[row, column]:.2f}", colour=text_colour))
    size = margin + cell_size * len(names) + 4
    return render_element("div", _render_svg(size, size, elements, caption), legend)


def _compute_ticks(values: np.ndarray) -> np.ndarray:
    """Return about five round, evenly spaced numbers that span the finite ``values``."""
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if high - low <= 1e-9 * max(abs(low), 1e-3):
        high = low + max(abs(low), 1.0)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= high - low)
    return step * np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)


def _truncate_label(label: str) -> str:
    half_length = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: half_length - 1]}…{label[-half_length:]}"


def _estimate_label_width(labels: Sequence[str]) -> float:
    return MEAN_CHARACTER_WIDTH * (1 + max((len(_truncate_label(label)) for label in labels), default=0))


def _render_line(x1: float, y1: float, x2: float, y2: float, colour: str = GRID_COLOUR, width: float = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _render_polyline(x: np.ndarray, y: np.ndarray, colour: str) -> str:
    """Render a line that breaks at each point that is not finite. An isolated point shows as a dot."""
    path, command = "", "M"
    for point_x, point_y in zip(x, y, strict=True):
        if math.isfinite(point_x) and math.isfinite(point_y):
            path += f"{command}{point_x:.1f} {point_y:.1f}h0"
            command = "L"
        else:
            command = "M"
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>'


def _render_text(
    x: float, y: float, text: str, anchor: str = "middle", *, vertical: bool = False, colour: str = TEXT_COLOUR
) -> str:
    transform = f"translate({x:.1f} {y:.1f})" + (" rotate(-90)" if vertical else "")
    return f'<text transform="{transform}" text-anchor="{anchor}" fill="{colour}">{escape_html(text)}</text>'


def _render_svg(width: float, height: float, elements: Sequence[str], caption: str) -> Html:
    start_tag = f'<svg role="img" width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" font-size="12">'
    svg = Html(f"{start_tag}{render_element('title', caption)}{''.join(elements)}</svg>")
    return render_element("figure", svg, render_element("figcaption", caption))
