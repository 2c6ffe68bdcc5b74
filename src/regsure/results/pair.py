"""What all results for one pair of images share: the registered image, the error map and the targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np
import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..confidence.quantiles import compute_hotelling_limit
from ..core.errors import InputError
from ..core.table import Table
from ..core.verdict import Verdict
from ..files.points.point_list import PointList
from ..files.records import Record, encode_grid
from ..images.grid import RAS_SIGNS
from ..images.resampling import resample_output
from ..images.segment_metadata import get_output_suffix
from ..outputs.descriptors import (
    EllipsoidsOutput,
    ImageOutput,
    Output,
    ScalarMapOutput,
    Summary,
    TableOutput,
    ViewerOutput,
)
from ..outputs.formatting import format_length
from ..outputs.viewer.content import PlacedImage, ViewerContent, ViewerFrame, ViewerLabels
from ..transforms.matrices import map_points
from .base import Result
from .reference_scores import ReferenceScores, decode_points, encode_points
from .stored import StoredResult
from .transform_estimate import DEFAULT_LEVEL, TransformEstimate

ERROR_MODEL_FILE = "error_model.npz"
JACOBIAN_FILE = "jacobian.nii.gz"
LABELS_FILE_STEM = "labels"
ERROR_SECTION = "Error map"
MIN_SEMI_AXIS_RATIO = 0.01  # Of the longest semi-axis. Slicer does not draw a flat ellipsoid.


@dataclass(frozen=True, eq=False)
class PairImages:
    """The scalar images that were registered, and the moving image as stored, with its colours or segments."""

    fixed: sitk.Image
    moving: sitk.Image
    stored_moving: sitk.Image
    fixed_labels: sitk.Image | None = None
    moving_labels: sitk.Image | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PairOutputConfig:
    """The options that change a pair's outputs but not its transform. `register_rigid` describes them."""

    level: float = DEFAULT_LEVEL
    targets: PointList | None = None
    interpolation: str | None = None
    transform_only: bool = False

    def to_record(self) -> Record:
        """Return the keys that this adds to ``result.json``."""
        targets = None if self.targets is None else encode_points(self.targets)
        return {
            "level": self.level,
            "targets": targets,
            "interpolation": self.interpolation,
            "transform_only": self.transform_only,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> PairOutputConfig:
        """Reverse `to_record`. Version 1 of the formats has at most ``level``."""
        targets = record.get("targets")
        return cls(
            level=record.get("level", DEFAULT_LEVEL),
            targets=None if targets is None else decode_points(targets),
            interpolation=record.get("interpolation"),
            transform_only=record.get("transform_only", False),
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PairResult(Result, TransformEstimate):
    """The base class of the results for one pair of images.

    Attributes
    ----------
    images : PairImages or None
        The inputs. A loaded result has none, and reads its images from its directory.
    output_config : PairOutputConfig
        The options that select the outputs.
    reference_scores : ReferenceScores
        The TRE and the label overlap, if landmarks or labels were given.
    """

    REGISTERED_FILE_STEM: ClassVar[str] = "registered"

    images: PairImages | None = None
    output_config: PairOutputConfig = field(default_factory=PairOutputConfig)
    reference_scores: ReferenceScores = field(default_factory=ReferenceScores)

    @cached_property
    def registered(self) -> sitk.Image:
        """The moving image on the fixed grid, in its own pixel type."""
        if self.images is None:
            return self._get_stored().read_image(self._get_registered_file_name())
        interpolation = self.output_config.interpolation
        return resample_output(self.images.stored_moving, self.fixed_grid, self.transform, interpolation=interpolation)

    @cached_property
    def registered_labels(self) -> sitk.Image | None:
        """The moving label map on the fixed grid, if one was given."""
        if self.images is None:
            file_name = self._find_stored_image(LABELS_FILE_STEM)
            return None if file_name is None else self._get_stored().read_image(file_name)
        if self.images.moving_labels is None:
            return None
        return resample_output(
            self.images.moving_labels, self.fixed_grid, self.transform, interpolation="nearest", fill=0
        )

    @property
    def landmark_errors(self) -> np.ndarray | None:
        """The TRE at each landmark in mm, of shape (n,), if landmarks were given to measure it."""
        return self.reference_scores.landmark_errors

    @property
    def dice(self) -> float | None:
        """The Dice coefficient of the aligned label maps, with equal weight for each label, if both were given."""
        return self.reference_scores.dice

    def _get_stored(self) -> StoredResult:
        if self.stored is None:
            raise InputError("The pose of a group member or of a frame holds no image. Use `aligned` or `frames`.")
        return self.stored

    def _get_registered_file_name(self) -> str:
        if self.images is not None:
            return self.REGISTERED_FILE_STEM + get_output_suffix(self.images.stored_moving)
        return self._find_stored_image(self.REGISTERED_FILE_STEM) or f"{self.REGISTERED_FILE_STEM}.nii.gz"

    def _get_labels_file_name(self) -> str | None:
        if self.images is None:
            return self._find_stored_image(LABELS_FILE_STEM)
        labels = self.images.moving_labels
        return None if labels is None else LABELS_FILE_STEM + get_output_suffix(labels)

    def _find_stored_image(self, file_stem: str) -> str | None:
        file_names = [] if self.stored is None else self.stored.file_names
        return next((name for name in file_names if name.startswith(f"{file_stem}.")), None)

    def _has_image_output(self, file_name: str) -> bool:
        if self.stored is not None:
            return file_name in self.stored.file_names
        return not self.output_config.transform_only

    def _build_pair_summary(
        self, title: str, notes: list[str], edge_agreement: float | None, details: Mapping[str, str | float | None]
    ) -> Summary:
        """Build the summary, with the typical radius as its headline and the largest radius at the targets."""
        level, targets = self.output_config.level, self.output_config.targets
        radius = None if self.error_model is None else self.typical_radius(level)
        if self.verdict == Verdict.FAILED:
            headline = "do not use this transform"
        elif radius is None:
            headline = "saved without an error model"
        else:
            headline = f"typical error radius {format_length(radius)} at {100 * level:g}%"
        values = {"error_radius_mm": radius, "edge_agreement": edge_agreement, **self.reference_scores.list_values()}
        notes = [*notes, *self.reference_scores.list_notes()]
        if targets is not None:
            values["max_target_radius_mm"] = max_radius = float(self.error_radius(targets.positions, level).max())
            notes = [*notes, f"Largest error radius at the targets: {format_length(max_radius)}."]
        return Summary(
            title=title,
            headline=headline,
            verdict=self.verdict,
            findings=self.findings,
            notes=notes,
            values=values,
            details=details,
        )

    def _list_alignment_outputs(
        self, before_name: str = "before", before_transform: sitk.Transform | None = None
    ) -> list[Output]:
        """List the registered image, and the viewer, which compares the result with ``before_transform``."""
        outputs: list[Output] = []
        if self._has_image_output(file_name := self._get_registered_file_name()):
            outputs.append(ImageOutput(file_name=file_name, key="registered", load=lambda: self.registered))
        if self.images is not None:
            outputs.append(
                ViewerOutput(
                    title="Alignment",
                    load=partial(self._build_viewer_content, self.images, before_name, before_transform),
                )
            )
        return outputs + self._list_reference_outputs()

    def _list_reference_outputs(self) -> list[Output]:
        scores, outputs = self.reference_scores, list[Output]()
        if (file_name := self._get_labels_file_name()) is not None and self._has_image_output(file_name):
            outputs.append(
                ImageOutput(file_name=file_name, key="labels", load=lambda: cast(sitk.Image, self.registered_labels))
            )
        if (table := scores.label_table) is not None:
            outputs.append(
                TableOutput(file_name="overlap.csv", key="overlap", title="Label overlap", load=lambda: table)
            )
        if scores.landmarks is not None and scores.landmark_errors is not None:
            build_table = partial(self._build_point_table, scores.landmarks, {"tre_mm": scores.landmark_errors})
            outputs.append(
                TableOutput(
                    file_name="landmarks.csv",
                    key="landmarks",
                    title="Landmarks",
                    load=build_table,
                    load_ras=partial(build_table, ras=True),
                )
            )
        return outputs

    def _build_viewer_content(
        self, images: PairImages, before_name: str, before_transform: sitk.Transform | None
    ) -> ViewerContent:
        after, before = PlacedImage(images.moving, self.transform), PlacedImage(images.moving, before_transform)
        frames = [ViewerFrame("moving image", after, before)]
        labels = []
        if images.fixed_labels is not None:
            labels.append(ViewerLabels("fixed labels", PlacedImage(images.fixed_labels)))
        if images.moving_labels is not None:
            labels.append(ViewerLabels("moving labels", PlacedImage(images.moving_labels, self.transform)))
        return ViewerContent(fixed=images.fixed, frames=frames, labels=labels, before_name=before_name)

    def _list_error_outputs(self, file_name: str, key: str) -> list[Output]:
        """List the error map, under ``file_name`` and the node key ``key``, and the outputs for the targets."""
        level, targets = self.output_config.level, self.output_config.targets
        is_written = self._has_image_output(file_name)
        error_map = ScalarMapOutput(
            file_name=file_name if is_written else None,
            key=key if is_written else None,
            title=ERROR_SECTION,
            description=f"A point's true match lies this close to its estimate, at {100 * level:g}% confidence.",
            legend="Error radius, mm",
            load=partial(self.error_map, level),
            load_preview=partial(self.error_map, level, coarse=True),
            marks_maximum=True,
        )
        if targets is None:
            return [error_map]
        table = TableOutput(
            file_name="targets.csv",
            key="targets",
            title=ERROR_SECTION,
            load=partial(self._build_point_table, targets, {}),
            load_ras=partial(self._build_point_table, targets, {}, ras=True),
        )
        semi_axes = partial(self._compute_semi_axes, targets.positions)
        return [error_map, table, EllipsoidsOutput(key="ellipsoids", centres=targets.positions, load=semi_axes)]

    def _build_point_table(self, points: PointList, columns: Mapping[str, np.ndarray], ras: bool = False) -> Table:
        """Tabulate fixed points with their error radii and ``columns``: in RAS, or in LPS with their moving points."""
        dimension = self.fixed_grid.dimension
        radii = self.error_radius(points.positions, self.output_config.level)
        if ras:
            ras_points = PointList(points.positions * RAS_SIGNS[:dimension], points.labels)
            rows = ras_points.to_table(radius=radii, **columns).rows
            return Table(["label", *"RAS"[:dimension], "error radius, mm", *columns], rows)
        matches = map_points(self.transform, points.positions.T)
        match_columns = {f"moving_{axis}": values for axis, values in zip("lps", matches, strict=False)}
        return points.to_table(error_radius_mm=radii, **columns, **match_columns)

    def _compute_semi_axes(self, points: np.ndarray) -> np.ndarray:
        """Return the confidence ellipsoid of each point's match, mapped back to the fixed image: (n, d, d) mm."""
        errors, level = self._get_error_model().compute_point_errors(points), self.output_config.level
        variances, directions = np.linalg.eigh(errors.covariances)
        rank = max(1, int(np.linalg.matrix_rank(errors.covariances[0])))  # 2 for single slices in 3D.
        if isinstance(self.error_model, FieldErrorModel):  # Its regions are spheres or discs.
            lengths = (
                np.sqrt(variances.clip(0) / variances[:, -1:])
                * replace(errors, radius_offsets=None).compute_radii(level)[:, None]
            )
        else:
            lengths = np.sqrt(compute_hotelling_limit(rank, errors.degrees_of_freedom, level) * variances.clip(0))
        if errors.radius_offsets is not None:
            lengths += errors.radius_offsets[:, None]
        lengths = np.maximum(lengths, MIN_SEMI_AXIS_RATIO * lengths.max(axis=1, keepdims=True))
        step = float(self.fixed_grid.spacing.max())
        differences = [
            map_points(self.transform, (points + offset).T) - map_points(self.transform, (points - offset).T)
            for offset in step * np.eye(self.fixed_grid.dimension)
        ]
        jacobians = np.transpose(differences, (2, 1, 0)) / (2 * step)
        return np.asarray(np.linalg.pinv(jacobians) @ (directions * lengths[:, None]))

    def _build_pair_record(self) -> Record:
        radius = None if self.error_model is None else self.typical_radius(self.output_config.level)
        record = {"typical_error_radius_mm": radius, "fixed_grid": encode_grid(self.fixed_grid)}
        return record | self.output_config.to_record() | self.reference_scores.to_record()

    @staticmethod
    def _decode_pair_record(record: Record) -> dict[str, Any]:
        """Return the fields that `_build_pair_record` stored, other than the grid."""
        return {
            "output_config": PairOutputConfig.from_record(record),
            "reference_scores": ReferenceScores.from_record(record),
        }


def build_jacobian_output(load: Callable[[], sitk.Image]) -> ScalarMapOutput:
    """Describe the map of the Jacobian determinant that ``load`` returns."""
    return ScalarMapOutput(
        file_name=JACOBIAN_FILE,
        key="Jacobian",
        title="Jacobian determinant",
        description="Above 1, the tissue is larger in the moving image.",
        legend="Volume ratio",
        limits=(0.0, 2.0),
        load=load,
    )
