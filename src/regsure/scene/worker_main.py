"""The worker process: ``python worker_main.py DIRECTORY JOB_NAME`` runs one request and writes its output.

It exits when its standard input is closed, so it cannot outlive the application.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

_REQUEST_POLL_INTERVAL_SECONDS = 0.02  # Adds 10 ms to a job on average.
_STDIN_POLL_INTERVAL_SECONDS = 0.1  # Well below the application's exit timeout.
_JOB_PROGRESS_FRACTION = 0.93  # Of the progress bar. The rest is for the maps and the report.
_STDIN_DESCRIPTOR = 0
_REMOVAL_ATTEMPT_COUNT = 3  # The job can create a file while its directory is being removed.


def run_worker(directory: Path, job_name: str) -> None:
    """Wait for the request in ``directory``, and write either its output or an error message there."""
    threading.Thread(target=_exit_when_stdin_closes, args=(directory,), daemon=True).start()
    from regsure.scene import worker_files

    (directory / worker_files.PROCESS_ID).write_text(str(os.getpid()))
    tempfile.tempdir = str(directory)  # The job's temporary files are then removed with the directory.

    # The application writes the request during these slow imports.
    from regsure.core.errors import InputError
    from regsure.core.progress import Progress
    from regsure.jobs.registry import load_job
    from regsure.scene.job_request import run_request
    from regsure.scene.output_builder import build_scene_output
    from regsure.scene.serialisation import deserialise_message, serialise_message

    load_job(job_name)
    while not (directory / worker_files.REQUEST).exists():
        time.sleep(_REQUEST_POLL_INTERVAL_SECONDS)
    try:
        with (directory / worker_files.PROGRESS).open("w", buffering=1) as stream:
            progress = Progress(lambda fraction, step: stream.write(json.dumps([float(fraction), step]) + "\n"))
            request = deserialise_message(directory / worker_files.REQUEST)
            result = run_request(request, progress.create_subrange(0, _JOB_PROGRESS_FRACTION))
            progress(_JOB_PROGRESS_FRACTION, "Computing the maps and the report")
            serialise_message(directory / worker_files.OUTPUT, build_scene_output(request, result, include_report=True))
    except InputError as error:
        (directory / worker_files.ERROR_MESSAGE).write_text(str(error), "utf-8", "replace")
    except MemoryError:
        message = "There is not enough memory. Crop the images, or close other programs."
        (directory / worker_files.ERROR_MESSAGE).write_text(message, "utf-8")


def _exit_when_stdin_closes(directory: Path) -> None:
    # On Windows, a thread that blocks on a pipe stalls the loading of libraries, so the pipe is polled.
    os.set_blocking(_STDIN_DESCRIPTOR, False)
    while True:
        with contextlib.suppress(BlockingIOError):
            if not os.read(_STDIN_DESCRIPTOR, 1):
                break
        time.sleep(_STDIN_POLL_INTERVAL_SECONDS)
    for _ in range(_REMOVAL_ATTEMPT_COUNT):
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    # Slicer does not export its module paths to subprocesses, so the library is located from this file.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    run_worker(Path(sys.argv[1]), sys.argv[2])
    os._exit(0)  # All files are closed. This skips the slow deallocation of large arrays.
