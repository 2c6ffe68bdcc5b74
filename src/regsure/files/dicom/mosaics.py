"""Vendor formats that store the slices of a volume as the tiles of one 2D image: Siemens mosaics and UIH grids."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

import numpy as np
from pydicom import Dataset

from .attributes import Attributes

if TYPE_CHECKING:
    from .frames import Frame

type Tile = tuple[tuple[slice, slice], np.ndarray]
"""A slice's rows and columns in the stored image, and the position of its first voxel in LPS mm."""

_CSA_ELEMENT = struct.Struct("<64s i 4s i i i")  # Name, multiplicity, VR, Siemens type, item count, marker.
_CSA_ITEM = struct.Struct("<4i")  # The second integer is the length of the text that follows.


def locate_tiles(dataset: Dataset, attributes: Attributes, frame: Frame) -> list[Tile] | None:
    """Return the tiles of ``frame`` if the instance is a mosaic, or else ``None``.

    Raises
    ------
    ValueError
        If the private attributes that describe the mosaic are missing.
    """
    if "MOSAIC" in attributes.get_text("ImageType").split("\\"):
        return _locate_siemens_tiles(dataset, attributes, frame)
    if attributes.get_text("Manufacturer").upper().startswith(("UIH", "UNITED IMAGING")):
        return _locate_uih_tiles(dataset, attributes, frame.shape)
    return None


def _locate_siemens_tiles(dataset: Dataset, attributes: Attributes, frame: Frame) -> list[Tile]:
    """ImagePositionPatient is the corner of the whole mosaic, centred on the first slice."""
    csa_header = _parse_csa_header(_get_private_value(dataset, 0x0029, 0x10, "SIEMENS CSA HEADER") or b"")
    stated_counts = csa_header.get("NumberOfImagesInMosaic") or [
        _get_private_value(dataset, 0x0019, 0x0A, "SIEMENS MR HEADER")
    ]
    stated_count = stated_counts[0] or 0
    slice_count = int.from_bytes(stated_count, "little") if isinstance(stated_count, bytes) else int(stated_count)
    if slice_count < 1:
        raise ValueError("it is a Siemens mosaic without the private attributes that give its slice count")
    tiles_per_side = math.ceil(math.sqrt(slice_count))
    regions = _split_into_tiles(frame.shape, tiles_per_side, tiles_per_side)[:slice_count]
    first_position = frame.position + (np.array(frame.shape) * (1 - 1 / tiles_per_side) / 2) @ frame.steps
    normal = frame.normal
    if len(csa_header.get("SliceNormalVector", ())) == 3:
        normal *= math.copysign(1, normal @ np.array(csa_header["SliceNormalVector"], float))
    elif np.abs(normal).argmax() == 0:
        normal *= np.sign(normal[0])  # Siemens orders sagittal slices from right to left.
    slice_spacing = abs(attributes.get_number("SpacingBetweenSlices", "SliceThickness", default=1.0))
    return [(region, first_position + index * slice_spacing * normal) for index, region in enumerate(regions)]


def _locate_uih_tiles(dataset: Dataset, attributes: Attributes, shape: tuple[int, ...]) -> list[Tile] | None:
    """The private sequence (0065,xx51) has one item, with a position, for each slice."""
    items = _get_private_value(dataset, 0x0065, 0x51, "Image Private Header")
    if isinstance(items, bytes) or (not items and "VFRAME" in attributes.get_text("ImageType")):
        raise ValueError("it is a UIH grid without readable private attributes for its slice positions")
    if not items or len(items) < 2:
        return None
    column_count = math.ceil(math.sqrt(len(items)))
    regions = _split_into_tiles(shape, math.ceil(len(items) / column_count), column_count)
    positions = [np.reshape(Attributes(item).get_numbers("ImagePositionPatient"), 3) for item in items]
    return list(zip(regions, positions, strict=False))


def _split_into_tiles(shape: tuple[int, ...], row_count: int, column_count: int) -> list[tuple[slice, slice]]:
    if shape[0] % row_count or shape[1] % column_count:
        raise ValueError(f"it is a mosaic whose size {shape} does not divide into {row_count}×{column_count} tiles")
    height, width = shape[0] // row_count, shape[1] // column_count
    return [
        (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
        for row, column in np.ndindex(row_count, column_count)
    ]


def _get_private_value(dataset: Dataset, group: int, element_offset: int, creator: str) -> Any:
    try:
        return dataset.get_private_item(group, element_offset, creator).value
    except KeyError:
        return None


def _parse_csa_header(content: bytes) -> dict[str, list[str]]:
    """Parse a Siemens CSA2 header into the non-empty values of each element. Other content gives no elements."""
    if not content.startswith(b"SV10"):
        return {}
    elements = {}
    (element_count,) = struct.unpack_from("<I", content, 8)
    offset = 16
    for _ in range(element_count):
        name, _, _, _, item_count, _ = _CSA_ELEMENT.unpack_from(content, offset)
        offset += _CSA_ELEMENT.size
        values = []
        for _ in range(item_count):
            length = max(_CSA_ITEM.unpack_from(content, offset)[1], 0)
            offset += _CSA_ITEM.size
            values.append(_decode_c_string(content[offset : offset + length]))
            offset += length + -length % 4
        elements[_decode_c_string(name)] = [value for value in values if value]
    return elements


def _decode_c_string(content: bytes) -> str:
    return content.partition(b"\0")[0].decode("latin-1").strip()
