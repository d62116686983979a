"""Mixes corpora by their shares of tokens, and packs their documents into rows.

Each row begins with the document that has waited longest, so none starves. The rest is the subset of a bounded buffer
that leaves the least room, and among equally good subsets the one of older documents.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from rorqual.errors import DataError, TrainingError
from rorqual.train.data.corpus import Corpus
from rorqual.train.documents import Document, Row

BUFFER_DOCUMENTS = 512
"""The buffer is full once it has this many documents, and enough for two rows."""
STATE_VERSION = 1

Item = TypeVar("Item")


@dataclass(frozen=True)
class Source:
    corpus: Corpus
    share: float
    """Its part of the tokens, relative to the other sources'."""
    score_prompts: bool = False
    """Whether to score every token but the first and those of images, as in pre-training."""
    weight: float = 1.0
    """Becomes `Document.weight`."""


class Packer:
    """Rows of at most `length` tokens, in which each document takes a multiple of `page_tokens`.

    Without `repeat` every document comes once, so the shares decide only the order.
    """

    def __init__(
        self, sources: Sequence[Source], length: int, page_tokens: int, seed: int, *, repeat: bool = True
    ) -> None:
        assert all(0 <= source.share < math.inf for source in sources)
        self._streams = [
            _Stream(source, length, (seed % 2**64, number)) for number, source in enumerate(sources) if source.share
        ]
        if repeat and not (self._streams and all(len(stream.pieces) for stream in self._streams)):
            raise DataError(
                f"Some of the data has nothing to learn within its first {length:,} tokens. "
                "Train on longer rows, or check that its conversations have answers that are scored."
            )
        self._repeat = repeat
        self._buffer = _Buffer(self._draw, length, page_tokens)
        mixture = [(stream.pieces.digest, float(stream.source.share)) for stream in self._streams]
        self._identity = hashlib.sha256(repr((mixture, length, page_tokens, seed, repeat)).encode()).hexdigest()

    def rows(self, count: int) -> list[Row]:
        """The next rows. There are fewer than `count` only at the end of data that does not repeat."""
        rows: list[Row] = []
        while len(rows) < count and (places := self._buffer.take_row()):
            rows.append([self._streams[stream].document(piece) for stream, piece in places])
        return rows

    def state(self) -> dict[str, Any]:
        """What `restore` needs, ready for JSON."""
        return {
            "version": STATE_VERSION,
            "identity": self._identity,
            "drawn": [[stream.documents, stream.tokens] for stream in self._streams],
            "buffer": [list(place) for _, place in self._buffer.waiting],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes on exactly where a packer with the same arguments was."""
        if (state.get("version"), state.get("identity")) != (STATE_VERSION, self._identity):
            raise TrainingError(
                "The saved position in the data is for other data, shares, row length or seed. "
                "Resume with the ones that the run began with, or start a new run."
            )
        for stream, drawn in zip(self._streams, state["drawn"], strict=True):
            stream.documents, stream.tokens = drawn
        self._buffer.waiting.clear()
        for number, piece in state["buffer"]:
            self._buffer.add(int(self._streams[number].pieces.lengths[piece]), (number, piece))

    def _draw(self) -> tuple[int, tuple[int, int]] | None:
        """From the source that is furthest behind its share."""
        behind = [
            (stream.tokens / stream.source.share, number)
            for number, stream in enumerate(self._streams)
            if self._repeat or stream.documents < len(stream.pieces)
        ]
        if not behind:
            return None
        _, number = min(behind)
        tokens, piece = self._streams[number].draw()
        return tokens, (number, piece)


def pack(documents: Iterable[Document], length: int, page_tokens: int) -> list[Row]:
    """Rows for documents that are in memory, and that each fit in one."""
    sized = ((len(document), document) for document in documents)
    return list(iter(_Buffer(lambda: next(sized, None), length, page_tokens).take_row, []))


class _Stream:
    """A source's documents, in a new order for each epoch."""

    def __init__(self, source: Source, length: int, seed: tuple[int, int]) -> None:
        self.source, self._seed = source, seed
        self.pieces, *_ = source.corpus.cut(length, score_prompts=source.score_prompts)
        self.documents = self.tokens = 0
        """How many have been drawn."""
        self._epoch, self._order = -1, np.arange(0)

    def draw(self) -> tuple[int, int]:
        """The length and the number of the next piece."""
        epoch, place = divmod(self.documents, len(self.pieces))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng((*self._seed, epoch)).permutation(len(self.pieces))
        piece = int(self._order[place])
        tokens = int(self.pieces.lengths[piece])
        self.documents, self.tokens = self.documents + 1, self.tokens + tokens
        return tokens, piece

    def document(self, piece: int) -> Document:
        document = self.pieces[piece]
        scored = document.scored
        if self.source.score_prompts:
            scored = np.arange(len(document)) > 0
            for start, image in document.images:
                scored[start : start + image.span_length] = False
        return Document(document.tokens, scored, document.images, self.source.weight)


class _Buffer(Generic[Item]):
    """Items that wait for a row, oldest first. `draw` gives the next one after its length, or None at the end."""

    def __init__(self, draw: Callable[[], tuple[int, Item] | None], length: int, page_tokens: int) -> None:
        assert length % page_tokens == 0
        self._draw, self._page_tokens, self._row_pages = draw, page_tokens, length // page_tokens
        self.waiting: list[tuple[int, Item]] = []
        """Each after its number of pages."""

    def add(self, tokens: int, item: Item) -> None:
        assert tokens <= self._row_pages * self._page_tokens
        self.waiting.append((-(-tokens // self._page_tokens), item))

    def take_row(self) -> list[Item]:
        # Bit n of sums[i] is set if the oldest item and some of the i after it fill exactly n pages.
        sums: list[int] = []
        possible, seen_pages = (2 << self._row_pages) - 1, 0
        while len(sums) < BUFFER_DOCUMENTS or seen_pages < 2 * self._row_pages:
            if len(sums) == len(self.waiting):
                if (drawn := self._draw()) is None:
                    break
                self.add(*drawn)
            pages = self.waiting[len(sums)][0]
            sums.append((sums[-1] | sums[-1] << pages) & possible if sums else 1 << pages)
            seen_pages += pages
            if sums[-1] >> self._row_pages:
                break
        if not sums:
            return []
        left, row = sums[-1].bit_length() - 1, []
        for index in reversed(range(len(sums))):
            if not index or not sums[index - 1] >> left & 1:
                pages, item = self.waiting.pop(index)
                left -= pages
                row.append(item)
        return row[::-1]
