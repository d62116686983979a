"""Makes the ranks torch.distributed's default group, which training needs for FSDP2."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import ErrorType, PrefixStore

from rorqual.parallel.backends import WATCHDOG, Abort, connect, sums_are_right
from rorqual.parallel.ranks import TIMEOUT, Ranks
from rorqual.parallel.watch import RankError


def init_default_group(ranks: Ranks) -> None:
    """All ranks must call it. The group lasts until they close."""
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    ranks.at_close.enter_context(ranks.environment(**WATCHDOG))  # Groups that are made later read it too.
    abort = Abort(_abort)
    if ranks.backend == "nccl":
        ranks.on_fault.append(abort.begin)
    ranks.at_close.callback(_close, abort)
    ranks.exchange()  # The others may be slow to arrive, and that must not count as connecting.
    connect(ranks, functools.partial(_make, ranks))
    if ranks.backend == "nccl":  # Gloo's collectives raise their errors themselves.
        nccl = dist.distributed_c10d._get_default_group()._get_backend(ranks.device)
        get_error = getattr(nccl, "wrapped_pg", nccl).get_error  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        ranks.keep_checking(lambda: _fault(get_error()))


def _make(ranks: Ranks) -> bool:
    nccl = ranks.backend == "nccl"
    backend, wire = ("cpu:gloo,cuda:nccl", ranks.device) if nccl else ("gloo", torch.device("cpu"))
    store = PrefixStore("default", ranks.store)
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=TIMEOUT)
    # NCCL connects two ranks only when one first sends to the other.
    senders = torch.empty(ranks.size, dtype=torch.int64, device=wire)
    dist.all_to_all_single(senders, torch.full_like(senders, ranks.rank))
    return sums_are_right(ranks, wire, _sum) and senders.tolist() == list(range(ranks.size))


def _sum(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor


def _fault(error: ErrorType) -> RankError | None:
    """PyTorch's watchdog only notes that a collective has failed or run out of time."""
    if error == ErrorType.SUCCESS:
        return None
    if error == ErrorType.TIMEOUT:
        return RankError(f"The ranks are stuck: a collective has not ended in {TIMEOUT.total_seconds():.0f} s.")
    return RankError("A collective has failed in NCCL. Run again with NCCL_DEBUG=WARN to see why.")


def _abort() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def _close(abort: Abort) -> None:
    """After a fault, an orderly shutdown would wait for ranks that may be gone."""
    if abort.begun:
        abort.finish()
    elif dist.is_initialized():
        dist.destroy_process_group()
