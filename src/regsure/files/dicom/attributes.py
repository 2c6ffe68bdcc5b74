"""Read attribute values from pydicom datasets, leniently and quickly.

pydicom converts and validates an element on first access. That takes longer than parsing the file, and warns about
values that scanners commonly write. The numbers and codes that the readers need are decoded from the raw elements.
"""

from __future__ import annotations

import datetime
import functools
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.tag import BaseTag, Tag

from ...core.errors import InputError
from ..paths import InputPath

# What pydicom raises for a damaged file, and what a missing or malformed required attribute causes.
PARSING_ERRORS = (
    AttributeError,
    BytesLengthException,
    EOFError,
    InvalidDicomError,
    LookupError,
    NotImplementedError,
    OSError,
    TypeError,
    UserWarning,  # Raised only where warnings are errors.
    ValueError,
    struct.error,
    zlib.error,
)
_STRUCT_CODES = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d"}
_EPOCH = datetime.date(2000, 1, 1)


class Attributes:
    """The merged elements of several datasets. An element of a later dataset overrides that of an earlier one."""

    def __init__(self, *datasets: Dataset | Attributes) -> None:
        self._elements: dict[BaseTag, Any] = {}
        for dataset in datasets:
            self._elements.update(dataset._elements if isinstance(dataset, Attributes) else dataset.items())

    def get_text(self, keyword: str) -> str:
        """Return an ASCII value without its padding, or ``""``. Multiple values are separated by backslashes."""
        element = self._elements.get(_look_up_keyword(keyword)[0])
        value = None if element is None else element.value
        if value is None:
            return ""
        if isinstance(value, bytes):
            return value.decode("ascii", "replace").strip(" \0")
        return str(value) if isinstance(value, str | int | float) else "\\".join(map(str, value))

    def get_numbers(self, keyword: str) -> tuple[float, ...]:
        """Return the values of a numeric attribute, or ``()`` if it is absent or any value is not a finite number."""
        tag, representation = _look_up_keyword(keyword)
        element = self._elements.get(tag)
        if element is None:
            return ()
        code = _STRUCT_CODES.get(representation if element.VR in (None, "UN") else element.VR)
        try:
            if code is not None and isinstance(element.value, bytes):
                byte_order = "<" if element.is_little_endian else ">"
                numbers = tuple(value for (value,) in struct.iter_unpack(byte_order + code, element.value))
            else:
                numbers = tuple(map(float, self.get_text(keyword).replace(",", ".").split("\\")))
        except (ValueError, struct.error):
            return ()
        return numbers if all(map(math.isfinite, numbers)) else ()

    def get_number(self, *keywords: str, default: float = math.nan) -> float:
        """Return the first value of the first of ``keywords`` that has one."""
        for keyword in keywords:
            if numbers := self.get_numbers(keyword):
                return numbers[0]
        return default

    def get_integer(self, keyword: str, default: int = 0) -> int:
        """Return the first value of an integer attribute."""
        return int(self.get_number(keyword, default=default))


@functools.cache
def _look_up_keyword(keyword: str) -> tuple[BaseTag, str]:
    tag = Tag(keyword)
    return tag, dictionary_VR(tag)


def get_items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Return the items of a sequence, or of a path of nested sequences. An absent sequence has no items."""
    items = [dataset]
    for keyword in keywords:
        items = [child for item in items for child in item.get(keyword) or ()]
    return items


def parse_timestamp(date: str, time: str) -> float:
    """Convert DICOM DA and TM values to seconds since 2000. Without a valid time, return NaN."""
    time_match = re.match(r"(\d\d)(\d\d)?(\d\d(?:\.\d*)?)?", time.replace(":", ""))
    if time_match is None:
        return math.nan
    hours, minutes, seconds = (float(field or 0) for field in time_match.groups())
    try:
        day_offset = (datetime.date.fromisoformat(date) - _EPOCH).total_seconds()
    except ValueError:  # Anonymisers remove the date or fill it with zeros.
        day_offset = 0.0
    return day_offset + 3600 * hours + 60 * minutes + seconds


@contextmanager
def translate_parsing_errors(source: InputPath, object_name: str) -> Iterator[None]:
    """Turn the exceptions from a damaged or incomplete DICOM object into one ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except PARSING_ERRORS as error:
        raise source.build_error(
            f"is a DICOM {object_name} that is truncated or damaged, or lacks a required attribute ({error}). "
            "Export it again."
        ) from error
