"""Readers and writers of images, transforms, points, tables and result directories."""

import locale
import sys

if sys.platform == "win32":
    # SimpleITK passes paths to the C runtime as UTF-8, which decodes them by LC_CTYPE. Setting it on import covers
    # the library, the command and every worker process.
    locale.setlocale(locale.LC_CTYPE, ".UTF-8")
