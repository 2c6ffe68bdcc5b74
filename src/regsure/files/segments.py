"""Named segments, stored in an image's metadata with the keys of Slicer's ``.seg.nrrd`` format.

A binary segmentation has one image component for each layer, and each segment is one label value in one layer.
A probability segmentation has one float component for each segment.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid
from .paths import Choice, InputPath
from .stored_image import get_metadata, view_voxels

_REPRESENTATION_KEY = "Segmentation_MasterRepresentation"


class Segment(NamedTuple):
    """A segment's name, the index of its layer, and its label value in that layer."""

    name: str
    layer: int
    label_value: int


def get_segments(image: sitk.Image, name: str) -> list[Segment] | None:
    """Return the segments of ``image``, or ``None`` if it is not a segmentation. ``name`` is used in messages."""
    representation = get_metadata(image, "Segmentation_SourceRepresentation", get_metadata(image, _REPRESENTATION_KEY))
    if "Fractional" in representation:
        raise InputError(f"The {name} is a fractional segmentation. Export its segments as scalar volumes from 0 to 1.")
    segments: list[Segment] = []
    while image.HasMetaDataKey((prefix := f"Segment{len(segments)}_") + "ID"):
        segment_name = get_metadata(image, prefix + "Name") or get_metadata(image, prefix + "ID")
        try:
            # Before Slicer 4.11, each segment had its own layer and neither key was written.
            layer = int(get_metadata(image, prefix + "Layer", str(len(segments))))
            label_value = int(get_metadata(image, prefix + "LabelValue", "1"))
        except ValueError as error:
            raise InputError(
                f"The {name} has a damaged entry for segment {segment_name!r}. Save it from Slicer again."
            ) from error
        segments.append(Segment(segment_name, layer, label_value))
    return segments if segments or representation else None


def set_segment_metadata(image: sitk.Image, segments: Sequence[tuple[str, int, int]]) -> sitk.Image:
    """Mark ``image`` as a segmentation, in place, and return it. Each segment is ``(name, layer, label_value)``."""
    image.SetMetaData(_REPRESENTATION_KEY, "Binary labelmap")
    for index, (segment_name, layer, label_value) in enumerate(segments):
        fields = {"ID": f"Segment_{index + 1}", "Name": segment_name, "Layer": layer, "LabelValue": label_value}
        for key, value in fields.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    return image


def get_layers(image: sitk.Image) -> np.ndarray:
    """Return a view of a segmentation's voxels with shape ``(layer_count, *grid_shape)``."""
    return np.moveaxis(view_voxels(image).reshape(*image.GetSize()[::-1], -1), -1, 0)


def has_probabilities(image: sitk.Image) -> bool:
    """Return whether the layers of a segmentation hold probabilities instead of label values."""
    voxels = sitk.GetArrayViewFromImage(image)
    return voxels.dtype.kind == "f" and bool(((voxels > 0) & (voxels < 1)).any())


def select_segment(image: sitk.Image, source: InputPath) -> sitk.Image:
    """Apply the ``segment`` selector, a name or a position from 1. An image without segments is returned unchanged."""
    segments = get_segments(image, source.name)
    if not segments:
        return image
    choices = [Choice(segment, (segment.name, str(position))) for position, segment in enumerate(segments, 1)]
    segment = source.select("segment", "segments", choices)
    layers = get_layers(image)
    if segment.layer >= len(layers):  # Slicer writes no layer for trailing empty segments.
        voxels = np.zeros(layers.shape[1:], np.uint8)
    elif has_probabilities(image):
        voxels = layers[segment.layer]
    else:
        voxels = (layers[segment.layer] == segment.label_value).view(np.uint8)
    return set_segment_metadata(Grid.from_image(image).create_image(voxels), [(segment.name, 0, 1)])
