"""What a device can do at best. Measure it before a model is loaded, while its memory is free."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rorqual.weights.placement import free_memory

ROW_VALUES = 4096


@dataclass(frozen=True)
class Limits:
    read_bytes_per_second: float
    product_flops: float
    """Operations a second, for long enough that a GPU reaches its power limit."""
    product_dtype: str


def measure_limits(device: torch.device) -> Limits:
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu and torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    # Far more than any cache holds, and enough to hide the start and end of each kernel.
    read = _read_rate(device, min(2**32 if on_gpu else 2**29, free_memory(device) // 2))
    torch.cuda.empty_cache()  # Or a lasting workspace of cuBLAS could be cut from that buffer, and so hold all of it.
    products = _product_rate(device, dtype, 8192 if on_gpu else 1024)
    torch.cuda.empty_cache()
    return Limits(read, products, str(dtype).removeprefix("torch."))


def _read_rate(device: torch.device, nbytes: int) -> float:
    """The best of several ways through a buffer, because none is the fastest on every device."""
    rows = torch.ones(max(1, nbytes // (8 * ROW_VALUES)) * 2, ROW_VALUES, device=device)
    first, second = rows.chunk(2)
    passes: list[Callable[[], object]] = [
        rows.sum,
        lambda: rows.sum(1),
        lambda: torch.dot(first.flatten(), second.flatten()),
        lambda: torch.mv(rows, rows[0]),
        lambda: second.copy_(first),
    ]
    calls = 8 if device.type == "cuda" else 1
    return rows.nbytes / min(_seconds_a_call(read, calls, device) for read in passes for _ in range(3))


def _product_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    # Random values, since zeros draw less power and so run faster than any model can.
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)

    def multiply() -> None:
        torch.mm(left, right.T, out=out)

    multiply()
    calls = max(1, round(0.5 / _seconds_a_call(multiply, 2, device)))
    return 2 * size**3 / _seconds_a_call(multiply, calls, device)


def _seconds_a_call(call: Callable[[], object], calls: int, device: torch.device) -> float:
    _synchronise(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _synchronise(device)
    return (time.perf_counter() - start) / calls


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
