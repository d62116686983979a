"""How many kernels a Reuse layer launches to decode one token, on the tuned path."""

import itertools
import statistics
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rorqual.config import Role
from rorqual.kernels.cuda import launches
from rorqual.model.transformer import Transformer


class _PyTorchKernels(TorchDispatchMode):
    """Counts the operations that touch values. Each is at least one kernel."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or "empty" in func.__name__)
        return func(*args, **kwargs or {})


def count_reuse_kernels(model: Transformer) -> int | None:
    """Ours and PyTorch's, from the end of the layer before to the layer's own. None if there is no such layer.

    A graph can't be watched, so this is one eager step, and nothing else may launch meanwhile. It is the median over
    the Reuse layers without Engram, which differ only if experts are offloaded.
    """
    config, totals, pytorch = model.config, list[int](), _PyTorchKernels()
    hooks = [
        layer.register_forward_hook(lambda *_: totals.append(launches.total() + pytorch.count))
        for layer in model.layers
    ]
    try:
        with torch.no_grad(), torch.cuda.device(model.device if model.device.type == "cuda" else -1), pytorch:
            model(torch.zeros(1, 1, dtype=torch.int64))
    finally:
        for hook in hooks:
            hook.remove()
    counts = [
        after - before
        for layer, (before, after) in enumerate(itertools.pairwise(totals), 1)
        if config.role(layer) is Role.REUSE and layer not in config.engram_layer_ids
    ]
    return statistics.median_high(counts) if counts else None
