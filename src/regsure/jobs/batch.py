"""Runs any job for one pair on a CSV list of pairs: a result directory for each, and one table of them all."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from ..api.options import FILE_KINDS, OptionSpec, validate_arguments, validate_options
from ..core.errors import InputError, raise_input_errors
from ..core.progress import Progress, ProgressCallback
from ..core.task_runner import MAX_SMALL_IMAGE_VOXEL_COUNT, TaskRunner
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.image_files import read_raw_image
from ..files.manifests import NAME_COLUMN_ALIASES, is_manifest, read_manifest
from ..files.names import build_display_names, build_file_stems, get_file_stem
from ..files.paths import split_selectors
from ..files.records import RESULT_FILE, read_json
from ..images.grid import Grid
from ..results.batch import BatchResult, BatchRow
from ..results.findings import decode_findings
from ..version import __version__
from .job_spec import PAIR_SIDES, JobSpec
from .registry import load_job

logger = logging.getLogger(__name__)

MAX_PAIR_COUNT = 10_000  # Keeps the report, which lists every pair four times, within a few megabytes.
THUMBNAIL_SUFFIX = ".thumbnail"  # Of a file beside the result of each pair in the checkpoint.
MAX_FILES_PER_FLAG = 3  # Enough for a chain of a warp, an affine and an initial transform.
COLUMN_SYNONYMS = {
    "fixed": ("fixed image", "reference"),
    "moving": ("moving image", "floating"),
    "initial": ("initial transform",),
    "name": (*NAME_COLUMN_ALIASES, "pair"),
}


@dataclass(frozen=True)
class _ListedPair:
    """One row of the list. ``files`` holds its paths by column, and ``settings`` its other values by flag."""

    name: str
    is_named_in_list: bool
    files: Mapping[str, Path]
    settings: Mapping[str, Any]


@validate_options
def run_batch(
    job_name: str,
    pair_list: Path,
    flag_values: Mapping[str, Any],
    *,
    checkpoint: Path,
    executor: Executor | None = None,
    at_once: int | None = None,
    progress: ProgressCallback | None = None,
) -> BatchResult:
    """Run the job ``job_name`` on each pair of ``pair_list``.

    ``flag_values`` apply to every pair, unless the list has a column of the same name. Each result is written to
    ``checkpoint`` under a hash of its inputs, so a repeated run computes only the pairs that are missing there.
    """
    job, progress_range = load_job(job_name), Progress(progress)
    validate_arguments(job.function, job.convert_flags(flag_values))
    pairs = _read_pairs(job, pair_list, flag_values)
    runner = TaskRunner(executor) if at_once is None else TaskRunner(executor, at_once)
    keys, has_small_images = _hash_pairs(job, pairs, runner, progress_range.create_subrange(0, 0.05))
    directories = [checkpoint.absolute() / key for key in keys]
    pending = {
        directory: pair
        for directory, pair in zip(directories, pairs, strict=True)
        if not (directory / RESULT_FILE).exists()
    }
    logger.info("Running %s on %d of %d pairs", job_name, len(pending), len(pairs))
    tasks = ((job_name, pair, directory) for directory, pair in pending.items())
    outcomes = replace(runner, use_threads=has_small_images).run_tasks(
        _run_pair, tasks, len(pending), progress_range.create_subrange(0.05, 1), "Processing the pairs"
    )
    error_messages = dict(zip(pending, outcomes, strict=True))
    if all(error_messages.get(directory) for directory in directories):  # An option that suits no pair, for example.
        raise InputError(error_messages[directories[0]])
    rows, pair_directories = [], {}
    for pair, directory, file_stem in zip(
        pairs, directories, build_file_stems([pair.name for pair in pairs]), strict=True
    ):
        rows.append(row := _build_row(pair, directory, f"pairs/{file_stem}", error_messages.get(directory)))
        if row.directory is not None:
            pair_directories[row.directory] = directory
    input_paths = tuple(split_selectors(path)[0] for pair in pairs for path in pair.files.values())
    return replace(BatchResult.from_rows(job_name, rows, pair_directories), input_paths=input_paths)


BATCH_JOB = JobSpec("pairs", run_batch)


def _read_pairs(job: JobSpec, pair_list: Path, flag_values: Mapping[str, Any]) -> list[_ListedPair]:
    if not is_manifest(pair_list):
        raise InputError(
            f"Only one input was given ({pair_list}). Give a fixed and a moving image, or a CSV list of pairs."
        )
    file_flags = [flag.name for flag in job.flags if flag.kind in FILE_KINDS]
    column_names = [name for flag in job.flags if flag.name in file_flags for name in _list_column_names(flag)]
    titles = {name: (name.replace("_", " "), *COLUMN_SYNONYMS.get(name, ())) for name in (*column_names, "name")}
    rows = read_manifest(pair_list, "list of pairs", titles, PAIR_SIDES)
    if len(rows) > MAX_PAIR_COUNT:
        raise InputError(f"The list has {len(rows):,} pairs, over the limit of {MAX_PAIR_COUNT:,}. Split it.")
    settings = {name: value for name, value in flag_values.items() if name not in file_flags}
    shared_files = {name: flag_values[name] for name in file_flags if flag_values.get(name)}
    if any(isinstance(value, list) for value in shared_files.values()):
        raise InputError(
            "A list of pairs cannot be combined with further arguments. Give each pair's files in a column."
        )
    names = [row.name or f"{get_file_stem(row.files['moving'])} to {get_file_stem(row.files['fixed'])}" for row in rows]
    return [
        # The paths are absolute, because a worker may have another working directory.
        _ListedPair(
            name=name,
            is_named_in_list=bool(row.name),
            files={flag_name: Path(path).absolute() for flag_name, path in (shared_files | row.files).items()},
            settings=settings,
        )
        for row, name in zip(rows, build_display_names(rows, names), strict=True)
    ]


def _list_column_names(flag: OptionSpec) -> list[str]:
    """Return the columns for ``flag``. One that takes several files, such as a chain, has numbered further ones."""
    further_count = MAX_FILES_PER_FLAG - 1 if flag.many else 0
    return [flag.name, *(f"{flag.name}_{index + 2}" for index in range(further_count))]


def _hash_pairs(
    job: JobSpec, pairs: Sequence[_ListedPair], runner: TaskRunner, progress: Progress
) -> tuple[list[str], bool]:
    """Read every file once. Return a hash of each pair's contents and settings, and whether all images are small."""
    image_flags = {flag.name for flag in job.flags if flag.kind == "image"}
    tasks: dict[Path, tuple[Path, bool, str]] = {}
    for pair in pairs:
        for flag_name, path in pair.files.items():
            description = f"{_describe_flag(flag_name)} of the pair {pair.name!r}"
            tasks.setdefault(path, (path, flag_name in image_flags, description))
    outcomes = list(runner.run_tasks(_hash_file, tasks.values(), len(tasks), progress, "Reading the images"))
    raise_input_errors([outcome for outcome in outcomes if isinstance(outcome, str)])
    file_hashes = dict(zip(tasks, outcomes, strict=True))
    keys = []
    for pair in pairs:
        contents = sorted((flag_name, file_hashes[path]) for flag_name, path in pair.files.items())
        identity = repr((__version__, job.name, contents, sorted(pair.settings.items())))
        keys.append(hashlib.sha256(identity.encode()).hexdigest()[:24])
    return keys, all(int(outcome[1]) <= MAX_SMALL_IMAGE_VOXEL_COUNT for outcome in outcomes)


def _describe_flag(flag_name: str) -> str:
    return f"{flag_name} image" if flag_name in PAIR_SIDES else flag_name.replace("_", " ")


def _hash_file(path: Path, is_image: bool, description: str, progress: Progress) -> tuple[str, int] | str:
    """Return the hash and the voxel count of a file, or the message that says why it cannot be used."""
    try:
        if is_image:
            image = read_raw_image(path, description)
            return _hash_image(image), image.GetNumberOfPixels()
        digest = hashlib.sha256(path.suffix.encode())
        for file_path in sorted(path.glob("*.json")) if path.is_dir() else [path]:
            digest.update(file_path.read_bytes())
    except InputError as error:
        return str(error)
    except OSError as error:
        return f"The {description} ({path}) cannot be opened: {error.strerror}. Check the path."
    return digest.hexdigest(), 0


def _run_pair(job_name: str, pair: _ListedPair, directory: Path, progress: Progress) -> str | None:
    """Save one pair's result, or return the message with which its inputs were refused."""
    job = load_job(job_name)
    flag_values = dict(pair.settings)
    for flag in job.flags:
        if paths := [pair.files[name] for name in _list_column_names(flag) if name in pair.files]:
            flag_values[flag.name] = paths if flag.many else paths[0]
    try:
        result = job.run(job.convert_flags(flag_values), progress)
    except InputError as error:
        return str(error)
    directory.parent.mkdir(parents=True, exist_ok=True)
    directory.with_suffix(THUMBNAIL_SUFFIX).write_text(result.create_thumbnail() or "")
    result.save(directory, overwrite=True)  # A failure here, such as a full disk, stops the whole list.
    return None


def _build_row(pair: _ListedPair, directory: Path, relative_directory: str, error_message: str | None) -> BatchRow:
    """Build the row of ``pair``. A directory can identify a patient, and so can the files of a pair with a name."""
    fixed_name, moving_name = (
        None if pair.is_named_in_list else get_file_stem(pair.files[side]) for side in PAIR_SIDES
    )
    if error_message is None:
        record = read_json(directory / RESULT_FILE, "pair's result")
        findings, values = decode_findings(record), record["summary"]
    else:
        for flag_name, path in sorted(pair.files.items(), key=lambda item: -len(str(item[1]))):
            replacement = _describe_flag(flag_name) if pair.is_named_in_list else path.name
            error_message = error_message.replace(str(path), replacement).replace(path.name, replacement)
        findings, values = (Finding(FindingCode.INPUT_REFUSED, Verdict.FAILED, error_message, {}),), {}
    return BatchRow(
        name=pair.name,
        fixed=fixed_name,
        moving=moving_name,
        findings=findings,
        values=values,
        directory=relative_directory if error_message is None else None,
        thumbnail=(directory.with_suffix(THUMBNAIL_SUFFIX).read_text() or None) if error_message is None else None,
    )


def _hash_image(image: sitk.Image) -> str:
    """Return a hash of the voxels and the geometry."""
    digest = hashlib.sha256(sitk.GetArrayViewFromImage(image).data)
    digest.update(repr((image.GetPixelID(), Grid.from_image(image).get_itk_geometry())).encode())
    return digest.hexdigest()
