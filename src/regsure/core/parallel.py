"""The shared thread pool, and the division of arrays into chunks for it. numpy releases the GIL while it computes."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

_MAX_THREAD_COUNT = 8  # An estimate: with more threads, the Python code between numpy calls limits the speed.
_CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = min(_MAX_THREAD_COUNT, _CPU_COUNT)
MAX_SERIAL_PRODUCT_SIZE = 1 << 18  # Multiplications. Above it, OpenBLAS starts threads that compete with the pool.
_THREAD_NAME = "regsure-pool"


@functools.cache
def _create_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Cached by ``process_id``, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix=_THREAD_NAME)


def get_thread_pool() -> ThreadPoolExecutor | None:
    """Return the pool, or ``None`` if the caller must run inline: on one core, or in a thread of the pool."""
    if THREAD_COUNT == 1 or threading.current_thread().name.startswith(_THREAD_NAME):
        return None
    return _create_thread_pool(os.getpid())


def map_in_threads[Item, Value](function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Apply ``function`` to all ``items`` on the pool, and return the values in order. Nested calls run inline."""
    items = list(items)
    if len(items) < 2 or (pool := get_thread_pool()) is None:
        return [function(item) for item in items]
    return list(pool.map(function, items))


def split_range(length: int, max_chunk_length: int) -> list[slice]:
    """Split ``range(length)`` into slices of nearly equal length. They do not depend on the number of cores."""
    chunk_count = max(1, -(-length // max(1, max_chunk_length)))
    return [slice(length * index // chunk_count, length * (index + 1) // chunk_count) for index in range(chunk_count)]


def split_rows(shape: tuple[int, ...], chunk_voxel_count: int = 1 << 18) -> list[slice]:
    """Split the first axis of an array of ``shape`` into slices of about ``chunk_voxel_count`` elements."""
    return split_range(shape[0], chunk_voxel_count // max(1, math.prod(shape[1:])))
