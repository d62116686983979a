"""Decode steps at a few fixed batch sizes, each of which is one CUDA graph on a GPU.

A step is padded to the next size with tokens at position -1, which leave no trace. All graphs share one memory pool, so
a step's results hold only until the next step is queued.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.cache.step import Run, describe
from rorqual.cache.transfers import stage
from rorqual.kernels.rings import Tokens


class Sampled(NamedTuple):
    logits: Tensor
    """fp32 [rows, vocabulary]"""
    tokens: Tensor
    """int32 [rows]"""
    logprobs: Tensor
    """fp32 [rows]"""


def bucket_sizes(largest: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96, …, `largest`."""
    sizes = [1, 2, 4, 8, *(size << doublings for doublings in range(largest.bit_length()) for size in (16, 24))]
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    def __init__(self, largest: int, device: torch.device) -> None:
        self._sizes, self._device = bucket_sizes(largest), device
        self._fields: dict[int, Tensor] = {}
        """int32 [6, size]: the input of each graph."""
        self.captured: dict[int, tuple[torch.cuda.CUDAGraph, Sampled]] = {}
        self.replays = 0
        if device.type == "cuda":
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def run(self, decode: Callable[[Tokens], Sampled], runs: list[Run]) -> Sampled:
        """Queue `decode`, which must be the same every time, for runs of one token. Padding comes last."""
        size = next(size for size in self._sizes if size >= len(runs))
        if size not in self._fields:
            self._prepare(decode, size)
        self._fields[size].copy_(stage(describe(runs, size), self._device), non_blocking=True)
        if self._device.type != "cuda":
            return decode(Tokens(*self._fields[size]))
        graph, sampled = self.captured[size]
        graph.replay()
        self.replays += 1
        return sampled

    def _prepare(self, decode: Callable[[Tokens], Sampled], size: int) -> None:
        fields = torch.zeros(len(Tokens._fields), size, dtype=torch.int32, device=self._device)
        tokens = Tokens(*fields)
        tokens.position.fill_(-1)
        decode(tokens)  # Compiling kernels and uploading constants can't be captured, so a step of padding does both.
        if self._device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                sampled = decode(tokens)
            self.captured[size] = graph, sampled
        self._fields[size] = fields
