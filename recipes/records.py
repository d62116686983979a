"""JSON Lines files, plain or xz, and the OpenAI-style messages that go in them."""

import base64
import json
import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read(path: Path) -> Iterator[Record]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        yield from (json.loads(line) for line in file if line.strip())


def write(path: Path, records: Iterable[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (lzma.open if path.suffix == ".xz" else open)(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def system(content: str) -> Record:
    return {"role": "system", "content": content}


def user(content: str | list[Record]) -> Record:
    return {"role": "user", "content": content}


def assistant(content: str, *, scored: bool = True) -> Record:
    return {"role": "assistant", "content": content} | ({} if scored else {"weight": 0})


def tool(name: str, description: str | None, parameters: Record) -> Record:
    described = {} if description is None else {"description": description}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def call(name: str, arguments: Record, *, scored: bool = True) -> Record:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return assistant("", scored=scored) | {"tool_calls": [{"id": "call", "type": "function", "function": function}]}


def result(content: str) -> Record:
    return {"role": "tool", "tool_call_id": "call", "content": content}


def text_part(text: str) -> Record:
    return {"type": "text", "text": text}


def image_part(png: bytes) -> Record:
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}
