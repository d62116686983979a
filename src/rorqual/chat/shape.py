"""The three options that say what shape an answer must have, and what they ask for given a request's tools."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rorqual.chat.messages import MAX_TOOLS, json_text, named_function, objects
from rorqual.errors import RequestError

_FORMATS = ("text", "json_object", "json_schema")
_ANY_OBJECT = '{"type": "object"}'


@dataclass(frozen=True)
class Lark:
    """As a strict function's `grammar`, it holds the function's one parameter, `input`, in place of its schema."""

    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    schema: str
    """What its arguments are held to, as JSON."""
    lark: str | None = None


@dataclass(frozen=True)
class Rule:
    """An answer is JSON that satisfies `schema`, or calls to `tools`. With neither it is text without a call."""

    schema: str | None = None
    tools: tuple[Tool, ...] = ()
    parallel: bool = True
    text_first: bool = False
    """Whether the answer is free text, which calls may follow."""


@dataclass(frozen=True)
class Shape:
    answer: Literal["text", "json_object", "json_schema"] = "text"
    schema: str = _ANY_OBJECT
    """Of an answer that is not text, as JSON."""
    calls: Literal["auto", "none", "required"] = "auto"
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called, if the choice names any."""
    parallel: bool = True

    @classmethod
    def parse(cls, response_format: Any, tool_choice: Any, parallel_tool_calls: object) -> "Shape":
        """From OpenAI's chat-completions options. None is the default."""
        if not isinstance(parallel_tool_calls, bool | None):
            raise RequestError(f"parallel_tool_calls must be True or False, not {parallel_tool_calls!r:.80}.")
        given: dict[str, Any] = {"parallel": parallel_tool_calls is not False}
        return cls(**given | _answer(response_format) | _calls(tool_choice))

    def rule(self, tools: Sequence[Mapping[str, Any]]) -> Rule | None:
        """None if any answer will do. The tools have been checked."""
        functions, required = [tool["function"] for tool in tools], self.calls == "required"
        schema = None if self.answer == "text" or required else self.schema
        if self.allowed is not None:
            allowed = set(self.allowed)
            if unknown := allowed - {each["name"] for each in functions}:
                raise RequestError(f"tool_choice names {min(unknown)!r:.80}, which is not one of the request's tools.")
            functions = [each for each in functions if each["name"] in allowed]
        if required and not functions:
            raise RequestError("tool_choice is required, but the request has no tools.")
        if not functions or self.calls == "none":
            return Rule(schema) if tools or schema else None
        narrowed = len(functions) < len(tools)
        if not (schema or required or narrowed or not self.parallel or any(each.get("strict") for each in functions)):
            return None
        held: dict[str, Tool] = {}
        for function in functions:
            name, enforced = function["name"], required or function.get("strict")
            lark = grammar.definition if isinstance(grammar := function.get("grammar"), Lark) else None
            tool = Tool(name, json.dumps(function.get("parameters") or {}) if enforced else _ANY_OBJECT, lark)
            if held.setdefault(name, tool) != tool:
                raise RequestError(f"Two tools are named {name!r:.80}, so a call's schema is unclear. Rename one.")
        return Rule(schema, tuple(held.values()), self.parallel, not (schema or required))


def _answer(response_format: object) -> dict[str, Any]:
    if response_format is None:
        return {}
    if not isinstance(response_format, Mapping) or response_format.get("type") not in _FORMATS:
        raise RequestError(
            f"response_format is {response_format!r:.80}. Give a dict whose type is one of {', '.join(_FORMATS)}."
        )
    kind = response_format["type"]
    for key, value in response_format.items():
        if value is not None and key != "type" and (key, kind) != ("json_schema", "json_schema"):
            raise RequestError(
                f"response_format of type {kind} can't have {key!r:.80}. A schema is given as "
                '{"type": "json_schema", "json_schema": {"schema": ...}}.'
            )
    if kind != "json_schema":
        return {"answer": kind}
    described = response_format.get("json_schema")
    if not isinstance(described, Mapping) or not isinstance(schema := described.get("schema"), dict):
        raise RequestError("response_format.json_schema.schema must be a JSON Schema (a dict).")
    if described.get("description"):
        schema = {"description": described["description"]} | schema
    return {"answer": kind, "schema": json_text(schema, "response_format.json_schema.schema")}


def _calls(tool_choice: object) -> dict[str, Any]:
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        return _allowed(tool_choice.get("allowed_tools"), "tool_choice.allowed_tools")
    if isinstance(tool_choice, Mapping):
        return {"calls": "required", "allowed": (named_function(tool_choice, "tool_choice")[0],), "parallel": False}
    if tool_choice not in (None, "auto", "none", "required"):
        raise RequestError(
            f'tool_choice is {tool_choice!r:.80}. Choose auto, none, required or {{"type": "function", "function": '
            '{"name": ...}}.'
        )
    return {"calls": tool_choice or "auto"}


def _allowed(given: object, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("mode") not in ("auto", "required") or given.get("tools") is None:
        raise RequestError(f'{where} must have the form {{"mode": "auto" or "required", "tools": [...]}}.')
    names = tuple(named_function(tool, at)[0] for at, tool in objects(given["tools"], f"{where}.tools", MAX_TOOLS))
    if not names and given["mode"] == "required":
        raise RequestError(f"{where} requires a call, but its tools are empty. List at least one.")
    return {"calls": given["mode"], "allowed": names}
