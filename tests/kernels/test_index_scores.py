"""Tuned index scores against their twin."""

import pytest
import torch

from operands import BF16_STEP, error, fill, normal, paged_records
from rorqual.formats import Q4I, PackedRecords
from rorqual.kernels import indexer as twin
from rorqual.kernels.cuda import indexer, launches


def check_scores(heads, width, per_page, runs, device, block=0, decoding=False, pages=None, page_bytes=None):
    """Each run is a slot's tokens' counts of visible entries. Only those entries are written."""
    torch.manual_seed(0)
    most = max(map(max, runs))
    needed = len(runs) * -(-most // per_page)
    keys = paged_records(Q4I, width, pages or needed, per_page, device, page_bytes)
    table = ((pages or needed) - 1 - torch.randperm(needed, device=device)).int().view(len(runs), -1)
    for slot, run in enumerate(runs):
        entry = torch.arange(max(run), device=device)
        fill(keys, table[slot, entry // per_page] * per_page + entry % per_page, width)
    slot = torch.tensor([slot for slot, run in enumerate(runs) for _ in run], dtype=torch.int32, device=device)
    count = torch.tensor([count for run in runs for count in run], dtype=torch.int32, device=device)
    columns = twin.Columns(table, per_page, slot, count, most + 3, decoding)
    if block:  # Every other block, ending with the newest.
        blocks = -(-count // block)
        pool = (blocks[:, None] - 1) % 2 + 2 * torch.arange(int(blocks.max()), device=device)
        pool = pool.masked_fill(pool >= blocks[:, None], -1).int()
        columns = columns._replace(count=(count - blocks // 2 * block), pool=pool, block=block)

    rows = len(count) * heads
    data = torch.empty(rows, PackedRecords.row_bytes(Q4I, width), dtype=torch.uint8, device=device)
    queries, weights = PackedRecords.in_rows(Q4I, width, data), normal(len(count), heads + 5, device=device)[:, :heads]
    fill(queries, torch.arange(rows, device=device), width)
    launches.clear()
    got = indexer.index_scores(queries, weights, keys, columns)
    assert launches == {"index_scores": 1}
    hidden = torch.arange(columns.width, device=device) >= columns.count[:, None]
    expected = twin.index_scores(queries, weights.float(), keys, columns)
    assert error(got.masked_fill(hidden, 0), expected.masked_fill(hidden, 0)) < BF16_STEP  # One rounding.


@pytest.mark.parametrize(("heads", "width", "per_page"), [(32, 128, 128), (8, 64, 16), (3, 96, 48), (70, 32, 16)])
def test_scores_match_in_prefill_and_in_decode(tuned_device, heads, width, per_page):
    runs = [range(20), [1300], range(630, 643), [63, 64, 65, 0]]  # The last token is padding.
    check_scores(heads, width, per_page, runs, tuned_device)
    check_scores(heads, width, per_page, [[0], [1], [1300], [129]], tuned_device, decoding=True)


@pytest.mark.parametrize(("heads", "width", "block"), [(32, 128, 8), (5, 64, 3)])
def test_scores_over_a_pool_match(tuned_device, heads, width, block):
    check_scores(heads, width, 32, [range(12), range(500, 509)], tuned_device, block=block)


def test_keys_are_found_in_the_last_pages_of_a_pool_over_4_gib(tuned_device):
    check_scores(32, 128, 256, [range(600, 609)], tuned_device, pages=20_000, page_bytes=227_840)


@pytest.mark.gpu
def test_scores_of_a_million_keys_match(hopper_device):
    check_scores(32, 128, 256, [range((1 << 20) - 20, 1 << 20)], hopper_device)
    check_scores(32, 128, 256, [[1 << 20], [5]], hopper_device, decoding=True)
