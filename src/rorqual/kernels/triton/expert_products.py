"""The grouped products of the experts, on the rows that `pairs.py` sorts.

Inputs with a row for each token are gathered as they are read, and outputs are scattered to their pairs. A padding row
reads token 0 with a routing weight of zero, so it adds nothing to any gradient and no product masks its rows.

`inner` is [3, rows, INNER]: the gate's product, the up product, and the weighted SwiGLU of the two. Programs that share
rows are neighbours, so the rows come from memory once and an expert's matrices stay in L2.
"""

import triton
import triton.language as tl


@triton.jit
def _load(pointers: tl.tensor, along: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A tile of an axis that is summed over, with zeros past its end."""
    return tl.load(pointers) if SIZE % STEP == 0 else tl.load(pointers, mask=along < SIZE, other=0.0)


@triton.jit
def _matrix(routed: tl.tensor, shared: tl.tensor, group: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.where(group == 0, shared, routed + (group - 1).to(tl.int64) * SIZE)


@triton.jit
def _token(pair: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    return (tl.maximum(pair, 0) // TERMS).to(tl.int64)


@triton.jit
def _weight(weights: tl.tensor, pair: tl.tensor, group: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    routed = tl.load(weights + pair - pair // TERMS, mask=(pair >= 0) & (group > 0), other=0.0)
    return tl.where((pair >= 0) & (group == 0), 1.0, routed)


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, ...]:
    # Comparisons keep a NaN, which `tl.minimum` would hide.
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def expand(
    x: tl.tensor, weights: tl.tensor, gates: tl.tensor, ups: tl.tensor, shared_gate: tl.tensor, shared_up: tl.tensor,
    inner: tl.tensor, pairs: tl.tensor, end: tl.tensor, owners: tl.tensor, rows: tl.tensor, routed_limit: tl.tensor,
    shared_limit: tl.tensor, WIDTH: tl.constexpr, INNER: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `inner` from `x`. Half of a tile's columns are the gate's and half the up matrix's."""
    HALF: tl.constexpr = COLUMNS // 2
    ACROSS: tl.constexpr = (INNER + HALF - 1) // HALF
    tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * HALF
    if tile * ROWS >= tl.load(end):
        return
    row, both, depth = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    group, pair = tl.load(owners + tile), tl.load(pairs + row)
    gate_matrix = _matrix(gates, shared_gate, group, INNER * WIDTH)
    up_matrix = _matrix(ups, shared_up, group, INNER * WIDTH)
    left = x + _token(pair, TERMS)[:, None] * WIDTH + depth[None, :]
    lines = tl.where(both < HALF, gate_matrix, up_matrix) + (first + both % HALF) % INNER * WIDTH
    right = lines[None, :] + depth[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        a = _load(left + at, at + depth[None, :], WIDTH, DEPTH)
        b = _load(right + at, at + depth[:, None], WIDTH, DEPTH)
        total = tl.dot(a, b, total, input_precision="ieee")

    weight = _weight(weights, pair, group, TERMS)[:, None]
    gate, up = total.to(inner.dtype.element_ty).reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
    column, plane = first + tl.arange(0, HALF)[None, :], rows.to(tl.int64) * INNER
    out = inner + tile.to(tl.int64) * (ROWS * INNER) + (tl.arange(0, ROWS)[:, None] * INNER + column)
    inside = (column < INNER) | (INNER % HALF == 0)
    tl.store(out, gate, mask=inside)
    tl.store(out + plane, up, mask=inside)
    gate, up = _clamp(gate.to(tl.float32), up.to(tl.float32), tl.where(group == 0, shared_limit, routed_limit))
    tl.store(out + 2 * plane, weight * (gate * tl.sigmoid(gate)) * up, mask=inside)


@triton.jit
def contract(
    inner: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, shared_first: tl.tensor, shared_second: tl.tensor,
    terms: tl.tensor, pairs: tl.tensor, end: tl.tensor, owners: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr,
    INNER: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `terms` [pairs, WIDTH] with the product of one plane and the down matrix, which is the first.

    Going backward, it is the sum of two planes' products: with the gate and the up matrix, transposed.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = (INNER + DEPTH - 1) // DEPTH
    tile = tl.program_id(0) // ACROSS
    if tile * ROWS >= tl.load(end):
        return
    row, depth = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    group = tl.load(owners + tile)
    first = _matrix(firsts, shared_first, group, INNER * WIDTH)
    left = inner + row.to(tl.int64)[:, None] * INNER + depth[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if BACKWARD:
        second, plane = _matrix(seconds, shared_second, group, INNER * WIDTH), rows.to(tl.int64) * INNER
        within = depth[:, None] * WIDTH + column % WIDTH
        for step in range(2 * STEPS):
            at = step % STEPS * DEPTH
            a = _load(left + (step // STEPS * plane + at), at + depth[None, :], INNER, DEPTH)
            b = _load(tl.where(step < STEPS, first, second) + at * WIDTH + within, at + depth[:, None], INNER, DEPTH)
            total = tl.dot(a, b, total, input_precision="ieee")
    else:
        right = first + column % WIDTH * INNER + depth[:, None]
        for at in range(0, INNER, DEPTH):
            a = _load(left + at, at + depth[None, :], INNER, DEPTH)
            b = _load(right + at, at + depth[:, None], INNER, DEPTH)
            total = tl.dot(a, b, total, input_precision="ieee")
    pair = tl.load(pairs + row).to(tl.int64)[:, None]
    tl.store(terms + pair * WIDTH + column, total, mask=(pair >= 0) & (column < WIDTH))


@triton.jit
def expand_gradient(
    d_out: tl.tensor, weights: tl.tensor, downs: tl.tensor, shared_down: tl.tensor, inner: tl.tensor,
    d_inner: tl.tensor, d_weights: tl.tensor, pairs: tl.tensor, end: tl.tensor, owners: tl.tensor, rows: tl.tensor,
    routed_limit: tl.tensor, shared_limit: tl.tensor, WIDTH: tl.constexpr, INNER: tl.constexpr, TERMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `d_inner` [2, rows, INNER], and each tile of columns' share of `d_weights` [pairs, tiles]."""
    ACROSS: tl.constexpr = (INNER + COLUMNS - 1) // COLUMNS
    tile, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    if tile * ROWS >= tl.load(end):
        return
    row, depth = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    group, pair = tl.load(owners + tile), tl.load(pairs + row)
    left = d_out + _token(pair, TERMS)[:, None] * WIDTH + depth[None, :]
    right = _matrix(downs, shared_down, group, INNER * WIDTH) + depth[:, None] * INNER + column % INNER
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        a = _load(left + at, at + depth[None, :], WIDTH, DEPTH)
        b = _load(right + at * INNER, at + depth[:, None], WIDTH, DEPTH)
        total = tl.dot(a, b, total, input_precision="ieee")

    # The whole tile, with its gates and ups, would not fit in the registers of two programs on one multiprocessor.
    PIECE: tl.constexpr = COLUMNS // 4
    even, odd = total.to(inner.dtype.element_ty).reshape(ROWS, 2, 2, PIECE).permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    limit, plane = tl.where(group == 0, shared_limit, routed_limit), rows.to(tl.int64) * INNER
    weight = _weight(weights, pair, group, TERMS)[:, None]
    d_weight = tl.zeros((ROWS,), tl.float32)
    inner += tile.to(tl.int64) * (ROWS * INNER)
    d_inner += tile.to(tl.int64) * (ROWS * INNER)
    for piece in range(4):
        own = part * COLUMNS + piece * PIECE + tl.arange(0, PIECE)[None, :]
        place, inside = tl.arange(0, ROWS)[:, None] * INNER + own, (own < INNER) | (INNER % COLUMNS == 0)
        free_gate = tl.load(inner + place, mask=inside, other=0.0).to(tl.float32)
        free_up = tl.load(inner + plane + place, mask=inside, other=0.0).to(tl.float32)
        gate, up = _clamp(free_gate, free_up, limit)
        d_hidden, opening = first.to(tl.float32), tl.sigmoid(gate)
        first, second, third = second, third, fourth
        d_up = d_hidden * gate * opening
        d_gate = d_hidden * up * opening * (1 + gate * (1 - opening))
        d_weight += tl.sum(d_up * up, 1)
        tl.store(d_inner + place, tl.where(free_gate > limit, 0.0, weight * d_gate), mask=inside)
        tl.store(d_inner + plane + place, tl.where(tl.abs(free_up) > limit, 0.0, weight * d_up), mask=inside)
    tl.store(d_weights + pair.to(tl.int64) * ACROSS + part, d_weight, mask=pair >= 0)


@triton.jit(do_not_specialize=["slots"])
def matrix_gradients(
    x: tl.tensor, d_out: tl.tensor, hidden: tl.tensor, d_inner: tl.tensor, out: tl.tensor, pairs: tl.tensor,
    starts: tl.tensor, rows: tl.tensor, span: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, INNER: tl.constexpr,
    TERMS: tl.constexpr, GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `out` [3, slots, INNER * WIDTH] with sums over rows for the gate, the up and the down matrices.

    The rows are cut every `span` as well as between groups, and slot `group + row // span` takes each stretch.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    which, slot = tl.program_id(1), tl.program_id(2)
    line = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    groups, depth = tl.arange(0, GROUP_LANES), tl.arange(0, DEPTH)
    first_slots = groups + tl.load(starts + groups, mask=groups < GROUPS, other=0) // span
    group = tl.sum(((first_slots <= slot) & (groups < GROUPS)).to(tl.int32)) - 1
    start = tl.maximum(tl.load(starts + group), (slot - group) * span)
    stop = tl.minimum(tl.load(starts + group + 1), (slot - group + 1) * span)

    narrow = tl.where(which == 2, hidden, d_inner + which * rows.to(tl.int64) * INNER)
    wide = tl.where(which == 2, d_out, x)
    within = depth[:, None] * INNER + line[None, :] % INNER
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    pair = tl.load(pairs + start + depth, mask=start < stop, other=0)
    for at in range(start, stop, DEPTH):
        a = tl.load(narrow + tl.cast(at, tl.int64) * INNER + within)
        b = tl.load(wide + _token(pair, TERMS)[:, None] * WIDTH + column[None, :] % WIDTH)
        # Fetched a step early, so that the pipeline does not spend half of its stages on the indices.
        pair = tl.load(pairs + at + DEPTH + depth, mask=at + DEPTH < stop, other=0)
        total = tl.dot(a.T, b, total, input_precision="ieee")

    out += (which * slots + slot).to(tl.int64) * (INNER * WIDTH)
    inside, result = (line[:, None] < INNER) & (column[None, :] < WIDTH), total.to(out.dtype.element_ty)
    if which == 2:
        tl.store(out + column[None, :] * INNER + line[:, None], result, mask=inside)
    else:
        tl.store(out + line[:, None] * WIDTH + column[None, :], result, mask=inside)
