"""The affine stage of a deformable template."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.array_store import ArrayStore, NamedArrays
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..elastic.domain import MAX_VOXEL_COUNT, RegistrationDomain, build_pair_domain, coarsen_domain
from ..elastic.initialisation import estimate_linear_transform
from ..elastic.level_solver import PyramidLevel
from ..elastic.model_selection import predict_data_term
from ..elastic.multiresolution import compute_level_spacings
from ..images.grid import MIN_AXIS_LENGTH, apply_affine
from ..images.medoid import find_medoid_index
from ..images.pyramid import downsample_volume
from ..images.volume import Volume
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.image_pair import ImagePair, LinearConfig, compute_resolution
from ..metrics.features import compute_local_contrast, correlate_channels
from ..transforms.displacement_field import build_control_grid
from .blending import resample_weighted
from .image_summary import ImageSummary, MemberSource
from .member_alignment import select_members
from .template_grid import compute_index_bounds, compute_mean_grid, compute_template_frame, resize_grid_to_bounds

logger = logging.getLogger(__name__)

# The constants below are dimensionless, and were chosen on the group_templates benchmark.
_MIN_RELATIVE_AGREEMENT = 0.5  # Of the median edge agreement with the medoid. A member below it is not averaged.
_MIN_OTHER_CONTRAST_FRACTION = 0.2  # If this fraction of the members has another contrast, edges are compared.
_MIN_TEXTURE_CORRELATION_RATIO = 0.8  # Of the edge agreement, for two images to have the same contrast.
_DOMAIN_TRIM_FRACTION = 0.2  # The domain excludes what fewer than this fraction of the members reach.
_DOMAIN_MARGIN_FRACTION = 0.04  # Of the domain's length, on each side.
_COVERAGE_POINT_COUNT = 40  # Along the longest axis of the coverage map.
_COVERAGE_EXPONENT = 8  # Makes the coverage map fall to 0.43 where a tenth of the members lack data.


@dataclass(frozen=True, eq=False, kw_only=True)
class TemplateInitialisation:
    """The result of ``initialise_template``.

    Attributes
    ----------
    matrices : ndarray, shape (n, d + 1, d + 1)
        Map template points to member points, in LPS mm.
    intensity_scalings : ndarray, shape (n, 2)
        The gain and offset from each member's intensities to the medoid's.
    is_included : ndarray of bool, shape (n,)
        Whether a member matches well enough to be averaged.
    data_term : str
        The data term that suits the members' contrasts.
    domain : RegistrationDomain
        The region of template space in which the members are compared.
    common_coverage : Volume
        A coarse stack over the domain: near 1 where nearly all members have data, and near 0 elsewhere.
    """

    matrices: np.ndarray
    intensity_scalings: np.ndarray
    is_included: np.ndarray
    data_term: str
    domain: RegistrationDomain
    common_coverage: Volume


def initialise_template(
    summaries: Sequence[ImageSummary], runner: TaskRunner, checkpoint: ArrayStore, progress: Progress
) -> TemplateInitialisation:
    """Register every member affinely to the medoid image, then move the template frame to the mean pose."""
    medoid_index = find_medoid_index(np.array([summary.thumbnail for summary in summaries]))
    medoid = summaries[medoid_index].source.load_volume()
    medoid = downsample_volume(medoid, 2 * compute_resolution(medoid.grid))
    keys = [f"affine/{member}" for member in range(len(summaries))]
    runner.store_missing_results(
        checkpoint,
        keys,
        _align_member,
        lambda member: (summaries[member].source, medoid),
        progress,
        "Aligning linearly",
    )
    matrices, scalings, agreements, has_same_contrast = (
        np.array([checkpoint[key][name] for key in keys])
        for name in ("matrix", "intensity_scaling", "edge_agreement", "has_same_contrast")
    )
    is_included = select_members(agreements >= _MIN_RELATIVE_AGREEMENT * np.median(np.delete(agreements, medoid_index)))
    included = [summaries[member] for member in np.flatnonzero(is_included).tolist()]
    matrices = matrices @ compute_template_frame(matrices[is_included])
    has_mixed_contrasts = np.mean(~has_same_contrast[is_included]) >= _MIN_OTHER_CONTRAST_FRACTION
    data_term = "gradient" if has_mixed_contrasts else "correlation"
    logger.info("%d of %d members match the medoid; data term %s", len(included), len(summaries), data_term)
    domain = _build_domain(included, matrices[is_included])
    return TemplateInitialisation(
        matrices=matrices,
        intensity_scalings=scalings,
        is_included=is_included,
        data_term=data_term,
        domain=domain,
        common_coverage=_compute_common_coverage(included, matrices[is_included], domain),
    )


def _build_domain(summaries: Sequence[ImageSummary], matrices: np.ndarray) -> RegistrationDomain:
    mean_grid = compute_mean_grid([summary.grid for summary in summaries], matrices)
    boxes = [summary.comparison_box for summary in summaries]
    lower_bounds, upper_bounds = np.sort(compute_index_bounds(mean_grid, boxes, matrices, use_face_centres=True), 1)
    trimmed_count = int(_DOMAIN_TRIM_FRACTION * len(summaries))
    lower, upper = lower_bounds[trimmed_count], upper_bounds[-1 - trimmed_count]
    margin = np.maximum(_DOMAIN_MARGIN_FRACTION * (upper - lower) + 1, (MIN_AXIS_LENGTH - (upper - lower)) / 2)
    grid = resize_grid_to_bounds(mean_grid, lower - margin, upper + margin)
    return coarsen_domain(RegistrationDomain.from_grid(grid, "template"), MAX_VOXEL_COUNT)


def _compute_common_coverage(
    summaries: Sequence[ImageSummary], matrices: np.ndarray, domain: RegistrationDomain
) -> Volume:
    stack_grid = domain.stack_grid
    grid = build_control_grid(stack_grid, float((stack_grid.spacing * stack_grid.shape).max()) / _COVERAGE_POINT_COUNT)
    points, member_counts = domain.to_physical_grid(grid).compute_voxel_centres(), np.zeros(grid.size, np.float32)
    for summary, matrix in zip(summaries, matrices, strict=True):
        member_counts += summary.grid.contains(summary.grid.compute_indices(apply_affine(matrix, points)))
    return Volume((member_counts / member_counts.max()).reshape(1, *grid.shape) ** _COVERAGE_EXPONENT, grid)


def _align_member(source: MemberSource, medoid: Volume, progress: Progress) -> NamedArrays:
    spacing = compute_resolution(medoid.grid)
    volume = downsample_volume(source.load_volume(), spacing)
    matrix = estimate_linear_transform(medoid, volume, None, progress, spacing)
    pair = ImagePair.from_volumes(medoid, volume, LinearConfig("affine"))
    agreement_spacing = max(pair.finest_spacing, pair.fixed.find_search_spacing() / 2)
    edge_agreement = compute_edge_agreement(pair, agreement_spacing, matrix).value
    domain = build_pair_domain(medoid, volume, matrix)
    domain = coarsen_domain(domain, MAX_VOXEL_COUNT, compute_level_spacings(domain.stack_grid)[:2][-1])
    resampled_medoid = resample_weighted(medoid, domain.grid, np.eye(len(matrix)))
    stacks = domain.resample_to_stack(medoid), domain.resample_to_stack(volume, matrix)
    return {
        "matrix": matrix,
        "intensity_scaling": resample_weighted(volume, domain.grid, matrix).fit_intensity_scaling(resampled_medoid),
        "edge_agreement": np.array(edge_agreement),
        "has_same_contrast": np.array(_has_same_contrast(*stacks, edge_agreement)),
    }


def _has_same_contrast(fixed: Volume, moving: Volume, edge_agreement: float) -> bool:
    """Test whether edges keep their sign, in which case texture correlates about as well as unsigned edges agree.

    The rule for pairs alone can take the anatomical differences between subjects for a change of contrast.
    """
    if predict_data_term(PyramidLevel(fixed, moving)) == "correlation":
        return True
    textures = compute_local_contrast(fixed), compute_local_contrast(moving)
    return correlate_channels(*textures, np.ones_like(fixed.values)) > _MIN_TEXTURE_CORRELATION_RATIO * edge_agreement
