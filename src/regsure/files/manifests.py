"""Lists of images and of pairs: a directory of images, or a manifest, which is a table of paths."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .dicom.detection import is_dicom_file
from .names import IMAGE_SUFFIXES
from .paths import InputPath, validate_input_path
from .records import RESULT_FILE
from .tables import read_text, split_rows

logger = logging.getLogger(__name__)

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
NAME_COLUMN_ALIASES = ("name", "id", "subject", "subject id", "case", "case id")
_IMAGE_COLUMN_ALIASES = {
    "image": ("image", "", "scan", "volume"),  # The empty alias matches the headings "file" and "path".
    "labels": ("label", "label map", "labelmap", "segmentation", "seg"),
    "mask": ("mask",),
    "name": NAME_COLUMN_ALIASES,
}
# Files that lie beside images and are not images: notes, sidecars, transforms, and the data files of two-file formats.
_COMPANION_SUFFIXES = (
    *(*MANIFEST_SUFFIXES, ".json", ".md", ".xml", ".html", ".pdf", ".log", ".ctbl", ".bval", ".bvec"),
    *(".tfm", ".mat", ".raw", ".raw.gz", ".zraw", ".img", ".img.gz", ".brik", ".brik.gz", ".rec"),
)
_COMPANION_DIRECTORY_NAMES = ("labels", "masks")


@dataclass(frozen=True)
class ManifestRow:
    """One row of a manifest: its name, if it has one, and its paths by column."""

    name: str | None
    files: dict[str, Path]


def is_manifest(source: object) -> bool:
    """Return whether ``source`` is a path with the suffix of a manifest."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in MANIFEST_SUFFIXES


def find_images(directory: Path) -> list[Path]:
    """List the members of a group directory, with the numbers in their names in numerical order.

    A member is an image file, a DICOM file that is a whole series, or a subdirectory with DICOM files. If there are no
    such files, every subdirectory is a member. An entry that could be an image is never left out silently.

    Raises
    ------
    InputError
        If a subdirectory beside the members holds other image files, or loose DICOM files are slices of one series.
    """
    validate_input_path(directory, "group directory")
    source = InputPath(directory, "group directory")
    with source.translate_os_errors():
        entries = sorted((path for path in directory.iterdir() if path.name[0] != "."), key=_get_natural_sort_key)
        subdirectories = [path for path in entries if path.is_dir() and not (path / RESULT_FILE).exists()]
        files = [path for path in entries if not path.is_dir()]
        members = {path for path in files if _has_image_suffix(path)}
        members |= _find_dicom_members([path for path in files if path not in members and path.is_file()], source)
        if not members:
            members = set(subdirectories)
        for path in subdirectories:
            if path in members or path.name.lower() in _COMPANION_DIRECTORY_NAMES:
                continue
            if any(map(is_dicom_file, _walk_files(path))):
                members.add(path)
            elif any(map(_has_image_suffix, _walk_files(path))):
                raise source.build_error(
                    f"has image files both at its top level and in the subdirectory {path.name}, so its members are "
                    "ambiguous. Move those files or the subdirectory, or list the members in a CSV file."
                )
    unknown_names = [
        path.name for path in files if path not in members and not path.name.lower().endswith(_COMPANION_SUFFIXES)
    ]
    if unknown_names:
        logger.warning("Not recognised as images, and left out of %s: %s", directory, ", ".join(unknown_names))
    return [path for path in entries if path in members]


def read_image_manifest(path: Path, name: str = "image list") -> list[ManifestRow]:
    """Read rows with an ``image`` and optional ``labels``, ``mask`` and ``name``. One column needs no header."""
    return read_manifest(path, name, _IMAGE_COLUMN_ALIASES, ["image"])


def read_manifest(
    path: Path, name: str, column_aliases: Mapping[str, Sequence[str]], required_columns: Sequence[str]
) -> list[ManifestRow]:
    """Read a table of paths, which are relative to the table's own directory.

    Parameters
    ----------
    path : Path
    name : str
        What error messages call the manifest.
    column_aliases : mapping of str to sequence of str
        The headings that each column may have, in lower case. Every column but ``name`` holds paths.
    required_columns : sequence of str
        The columns that every row must fill. A table without a header has just these, in this order.
    """
    source = InputPath(path, name)
    rows = split_rows(read_text(path, name), f"{name} ({path})")
    header_line = ",".join(required_columns)
    for row_index, (_, cells) in enumerate(rows):
        column_indices = _match_headings(cells, column_aliases, source)
        if set(required_columns) <= set(column_indices):
            rows = [row for row in rows[row_index + 1 :] if row[1] != cells]  # Concatenated tables repeat the header.
            break
    else:
        filled_indices = sorted({index for _, cells in rows for index, cell in enumerate(cells) if cell})
        has_partial_header = rows and _match_headings(rows[0][1], column_aliases, source).keys() - {"image"}
        if rows and (len(filled_indices) != len(required_columns) or has_partial_header):
            optional_columns = [column for column in column_aliases if column not in required_columns]
            raise source.build_error(
                f"has {len(filled_indices)} column(s), and no header that names {' and '.join(required_columns)}. "
                f"Begin it with the line {header_line}. Further columns may be: {', '.join(optional_columns)}."
            )
        column_indices = dict(zip(required_columns, filled_indices, strict=False))
    if not rows:
        raise source.build_error(f"lists nothing. Give a row for each entry, under the line {header_line}.")

    manifest_rows = []
    for line_number, cells in rows:
        values = {column: cells[index] for column, index in column_indices.items() if any(cells[index : index + 1])}
        if empty_columns := [column for column in required_columns if column not in values]:
            raise source.build_error(
                f"has no {empty_columns[0]} on line {line_number}. Fill it in, or remove the line."
            )
        row_name = values.pop("name", None)
        files = {column: path.parent / os.path.expanduser(cell.replace("\\", "/")) for column, cell in values.items()}
        manifest_rows.append(ManifestRow(row_name, files))
    return manifest_rows


def _match_headings(
    cells: Sequence[str], column_aliases: Mapping[str, Sequence[str]], source: InputPath
) -> dict[str, int]:
    """Return the index of each column that ``cells`` name. Case, punctuation, plurals and "path" are ignored."""
    column_indices: dict[str, int] = {}
    for index, cell in enumerate(cells):
        words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).casefold()))
        if not words or "." in cell:  # A cell with a dot is a file name, such as "image.nii".
            continue
        heading = re.sub(r" ?\b(file ?(name|path)?|path)s?$", "", words).removesuffix("s")
        for column, aliases in column_aliases.items():
            if heading not in (alias.removesuffix("s") for alias in aliases):
                continue
            if column in column_indices:
                raise source.build_error(
                    f"has two columns for the {column}: {cells[column_indices[column]]!r} and {cell!r}. Rename one."
                )
            column_indices[column] = index
    return column_indices


def _find_dicom_members(files: Sequence[Path], source: InputPath) -> set[Path]:
    """Return the DICOM images and label objects among ``files``. Each must be the only file of its series."""
    dicom_paths = [path for path in files if is_dicom_file(path)]
    if not dicom_paths:
        return set()
    from .dicom.instances import LABEL_CLASSES, read_instance  # Deferred: pydicom takes about 0.1 s to import.

    paths_by_series: dict[str, Path] = {}
    for instance in map(read_instance, dicom_paths):
        is_label_object = instance.sop_class in LABEL_CLASSES
        if not (instance.frames or instance.problem or is_label_object):
            continue
        key = (instance.sop_uid if is_label_object else instance.series_uid) or str(instance.path)
        if (other_path := paths_by_series.setdefault(key, instance.path)) != instance.path:
            raise source.build_error(
                f"holds loose files of one DICOM series, such as {other_path.name} and {instance.path.name}. A group "
                "needs two or more images: put each series in a subdirectory of its own."
            )
    return set(paths_by_series.values())


def _has_image_suffix(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def _walk_files(directory: Path) -> Iterator[Path]:
    return (path for path in directory.rglob("[!.]*") if path.is_file())


def _get_natural_sort_key(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
