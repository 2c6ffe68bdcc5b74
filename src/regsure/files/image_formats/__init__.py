"""Image readers other than DICOM, one module for each format. ``files.image_files`` dispatches to them."""
