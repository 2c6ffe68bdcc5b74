"""Read label names from a colour table: Slicer's ``.ctbl``, ``.txt`` and ``.csv``, FreeSurfer's or ITK-SNAP's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import InputError
from .paths import PathLike
from .tables import parse_number, read_text, split_rows

type ColourTableSource = Mapping[int, str] | PathLike
type _Entry = tuple[int, str, str]  # Line number, label value as text, and name. A malformed line has empty text.

# A label value, followed either by ITK-SNAP's six fields and a quoted name, or by a name and an RGB or RGBA colour.
_LINE_PATTERN = re.compile(r'(-?\d+)\s+(?:(?:[\d.]+\s+){6}"(.*)"|(.+?)(?:\s+[\d.]+){3,4})')
_THOUSANDS_PATTERN = re.compile(r"\d{1,3}[.,]000")  # "2.000" could be label 2 or label 2000.
_PLACEHOLDER_NAMES = ("", "(none)")
_VALUE_COLUMN_ALIASES = ("labelvalue", "value", "number", "index", "id", "label")
_NAME_COLUMN_ALIASES = ("name", "labelname", "structure", "label")


def read_colour_table(source: ColourTableSource) -> dict[int, str]:
    """Return the name of each label value, from a colour table file or a mapping."""
    if isinstance(source, Mapping):
        return {int(label_value): str(name) for label_value, name in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The colour table is a {type(source).__name__}. Give a path, or a dictionary of names.")
    path = Path(source)
    text = read_text(path, "colour table")
    entries = _parse_delimited(text, path) if path.suffix.lower() in (".csv", ".tsv") else _parse_lines(text)
    names: dict[int, str] = {}
    for line_number, value_text, name in entries:
        label_value = parse_number(value_text)
        if label_value is None or not label_value.is_integer() or _THOUSANDS_PATTERN.fullmatch(value_text):
            line = text.split("\n")[line_number - 1].strip()
            raise InputError(
                f"Line {line_number} of the colour table ({path}) does not hold a label number and a name: "
                f"{line[:80]!r}. Write the number as plain digits, or save the table from Slicer's Colors module."
            )
        if names.setdefault(int(label_value), name) != name:
            raise InputError(f"The colour table ({path}) names label {label_value:.0f} twice. Remove one of the lines.")
    if not names:
        raise InputError(f"The colour table ({path}) has no entries. Check the path.")
    if all(parse_number(name) is not None for name in names.values()):
        raise InputError(f"The colour table ({path}) has numbers where names are expected. Add a column headed Name.")
    return {label_value: name for label_value, name in names.items() if name not in _PLACEHOLDER_NAMES}


def _parse_delimited(text: str, path: Path) -> list[_Entry]:
    """Use the columns that a header names, or else the first two, from the first row that starts with a number."""
    rows, value_column, name_column = split_rows(text, f"colour table ({path})"), 0, 1
    for row_index, (_, cells) in enumerate(rows):
        headings = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
        value_columns = [headings.index(alias) for alias in _VALUE_COLUMN_ALIASES if alias in headings]
        name_columns = [headings.index(alias) for alias in _NAME_COLUMN_ALIASES if alias in headings]
        name_columns = [column for column in name_columns if column not in value_columns[:1]]
        if value_columns and name_columns:
            rows = [row for row in rows[row_index + 1 :] if row[1] != cells]
            value_column, name_column = value_columns[0], name_columns[0]
            break
        if parse_number(cells[0]) is not None:
            rows = rows[row_index:]
            break
    return [
        (line_number, cells[value_column], cells[name_column])
        if len(cells) > max(value_column, name_column)
        else (line_number, "", "")
        for line_number, cells in rows
    ]


def _parse_lines(text: str) -> list[_Entry]:
    """Parse a table whose fields are separated by white space."""
    entries = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if match := _LINE_PATTERN.fullmatch(line):
            # Slicer writes a space as an underscore, and older releases put quotes around a name.
            entries.append((line_number, match[1], (match[2] or match[3] or "").strip("'").replace("_", " ")))
        else:
            entries.append((line_number, "", ""))
    return entries
