"""Slicer's markups files (``.mrk.json``)."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.errors import InputError
from .point_list import MILLIMETRES_PER_UNIT, PointList, build_point_list

# Slicer recognises a markups file by this identifier; it is never fetched.
SCHEMA_IDENTIFIER = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
# These types are defined by their control points alone. A plane or an ROI is not, and a transform would shear it.
_POINT_DEFINED_TYPES = ("Fiducial", "Line", "Angle", "Curve", "ClosedCurve")
_RETAINED_MARKUP_KEYS = ("name", "locked", "fixedNumberOfControlPoints", "labelFormat", "controlPoints", "display")


def parse_markups(text: str, description: str) -> PointList:
    """Parse the defined control points of every markup in a file, in their order."""
    coordinates, labels = [], []
    try:
        document = json.loads(text)
        for markup in document["markups"]:
            unit = markup.get("coordinateUnits", "mm")
            scale = MILLIMETRES_PER_UNIT[unit if isinstance(unit, str) else unit[0]]
            signs = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1)}[markup.get("coordinateSystem", "LPS").upper()]
            for point in _list_defined_points(markup):
                coordinates.append([scale * sign * float(point["position"][axis]) for axis, sign in enumerate(signs)])
                labels.append(str(point.get("label", "")))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"The {description} are not a complete Slicer markups file. Save them again as .mrk.json."
        ) from error
    return replace(build_point_list(coordinates, description, labels=labels), markups=document)


def create_markups_document(points: PointList) -> dict[str, Any]:
    """Create the document of one point list. ``format_markups`` fills in the positions."""
    return {"markups": [{"type": "Fiducial", "controlPoints": [{"label": label} for label in points.labels]}]}


def format_markups(points: PointList) -> str:
    """Format ``points.markups`` with ``points.positions``. Measurements and orientations would be stale and are cut."""
    document = copy.deepcopy(points.markups) or create_markups_document(points)
    positions = iter(np.pad(points.positions, [(0, 0), (0, 3 - points.positions.shape[1])]).tolist())
    markups = []
    for markup in document["markups"]:
        for point in markup.get("controlPoints", []):
            point.pop("orientation", None)
            point.pop("position", None)
        for point in _list_defined_points(markup):
            point["position"] = next(positions)
        markup_type = markup.get("type") if markup.get("type") in _POINT_DEFINED_TYPES else "Fiducial"
        retained = {key: markup[key] for key in _RETAINED_MARKUP_KEYS if key in markup}
        markups.append({"type": markup_type, "coordinateSystem": "LPS", "coordinateUnits": "mm", **retained})
    return json.dumps({"@schema": SCHEMA_IDENTIFIER, "markups": markups}, indent=1) + "\n"


def _list_defined_points(markup: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [point for point in markup.get("controlPoints", []) if point.get("positionStatus", "defined") == "defined"]
