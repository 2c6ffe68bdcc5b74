"""Point file formats, one module each. ``files.point_files`` chooses among them."""
