"""Quick measurements of this machine, of only those rates that a plan depends on. They write to no file."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from rorqual.bench.limits import measure_limits
from rorqual.config import Config
from rorqual.loading import Loader
from rorqual.offload.files import ALIGNMENT, ShardFile
from rorqual.offload.form import Form
from rorqual.offload.queues import Reads, aligned_bytes, open_queue
from rorqual.offload.reader import Extent, Reader, room
from rorqual.planning.speed import count_experts
from rorqual.weights.checkpoint import Checkpoint
from rorqual.weights.placement import free_memory, host_table

_SPAN_SECONDS = 0.3
_POOL_BYTES = 1 << 31
"""Several times what a CPU's caches hold."""
_LEAST_SHARD_BYTES = 1 << 29
_PIECE_BYTES, _BATCH_READS = 64 << 20, 1024


def measure(loader: Loader) -> dict[str, float]:
    """Some fields of `speed.Rates`."""
    rates, source = {"gpu_bytes": measure_limits(loader.device).read_bytes_per_second}, loader.source
    if loader.experts is not None:
        rates |= {"bus_bytes": bus_rate(loader.device), "cpu_bytes": cpu_rate(source.config)}
    shards = list(source.directory.glob("*.safetensors")) if isinstance(source, Checkpoint) else []
    largest = max(filter(Path.is_file, shards), key=lambda path: path.stat().st_size, default=None)
    if largest is not None and largest.stat().st_size >= _LEAST_SHARD_BYTES:
        if count_experts(loader).disk:
            rates["disk_bytes"] = disk_rate(largest)
        if loader.rows is not None:
            rates["disk_reads"] = read_rate(largest)
    return rates


def bus_rate(device: torch.device) -> float:
    pinned = host_table((_PIECE_BYTES,), device)
    target = torch.empty_like(pinned, device=device)

    def copy(_: int) -> None:
        target.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize(device)

    return _PIECE_BYTES * _calls_a_second(copy)


def cpu_rate(config: Config, pool_bytes: int = _POOL_BYTES) -> float:
    """Of the FP4 kernel, on one token's experts at a time."""
    from rorqual.kernels.host import HostExperts  # Numba is slow to import.

    form, active = Form(config), config.num_experts_per_tok
    size, width = sum(form.sizes), form.mlp.gate.columns
    count = max(active, min(pool_bytes, free_memory(torch.device("cpu")) // 4) // size)
    pool = host_table((count, size), torch.device("cpu")).fill_(120)  # A sound scale, and sound codes too.
    addresses = pool.data_ptr() + size * np.arange(count)[:, None] + np.cumsum([0, *form.sizes[:-1]])
    x, out = np.ones((1, width), np.float32), np.empty((active, width), np.float32)
    with contextlib.closing(HostExperts(width, form.mlp.gate.rows, form.mlp.limit)) as kernel:

        def compute(call: int) -> None:
            chosen = addresses[(call * active + np.arange(active)) % count]
            kernel.start(x, np.zeros(active, np.int32), np.ones(active, np.float32), chosen, out)
            kernel.wait()

        return active * size * _calls_a_second(compute)


def disk_rate(shard: Path) -> float:
    size = min(_PIECE_BYTES, total := shard.stat().st_size)
    memory = aligned_bytes(room(size))
    with contextlib.closing(Reader([shard])) as reader:

        def read(call: int) -> None:
            reader.read([Extent(shard, call % (total // size) * size, size)], [memory.ctypes.data]).wait()

        return size * _calls_a_second(read)


def read_rate(shard: Path) -> float:
    memory, random = aligned_bytes(_BATCH_READS * ALIGNMENT), np.random.default_rng()
    lengths, blocks = np.full(_BATCH_READS, ALIGNMENT), shard.stat().st_size // ALIGNMENT
    with (
        contextlib.closing(ShardFile(shard)) as file,
        contextlib.closing(open_queue(memory, 1, _BATCH_READS, direct=file.direct)) as queue,
    ):

        def read(_: int) -> None:
            offsets = ALIGNMENT * random.integers(blocks, size=_BATCH_READS)
            queue.submit(0, [Reads(file, offsets, lengths, lengths.cumsum() - ALIGNMENT)])
            if (worst := int(queue.wait(0).min())) < 0:
                raise file.fault(OSError(-worst, os.strerror(-worst)))

        return _BATCH_READS * _calls_a_second(read)


def _calls_a_second(work: Callable[[int], None]) -> float:
    """`work` is given the number of its call. The first is not timed."""
    work(0)
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _SPAN_SECONDS or not calls:
        work(calls := calls + 1)
    return calls / seconds
