"""The report of a list of pairs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol
from urllib.parse import quote

from ..core.table import Cell, Table
from ..core.verdict import Finding, Verdict
from .descriptors import Summary
from .formatting import format_length
from .page import Html, escape_html, render_element, render_page, render_paragraph, render_table, render_verdict
from .viewer.thumbnails import GalleryItem, render_gallery

VALUE_TITLES = {
    "error_radius_mm": "Error radius, mm",
    "edge_agreement": "Edge agreement",
    "max_target_radius_mm": "Largest radius at targets, mm",
    "mean_tre_mm": "Mean TRE, mm",
    "dice": "Dice",
    "folded_fraction": "Folded fraction",
}
EXPLANATION = (
    "The pairs are sorted by risk: by verdict, then by typical error radius. A picture or a name opens that pair's "
    "report. Edge agreement is 1 if perfect and 0 by chance."
)


class PairRow(Protocol):
    """What the report reads of each pair. ``directory`` is relative to the report, or ``None`` for a refused pair."""

    @property
    def name(self) -> str: ...
    @property
    def verdict(self) -> Verdict: ...
    @property
    def findings(self) -> Sequence[Finding]: ...
    @property
    def values(self) -> Mapping[str, float | None]: ...
    @property
    def directory(self) -> str | None: ...
    @property
    def thumbnail(self) -> str | None: ...


def render_batch_report(summary: Summary, rows: Sequence[PairRow]) -> str:
    """Render a gallery by decreasing risk, and one table for each order, so that the page needs no script."""
    by_agreement = sorted(rows, key=lambda row: row.values.get("edge_agreement") or 0.0)
    by_radius = sorted(by_agreement, key=lambda row: -(row.values.get("error_radius_mm") or math.inf))
    by_risk = sorted(by_radius, key=lambda row: -row.verdict.rank)
    orders = {
        "By verdict, worst first": by_risk,
        "By error radius, largest first": by_radius,
        "By edge agreement, weakest first": by_agreement,
        "In the list's order": rows,
    }
    value_names = [name for name in VALUE_TITLES if any(row.values.get(name) is not None for row in rows)]
    columns = ["Pair", "Verdict", *(VALUE_TITLES[name] for name in value_names), "Why not ok"]
    parts = [render_verdict(str(summary.verdict), summary.headline, []), render_paragraph(EXPLANATION)]
    parts.append(render_gallery([_build_gallery_item(row) for row in by_risk]))
    for index, (title, ordered_rows) in enumerate(orders.items()):
        table = render_table(Table(columns, [_build_cells(row, value_names) for row in ordered_rows]), 2)
        attributes = 'name="order" open' if index == 0 else 'name="order"'
        parts.append(Html(f"<details {attributes}>{render_element('summary', title)}{table}</details>"))
    return render_page(summary.title, *parts)


def _build_link(row: PairRow) -> str | None:
    return None if row.directory is None else f"{quote(row.directory)}/report.html"


def _build_gallery_item(row: PairRow) -> GalleryItem:
    radius = row.values.get("error_radius_mm")
    caption = "" if radius is None or row.verdict == Verdict.FAILED else f"radius {format_length(radius)}"
    return GalleryItem(row.name, row.verdict, caption, row.thumbnail, _build_link(row))


def _build_cells(row: PairRow, value_names: Sequence[str]) -> list[Cell]:
    name = row.name
    if row.directory is not None:
        name = Html(f'<a href="{_build_link(row)}">{escape_html(row.name)}</a>')
    messages = " ".join(finding.message for finding in row.findings if finding.severity != Verdict.OK)
    return [name, row.verdict, *map(row.values.get, value_names), messages]
