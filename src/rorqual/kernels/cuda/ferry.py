"""The tuned `post` and `collect`. They read and write pinned memory as they run, so a graph can hold them."""

import ctypes

from torch import Tensor

from rorqual.kernels.cuda import scratch
from rorqual.kernels.cuda.launch import Kernel, kernel
from rorqual.kernels.ferry import Asked

MOST_THREADS = 640
"""A released row is one piece for each, since every access to pinned memory takes a round trip over the bus."""
COLLECTING_BLOCKS = 32


def post(
    asked: Asked,
    position: Tensor,
    places: Tensor,
    host: Asked,
    kept: Asked,
    table: Tensor,
    terms: Tensor,
    ready: Tensor | None,
) -> None:
    assert all(each.is_contiguous() for each in (*asked, position, *host, *kept, terms))
    launch, threads = _kernel("post", terms)
    flag = ready, scratch.tickets(terms.device, "products")
    copies = _pointers(host), _pointers(kept)
    launch(len(terms), threads, _pointers(asked), position, places, len(places), *copies, table, terms, *flag)


def collect(results: Tensor, pairs: Tensor, terms: Tensor) -> None:
    launch, threads = _kernel("collect", terms)
    launch(min(COLLECTING_BLOCKS, len(terms) * (terms.shape[1] - 1)), threads, results, pairs, terms)


def _kernel(name: str, terms: Tensor) -> tuple[Kernel, int]:
    vectors = terms.shape[2] * terms.element_size() // 16
    return kernel("ferry", name, ACTIVE=terms.shape[1] - 1, VECTORS=vectors), min(MOST_THREADS, -(-vectors // 32) * 32)


def _pointers(asked: Asked) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * 3)(*(each.data_ptr() if each.numel() else None for each in asked))
