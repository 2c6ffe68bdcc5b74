"""The HTML report of any result, rendered from its summary and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..core.table import Table
from ..core.verdict import Finding
from .charts import render_line_chart
from .descriptors import ChartOutput, Output, ScalarMapOutput, Summary, TableOutput, ViewerOutput
from .page import Html, render_page, render_paragraph, render_section, render_table, render_verdict
from .viewer.content import ViewerMap, mark_findings
from .viewer.rendering import render_map, render_viewer
from .viewer.sampling import SampledViewer


def render_report(summary: Summary, outputs: Sequence[Output], extra_sections: Sequence[Html] = ()) -> str:
    """Render the verdict, a section for each output with a title, ``extra_sections`` and the summary's details."""
    if summary.verdict is None:
        messages = [summary.headline, *(finding.message for finding in summary.findings)]
        parts = [render_paragraph(message) for message in messages]
    else:
        parts = [render_verdict(summary.verdict, summary.headline, [finding.message for finding in summary.findings])]
    parts += [render_paragraph(note) for note in summary.notes]
    renderer = _OutputRenderer(outputs, summary.findings)
    for title, section_outputs in itertools.groupby(outputs, key=lambda output: output.title):
        if title is not None:
            parts.append(render_section(title, *itertools.chain(*map(renderer.render_output, section_outputs))))
    parts += extra_sections
    if summary.details:
        details = Table(["Quantity", "Value"], list(summary.details.items()))
        parts.append(render_section("Details", render_table(details)))
    return render_page(summary.title, *parts)


class _OutputRenderer:
    """Renders the outputs of one result, whose scalar maps are drawn over the images of its `ViewerOutput`."""

    def __init__(self, outputs: Sequence[Output], findings: Sequence[Finding]) -> None:
        self.outputs, self.findings = outputs, findings
        self.map_outputs = [output for output in outputs if isinstance(output, ScalarMapOutput) and output.title]

    @cached_property
    def viewer(self) -> SampledViewer:
        content = next(output for output in self.outputs if isinstance(output, ViewerOutput)).load()
        maps = [
            ViewerMap(
                output.legend,
                (output.load_preview or output.load)(),
                output.limits,
                output.marks_maximum,
                output.transparent_minimum,
            )
            for output in self.map_outputs
        ]
        markers = [*mark_findings(self.findings), *content.markers]
        return SampledViewer(replace(content, maps=[*maps, *content.maps], markers=markers))

    def render_output(self, output: Output) -> list[Html]:
        parts = [render_paragraph(output.description)] if output.description else []
        match output:
            case ViewerOutput():
                return [*parts, render_viewer(self.viewer)]
            case ScalarMapOutput():
                return parts + render_map(self.viewer, self.map_outputs.index(output))
            case TableOutput():
                return [*parts, render_table(output.load())]
            case ChartOutput():
                return [*parts, self.render_chart(output)]
        raise TypeError(f"The report cannot display a {type(output).__name__} (title={output.title!r}).")

    def render_chart(self, chart: ChartOutput) -> Html:
        tables = (output for output in self.outputs if isinstance(output, TableOutput))
        table = next(output for output in tables if output.key == chart.table_key).load()
        columns = dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))
        series = {name: columns[name] for name in chart.y_columns}
        return render_line_chart(columns[chart.x_column], series, chart.x_title, chart.y_title, chart.y_title)
