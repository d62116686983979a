"""A conversation as transcripts in which every scored answer follows exactly the prompt that the engine would build.

One transcript serves all the answers, unless the format drops earlier reasoning, which it does when there are no
tools. Then each answer with reasoning ends a transcript of its own, and the others share one with thinking off.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import deepseek_recipe as recipe

from rorqual.chat.layout import IMAGE, Part, lay_out
from rorqual.chat.messages import IMAGE_MARKER
from rorqual.chat.tokenizer import MAX_TEXT_CHARACTERS
from rorqual.errors import RequestError
from rorqual.train.data.records import Record

_ASSISTANT = recipe.SpecialToken.Assistant.default_str()
_END = recipe.SpecialToken.Eos.default_str()
_ANY_TOOLS = [recipe.ToolDefinition("tool", None, {})]


@dataclass(frozen=True)
class Transcript:
    parts: list[Part]
    scored: list[bool]
    """For each part: whether the model writes it."""
    images: list[recipe.ImageSource]


def transcripts(record: Record) -> Iterator[Transcript]:
    """At least one. Messages after the last answer are left out."""
    conversation = record.conversation
    assert conversation is not None
    turns = conversation.messages
    answers = [index for index, message in enumerate(record.messages) if message["role"] == "assistant"]
    if not answers:
        raise RequestError("the conversation has no assistant message, so there is nothing to learn from it.")
    wanted = {
        index: record.messages[index].get("score_from") or 0
        for index in answers
        if record.messages[index].get("weight") != 0
    }
    if record.tools or not conversation.thinking_mode:
        yield _transcript(*lay_out(conversation), [wanted.get(index) for index in answers])
        return
    alone = [index for index in answers if index in wanted and turns[index].reasoning_content]
    shared = {index: wanted[index] for index in wanted.keys() - alone}
    if shared or not alone:
        last = max(shared, default=answers[-1])
        plain = recipe.Conversation(turns[: last + 1], thinking_mode=False)
        yield _transcript(*lay_out(plain), [shared.get(index) for index in answers if index <= last])
    characters = 0
    for index in alone:
        before = recipe.Conversation(turns[:index], thinking_mode=True, reasoning_effort=conversation.reasoning_effort)
        prompt, images = lay_out(before)
        if (characters := characters + sum(len(text) + len(control) for text, control in prompt)) > MAX_TEXT_CHARACTERS:
            raise RequestError(
                f"the prompts of its answers with reasoning have over {MAX_TEXT_CHARACTERS:,} characters. Split it."
            )
        answer = _with_reasoning(turns[index])
        yield Transcript(prompt + answer, [False] * len(prompt) + [True] * len(answer), images)


def caption_of(record: Record) -> str | None:
    """For a conversation with one image: its `caption`, or else the first answer after the image."""
    assert record.conversation is not None
    turns = record.conversation.messages
    pictured = [index for index, turn in enumerate(turns) for _ in range(turn.content.count(IMAGE_MARKER))]
    if len(pictured) != 1:
        return None
    answers = (turn.content for turn in turns[pictured[0] :] if turn.role == "assistant" and turn.content)
    return record.caption or next(answers, None)


def _transcript(parts: list[Part], images: list[recipe.ImageSource], wanted: Sequence[int | None]) -> Transcript:
    """`wanted` has, for each answer in `parts`, the character from which it is scored, or None."""
    kept: list[Part] = []
    scored: list[bool] = []
    controls, stop = [control for _, control in parts], 0
    for first in wanted:
        # The prompt supplies the role, and the token after it that opens or closes the reasoning.
        start = controls.index(_ASSISTANT, stop) + 2
        given, stop = parts[stop:start], controls.index(_END, start) + 1
        answer = parts[start:stop]
        if first:
            given, answer = [*given, *answer[:-1], (answer[-1][0][:first], "")], [(answer[-1][0][first:], _END)]
        kept += given + answer
        scored += [False] * len(given) + [first is not None] * len(answer)
    return Transcript(kept, scored, images[: controls[:stop].count(IMAGE)])


def _with_reasoning(turn: recipe.Message) -> list[Part]:
    """What the model writes after `<think>`. The recipe shows that only in a conversation with tools."""
    whole = _transcript(*lay_out(recipe.Conversation([turn], thinking_mode=True, tools=_ANY_TOOLS)), [0])
    return whole.parts[whole.scored.index(True) :]
