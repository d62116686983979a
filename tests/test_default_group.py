"""Training's process group ends with a cause, whatever its backend does.

NCCL needs two GPUs, so a stand-in for torch.distributed hangs and fails here as NCCL would.
"""

import contextlib
import os
import threading
from unittest import mock

import pytest
from torch._C._distributed_c10d import ErrorType

from rorqual.parallel import backends, default_group, watch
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
    dist.nccl = mock.Mock(["get_error"], **{"get_error.return_value": ErrorType.SUCCESS})
    dist.distributed_c10d._get_default_group()._get_backend.return_value = dist.nccl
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


def test_the_watchdog_may_not_abort_by_itself_even_under_torchrun(dist, monkeypatch):
    name, seen = "TORCH_NCCL_ASYNC_ERROR_HANDLING", []
    monkeypatch.setenv(name, "1")
    dist.init_process_group.side_effect = lambda *_, **__: seen.append(os.environ[name])
    with two_ranks(0) as (first, _):
        default_group.init_default_group(first)
    assert (seen, os.environ[name]) == (["0"], "1")


@pytest.mark.parametrize(
    ("own", "error", "cause"),
    [
        (0, ErrorType.TIMEOUT, "^The ranks are stuck: a collective has not ended in 600 s"),
        (1, ErrorType.COMM_ERROR, "^On rank 1: A collective has failed in NCCL"),
    ],
)
def test_what_the_watchdog_notes_on_any_rank_is_a_fault_before_nccl_is_aborted(own, error, cause, dist, monkeypatch):
    monkeypatch.setattr(watch, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(watch, "FROZEN_BEATS", 10**6)
    known, aborted = [], threading.Event()
    with two_ranks(own) as both:
        dist.distributed_c10d._abort_process_group.side_effect = lambda: (known.append(both[own].fault), aborted.set())
        default_group.init_default_group(both[own])
        assert not aborted.wait(0.05)
        dist.nccl.get_error.return_value = error
        assert aborted.wait(PATIENCE) and isinstance(known[0], RankError)
        with pytest.raises(RankError, match=cause):
            both[0].check()
