"""The result of a deformable registration of one pair."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..core.table import Cell
from ..elastic.deformation import Deformation
from ..elastic.multiresolution import ElasticSolution
from ..elastic.verdict import AlignmentScores
from ..files.records import Record, decode_grid
from ..images.grid import Grid
from ..images.interpolation import resample_affine
from ..images.pyramid import downsample_volume, limit_grid_size
from ..metrics.features import compute_saliency
from ..outputs.descriptors import FileOutput, Output, ScalarMapOutput, Summary, TransformOutput
from ..transforms.matrices import build_linear_transform
from .findings import decode_findings
from .pair import ERROR_MODEL_FILE, JACOBIAN_FILE, PairResult, build_jacobian_output
from .stored import StoredResult

TRANSFORM_FILE, INVERSE_FILE = "transform.h5", "inverse.h5"
SALIENCY_FILE, UNCERTAINTY_FILE = "saliency.nii.gz", "uncertainty.nii.gz"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ElasticResult(PairResult):
    """The result of `register_elastic`: a `TransformEstimate` that is also a `Result`.

    The inverse and the images are computed on first use. Past 33 million voxels the maps are on a sparser grid.

    Attributes
    ----------
    transform : SimpleITK.Transform
        Maps fixed points to moving points (LPS mm): a displacement field, then the affine ``linear_matrix``.
    linear_matrix : ndarray, shape (d + 1, d + 1)
        The linear stage, as a homogeneous matrix.
    data_term, smoothness
        The settings that were used.
    match : AlignmentScores
        The edge agreement after the linear stage and at the end, the overlap and the distorted fraction.
    missing : (int, int)
        The number of voxels without data in the fixed and in the moving image.
    deformation, solution
        The engine's own output, from which the maps are computed. A loaded result reads its maps instead.

    Examples
    --------
    >>> result = regsure.register_elastic("fixed.nii.gz", "moving.nii.gz")
    >>> result.warped.GetSize() == result.jacobian.GetSize()
    True
    """

    FORMAT_NAME = "elastic"
    FORMAT_VERSION = 2
    REGISTERED_FILE_STEM = "warped"

    linear_matrix: np.ndarray
    data_term: str
    smoothness: float
    match: AlignmentScores
    missing: tuple[int, int]
    deformation: Deformation | None = None
    solution: ElasticSolution | None = None

    @property
    def warped(self) -> sitk.Image:
        """The moving image on the fixed grid, in its own pixel type."""
        return self.registered

    @cached_property
    def jacobian(self) -> sitk.Image:
        """The Jacobian determinant: the moving volume of a unit fixed volume, the affine part included."""
        if self.deformation is None:
            return self._get_stored().read_image(JACOBIAN_FILE)
        field = self.deformation.tapered_field
        determinants = field.compute_jacobian_determinant() * np.float32(np.linalg.det(self.linear_matrix))
        return self._resample_map(determinants, self.deformation.domain.to_physical_grid(field.control_grid))

    @cached_property
    def saliency(self) -> sitk.Image:
        """The local contrast of the fixed image, from 0 to 1, as the finest discrete search used it."""
        if self.deformation is None or self.solution is None:
            return self._get_stored().read_image(SALIENCY_FILE)
        stack = self.solution.finest[0]
        stack = downsample_volume(stack, 2 * float(stack.grid.spacing.min()))
        return self._resample_map(compute_saliency(stack), self.deformation.domain.to_physical_grid(stack.grid), 0.0)

    @cached_property
    def uncertainty(self) -> sitk.Image:
        """The error radius in mm, at the level given to the call. Release 0.1 saved a relative measure instead."""
        if self.error_model is None:
            return self._get_stored().read_image(UNCERTAINTY_FILE)
        return self.error_map(self.output_config.level)

    def _resample_map(self, values: np.ndarray, grid: Grid, fill: float | None = None) -> sitk.Image:
        output_grid = limit_grid_size(self.fixed_grid)
        values = resample_affine(values.reshape(grid.shape), grid, output_grid, outside=fill)
        # Half precision is well within the accuracy of these maps, and halves their compressed size.
        return output_grid.create_image(values.astype(np.float16).astype(np.float32))

    def build_summary(self) -> Summary:
        details: dict[str, Cell] = {
            "Smoothness": f"{self.smoothness:g}",
            "Edge agreement after the linear stage": f"{self.match.linear:.2f}",
            "Edge agreement at the end": f"{self.match.elastic:.2f}",
            "Fixed anatomy inside the moving image": f"{self.match.overlap:.0%}",
            "Anatomy whose volume changes more than fivefold": f"{self.match.distorted:.1%}",
            "Voxels without data: fixed, moving": "{:,}, {:,}".format(*self.missing),
        }
        notes = [f"Data term: {self.data_term}."]
        return self._build_pair_summary("Deformable registration", notes, self.match.elastic, details)

    def list_outputs(self) -> list[Output]:
        maps = [
            build_jacobian_output(lambda: self.jacobian),
            ScalarMapOutput(
                file_name=SALIENCY_FILE,
                key="saliency",
                title="Saliency",
                description="The discrete search compares the images only where this is high.",
                legend="Saliency",
                limits=(0.0, 1.0),
                load=lambda: self.saliency,
            ),
        ]
        return [
            TransformOutput(
                file_name=TRANSFORM_FILE,
                key="transform",
                grid=self.fixed_grid,
                source_index=1,
                load=lambda: self.transform,
            ),
            TransformOutput(file_name=INVERSE_FILE, load=lambda: self.inverse),
            *self._list_alignment_outputs("linear stage", build_linear_transform(self.linear_matrix)),
            *self._list_uncertainty_outputs(),
            *(output for output in maps if self._has_image_output(str(output.file_name))),
        ]

    def _list_uncertainty_outputs(self) -> list[Output]:
        if self.error_model is None:
            return [ScalarMapOutput(key="uncertainty", legend="Relative uncertainty", load=lambda: self.uncertainty)]
        return [
            *self._list_error_outputs(UNCERTAINTY_FILE, "uncertainty"),
            FileOutput(file_name=ERROR_MODEL_FILE, load=self.error_model.to_record),
        ]

    def to_record(self) -> Record:
        match = self.match
        return {
            "data_term": self.data_term,
            "smoothness": self.smoothness,
            "match": {
                "linear": match.linear,
                "elastic": match.elastic,
                "overlap": match.overlap,
                "distorted": match.distorted,
            },
            "linear_matrix": self.linear_matrix,
            "missing_voxels": {"fixed": self.missing[0], "moving": self.missing[1]},
            **self._build_pair_record(),
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> ElasticResult:
        if record["format_version"] == 1:
            fixed_grid, error_model = Grid.from_image(stored.read_image("warped.nii.gz")), None
        else:
            fixed_grid = decode_grid(record["fixed_grid"])
            error_model = FieldErrorModel.from_record(stored.read_arrays(ERROR_MODEL_FILE))
        match = record["match"]
        return cls(
            transform=stored.read_transform(TRANSFORM_FILE),
            load_inverse=partial(stored.read_transform, INVERSE_FILE),
            fixed_grid=fixed_grid,
            error_model=error_model,
            findings=decode_findings(record),
            linear_matrix=np.array(record["linear_matrix"], float),
            data_term=record["data_term"],
            smoothness=record["smoothness"],
            match=AlignmentScores(match["linear"], match["elastic"], match["overlap"], match["distorted"]),
            missing=(record["missing_voxels"]["fixed"], record["missing_voxels"]["moving"]),
            **cls._decode_pair_record(record),
        )
