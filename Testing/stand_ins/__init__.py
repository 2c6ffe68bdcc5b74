"""Stand-ins for the parts of the Slicer application that ``slicer-core`` lacks. Qt and MRML themselves are real."""
