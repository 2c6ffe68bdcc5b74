"""File suffixes, and the names of inputs in results.

A directory name can identify a patient, so a name never includes more than the last component of a path.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from ..core.errors import InputError
from .paths import PathLike, split_selectors

# One suffix for each image: that of the header, for a format with two files. A longer suffix precedes its own ending.
VOLUME_SUFFIXES = (
    *(".seg.nrrd", ".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".hdr.gz"),
    *(".mnc", ".mnc.gz", ".mgz", ".mgh", ".head", ".par", ".gipl", ".gipl.gz", ".vtk", ".mrc"),
)
PICTURE_SUFFIXES = (".png", ".bmp", ".jpg", ".jpeg")
IMAGE_SUFFIXES = (*VOLUME_SUFFIXES, *PICTURE_SUFFIXES, ".tif", ".tiff", ".lsm", ".jp2")
MAX_STEM_LENGTH = 48  # Characters. Leaves room for the output directory within the 260 of a Windows path.


def get_file_stem(source: PathLike) -> str:
    """Return the last component of a path without its image suffix, followed by any selectors."""
    path, selectors = split_selectors(source)
    suffix = next((suffix for suffix in VOLUME_SUFFIXES if path.name.lower().endswith(suffix)), path.suffix)
    stem = path.name[: len(path.name) - len(suffix)] + "".join(f"#{key}={value}" for key, value in selectors.items())
    return stem.encode(errors="replace").decode()


def build_display_names(sources: Sequence[object], names: Sequence[str] | None) -> list[str]:
    """Return a distinct name for each source: its entry in ``names``, or its file stem, or its position from 1."""
    if names is None:
        names = [
            get_file_stem(source) if isinstance(source, str | os.PathLike) else f"#{position}"
            for position, source in enumerate(sources, 1)
        ]
    if len(names) != len(sources):
        raise InputError(f"There are {len(names)} names for {len(sources)} inputs. Give one name for each.")
    names = [str(name) for name in names]
    name_counts = Counter(names)
    return [name if name_counts[name] == 1 else f"{name} #{position}" for position, name in enumerate(names, 1)]


def build_file_stems(names: Sequence[object]) -> list[str]:
    """Return a safe file stem for each name. A position prefix makes the stems distinct and keeps their order."""
    digit_count = len(str(len(names)))
    safe_names = (re.sub(r"[^\w-]+", "-", str(name))[:MAX_STEM_LENGTH].strip("-") for name in names)
    return [f"{position:0{digit_count}d}_{name}".rstrip("_") for position, name in enumerate(safe_names, 1)]
