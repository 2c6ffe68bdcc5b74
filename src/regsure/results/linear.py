"""The estimate and the result of a rigid or affine registration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
import SimpleITK as sitk

from ..confidence.error_model import ScalarMap
from ..confidence.intensity_residual import IntensityResidual
from ..confidence.linear_error import LinearErrorModel
from ..confidence.linear_fit import Diagnostics, LinearFit
from ..confidence.quantiles import compute_half_widths, compute_hotelling_limit
from ..core.table import Cell, Table
from ..files.paths import PathLike
from ..files.records import Record, decode_grid
from ..images.grid import Grid
from ..metrics.similarity import METRICS
from ..outputs.descriptors import Output, Summary, TableOutput, TransformOutput
from ..transforms.matrices import build_linear_transform, extract_inverse_matrix, extract_matrix
from ..transforms.parameters import list_parameter_names
from .findings import decode_findings
from .loading import load_result
from .pair import PairOutputConfig, PairResult
from .stored import StoredResult
from .transform_estimate import DEFAULT_LEVEL, TransformEstimate

type LinearTransform = sitk.Euler2DTransform | sitk.Euler3DTransform | sitk.AffineTransform

# The displayed unit of each kind of parameter, and the factor from ITK's unit to it.
PARAMETER_UNITS = {"rotation": ("degrees", 180 / np.pi), "translation": ("mm", 1.0), "matrix": ("", 1.0)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LinearEstimate(TransformEstimate):
    """A rigid or affine `TransformEstimate`, with intervals for its parameters.

    Attributes
    ----------
    transform : SimpleITK.Transform
        An Euler or affine transform about the centre of the fixed image.
    covariance : ndarray, shape (p, p)
        In the order and units of ``transform.GetParameters()``: radians and mm.
    undetermined : tuple of str
        The parameters that the images do not constrain. They were held constant, and their intervals are as wide as
        the image.
    diagnostics : Diagnostics
        The metric and its final value, the edge agreement, the overlap and the intensity residual.

    Examples
    --------
    >>> estimate = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz")
    >>> estimate.contains(estimate.transform)
    True
    """

    transform: LinearTransform
    error_model: LinearErrorModel
    covariance: np.ndarray
    undetermined: tuple[str, ...]
    diagnostics: Diagnostics

    @classmethod
    def from_fit(cls, fit: LinearFit, grid: Grid, model: str, **other_fields: Any) -> Self:
        """Express ``fit`` in the parameters of the ITK transform for ``model``, about the centre of ``grid``."""
        transform = build_linear_transform(fit.matrix, grid.centre, rigid=model == "rigid")
        error_model = fit.error_model
        return cls(
            transform=cast(LinearTransform, transform),
            fixed_grid=grid,
            error_model=error_model,
            covariance=error_model.compute_parameter_covariance(transform),
            undetermined=error_model.find_undetermined_parameters(transform, grid),
            findings=fit.findings,
            diagnostics=fit.diagnostics,
            **other_fields,
        )

    @property
    def model(self) -> str:
        """``"rigid"`` or ``"affine"``."""
        return "affine" if isinstance(self.transform, sitk.AffineTransform) else "rigid"

    @property
    def metric(self) -> str:
        """The name of the similarity metric."""
        return self.diagnostics.metric

    @property
    def parameter_names(self) -> list[str]:
        """The name of each parameter, such as ``"rotation x"``."""
        return list_parameter_names(self.transform)

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom with which ``covariance`` was estimated."""
        return self.error_model.degrees_of_freedom

    @cached_property
    def inverse(self) -> sitk.Transform:
        """The transform from moving points to fixed points."""
        centre = np.array(self.transform.TransformPoint(self.transform.GetCenter()))
        return build_linear_transform(extract_inverse_matrix(self.transform), centre, rigid=self.model == "rigid")

    def intervals(self, level: float = DEFAULT_LEVEL) -> np.ndarray:
        """Compute the lower and the upper confidence limit of each parameter: shape (p, 2), in radians and mm."""
        half_widths = compute_half_widths(self.covariance, self.degrees_of_freedom, level)
        return np.array(self.transform.GetParameters())[:, None] + half_widths[:, None] * [-1, 1]

    def region_limit(self, level: float = DEFAULT_LEVEL) -> float:
        """Compute the largest squared Mahalanobis distance of the parameters in the joint confidence region."""
        return compute_hotelling_limit(len(self.covariance), self.degrees_of_freedom, level)

    def contains(self, transform: sitk.Transform, level: float = DEFAULT_LEVEL) -> bool:
        """Return whether a linear transform of the same model, about any centre, is in the joint confidence region."""
        is_rigid = self.model == "rigid"
        other = build_linear_transform(extract_matrix(transform), np.array(self.transform.GetCenter()), rigid=is_rigid)
        difference = np.subtract(other.GetParameters(), self.transform.GetParameters())
        if is_rigid:
            angles = slice(len(difference) - self.fixed_grid.dimension)
            difference[angles] = (difference[angles] + np.pi) % (2 * np.pi) - np.pi
        return bool(difference @ np.linalg.solve(self.covariance, difference) <= self.region_limit(level))

    def parameter_table(self, level: float = DEFAULT_LEVEL, *, ras: bool = False) -> Table:
        """Tabulate the parameters with their intervals, in degrees and mm, along the LPS or the RAS axes."""
        standard_errors = np.sqrt(np.diag(self.covariance))
        figures = np.column_stack([self.transform.GetParameters(), self.intervals(level), standard_errors]).tolist()
        rows: list[list[Cell]] = []
        for name, (value, low, high, standard_error) in zip(self.parameter_names, figures, strict=True):
            kind, axes = name.split()
            unit, scale = PARAMETER_UNITS[kind]
            note = "undetermined" if name in self.undetermined else ""
            signed_scale = scale
            if ras:  # RAS reverses x and y, so each of them among the parameter's axes changes its sign.
                signed_scale *= (-1) ** (len(axes) - axes.count("z"))
                name = f"{kind} {axes.translate(str.maketrans('xyz', 'RAS'))}"
            limits = sorted([low * signed_scale, high * signed_scale])
            rows.append([name, value * signed_scale, *limits, standard_error * scale, unit, note])
        limit_columns = [f"low {100 * level:g}%", f"high {100 * level:g}%"]
        return Table(["parameter", "estimate", *limit_columns, "standard error", "unit", "note"], rows)

    def build_compact_ras_table(self, level: float = DEFAULT_LEVEL) -> Table:
        """Tabulate the parameters in RAS, with the unit and any note in the first column, for a narrow panel."""
        table = self.parameter_table(level, ras=True)
        rows = [[", ".join(str(cell) for cell in (row[0], *row[-2:]) if cell), *row[1:-2]] for row in table.rows]
        return Table(table.columns[:-2], rows)

    def encode_estimate(self, level: float = DEFAULT_LEVEL) -> Record:
        """Return the stored form of the estimate, without its findings and its grid."""
        return {
            "model": self.model,
            "parameter_names": self.parameter_names,
            "parameters": self.transform.GetParameters(),
            "centre": self.transform.GetCenter(),
            "intervals": self.intervals(level),
            "covariance": self.covariance,
            "degrees_of_freedom": self.degrees_of_freedom,
            "undetermined": self.undetermined,
            **_encode_diagnostics(self.diagnostics),
            "error_model": self.error_model.to_record(),
        }

    @classmethod
    def decode_estimate(cls, record: Mapping[str, Any], grid: Grid, **other_fields: Any) -> Self:
        """Reverse `encode_estimate`. ``record`` also holds the findings, as `decode_findings` reads them."""
        centre = np.array(record["centre"])
        transform = build_linear_transform(np.eye(len(centre) + 1), centre, rigid=record["model"] == "rigid")
        transform.SetParameters(record["parameters"])
        return cls(
            transform=cast(LinearTransform, transform),
            fixed_grid=grid,
            error_model=_decode_error_model(record, transform),
            covariance=np.array(record["covariance"], float),
            undetermined=tuple(record["undetermined"]),
            findings=decode_findings(record),
            diagnostics=_decode_diagnostics(record),
            **other_fields,
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LinearResult(PairResult, LinearEstimate):
    """The result of `register_rigid` and `register_affine`: a `LinearEstimate` that is also a `Result`.

    Examples
    --------
    >>> result = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz")
    >>> result.intervals(0.95).shape == (len(result.parameter_names), 2)
    True
    """

    FORMAT_NAME = "linear"
    FORMAT_VERSION = 2

    transform: LinearTransform
    error_model: LinearErrorModel

    @classmethod
    def from_estimate(cls, estimate: LinearEstimate) -> LinearResult:
        """Convert the estimate of a group member or of a frame to a result, which saves no images."""
        values = {field.name: getattr(estimate, field.name) for field in fields(LinearEstimate)}
        return cls(**values, output_config=PairOutputConfig(transform_only=True))

    def build_summary(self) -> Summary:
        diagnostics = self.diagnostics
        metric = diagnostics.metric  # A groupwise metric has no entry in METRICS.
        if metric in METRICS:
            metric = f"{METRICS[metric]} ({metric})"
        if diagnostics.final_metric != diagnostics.metric:
            metric += f", with its bias removed by {METRICS.get(diagnostics.final_metric, diagnostics.final_metric)}"
        details: dict[str, Cell] = {
            "Final value of the metric": diagnostics.metric_value,
            "Spacing of the finest level, mm": diagnostics.spacing,
            "Edge agreement": diagnostics.edge_agreement,
            "Overlap": f"{diagnostics.overlap:.0%}",
            "Voxels without data: fixed, moving": "{:,}, {:,}".format(*diagnostics.missing),
            "Degrees of freedom of the covariance": round(self.degrees_of_freedom),
        }
        if (residual := diagnostics.residual) is not None:
            details |= {
                "Voxels compared": f"{residual.voxels:,.0f}",
                "Effective number of independent voxels": f"{residual.effective_voxels:,.0f}",
                "Residual noise (RMS, in the moving image's units)": residual.noise,
                "Systematic residual (RMS)": residual.systematic,
            }
        title = f"{self.model.capitalize()} registration"
        return self._build_pair_summary(title, [f"Metric: {metric}."], diagnostics.edge_agreement, details)

    def list_outputs(self) -> list[Output]:
        level = self.output_config.level
        centre = ", ".join(f"{coordinate:.1f}" for coordinate in self.transform.GetCenter())
        return [
            TransformOutput(file_name="transform.tfm", key="transform", source_index=1, load=lambda: self.transform),
            TransformOutput(file_name="inverse.tfm", load=lambda: self.inverse),
            *self._list_alignment_outputs(),
            TableOutput(
                file_name="parameters.csv",
                key="parameters",
                title="Parameters",
                description=f"From fixed to moving points, along the LPS axes, about the centre ({centre}) mm.",
                load=partial(self.parameter_table, level),
                load_ras=partial(self.build_compact_ras_table, level),
            ),
            *self._list_error_outputs("error_radius.nii.gz", "error map"),
        ]

    def to_record(self) -> Record:
        return self.encode_estimate(self.output_config.level) | self._build_pair_record()

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> LinearResult:
        return cls.decode_estimate(record, decode_grid(record["fixed_grid"]), **cls._decode_pair_record(record))


def load_linear_result(folder: PathLike) -> LinearResult:
    """Load a saved rigid or affine result. This is ``load_result(folder, LinearResult)``.

    Examples
    --------
    >>> directory = regsure.register_affine("fixed.nii.gz", "moving.nii.gz").save("affine-result")
    >>> regsure.load_linear_result(directory).model
    'affine'
    """
    return load_result(folder, LinearResult)


def _decode_error_model(record: Mapping[str, Any], transform: sitk.Transform) -> LinearErrorModel:
    """Read the error model. Version 1 has only the parameters' covariance, and a bound on non-rigid motion."""
    if "error_model" in record:
        return LinearErrorModel.from_record(record["error_model"])
    residual_bound = None
    if (mismatch := record.get("mismatch")) is not None:
        grid = decode_grid(mismatch["grid"])
        residual_bound = ScalarMap(np.reshape(mismatch["mm"], grid.shape), grid)
    return LinearErrorModel.from_parameter_covariance(
        transform,
        np.array(record["covariance"], float),
        record["degrees_of_freedom"],
        residual_bound=residual_bound,
        plane_normal=None if record.get("normal") is None else np.array(record["normal"], float),
    )


def _encode_diagnostics(diagnostics: Diagnostics) -> Record:
    residual_record = None
    if (residual := diagnostics.residual) is not None:
        residual_record = {
            "voxels": residual.voxels,
            "effective_voxels": residual.effective_voxels,
            "noise": residual.noise,
            "systematic": residual.systematic,
        }
    return {
        "metric": diagnostics.metric,
        "metric_value": diagnostics.metric_value,
        "final_metric": diagnostics.final_metric,
        "spacing": diagnostics.spacing,
        "edge_agreement": diagnostics.edge_agreement,
        "overlap": None if np.isnan(diagnostics.overlap) else diagnostics.overlap,  # A frame of version 1 has none.
        "missing": diagnostics.missing,
        "residual": residual_record,
    }


def _decode_diagnostics(record: Mapping[str, Any]) -> Diagnostics:
    return Diagnostics(
        metric=record["metric"],
        metric_value=record["metric_value"],
        final_metric=record["final_metric"],
        spacing=record["spacing"],
        edge_agreement=record["edge_agreement"],
        overlap=np.nan if record["overlap"] is None else record["overlap"],
        missing=tuple(record["missing"]),
        residual=None if record["residual"] is None else IntensityResidual(**record["residual"]),
    )
