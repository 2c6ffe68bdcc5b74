"""``correct_motion`` and ``measure_time_curves``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import SimpleITK as sitk

from ..confidence.linear_error import build_ignorance_model
from ..confidence.linear_fit import Diagnostics, LinearFit
from ..confidence.verdict_rules import collect_findings
from ..core.errors import InputError
from ..core.progress import NULL_PROGRESS, Progress, ProgressCallback
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.image_files import ImageSource, convert_to_scalar, is_image_source
from ..files.paths import PathLike
from ..files.point_files import PointSource, read_points
from ..files.series import ImageSeries, SeriesSource, read_series
from ..images.grid import MIN_AXIS_LENGTH, Grid
from ..images.resampling import resample_frames
from ..images.volume import Volume, prepare_volume, resample_mask
from ..results.estimate_source import EstimateSource, get_transform
from ..results.linear import LinearEstimate
from ..results.loading import load_result
from ..results.motion import MotionResult
from ..results.motion_frame import FrameResult
from ..results.pair import PairOutputConfig
from ..results.time_curves import TimeCurves, read_regions
from ..results.transform_estimate import DEFAULT_LEVEL
from ..series.elastic_model import build_uncorrected_deformation, estimate_elastic_motion
from ..series.frames import FrameMotion, FrameSource
from ..series.rigid_model import estimate_rigid_motion
from ..series.verdict_rules import report_uncorrected_frame, summarise_frames
from .group_inputs import make_absolute
from .inputs import read_mask, reduce_dimension, validate_image_size
from .options import Option, reject_unused_options, validate_options
from .shared_options import ConfidenceLevel, Interpolation, Smoothness

MODELS = ("elastic", "rigid")
ESTIMATION_FRACTION = 0.9  # Of the progress bar. The rest is for resampling the frames.


@validate_options
def correct_motion(
    frames: SeriesSource,
    *,
    model: Annotated[str, Option(choices=MODELS)] = "elastic",
    reference: int | str | None = None,
    smoothness: Smoothness = 1.0,
    mask: ImageSource | None = None,
    region: ImageSource | None = None,
    times: Sequence[float] | None = None,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    progress: ProgressCallback | None = None,
) -> MotionResult:
    """Correct the motion of a time series, whose contrast may change between frames.

    Parameters
    ----------
    frames : image, path, or sequence of them
        A 4D image, a DICOM directory, a 3D image whose third axis is time, or one image for each frame.
    model : str
        The kind of transform. ``rigid`` suits the head, and gives parameter intervals and framewise displacement.
    reference : int or "mean", optional
        The frame, counted from 0, whose position is kept; by default the mean position.
    smoothness : float
        The weight of the elastic model's regularisation; a larger one gives smoother fields.
    mask : image, array or path, optional
        Compare only the voxels where this mask is non-zero. It may be on any grid.
    region : image, array or path, optional
        The labels of the saved time-intensity curves; by default a small ball where the intensity varies most.
    times : sequence of float, optional
        The time of each frame in seconds; by default it comes from the files.
    targets : points or path, optional
        Points of the corrected series at which to report each frame's error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported intervals and radii.
    interpolation : str, optional
        How the frames are resampled; by default ``nearest`` for label maps and otherwise ``linear``.
    transform_only : bool
        Save no image volumes and no curves.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    MotionResult
        The corrected frames, and for each the transform from corrected points to its points, with its error.

    Examples
    --------
    >>> motion = regsure.correct_motion(["fixed.nii.gz", "moving.nii.gz"], model="rigid", reference=0)
    >>> motion.framewise_displacement.shape
    (2,)
    """
    if model == "rigid":
        reject_unused_options(correct_motion, "with the rigid model", smoothness=smoothness)
    progress_range = Progress(progress)
    progress_range(0, "Reading the series")
    series_input = SeriesInput(frames, times)
    series, first_frame = series_input.series, series_input.read_frame(0)
    if series.frame_count == 1 and series_input.is_file:
        raise InputError(
            "`frames` holds one image and not a time series. Give a 4D file, a DICOM series that repeats its slice "
            "positions, or one file for each frame."
        )
    validate_image_size(first_frame, "first frame")
    grid, reference_index = Grid.from_image(first_frame), _resolve_reference(reference, series.frame_count)
    regions = None if region is None else read_regions(region, grid)
    points = None if targets is None else read_points(targets, "targets", grid.dimension, grid)
    missing_voxel_counts: dict[int, int] = {}  # Of each frame that has been loaded and is not blank.
    source = FrameSource(
        frame_count=series.frame_count,
        load_volume=partial(_load_frame, series_input, missing_voxel_counts),
        grid=grid,
        mask=None if mask is None else resample_mask(grid, read_mask(mask, first_frame, "mask"), "series"),
        reference_index=reference_index,
    )
    if reference_index is not None and source.load_volume(reference_index) is None:
        raise InputError(f"`reference` is frame {reference_index}, which is blank. Choose another frame.")
    estimates = _estimate_frames(source, model, smoothness, progress_range.create_subrange(0, ESTIMATION_FRACTION))
    if not missing_voxel_counts:
        raise InputError("Every frame of the series is blank. Choose a series that shows anatomy.")
    frame_results = tuple(
        FrameResult(
            *(estimates.get(index) or _build_uncorrected(grid, model, is_blank=index not in missing_voxel_counts)),
            missing_voxel_counts.get(index, grid.size),
        )
        for index in range(series.frame_count)
    )
    resample_series = partial(_resample_series, series_input, grid, frame_results, interpolation)
    # The frames are resampled now unless only transforms are requested, so the result does not need its input files.
    resampling_progress = progress_range.create_subrange(ESTIMATION_FRACTION, 1)
    load_frames = resample_series if transform_only else partial(tuple, resample_series(resampling_progress))
    progress_range(1, "Corrected")
    return MotionResult(
        findings=collect_findings(
            [*summarise_frames([frame.motion for frame in frame_results]), *_list_notes(series, grid)]
        ),
        model=model,
        reference=reference_index,
        grid=grid,
        times=series.times,
        frame_results=frame_results,
        load_frames=load_frames,
        read_original=series_input.read_stored_frame,
        source_grid=series.source_grid,
        regions=regions,
        output_config=PairOutputConfig(
            level=level, targets=points, interpolation=interpolation, transform_only=transform_only
        ),
    )


@validate_options
def measure_time_curves(
    motion: MotionResult | PathLike, region: Annotated[ImageSource | None, Option(positional=True)] = None
) -> TimeCurves:
    """Measure time-intensity curves in a corrected series, one for each label of a region.

    Parameters
    ----------
    motion : MotionResult or path
        A motion result, or the directory in which one was saved.
    region : image, array or path, optional
        A mask, label map or segmentation on any grid; by default the region of the motion result.

    Returns
    -------
    TimeCurves
        The table of `MotionResult.time_curve`, as a result that can be saved.

    Examples
    --------
    >>> directory = regsure.correct_motion(["fixed.nii.gz", "moving.nii.gz"], model="rigid").save("motion-result")
    >>> regsure.measure_time_curves(directory).table.columns
    ['frame', 'time (s)', 'before', 'after']
    """
    result = motion if isinstance(motion, MotionResult) else load_result(motion, MotionResult)
    return TimeCurves(table=result.time_curve(region))


class SeriesInput:
    """The source of a series. It is picklable, and opens the series again after it is unpickled."""

    def __init__(self, source: SeriesSource, times: Sequence[float] | None) -> None:
        is_list = isinstance(source, Sequence) and not is_image_source(source)
        self._source: Any = list(map(make_absolute, source)) if is_list else make_absolute(source)  # type: ignore[arg-type]
        self._times = times

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._times)

    @property
    def is_file(self) -> bool:
        """Whether the first or only source is a file or a directory."""
        return isinstance(self._source[0] if isinstance(self._source, list) else self._source, Path)

    @cached_property
    def series(self) -> ImageSeries:
        """The opened series."""
        return read_series(self._source, self._times)

    @cached_property
    def _dimension(self) -> int:
        return int(self.series.read_frame(0).GetDimension())

    def read_frame(self, index: int) -> sitk.Image:
        """Read a frame as a scalar image with the dimension of frame 0."""
        frame = reduce_dimension(self.series.read_frame(index), self._dimension, f"frame {index}")
        if frame.GetDimension() != self._dimension:
            raise InputError(f"Frame {index} is 2D and frame 0 is 3D. Give frames of one dimension.")
        return frame

    def read_stored_frame(self, index: int) -> sitk.Image:
        """Read a frame as `read_frame` does, but keep the channels of a colour image."""
        frame = self.series.read_stored_frame(index)
        if frame.GetNumberOfComponentsPerPixel() > 1 and "complex" not in frame.GetPixelIDTypeAsString():
            return reduce_dimension(frame, self._dimension, f"frame {index}")
        return reduce_dimension(convert_to_scalar(frame, f"frame {index}"), self._dimension, f"frame {index}")


def _resolve_reference(reference: int | str | None, frame_count: int) -> int | None:
    """Return the reference frame's index, or ``None`` for the mean position. Negative ones count from the end."""
    if reference is None or reference == "mean":
        return None
    if not str(reference).removeprefix("-").isdecimal() or not -frame_count <= int(reference) < frame_count:
        raise InputError(f"`reference` is {reference!r}. Give 'mean' or a frame from 0 to {frame_count - 1}.")
    return int(reference) % frame_count


def _load_frame(series: SeriesInput, missing_voxel_counts: dict[int, int], index: int) -> Volume | None:
    """Return a frame's volume and record its count of missing voxels, or return ``None`` if it is blank."""
    image = series.read_frame(index)
    try:
        volume = prepare_volume(image, f"frame {index}")
    except InputError:  # It is constant, or has no finite value.
        return None
    missing_voxel_counts[index] = int(volume.missing_voxel_count)
    return volume


def _estimate_frames(
    source: FrameSource, model: str, smoothness: float, progress: Progress
) -> dict[int, tuple[FrameMotion, EstimateSource]]:
    if model == "rigid":
        return {
            index: (frame.motion, LinearEstimate.from_fit(frame.fit, source.grid, model))
            for index, frame in estimate_rigid_motion(source, progress).items()
        }
    deformations = estimate_elastic_motion(source, smoothness, progress)
    return {index: (deformation.motion, deformation) for index, deformation in deformations.items()}


def _build_uncorrected(grid: Grid, model: str, is_blank: bool) -> tuple[FrameMotion, EstimateSource]:
    """Return the identity, with an error as large as the image."""
    motion = FrameMotion(0.0, 0.0, (0.0,) * grid.dimension, 0.0, (report_uncorrected_frame(is_blank),))
    if model == "elastic":
        return motion, build_uncorrected_deformation(grid, motion)
    identity = np.eye(grid.dimension + 1)
    error_model = build_ignorance_model("rigid", identity, grid)
    diagnostics = Diagnostics("none", None, "none", float(grid.spacing.min()), 0.0, 0.0, (0, 0), None)
    return motion, LinearEstimate.from_fit(LinearFit(identity, error_model, motion.findings, diagnostics), grid, model)


def _resample_series(
    series: SeriesInput,
    grid: Grid,
    frame_results: Sequence[FrameResult],
    interpolation: str | None,
    progress: Progress = NULL_PROGRESS,
) -> tuple[sitk.Image, ...]:
    originals = map(series.read_stored_frame, range(len(frame_results)))
    transforms = (get_transform(frame.estimate_source) for frame in frame_results)
    corrected: list[sitk.Image] = []
    for frame in resample_frames(originals, grid, transforms, interpolation=interpolation):
        progress(len(corrected) / len(frame_results), "Resampling the frames")
        corrected.append(frame)
    return tuple(corrected)


def _list_notes(series: ImageSeries, grid: Grid) -> list[Finding]:
    """Report what was assumed about the input."""
    notes = []
    if series.source_grid is not None:
        notes.append(Finding(FindingCode.THIRD_AXIS_IS_TIME, Verdict.OK, "The image's third axis was taken for time."))
    if min(grid.shape) < MIN_AXIS_LENGTH:
        message = f"Through-plane motion is undetermined, because there are fewer than {MIN_AXIS_LENGTH} slices."
        notes.append(Finding(FindingCode.IN_PLANE_ONLY, Verdict.OK, message))
    return notes
