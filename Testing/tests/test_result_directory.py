"""The writer saves a result whole or not at all, and destroys nothing but an earlier result of the same kind."""

import errno
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from regsure import InputError
from regsure.core.errors import convert_allocation_errors
from regsure.core.table import Table
from regsure.files.records import build_record
from regsure.files.result_directory import (
    BACKUP_DIRECTORY,
    check_output_directory,
    write_result_directory,
    write_single_file,
)


def write_result(directory, text, format_name="linear", extra_files=(), **options):
    files = {"a.txt": text, "nested/b.txt": text, **dict(extra_files), "result.json": build_record(format_name, 1)}
    return write_result_directory(directory, files, **options)


def read_tree(directory):
    """Return the content of every file, and ``None`` for every directory, hidden ones included."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


@pytest.fixture
def earlier(tmp_path):
    """A directory with a result and a file of the user's."""
    directory = write_result(tmp_path / "out", "earlier", extra_files={"obsolete/c.txt": "earlier"})
    (directory / "notes.txt").write_text("the user's")
    return directory


def test_overwrite_replaces_all_of_the_earlier_result_and_nothing_else(earlier):
    with pytest.raises(InputError, match="--overwrite"):
        write_result(earlier, "new")
    write_result(earlier, "new", overwrite=True)
    tree = read_tree(earlier)
    assert json.loads(tree.pop("result.json"))["files"] == ["a.txt", "nested/b.txt", "result.json"]
    assert tree == {"a.txt": b"new", "nested": None, "nested/b.txt": b"new", "notes.txt": b"the user's"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format_name": "elastic"}, r"another kind \(linear\)"),
        ({"extra_files": {"notes.txt": "new"}}, "notes.txt, which is not part of a RegSure result"),
        ({"input_paths": ["a.txt"]}, "belongs to an input"),
        ({"input_paths": ["obsolete/c.txt"]}, "belongs to an input"),
        ({"input_paths": ["obsolete"]}, "belongs to an input"),
        ({"input_paths": ["../link"]}, "belongs to an input"),
    ],
)
def test_overwrite_is_refused_for_other_kinds_foreign_files_and_inputs(earlier, options, message):
    os.link(earlier / "a.txt", earlier.parent / "link")
    expected = read_tree(earlier.parent)
    options = options | {"input_paths": [earlier / name for name in options.get("input_paths", ())]}
    with pytest.raises(InputError, match=message):
        write_result(earlier, "new", overwrite=True, **options)
    assert read_tree(earlier.parent) == expected


def test_another_programs_result_file_is_neither_replaced_nor_followed(tmp_path):
    (tmp_path / "data.csv").write_text("the user's")
    (tmp_path / "result.json").write_text(json.dumps({"files": ["data.csv"]}))
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match="not part of a RegSure result"):
        write_result(tmp_path, "new", overwrite=True)
    assert read_tree(tmp_path) == expected


def test_listed_files_outside_the_directory_are_kept(earlier):
    outside = earlier.parent / "outside.txt"
    outside.write_text("the user's")
    record = build_record("linear", 1, files=["a.txt", "nested/b.txt", "../outside.txt", str(outside)])
    (earlier / "result.json").write_text(json.dumps(record))
    write_result(earlier, "new", overwrite=True)
    assert outside.exists()


@pytest.mark.parametrize("directory_exists", [False, True])
def test_of_two_interleaved_runs_one_is_whole_and_the_other_refused(tmp_path, directory_exists):
    directory = tmp_path if directory_exists else tmp_path / "out"

    def run_second_job():
        write_result(directory, "second")
        return "first"

    with pytest.raises(InputError, match="Another run"):
        write_result(directory, "first", extra_files={"c.txt": run_second_job})
    contents = {Path(name).name: content for name, content in read_tree(tmp_path).items() if content}
    assert contents.keys() == {"a.txt", "b.txt", "result.json"}
    assert contents["a.txt"] == contents["b.txt"] == b"second"


def test_a_run_is_refused_while_another_replaces_the_result(earlier):
    (earlier / BACKUP_DIRECTORY).mkdir()
    expected = read_tree(earlier)
    with pytest.raises(InputError, match="Another run"):
        write_result(earlier, "new", overwrite=True)
    assert read_tree(earlier) == expected


def test_a_full_disk_leaves_the_earlier_result_and_no_other_file(earlier):
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = read_tree(earlier.parent)
    for directory in (earlier, earlier.parent / "new"):
        with pytest.raises(InputError, match="No space left on device"):
            write_result(directory, "new", extra_files={"c.txt": fill_disk}, overwrite=True)
    assert read_tree(earlier.parent) == expected


def test_a_locked_file_is_named_and_the_earlier_result_is_kept(earlier, monkeypatch):
    replace_file = os.replace

    def replace_unless_open(source, destination):  # As Windows does for a file that another program has open.
        if source == earlier / "nested/b.txt":
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        replace_file(source, destination)

    expected = read_tree(earlier)
    monkeypatch.setattr(os, "replace", replace_unless_open)
    with pytest.raises(InputError, match=r"b\.txt is open in another program"):
        write_result(earlier, "new", overwrite=True)
    assert read_tree(earlier) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("file/out", "inside, a file"), ("x" * 300, "cannot be written"), ("a\udcffb", "not a valid UTF-8 path")],
    ids=["inside a file", "too long", "undecodable"],
)
def test_an_unusable_directory_is_refused_before_the_work(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        check_output_directory(tmp_path / name, ["linear"], overwrite=False)
    check_output_directory(tmp_path / "new" / "usable", ["linear"], overwrite=False)
    assert read_tree(tmp_path) == {"file": b""}


FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys
import numpy as np, SimpleITK as sitk
from regsure import InputError
from regsure.files.result_directory import write_single_file

image = sitk.GetImageFromArray(np.random.default_rng(0).random((200, 200, 2)), isVector=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for name, content in {"a.nii.gz": image, "a.h5": sitk.DisplacementFieldTransform(sitk.Image(image))}.items():
    try:
        write_single_file(f"{sys.argv[1]}/{name}", content)
    except InputError as error:
        print(error)
"""


def test_a_file_size_limit_gives_a_message_and_no_truncated_file(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-B", "-c", FILE_SIZE_LIMIT_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert process.stdout.count("Raise the file size limit") == 2
    assert read_tree(tmp_path) == {}


def test_a_failed_allocation_in_itk_is_a_memory_error():
    with pytest.raises(MemoryError), convert_allocation_errors():
        sitk.Image([1 << 19] * 3, sitk.sitkUInt8)
    with pytest.raises(RuntimeError), convert_allocation_errors():
        sitk.Image([2, 2], sitk.sitkUInt8).SetSpacing([1.0])


def test_a_single_file_is_replaced_only_with_overwrite_and_never_if_an_input(tmp_path):
    path = write_single_file(tmp_path / "a.txt", "earlier")
    with pytest.raises(InputError, match="--overwrite"):
        write_single_file(path, "new")
    with pytest.raises(InputError, match="belongs to an input"):
        write_single_file(path, "new", overwrite=True, input_paths=[path])
    write_single_file(path, "new", overwrite=True)
    assert read_tree(tmp_path) == {"a.txt": b"new"}


def test_a_compressed_image_is_one_gzip_member_that_nibabel_reads(tmp_path):
    values = np.random.default_rng(0).random((40, 128, 128), np.float32)
    values[20:] = 7
    path = write_single_file(tmp_path / "a.nii.gz", sitk.GetImageFromArray(values))
    np.testing.assert_array_equal(nibabel.load(path).get_fdata().T, values)
    decompressor = zlib.decompressobj(31)
    assert len(decompressor.decompress(path.read_bytes())) == 352 + values.nbytes
    assert decompressor.eof and not decompressor.unused_data


def test_text_stays_text_in_a_spreadsheet():
    assert Table(["name", "value"], [["=1+1", -2.5]]).to_csv().splitlines()[1] == "'=1+1,-2.5"
