"""Volumes as ``data:`` URIs, which a browser decodes without a network or a library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.parallel import map_in_threads
from ..page import embed_picture

JPEG_QUALITIES = (95, 85, 70, 50, 30, 15)  # Tried in this order until the volumes fit.
MAX_VOLUME_BYTE_COUNT = 3_200_000  # Of base64 text. It leaves room for maps, labels and charts in a report of 5 MB.


def encode_volume(volume: np.ndarray, quality: int | None = None) -> dict[str, Any]:
    """Encode a uint8 volume as one picture, in which its slices are tiles in reading order."""
    depth, height, width = volume.shape
    column_count = math.ceil(math.sqrt(depth))
    tiles = np.pad(volume, [(0, -depth % column_count), (0, 0), (0, 0)]).reshape(-1, column_count, height, width)
    mosaic = tiles.swapaxes(1, 2).reshape(-1, column_count * width)
    return {"shape": volume.shape, "source": embed_picture(mosaic, quality)}


def encode_intensity_volumes(volumes: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    """Encode ``volumes`` at the highest JPEG quality at which they fit in ``MAX_VOLUME_BYTE_COUNT``."""
    # The best quality takes up to a byte for each voxel, so it is tried only where that fits.
    is_small = sum(volume.size for volume in volumes) < MAX_VOLUME_BYTE_COUNT / 2
    for quality in JPEG_QUALITIES if is_small else JPEG_QUALITIES[1:]:
        layers = map_in_threads(partial(encode_volume, quality=quality), volumes)
        if sum(len(layer["source"]) for layer in layers) <= MAX_VOLUME_BYTE_COUNT:
            break
    return layers
