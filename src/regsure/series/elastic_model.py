"""The deformable model of a series: from the frames to each frame's displacement field and findings."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from ..confidence.calibration import SIGNAL_WEIGHTS
from ..confidence.field_assessment import check_radius
from ..confidence.field_error import FieldErrorModel, FieldErrors, estimate_field_errors
from ..confidence.linear_error import compute_ignorance_sigma
from ..confidence.verdict_rules import collect_findings
from ..core.errors import InputError
from ..core.parallel import split_rows
from ..core.progress import Progress
from ..core.statistics import compute_geometric_mean
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..elastic.domain import RegistrationDomain, build_pair_domain, coarsen_domain
from ..elastic.level_solver import DeformationModel
from ..elastic.refinement import refine_field
from ..elastic.warped_level import WarpedLevel
from ..images.grid import Grid
from ..images.volume import Volume
from ..linear.image_pair import compute_resolution
from ..transforms.displacement_field import DisplacementField, build_control_grid
from ..transforms.folding import remove_folds
from ..transforms.inversion import invert_field, invert_field_densely
from ..transforms.matrices import build_field_transform
from .frames import FrameMotion, FrameSource, select_frames
from .joint_optimiser import optimise_fields
from .short_series import register_short_series
from .temporal_pca import TemporalPcaCost
from .verdict_rules import check_frame_match, check_volume_change

logger = logging.getLogger(__name__)

# Voxels of a frame, by dimension. Breathing is smooth, and coarser voxels are less noisy. Tuned on the phantoms.
_MAX_FRAME_VOXEL_COUNTS = {2: 20_000, 3: 120_000}
_MAX_SERIES_VOXEL_COUNT = 8_000_000  # A longer series is coarsened, so its working copies stay smaller than the output.
_MIN_TEMPORAL_FRAME_COUNT = 4  # With fewer frames, PCA cannot separate enhancement from motion.
# Dimensionless. A joint estimate is more precise than the same signals imply for a pair. The benchmark
# `motion_series calibration` fits these weights. The relaxation is left out, because it is costly and adds little.
JOINT_SIGNAL_WEIGHTS = {
    "inconsistency": 0.69,
    "mean_inconsistency": 2.1,
    "unexplained_strain": 2.7,
    "unsupported_distance": 0.17,
    "voxel_size": 0.077,
}
_ERROR_DATA_TERM = "gradient"  # Edge orientations tolerate the error in the contrast of a prediction.
_REVERSE_ITERATION_COUNT = 4  # Chosen on `motion_series calibration`.
_ERROR_CHUNK_VOXEL_COUNT = 1_000_000  # The errors of this many voxels of frames are estimated at a time.


@dataclass(frozen=True, eq=False)
class FrameDeformation:
    """The displacement of one frame from the corrected series. It is picklable.

    Attributes
    ----------
    domain : RegistrationDomain
    field : DisplacementField
        Over ``domain``, tapered to zero around it, without folds.
    voxel_size : float
        Of the frames, in mm. It sets the precision of the inverse.
    error_model : FieldErrorModel
    motion : FrameMotion
    """

    domain: RegistrationDomain
    field: DisplacementField
    voxel_size: float
    error_model: FieldErrorModel
    motion: FrameMotion

    def build_transform(self) -> sitk.Transform:
        """Build the transform from points of the corrected series to points of the frame."""
        return build_field_transform(*self.domain.to_physical_field(self.field))

    def build_inverse_transform(self) -> sitk.Transform:
        """Build the transform from points of the frame to points of the corrected series."""
        return build_field_transform(*self.domain.to_physical_field(invert_field_densely(self.field, self.voxel_size)))

    def load_error_model(self) -> FieldErrorModel:
        """Return the error model."""
        return self.error_model


@dataclass(frozen=True, eq=False)
class _LayerSolution:
    """The frames of one layer: zero-mean fields, their errors and matches, and the anatomy at each control point."""

    field: DisplacementField
    errors: FieldErrors
    matches: np.ndarray
    structure_weights: np.ndarray


def estimate_elastic_motion(frames: FrameSource, smoothness: float, progress: Progress) -> dict[int, FrameDeformation]:
    """Estimate the deformation of each frame that is not blank, by its index. With fewer than two there is none."""
    domain = _build_domain(frames)
    frame_indices, stacks = _load_stacks(frames, domain, progress.create_subrange(0, 0.1))
    logger.info("Comparing %d frames on a grid of shape %s", len(frame_indices), domain.grid.shape)
    if len(frame_indices) < 2:
        return {}
    # The slices of a thin slab are acquired at different times, so each is corrected on its own.
    bounds = np.linspace(0.1, 0.95, len(stacks) + 1)
    layers = [
        _solve_layer(stack, smoothness, progress.create_subrange(*bounds[index : index + 2]))
        for index, stack in enumerate(stacks)
    ]
    control_grid = layers[0].field.control_grid
    fields = [DisplacementField(vectors, control_grid) for vectors in _stack_layers(layers)]
    errors = [
        FieldErrors(
            layers[0].errors.grid,
            np.stack([layer.errors.radii[index] for layer in layers]),
            np.stack([layer.errors.anatomy_weights[index] for layer in layers]),
        )
        for index in range(len(fields))
    ]
    if frames.reference_index is not None:
        fields, errors = _rebase_to_frame(fields, errors, frame_indices.index(frames.reference_index))
    structure_weights = np.stack([layer.structure_weights for layer in layers]) / len(layers)
    matches = np.mean([layer.matches for layer in layers], axis=0)
    voxel_size, median_match, deformations = compute_resolution(frames.grid), float(np.median(matches)), {}
    for frame_index, field, field_errors, match in zip(frame_indices, fields, errors, matches.tolist(), strict=True):
        progress(0.95, "Checking the fields")
        log_volume_ratios = np.log(field.compute_jacobian_determinant().clip(0.01))
        volume_change = float(np.sqrt((log_volume_ratios**2 * structure_weights).sum()))
        error_model = field_errors.build_model(domain)
        findings = collect_findings(
            [
                check_frame_match(match, median_match),
                check_volume_change(volume_change),
                check_radius(error_model, compute_geometric_mean(domain.stack_grid.spacing)),
            ]
        )
        displacements = domain.to_physical_field(field)[0].reshape(frames.grid.dimension, -1)
        motion = FrameMotion.from_displacements(displacements, structure_weights.ravel(), match, findings)
        deformations[frame_index] = FrameDeformation(
            domain, remove_folds(field.taper_border()), voxel_size, error_model, motion
        )
    return deformations


def build_uncorrected_deformation(grid: Grid, motion: FrameMotion) -> FrameDeformation:
    """Return the identity as a displacement field over ``grid``, with an error radius as large as the image."""
    domain = RegistrationDomain.from_grid(grid, "first frame")
    field = DisplacementField.create_identity(build_control_grid(domain.stack_grid, np.inf), domain.layer_count)
    shape = field.vectors.shape[1:]
    radii = np.full(shape, 2 * compute_ignorance_sigma(grid))
    error_model = FieldErrors(field.control_grid, radii, np.ones(shape)).build_model(domain)
    return FrameDeformation(domain, field, compute_resolution(grid), error_model, motion)


def _build_domain(frames: FrameSource) -> RegistrationDomain:
    domain = RegistrationDomain.from_grid(frames.grid, "first frame")
    if frames.mask is not None:
        masked = Volume(frames.mask, frames.grid, mask=frames.mask)
        domain = build_pair_domain(masked, masked, np.eye(frames.grid.dimension + 1))
    memory_limit = max(_MAX_SERIES_VOXEL_COUNT // frames.frame_count, domain.grid.size // 4)
    resolution_limit = domain.layer_count * _MAX_FRAME_VOXEL_COUNTS[domain.stack_grid.dimension]
    return coarsen_domain(domain, min(memory_limit, resolution_limit))


def _load_stacks(frames: FrameSource, domain: RegistrationDomain, progress: Progress) -> tuple[list[int], list[Volume]]:
    """Return the indices of the frames that are not blank, and one stack of them for each layer of ``domain``."""
    frame_indices: list[int] = []
    values = np.empty((domain.layer_count, frames.frame_count, *domain.stack_grid.shape), np.float32)
    valid_fraction = None

    def load_stack(frame_index: int) -> Volume | None:
        volume = frames.load_volume(frame_index)
        return volume and domain.resample_to_stack(volume)

    runner = TaskRunner(use_threads=frames.grid.size <= MAX_SMALL_IMAGE_VOXEL_COUNT)
    loaded_stacks = runner.map_items(load_stack, range(frames.frame_count), progress, "Reading the frames")
    for frame_index, stack in enumerate(loaded_stacks):
        if stack is None:
            continue
        values[:, len(frame_indices)] = stack.values
        if stack.valid_fraction is not None:
            if not stack.valid_fraction.any():
                raise InputError(f"Frame {frame_index} lies outside frame 0. Check its origin, or use the rigid model.")
            if valid_fraction is None:
                valid_fraction = np.ones_like(values)
            valid_fraction[:, len(frame_indices)] = stack.valid_fraction
        frame_indices.append(frame_index)
    mask = None if frames.mask is None else domain.resample_to_stack(Volume(frames.mask, frames.grid)).values
    stacks = [
        Volume(
            values[layer, : len(frame_indices)],
            domain.stack_grid,
            valid_fraction=None if valid_fraction is None else valid_fraction[layer, : len(frame_indices)],
            mask=None if mask is None else mask[[layer]],
        )
        for layer in range(domain.layer_count)
    ]
    return frame_indices, stacks


def _solve_layer(stack: Volume, smoothness: float, progress: Progress) -> _LayerSolution:
    """Solve in units of the smallest voxel side, so that no constant or tolerance depends on the unit of length."""
    unit = float(stack.grid.spacing.min())
    stack = replace(stack, grid=_scale_grid(stack.grid, 1 / unit))
    is_short = len(stack.values) < _MIN_TEMPORAL_FRAME_COUNT
    estimate_fields = register_short_series if is_short else optimise_fields
    field = estimate_fields(stack, smoothness, progress.create_subrange(0, 0.75))
    cost = TemporalPcaCost(stack)
    cost.fit_basis(field, update_weights=True)
    hessian = cost.linearise_cost(field, with_hessian=True)[1]
    assert hessian is not None
    matches = cost.compute_match_scores()
    errors = _estimate_errors(stack, cost.predict_frames(field), field, is_short, progress.create_subrange(0.75, 1))
    return _LayerSolution(
        DisplacementField(field.vectors * np.float32(unit), _scale_grid(field.control_grid, unit)),
        FieldErrors(_scale_grid(errors.grid, unit), errors.radii * unit, errors.anatomy_weights),
        matches,
        hessian.compute_structure_weights(),
    )


def _estimate_errors(
    frames: Volume, predictions: np.ndarray, field: DisplacementField, is_short: bool, progress: Progress
) -> FieldErrors:
    """Estimate the error of each frame from the pair of the frame and its prediction by the other frames."""
    chunks, errors = split_rows(frames.values.shape, _ERROR_CHUNK_VOXEL_COUNT), []
    for index, chunk in enumerate(chunks):
        chunk_progress = progress.create_subrange(index / len(chunks), (index + 1) / len(chunks))
        chunk_progress(0, "Estimating the error")
        chunk_frames, chunk_field = select_frames(frames, chunk), field.select_layers(chunk)
        predicted = Volume(predictions[chunk], frames.grid, mask=chunk_frames.mask)
        pair = WarpedLevel.from_stacks(predicted, replace(chunk_frames, mask=None), chunk_field)
        chunk_errors = estimate_field_errors(
            pair,
            DeformationModel(_ERROR_DATA_TERM),
            chunk_progress,
            reverse_field=None if is_short else _register_in_reverse(pair),
            signal_weights=SIGNAL_WEIGHTS if is_short else JOINT_SIGNAL_WEIGHTS,
        )
        errors.append(chunk_errors)
    radii = np.concatenate([chunk_errors.radii for chunk_errors in errors])
    return FieldErrors(errors[0].grid, radii, np.concatenate([chunk_errors.anatomy_weights for chunk_errors in errors]))


def _register_in_reverse(pair: WarpedLevel) -> DisplacementField:
    """Refine the negated field at half resolution. That costs a quarter of a reverse registration from scratch."""
    cost, field = pair.level.get_feature_cost(_ERROR_DATA_TERM).reverse_direction(), pair.field
    control_grid = build_control_grid(cost.grid, 2 * float(cost.grid.spacing.min()))
    initial = DisplacementField(-field.vectors, field.control_grid).resample_to(control_grid)
    return refine_field(cost, initial, _REVERSE_ITERATION_COUNT, 1.0)


def _scale_grid(grid: Grid, factor: float) -> Grid:
    return Grid(grid.shape, np.diag([*[factor] * grid.dimension, 1]) @ grid.to_physical)


def _stack_layers(layers: list[_LayerSolution]) -> np.ndarray:
    """Return the vectors of all layers with shape (frames, d, layers, ...)."""
    return np.moveaxis(np.stack([layer.field.vectors for layer in layers], axis=1), 2, 0)


def _rebase_to_frame(
    fields: list[DisplacementField], errors: list[FieldErrors], reference_index: int
) -> tuple[list[DisplacementField], list[FieldErrors]]:
    """Express ``fields`` from the position of one frame, whose error then adds to that of every other frame."""
    reference, reference_errors = fields[reference_index], errors[reference_index]
    inverse = invert_field(remove_folds(reference.taper_border()), reference.control_grid)
    fields = [field.compose_with(inverse.vectors) for field in fields]
    error_grid = reference_errors.grid
    errors = [
        replace(
            frame_errors, radii=inverse.warp_stack(np.hypot(frame_errors.radii, reference_errors.radii), error_grid)
        )
        for frame_errors in errors
    ]
    fields[reference_index] = DisplacementField(np.zeros_like(reference.vectors), reference.control_grid)
    errors[reference_index] = replace(reference_errors, radii=np.zeros_like(reference_errors.radii))
    return fields, errors
