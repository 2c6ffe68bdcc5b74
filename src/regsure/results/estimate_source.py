"""The estimates of group members and of frames, whose large parts are built or read only when they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..core.table import Cell, Table
from ..core.verdict import Finding
from ..files.points.point_list import PointList
from ..images.grid import RAS_SIGNS, Grid
from ..images.interpolation import resample_affine
from ..images.pyramid import limit_grid_size
from ..outputs.descriptors import FileOutput, Output, ScalarMapOutput, TableOutput, TransformOutput
from .linear import LinearEstimate
from .pair import ERROR_SECTION, PairOutputConfig
from .stored import StoredResult
from .transform_estimate import TransformEstimate

# Points at which the map of the largest radius is computed for each estimate. A linear radius is smoother.
LINEAR_MAP_POINT_COUNT, FIELD_MAP_POINT_COUNT = 4000, 50_000


class DeformableSource(Protocol):
    """A picklable deformable transform with its error model, which a result of release 0.1 lacks."""

    def build_transform(self) -> sitk.Transform: ...
    def build_inverse_transform(self) -> sitk.Transform: ...
    def load_error_model(self) -> FieldErrorModel | None: ...


type EstimateSource = LinearEstimate | DeformableSource


@dataclass(frozen=True, eq=False)
class SavedDeformation:
    """The `DeformableSource` of the files with the name ``stem`` in a saved result."""

    stored: StoredResult
    stem: str

    def build_transform(self) -> sitk.Transform:
        return self.stored.read_transform(f"transforms/{self.stem}.h5")

    def build_inverse_transform(self) -> sitk.Transform:
        return self.stored.read_transform(f"inverses/{self.stem}.h5")

    def load_error_model(self) -> FieldErrorModel | None:
        if (file_name := f"error_models/{self.stem}.npz") not in self.stored.file_names:
            return None
        return FieldErrorModel.from_record(self.stored.read_arrays(file_name))


def get_transform(source: EstimateSource) -> sitk.Transform:
    """Return or build the transform from template points to image points."""
    return source.transform if isinstance(source, LinearEstimate) else source.build_transform()


def get_inverse(source: EstimateSource) -> sitk.Transform:
    """Return or build the transform from image points to template points."""
    return source.inverse if isinstance(source, LinearEstimate) else source.build_inverse_transform()


def build_estimate(source: EstimateSource, grid: Grid, findings: tuple[Finding, ...]) -> TransformEstimate:
    """Return the estimate of ``source``, whose fixed points lie on ``grid``."""
    if isinstance(source, LinearEstimate):
        return source
    return TransformEstimate(
        transform=source.build_transform(),
        fixed_grid=grid,
        error_model=source.load_error_model(),
        findings=findings,
        load_inverse=source.build_inverse_transform,
    )


def compute_typical_radius(source: EstimateSource, level: float) -> float | None:
    """Compute `TransformEstimate.typical_radius` without building a deformable transform."""
    if isinstance(source, LinearEstimate):
        return source.typical_radius(level)
    model = source.load_error_model()
    return None if model is None else model.compute_mean_radius(level)


def list_estimate_files(source: EstimateSource, stem: str) -> dict[str, Output]:
    """List the files of an estimate, by their keys in its record."""
    suffix = ".tfm" if isinstance(source, LinearEstimate) else ".h5"
    outputs: dict[str, Output] = {
        "transform": TransformOutput(file_name=f"transforms/{stem}{suffix}", load=partial(get_transform, source)),
        "inverse": TransformOutput(file_name=f"inverses/{stem}{suffix}", load=partial(get_inverse, source)),
    }
    if not isinstance(source, LinearEstimate) and source.load_error_model() is not None:
        load_record = partial(_load_error_record, source)
        outputs["error_model_file"] = FileOutput(file_name=f"error_models/{stem}.npz", load=load_record)
    return outputs


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorOutputs:
    """The error map and the table of targets of several estimates on one ``grid``.

    Attributes
    ----------
    item_name : str
        What each estimate belongs to: ``"image"`` or ``"frame"``.
    names : sequence of str or int
        The name of each item.
    sources : sequence of EstimateSource
    is_usable : sequence of bool
        Whether an estimate counts toward the map. One that has failed would hide all others.
    """

    item_name: str
    names: Sequence[str | int]
    sources: Sequence[EstimateSource]
    is_usable: Sequence[bool]
    grid: Grid
    config: PairOutputConfig

    def list_outputs(self) -> list[Output]:
        """List the map of the largest radius, unless only transforms are saved, and the table if there are targets."""
        outputs: list[Output] = []
        if not self.config.transform_only and self._mapped_sources:
            error_map = ScalarMapOutput(
                file_name="error_radius.nii.gz",
                key="error map",
                title=ERROR_SECTION,
                description=f"The largest {100 * self.config.level:g}% error radius of any {self.item_name}.",
                legend="Error radius, mm",
                load=self._build_map,
                load_preview=lambda: self._sparse_map[1].create_image(self._sparse_map[0]),
                marks_maximum=True,
            )
            outputs.append(error_map)
        if (targets := self.config.targets) is not None:
            table = TableOutput(
                file_name="targets.csv",
                key="targets",
                title=ERROR_SECTION,
                load=partial(self._build_target_table, targets, ras=False),
                load_ras=partial(self._build_target_table, targets, ras=True),
            )
            outputs.append(table)
        return outputs

    @cached_property
    def _mapped_sources(self) -> list[EstimateSource]:
        usable_sources = [source for source, is_usable in zip(self.sources, self.is_usable, strict=True) if is_usable]
        return [
            source
            for source in usable_sources or self.sources
            if isinstance(source, LinearEstimate) or source.load_error_model() is not None
        ]

    @cached_property
    def _sparse_map(self) -> tuple[np.ndarray, Grid]:
        is_linear = isinstance(self.sources[0], LinearEstimate)
        grid = limit_grid_size(self.grid, LINEAR_MAP_POINT_COUNT if is_linear else FIELD_MAP_POINT_COUNT)
        points, radii = grid.compute_voxel_centres().T, np.zeros(grid.size, np.float32)
        for source in self._mapped_sources:
            np.maximum(radii, self._compute_radii(source, points), out=radii)
        return radii.reshape(grid.shape), grid

    def _build_map(self) -> sitk.Image:
        output_grid = limit_grid_size(self.grid)
        return output_grid.create_image(resample_affine(*self._sparse_map, output_grid))

    def _build_target_table(self, targets: PointList, ras: bool) -> Table:
        dimension = self.grid.dimension
        positions = targets.positions * RAS_SIGNS[:dimension] if ras else targets.positions
        target_table = PointList(positions, targets.labels).to_table()
        rows: list[list[Cell]] = []
        for name, source in zip(self.names, self.sources, strict=True):
            radii = self._compute_radii(source, targets.positions).tolist()
            rows += [[name, *row, radius] for row, radius in zip(target_table.rows, radii, strict=True)]
        columns = (
            ["label", *"RAS"[:dimension], "error radius, mm"] if ras else [*target_table.columns, "error_radius_mm"]
        )
        return Table([self.item_name, *columns], rows)

    def _compute_radii(self, source: EstimateSource, points: np.ndarray) -> np.ndarray:
        if isinstance(source, LinearEstimate):
            return source.error_radius(points, self.config.level)
        model = source.load_error_model()
        return np.full(len(points), np.nan) if model is None else model.compute_radii(points, self.config.level)


def _load_error_record(source: DeformableSource) -> dict[str, np.ndarray]:
    model = source.load_error_model()
    assert model is not None
    return model.to_record()
