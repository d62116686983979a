"""The memory through which a step tells the host what a layer asks of its experts, and gets the host's terms back.

Every layer uses the same. That is safe because the host waits for each layer's request before it answers.
"""

import contextlib
import math
import time

import numpy as np
import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.kernels.ferry import Asked
from rorqual.weights.placement import host_table

Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]
POLL_SECONDS = 1e-3
"""Polling holds Python's lock, and would never notice a fault of the device."""


class Mailbox:
    """Pinned, for steps of up to `tokens`. The host can compute for those of up to `host_tokens`."""

    def __init__(
        self,
        config: Config,
        tokens: int,
        host_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        polled: bool = False,
    ) -> None:
        """If `polled`, a request comes with a flag, which costs the GPU less than an event and fits in a graph."""
        self.host_tokens, self._device = host_tokens, device
        self.tensors = {
            name: host_table((math.prod(shape) * kind.itemsize,), device).view(kind).view(shape)
            for name, (shape, kind) in self.shapes(config, tokens, host_tokens, dtype).items()
        }
        self.x, self.chosen, self.weights, self.results, self.pairs = map(_array, self.tensors.values())
        """NumPy's views, with bf16 as its bits. `results` and `pairs` are those of `collect`."""
        self.ready = host_table((8,), device).view(torch.int64).zero_() if polled else None
        self.flag = None if self.ready is None else self.ready.numpy()
        self.posted = torch.cuda.Event() if device.type == "cuda" and not polled else None
        self.count_address = self.tensors["pairs"].data_ptr()
        self.filled = 0
        """The rows of `results` that are complete or under way."""

    @staticmethod
    def shapes(config: Config, tokens: int, host_tokens: int, dtype: torch.dtype) -> Shapes:
        active = _most_active(config)
        return {
            "x": ((host_tokens, config.hidden_size), dtype),
            "chosen": ((tokens * active,), torch.int32),
            "weights": ((tokens * active,), torch.float32),
            "results": ((host_tokens * active, config.hidden_size), dtype),
            "pairs": ((1 + host_tokens * active,), torch.int32),
        }

    def asked(self, tokens: int, active: int) -> Asked:
        return _asked(self.tensors, tokens if tokens <= self.host_tokens else 0, tokens, active)

    def clear(self) -> None:
        self.filled = self.pairs[0] = 0

    def withdraw(self) -> None:
        """A request has been posted that nobody will read."""
        if self.flag is not None:
            with contextlib.suppress(RuntimeError):
                # A capture has posted nothing, and would be spoilt by waiting.
                if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                    torch.cuda.current_stream(self._device).synchronize()
            self.flag[0] = 0

    def read(self, tokens: int, active: int, first_key: int, begun: int) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Wait for a layer's request. Returns the uses of each key, and its pairs if the host can compute them.

        The first `begun` rows of its results may be under way already.
        """
        if self.posted is not None:
            self.posted.synchronize()
        elif (flag := self.flag) is not None:
            end = time.perf_counter() + POLL_SECONDS
            while not flag.item(0) and time.perf_counter() < end:
                pass
            if not flag.item(0):
                torch.cuda.current_stream(self._device).synchronize()
            flag[0] = 0
        if not begun:
            self.clear()
        self.filled = begun
        chosen, pairs = self.chosen[: tokens * active], dict[int, list[int]]()
        if tokens > self.host_tokens:
            counts = np.bincount(chosen + 1)[1:].tolist()
            return {key: count for key, count in enumerate(counts, first_key) if count}, pairs
        for pair, expert in enumerate(chosen.tolist()):  # For a few tokens, NumPy would take several times as long.
            if expert >= 0:
                pairs.setdefault(first_key + expert, []).append(pair)
        return {key: len(own) for key, own in pairs.items()}, pairs


class Desk:
    """A decode step's inputs and terms on the device, which the host needs between two graphs.

    They have one place for all layers and sizes, since what the host's work closes over is kept with its graph.
    """

    def __init__(self, config: Config, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        shapes = self.shapes(config, tokens, dtype).items()
        self._tensors = {name: torch.empty(shape, dtype=kind, device=device) for name, (shape, kind) in shapes}

    @staticmethod
    def shapes(config: Config, tokens: int, dtype: torch.dtype) -> Shapes:
        inputs = {
            name: each for name, each in Mailbox.shapes(config, tokens, tokens, dtype).items() if name in Asked._fields
        }
        return inputs | {"terms": ((tokens * (_most_active(config) + 1), config.hidden_size), dtype)}

    def asked(self, tokens: int, active: int) -> Asked:
        return _asked(self._tensors, tokens, tokens, active)

    def terms(self, tokens: int, active: int) -> Tensor:
        return self._tensors["terms"][: tokens * (active + 1)].view(tokens, active + 1, -1)


def total_bytes(shapes: Shapes) -> int:
    return sum(math.prod(shape) * kind.itemsize for shape, kind in shapes.values())


def _asked(tensors: dict[str, Tensor], rows: int, tokens: int, active: int) -> Asked:
    chosen, weights = (tensors[name][: tokens * active].view(tokens, active) for name in ("chosen", "weights"))
    return Asked(tensors["x"][:rows], chosen, weights)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _most_active(config: Config) -> int:
    return max(config.num_experts_per_tok, config.dspark_num_experts_per_tok if config.has_drafter else 0)
