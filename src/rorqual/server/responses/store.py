"""Keeps recent responses in memory, for `previous_response_id`, `item_reference` and retrieval, from any thread."""

import collections
import json
import threading
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from rorqual.server.errors import BadRequest, NotFound

MAX_RESPONSES = 4096
MAX_BYTES = 256 * 2**20

_WHY = "Responses are kept only with store, in memory, and the least recently used are dropped."


class PreviousResponseNotFound(BadRequest):
    """Clients that see this code send their whole history instead."""

    code = "previous_response_not_found"


@dataclass(frozen=True)
class _Entry:
    """As JSON, whose size is known. `items` is the whole conversation, so no entry needs another."""

    response: str
    items: str
    outputs: dict[str, str]

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + sum(map(len, self.outputs.values()))


class Store:
    def __init__(self) -> None:
        self._entries: collections.OrderedDict[str, _Entry] = collections.OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._bytes, self._lock = 0, threading.RLock()

    def keep(self, response: dict[str, Any], inputs: list[Any]) -> None:
        outputs = {item["id"]: json.dumps(item) for item in response["output"]}
        entry = _Entry(json.dumps(response), json.dumps(inputs + response["output"]), outputs)
        if entry.size > MAX_BYTES:
            return
        with self._lock:
            self._entries[response["id"]] = entry
            self._response_of_item |= dict.fromkeys(outputs, response["id"])
            self._bytes += entry.size
            while self._bytes > MAX_BYTES or len(self._entries) > MAX_RESPONSES:
                self.delete(next(iter(self._entries)))

    def response(self, response_id: str) -> str:
        return self._use(response_id).response

    def conversation(self, response_id: str) -> list[Any]:
        """The items up to the end of this response."""
        try:
            items: list[Any] = json.loads(self._use(response_id).items)
        except NotFound as error:
            raise PreviousResponseNotFound(str(error), "previous_response_id") from None
        return items

    def inputs(self, response_id: str) -> list[Any]:
        """The items before this response's output."""
        entry = self._use(response_id)
        items: list[Any] = json.loads(entry.items)
        return items[: len(items) - len(entry.outputs)]

    def item(self, item_id: str, where: str) -> str:
        """An output item, as JSON."""
        with self._lock:
            if (response_id := self._response_of_item.get(item_id)) is None:
                raise BadRequest(f"{where} refers to the item {item_id!r:.80}, which is not here. {_WHY}", where)
            return self._use(response_id).outputs[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            entry = self._use(response_id)
            del self._entries[response_id]
            self._bytes -= entry.size
            for item_id in entry.outputs:
                del self._response_of_item[item_id]

    def _use(self, response_id: str) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise NotFound(f"The response {response_id!r:.80} was not found. {_WHY}")
            self._entries.move_to_end(response_id)
            return self._entries[response_id]


STORE = web.AppKey("responses", Store)
