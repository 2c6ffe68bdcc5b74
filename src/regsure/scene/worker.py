"""Runs a job in a subprocess. A thread would stall, because Slicer holds the GIL while it is idle."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ..core.errors import InputError
from . import worker_files
from .job_request import JobRequest
from .node_content import SceneOutput
from .serialisation import deserialise_message, serialise_message

_EXIT_TIMEOUT_SECONDS = 0.7  # Keeps Cancel under one second if the process does not exit by itself.


class WorkerError(RuntimeError):
    """The worker exited without a result or an input error. ``log`` is its standard output and standard error."""

    def __init__(self, exit_status: int, log: str) -> None:
        if "Traceback" in log:
            cause = log.strip().splitlines()[-1]
        else:
            cause = f"its process exited with status {exit_status}, which can mean that memory ran out"
        super().__init__(f"The computation stopped unexpectedly: {cause}")
        self.log = log


class Worker:
    """A subprocess for one job. It starts, and imports the job ``job_name``, on construction.

    Call ``submit_request``, poll ``read_progress`` until ``has_exited``, call ``read_output``, and always ``close``.
    """

    def __init__(self, job_name: str) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="regsure-"))
        self._progress = (0.0, "Starting")
        self._progress_offset = 0
        script = Path(__file__).with_name("worker_main.py")
        try:
            with (self.directory / worker_files.LOG).open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, str(script), str(self.directory), job_name],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
        except OSError:
            shutil.rmtree(self.directory, ignore_errors=True)
            raise

    def submit_request(self, request: JobRequest) -> None:
        """Write the request, for which the process is waiting."""
        try:
            serialise_message(self.directory / worker_files.REQUEST, request)
        except OSError as error:
            raise InputError(
                f"The temporary directory ({self.directory.parent}) cannot be written: {error}. Free space there."
            ) from error

    def has_exited(self) -> bool:
        """Return whether the process has exited."""
        return self._process.poll() is not None

    def read_progress(self) -> tuple[float, str]:
        """Return the completed fraction, from 0 to 1, and the current step."""
        with contextlib.suppress(FileNotFoundError), (self.directory / worker_files.PROGRESS).open("rb") as stream:
            stream.seek(self._progress_offset)
            complete_lines = stream.read().rpartition(b"\n")[0]
            if complete_lines:
                self._progress_offset += len(complete_lines) + 1
                fraction, step = json.loads(complete_lines.splitlines()[-1])
                self._progress = fraction, step
        return self._progress

    def read_output(self) -> SceneOutput:
        """Return the output of a worker that has exited. Its lazy contents can be read until ``close``.

        Raises
        ------
        InputError
            If the job refused its input.
        WorkerError
            If the process failed for any other reason.
        """
        if (output_path := self.directory / worker_files.OUTPUT).exists():
            output: SceneOutput = deserialise_message(output_path)
            return output
        if (message_path := self.directory / worker_files.ERROR_MESSAGE).exists():
            raise InputError(message_path.read_text("utf-8"))
        log_path = self.directory / worker_files.LOG
        raise WorkerError(self._process.returncode, log_path.read_text("utf-8", "replace") if log_path.exists() else "")

    def close(self) -> None:
        """Terminate the process if it is running, and remove its directory."""
        if not self.has_exited():
            # PythonSlicer is a launcher: killing it would leave the interpreter, its child process, running.
            with contextlib.suppress(OSError, ValueError):
                process_id = int((self.directory / worker_files.PROCESS_ID).read_text())
                os.kill(process_id, getattr(signal, "SIGKILL", signal.SIGTERM))
        if self._process.stdin is not None:
            self._process.stdin.close()  # An interpreter that has not yet written its ID exits on end of file.
        try:
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)
