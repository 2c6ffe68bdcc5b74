"""RegSure's JSON files. Each begins with the name and the version of its format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..images.grid import Grid
from ..version import __version__
from .tables import read_text

type Record = dict[str, Any]
"""The content of a JSON file. On writing, numpy values become lists and numbers."""

RESULT_FILE = "result.json"
FORMAT_PREFIX = "regsure-"


def build_record(format_name: str, version: int, **fields: Any) -> Record:
    """Build a record with the header of the format ``regsure-{format_name}``."""
    header = {"format": FORMAT_PREFIX + format_name, "format_version": version, "regsure_version": __version__}
    return header | fields


def get_format_name(record: object) -> str | None:
    """Return the format's name without its prefix, or ``None`` if ``record`` is not one of RegSure's."""
    name = record.get("format") if isinstance(record, dict) else None
    return name.removeprefix(FORMAT_PREFIX) if isinstance(name, str) and name.startswith(FORMAT_PREFIX) else None


def read_json(path: Path, input_name: str) -> Any:
    """Parse a JSON file. ``input_name`` names it in error messages."""
    try:
        return json.loads(read_text(path, input_name))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The {input_name} ({path}) is damaged or not JSON. Create it again.") from error


def validate_header(record: Any, description: str, format_name: str, latest_version: int) -> None:
    """Raise `InputError` if ``record`` has another format, or a version above ``latest_version``."""
    if get_format_name(record) != format_name:
        raise InputError(f"The {description} is not a RegSure {format_name} file. Check the path.")
    if record.get("format_version") not in range(1, latest_version + 1):
        raise InputError(
            f"The {description} has format version {record.get('format_version')}, and this release reads up to "
            f"{latest_version}. Update RegSure."
        )


def read_record(path: Path, input_name: str, format_name: str, latest_version: int) -> Record:
    """Read a file that was written from `build_record`, and validate its header."""
    record: Record = read_json(path, input_name)
    validate_header(record, f"{input_name} ({path})", format_name, latest_version)
    return record


def encode_record(record: Mapping[str, Any]) -> bytes:
    """Encode a record as strict JSON."""
    return json.dumps(record, indent=1, allow_nan=False, default=lambda value: value.tolist()).encode() + b"\n"


def encode_grid(grid: Grid) -> Record:
    """Convert a grid to its stored form."""
    return {"shape": grid.shape, "to_physical": grid.to_physical}


def decode_grid(record: Mapping[str, Any]) -> Grid:
    """Reverse `encode_grid`."""
    return Grid(tuple(int(length) for length in record["shape"]), np.array(record["to_physical"], float))
