"""What rorqual's own server, commands and trainer need of an `Engine` beyond its public calls.

This is the one way in, and it is no part of the public surface. Beside it, the commands give an engine the two private
options that its docstring describes, and the decode worker is a subclass.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rorqual.api.engine import Engine
from rorqual.api.prompts import Prompts
from rorqual.api.results import Output
from rorqual.api.streams import Answer, Stream
from rorqual.chat.tokenizer import Tokenizer
from rorqual.engine.loop import StepReport
from rorqual.engine.plan import Plan
from rorqual.engine.status import Status
from rorqual.model.transformer import Transformer


def engine_around(model: Transformer, plan: Plan, tokenizer: Tokenizer | None = None) -> Engine:
    """For a model that is already loaded. It reuses no prefix."""
    return Engine._of(model, plan, tokenizer)


@dataclass(frozen=True)
class Inside:
    """Any thread may call it."""

    engine: Engine

    @property
    def prompts(self) -> Prompts:
        """Checks options and prompts, and makes the `Answer`s that the calls below take."""
        return self.engine._prompts

    @property
    def model(self) -> Transformer:
        """It may be run only while the engine is idle."""
        return self.engine._loop.runner.model

    def submit(self, answers: list[Answer]) -> None:
        """They go in together. The caller reads them, and cancels each that it leaves unfinished."""
        self.engine._submit(answers)

    def cancel(self, answer: Answer) -> None:
        self.engine._cancel(answer.sequence)

    def complete(self, answers: list[Answer]) -> list[Output]:
        """Submit them, and wait for all."""
        return self.engine._complete(answers)

    def stream(self, answer: Answer) -> Stream:
        return self.engine._stream(answer)

    def status(self) -> Status:
        return self.engine._status()

    def observe_steps(self, observer: Callable[[StepReport], None] | None) -> None:
        """The engine's thread calls it after every step. An engine has one observer at most."""
        self.engine._observe_steps(observer)
