"""The initial pose of a pair: the best optimum at a coarse pyramid level, and the optima that compete with it."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.progress import NULL_PROGRESS, Progress
from ..transforms.lie_group import compute_pose_distance
from ..transforms.matrices import find_nearest_rotation
from .edge_agreement import EdgeAgreement, compute_edge_agreement
from .image_pair import ImagePair
from .level_optimisation import optimise_level
from .rotation_search import (
    MAX_NEAR_ANGLE,
    align_centroids,
    find_centred_poses,
    find_symmetric_poses,
    list_far_poses,
    list_near_poses,
)
from .translation_search import Peak, TranslationSearch

logger = logging.getLogger(__name__)

# The constants of this module were chosen on the rigid_starts and rigid_verdicts benchmarks.
SEARCH_SAMPLE_COUNT = 2500
RELIABLE_EDGE_AGREEMENT = 0.45  # Wrong optima of one subject's images seldom exceed this.
_MIN_HEADER_OVERLAP = 0.25  # With less overlap, the search starts from aligned centroids instead of the headers.
_MIN_CONCLUSIVE_OVERLAP = 0.4  # With less overlap, a high edge agreement does not end the search.
_NEAR_PEAK_COUNT, _FAR_PEAK_COUNT, _SCREENED_POSE_COUNT = 10, 4, 2  # Poses that are optimised, at most.
_MIN_PEAK_RATIO = 0.7  # A translation or rotation is optimised if it scores this fraction of the best one.
_MIN_SYMMETRY_RATIO = 0.3  # Lower, because a symmetry is screened about an approximate centre.
_MIN_ROTATED_PEAK_RATIO = 0.5  # Lower, because a node of the rotation lattice can be 15° from its optimum.
# With this edge agreement and overlap, rotations are screened without a search over translations.
_PLAUSIBLE_AGREEMENT, _MIN_CENTRED_OVERLAP = 0.35, 0.6
# A pose must exceed the evidence of the one nearest the start by this factor: once for not being that pose, again if
# its agreement is inconclusive, and a third time if it is then also rotated by more than MAX_NEAR_ANGLE.
_EVIDENCE_MARGIN = 1.15


@dataclass(frozen=True, eq=False, kw_only=True)
class InitialisationConfig:
    """How widely ``initialise_pose`` searches.

    Attributes
    ----------
    initial : ndarray, shape (d + 1, d + 1), optional
        The starting pose. By default it comes from the headers, or from the centroids if the images hardly overlap.
    global_search : bool
        Whether a better optimum at any translation and rotation may replace the one nearest the start.
    find_alternatives : bool
        Whether to look for competing optima even if they cannot change the result.
    conclusive_agreement : float
        Edge agreement that ends the search. The default suits one subject; two subjects reach about 0.28.
    max_scale_change : float
        An affine optimum that scales its start by more than this factor is rejected, because a metric can improve by
        collapsing one image.
    allow_start : bool
        Whether the start itself is returned if it has more evidence than the optimum nearest to it.
    """

    initial: np.ndarray | None = None
    global_search: bool = True
    find_alternatives: bool = True
    conclusive_agreement: float = 0.6
    max_scale_change: float = 3.0
    allow_start: bool = False


@dataclass(frozen=True, eq=False)
class AlternativeOptimum:
    """The pose ``matrix`` of another optimum, and the ratio of its evidence to that of the selected optimum."""

    matrix: np.ndarray
    evidence_ratio: float


@dataclass(frozen=True, eq=False, kw_only=True)
class InitialPose:
    """The result of ``initialise_pose``.

    Attributes
    ----------
    matrix : ndarray, shape (d + 1, d + 1)
        Maps fixed points to moving points.
    agreement : EdgeAgreement
        At ``matrix`` and the level of ``spacing``.
    rigid_matrix : ndarray, shape (d + 1, d + 1)
        The rigid optimum from which an affine ``matrix`` was refined. For the rigid model it is ``matrix``.
    rigid_agreement : EdgeAgreement
    spacing : float
        The finest pyramid level that was used, in mm.
    start : ndarray, shape (d + 1, d + 1)
        The pose from which the search started.
    alternatives : list of AlternativeOptimum
    """

    matrix: np.ndarray
    agreement: EdgeAgreement
    rigid_matrix: np.ndarray
    rigid_agreement: EdgeAgreement
    spacing: float
    start: np.ndarray
    alternatives: list[AlternativeOptimum]


def initialise_pose(pair: ImagePair, config: InitialisationConfig, progress: Progress = NULL_PROGRESS) -> InitialPose:
    """Find the best pose at a coarse pyramid level, in the model of ``pair.config``.

    Each stage runs only if the stages before it were inconclusive: the optimum nearest the start, all translations,
    rotations up to 56°, and all rotations. Rotations about the principal axes are always screened, since a nearly
    symmetric object matches well in a wrong pose.
    """
    search = _PoseSearch(pair, config, progress)
    search.optimise(search.start)
    if config.global_search and not search.is_conclusive():
        search.optimise(search.translations.find_peaks(search.start, 1)[0].matrix)
    if config.global_search or config.find_alternatives:
        search.optimise_symmetric_poses()
    # A start that must be kept needs the search too if it fits poorly, so that the verdict knows of better poses.
    is_doubtful_start = config.find_alternatives and search.select_best().agreement.value < RELIABLE_EDGE_AGREEMENT
    if not search.is_conclusive() and (config.global_search or is_doubtful_start):
        search.optimise_rotated_poses()
    if config.find_alternatives:
        search.optimise_translated_poses()
    return search.build_result()


@dataclass(frozen=True, eq=False)
class _Optimum:
    """A pose, its edge agreement and, if it is affine, the ``rigid`` optimum from which it was refined."""

    matrix: np.ndarray
    agreement: EdgeAgreement
    rigid: _Optimum | None = None


class _PoseSearch:
    """The distinct optima found so far. The first is the one nearest the start."""

    def __init__(self, pair: ImagePair, config: InitialisationConfig, progress: Progress) -> None:
        self.pair, self.config, self.progress = pair, config, progress
        self.coarse_spacing = pair.search_spacing
        self.fine_spacing = max(pair.finest_spacing, self.coarse_spacing / 2)
        self.start = self._choose_start() if config.initial is None else config.initial
        self.optima: list[_Optimum] = []
        self.visited_poses: list[np.ndarray] = []
        self.translation_peaks: dict[_Optimum, list[Peak]] = {}

    @cached_property
    def translations(self) -> TranslationSearch:
        return TranslationSearch(self.pair, self.coarse_spacing)

    def optimise(self, start: np.ndarray) -> None:
        """Add the optimum nearest ``start``, unless it has been found already."""
        pair, spacing = self.pair, self.coarse_spacing
        self.progress(min(1.0, len(self.visited_poses) / (3 * _NEAR_PEAK_COUNT)), "Finding the initial pose")
        if any(self._compute_distance(start, pose) < spacing for pose in self.visited_poses):
            return
        matrix = rigid_matrix = optimise_level(pair, "mi", spacing, start, SEARCH_SAMPLE_COUNT, "rigid")
        if pair.config.model != "rigid":
            matrix = self._refine(matrix, spacing, rigid_matrix)
        if not any(self._compute_distance(matrix, optimum.matrix) < 0.5 * spacing for optimum in self.optima):
            self.optima.append(self._complete_optimum(matrix, rigid_matrix))
        self.visited_poses += [start, matrix]

    def optimise_symmetric_poses(self) -> None:
        """Optimise the rotations about the principal axes that score well after a search over translations."""
        best = self.select_best()
        poses = find_symmetric_poses(self.pair, self.coarse_spacing, best.matrix)[:_SCREENED_POSE_COUNT]
        for ratio, matrix in poses:
            if ratio > _MIN_SYMMETRY_RATIO:
                (peak,) = self.translations.find_peaks(matrix, 1)
                if peak.score > _MIN_PEAK_RATIO * self._find_translation_peaks(best)[0].score:
                    self.optimise(peak.matrix)

    def optimise_rotated_poses(self) -> None:
        pair, previous_best = self.pair, self.select_best()
        agreement = previous_best.agreement
        if pair.dimension == 3 and agreement.value >= _PLAUSIBLE_AGREEMENT and agreement.overlap > _MIN_CENTRED_OVERLAP:
            # Both images show the same anatomy, so a better pose would superimpose their centroids too.
            poses = find_centred_poses(pair, self.coarse_spacing, previous_best.matrix)
            for ratio, matrix in poses[:_SCREENED_POSE_COUNT]:
                if ratio > _MIN_PEAK_RATIO:
                    self.optimise(matrix)
        else:
            peaks = self.translations.find_best_peaks(list_near_poses(pair, self.start), _NEAR_PEAK_COUNT)
            min_score = _MIN_ROTATED_PEAK_RATIO * peaks[0].score
            self._optimise_peaks(peaks, min_score)
            if pair.dimension == 3 and not self.is_conclusive():
                far_poses = list_far_poses(pair, self.coarse_spacing, self.start)
                self._optimise_peaks(self.translations.find_best_peaks(far_poses, _FAR_PEAK_COUNT), min_score)
        if self.select_best() is not previous_best:
            self.optimise_symmetric_poses()

    def optimise_translated_poses(self) -> None:
        """Optimise the other translations that score well, as they do for periodic anatomy such as a spine."""
        peaks = self._find_translation_peaks(self.select_best())
        for peak in peaks:
            if peak.score > _MIN_PEAK_RATIO * peaks[0].score:
                self.optimise(peak.matrix)

    def select_best(self) -> _Optimum:
        if not self.config.global_search:
            return self.optima[0]
        return max(self.optima, key=lambda optimum: optimum.agreement.evidence / self._compute_margin(optimum))

    def is_conclusive(self) -> bool:
        agreement = self.select_best().agreement
        return agreement.value >= self.config.conclusive_agreement and agreement.overlap > _MIN_CONCLUSIVE_OVERLAP

    def build_result(self) -> InitialPose:
        best = self.select_best()
        alternatives = [
            AlternativeOptimum(optimum.matrix, optimum.agreement.evidence / max(best.agreement.evidence, 1e-6))
            for optimum in self.optima
            if self._compute_distance(best.matrix, optimum.matrix) > self.coarse_spacing
        ]
        logger.info(
            "Initial pose: optimum %d of %d at %.3g mm, with edge agreement %.2f and overlap %.2f",
            self.optima.index(best) + 1,
            len(self.optima),
            self.fine_spacing,
            best.agreement.value,
            best.agreement.overlap,
        )
        rigid = best.rigid or best
        return InitialPose(
            matrix=best.matrix,
            agreement=best.agreement,
            rigid_matrix=rigid.matrix,
            rigid_agreement=rigid.agreement,
            spacing=self.fine_spacing,
            start=self.start,
            alternatives=alternatives,
        )

    def _choose_start(self) -> np.ndarray:
        pair, identity = self.pair, np.eye(self.pair.dimension + 1)
        samples = pair.draw_samples(self.coarse_spacing, identity, SEARCH_SAMPLE_COUNT)
        if pair.compute_overlap(samples, self.coarse_spacing) > _MIN_HEADER_OVERLAP:
            return identity
        return align_centroids(pair, identity)

    def _find_translation_peaks(self, optimum: _Optimum) -> list[Peak]:
        if optimum not in self.translation_peaks:
            self.translation_peaks[optimum] = self.translations.find_peaks(optimum.matrix, 3)
        return self.translation_peaks[optimum]

    def _optimise_peaks(self, peaks: Iterable[Peak], min_score: float) -> None:
        for peak in peaks:
            if peak.score >= min_score and not self.is_conclusive():
                self.optimise(peak.matrix)

    def _refine(self, matrix: np.ndarray, spacing: float, rigid_matrix: np.ndarray) -> np.ndarray:
        """Optimise ``matrix`` at one level, and keep it unchanged if the optimum has an implausible scale."""
        optimum = optimise_level(self.pair, "mi", spacing, matrix, SEARCH_SAMPLE_COUNT)
        scales = np.linalg.svd(np.linalg.solve(rigid_matrix[:-1, :-1], optimum[:-1, :-1]), compute_uv=False)
        limit = self.config.max_scale_change
        return optimum if 1 / limit < scales.min() <= scales.max() < limit else matrix

    def _complete_optimum(self, matrix: np.ndarray, rigid_matrix: np.ndarray) -> _Optimum:
        """Refine a coarse optimum, and fall back on a simpler pose if the metric has reduced the edge agreement."""
        optimum = self._evaluate(self._refine(matrix, self.fine_spacing, rigid_matrix))
        simpler_poses = [self._evaluate(rigid_matrix)] if self.pair.config.model != "rigid" else []
        if self.config.allow_start and not self.optima:
            simpler_poses.append(self._evaluate(self.start))
        simpler = max(simpler_poses, key=lambda pose: pose.agreement.evidence, default=optimum)
        if simpler.agreement.evidence >= optimum.agreement.evidence:
            return simpler
        return optimum if self.pair.config.model == "rigid" else replace(optimum, rigid=simpler)

    def _evaluate(self, matrix: np.ndarray) -> _Optimum:
        return _Optimum(matrix, compute_edge_agreement(self.pair, self.fine_spacing, matrix))

    def _compute_margin(self, optimum: _Optimum) -> float:
        if optimum is self.optima[0]:
            return 1.0
        if optimum.agreement.value >= self.config.conclusive_agreement:
            return _EVIDENCE_MARGIN
        rotation = find_nearest_rotation(np.linalg.solve(self.start[:-1, :-1], optimum.matrix[:-1, :-1]))
        cosine = (np.trace(rotation) - (self.pair.dimension - 2)) / 2
        return _EVIDENCE_MARGIN ** (2 if cosine > np.cos(MAX_NEAR_ANGLE) else 3)

    def _compute_distance(self, matrix: np.ndarray, other_matrix: np.ndarray) -> float:
        return compute_pose_distance(matrix, other_matrix, self.pair.select_shared_points(matrix))
