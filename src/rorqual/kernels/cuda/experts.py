"""Tuned experts: four products, of which each routed one runs alongside its shared one."""

from torch import Tensor

from rorqual.kernels.cuda import kernel
from rorqual.kernels.cuda.product import Routing, batch_size, few_tokens, multiply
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
    """Write the terms of those of `count` experts that are present. `offsets` are `multiply`'s, for all three."""
    assert routing.chosen.is_contiguous() and routing.weights.is_contiguous()
    # All buffers come first: memory freed between two launches that overlap could be handed to the second.
    shared_hidden = x.new_empty(len(x), 0 if shared is None else shared.gate.rows)
    hidden = x.new_empty(routing.chosen.numel(), routed.gate.rows)
    routing = routing._replace(alongside=shared is not None)
    if invariant or len(x) > few_tokens(x.shape[1], x.device):
        routing = _sort_pairs(routing, count, routed)
    if shared is not None:
        multiply(x, (shared.gate, shared.up), shared_hidden, limit=shared.limit, invariant=invariant)
    multiply(x, (routed.gate, routed.up), hidden, limit=routed.limit, routing=routing, offsets=offsets[:2])
    if shared is not None:
        multiply(shared_hidden, (shared.down,), terms[:, -1], invariant=invariant)
    multiply(hidden, (routed.down,), terms.flatten(0, 1), routing=routing, offsets=offsets[2:])


def _sort_pairs(routing: Routing, count: int, routed: SwiGLU) -> Routing:
    """A batch has room for twice an expert's fair share, so that most experts are read only once."""
    chosen, total = routing.chosen, routing.chosen.numel()
    batch = batch_size(2 * total / count, routed.gate, True, chosen.device)
    pairs, batches = chosen.new_empty(total), chosen.new_empty(1 + min(total, total // batch + count), 4)
    threads = min(1024, -(-total // 32) * 32)
    launch = kernel("sort_pairs", "sort_pairs", EXPERTS=count, SPARSE=routing.partial)
    launch(1, threads, chosen, total, batch, pairs, batches, routing.places)
    return routing._replace(batch=batch, pairs=pairs, batches=batches)
