"""FreeSurfer's linear transform arrays (``.lta``). Each matrix maps the source (moving) to the destination (fixed)."""

from __future__ import annotations

import re

import numpy as np
import SimpleITK as sitk

from ...images.grid import build_homogeneous_matrix
from .transform_file import TransformFile, build_transform_from_ras

VOXEL_TO_VOXEL, RAS_TO_RAS = "0", "1"  # Values of the `type` field.


def read_lta(file: TransformFile) -> list[sitk.Transform]:
    """Read each transform of an LTA file."""
    header, *entries = re.split(r"(?m)^\s*1\s+4\s+4\s*$", re.sub(r"#.*", "", file.read_text()))
    lta_type = " ".join(_get_tokens(header, "type"))
    if lta_type not in (VOXEL_TO_VOXEL, RAS_TO_RAS):
        raise file.build_error(
            f"is a FreeSurfer LTA of type {lta_type or 'unknown'}, and only types 0 (voxel to voxel) and 1 (RAS to "
            "RAS) are supported. Convert it with `lta_convert --outlta`."
        )
    if not entries or _get_tokens(header, "nxforms") != [str(len(entries))]:
        raise file.build_error(f"is a truncated FreeSurfer LTA: it has {len(entries)} matrices. Save it again.")
    transforms = []
    for entry in entries:
        matrix = file.parse_numbers(entry.split()[:16], "the LTA matrix", 16).reshape(4, 4)
        if lta_type == VOXEL_TO_VOXEL:
            source_text, _, destination_text = entry.partition("dst volume info")
            ras_to_source_voxel = file.invert_matrix(_parse_voxel_matrix(file, source_text))
            matrix = _parse_voxel_matrix(file, destination_text) @ matrix @ ras_to_source_voxel
        transforms.append(build_transform_from_ras(file.invert_matrix(matrix)))
    return transforms


def _parse_voxel_matrix(file: TransformFile, text: str) -> np.ndarray:
    """Parse a volume info block as the matrix from voxel indices to RAS mm. ``cras`` is the voxel at size / 2."""
    if _get_tokens(text, "valid") != ["1"]:
        raise file.build_error("is a voxel-to-voxel FreeSurfer LTA without valid volume info. Save it as RAS to RAS.")
    size, spacing, *axes, centre = (
        file.parse_numbers(_get_tokens(text, key), key, 3)
        for key in ("volume", "voxelsize", "xras", "yras", "zras", "cras")
    )
    linear_part = np.column_stack(axes) * spacing
    return build_homogeneous_matrix(linear_part, centre - linear_part @ size / 2)


def _get_tokens(text: str, key: str) -> list[str]:
    match = re.search(rf"(?m)^\s*{key}\s*=(.*)", text)
    return match[1].split() if match else []
