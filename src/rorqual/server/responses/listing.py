"""Lists a stored response's input, a page at a time.

A request may leave out much of an item, such as its id, type and status, and may give text as a string. A listed item
has all that the API's types require.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from rorqual.server.errors import BadRequest, NotFound
from rorqual.server.responses.store import Store

DEFAULT_ITEMS, MAX_ITEMS = 20, 100
Item = dict[str, Any]

_DONE = {"status": "completed"}
_SEARCH = _DONE | {"execution": "client"}
_KINDS: dict[str, tuple[str, Item]] = {
    # The prefix of an id, and the fields that an item has unless it says otherwise.
    "message": ("msg", _DONE),
    "reasoning": ("rs", {"summary": []}),
    "function_call": ("fc", _DONE),
    "function_call_output": ("fco", _DONE),
    "custom_tool_call": ("ctc", _DONE),
    "custom_tool_call_output": ("ctco", _DONE),
    "tool_search_call": ("tsc", _SEARCH),
    "tool_search_output": ("tso", _SEARCH | {"tools": []}),
    "additional_tools": ("at", {"role": "developer", "tools": []}),
}


def list_inputs(store: Store, response_id: str, query: Mapping[str, str]) -> dict[str, Any]:
    order, limit = query.get("order", "desc"), query.get("limit", str(DEFAULT_ITEMS))
    if order not in ("asc", "desc"):
        raise BadRequest(f"order is {order!r:.80}. Choose one of asc, desc.", "order")
    if not re.fullmatch("[0-9]{1,3}", limit) or not 1 <= int(limit) <= MAX_ITEMS:
        raise BadRequest(f"limit must be from 1 to {MAX_ITEMS}, not {limit!r:.80}.", "limit")
    items = _by_id(store.inputs(response_id), response_id)
    ids = list(items if order == "asc" else reversed(items))
    if (after := query.get("after")) is not None:
        if after not in items:
            raise NotFound(f"after is {after!r:.80}, which is not an input item of this response.", "after")
        ids = ids[ids.index(after) + 1 :]
    page = ids[: int(limit)]
    return {
        "object": "list",
        "data": [_whole(items[each]) | {"id": each} for each in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(ids) > len(page),
    }


def _by_id(items: list[Item], response_id: str) -> dict[str, Item]:
    """Pages follow each other by id, so an item without one of its own gets one that is the same in every listing."""
    found: dict[str, Item] = {}
    for at, item in enumerate(items):
        if not isinstance(name := item.get("id"), str) or not name or name in found:
            digest = hashlib.blake2b(f"{response_id} {at}".encode(), digest_size=16).hexdigest()
            name = f"{_KINDS[item.get('type') or 'message'][0]}_{digest}"
        found[name] = item
    return found


def _whole(given: Item) -> Item:
    kind = given.get("type") or "message"
    item = {"type": kind} | _KINDS[kind][1] | _without_nulls(given)
    if kind == "message":
        item["content"] = _parts(item["content"], "output_text" if item["role"] == "assistant" else "input_text")
    elif kind == "reasoning":
        for name, text_kind in ("summary", "summary_text"), ("content", "reasoning_text"):
            item |= {name: _parts(item[name], text_kind)} if name in item else {}
    elif isinstance(item.get("output"), list):
        item["output"] = _parts(item["output"], "input_text")
    return item


def _parts(given: str | list[Item], text_kind: str) -> list[Item]:
    """Any kind of text is taken anywhere, but each place lists only its own."""
    parts = []
    for part in map(_without_nulls, [{"type": text_kind, "text": given}] if isinstance(given, str) else given):
        if part["type"] == "input_image":
            parts.append({"detail": "auto"} | part)
        elif text_kind != "output_text":
            parts.append({"type": text_kind, "text": part["refusal" if part["type"] == "refusal" else "text"]})
        else:
            parts.append(part if part["type"] == "refusal" else {"annotations": []} | part | {"type": text_kind})
    return parts


def _without_nulls(given: Item) -> Item:
    return {name: value for name, value in given.items() if value is not None}
