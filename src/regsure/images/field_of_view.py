"""Detection of the constant padding outside a circular or elliptical field of view.

CT and cone-beam CT reconstruct a cylinder, and fill the corners of each slice with a value that may also occur in
tissue or air, such as 0 or -1000. The border of the cylinder is a sharp edge that does not move with the anatomy.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

# These limits separate synthetic padding from the outlines of skull-stripped brains and of the phantoms.
_MIN_RADIUS_VOXELS = 16  # A smaller outline can fit an ellipse by chance.
_MIN_PADDING_FRACTION = 0.02  # Of a slice.
_MIN_RIM_CONTRAST = 0.1  # Fraction of the intensity range by which a rim voxel must differ from the padding.
_MIN_ABRUPT_FRACTION = 0.25  # Of the rim.
_RIM_WIDTH_VOXELS = 1.5  # Resampling mixes the padding into this rim, so it is excluded too.


def find_field_of_view_padding(array: np.ndarray) -> np.ndarray | None:
    """Return a boolean array that marks the padding of a 2D or 3D ``array``, or ``None`` if there is none."""
    if array.ndim == 2:
        is_padding = _find_cylinder_padding(array[None])
        return None if is_padding is None else is_padding[0]
    for axis in range(array.ndim):
        if (is_padding := _find_cylinder_padding(np.moveaxis(array, axis, 0))) is not None:
            return np.moveaxis(is_padding, 0, axis)
    return None


def _find_cylinder_padding(slices: np.ndarray) -> np.ndarray | None:
    """Find the padding around a cylinder along the first axis of ``slices``."""
    middle = slices[len(slices) // 2]
    value = middle[0, 0]
    if min(middle.shape) < 2 * _MIN_RADIUS_VOXELS or (middle[[0, -1]][:, [0, -1]] != value).any():
        return None
    has_data = middle != value
    if not _MIN_PADDING_FRACTION < 1 - has_data.mean() < 1 - _MIN_PADDING_FRACTION:
        return None
    probes = [slices[index] for index in sorted({len(slices) * numerator // 6 for numerator in (2, 3, 4)})]
    for distances in _list_candidate_borders(has_data):
        if all(_is_abrupt_border(probe, value, distances) for probe in probes):
            is_outside = distances > -_RIM_WIDTH_VOXELS
            if len(slices) < 3 or has_data[~is_outside].mean() < 0.95:  # The value occurs inside too, as air does.
                return np.broadcast_to(is_outside, slices.shape)
            # A cone beam also leaves conical padding at both ends of the cylinder.
            is_value = slices == value
            from_start, from_end = np.logical_and.accumulate(is_value), np.logical_and.accumulate(is_value[::-1])
            return is_outside | from_start | from_end[::-1]
    return None


def _list_candidate_borders(has_data: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the signed distance of each voxel, in voxels, from a centred circle and from the best-fitting ellipse."""
    indices = np.indices(has_data.shape, np.float32)
    shape = np.array(has_data.shape, np.float32)
    radii = np.linalg.norm(indices - (shape[:, None, None] - 1) / 2, axis=0)
    radius = float(radii[has_data].max())
    if radius > 0.45 * shape.min():
        yield radii - radius
    data_indices = indices[:, has_data]
    semi_axes = 2 * data_indices.std(axis=1)  # Exact for a filled ellipse.
    if semi_axes.min() >= _MIN_RADIUS_VOXELS:
        offsets = (indices - data_indices.mean(axis=1)[:, None, None]) / semi_axes[:, None, None]
        yield (np.linalg.norm(offsets, axis=0) - 1) * semi_axes.min()


def _is_abrupt_border(image: np.ndarray, value: float, distances: np.ndarray) -> bool:
    """Test whether ``image`` equals ``value`` outside the border, and has structure that reaches it from inside."""
    if (image[distances > 1] != value).any():
        return False
    interior = image[distances < -2 * _RIM_WIDTH_VOXELS].astype(np.float64)
    rim = image[(distances > -_RIM_WIDTH_VOXELS) & (distances < -0.5)].astype(np.float64)
    if rim.size == 0 or not np.isfinite(interior).all() or np.unique(interior[:: 1 + interior.size // 2000]).size < 16:
        return False
    intensity_range = np.ptp([*np.percentile(interior, [1, 99]), value])
    return bool(np.mean(np.abs(rim - value) > _MIN_RIM_CONTRAST * intensity_range) > _MIN_ABRUPT_FRACTION)
