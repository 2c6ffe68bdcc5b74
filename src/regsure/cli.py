"""The ``regsure`` command. Its subcommands and flags are derived from the functions in the job registry."""

from __future__ import annotations

import argparse
import glob
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .api.options import OptionSpec
from .core.errors import OUT_OF_MEMORY_MESSAGE, InputError, convert_allocation_errors
from .core.progress import ProgressCallback
from .core.verdict import Verdict
from .jobs.job_spec import PAIR_SIDES, WORKER_FLAGS, JobSpec
from .jobs.registry import JOB_FUNCTIONS, load_job
from .version import __version__

EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED = 2, 3, 130
COMMANDS_WITHOUT_REPORT = ("apply", "convert-transform")
# A transform stays text, because its path can follow a prefix such as `inverse:`.
ARGUMENT_TYPES = {"image": Path, "file": Path, "transform": str, "text": str, "float": float, "int": int}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with ``arguments``, by default those of the process, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if sys.platform == "win32":  # Its shells pass wildcards on unexpanded.
        arguments = expand_wildcards(arguments)
    flag_values = vars(_build_parser(arguments).parse_args(arguments))
    job = load_job(flag_values.pop("command"))
    output_path, overwrite = flag_values.pop("output"), flag_values.pop("overwrite")
    # SIGTERM unwinds the stack as Ctrl-C does, so that partly written files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            _print_log(flag_values.pop("verbose")),
            _open_progress_bar(flag_values.pop("quiet")) as progress,
            convert_allocation_errors(),
        ):
            lines, verdict = _run_job(job, flag_values, output_path, overwrite, progress)
    except InputError as error:
        print(f"regsure: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except MemoryError:
        print(f"regsure: {OUT_OF_MEMORY_MESSAGE}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("regsure: cancelled.", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(*lines, f"Written to {output_path}", sep="\n", flush=True)
    except BrokenPipeError:  # The reader has exited, as `head` does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return EXIT_FAILED if verdict == Verdict.FAILED else 0


def expand_wildcards(arguments: Sequence[str]) -> list[str]:
    """Replace each argument that contains ``*`` or ``?`` by its sorted matches, if any. Brackets are literal."""
    expanded = []
    for argument in arguments:
        matches = glob.glob(argument.replace("[", "[[]")) if "*" in argument or "?" in argument else []
        expanded += sorted(matches) or [argument]
    return expanded


def _run_job(
    job: JobSpec, flag_values: dict[str, Any], output_path: Path, overwrite: bool, progress: ProgressCallback | None
) -> tuple[list[str], Verdict | None]:
    """Run ``job`` on its inputs or on a list of pairs. Return the lines to print and the verdict."""
    title = flag_values.pop("title", None)
    if job.has_parameter("output"):
        job.run(job.convert_flags(flag_values) | {"output": output_path, "overwrite": overwrite}, progress)
        return [], None
    if _accepts_pair_list(job) and flag_values["moving"] is None:
        from .jobs.batch import BATCH_JOB

        worker_arguments = {flag.name: flag_values.pop(flag.name) for flag in WORKER_FLAGS}
        pair_list = flag_values.pop("fixed")
        arguments = {"job_name": job.name, "pair_list": pair_list, "flag_values": flag_values, **worker_arguments}
        job = BATCH_JOB
    else:
        arguments = job.convert_flags(flag_values)
        if not job.has_parameter("executor") and any(flag.name in arguments for flag in WORKER_FLAGS):
            raise InputError("--processes and --scheduler are for a CSV list of pairs. For one pair, leave them out.")
    summary = job.run_to_directory(arguments, output_path, overwrite, progress, title).build_summary()
    return [summary.format_text()], summary.verdict


def _accepts_pair_list(job: JobSpec) -> bool:
    return tuple(option.name for option in job.options[:2]) == PAIR_SIDES


@contextmanager
def _print_log(verbose: bool) -> Iterator[None]:
    """Print the library's warnings to standard error and, if ``verbose``, its decisions too."""
    logger, handler = logging.getLogger(__package__), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("regsure: %(message)s"))
    printed_warnings: set[str] = set()

    def is_new_record(record: logging.LogRecord) -> bool:
        """Reject a repeated warning. A reader repeats its own, because groups and series read each file many times."""
        if record.levelno < logging.WARNING:
            return True
        is_new = record.getMessage() not in printed_warnings
        printed_warnings.add(record.getMessage())
        return is_new

    handler.addFilter(is_new_record)
    previous_level = logger.level
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def _open_progress_bar(quiet: bool) -> Iterator[ProgressCallback | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(total=1.0, leave=False, bar_format="{percentage:3.0f}% |{bar:24}| {desc}") as bar:

        def update_bar(fraction: float, step: str) -> None:
            bar.n = fraction
            bar.set_description_str(step)

        yield update_bar


def _build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="regsure", description="Medical image registration that says how far to trust it."
    )
    parser.add_argument("--version", action="version", version=f"regsure {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # Only the requested job is imported, to keep start-up short.
    for name in arguments[:1] if arguments and arguments[0] in JOB_FUNCTIONS else JOB_FUNCTIONS:
        job = load_job(name)
        _add_job_arguments(subparsers.add_parser(name, help=job.help, description=job.help), job)
    return parser


def _add_job_arguments(parser: argparse.ArgumentParser, job: JobSpec) -> None:
    flags = job.flags
    if _accepts_pair_list(job):
        fixed, moving, *flags = *flags, *WORKER_FLAGS
        parser.add_argument("fixed", type=Path, help=f"{fixed.help} Alone, a CSV list of pairs.")
        parser.add_argument("moving", type=Path, nargs="?", help=moving.help)
    for flag in flags:
        _add_flag(parser, flag)
    metavar = "FILE" if job.has_parameter("output") else "DIRECTORY"
    parser.add_argument("-o", "--output", type=Path, required=True, metavar=metavar, help="Where to write the result.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier result of the same kind.")
    if job.name not in COMMANDS_WITHOUT_REPORT:
        parser.add_argument("--title", help="The name of the case, for the heading of the report.")
    parser.add_argument("-v", "--verbose", action="store_true", help="Print the algorithms' decisions.")
    parser.add_argument("-q", "--quiet", action="store_true", help="Show no progress bar.")


def _add_flag(parser: argparse.ArgumentParser, flag: OptionSpec) -> None:
    name = flag.name if flag.positional else "--" + flag.name.replace("_", "-")
    help_text = flag.format_help().replace("%", "%%")
    if flag.kind == "flag":
        parser.add_argument(name, action="store_true", default=None, help=help_text)
        return
    settings: dict[str, Any] = {"type": flag.parse or ARGUMENT_TYPES[str(flag.kind)]}
    if flag.positional and not flag.required:
        settings["nargs"] = "*" if flag.many else "?"
    elif flag.many:
        settings["nargs"] = "+"
    if not flag.positional:
        settings["required"] = flag.required
    parser.add_argument(name, help=help_text, **settings)
