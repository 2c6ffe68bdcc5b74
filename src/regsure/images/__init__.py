"""Grids, arrays and transforms in memory: the layer that every method builds on."""
