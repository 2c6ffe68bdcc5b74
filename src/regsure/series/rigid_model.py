"""The rigid model of a series: each frame is registered to a mean of the frames that share its contrast."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..confidence import verdict_rules
from ..confidence.linear_error import LinearErrorModel
from ..confidence.linear_fit import Diagnostics, LinearFit, LinearFitConfig, fit_linear
from ..confidence.pose_assessment import add_residual_motion
from ..core.progress import Progress
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..core.verdict import Verdict
from ..images.grid import apply_affine
from ..images.interpolation import resample_affine
from ..images.medoid import find_medoid_index
from ..images.pyramid import compute_coarse_grid, downsample_volume
from ..images.volume import Volume
from ..linear.image_pair import is_thin
from ..metrics.sampling import compute_sampling_mask
from ..transforms.lie_group import compute_mean_frame
from .frames import FrameMotion, FrameSource
from .repeated_frames import METRIC, MIN_EDGE_AGREEMENT, RepeatEstimate, RepeatRegistration

logger = logging.getLogger(__name__)

_THUMBNAIL_LENGTH_VOXELS = 24  # Contrasts are compared at a scale that noise and residual motion do not affect.
_MAX_AVERAGED_FRAME_COUNT = 16  # The noise of such a mean adds 6% to a frame's own variance.
# A frame is part of the mean of its repeats, which hides 1/n of its error variance: at most an eighth with this many.
_MIN_REPEAT_COUNT = 8
_MAX_CACHED_VOXEL_COUNT = 50_000_000  # 200 MB of frames stay in memory. Later frames are read again for each pass.
_MAX_SEARCH_AGREEMENT = 0.3  # Below this edge agreement a frame's pose is searched globally. Tuned on the phantoms.


@dataclass(frozen=True, eq=False)
class RigidFrame:
    """The ``fit`` from points of the corrected series to points of one frame, and its summary ``motion``."""

    fit: LinearFit
    motion: FrameMotion


def estimate_rigid_motion(frames: FrameSource, progress: Progress) -> dict[int, RigidFrame]:
    """Estimate the pose of each frame that is not blank, by its index. With fewer than two there is none."""
    series = _RigidSeries(frames, progress.create_subrange(0, 0.05))
    if len(series.frame_indices) < 2:
        return {}
    anchor = series.load_anchor()
    fits = series.fit_repeats(anchor, progress.create_subrange(0.05, 0.3))
    logger.info("%d of %d frames repeat the medoid frame", len(fits), len(series.frame_indices))
    if len(fits) < len(series.frame_indices):
        fits = series.fit_other_frames(anchor, fits, progress.create_subrange(0.3, 1))
    if frames.reference_index is not None:
        fits = _rebase_to_frame(fits, frames.reference_index)
    elif anchor.grid.is_close_to(frames.grid):
        fits = _rebase_to_mean(fits)
    anchor_points = compute_sampling_mask(downsample_volume(anchor, series.thumbnail_spacing)).compute_points()
    points = apply_affine(np.linalg.inv(fits[series.medoid_index].matrix), anchor_points)
    weights, rigid_frames = np.ones(points.shape[1]), {}
    for index, fit in fits.items():
        displacements = apply_affine(fit.matrix, points) - points
        motion = FrameMotion.from_displacements(displacements, weights, fit.diagnostics.edge_agreement, fit.findings)
        rigid_frames[index] = RigidFrame(fit, motion)
    return rigid_frames


class _RigidSeries:
    """The frames that are not blank. The anchor is their medoid, to which the first pass registers them."""

    def __init__(self, frames: FrameSource, progress: Progress) -> None:
        self._frames, grid = frames, frames.grid
        self._cached_frames: dict[int, Volume] = {}
        self._runner = TaskRunner(use_threads=grid.size <= MAX_SMALL_IMAGE_VOXEL_COUNT)
        self.thumbnail_spacing = float((np.array(grid.shape) * grid.spacing).max()) / _THUMBNAIL_LENGTH_VOXELS
        self._thumbnail_grid = compute_coarse_grid(grid, self.thumbnail_spacing)[0]

        def load_thumbnail(index: int) -> np.ndarray | None:
            volume = frames.load_volume(index)
            if volume is None:
                return None
            if (index + 1) * grid.size <= _MAX_CACHED_VOXEL_COUNT:
                self._cached_frames[index] = volume
            return self._build_thumbnail(volume)

        thumbnails = self._map_frames(load_thumbnail, range(frames.frame_count), progress)
        self._thumbnails = {index: thumbnail for index, thumbnail in thumbnails.items() if thumbnail is not None}
        self.frame_indices = list(self._thumbnails)

    @property
    def medoid_index(self) -> int:
        return self.frame_indices[find_medoid_index(np.array(list(self._thumbnails.values())))]

    def load_anchor(self) -> Volume:
        anchor, frames = self._load_frame(self.medoid_index), self._frames
        return replace(
            anchor, mask=None if frames.mask is None else resample_affine(frames.mask, frames.grid, anchor.grid)
        )

    def fit_repeats(self, anchor: Volume, progress: Progress) -> dict[int, LinearFit]:
        """Register the frames that repeat the anchor to the mean of some of them, at the anchor's position."""
        grid = self._frames.grid
        if len(self.frame_indices) < _MIN_REPEAT_COUNT or is_thin(grid) or not anchor.grid.is_close_to(grid):
            return {}
        to_anchor = RepeatRegistration(anchor, anchor)

        def align_repeat(index: int) -> np.ndarray | None:
            frame = self._load_frame(index)
            matrix = to_anchor.find_pose(frame)
            return None if matrix is None else self._resample_frame(frame, matrix)

        candidates = self.frame_indices[:: -(-len(self.frame_indices) // _MAX_AVERAGED_FRAME_COUNT)]
        aligned = self._map_frames(align_repeat, candidates, progress.create_subrange(0, 0.3)).values()
        repeats = [values for values in aligned if values is not None]
        if len(repeats) < _MIN_REPEAT_COUNT:
            return {}
        to_mean = RepeatRegistration(self._average_frames(repeats, np.ones(len(repeats))), anchor)
        estimates = self._map_frames(
            lambda index: to_mean.estimate_pose(self._load_frame(index)),
            self.frame_indices,
            progress.create_subrange(0.3, 0.9),
        )
        accepted = {index: estimate for index, estimate in estimates.items() if estimate is not None}
        return self._assess_repeats(to_mean, accepted, progress.create_subrange(0.9, 1))

    def fit_other_frames(
        self, anchor: Volume, repeat_fits: dict[int, LinearFit], progress: Progress
    ) -> dict[int, LinearFit]:
        """Register each other frame to the anchor, then to a mean of the frames most like it. Return all fits."""
        other_indices = [index for index in self.frame_indices if index not in repeat_fits]
        first_fits = repeat_fits | self._map_frames(
            lambda index: _fit_to_anchor(anchor, self._load_frame(index)),
            other_indices,
            progress.create_subrange(0, 0.45),
        )
        poses = np.array([first_fits[index].matrix for index in self.frame_indices])
        # The means are built on frame 0's grid, so they have to lie near frame 0 if the anchor's grid is another.
        to_anchor = np.eye(poses.shape[1]) if anchor.grid.is_close_to(self._frames.grid) else np.linalg.inv(poses[0])
        first_fits = {index: _change_frame(fit, to_anchor) for index, fit in first_fits.items()}
        aligned = self._map_frames(
            lambda index: self._resample_frame(self._load_frame(index), first_fits[index].matrix),
            self.frame_indices,
            progress.create_subrange(0.45, 0.5),
        )
        thumbnails = {
            index: self._build_thumbnail(Volume(np.nan_to_num(values).astype(np.float32), self._frames.grid))
            for index, values in aligned.items()
        }

        def fit_frame(index: int) -> LinearFit:
            # The frame itself is left out, because its own noise would hold it at its first pose.
            distances = {
                other: ((thumbnails[other] - thumbnails[index]) ** 2).sum() for other in aligned if other != index
            }
            candidates = [other for other in distances if first_fits[other].verdict is not Verdict.FAILED] or distances
            neighbours = sorted(candidates, key=distances.__getitem__)[:_MAX_AVERAGED_FRAME_COUNT]
            weights = 1 / (np.array([distances[other] for other in neighbours]) + 1e-6)
            weights /= weights.sum()
            reference = self._average_frames([aligned[other] for other in neighbours], weights)
            fit = fit_linear(reference, self._load_frame(index), LinearFitConfig(initial=first_fits[index].matrix))
            # The first-pass errors of frames with one contrast are taken to be equal, so they do not average out.
            # Those of repeats of the anchor are noise, which does.
            inherited_modes = [
                weight**0.5 * first_fits[other].error_model.modes
                for other, weight in zip(neighbours, weights, strict=True)
                if not _is_repeat(first_fits[other])
            ]
            return _add_modes(fit, inherited_modes)

        fits = first_fits | self._map_frames(fit_frame, other_indices, progress.create_subrange(0.5, 1))
        return dict(sorted(fits.items()))

    def _assess_repeats(
        self, registration: RepeatRegistration, estimates: dict[int, RepeatEstimate], progress: Progress
    ) -> dict[int, LinearFit]:
        """Add the residual motion and the findings.

        Non-rigid motion raises a pose's variance. So it is estimated from the frame with the largest variance down to
        the first frame that has no finding. The remaining frames get that frame's, scaled by their variance.
        """
        fits: dict[int, LinearFit] = {}
        clean_estimate, clean_model = None, None
        for index, estimate in sorted(estimates.items(), key=lambda item: -item[1].pose.total_variance):
            pose, modes, motion_finding = estimate.pose, estimate.pose.compute_modes(), None
            error_model = LinearErrorModel(
                modes=modes, unconstrained_modes=modes[:0], degrees_of_freedom=pose.degrees_of_freedom
            )
            if clean_estimate is None or clean_model is None:
                progress(len(fits) / len(estimates), "Estimating the non-rigid motion")
                alignment = registration.describe_frame(self._load_frame(index), pose.matrix)
                error_model, motion_finding = add_residual_motion(error_model, alignment, pose.matrix)
                if motion_finding is None or motion_finding.severity is Verdict.OK:
                    clean_estimate, clean_model = estimate, error_model
            elif (variance := clean_model.residual_variance) is not None:
                ratio = pose.total_variance / clean_estimate.pose.total_variance
                error_model = replace(error_model, residual_variance=replace(variance, values=ratio * variance.values))
            findings = verdict_rules.collect_findings(
                [motion_finding, verdict_rules.check_precision(pose.max_standard_error, registration.spacing)]
            ) or (verdict_rules.report_clear_match(estimate.edge_agreement, estimate.overlap_fraction),)
            diagnostics = Diagnostics(
                metric=METRIC,
                metric_value=None,
                final_metric=METRIC,
                spacing=registration.spacing,
                edge_agreement=estimate.edge_agreement,
                overlap=estimate.overlap_fraction,
                missing=(0, estimate.missing_voxel_count),
                residual=None,
            )
            fits[index] = LinearFit(pose.matrix, error_model, findings, diagnostics)
        return dict(sorted(fits.items()))

    def _map_frames[Value](
        self, function: Callable[[int], Value], indices: Sequence[int], progress: Progress
    ) -> dict[int, Value]:
        return dict(
            zip(indices, self._runner.map_items(function, indices, progress, "Aligning the frames"), strict=True)
        )

    def _load_frame(self, index: int) -> Volume:
        volume = self._cached_frames.get(index) or self._frames.load_volume(index)
        assert volume is not None
        return volume

    def _build_thumbnail(self, frame: Volume) -> np.ndarray:
        """Return the frame at a low resolution, as a vector with zero mean and unit norm."""
        frame = downsample_volume(frame, self.thumbnail_spacing)
        values = resample_affine(frame.values, frame.grid, self._thumbnail_grid).ravel()
        return np.asarray((values - values.mean()) / (values.std() * values.size**0.5 + 1e-9))

    def _resample_frame(self, frame: Volume, matrix: np.ndarray) -> np.ndarray:
        """Resample the frame to the series' grid, in float16 to halve the memory, with NaN where it has no data."""
        grid = self._frames.grid
        values = resample_affine(frame.values, frame.grid, grid, matrix, outside=np.nan)
        if frame.valid_fraction is not None:
            values[resample_affine(frame.valid_fraction, frame.grid, grid, matrix) <= 0.9] = np.nan
        return values.astype(np.float16)

    def _average_frames(self, aligned_frames: Sequence[np.ndarray], weights: np.ndarray) -> Volume:
        """Return the weighted mean of frames from ``_resample_frame``. It has data where over half the weight has."""
        total, coverage = np.zeros((2, *self._frames.grid.shape), np.float32)
        for aligned, weight in zip(aligned_frames, (weights / weights.sum()).astype(np.float32), strict=True):
            values = aligned.astype(np.float32)
            has_data = ~np.isnan(values)
            total += weight * np.where(has_data, values, 0)
            coverage += weight * has_data
        is_valid = coverage > 0.5
        valid_fraction = None if is_valid.all() else is_valid.astype(np.float32)
        mean = total / np.maximum(coverage, 1e-9)
        return Volume(mean, self._frames.grid, valid_fraction=valid_fraction, mask=self._frames.mask)


def _fit_to_anchor(anchor: Volume, frame: Volume) -> LinearFit:
    """Register from the headers' pose, and search globally only if that gives no match."""
    fit = fit_linear(anchor, frame, LinearFitConfig(initial=np.eye(anchor.grid.dimension + 1)))
    if fit.diagnostics.edge_agreement >= _MAX_SEARCH_AGREEMENT:
        return fit
    return fit_linear(anchor, frame, LinearFitConfig())


def _is_repeat(fit: LinearFit) -> bool:
    """Test whether a fit to the anchor found the same edges and, since it selected correlation, the same contrast."""
    return fit.diagnostics.metric == METRIC and fit.diagnostics.edge_agreement >= MIN_EDGE_AGREEMENT


def _add_modes(fit: LinearFit, extra_modes: Sequence[np.ndarray]) -> LinearFit:
    return replace(fit, error_model=replace(fit.error_model, modes=np.vstack([fit.error_model.modes, *extra_modes])))


def _change_frame(fit: LinearFit, frame: np.ndarray) -> LinearFit:
    return replace(fit, matrix=fit.matrix @ frame, error_model=fit.error_model.change_frames(frame))


def _rebase_to_mean(fits: dict[int, LinearFit]) -> dict[int, LinearFit]:
    """Express the fits from the mean pose of those that did not fail."""
    poses = [fit.matrix for fit in fits.values() if fit.verdict is not Verdict.FAILED]
    if not poses:
        return fits
    frame = compute_mean_frame(np.array(poses))
    return {index: _change_frame(fit, frame) for index, fit in fits.items()}


def _rebase_to_frame(fits: dict[int, LinearFit], reference_index: int) -> dict[int, LinearFit]:
    """Express the fits from the pose of one frame, whose error then adds to that of every other frame."""
    reference = fits[reference_index]
    frame, reference_error = np.linalg.inv(reference.matrix), reference.error_model
    rebased = {
        index: _change_frame(_add_modes(fit, [fit.matrix @ frame @ reference_error.modes]), frame)
        for index, fit in fits.items()
    }
    exact_error = replace(reference_error, modes=0 * reference_error.modes, residual_variance=None, residual_bound=None)
    return rebased | {reference_index: _change_frame(replace(reference, error_model=exact_error), frame)}
