"""`/v1/chat/completions`."""

from typing import Any

from aiohttp import web

from rorqual.api.results import Output, Piece
from rorqual.chat.tokenizer import Tokenizer
from rorqual.server.body import Fields, read_body
from rorqual.server.chat_tools import read_calls, read_choice, read_tools, write_call
from rorqual.server.choices import MAX_ALTERNATIVES, MAX_CHOICES, NEUTRAL, OPTIONS, Reply, Writer, finite, spelling
from rorqual.server.errors import BadRequest
from rorqual.server.service import SERVICE, Job

NEUTRAL_FORMAT = {"add_generation_prompt": True, "continue_final_message": False}
_NEUTRAL = NEUTRAL | NEUTRAL_FORMAT | {"echo": False, "modalities": ["text"], "verbosity": "medium"}
_OPTIONS = (*OPTIONS, "max_tokens", "max_completion_tokens", "parallel_tool_calls")


async def chat_completions(request: web.Request) -> web.StreamResponse:
    body, service = await read_body(request), request.app[SERVICE]
    reply = Reply(request, body, "chatcmpl", ("chat.completion", "chat.completion.chunk"))
    scores = {"logprobs": body.get("logprobs", bool), "top_logprobs": body.whole("top_logprobs", 0, MAX_ALTERNATIVES)}
    job, custom = await service.in_worker(_read_job, body, scores)
    body.refuse_rest("prediction", "prompt_cache_options", only=_NEUTRAL)
    async with service.run(job) as run:
        writers: list[Writer] = [_Message(service.tokenizer, custom) for _ in run.answers]
        return await reply.send(run, writers, scored=any(scores.values()))


def _read_job(body: Fields, scores: dict[str, Any]) -> tuple[Job, set[str]]:
    prompt, custom = conversation(body)
    options = body.take_all(*_OPTIONS) | scores | {"tool_choice": read_choice(body.take("tool_choice"))}
    return Job(**prompt, options=options, n=body.whole("n", 1, MAX_CHOICES) or 1), custom


def conversation(body: Fields) -> tuple[dict[str, Any], set[str]]:
    """The arguments of a `Job` that make its prompt, and the names of its custom tools.

    Thinking is off unless a switch or an effort turns it on.
    """
    template = body.inner("chat_template_kwargs")
    efforts = {body.get("reasoning_effort", str), template.get("reasoning_effort", str)} - {None}
    switches = {_thinking(body), template.get("thinking", bool), template.get("enable_thinking", bool)} - {None}
    template.refuse_rest()
    switches |= {effort != "none" for effort in efforts}
    if len(switches) > 1 or len(efforts) > 1:
        raise BadRequest("thinking, reasoning_effort and chat_template_kwargs disagree. Give only one.", "thinking")
    tools, custom = read_tools(body.get("tools", list))
    return {
        "messages": read_calls(body.need("messages", list)),
        "tools": tools,
        "thinking": True in switches,
        "reasoning_effort": next(iter(efforts), None),
    }, custom


def _thinking(body: Fields) -> bool | None:
    if isinstance(given := body.take("thinking"), bool | None):
        return given
    fields = Fields(given, "thinking")
    kind = fields.choice("type", ("enabled", "disabled"))
    fields.refuse_rest()
    return None if kind is None else kind == "enabled"


class _Message:
    def __init__(self, tokenizer: Tokenizer, custom: set[str]) -> None:
        self._tokenizer, self._custom, self._begun = tokenizer, custom, False

    def whole(self, output: Output) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": output.text}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message |= {"content": output.text or None, "tool_calls": self._calls(output)}
        return {"message": message, "logprobs": self._scores(output), "finish_reason": output.finish_reason}

    def part(self, piece: Piece) -> dict[str, Any]:
        delta: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun, output = True, piece.output
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            delta["content"] = piece.text
        if output is not None and output.tool_calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(self._calls(output))]
        return {"delta": delta, "logprobs": self._scores(piece), "finish_reason": output and output.finish_reason}

    def tokens(self, generated: int) -> int:
        return generated

    def _calls(self, output: Output) -> list[dict[str, Any]]:
        return [write_call(call, self._custom) for call in output.tool_calls]

    def _scores(self, source: Output | Piece) -> dict[str, Any] | None:
        if source.logprobs is None:
            return None
        tops = source.top_logprobs or [{}] * len(source.token_ids)
        content = [
            self._score(token, logprob) | {"top_logprobs": [self._score(*other) for other in top.items()]}
            for token, logprob, top in zip(source.token_ids, source.logprobs, tops, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _score(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        return {"token": spelling(data), "logprob": finite(logprob), "bytes": list(data)}


ROUTES = [web.post("/v1/chat/completions", chat_completions)]
