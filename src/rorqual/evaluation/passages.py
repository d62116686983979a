"""Records as passages: sequences that fit in the context, and whose last tokens are scored. No end token is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rorqual.chat.prompts import ChatFormat
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.errors import DataError
from rorqual.model.images import Image
from rorqual.train.data.records import Record, blamed_on


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    prompt_tokens: int
    """How many ids come before the scored ones: the start token, or a chat prompt."""
    piece: int
    """Its place among the passages of its document."""
    images: list[tuple[int, Image]] = field(default_factory=list)
    """Each after the position at which its span starts."""
    chat: dict[str, Any] | None = None
    """With images, which `Engine` takes only in messages: the `messages` and `tools` that give exactly `ids`."""


def last_answer(record: Record) -> int:
    """The number of the message that is scored: the assistant's last that has content."""
    assert record.conversation is not None
    turns = record.conversation.messages
    answers = [index for index, turn in enumerate(turns) if index and turn.role == "assistant" and turn.content]
    if not answers:
        raise DataError(f"{record.origin}: there is no answer to score. It needs content, and a message before it.")
    return answers[-1]


def passages(
    records: Iterable[Record], tokenizer: Tokenizer, config: Config, most_tokens: int, text_tokens: int | None = None
) -> Iterator[Passage]:
    """What does not fit in `most_tokens` (or `text_tokens`, for a text) goes on in another, after a start token."""
    chat, room = ChatFormat(tokenizer, config), min(most_tokens, text_tokens or most_tokens) - 1
    assert room > 0
    ids: list[int] = []
    piece = 0
    for record in records:
        if record.messages:
            first, ids = _answer(record, chat, most_tokens)
            yield first
            piece = 1
        else:
            piece = 0 if record.starts else piece
            ids += tokenizer.encode_plain(record.text)
        ready = len(ids) if record.ends else len(ids) // room * room
        for start in range(0, ready, room):
            yield Passage([config.bos_token_id, *ids[start : start + room]], 1, piece)
            piece += 1
        del ids[:ready]


def _answer(record: Record, chat: ChatFormat, most_tokens: int) -> tuple[Passage, list[int]]:
    """The prompt with as much of the answer as fits, and the rest of the answer."""
    index = last_answer(record)
    before = record.messages[:index]
    messages = [*before, {"role": "assistant", "content": record.messages[index]["content"], "prefix": True}]
    with blamed_on(record.origin):
        prompt_tokens = len(chat.render(before, tools=record.tools).token_ids)
        whole = chat.render(messages, tools=record.tools)
    images = list(zip(whole.image_starts, whole.images, strict=True))
    if (needed := len(whole.token_ids) if images else prompt_tokens + 1) > most_tokens:
        raise DataError(
            f"{record.origin}: this conversation needs {needed:,} tokens in one piece, but only {most_tokens:,} fit. "
            "Shorten it, or raise max_model_len."
        )
    request = {"messages": messages, "tools": record.tools} if images else None
    return Passage(whole.token_ids[:most_tokens], prompt_tokens, 0, images, request), whole.token_ids[most_tokens:]
