"""NRRD files. ITK reads the voxels and ignores the units, which this module applies."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..paths import InputPath
from ..stored_image import (
    StoredImage,
    get_axis_times,
    get_metadata,
    get_millimetres_per_unit,
    get_seconds_per_unit,
    set_spatial_geometry,
)
from ..tables import parse_number
from .itk import get_index_matrix, read_itk_voxels

_DOMAIN_KINDS = ("domain", "space", "time", "none", "???")  # ITK makes an axis of any other kind the components.


def read_nrrd(source: InputPath, reader: sitk.ImageFileReader) -> StoredImage:
    """Read a NRRD file, with lengths converted to mm and the index values of a Slicer sequence to seconds."""
    image = read_itk_voxels(source, reader)
    fields = _read_fields(source.path)
    kinds = fields.get("kinds", "").lower().split()
    axis_units = re.findall(r'"([^"]*)"', fields.get("units", ""))
    length_units: list[str] = []
    time_unit = ""
    for unit, kind in itertools.zip_longest(axis_units, kinds[: len(axis_units)], fillvalue="domain"):
        is_time_unit = unit != "" and get_seconds_per_unit(unit) is not None
        if kind in _DOMAIN_KINDS and kind != "time" and len(length_units) < 3 and not is_time_unit:
            length_units.append(unit)
        else:
            time_unit = unit
    # ``space units`` belongs to the world axes, and ``units`` to the array axes of a file without a ``space``.
    length_units = re.findall(r'"([^"]*)"', fields.get("space units", ""))[:3] or length_units
    scales = np.ones(4)
    scales[: len(length_units)] = [get_millimetres_per_unit(unit, source) for unit in length_units]
    if (scales != 1).any():
        set_spatial_geometry(image, scales[:, None] * get_index_matrix(image))

    times = get_sequence_index(image)
    if times is None:
        times = get_axis_times(image)
    if times is None:
        return StoredImage(image)
    # An index that is not a time, such as a flip angle, keeps its stored values.
    return StoredImage(image, times * (get_seconds_per_unit(time_unit) or 1.0))


def get_sequence_index(image: sitk.Image) -> np.ndarray | None:
    """Return the numeric index values of a Slicer sequence, one for each frame, or ``None`` if there are none."""
    frame_counts = (image.GetNumberOfComponentsPerPixel(), *image.GetSize()[2:][-1:])
    for key in image.GetMetaDataKeys():
        if key.endswith(" index values"):
            values = [parse_number(word) for word in get_metadata(image, key).split()]
            if None not in values and len(values) in frame_counts:
                return np.array(values)
    return None


def _read_fields(path: Path) -> dict[str, str]:
    """Read the ``field: value`` lines of the header, which ends at the first blank line."""
    with path.open("rb") as stream:
        lines = [line.decode(errors="replace") for line in itertools.takewhile(bytes.strip, stream)]
    fields = (line.partition(": ") for line in lines)
    return {key.lower(): value.strip() for key, _, value in fields}
