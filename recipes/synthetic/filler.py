"""What lies between a fact and its question: chat, prose, code and dull sentences, up to a number of tokens."""

import itertools
from collections.abc import Callable, Iterator

from recipes.public.cleaning import sentences
from recipes.synthetic.material import TURN_TOKENS, Exchange, Material, some
from recipes.synthetic.phrasebook import Phrasebook

EXCHANGE_TOKENS = TURN_TOKENS["user"] + TURN_TOKENS["assistant"]
_MISSES = 8
"""How many pieces may fail to fit before the space counts as full."""


class Filler:
    def __init__(self, material: Material, book: Phrasebook, count: Callable[[str], int]) -> None:
        """It keeps to a part of the material, so that little has to be measured."""
        self._book, self._count, rng = book, count, book.rng
        self._exchanges = some(material.exchanges, 1500, rng)
        self._small_talk = material.small_talk
        self._prose = [text.split("\n\n") for text in some(material.prose, 250, rng)]
        self._code = some(material.code, 20, rng)
        self._dull = [book.draw("dull_sentence") for _ in range(3000)]

    def exchange_tokens(self, exchange: Exchange) -> int:
        return self._count(exchange[0]) + self._count(exchange[1]) + EXCHANGE_TOKENS

    def exchanges(self, tokens: int) -> list[Exchange]:
        rng = self._book.rng
        kinds = [self._taught] * 7 + [self._pasted, self._pasted, self._recited, self._chatter]
        streams = [kind() for kind in rng.sample(kinds, rng.choice((1, 1, 1, 3)))]
        if self._book.chance(0.12):
            streams = [itertools.cycle([next(streams[0]) for _ in range(rng.randint(1, 10))])]
        taken, left = _take((next(rng.choice(streams)) for _ in itertools.count()), self.exchange_tokens, tokens)
        return taken + _take(self._chatter(), self.exchange_tokens, left)[0]

    def passage(self, tokens: int, *, natural: bool = False) -> tuple[list[str], str]:
        """Pieces of text, and what joins them."""
        kinds = [self._sentences] * 3 + [self._paragraphs] * 2 + [self._answers]
        kind = self._book.rng.choice(kinds if natural else kinds + [self._dull_sentences] * 4 + [self._code_lines])
        separator = {self._paragraphs: "\n\n", self._answers: "\n\n", self._code_lines: "\n"}.get(kind)
        separator = separator or self._book.rng.choice("    \n")

        def cost(piece: str) -> int:
            return self._count(separator + piece if separator == " " else piece + separator)

        taken, left = _take(kind(), cost, tokens)
        return taken + _take(self._sentences(), cost, left)[0], separator

    def _taught(self) -> Iterator[Exchange]:
        while True:
            yield self._book.rng.choice(self._exchanges)

    def _pasted(self) -> Iterator[Exchange]:
        reply = self._book.draw("acknowledgement")
        return ((text, reply) for text in self._blocks())

    def _recited(self) -> Iterator[Exchange]:
        return ((self._book.draw("request_to_read"), text) for text in self._blocks())

    def _chatter(self) -> Iterator[Exchange]:
        pick, replies = self._book.rng.choice, [self._book.draw("acknowledgement") for _ in range(3)]
        while True:
            yield pick(self._small_talk) if self._book.chance(0.4) else (pick(self._dull), pick(replies))

    def _blocks(self) -> Iterator[str]:
        if self._book.chance(0.65):
            return self._paragraphs()
        dull, size = self._dull_sentences(), self._book.rng.randint(1, 12)
        return (" ".join(itertools.islice(dull, size)) for _ in itertools.count())

    def _paragraphs(self) -> Iterator[str]:
        while True:
            yield from self._book.rng.choice(self._prose)

    def _sentences(self) -> Iterator[str]:
        return (sentence for paragraph in self._paragraphs() for sentence in sentences(paragraph))

    def _answers(self) -> Iterator[str]:
        return (answer for _, answer in self._taught())

    def _code_lines(self) -> Iterator[str]:
        while True:
            yield from self._book.rng.choice(self._code).split("\n")

    def _dull_sentences(self) -> Iterator[str]:
        rng = self._book.rng
        few = rng.sample(self._dull, rng.choice((1, 3, 5, 5, 8, 20, 200)))
        return itertools.cycle(few) if self._book.chance(0.6) else (rng.choice(few) for _ in itertools.count())


def _take(pieces: Iterator, cost: Callable, tokens: int) -> tuple[list, int]:
    """The pieces that fit, and the tokens left."""
    taken, misses = [], 0
    while misses < _MISSES and tokens > 3:
        if (size := cost(piece := next(pieces))) <= tokens:
            taken.append(piece)
            tokens -= size
        else:
            misses += 1
    return taken, tokens
