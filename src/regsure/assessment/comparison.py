"""Comparison of aligned label maps, one label at a time, so that memory does not grow with the number of labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from ..core.array_store import ArrayStore
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..images.grid import Grid
from ..labels.run_length import RegionTable, RunLengthRegion, merge_regions
from .distances import SurfaceDistances, compute_surface_distances
from .intersections import compute_mean_differences, compute_pairwise_intersections, sum_intersections_by_map
from .tolerance import IntersectionGains, Tolerance, build_tolerance, compute_curve_length, compute_intersection_gains
from .weighting import OverlapSums, compute_pairwise_terms, divide_or_fill

MIN_THREADED_VALUE_COUNT = 20_000  # Stored values per label below which threads cost more than they save.


@dataclass(eq=False)
class RegionComparison:
    """The measures that need a pass over the regions.

    Attributes
    ----------
    grid : Grid
        The grid of the regions.
    regions : RegionTable
        The scored labels, none of them empty in all maps.
    sums : OverlapSums
        Their volumes and intersections.
    has_background : bool
        Whether the first label is the background.
    """

    grid: Grid
    regions: RegionTable
    sums: OverlapSums
    has_background: bool
    _pairwise_matrix: np.ndarray | None = field(default=None, init=False)
    _disagreement: sitk.Image | None = field(default=None, init=False)

    @classmethod
    def from_regions(
        cls,
        grid: Grid,
        regions: RegionTable,
        weighting: str,
        gradient_sums: np.ndarray,
        *,
        has_background: bool,
        progress: Progress,
    ) -> RegionComparison:
        """Intersect the regions. ``gradient_sums`` has shape (label_count, map_count)."""
        volumes = np.array([[region.volume for region in row] for row in regions])
        arrays = (region.edges if region.values is None else region.values for row in regions for region in row)
        use_threads = sum(array.size for array in arrays) > MIN_THREADED_VALUE_COUNT * len(regions)
        intersections = _map_labels(sum_intersections_by_map, regions, progress, "Measuring the overlap", use_threads)
        sums = OverlapSums(weighting, volumes, np.array(list(intersections)), gradient_sums)
        return cls(grid, regions, sums, has_background)

    def get_pairwise_matrix(self, progress: Progress) -> np.ndarray:
        """Return the Tanimoto of every two maps, NaN where both are empty. The first call computes it."""
        if self._pairwise_matrix is None:
            self._pairwise_matrix = self._compute_pairwise_matrix(progress)
        return self._pairwise_matrix

    def get_disagreement(self, progress: Progress) -> sitk.Image:
        """Return the disagreement map as a float32 image. The first call computes it."""
        if self._disagreement is None:
            self._disagreement = self.grid.create_image(self._compute_disagreement(progress))
        return self._disagreement

    def compute_surface_distances(self, progress: Progress) -> list[SurfaceDistances | None]:
        """Compute the surface distances of each label of two maps."""
        step = "Measuring surface distances"
        return list(_map_labels(lambda row: compute_surface_distances(row, self.grid), self.regions, progress, step))

    def compute_tolerances(
        self, tolerance: float, level: float, progress: Progress
    ) -> tuple[Tolerance, list[Tolerance]]:
        """Compute the overlap within ``tolerance`` mm: accumulated, and for each label."""
        curve_length = compute_curve_length(tolerance, self.grid)

        def compute_gains(row: Sequence[RunLengthRegion]) -> IntersectionGains:
            return compute_intersection_gains(row, self.grid, curve_length)

        def build_curve(gains: IntersectionGains, intersection: float, union: float) -> Tolerance:
            return build_tolerance(
                gains, intersection, union, tolerance=tolerance, level=level, curve_length=curve_length
            )

        label_gains = list(_map_labels(compute_gains, self.regions, progress, "Dilating the labels"))
        weights, intersections, unions = self.sums.weights, self.sums.intersections, self.sums.unions
        weighted_gains = IntersectionGains(
            np.concatenate([gains.distances for gains in label_gains]),
            np.concatenate([weight * gains.gains for weight, gains in zip(weights, label_gains, strict=True)]),
        )
        accumulated = build_curve(weighted_gains, weights @ intersections, weights @ unions)
        return accumulated, list(map(build_curve, label_gains, intersections, unions))

    def _compute_pairwise_matrix(self, progress: Progress) -> np.ndarray:
        sums = self.sums
        terms = np.zeros((2, sums.map_count, sums.map_count))
        by_label = _map_labels(compute_pairwise_intersections, self.regions, progress, "Comparing pairs of maps")
        for index, intersections in enumerate(by_label):
            terms += compute_pairwise_terms(
                sums.weighting, intersections, sums.volumes[index], sums.gradient_sums[index]
            )
        return np.minimum(divide_or_fill(*terms), 1)

    def _compute_disagreement(self, progress: Progress) -> np.ndarray:
        """Compute half the mean over pairs of ``|A - B|``, summed over the labels and the background, clipped at 1.

        For crisp maps this is the fraction of pairs that give the voxel different labels.
        """
        step = "Mapping the disagreement"
        label_regions = self.regions[1:] if self.has_background else self.regions
        total = np.zeros(self.grid.size, np.float32)
        with ArrayStore() as array_store:
            # Backgrounds differ exactly as foregrounds do, and foregrounds take less memory.
            foregrounds: list[RunLengthRegion] = []
            for map_regions in zip(*label_regions, strict=True):
                progress(0.3 * len(foregrounds) / self.sums.map_count, step)
                foregrounds.append(merge_regions(map_regions, self.grid.shape).move_to_store(array_store))
            rows = [foregrounds, *label_regions]
            for indices, values in _map_labels(compute_mean_differences, rows, progress.create_subrange(0.3, 1), step):
                total[indices] = np.clip(total[indices] + values / 2, 0, 1)
        return total.reshape(self.grid.shape)


def _map_labels[Value](
    function: Callable[[Sequence[RunLengthRegion]], Value],
    regions: RegionTable,
    progress: Progress,
    step: str,
    use_threads: bool = True,
) -> Iterator[Value]:
    return TaskRunner(use_threads=use_threads).map_items(function, regions, progress, step)
