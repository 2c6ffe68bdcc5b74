"""Refinement of label probabilities by the intensities of the image itself.

The probabilities give each label a local intensity histogram. A voxel's probability of a label then rises if its
intensity is frequent in that histogram, which moves uncertain boundaries onto the edges of the image.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..images.smoothing import smooth_array
from ..images.volume import Volume
from .local_fusion import CONTEXT_MARGIN_VOXELS, ZERO_TOLERANCE, compute_voxel_scale
from .probability_maps import LabelProbabilities, group_by_layer
from .run_length import (
    clip_box,
    compute_region_box,
    compute_union,
    decode_region,
    encode_region_in_box,
    expand_box,
    get_box_start,
    shift_box,
)

# Chosen on the tuning subjects of the benchmark `assessment_segmentation`.
HISTOGRAM_SIGMA_VOXELS = 3.0  # Of the Gaussian window, in voxels of the smallest spacing.
BINS_PER_DEVIATION = 3  # Histogram bins per standard deviation of the intensities around the labels.
MAX_DEVIATIONS = 1.5  # Intensities further from the mean fall in the outermost bins.
LIKELIHOOD_FLOOR = 0.05  # Keeps a rare intensity from excluding a label.
REFINEMENT_WEIGHT = 0.5  # Of the posterior against the given probabilities, which already reflect the intensities.


def refine_by_intensity(probabilities: LabelProbabilities, target: Volume) -> LabelProbabilities:
    """Refine ``probabilities``, which are on the grid of ``target``. Probabilities of 0 and 1 do not change."""
    shape, voxel_scale = target.grid.shape, compute_voxel_scale(target.grid)
    regions = list(probabilities.regions)
    foreground = compute_union(regions)
    if not foreground.volume:
        return probabilities
    margins = np.ceil(CONTEXT_MARGIN_VOXELS * voxel_scale).astype(int)
    context_box = clip_box(expand_box(compute_region_box(foreground, shape), margins), shape)
    values = target.values[context_box]
    deviations = (values - values.mean()) / (values.std() + ZERO_TOLERANCE)
    bin_positions = BINS_PER_DEVIATION * deviations.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    sigmas, context_start = HISTOGRAM_SIGMA_VOXELS * voxel_scale, get_box_start(context_box)
    for label_indices in group_by_layer(probabilities.layers):
        background, evidence = np.ones(values.shape, np.float32), np.zeros(values.shape, np.float32)
        labels = []
        for index in (index for index in label_indices if regions[index].volume):
            priors, box = decode_region(regions[index], shape)
            local_box = shift_box(box, -context_start)
            joint = priors * _compute_likelihoods(priors, bin_positions[local_box], sigmas)
            background[local_box] -= priors
            evidence[local_box] += joint
            labels.append((index, box, local_box, priors, joint))
        np.maximum(background, 0, out=background)
        evidence += background * _compute_likelihoods(background, bin_positions, sigmas)
        for index, box, local_box, priors, joint in labels:
            posteriors = np.minimum(joint / evidence[local_box], 1)
            regions[index] = encode_region_in_box(priors + REFINEMENT_WEIGHT * (posteriors - priors), box, shape)
    return replace(probabilities, regions=regions)


def _compute_likelihoods(priors: np.ndarray, bin_positions: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Compute the frequency of each voxel's intensity among the nearby voxels of one label."""
    sample_weights = priors**2  # Squared, so that the uncertain voxels shape the histogram less than the certain ones.
    frequencies = np.zeros(priors.shape, np.float32)
    for bin_index in range(int(np.floor(bin_positions.min())), int(np.ceil(bin_positions.max())) + 1):
        bin_weights = np.maximum(1 - np.abs(bin_positions - bin_index), 0)
        frequencies += bin_weights * smooth_array(sample_weights * bin_weights, sigmas)
    return frequencies / (smooth_array(sample_weights, sigmas) + ZERO_TOLERANCE) + LIKELIHOOD_FLOOR
