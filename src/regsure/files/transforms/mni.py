"""MNI transform files (``.xfm``) of the MINC tools and FreeSurfer. They map moving to fixed points in RAS."""

from __future__ import annotations

import re

import numpy as np
import SimpleITK as sitk

from .transform_file import TransformFile, build_transform_from_ras


def read_mni_transform(file: TransformFile) -> sitk.Transform:
    """Read a linear file. Several transforms in one file are applied in their order, each possibly inverted."""
    _, *fields = re.split(r"Transform_Type\s*=\s*(\w+)\s*;", re.sub(r"[%#].*", "", file.read_text()))
    if not fields:
        raise file.build_error("is an MNI transform file without a Transform_Type. Save it again.")
    moving_to_fixed = np.eye(4)
    for transform_type, text in zip(fields[::2], fields[1::2], strict=True):
        if transform_type != "Linear":
            raise file.build_error(
                f"is an MNI {transform_type}, and only Linear MNI transforms are supported. Convert it to an ITK "
                "displacement field."
            )
        match = re.search(r"Linear_Transform\s*=([^;]*);", text)
        numbers = file.parse_numbers(match[1].split() if match else [], "the MNI Linear_Transform", 12)
        matrix = np.vstack([numbers.reshape(3, 4), [0, 0, 0, 1]])
        if re.search(r"Invert_Flag\s*=\s*True", text):
            matrix = file.invert_matrix(matrix)
        moving_to_fixed = matrix @ moving_to_fixed
    return build_transform_from_ras(file.invert_matrix(moving_to_fixed))
