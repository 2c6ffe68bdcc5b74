"""The linear stage of a deformable registration."""

from __future__ import annotations

import logging

import numpy as np

from ..core.progress import Progress
from ..images.volume import Volume
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.image_pair import ImagePair, LinearConfig, build_coarse_pair
from ..linear.initialisation import InitialisationConfig, InitialPose, initialise_pose
from ..linear.level_optimisation import optimise_level
from .masking import find_unmatched_background, mask_background

logger = logging.getLogger(__name__)

LINEAR_MODELS = ("auto", "affine", "rigid", "none")

# Chosen on the tuning splits of the elastic_pairs benchmark.
CONCLUSIVE_AGREEMENT = 0.28  # Edge agreement that two subjects reach, and a wrong pose seldom does.
WEAK_AGREEMENT = 0.2  # Below it, the coarse levels do not determine the pose.
REFINEMENT_SAMPLE_COUNT = 5000
MAX_SCALE_CHANGE = 1.6  # An affine fit that scales its rigid start by more has diverged.
# "auto" accepts a largest scale factor s if the affine pose has s ** SCALE_EVIDENCE_EXPONENT times the rigid evidence.
SCALE_EVIDENCE_EXPONENT = 0.25
MIN_REFINED_EVIDENCE_RATIO = 1.1


def estimate_linear_transform(
    fixed: Volume, moving: Volume, initial: np.ndarray | None, progress: Progress, finest: float | None = None
) -> np.ndarray:
    """Estimate the affine matrix from fixed to moving points, at a spacing of at least ``finest`` mm."""
    pair = build_coarse_pair(fixed, moving, spacing=finest)
    return find_linear_pose(pair, initial, progress).matrix


def run_linear_stage(
    fixed: Volume,
    moving: Volume,
    model: str,
    initial: np.ndarray | None,
    progress: Progress,
    pair: ImagePair | None = None,
) -> tuple[Volume, Volume, np.ndarray]:
    """Align two volumes linearly, and mask constant background in one where the other shows anatomy.

    Parameters
    ----------
    fixed, moving : Volume
        The images, in physical space.
    model : str
        A member of ``LINEAR_MODELS``. ``auto`` is affine only if that fits clearly better than rigid.
    initial : ndarray, shape (dimension + 1, dimension + 1), optional
        The starting pose. Without it, all translations and rotations are searched if necessary.
    progress : Progress
    pair : ImagePair, optional
        The result of `build_coarse_pair` for these images, if the caller has it already.

    Returns
    -------
    fixed, moving : Volume
        The inputs, with masks that exclude such background.
    matrix : ndarray, shape (dimension + 1, dimension + 1)
        Maps fixed points to moving points.
    """
    pair = pair or build_coarse_pair(fixed, moving)
    matrix, rigid_matrix = _estimate_matrices(pair, model, initial, progress.create_subrange(0, 0.6))
    # The rigid pose is tested because an affine one can shrink a head until it fits inside a stripped brain.
    backgrounds = _find_unmatched_backgrounds(fixed, moving, rigid_matrix)
    if backgrounds == (None, None):
        return fixed, moving, matrix
    masked_fixed, masked_moving = (
        volume if background is None else mask_background(volume, background)
        for volume, background in zip((fixed, moving), backgrounds, strict=True)
    )
    masked_pair = build_coarse_pair(masked_fixed, masked_moving)
    masked_matrix = _estimate_matrices(masked_pair, model, initial, progress.create_subrange(0.6, 1))[0]
    # Two objects that differ only in size coincide under the new pose.
    if _find_unmatched_backgrounds(fixed, moving, masked_matrix) == (None, None):
        return fixed, moving, matrix
    logger.info("Excluding the constant background of the fixed and moving image, with values %s", backgrounds)
    return masked_fixed, masked_moving, masked_matrix


def _find_unmatched_backgrounds(fixed: Volume, moving: Volume, matrix: np.ndarray) -> tuple[float | None, float | None]:
    return (
        find_unmatched_background(fixed, moving, np.linalg.inv(matrix)),
        find_unmatched_background(moving, fixed, matrix),
    )


def _estimate_matrices(
    pair: ImagePair, model: str, initial: np.ndarray | None, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pose in ``model``, and the rigid pose."""
    if model == "none":
        matrix = np.eye(pair.dimension + 1) if initial is None else initial
        return matrix, matrix
    if model == "rigid":
        pair = ImagePair(pair.fixed, pair.moving, LinearConfig("rigid"))
    pose = find_linear_pose(pair, initial, progress)
    evidence_ratio = pose.agreement.evidence / max(pose.rigid_agreement.evidence, 1e-6)
    scales = np.linalg.svd(np.linalg.solve(pose.rigid_matrix, pose.matrix)[:-1, :-1], compute_uv=False)
    logger.info("Linear stage: scales %s give %.3f times the evidence of the rigid pose", scales, evidence_ratio)
    is_scale_supported = evidence_ratio >= max(scales[0], 1 / scales[-1]) ** SCALE_EVIDENCE_EXPONENT
    matrix = pose.matrix if model != "auto" or is_scale_supported else pose.rigid_matrix
    if pose.agreement.value < WEAK_AGREEMENT:
        matrix = _refine_weak_pose(pair, pose, matrix)
    return matrix, pose.rigid_matrix


def _refine_weak_pose(pair: ImagePair, pose: InitialPose, matrix: np.ndarray) -> np.ndarray:
    """Optimise both poses at a finer level, and replace ``matrix`` if one of them is clearly better at the next."""
    spacing, validation_spacing = (max(pair.finest_spacing, pose.spacing / factor) for factor in (2, 4))
    candidates = [
        optimise_level(pair, "mi", spacing, start, REFINEMENT_SAMPLE_COUNT)
        for start in (pose.matrix, pose.rigid_matrix)
    ]
    evidence = [
        compute_edge_agreement(pair, validation_spacing, candidate).evidence for candidate in (*candidates, matrix)
    ]
    best_index = int(np.argmax(evidence[:-1]))
    is_better = evidence[best_index] > MIN_REFINED_EVIDENCE_RATIO * evidence[-1]
    return candidates[best_index] if is_better else matrix


def find_linear_pose(pair: ImagePair, initial: np.ndarray | None, progress: Progress) -> InitialPose:
    """Optimise the pose from ``initial``, or without it search all translations and rotations if necessary."""
    config = InitialisationConfig(
        initial=initial,
        global_search=initial is None,
        find_alternatives=False,
        conclusive_agreement=CONCLUSIVE_AGREEMENT,
        max_scale_change=MAX_SCALE_CHANGE,
        allow_start=True,
    )
    return initialise_pose(pair, config, progress)
