"""The results of ``model_quality`` and ``rank_registrations``, their tables and their stored forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import SimpleITK as sitk

from ..assessment.model_scores import MODE_STEPS, Mode, ModelScores, QualityConfig
from ..assessment.ranking import Rank
from ..core.table import Cell, Table
from ..files.records import Record, decode_grid, encode_grid
from ..images.grid import Grid
from ..outputs.descriptors import FileOutput, Output, Summary, TableOutput
from .base import Result
from .findings import encode_findings
from .overlap import decode_notes
from .stored import StoredResult

if TYPE_CHECKING:
    from ..outputs.page import Html

MODE_SLICES_FILE = "modes.npz"
# Stored keys, which equal the names of public members and options.
SCORE_KEYS = ("specificity", "specificity_error", "generalisation", "generalisation_error")
SETTING_KEYS = ("samples", "modes", "distance", "radius", "neighbourhood", "blur", "normalise", "voxels", "seed")
RANK_KEYS = (
    "rank",
    "name",
    "specificity_gap",
    "specificity_gap_error",
    "generalisation_gap",
    "generalisation_gap_error",
)

COMPARABILITY_NOTE = "Lower is better. Scores are comparable only for the same images, region and settings."
SCORE_DEFINITION = (
    "Specificity is the mean distance from an image drawn from the appearance model to the nearest original. "
    "Generalisation is the mean distance from an original to the nearest drawn image."
)
RANKING_RULE = (
    "A registration is clearly worse if its specificity exceeds that of the first by more than two paired standard "
    "errors, unless its generalisation is lower by as many."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ModelQuality(Result, ModelScores):
    """The result of `model_quality`. Lower is better.

    Distances are in standard deviations of each image or, with ``normalise=False``, in the images' own unit.

    Attributes
    ----------
    specificity, specificity_error : float
        Mean of ``to_original``, and its standard error.
    generalisation, generalisation_error : float
        Mean of ``to_sample``, and its standard error.
    to_original : ndarray, shape (samples,)
        Distance from each image drawn from the model to the nearest original. Release 0.1 did not store it.
    to_sample : ndarray, shape (image_count,)
        Distance from each original to the nearest drawn image.
    images : tuple of str
        Display name of each image.
    modes : tuple of Mode
        The modes of the model, largest first.
    settings : QualityConfig
        The options that were used.
    voxels : int
        Number of scored voxels.
    findings : tuple of Finding
        What was left out or approximated.

    Examples
    --------
    >>> images = ["fixed.nii.gz", "moving.nii.gz"]
    >>> transforms = [regsure.register_rigid(images[0], image).transform for image in images]
    >>> regsure.model_quality(images, transforms, images[0], samples=10).to_sample.shape
    (2,)
    """

    FORMAT_NAME = "quality"
    FORMAT_VERSION = 2

    def __repr__(self) -> str:
        return (
            f"ModelQuality(specificity={self.specificity:.4g} ± {self.specificity_error:.2g}, "
            f"generalisation={self.generalisation:.4g} ± {self.generalisation_error:.2g}, {len(self.images)} images)"
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """The message of each finding."""
        return self.reasons

    def build_summary(self) -> Summary:
        settings = self.settings
        shuffle = f"shuffle, over a {settings.neighbourhood} of radius {settings.radius:g} voxels"
        return Summary(
            title="Model quality",
            headline=(
                f"Specificity {self.specificity:.4g} (standard error {self.specificity_error:.2g}), "
                f"generalisation {self.generalisation:.4g} ({self.generalisation_error:.2g})"
            ),
            findings=self.findings,
            notes=[COMPARABILITY_NOTE],
            values={key: getattr(self, key) for key in SCORE_KEYS},
            details={
                "Images": len(self.images),
                "Modes": len(self.modes),
                "Samples": settings.samples,
                "Scored voxels": self.voxels,
                "Distance": shuffle if settings.distance == "shuffle" else "root mean square",
                "Unit": "each image's standard deviation" if settings.normalise else "the images' own intensity",
            },
        )

    def list_outputs(self) -> Sequence[Output]:
        summary_rows = [
            ("Specificity", self.specificity, self.specificity_error),
            ("Generalisation", self.generalisation, self.generalisation_error),
        ]
        image_rows = list(zip(self.images, self.to_sample.tolist(), strict=True))
        mode_rows = [(number, mode.variance_share, mode.shape_share) for number, mode in enumerate(self.modes, 1)]
        return [
            _build_table_output("summary", Table(["measure", "value", "standard_error"], summary_rows)),
            _build_table_output("images", Table(["image", "distance_to_nearest_sample"], image_rows)),
            _build_table_output("modes", Table(["mode", "share_of_variance", "share_that_is_shape"], mode_rows)),
            FileOutput(file_name=MODE_SLICES_FILE, load=lambda: _encode_mode_slices([self])),
        ]

    def render_report(self) -> str:
        from ..outputs.page import render_paragraph, render_section
        from ..outputs.quality_report import render_image_distances
        from ..outputs.report import render_report

        sections = [
            render_paragraph(SCORE_DEFINITION),
            render_image_distances(self.images, self.to_sample),
            render_section("Modes of the model", *_render_modes(self.modes)),
        ]
        return render_report(self.build_summary(), self.list_outputs(), sections)

    def to_record(self) -> Record:
        first_slice = next((mode.slices[0] for mode in self.modes if mode.slices), None)
        return {
            **{key: getattr(self, key) for key in SCORE_KEYS},
            "to_original": self.to_original,
            "to_sample": self.to_sample,
            "images": self.images,
            "modes": [{"variance_share": mode.variance_share, "shape_share": mode.shape_share} for mode in self.modes],
            "mode_grid": None if first_slice is None else encode_grid(Grid.from_image(first_slice)),
            "settings": {key: getattr(self.settings, key) for key in SETTING_KEYS},
            "voxels": self.voxels,
            "notes": self.notes,
            "findings": encode_findings(self.findings),
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        return cls.from_arrays(record, _read_mode_slices(stored), 0)

    @classmethod
    def from_arrays(cls, record: Record, mode_slices: Mapping[str, np.ndarray], registration_index: int) -> Self:
        """Reverse `to_record`, with the slices that ``modes.npz`` holds for one registration, if any."""
        modes = []
        for mode_index, entry in enumerate(record["modes"]):
            arrays = mode_slices.get(f"{registration_index}-{mode_index}", ())
            slices = tuple(decode_grid(record["mode_grid"]).create_image(array) for array in arrays)
            modes.append(Mode(entry["variance_share"], entry["shape_share"], slices))
        return cls(
            **{key: record[key] for key in SCORE_KEYS},
            to_original=np.array(record.get("to_original", []), float),
            to_sample=np.array(record["to_sample"], float),
            images=tuple(record["images"]),
            modes=tuple(modes),
            settings=QualityConfig(**{key: record["settings"][key] for key in SETTING_KEYS}),
            voxels=record["voxels"],
            findings=decode_notes(record),
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Ranking(Result):
    """The result of `rank_registrations`.

    Attributes
    ----------
    rows : tuple of Rank
        One for each registration, the lowest specificity first, with its ``name``, ``quality`` and ``clearly_worse``.
    findings : tuple of Finding
        What was left out or approximated. It is the same for all registrations.

    Examples
    --------
    >>> import SimpleITK as sitk
    >>> images = ["fixed.nii.gz", "moving.nii.gz"]
    >>> ranking = regsure.rank_registrations(images, {"none": [sitk.Transform()] * 2}, images[0], samples=10)
    >>> [(row.rank, row.name) for row in ranking.rows]
    [(1, 'none')]
    """

    FORMAT_NAME = "ranking"
    FORMAT_VERSION = 2

    rows: tuple[Rank[ModelQuality], ...]

    def __repr__(self) -> str:
        return "Ranking(" + ", ".join(f"{row.name}: {row.quality.specificity:.4g}" for row in self.rows) + ")"

    def build_summary(self) -> Summary:
        lines = [f"{row.rank}. {row.name}: {row.quality.build_summary().headline}" for row in self.rows]
        first_summary = self.rows[0].quality.build_summary()
        return Summary(
            title="Registrations ranked by model quality",
            headline=lines[0],
            findings=self.findings,
            notes=[*lines[1:], COMPARABILITY_NOTE],
            values=first_summary.values,
            details=first_summary.details,
        )

    def list_outputs(self) -> Sequence[Output]:
        return [
            _build_table_output("ranking", self._build_table()),
            FileOutput(
                file_name=MODE_SLICES_FILE, load=lambda: _encode_mode_slices([row.quality for row in self.rows])
            ),
        ]

    def render_report(self) -> str:
        from ..outputs.overlap_report import render_csv_table
        from ..outputs.page import render_paragraph, render_section
        from ..outputs.quality_report import render_score_bars
        from ..outputs.report import render_report

        scores = {
            "Specificity": [(row.quality.specificity, row.quality.specificity_error) for row in self.rows],
            "Generalisation": [(row.quality.generalisation, row.quality.generalisation_error) for row in self.rows],
        }
        ranking = render_section(
            "Ranking",
            render_paragraph(f"{SCORE_DEFINITION} {RANKING_RULE}"),
            render_csv_table(self._build_table()),
            render_score_bars([row.name for row in self.rows], scores),
        )
        modes = [
            render_section(f"First mode of {row.name}", *_render_modes(row.quality.modes[:1])) for row in self.rows
        ]
        return render_report(self.build_summary(), self.list_outputs(), [ranking, *modes])

    def to_record(self) -> Record:
        entries = [
            {key: getattr(row, key) for key in RANK_KEYS} | {"quality": row.quality.to_record()} for row in self.rows
        ]
        return {"registrations": entries}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        mode_slices = _read_mode_slices(stored)
        rows = tuple(
            Rank(
                **{key: entry[key] for key in RANK_KEYS},
                quality=ModelQuality.from_arrays(entry["quality"], mode_slices, index),
            )
            for index, entry in enumerate(record["registrations"])
        )
        return cls(rows=rows, findings=rows[0].quality.findings)

    def _build_table(self) -> Table:
        rows: list[list[Cell]] = []
        for row in self.rows:
            clearly_worse = "" if row.rank == 1 else "yes" if row.clearly_worse else "no"
            rows.append([row.rank, row.name, *(getattr(row.quality, key) for key in SCORE_KEYS), clearly_worse])
        return Table(["rank", "registration", *SCORE_KEYS, "clearly_worse_than_first"], rows)


def _build_table_output(key: str, table: Table) -> TableOutput:
    return TableOutput(file_name=f"{key}.csv", key=key, load=lambda: table)


def _encode_mode_slices(registrations: Sequence[ModelScores]) -> dict[str, np.ndarray]:
    return {
        f"{registration_index}-{mode_index}": np.stack([sitk.GetArrayViewFromImage(image) for image in mode.slices])
        for registration_index, scores in enumerate(registrations)
        for mode_index, mode in enumerate(scores.modes)
        if mode.slices
    }


def _read_mode_slices(stored: StoredResult) -> dict[str, np.ndarray]:
    """Read ``modes.npz``. Version 1 has the slices only as pictures in its report."""
    return stored.read_arrays(MODE_SLICES_FILE) if MODE_SLICES_FILE in stored.file_names else {}


def _render_modes(modes: Sequence[Mode]) -> list[Html]:
    from ..outputs.page import render_paragraph
    from ..outputs.quality_report import render_mode

    if not modes:
        return [render_paragraph("The registered images are identical, so the model has no modes.")]
    return [
        render_mode(
            f"Mode {number}: {mode.variance_share:.0%} of the variance, of which {mode.shape_share:.0%} is shape.",
            dict(zip(MODE_STEPS, mode.slices, strict=True)),
        )
        for number, mode in enumerate(modes, 1)
        if mode.slices
    ]
