"""The report section that compares the members of a group."""

from __future__ import annotations

from collections.abc import Sequence

from .charts import render_bar_chart
from .page import Html, render_section

MAX_BAR_COUNT = 40  # Keeps the chart readable for a large cohort.


def render_agreement_section(names: Sequence[str], agreements: Sequence[float], is_outlier: Sequence[bool]) -> Html:
    """Render each member's edge agreement with the others as a bar, the weakest first."""
    weakest = sorted(range(len(names)), key=agreements.__getitem__)[:MAX_BAR_COUNT]
    selection = f"The {len(weakest)} weakest. " if len(weakest) < len(names) else ""
    chart = render_bar_chart(
        [names[member] for member in weakest],
        [agreements[member] for member in weakest],
        "Edge agreement with the other images",
        f"{selection}Outliers are red.",
        limits=(0, 1),
        marked=[bar_index for bar_index, member in enumerate(weakest) if is_outlier[member]],
    )
    return render_section("Weakest matches", chart)
