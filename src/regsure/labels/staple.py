"""STAPLE: simultaneous truth and performance level estimation (Warfield, Zou and Wells 2004).

This is the multi-label form (Rohlfing, Russakoff and Maurer 2004). Expectation maximisation alternates between the
posterior probability of each voxel's true label and a confusion matrix for each map. Voxels on which all maps make the
same combination of decisions are processed once, so the cost follows the number of combinations.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.progress import Progress
from .label_map import AlignedLabelMaps
from .probability_maps import LabelProbabilities, assign_layers, group_by_layer, select_most_probable
from .run_length import EMPTY_REGION, RegionTable, RunLengthRegion, are_all_crisp, encode_region, list_flat_indices

logger = logging.getLogger(__name__)

CONVERGENCE_THRESHOLD = 1e-5  # Largest change of a confusion matrix entry. It is the default of ITK's filter.
MAX_ITERATION_COUNT = 500  # Bounds the run time. Reaching it is reported as a finding.
MIN_PROBABILITY = 1e-4  # Smaller posteriors are stored as 0, so that a label's region stays compact.
MIN_CONFUSION = 1e-300  # Keeps the logarithm finite.

# These limits bound memory and time.
MAX_CONFUSION_ENTRY_COUNT = 1 << 25  # Maps times classes squared: 270 MB of float64.
MAX_DENSE_HYPOTHESIS_COUNT = 1 << 20  # Above it, a voxel's true label must be one that some map gave it.


@dataclass(frozen=True, eq=False)
class StapleEstimate:
    """The outcome of STAPLE.

    Attributes
    ----------
    probabilities : LabelProbabilities
        Posterior probability of each label.
    sensitivities, specificities : ndarray, shape (label_count, map_count)
        The probability that a map gives a label where it is true, and that it does not give it elsewhere.
    converged : bool
        Whether the iteration converged within ``MAX_ITERATION_COUNT``.
    """

    probabilities: LabelProbabilities
    sensitivities: np.ndarray
    specificities: np.ndarray
    converged: bool


class _Decisions(NamedTuple):
    """The grid as intervals of flat indices in which no map changes its class. Class 0 is the background."""

    interval_bounds: np.ndarray  # (interval_count + 1,)
    interval_patterns: np.ndarray  # (interval_count,), an index into the patterns.
    patterns: np.ndarray  # (pattern_count, map_count), each distinct combination of classes.
    voxel_counts: np.ndarray  # (pattern_count,)


def estimate_staple(aligned: AlignedLabelMaps, progress: Progress) -> StapleEstimate:
    """Estimate the true labels and each map's performance. A fuzzy map votes for its most probable label.

    Each layer of overlapping labels is estimated on its own. The prior of a label is its frequency over all maps and
    the whole grid, as in ITK.
    """
    layers = assign_layers(aligned)
    layer_indices = group_by_layer(layers)
    regions = [EMPTY_REGION] * len(layers)
    sensitivities, specificities = np.zeros((2, len(layers), len(aligned.map_names)))
    all_converged = True
    for layer, label_indices in enumerate(layer_indices):
        class_count = len(label_indices) + 1
        if len(aligned.map_names) * class_count**2 > MAX_CONFUSION_ENTRY_COUNT:
            raise InputError(
                f"STAPLE needs too much memory for {len(label_indices):,} labels in {len(aligned.map_names)} maps. "
                "Select fewer `labels`, or set `method` to 'vote'."
            )
        decisions = _tabulate_decisions([aligned.regions[index] for index in label_indices], aligned.grid.shape)
        solver = _StapleSolver(decisions, class_count)
        layer_progress = progress.create_subrange(layer / len(layer_indices), (layer + 1) / len(layer_indices))
        all_converged &= solver.run_iterations(layer_progress)
        sensitivities[label_indices], specificities[label_indices] = solver.compute_performance()
        for class_index, label_index in enumerate(label_indices, 1):
            regions[label_index] = solver.encode_posterior(class_index)
    probabilities = LabelProbabilities(aligned.grid, aligned.labels, aligned.label_names, regions, layers)
    return StapleEstimate(probabilities, sensitivities, specificities, all_converged)


def _tabulate_decisions(regions: RegionTable, shape: tuple[int, ...]) -> _Decisions:
    edges_by_map = []
    for map_regions in zip(*regions, strict=True):
        if not are_all_crisp(map_regions):
            classes = select_most_probable(map_regions, np.arange(1, len(regions) + 1, dtype=np.uint16), shape).ravel()
            starts = np.append(0, np.flatnonzero(classes[1:] != classes[:-1]) + 1)
            edges_by_map.append((starts, classes[starts]))
            continue
        edges = np.concatenate([[0], *(region.edges[:] for region in map_regions)])
        classes = np.zeros(edges.size, np.uint16)
        classes[1::2] = np.repeat(np.arange(1, len(regions) + 1), [region.edges.size // 2 for region in map_regions])
        order = np.lexsort((classes, edges))  # Where one run stops and another starts, the start comes last.
        edges_by_map.append((edges[order], classes[order]))
    bounds = np.unique(np.concatenate([[np.prod(shape)], *(edges for edges, _ in edges_by_map)]))
    table = np.column_stack(
        [classes[np.searchsorted(edges, bounds[:-1], "right") - 1] for edges, classes in edges_by_map]
    )
    row_keys = table.view(f"V{table.shape[1] * table.itemsize}").ravel()
    _, first_rows, interval_patterns = np.unique(row_keys, return_index=True, return_inverse=True)
    return _Decisions(bounds, interval_patterns, table[first_rows], np.bincount(interval_patterns, np.diff(bounds)))


class _StapleSolver:
    """Expectation maximisation over hypotheses, each of which is a pattern together with a candidate true class."""

    def __init__(self, decisions: _Decisions, class_count: int) -> None:
        self.decisions, self.class_count = decisions, class_count
        pattern_count, map_count = decisions.patterns.shape
        vote_keys = np.arange(pattern_count)[:, None] * class_count + decisions.patterns
        if pattern_count * class_count <= MAX_DENSE_HYPOTHESIS_COUNT:
            keys = np.arange(pattern_count * class_count)
            vote_counts = np.bincount(vote_keys.ravel(), minlength=keys.size)
        else:
            keys, vote_counts = np.unique(vote_keys, return_counts=True)
        self.pattern_indices, self.true_classes = np.divmod(keys, class_count)
        self.first_hypotheses = np.searchsorted(self.pattern_indices, np.arange(pattern_count))
        self.voxel_counts = decisions.voxel_counts[self.pattern_indices]
        # For each map, the index of each hypothesis in the flat confusion matrix [decided class, true class].
        self.confusion_indices = [
            (column[self.pattern_indices].astype(np.int32) * class_count + self.true_classes).astype(np.int32)
            for column in decisions.patterns.T
        ]
        self.posteriors = vote_counts / map_count
        class_volumes = np.bincount(self.true_classes, self.posteriors * self.voxel_counts, class_count)
        self.log_priors = np.log(np.maximum(class_volumes / class_volumes.sum(), MIN_CONFUSION))

    def run_iterations(self, progress: Progress) -> bool:
        """Iterate from the vote fractions, and return whether the confusion matrices converged."""
        confusion = self._estimate_confusion()
        for iteration in range(1, MAX_ITERATION_COUNT + 1):
            progress(iteration / (iteration + 20), "Estimating the consensus")
            self._update_posteriors(confusion)
            previous_confusion, confusion = confusion, self._estimate_confusion()
            if np.abs(confusion - previous_confusion).max() < CONVERGENCE_THRESHOLD:
                logger.info("STAPLE converged in %d iterations", iteration)
                return True
        return False

    def compute_performance(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the sensitivity and the specificity of each map for each label, shape (label_count, map_count)."""
        counts = self._count_decisions()
        true_volumes, hits = counts.sum(axis=1), np.einsum("mcc->mc", counts)
        false_volumes = np.maximum(true_volumes.sum(axis=1, keepdims=True) - true_volumes, MIN_CONFUSION)
        sensitivities = hits / np.maximum(true_volumes, MIN_CONFUSION)
        specificities = 1 - (counts.sum(axis=2) - hits) / false_volumes
        return sensitivities[:, 1:].T, specificities[:, 1:].T

    def encode_posterior(self, class_index: int) -> RunLengthRegion:
        """Encode the posterior probability of one class as a region."""
        is_selected = (self.true_classes == class_index) & (self.posteriors >= MIN_PROBABILITY)
        pattern_posteriors = np.zeros(len(self.first_hypotheses), np.float32)
        pattern_posteriors[self.pattern_indices[is_selected]] = self.posteriors[is_selected]
        interval_posteriors = pattern_posteriors[self.decisions.interval_patterns]
        intervals, bounds = encode_region(interval_posteriors), self.decisions.interval_bounds
        interval_indices = list_flat_indices(intervals.edges[:])
        values = interval_posteriors[interval_indices].repeat(bounds[interval_indices + 1] - bounds[interval_indices])
        return RunLengthRegion(bounds[intervals.edges[:]].astype(np.int32), float(values.sum(dtype=np.float64)), values)

    def _count_decisions(self) -> np.ndarray:
        """Count the expected voxels by map, decided class and true class."""
        weights, shape = self.posteriors * self.voxel_counts, (self.class_count, self.class_count)
        return np.array(
            [np.bincount(indices, weights, self.class_count**2).reshape(shape) for indices in self.confusion_indices]
        )

    def _estimate_confusion(self) -> np.ndarray:
        counts = self._count_decisions()
        return counts / np.maximum(counts.sum(axis=1, keepdims=True), MIN_CONFUSION)

    def _update_posteriors(self, confusion: np.ndarray) -> None:
        log_posteriors = self.log_priors[self.true_classes]
        for map_confusion, indices in zip(confusion, self.confusion_indices, strict=True):
            log_posteriors += np.log(np.maximum(map_confusion, MIN_CONFUSION)).take(indices)
        log_posteriors -= np.maximum.reduceat(log_posteriors, self.first_hypotheses)[self.pattern_indices]
        posteriors = np.exp(log_posteriors)
        self.posteriors = posteriors / np.add.reduceat(posteriors, self.first_hypotheses)[self.pattern_indices]
