"""Sparse attention and its gradients. The twins are in `kernels/attention.py`.

A program takes one group of tokens (see `unions.py`). It goes through the union of their windows and then that of their
main entries as one list, in blocks, with an online softmax in base 2. The backward pass computes the shares again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.kernels.attention import Entries
from rorqual.kernels.cuda.rows import round_up
from rorqual.kernels.triton.scatter import scatter, stretches
from rorqual.kernels.triton.unions import (
    MIN_DOT,
    Unions,
    columns_of,
    floats,
    grouping,
    lines_of,
    load_rows,
    product,
    store_rows,
    unions_of,
)

LINES = 64
"""Tokens times heads in a program: the height of a Hopper warp group's product."""
LAUNCHES = {
    "forward": ((64, 4, 5), (32, 4, 5), (32, 8, 2)),
    "mass": ((64, 4, 5), (64, 4, 3), (32, 4, 3)),
    "backward": ((32, 4, 5), (64, 8, 5), (16, 8, 2)),
}
"""Entries in a block, warps and pipeline stages, for widths up to 128, up to 256, and beyond.

A gather spends half of its stages on the rows' numbers, so it takes five to load entries a whole block ahead.
"""
FP32_LAUNCH = 16, 8, 1
JOINED_PLACES = 256
"""Every size of block divides this."""
HEADER = tl.constexpr(16)
LOG2_E = tl.constexpr(1.4426950408889634)


def _launch(kernel: str, width: int, dtype: torch.dtype) -> dict[str, int]:
    shapes = LAUNCHES[kernel][0 if width <= 128 else 1 if width <= 256 else 2]
    return dict(zip(("BLOCK", "num_warps", "num_stages"), FP32_LAUNCH if dtype.itemsize > 2 else shapes, strict=True))


def attend(queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries | None) -> Tensor:
    plan = _Plan.of(queries, turns, window, main)
    return _Attend.apply(queries, turns, sink, floats(window.records), main and floats(main.records), plan)


@torch.no_grad()
def attention_mass(queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries) -> Tensor:
    plan = _Plan.of(queries, turns, window, main)
    assert plan.main is not None
    values = _joined(floats(window.records), floats(main.records), queries.dtype)
    mass = queries.new_zeros(main.rows.shape, dtype=torch.float32)
    _mass_kernel[(plan.groups,)](
        *(queries.contiguous(), turns.contiguous(), sink, values, mass, plan.main.columns, mass.shape[1]),
        plan.scratch(queries),
        *plan.lists(),
        **plan.constants,
        **_launch("mass", values.shape[1], queries.dtype),
    )
    return mass


class _Plan(NamedTuple):
    """What all three kernels are told about a call."""

    tokens: int
    window: Unions
    main: Unions | None
    constants: dict[str, int]

    @classmethod
    def of(cls, queries: Tensor, turns: Tensor, window: Entries, main: Entries | None) -> "_Plan":
        tokens, heads, width = queries.shape
        group, padded_heads = grouping(heads, LINES, max(window.rows.shape[1], main.rows.shape[1] if main else 0))

        def unions(entries: Entries) -> Unions:
            return unions_of(entries.rows, group, len(floats(entries.records)))

        constants = {
            "HEADS": heads,
            "PADDED_HEADS": padded_heads,
            "GROUP": group,
            "WIDTH": width,
            "PADDED_WIDTH": max(MIN_DOT, triton.next_power_of_2(width)),
            "ROTARY": 2 * turns.shape[1],
        }
        return cls(tokens, unions(window), unions(main) if main else None, constants)

    @property
    def groups(self) -> int:
        return len(self.window.counts)

    @property
    def capacities(self) -> tuple[int, int]:
        """Having no main entries is a capacity of 0, so that it needs no kernels of its own."""
        return self.window.capacity, self.main.capacity if self.main else 0

    def lists(self) -> tuple[Tensor, int, int]:
        """Each group's two unions as one list, the lists' capacity, and the number of tokens.

        A list is int32: its length, the window's part of that, its rows in `_joined`, and their readers. It is padded
        to whole blocks. Lists are quick to make and mostly empty, so they are not kept.
        """
        capacity = round_up(sum(self.capacities), JOINED_PLACES)
        lists = self.window.rows.new_empty(self.groups, HEADER.value + 2 * capacity)
        main = self.main.tables if self.main else (*self.window.tables[:-1], 0)
        _join_kernel[(self.groups,)](lists, capacity, self.window.height, *self.window.tables, *main, JOINED_PLACES)
        return lists, capacity, self.tokens

    def scratch(self, queries: Tensor) -> Tensor:
        """Room for the rotated channels."""
        return queries.new_empty(*queries.shape[:2], self.constants["ROTARY"])


def _joined(window: Tensor, main: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The window's values and then the main ones, which `dtype` holds exactly."""
    if main is None:
        return window.to(dtype).contiguous()
    return torch.cat((window.to(dtype), main.to(dtype)))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, turns: Tensor, sink: Tensor, window: Tensor, main: Tensor | None, plan: _Plan
    ) -> Tensor:
        inputs = queries.contiguous(), turns.contiguous(), sink, _joined(window, main, queries.dtype)
        out, log_sums = queries.new_empty(queries.shape), queries.new_empty(queries.shape[:2], dtype=torch.float32)
        launch = _launch("forward", window.shape[1], queries.dtype)
        outputs = out, log_sums, plan.scratch(queries)
        _forward_kernel[(plan.groups,)](*inputs, *outputs, *plan.lists(), **plan.constants, **launch)
        ctx.save_for_backward(*inputs, out, log_sums)
        ctx.plan = plan
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        saved, d_out = ctx.saved_tensors, d_out.contiguous()
        queries, _, _, values, _, log_sums = saved
        d_queries, d_sinks, width = torch.empty_like(queries), torch.empty_like(log_sums), values.shape[1]
        sources = [plan.window, plan.main] if plan.main else [plan.window]
        # Autograd casts each of these to its input's dtype.
        totals = [
            values.new_empty(unions.height, width, dtype=torch.float32) if needed else None
            for unions, needed in zip(sources, ctx.needs_input_grad[3:], strict=False)
        ]
        pieces = stretches(plan.groups, sum(plan.capacities) * width * values.itemsize)
        parts = values.new_empty(len(pieces[0]) * sum(plan.capacities), width)
        outputs = d_queries, d_sinks, parts, *plan.capacities
        others = plan.scratch(queries), plan.scratch(queries), *plan.lists()
        constants = plan.constants | _launch("backward", width, queries.dtype)
        for stretch in pieces:
            _backward_kernel[(len(stretch),)](*saved, d_out, *outputs, stretch.start, *others, **constants)
            for unions, total, first in zip(sources, totals, (0, len(stretch) * plan.window.capacity), strict=False):
                if total is not None:
                    scatter(total, parts[first:], unions, stretch)
        return d_queries, None, d_sinks.sum(0), totals[0], totals[1] if plan.main else None, None


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, turns: tl.tensor, live: tl.tensor, SIGN: tl.constexpr, ROTARY: tl.constexpr
) -> None:
    """Turn pairs forward or, with a `SIGN` of -1, back. The three are pointers to each line's first pair."""
    LINES: tl.constexpr = live.shape[0]
    PAIRS: tl.constexpr = triton.next_power_of_2(ROTARY // 2)
    channel = tl.arange(0, 2 * PAIRS)[None, :]
    inside = live[:, None] & (channel < ROTARY)
    cos, sin = tl.split(tl.reshape(tl.load(turns[:, None] + channel, inside, 0.0), (LINES, PAIRS, 2)))
    u, v = tl.split(tl.reshape(tl.load(source[:, None] + channel, inside, 0.0).to(tl.float32), (LINES, PAIRS, 2)))
    turned = tl.reshape(tl.join(u * cos - SIGN * v * sin, SIGN * u * sin + v * cos), (LINES, 2 * PAIRS))
    tl.store(target[:, None] + channel, turned.to(target.dtype.element_ty), inside)


@triton.jit
def _load_rotated(
    x: tl.tensor, scratch: tl.tensor, turns: tl.tensor, line: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, ROTARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Lines of `x`, whose rotated channels pass through `scratch` [lines, ROTARY].

    A tile that is loaded whole stays in shared memory. Products would take a computed one through the registers.
    """
    STILL: tl.constexpr = WIDTH - ROTARY
    _rotate(x + line * WIDTH + STILL, scratch + line * ROTARY, turns, live, 1, ROTARY)
    tl.debug_barrier()
    line, channel = line[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    at = tl.where(channel < STILL, x + line * WIDTH + channel, scratch + (line * ROTARY - STILL) + channel)
    return tl.load(at, live[:, None] & (channel < WIDTH), 0.0)


@triton.jit
def _store_rotated_back(
    x: tl.tensor, tile: tl.tensor, turns: tl.tensor, line: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, ROTARY: tl.constexpr,
) -> None:  # fmt: skip
    store_rows(x, line, live, tile, WIDTH, PADDED_WIDTH)
    tl.debug_barrier()
    pairs = x + line * WIDTH + (WIDTH - ROTARY)
    _rotate(pairs, pairs, turns, live, -1, ROTARY)


@triton.jit(do_not_specialize=["window_height", "window_capacity", "main_capacity"])
def _join_kernel(
    lists: tl.tensor, capacity: tl.tensor, window_height: tl.tensor, window_counts: tl.tensor, window_rows: tl.tensor,
    window_readers: tl.tensor, window_capacity: tl.tensor, main_counts: tl.tensor, main_rows: tl.tensor,
    main_readers: tl.tensor, main_capacity: tl.tensor, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    split = tl.load(window_counts + group)
    count = split + tl.load(main_counts + group, main_capacity > 0, 0)
    lists += group * (HEADER + 2 * capacity)
    tl.store(lists, count)
    tl.store(lists + 1, split)
    for first in range(0, count, PLACES):
        place = first + tl.arange(0, PLACES)
        early, late = place < split, (place >= split) & (place < count)
        in_window, in_main = group * window_capacity + place, group * main_capacity + place - split
        row = tl.load(main_rows + in_main, late, -1)
        row = tl.where(row < 0, tl.load(window_rows + in_window, early, -1), window_height + row)
        readers = tl.load(window_readers + in_window, early, 0) | tl.load(main_readers + in_main, late, 0)
        tl.store(lists + HEADER + place, row)
        tl.store(lists + HEADER + capacity + place, readers)


@triton.jit
def _block(
    own_list: tl.tensor, capacity: tl.tensor, first: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The entries at `BLOCK` places of a list, and their readers."""
    at = own_list + HEADER + first + tl.arange(0, BLOCK)
    row = tl.load(at)
    return load_rows(values, row, row >= 0, WIDTH, PADDED_WIDTH), tl.load(at + capacity)


@triton.jit
def _logits(q: tl.tensor, entries: tl.tensor, bit: tl.tensor, readers: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[lines, entries], in base 2."""
    logits = product(q, tl.trans(entries)) * (LOG2_E * WIDTH**-0.5)
    return tl.where((bit[:, None] & readers[None, :]) != 0, logits, float("-inf"))


@triton.jit
def _softmax_step(logits: tl.tensor, best: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """A block's shares and the factor for all before it, both before division by the new total."""
    new_best = tl.maximum(best, tl.max(logits, 1))
    shares, fade = tl.exp2(logits - new_best[:, None]), tl.exp2(best - new_best)
    return shares, fade, new_best, total * fade + tl.sum(shares, 1)


@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    queries: tl.tensor, turns: tl.tensor, sink: tl.tensor, values: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    scratch: tl.tensor, lists: tl.tensor, capacity: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    ROTARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    own_list = lists + group * (HEADER + 2 * capacity)
    count = tl.load(own_list)
    line, token, head, live, bit = lines_of(group, tokens, HEADS, GROUP, PADDED_HEADS)
    turn = turns + token * ROTARY
    q = _load_rotated(queries, scratch, turn, line, live, WIDTH, PADDED_WIDTH, ROTARY)

    # The softmax starts from the sink, so it is never empty.
    best = tl.load(sink + head, live, 0.0).to(tl.float32) * LOG2_E
    total, mixed = tl.full(best.shape, 1.0, tl.float32), tl.zeros(q.shape, tl.float32)
    for first in range(0, count, BLOCK):
        entries, readers = _block(own_list, capacity, first, values, WIDTH, PADDED_WIDTH, BLOCK)
        shares, fade, best, total = _softmax_step(_logits(q, entries, bit, readers, WIDTH), best, total)
        mixed = product(shares.to(q.dtype), entries, mixed * fade[:, None])

    tl.store(log_sums + line, best + tl.log2(total), live)
    _store_rotated_back(out, mixed * (1 / total)[:, None], turn, line, live, WIDTH, PADDED_WIDTH, ROTARY)


@triton.jit(do_not_specialize=["tokens"])
def _mass_kernel(
    queries: tl.tensor, turns: tl.tensor, sink: tl.tensor, values: tl.tensor, mass: tl.tensor, main_columns: tl.tensor,
    mass_width: tl.tensor, scratch: tl.tensor, lists: tl.tensor, capacity: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    own_list = lists + group * (HEADER + 2 * capacity)
    count = tl.load(own_list)
    line, token, head, live, bit = lines_of(group, tokens, HEADS, GROUP, PADDED_HEADS)
    q = _load_rotated(queries, scratch, turns + token * ROTARY, line, live, WIDTH, PADDED_WIDTH, ROTARY)

    best = tl.load(sink + head, live, 0.0).to(tl.float32) * LOG2_E
    total = tl.full(best.shape, 1.0, tl.float32)
    for first in range(0, count, BLOCK):
        entries, readers = _block(own_list, capacity, first, values, WIDTH, PADDED_WIDTH, BLOCK)
        _, _, best, total = _softmax_step(_logits(q, entries, bit, readers, WIDTH), best, total)
    log_sum = tl.where(live, best + tl.log2(total), float("inf"))

    split = tl.load(own_list + 1)
    for first in range(split // BLOCK * BLOCK, count, BLOCK):
        entries, readers = _block(own_list, capacity, first, values, WIDTH, PADDED_WIDTH, BLOCK)
        # This way round a token's heads lie in few threads. What it does not list is added up apart and dropped.
        shares = tl.exp2(product(entries, tl.trans(q)) * (LOG2_E * WIDTH**-0.5) - log_sum[None, :])
        summed = tl.sum(tl.reshape(shares, (BLOCK, GROUP, PADDED_HEADS)), 2)
        place = first - split + tl.arange(0, BLOCK)
        readers = tl.where(place >= 0, readers, 0)
        reader, column, listed = columns_of(main_columns, group, GROUP * mass_width, place, readers, GROUP)
        tl.store(mass + reader * mass_width + column, summed, listed)


@triton.jit(do_not_specialize=["window_capacity", "main_capacity", "first_group", "tokens"])
def _backward_kernel(
    queries: tl.tensor, turns: tl.tensor, sink: tl.tensor, values: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    d_out: tl.tensor, d_queries: tl.tensor, d_sinks: tl.tensor, parts: tl.tensor, window_capacity: tl.tensor,
    main_capacity: tl.tensor, first_group: tl.tensor, scratch: tl.tensor, d_scratch: tl.tensor, lists: tl.tensor,
    capacity: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group = (first_group + tl.program_id(0)).to(tl.int64)
    own_list = lists + group * (HEADER + 2 * capacity)
    count = tl.load(own_list)
    line, token, head, live, bit = lines_of(group, tokens, HEADS, GROUP, PADDED_HEADS)
    turn = turns + token * ROTARY
    q = _load_rotated(queries, scratch, turn, line, live, WIDTH, PADDED_WIDTH, ROTARY)
    d_mixed = _load_rotated(d_out, d_scratch, turn, line, live, WIDTH, PADDED_WIDTH, ROTARY)

    # The mean of the shares' gradients, weighted by the shares. A rotation leaves this dot product as it is.
    result = load_rows(out, line, live, WIDTH, PADDED_WIDTH).to(tl.float32)
    mean = tl.sum(result * load_rows(d_out, line, live, WIDTH, PADDED_WIDTH).to(tl.float32), 1)
    log_sum = tl.load(log_sums + line, live, 0.0)
    sink_share = tl.exp2(tl.load(sink + head, live, 0.0).to(tl.float32) * LOG2_E - log_sum)
    tl.store(d_sinks + line, -sink_share * mean, live)

    split, window_part = tl.load(own_list + 1), tl.program_id(0) * window_capacity
    main_part = tl.num_programs(0) * window_capacity + tl.program_id(0) * main_capacity - split
    d_q = tl.zeros(q.shape, tl.float32)
    for first in range(0, count, BLOCK):
        entries, readers = _block(own_list, capacity, first, values, WIDTH, PADDED_WIDTH, BLOCK)
        shares = tl.exp2(_logits(q, entries, bit, readers, WIDTH) - log_sum[:, None])
        d_dots = (shares * (product(d_mixed, tl.trans(entries)) - mean[:, None]) * WIDTH**-0.5).to(q.dtype)
        d_q = product(d_dots, entries, d_q)
        # An entry is both a value and a key. With channels as the long side, a short block still fills the product.
        d_entries = product(tl.trans(q), d_dots, product(tl.trans(d_mixed), shares.to(q.dtype)))
        place = first + tl.arange(0, BLOCK)
        part = place + tl.where(place < split, window_part, main_part)
        store_rows(parts, part, place < count, tl.trans(d_entries.to(q.dtype)), WIDTH, PADDED_WIDTH)

    _store_rotated_back(d_queries, d_q, turn, line, live, WIDTH, PADDED_WIDTH, ROTARY)
