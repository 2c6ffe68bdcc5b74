"""A bare matrix in a text file, as FSL, greedy and NiftyReg write it. Their conventions differ."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ...transforms.matrices import build_linear_transform
from .fsl import convert_fsl_matrix
from .transform_file import TransformFile, build_transform_from_ras

RAS_FORMATS = ("greedy", "niftyreg")
MAX_FILE_SIZE = 1 << 20  # Bytes. A larger text file is not a matrix, and is not read.
LAST_ROW_TOLERANCE = 1e-5  # Matrices that were inverted in single precision deviate by about 1e-7.
# FLIRT ends every number, the last of a row included, with two spaces. No other supported tool does.
_FLIRT_LAYOUT = re.compile(r"((\S+  ){4}\n){4}\s*")


def read_text_matrix(file: TransformFile) -> sitk.Transform:
    """Read a matrix whose convention is stated by ``file.format`` or shown by FSL's layout or file names."""
    text = file.read_text() if file.path.stat().st_size <= MAX_FILE_SIZE else ""
    rows = [line.replace(",", " ").split() for line in re.sub(r"#.*", "", text).splitlines() if line.strip()]
    if rows and all(len(row) == 12 for row in rows):
        raise file.build_error("is an AFNI matrix, which is not supported. Convert it to an ITK transform.")
    if rows and all(len(row) == 6 for row in rows):
        raise file.build_error(
            "is a table of motion parameters, as SPM, MCFLIRT and AFNI write it, which does not define the centre of "
            "rotation. Give that tool's matrices."
        )
    if len(rows) not in (3, 4) or any(len(row) != len(rows) for row in rows):
        raise file.build_error(
            "is damaged, or is not in a supported format (ITK, elastix, FSL, greedy, NiftyReg, SPM, FreeSurfer LTA, "
            "MNI, DICOM). Check the path, or convert it to an ITK transform."
        )
    matrix = np.array([file.parse_numbers(row, "its matrix") for row in rows])
    if not is_affine_matrix(matrix):
        raise file.build_error(f"is not an affine matrix: its last row is {matrix[-1].tolist()}. Check the file.")
    if file.format in RAS_FORMATS and len(matrix) == 3:
        # RAS and LPS differ by the sign of both axes of a plane, which changes only the translation.
        matrix[:2, 2] *= -1
        return build_linear_transform(matrix)
    if file.format in RAS_FORMATS:
        return build_transform_from_ras(matrix)
    has_fsl_name = re.fullmatch(r"MAT_\d+|.*\.fsl", file.path.name) is not None
    is_fsl = file.format == "fsl" or (file.format is None and (has_fsl_name or _FLIRT_LAYOUT.fullmatch(text)))
    if is_fsl and len(matrix) == 4:
        return convert_fsl_matrix(file, matrix)
    raise file.build_error(
        "is a bare matrix, which FSL, greedy and NiftyReg interpret differently. Name the tool that wrote it: "
        f"fsl:{file.path.name}, greedy:{file.path.name} or niftyreg:{file.path.name}."
    )


def could_be_fsl_matrix(path: Path) -> bool:
    """Return whether ``path`` is a ``.mat`` file without the padded rows that greedy and Convert3D write."""
    if path.suffix != ".mat" or not path.is_file():
        return False
    with path.open("rb") as stream:
        first_line = stream.readline(MAX_FILE_SIZE).rstrip(b"\r\n")
    return first_line == first_line.strip()


def is_affine_matrix(matrix: np.ndarray) -> bool:
    """Return whether a square ``matrix`` is finite and its last row is (0, ..., 0, 1)."""
    last_row_error = np.abs(matrix[-1] - np.eye(len(matrix))[-1]).max()
    return bool(np.isfinite(matrix).all() and last_row_error < LAST_ROW_TOLERANCE)
