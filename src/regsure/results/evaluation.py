"""The result of evaluating a given transform."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..core.table import Cell
from ..files.records import Record, decode_grid
from ..images.pyramid import limit_grid_size
from ..outputs.descriptors import FileOutput, Output, Summary, TransformOutput
from ..transforms.jacobian import JacobianStatistics, compute_jacobian_determinants
from .findings import decode_findings
from .pair import ERROR_MODEL_FILE, JACOBIAN_FILE, PairResult, build_jacobian_output
from .stored import StoredResult


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EvaluationResult(PairResult):
    """The result of `evaluate_registration`: the given transform as a `TransformEstimate`.

    Attributes
    ----------
    transform : SimpleITK.Transform
        The transform that was evaluated, from fixed to moving points.
    reference_model : str
        The registration that it was compared with: ``"rigid"``, ``"affine"`` or ``"elastic"``.
    jacobian_statistics : JacobianStatistics
        The ``minimum``, ``mean``, ``maximum``, ``log_standard_deviation`` and ``folded_fraction`` of the Jacobian
        determinant.

    Examples
    --------
    >>> result = regsure.evaluate_registration("fixed.nii.gz", "fixed.nii.gz")
    >>> result.jacobian_statistics.folded_fraction
    0.0
    """

    FORMAT_NAME = "evaluation"
    FORMAT_VERSION = 1

    error_model: FieldErrorModel
    reference_model: str
    jacobian_statistics: JacobianStatistics

    @cached_property
    def jacobian(self) -> sitk.Image:
        """The Jacobian determinant on the fixed grid. Past 33 million voxels the grid is sparser."""
        grid = limit_grid_size(self.fixed_grid)
        return grid.create_image(compute_jacobian_determinants(self.transform, grid))

    def build_summary(self) -> Summary:
        statistics = self.jacobian_statistics
        notes = [
            f"Jacobian determinant: {statistics.minimum:.3g} to {statistics.maximum:.3g}, mean {statistics.mean:.3g}; "
            f"{100 * statistics.folded_fraction:.2g}% folded."
        ]
        details: dict[str, Cell] = {
            "Model of the reference registration": self.reference_model,
            "Standard deviation of the log Jacobian": statistics.log_standard_deviation,
        }
        summary = self._build_pair_summary("Evaluation of a registration", notes, None, details)
        values = {"min_jacobian": statistics.minimum, "folded_fraction": statistics.folded_fraction}
        return replace(summary, values={**summary.values, **values})

    def list_outputs(self) -> list[Output]:
        outputs = [
            TransformOutput(file_name=_get_transform_file(self.transform.IsLinear()), load=lambda: self.transform),
            *self._list_alignment_outputs(),
            *self._list_error_outputs("error_radius.nii.gz", "error map"),
            FileOutput(file_name=ERROR_MODEL_FILE, load=self.error_model.to_record),
        ]
        if self._has_image_output(JACOBIAN_FILE) and not self.transform.IsLinear():
            outputs.append(build_jacobian_output(lambda: self.jacobian))
        return outputs

    def to_record(self) -> Record:
        statistics = self.jacobian_statistics
        return {
            "reference_model": self.reference_model,
            "linear": self.transform.IsLinear(),
            "jacobian": {
                "minimum": statistics.minimum,
                "mean": statistics.mean,
                "maximum": statistics.maximum,
                "log_standard_deviation": statistics.log_standard_deviation,
                "folded_fraction": statistics.folded_fraction,
                "minimum_position": statistics.minimum_position,
            },
            **self._build_pair_record(),
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> EvaluationResult:
        jacobian = record["jacobian"]
        return cls(
            transform=stored.read_transform(_get_transform_file(record["linear"])),
            fixed_grid=decode_grid(record["fixed_grid"]),
            error_model=FieldErrorModel.from_record(stored.read_arrays(ERROR_MODEL_FILE)),
            findings=decode_findings(record),
            reference_model=record["reference_model"],
            jacobian_statistics=JacobianStatistics(
                **jacobian | {"minimum_position": tuple(jacobian["minimum_position"])}
            ),
            **cls._decode_pair_record(record),
        )


def _get_transform_file(is_linear: bool) -> str:
    return "transform.tfm" if is_linear else "transform.h5"
