"""Scores of a transform against references that the user gives: corresponding landmarks and label maps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.table import Table
from ..files.point_files import PointList
from ..files.records import Record
from ..outputs.formatting import format_length


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceScores:
    """The target registration error (TRE) and the label overlap, each ``None`` without its reference.

    Attributes
    ----------
    landmarks : PointList or None
        The fixed landmarks.
    landmark_errors : ndarray, shape (n,), or None
        The distance in mm between each mapped fixed landmark and its moving landmark.
    dice : float or None
        The Dice coefficient, accumulated over the labels with equal weights.
    label_table : Table or None
        The overlap of each label.
    """

    landmarks: PointList | None = None
    landmark_errors: np.ndarray | None = None
    dice: float | None = None
    label_table: Table | None = None

    def list_values(self) -> dict[str, float]:
        """Return the scalar scores, by their columns in a batch table."""
        values = {}
        if self.landmark_errors is not None:
            values = {
                "mean_tre_mm": float(self.landmark_errors.mean()),
                "max_tre_mm": float(self.landmark_errors.max()),
            }
        return values if self.dice is None else values | {"dice": self.dice}

    def list_notes(self) -> list[str]:
        """Return one line for each score."""
        notes = []
        if (errors := self.landmark_errors) is not None:
            mean, maximum = format_length(errors.mean()), format_length(errors.max())
            notes.append(f"TRE at {len(errors)} landmarks: mean {mean}, maximum {maximum}.")
        if self.dice is not None:
            notes.append(f"Dice of the labels: {self.dice:.3f}.")
        return notes

    def to_record(self) -> Record:
        """Return the keys that this adds to ``result.json``."""
        record: Record = {"landmarks": None, "label_overlap": None}
        if self.landmarks is not None:
            record["landmarks"] = {**encode_points(self.landmarks), "errors_mm": self.landmark_errors}
        if self.label_table is not None:
            record["label_overlap"] = {
                "dice": self.dice,
                "columns": self.label_table.columns,
                "rows": self.label_table.rows,
            }
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ReferenceScores:
        """Reverse `to_record`. Version 1 of the formats has neither score."""
        landmarks, overlap = record.get("landmarks"), record.get("label_overlap")
        return cls(
            landmarks=None if landmarks is None else decode_points(landmarks),
            landmark_errors=None if landmarks is None else np.array(landmarks["errors_mm"], float),
            dice=None if overlap is None else overlap["dice"],
            label_table=None if overlap is None else Table(overlap["columns"], overlap["rows"]),
        )


def encode_points(points: PointList) -> Record:
    """Convert labelled points to their stored form."""
    return {"points": points.positions, "labels": points.labels}


def decode_points(record: Mapping[str, Any]) -> PointList:
    """Reverse `encode_points`."""
    return PointList(np.array(record["points"], float), record["labels"])
