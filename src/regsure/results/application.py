"""The result of mapping an image or points through a transform."""

from __future__ import annotations

from dataclasses import dataclass, replace

import SimpleITK as sitk

from ..core.table import Table
from ..files.point_files import read_points
from ..files.points.delimited import parse_point_table
from ..files.points.markups import format_markups
from ..files.points.point_list import PointList
from ..files.records import Record
from ..files.tables import read_text
from ..outputs.descriptors import FileOutput, ImageOutput, Output, Summary, TableOutput
from .base import Result
from .stored import StoredResult

POINTS_FILE, MARKUPS_FILE = "points.csv", "points.mrk.json"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ApplyResult(Result):
    """The result of `apply_transform`. It has no report.

    Attributes
    ----------
    direction : str
        ``"moving-to-fixed"`` or ``"fixed-to-moving"``.
    output_name : str
        The name of the file that holds ``content``. Markups are also saved as ``points.mrk.json``.
    content : SimpleITK.Image or PointList
        The resampled image, or the mapped points: their ``positions``, shape (n, d), in LPS mm, and their ``labels``.

    Examples
    --------
    >>> result = regsure.apply_transform(sitk.TranslationTransform(3), "moving.nii.gz", reference="fixed.nii.gz")
    >>> regsure.load_result(result.save("applied-identity")).content.GetDimension()
    3
    """

    FORMAT_NAME = "apply"
    FORMAT_VERSION = 1

    direction: str
    output_name: str
    content: sitk.Image | PointList

    def build_summary(self) -> Summary:
        headline = f"Mapped {self.direction.replace('-', ' ')}: {self.output_name}"
        return Summary(title="Applied transform", headline=headline)

    def list_outputs(self) -> list[Output]:
        content = self.content
        if not isinstance(content, PointList):
            return [ImageOutput(file_name=self.output_name, key="resampled", load=lambda: content)]
        outputs: list[Output] = [TableOutput(file_name=POINTS_FILE, key="points", load=lambda: _build_table(content))]
        if content.markups is not None:
            outputs.append(FileOutput(file_name=MARKUPS_FILE, load=lambda: format_markups(content)))
        return outputs

    def get_report_output(self) -> None:
        return None

    def to_record(self) -> Record:
        return {"direction": self.direction, "output": self.output_name}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> ApplyResult:
        output_name = record["output"]
        content = _read_stored_points(stored) if output_name == POINTS_FILE else stored.read_image(output_name)
        return cls(direction=record["direction"], output_name=output_name, content=content)


def _build_table(points: PointList) -> Table:
    """Build the table of the coordinates, followed by the other columns of the source table."""
    table = points.to_table()
    rows = [[*row, *extra_cells] for row, *extra_cells in zip(table.rows, *points.extra_columns.values(), strict=True)]
    return Table([*table.columns, *points.extra_columns], rows)


def _read_stored_points(stored: StoredResult) -> PointList:
    name = "result's points"
    points = parse_point_table(read_text(stored.get_path(POINTS_FILE), name), name)
    if MARKUPS_FILE not in stored.file_names:
        return points
    return replace(points, markups=read_points(stored.get_path(MARKUPS_FILE), name, 3).markups)
