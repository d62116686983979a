"""What a few neighbouring tokens read between them.

Neighbours have nearly the same window and choose many of the same entries. So a program takes a *group* of tokens, with
all their heads as one side of a product, reads each row of the union of their rows once, and masks what a token did not
ask for. That fills the tensor cores when heads are few, and leaves one gradient for each group and row, not one for
each token and row. Work follows the size of the union, so absent rows cost nothing.

No token may list a row twice.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rorqual.formats import FloatRecords, Records

MAX_GROUP = 16
MAX_SORTED = 2048
"""The most rows that a group may list, since one program sorts them in its registers."""
SORTED_PER_WARP = 256
MIN_DOT = 16
"""The shortest side of a product."""


@dataclass(frozen=True)
class Unions:
    """Each group has `capacity` places, and its rows fill the first of them."""

    height: int
    """Every row is below this."""
    counts: Tensor
    """int32 [groups]: the places from here on are empty."""
    rows: Tensor
    """int32 [groups, capacity], with -1 in an empty place."""
    readers: Tensor
    """int32 [groups, capacity]: bit i is set if the group's token i lists the row."""
    columns: Tensor
    """Integers [tokens, capacity]: where the token lists the row, and undefined if it does not."""
    orders: dict[range, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """What `scatter` has worked out for stretches of groups."""

    @property
    def capacity(self) -> int:
        return self.rows.shape[1]

    @property
    def tables(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """As kernels take them."""
        return self.counts, self.rows, self.readers, self.capacity


def floats(records: Records) -> Tensor:
    assert isinstance(records, FloatRecords)
    return records.values


def grouping(heads: int, lines: int, listed: int) -> tuple[int, int]:
    """The tokens in a group and their padded heads, for about `lines` in all, if each token lists `listed` rows."""
    padded = triton.next_power_of_2(heads)
    group = max(1, min(lines // padded, MAX_SORTED // triton.next_power_of_2(listed), MAX_GROUP))
    return group, max(padded, MIN_DOT // group)


_made = WeakTensorKeyDictionary()


def unions_of(rows: Tensor, group: int, height: int) -> Unions:
    """For int32 [tokens, count]. Many layers are given the same tensor, so the result is kept while that tensor lives.

    A graph must record the work for itself, so it does not use what was made before its capture.
    """
    version = 0 if rows.is_inference() else rows._version
    key = group, height, version, rows.is_cuda and torch.cuda.is_current_stream_capturing()
    made = _made.setdefault(rows, {})
    if key not in made:
        made[key] = _unite(rows.contiguous(), group, height) if group > 1 else _alone(rows, height)
    return made[key]


def _alone(rows: Tensor, height: int) -> Unions:
    """A token on its own keeps its list as it is, however long."""
    rows = rows.clone(memory_format=torch.contiguous_format)  # The same tensor would keep itself in the cache.
    columns = torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device).repeat(len(rows), 1)
    readers = (rows >= 0).int()
    return Unions(height, (readers * (columns + 1)).amax(1), rows, readers, columns)


def _unite(listed: Tensor, group: int, height: int) -> Unions:
    (tokens, count), groups = listed.shape, triton.cdiv(len(listed), group)
    size = group * triton.next_power_of_2(count)
    counts, rows = listed.new_empty(groups), listed.new_empty(groups, group * count)
    readers, columns = torch.zeros_like(rows), listed.new_empty(tokens, group * count, dtype=torch.int16)
    _unite_kernel[(groups,)](
        *(listed, counts, rows, readers, columns, tokens, height),
        COUNT=count,
        GROUP=group,
        BITS=size.bit_length() - 1,
        KEY=tl.int32 if (height + 1) * size < 1 << 31 else tl.int64,
        num_warps=max(1, size // SORTED_PER_WARP),
    )
    return Unions(height, counts, rows, readers, columns)


@triton.jit(do_not_specialize=["tokens", "height"])
def _unite_kernel(
    listed: tl.tensor, counts: tl.tensor, rows: tl.tensor, readers: tl.tensor, columns: tl.tensor, tokens: tl.tensor,
    height: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, KEY: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = 1 << BITS
    PADDED: tl.constexpr = SIZE // GROUP
    CAPACITY: tl.constexpr = GROUP * COUNT
    group, at = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    token, column = group * GROUP + at // PADDED, at % PADDED
    row = tl.load(listed + token * COUNT + column, (token < tokens) & (column < COUNT), -1)

    keys = _sort(tl.where(row < 0, height, row).to(KEY) * SIZE + at, BITS)
    row, origin = (keys >> BITS).to(tl.int32), (keys & (SIZE - 1)).to(tl.int32)
    present = row < height
    new = present & ((at == 0) | (row != tl.gather(row, tl.maximum(at - 1, 0), 0)))
    place, count = tl.cumsum(new.to(tl.int32), 0) - 1, tl.sum(new.to(tl.int32), 0)

    member = origin // PADDED
    tl.store(counts + group, count)
    tl.store(rows + group * CAPACITY + place, row, new)
    tl.store(rows + group * CAPACITY + at, -1, (at >= count) & (at < CAPACITY))
    tl.atomic_or(readers + group * CAPACITY + place, 1 << member, present, sem="relaxed")
    tl.store(columns + (group * GROUP + member) * CAPACITY + place, (origin % PADDED).to(tl.int16), present)


@triton.jit
def _sort(keys: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A bitonic sort of 2^BITS keys. `tl.sort` is one too, but the interpreter runs it an element at a time."""
    for stage in tl.static_range(BITS):
        for step in tl.static_range(stage + 1):
            keys = _exchange(keys, 1 << BITS, 1 << (stage - step), 1 << step)
    return keys


@triton.jit
def _exchange(keys: tl.tensor, SIZE: tl.constexpr, APART: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Order the keys that are `APART`. The direction changes after each `RUN` blocks of 2 * APART keys."""
    BLOCKS: tl.constexpr = SIZE // (2 * APART)
    pairs = tl.reshape(keys, (BLOCKS, 2, APART))
    rising = (tl.arange(0, BLOCKS) & RUN) == 0
    takes_low = rising[:, None, None] == (tl.arange(0, 2) == 0)[None, :, None]
    return tl.reshape(tl.where(takes_low, tl.min(pairs, 1)[:, None, :], tl.max(pairs, 1)[:, None, :]), (SIZE,))


@triton.jit
def lines_of(
    group: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For each line of a group's tile: its row of [tokens * heads], token, head, whether it exists, and its bit."""
    at = tl.arange(0, GROUP * PADDED_HEADS)
    member, head = at // PADDED_HEADS, at % PADDED_HEADS
    token = group * GROUP + member
    return token * HEADS + head, token, head, (token < tokens) & (head < HEADS), 1 << member


@triton.jit
def load_rows(
    values: tl.tensor, row: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, PADDED_WIDTH] of contiguous `values`, with zeros for what is absent."""
    channel = tl.arange(0, PADDED_WIDTH)[None, :]
    return tl.load(values + row.to(tl.int64)[:, None] * WIDTH + channel, present[:, None] & (channel < WIDTH), 0.0)


@triton.jit
def store_rows(
    values: tl.tensor, row: tl.tensor, present: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, PADDED_WIDTH)[None, :]
    at = values + row.to(tl.int64)[:, None] * WIDTH + channel
    tl.store(at, tile.to(values.dtype.element_ty), present[:, None] & (channel < WIDTH))


@triton.jit
def columns_of(
    columns: tl.tensor, group: tl.tensor, capacity: tl.tensor, place: tl.tensor, readers: tl.tensor,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each [places, GROUP]: the tokens, where they list the places' rows, and whether they do."""
    member = tl.arange(0, GROUP)[None, :]
    token, listed = group * GROUP + member, ((readers[:, None] >> member) & 1) != 0
    return token, tl.load(columns + token * capacity + place[:, None], listed, 0).to(tl.int32), listed


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """a @ b + total in fp32. Inputs in fp32 are not rounded to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")
