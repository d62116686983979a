"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from aiohttp import web

from rorqual.api.options import token_ids
from rorqual.server.body import read_body
from rorqual.server.chat import NEUTRAL_FORMAT, conversation
from rorqual.server.choices import spelling
from rorqual.server.service import SERVICE, Job


async def tokenize(request: web.Request) -> web.Response:
    body, service = await read_body(request), request.app[SERVICE]
    prompt, spelt = body.get("prompt", str), body.get("return_token_strs", bool)
    if prompt is None:
        chat, _ = await service.in_worker(conversation, body)
        job = Job(**chat)
    else:
        job = Job(prompts=[prompt])
    body.refuse_rest("model", only=NEUTRAL_FORMAT | {"add_special_tokens": False})
    ids, tokenizer = await service.tokenize(job), service.tokenizer

    def reply() -> web.Response:
        strings = [spelling(tokenizer.token_bytes(token)) for token in ids] if spelt else None
        limit = service.engine.info.max_model_len
        return web.json_response({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": strings})

    return await service.in_worker(reply)


async def detokenize(request: web.Request) -> web.Response:
    body, service = await read_body(request), request.app[SERVICE]
    given, tokenizer = body.need("tokens", list), service.tokenizer
    body.refuse_rest("model")
    ids = await service.in_worker(token_ids, "tokens", given, service.engine.info.config.vocab_size)
    return web.json_response({"prompt": await service.in_worker(tokenizer.decode, ids.tolist())})


ROUTES = [web.post("/tokenize", tokenize), web.post("/detokenize", detokenize)]
