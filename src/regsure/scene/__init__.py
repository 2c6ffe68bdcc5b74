"""Runs jobs on MRML nodes. This package converts between Slicer's RAS coordinates and the library's LPS."""
