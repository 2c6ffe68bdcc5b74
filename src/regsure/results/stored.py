"""Read access to the files of a saved result."""

from __future__ import annotations

import csv
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..files.image_files import read_raw_image
from ..files.records import RESULT_FILE, Record, read_json
from ..files.result_directory import is_file_inside
from ..files.transforms.reading import read_transform


@dataclass(frozen=True, eq=False)
class StoredResult:
    """A saved result's record, and its other files, which are read on demand. It is picklable.

    Attributes
    ----------
    record_path : Path
        The absolute path of ``result.json``.
    record : dict
        Its content.
    """

    record_path: Path
    record: Record = field(repr=False)
    file_signature: tuple[int, int] = field(repr=False)

    @classmethod
    def from_path(cls, record_path: Path) -> StoredResult:
        """Read the record at ``record_path``."""
        record = read_json(record_path, "result")
        return cls(record_path.absolute(), record, _read_file_signature(record_path))

    @property
    def file_names(self) -> list[str]:
        """The relative paths of the result's files, without ``result.json``."""
        return [name for name in self.record.get("files", ()) if name != RESULT_FILE]

    def get_path(self, file_name: str) -> Path:
        """Return the path of one of the result's files, unless the result was replaced since it was loaded."""
        directory = self.record_path.parent
        if not self.record_path.exists() or _read_file_signature(self.record_path) != self.file_signature:
            raise InputError(f"The result in {directory} was moved or replaced after it was loaded. Load it again.")
        if not is_file_inside(directory, file_name):
            raise InputError(
                f"The result in {directory} has no file {file_name}: it was deleted, or saved with transform_only. "
                "Run the job again."
            )
        return directory / file_name

    def read_image(self, file_name: str) -> sitk.Image:
        """Read an image file as it is stored."""
        return read_raw_image(self.get_path(file_name), "result's image")

    def read_transform(self, file_name: str) -> sitk.Transform:
        """Read a transform file."""
        return read_transform(self.get_path(file_name), name="result's transform")

    def read_table(self, file_name: str) -> list[dict[str, str]]:
        """Read the rows of a CSV file, each as text by column name."""
        with self.get_path(file_name).open(encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream))

    def read_arrays(self, file_name: str) -> dict[str, np.ndarray]:
        """Read the named arrays of an ``.npz`` file."""
        path = self.get_path(file_name)
        try:
            with path.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
                return dict(arrays)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"The result's file {path} is damaged. Run the job again.") from error


def _read_file_signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
