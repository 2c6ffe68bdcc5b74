"""The points of a legacy VTK file (``.vtk``), in ASCII or binary form."""

from __future__ import annotations

import re

import numpy as np

from ...core.errors import InputError
from .point_list import PointList, build_point_list

_BINARY_TYPES = {b"float": ">f4", b"double": ">f8"}


def parse_vtk_points(content: bytes, description: str) -> PointList:
    """Parse the ``POINTS`` section. It is in LPS, as for ITK, unless Slicer's title line says ``SPACE=RAS``."""
    section = re.search(rb"(?m)^POINTS[ \t]+(\d+)[ \t]+(\w+)[ \t\r]*\n", content)
    if section is None:
        raise InputError(f"The {description} are a VTK file without a POINTS section. Give a point set or a mesh.")
    value_count, header = 3 * int(section[1]), content[: section.start()]
    try:
        if re.search(rb"(?mi)^BINARY\s*$", header):
            values = np.frombuffer(content, _BINARY_TYPES[section[2].lower()], value_count, section.end())
        else:
            values = np.array(content[section.end() :].split(None, value_count)[:value_count], np.float64)
        coordinates = values.reshape(value_count // 3, 3)
    except (ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"The {description} are a VTK file with fewer than its {value_count // 3} floating-point points. "
            "Save it again."
        ) from error
    return build_point_list(coordinates, description, is_ras=b"SPACE=RAS" in header)
