"""Which experts deserve the faster places: those most likely to be used next.

How far that follows from recent uses and how far from older ones depends on the text and the weights. So each expert
has its rate of use over three spans, and its score is the mix of them that has lately predicted uses best.

A newcomer gets a slot only from an expert with a clearly lower score. A long step's own uses count only from the next
step on, so a prompt that goes through every expert once pushes nothing out.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import numpy.typing as npt

HALF_LIVES = np.array([3.0, 20.0, 160.0])
"""In steps."""
LONGEST_STEP = 64
"""A step of n tokens, of one prompt or of many streams, counts as the root of n steps, up to this."""
FEW_TOKENS = 8
"""A step up to this long teaches the mix, and its own uses count at once."""
MARGIN = 1.25
"""Without it, chance would keep swapping experts that are used equally."""
_FIT_STEPS, _MEMORY_STEPS = 8, 512

Scores = npt.NDArray[np.float64]


class Popularity:
    def __init__(self, keys: int) -> None:
        self._begun = itertools.count()
        self.forget(keys)

    def forget(self, keys: int) -> None:
        self.scores: Scores = np.zeros(keys)
        """The expected uses by the next token, as of the end of the last step."""
        self.used = np.zeros(keys)
        """For each token, in this step so far."""
        self._rates, self._mix = np.zeros((len(HALF_LIVES), keys)), np.full(len(HALF_LIVES), 1 / len(HALF_LIVES))
        self._gram, self._moments = np.zeros((len(HALF_LIVES),) * 2), np.zeros(len(HALF_LIVES))
        self._tokens, self._steps, self._gains, self._own = 1, 0, np.zeros(len(HALF_LIVES)), 0.0

    def begin_step(self, tokens: int) -> None:
        """The GPU may be waiting for this. So it makes no large array, and does not wake the threads of a BLAS."""
        (keys,) = (self.used != 0).nonzero()
        if self._own:
            self._learn(keys)
        self._rates *= 1 - self._gains[:, None]
        self._rates[:, keys] += self._gains[:, None] * self.used[keys]
        if next(self._begun) % _MEMORY_STEPS == 0:  # Subnormal numbers are slow.
            self._rates[self._rates < 1e-30] = 0
        np.einsum("i,ik->k", self._mix, self._rates, out=self.scores)
        self.used[keys] = 0
        self._tokens, self._gains = tokens, 1 - 0.5 ** (min(tokens**0.5, LONGEST_STEP) / HALF_LIVES)
        self._own = float(self._mix @ self._gains) if tokens <= FEW_TOKENS else 0.0

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Around steps that run in the middle of this one."""
        outer = self.used.copy(), self._tokens, self._gains, self._own
        self._gains, self._own = np.zeros_like(self._gains), 0.0
        try:
            yield
        finally:
            self.begin_step(1)
            self.used[:], self._tokens, self._gains, self._own = outer

    def note(self, uses: Mapping[int, int]) -> None:
        for key, count in uses.items():
            self.used[key] = count / self._tokens

    def claim_of(self, key: int) -> float:
        """The score of one that this step uses."""
        return float(self.scores[key] + self._own * self.used[key])

    def score_for(self, claim: float) -> float:
        """The score that makes this claim for a key that every token of the step uses."""
        return claim - self._own

    def is_used(self, key: int) -> bool:
        """Whether a short step has used it, which its score does not show yet. A key may be -1."""
        return key >= 0 and self._own > 0 and self.used[key] > 0

    def _learn(self, keys: npt.NDArray[np.intp]) -> None:
        """Least squares, without negative shares. `keys` are those that were used."""
        self._gram += np.einsum("ik,jk->ij", self._rates, self._rates)
        self._moments += np.einsum("ik,k->i", self._rates[:, keys], self.used[keys])
        self._steps += 1
        if self._steps % _FIT_STEPS == 0 and self._gram.diagonal().all():
            for at in [*range(len(self._mix))] * 4:
                change = (self._moments[at] - self._gram[at] @ self._mix) / self._gram[at, at]
                self._mix[at] = max(1e-3, self._mix[at] + change)
            self._gram *= 1 - _FIT_STEPS / _MEMORY_STEPS
            self._moments *= 1 - _FIT_STEPS / _MEMORY_STEPS


class Seats:
    """Which key has which slot of a tier. Slots from `open` on are not given out."""

    def __init__(self, keys: int, slots: int, worth: Callable[[], Scores]) -> None:
        """`worth` says what it would cost to lose each key, on the scale of the scores."""
        self.slot_of, self.key_in, self.open = np.full(keys, -1), np.full(slots, -1), slots
        self._worth = worth
        self._order: tuple[Scores, npt.NDArray[np.intp]] | None = None
        """This step's worths and their slots, the cheapest first."""
        self._taken = 0

    def begin_step(self) -> None:
        self._order, self._taken = None, 0

    def rank(self) -> tuple[Scores, npt.NDArray[np.intp]]:
        """It is done once in a step: by the first claim, or before that when there is time to spare."""
        if self._order is None:
            held = self.key_in[: self.open]
            worth = np.where(held < 0, -np.inf, self._worth()[held])
            self._order = worth[order := np.argsort(worth)], order
        return self._order

    def price(self) -> float:
        """No score up to this earns a slot."""
        worth, _ = self.rank()
        return worth.item(self._taken) * MARGIN if self._taken < len(worth) else np.inf

    def claim(self, score: float, spared: Callable[[int], bool] = lambda _: False) -> int | None:
        """A slot for a newcomer, if it deserves one that no `spared` key has. `vacate` it next."""
        _, order = self.rank()
        while score > self.price():
            slot, self._taken = int(order[self._taken]), self._taken + 1
            if not spared(int(self.key_in[slot])):
                return slot
        return None

    def vacate(self, slot: int) -> int:
        """Returns the key that was there, or -1."""
        if (key := int(self.key_in[slot])) >= 0:
            self.slot_of[key] = self.key_in[slot] = -1
        return key

    def seat(self, key: int, slot: int) -> None:
        assert self.slot_of[key] < 0 and self.key_in[slot] < 0
        self.slot_of[key], self.key_in[slot] = slot, key
