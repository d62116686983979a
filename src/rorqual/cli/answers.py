"""Shows an answer as it comes: a bar while a long prompt is read, then the text, then a line of figures."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rorqual.cli import terminal

if TYPE_CHECKING:
    from rorqual import Engine, Output, Piece
    from rorqual.api.streams import Stream


def with_progress(engine: Engine, stream: Stream) -> Iterator[Piece]:
    """The stream's pieces. Until the first, a prompt of several steps has a progress bar."""
    from rorqual.api.inside import Inside
    from rorqual.progress import progress_bar

    _, prompt_tokens = stream._prefill_progress
    if prompt_tokens > engine.info.max_num_batched_tokens:
        with progress_bar("Reading the prompt", prompt_tokens) as advance:
            shown = 0

            def catch_up(_: object) -> None:
                nonlocal shown
                done, _total = stream._prefill_progress
                advance(done - shown)
                shown = done

            Inside(engine).observe_steps(catch_up)
            try:
                first = next(stream)
            finally:
                Inside(engine).observe_steps(None)
        yield first
    yield from stream


class Printer:
    """Writes reasoning to standard error and text to standard output, and remembers both."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""

    def show(self, pieces: Iterator[Piece]) -> Output:
        """However the answer ends, the lines that it began are ended."""
        try:
            for piece in pieces:
                self._add(piece)
        finally:
            if self.reasoning and not self.text:
                terminal.notice("")
            if self.text and not self.text.endswith("\n"):
                terminal.write("\n")
        assert piece.output is not None
        return piece.output

    def _add(self, piece: Piece) -> None:
        self.reasoning += piece.reasoning
        terminal.write(piece.reasoning, sys.stderr)
        if piece.text and self.reasoning and not self.text:
            terminal.notice("\n")
        self.text += piece.text
        terminal.write(piece.text)


def prefill_rate(output: Output) -> float:
    return output.prompt_tokens / output.first_token_seconds


def decode_rate(output: Output) -> float | None:
    """The first token comes from prefill, so one token alone has no rate."""
    return (len(output.token_ids) - 1) / output.decode_seconds if output.decode_seconds else None


def summary(output: Output) -> str:
    rate = decode_rate(output)
    speed = "" if rate is None else f" at {_speed(rate)}"
    ending = "cut off at the token limit" if output.finish_reason == "length" else "finished"
    return (
        f"Prompt: {output.prompt_tokens:,} tokens in {output.first_token_seconds:,.2f} s "
        f"({_speed(prefill_rate(output))}). Answer: {len(output.token_ids):,} tokens{speed}, {ending}."
    )


def _speed(rate: float) -> str:
    return f"{rate:,.0f} tokens/s" if rate >= 100 else f"{rate:.3g} tokens/s"
