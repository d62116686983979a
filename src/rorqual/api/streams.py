"""Reads a sequence's tokens as text: all at once, or piece by piece in a thread or a coroutine.

Text is made by whoever reads it, so a slow reader holds up nobody. A sequence never refers to its stream, which lets a
stream that is dropped cancel its request.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Self

from rorqual.api.results import Output, Piece
from rorqual.chat.replies import CompletionParser, Delta, ReplyParser
from rorqual.engine.sequence import Sequence

Parser = CompletionParser | ReplyParser


class Answer:
    """Without a `parser` there is no text."""

    def __init__(self, sequence: Sequence, parser: Parser | None, *, logprobs: bool) -> None:
        self.sequence, self._parser, self._logprobs = sequence, parser, logprobs
        self._deltas: list[Delta] = []
        """One for each token that has been read."""

    def next_piece(self) -> Piece | None:
        """None if it has not come yet. Must not be called again after the last piece or an error."""
        ended = self.sequence.ended.is_set()  # Read first: tokens may still be added until it is set.
        if len(self._deltas) < len(self.sequence.token_ids):
            token = self.sequence.token_ids[len(self._deltas)]
            delta = self._read(token)
            return Piece(text=delta.text, reasoning=delta.reasoning, token_ids=[token])
        if not ended:
            return None
        output, last = self.output(), self._deltas[-1]
        return Piece(text=last.text, reasoning=last.reasoning, token_ids=[], output=output)

    def output(self) -> Output:
        """Wait for the end. Must be called only once."""
        sequence, parser = self.sequence, self._parser
        sequence.ended.wait()
        if sequence.error is not None:
            raise sequence.error
        for token in sequence.token_ids[len(self._deltas) :]:
            self._read(token)
        last = Delta() if parser is None else parser.finish(cut_short=not sequence.stopped)
        self._deltas.append(last)
        stopped = sequence.stopped or (parser is not None and parser.stopped)
        return Output(
            text="".join(delta.text for delta in self._deltas),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            tool_calls=last.tool_calls,
            token_ids=sequence.token_ids,
            finish_reason="length" if not stopped else "tool_calls" if last.tool_calls else "stop",
            prompt_tokens=sequence.prompt_tokens,
            cached_tokens=sum(sequence.cached_tokens.values()),
            cached_by_tier=sequence.cached_tokens,
            exact_resume=sequence.exact,
            logprobs=sequence.logprobs if self._logprobs else None,
            top_logprobs=sequence.top_logprobs if sequence.request.top_logprobs else None,
            prompt_logprobs=[None, *sequence.prompt_logprobs] if sequence.request.prompt_logprobs else None,
            first_token_seconds=sequence.first_token_at - sequence.submitted_at,
            decode_seconds=sequence.last_token_at - sequence.first_token_at,
        )

    def _read(self, token: int) -> Delta:
        parser = self._parser
        self._deltas.append(
            Delta() if parser is None or token in self.sequence.request.stop_ids else parser.feed([token])
        )
        return self._deltas[-1]


class _Pieces:
    def __init__(self, answer: Answer, cancel: Callable[[Sequence], None]) -> None:
        """`cancel` also keeps the engine alive for as long as the stream is."""
        self._answer, self._cancel, self._open = answer, cancel, True

    @property
    def _prefill_progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens have run, and how many it has. Any thread may ask, for a progress bar."""
        return self._answer.sequence.prefilled, self._answer.sequence.prompt_tokens

    def close(self) -> None:
        """Cancel the request, unless it has finished. No more pieces come."""
        self._open = False
        self._cancel(self._answer.sequence)

    def __del__(self) -> None:
        self.close()

    def _poll(self) -> Piece | None:
        piece = self._answer.next_piece()
        if piece is not None and piece.output is not None:
            self._open = False
        return piece


class Stream(_Pieces):
    """An iterator of pieces. Closing it, dropping it or interrupting it cancels the request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            while self._open:
                # Listening before looking means that no news is missed.
                news = threading.Event()
                self._answer.sequence.wake = news.set
                if (piece := self._poll()) is not None:
                    return piece
                news.wait()
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Pieces):
    """The same for asyncio. Cancelling the task that awaits a piece cancels the request too."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            while self._open:
                news = asyncio.Event()
                self._answer.sequence.wake = _waker(news)
                if (piece := self._poll()) is not None:
                    return piece
                await news.wait()
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _waker(news: asyncio.Event) -> Callable[[], None]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(news.set)

    return wake
