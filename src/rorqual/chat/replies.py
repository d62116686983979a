"""Generated ids to text, reasoning and tool calls, as they come.

`CompletionParser` serves raw prompts and `ReplyParser` chat, with one interface: `feed` ids (never the stop token)
until the answer ends or `stopped` turns true, then call `finish` once. The deltas add up to the same reply however
the ids are grouped. A call is reported only if it parses. Markup that does not is passed on as text at the end, except
for a call that a limit cut off. Only the DSML token makes markup: its spelling in ordinary characters is text.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import deepseek_recipe as recipe

from rorqual.chat.stops import StopMatcher
from rorqual.chat.tokenizer import Detokenizer, Tokenizer

if TYPE_CHECKING:
    from rorqual.chat.prompts import ChatPrompt

THINKING_END = recipe.SpecialToken.ThinkingEnd.default_str()
DSML = recipe.SpecialToken.Dsml.default_str()
_DSML = "\ud800"  # Stands for the token while a reply is read. No bytes decode to a lone surrogate.
_MARKUP_OPENINGS = (f"\n\n<{_DSML}", f"\n<{_DSML}", f"<{_DSML}")
_BLOCK_START, _BLOCK_END, _CALL_END = f"<{_DSML} calls>", f"</{_DSML} calls>", f"</{_DSML} invoke>"
_NAME = r'name="([^"\n]+)"'
_PARAMETER = re.compile(
    rf'<{_DSML} parameter {_NAME} string="(true|false)">((?>.*?(?=</?{_DSML})))</{_DSML} parameter>', re.DOTALL
)
_CALL = re.compile(rf"\s*<{_DSML} invoke {_NAME}>(?:\s*{_PARAMETER.pattern})*\s*{_CALL_END}", re.DOTALL)


@dataclass(frozen=True)
class Delta:
    """What some ids add to a reply. `tool_calls` has OpenAI's shape, and only `finish` fills it."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class CompletionParser:
    """The continuation of a raw prompt: all of it is text, up to the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: str | Sequence[str] | None = None) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stop)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stops.stopped

    @property
    def matched_stop(self) -> str | None:
        """That stop string."""
        return self._stops.matched

    def feed(self, ids: Iterable[int]) -> Delta:
        return Delta(self._stops.feed(self._detokenizer.feed(ids)))

    def finish(self, *, cut_short: bool) -> Delta:
        """The text held back. It is the same whether or not a limit cut the answer short."""
        return Delta(self._stops.feed(self._detokenizer.flush()) + self._stops.flush())


class ReplyParser:
    """The assistant's turn: reasoning, then the answer, then tool calls. Stop strings apply to the answer alone."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, stop: str | Sequence[str] | None = None) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stop)
        self._openings = StopMatcher(_MARKUP_OPENINGS if prompt.has_tools else None)
        self._markup: list[str] = []
        self._thinking_end_id = tokenizer.control_ids.get(THINKING_END)
        self._dsml_id = tokenizer.control_ids.get(DSML)
        self._in_reasoning = prompt.starts_in_reasoning
        self._at_section_start = not prompt.continues_turn

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the answer."""
        return self._stops.stopped

    @property
    def matched_stop(self) -> str | None:
        """That stop string."""
        return self._stops.matched

    def feed(self, ids: Iterable[int]) -> Delta:
        deltas = [self._feed_one(token_id) for token_id in ids]
        return Delta("".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas))

    def finish(self, *, cut_short: bool) -> Delta:
        """What was held back, and the tool calls. `cut_short` says that a limit ended the reply, not the model."""
        unread = self._detokenizer.flush() if self._openings.stopped else ""
        # After a cut, an ending such as "\n\n<" is far more likely to be the start of a call than text.
        last = Delta() if cut_short and self._openings.flush() else self._end_section()
        text = last.text + self._stops.flush()
        if self.stopped or not self._openings.stopped:
            return Delta(text, last.reasoning)
        calls, rest = _parse_tool_calls(self._openings.rest + "".join(self._markup) + unread, cut_short=cut_short)
        return Delta(text + rest.replace(_DSML, DSML), last.reasoning, calls)

    def _feed_one(self, token_id: int) -> Delta:
        if self._openings.stopped:
            self._markup.append(self._decode(token_id))
            return Delta()
        # Only the token ends the reasoning: a model can write about "</think>" in ordinary characters.
        if token_id != self._thinking_end_id:
            return self._pass_on(self._openings.feed(self._decode(token_id)))
        if not self._in_reasoning:
            return Delta()
        last = self._end_section()
        self._in_reasoning, self._at_section_start = False, True
        return last

    def _decode(self, token_id: int) -> str:
        return self._detokenizer.flush() + _DSML if token_id == self._dsml_id else self._detokenizer.feed([token_id])

    def _end_section(self) -> Delta:
        return self._pass_on(self._openings.feed(self._detokenizer.flush()) + self._openings.flush())

    def _pass_on(self, text: str) -> Delta:
        text = text.replace(_DSML, DSML)
        if self._at_section_start:
            text = text.lstrip("\n")
            self._at_section_start = not text
        return Delta(reasoning=text) if self._in_reasoning else Delta(self._stops.feed(text))


def _parse_tool_calls(markup: str, *, cut_short: bool) -> tuple[list[dict[str, Any]], str]:
    """The well-formed calls of a block of markup, and the rest of it.

    Nothing after a broken tag is a call, since it may be part of a value. The recipe's parser is not used, because it
    joins an unclosed call to the next and lets through arguments that are not JSON.
    """
    if cut_short and _BLOCK_END not in markup:
        markup = "".join(markup.rpartition(_CALL_END)[:2])
    block, calls, rest, at = markup.lstrip().removeprefix(_BLOCK_START), [], "", 0
    while call := _CALL.match(block, at):
        if (arguments := _arguments(call[0])) is None:
            rest += call[0]
        else:
            function = {"name": call[1].replace(_DSML, DSML), "arguments": arguments.replace(_DSML, DSML)}
            calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        at = call.end()
    rest += block[at:].replace(_BLOCK_END, "", 1).rstrip()
    return calls, rest if calls else markup


def _arguments(call: str) -> str | None:
    """A call's parameters as a JSON object, unless one that should be JSON is not."""
    members = []
    for name, is_string, written in _PARAMETER.findall(call):
        value = json.dumps(written, ensure_ascii=False) if is_string == "true" else written
        try:
            json.loads(value, parse_constant=int)  # Python would take NaN and Infinity, which `int` refuses.
        except (ValueError, RecursionError):
            return None
        members.append(f"{json.dumps(name, ensure_ascii=False)}: {value}")
    return f"{{{', '.join(members)}}}"
