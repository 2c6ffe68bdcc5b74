"""Writes one output file, and raises ``OSError`` unless all of it reached the disk."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.table import Table
from ..images.segment_metadata import is_segment_key
from .compression import compress_file
from .records import encode_record

type FileContent = sitk.Image | sitk.Transform | Table | Mapping[str, Any] | str | bytes | Path
"""A mapping is written as named arrays to ``.npz`` and otherwise as JSON. A path is copied."""

PROBE_SIZE_BYTES = 1 << 16  # At least one block of any common file system.
HDF5_OVERHEAD_BYTES = 1 << 16  # Upper bound on the headers of one transform. ITK 5.4 writes about 10 kB.


def write_file(path: Path, content: FileContent) -> None:
    """Write ``content`` in the format that its type and the suffix of ``path`` select."""
    match content:
        case sitk.Image() if path.suffix == ".gz":
            uncompressed_path = path.with_suffix("")
            _write_with_itk(uncompressed_path, content)
            compress_file(uncompressed_path, path)
            uncompressed_path.unlink()
        case sitk.Image() | sitk.Transform():
            _write_with_itk(path, content)
        case Table():
            path.write_bytes(content.to_csv().encode())
        case Mapping() if path.suffix == ".npz":
            np.savez_compressed(path, **content)
        case Mapping():
            path.write_bytes(encode_record(content))
        case Path():
            shutil.copyfile(content, path)
        case str():
            path.write_bytes(content.encode(errors="replace"))
        case _:
            path.write_bytes(content)


def _write_with_itk(path: Path, content: sitk.Image | sitk.Transform) -> None:
    """Write with ITK, whose writers either ignore a failed write or, for HDF5, crash the process on one."""
    try:
        if isinstance(content, sitk.Transform):
            if path.suffix == ".h5":
                _check_file_can_grow(path, _estimate_hdf5_size(content))
                path.unlink()
            sitk.WriteTransform(content, str(path))
        else:
            sitk.WriteImage(_strip_metadata(content), str(path), useCompression=path.suffix == ".nrrd")
    except RuntimeError as error:
        _check_file_can_grow(path, PROBE_SIZE_BYTES)  # Reports the operating system's reason, if there is one.
        raise OSError(f"ITK failed to write {path.name}") from error
    # A file that was cut short by a full disk, a quota or a file size limit cannot grow any further.
    _check_file_can_grow(path, PROBE_SIZE_BYTES)


def _check_file_can_grow(path: Path, byte_count: int) -> None:
    """Append ``byte_count`` bytes to ``path`` and remove them again. Raise ``OSError`` if they do not fit."""
    block = bytes(PROBE_SIZE_BYTES)
    with path.open("ab") as stream:
        original_size = stream.tell()
        for _ in range(0, byte_count, PROBE_SIZE_BYTES):
            stream.write(block)
        stream.truncate(original_size)


def _estimate_hdf5_size(transform: sitk.Transform) -> int:
    """Return an upper bound in bytes on the HDF5 file of ``transform``, which stores each parameter as float64."""
    transform = transform.Downcast()
    if isinstance(transform, sitk.CompositeTransform):
        steps = map(transform.GetNthTransform, range(transform.GetNumberOfTransforms()))
        return HDF5_OVERHEAD_BYTES + sum(map(_estimate_hdf5_size, steps))
    return HDF5_OVERHEAD_BYTES + int(8.01 * transform.GetNumberOfParameters())  # Deflate can expand by under 0.1%.


def _strip_metadata(image: sitk.Image) -> sitk.Image:
    """Remove header text, which can name a patient. A segmentation keeps the description of its segments."""
    private_keys = [key for key in image.GetMetaDataKeys() if not is_segment_key(key)]
    if not private_keys:
        return image
    image = sitk.Image(image)
    for key in private_keys:
        image.EraseMetaData(key)
    return image
