"""The little device memory that outlives a launch. Each thread has its own, since its launches are in order.

It is never freed, because graphs refer to it, and is made by the eager run that comes before any capture.
"""

import functools
import threading

import torch
from torch import Tensor

TICKETS = 1 << 14


def tickets(device: torch.device, purpose: str) -> Tensor:
    """int32 [TICKETS]: counters by which blocks learn who finished last. They are zero between launches."""
    return reserved(device, purpose, TICKETS).view(torch.int32)


def reserved(device: torch.device, purpose: str, count: int) -> Tensor:
    """fp32 [count] that the allocator never hands to anyone else, so it can be written while an earlier kernel runs."""
    return _zeros(threading.get_ident(), device, purpose, count)


@functools.cache
def _zeros(thread: int, device: torch.device, purpose: str, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float32, device=device)
