"""A read-only sequence whose items are too large to hold in memory together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import overload


class LazySequence[Item](Sequence[Item]):
    """A sequence of ``length`` items, of which ``create_item(index)`` creates one at each access.

    Items are not cached. The sequence is picklable if ``create_item`` is.
    """

    def __init__(self, length: int, create_item: Callable[[int], Item]) -> None:
        self._indices = range(length)
        self._create_item = create_item

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self._create_item(item_index) for item_index in self._indices[index]]
        return self._create_item(self._indices[index])

    def __repr__(self) -> str:
        return f"LazySequence(length={len(self)})"
