"""The result of ``overlap``, its tables and its stored form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import numpy as np
import SimpleITK as sitk

from ..assessment.comparison import RegionComparison
from ..assessment.overlap_scores import LabelOverlap, MapAgreement, OverlapScores, convert_tanimoto_to_dice
from ..assessment.tolerance import Tolerance
from ..core.progress import Progress
from ..core.table import Cell, Table
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.records import Record
from ..outputs.descriptors import ChartOutput, Output, ScalarMapOutput, Summary, TableOutput
from .base import Result
from .findings import decode_findings
from .stored import StoredResult

DISAGREEMENT_FILE = "disagreement.nii.gz"
# Stored keys, which equal the names of public members.
SCALAR_KEYS = ("tanimoto", "dice", "standard_error", "weighting", "fuzzy")
LABEL_SCALAR_KEYS = (
    "label",
    "name",
    "tanimoto",
    "dice",
    "standard_error",
    "weight",
    "hausdorff",
    "hd95",
    "mean_surface_distance",
)
MAP_KEYS = ("name", "tanimoto", "outlier", "missing")
TOLERANCE_SCALAR_KEYS = ("mm", "tanimoto", "level", "distance")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Overlap(Result, OverlapScores):
    """The result of `overlap`.

    Attributes
    ----------
    tanimoto, dice : float
        Accumulated over labels and pairs of maps, from 0 to 1.
    standard_error, dice_error : float or None
        Jackknife standard errors of ``tanimoto`` and ``dice``; ``None`` for two maps.
    weighting : str
        How the labels were accumulated.
    labels : tuple of LabelOverlap
        Each label's overlap, volumes in mm³, centroids and distances in mm.
    absent : tuple of str
        Names of the labels that were declared or requested, and that no map has.
    maps : tuple of MapAgreement
        Each map's Tanimoto with the others.
    fuzzy : bool
        Whether any membership was fractional.
    spacing : tuple of float
        The voxel size of the scored grid, in mm, in (x, y, z) order.
    tolerance : Tolerance or None
        The overlap within the tolerance, if one was given.
    findings : tuple of Finding
        What was assumed, and what to check.

    Examples
    --------
    >>> import numpy as np
    >>> result = regsure.overlap([np.eye(4, dtype=int)] * 3)
    >>> result.dice, result.pairwise.shape, result.outliers
    (1.0, (3, 3), ())
    """

    FORMAT_NAME = "overlap"
    FORMAT_VERSION = 2

    comparison: RegionComparison | None = None

    def __repr__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        return (
            f"Overlap(tanimoto={self.tanimoto:.4f}{error}, dice={self.dice:.4f}, weighting={self.weighting!r}, "
            f"{len(self.maps)} maps, {len(self.labels)} labels)"
        )

    @property
    def dice_error(self) -> float | None:
        """The standard error of ``dice``, by the delta method."""
        return None if self.standard_error is None else 2 * self.standard_error / (1 + self.tanimoto) ** 2

    @property
    def outliers(self) -> tuple[str, ...]:
        """The names of the maps that agree far less with the others than those do."""
        return tuple(row.name for row in self.maps if row.outlier)

    @property
    def notes(self) -> tuple[str, ...]:
        """The message of each finding."""
        return self.reasons

    @property
    def pairwise(self) -> np.ndarray | None:
        """The Tanimoto of every two maps, shape (map_count, map_count); NaN where both are empty.

        It is computed on first use. It is ``None`` in the overlaps of a group result.
        """
        if self.comparison is not None:
            return self.comparison.get_pairwise_matrix(Progress())
        matrix = None if self.stored is None else self.stored.record["pairwise"]
        return None if matrix is None else np.array(matrix, float)

    @property
    def disagreement(self) -> sitk.Image | None:
        """The fraction of pairs of maps that label each voxel differently, as a float32 image.

        It is computed on first use. It is ``None`` in the overlaps of a group result.
        """
        if self.comparison is not None:
            return self.comparison.get_disagreement(Progress())
        return self.stored.read_image(DISAGREEMENT_FILE) if self.stored and self._has_disagreement() else None

    def build_summary(self) -> Summary:
        error = "" if self.standard_error is None else f" (standard error {self.standard_error:.4f})"
        headline = (
            f"Tanimoto {self.tanimoto:.4f}{error}, Dice {self.dice:.4f}; maps: {len(self.maps)}, "
            f"labels: {len(self.labels)}, weighting: {self.weighting}"
        )
        notes = []
        if self.tolerance is not None:
            notes.append(f"Tanimoto within {self.tolerance.mm:g} mm: {self.tolerance.tanimoto:.4f}")
        details: dict[str, Cell] = {
            "Memberships": "fuzzy" if self.fuzzy else "crisp",
            "Voxel size, mm": " × ".join(f"{length:.3g}" for length in self.spacing),
        }
        if len(self.maps) == 2:
            notes.insert(0, f"Map 1 is {self.maps[0].name}, and map 2 is {self.maps[1].name}.")
        values = {"tanimoto": self.tanimoto, "dice": self.dice, "standard_error": self.standard_error}
        return Summary(
            title="Label overlap",
            headline=headline,
            findings=self.findings,
            notes=notes,
            values=values,
            details=details,
        )

    def list_outputs(self) -> Sequence[Output]:
        table_builders = {"labels": self.build_label_table, "summary": self._build_summary_table}
        if len(self.maps) > 2:
            table_builders["maps"] = partial(build_agreement_table, self.maps)
            if self.comparison is not None or self.pairwise is not None:
                table_builders["pairwise"] = self._build_pairwise_table
        if self.tolerance is not None:
            table_builders["tolerance"] = partial(_build_tolerance_table, self.tolerance)
        outputs: list[Output] = [
            TableOutput(file_name=f"{key}.csv", key=key, load=build_table)
            for key, build_table in table_builders.items()
        ]
        if self._has_disagreement():
            disagreement = ScalarMapOutput(
                file_name=DISAGREEMENT_FILE,
                key="disagreement",
                load=lambda: cast("sitk.Image", self.disagreement),
                legend="Disagreement",
                limits=(0.0, 1.0),
                transparent_minimum=True,
            )
            outputs.append(disagreement)
        if self.tolerance is not None:
            curve = ChartOutput(
                key="tolerance curve",
                title="Tolerance",
                description="A voxel counts as shared if the other map has its label within the tolerance.",
                table_key="tolerance",
                x_column="tolerance_mm",
                y_columns=["tanimoto", "dice"],
                x_title="Tolerance, mm",
                y_title="Overlap",
            )
            outputs.append(curve)
        return outputs

    def render_report(self) -> str:
        from ..outputs.overlap_report import render_agreement, render_disagreement, render_label_scores
        from ..outputs.report import render_report

        sections = [
            render_label_scores(
                [row.name for row in self.labels],
                [row.tanimoto for row in self.labels],
                [row.standard_error or 0 for row in self.labels],
                self.build_label_table(),
            )
        ]
        if len(self.maps) > 2:
            sections.append(render_agreement(build_agreement_table(self.maps), self.pairwise))
        if (disagreement := self.disagreement) is not None:
            sections.append(render_disagreement(disagreement))
        return render_report(self.build_summary(), self.list_outputs(), sections)

    def build_label_table(self) -> Table:
        """Build ``labels.csv``: one row for each label. Columns without any value are left out."""
        volume_unit = f"mm{len(self.spacing)}"
        return build_sparse_table([_list_label_cells(row, volume_unit) for row in self.labels])

    def to_record(self) -> Record:
        matrix = self.pairwise
        return {
            **{key: getattr(self, key) for key in SCALAR_KEYS},
            "dice_error": self.dice_error,
            "labels": [_encode_label(row) for row in self.labels],
            "absent": self.absent,
            "maps": encode_agreement(self.maps),
            "outliers": self.outliers,
            "spacing": self.spacing,
            "pairwise": None if matrix is None else _convert_matrix_to_cells(matrix),
            "tolerance": _encode_tolerance(self.tolerance),
            "notes": self.notes,
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        return cls(
            **{key: record[key] for key in SCALAR_KEYS},
            labels=tuple(map(_decode_label, record["labels"])),
            absent=tuple(record["absent"]),
            maps=decode_agreement(record["maps"]),
            spacing=tuple(record["spacing"]),
            tolerance=_decode_tolerance(record["tolerance"]),
            findings=decode_notes(record),
        )

    def _has_disagreement(self) -> bool:
        return self.comparison is not None or (self.stored is not None and DISAGREEMENT_FILE in self.stored.file_names)

    def _build_summary_table(self) -> Table:
        rows: list[tuple[Cell, ...]] = [
            ("Tanimoto", self.tanimoto, self.standard_error),
            ("Dice", self.dice, self.dice_error),
        ]
        if (tolerance := self.tolerance) is not None:
            rows.append((f"Tanimoto within {tolerance.mm:g} mm", tolerance.tanimoto, None))
            rows.append((f"Tolerance at which the Tanimoto reaches {tolerance.level:g}, mm", tolerance.distance, None))
        return build_sparse_table([dict(zip(("measure", "value", "standard_error"), row, strict=True)) for row in rows])

    def _build_pairwise_table(self) -> Table:
        names, cells = [row.name for row in self.maps], _convert_matrix_to_cells(np.asarray(self.pairwise))
        return Table(["map", *names], [[name, *row] for name, row in zip(names, cells, strict=True)])


def build_sparse_table(rows: Sequence[dict[str, Cell]]) -> Table:
    """Build a table from rows with equal keys, without the columns that are ``None`` throughout."""
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    return Table(columns, [[row[column] for column in columns] for row in rows])


def _list_identity_cells(label: int | str, name: str) -> dict[str, Cell]:
    """Return the cells that identify a label in a table: its value, and its name if that says more."""
    if isinstance(label, str):
        return {"label": None, "name": name}
    return {"label": label, "name": None if name == str(label) else name}


def build_agreement_table(maps: Sequence[MapAgreement]) -> Table:
    """Build ``maps.csv``: each map's Tanimoto with the others."""
    rows = [[row.name, row.tanimoto, "yes" if row.outlier else "no"] for row in maps]
    return Table(["map", "tanimoto_with_the_rest", "outlier"], rows)


def encode_agreement(maps: Sequence[MapAgreement]) -> list[Record]:
    """Convert the agreement of each map to its stored form."""
    return [{key: getattr(row, key) for key in MAP_KEYS} for row in maps]


def decode_agreement(records: Sequence[Record]) -> tuple[MapAgreement, ...]:
    """Reverse `encode_agreement`."""
    return tuple(MapAgreement(**{key: record[key] for key in MAP_KEYS}) for record in records)


def decode_notes(record: Record) -> tuple[Finding, ...]:
    """Read the findings of an overlap or a model quality. Version 1 stored only their messages, as ``notes``."""
    if "findings" in record:
        return decode_findings(record)
    return tuple(Finding(FindingCode.UNCLASSIFIED, Verdict.OK, note) for note in record["notes"])


def _list_label_cells(row: LabelOverlap, volume_unit: str) -> dict[str, Cell]:
    cells = _list_identity_cells(row.label, row.name)
    cells |= {"tanimoto": row.tanimoto, "dice": row.dice, "standard_error": row.standard_error, "weight": row.weight}
    if len(row.volumes) == 2:
        cells |= {f"volume_1_{volume_unit}": row.volumes[0], f"volume_2_{volume_unit}": row.volumes[1]}
    elif row.volumes:  # A group result of version 1 has none.
        cells[f"mean_volume_{volume_unit}"] = sum(row.volumes) / len(row.volumes)
        cells["maps_with_label"] = sum(volume > 0 for volume in row.volumes)
    return cells | {
        "hausdorff_mm": row.hausdorff,
        "hd95_mm": row.hd95,
        "mean_surface_distance_mm": row.mean_surface_distance,
        "tanimoto_within_tolerance": row.tolerance.tanimoto if row.tolerance else None,
        "overlap_distance_mm": row.tolerance.distance if row.tolerance else None,
        "centroid_distance_mm": row.centroid_distance,
    }


def _build_tolerance_table(tolerance: Tolerance) -> Table:
    rows = [[distance, tanimoto, convert_tanimoto_to_dice(tanimoto)] for distance, tanimoto in tolerance.curve]
    return Table(["tolerance_mm", "tanimoto", "dice"], rows)


def _convert_matrix_to_cells(matrix: np.ndarray) -> list[list[float | None]]:
    return [[None if math.isnan(value) else value for value in row] for row in matrix.tolist()]


def _encode_label(row: LabelOverlap) -> Record:
    return {key: getattr(row, key) for key in LABEL_SCALAR_KEYS} | {
        "volumes": row.volumes,
        "centroids": row.centroids,
        "centroid_distance": row.centroid_distance,
        "tolerance": _encode_tolerance(row.tolerance),
    }


def _decode_label(record: Record) -> LabelOverlap:
    centroids = record.get("centroids", [None] * len(record["volumes"]))  # Version 1 has no centroids.
    return LabelOverlap(
        **{key: record[key] for key in LABEL_SCALAR_KEYS},
        volumes=tuple(record["volumes"]),
        centroids=tuple(None if centroid is None else tuple(centroid) for centroid in centroids),
        centroid_distance=record.get("centroid_distance"),
        tolerance=_decode_tolerance(record["tolerance"]),
    )


def _encode_tolerance(tolerance: Tolerance | None) -> Record | None:
    if tolerance is None:
        return None
    return {key: getattr(tolerance, key) for key in TOLERANCE_SCALAR_KEYS} | {"curve": tolerance.curve}


def _decode_tolerance(record: Record | None) -> Tolerance | None:
    if record is None:
        return None
    curve = tuple((distance, tanimoto) for distance, tanimoto in record["curve"])
    return Tolerance(**{key: record[key] for key in TOLERANCE_SCALAR_KEYS}, curve=curve)
