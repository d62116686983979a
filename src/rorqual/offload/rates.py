"""What a missed expert costs on this machine, copied or computed, and how misses are shared between the two."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from rorqual.offload.host import Host, Integers
from rorqual.offload.mailbox import Mailbox
from rorqual.offload.rack import Delivery, Rack
from rorqual.offload.shelf import Shelf

_TRIALS, _MANY_TOKENS = 5, 8
_SPAN_SECONDS = 0.3
_LAG_SECONDS = 0.45e-3
"""What a Xeon loses by using the bus at all: Python queues the products of copied experts one by one, and a copy and
the CPU slow each other by a sixth."""
_HORIZON_STEPS = 25
"""For how long a difference between scores is taken to last. It was chosen on simulated traces."""


class Rates(NamedTuple):
    """Seconds for one expert."""

    copy: float
    compute: float
    """For one token."""
    each_token: float
    """For each further one."""
    lag: float = 0.0
    """What the bus's share takes beyond its copies."""

    @property
    def toll(self) -> float:
        """What an expert must add to the next token's expected hits to pay for being copied and not computed."""
        return min(1, max(0, (self.lag + self.copy) / self.compute - 1)) / _HORIZON_STEPS

    def after(self, copies: float, busy: float) -> "Rates":
        """For `share`, if the bus has that many copies to make first, and the CPU that many seconds of work."""
        return self._replace(lag=self.lag + copies * self.copy - busy) if self.copy < math.inf else self

    def share(self, tokens: Mapping[int, int], copied: Collection[int]) -> tuple[list[int], list[int]]:
        """Divide experts, each with its count of `tokens`, into those to copy and those to compute.

        Both happen at once, so the next goes to whichever would finish it sooner: the bus takes those with the most
        tokens and the CPU those with the fewest. `copied` are copied anyway.
        """
        rest = sorted((key for key in tokens if key not in copied), key=tokens.__getitem__)
        copies, computed, busy = list(copied), [], 0.0
        while rest:
            done = busy + self.compute + self.each_token * (tokens[rest[0]] - 1)
            if self.lag + (len(copies) + 1) * self.copy < done:
                copies.append(rest.pop())
            else:
                computed.append(rest.pop(0))
                busy = done
        return copies, computed


@functools.lru_cache(maxsize=16)
def cpu_shares(rates: Rates, active: int) -> Integers:
    """How many of one token's misses the CPU takes, for each count of them."""
    return np.array([len(rates.share(dict.fromkeys(range(missed), 1), ())[1]) for missed in range(active + 1)])


def measure(shelf: Shelf, rack: Rack, host: Host, mailbox: Mailbox, experts: int = 4) -> Rates:
    """On the shelf's own memory. Each trial takes other slots, as far as there are any, so no cache helps."""
    mailbox.tensors["x"].fill_(1)
    mailbox.weights[:] = 1
    experts, turns = min(experts, len(mailbox.results)), itertools.cycle(range(len(shelf.memory)))
    many = min(_MANY_TOKENS, len(mailbox.results) // experts)

    def least(work: Callable[[list[int]], None]) -> float:
        times: list[float] = []
        while len(times) < _TRIALS and (len(times) < 2 or sum(times) < _SPAN_SECONDS):
            slots, start = [next(turns) for _ in range(experts)], time.perf_counter()
            work(slots)
            times.append(time.perf_counter() - start)
        return min(times) / experts

    def copy(slots: list[int]) -> None:
        rack.put([Delivery(-1, shelf.memory[slot], shelf.starts(slot)) for slot in slots])
        rack.wait_for_copies()

    def compute(slots: list[int], tokens: int = 1) -> None:
        mailbox.clear()
        host.start(mailbox, 1, slots, [[0] * tokens] * len(slots))
        host.wait()

    one, several = least(compute), least(lambda slots: compute(slots, many))
    return Rates(least(copy) if rack.spare else math.inf, one, max(0, several - one) / max(1, many - 1), _LAG_SECONDS)
