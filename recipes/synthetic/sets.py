"""The sets, each as an endless stream of records. A file's records depend only on the seed, the set and its number."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from recipes.records import Record
from recipes.synthetic import basics, copying, loops, tools
from recipes.synthetic.filler import Filler
from recipes.synthetic.material import TURN_TOKENS, Material, estimate_tokens, token_counter
from recipes.synthetic.phrasebook import Phrasebook
from recipes.synthetic.recall import Recall

MILLION_TOKENS = {
    "recall_short": 22.0,
    "recall_long": 38.0,
    "recall_longest": 0.0,
    "copying": 6.0,
    "tools": 35.0,
    "basics": 2.0,
    "loops": 4.0,
}
SHORT_TOKENS, LONG_TOKENS = 600, 4096
_PREAMBLE_TOKENS, _CALL_TOKENS = 270, 30


@dataclass(frozen=True)
class Maker:
    material: Material
    seed: int
    tokenizer: Path | None = None
    longest: int = 6144

    def book(self, name: str, number: int) -> Phrasebook:
        return Phrasebook(random.Random(f"{self.seed} {name} {number}"), self.material.vocabulary)

    def records(self, name: str, number: int, tokens: float) -> Iterator[Record]:
        """About `tokens` of one set."""
        for record, size in self._stream(name, self.book(name, number)):
            yield record
            if (tokens := tokens - size) <= 0:
                return

    def _stream(self, name: str, book: Phrasebook) -> Iterator[tuple[Record, int]]:
        if name.startswith("recall"):
            # A short document is far from the length limit, so an estimate will do.
            count = token_counter(None if name == "recall_short" else self.tokenizer)
            recall = Recall(book, Filler(self.material, book, count), count)
            lengths = (self._length(name, book.rng) for _ in itertools.count())
            return ((recall.record(length, 0.25), length) for length in lengths)
        make: Callable[[], Record] = {
            "copying": lambda: copying.record(book),
            "tools": lambda: tools.record(book, self.material),
            "loops": lambda: loops.record(book.rng, self.material),
            "basics": lambda: basics.record(book, self.material),
        }[name]
        return ((record, _rough_tokens(record)) for record in iter(make, None))

    def _length(self, name: str, rng: random.Random) -> int:
        if name == "recall_short":
            return rng.randint(110, SHORT_TOKENS)
        if name == "recall_longest":
            return rng.randint(LONG_TOKENS, self.longest)
        return rng.randint(*rng.choices(((SHORT_TOKENS, 1500), (1500, 3500), (3700, LONG_TOKENS)), (42, 28, 30))[0])


def _rough_tokens(record: Record) -> int:
    if "text" in record:
        return estimate_tokens(record["text"])
    tokens = _PREAMBLE_TOKENS + len(str(record["tools"])) // 4 if "tools" in record else 0
    for message in record["messages"]:
        tokens += TURN_TOKENS[message["role"]] + len(message["content"] + message.get("reasoning_content", "")) // 3
        tokens += sum(_CALL_TOKENS + len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return tokens
