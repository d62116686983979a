"""Makes the ranks torch.distributed's default group, which training needs for FSDP2."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from rorqual.parallel.backends import Abort, connect, sums_are_right
from rorqual.parallel.ranks import TIMEOUT, Ranks


def init_default_group(ranks: Ranks) -> None:
    """All ranks must call it. The group lasts until they close."""
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    # Groups that are made later read it too. After an error NCCL's next call raises, and the process lives on.
    ranks.at_close.enter_context(ranks.environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"))
    abort = Abort(_abort)
    if ranks.backend == "nccl":
        ranks.on_fault.append(abort.begin)
    ranks.at_close.callback(_close, abort)
    ranks.exchange()  # The others may be slow to arrive, and that must not count as connecting.
    connect(ranks, functools.partial(_make, ranks))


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


def _abort() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def _close(abort: Abort) -> None:
    """After a fault, an orderly shutdown would wait for ranks that may be gone."""
    if abort.begun:
        abort.finish()
    elif dist.is_initialized():
        dist.destroy_process_group()
