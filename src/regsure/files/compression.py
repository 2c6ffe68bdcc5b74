"""gzip on all cores. ITK's NIfTI writer uses one, at a level that takes longer than most registrations."""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

from ..core.parallel import THREAD_COUNT, map_in_threads

GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"  # RFC 1952: deflate, with no name, time or operating system.
BLOCK_SIZE_BYTES = 1 << 20  # 32 times deflate's window, so that independent blocks lose little compression.
BLOCKS_PER_THREAD = 4  # In memory at a time.
PROBE_SIZE_BYTES = 1 << 14  # The end of a block that is compressed to classify it. Not tuned.
NOISY_COMPRESSION_RATIO = 0.4  # Compressed over original size of the probe. Its origin is not recorded.


def compress_file(source_path: Path, target_path: Path) -> None:
    """Deflate blocks in parallel into one gzip member, as pigz does."""
    checksum = 0
    with source_path.open("rb") as source, target_path.open("wb") as target:
        target.write(GZIP_HEADER)
        while blocks := [
            block for _ in range(BLOCKS_PER_THREAD * THREAD_COUNT) if (block := source.read(BLOCK_SIZE_BYTES))
        ]:
            target.writelines(map_in_threads(_deflate_block, blocks))
            for block in blocks:
                checksum = zlib.crc32(block, checksum)
        final_block = zlib.compress(b"", wbits=-15)
        target.write(final_block + struct.pack("<II", checksum, source.tell() % 2**32))


def _deflate_block(block: bytes) -> bytes:
    """Deflate ``block`` to a whole number of bytes. Noisy voxels have few repeats, so only runs are searched for."""
    is_noisy = len(zlib.compress(block[-PROBE_SIZE_BYTES:], 1)) > NOISY_COMPRESSION_RATIO * PROBE_SIZE_BYTES
    strategy = zlib.Z_RLE if is_noisy else zlib.Z_DEFAULT_STRATEGY
    compressor = zlib.compressobj(1, wbits=-15, memLevel=9, strategy=strategy)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)
