"""Polls for a condition that another process or thread makes true."""

import time

import pytest

MAX_ATTEMPT_COUNT = 30_000  # A limit on attempts and not on time, so that a busy machine does not fail a test.
POLL_INTERVAL_SECONDS = 0.01


def wait_until(condition):
    """Return once ``condition()`` is true, or fail the test."""
    for _ in range(MAX_ATTEMPT_COUNT):
        if condition():
            return
        time.sleep(POLL_INTERVAL_SECONDS)
    pytest.fail(f"The condition was false in all {MAX_ATTEMPT_COUNT} attempts.")
