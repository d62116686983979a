"""Tuned experts: a gated product and a down product, in each of which the routed ones run with the shared one."""

from torch import Tensor

from rorqual.kernels.cuda import kernel
from rorqual.kernels.cuda.gemm import batch_size, gemm
from rorqual.kernels.cuda.gemv import few_tokens, gemv, gemv_experts
from rorqual.kernels.cuda.linear import multiply
from rorqual.kernels.cuda.product import Routing, product
from rorqual.kernels.cuda.tiles import BITS
from rorqual.kernels.experts import SwiGLU


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, routed: SwiGLU, shared: SwiGLU, *, invariant: bool = False
) -> Tensor:
    assert routed.gate.count
    terms = (x.new_zeros if routed.partial else x.new_empty)(len(x), chosen.shape[1] + 1, x.shape[1])
    routing = Routing(chosen, weights, partial=routed.partial)
    fill_terms(x, routing, routed.gate.count, routed, shared, terms, invariant=invariant)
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
) -> None:
    """Write the terms of those of `count` experts that are present. `offsets` are `product`'s, for all three."""
    assert routing.chosen.is_contiguous() and routing.weights.is_contiguous()
    # All buffers come first: memory freed between two launches that overlap could be handed to the second.
    shared_hidden = x.new_empty(len(x), 0 if shared is None else shared.gate.rows)
    hidden = x.new_empty(routing.chosen.numel(), routed.gate.rows)
    few = not invariant and len(x) <= few_tokens(max(x.shape[1], routed.gate.rows), x.device)
    if not few:
        routing = _sort_pairs(routing, count, routed)
    up = product(x, (routed.gate, routed.up), hidden, limit=routed.limit, routing=routing, offsets=offsets[:2])
    down = product(hidden, (routed.down,), terms.flatten(0, 1), routing=routing, offsets=offsets[2:])
    if shared is None:
        for each in up, down:
            (gemv if few else gemm)(each)
        return
    shared_up = product(x, (shared.gate, shared.up), shared_hidden, limit=shared.limit)
    for dense, sparse in (shared_up, up), (product(shared_hidden, (shared.down,), terms[:, -1]), down):
        if few:
            gemv_experts(dense, sparse)
        else:
            multiply(dense, invariant=invariant)
            gemm(sparse, alongside=True)


def _sort_pairs(routing: Routing, count: int, routed: SwiGLU) -> Routing:
    """A batch has room for twice an expert's fair share, so that most experts are read only once."""
    chosen, total = routing.chosen, routing.chosen.numel()
    batch = batch_size(2 * total / count, BITS[routed.gate.storage], True, chosen.device)
    pairs, batches = chosen.new_empty(total), chosen.new_empty(1 + min(total, total // batch + count), 4)
    threads = min(1024, -(-total // 32) * 32)
    launch = kernel("sort_pairs", "sort_pairs", EXPERTS=count, SPARSE=routing.partial)
    launch(1, threads, chosen, total, batch, pairs, batches, routing.places)
    return routing._replace(batch=batch, pairs=pairs, batches=batches)
