"""Finding each token's last rows, without the twin's ten passes over int64 tables."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.kernels.rings import Ring, Tokens

BLOCK_ROWS = 1024


@triton.jit(do_not_specialize=["tokens", "first_fresh", "length"])
def _look_back(
    positions: tl.tensor, slots: tl.tensor, befores: tl.tensor, floors: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    first_fresh: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, back = (place // COUNT).to(tl.int32), (COUNT - 1 - place % COUNT).to(tl.int32)
    inside = token < tokens
    position = tl.load(positions + token, mask=inside, other=0) - back
    kept = tl.load(slots + token, mask=inside, other=0) * length + position % length
    rows = tl.where(back <= tl.load(befores + token, mask=inside, other=0), first_fresh + token - back, kept)
    tl.store(out + place, tl.where(position < tl.load(floors + token, mask=inside, other=0), -1, rows), mask=inside)


def look_back(ring: Ring, tokens: Tokens, count: int) -> Tensor:
    fields = (field.contiguous() for field in (tokens.position, tokens.slot, tokens.before, tokens.floor))
    out = tokens.position.new_empty(len(tokens.position), count)
    grid = (triton.cdiv(out.numel(), BLOCK_ROWS),)
    _look_back[grid](*fields, out, len(out), ring.first_fresh, ring.length, count, BLOCK_ROWS)
    return out
