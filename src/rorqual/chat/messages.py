"""Checks OpenAI-style messages and tools, and turns them into a `deepseek-recipe` conversation.

The recipe's own request converter applies the hosted service's policy: it refuses the developer role, empty turns,
unanswered calls, dotted tool names and most image formats, and it rewrites strict schemas. So the conversation is
built directly. Every error names the field at fault. Images are inline only; nothing is ever fetched.
"""

import base64
import json
import secrets
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import deepseek_recipe as recipe

from rorqual.chat.tokenizer import check_text
from rorqual.errors import RequestError

MAX_MESSAGES = 100_000
MAX_TOOLS = 4096
MAX_JSON_DEPTH = 64

# The recipe finds a message's images by searching its text for a marker, so that must be one no user can write.
IMAGE_MARKER = f"<{secrets.token_hex(16)}>"
RECIPE_ERRORS = (ValueError, OverflowError, recipe.ConversionError)

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_EFFORTS: dict[str, Any] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "xhigh",
    "max": "max",
}


class LateTools(list[Mapping[str, Any]]):
    """As a system message's `tools`, those that become callable there. No JSON can spell one."""


def build_conversation(
    messages: object, tools: object, thinking: bool, reasoning_effort: str | None, **answer_format: Any
) -> recipe.Conversation:
    """The conversation for a request. Its images are `bytes` sources whose `path` is their place in `messages`."""
    if not isinstance(thinking, bool):
        raise RequestError(f"thinking must be True or False, not {thinking!r:.80}.")
    try:
        turns = [_message(message, where) for where, message in objects(messages, "messages", MAX_MESSAGES)]
        _check_order(turns)
        return recipe.Conversation(
            turns,
            thinking_mode=thinking,
            tools=define_tools(tools),
            reasoning_effort=_effort(reasoning_effort, thinking),
            **answer_format,
        )
    except RequestError:
        raise
    except RECIPE_ERRORS as error:
        raise RequestError(f"The conversation can't be put in the chat format: {error}") from error


def define_tools(tools: object) -> list[recipe.ToolDefinition]:
    """This is also what checks them."""
    return [_tool(tool, where) for where, tool in objects(tools, "tools", MAX_TOOLS)]


def _effort(effort: object, thinking: bool) -> Any:
    if effort is None or (effort == "none" and not thinking):
        return None
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise RequestError(f"reasoning_effort is {effort!r:.80}. Choose one of {', '.join(_EFFORTS)}.")
    if not thinking:
        raise RequestError(f"reasoning_effort is {effort!r} but thinking is off. Turn thinking on, or leave it out.")
    return _EFFORTS[effort]


def _check_order(turns: Sequence[recipe.Message]) -> None:
    if not turns:
        raise RequestError('messages is empty. Give at least one, such as {"role": "user", "content": "Hello"}.')
    calls_are_open = False
    for index, turn in enumerate(turns):
        if turn.prefix and (turn.tool_calls or index < len(turns) - 1):
            raise RequestError(f"messages[{index}] has prefix, which only a last message without tool_calls can have.")
        if turn.role != "tool":
            calls_are_open = bool(turn.tool_calls)
        elif not calls_are_open:
            raise RequestError(f"messages[{index}] is a tool result, so it must follow a message with tool_calls.")


def _message(message: Mapping[str, Any], where: str) -> recipe.Message:
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"{where}.role is {role!r:.80}. Choose one of {', '.join(_ROLES)}.")
    if role != "assistant" and message.get("content") is None:
        raise RequestError(f"{where} has no content. Give a string or a list of parts.")
    text, images = _content(message.get("content"), f"{where}.content")
    if role == "user":
        return recipe.UserMessage(text, images, image_token=IMAGE_MARKER)
    if role == "tool":
        return recipe.ToolMessage(
            text, _optional_text(message, "tool_call_id", where), images, image_token=IMAGE_MARKER
        )
    if role in ("system", "developer"):
        late = message["tools"] if isinstance(message.get("tools"), LateTools) else None
        defined = [_tool(tool, at) for at, tool in objects(late, f"{where}.tools", MAX_TOOLS)]
        return recipe.SystemMessage(text, images, defined or None, image_token=IMAGE_MARKER)
    if images:
        raise RequestError(f"{where} has an image, which the {role} role can't have. Put it in a user message.")
    if role == "latest_reminder":
        return recipe.LatestReminderMessage(text)
    for key in ("function_call", "audio"):
        if message.get(key) is not None:
            raise RequestError(f"{where}.{key} is not supported. Give text as content, and calls as tool_calls.")
    if not isinstance(message.get("prefix"), bool | None):
        raise RequestError(f"{where}.prefix must be True or False, not {message['prefix']!r:.80}.")
    text = text or _optional_text(message, "refusal", where) or ""
    reasoning = _optional_text(message, "reasoning_content", where) or _optional_text(message, "reasoning", where)
    calls = [_tool_call(call, at) for at, call in objects(message.get("tool_calls"), f"{where}.tool_calls", MAX_TOOLS)]
    return recipe.AssistantMessage(text, reasoning or "", calls or None, prefix=bool(message.get("prefix")))


def _content(content: object, where: str) -> tuple[str, list[recipe.ImageSource]]:
    if isinstance(content, str):
        return check_text(content, where), []
    if not isinstance(content, list | tuple | None):
        raise RequestError(f"{where} must be a string or a list of parts, not {type(content).__name__}.")
    texts = []
    images: list[recipe.ImageSource] = []
    for at, part in objects(content, where, MAX_MESSAGES):
        if part.get("type") == "text":
            texts.append(check_text(part.get("text"), f"{at}.text"))
        elif part.get("type") == "refusal":
            texts.append(check_text(part.get("refusal"), f"{at}.refusal"))
        elif part.get("type") == "image_url":
            texts.append(IMAGE_MARKER)
            images.append(recipe.BytesImageSource(_inline_image(part.get("image_url"), at), path=at))
        else:
            raise RequestError(f"{at}.type is {part.get('type')!r:.80}. Choose text or image_url.")
    return "\n\n".join(texts), images


def _inline_image(image_url: object, where: str) -> bytes:
    url = image_url.get("url") if isinstance(image_url, Mapping) else image_url
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise RequestError(
            f"{where}: the image {url!r:.80} is not inline, and URLs and paths are never fetched. "
            "Send its bytes as data:image/png;base64,..."
        )
    header, _, body = url.partition(",")
    try:
        data = urllib.parse.unquote_to_bytes(body)
        if not header.lower().endswith(";base64"):
            return data
        data = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise RequestError(f"{where}: the image's data URL is not valid base64 ({error}).") from error


def _tool(tool: Mapping[str, Any], where: str) -> recipe.ToolDefinition:
    name, function = named_function(tool, where)
    parameters = {} if function.get("parameters") is None else function["parameters"]
    if not isinstance(parameters, dict):
        raise RequestError(f"{where}.function.parameters must be a JSON Schema (a dict), not {parameters!r:.80}.")
    if not isinstance(function.get("strict"), bool | None):
        raise RequestError(f"{where}.function.strict must be True or False, not {function['strict']!r:.80}.")
    description = _optional_text(function, "description", f"{where}.function")
    schema = json.loads(json_text(parameters, f"{where}.function.parameters"))
    try:
        return recipe.ToolDefinition(name, description, schema)
    except RECIPE_ERRORS as error:
        raise RequestError(f"{where} can't be put in the chat format: {error}") from error


def _tool_call(call: Mapping[str, Any], where: str) -> recipe.ToolCall:
    name, function = named_function(call, where)
    arguments, at = function.get("arguments") or "{}", f"{where}.function.arguments"
    text = json_text(arguments, at) if isinstance(arguments, dict) else check_text(arguments, at)
    return recipe.ToolCall(_optional_text(call, "id", where) or "", name, text)


def named_function(holder: Mapping[str, Any], where: str) -> tuple[str, Mapping[str, Any]]:
    """The name and the `function` object of a tool or a call."""
    function = holder.get("function")
    if holder.get("type", "function") != "function" or not isinstance(function, Mapping):
        raise RequestError(f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}.')
    name = check_text(function.get("name"), f"{where}.function.name")
    # The name is written between quotes in the markup, which has no escapes.
    if not name or not name.isprintable() or any(character in name for character in '"<>'):
        raise RequestError(f"{where}.function.name is {name!r:.80}. Give a name without quotes, <, > or line breaks.")
    return name, function


def objects(items: object, where: str, limit: int) -> list[tuple[str, Mapping[str, Any]]]:
    """The dicts of an optional list, each with its place in the request."""
    if items is None:
        return []
    if not isinstance(items, list | tuple):
        raise RequestError(f"{where} must be a list, not {type(items).__name__}.")
    if len(items) > limit:
        raise RequestError(f"{where} has {len(items):,} items; the limit is {limit:,}.")
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise RequestError(f"{where}[{index}] must be a dict, not {type(item).__name__}.")
    return [(f"{where}[{index}]", item) for index, item in enumerate(items)]


def _optional_text(holder: Mapping[str, Any], key: str, where: str) -> str | None:
    return None if holder.get(key) is None else check_text(holder[key], f"{where}.{key}")


def json_text(value: object, where: str) -> str:
    """`value` as JSON, if it is JSON and not nested too deeply."""
    _check_depth(value, where, MAX_JSON_DEPTH)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{where} is not JSON: {error}.") from error
    return check_text(text, where)


def _check_depth(value: object, where: str, levels_left: int) -> None:
    if isinstance(value, dict | list | tuple):
        if levels_left == 0:
            raise RequestError(f"{where} is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, where, levels_left - 1)
