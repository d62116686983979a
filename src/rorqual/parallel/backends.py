"""Connects and aborts gloo and NCCL, for serving and training alike, so that neither can hang a rank."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from rorqual.parallel.ranks import Ranks
from rorqual.parallel.watch import RankError

CONNECT_SECONDS = 300
WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
"""PyTorch must neither end the process nor abort NCCL by itself. Queued work would go on with wrong sums, while the
ranks know of no fault."""
_ABORT_SECONDS = 5
_REMEDIES = {
    "nccl": "Run again with NCCL_DEBUG=WARN to see why. A container needs --shm-size=1g or more. If the GPUs can't "
    "reach each other's memory, try NCCL_NVLS_ENABLE=0, and then NCCL_P2P_DISABLE=1.",
    "gloo": "Across machines, set GLOO_SOCKET_IFNAME to the interface that joins them.",
}


def connect(ranks: Ranks, attempt: Callable[[], bool]) -> None:
    """`attempt` makes a group's first collectives, and says whether their results are right.

    It runs on another thread, since neither an abort nor Ctrl-C can reach one that waits for NCCL to connect.
    """
    done, deadline = Future[bool](), time.monotonic() + CONNECT_SECONDS

    def run() -> None:
        try:
            if ranks.device.type == "cuda":
                torch.cuda.set_device(ranks.device)
            done.set_result(attempt())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="rorqual-connect", daemon=True).start()
    while not wait([done], 0.1).done and time.monotonic() < deadline:
        ranks.check()
    try:
        if done.done() and done.result():
            return
        problem = "a sum came out wrong" if done.done() else f"nothing came back in {CONNECT_SECONDS} s"
    except torch.distributed.DistError as error:
        if (cause := ranks.cause(error)) is not error:
            raise cause from None
        problem = str(error).strip()
    ranks.check()
    raise RankError(f"The ranks can't work together through {ranks.backend} ({problem}). {_REMEDIES[ranks.backend]}")


def sums_are_right(ranks: Ranks, device: torch.device, add_up: Callable[[Tensor], Tensor]) -> bool:
    """NCCL picks its method by a tensor's size, and sets each up at first use. That can take most of a GiB, which must
    be gone before memory is planned."""
    counts = [4**power for power in range(14 if device.type == "cuda" and ranks.backend == "nccl" else 1)]
    sums = (add_up(torch.ones(count, device=device)) for count in counts)
    return sum(int(each.ne(ranks.size).any()) for each in sums) == 0


class Abort:
    """NCCL's kernels end at once, with meaningless results.

    The call itself lasts until their graphs are gone, or for ever if NCCL is still connecting, so it has a thread.
    """

    def __init__(self, abort: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=abort, name="rorqual-abort", daemon=True)
        self._once = threading.Lock()

    @property
    def begun(self) -> bool:
        return self._thread.ident is not None

    def begin(self) -> None:
        with self._once:
            if not self.begun:
                self._thread.start()

    def finish(self) -> None:
        self.begin()
        self._thread.join(_ABORT_SECONDS)
