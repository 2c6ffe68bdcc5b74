"""Tests for errors of geometry that no rigid transform can correct: a mirrored image, and a wrong scale or unit.

Each test fits the larger model, and reports the error if that model matches clearly better.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..images.grid import Grid, build_homogeneous_matrix
from ..linear.alignment import Alignment
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.image_pair import (
    MIN_SAMPLE_COUNT,
    ImagePair,
    LinearConfig,
    SampledPyramid,
    build_coarse_pair,
    compute_resolution,
)
from ..linear.initialisation import RELIABLE_EDGE_AGREEMENT, SEARCH_SAMPLE_COUNT, InitialisationConfig, initialise_pose
from ..linear.level_optimisation import optimise_level
from ..linear.rotation_search import SCREENING_SAMPLE_COUNT, rotate_pose, screen_rotations
from ..linear.translation_search import TranslationSearch

# The constants were chosen on the rigid_verdicts benchmark.
_MAX_DISAGREEMENT_RATIO = 0.85  # The larger model must reduce 1 - edge agreement to this fraction.
_MIN_GAIN = 0.02  # And by this much more, since a reflection can superimpose the voxels of a symmetric shape exactly.
_MIN_OVERLAP = 0.5  # Of the larger model's fit.
_MIN_SCREENING_RATIO = 0.8  # A reflection is optimised if it starts with this fraction of the pose's correlation.
_MAX_LOCAL_SCALE_ERROR = 0.1  # The affine optimiser corrects a smaller error of scale without a search.
_MIN_SCALE_ERROR = 0.03  # Smaller errors of scale are left to the error radius.


def measure_mirrored_agreement(alignment: Alignment, matrix: np.ndarray, is_matched: bool) -> float | None:
    """Return the edge agreement of the mirrored moving image if it is clearly better than that of any proper pose.

    If the pose ``matrix`` ``is_matched``, the anatomy could only be mirrored about a plane of approximate symmetry.
    Otherwise the reflections of the starting pose along the image axes are tried too.
    """
    pair, coarse_spacing = alignment.pair, alignment.pair.search_spacing
    reflected_pose = find_symmetry_reflection(pair, matrix)
    starts = [] if reflected_pose is None else [reflected_pose]
    if not is_matched:
        centroid = pair.select_shared_points(matrix).mean(axis=1)
        poses = [
            rotate_pose(pose, reflection, centroid)
            for pose in (alignment.start, matrix)
            for reflection in _build_reflections(pair.fixed.volume.grid.axes)
        ]
        starts += [peak.matrix for peak in TranslationSearch(pair, coarse_spacing).find_best_peaks(poses, 2)]
    proper_poses = [matrix, *(other.matrix for other in alignment.alternatives if other.evidence_ratio > 1)]
    for start in starts:
        for spacing in sorted({coarse_spacing, max(coarse_spacing / 2, alignment.spacing), alignment.spacing})[::-1]:
            start = optimise_level(pair, "mi", spacing, start, SEARCH_SAMPLE_COUNT)
            mirrored = compute_edge_agreement(pair, spacing, start)
            proper = max(compute_edge_agreement(pair, spacing, pose).value for pose in proper_poses)
            if spacing < coarse_spacing and mirrored.value < proper:
                break
        else:
            if _is_clearly_better(mirrored.value, mirrored.overlap, max(proper, alignment.agreement.value)):
                return mirrored.value
    return None


def find_symmetry_reflection(pair: ImagePair, matrix: np.ndarray) -> np.ndarray | None:
    """Return ``matrix`` reflected about a plane of approximate symmetry of the anatomy, if there is such a plane."""
    samples = pair.draw_samples(pair.search_spacing, matrix, SCREENING_SAMPLE_COUNT)
    if samples.count < MIN_SAMPLE_COUNT:
        return None
    points = pair.select_shared_points(matrix)
    centroid, normals = points.mean(axis=1), np.hstack([pair.fixed.volume.grid.axes, np.linalg.eigh(np.cov(points))[1]])
    candidates = np.array([np.eye(pair.dimension), *_build_reflections(normals)])
    proper, *correlations = screen_rotations(pair, pair.search_spacing, samples, matrix, candidates, centroid)
    if max(correlations) <= _MIN_SCREENING_RATIO * proper:
        return None
    return rotate_pose(matrix, candidates[1 + np.argmax(correlations)], centroid)


def measure_scale_factor(alignment: Alignment, matrix: np.ndarray, is_matched: bool) -> float | None:
    """Return the size of the moving anatomy relative to the fixed one, if correcting it clearly improves the match.

    If the pose ``matrix`` ``is_matched`` or the sizes are similar, an affine pose is fitted from there. Otherwise it
    is searched for, after scaling the moving image to the size of the fixed one.
    """
    pair = alignment.pair
    size_ratio = 1.0 if is_matched else _estimate_size_ratio(pair)
    if is_near := abs(np.log(size_ratio)) < _MAX_LOCAL_SCALE_ERROR:
        size_ratio, affine_pair = 1.0, ImagePair(pair.fixed, pair.moving, LinearConfig("affine"))
        config = InitialisationConfig(initial=matrix, global_search=False, find_alternatives=False)
    else:
        fixed, moving = pair.fixed.volume, pair.moving.volume
        to_physical = build_homogeneous_matrix(np.eye(pair.dimension) / size_ratio) @ moving.grid.to_physical
        moving = replace(moving, grid=Grid(moving.grid.shape, to_physical))
        affine_pair = build_coarse_pair(fixed, moving)
        config = InitialisationConfig(find_alternatives=False, conclusive_agreement=RELIABLE_EDGE_AGREEMENT)
    pose = initialise_pose(affine_pair, config)
    rigid_agreement = compute_edge_agreement(pair, pose.spacing, matrix).value if is_near else 0.0
    if not _is_clearly_better(pose.agreement.value, pose.agreement.overlap, rigid_agreement):
        return None
    scales = size_ratio * np.linalg.svd(pose.matrix[:-1, :-1], compute_uv=False)
    largest_scale = float(scales[np.abs(np.log(scales)).argmax()])
    return largest_scale if abs(np.log(largest_scale)) > _MIN_SCALE_ERROR else None


def _is_clearly_better(agreement: float, overlap: float, reference_agreement: float) -> bool:
    is_reliable = agreement >= RELIABLE_EDGE_AGREEMENT and overlap >= _MIN_OVERLAP
    return is_reliable and 1 - agreement < _MAX_DISAGREEMENT_RATIO * (1 - reference_agreement) - _MIN_GAIN


def _build_reflections(normals: np.ndarray) -> list[np.ndarray]:
    """Return the Householder matrix of each unit column of ``normals``."""
    return [np.eye(len(normal)) - 2 * np.outer(normal, normal) for normal in normals.T]


def _estimate_size_ratio(pair: ImagePair) -> float:
    """Compare the sizes of the two images' anatomy. A ratio near a power of ten is taken for a change of unit."""

    def compute_radius(pyramid: SampledPyramid) -> float:
        # The pair's own levels may be far too coarse for the smaller image.
        points = SampledPyramid(
            pyramid.volume, 2 * compute_resolution(pyramid.volume.grid)
        ).sampling_mask.compute_points()
        return max(float(np.sqrt(points.var(axis=1).sum())), float(pyramid.volume.grid.spacing.min()))

    ratio = compute_radius(pair.moving) / compute_radius(pair.fixed)
    exponent = round(np.log10(ratio))
    return 10.0**exponent if exponent != 0 and abs(np.log10(ratio) - exponent) < 0.2 else ratio
