"""Training's process group ends with a cause, whatever its backend does.

NCCL needs two GPUs, so a stand-in for torch.distributed hangs and fails here as NCCL would.
"""

import contextlib
import threading
from unittest import mock

import pytest

from rorqual.parallel import backends, default_group
from rorqual.parallel.watch import RankError
from thread_ranks import connected

PATIENCE = 30
"""Seconds, on a busy machine, for what takes a fraction of one."""


@pytest.fixture
def released():
    """What a call that hangs waits for."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def dist(monkeypatch, released):
    """Two ranks' collectives, with an abort that never returns."""
    dist = mock.Mock()
    dist.all_reduce.side_effect = lambda tensor: tensor.mul_(2)
    dist.all_to_all_single.side_effect = lambda senders, _: senders.copy_(senders.new_tensor([0, 1]))
    dist.distributed_c10d._abort_process_group.side_effect = lambda: released.wait(PATIENCE)
    monkeypatch.setattr(default_group, "dist", dist)
    monkeypatch.setattr(backends, "_ABORT_SECONDS", 0.05)
    return dist


@contextlib.contextmanager
def two_ranks(own):
    """Both ranks. The one numbered `own` makes the group, and the other only meets it."""
    both = connected(2)
    both[own].backend = "nccl"
    meeting = threading.Thread(target=both[1 - own].exchange)
    meeting.start()
    try:
        yield both
    finally:
        meeting.join()
        for ranks in both:
            ranks.close(RankError("The test is over."))


@pytest.mark.parametrize("call", ["init_process_group", "all_to_all_single", "all_reduce"])
def test_a_group_that_never_connects_is_given_up_with_advice(call, dist, released, monkeypatch):
    monkeypatch.setattr(backends, "CONNECT_SECONDS", 0.2)
    getattr(dist, call).side_effect = lambda *_, **__: released.wait(PATIENCE)
    advice = r"through nccl \(nothing came back in 0.2 s\). Run again with NCCL_DEBUG=WARN"
    with two_ranks(0) as (first, _), pytest.raises(RankError, match=advice), first:
        default_group.init_default_group(first)
    assert dist.distributed_c10d._abort_process_group.call_count == 1 and not dist.destroy_process_group.called


def test_a_rank_that_dies_while_the_group_connects_is_named(dist, released):
    def die_and_hang(*_):
        second._peers[0].lifeline.cut()
        released.wait(PATIENCE)

    dist.all_to_all_single.side_effect = die_and_hang
    with two_ranks(0) as (first, second), pytest.raises(RankError, match="Rank 1 has died"), first:
        default_group.init_default_group(first)


def test_a_group_whose_sums_are_wrong_is_refused(dist):
    dist.all_reduce.side_effect = None
    with two_ranks(0) as (first, _), pytest.raises(RankError, match="a sum came out wrong"), first:
        default_group.init_default_group(first)
