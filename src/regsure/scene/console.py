"""Runs a job on nodes in the application's own process, for calls from the Python console."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from ..files.paths import PathLike
from .job_request import JobRequest, run_request
from .node_writer import write_nodes
from .nodes import Node
from .output_builder import build_scene_output


@dataclass(frozen=True)
class SceneResult:
    """The result of a console call.

    Attributes
    ----------
    result : regsure.Result
        The library's result, in LPS mm.
    nodes : dict of str to vtkMRMLNode
        The output nodes by key, such as ``"transform"``.
    """

    result: Any
    nodes: dict[str, Node]

    def save(self, folder: PathLike, overwrite: bool = False, *, title: str | None = None) -> Path:
        """Write the files that the command writes to the directory ``folder``, and return its path.

        ``overwrite`` replaces an earlier result of the same kind, but never a file that an input node was loaded from.
        ``title`` names the case in the heading of the report.
        """
        with _defer_log_records():
            return Path(self.result.save(folder, overwrite, title=title))


def run_in_scene(build_request: Callable[[Mapping[str, Any]], JobRequest], arguments: Mapping[str, Any]) -> SceneResult:
    """Run a job and create its nodes.

    ``arguments`` are those of a console call, by name. All but ``scene``, ``into`` and ``progress`` go to
    ``build_request``, to which a panel passes the same names.
    """
    job_arguments = dict(arguments)
    scene, into, progress = (job_arguments.pop(name) for name in ("scene", "into", "progress"))
    request = build_request(job_arguments)
    with _defer_log_records():
        result = run_request(request, progress)
        return SceneResult(result, write_nodes(scene, build_scene_output(request, result), into))


@contextmanager
def _defer_log_records() -> Iterator[None]:
    """Log the library's records afterwards, on this thread. Slicer's handler calls Qt, which is not thread-safe."""
    library_logger, buffer = logging.getLogger("regsure"), BufferingHandler(sys.maxsize)
    was_propagating = library_logger.propagate
    library_logger.addHandler(buffer)
    library_logger.propagate = False
    try:
        yield
    finally:
        library_logger.removeHandler(buffer)
        library_logger.propagate = was_propagating
        if was_propagating:
            for record in buffer.buffer:
                logging.getLogger().handle(record)


def unwrap_result(source: Any) -> Any:
    """Return the library's result inside a `SceneResult`, and any other value unchanged."""
    return source.result if isinstance(source, SceneResult) else source
