"""A table of plain values, as results list them and CSV files store them."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

type Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    """Named columns and rows of plain values. ``None`` is an empty cell."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def to_csv(self) -> str:
        """Format the table as CSV text that a spreadsheet opens without evaluating any cell."""
        text = io.StringIO()
        csv.writer(text).writerows([_escape_formula(cell) for cell in row] for row in (self.columns, *self.rows))
        return text.getvalue()


def _escape_formula(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return "'" + cell if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
