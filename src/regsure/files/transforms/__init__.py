"""Readers and writers of transform files, one module for each format."""
