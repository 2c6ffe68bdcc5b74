"""Apply, the progress bar, Cancel and the status line: a worker process that a timer polls."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import qt
import slicer

from ..core.errors import InputError
from ..scene.job_request import JobRequest
from ..scene.node_content import SceneOutput
from ..scene.worker import Worker, WorkerError

logger = logging.getLogger(__name__)

_POLL_INTERVAL_MILLISECONDS = 30  # About 30 updates a second, so that the progress bar moves smoothly.
_ERROR_STYLE = "background: #fbe3e1; color: #7a1410; padding: 6px; border-radius: 3px;"


class JobController:
    """Runs one job at a time.

    Parameters
    ----------
    ui : object
        The widgets of ``RunAndResult.ui``.
    onOutput : callable
        Receives the output of a job that has succeeded.
    onStateChanged : callable
        Called when a job starts or ends, or the status message changes.
    """

    def __init__(self, ui: Any, onOutput: Callable[[SceneOutput], None], onStateChanged: Callable[[], None]) -> None:
        self.worker: Worker | None = None
        self._ui = ui
        self._onOutput = onOutput
        self._onStateChanged = onStateChanged
        self._message = ""
        self._isError = False
        self._timer = qt.QTimer()
        self._timer.connect("timeout()", self._onTimeout)
        ui.cancelButton.connect("clicked()", self.cancelJob)

    def startJob(self, jobName: str, buildRequest: Callable[[], JobRequest]) -> None:
        """Start a worker, then build its request, so that it imports its libraries while the nodes are copied."""
        self.showMessage("")
        with self.reportErrors():
            self.worker = worker = Worker(jobName)
            try:
                worker.submit_request(buildRequest())
            except BaseException:
                self.stopJob()
                raise
            self._showProgress(worker)
            self._timer.start(_POLL_INTERVAL_MILLISECONDS)
        self._onStateChanged()

    def cancelJob(self) -> None:
        """Stop the job and tell the user."""
        self.stopJob()
        self.showMessage("Cancelled. The scene is unchanged.")

    def stopJob(self) -> None:
        """Terminate the worker, if there is one."""
        self._timer.stop()
        if self.worker is not None:
            self.worker.close()
            self.worker = None

    def waitForJob(self) -> None:
        """Process events until the job has ended. For scripts and self-tests."""
        while self.worker is not None:
            slicer.app.processEvents()
            time.sleep(_POLL_INTERVAL_MILLISECONDS / 1000)

    def showMessage(self, message: str, *, isError: bool = False) -> None:
        """Set the status line. An empty ``message`` clears it."""
        self._message, self._isError = message, isError
        self._onStateChanged()

    @contextlib.contextmanager
    def reportErrors(self) -> Iterator[None]:
        """Show an exception in the status line. The traceback of an unexpected one goes to Slicer's log."""
        try:
            yield
        except InputError as error:
            self.showMessage(str(error), isError=True)
        except Exception as error:
            logger.exception("RegSure failed. %s", error.log if isinstance(error, WorkerError) else "")
            self.showMessage(f"{str(error) or type(error).__name__}\nSee View > Error Log for details.", isError=True)

    def updateWidgets(self, formError: str | None) -> None:
        """Update Apply and the status line. ``formError`` is why the form cannot be submitted, if it cannot."""
        isRunning = self.worker is not None
        self._ui.applyButton.enabled = formError is None and not isRunning
        self._ui.progressRow.visible = isRunning
        if not isRunning:
            self._ui.statusLabel.text = self._message or formError or ""
        self._ui.statusLabel.styleSheet = _ERROR_STYLE if self._isError else ""
        self._ui.statusLabel.visible = bool(self._ui.statusLabel.text)

    def _showProgress(self, worker: Worker) -> None:
        fraction, step = worker.read_progress()
        self._ui.progressBar.value = round(100 * fraction)
        self._ui.statusLabel.text = f"{step}..."

    def _onTimeout(self) -> None:
        if (worker := self.worker) is None:
            return
        if not worker.has_exited():
            self._showProgress(worker)
            return
        self._timer.stop()
        with self.reportErrors():
            try:
                self._onOutput(worker.read_output())
            finally:
                self.stopJob()
        self._onStateChanged()
