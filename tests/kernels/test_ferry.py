"""`collect` takes the host's terms only once they are there."""

import threading

import torch

from rorqual.kernels.cuda import ferry
from rorqual.weights.placement import host_table


def test_collect_waits_while_the_count_is_negative(tuned_device):
    results = host_table((2, 128), tuned_device).view(torch.bfloat16)
    pairs = host_table((12,), tuned_device).view(torch.int32)
    terms = torch.zeros(2, 4, 64, dtype=torch.bfloat16, device=tuned_device)

    def finish(value):
        results.fill_(value)
        pairs[0] = 2

    pairs[:] = torch.tensor([2, 1, 5])
    finish(1)
    ferry.collect(results, pairs, terms)  # It is compiled here, and what it reads may stay in a cache.
    assert terms.sum().item() == 2 * 64
    pairs[0] = ~2
    (later := threading.Timer(0.1, finish, [3])).start()
    ferry.collect(results, pairs, terms)
    assert terms[:, :, 0].tolist() == [[0, 3, 0, 0], [0, 0, 3, 0]]
    later.join()
