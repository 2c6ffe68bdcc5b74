"""The result of a motion correction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.lazy_sequence import LazySequence
from ..core.table import Cell, Table
from ..core.verdict import Verdict
from ..files.image_files import ImageSource, convert_to_scalar
from ..files.records import Record, decode_grid, encode_grid
from ..files.result_directory import OutputFiles
from ..files.series import ImageSeries
from ..images.grid import RAS_SIGNS, Grid
from ..images.resampling import resample_output
from ..outputs.descriptors import (
    ChartOutput,
    ImageOutput,
    Output,
    SequenceOutput,
    Summary,
    TableOutput,
    TransformOutput,
    ViewerOutput,
)
from ..outputs.formatting import format_length
from ..outputs.viewer.content import PlacedImage, ViewerContent, ViewerFrame
from ..series.frames import FrameMotion
from ..series.time_curves import find_max_variance_region
from ..transforms.chain import FrameTransforms
from .base import Result
from .estimate_source import (
    ErrorOutputs,
    build_estimate,
    compute_typical_radius,
    get_inverse,
    get_transform,
    list_estimate_files,
)
from .findings import decode_findings
from .linear import LinearResult
from .motion_frame import FRAME_STEM, MOTION_FILE, FrameResult, decode_frames
from .pair import PairOutputConfig
from .stored import StoredResult
from .time_curves import CURVE_FILE, TIME_COLUMNS, Regions, build_curve_table, list_curve_outputs, read_regions
from .transform_estimate import DEFAULT_LEVEL, TransformEstimate

SERIES_FILE = "corrected.nii.gz"
HEAD_RADIUS_MM = 50.0  # Converts a rotation to a displacement, as Power et al. (2012) define framewise displacement.
FRAMEWISE_COLUMN = "framewise displacement (mm)"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MotionResult(Result):
    """The result of `correct_motion`. Points are in LPS mm, and frames are counted from 0.

    Attributes
    ----------
    model : str
        ``"elastic"`` or ``"rigid"``.
    reference : int or None
        The frame whose position was kept, or ``None`` for the mean position.
    grid : Grid
        The grid of the corrected series, which is that of frame 0.
    times : ndarray, shape (frames,), or None
        The time of each frame in seconds, if it is known.
    frame_results : tuple of FrameResult
        The source of `motions`, `estimates` and `missing`.
    load_frames : callable
        Returns `frames`.
    read_original : callable or None
        Reads an input frame by its index. A loaded result has none.
    source_grid : Grid or None
        The grid of the input, if that is a 3D image whose third axis is time.
    regions : mapping of str to ndarray, or None
        The voxels of the saved time-intensity curves. By default they are where the intensity varies most.
    output_config : PairOutputConfig
        The options that select the outputs.

    Examples
    --------
    >>> motion = regsure.correct_motion(["fixed.nii.gz", "moving.nii.gz"], model="rigid")
    >>> len(motion.frames), motion.estimates[1].error_radius([motion.grid.centre]).shape
    (2, (1,))
    """

    FORMAT_NAME = "motion"
    FORMAT_VERSION = 2

    model: str
    reference: int | None
    grid: Grid
    times: np.ndarray | None
    frame_results: tuple[FrameResult, ...]
    load_frames: Callable[[], tuple[sitk.Image, ...]]
    read_original: Callable[[int], sitk.Image] | None = None
    source_grid: Grid | None = None
    regions: Regions | None = None
    output_config: PairOutputConfig = field(default_factory=PairOutputConfig)

    @cached_property
    def frames(self) -> tuple[sitk.Image, ...]:
        """The corrected frames, each in its own pixel type."""
        return self.load_frames()

    @property
    def motions(self) -> tuple[FrameMotion, ...]:
        """Each frame's mean and largest displacement, its match with the other frames, and its findings."""
        return tuple(frame.motion for frame in self.frame_results)

    @property
    def missing(self) -> tuple[int, ...]:
        """The number of voxels without data in each frame."""
        return tuple(frame.missing_voxel_count for frame in self.frame_results)

    @property
    def doubtful(self) -> list[int]:
        """The indices of the frames whose verdict is not ``ok``."""
        return [index for index, motion in enumerate(self.motions) if motion.doubt]

    @property
    def estimates(self) -> Sequence[TransformEstimate]:
        """Each frame's transform with its error: ``estimates[i].error_radius(points)`` takes corrected points."""

        def build_frame_estimate(index: int) -> TransformEstimate:
            frame = self.frame_results[index]
            return build_estimate(frame.estimate_source, self.grid, frame.motion.findings)

        return LazySequence(len(self.frame_results), build_frame_estimate)

    @cached_property
    def transforms(self) -> FrameTransforms:
        """For each frame, the transform from points of the corrected series to its points."""
        return FrameTransforms(get_transform(frame.estimate_source) for frame in self.frame_results)

    @cached_property
    def inverses(self) -> FrameTransforms:
        """For each frame, the transform from its points to points of the corrected series."""
        return FrameTransforms(get_inverse(frame.estimate_source) for frame in self.frame_results)

    @cached_property
    def fits(self) -> tuple[LinearResult | None, ...]:
        """Each frame's pose with its parameter intervals; ``None`` if the model is elastic or it is uncorrected."""
        return tuple(frame.fit for frame in self.frame_results)

    @property
    def framewise_displacement(self) -> np.ndarray:
        """For the rigid model, each frame's motion since the previous one: shape (frames,), in mm.

        It is the sum of the absolute changes of the translations, and of the rotations as arcs on a sphere of 50 mm
        (Power et al. 2012). It is 0 for the first frame, and NaN for an uncorrected frame and the one after it.
        """
        if self.model != "rigid":
            raise InputError('Framewise displacement needs the rigid model. Correct the series with model="rigid".')
        rotation_count = 1 if self.grid.dimension == 2 else 3
        parameters = np.full((len(self.fits), rotation_count + self.grid.dimension), np.nan)
        for index, fit in enumerate(self.fits):
            if fit is not None:
                parameters[index] = fit.transform.GetParameters()
        changes = np.diff(parameters, axis=0, prepend=parameters[:1])
        changes[:, :rotation_count] = HEAD_RADIUS_MM * ((changes[:, :rotation_count] + np.pi) % (2 * np.pi) - np.pi)
        return np.asarray(np.abs(changes).sum(axis=1))

    def series(self) -> sitk.Image:
        """Join the corrected frames into one image whose last axis is time."""
        return ImageSeries(len(self.frames), self._get_frame, self.times, self.source_grid).join_frames(self.frames)

    def uncorrected(self, index: int) -> sitk.Image:
        """Read input frame ``index`` as a scalar image on the grid of the corrected series."""
        if self._originals is None:
            raise InputError("A loaded result does not hold its uncorrected frames. Read them from the input series.")
        return self._originals[index]

    def motion_table(self, level: float = DEFAULT_LEVEL, *, ras: bool = False) -> Table:
        """Tabulate each frame's motion along the LPS or the RAS axes, with its error radius at confidence ``level``.

        The rigid model adds each parameter with its interval, and the framewise displacement.
        """
        signs = (RAS_SIGNS if ras else np.ones(3))[: self.grid.dimension]
        columns = [
            *TIME_COLUMNS,
            "mean (mm)",
            "largest (mm)",
            *self._list_shift_columns(ras),
            "match",
            "doubtful",
            "reason",
        ]
        rows: list[list[Cell]] = []
        for index, motion in enumerate(self.motions):
            figures = [motion.mean, motion.largest, *(signs * motion.shift).tolist(), motion.match]
            rows.append([index, self._get_time(index), *figures, "yes" if motion.doubt else "no", motion.doubt])
        extra_columns = self._list_parameter_columns(level, ras)
        if self.model == "rigid":
            displacements = self.framewise_displacement.tolist()
            extra_columns[FRAMEWISE_COLUMN] = [None if np.isnan(value) else value for value in displacements]
        extra_columns["error radius (mm)"] = [
            compute_typical_radius(frame.estimate_source, level) for frame in self.frame_results
        ]
        extra_rows = zip(*extra_columns.values(), strict=True)
        return Table([*columns, *extra_columns], [[*row, *extra] for row, extra in zip(rows, extra_rows, strict=True)])

    def time_curve(self, region: ImageSource | None = None) -> Table:
        """Tabulate the mean intensity of a region in each frame, before and after the correction.

        Parameters
        ----------
        region : image, array or path, optional
            A mask, label map or segmentation on any grid, at the position of the corrected series. By default it is
            the ``region`` of `correct_motion`, or a small ball where the intensity varies most.

        Returns
        -------
        Table
            The frame, its time, and the columns ``before`` and ``after``. With several labels, each has its own two,
            such as ``label 2 after``. A loaded result lacks the input frames, so ``before`` is empty for a new region.
        """
        if region is None:
            return self._default_curve
        return self._build_curve_table(read_regions(region, self.grid))

    def products(self, region: ImageSource | None = None) -> OutputFiles:
        """List the files that `save` writes, by name, with the curves of ``region`` if it is given."""
        return (self if region is None else replace(self, regions=read_regions(region, self.grid))).list_files()

    def build_summary(self) -> Summary:
        mean = float(np.mean([motion.mean for motion in self.motions]))
        largest = max(motion.largest for motion in self.motions)
        values = {"mean_motion_mm": mean, "largest_motion_mm": largest, "doubtful_frame_count": len(self.doubtful)}
        notes = []
        if self.model == "rigid" and np.isfinite(displacements := self.framewise_displacement[1:]).any():
            values["mean_framewise_displacement_mm"] = mean_displacement = float(np.nanmean(displacements))
            notes.append(f"Mean framewise displacement: {format_length(mean_displacement)}.")
        return Summary(
            title="Motion correction",
            headline=(
                f"{len(self.motions)} frames moved by {format_length(mean)} on average, "
                f"and by at most {format_length(largest)}"
            ),
            verdict=self.verdict,
            findings=self.findings,
            notes=notes,
            values=values,
            details={"Model": self.model, "Position": "mean" if self.reference is None else f"frame {self.reference}"},
        )

    def list_outputs(self) -> list[Output]:
        frame_indices, outputs = range(len(self.frame_results)), list[Output]()
        if not self.output_config.transform_only:
            frames = [ImageOutput(load=partial(self._get_frame, index)) for index in frame_indices]
            outputs += [
                SequenceOutput(key="corrected", items=frames, is_background=True),
                ImageOutput(file_name=SERIES_FILE, load=self.series),
                ViewerOutput(title="Series", load=self._build_viewer_content),
            ]
        outputs += self._error_outputs.list_outputs()
        transforms = [
            TransformOutput(grid=self.grid, load=partial(get_transform, frame.estimate_source))
            for frame in self.frame_results
        ]
        outputs.append(SequenceOutput(key="transforms", items=transforms))
        for index, frame in enumerate(self.frame_results):
            outputs += list_estimate_files(frame.estimate_source, FRAME_STEM.format(index)).values()
        if not self.output_config.transform_only:
            outputs += list_curve_outputs(self._default_curve)
        time_column = TIME_COLUMNS[0] if self.times is None else TIME_COLUMNS[1]
        motion_chart = ChartOutput(
            key="motion plot",
            title="Curves",
            table_key="motion",
            x_column=time_column,
            y_columns=["mean (mm)", *self._list_shift_columns(ras=False)],
            x_title=time_column.capitalize(),
            y_title="Motion, mm",
        )
        load_table = partial(self.motion_table, self.output_config.level)
        motion_table = TableOutput(
            file_name=MOTION_FILE, key="motion", title="Frames", load=load_table, load_ras=partial(load_table, ras=True)
        )
        return [*outputs, motion_chart, motion_table]

    def render_report(self) -> str:
        from ..outputs.motion_report import render_time_profiles
        from ..outputs.report import render_report

        sections = []
        if (originals := self._originals) is not None and not self.output_config.transform_only:
            region = np.zeros(self.grid.shape, bool)
            region.flat[np.concatenate(list(self._default_regions.values()))] = True
            frame_pairs = zip(originals, _convert_to_scalars(self.frames), strict=True)
            shifts = np.array([motion.shift for motion in self.motions])
            sections.append(render_time_profiles(frame_pairs, self.grid, region, shifts))
        return render_report(self.build_summary(), self.list_outputs(), sections)

    def to_record(self) -> Record:
        return {
            "model": self.model,
            "reference": "mean" if self.reference is None else self.reference,
            "doubtful": self.doubtful,
            "grid": encode_grid(self.grid),
            "source_grid": self.source_grid and encode_grid(self.source_grid),
            **self.output_config.to_record(),
            "frames": [
                {"time": self._get_time(index)} | frame.to_record(self.output_config.level)
                for index, frame in enumerate(self.frame_results)
            ],
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> MotionResult:
        if "grid" in record:
            grid, source_grid = (
                decode_grid(record["grid"]),
                record["source_grid"] and decode_grid(record["source_grid"]),
            )
        else:  # Version 1.
            image, dimension = stored.read_image(SERIES_FILE), len(record["frames"][0]["shift"])
            grid = Grid.from_image(image[..., 0] if image.GetDimension() > dimension else image)
            source_grid = Grid.from_image(image) if dimension == 2 else None
        times = [frame["time"] for frame in record["frames"]]
        return cls(
            findings=decode_findings(record),
            model=record["model"],
            reference=None if record["reference"] == "mean" else record["reference"],
            grid=grid,
            times=None if None in times else np.array(times, float),
            frame_results=decode_frames(record, grid, stored),
            load_frames=partial(_read_frames, stored, grid, len(times)),
            source_grid=source_grid,
            output_config=PairOutputConfig.from_record(record),
        )

    @property
    def _originals(self) -> Sequence[sitk.Image] | None:
        """The input frames as scalar images on the grid of the corrected series."""
        if (read_original := self.read_original) is None:
            return None

        def load_original(index: int) -> sitk.Image:
            frame = convert_to_scalar(read_original(index), "frame")
            if Grid.from_image(frame).is_close_to(self.grid):
                return frame
            return resample_output(frame, self.grid, sitk.Transform(self.grid.dimension, sitk.sitkIdentity))

        return LazySequence(len(self.frame_results), load_original)

    @cached_property
    def _error_outputs(self) -> ErrorOutputs:
        return ErrorOutputs(
            item_name="frame",
            names=range(len(self.frame_results)),
            sources=[frame.estimate_source for frame in self.frame_results],
            is_usable=[
                frame.motion.match > 0 and frame.motion.verdict != Verdict.FAILED for frame in self.frame_results
            ],
            grid=self.grid,
            config=self.output_config,
        )

    @cached_property
    def _default_regions(self) -> Regions:
        if self.regions is not None:
            return self.regions
        return {"region": np.flatnonzero(find_max_variance_region(_convert_to_scalars(self.frames)))}

    @cached_property
    def _default_curve(self) -> Table:
        if self.stored is None or self.regions is not None:
            return self._build_curve_table(self._default_regions)
        rows = self.stored.read_table(CURVE_FILE)
        values = [[float(cell) if cell else None for cell in list(row.values())[1:]] for row in rows]
        return Table(list(rows[0]), [[index, *row] for index, row in enumerate(values)])

    def _build_curve_table(self, regions: Regions) -> Table:
        return build_curve_table(
            regions, self.times, {"before": self._originals, "after": _convert_to_scalars(self.frames)}
        )

    def _build_viewer_content(self) -> ViewerContent:
        corrected, originals = _convert_to_scalars(self.frames), self._originals
        frames = [
            ViewerFrame(
                f"frame {index}",
                after=PlacedImage(partial(corrected.__getitem__, index)),
                before=None if originals is None else PlacedImage(partial(originals.__getitem__, index)),
            )
            for index in range(len(corrected))
        ]
        total = sum(
            np.nan_to_num(sitk.GetArrayFromImage(frame).astype(np.float32), posinf=0, neginf=0) for frame in corrected
        )
        mean_frame = self.grid.create_image(np.asarray(total) / len(frames))
        return ViewerContent(
            fixed=mean_frame, frames=frames, is_series=True, fixed_name="mean frame", moving_name="frame"
        )

    def _get_frame(self, index: int) -> sitk.Image:
        return self.frames[index]

    def _get_time(self, index: int) -> float | None:
        return None if self.times is None else float(self.times[index])

    def _list_shift_columns(self, ras: bool) -> list[str]:
        return [f"shift {axis} (mm)" for axis in ("RAS" if ras else "xyz")[: self.grid.dimension]]

    def _list_parameter_columns(self, level: float, ras: bool) -> dict[str, Sequence[Cell]]:
        """Return each rigid parameter and its two confidence limits as columns, by name."""
        columns: dict[str, list[Cell]] = {}
        for index, fit in enumerate(self.fits):
            for name, value, low, high, _, unit, _ in () if fit is None else fit.parameter_table(level, ras=ras).rows:
                percent = f"{100 * level:g}%"
                cells = {f"{name} ({unit})": value, f"{name} low {percent}": low, f"{name} high {percent}": high}
                for column, cell in cells.items():
                    columns.setdefault(column, [None] * len(self.fits))[index] = cell
        return dict(columns)


def _convert_to_scalars(frames: Sequence[sitk.Image]) -> Sequence[sitk.Image]:
    return LazySequence(len(frames), lambda index: convert_to_scalar(frames[index], "frame"))


def _read_frames(stored: StoredResult, grid: Grid, frame_count: int) -> tuple[sitk.Image, ...]:
    image = stored.read_image(SERIES_FILE)
    component_count = image.GetNumberOfComponentsPerPixel()
    frame_shape = grid.shape if component_count == 1 else (*grid.shape, component_count)
    return tuple(map(grid.create_image, sitk.GetArrayViewFromImage(image).reshape(frame_count, *frame_shape)))
