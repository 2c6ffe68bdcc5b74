"""A job with its inputs copied out of the scene, and the function that runs it. Neither needs MRML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..jobs.registry import load_job
from ..results.base import Result
from .node_content import SequenceIndex


@dataclass(frozen=True, eq=False)
class DisplayConfig:
    """How the scene shows a job's result.

    Attributes
    ----------
    title : str
        The prefix of the output nodes' names.
    source_node_ids : sequence of str or None
        The node of each of the job's images, in the job's order, or ``None`` for one that is not in the scene.
    background_node_id : str or None
        The volume over which the outputs are shown, unless one of them is the background.
    label_source_ids : mapping of str to str
        By key, the outputs that are resampled label map volumes, each with the node whose colour table it takes.
    sequence_index : SequenceIndex or None
        The index of output sequences.
    magnification : float or None
        The scale of error ellipsoids. By default it makes them visible.
    omit_maps : bool
        Whether to create no scalar maps.
    notes : sequence of str
        Lines that follow the result's own notes.
    """

    title: str
    source_node_ids: Sequence[str | None] = ()
    background_node_id: str | None = None
    label_source_ids: Mapping[str, str] = field(default_factory=dict)
    sequence_index: SequenceIndex | None = None
    magnification: float | None = None
    omit_maps: bool = False
    notes: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class JobRequest:
    """A job and its inputs.

    Attributes
    ----------
    job_name : str
        The name of the command.
    flag_values : mapping of str to object
        Values by the names of the command's arguments, with images and transforms in place of paths. ``None`` leaves
        an option at its default.
    display : DisplayConfig
    input_node_ids : sequence of str
        Every node that was read, with its parent transforms.
    input_paths : sequence of Path
        The files of those nodes, which saving the result must not replace.
    output_directory : Path or None
        Where a worker also saves the result.
    report_title : str or None
        The name of the case in the saved report.
    """

    job_name: str
    flag_values: Mapping[str, Any]
    display: DisplayConfig
    input_node_ids: Sequence[str] = ()
    input_paths: Sequence[Path] = ()
    output_directory: Path | None = None
    report_title: str | None = None


def run_request(request: JobRequest, progress: ProgressCallback | None = None) -> Result:
    """Run the job in this process, and save its result if the request has an output directory."""
    job = load_job(request.job_name)
    flag_values = {name: value for name, value in request.flag_values.items() if value is not None}
    for name in flag_values.keys() - {flag.name for flag in job.flags}:
        # One console call can serve several jobs, so it has options that this job lacks.
        if flag_values.pop(name) is not False:
            raise InputError(f"`{name}` does not apply to {job.name!r}. Leave it out, or choose another model.")
    arguments = job.convert_flags(flag_values)
    if request.output_directory is None:
        result = job.run(arguments, progress)
    else:
        result = job.run_to_directory(
            arguments, request.output_directory, progress=progress, title=request.report_title
        )
    return replace(result, input_paths=(*result.input_paths, *request.input_paths))
