"""Points in delimited text: spreadsheet tables and Slicer's ``.fcsv`` files."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...core.errors import InputError
from ..tables import parse_number, split_rows
from .markups import create_markups_document
from .point_list import MILLIMETRES_PER_UNIT, PointList, build_point_list

type Rows = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""

_LABEL_COLUMNS = ("label", "name")
_SYSTEM_COLUMNS = ("coordinatesystem", "coordinate system", "coordinate_system", "space", "system")
_SUMMARY_LABEL = re.compile(r"(mean|average|avg|total|sum|sd|std|std\.? ?dev|stdev|standard deviation|rms|count)\W*")
# A landmark can have one of these names, so its row is a summary only if it equals the statistic.
_ORDER_STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "min": np.min,
    "minimum": np.min,
    "max": np.max,
    "maximum": np.max,
    "median": np.median,
}
STATISTIC_TOLERANCE_MM = 0.051  # A summary may be rounded to one decimal.


def parse_fcsv(text: str, description: str) -> PointList:
    """Parse a Slicer fiducial list. Files that state no coordinate system are from releases that wrote RAS."""
    columns_match = re.search(r"#\s*columns\s*=\s*([^\r\n\"]*)", text, re.IGNORECASE)
    header = re.split("[,;\t]", columns_match[1].lower().strip()) if columns_match else ["label", "x", "y", "z"]
    system_match = re.search(r"#\s*CoordinateSystem\s*=\s*(\w+)", text, re.IGNORECASE)
    system = system_match[1].upper() if system_match else "RAS"
    if system not in ("0", "RAS", "1", "LPS"):
        raise InputError(f"The {description} have the CoordinateSystem {system}. Save them in RAS or LPS.")
    # Slicer writes more cells than its header names.
    rows = [(line, row[: len(header)]) for line, row in split_rows(text, description) if not row[0].startswith("#")]
    axis_columns = [header.index(axis) for axis in "xyz" if axis in header]
    coordinates = _parse_coordinates(rows, axis_columns, len(header), description)
    points = build_point_list(coordinates, description, labels=_get_labels(rows, header), is_ras=system in ("0", "RAS"))
    return replace(points, markups=create_markups_document(points))


def parse_point_table(text: str, description: str) -> PointList:
    """Parse a table with columns x, y, z or l, p, s or r, a, s, or one of two or three coordinates without a header."""
    rows = split_rows(text, description)
    if all(len(row) == 1 for _, row in rows):
        rows = [(line, row[0].split()) for line, row in rows]
    titles, axis_names, rows = _split_header(rows, description)
    header = [_normalise_title(title) for title in titles]
    axis_columns = [header.index(axis) for axis in axis_names]
    rows = _remove_summary_rows(rows, axis_columns)
    coordinates = np.array(_parse_coordinates(rows, axis_columns, len(header), description))
    points = build_point_list(coordinates, description, labels=_get_labels(rows, header))
    positions = points.positions * [_get_unit_length(titles[column]) for column in axis_columns]
    preamble = "\n".join(text.splitlines()[: rows[0][0] - 1])
    system_column = next((header.index(title) for title in _SYSTEM_COLUMNS if title in header), None)
    for position, (_, row) in zip(positions, rows, strict=True):
        statement = preamble if system_column is None else f"{preamble} {_get_cell(row, system_column)}"
        if axis_names[0] == "r" or (axis_names[0] == "x" and _states_ras(statement, description)):
            position[:2] *= -1
    # Coordinates in a second system would be stale after a transform.
    omitted_titles = {*axis_names, *"lps", *_LABEL_COLUMNS, *_SYSTEM_COLUMNS}
    omitted_titles.update(*(names for names in ("ras", "xyz") if set(names) <= set(header)))
    extra_columns = {
        title: [_get_cell(row, column) for _, row in rows]
        for column, title in enumerate(titles)
        if title and header[column] not in omitted_titles
    }
    return replace(points, positions=positions, extra_columns=extra_columns)


def _split_header(rows: Rows, description: str) -> tuple[list[str], str, Rows]:
    """Return the column titles, the names of the coordinate columns, and the rows below the header."""
    for index, (_, row) in enumerate(rows):
        header = [_normalise_title(title) for title in row]
        # Complete systems come first. In 2D, x and y precede r and a, which can be the channels of a colour.
        for axis_names in ("lps", "ras", "xyz", "xy", "lp", "ra"):
            if set(axis_names) <= set(header):
                return row, axis_names, rows[index + 1 :]
    is_number = [parse_number(cell) is not None for cell in rows[0][1]] if rows else []
    if is_number in ([True] * 2, [True] * 3):
        axis_names = "xyz"[: len(is_number)]
        return list(axis_names), axis_names, rows
    if is_number == [False, True, True, True]:
        return ["label", *"xyz"], "xyz", rows
    raise InputError(
        f"The {description} have no columns named x, y, z (LPS) or r, a, s. Add a header row with those names."
    )


def _normalise_title(title: str) -> str:
    """Reduce a title such as ``X (mm)``, ``x_ras`` or ``Position X`` to its axis."""
    words = re.findall(r"[^\W_]+", title.lower())
    qualifiers = (*MILLIMETRES_PER_UNIT, "ras", "lps", "pos", "position", "coord", "coordinate")
    remaining_words = [word for word in words if word not in qualifiers]
    return remaining_words[0] if len(remaining_words) == 1 else title.lower()


def _get_unit_length(title: str) -> float:
    words = re.findall(r"[^\W_]+", title.lower())
    return next((MILLIMETRES_PER_UNIT[word] for word in words if word in MILLIMETRES_PER_UNIT), 1.0)


def _states_ras(text: str, description: str) -> bool:
    """Return whether the comments, titles or cells in ``text`` name the RAS system."""
    systems = {"RAS", "LPS"} & set(re.findall(r"[A-Z]+", text.upper()))
    if len(systems) > 1:
        raise InputError(f"The {description} mention both RAS and LPS. Name the columns r, a, s or l, p, s.")
    return systems == {"RAS"}


def _remove_summary_rows(rows: Rows, axis_columns: list[int]) -> Rows:
    """Remove the means, totals and similar rows that end a spreadsheet."""

    def find_statistic(row: list[str]) -> str | None:
        label = next(cell for cell in row if cell).lower()
        return label if _SUMMARY_LABEL.fullmatch(label) or label in _ORDER_STATISTICS else None

    def parse_row(row: list[str]) -> np.ndarray:
        return np.array([parse_number(_get_cell(row, column)) for column in axis_columns], np.float64)

    point_count = len(rows)
    while point_count > 1 and find_statistic(rows[point_count - 1][1]):
        point_count -= 1
    retained_rows = rows[:point_count]
    coordinates = np.array([parse_row(row) for _, row in retained_rows])
    for line, row in rows[point_count:]:
        compute_statistic = _ORDER_STATISTICS.get(find_statistic(row) or "")
        if compute_statistic is None:
            continue
        if np.abs(parse_row(row) - compute_statistic(coordinates, axis=0)).max() > STATISTIC_TOLERANCE_MM:
            retained_rows.append((line, row))
    return retained_rows


def _parse_coordinates(rows: Rows, axis_columns: list[int], column_count: int, description: str) -> list[list[float]]:
    coordinates = []
    for line, row in rows:
        values = [value for column in axis_columns if (value := parse_number(_get_cell(row, column))) is not None]
        if len(values) < len(axis_columns) or any(row[column_count:]):
            raise InputError(f"Line {line} of the {description} does not fit the columns: {row}. Correct or delete it.")
        coordinates.append(values)
    return coordinates


def _get_labels(rows: Rows, header: list[str]) -> list[str] | None:
    column = next((header.index(title) for title in _LABEL_COLUMNS if title in header), None)
    return None if column is None else [_get_cell(row, column) for _, row in rows]


def _get_cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""
