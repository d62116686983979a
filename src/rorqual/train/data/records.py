"""Texts and conversations from users' files. Every record that exists has been checked, except for its pixels."""

import base64
import contextlib
import difflib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deepseek_recipe as recipe

from rorqual.chat.messages import build_conversation
from rorqual.chat.tokenizer import check_text
from rorqual.config.jsonfile import without_conflicts
from rorqual.errors import DataError, RequestError
from rorqual.train.data.files import KEYS, MAX_DEPTH, Block, find_files, read_blocks, too_deep

_DECODER = json.JSONDecoder(object_pairs_hook=without_conflicts)


@dataclass(frozen=True)
class Record:
    """A text, or else a conversation. A `prompt` with its `text` is a conversation of two messages."""

    origin: str
    """The file and line, for errors."""
    text: str = ""
    starts: bool = True
    ends: bool = True
    """A long text file comes as several records. These say whether this is its first, and its last."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """As `Engine` takes them: every image is inline."""
    tools: list[dict[str, Any]] | None = None
    conversation: recipe.Conversation | None = None
    """The same two in the recipe's form. Thinking is on if a message has reasoning."""
    caption: str | None = None
    linked: dict[str, str] = field(default_factory=dict)
    """The image files that it names, each with its SHA-256."""


def read_records(paths: Sequence[Path]) -> Iterator[Record]:
    """The records of files and folders, in order, a few at a time. Blank texts are left out."""
    for block in read_blocks(find_files(paths)):
        yield from parse_block(block)


def parse_block(block: Block) -> Iterator[Record]:
    for place, value in zip(block.places, block.values, strict=True):
        origin = block.origin(place)
        if block.kind == "text":
            yield Record(origin, value, block.starts, block.ends)
            continue
        with blamed_on(origin):
            fields = _parse_json(value, origin) if block.kind == "json" else _without_nulls(value)
            record = _record(fields, origin, block.path)
        if record.messages or record.text.strip():
            yield record


@contextlib.contextmanager
def blamed_on(origin: str) -> Iterator[None]:
    """Turns the chat format's complaints into errors that name a file and line."""
    try:
        yield
    except RequestError as error:
        raise DataError(f"{origin}: {error}") from None


def _parse_json(text: str, origin: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(origin) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.") from None
    except ValueError as error:
        raise RequestError(f"not valid JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            holders = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for holder in holders for child in holder if isinstance(child, dict | list)]
            if not level:
                return value
        raise too_deep(origin)
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _record(fields: Any, origin: str, path: Path) -> Record:
    if not isinstance(fields, dict):
        raise RequestError(f'a record must be an object such as {{"text": "..."}}, not {type(fields).__name__}.')
    # Tables often hold nested values as JSON text.
    messages, tools = (
        _parse_json(value or "null", origin) if isinstance(value, str) else value
        for value in (fields.get("messages"), fields.get("tools"))
    )
    if messages is None:
        if fields.get("text") is None:
            raise _no_content(fields)
        text = check_text(fields["text"], "text")
        if fields.get("prompt") is None:
            return Record(origin, text)
        prompt = check_text(fields["prompt"], "prompt")
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    linked: dict[str, str] = {}
    thinking = False
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict):
            _prepare_message(message, f"messages[{index}]", path, linked)
            reasons = message.get("reasoning_content") or message.get("reasoning")
            thinking |= bool(reasons) and message.get("role") == "assistant"
    conversation = build_conversation(messages, tools, thinking, fields.get("reasoning_effort") if thinking else None)
    caption = None if fields.get("caption") is None else check_text(fields["caption"], "caption")
    return Record(origin, messages=messages, tools=tools, conversation=conversation, caption=caption, linked=linked)


def _no_content(fields: dict[str, Any]) -> RequestError:
    if "text" in fields:
        return RequestError("text is null. Give a string, or remove the record.")
    for key in fields:
        if key not in KEYS and (close := difflib.get_close_matches(key.lower()[:100], ("text", "messages"), 1, 0.7)):
            return RequestError(f"the record has no text or messages. Is {key!r:.80} meant to be {close[0]!r}?")
    return RequestError(f"the record needs text or messages, but has {', '.join(fields) or 'nothing':.200}.")


def _prepare_message(message: dict[str, Any], where: str, path: Path, linked: dict[str, str]) -> None:
    """Checks what only training data has, and puts each image file's bytes in place of its path."""
    if message.get("weight") not in (None, 0, 1):
        raise RequestError(f"{where}.weight is {message['weight']!r:.80}. Give 1, or 0 to leave the message unscored.")
    if message.get("prefix"):
        raise RequestError(f"{where} has prefix, but the answers in data must be whole. Remove it.")
    content = message.get("content")
    if (first := message.get("score_from")) is not None:
        others = any(message.get(key) for key in ("reasoning_content", "reasoning", "tool_calls"))
        if message.get("role") != "assistant" or not isinstance(content, str) or others:
            raise RequestError(f"{where} has score_from, which suits only an answer that is plain text. Remove it.")
        if type(first) is not int or not 0 <= first <= len(content):
            raise RequestError(
                f"{where}.score_from is {first!r:.80}. Give a number of characters, 0 to {len(content)}."
            )
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and part.get("type") == "image_url":
            url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
            if isinstance(url, str) and url[:5].lower() != "data:":
                image_path, data = _read_image(url, path.parent, f"{where}.content[{index}]")
                linked[str(image_path)] = hashlib.sha256(data).hexdigest()
                part["image_url"] = {"url": f"data:;base64,{base64.b64encode(data).decode()}"}


def _read_image(name: str, folder: Path, where: str) -> tuple[Path, bytes]:
    from rorqual.model.images import MAX_IMAGE_BYTES

    if "://" in name:
        raise RequestError(f"{where}: the image {name!r:.80} is a URL, and nothing is fetched. Give a file's path.")
    try:
        path = (folder / name).absolute()
        if not path.is_file():
            path = (folder / name.replace("\\", "/")).absolute()  # As Windows writes it.
        if not path.is_file():
            raise RequestError(f"{where}: there is no image file {path!s:.300}. Paths start from {folder}.")
        with path.open("rb") as file:
            return path, file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"{where}: the image {name!r:.80} can't be read: {error.strerror}.") from error
