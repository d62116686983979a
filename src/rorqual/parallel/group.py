"""The two collectives that serving needs, on a process group of its own, so the caller's default group is left alone.

NCCL's are queued like any kernel, and a CUDA graph holds them. Gloo's run on the host, in a pause of the graph.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rorqual.kernels.pauses import pause
from rorqual.parallel.backends import WATCHDOG, Abort, connect, sums_are_right
from rorqual.parallel.ranks import TIMEOUT, Ranks


class Group:
    """Every rank must make one, and then the same calls in the same order."""

    def __init__(self, ranks: Ranks) -> None:
        self.rank, self.size, self._nccl = ranks.rank, ranks.size, ranks.backend == "nccl"
        self._sum, self._broadcast = c10d.AllreduceOptions(), c10d.BroadcastOptions()
        self._sum.asyncOp = self._broadcast.asyncOp = False  # NCCL then uses the caller's stream.
        self.check = ranks.check
        self._backend: Any
        self._abort: Abort | None = None
        store = c10d.PrefixStore("serving", ranks.store)
        ranks.exchange()  # Making a group would not notice that a rank has died.
        with ranks.environment(**WATCHDOG):
            if self._nccl:
                # Registering a graph's buffers can hang NCCL, and saves little on small ones. It reads this later.
                os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
                options = c10d.ProcessGroupNCCL.Options()
                options._timeout = 2 * TIMEOUT  # The ranks' own limit comes first, and names the cause.
                options.global_ranks_in_group = list(range(self.size))
                self._backend = c10d.ProcessGroupNCCL(store, self.rank, self.size, options)
                self._abort = Abort(self._backend.abort)
                ranks.on_fault.append(self._abort.begin)
            else:
                self._backend = c10d.ProcessGroupGloo(store, self.rank, self.size, TIMEOUT)
            ranks.at_close.callback(self._close)
            connect(ranks, lambda: sums_are_right(ranks, ranks.device, lambda ones: self.broadcast(self.sum(ones))))

    def sum(self, part: Tensor) -> Tensor:
        """In place, if `part` is contiguous. Each element is added up once and then handed round, so all ranks get the
        same bits."""
        return self._run(self._backend.allreduce, part.contiguous(), self._sum)

    def join(self, part: Tensor, own: range, width: int) -> Tensor:
        """[rows, width], of which each rank has its `own` columns. Adding zeros is exact, and takes uneven parts."""
        return self.sum(torch.nn.functional.pad(part, (own.start, width - own.stop)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's values. In place, if `tensor` is contiguous."""
        return self._run(self._backend.broadcast, tensor.contiguous(), self._broadcast)

    def _run(self, collective: Callable[..., c10d.Work | None], tensor: Tensor, options: object) -> Tensor:
        def run(values: Tensor) -> Tensor:
            if (work := collective([values], options)) is not None:
                work.wait()
            return values

        def through_host() -> None:
            tensor.copy_(run(tensor.cpu()))

        if not tensor.numel():
            return tensor
        if self._nccl or tensor.is_cpu:
            return run(tensor)
        pause(through_host)
        return tensor

    def _close(self) -> None:
        """An orderly shutdown would wait for ranks that may be gone."""
        if self._abort is not None:
            self._abort.finish()
        del self._backend
