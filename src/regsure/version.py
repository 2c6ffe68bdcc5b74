"""The release number; kept in source because Slicer installs no package metadata."""

__version__ = "0.2.0"
