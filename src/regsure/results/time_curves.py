"""Time-intensity curves of the labels of a region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.table import Cell, Table
from ..files.image_files import ImageSource
from ..files.label_files import read_label_file
from ..files.records import Record
from ..images.grid import Grid
from ..images.volume import resample_mask
from ..outputs.descriptors import ChartOutput, Output, Summary, TableOutput
from ..series.time_curves import compute_region_mean
from .base import Result
from .stored import StoredResult

CURVE_FILE = "curve.csv"
TIME_COLUMNS = ("frame", "time (s)")
MAX_LABEL_COUNT = 256  # More values suggest an intensity image, not a label map.
MAX_PLOTTED_CURVE_COUNT = 8  # More lines cannot be told apart.

type Regions = Mapping[str, np.ndarray]
"""The flat voxel indices of each label, by its name."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TimeCurves(Result):
    """The result of `measure_time_curves`.

    Attributes
    ----------
    table : Table
        A row for each frame: its index, its time in seconds, and the mean intensity of each label.

    Examples
    --------
    >>> motion = regsure.correct_motion(["fixed.nii.gz", "moving.nii.gz"], model="rigid")
    >>> len(regsure.measure_time_curves(motion).table.rows)
    2
    """

    FORMAT_NAME = "curves"
    FORMAT_VERSION = 1

    table: Table

    def build_summary(self) -> Summary:
        curve_count = len(list_curve_columns(self.table, "after"))
        return Summary(
            title="Time-intensity curves", headline=f"{curve_count} region(s) in {len(self.table.rows)} frames"
        )

    def list_outputs(self) -> list[Output]:
        return list_curve_outputs(self.table)

    def to_record(self) -> Record:
        return {"columns": self.table.columns, "rows": self.table.rows}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> TimeCurves:
        return cls(table=Table(record["columns"], record["rows"]))


def read_regions(source: ImageSource, grid: Grid) -> Regions:
    """Read each segment or non-zero integer value of ``source`` as one region on ``grid``.

    An image with fractional values is one region. An array of the grid's shape takes the grid's geometry.
    """
    label_file = read_label_file(source, "`region`", grid)
    layers, source_grid = list(label_file.channels), label_file.grid
    if isinstance(source, np.ndarray) and source_grid.size == grid.size:
        layers, source_grid = [layer.reshape(grid.shape) for layer in layers], grid
    labels: dict[str, tuple[int, float | None]] = {}
    for name, layer_index, value in label_file.segments or _list_label_values(layers, label_file.channel_names):
        labels[name if name not in labels else f"{name} ({len(labels) + 1})"] = layer_index, value
    regions = {}
    for name, (layer_index, value) in labels.items():
        layer = layers[layer_index]
        if (mask := np.nan_to_num(layer) > 0 if value is None else layer == value).any():
            image = source_grid.create_image(mask.astype(np.uint8))
            if image.GetDimension() > grid.dimension and image.GetDepth() == 1:
                image = image[:, :, 0]
            regions[name] = np.flatnonzero(resample_mask(grid, image, f"series (region {name})"))
    if not regions:
        raise InputError("`region` is empty: every voxel is 0. Paint the region, or leave it out.")
    return regions


def build_curve_table(
    regions: Regions, times: np.ndarray | None, frames_by_stage: Mapping[str, Sequence[sitk.Image] | None]
) -> Table:
    """Tabulate each region's mean in the frames of each stage, such as ``"before"``. ``None`` gives empty cells."""
    columns = [stage if len(regions) == 1 else f"{name} {stage}" for name in regions for stage in frames_by_stage]
    rows: list[list[Cell]] = []
    for index in range(max(len(frames or ()) for frames in frames_by_stage.values())):
        images = [None if frames is None else frames[index] for frames in frames_by_stage.values()]
        means = [
            None if image is None else compute_region_mean(image, voxel_indices)
            for voxel_indices in regions.values()
            for image in images
        ]
        rows.append([index, None if times is None else float(times[index]), *means])
    return Table([*TIME_COLUMNS, *columns], rows)


def list_curve_columns(table: Table, stage: str) -> list[str]:
    """List the columns of ``stage`` that have values."""
    columns = dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))
    return [name for name, cells in columns.items() if name.endswith(stage) and any(cell is not None for cell in cells)]


def get_time_column(table: Table) -> str:
    """Return the column for the horizontal axis of a chart: the time if it is known, and otherwise the frame."""
    return TIME_COLUMNS[0] if table.rows[0][1] is None else TIME_COLUMNS[1]


def list_curve_outputs(table: Table) -> list[Output]:
    """List the table of curves and its chart. With several regions, the chart shows only the corrected curves."""
    plotted_columns = list_curve_columns(table, "after")[:MAX_PLOTTED_CURVE_COUNT]
    if len(plotted_columns) == 1:
        plotted_columns = list_curve_columns(table, "before") + plotted_columns
    chart = ChartOutput(
        key="time-intensity plot",
        title="Curves",
        table_key="intensity",
        x_column=get_time_column(table),
        y_columns=plotted_columns,
        x_title=get_time_column(table).capitalize(),
        y_title="Mean intensity in the region",
    )
    return [TableOutput(file_name=CURVE_FILE, key="intensity", load=lambda: table), chart]


def _list_label_values(
    layers: Sequence[np.ndarray], layer_names: Sequence[str] | None
) -> list[tuple[str, int, float | None]]:
    """Return each label's name, layer and value. The value ``None`` stands for all positive voxels of the layer."""
    if len(layers) > 1 or layer_names is not None:
        names = layer_names or [f"channel {index + 1}" for index in range(len(layers))]
        return [(name, index, None) for index, name in enumerate(names)]
    values = np.unique(np.nan_to_num(layers[0]))
    if (values != np.rint(values)).any():
        return [("region", 0, None)]
    if len(values) > MAX_LABEL_COUNT + 1:
        raise InputError(
            f"`region` has {len(values)} different values, and the limit is {MAX_LABEL_COUNT} labels. Give a label map."
        )
    return [(f"label {int(value)}", 0, value) for value in values.tolist() if value != 0]
