"""Small synthetic label maps, and a direct implementation of the overlap's definition."""

import itertools

import numpy as np
import SimpleITK as sitk
from scipy import ndimage


def create_image(array, spacing=None, origin=None, direction=None, vector=False):
    image = sitk.GetImageFromArray(array, isVector=vector)
    image.SetSpacing(spacing or image.GetSpacing())
    image.SetOrigin(origin or image.GetOrigin())
    image.SetDirection(direction or image.GetDirection())
    return image


def draw_label_patches(seed, shape=(9, 14, 12), label_count=3):
    """Draw irregular patches of the values 0 to ``label_count``."""
    noise = np.random.default_rng(seed).random((label_count + 1, *shape))
    return ndimage.gaussian_filter(noise, (0, *[1.2] * len(shape)), mode="wrap").argmax(axis=0).astype(np.uint8)


def draw_memberships(seed, shape=(4, 7, 6), label_count=3):
    """Draw fuzzy labels, shape (label_count, *shape), that are 0 in many voxels and 1 in some."""
    return (np.random.default_rng(seed).random((label_count, *shape)) * 2 - 0.8).clip(0, 1)


def encode_one_hot(array, label_count=3):
    return np.stack([array == label for label in range(1, label_count + 1)]).astype(float)


def create_cube(start, side=6, shape=(16, 18, 20), value=1):
    array = np.zeros(shape, np.uint8)
    array[tuple(slice(index, index + side) for index in np.broadcast_to(start, len(shape)))] = value
    return array


def compute_expected_overlap(memberships, weighting="equal", numerator=np.minimum):
    """Return the accumulated Tanimoto and each label's, for ``memberships`` of shape (map_count, label_count, ...)."""
    memberships = np.asarray(memberships, np.float64)
    volumes = memberships.reshape(*memberships.shape[:2], -1).sum(axis=2).mean(axis=0)
    labels = np.flatnonzero(volumes)
    pairs = list(itertools.combinations(memberships, 2))
    intersections = np.array([sum(numerator(a[label], b[label]).sum() for a, b in pairs) for label in labels])
    unions = np.array([sum(np.maximum(a[label], b[label]).sum() for a, b in pairs) for label in labels])
    weights = volumes[labels] ** {"volume": 0, "equal": -1, "inverse-volume": -2}[weighting]
    return weights @ intersections / (weights @ unions), intersections / unions


def get_label_values(result, field="tanimoto"):
    return {row.label: getattr(row, field) for row in result.labels}
