"""Descriptions of what a result contains. The directory, the report, the scene and the batch table read only these.

Geometry is in LPS mm. Large content is a callable, so that a consumer computes only what it uses, one item at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.table import Cell, Table
from ..core.verdict import Finding, Verdict
from ..images.grid import Grid
from .viewer.content import ViewerContent


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The short description of a result.

    Attributes
    ----------
    title : str
        The kind of result, such as ``"Rigid registration"``.
    headline : str
        One line with the main figure, without the verdict.
    verdict : Verdict or None
        ``None`` for a result that is a measurement and has no verdict.
    findings : sequence of Finding
        The findings to show under the headline.
    notes : sequence of str
        Further lines.
    values : mapping of str to float
        Scalar figures for batch tables, by column name. They are stored under ``summary`` in ``result.json``.
    details : mapping of str to str or float
        Settings and diagnostics for the last table of the report, by display name.
    """

    title: str
    headline: str
    verdict: Verdict | None = None
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    values: Mapping[str, float | None] = field(default_factory=dict)
    details: Mapping[str, Cell] = field(default_factory=dict)

    def format_text(self) -> str:
        """Format the lines that the command prints."""
        first_line = self.headline if self.verdict is None else f"{self.verdict}: {self.headline}"
        return "\n".join([first_line, *(f"  {finding.message}" for finding in self.findings), *self.notes])


@dataclass(frozen=True, kw_only=True, eq=False)
class Output:
    """One item of a result. Each consumer skips an output whose field for that consumer is ``None``.

    Attributes
    ----------
    file_name : str or None
        The path in the result directory, with forward slashes.
    key : str or None
        The key of the node in a Slicer scene.
    title : str or None
        The heading in the report. Consecutive outputs with one title share a section.
    description : str
        The text under the heading in the report.
    """

    file_name: str | None = None
    key: str | None = None
    title: str | None = None
    description: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class ContentOutput[Content](Output):
    """An output whose content ``load`` computes or reads. Only this kind can have a ``file_name``."""

    load: Callable[[], Content]


@dataclass(frozen=True, kw_only=True, eq=False)
class FileOutput(ContentOutput[Any]):
    """A file that is not displayed: a dict for ``.json``, named arrays for ``.npz``, text, bytes or a path to copy."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportOutput(ContentOutput[str]):
    """The HTML report."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageOutput(ContentOutput[sitk.Image]):
    """An intensity image or, with ``label_names`` by label value, a label map.

    The result's other images are displayed over the one with ``is_background``.
    """

    is_background: bool = False
    label_names: Mapping[int, str] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ScalarMapOutput(ContentOutput[sitk.Image]):
    """An image of a quantity, displayed in colour.

    Attributes
    ----------
    legend : str
        The quantity and its unit, such as ``"Error radius, mm"``.
    limits : (float, float) or None
        The range of the colour map. By default it follows the values.
    transparent_minimum : bool
        Whether values at the lower limit are transparent.
    load_preview : callable or None
        Returns the same map on a coarse grid, which is cheaper for the report.
    marks_maximum : bool
        Whether its maximum is the worst location, to which the report's viewer can jump.
    """

    legend: str
    limits: tuple[float, float] | None = None
    transparent_minimum: bool = False
    load_preview: Callable[[], sitk.Image] | None = None
    marks_maximum: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class TransformOutput(ContentOutput[sitk.Transform]):
    """A transform from points of ``grid`` to points of another image.

    Attributes
    ----------
    grid : Grid or None
        Where a non-linear transform is sampled for the scene.
    source_index : int or None
        The index of the input image that it aligns: 1 for the moving image of a pair, or a group member's index.
    findings : sequence of Finding or None
        The findings about this transform, if they are not those of the whole result.
    """

    grid: Grid | None = None
    source_index: int | None = None
    findings: Sequence[Finding] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class TableOutput(ContentOutput[Table]):
    """A table. If it has coordinates, ``load`` returns them in LPS and ``load_ras`` in RAS, for Slicer's users."""

    load_ras: Callable[[], Table] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ChartOutput(Output):
    """A line chart of columns of the `TableOutput` whose key is ``table_key``."""

    table_key: str
    x_column: str
    y_columns: Sequence[str]
    x_title: str
    y_title: str


@dataclass(frozen=True, kw_only=True, eq=False)
class SequenceOutput(Output):
    """One image or transform for each frame of a series. Their files are listed as separate outputs."""

    items: Sequence[ImageOutput] | Sequence[TransformOutput]
    is_background: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class EllipsoidsOutput(ContentOutput[np.ndarray]):
    """The confidence regions of target points, in the fixed image.

    ``centres`` has shape (n, d). ``load`` returns shape (n, d, d): each ellipsoid's semi-axes as columns, in mm.
    """

    centres: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class ViewerOutput(ContentOutput[ViewerContent]):
    """The images of the report's slice viewer. The report adds its scalar maps and its findings to them."""
