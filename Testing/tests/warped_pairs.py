"""Synthetic image pairs under a known deformation, and their cached registrations."""

import functools

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import regsure
from benchmarks.elastic_cases import simulate_sliding_pair
from regsure.images.grid import Grid

SHAPE_2D = (96, 104)


def create_anatomy(shape, seed=0):
    """Create a round body of three textured tissues, with intensities from 0 to about 900 and 1.5 mm voxels."""
    rng = np.random.default_rng(seed)
    tissue, texture = (ndimage.gaussian_filter(rng.normal(size=shape), sigma) for sigma in (3, 1))
    rows, columns = (
        2 * index / (length - 1) - 1 for index, length in zip(np.indices(shape)[-2:], shape[-2:], strict=True)
    )
    values = 200 + 300 * np.digitize(tissue / tissue.std(), [-0.5, 0.5]) + 30 * texture / texture.std()
    values *= np.hypot(rows, columns) < 0.9
    image = sitk.GetImageFromArray(ndimage.gaussian_filter(values, 0.6).astype(np.float32))
    image.SetSpacing([1.5] * len(shape))
    return image


@functools.cache
def get_pair(dimension, slide=False):
    image = create_anatomy(SHAPE_2D if dimension == 2 else (48, 44, 46))
    return simulate_sliding_pair(image, 10 if slide else 6, 3.0, 0, noise=0.02, slide=slide)


@functools.cache
def get_result(dimension, slide=False):
    pair = get_pair(dimension, slide)
    return regsure.register_elastic(pair.fixed, pair.moving)


def map_values(image, function):
    """Return an image on the same grid with the array ``function(values)``."""
    return Grid.from_image(image).create_image(function(sitk.GetArrayFromImage(image)))
