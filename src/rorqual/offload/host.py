"""Missed experts computed on the CPU, from the shelf into a mailbox, while the caller queues the GPU's share."""

import logging
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from rorqual.kernels import experts as twins
from rorqual.offload.form import Form
from rorqual.offload.mailbox import Mailbox
from rorqual.offload.shelf import Shelf

FEW_THREADS = 4
"""With no more than this, the caller's help is worth more than what it could do meanwhile."""

Integers = npt.NDArray[np.int64]

log = logging.getLogger(__name__)


class Host:
    def __init__(self, form: Form, shelf: Shelf, *, exact: bool) -> None:
        """With `exact` it keeps to the twin's arithmetic, which is far slower than the FP4 kernel."""
        self._form, self._shelf, self._kernel = form, shelf, None
        self.needs_help = True
        """Unless so, what is started gets done without `wait`, and shows that in the mailbox."""
        if not exact:
            from rorqual.kernels.host import HostExperts  # Numba is slow to import.
            from rorqual.kernels.host.cores import default_threads
            from rorqual.kernels.host.lookout import Choices, Offer, compile_lookout

            compile_lookout()  # Or the first step would wait for it.
            self._choices, self._offer = Choices, Offer
            threads = min(default_threads(), torch.get_num_threads())  # Which ranks on one machine have divided.
            self._kernel = HostExperts(form.mlp.gate.columns, form.mlp.gate.rows, form.mlp.limit, threads)
            self.needs_help = threads <= FEW_THREADS
            log.info("Experts on the CPU use %s.", self._kernel.describe())

    def start(self, mailbox: Mailbox, active: int, slots: list[int], pairs: Sequence[Sequence[int]]) -> None:
        """Begin to add results to the mailbox: those of `pairs[i]`, by the expert in the shelf's `slots[i]`."""
        self.wait()
        listed = [pair for own in pairs for pair in own]
        rows = slice(mailbox.filled, mailbox.filled + len(listed))
        flat, mailbox.filled = mailbox.pairs[1 + rows.start : 1 + rows.stop], rows.stop
        flat[:] = listed
        if self._kernel is not None:
            addresses = self._shelf.addresses.take([slots[at] for at, own in enumerate(pairs) for _ in own], 0)
            inputs, mailbox.pairs[0] = (mailbox.x, flat // active, mailbox.weights.take(flat)), ~rows.stop
            self._kernel.start(*inputs, addresses, mailbox.results[rows], mailbox.count_address)
            return
        mailbox.pairs[0] = rows.stop
        x, weights, results = (mailbox.tensors[name] for name in ("x", "weights", "results"))
        for slot, own, out in zip(slots, pairs, results[rows].split([len(own) for own in pairs]), strict=True):
            at, mlp = torch.tensor(own), self._form.packed(self._shelf.parts(slot))
            out.copy_(twins.expert(x[at // active], mlp, None, weights[at, None]))

    def start_on_request(self, mailbox: Mailbox, places: Integers, slots: Integers, shares: Integers) -> int:
        """Wait for one token's request, and at once begin what is on offer; see `Offer`. Returns how many that is."""
        if self._kernel is None or mailbox.flag is None:
            return 0
        active = len(shares) - 1
        choices = self._choices(mailbox.flag, mailbox.chosen[:active], mailbox.weights, mailbox.pairs)
        offer = self._offer(places, slots, self._shelf.addresses, shares)
        return self._kernel.start_on_choices(mailbox.x, choices, offer, mailbox.results[:active])

    def wait(self) -> None:
        if self._kernel is not None:
            self._kernel.wait()
