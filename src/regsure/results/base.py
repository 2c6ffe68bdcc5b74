"""The base class of every result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from ..core.errors import convert_allocation_errors
from ..files.paths import PathLike
from ..files.records import RESULT_FILE, Record, build_record
from ..files.result_directory import OutputFiles, write_result_directory
from ..outputs.descriptors import ContentOutput, Output, ReportOutput, Summary, ViewerOutput
from .findings import HasFindings, encode_findings
from .stored import StoredResult

REPORT_FILE = "report.html"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(HasFindings, ABC):
    """An immutable, picklable result. `save` writes the same files as the command, and `load_result` reads them.

    Attributes
    ----------
    findings : tuple of Finding
        What the checks found. Each has a stable ``code``, a ``severity``, a ``message`` and measured ``values``.
    verdict : Verdict
        The worst severity: ``"ok"``, ``"check"`` or ``"failed"``.
    reasons : tuple of str
        The findings' messages.
    input_paths : tuple of Path
        The files and directories that the result was computed from. `save` never replaces them, nor stores them.
    stored : StoredResult or None
        The directory that the result was loaded from. Its images are read from there on demand.

    Examples
    --------
    >>> result = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz")
    >>> directory = result.save("saved-result")
    >>> regsure.load_result(directory).verdict == result.verdict
    True
    """

    FORMAT_NAME: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]

    input_paths: tuple[Path, ...] = ()
    stored: StoredResult | None = None

    def __repr__(self) -> str:
        summary = self.build_summary()
        verdict = "" if summary.verdict is None else f"verdict='{summary.verdict}', "
        return f"{type(self).__name__}({verdict}{summary.headline})"

    @abstractmethod
    def build_summary(self) -> Summary:
        """Build the verdict, the headline and the scalar values."""

    @abstractmethod
    def list_outputs(self) -> Sequence[Output]:
        """List the images, transforms, tables and charts, the most important first. Nothing large is computed."""

    @abstractmethod
    def to_record(self) -> Record:
        """Return this format's keys of ``result.json``. `save` adds the header, the findings and the summary."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        """Reverse `to_record` for every version of the format. Other files are read through ``stored``."""

    def render_report(self) -> str:
        """Render ``report.html``: by default the summary and each output that has a title."""
        from ..outputs.report import render_report

        return render_report(self.build_summary(), self.list_outputs())

    def create_thumbnail(self) -> str | None:
        """Create a small picture of the alignment for a cohort's page, as a ``data:`` URI, if the result has one."""
        from ..outputs.viewer.thumbnails import create_thumbnail

        content = next((output.load() for output in self.list_outputs() if isinstance(output, ViewerOutput)), None)
        return create_thumbnail(content.fixed, content.frames[0].after) if content and content.frames else None

    def get_report_output(self) -> ReportOutput | None:
        """Return the report as an output. A loaded result returns the one that was saved, if there is one."""
        if self.stored is None:
            return ReportOutput(file_name=REPORT_FILE, key="report", load=self.render_report)
        if REPORT_FILE not in self.stored.file_names:
            return None
        read_report = partial(self.stored.get_path(REPORT_FILE).read_text, "utf-8")
        return ReportOutput(file_name=REPORT_FILE, key="report", load=read_report)

    def save(self, folder: PathLike, overwrite: bool = False, *, title: str | None = None) -> Path:
        """Write the files that the command writes, either all or none.

        Parameters
        ----------
        folder : path
            The output directory. It is created if necessary.
        overwrite : bool
            Replace an earlier result of the same kind. Inputs and files of other origin are never replaced.
        title : str, optional
            The name of the case, for the heading of the report.

        Returns
        -------
        Path
            The output directory.
        """
        files = dict(self.list_files())
        if title and (report := self.get_report_output()) is not None:
            from ..outputs.page import set_case_title

            files[REPORT_FILE] = lambda: set_case_title(report.load(), title)
        with convert_allocation_errors():
            return write_result_directory(folder, files, overwrite=overwrite, input_paths=self.input_paths)

    def list_files(self) -> OutputFiles:
        """List what `save` writes, by file name. A loaded result copies its files."""
        if self.stored is not None:
            stored_files = {name: partial(self.stored.get_path, name) for name in self.stored.file_names}
            return {**stored_files, RESULT_FILE: self.stored.record}
        loaders = {
            output.file_name: output.load
            for output in (*self.list_outputs(), self.get_report_output())
            if isinstance(output, ContentOutput) and output.file_name is not None
        }
        return {**loaders, RESULT_FILE: self._build_complete_record()}

    def _build_complete_record(self) -> Record:
        summary = self.build_summary()
        record = build_record(self.FORMAT_NAME, self.FORMAT_VERSION)
        if summary.verdict is not None:
            record |= {"verdict": summary.verdict, "reasons": self.reasons}
        record |= {"findings": encode_findings(self.findings), "summary": dict(summary.values)}
        return record | self.to_record()
