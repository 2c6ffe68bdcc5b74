"""Read delimited text tables, as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import Counter
from pathlib import Path

from ..core.errors import InputError
from .paths import validate_input_path

# A comment starts with "# ", or with "#" and has no delimiter: "#1,2,3" is a row. "sep=" is Excel's delimiter hint.
_COMMENT_PATTERN = re.compile(r"#(\s|[^,;\t]*$)|sep=")


def read_text(path: Path, name: str) -> str:
    """Read a UTF-8 file, with or without a byte-order mark. ``name`` is used in messages."""
    validate_input_path(path, name)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The {name} ({path}) is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error
    except OSError as error:
        raise InputError(f"The {name} ({path}) cannot be opened: {error.strerror}. Check the path.") from error


def split_rows(text: str, name: str = "table") -> list[tuple[int, list[str]]]:
    """Split ``text`` into the line number and stripped cells of each row that is not blank or a comment.

    The delimiter is the first of tab, semicolon and comma that at least half of the rows contain.

    Raises
    ------
    InputError
        If a quotation mark is not closed, which would merge rows. ``name`` is used in the message.
    """
    lines = ["" if _COMMENT_PATTERN.match(line) else line for line in io.StringIO(text, newline=None)]
    unquoted_lines = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()]
    line_counts = Counter(character for line in unquoted_lines for character in set(line))
    delimiter = next((mark for mark in "\t;," if 2 * line_counts[mark] >= len(unquoted_lines)), ",")
    reader = csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                # A row that spans lines must be well formed. Within one line, a stray quotation mark loses no row.
                next(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            start = reader.line_num
            rows.append((start, [cell.replace("\0", "").strip() for cell in cells]))
    except csv.Error as error:
        raise InputError(
            f"Line {start + 1} of the {name} has a quotation mark that is not closed, or a cell that is too long "
            f"({error}). Correct that line."
        ) from error
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def parse_number(cell: str) -> float | None:
    """Parse a finite number with a decimal point or a decimal comma. Return ``None`` for other text."""
    try:
        value = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
