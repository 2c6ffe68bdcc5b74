"""NIfTI-1 and Analyze 7.5 images.

The geometry always comes from ``nifti_header``. ITK decompresses faster than Python's zlib, so it reads the voxels
when it returns them unchanged. It replaces NaN with 0, pads a truncated file with zeros and refuses sheared axes, so
those files are read with numpy. ``Testing/benchmarks/image_reading.py`` times both paths.
"""

from __future__ import annotations

import gzip
import logging
import math
import os
import zlib
from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk

from ...images.grid import RAS_TO_LPS, Grid
from ..limits import check_voxel_count
from ..paths import InputPath
from ..stored_image import StoredImage, get_axis_times, set_spatial_geometry, validate_affine
from .itk import read_itk_header, read_itk_voxels
from .nifti_header import NiftiHeader, find_pair_file, is_compressed, open_decompressed

logger = logging.getLogger(__name__)

MAX_FORM_DIFFERENCE_VOXELS = 0.1  # Float32 quaternions move a corner voxel by less, except very near a half turn.
_MAX_DEFLATE_RATIO = 1032  # The theoretical limit of the deflate algorithm.
_READ_SIZE = 1 << 20  # Bytes per call. Bounds the temporary buffer of the gzip reader.
_VECTOR_INTENT_CODES = range(1004, 1011)  # From NIFTI_INTENT_GENMATRIX to NIFTI_INTENT_QUATERNION.


def read_nifti(source: InputPath, header: NiftiHeader) -> StoredImage:
    """Read the image that ``header`` describes. Trailing axes of length 1 beyond the third are dropped."""
    to_lps = _resolve_geometry(source, header)
    size = list(header.shape)
    while len(size) > 3 and size[-1] == 1:
        size.pop()
    source.check_frame_count(size[-1] if len(size) > 2 else 1)
    is_scalar = header.scalar_type is not None and (header.is_analyze or not _has_vector_intent(header))
    if not is_scalar:
        if not _has_expected_length(header):
            for _ in _read_blocks(source, header, 1):  # Raises if the file is truncated, which ITK would not.
                pass
        image = read_itk_voxels(source, read_itk_header(source))
    elif _is_exact_in_itk(header, to_lps):
        image = read_itk_voxels(source, read_itk_header(source))
    elif 2 <= len(size) <= 5:
        (voxels,) = _read_values(source, header, 1)
        image = sitk.GetImageFromArray(voxels.reshape(size[::-1]), isVector=False)
    else:
        raise source.build_error(f"has {len(size)} axes, of lengths {size}. Give an image with 2 to 5 axes.")
    if image.GetDimension() == 4:
        start_time, interval = header.time_axis
        image.SetOrigin((0, 0, 0, start_time))
        image.SetSpacing((1, 1, 1, interval))
    set_spatial_geometry(image, to_lps)
    return StoredImage(image, get_axis_times(image), is_volume=len(header.shape) > 3)


def read_nifti_channels(source: InputPath, header: NiftiHeader) -> tuple[Grid, Iterator[np.ndarray]] | None:
    """Return the 3D grid and an iterator that reads one frame or component at a time, to bound memory.

    Returns ``None`` for a file that must be read whole: one with a single channel, sheared axes or non-scalar voxels.
    """
    channel_count = math.prod(header.shape[3:])
    if channel_count < 2 or header.scalar_type is None or not _is_orthogonal(header.to_ras):
        return None
    grid = Grid(header.shape[2::-1], _resolve_geometry(source, header)[:, [2, 1, 0, 3]])
    return grid, (values.reshape(grid.shape) for values in _read_values(source, header, channel_count))


def read_nifti_values(source: InputPath, header: NiftiHeader) -> np.ndarray:
    """Read scalar voxels as a flat array in file order, whatever the intent code says about them."""
    _validate_data_size(source, header)
    (values,) = _read_values(source, header, 1)
    return values


def _validate_data_size(source: InputPath, header: NiftiHeader) -> None:
    """Raise ``InputError`` unless the voxel file exists and is large enough for what the header describes."""
    check_voxel_count(math.prod(max(length, 0) for length in header.shape), f"{source.name} ({source.path})")
    if not header.data_path.is_file():
        raise source.build_error(
            f"is a NIfTI or Analyze header without its voxel file, {header.data_path.name}. Copy the two together."
        )
    capacity = header.data_path.stat().st_size * (_MAX_DEFLATE_RATIO if is_compressed(header.data_path) else 1)
    has_valid_bit_count = header.scalar_type is None or header.fields["bitpix"] == 8 * header.scalar_type.itemsize
    if header.data_offset + header.data_size > capacity or not has_valid_bit_count:
        raise source.build_truncation_error()


def _resolve_geometry(source: InputPath, header: NiftiHeader) -> np.ndarray:
    """Validate the header and return the 4×4 matrix from ``(i, j, k)`` to LPS mm."""
    _validate_data_size(source, header)
    to_ras = _read_spm_matrix(source, header) if header.is_analyze else header.to_ras
    validate_affine(to_ras, f"{source.name} ({source.path})")
    if header.sform is not None and header.qform is not None:
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array((*header.shape, 1, 1)[:3])[:, None] - 1)
        difference = (header.sform - header.qform)[:3] @ np.vstack([corners, np.ones(8)])
        distance = np.linalg.norm(difference, axis=0).max()
        if distance > MAX_FORM_DIFFERENCE_VOXELS * np.linalg.norm(to_ras[:3, :3], axis=0).min():
            logger.warning(
                "The sform and qform of the %s differ by up to %.3g mm. RegSure used the sform, as nibabel does; ITK, "
                "ANTs and Slicer may use the qform.",
                source.name,
                distance,
            )
    return RAS_TO_LPS @ to_ras


def _read_spm_matrix(source: InputPath, header: NiftiHeader) -> np.ndarray:
    """Return an Analyze image's matrix to RAS mm, from SPM's ``.mat`` file if there is one."""
    logger.warning(
        "The %s is in Analyze format, which has no standard orientation. RegSure used SPM's, as nibabel does; ITK, "
        "ANTs and Slicer use another. Convert it to NIfTI to use the result in those.",
        source.name,
    )
    matrix_path = find_pair_file(source.path, ".mat")
    if matrix_path == source.path or not matrix_path.is_file():
        return header.to_ras
    from scipy.io import loadmat, matlab

    try:
        variables = loadmat(matrix_path)
        # ``mat`` includes the left-right flip of Analyze's axes, and the older ``M`` does not.
        matrix = variables["mat"] if "mat" in variables else np.diag([-1, 1, 1, 1]) @ variables["M"]
        matrix = np.array(matrix, float).reshape(4, 4, -1)[..., 0]
    except (KeyError, ValueError, matlab.MatReadError) as error:
        raise source.build_error(f"has a file {matrix_path.name} that holds no SPM matrix. Move that file.") from error
    matrix[:, 3] += matrix[:, :3].sum(axis=1)  # MATLAB's indices start at 1.
    return matrix


def _has_vector_intent(header: NiftiHeader) -> bool:
    return int(header.fields["intent_code"]) in _VECTOR_INTENT_CODES


def _is_orthogonal(matrix: np.ndarray) -> bool:
    directions = matrix[:3, :3] / np.linalg.norm(matrix[:3, :3], axis=0)
    return np.allclose(directions.T @ directions, np.eye(3), atol=1e-5)


def _is_exact_in_itk(header: NiftiHeader, to_lps: np.ndarray) -> bool:
    """Return whether the file is a complete NIfTI volume of unscaled integers on orthogonal axes."""
    is_integer = header.scalar_type is not None and header.scalar_type.kind in "iu" and header.rescale == (1, 0)
    is_volume = len(header.shape) in (3, 4) and not header.is_analyze
    return is_integer and is_volume and _is_orthogonal(to_lps) and _has_expected_length(header)


def _has_expected_length(header: NiftiHeader) -> bool:
    """Compare the uncompressed file size with the header. A complete gzip file ends with that size, modulo 2³²."""
    expected_size = header.data_offset + header.data_size
    if not is_compressed(header.data_path):
        return header.data_path.stat().st_size == expected_size
    with header.data_path.open("rb") as stream:
        stream.seek(-4, os.SEEK_END)
        return int.from_bytes(stream.read(), "little") == expected_size % 2**32


def _read_values(source: InputPath, header: NiftiHeader, block_count: int) -> Iterator[np.ndarray]:
    """Yield the rescaled scalar voxels as ``block_count`` flat arrays in native byte order."""
    stored_type = header.scalar_type
    assert stored_type is not None
    slope, intercept = header.rescale
    for block in _read_blocks(source, header, block_count):
        values = block.view(stored_type).astype(stored_type.newbyteorder("="), copy=False)
        if (slope, intercept) != (1, 0):
            values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
            values *= slope
            values += intercept
        yield values


def _read_blocks(source: InputPath, header: NiftiHeader, block_count: int) -> Iterator[np.ndarray]:
    """Yield the voxel bytes as ``block_count`` equal uint8 arrays. Raise ``InputError`` if the file is incomplete."""
    try:
        with open_decompressed(header.data_path) as stream:
            stream.seek(header.data_offset)
            for _ in range(block_count):
                block = np.empty(header.data_size // block_count, np.uint8)
                for start in range(0, block.size, _READ_SIZE):
                    chunk = block[start : start + _READ_SIZE]
                    if stream.readinto(chunk.data) < chunk.size:
                        raise source.build_truncation_error()
                yield block
            stream.read(1)  # At the end of the stream, gzip verifies its checksum.
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise source.build_truncation_error() from error
