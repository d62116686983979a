"""Writes an answer as a response. A whole response is what the events of its stream leave behind."""

import collections
import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from rorqual.api.results import Output, Piece
from rorqual.chat.replies import THINKING_END
from rorqual.chat.tokenizer import Tokenizer
from rorqual.server.choices import finite, spelling
from rorqual.server.custom_tools import input_of
from rorqual.server.errors import ApiError, openai_shape
from rorqual.server.responses.request import ResponseRequest
from rorqual.server.responses.tools import SEARCH, Callee
from rorqual.server.service import Service
from rorqual.server.transcript import seal

Event = dict[str, Any]
Item = dict[str, Any]

_SECTIONS = {
    # The type of a text: that of its item, the item's list for it, and the names of its own and its part's events.
    "output_text": ("message", "content", "output_text", "content_part"),
    "reasoning_text": ("reasoning", "content", "reasoning_text", "content_part"),
    "summary_text": ("reasoning", "summary", "reasoning_summary_text", "reasoning_summary_part"),
}


class Reply:
    def __init__(self, request: ResponseRequest, service: Service) -> None:
        self._request = request
        options, defaults = request.job.options, service.engine.info.sampling_defaults
        self.response: dict[str, Any] = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: options.get(name, defaults[name]) for name in ("temperature", "top_p")},
            **request.echo,
        }
        self._unfinished: dict[str, Any] = self.response | {"output": []}
        self._logprobs = _TextLogprobs(service.tokenizer, thinking=request.job.thinking)
        self._open: str | None = None
        """The type of the text that is being written. `_texts` has its pieces and `_id` is its item's."""
        self._texts: list[str] = []
        self._id = ""

    def opening(self) -> list[Event]:
        return [_event("created", response=self._unfinished), self.progress()]

    def progress(self) -> Event:
        """Also the keep-alive: Codex times a stream out if nothing but comments come."""
        return _event("in_progress", response=self._unfinished)

    def failure(self, error: ApiError) -> list[Event]:
        """The SDKs raise on the first event's `error`, and Codex reads the second."""
        shaped = openai_shape(error)
        details = {key: shaped["error"][key] for key in ("code", "message", "param")}
        first = {"type": "error", **details, **shaped}
        return [first, _event("failed", response=self.response | {"status": "failed", **shaped})]

    def events(self, piece: Piece) -> Iterator[Event]:
        if not self._request.job.answers:
            if piece.output is not None:
                yield self._conclude("completed", piece.output)
            return
        logprobs = self._logprobs.of(piece)
        if piece.reasoning:
            yield from self._write("summary_text" if self._request.summarises else "reasoning_text", piece.reasoning)
        if piece.text:
            yield from self._write("output_text", piece.text, logprobs=logprobs)
        if (output := piece.output) is None:
            return
        if self._open is None and not output.tool_calls:
            yield from self._begin("output_text")
        status = "incomplete" if output.finish_reason == "length" else "completed"
        yield from self._end("completed" if output.tool_calls else status)
        for call in output.tool_calls:
            yield from self._call(call)
        yield self._conclude(status, output)

    def _conclude(self, status: str, output: Output) -> Event:
        if status == "completed":
            self.response["completed_at"] = int(time.time())
        else:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response |= {"status": status, "usage": _usage(output)}
        return _event(status, response=self.response)

    def _write(self, kind: str, text: str, **more: object) -> Iterator[Event]:
        if self._open != kind:
            yield from self._end("completed")
            yield from self._begin(kind)
        self._texts.append(text)
        yield _event(f"{_SECTIONS[kind][2]}.delta", **self._place(kind), delta=text, **more)

    def _begin(self, kind: str) -> Iterator[Event]:
        self._open, self._texts = kind, []
        self._id = f"{'msg' if kind == 'output_text' else 'rs'}_{secrets.token_hex(16)}"
        yield self._item_event("added", self._text_item(kind, "in_progress"))
        yield _event(f"{_SECTIONS[kind][3]}.added", **self._place(kind), part=_part(kind, "", []))

    def _end(self, status: str) -> Iterator[Event]:
        if (kind := self._open) is None:
            return
        _, holder, text_events, part_events = _SECTIONS[kind]
        part = _part(kind, text := "".join(self._texts), self._logprobs.released)
        item = self._text_item(kind, status) | {holder: [part]}
        if kind != "output_text" and self._request.seals:
            item["encrypted_content"] = seal(text)
        written = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield _event(f"{text_events}.done", **self._place(kind), **written)
        yield _event(f"{part_events}.done", **self._place(kind), part=part)
        yield self._finish(item)

    def _text_item(self, kind: str, status: str) -> Item:
        own: Item = {"role": "assistant"} if kind == "output_text" else {"summary": []}
        return {"id": self._id, "type": _SECTIONS[kind][0], "status": status, **own, _SECTIONS[kind][1]: []}

    def _place(self, kind: str) -> dict[str, Any]:
        return {"item_id": self._id, "output_index": len(self.response["output"]), f"{_SECTIONS[kind][1]}_index": 0}

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        callee = self._request.callees.get(name, Callee("function", name))
        prefix = {"function": "fc", "custom": "ctc", SEARCH: "tsc"}[callee.kind]
        item = {"id": f"{prefix}_{secrets.token_hex(16)}", "call_id": call["id"], "status": "completed"}
        if callee.kind == SEARCH:
            item |= {"type": "tool_search_call", "execution": "client", "arguments": json.loads(arguments)}
            yield self._item_event("added", item | {"status": "in_progress"})
            yield self._finish(item)
            return
        kind, key, text = "function_call", "arguments", arguments
        if callee.kind == "custom":
            kind, key, text = "custom_tool_call", "input", input_of(arguments)
        item |= {"type": kind, "name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        place = {"item_id": item["id"], "output_index": len(self.response["output"])}
        yield self._item_event("added", item | {"status": "in_progress", key: ""})
        yield _event(f"{kind}_{key}.delta", **place, delta=text)
        yield _event(f"{kind}_{key}.done", **place, **{key: text})
        yield self._finish(item | {key: text})

    def _finish(self, item: Item) -> Event:
        done = self._item_event("done", item)
        self.response["output"].append(item)
        return done

    def _item_event(self, stage: str, item: Item) -> Event:
        return _event(f"output_item.{stage}", output_index=len(self.response["output"]), item=item)


def _event(name: str, **content: object) -> Event:
    return {"type": f"response.{name}", **content}


class _TextLogprobs:
    """Picks out the tokens that spell the answer's text, as that text is released: not reasoning, calls or the stop."""

    def __init__(self, tokenizer: Tokenizer, *, thinking: bool) -> None:
        self.released: list[dict[str, Any]] = []
        self._tokenizer, self._in_reasoning = tokenizer, thinking
        self._waiting: collections.deque[dict[str, Any]] = collections.deque()
        self._owed_bytes, self._begun = 0, False

    def of(self, piece: Piece) -> list[dict[str, Any]]:
        if piece.logprobs is None:
            return []
        end = len(piece.token_ids) - (piece.output is not None and piece.output.finish_reason != "length")
        for at, token in enumerate(piece.token_ids[: max(end, 0)]):
            if token == self._tokenizer.control_ids.get(THINKING_END):
                self._in_reasoning = False
            elif not self._in_reasoning:
                top = piece.top_logprobs[at].items() if piece.top_logprobs else ()
                ranked = {"top_logprobs": list(itertools.starmap(self._entry, top))}
                self._waiting.append(self._entry(token, piece.logprobs[at]) | ranked)
        start = len(self.released)
        self._owed_bytes += len(piece.text.encode())
        while self._waiting and self._owed_bytes > 0:
            spelt = bytes((entry := self._waiting.popleft())["bytes"])
            if size := len(spelt if self._begun else spelt.lstrip(b"\n")):  # A text's leading line breaks are dropped.
                self._owed_bytes, self._begun = self._owed_bytes - size, True
                self.released.append(entry)
        return self.released[start:]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._tokenizer.token_bytes(token)
        return {"token": spelling(spelt), "bytes": list(spelt), "logprob": finite(logprob)}


def _part(kind: str, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": kind, "text": text} | ({"annotations": [], "logprobs": logprobs} if kind == "output_text" else {})


def _usage(output: Output) -> dict[str, Any]:
    return {
        "input_tokens": output.prompt_tokens,
        "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(output.token_ids),
        "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
        "total_tokens": output.prompt_tokens + len(output.token_ids),
    }
