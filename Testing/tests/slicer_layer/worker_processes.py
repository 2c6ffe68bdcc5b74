"""Observes a worker process from outside."""

import subprocess

from processes import wait_until
from regsure.scene import worker_files


def wait_for_process_id(worker_directory):
    """Return the ID of the worker's interpreter, which can be a child of the process that was started."""
    path = worker_directory / worker_files.PROCESS_ID
    wait_until(lambda: path.exists() and path.read_text("utf-8"))
    return int(path.read_text("utf-8"))


def is_running(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process_id)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")
