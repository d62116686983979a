import pytest
import torch

from rorqual.kernels import indexer as twin
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.locate import locate
from rorqual.kernels.indexer import Columns


@pytest.mark.parametrize(
    ("per_page", "pages", "k", "blocks", "block"),
    [(128, 4096, 512, 0, 1), (256, 4096, 512, 2048, 8), (48, 3, 1, 0, 1), (48, 5, 6, 4, 4), (16, 9, 7, 5, 3)],
)
def test_locate_equals_its_twin(tuned_device, per_page, pages, k, blocks, block):
    torch.manual_seed(k)
    tokens = 2051 if tuned_device.type == "cuda" else 7
    table = torch.randint(2**31 // per_page, (4, pages), dtype=torch.int32)
    table[0] = 2**31 - 1
    slot, width, pool = torch.randint(1, 4, (tokens,), dtype=torch.int32), per_page * pages, None
    if blocks:
        pool = torch.randint(width // block, (tokens, blocks), dtype=torch.int32).sort().values
        pool[0], width = -1, blocks * block
    picks = torch.randint(width, (tokens, k), dtype=torch.int32)
    picks[0], picks[1, k // 2 :], picks[2, -1] = -1, -1, width - 1

    def columns(device: torch.device | str) -> Columns:
        count, its_pool = torch.full_like(slot, width), None if pool is None else pool.to(device)
        return Columns(table.to(device), per_page, slot.to(device), count.to(device), width, False, its_pool, block)

    launches.clear()
    rows = locate(picks.to(tuned_device), columns(tuned_device))
    assert locate(rows[:0], columns(tuned_device).of(slice(0))).shape == (0, k)
    assert launches == {"locate": 1}
    assert torch.equal(rows.cpu(), twin.locate(picks, columns("cpu")))
