"""Neuroimaging formats that ITK lacks, read through the optional dependency nibabel."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...core.errors import InputError
from ..paths import InputPath
from ..stored_image import StoredImage
from .in_memory import convert_nibabel_image
from .nifti_header import read_header_bytes

_VOLUME_FORMATS = {
    "FreeSurfer MGH/MGZ": (".mgz", ".mgh"),
    "AFNI BRIK/HEAD": (".head", ".brik", ".brik.gz"),
    "Philips PAR/REC": (".par",),
    "MINC": (".mnc.gz",),
}
# nibabel opens these too, but as surfaces or without a reliable orientation.
_UNSUPPORTED_FORMATS = {
    "GIFTI": (".gii",),
    "CIFTI": (".dscalar.nii", ".dtseries.nii", ".dlabel.nii", ".dconn.nii", ".ptseries.nii", ".pscalar.nii"),
    "ECAT": (".v",),
}
_NIFTI2_MAGIC_OFFSET = 4  # Bytes.


def identify_format(path: Path) -> str | None:
    """Return the name of the file's format if ITK cannot read that format, or else ``None``."""
    file_name = path.name.lower()
    for format_name, suffixes in (_UNSUPPORTED_FORMATS | _VOLUME_FORMATS).items():
        if file_name.endswith(suffixes):
            return format_name
    if file_name.endswith(".rec") and path.with_suffix(".PAR" if path.suffix.isupper() else ".par").exists():
        return "Philips PAR/REC"  # Without a header, ``.rec`` is MRC, which ITK reads.
    if read_header_bytes(path).startswith((b"n+2", b"ni2"), _NIFTI2_MAGIC_OFFSET):
        return "NIfTI-2"
    if file_name.endswith(".mnc"):
        with path.open("rb") as stream:
            return "MINC 1" if stream.read(3) == b"CDF" else None
    return None


def read_with_nibabel(source: InputPath, format_name: str) -> StoredImage:
    """Read a file whose format ``identify_format`` has named."""
    if format_name in _UNSUPPORTED_FORMATS:
        raise source.build_error(f"is in {format_name} format, which RegSure does not read. Give a NIfTI volume.")
    try:
        import nibabel
    except ImportError:
        raise source.build_error(
            f"is in {format_name} format, which needs the nibabel extra. Install it with "
            "pip install 'regsure[nibabel]', or convert the file to NIfTI-1."
        ) from None
    try:
        stored = convert_nibabel_image(nibabel.load(source.path), f"{source.name} ({source.path}, {format_name})")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each of nibabel's readers has its own exception types.
        raise source.build_error(
            f"cannot be read as {format_name}: it is truncated, damaged or an unsupported variant ({error}). Convert "
            "it to NIfTI-1."
        ) from error
    return replace(stored, is_volume=True)
