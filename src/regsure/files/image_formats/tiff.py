"""TIFF files. ITK reads the pages as one stack; this module applies the axes and calibration of ImageJ and OME-TIFF."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import SimpleITK as sitk

from ..paths import Choice, InputPath
from ..stored_image import StoredImage, get_millimetres_per_unit, get_seconds_per_unit
from .itk import read_itk_voxels

_IMAGE_DESCRIPTION_TAG, _X_RESOLUTION_TAG, _Y_RESOLUTION_TAG = 270, 282, 283
_TAGS = (_IMAGE_DESCRIPTION_TAG, _X_RESOLUTION_TAG, _Y_RESOLUTION_TAG)
_BIG_TIFF_VERSION = 43


@dataclass(frozen=True)
class _Hyperstack:
    """How the pages of a file map to axes.

    ``lengths`` has the keys ``T``, ``Z`` and ``C``, from the slowest axis to the fastest. ``spacing`` and ``origin``
    are ``(x, y, z)`` in mm. ``frame_interval`` (0 if unknown) and ``plane_times`` (possibly empty) are in seconds.
    """

    lengths: dict[str, int]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    frame_interval: float
    plane_times: list[float]
    has_slice_spacing: bool


def read_tiff(source: InputPath, reader: sitk.ImageFileReader) -> StoredImage:
    """Read a TIFF file as a 2D image, a volume, or a series of either. Several channels need a ``channel`` selector."""
    with source.path.open("rb") as stream:
        try:
            _validate_directory_chain(stream)
        except struct.error as error:
            raise source.build_truncation_error() from error
        tags = _read_first_directory(stream)
    image = read_itk_voxels(source, reader)
    # Pillow decodes the description as Latin-1, but OME-XML is UTF-8.
    description = str(tags.get(_IMAGE_DESCRIPTION_TAG, "")).encode("latin-1", "replace")
    if description.startswith(b"ImageJ="):
        format_name = "ImageJ"
    elif b"openmicroscopy.org" in description:
        format_name = "OME"
    else:
        return StoredImage(image)
    try:
        if format_name == "ImageJ":
            hyperstack = _parse_imagej_description(source, description, tags, max(image.GetDepth(), 1))
        else:
            hyperstack = _parse_ome_xml(source, description, image.GetNumberOfComponentsPerPixel())
    except (ElementTree.ParseError, KeyError, ZeroDivisionError, _InvalidNumberError) as error:
        raise source.build_error(f"has damaged {format_name} metadata ({error}). Export it again.") from error
    return _arrange_pages(source, image, hyperstack)


class _InvalidNumberError(Exception):
    """A metadata value is not a finite number."""


def _get_number(fields: dict[str, str], key: str, default: float) -> float:
    try:
        value = float(fields.get(key, default))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise _InvalidNumberError(f"{key} is {fields[key]!r}")
    return value


def _validate_directory_chain(stream: BinaryIO) -> None:
    """Raise ``struct.error`` if a page's directory is cut off. ITK would silently return a shorter stack."""

    def read_integer(code: str) -> int:
        return int(struct.unpack(byte_order + code, stream.read(struct.calcsize(code)))[0])

    byte_order = "<" if stream.read(2) == b"II" else ">"
    is_big_tiff = read_integer("H") == _BIG_TIFF_VERSION
    count_code, entry_size, offset_code = ("Q", 20, "Q") if is_big_tiff else ("H", 12, "I")
    stream.seek(8 if is_big_tiff else 4)
    visited_offsets = {0}
    while (offset := read_integer(offset_code)) not in visited_offsets:
        visited_offsets.add(offset)
        stream.seek(offset)
        stream.seek(entry_size * read_integer(count_code), 1)


def _read_first_directory(stream: BinaryIO) -> dict[int, Any]:
    """Read the tags of the first page. ``PIL.Image.open`` would refuse pixel types that only ITK reads."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    stream.seek(0)
    header = stream.read(16)
    directory = ImageFileDirectory_v2(header if header[2] == _BIG_TIFF_VERSION else header[:8])
    stream.seek(directory.next)
    directory.load(stream)
    return {tag: directory[tag] for tag in _TAGS if tag in directory}


def _parse_imagej_description(
    source: InputPath, description: bytes, tags: dict[int, Any], page_count: int
) -> _Hyperstack:
    """Parse ImageJ's ``key=value`` lines. The resolution tags are in pixels per ``unit``."""
    lines = description.decode("latin-1").replace("\\u00B5", "u").replace("\xc2\xb5", "u").splitlines()
    fields = dict(line.split("=", 1) for line in lines if "=" in line)
    frame_count, channel_count = (max(int(_get_number(fields, key, 1)), 1) for key in ("frames", "channels"))
    image_count = _get_number(fields, "images", page_count)
    slice_count = int(_get_number(fields, "slices", image_count // (frame_count * channel_count)))
    steps = [1 / float(tags.get(tag, 1)) for tag in (_X_RESOLUTION_TAG, _Y_RESOLUTION_TAG)]
    steps.append(abs(_get_number(fields, "spacing", 1)))
    units = [fields.get(f"{axis}unit", fields.get("unit", "")) for axis in "xyz"]
    spacing = tuple(step * get_millimetres_per_unit(unit, source) for step, unit in zip(steps, units, strict=True))
    origin = tuple(-step * _get_number(fields, f"{axis}origin", 0) for step, axis in zip(spacing, "xyz", strict=True))
    interval = _get_number(fields, "finterval", 0) * (get_seconds_per_unit(fields.get("tunit", "s")) or 0)
    lengths = {"T": frame_count, "Z": slice_count, "C": channel_count}
    return _Hyperstack(lengths, spacing, origin, interval, [], "spacing" in fields)


def _parse_ome_xml(source: InputPath, description: bytes, samples_per_pixel: int) -> _Hyperstack:
    """Parse the ``Pixels`` element of OME-XML. Lengths default to micrometres and times to seconds."""
    elements = ElementTree.fromstring(description.rstrip(b"\0")).findall(".//{*}Pixels")
    if len(elements) != 1:
        raise source.build_error(f"is an OME-TIFF file that describes {len(elements)} images. Export one image.")
    fields = elements[0].attrib
    sizes = {axis: int(_get_number(fields, f"Size{axis}", 1)) for axis in "TZC"}
    sizes["C"] = max(sizes["C"] // samples_per_pixel, 1)
    lengths = {axis: sizes[axis] for axis in sorted(sizes, key=fields["DimensionOrder"].find, reverse=True)}
    spacing: list[float] = []
    for axis in "XYZ":
        if f"PhysicalSize{axis}" in fields:
            scale = get_millimetres_per_unit(fields.get(f"PhysicalSize{axis}Unit", "um"), source)
            spacing.append(_get_number(fields, f"PhysicalSize{axis}", 1) * scale)
        else:
            spacing.append(spacing[0] if spacing else 1.0)

    plane_times: dict[float, float] = {}
    for plane in elements[0].findall("{*}Plane[@DeltaT]"):
        seconds = _get_number(plane.attrib, "DeltaT", 0) * (get_seconds_per_unit(plane.get("DeltaTUnit", "s")) or 0)
        plane_times.setdefault(_get_number(plane.attrib, "TheT", 0), seconds)
    interval = _get_number(fields, "TimeIncrement", 0) * (
        get_seconds_per_unit(fields.get("TimeIncrementUnit", "")) or 0
    )
    times = [seconds for _, seconds in sorted(plane_times.items())]
    return _Hyperstack(lengths, tuple(spacing), (0.0, 0.0, 0.0), interval, times, "PhysicalSizeZ" in fields)


def _arrange_pages(source: InputPath, stack: sitk.Image, hyperstack: _Hyperstack) -> StoredImage:
    """Reshape the pages to ``(time, z, y, x)``, without the axes of length 1, and set the geometry."""
    lengths, page_count = hyperstack.lengths, max(stack.GetDepth(), 1)
    if math.prod(lengths.values()) != page_count or min(lengths.values()) < 1:
        raise source.build_error(
            f"has {page_count} TIFF pages, but its metadata describes {lengths['T']} frames of {lengths['Z']} slices "
            f"in {lengths['C']} channels. It is truncated or split across files. Export it again as one file."
        )
    if not all(0 < step < math.inf for step in hyperstack.spacing):
        raise source.build_error(f"has the spacing {hyperstack.spacing} mm in its TIFF metadata. Calibrate it again.")
    channel = source.select("channel", "channels", [Choice(index, (str(index + 1),)) for index in range(lengths["C"])])
    voxels = sitk.GetArrayViewFromImage(stack)
    voxels = voxels.reshape(*lengths.values(), *voxels.shape[stack.GetDimension() - 2 :])
    voxels = np.moveaxis(voxels, [list(lengths).index(axis) for axis in "CTZ"], [0, 1, 2])[channel]
    spacing, origin = list(hyperstack.spacing), list(hyperstack.origin)
    if lengths["Z"] == 1:
        voxels = voxels[:, 0]
        del spacing[2], origin[2]
    times = None
    if lengths["T"] == 1:
        voxels = voxels[0]
    else:
        if len(hyperstack.plane_times) == lengths["T"]:
            times = np.array(hyperstack.plane_times)
        elif hyperstack.frame_interval > 0:
            times = hyperstack.frame_interval * np.arange(lengths["T"])
        interval = 0.0 if times is None else float(np.diff(times).mean())
        spacing.append(interval if interval > 0 else 1.0)
        origin.append(0.0)
    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim > len(spacing))
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    return StoredImage(image, times, is_volume=lengths["Z"] > 1 and hyperstack.has_slice_spacing)
