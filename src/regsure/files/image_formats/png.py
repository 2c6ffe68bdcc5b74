"""PNG files with a grey and an alpha channel, which SimpleITK cannot read. It reads all other PNG files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..paths import InputPath
from ..stored_image import StoredImage

_COLOUR_TYPE_OFFSET = 25  # Bytes from the start of the file, in the IHDR chunk (PNG specification, 11.2.2).
_GREY_WITH_ALPHA = b"\x04"


def is_grey_with_alpha(path: Path) -> bool:
    """Return whether ``path`` is a PNG file of colour type 4."""
    with path.open("rb") as stream:
        header = stream.read(_COLOUR_TYPE_OFFSET + 1)
    return header.startswith(b"\x89PNG") and header[_COLOUR_TYPE_OFFSET:] == _GREY_WITH_ALPHA


def read_grey_channel(source: InputPath) -> StoredImage:
    """Read the grey channel as an 8-bit image with unit spacing."""
    from PIL import Image

    try:
        with Image.open(source.path) as picture:
            return StoredImage(sitk.GetImageFromArray(np.array(picture.getchannel(0))))
    except Image.DecompressionBombError as error:
        raise source.build_error(f"is too large to decode ({error}). Save it without its alpha channel.") from error
    except (OSError, SyntaxError) as error:
        raise source.build_truncation_error() from error
