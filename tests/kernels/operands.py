"""Random operands for the kernels' tests and benchmarks."""

import torch

from rorqual.formats import Matrix, PackedRecords, Storage
from rorqual.kernels.cuda import tiles

BF16_STEP = 2.0**-8
"""Rounding to bf16 moves a number by at most this share, and by about 0.4 times it in the mean square."""


def error(got, expected):
    """The largest relative error of any row. NaN never passes a comparison with it."""
    got, expected = got.flatten(0, -2).float(), expected.flatten(0, -2).float()
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device).to(dtype)


def random_bytes(*shape, device, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def matrices(storage, rows, columns, device, count=None):
    """The same random matrix twice: packed for a twin, and tiled. Its products are about as large as its inputs."""
    with torch.device("meta"):
        packed, tiled = (Matrix(storage, rows, columns, count) for _ in range(2))
    stack, exponent = count or 1, 127 - columns.bit_length() // 2
    if storage is Storage.BF16:
        weight, scale = normal(stack, rows, columns, device=device) * columns**-0.5, None
    elif storage is Storage.FP4:
        weight = random_bytes(stack, rows, columns // 2, device=device)
        scale = random_bytes(stack, rows, columns // 32, device=device, low=exponent - 3, high=exponent)
    else:
        weight = random_bytes(stack, rows, columns, device=device)
        weight[weight & 0x7F == 0x7F] = 1  # Every code but NaN.
        scale = random_bytes(
            stack, -(-rows // 32), -(-columns // 32), device=device, low=exponent - 8, high=exponent - 5
        )
    out = torch.full(tiles.tiled_shape(tiled), 0xFF, dtype=torch.uint8, device=device)
    for index in range(stack):
        tiles.tile(tiled, weight[index], None if scale is None else scale[index], out[index])
    tiled.set_tiled(out)
    pick = slice(None) if count else 0
    packed.set_packed(weight[pick], None if scale is None else scale[pick])
    return packed, tiled


def paged_records(quantiser, width, pages, per_page, device, page_bytes=None):
    """Records in pages of one pool. Unless `page_bytes` makes the pool huge, every unwritten one is NaN."""
    sizes = quantiser.code_bytes(width), quantiser.scale_bytes(width)
    pool = torch.empty(pages, page_bytes or per_page * sum(sizes), dtype=torch.uint8, device=device)
    if page_bytes is None:
        pool.fill_(0xFF)
    codes, scales = pool[:, : per_page * sum(sizes)].split([per_page * size for size in sizes], 1)
    return PackedRecords(quantiser, codes.unflatten(1, (per_page, -1)), scales.unflatten(1, (per_page, -1)))


def fill(records, rows, width):
    """Write random vectors whose groups differ in size."""
    device = rows.device
    sizes = torch.exp2(torch.rand(len(rows), width // 16, 1, device=device) * 3 - 2)
    records.write(rows, (torch.randn(len(rows), width // 16, 16, device=device) * sizes).flatten(1))
