"""The executors behind ``--processes`` and ``--scheduler``: a local process pool and a Dask cluster."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import signal
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ..core.errors import InputError
from ..core.task_runner import TaskRunner
from ..version import __version__

MAX_PROCESS_COUNT = 61  # The limit of ProcessPoolExecutor on Windows.
CONNECT_TIMEOUT_SECONDS = 10  # A design choice: a wrong address is reported promptly.
_MIN_PENDING_TASK_COUNT = 16  # The workers of a batch queue can join after the first tasks are submitted.


def open_task_runner(processes: int | None, scheduler: str | None) -> AbstractContextManager[TaskRunner]:
    """Open a runner on ``processes`` local processes, or on the Dask ``scheduler`` (an address or a file)."""
    if processes is not None and scheduler is not None:
        raise InputError("Both --processes and --scheduler were given. Give one of them.")
    if scheduler is not None:
        return _open_cluster(scheduler)
    if processes is not None:
        return _open_process_pool(processes)
    return nullcontext(TaskRunner())


@contextmanager
def _open_process_pool(process_count: int) -> Iterator[TaskRunner]:
    if not 1 <= process_count <= MAX_PROCESS_COUNT:
        raise InputError(f"The number of processes is {process_count}. Choose 1 to {MAX_PROCESS_COUNT}.")
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), _initialise_worker)
    try:
        yield TaskRunner(pool, 2 * process_count)
    finally:
        pool.shutdown(cancel_futures=True)


def _initialise_worker() -> None:
    """Leave Ctrl-C to the parent process, and exit when the parent does, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def _open_cluster(scheduler: str) -> Iterator[TaskRunner]:
    try:
        import distributed
    except ImportError as error:
        raise InputError('--scheduler needs Dask. In the checkout, install it with: pip install ".[dask]"') from error
    is_file = scheduler.endswith(".json")
    if is_file and not os.path.isfile(scheduler):
        raise InputError(f"The scheduler file ({scheduler}) does not exist. Start the scheduler first.")
    location = {"scheduler_file" if is_file else "address": scheduler}
    try:
        client = distributed.Client(**location, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # Dask raises the last two for TLS settings.
        raise InputError(
            f"Cannot connect to a Dask scheduler at {scheduler}. Check that it runs, and give its address as "
            "tcp://HOST:PORT. For tls://, also set the certificate in Dask's configuration."
        ) from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # Each task carries the template.
        _check_cluster_installation(client)
        max_pending_count = max(_MIN_PENDING_TASK_COUNT, 2 * sum(client.nthreads().values()))
        try:
            yield TaskRunner(client.get_executor(pure=False), max_pending_count)
        except distributed.KilledWorker as error:
            raise InputError(
                "One task killed several Dask workers in turn. Give them more memory, and run again to resume."
            ) from error


def _check_cluster_installation(client: Any) -> None:
    """Raise ``InputError`` unless the scheduler, which unpickles every task, and all workers have this release."""
    version_query = pkgutil.resolve_name, "regsure:__version__"  # It can be unpickled without RegSure.
    try:
        scheduler_version = client.run_on_scheduler(*version_query)
    except ImportError as error:
        scheduler_version = error
    versions = {"scheduler": scheduler_version}
    for address, version in client.run(*version_query, on_error="return").items():
        versions[f"worker at {address}"] = version
    for process_name, version in versions.items():
        if version != __version__:
            problem = f"has RegSure {version}" if isinstance(version, str) else f"cannot import RegSure ({version})"
            raise InputError(
                f"The Dask {process_name} {problem}. Install RegSure {__version__} for the scheduler and every "
                "worker, and restart them."
            )
