"""Ordered, cancellable execution of one task for each image, with a bounded number of tasks pending."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass
from typing import Any

from .array_store import ArrayStore, NamedArrays
from .errors import InputError
from .parallel import THREAD_COUNT, get_thread_pool
from .progress import Progress

# Voxels. A larger image has enough chunks to occupy all threads, so such images are processed one at a time.
MAX_SMALL_IMAGE_VOXEL_COUNT = 2_000_000
POLL_INTERVAL_SECONDS = 0.2  # The longest wait for a task between two checks for cancellation.


@dataclass(frozen=True)
class TaskRunner:
    """Runs tasks inline, on the shared thread pool or on an executor, and yields their values in order.

    The fixed order makes sums over the values independent of timing.

    Attributes
    ----------
    executor : concurrent.futures.Executor, optional
        Where the tasks run, such as a process pool or a Dask cluster.
    max_pending_count : int
        The number of tasks that are submitted and not yet yielded. It bounds the memory.
    use_threads : bool
        Without an ``executor``, whether to use the thread pool or to run inline.
    """

    executor: Executor | None = None
    max_pending_count: int = 2 * THREAD_COUNT
    use_threads: bool = False

    def map_items[Item, Value](
        self, function: Callable[[Item], Value], items: Sequence[Item], progress: Progress, step: str
    ) -> Iterator[Value]:
        """Yield ``function(item)`` for all ``items``, reporting to ``progress`` under the name ``step``."""
        return self.run_tasks(_call_without_progress, ((function, item) for item in items), len(items), progress, step)

    def run_tasks[Value](
        self,
        task: Callable[..., Value],
        argument_tuples: Iterable[tuple[Any, ...]],
        task_count: int,
        progress: Progress,
        step: str,
    ) -> Iterator[Value]:
        """Yield ``task(*arguments, task_progress)`` for each of ``task_count`` tuples, which are consumed lazily."""

        def report_progress(task_index: int, task_fraction: float = 0.0, task_step: str = "") -> None:
            progress((task_index + task_fraction) / task_count, step)

        executor = self.executor or (get_thread_pool() if self.use_threads else None)
        if executor is None:
            for task_index, arguments in enumerate(argument_tuples):
                report_progress(task_index)
                yield task(*arguments, Progress(functools.partial(report_progress, task_index)))
            return
        futures = (executor.submit(task, *arguments, Progress()) for arguments in argument_tuples)
        pending: deque[Future[Value]] = deque()
        try:
            for task_index in range(task_count):
                pending.extend(itertools.islice(futures, self.max_pending_count - len(pending)))
                report_progress(task_index)
                while wait([pending[0]], POLL_INTERVAL_SECONDS).not_done and not pending[0].cancelled():
                    report_progress(task_index)
                if pending[0].cancelled():
                    raise BrokenExecutor("the executor cancelled a task")
                yield pending.popleft().result()
        except BrokenExecutor as error:
            raise InputError(
                f"The workers stopped while: {step} ({error}). They may lack memory: use fewer, and run again."
            ) from error
        finally:
            for future in pending:
                future.cancel()

    def store_missing_results(
        self,
        store: ArrayStore,
        keys: Sequence[str],
        task: Callable[..., NamedArrays],
        get_arguments: Callable[[int], tuple[Any, ...]],
        progress: Progress,
        step: str,
    ) -> None:
        """Run ``task`` for each of ``keys`` that ``store`` lacks. ``get_arguments`` takes the key's index."""
        indices = [index for index, key in enumerate(keys) if key not in store]
        entries = self.run_tasks(task, map(get_arguments, indices), len(indices), progress, step)
        for index, entry in zip(indices, entries, strict=True):
            store[keys[index]] = entry


def _call_without_progress[Item, Value](function: Callable[[Item], Value], item: Item, progress: Progress) -> Value:
    return function(item)
