"""Benchmarks. Run one with ``Testing/benchmarks/run NAME``; the peers live in an environment of their own."""
