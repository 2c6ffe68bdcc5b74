"""Groups of images that are made from one pattern by known warps."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage


def _draw_field(shape, rms_displacement, rng):
    """Draw a smooth displacement field, in mm. For one slice, it lies within the plane."""
    is_long_axis = np.array(shape[::-1]) > 1
    field = ndimage.gaussian_filter(rng.normal(size=(*shape, len(shape))), [7] * len(shape) + [0], mode="wrap")
    field = (field - field.mean(axis=tuple(range(len(shape))))) * is_long_axis
    return field * rms_displacement / np.sqrt((field**2).sum(axis=-1).mean())


def _build_transform(field):
    return sitk.DisplacementFieldTransform(sitk.GetImageFromArray(field, isVector=True))


def simulate_group(shape, count=6):
    """Return ``count`` images, the true transform from the template to each, and the template."""
    rng, indices = np.random.default_rng(0), np.indices(shape)
    coordinates = [(axis - (length - 1) / 2) / (0.38 * length) for axis, length in zip(indices, shape, strict=True)]
    spots = ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0
    pattern = ndimage.gaussian_filter((np.linalg.norm(coordinates, axis=0) < 1) * (1.0 + spots), 1.0)
    template = sitk.GetImageFromArray(pattern.astype(np.float32))
    images, transforms = [], []
    for _ in range(count):
        inverse = np.moveaxis(_draw_field(shape, 1.5, rng)[..., ::-1], -1, 0)
        images.append(sitk.GetImageFromArray(ndimage.map_coordinates(pattern, indices + inverse, order=1)))
        forward = -inverse
        for _ in range(8):  # Fixed-point inversion.
            positions = indices + forward
            forward = -np.stack([ndimage.map_coordinates(axis, positions, order=1, mode="nearest") for axis in inverse])
        transforms.append(_build_transform(np.moveaxis(forward, 0, -1)[..., ::-1]))
    return images, transforms, template


def perturb_transforms(transforms, template, rms_displacement):
    """Compose each transform with a random smooth field of ``rms_displacement`` mm."""
    rng, shape = np.random.default_rng(1), template.GetSize()[::-1]
    return [
        sitk.CompositeTransform([transform, _build_transform(_draw_field(shape, rms_displacement, rng))])
        for transform in transforms
    ]
