"""A job is a public function together with what the command and the scene derive from its signature."""

from __future__ import annotations

import inspect
import shutil
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..api.options import OptionSpec, list_input_paths, list_options
from ..core.progress import Progress, ProgressCallback
from ..files.result_directory import check_output_directory
from ..results.base import Result

PAIR_SIDES = ("fixed", "moving")
WORK_FRACTION = 0.9  # Of the progress bar. The rest is for writing the files.
# These parameters are supplied by the job itself, and have no flag of their own.
SUPPLIED_PARAMETERS = ("progress", "checkpoint", "executor", "at_once", "output", "overwrite")
WORKER_FLAGS = (
    OptionSpec(name="processes", kind="int", help="Work on this many images at a time, each in its own process."),
    OptionSpec(name="scheduler", kind="text", help="The address, or the scheduler file, of a Dask cluster to work on."),
)


@dataclass(frozen=True)
class JobSpec:
    """A command and the function that it calls.

    If ``function`` has the parameters ``executor`` and ``at_once``, the command has ``--processes`` and
    ``--scheduler``. If it has ``checkpoint``, an interrupted command resumes. If it has ``output`` and ``overwrite``,
    it writes that one file itself. Otherwise it returns a `Result`, which the command saves.

    Attributes
    ----------
    name : str
        The command's name.
    function : callable
        Decorated with `validate_options`.
    defaults : mapping
        Keyword arguments that the command sets differently from the function's defaults. They get no flag.
    formats : sequence of str, optional
        The formats that the job writes, if the function's return annotation does not name them.
    """

    name: str
    function: Callable[..., Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    formats: Sequence[str] | None = None

    @property
    def help(self) -> str:
        """The first line of the function's docstring."""
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def options(self) -> tuple[OptionSpec, ...]:
        """The function's parameters, by their names in Python."""
        return list_options(self.function)

    @property
    def flags(self) -> list[OptionSpec]:
        """The command's arguments. `convert_flags` converts their values to keyword arguments."""
        flags = [flag for option in self._list_command_options() for flag in _derive_flags(option)]
        return [*flags, *WORKER_FLAGS] if self.has_parameter("executor") else flags

    @property
    def format_names(self) -> list[str]:
        """The formats of the result classes that the function is annotated to return."""
        if self.formats is not None:
            return list(self.formats)
        annotation = typing.get_type_hints(inspect.unwrap(self.function))["return"]
        return [result_class.FORMAT_NAME for result_class in typing.get_args(annotation) or [annotation]]

    def has_parameter(self, name: str) -> bool:
        """Return whether the function has the parameter ``name``."""
        return any(option.name == name for option in self.options)

    def convert_flags(self, flag_values: Mapping[str, Any]) -> dict[str, Any]:
        """Convert values by flag name to keyword arguments. ``None`` leaves an option at its default."""
        values = {name: value for name, value in flag_values.items() if not _is_unset(value)}
        for option in self._list_command_options():
            flag_names = [flag.name for flag in _derive_flags(option)]
            if not values.keys() & set(flag_names):
                continue
            option_values = [values.pop(name, None) for name in flag_names]
            if option.paired:
                values[option.name] = tuple(option_values)
            else:
                values[option.name] = not option_values[0] if option.default is True else option_values[0]
        return values

    def run(self, arguments: Mapping[str, Any], progress: ProgressCallback | None = None) -> Any:
        """Call the function with keyword ``arguments``, which may include ``processes`` or ``scheduler``."""
        arguments = {**self.defaults, **arguments}
        if self.has_parameter("progress"):
            arguments["progress"] = progress
        with _open_executor(arguments.pop("processes", None), arguments.pop("scheduler", None)) as executor_arguments:
            return self.function(**arguments, **executor_arguments)

    def run_to_directory(
        self,
        arguments: Mapping[str, Any],
        directory: Path,
        overwrite: bool = False,
        progress: ProgressCallback | None = None,
        title: str | None = None,
    ) -> Result:
        """Check that ``directory`` can be written, run the job, and save its result there under ``title``."""
        check_output_directory(directory, self.format_names, overwrite, list_input_paths(self.function, arguments))
        progress_range = Progress(progress)
        checkpoint = {"checkpoint": get_checkpoint_directory(directory)} if self.has_parameter("checkpoint") else {}
        result: Result = self.run({**arguments, **checkpoint}, progress_range.create_subrange(0, WORK_FRACTION))
        progress_range(WORK_FRACTION, "Writing the results")
        result.save(directory, overwrite, title=title)
        if checkpoint:
            shutil.rmtree(checkpoint["checkpoint"], ignore_errors=True)
        progress_range(1, "Done")
        return result

    def _list_command_options(self) -> list[OptionSpec]:
        hidden_names = (*SUPPLIED_PARAMETERS, *self.defaults)
        options = (option for option in self.options if option.name not in hidden_names)
        return [option for option in options if option.on_command_line and option.kind is not None]


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _derive_flags(option: OptionSpec) -> list[OptionSpec]:
    """Return the command-line form of ``option``: two flags for a pair, and a negated one for a true ``bool``."""
    if option.paired:
        return [
            replace(option, name=f"{side}_{option.name}", paired=False, help=f"{option.help} For the {side} image.")
            for side in PAIR_SIDES
        ]
    if option.default is True:
        negated_help = f"Do not {option.help[:1].lower()}{option.help[1:]}"
        return [replace(option, name=option.flag or f"no_{option.name}", default=False, help=negated_help)]
    return [replace(option, name=option.flag or option.name)]


@contextmanager
def _open_executor(processes: int | None, scheduler: str | None) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments that run a function's tasks in processes or on a cluster."""
    if processes is None and scheduler is None:
        yield {}
        return
    from .executors import open_task_runner

    with open_task_runner(processes, scheduler) as runner:
        yield {"executor": runner.executor, "at_once": runner.max_pending_count}


def get_checkpoint_directory(directory: Path) -> Path:
    """Return where a job keeps its finished tasks: beside a new output directory, which must appear atomically."""
    sibling = directory.absolute().parent / f"{directory.name}.regsure-checkpoint"
    return directory / "regsure-checkpoint" if directory.exists() and not sibling.exists() else sibling
