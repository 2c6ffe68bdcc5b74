"""Input paths: their validation, and the selectors that pick one part of a file or directory.

A selector is a suffix ``#key=value``, as in ``study#series=3#echo=2``. It is part of the path, so it works wherever a
path does: in a call, on the command line and in a manifest.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError
from .limits import check_frame_count

PathLike = str | os.PathLike[str]

SELECTOR_KEYS = ("series", "stack", "type", "echo", "frame", "channel", "segment", "registration")
MAX_LISTED_CHOICES = 50  # Keeps an error message to about one screen.
_SELECTOR_PATTERN = re.compile(f"#({'|'.join(SELECTOR_KEYS)})=")


def split_selectors(source: PathLike) -> tuple[Path, dict[str, str]]:
    """Split ``source`` into its file system path and its selectors. A path that exists has no selectors."""
    path, *parts = _SELECTOR_PATTERN.split(os.fspath(source))
    if not parts or os.path.exists(source):
        return Path(source), {}
    return Path(path), dict(zip(parts[::2], parts[1::2], strict=True))


def validate_input_path(path: Path, name: str) -> None:
    """Raise ``InputError`` unless ``path`` exists and is valid Unicode. SimpleITK aborts on one that is not."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        printable_path = os.fsencode(path).decode(errors="backslashreplace")
        raise InputError(
            f"The path of the {name} ({printable_path}) is not valid UTF-8. Rename the file or its directory."
        ) from None
    if not os.path.exists(path):
        raise InputError(f"The {name} ({path}) does not exist. Check the path.")


def validate_input_file(path: Path, name: str) -> None:
    """As ``validate_input_path``, and require a regular file."""
    validate_input_path(path, name)
    if not path.is_file():
        raise InputError(f"The {name} ({path}) is not a regular file. Give the path of a file.")


class Choice[Value](NamedTuple):
    """One selectable part of an input. Messages show the first of its ``aliases``, and a selector may use any."""

    value: Value
    aliases: Sequence[str]
    description: str = ""


@dataclass(frozen=True)
class InputPath:
    """An existing file or directory, with its role in the call.

    Attributes
    ----------
    path : Path
        The path without selectors.
    name : str
        The input's role in messages, such as ``"fixed image"``.
    selectors : dict of str to str
        The selectors that no reader has applied yet.
    is_series : bool
        Whether the input is read as a time series.
    """

    path: Path
    name: str
    selectors: dict[str, str] = field(default_factory=dict)
    is_series: bool = False

    @classmethod
    def from_source(cls, source: PathLike, name: str, is_series: bool = False) -> InputPath:
        """Split the selectors from ``source`` and validate the remaining path."""
        path, selectors = split_selectors(source)
        validate_input_path(path, name)
        return cls(path, name, selectors, is_series)

    def build_error(self, predicate: str) -> InputError:
        """Build an error whose message is the input's name and path, followed by ``predicate``."""
        return InputError(f"The {self.name} ({self.path}) {predicate}")

    def build_truncation_error(self) -> InputError:
        """Build the error for a file whose data is shorter than its header states, or cannot be decoded."""
        return self.build_error("is truncated or damaged. Copy or export it again.")

    @contextmanager
    def translate_os_errors(self) -> Iterator[None]:
        """Turn an ``OSError``, such as a denied permission, into an ``InputError``."""
        try:
            yield
        except OSError as error:
            raise self.build_error(f"cannot be read: {error}. Check the file and its permissions.") from error

    def check_frame_count(self, frame_count: int) -> None:
        """Check a header's frame count against the limit, if the input is read as a time series."""
        if self.is_series:
            check_frame_count(frame_count)

    def select[Value](self, key: str, plural: str, choices: Sequence[Choice[Value]]) -> Value:
        """Apply the selector ``key`` to ``choices``. A single choice needs no selector.

        Raises
        ------
        InputError
            If the selector is missing, or does not match exactly one choice. The message lists the choices.
        """
        requested = self.selectors.pop(key, None)
        matches = choices if requested is None else _match_choices(requested, choices)
        if len(matches) == 1:
            return matches[0].value
        lines = [f"  #{key}={choice.aliases[0]}  {choice.description}".rstrip() for choice in choices]
        if len(lines) > MAX_LISTED_CHOICES:
            lines[MAX_LISTED_CHOICES:] = [f"  and {len(lines) - MAX_LISTED_CHOICES} more"]
        if requested is None:
            problem = f"holds {len(choices)} {plural}"
        else:
            problem = f"has {len(matches)} {plural} that match #{key}={requested}"
        raise self.build_error("\n".join([f"{problem}. Append one of these selectors to the path:", *lines]))

    def validate_selectors_applied(self) -> None:
        """Raise ``InputError`` if a selector remains that does not apply to this input."""
        if self.selectors:
            key, value = next(iter(self.selectors.items()))
            raise self.build_error(f"has no {key} to select. Remove #{key}={value} from the path.")


def _match_choices[Value](requested: str, choices: Sequence[Choice[Value]]) -> list[Choice[Value]]:
    """Match the listed alias exactly, or else any alias in any letter case."""
    exact_matches = [choice for choice in choices if choice.aliases[0] == requested]
    return exact_matches or [choice for choice in choices if requested.casefold() in map(str.casefold, choice.aliases)]
