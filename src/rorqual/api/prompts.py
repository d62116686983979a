"""Turns a prompt of any kind and its options into a checked request, and the parser that will read its answer."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from rorqual.api.options import Options, is_conversation, token_ids
from rorqual.api.streams import Answer, Parser
from rorqual.cache.hits import Want
from rorqual.cache.names import Names
from rorqual.cache.step import replay_start
from rorqual.chat.prompts import ChatFormat, ChatPrompt
from rorqual.chat.replies import CompletionParser, ReplyParser
from rorqual.chat.tokenizer import PromptTooLong, Tokenizer
from rorqual.config import Config
from rorqual.engine.constraint import Constraint
from rorqual.engine.sampling import Sampling
from rorqual.engine.sequence import Request, Sequence
from rorqual.errors import RequestError
from rorqual.model.images import Image

if TYPE_CHECKING:
    from rorqual.chat.constraints import Constraints


@dataclass(frozen=True)
class Prompts:
    config: Config
    tokenizer: Tokenizer | None
    context_tokens: int
    exact_prefill: bool
    defaults: Sampling
    page_tokens: int | None = None
    """None if nothing is reused."""
    exact_resume: bool = False

    def options(self, given: Mapping[str, Any]) -> Options:
        return Options.parse(given, self.config, self.defaults)

    def prepare(
        self,
        prompt: object,
        options: Options,
        tools: object = None,
        thinking: bool = False,
        reasoning_effort: str | None = None,
    ) -> Answer:
        """For text, ids or messages."""
        if is_conversation(prompt):
            return self.chat(prompt, options, tools=tools, thinking=thinking, reasoning_effort=reasoning_effort)
        if tools is not None or thinking is not False or reasoning_effort is not None:
            raise RequestError("tools, thinking and reasoning_effort need a list of messages, not a raw prompt.")
        return self.raw(prompt, options)

    def raw(self, prompt: object, options: Options) -> Answer:
        """For text, to which nothing is added, or ids."""
        if is_conversation(prompt):
            raise RequestError("The prompt is a list of messages. Pass it to chat or stream, not to generate.")
        if isinstance(prompt, str):
            prompt = self.encode(prompt, self.context_tokens)
        elif isinstance(prompt, set | frozenset) or not hasattr(prompt, "__len__"):
            raise RequestError(f"The prompt must be text or a list of token ids, not {type(prompt).__name__}.")
        constraint = self._constraint(options)
        if self.tokenizer is None and not options.stop:
            return self._answer(prompt, {}, options, None, constraint)
        parser = partial(CompletionParser, self.need_tokenizer("stop strings"), options.stop)
        return self._answer(prompt, {}, options, parser, constraint)

    def chat(self, messages: Any, options: Options, **format_options: Any) -> Answer:
        prompt = self.render(messages, options, self.context_tokens, **format_options)
        return self.reply(prompt, options, format_options.get("tools"))

    def encode(self, text: str, limit: int) -> list[int]:
        """A text far beyond `limit` tokens is refused, as in `render`."""
        tokenizer = self.need_tokenizer("text")
        tokenizer.refuse_far_beyond(text, limit)
        return tokenizer.encode(text)

    def render(self, messages: Any, options: Options, limit: int, **format_options: Any) -> ChatPrompt:
        form = ChatFormat(self.need_tokenizer("messages"), self.config)
        return form.render(messages, shape=options.shape, limit=limit, **format_options)

    def reply(self, prompt: ChatPrompt, options: Options, tools: Any) -> Answer:
        placed = zip(prompt.image_starts, prompt.images, strict=True)
        images = {range(start, start + image.span_length): image for start, image in placed}
        parser = partial(ReplyParser, self.need_tokenizer("messages"), prompt, options.stop)
        constraint = self._constraint(options, prompt, tools)
        return self._answer(prompt.token_ids, images, options, parser, constraint, prompt.system_tokens)

    def _constraint(self, options: Options, chat: ChatPrompt | None = None, tools: Any = None) -> Constraint | None:
        if (rule := options.shape.rule(tools or ())) is None:
            return None
        if rule.schema and options.stop:
            raise RequestError("stop can't be used with a JSON response_format, since it could cut the JSON short.")
        if (rule.schema or rule.tools) and options.stop_ids != {self.config.eos_token_id}:
            raise RequestError(
                "ignore_eos and stop_token_ids can't be used with a JSON response_format or enforced tool calls, "
                "since the answer ends exactly when it is complete."
            )
        if chat is None:
            return self._constraints.make(rule)
        return self._constraints.make(rule, in_reasoning=chat.starts_in_reasoning, prefix=chat.prefix)

    @cached_property
    def _constraints(self) -> "Constraints":
        from rorqual.chat.constraints import Constraints

        return Constraints(self.need_tokenizer("response_format"), self.config.vocab_size, self.config.eos_token_id)

    def _answer(
        self,
        ids: object,
        images: Mapping[range, Image],
        options: Options,
        parser: Callable[[], Parser] | None,
        constraint: Constraint | None,
        system_tokens: int = 0,
    ) -> Answer:
        prompt = token_ids("The prompt", ids, self.config.vocab_size)
        if not len(prompt):
            raise RequestError("The prompt is empty. Give at least one token.")
        if (room := self.context_tokens - len(prompt)) < 1:
            raise PromptTooLong.of(
                len(prompt),
                f"The prompt has {len(prompt):,} tokens, but the context limit is {self.context_tokens:,} with the "
                "answer. Shorten it" + (", or raise max_model_len." if self._could_be_longer else "."),
            )
        decoder_from = replay_start(self.config, len(prompt), exact=self.exact_prefill)
        want, branch = None, 0
        if self.page_tokens is not None and not options.prompt_logprobs:
            digests = {span: image.digest for span, image in images.items()}
            mode = "full" if self.exact_prefill else "replay"
            want = Want(
                Names(prompt, digests, options.cache_salt, self.page_tokens, mode), decoder_from, self.exact_resume
            )
            # Any prompt with this system text runs its decoder from here or later, so the encoder's state is enough.
            branch = replay_start(self.config, system_tokens + 1, exact=self.exact_prefill)
        request = Request(
            want=want,
            branch=branch,
            prompt=prompt,
            max_tokens=min(options.max_tokens or room, room),
            sampling=options.sampling,
            seed=secrets.randbits(63) if options.sampling.seed is None else options.sampling.seed,
            images=images,
            decoder_from=0 if options.prompt_logprobs else decoder_from,
            stop_ids=options.stop_ids,
            stops_at=partial(_completes_a_stop, parser()) if parser is not None and options.stop else None,
            constraint=constraint,
            top_logprobs=options.top_logprobs,
            prompt_logprobs=options.prompt_logprobs,
        )
        return Answer(Sequence(request), None if parser is None else parser(), logprobs=options.logprobs)

    @property
    def _could_be_longer(self) -> bool:
        return self.context_tokens < self.config.max_position_embeddings

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"This model has no tokenizer, so it can't take {what}. Give tokenizer (--tokenizer), or use token ids."
            )
        return self.tokenizer


def _completes_a_stop(parser: Parser, token: int) -> bool:
    """The engine's thread has a parser of its own, so where an answer ends does not depend on when it is read."""
    parser.feed([token])
    return parser.stopped
