"""Initial displacement fields of a series: discrete search on edge orientations, which a change of contrast keeps."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..core.parallel import map_in_threads, split_rows
from ..core.progress import Progress
from ..elastic.cost_terms import FeatureDifferenceCost
from ..elastic.discrete_search import search_displacements
from ..elastic.refinement import refine_field
from ..images.medoid import find_medoid_index
from ..images.volume import Volume
from ..metrics.features import compute_orientation_features, compute_saliency
from ..transforms.displacement_field import DisplacementField, build_control_grid
from .frames import select_frames

# These four were tuned on the perfusion phantoms. The regularisation weight is dimensionless, and high so that an
# edge which appears with enhancement cannot displace the field.
_REGULARISATION_WEIGHT = 10.0
_SEARCH_RADII_VOXELS = {2: (4, 2), 3: (3, 1)}  # By dimension: one for each pass.
_CONTROL_SPACING_VOXELS = 3
_REFINEMENT_ITERATION_COUNT = 5

_CHUNK_VOXEL_COUNT = 40_000  # Frames are searched together in chunks of this size, which bounds the memory.
_CHUNKS_PER_PROGRESS_REPORT = 8  # Enough to occupy the largest thread pool.


def initialise_motion(frames: Volume, progress: Progress) -> DisplacementField:
    """Estimate a coarse displacement field for each layer of the stack ``frames``; their mean is zero.

    The first pass registers each frame to the medoid frame, and the second to the mean of the other frames.
    """
    grid, frame_count = frames.grid, len(frames.values)
    chunks = split_rows(frames.values.shape, _CHUNK_VOXEL_COUNT)
    features = np.concatenate(
        map_in_threads(lambda chunk: compute_orientation_features(select_frames(frames, chunk)), chunks), axis=1
    )
    medoid_index = find_medoid_index(features.swapaxes(0, 1).reshape(frame_count, -1))
    saliency = compute_saliency(select_frames(frames, [medoid_index]))
    control_grid = build_control_grid(grid, _CONTROL_SPACING_VOXELS * grid.spacing.min())
    field = DisplacementField.create_identity(control_grid, frame_count)

    def register_chunk(search_radius: int, feature_sum: np.ndarray | None, chunk: slice) -> np.ndarray:
        """Update ``field`` for the frames of ``chunk``, and return the sum of their warped features."""
        moving, chunk_field, stack = features[:, chunk], field.select_layers(chunk), select_frames(frames, chunk)
        if feature_sum is None:
            fixed = features[:, [medoid_index]]
        else:
            fixed = (feature_sum - chunk_field.warp_stack(moving, grid)) / (frame_count - 1)
        fixed, chunk_saliency = np.broadcast_to(fixed, moving.shape), np.broadcast_to(saliency, stack.values.shape)
        cost = FeatureDifferenceCost(grid, fixed, moving, stack.mask, stack.valid_fraction)
        search = search_displacements(cost, chunk_field, chunk_saliency, search_radius, _REGULARISATION_WEIGHT)
        chunk_field = chunk_field.compose_with(search.extract_best_field().resample_to(control_grid).vectors)
        chunk_field = refine_field(cost, chunk_field, _REFINEMENT_ITERATION_COUNT, _REGULARISATION_WEIGHT)
        field.vectors[:, chunk] = chunk_field.vectors
        return chunk_field.warp_stack(moving, grid).sum(axis=1, keepdims=True)

    search_radii, feature_sum = _SEARCH_RADII_VOXELS[grid.dimension], None
    for pass_index, search_radius in enumerate(search_radii):
        partial_sums = []
        for start in range(0, len(chunks), _CHUNKS_PER_PROGRESS_REPORT):
            progress((pass_index + start / len(chunks)) / len(search_radii), "Initialising the motion")
            batch = chunks[start : start + _CHUNKS_PER_PROGRESS_REPORT]
            chunk_sums = map_in_threads(partial(register_chunk, search_radius, feature_sum), batch)
            partial_sums.append(np.sum(chunk_sums, axis=0))
        feature_sum = np.sum(partial_sums, axis=0)
    return DisplacementField(field.vectors - field.vectors.mean(axis=1, keepdims=True), control_grid)
