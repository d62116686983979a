"""The gradient of a gather, without atomics.

A backward kernel writes a *part* for each place of each union. A stable sort of the unions' rows then says which parts
belong to each row, and one program adds them up in that order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.kernels.triton.unions import Unions

PARTS_BYTES = 1 << 32
"""The most that is set aside for parts at once. Empty places are never touched."""
PARTS_AT_ONCE = 16
CHANNELS = 128
WARPS = 1


def stretches(groups: int, group_bytes: int) -> list[range]:
    """Nearly equal stretches of groups whose parts fit in `PARTS_BYTES`. The first is the longest."""
    length = triton.cdiv(groups, triton.cdiv(groups * group_bytes, PARTS_BYTES))
    return [range(first, min(first + length, groups)) for first in range(0, groups, length)]


def scatter(total: Tensor, parts: Tensor, unions: Unions, stretch: range) -> None:
    """Add a stretch's `parts` [groups * capacity, width] to `total` [height, width], which the first stretch sets."""
    if stretch not in unions.orders:
        rows, order = unions.rows[stretch.start : stretch.stop].flatten().sort(stable=True)
        every_row = torch.arange(unions.height + 1, dtype=rows.dtype, device=rows.device)
        unions.orders[stretch] = order.int(), torch.searchsorted(rows, every_row, out_int32=True)
    height, width = total.shape
    channels = min(CHANNELS, triton.next_power_of_2(width))
    _scatter_kernel[(height * triton.cdiv(width, channels),)](
        *(total, parts, *unions.orders[stretch], stretch.start),
        WIDTH=width,
        CHANNELS=channels,
        PARTS=PARTS_AT_ONCE,
        num_warps=WARPS,
    )


@triton.jit(do_not_specialize=["first_group"])
def _scatter_kernel(
    total: tl.tensor, parts: tl.tensor, order: tl.tensor, starts: tl.tensor, first_group: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    SLICES: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    # Early rows are the most popular, and their programs start first.
    row, channel = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * CHANNELS + tl.arange(0, CHANNELS)
    start, stop, lane = tl.load(starts + row), tl.load(starts + row + 1), tl.arange(0, PARTS)
    at = total + row.to(tl.int64) * WIDTH + channel
    added = tl.load(at, (channel < WIDTH) & (first_group > 0), 0.0).to(tl.float32)
    following = tl.load(order + start + lane, start + lane < stop, -1)
    for first in range(start, stop, PARTS):
        part = following[:, None]
        following = tl.load(order + first + PARTS + lane, first + PARTS + lane < stop, -1)
        tile = tl.load(parts + part.to(tl.int64) * WIDTH + channel, (part >= 0) & (channel < WIDTH), 0.0)
        added += tl.sum(tile.to(tl.float32), 0)
    tl.store(at, added.to(total.dtype.element_ty), channel < WIDTH)
