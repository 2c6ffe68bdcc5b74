"""Validation of option values, shared by all public calls."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .errors import InputError


def validate_choice[Choice: str](parameter_name: str, value: object, choices: Iterable[Choice]) -> Choice:
    """Return the member of ``choices`` that ``value`` names.

    Case is ignored, and spaces, hyphens and underscores are equivalent, so ``"Local NCC"`` selects ``"local-ncc"``.

    Raises
    ------
    InputError
        If ``value`` names no member. The message gives ``parameter_name``, ``value`` and ``choices``.
    """
    choice_by_key = {_normalise_choice(choice): choice for choice in choices}
    if isinstance(value, str) and (key := _normalise_choice(value)) in choice_by_key:
        return choice_by_key[key]
    raise InputError(
        f"`{parameter_name}` is {value!r}, which is unknown. Choose from: {', '.join(choice_by_key.values())}."
    )


def _normalise_choice(text: str) -> str:
    return re.sub(r"[\s_-]+", "-", text.strip().lower())
