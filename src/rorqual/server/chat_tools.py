"""Turns a chat's custom tools, and the choices and calls that name them, into functions, and their calls back.

Whatever is not a custom tool's stays as it came, for the engine to check.
"""

from collections.abc import Collection
from typing import Any, TypeGuard

from rorqual.server.body import Fields
from rorqual.server.custom_tools import free_form, input_of
from rorqual.server.errors import BadRequest
from rorqual.server.transcript import function_tool


def read_tools(tools: list[Any] | None) -> tuple[list[Any] | None, set[str]]:
    """The tools as functions, and the names of those that were custom."""
    custom: set[str] = set()
    if tools is None:
        return None, custom
    functions = list(tools)
    for at, given in enumerate(tools):
        if _is_custom(given):
            tool = _details(given, f"tools[{at}]")
            custom.add(name := tool.need("name", str))
            about, arguments = tool.get("description", str) or "", free_form(tool.inner("format"), nested=True)
            functions[at] = function_tool(name, about, tool.where, **arguments)
            tool.refuse_rest()
    for at, given in enumerate(tools if custom else ()):
        match given:
            case {"function": {"name": str(name)}} if name in custom:
                raise BadRequest(f"tools[{at}] has the name {name!r:.80}, as a custom tool has.", f"tools[{at}]")
    return functions, custom


def read_choice(given: object) -> object:
    match given:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools)} as allowed}:
            named = [_named(tool, f"tool_choice.allowed_tools.tools[{at}]") for at, tool in enumerate(tools)]
            return {"type": "allowed_tools", "allowed_tools": {**allowed, "tools": named}}
    return _named(given, "tool_choice")


def read_calls(messages: list[Any]) -> list[Any]:
    """Changes the messages, and returns them."""
    for number, message in enumerate(messages):
        calls = message.get("tool_calls") if isinstance(message, dict) else None
        for at, call in enumerate(calls if isinstance(calls, list) else ()):
            if _is_custom(call):
                custom = _details(call, f"messages[{number}].tool_calls[{at}]")
                function = {"name": custom.need("name", str), "arguments": {"input": custom.need("input", str)}}
                call.update(type="function", function=function)
    return messages


def write_call(call: dict[str, Any], custom: Collection[str]) -> dict[str, Any]:
    if (name := call["function"]["name"]) not in custom:
        return call
    return {
        "id": call["id"],
        "type": "custom",
        "custom": {"name": name, "input": input_of(call["function"]["arguments"])},
    }


def _named(given: object, where: str) -> object:
    if not _is_custom(given):
        return given
    return {"type": "function", "function": {"name": _details(given, where).need("name", str)}}


def _is_custom(given: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(given, dict) and given.get("type") == "custom"


def _details(given: dict[str, Any], where: str) -> Fields:
    return Fields(given, where).inner("custom")
