"""Trading time for memory: a layer keeps only its input, and runs again in the backward pass."""

import contextlib
import copy
import functools
from collections.abc import Iterator

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rorqual.cache.memory import Unpacked
from rorqual.cache.step import Step
from rorqual.model.layer import Layer
from rorqual.model.streams import Streams
from rorqual.model.transformer import Transformer


@contextlib.contextmanager
def recomputing(model: Transformer) -> Iterator[None]:
    for layer in model.layers:
        layer.forward = functools.partial(_forward, layer)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for layer in model.layers:
            del layer.forward


def _forward(layer: Layer, x: Tensor, streams: Streams, step: Step) -> None:
    """A layer changes its streams and its step, so the second run is given copies from before the first."""
    streams_before, step_before = copy.copy(streams), copy.copy(step)
    step_before.observer = step_before.tail = None  # Nothing is counted twice.
    first = [(streams, step)]

    def run(x: Tensor) -> None:
        if first:
            return Layer.forward(layer, x, *first.pop())
        memory = step_before.memory = copy.copy(step_before.memory)
        assert isinstance(memory, Unpacked)
        memory.windows = memory.windows.copy()
        memory.windows[layer.attn.layer] = memory.new_window(len(x))
        return Layer.forward(layer, x, streams_before, step_before)

    checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
