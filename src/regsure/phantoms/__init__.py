"""Procedural anatomy and simulated scanners, for the demo, the tests and the benchmarks."""
