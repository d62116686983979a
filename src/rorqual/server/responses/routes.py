"""The routes of the Responses API."""

import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from aiohttp import web

from rorqual.server.body import read_body
from rorqual.server.errors import BadRequest
from rorqual.server.events import EventStream, event
from rorqual.server.responses.listing import list_inputs
from rorqual.server.responses.reply import Event, Reply
from rorqual.server.responses.request import ResponseRequest, read_request
from rorqual.server.responses.store import STORE
from rorqual.server.runs import Run
from rorqual.server.service import SERVICE
from rorqual.server.transcript import request_places


async def create_response(request: web.Request) -> web.StreamResponse:
    service = request.app[SERVICE]
    asked = await service.in_worker(read_request, await read_body(request), request.app[STORE])
    with request_places(asked.job):
        async with service.run(asked.job) as run:
            reply = Reply(asked, service)
            batches = _batches(request, asked, run, reply)
            if not asked.stream:
                async for _ in batches:
                    pass
                return web.json_response(reply.response)
            encode = partial(_encode, itertools.count())
            async with EventStream(
                request, lambda error: encode(reply.failure(error)), lambda: encode([reply.progress()])
            ) as stream:
                await stream.send(encode(reply.opening()))
                async for events in batches:
                    await stream.send(encode(events))
            return stream.response


async def count_input_tokens(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    asked = await service.in_worker(read_request, await read_body(request), request.app[STORE])
    with request_places(asked.job):
        tokens = len(await service.tokenize(asked.job))
    return web.json_response({"object": "response.input_tokens", "input_tokens": tokens})


async def get_response(request: web.Request) -> web.Response:
    if request.query.get("stream", "false") != "false":
        raise BadRequest("A stored response can't be streamed again. Leave stream out.", "stream")
    return web.json_response(text=request.app[STORE].response(request.match_info["id"]))


async def list_input_items(request: web.Request) -> web.Response:
    def reply() -> web.Response:
        return web.json_response(list_inputs(request.app[STORE], request.match_info["id"], request.query))

    return await request.app[SERVICE].in_worker(reply)


async def delete_response(request: web.Request) -> web.Response:
    request.app[STORE].delete(request.match_info["id"])
    return web.json_response({"id": request.match_info["id"], "object": "response", "deleted": True})


async def _batches(request: web.Request, asked: ResponseRequest, run: Run, reply: Reply) -> AsyncIterator[list[Event]]:
    """The events of each piece. A response is stored before its end is told, since the client may go on at once."""
    async for _, piece in run.pieces():
        events = list(reply.events(piece))
        if piece.output is not None and asked.echo["store"]:
            await request.app[SERVICE].in_worker(request.app[STORE].keep, reply.response, asked.inputs)
        yield events


def _encode(numbers: Iterator[int], events: Iterable[Event]) -> bytes:
    """Events are numbered only as they are sent, since a keep-alive may come at any time."""
    return b"".join(event(each | {"sequence_number": next(numbers)}, each["type"]) for each in events)


ROUTES = [
    web.post("/v1/responses", create_response),
    web.post("/v1/responses/input_tokens", count_input_tokens),
    web.get("/v1/responses/{id}", get_response),
    web.get("/v1/responses/{id}/input_items", list_input_items),
    web.delete("/v1/responses/{id}", delete_response),
]
