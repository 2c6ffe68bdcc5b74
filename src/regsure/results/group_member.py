"""One image of a group result, and its stored form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import SimpleITK as sitk

from ..core.errors import InputError
from ..files.records import Record
from ..images.grid import Grid
from ..images.resampling import resample_output
from .estimate_source import EstimateSource, SavedDeformation, get_transform
from .findings import HasFindings, decode_findings, encode_findings
from .linear import LinearEstimate
from .stored import StoredResult


@dataclass(frozen=True, kw_only=True, eq=False)
class Member(HasFindings):
    """The verdict of one image of a group.

    Attributes
    ----------
    name : str
    findings, verdict, reasons
        As on `Result`.
    agreement : float
        The correlation of its edge orientations with the other images': 1 is perfect, 0 is chance.
    overlap : float
        The fraction of the anatomy over which that was measured.
    outlier : bool
        Whether it agrees far less than the other images do, or was left out of the template.
    in_template : bool
        Whether it contributes to the template.
    missing : int
        The number of its voxels without data.
    estimate_source : EstimateSource
        The source of its entry in ``GroupResult.estimates``.
    read_image, read_aligned : callable or None
        Read the input image, or the aligned image of a saved result. A saved result does not refer to its inputs.
    """

    name: str
    agreement: float
    overlap: float
    outlier: bool
    in_template: bool
    missing: int
    estimate_source: EstimateSource = field(repr=False)
    read_image: Callable[[], sitk.Image] | None = field(default=None, repr=False)
    read_aligned: Callable[[], sitk.Image] | None = field(default=None, repr=False)

    @property
    def has_aligned_image(self) -> bool:
        """Whether `load_aligned` can succeed."""
        return self.read_image is not None or self.read_aligned is not None

    def load_image(self) -> sitk.Image:
        """Read the input image as it is stored."""
        if self.read_image is None:
            raise InputError(
                f"A saved result does not contain the image {self.name}. Save the group with `aligned`, or resample "
                "the original with its transform."
            )
        return self.read_image()

    def load_aligned(self, grid: Grid, interpolation: str | None) -> sitk.Image:
        """Return the image on the template's ``grid``."""
        if self.read_aligned is not None:
            return self.read_aligned()
        return resample_output(
            self.load_image(), grid, get_transform(self.estimate_source), interpolation=interpolation
        )

    def to_record(self, level: float) -> Record:
        """Return the member's entry in ``result.json``, without its file names. Intervals are at ``level``."""
        record = {
            "name": self.name,
            "verdict": self.verdict,
            "reasons": self.reasons,
            "findings": encode_findings(self.findings),
            "agreement": self.agreement,
            "overlap": self.overlap,
            "outlier": self.outlier,
            "in_template": self.in_template,
            "missing": self.missing,
        }
        if isinstance(pose := self.estimate_source, LinearEstimate):
            return pose.encode_estimate(level) | {"typical_error_radius_mm": pose.typical_radius(level)} | record
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any], group_record: Record, grid: Grid, stored: StoredResult) -> Member:
        """Reverse `to_record`. ``record`` also has the file names, and is an entry of ``group_record``."""
        estimate_source: EstimateSource
        if group_record["model"] == "elastic":
            estimate_source = SavedDeformation(stored, PurePosixPath(record["transform"]).stem)
        else:
            # Version 1 stores these keys once for the group, or not at all.
            defaults = {key: group_record[key] for key in ("model", "centre", "metric", "final_metric")} | {
                "undetermined": (),
                "metric_value": None,
                "spacing": float(grid.spacing.min()),
                "edge_agreement": record["agreement"],
                "residual": None,
            }
            estimate_source = LinearEstimate.decode_estimate(
                {**defaults, **record, "missing": (0, record["missing"])}, grid
            )
        return cls(
            name=record["name"],
            findings=decode_findings(record),
            agreement=record["agreement"],
            overlap=record["overlap"],
            outlier=record["outlier"],
            in_template=record["in_template"],
            missing=record["missing"],
            estimate_source=estimate_source,
            read_aligned=partial(stored.read_image, record["aligned"]) if "aligned" in record else None,
        )
