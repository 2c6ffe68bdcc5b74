"""Recognise DICOM files without importing pydicom."""

from __future__ import annotations

import os
from pathlib import Path

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_PREAMBLE_SIZE = 128  # Bytes before the prefix "DICM" (PS3.10, 7.1).
_BARE_DATASET_STARTS = (b"\x02\x00", b"\x08\x00")  # Little-endian groups 0002 and 0008.


def is_dicom_file(path: Path) -> bool:
    """Return whether the file has the DICOM prefix, or starts like a dataset that was stored without one."""
    with path.open("rb") as stream:
        content = stream.read(_PREAMBLE_SIZE + 4)
    if content[_PREAMBLE_SIZE:] == b"DICM":
        return True
    # Two bytes are weak evidence, so a suffix of letters must also agree. A file named by its UID ends in digits.
    has_other_suffix = path.suffix[1:].isalpha() and path.suffix.lower() not in DICOM_SUFFIXES
    return content.startswith(_BARE_DATASET_STARTS) and not has_other_suffix


def is_readable_dicom_file(path: Path) -> bool:
    """As ``is_dicom_file``, for any path. One that is missing, unreadable or not a regular file gives ``False``."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and is_dicom_file(path)


def is_empty_numbered_file(path: Path) -> bool:
    """Return whether a file is named like a slice, such as ``IM0012``, and ends within the preamble.

    An interrupted copy leaves such files. Exports also hold empty markers, such as ``LOCKFILE``, without a number.
    """
    is_numbered = path.name[-1].isdigit() and path.is_file()
    return is_numbered and path.stat().st_size < _PREAMBLE_SIZE + 4 and not path.read_bytes().strip(b"\0DIC")


def is_dicom_source(path: Path) -> bool:
    """Return whether an image path is to be read as DICOM: a directory, or a file with a DICOM suffix or prefix."""
    return path.is_dir() or path.suffix.lower() in DICOM_SUFFIXES or (path.is_file() and is_dicom_file(path))
