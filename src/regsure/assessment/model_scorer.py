"""Scoring of registrations of one set of images by their appearance models (Schestowitz and others)."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.parallel import split_range
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..core.verdict import Finding, FindingCode, Verdict
from ..images.volume import Volume
from .appearance import SAMPLE_BATCH_SIZE, AppearanceModel
from .model_scores import MODE_STEPS, Mode, ModelScores, QualityConfig, compute_standard_error
from .pose_normalisation import ReferenceSpace, compute_shared_mask
from .shuffle import (
    BLOCK_VALUE_COUNT,
    TileLayout,
    compute_euclidean_distances,
    compute_neighbour_offsets,
    compute_shuffle_distances,
    quantise_intensities,
)

logger = logging.getLogger(__name__)

TransformLoader = Callable[[int], sitk.Transform]
"""Loads the transform from template points to points of the image at an index. Large fields are not all held."""

MAX_RENDERED_MODE_COUNT = 4  # Modes that get slices for the report. A design choice.
MAX_CONCURRENT_VOXEL_COUNT = 1 << 19  # Larger images are processed in turn, which bounds memory.
MIN_RELATIVE_DEVIATION = 1e-6  # An image whose standard deviation over its mean is lower is constant in float32.
MIN_UNREPORTED_COVERAGE = 0.99  # Fraction of the mask; a smaller shared part gets a finding.


class ModelScorer:
    """Holds the original images in the reference space, and scores any of their registrations against them.

    Parameters
    ----------
    names : sequence of str
        Display name of each image.
    load_volume : callable
        Loads the image at an index.
    space : ReferenceSpace
        Where the images are compared.
    poses : ndarray, shape (image_count, dimension + 1, dimension + 1)
        The pose of each image.
    config : QualityConfig
    progress : Progress
        For reading the images.
    """

    def __init__(
        self,
        names: Sequence[str],
        load_volume: Callable[[int], Volume],
        space: ReferenceSpace,
        poses: np.ndarray,
        config: QualityConfig,
        progress: Progress,
    ) -> None:
        self.names, self.load_volume, self.space, self.poses, self.config = names, load_volume, space, poses, config
        posed_images, coverage_counts, missing_voxel_count = [], np.zeros(space.grid.shape, np.int32), 0
        for values, has_data, missing_count in self._map_images(self._load_posed_image, progress, "Reading the images"):
            posed_images.append(values)
            coverage_counts += has_data
            missing_voxel_count += missing_count
        self.mask = compute_shared_mask(space.mask, coverage_counts, len(names))
        self.tiles = self._build_tiles()
        self.means, self.deviations = self._compute_intensity_scales(posed_images)
        tile_indices = tuple(self.tiles.indices)
        self.originals = np.stack(
            [
                quantise_intensities(self._standardise_intensities(values[tile_indices], index))
                for index, values in enumerate(posed_images)
            ]
        )
        self.findings = self._build_findings(missing_voxel_count)

    def score_registration(self, load_transform: TransformLoader, progress: Progress) -> ModelScores:
        """Build the appearance model of one registration, and compare its samples with the images."""
        model = self._build_model(load_transform, progress.create_subrange(0, 0.2))
        logger.info("Appearance model: %d modes of %d images", len(model.variance_fractions), len(self.names))
        to_original, to_sample = self._compute_nearest_distances(model, progress.create_subrange(0.2, 1))
        if not self.config.normalise:
            to_original, to_sample = to_original * self.deviations[0], to_sample * self.deviations[0]
        return ModelScores(
            specificity=float(to_original.mean()),
            specificity_error=compute_standard_error(to_original),
            generalisation=float(to_sample.mean()),
            generalisation_error=compute_standard_error(to_sample),
            to_original=to_original,
            to_sample=to_sample,
            images=tuple(self.names),
            modes=self._render_modes(model),
            settings=self.config,
            voxels=int(np.count_nonzero(self.tiles.is_scored)),
            findings=self.findings,
        )

    def _map_images[Value](self, function: Callable[[int], Value], progress: Progress, step: str) -> Iterator[Value]:
        runner = TaskRunner(use_threads=self.space.grid.size < MAX_CONCURRENT_VOXEL_COUNT)
        return runner.map_items(function, range(len(self.names)), progress, step)

    def _load_posed_image(self, index: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return an image's intensities in the reference space, where it has data, and its missing voxel count."""
        volume = self.space.smooth_volume(self.load_volume(index), self.config.blur)
        values, has_data = self.space.resample_by_pose(volume, self.poses[index])
        if not has_data[self.space.mask].any():
            raise InputError(
                f"The transform of the image {self.names[index]} maps the template outside that image. Check that "
                "`images` and `transforms` are in the same order, and that each maps template points to image points."
            )
        return _restore_intensities(values, volume), has_data, volume.missing_voxel_count

    def _build_tiles(self) -> TileLayout:
        space, config = self.space, self.config
        if config.distance == "shuffle":
            offsets = compute_neighbour_offsets(space.grid, config.radius, config.neighbourhood)
        else:
            offsets = np.zeros((1, space.grid.dimension), int)
        # The tiles depend on the template alone, so that all registrations to it are scored on the same ones.
        tiles = TileLayout.from_mask(space.mask, offsets, config.voxels, space.gradient_magnitude)
        tiles = tiles.restrict_to(self.mask)
        if not tiles.is_scored.any():
            raise InputError(f"`voxels` is {config.voxels}, and none of those voxels is in all images. Increase it.")
        return tiles

    def _compute_intensity_scales(self, posed_images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's mean and standard deviation or, without ``normalise``, those of all images pooled."""
        masked_images = (values[self.mask].astype(np.float64) for values in posed_images)
        means, deviations = np.array([(values.mean(), values.std()) for values in masked_images]).T
        flattest_index = int(deviations.argmin())
        if deviations[flattest_index] <= MIN_RELATIVE_DEVIATION * abs(means[flattest_index]):
            raise InputError(
                f"The image {self.names[flattest_index]} is constant where the template is scored. Check its "
                "transform and `mask`."
            )
        if self.config.normalise:
            return means, deviations
        return np.full_like(means, means.mean()), np.full_like(means, np.sqrt(np.mean(deviations**2) + means.var()))

    def _standardise_intensities(self, values: np.ndarray, index: int) -> np.ndarray:
        return (values - np.float32(self.means[index])) / np.float32(self.deviations[index])

    def _build_findings(self, missing_voxel_count: int) -> tuple[Finding, ...]:
        shared_count, scored_count = int(np.count_nonzero(self.mask)), int(np.count_nonzero(self.tiles.is_scored))
        coverage = shared_count / int(np.count_nonzero(self.space.mask))
        findings = []
        if missing_voxel_count:
            message = f"{missing_voxel_count:,} voxels of the images hold no data."
            values = {"voxel_count": missing_voxel_count}
            findings.append(Finding(FindingCode.MODEL_MISSING_VOXELS, Verdict.OK, message, values))
        if coverage < MIN_UNREPORTED_COVERAGE:
            message = f"The images share {coverage:.0%} of the region; the rest was left out."
            findings.append(Finding(FindingCode.MODEL_PARTIAL_COVERAGE, Verdict.OK, message, {"coverage": coverage}))
        if scored_count < shared_count:
            message = f"{scored_count:,} of {shared_count:,} voxels were scored, in a sample of tiles."
            values = {"scored_count": scored_count, "voxel_count": shared_count}
            findings.append(Finding(FindingCode.MODEL_SUBSAMPLED, Verdict.OK, message, values))
        if self.space.is_downsampled:
            spacing = float(self.space.grid.spacing.min())
            message = f"To fit in memory, the model has voxels of {spacing:.3g} mm."
            findings.append(Finding(FindingCode.MODEL_DOWNSAMPLED, Verdict.OK, message, {"spacing_mm": spacing}))
        return tuple(findings)

    def _build_model(self, load_transform: TransformLoader, progress: Progress) -> AppearanceModel:
        space, image_count, warp_grid = self.space, len(self.names), self.space.warp_grid
        textures = np.empty((image_count, *space.grid.shape), np.float32)
        warps = np.empty((image_count, space.grid.dimension, *warp_grid.shape), np.float32)

        def store_example(index: int) -> None:
            volume, transform = space.smooth_volume(self.load_volume(index), self.config.blur), load_transform(index)
            intensities = _restore_intensities(space.compute_texture(volume, transform), volume)
            textures[index] = self._standardise_intensities(intensities, index)
            warps[index] = space.compute_warp(transform, self.poses[index])

        list(self._map_images(store_example, progress, "Building the appearance model"))
        return AppearanceModel.from_examples(
            textures, warps, warp_grid, self.mask, space.grid.spacing, self.config.modes
        )

    def _compute_nearest_distances(self, model: AppearanceModel, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's distance to the nearest image, and each image's distance to the nearest sample."""
        coefficients = model.draw_coefficients(self.config.samples, self.config.seed)
        sampled_warps = model.sample_warps(self.tiles.indices)
        is_shuffle = self.config.distance == "shuffle"
        compute_distances = compute_shuffle_distances if is_shuffle else compute_euclidean_distances

        def compare_batch(batch: slice) -> np.ndarray:
            images = model.synthesise_images(coefficients[batch], sampled_warps)
            samples = np.stack([quantise_intensities(image) for image in images])
            return compute_distances(samples, self.originals, self.tiles)

        batches = split_range(len(coefficients), max(SAMPLE_BATCH_SIZE, BLOCK_VALUE_COUNT // self.tiles.is_scored.size))
        distances = TaskRunner(use_threads=True).map_items(compare_batch, batches, progress, "Comparing the samples")
        from_samples, from_originals = np.concatenate(list(distances), axis=1)
        return from_samples.min(axis=1), from_originals.min(axis=0)

    def _render_modes(self, model: AppearanceModel) -> tuple[Mode, ...]:
        grid, box = self.space.grid, [slice(0, length) for length in self.space.grid.shape]
        if grid.dimension == 3:
            # The axial slice that halves the mask.
            axis = grid.shape.index(1) if 1 in grid.shape else int(np.abs(grid.axes[2]).argmax())
            cumulative_counts = np.moveaxis(self.mask, axis, 0).sum(axis=(1, 2)).cumsum()
            slice_index = int(cumulative_counts.searchsorted(cumulative_counts[-1] / 2))
            box[axis] = slice(slice_index, slice_index + 1)
        plane, mode_count = grid.crop(box), len(model.variance_fractions)
        sampled_warps = model.sample_warps(np.mgrid[tuple(box)].reshape(grid.dimension, -1))
        modes = []
        for index, shape_fraction in enumerate(model.shape_fractions.clip(0, 1).tolist()):
            slices: tuple[sitk.Image, ...] = ()
            if index < MAX_RENDERED_MODE_COUNT:
                images = model.synthesise_images(np.outer(MODE_STEPS, np.eye(mode_count)[index]), sampled_warps)
                slices = tuple(plane.create_image(image.reshape(plane.shape)) for image in images)
            modes.append(Mode(float(model.variance_fractions[index]), shape_fraction, slices))
        return tuple(modes)


def _restore_intensities(values: np.ndarray, volume: Volume) -> np.ndarray:
    return values * np.float32(volume.scale) + np.float32(volume.offset)
