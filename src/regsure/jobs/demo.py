"""The command ``demo``: simulated scans with known motion, so that RegSure can be tried without any data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..api.linear_registration import register_rigid
from ..api.motion_correction import correct_motion
from ..api.options import Option, validate_options
from ..core.progress import Progress, ProgressCallback
from ..files.records import Record
from ..files.result_directory import OutputFiles
from ..files.stored_image import join_frames
from ..images.grid import apply_affine
from ..outputs.descriptors import Output, Summary
from ..phantoms.perfusion import ORGANS, simulate_perfusion_series
from ..phantoms.studies import simulate_pet_mr_study
from ..results.base import Result
from ..results.stored import StoredResult
from ..transforms.matrices import build_linear_transform, map_points
from .job_spec import JobSpec

PET_MR_CASE = "pet-mr"
SERIES_CASES = {f"{organ}-{dimension}d": (organ, dimension) for organ in ORGANS for dimension in (2, 3)}
SERIES_SIZE_BY_DIMENSION = {2: 192, 3: 96}  # Voxels per side. Either series is corrected in a few seconds.
BRAIN_HALF_WIDTH_MM = 50  # Points within this distance of the origin along each axis are inside the phantom's head.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DemoResult(Result):
    """A registration's result, saved in its own format together with the simulated inputs."""

    registration: Result
    comparison: str
    simulated_files: Mapping[str, sitk.Image | sitk.Transform]

    def build_summary(self) -> Summary:
        summary = self.registration.build_summary()
        return replace(summary, notes=[*summary.notes, self.comparison])

    def list_outputs(self) -> Sequence[Output]:
        return self.registration.list_outputs()

    def list_files(self) -> OutputFiles:
        return {**self.registration.list_files(), **self.simulated_files}

    def to_record(self) -> Record:
        return self.registration.to_record()

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> DemoResult:
        raise TypeError("A demo is stored in the format of its registration, and loads as that result.")


@validate_options
def run_demo(
    *,
    case: Annotated[str, Option(choices=(PET_MR_CASE, *SERIES_CASES))] = PET_MR_CASE,
    progress: ProgressCallback | None = None,
) -> DemoResult:
    """Simulate scans with known motion, register them, and compare with the truth.

    Parameters
    ----------
    case : str
        What to simulate.
    """
    if case == PET_MR_CASE:
        return _register_pet_to_mr(Progress(progress))
    return _correct_perfusion_series(*SERIES_CASES[case], Progress(progress))


def _register_pet_to_mr(progress: Progress) -> DemoResult:
    progress(0, "Simulating PET and MR")
    mr, pet, true_matrix = simulate_pet_mr_study()
    result = register_rigid(mr, pet, progress=progress.create_subrange(0.5, 1))
    points = np.random.default_rng(0).uniform(-BRAIN_HALF_WIDTH_MM, BRAIN_HALF_WIDTH_MM, (3, 200))
    mean_error = np.linalg.norm(map_points(result.transform, points) - apply_affine(true_matrix, points), axis=0).mean()
    mean_radius = result.error_radius(points.T).mean()
    true_transform = build_linear_transform(true_matrix, rigid=True)
    return DemoResult(
        registration=result,
        comparison=f"In the brain the true error is {mean_error:.2g} mm, and the 95% radius {mean_radius:.2g} mm.",
        simulated_files={"mr.nii.gz": mr, "pet.nii.gz": pet, "truth.tfm": true_transform},
    )


def _correct_perfusion_series(organ: str, dimension: int, progress: Progress) -> DemoResult:
    progress(0, "Simulating a perfusion series")
    series = simulate_perfusion_series(organ, dimension, size=SERIES_SIZE_BY_DIMENSION[dimension])
    result = correct_motion(
        series.frames, times=series.times.tolist(), region=series.lesion, progress=progress.create_subrange(0.3, 1)
    )
    before, after = series.compute_residual_motion(None), series.compute_residual_motion(result.transforms)
    return DemoResult(
        registration=result,
        comparison=f"The {organ} truly moves by {before:.2g} mm before the correction, and by {after:.2g} mm after.",
        simulated_files={"series.nii.gz": join_frames(series.frames, result.times), "lesion.nii.gz": series.lesion},
    )


DEMO_JOB = JobSpec("demo", run_demo, formats=("linear", "motion"))
