"""elastix's point and index files, and the ``outputpoints.txt`` of transformix."""

from __future__ import annotations

import re

import numpy as np

from ...core.errors import InputError
from ...images.grid import Grid
from .point_list import PointList, build_point_list


def is_elastix_point_file(text: str) -> bool:
    """Return whether ``text`` starts with a point count, after an optional keyword, or is transformix output."""
    return re.match(r"\s*((point|index)\s+\d+\s|\d+[ \t]*\n|Point\s+0\s*;)", text) is not None


def parse_elastix_points(text: str, description: str, grid: Grid | None) -> PointList:
    """Parse points in LPS mm, or voxel indices of ``grid``. As in elastix, a file without a keyword holds indices."""
    output_points = re.findall(r"OutputPoint = \[([^\]]*)\]", text)
    if output_points:
        keyword, point_count, tokens = "point", len(output_points), " ".join(output_points).split()
    else:
        tokens = text.split()
        keyword = tokens.pop(0) if tokens[0] in ("point", "index") else "index"
        count_token = tokens.pop(0)
        point_count = int(count_token) if count_token.isdecimal() else 0
    row_count = sum(len(line.split()) > 1 for line in text.splitlines()[1:])
    try:
        coordinates = np.array(tokens, np.float64).reshape(point_count, -1)
    except ValueError:
        coordinates = np.empty((0, 0))
    if coordinates.shape[1] not in (2, 3) or (not output_points and row_count not in (0, 1, point_count)):
        raise InputError(
            f"The {description} are an elastix file that announces {point_count} points and holds {len(tokens)} "
            "values. Give 2 or 3 numbers for each point, and correct the count."
        )
    if keyword == "index":
        if grid is None or grid.dimension != coordinates.shape[1]:
            raise InputError(
                f"The {description} are an elastix index file, which needs the {coordinates.shape[1]}D image that its "
                "indices refer to. Give that as `fixed` or `moving`, or give physical points (first line: point)."
            )
        coordinates = grid.compute_points(coordinates.T[::-1]).T
    return build_point_list(coordinates, description)
