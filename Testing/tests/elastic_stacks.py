"""Synthetic stacks and fields for the tests of the deformable engine's parts."""

import numpy as np

from regsure.images.smoothing import smooth_array
from regsure.images.volume import Volume
from regsure.transforms.displacement_field import DisplacementField, build_axis_aligned_grid


def create_stack(values, valid_fraction=None):
    """Wrap one image as a stack of one layer with 1 mm voxels."""
    grid = build_axis_aligned_grid(values.shape, np.ones(values.ndim))
    valid_fraction = None if valid_fraction is None else valid_fraction[None].astype(np.float32)
    return Volume(values[None].astype(np.float32), grid, valid_fraction=valid_fraction)


def create_texture(shape, seed=0, sigma=1.2):
    """Create smoothed noise with mean 0.5 and standard deviation 0.15."""
    values = smooth_array(np.random.default_rng(seed).normal(size=shape), [sigma] * len(shape))
    return 0.5 + 0.15 * values / values.std()


def create_random_field(seed, shape, amplitude):
    """Create a smooth two-layer field with an RMS component of ``amplitude`` mm on an anisotropic grid."""
    dimension = len(shape)
    vectors = smooth_array(np.random.default_rng(seed).normal(size=(dimension, 2, *shape)), [1.0] * dimension)
    grid = build_axis_aligned_grid(shape, np.array([3.0, 2.0, 2.5][:dimension]))
    return DisplacementField(vectors * np.float32(amplitude / vectors.std()), grid)
