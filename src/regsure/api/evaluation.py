"""``evaluate_registration``: the verdict and the error of a transform that any program made."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..confidence.field_assessment import check_radius
from ..confidence.field_error import ANATOMY_POINT_COUNT, FieldErrorModel
from ..confidence.transform_assessment import build_comparison_model, check_folding, check_reference_distance
from ..confidence.verdict_rules import collect_findings
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.image_files import ImageSource
from ..files.point_files import PointSource
from ..files.transforms.reading import TransformSource, read_transform
from ..images.grid import Grid
from ..images.interpolation import resample_affine
from ..images.pyramid import limit_grid_size
from ..images.volume import Volume
from ..results.elastic import ElasticResult
from ..results.evaluation import EvaluationResult
from ..results.linear import LinearResult
from ..results.transform_estimate import DEFAULT_LEVEL
from ..transforms.jacobian import compute_jacobian_determinants, compute_jacobian_statistics
from ..transforms.matrices import build_linear_transform, extract_matrix
from .elastic_registration import register_elastic
from .inputs import LoadedPair, PairedPoints, load_pair
from .linear_registration import register_affine, register_rigid
from .options import Option, validate_options
from .pair_references import PairedLabels, PairReferences
from .shared_options import ConfidenceLevel, Interpolation

logger = logging.getLogger(__name__)

FOREGROUND_THRESHOLD = 0.05  # Of the intensity range. Above the noise of air in the benchmarks' CT and MR images.
RIGID_TOLERANCE = 1e-4  # Of a singular value. Text files that keep six digits stay within it.
# These findings describe the reference's own transform, and say nothing about the evaluated one.
REFERENCE_ONLY_CODES = (FindingCode.LARGE_ERROR_RADIUS, FindingCode.EXTREME_VOLUME_CHANGE)


@validate_options
def evaluate_registration(
    fixed: ImageSource,
    moving: ImageSource,
    transform: Annotated[TransformSource | None, Option(positional=True)] = None,
    *,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    landmarks: PairedPoints | None = None,
    labels: PairedLabels | None = None,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    progress: ProgressCallback | None = None,
) -> EvaluationResult:
    """Give the verdict and the error map of a transform that any program made.

    The images are registered independently, and ``transform`` is compared with that reference.

    Parameters
    ----------
    fixed, moving : image, array or path
        A 2D or 3D image of the pair, as it was before the registration.
    transform : SimpleITK.Transform, path or list of them, optional
        The transform or chain from fixed to moving points; by default the images are evaluated as they lie.
    fixed_mask, moving_mask : image, array or path, optional
        Compare only the voxels where this mask is non-zero. It may be on any grid.
    landmarks : (points, points), optional
        Corresponding points at which to measure the TRE. Each has shape (n, d) in LPS mm, or is a point file.
    labels : (image or None, image), optional
        Label maps whose overlap is measured. The moving one is also resampled to the fixed grid.
    targets : points or path, optional
        Fixed points at which to report the error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported radii.
    interpolation : str, optional
        How the registered image is resampled; by default ``nearest`` for a label map and otherwise ``linear``.
    transform_only : bool
        Save no image volumes.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    EvaluationResult
        The findings, the error model, the Jacobian statistics and any TRE and overlap.

    Examples
    --------
    >>> transform = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz").transform
    >>> regsure.evaluate_registration("fixed.nii.gz", "moving.nii.gz", transform).landmark_errors is None
    True
    """
    progress_range = Progress(progress)
    progress_range(0, "Reading the images")
    pair = load_pair(fixed, moving, fixed_mask, moving_mask)
    grid = pair.fixed.grid
    output_config = pair.build_output_config(targets, level, interpolation, transform_only)
    references = PairReferences.load(pair, landmarks, labels)
    evaluated = _read_evaluated_transform(transform, pair)

    jacobian_grid = limit_grid_size(grid)
    is_foreground = _find_foreground(pair.fixed, jacobian_grid)
    determinants = compute_jacobian_determinants(evaluated, jacobian_grid)
    if not np.isfinite(determinants).all():
        raise InputError("The transform has displacements that are not finite. Check the program that wrote it.")
    statistics = compute_jacobian_statistics(determinants, jacobian_grid, is_foreground)
    masks = fixed_mask, moving_mask
    reference = _register_reference(pair, masks, evaluated, progress_range.create_subrange(0.05, 0.9))

    progress_range(0.9, "Comparing the transforms")
    assert reference.error_model is not None
    if isinstance(reference.error_model, FieldErrorModel):
        points = reference.error_model.anatomy_points
    else:
        points = _sample_points(is_foreground, jacobian_grid)
    model, distances = build_comparison_model(evaluated, reference.transform, reference.error_model, grid, points)
    findings = [*_select_reference_findings(reference.findings), check_folding(statistics)]
    if reference.verdict != Verdict.FAILED:
        findings += [check_reference_distance(model, distances, pair.voxel_size), check_radius(model, pair.voxel_size)]
    result = EvaluationResult(
        transform=evaluated,
        fixed_grid=grid,
        error_model=model,
        findings=collect_findings(findings),
        output_config=output_config,
        reference_model=reference.model if isinstance(reference, LinearResult) else "elastic",
        jacobian_statistics=statistics,
    )
    result = references.score_result(result)
    progress_range(1, "Evaluated")
    return result


def _read_evaluated_transform(source: TransformSource | None, pair: LoadedPair) -> sitk.Transform:
    dimension = pair.fixed.grid.dimension
    if source is None:
        return build_linear_transform(np.eye(dimension + 1))
    transform = read_transform(source, fixed=pair.fixed.grid, moving=pair.moving.grid)
    if transform.GetDimension() != dimension:
        raise InputError(
            f"The transform is {transform.GetDimension()}D and the images are {dimension}D. Give the transform that "
            "was made for these images."
        )
    return transform


def _find_foreground(volume: Volume, grid: Grid) -> np.ndarray:
    """Return the voxels of ``grid`` that are inside the mask or, without one, brighter than the background."""
    values = volume.values if volume.mask is None else volume.mask
    is_foreground = (
        values if grid is volume.grid else resample_affine(values, volume.grid, grid)
    ) > FOREGROUND_THRESHOLD
    return is_foreground if is_foreground.any() else ~is_foreground


def _sample_points(is_selected: np.ndarray, grid: Grid) -> np.ndarray:
    """Draw points of the selected voxels, of shape (n, d) in LPS mm."""
    voxel_indices = np.random.default_rng(0).choice(np.flatnonzero(is_selected), ANATOMY_POINT_COUNT)
    return grid.compute_points(np.array(np.unravel_index(voxel_indices, grid.shape), float)).T


def _register_reference(
    pair: LoadedPair,
    masks: tuple[ImageSource | None, ImageSource | None],
    evaluated: sitk.Transform,
    progress: Progress,
) -> LinearResult | ElasticResult:
    """Register the pair with the simplest model that explains it, independently of ``evaluated`` if that succeeds."""
    images = pair.images.fixed, pair.images.moving
    if evaluated.IsLinear():
        scales = np.linalg.svd(extract_matrix(evaluated)[:-1, :-1], compute_uv=False)
        register = register_rigid if np.abs(scales - 1).max() < RIGID_TOLERANCE else register_affine
        linear_progress = progress.create_subrange(0, 0.2)
        linear = register(*images, fixed_mask=masks[0], moving_mask=masks[1], progress=linear_progress)
        if linear.verdict == Verdict.OK:
            return linear
        logger.info(
            "The %s reference has the verdict %s, so a deformable one is computed", linear.model, linear.verdict
        )
    register_deformably = partial(register_elastic, *images, fixed_mask=masks[0], moving_mask=masks[1])
    candidates = [register_deformably(progress=progress.create_subrange(0.2, 0.6))]
    if _select_reference_findings(candidates[0].findings):
        logger.info("The independent reference has findings, so a second one starts from the evaluated transform")
        with contextlib.suppress(InputError):  # A transform that collapses the image is no use as a start.
            candidates.append(register_deformably(initial=evaluated, progress=progress.create_subrange(0.6, 1)))
    return min(candidates, key=lambda candidate: candidate.typical_radius())


def _select_reference_findings(findings: tuple[Finding, ...]) -> list[Finding]:
    """Return the reference's findings that limit what can be said about any transform of these images."""
    return [
        replace(finding, message=f"In the reference registration: {finding.message}")
        for finding in findings
        if finding.severity != Verdict.OK and finding.code not in REFERENCE_ONLY_CODES
    ]
