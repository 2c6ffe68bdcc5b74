"""The array store, the task runner, choice validation and verdicts."""

import pickle
import threading

import numpy as np
import pytest

from regsure import Cancelled, InputError
from regsure.core import array_store
from regsure.core.array_store import ArrayStore, DiskArray
from regsure.core.parallel import map_in_threads
from regsure.core.progress import Progress
from regsure.core.task_runner import TaskRunner
from regsure.core.validation import validate_choice
from regsure.core.verdict import Finding, FindingCode, Verdict, combine_verdicts

ENTRY = {
    "field": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "score": np.array(0.5),
    "mask": np.eye(3, dtype=bool),
}


def assert_entries_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_store_reads_selected_arrays_and_survives_pickling():
    with ArrayStore() as store:
        store["entry"] = ENTRY
        assert_entries_equal(store.read("entry", "ma"), {"mask": ENTRY["mask"]})
        serialised = pickle.dumps(store)
    with pickle.loads(serialised) as copy:
        assert_entries_equal(copy["entry"], ENTRY)


def test_checkpoint_drops_only_its_truncated_entry(tmp_path):
    path = tmp_path / "checkpoint"
    with ArrayStore(path, "job") as store:
        store["complete"] = store["truncated"] = ENTRY
    path.write_bytes(path.read_bytes()[:-1])
    with ArrayStore(path, "job") as store:
        assert "truncated" not in store
        assert_entries_equal(store["complete"], ENTRY)
    with ArrayStore(path, "another job") as store:
        assert "complete" not in store


def test_checkpoint_never_replaces_another_file(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("user data")
    with pytest.raises(InputError, match="some other file"):
        ArrayStore(path)
    assert path.read_text("utf-8") == "user data"


def test_arrays_over_the_memory_budget_are_sliced_from_disk(monkeypatch):
    monkeypatch.setattr(array_store, "MEMORY_BUDGET_BYTES", 1000)
    values = np.arange(100.0)
    with ArrayStore() as store:
        in_memory, on_disk = store.put(values), store.put(-values)
        assert in_memory is values
        assert isinstance(on_disk, DiskArray)
        np.testing.assert_array_equal(on_disk[17:40], -values[17:40])


@pytest.mark.parametrize("use_threads", [False, True])
def test_task_runner_keeps_order_and_bounds_pending_tasks(use_threads):
    started = []

    def square(value):
        started.append(value)
        return value**2

    runner = TaskRunner(max_pending_count=3, use_threads=use_threads)
    for index, value in enumerate(runner.map_items(square, range(20), Progress(), "Squaring")):
        assert value == index**2
        assert len(started) <= index + 3


def test_task_runner_runs_inline_inside_the_thread_pool():
    def compare_threads(_):
        runner = TaskRunner(use_threads=True)
        return set(runner.map_items(lambda _: threading.get_ident(), range(4), Progress(), "")) == {
            threading.get_ident()
        }

    assert all(map_in_threads(compare_threads, range(16)))


def test_task_runner_stops_when_cancelled():
    progress = Progress(lambda fraction, step: fraction < 0.5)
    with pytest.raises(Cancelled, match="Counting"):
        list(TaskRunner(use_threads=True).map_items(abs, range(10), progress, "Counting"))


def test_choices_ignore_case_and_separators():
    assert validate_choice("metric", " Local NCC", ["ncc", "local-ncc"]) == "local-ncc"
    with pytest.raises(InputError, match=r"`metric` is 3.*ncc, local-ncc"):
        validate_choice("metric", 3, ["ncc", "local-ncc"])


def test_verdict_is_the_worst_severity():
    findings = [Finding(FindingCode.LOW_OVERLAP, Verdict(name), "", {}) for name in ("check", "failed", "ok")]
    assert [combine_verdicts(findings[:stop]) for stop in range(4)] == ["ok", "check", "failed", "failed"]
