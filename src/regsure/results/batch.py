"""The result of one job on a list of pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.table import Table
from ..core.verdict import Finding, Verdict
from ..files.records import RESULT_FILE, Record
from ..outputs.descriptors import FileOutput, Output, Summary, TableOutput
from ..outputs.formatting import format_verdict_counts
from .base import REPORT_FILE, Result
from .findings import HasFindings, decode_findings, encode_findings
from .loading import load_result
from .stored import StoredResult

MAX_LISTED_PAIRS = 10  # In the printed summary. The table has all.
LEADING_VALUE_NAMES = ("error_radius_mm", "edge_agreement")  # Columns of pairs.csv that every job has.


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchRow(HasFindings):
    """One pair of a list.

    Attributes
    ----------
    name : str
        The pair's name.
    fixed, moving : str or None
        The images' file names, unless the list names the pair.
    values : mapping of str to float
        The values of the pair's summary, such as ``error_radius_mm``.
    directory : str or None
        The pair's own result, relative to the batch's directory. It is ``None`` if the pair's inputs were refused.
    thumbnail : str or None
        A picture of the alignment as a ``data:`` URI. It is saved only in the report.
    """

    name: str
    fixed: str | None
    moving: str | None
    values: Mapping[str, float | None]
    directory: str | None
    thumbnail: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BatchResult(Result):
    """What a command writes for a CSV list of pairs. Its findings are those of the pairs that are not ``ok``.

    Attributes
    ----------
    job : str
        The command's name.
    rows : tuple of BatchRow
        One for each pair, in the order of the list.
    pair_directories : mapping of str to Path
        Where each row's ``directory`` is on disk before the batch is saved.

    Examples
    --------
    >>> import subprocess, sys
    >>> command = [sys.executable, "-m", "regsure", "rigid", "pairs.csv", "-o", "pair-results"]
    >>> process = subprocess.run(command, capture_output=True)
    >>> regsure.load_result("pair-results", regsure.BatchResult).load_pair(0).model
    'rigid'
    """

    FORMAT_NAME = "pairs"
    FORMAT_VERSION = 2

    job: str
    rows: tuple[BatchRow, ...]
    pair_directories: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, job: str, rows: list[BatchRow], pair_directories: Mapping[str, Path]) -> BatchResult:
        """Collect the rows' findings into one result."""
        findings = tuple(
            Finding(finding.code, finding.severity, f"{row.name}: {finding.message}", finding.values)
            for row in rows
            for finding in row.findings
            if finding.severity != Verdict.OK
        )
        return cls(job=job, rows=tuple(rows), pair_directories=pair_directories, findings=findings)

    def load_pair(self, index: int) -> Result:
        """Load the result of the pair in row ``index``, counted from 0."""
        row = self.rows[index]
        if row.directory is None:
            raise InputError(f"The pair {row.name!r} has no result, because its inputs were refused: {row.reasons[0]}")
        if self.stored is None:
            return load_result(self.pair_directories[row.directory])
        return load_result(self.stored.get_path(f"{row.directory}/{RESULT_FILE}"))

    def build_summary(self) -> Summary:
        lines = [f"  {row.name}: {row.verdict}" for row in self.rows if row.verdict != Verdict.OK]
        if (omitted_count := len(lines) - MAX_LISTED_PAIRS) > 0:
            lines[MAX_LISTED_PAIRS:] = [f"  and {omitted_count} more"]
        noun = "pair" if len(self.rows) == 1 else "pairs"
        return Summary(
            title=f"List of pairs: {self.job}",
            headline=f"{len(self.rows)} {noun}: {format_verdict_counts([row.verdict for row in self.rows])}",
            verdict=self.verdict,
            notes=lines,
        )

    def list_outputs(self) -> list[Output]:
        pair_files = [
            FileOutput(file_name=f"{row.directory}/{path.name}", load=partial(_load_pair_file, path, row.name))
            for row in self.rows
            if row.directory is not None and row.directory in self.pair_directories
            for path in sorted(self.pair_directories[row.directory].iterdir())
        ]
        return [TableOutput(file_name="pairs.csv", key="pairs", load=self.build_table), *pair_files]

    def build_table(self) -> Table:
        """Build the table of ``pairs.csv``, with one row for each pair."""
        value_names = dict.fromkeys(name for row in self.rows for name in row.values)
        extra_names = [name for name in value_names if name not in LEADING_VALUE_NAMES]
        columns = ["name", "fixed", "moving", "verdict", *LEADING_VALUE_NAMES, "folder", "reasons", "codes"]
        rows = [
            [
                *(row.name, row.fixed, row.moving, row.verdict),
                *map(row.values.get, LEADING_VALUE_NAMES),
                row.directory,
                " ".join(row.reasons),
                " ".join(finding.code for finding in row.findings if finding.severity != Verdict.OK),
                *map(row.values.get, extra_names),
            ]
            for row in self.rows
        ]
        return Table([*columns, *extra_names], rows)

    def render_report(self) -> str:
        from ..outputs.batch_report import render_batch_report

        return render_batch_report(self.build_summary(), self.rows)

    def to_record(self) -> Record:
        return {"job": self.job, "pairs": [_encode_row(row) for row in self.rows]}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> BatchResult:
        return cls.from_rows(record["job"], [_decode_row(entry) for entry in record["pairs"]], {})


def _load_pair_file(path: Path, pair_name: str) -> Path | str:
    """Return a file to copy or, for the report, its text with the pair's name as the title."""
    from ..outputs.page import set_case_title

    return set_case_title(path.read_text("utf-8"), pair_name) if path.name == REPORT_FILE else path


def _encode_row(row: BatchRow) -> Record:
    return {
        "name": row.name,
        "fixed": row.fixed,
        "moving": row.moving,
        "verdict": row.verdict,
        **{name: row.values.get(name) for name in LEADING_VALUE_NAMES},
        "folder": row.directory,
        "reasons": row.reasons,
        "findings": encode_findings(row.findings),
        "summary": row.values,
    }


def _decode_row(entry: Mapping[str, Any]) -> BatchRow:
    return BatchRow(
        name=entry["name"],
        fixed=entry["fixed"],
        moving=entry["moving"],
        findings=decode_findings(entry),
        values=entry.get("summary", {name: entry[name] for name in LEADING_VALUE_NAMES}),
        directory=entry["folder"],
    )
