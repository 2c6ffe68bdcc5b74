"""Converts any result's summary and outputs to node contents. It needs no MRML, so it also runs in a worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import SimpleITK as sitk

from ..core.verdict import Finding, combine_verdicts
from ..files.segments import Segment, get_layers, get_segments
from ..images.grid import RAS_TO_LPS, Grid
from ..outputs.descriptors import (
    ChartOutput,
    EllipsoidsOutput,
    ImageOutput,
    Output,
    ReportOutput,
    ScalarMapOutput,
    SequenceOutput,
    Summary,
    TableOutput,
    TransformOutput,
)
from ..results.base import Result
from .job_request import DisplayConfig, JobRequest
from .node_content import (
    ChartContent,
    EllipsoidsContent,
    Lazy,
    NodeContent,
    ScalarMapContent,
    SceneOutput,
    SegmentationContent,
    SegmentLayer,
    SequenceContent,
    TransformContent,
    VolumeContent,
)

_MAX_MAGNIFIED_SEMI_AXIS_MM = 10.0  # Visible in a view of a head or torso, without hiding the anatomy.
_POSITION_KEYS = ("x_mm", "y_mm", "z_mm")  # The values that locate a finding, in LPS.
_MAGNIFICATIONS = np.outer(10.0 ** np.arange(7), [1, 2, 5]).ravel()  # 1, 2, 5, 10, 20 and so on.
_COLOUR_RANGE_PERCENTILES = (0, 99.9)  # A few extreme voxels must not compress the colour range.
_COLOUR_RANGE_SAMPLE_COUNT = 100_000  # Voxels. Leaves 100 above the upper percentile.


def build_scene_output(request: JobRequest, result: Result, *, include_report: bool = False) -> SceneOutput:
    """Describe a node for each output of ``result`` that has a key. Large contents stay lazy."""
    display, summary = request.display, result.build_summary()
    outputs = [*result.list_outputs(), result.get_report_output() if include_report else None]
    keyed_outputs = {output.key: output for output in outputs if output is not None and output.key is not None}
    if display.omit_maps:
        keyed_outputs = {
            key: output for key, output in keyed_outputs.items() if not isinstance(output, ScalarMapOutput)
        }
    charts = {key: output for key, output in keyed_outputs.items() if isinstance(output, ChartOutput)}
    contents = {
        key: _convert_output(output, summary, display) for key, output in keyed_outputs.items() if key not in charts
    }
    # Charts come last, because each refers to the node of its table.
    contents |= {key: _convert_chart(chart, keyed_outputs[chart.table_key]) for key, chart in charts.items()}
    notes = [*map(format_finding, summary.findings), *summary.notes, *_describe_ellipsoids(contents), *display.notes]
    return SceneOutput(
        title=display.title,
        contents=contents,
        verdict=summary.verdict,
        headline=summary.headline,
        notes=notes,
        background_key=next((key for key, output in keyed_outputs.items() if _is_background(output)), None),
        background_node_id=display.background_node_id,
        input_node_ids=request.input_node_ids,
    )


def format_finding(finding: Finding) -> str:
    """Format a finding with the code under which the troubleshooting page lists it, and any position in RAS."""
    text = f"[{finding.code}] {finding.message}"
    if not finding.values.keys() >= set(_POSITION_KEYS):
        return text
    position = RAS_TO_LPS[:3, :3] @ [float(finding.values[key]) for key in _POSITION_KEYS]
    return f"{text} In Slicer, that is ({', '.join(f'{coordinate:.3g}' for coordinate in position)}) mm RAS."


def _is_background(output: Output) -> bool:
    return isinstance(output, ImageOutput | SequenceOutput) and output.is_background


def _convert_output(output: Output, summary: Summary, display: DisplayConfig) -> Lazy[NodeContent]:
    match output:
        case ImageOutput():
            return partial(_convert_image, output, display)
        case ScalarMapOutput():
            return partial(_convert_scalar_map, output)
        case TransformOutput():
            return partial(_convert_transform, output, summary, display)
        case TableOutput():
            return output.load_ras or output.load
        case EllipsoidsOutput():
            return _convert_ellipsoids(output, display.magnification)
        case SequenceOutput():
            return partial(_convert_sequence, output, display)
        case ReportOutput():
            return output.load
    raise TypeError(f"The output {output.key!r} is a {type(output).__name__}, which has no node type.")


def _convert_image(output: ImageOutput, display: DisplayConfig) -> VolumeContent | SegmentationContent:
    image = output.load()
    segments = get_segments(image, "output")
    if segments is None and output.label_names is not None:
        segments = [Segment(name, 0, label_value) for label_value, name in output.label_names.items() if label_value]
    if segments is None:
        return VolumeContent(image, display.label_source_ids.get(output.key or ""))
    grid, layers = Grid.from_image(image), []
    for layer_index, voxels in enumerate(get_layers(image)):
        layer_segments = [segment for segment in segments if segment.layer == layer_index]
        numbered_voxels = _renumber_labels(voxels, [segment.label_value for segment in layer_segments])
        layers.append(SegmentLayer(grid.create_image(numbered_voxels), [segment.name for segment in layer_segments]))
    return SegmentationContent(layers)


def _renumber_labels(voxels: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    """Replace ``label_values[index]`` with ``index + 1``. Every voxel must be 0 or one of ``label_values``."""
    values = np.array([0, *label_values])
    order = np.argsort(values)
    return order.astype(np.int16)[np.searchsorted(values[order], voxels)]


def _convert_scalar_map(output: ScalarMapOutput) -> ScalarMapContent:
    image = output.load()
    return ScalarMapContent(image, output.legend, output.limits or _compute_limits(image), output.transparent_minimum)


def _compute_limits(image: sitk.Image) -> tuple[float, float]:
    values = sitk.GetArrayViewFromImage(image).ravel()
    sample = values[:: values.size // _COLOUR_RANGE_SAMPLE_COUNT | 1]  # An even step could select only some columns.
    sample = sample[np.isfinite(sample)]
    minimum, maximum = np.percentile(sample, _COLOUR_RANGE_PERCENTILES).tolist() if sample.size else (0.0, 0.0)
    return minimum, maximum if maximum > minimum else minimum + 1


def _convert_transform(output: TransformOutput, summary: Summary, display: DisplayConfig) -> TransformContent:
    if output.findings is None:
        verdict, findings, sentences = summary.verdict, summary.findings, [f"{summary.headline}."]
    else:
        verdict, findings, sentences = combine_verdicts(output.findings), output.findings, []
    return replace(
        TransformContent.from_transform(output.load(), output.grid),
        aligned_node_id=None if output.source_index is None else display.source_node_ids[output.source_index],
        verdict=verdict,
        finding_codes=[finding.code for finding in findings],
        description=" ".join([f"{verdict}:", *sentences, *map(format_finding, findings)]),
    )


def _convert_chart(chart: ChartOutput, table: Output) -> ChartContent:
    """A chart names the columns of the LPS table. The RAS table has the same columns, some under other names."""
    ras_names = {}
    if isinstance(table, TableOutput) and table.load_ras is not None:
        ras_names = dict(zip(table.load().columns, table.load_ras().columns, strict=True))
    x_column, *y_columns = (ras_names.get(name, name) for name in (chart.x_column, *chart.y_columns))
    return ChartContent(chart.table_key, x_column, y_columns, chart.x_title, chart.y_title)


def _convert_ellipsoids(output: EllipsoidsOutput, magnification: float | None) -> EllipsoidsContent:
    semi_axes, lps_to_ras = output.load(), RAS_TO_LPS[:3, :3]
    if magnification is None:
        magnified_lengths = _MAGNIFICATIONS * np.linalg.norm(semi_axes, axis=1).max()
        magnification = float(_MAGNIFICATIONS[magnified_lengths <= _MAX_MAGNIFIED_SEMI_AXIS_MM].max(initial=1))
    return EllipsoidsContent(output.centres @ lps_to_ras, lps_to_ras @ semi_axes, magnification)


def _describe_ellipsoids(contents: Mapping[str, Lazy[NodeContent]]) -> Iterable[str]:
    for content in contents.values():
        if isinstance(content, EllipsoidsContent):
            size = "true size" if content.magnification == 1 else f"{content.magnification:g} times their true size"
            yield f"Ellipsoids are drawn at {size}."


def _convert_sequence(output: SequenceOutput, display: DisplayConfig) -> SequenceContent:
    if display.sequence_index is None:
        raise ValueError(f"The output {output.key!r} is a sequence, but the request has no `sequence_index`.")
    transform_outputs = [item for item in output.items if isinstance(item, TransformOutput)]
    # A sequence holds nodes of one class, so if any transform is non-linear, all are sampled as fields.
    is_linear = all(item.load().IsLinear() for item in transform_outputs)

    def convert_item(item: ImageOutput | TransformOutput) -> VolumeContent | TransformContent:
        if isinstance(item, ImageOutput):
            return VolumeContent(item.load())
        if is_linear or item.grid is None:
            return TransformContent.from_transform(item.load())
        return TransformContent.from_samples(item.load(), item.grid)

    return SequenceContent([partial(convert_item, item) for item in output.items], display.sequence_index)
