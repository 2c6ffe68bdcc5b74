"""Decode the pixel data of one DICOM instance."""

from __future__ import annotations

import functools
import io
import math
import struct
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.fileutil import read_undefined_length_value
from pydicom.tag import SequenceDelimiterTag

from ...core.errors import InputError
from .attributes import PARSING_ERRORS

UNDEFINED_LENGTH = 0xFFFFFFFF  # Marks encapsulated (compressed) pixel data.
# The header of an encapsulated PixelData element, and its sequence delimiter (PS3.5, A.4).
_ENCAPSULATION_START = struct.pack("<HH2sHI", 0x7FE0, 0x0010, b"OB", 0, UNDEFINED_LENGTH)
_ENCAPSULATION_END = struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)
_NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_PIXEL_KEYWORDS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
    *(
        f"{prefix}{colour}PaletteColorLookupTable{suffix}"
        for colour in ("Red", "Green", "Blue")
        for prefix, suffix in (("", "Descriptor"), ("", "Data"), ("Segmented", "Data"))
    ),
)


@dataclass(frozen=True)
class PixelData:
    """The location and encoding of an instance's pixel data.

    Attributes
    ----------
    path : Path
        The instance's file.
    offset, length : int
        The position and size of the value in the file, in bytes.
    transfer_syntax : pydicom.uid.UID
    shape : tuple of int
        ``(frame_count, row_count, column_count)``.
    kind : str
        numpy's code for the stored values: ``"u"``, ``"i"`` or ``"f"``.
    bits_allocated, bits_stored : int
    is_colour : bool
        Whether the pixels decode to RGB, from three samples or a palette.
    """

    path: Path
    offset: int
    length: int
    transfer_syntax: uid.UID
    shape: tuple[int, int, int]
    kind: str
    bits_allocated: int
    bits_stored: int
    is_colour: bool

    @property
    def value_range(self) -> tuple[int, int]:
        """The smallest and largest integer that ``bits_stored`` can hold."""
        minimum = -(1 << (self.bits_stored - 1)) if self.kind == "i" else 0
        return minimum, minimum + (1 << self.bits_stored) - 1

    @property
    def is_native(self) -> bool:
        """Whether the file holds the monochrome values as a plain little-endian array."""
        is_plain = self.transfer_syntax in _NATIVE_SYNTAXES and self.length != UNDEFINED_LENGTH
        return is_plain and not self.is_colour and self.bits_allocated in (1, 8, 16, 32, 64)

    def has_valid_length(self, file_size: int) -> bool:
        """Return whether uncompressed pixel data fits in the file and holds the stated number of frames."""
        if self.length == UNDEFINED_LENGTH or self.transfer_syntax == uid.DeflatedExplicitVRLittleEndian:
            return True
        frame_size = math.prod(self.shape[1:]) * self.bits_allocated / 8
        excess_size = self.length - self.shape[0] * frame_size
        has_extra_frames = not self.is_colour and excess_size >= frame_size + 2  # Values are padded to an even length.
        return self.offset + self.length <= file_size and excess_size >= 0 and not has_extra_frames


class PixelReader:
    """Reads frames one at a time. Each thread keeps its last compressed instance, which is decoded as a whole."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decoded_by_thread: dict[int, tuple[PixelData, np.ndarray]] = {}

    def read_frame(self, pixel_data: PixelData, index: int) -> np.ndarray:
        """Return the stored values of one frame, with shape ``(rows, columns)`` or ``(rows, columns, 3)``."""
        try:
            if pixel_data.is_native:
                return _read_native_frame(pixel_data, index)
            decoded = self._decoded_by_thread.get(threading.get_ident())
            if decoded is None or decoded[0] is not pixel_data:
                decoded = self._decoded_by_thread[threading.get_ident()] = (pixel_data, _decode_all_frames(pixel_data))
            return decoded[1][index]
        except (*PARSING_ERRORS, RuntimeError) as error:
            raise InputError(
                f"A DICOM file of the {self._name} ({pixel_data.path}) is truncated or damaged, or its transfer syntax "
                f"({pixel_data.transfer_syntax.name}) cannot be decoded. Export it again, uncompressed."
            ) from error


def _read_native_frame(pixel_data: PixelData, index: int) -> np.ndarray:
    frame_shape = pixel_data.shape[1:]
    bit_count = math.prod(frame_shape) * pixel_data.bits_allocated
    byte_offset, bit_offset = divmod(index * bit_count, 8)  # Frames of 1-bit pixels are not padded to whole bytes.
    with pixel_data.path.open("rb") as stream:
        stream.seek(pixel_data.offset + byte_offset)
        content = stream.read(math.ceil((bit_offset + bit_count) / 8))
    if pixel_data.bits_allocated == 1:
        bits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")
        return bits[bit_offset : bit_offset + bit_count].reshape(frame_shape)
    values = np.frombuffer(content, f"<{pixel_data.kind}{pixel_data.bits_allocated // 8}").reshape(frame_shape)
    return _clear_unused_bits(values, pixel_data)


def _clear_unused_bits(values: np.ndarray, pixel_data: PixelData) -> np.ndarray:
    """The bits above ``bits_stored`` may hold anything. Shifting clears them, or extends the sign."""
    unused_bit_count = pixel_data.bits_allocated - pixel_data.bits_stored
    if unused_bit_count == 0 or pixel_data.kind == "f":
        return values
    values = values << unused_bit_count
    values >>= unused_bit_count
    return values


def _decode_all_frames(pixel_data: PixelData) -> np.ndarray:
    """Decode compressed, colour or big-endian pixels to the shape ``pixel_data.shape``, with a last axis for RGB.

    pydicom needs plugins that Slicer does not bundle for JPEG Lossless and JPEG-LS, and its releases differ in whether
    they convert YBR to RGB, so SimpleITK's GDCM decodes those. GDCM misorders the bytes of 32-bit big-endian pixels and
    of 16-bit RLE colour, so pydicom decodes those.
    """
    is_compressed = pixel_data.length == UNDEFINED_LENGTH
    if is_compressed and not pixel_data.is_colour:
        # The common case avoids parsing and encoding each header again, which takes as long as the decompression.
        with pixel_data.path.open("rb") as stream:
            stream.seek(pixel_data.offset)
            fragments = read_undefined_length_value(stream, True, SequenceDelimiterTag) or b""
        header = _encode_monochrome_header(replace(pixel_data, path=Path(), offset=0))
        content = header + _ENCAPSULATION_START + fragments + _ENCAPSULATION_END
        return _decode_with_gdcm(content).reshape(pixel_data.shape)
    dataset = pydicom.dcmread(pixel_data.path, force=True, specific_tags=list(_PIXEL_KEYWORDS))
    dataset.decode()  # Converts the raw elements, whose encoding may contradict the transfer syntax.
    if "PixelData" not in dataset:
        raise EOFError("the pixel data has no end marker")
    dataset.NumberOfFrames = pixel_data.shape[0]
    dataset.file_meta.TransferSyntaxUID = pixel_data.transfer_syntax
    needs_plugin = is_compressed and pixel_data.transfer_syntax != uid.RLELossless
    if not pixel_data.is_colour or (dataset.PhotometricInterpretation == "RGB" and not needs_plugin):
        values = _clear_unused_bits(dataset.pixel_array, pixel_data)
    else:
        values = _decode_with_gdcm(_encode_dataset(dataset, pixel_data.transfer_syntax))
    return values.reshape(*pixel_data.shape, 3) if pixel_data.is_colour else values.reshape(pixel_data.shape)


@functools.lru_cache(maxsize=8)
def _encode_monochrome_header(pixel_data: PixelData) -> bytes:
    """Encode the start of a file, up to its pixel data. It says MONOCHROME2, since ITK would invert MONOCHROME1."""
    dataset = pydicom.FileDataset("", {}, is_implicit_VR=False)
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = pixel_data.shape
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.BitsAllocated, dataset.BitsStored = pixel_data.bits_allocated, pixel_data.bits_stored
    dataset.HighBit, dataset.PixelRepresentation = pixel_data.bits_stored - 1, int(pixel_data.kind == "i")
    return _encode_dataset(dataset, pixel_data.transfer_syntax)


def _encode_dataset(dataset: pydicom.FileDataset, transfer_syntax: uid.UID) -> bytes:
    """Encode pixel attributes as a secondary capture file, to which GDCM applies no rescale and no geometry."""
    dataset.preamble = bytes(128)
    dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.FileMetaInformationGroupLength = 0  # pydicom computes it on writing.
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset)
    return buffer.getvalue()


def _decode_with_gdcm(content: bytes) -> np.ndarray:
    """Decode a DICOM file's content. SimpleITK reads only from a path."""
    with tempfile.TemporaryDirectory(prefix="regsure-") as directory:
        path = Path(directory) / "pixels.dcm"
        path.write_bytes(content)
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
