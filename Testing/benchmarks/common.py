"""Utilities for all benchmarks: the data directory, timing, peak memory and Markdown tables."""

import itertools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIGURES = ROOT / "docs" / "figures"


def get_data_directory(name):
    """Return the path of a real data set. They lie outside the project, in the directory ``REGSURE_DATA``."""
    directory = Path(os.environ.get("REGSURE_DATA", "data")) / name
    if not directory.exists():
        sys.exit(f"{directory} does not exist. Set REGSURE_DATA to the directory that holds the data sets.")
    return directory


def time_call(function, *arguments, **options):
    """Return the call's result and its wall time in seconds."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def read_peak_megabytes():
    """Read this process's peak resident memory, on Linux. ``getrusage`` would include that of its parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3


def run_in_new_process(function, *arguments):
    """Return the call's result and the peak memory of its process in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result(), pool.submit(read_peak_megabytes).result()


def print_table(columns, rows):
    for cells in itertools.chain([columns, ["---"] * len(columns)], rows):
        print(
            "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
            flush=True,
        )
    print(flush=True)
