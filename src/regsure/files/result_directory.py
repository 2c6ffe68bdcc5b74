"""Writes a result directory atomically, without destroying any file that is not part of an earlier result.

Each run writes to its own hidden staging directory. If the output directory does not exist, one rename publishes the
result. Otherwise the run takes a lock, moves the earlier result aside, moves the new one in, and on failure undoes it.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from .file_writer import FileContent, write_file
from .paths import PathLike
from .records import RESULT_FILE, get_format_name

type OutputFiles = Mapping[str, FileContent | Callable[[], FileContent]]
"""Relative file names and their contents. A callable is called when its file is written, to bound memory."""

BACKUP_DIRECTORY = ".regsure-replaced"  # Holds the earlier result during a replacement. Creating it takes the lock.


def check_output_directory(
    directory: PathLike, format_names: Collection[str], overwrite: bool, input_paths: Iterable[Path] = ()
) -> None:
    """Raise `InputError` if a result of one of ``format_names`` cannot be written to ``directory``.

    A command calls this before its work starts. Nothing remains on disk.
    """
    directory = Path(directory)
    with _report_write_errors(directory):
        _list_replaced_files(directory, format_names, [RESULT_FILE], overwrite, list(input_paths))
        existing_parent = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        probe_root = existing_parent / _build_staging_name(directory)
        new_names = directory.absolute().relative_to(existing_parent.absolute()).parts
        try:
            probe_root.joinpath(*(name for name in new_names if name != "..")).mkdir(parents=True)
        finally:
            shutil.rmtree(probe_root, ignore_errors=True)


def write_result_directory(
    directory: PathLike,
    files: OutputFiles,
    *,
    overwrite: bool = False,
    input_paths: Iterable[Path] = (),
) -> Path:
    """Write ``files``, either all or none.

    Parameters
    ----------
    directory : path
        The output directory. It may exist and hold unrelated files.
    files : mapping
        The contents by file name. That of ``result.json`` is from `build_record`, and gains the list of ``files``.
    overwrite : bool
        Whether to replace an earlier result that has the same format.
    input_paths : iterable of Path
        Files and directories that are never replaced or deleted.
    """
    directory, input_paths = Path(directory), list(input_paths)
    file_names = sorted(files, key=lambda name: name == RESULT_FILE)
    record = {**_resolve_content(files[RESULT_FILE]), "files": file_names}

    def list_replaced_files() -> list[str]:
        return _list_replaced_files(directory, [str(get_format_name(record))], file_names, overwrite, input_paths)

    with _report_write_errors(directory):
        list_replaced_files()
        staging_parent = directory if directory.exists() else directory.parent
        staging_directory = staging_parent / _build_staging_name(directory)
        staging_directory.mkdir(parents=True)
        try:
            for name in file_names:
                _create_subdirectories(staging_directory, name)
                write_file(staging_directory / name, record if name == RESULT_FILE else _resolve_content(files[name]))
            if not _rename_if_absent(staging_directory, directory):
                with _lock_directory(directory) as backup_directory:
                    _replace_files(directory, list_replaced_files(), backup_directory, file_names, staging_directory)
        except OSError:
            if not staging_directory.exists():
                raise InputError(_describe_concurrent_run(directory)) from None
            raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    _remove_other_staging_directories(directory)
    return directory


def write_single_file(
    path: PathLike, content: FileContent, *, overwrite: bool = False, input_paths: Iterable[Path] = ()
) -> Path:
    """Write one file atomically. It replaces an existing file only with ``overwrite``, and never an input."""
    path = Path(path)
    with _report_write_errors(path, "output file"):
        check_output_file(path, overwrite, input_paths)
        staging_directory = path.parent / _build_staging_name(path)
        staging_directory.mkdir(parents=True)
        try:
            write_file(staging_directory / path.name, content)
            os.replace(staging_directory / path.name, path)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return path


def check_output_file(path: Path, overwrite: bool, input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if writing ``path`` would replace an input or, without ``overwrite``, any file."""
    _check_inputs_are_kept([path], input_paths)
    if os.path.lexists(path) and not overwrite:
        raise InputError(
            f"The output file ({path}) exists. Choose another name, or allow replacing it with --overwrite "
            "(in Python, overwrite=True)."
        )


def _resolve_content(content: FileContent | Callable[[], FileContent]) -> Any:
    return content() if callable(content) else content


@contextlib.contextmanager
def _report_write_errors(path: Path, description: str = "output directory") -> Iterator[None]:
    """Convert an unusable path and any ``OSError`` to `InputError`."""
    path_text = str(path.absolute())
    # ITK aborts the process on a path that is not valid UTF-8.
    if "\0" in path_text or path_text.encode(errors="replace").decode() != path_text:
        raise InputError(f"The {description} ({path_text!a}) is not a valid UTF-8 path. Choose another name.")
    try:
        yield
    except OSError as error:
        remedies = {
            errno.ENOSPC: "Free disk space, or choose another directory",
            errno.EDQUOT: "Free disk space, or choose another directory",
            errno.EFBIG: "Raise the file size limit (ulimit -f), or choose another file system",
        }
        remedy = remedies.get(error.errno or 0, "Choose another directory")
        raise InputError(
            f"The {description} ({path}) cannot be written: {error.strerror or error}. {remedy}."
        ) from error


def _list_replaced_files(
    directory: Path, format_names: Collection[str], file_names: Iterable[str], overwrite: bool, input_paths: list[Path]
) -> list[str]:
    """Return the names of the earlier result's files, ``result.json`` first, if writing ``file_names`` is allowed."""
    if any(os.path.lexists(path) and not path.is_dir() for path in (directory, *directory.parents)):
        raise InputError(f"The output directory ({directory}) is, or lies inside, a file. Choose a directory.")
    earlier_format, earlier_names = _read_earlier_result(directory)
    conflicts = [name for name in file_names if os.path.lexists(directory / name)]
    if earlier_format is not None and earlier_format not in format_names:
        raise InputError(
            f"The output directory ({directory}) holds a result of another kind ({earlier_format}), which "
            "--overwrite does not replace. Choose another directory."
        )
    _check_inputs_are_kept([directory / name for name in (*conflicts, *earlier_names)], input_paths)
    if foreign_names := sorted(set(conflicts) - set(earlier_names)):
        raise InputError(
            f"The output directory ({directory}) already holds {foreign_names[0]}, which is not part of a RegSure "
            "result and is never replaced. Move that file, or choose another directory."
        )
    if earlier_names and not overwrite:
        raise InputError(
            f"The output directory ({directory}) already holds a result. Choose another directory, or allow "
            "replacing it with --overwrite (in Python, overwrite=True)."
        )
    return earlier_names


def _read_earlier_result(directory: Path) -> tuple[str | None, list[str]]:
    """Return the format of the RegSure result in ``directory`` and the names of its files that exist there."""
    try:
        record = json.loads((directory / RESULT_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None, []
    format_name = get_format_name(record)
    if format_name is None:
        return None, []
    listed_names = record["files"] if isinstance(record.get("files"), list) else []
    names = dict.fromkeys([RESULT_FILE, *map(str, listed_names)])
    return format_name, [name for name in names if is_file_inside(directory, name)]


def is_file_inside(directory: Path, name: str) -> bool:
    """Return whether ``name`` is the relative path of a file that lies in ``directory``, not behind a linked one."""
    path = directory / name
    is_relative = not Path(name).anchor and ".." not in Path(name).parts
    return is_relative and path.is_file() and path.parent.resolve().is_relative_to(directory.resolve())


def _check_inputs_are_kept(replaced_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if a replaced file is an input, or lies in an input directory, under any of its names."""

    def identify_file(path: Path) -> tuple[int, int] | Path:
        status = path.stat()
        return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # Some network drives give no inode.

    inputs = {identify_file(path): path for path in input_paths if os.path.exists(path)}
    for path in filter(os.path.exists, replaced_paths):
        parent = path.parent.resolve()
        for candidate in (path, parent, *parent.parents):
            if (input_path := inputs.get(identify_file(candidate))) is not None:
                raise InputError(
                    f"Writing the result would replace {path}, which belongs to an input ({input_path}). "
                    "Choose another output directory."
                )


def _build_staging_name(directory: Path, suffix: str | None = None) -> str:
    """Return a hidden name with a prefix for ``directory``, and by default a unique suffix."""
    directory_hash = zlib.crc32(os.fsencode(directory.absolute().name))
    return f".regsure-partial-{directory_hash:08x}-{suffix or uuid.uuid4().hex[:12]}"


def _create_subdirectories(root: Path, file_name: str) -> None:
    """Create the parents of ``file_name`` under ``root``, but never ``root``: another run may have removed it."""
    for parent in reversed(Path(file_name).parents[:-1]):
        (root / parent).mkdir(exist_ok=True)


def _rename_if_absent(source: Path, destination: Path) -> bool:
    """Rename a directory atomically. Return ``False`` if ``destination`` exists, or another run creates it first."""
    if destination.exists():
        return False
    try:
        source.rename(destination)
    except OSError:
        if not destination.exists():
            raise
        return False
    return True


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[Path]:
    """Exclude other runs from ``directory``, and yield an empty backup directory in it."""
    backup_directory = directory / BACKUP_DIRECTORY
    try:
        backup_directory.mkdir()
    except FileExistsError:
        raise InputError(
            f"{_describe_concurrent_run(directory)} If no run is active, one was killed, and {backup_directory} holds "
            "files of the earlier result: remove it."
        ) from None
    try:
        yield backup_directory
    except BaseException:
        _remove_empty_directories(backup_directory)  # A file that could not be moved back stays here.
        raise
    shutil.rmtree(backup_directory, ignore_errors=True)


def _replace_files(
    directory: Path, earlier_names: list[str], backup_directory: Path, new_names: list[str], staging_directory: Path
) -> None:
    """Move the earlier files out and the new files in. On any failure, reverse the completed moves.

    ``result.json`` leaves first and arrives last, so that a mixture of files never looks like a result.
    """
    moves = [(directory, backup_directory, name) for name in earlier_names]
    moves += [(staging_directory, directory, name) for name in new_names]
    with contextlib.ExitStack() as rollback:
        for source, destination, name in moves:
            _create_subdirectories(destination, name)
            try:
                os.replace(source / name, destination / name)
            except PermissionError as error:
                raise InputError(
                    f"The file {directory / name} is open in another program or write-protected, so the earlier "
                    "result was kept. Close the file and run again."
                ) from error
            rollback.callback(os.replace, destination / name, source / name)
        rollback.pop_all()
    for parent in sorted({parent for name in earlier_names for parent in Path(name).parents[:-1]}, reverse=True):
        with contextlib.suppress(OSError):
            (directory / parent).rmdir()


def _remove_empty_directories(root: Path) -> None:
    for path, _, _ in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _remove_other_staging_directories(directory: Path) -> None:
    """Remove what killed runs left. A run that is still writing to ``directory`` is then refused."""
    for parent in (directory, directory.absolute().parent):
        with contextlib.suppress(OSError):
            for path in list(parent.glob(_build_staging_name(directory, "*"))):
                # The rename is atomic, so a live run cannot publish a partly deleted directory.
                shutil.rmtree(path.rename(parent / _build_staging_name(directory)))


def _describe_concurrent_run(directory: Path) -> str:
    return f"Another run is writing to the output directory ({directory}). Give each run its own directory."
