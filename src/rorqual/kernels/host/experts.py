"""`HostExperts`: checks a call, owns its memory, and hands it to the threads."""

import logging
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.formats.matrix import SCALE_BLOCK
from rorqual.kernels.host import products
from rorqual.kernels.host.cores import default_threads
from rorqual.kernels.host.crew import Crew, aligned_zeros
from rorqual.kernels.host.lookout import Choices, Offer, Picked, compile_lookout
from rorqual.kernels.host.products import PORTABLE, Variant, compile_product, token_bytes

_BF16, _FP32, _INT32, _INT64 = map(np.dtype, (np.uint16, np.float32, np.int32, np.int64))

log = logging.getLogger(__name__)


class HostExperts:
    """Computes `kernels.experts.expert` for *pairs* of a token and an FP4 expert, on threads of its own.

    One thread at a time may call it. `threads` counts that thread, which works inside `wait`.
    """

    def __init__(self, width: int, hidden: int, limit: float, threads: int | None = None) -> None:
        if min(width, hidden) <= 0 or width % SCALE_BLOCK or hidden % SCALE_BLOCK:
            raise ValueError(f"An expert's sizes must be multiples of {SCALE_BLOCK}, not {width} and {hidden}.")
        if threads is not None and threads < 1:
            raise ValueError(f"Experts on the CPU need at least one thread, not {threads}.")
        self.width, self.hidden, self.threads = width, hidden, threads or default_threads()
        self._variant = _choose_variant(width, hidden)
        self._crew = Crew(self.threads)
        self._memory: dict[str, Any] = {}
        """Everything that the job points to."""
        self._close = weakref.finalize(self, _close, self._crew, self._memory)
        self._closed, self._job = False, self._crew.jobs[0]
        self._job["limit"], self._job["product_rows"] = limit if limit > 0 else math.inf, self._variant.rows
        self._reserve(products.MAX_TOKENS)

    def describe(self) -> str:
        return f"{self._variant.name}, {self.threads} thread{'s' * (self.threads > 1)}"

    def start(
        self,
        x: NDArray[Any],
        tokens: NDArray[np.int32],
        weights: NDArray[np.float32],
        addresses: NDArray[np.int64],
        out: NDArray[Any],
        signal: int = 0,
    ) -> None:
        """Begins to fill `out` [pairs, width], and returns. Until `wait` returns, none of the arrays may change.

        `x` is [rows, width], and like `out` is float32 or the bits of bf16 as uint16. A pair has its row of `x` in
        `tokens` and its routing weight in `weights`. `addresses` [pairs, 6] are those of the weight and the scale of
        w1, w3 and w2, which are taken on trust. Adjacent pairs of one expert read it once.

        `signal` may be the address of an int32, whose bits are inverted when `out` is complete.
        """
        self._make_ready(x, out, pairs := len(tokens))
        _check("tokens", tokens, _INT32, (pairs,))
        _check("weights", weights, _FP32, (pairs,))
        _check("addresses", addresses, _INT64, (pairs, 6))
        self._job["signal"] = signal
        x, *routing = map(np.ascontiguousarray, (x, tokens, weights, addresses))
        self._memory["call"] = arrays = x.view(_BF16), *routing, out.view(_BF16)
        if not self._crew.begin(*arrays):
            raise ValueError(f"tokens run from {tokens.min()} to {tokens.max()}, but x has {len(x)} rows.")

    def start_on_choices(self, x: NDArray[Any], choices: Choices, offer: Offer, out: NDArray[Any]) -> int:
        """Waits for the `choices` of the token in the first row of `x`, and starts those that are on offer.

        Returns how many rows of `out` [k, width] they will fill. That is none if the choices are slow to come.
        """
        self._make_ready(x, out, len(choices.chosen))
        self._memory["call"] = x, choices, out
        crew, rows = self._crew, (x.view(_BF16), out.view(_BF16))
        return compile_lookout()(crew.address, crew.jobs, *rows, *choices, *offer, *self._memory["picked"])

    def wait(self) -> None:
        """Joins in the work, without the GIL, until `out` is complete."""
        if "call" in self._memory:
            self._crew.finish()
            del self._memory["call"]

    def close(self) -> None:
        """Completes what was started, and ends the threads."""
        self.wait()
        self._closed = True
        self._close()

    def _make_ready(self, x: NDArray[Any], out: NDArray[Any], pairs: int) -> None:
        if self._closed:
            raise ValueError("These experts are closed.")
        dtype = _BF16 if x.dtype == _BF16 else _FP32
        _check("x", x, dtype, (len(x), self.width))
        _check("out", out, dtype, (pairs, self.width))
        if not out.flags.carray:
            raise ValueError("out must be contiguous, aligned and writable.")
        self.wait()
        if pairs > self._capacity:
            self._reserve(pairs)

    def _reserve(self, pairs: int) -> None:
        self._memory["picked"] = Picked.blank(pairs)
        self._memory["firsts"] = firsts = np.zeros(pairs + 1, np.int64)
        self._job["firsts"] = firsts.ctypes.data
        for name, columns in ("inward", self.width), ("outward", self.hidden):
            product, size = compile_product(self._variant, columns), token_bytes(columns)
            records = aligned_zeros(pairs * size)
            self._memory[name] = product, records
            self._job[name] = product.address, columns, records.ctypes.data, size
        self._capacity = pairs


def _close(crew: Crew, memory: dict[str, Any]) -> None:
    """`memory` is here only to stay alive until the threads have stopped."""
    crew.close()


def _check(name: str, array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"{name} must be {dtype} {list(shape)}, not {array.dtype} {list(array.shape)}.")


def _choose_variant(width: int, hidden: int) -> Variant:
    """The fastest whose code, for these very sizes, gives the bits of the portable one."""
    expected = [products.sample(PORTABLE, columns) for columns in (width, hidden)]
    for variant in products.supported_variants():
        if [products.sample(variant, columns) for columns in (width, hidden)] == expected:
            return variant
        log.warning("The %s kernel for experts fails its check on this CPU, so a slower one runs.", variant.name)
    return PORTABLE
