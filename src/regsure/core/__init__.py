"""Errors, progress, validation, verdicts, parallel execution and array storage."""
