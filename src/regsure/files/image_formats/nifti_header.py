"""The header of NIfTI-1 and of its predecessor, Analyze 7.5.

The header is parsed here because ITK refuses a sheared sform, chooses between the sform and the qform differently
from the NIfTI tools, and ignores the origin of an Analyze file. The layout and the formulas follow ``nifti1.h``.
"""

from __future__ import annotations

import gzip
import io
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz")
HEADER_SIZE = 348  # Bytes.

# Name: (type, byte offset). ``originator`` is Analyze's field, which NIfTI reuses for the form codes.
_FIELDS = {
    "sizeof_hdr": ("i4", 0),
    "dim": ("8i2", 40),
    "intent_p1": ("f4", 56),
    "intent_p2": ("f4", 60),
    "intent_p3": ("f4", 64),
    "intent_code": ("i2", 68),
    "datatype": ("i2", 70),
    "bitpix": ("i2", 72),
    "pixdim": ("8f4", 76),
    "vox_offset": ("f4", 108),
    "scl_slope": ("f4", 112),
    "scl_inter": ("f4", 116),
    "xyzt_units": ("u1", 123),
    "toffset": ("f4", 136),
    "descrip": ("S80", 148),
    "qform_code": ("i2", 252),
    "originator": ("3i2", 253),
    "sform_code": ("i2", 254),
    "quatern": ("3f4", 256),
    "qoffset": ("3f4", 268),
    "srow": ("12f4", 280),
    "intent_name": ("S16", 328),
    "magic": ("S4", 344),
}
_SCALAR_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_MILLIMETRES_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}  # Metres and micrometres. Other codes are millimetres or unknown.
_SECONDS_BY_UNIT_CODE = {16: 1e-3, 24: 1e-6}  # Milliseconds and microseconds.


@dataclass(frozen=True, eq=False)
class NiftiHeader:
    """A parsed header.

    Attributes
    ----------
    fields : numpy.void
        The header's fields under their names in ``nifti1.h``.
    byte_order : str
        ``"<"`` or ``">"``.
    data_path : Path
        The file that holds the voxels: the ``.nii`` file itself, or the ``.img`` file of a pair.
    """

    fields: np.void
    byte_order: str
    data_path: Path

    @property
    def is_analyze(self) -> bool:
        return self.fields["magic"] not in (b"n+1", b"ni1")

    @property
    def shape(self) -> tuple[int, ...]:
        """The axis lengths in file order, ``(i, j, k, t, ...)``."""
        dim = self.fields["dim"].tolist()
        return tuple(dim[1 : dim[0] + 1])

    @property
    def scalar_type(self) -> np.dtype | None:
        """The stored type in the file's byte order, or ``None`` for colour and complex voxels."""
        type_code = _SCALAR_TYPES.get(int(self.fields["datatype"]))
        return None if type_code is None else np.dtype(self.byte_order + type_code)

    @property
    def data_offset(self) -> int:
        """The position of the first voxel in bytes. In a ``.nii`` file, voxels never start inside the header."""
        offset = int(np.nan_to_num(self.fields["vox_offset"], posinf=0, neginf=0))
        return max(offset, HEADER_SIZE + 4 if self.fields["magic"] == b"n+1" else 0)

    @property
    def data_size(self) -> int:
        """The size of the uncompressed voxels in bytes."""
        return math.prod(self.shape) * int(self.fields["bitpix"]) // 8

    @property
    def rescale(self) -> tuple[float, float]:
        """The slope and intercept from stored to real values. A slope of 0 or NaN means no scaling."""
        slope, intercept = float(self.fields["scl_slope"]), float(self.fields["scl_inter"])
        if slope == 0 or not math.isfinite(slope):
            return 1.0, 0.0
        return slope, intercept if math.isfinite(intercept) else 0.0

    @property
    def time_axis(self) -> tuple[float, float]:
        """The time of the first frame and the frame interval, in seconds."""
        scale = _SECONDS_BY_UNIT_CODE.get(int(self.fields["xyzt_units"]) & 0x38, 1.0)
        start, interval = np.nan_to_num([self.fields["toffset"], self.fields["pixdim"][4]]).tolist()
        return start * scale, abs(interval) * scale or 1.0

    @property
    def sform(self) -> np.ndarray | None:
        """The sform as a 4×4 matrix from ``(i, j, k)`` to RAS mm, or ``None`` if its code is 0."""
        if self.is_analyze or self.fields["sform_code"] <= 0:
            return None
        rows = self.fields["srow"].reshape(3, 4).astype(float)
        if len(self.shape) < 3 and not rows[:, 2].any():  # Some writers leave the unused axis of a 2D image at zero.
            rows[:, 2] = np.cross(rows[:, 0], rows[:, 1])
        return self._build_matrix(rows[:, :3], rows[:, 3])

    @property
    def qform(self) -> np.ndarray | None:
        """The qform as a 4×4 matrix from ``(i, j, k)`` to RAS mm, or ``None`` if its code is 0."""
        if self.is_analyze or self.fields["qform_code"] <= 0:
            return None
        vector = self.fields["quatern"].astype(float)
        squared_scalar = 1 - vector @ vector
        if squared_scalar < 1e-7:  # A half turn, up to float32 rounding. The threshold is that of nifti1_io.c.
            vector, squared_scalar = vector / np.linalg.norm(vector), 0.0
        cross_matrix = np.cross(np.eye(3), vector)
        rotation = np.eye(3) + 2 * math.sqrt(squared_scalar) * cross_matrix + 2 * cross_matrix @ cross_matrix
        handedness = -1 if self.fields["pixdim"][0] < 0 else 1
        return self._build_matrix(rotation * self._spacing * [1, 1, handedness], self.fields["qoffset"])

    @property
    def to_ras(self) -> np.ndarray:
        """The 4×4 matrix from ``(i, j, k)`` to RAS mm: the sform if there is one, or else the qform.

        Without either, NIfTI gets ITK's default of LPS axes at the origin. Analyze gets SPM's convention: LAS axes,
        with the origin at the ``originator`` voxel or, if that is unset, at the image centre.
        """
        for matrix in (self.sform, self.qform):
            if matrix is not None:
                return matrix
        if not self.is_analyze:
            return self._build_matrix(np.diag(self._spacing * [-1, -1, 1]), np.zeros(3))
        size, originator = np.array((*self.shape, 1, 1)[:3]), self.fields["originator"]
        has_origin = originator.any() and ((originator > -size) & (originator < 2 * size)).all()
        steps = self._spacing * [-1, 1, 1]
        return self._build_matrix(np.diag(steps), -steps * (originator - 1 if has_origin else (size - 1) / 2))

    @property
    def _spacing(self) -> np.ndarray:
        spacing = np.abs(self.fields["pixdim"][1:4].astype(float))
        return np.where(spacing > 0, spacing, 1.0)

    def _build_matrix(self, axes: np.ndarray, origin: np.ndarray) -> np.ndarray:
        unit_code = 0 if self.is_analyze else int(self.fields["xyzt_units"]) & 0x07
        rows = np.column_stack([axes, origin]) * _MILLIMETRES_BY_UNIT_CODE.get(unit_code, 1.0)
        return np.vstack([rows, [0, 0, 0, 1]])


def read_nifti_header(path: Path) -> NiftiHeader | None:
    """Read the header of a NIfTI-1 or Analyze file, or return ``None`` if ``path`` is not one."""
    content = read_header_bytes(path)
    if len(content) < HEADER_SIZE:
        return None
    for byte_order in ("<", ">"):
        fields = np.frombuffer(content, build_header_layout(byte_order), count=1)[0]
        if fields["sizeof_hdr"] == HEADER_SIZE and 1 <= fields["dim"][0] <= 7:
            return NiftiHeader(fields, byte_order, find_pair_file(path, ".img"))
    return None


def build_header_layout(byte_order: str) -> np.dtype:
    """Build the record type of a header with ``byte_order`` ``"<"`` or ``">"``."""
    formats = [byte_order + type_code for type_code, _ in _FIELDS.values()]
    return np.dtype({"names": list(_FIELDS), "formats": formats, "offsets": [offset for _, offset in _FIELDS.values()]})


def read_header_bytes(path: Path) -> bytes:
    """Read the first ``HEADER_SIZE`` bytes of the header of a file with a NIfTI suffix. Other paths give ``b""``."""
    header_path = find_pair_file(path, ".hdr")
    if not path.name.lower().endswith(NIFTI_SUFFIXES) or not header_path.is_file():
        return b""
    try:
        with open_decompressed(header_path) as stream:
            return stream.read(HEADER_SIZE)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        return b""


def is_compressed(path: Path) -> bool:
    """Return whether the file starts with the gzip signature. Like ITK, this ignores the suffix."""
    with path.open("rb") as stream:
        return stream.read(3) == b"\x1f\x8b\x08"


def open_decompressed(path: Path) -> io.BufferedIOBase:
    """Open a plain or gzip-compressed file for reading."""
    return gzip.open(path) if is_compressed(path) else path.open("rb")


def find_pair_file(path: Path, suffix: str) -> Path:
    """Return the file with ``suffix`` that belongs to a ``.hdr`` or ``.img`` file. Any other path is its own pair."""
    plain_path = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    if plain_path.suffix.lower() not in (".hdr", ".img") or plain_path.suffix.lower() == suffix:
        return path
    pair_path = plain_path.with_suffix(suffix.upper() if plain_path.suffix.isupper() else suffix)
    compressed_path = pair_path.with_name(pair_path.name + ".gz")
    return compressed_path if compressed_path.exists() and not pair_path.exists() else pair_path
