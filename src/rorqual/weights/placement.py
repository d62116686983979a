"""How much memory there is, and host memory that a GPU can read."""

import contextlib
import math
import mmap
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from rorqual.errors import CapacityError

_PORTABLE_AND_MAPPED = 3


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still allocate on a GPU, or in RAM."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    # A container's limit is not in the machine's totals. Its file cache can be dropped, so only the rest counts.
    with contextlib.suppress(OSError, ValueError, KeyError):
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


def require_memory(name: str, device: torch.device, device_bytes: int, host_bytes: int) -> None:
    """Refuse a model that does not fit, before anything is downloaded or read."""
    needs = [(device_bytes, free_memory(device), "GPU memory" if device.type == "cuda" else "RAM")]
    if host_bytes:
        needs.append((host_bytes, free_memory(torch.device("cpu")), "RAM for its Engram tables"))
    if any(needed > free for needed, free, _ in needs):
        parts = " and ".join(
            f"{gibibytes(needed)} of {what} ({gibibytes(free)} is free)" for needed, free, what in needs
        )
        raise CapacityError(f"{name} does not fit: it needs {parts}. Free some memory, or use a smaller model.")


def host_table(shape: tuple[int, ...], reader: torch.device) -> Tensor:
    """Uninitialised uint8 in RAM, pinned if its reader is a GPU.

    PyTorch's own pinned allocator rounds sizes up to a power of two, which would waste 39 GB on a released table.
    """
    memory = np.frombuffer(mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE), np.uint8)  # Whole pages of its own.
    if reader.type == "cuda":
        runtime = torch.cuda.cudart()
        with torch.cuda.device(reader):
            if int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE_AND_MAPPED)):
                raise CapacityError(f"Can't pin {gibibytes(memory.nbytes)} of RAM for an Engram table.")
        weakref.finalize(memory, _unpin, memory.ctypes.data, reader).atexit = False
    return torch.from_numpy(memory).view(shape)


def _unpin(address: int, reader: torch.device) -> None:
    torch.cuda.synchronize(reader)  # A queued kernel may still read it.
    torch.cuda.cudart().cudaHostUnregister(address)
