"""Coarse-to-fine alignment of a pair, from the initial pose to the finest level that noise allows."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from ..core.progress import NULL_PROGRESS, Progress
from ..metrics.sampling import sample_image
from ..metrics.similarity import PRIOR_METRICS
from .edge_agreement import EdgeAgreement, compute_edge_agreement
from .image_pair import MIN_SAMPLE_COUNT, ImagePair
from .initialisation import SEARCH_SAMPLE_COUNT, AlternativeOptimum, InitialisationConfig, initialise_pose
from .level_optimisation import optimise_level

logger = logging.getLogger(__name__)

# A level that keeps less than this fraction of the best edge agreement is dominated by noise, and is not used.
# Chosen on the rigid_coverage benchmark.
MIN_AGREEMENT_RATIO = 0.55
_CLEAN_EDGE_AGREEMENT = 0.6  # Two subjects of the benchmark data do not reach this.
_LEVEL_SAMPLE_COUNT = 8000  # Gives a pose well inside the capture range of the next level.


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment:
    """A pose of a pair, and how well the images match there.

    Attributes
    ----------
    pair : ImagePair
    matrix : ndarray, shape (d + 1, d + 1)
        Maps fixed points to moving points.
    metric : str
        ``requested_metric``, or the metric that suits the images.
    requested_metric, initial
        The ``metric`` and ``initial`` arguments of ``align_pair``.
    spacing : float
        The finest pyramid level at which the images share their detail, in mm.
    same_contrast : bool
        Whether the intensities are linearly related.
    is_outlier_free : bool
        Whether they are linearly related and no region departs from that relation.
    agreement : EdgeAgreement
        At the level of ``spacing``.
    best_agreement : float
        The highest edge agreement at any level.
    alternatives : list of AlternativeOptimum
    start : ndarray, shape (d + 1, d + 1)
        The pose from which the search started. Unconstrained directions keep its values.
    """

    pair: ImagePair
    matrix: np.ndarray
    metric: str
    requested_metric: str | None
    initial: np.ndarray | None
    spacing: float
    same_contrast: bool
    is_outlier_free: bool
    agreement: EdgeAgreement
    best_agreement: float
    alternatives: list[AlternativeOptimum]
    start: np.ndarray

    @property
    def is_clean(self) -> bool:
        """Whether the images look like repeated scans of one subject."""
        return self.is_outlier_free and self.best_agreement > _CLEAN_EDGE_AGREEMENT

    def compute_cell_size(self, max_cell_count: int, min_voxel_count: float) -> float:
        """Compute the side, in mm, of ``max_cell_count`` cells that fill the overlap, or ``min_voxel_count`` voxels."""
        dimension, voxel_spacing = self.pair.sampled_dimension, self.pair.fixed.get_level(self.spacing).grid.spacing
        overlap_volume = self.agreement.voxel_count * np.sort(voxel_spacing)[:dimension].prod()
        return max(float(overlap_volume / max_cell_count) ** (1 / dimension), min_voxel_count * self.spacing)


def align_pair(
    pair: ImagePair, metric: str | None, initial: np.ndarray | None, progress: Progress = NULL_PROGRESS
) -> Alignment:
    """Align a pair from coarse to fine.

    Parameters
    ----------
    pair : ImagePair
    metric : str or None
        A key of ``METRICS``, or ``None`` to choose between ``ncc`` and ``mi`` from the images.
    initial : ndarray of shape (d + 1, d + 1), or None
        The starting pose, or ``None`` for a global search.
    progress : Progress
    """
    config = InitialisationConfig(initial=initial, global_search=initial is None)
    initial_pose = initialise_pose(pair, config, progress.create_subrange(0, 0.6))
    matrix = optimise_level(pair, "mi", _choose_first_spacing(pair), initial_pose.matrix, _LEVEL_SAMPLE_COUNT)
    alignment = _descend_pyramid(pair, matrix, metric, progress.create_subrange(0.6, 1), optimise=True)
    logger.info(
        "Aligned by %s down to %.3g mm, with edge agreement %.2f",
        alignment.metric,
        alignment.spacing,
        alignment.agreement.value,
    )
    return replace(alignment, initial=initial, alternatives=initial_pose.alternatives, start=initial_pose.start)


def describe_pose(pair: ImagePair, matrix: np.ndarray) -> Alignment:
    """Describe the match at a given pose, without optimising it or looking for alternatives."""
    return _descend_pyramid(pair, matrix, None, NULL_PROGRESS, optimise=False)


def check_intensity_linearity(fixed_intensities: np.ndarray, moving_intensities: np.ndarray) -> tuple[bool, bool]:
    """Test the relation between two images' intensities at the same points.

    The limits were chosen during development, on the rigid_coverage and rigid_real benchmarks.

    Returns
    -------
    is_linear : bool
        Whether they correlate strongly, and a line fits about as well as a quartic.
    is_outlier_free : bool
        Whether the mean squared residual of the line is under 10 times the median. It is 2.2 times for Gaussian noise.
    """
    values = np.array([fixed_intensities, moving_intensities], float)
    fixed, moving = (values - values.mean(axis=1, keepdims=True)) / (values.std(axis=1, keepdims=True) + 1e-9)
    correlation = float(np.mean(fixed * moving))
    squared_residuals = (moving - correlation * fixed) ** 2
    design = np.vander(fixed, 5)
    quartic_error = np.mean((moving - design @ np.linalg.lstsq(design, moving)[0]) ** 2)
    negligible_error = 0.005  # Fraction of the variance.
    is_linear = correlation > 0.8 and squared_residuals.mean() < 1.25 * quartic_error + negligible_error
    return bool(is_linear), bool(squared_residuals.mean() < 10 * np.median(squared_residuals) + negligible_error)


def _choose_first_spacing(pair: ImagePair) -> float:
    """Return the whole octave of the finest spacing that follows the level of the search."""
    return pair.finest_spacing * 2 ** max(0, math.ceil(math.log2(pair.search_spacing / pair.finest_spacing) - 1.01))


def _check_contrast(pair: ImagePair, spacing: float, matrix: np.ndarray) -> tuple[bool, bool]:
    """Return the ``same_contrast`` and ``is_outlier_free`` of an ``Alignment``."""
    spacing = max(spacing, 2 * pair.finest_spacing)  # Smoothing keeps noise from hiding a linear relation.
    samples = pair.draw_samples(spacing, matrix, SEARCH_SAMPLE_COUNT)
    if samples.count < MIN_SAMPLE_COUNT:
        return False, False
    moving = sample_image(pair.moving.get_level(spacing), samples.points, matrix)
    is_linear, is_outlier_free = check_intensity_linearity(samples.fixed.intensity, moving.intensity)
    return is_linear, is_linear and is_outlier_free


def _descend_pyramid(
    pair: ImagePair, start: np.ndarray, requested_metric: str | None, progress: Progress, *, optimise: bool
) -> Alignment:
    """Halve the spacing while the images share their detail, then try half an octave."""
    matrix, spacing = start, _choose_first_spacing(pair)
    same_contrast, is_outlier_free = _check_contrast(pair, spacing, matrix)
    metric = requested_metric or ("ncc" if is_outlier_free else "mi")
    level_metric = "mi" if metric in PRIOR_METRICS else metric  # A prior describes the finest level only.
    agreement = compute_edge_agreement(pair, spacing, matrix)
    best_agreement, factor = agreement.value, 2.0
    while spacing > 1.01 * pair.finest_spacing and best_agreement > 0:
        progress(pair.finest_spacing / spacing, "Aligning")
        next_spacing = spacing / factor
        next_matrix = matrix
        if optimise:
            next_matrix = optimise_level(pair, level_metric, next_spacing, matrix, _LEVEL_SAMPLE_COUNT)
        next_agreement = compute_edge_agreement(pair, next_spacing, next_matrix)
        is_usable = next_agreement.value >= MIN_AGREEMENT_RATIO * best_agreement
        if is_usable:
            matrix, spacing, agreement = next_matrix, next_spacing, next_agreement
            best_agreement = max(best_agreement, agreement.value)
        if factor < 2:
            break
        if not is_usable:
            factor = 2**0.5
    return Alignment(
        pair=pair,
        matrix=matrix,
        metric=metric,
        requested_metric=requested_metric,
        initial=start,
        spacing=spacing,
        same_contrast=same_contrast,
        is_outlier_free=is_outlier_free,
        agreement=agreement,
        best_agreement=best_agreement,
        alternatives=[],
        start=start,
    )
