"""The exceptions that callers are expected to catch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# How ITK, the C++ runtime and Python's threading word a failed allocation, each in a RuntimeError.
ALLOCATION_FAILURE = re.compile("Failed to allocate|bad.alloc|can't start new thread|Unable to create a thread")
OUT_OF_MEMORY_MESSAGE = "There is not enough memory. Crop or downsample the images."
MAX_LISTED_ERRORS = 10  # Keeps a message to about one screen.
MAX_LISTED_NAMES = 12  # Keeps a list of names to about one line.


class InputError(ValueError):
    """An input cannot be used. The message names the input, what was found and what to do."""


class Cancelled(Exception):
    """The progress callback asked for the job to stop."""


def raise_input_errors(error_messages: Sequence[str]) -> None:
    """Raise one ``InputError`` for all of ``error_messages``, if there are any."""
    if len(error_messages) == 1:
        raise InputError(error_messages[0])
    if error_messages:
        lines = [f"{len(error_messages)} inputs cannot be used.", *error_messages[:MAX_LISTED_ERRORS]]
        if (omitted_count := len(error_messages) - MAX_LISTED_ERRORS) > 0:
            lines.append(f"{omitted_count} more errors are not shown.")
        raise InputError("\n  ".join(lines))


@contextmanager
def convert_allocation_errors() -> Iterator[None]:
    """Raise ``MemoryError`` in place of any exception that a failed allocation in ITK or in a thread caused."""
    try:
        yield
    except (RuntimeError, InputError) as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, RuntimeError) and ALLOCATION_FAILURE.search(str(cause)):
                raise MemoryError(OUT_OF_MEMORY_MESSAGE) from error
            cause = cause.__cause__
        raise


def join_names(names: Sequence[str]) -> str:
    """Join ``names`` for a message. Those after the first ``MAX_LISTED_NAMES`` are only counted."""
    listed, omitted_count = ", ".join(names[:MAX_LISTED_NAMES]), len(names) - MAX_LISTED_NAMES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
