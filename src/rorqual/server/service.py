"""What every dialect asks of the engine, in no dialect's words. A handler goes like this:

    body = await read_body(request)
    job = Job(messages=..., options=body.take_all("temperature", ...))
    body.refuse_rest()
    async with request.app[SERVICE].run(job) as run:
        if not stream:
            return web.json_response(whole(await run.outputs()))
        async with EventStream(request, failure) as events:
            async for index, piece in run.pieces():
                await events.send(event(...))
        return events.response

Leaving the block cancels whatever has not finished, and a disconnect cancels the handler.
"""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web

from rorqual.api.engine import Engine
from rorqual.api.inside import Inside
from rorqual.api.options import Options
from rorqual.api.streams import Answer
from rorqual.chat.messages import define_tools
from rorqual.chat.prompts import MAX_IMAGES
from rorqual.chat.tokenizer import PromptTooLong, Tokenizer
from rorqual.errors import RequestError
from rorqual.server.errors import BadRequest, ContextOverflow, Overloaded, Unavailable
from rorqual.server.media import inline_images
from rorqual.server.metrics import Metrics
from rorqual.server.runs import Bell, Run
from rorqual.server.settings import Settings

_WORKERS = 4
_COUNTED_TOKENS = 2**20
"""Prompts are counted as if the context had at least this many."""
_SHUT_DOWN = "The server shut down before this request finished."
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A conversation, with the arguments of `Engine.chat`, or else raw `prompts`. The engine checks all of it."""

    messages: list[Any] | None = None
    tools: list[Any] | None = None
    callable_tools: list[Any] | None = None
    """All that an answer may call, if the messages define more than `tools` puts at the head of the prompt."""
    thinking: bool = False
    reasoning_effort: str | None = None
    prompts: Sequence[str | list[int]] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """The engine's request options. A `max_tokens` beyond the context is cut to fit."""
    n: int = 1
    answers: bool = True
    """False if the job only fills the cache."""

    @property
    def engine_options(self) -> Mapping[str, Any]:
        """The engine always samples a token, which the run of a job without answers leaves out."""
        return self.options if self.answers else {**self.options, "max_tokens": 1}


class Service:
    """Make it in the event loop that will use it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.inside, self._settings = engine, Inside(engine), settings
        self.model_name = settings.model_name or _short_name(engine.info.model)
        self.metrics, self.started_at = Metrics(engine), int(time.time())
        self.draining = self._closed = False
        self._emptied = asyncio.Event()
        self._capacity, self._admitted = engine.info.max_num_seqs + settings.max_queued, 0
        self._bell, self._runs = Bell(), set[Run]()
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="prepare")

    @property
    def tokenizer(self) -> Tokenizer:
        return self.inside.prompts.need_tokenizer("text")

    @contextlib.asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[Run]:
        """Admit, prepare and submit. Whatever is wrong with the job is raised on entry, before anything is sent."""
        prompts: Sequence[object] = job.prompts if job.messages is None else [job.messages]
        with self._admission(len(prompts) * job.n):
            options = await self.in_worker(self.inside.prompts.options, job.engine_options)
            await inline_images(job.messages or [], self._settings.media_hosts)
            answers = [each for prompt in prompts for each in await self.in_worker(self._prepare, job, prompt, options)]
            try:
                self.inside.submit(answers)
            except (RequestError, RuntimeError):
                raise Unavailable("The engine has stopped. Restart the server.") from None
            run = Run(answers, job.n, self._bell, silent=not job.answers)
            self._runs.add(run)
            try:
                yield run
            finally:
                self._runs.remove(run)
                for answer in answers:
                    self.inside.cancel(answer)
                    self.metrics.count_sequence(answer.sequence)

    async def tokenize(self, job: Job) -> list[int]:
        """The prompt of a job that has messages or one text, even if it is longer than the context."""
        with self._admission(1):
            await inline_images(job.messages or [], self._settings.media_hosts)
            return await self.in_worker(self._token_ids, job)

    async def in_worker(self, work: Callable[..., T], *arguments: object) -> T:
        """For anything whose time grows with a request, which would otherwise stall every stream."""
        if self._closed:
            raise Unavailable(_SHUT_DOWN)
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)

    async def drain(self) -> None:
        """Admit nothing more, and wait for what has been admitted."""
        self.draining = True
        if self._admitted:
            await self._emptied.wait()

    def close(self) -> None:
        """End the runs that are left with an error. The engine stays open."""
        self.draining = self._closed = True
        for run in self._runs:
            run.abort(Unavailable(_SHUT_DOWN))
        self._workers.shutdown(wait=False)

    @contextlib.contextmanager
    def _admission(self, sequences: int) -> Iterator[None]:
        if self.draining:
            raise Unavailable("The server is shutting down.")
        if sequences > self._capacity:
            raise BadRequest(f"This request needs {sequences:,} sequences; the limit is {self._capacity:,}. Split it.")
        if self._admitted + sequences > self._capacity:
            raise Overloaded(f"The queue is full, with {self._admitted:,} sequences admitted. Try again soon.")
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
            if self.draining and not self._admitted:
                self._emptied.set()

    def _prepare(self, job: Job, prompt: Any, options: Options) -> list[Answer]:
        """The choices of one prompt, which is tokenised once."""
        prompts, limit = self.inside.prompts, self.engine.info.max_model_len
        choices = [_for_choice(options, choice) for choice in range(job.n)]
        with self._overflow():
            if job.messages is None:
                ids = prompts.encode(prompt, limit) if isinstance(prompt, str) else prompt
                return [prompts.raw(ids, each) for each in choices]
            chat = prompts.render(prompt, options, limit, **_format(job))
            if len(chat.images) * job.n > MAX_IMAGES:
                raise BadRequest(f"n times the number of images may be at most {MAX_IMAGES}.", "n")
            define_tools(job.callable_tools)
            return [prompts.reply(chat, each, job.callable_tools or job.tools) for each in choices]

    def _token_ids(self, job: Job) -> list[int]:
        prompts, limit = self.inside.prompts, max(self.engine.info.max_model_len, _COUNTED_TOKENS)
        with self._overflow():
            if job.messages is None:
                return prompts.encode(str(job.prompts[0]), limit)
            return prompts.render(job.messages, prompts.options(job.engine_options), limit, **_format(job)).token_ids

    @contextlib.contextmanager
    def _overflow(self) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            raise ContextOverflow(error.tokens, self.engine.info.max_model_len) from None


SERVICE = web.AppKey("service", Service)


def _short_name(model: str) -> str:
    """A checkpoint goes by the name of its directory: clients have no use for a path on this machine."""
    return os.path.basename(os.path.abspath(model)) if os.path.isdir(model) else model


def _format(job: Job) -> dict[str, Any]:
    return {"tools": job.tools, "thinking": job.thinking, "reasoning_effort": job.reasoning_effort}


def _for_choice(options: Options, choice: int) -> Options:
    """The first choice keeps the seed. The others get seeds that no choice of another 64-bit seed has."""
    if (seed := options.sampling.seed) is None:
        return options
    return dataclasses.replace(options, sampling=dataclasses.replace(options.sampling, seed=seed + (choice << 65)))
