"""Bits per byte, from the engine's prompt log-probabilities."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rorqual.api.engine import Engine
from rorqual.api.inside import Inside
from rorqual.api.streams import Stream
from rorqual.chat.tokenizer import Tokenizer
from rorqual.errors import DataError, RequestError
from rorqual.evaluation.passages import Passage, last_answer, passages
from rorqual.progress import progress_bar
from rorqual.train.data.records import Record, read_records

_STEPS_AHEAD = 4
"""The engine is kept supplied with this many steps' worth of tokens."""


@dataclass
class Score:
    nats: float = 0.0
    bytes: int = 0
    """Of the scored text, in UTF-8."""
    tokens: int = 0
    documents: int = 0
    documents_in_pieces: int = 0
    """Those that did not fit in the context."""

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes

    def add(self, ids: Sequence[int], logprobs: Iterable[float], tokenizer: Tokenizer) -> None:
        self.nats -= math.fsum(logprobs)
        self.bytes += sum(len(tokenizer.token_bytes(token)) for token in ids)
        self.tokens += len(ids)


@dataclass(frozen=True)
class Data:
    """Files that have been read once, so that a bad line is found before a model is loaded."""

    paths: Sequence[Path]
    record_count: int

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Data":
        count = 0
        for record in read_records(paths):
            if record.messages:
                last_answer(record)
            count += 1
        if not count:
            raise DataError(f"There is no text in {', '.join(map(str, paths)):.300}.")
        return cls(paths, count)

    def records(self, label: str) -> Iterator[Record]:
        with progress_bar(label, self.record_count) as advance:
            for record in read_records(self.paths):
                yield record
                advance(1)


def score(engine: Engine, data: Data) -> Score:
    info, tokenizer, total = engine.info, tokenizer_of(engine), Score()
    running: deque[tuple[Passage, Stream]] = deque()
    queued_tokens = 0
    for passage in passages(data.records("Scoring"), tokenizer, info.config, passage_tokens(engine)):
        prompt, tools = (passage.chat["messages"], passage.chat["tools"]) if passage.chat else (passage.ids, None)
        running.append((passage, engine.stream(prompt, tools, max_tokens=1, temperature=0, prompt_logprobs=True)))
        queued_tokens += len(passage.ids)
        while len(running) > 1 and queued_tokens > _STEPS_AHEAD * info.max_num_batched_tokens:
            queued_tokens -= len(running[0][0].ids)
            _collect(*running.popleft(), tokenizer, total)
    for passage, stream in running:
        _collect(passage, stream, tokenizer, total)
    return total


def tokenizer_of(engine: Engine) -> Tokenizer:
    return Inside(engine).prompts.need_tokenizer("text")


def passage_tokens(engine: Engine) -> int:
    """The longest passage: every request leaves room for one token of answer."""
    if engine.info.max_model_len < 3:
        raise RequestError(f"max_model_len is {engine.info.max_model_len}, but scoring needs at least 3.")
    return engine.info.max_model_len - 1


def _collect(passage: Passage, stream: Stream, tokenizer: Tokenizer, total: Score) -> None:
    output = next(piece.output for piece in stream if piece.output is not None)
    assert output.prompt_logprobs is not None and output.prompt_tokens == len(passage.ids)
    logprobs = (value for value in output.prompt_logprobs[passage.prompt_tokens :] if value is not None)
    total.add(passage.ids[passage.prompt_tokens :], logprobs, tokenizer)
    total.documents += passage.piece == 0
    total.documents_in_pieces += passage.piece == 1
