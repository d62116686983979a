"""Reading a long context that the system has not cached, past its cache.

Through the cache, the memory for each byte is faulted in twice, which can take longer than the disk does.
This is only a short cut: whatever is unusual is left to `Files.read`, which says what is wrong.
"""

import contextlib
import mmap
import os
from collections.abc import Sequence

from rorqual.stores.entries import Data
from rorqual.stores.files import Files, header_of, opened
from rorqual.stores.records import MAX_HEADER_BYTES, DamageError, check_data

BUFFER_BYTES = 4 << 20
"""The entries in one share it until the last is dropped. Huge pages would be slower in a virtual machine."""
LEAST_BYTES = 64 << 10
"""Smaller entries would waste too much of their room."""


def entries_in_buffer(data_bytes: int) -> int:
    """0 if entries of this size are not to be read in this way."""
    able = hasattr(os, "RWF_NOWAIT")  # Only Linux has it, and conda's Python lacks it even there.
    return BUFFER_BYTES // _room(data_bytes) if able and data_bytes >= LEAST_BYTES else 0


def read_cold(files: Files, names: Sequence[bytes], data_bytes: int) -> dict[bytes, Data]:
    """The sound entries among a buffer's worth. Nothing if the first is cached, since the others then will be too."""
    found: dict[bytes, Data] = {}
    if not _is_cold(files.path(names[0]), data_bytes):
        return found
    pages, room = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE), _room(data_bytes)
    for index, name in enumerate(names):
        memory = memoryview(pages)[index * room : (index + 1) * room]
        with contextlib.suppress(OSError, DamageError):
            with opened(files.path(name), os.O_DIRECT) as descriptor:
                memory = memory[: os.readv(descriptor, [memory])].toreadonly()
            record, at = header_of(bytes(memory[:MAX_HEADER_BYTES]), name)
            check_data(data := memory[at : at + record.data_bytes], record)
            found[name] = data
    return found


def _room(data_bytes: int) -> int:
    return -(-(MAX_HEADER_BYTES + data_bytes) // mmap.PAGESIZE) * mmap.PAGESIZE


def _is_cold(path: str, data_bytes: int) -> bool:
    """It asks about the end, because a miss makes the system read ahead."""
    try:
        with opened(path) as descriptor:
            os.preadv(descriptor, [bytearray(1)], data_bytes, os.RWF_NOWAIT)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
