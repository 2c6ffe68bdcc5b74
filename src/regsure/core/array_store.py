"""Arrays in one append-only file: temporary storage that bounds memory, and checkpoints that survive a killed process.

The file starts with a header line. Each entry is then a fixed-size prefix, a JSON description and the arrays' bytes.
"""

from __future__ import annotations

import contextlib
import json
import math
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError

NamedArrays = dict[str, np.ndarray]

# Bytes that `ArrayStore.put` keeps in memory. With it, the assessment_memory benchmark peaks near 1 GB.
MEMORY_BUDGET_BYTES = 600_000_000
_MAGIC = b"regsure-checkpoint"
_FORMAT_VERSION = 1
_ENTRY_PREFIX = struct.Struct("<IQI")  # Size of the description, size of the arrays, CRC-32 of both.


class ArrayStore:
    """A mapping from keys to named arrays, held in a file. It is thread-safe, picklable and a context manager.

    Parameters
    ----------
    path : Path, optional
        The checkpoint file. By default the file is anonymous, so that not even a killed process leaves it behind.
    fingerprint : str
        Identifies the job. The entries of an existing checkpoint are kept only if its fingerprint is equal.
    """

    def __init__(self, path: Path | None = None, fingerprint: str = "") -> None:
        self._description = "temporary directory" if path is None else f"checkpoint ({path})"
        self._index: dict[str, tuple[int, bytes]] = {}  # File offset, and the entry's prefix and description.
        self._lock = threading.RLock()
        self._free_memory_bytes = MEMORY_BUDGET_BYTES
        with self._report_write_errors():
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._file: IO[bytes] = tempfile.TemporaryFile() if path is None else path.open("a+b")  # noqa: SIM115
            self.close = weakref.finalize(self, _close_file, self._file)
            self._load_index(b"%s %d %s\n" % (_MAGIC, _FORMAT_VERSION, fingerprint.encode()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), None, None, ((key, self[key]) for key in self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def __getitem__(self, key: str) -> NamedArrays:
        return self.read(key, "")

    def __setitem__(self, key: str, entry: Mapping[str, ArrayLike]) -> None:
        arrays = {name: np.asarray(value, order="C") for name, value in entry.items()}
        layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
        description = json.dumps([key, layout]).encode()
        buffers = [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
        checksum = zlib.crc32(description)
        for buffer in buffers:
            checksum = zlib.crc32(buffer, checksum)
        header = _ENTRY_PREFIX.pack(len(description), sum(map(len, buffers)), checksum) + description
        with self._lock, self._report_write_errors():
            offset = self._file.seek(0, 2)
            self._file.writelines([header, *buffers])
            self._file.flush()
            self._index[key] = offset, header

    def read(self, key: str, *name_prefixes: str) -> NamedArrays:
        """Read those arrays of the entry ``key`` whose names begin with one of ``name_prefixes``."""
        header = self._index[key][1]
        arrays, byte_offset = {}, 0
        for name, dtype, shape in json.loads(header[_ENTRY_PREFIX.size :])[1]:
            if name.startswith(name_prefixes):
                arrays[name] = self.read_into(np.empty(shape, dtype), key, byte_offset)
            byte_offset += math.prod(shape) * np.dtype(dtype).itemsize
        return arrays

    def read_into(self, out: np.ndarray, key: str, byte_offset: int) -> np.ndarray:
        """Fill the contiguous array ``out`` from the data of entry ``key``, starting at ``byte_offset``."""
        offset, header = self._index[key]
        with self._lock:
            self._file.seek(offset)
            if self._file.read(len(header)) != header:
                raise InputError(f"The {self._description} was changed by another run. Give each run its own output.")
            self._file.seek(byte_offset, 1)
            self._file.readinto(out.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return out

    def put(self, array: np.ndarray) -> np.ndarray | DiskArray:
        """Return the 1D ``array`` itself while ``MEMORY_BUDGET_BYTES`` lasts, and after that a ``DiskArray`` of it."""
        with self._lock:
            if array.nbytes <= self._free_memory_bytes:
                self._free_memory_bytes -= array.nbytes
                return array
            key = f"array {len(self._index)}"
            self[key] = {"values": array}
        return DiskArray(self, key, array.size, array.dtype)

    def _load_index(self, file_header: bytes) -> None:
        """Index the complete entries, and truncate the file after the last one whose checksum is right."""
        file_size = self._file.seek(0, 2)
        self._file.seek(0)
        stored_header = self._file.read(len(file_header))
        if not _MAGIC.startswith(stored_header[: len(_MAGIC)]):
            raise InputError(f"The {self._description} is some other file. Choose another path, or remove the file.")
        end = len(file_header) if stored_header == file_header else 0
        while end and len(prefix := self._file.read(_ENTRY_PREFIX.size)) == _ENTRY_PREFIX.size:
            description_size, data_size, checksum = _ENTRY_PREFIX.unpack(prefix)
            if not description_size or end + len(prefix) + description_size + data_size > file_size:
                break
            description = self._file.read(description_size)
            if zlib.crc32(self._file.read(data_size), zlib.crc32(description)) != checksum:
                break
            self._index[json.loads(description)[0]] = end, prefix + description
            end = self._file.tell()
        self._file.truncate(end)
        self._file.seek(end)
        if not end:
            self._file.write(file_header)
        self._file.flush()

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The {self._description} cannot be written: {error.strerror}. Free space there, and run again."
            ) from error


@dataclass(frozen=True)
class DiskArray:
    """A 1D array in an ``ArrayStore``. Slicing it reads only that slice."""

    store: ArrayStore
    key: str
    size: int
    dtype: np.dtype

    def __getitem__(self, index: slice) -> np.ndarray:
        start, stop, _ = index.indices(self.size)
        return self.store.read_into(np.empty(stop - start, self.dtype), self.key, start * self.dtype.itemsize)


def _close_file(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # A full disk, which the failed write has already reported.
        file.close()
