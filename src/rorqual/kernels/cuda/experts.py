"""Tuned experts: a gated product and a down product, in each of which the routed ones run with the shared one."""

import torch
from torch import Tensor

from rorqual.kernels.cuda import kernel, scratch, target
from rorqual.kernels.cuda.gemm import batch_size, gemm
from rorqual.kernels.cuda.gemv import few_tokens, gemv, gemv_experts
from rorqual.kernels.cuda.product import Product, Routing, product
from rorqual.kernels.cuda.quantise_inputs import is_worth_quantising, quantise_inputs
from rorqual.kernels.cuda.tiles import BITS
from rorqual.kernels.experts import SwiGLU

EARLY_TOKENS = 256
"""Up to here routing costs latency, not bandwidth, so the shared expert runs alongside it."""
NARROW = 1024
"""Wider experts are sorted even for two tokens. For these, the launches cost more than the weights."""


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, routed: SwiGLU, shared: SwiGLU, *, invariant: bool = False
) -> Tensor:
    """The kernel launched just before this call must not be the one that wrote `x`; it is the router's."""
    assert routed.gate.count
    terms = (x.new_zeros if routed.partial else x.new_empty)(len(x), chosen.shape[1] + 1, x.shape[1])
    routing = Routing(chosen, weights, partial=routed.partial)
    fill_terms(x, routing, routed.gate.count, routed, shared, terms, invariant=invariant, x_is_ready=True)
    return terms


def fill_terms(
    x: Tensor,
    routing: Routing,
    count: int,
    routed: SwiGLU,
    shared: SwiGLU | None,
    terms: Tensor,
    offsets: tuple[int, ...] = (),
    *,
    invariant: bool = False,
    x_is_ready: bool = False,
) -> None:
    """Write the terms of those of `count` experts that are present. `offsets` are `product`'s, for all three."""
    assert routing.chosen.is_contiguous() and routing.weights.is_contiguous()
    few = not invariant and len(x) <= unsorted_tokens(max(x.shape[1], routed.gate.rows), x.device)
    # Offloaded experts come a few at a time, and each call would go over all the inputs.
    quantises = shared is not None and not (invariant or offsets) and is_worth_quantising(x, *routed[:3], *shared[:3])
    alongside = not few and not quantises and len(x) <= EARLY_TOKENS and target(x.device).hopper
    # All buffers come first: memory freed between two launches that overlap could be handed to the second.
    hidden = x.new_empty(routing.chosen.numel(), routed.gate.rows)
    shared_hidden = _shared_hidden(x, 0 if shared is None else shared.gate.rows, alongside)
    if not few:
        routing = _sort_pairs(routing, count, routed, early=alongside and x_is_ready)

    def launch(dense: Product | None, sparse: Product) -> None:
        if dense is None:
            (gemv if few else gemm)(sparse)
        elif few:
            gemv_experts(dense, sparse)
        else:
            gemm(dense, invariant=invariant, alongside=alongside)
            gemm(sparse)

    inputs = quantise_inputs(x) if quantises else x
    launch(
        shared and product(inputs, (shared.gate, shared.up), shared_hidden, limit=shared.limit),
        product(inputs, (routed.gate, routed.up), hidden, limit=routed.limit, routing=routing, offsets=offsets[:2]),
    )
    own, others = (quantise_inputs(each, in_place=True) if quantises else each for each in (shared_hidden, hidden))
    launch(
        shared and product(own, (shared.down,), terms[:, -1]),
        product(others, (routed.down,), terms.flatten(0, 1), routing=routing, offsets=offsets[2:]),
    )


def unsorted_tokens(width: int, device: torch.device) -> int:
    """Up to this many, each pair of token and expert reads the expert for itself."""
    return min(few_tokens(width, device), 8 if width <= NARROW else 1)


def _shared_hidden(x: Tensor, width: int, alongside: bool) -> Tensor:
    if not alongside or not width:
        return x.new_empty(len(x), width)
    return scratch.reserved(x.device, "hidden", EARLY_TOKENS * width // 2).view(x.dtype).view(-1, width)[: len(x)]


def _sort_pairs(routing: Routing, count: int, routed: SwiGLU, early: bool) -> Routing:
    """A batch has room for twice an expert's fair share, so that most experts are read only once."""
    chosen, total = routing.chosen, routing.chosen.numel()
    batch = batch_size(2 * total / count, BITS[routed.gate.storage], True, chosen.device)
    pairs, batches = chosen.new_empty(total), chosen.new_empty(1 + min(total, total // batch + count), 4)
    threads = min(1024, -(-total // 32) * 32)
    launch = kernel("sort_pairs", "sort_pairs", EXPERTS=count, SPARSE=routing.partial)
    ready = scratch.reserved(chosen.device, "sorted", 1) if early else None
    launch(1, threads, chosen, total, batch, pairs, batches, routing.places, ready)
    return routing._replace(batch=batch, pairs=pairs, batches=batches, ready=ready)
