"""The set of operations for a CPU."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from rorqual.kernels.cpu.attention import attend
from rorqual.kernels.cpu.compressor import pool_groups
from rorqual.kernels.cpu.engram import gate_streams, hash_ngrams
from rorqual.kernels.cpu.experts import experts, route
from rorqual.kernels.cpu.indexer import block_scores, index_scores, locate, top_k
from rorqual.kernels.cpu.linear import grouped_linear, linear
from rorqual.kernels.cpu.norm import norm
from rorqual.kernels.cpu.records import store
from rorqual.kernels.cpu.rings import keep, look_back
from rorqual.kernels.cpu.sampling import sample
from rorqual.kernels.cpu.streams import read_streams, write_streams
from rorqual.kernels.table import Kernels

P = ParamSpec("P")
R = TypeVar("R")


def _without_gradients(operation: Callable[P, R]) -> "staticmethod[P, R]":
    """Its twin runs instead while gradients are enabled."""
    twin: Callable[P, R] = getattr(Kernels, operation.__name__)

    @functools.wraps(operation)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (twin if torch.is_grad_enabled() else operation)(*args, **kwargs)

    return staticmethod(run)


class CpuKernels(Kernels):
    """For fp32 activations, whose products' inputs are not quantised."""

    linear = _without_gradients(linear)
    grouped_linear = _without_gradients(grouped_linear)
    norm = _without_gradients(norm)
    read_streams = _without_gradients(read_streams)
    write_streams = _without_gradients(write_streams)
    look_back = staticmethod(look_back)
    keep = _without_gradients(keep)
    store = _without_gradients(store)
    pool_groups = _without_gradients(pool_groups)
    index_scores = _without_gradients(index_scores)
    top_k = _without_gradients(top_k)
    block_scores = _without_gradients(block_scores)
    locate = staticmethod(locate)
    attend = _without_gradients(attend)
    route = _without_gradients(route)
    experts = _without_gradients(experts)
    hash_ngrams = staticmethod(hash_ngrams)
    gate_streams = _without_gradients(gate_streams)
    sample = _without_gradients(sample)
