"""Limits on input size. Readers check them against the header, before they allocate memory."""

from ..core.errors import InputError

MAX_VOXEL_COUNT = 2**31 - 1  # Run-length label maps index voxels with int32.
MAX_FRAME_COUNT = 2000  # A design limit of motion correction, which solves for all frames together.


def check_voxel_count(voxel_count: int, name: str) -> None:
    """Raise ``InputError`` unless ``voxel_count`` is from 1 to ``MAX_VOXEL_COUNT``."""
    if voxel_count > MAX_VOXEL_COUNT:
        raise InputError(
            f"The {name} has {voxel_count:,} voxels, over the limit of {MAX_VOXEL_COUNT:,}. "
            "If its header is correct, crop or downsample it."
        )
    if voxel_count <= 0:
        raise InputError(f"The {name} has no voxels. Choose an image that holds data.")


def check_frame_count(frame_count: int) -> None:
    """Raise ``InputError`` if ``frame_count`` exceeds ``MAX_FRAME_COUNT``."""
    if frame_count > MAX_FRAME_COUNT:
        raise InputError(f"The series has {frame_count:,} frames, over the limit of {MAX_FRAME_COUNT:,}. Split it.")
