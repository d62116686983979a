"""`rorqual generate`: one prompt, one answer."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rorqual.cli import answers, terminal
from rorqual.cli.content import ImageFile, content
from rorqual.cli.files import read_text
from rorqual.cli.options import ChatFlags, EngineFlags, SamplingFlags, flag
from rorqual.errors import RequestError

if TYPE_CHECKING:
    from rorqual import Output
    from rorqual.api.prompts import Prompts
    from rorqual.api.results import EngineInfo
    from rorqual.api.streams import Answer


def generate(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Without it or --file, standard input is read.")
    ] = None,
    *,
    file: Annotated[str | None, flag("PATH", "A text file, or - for standard input. It goes before PROMPT.")] = None,
    image: Annotated[
        list[str] | None, flag("PATH", "An image. Repeatable. Each replaces an <image> in the prompt, or goes first.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat format.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object with ids and timings.")] = False,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="With --json: the answer's log-probabilities.")] = False,
    top_logprobs: Annotated[int | None, flag("N", "With --json: the N likeliest tokens at each place.")] = None,
    prompt_logprobs: Annotated[
        bool, typer.Option("--prompt-logprobs", help="With --json: the prompt's log-probabilities.")
    ] = False,
    chat: ChatFlags,
    sampling: SamplingFlags,
    options: EngineFlags,
) -> None:
    """Answer one prompt."""
    scores: dict[str, Any] = {"logprobs": logprobs, "top_logprobs": top_logprobs, "prompt_logprobs": prompt_logprobs}
    if any(scores.values()) and not as_json:
        raise RequestError("Log-probabilities are shown only in JSON. Add --json.")
    if raw and (image or chat != ChatFlags()):
        raise RequestError("--image, --system, --thinking and --reasoning-effort need the chat format. Drop --raw.")
    document, text = _texts(prompt, file, raw=raw, has_images=bool(image))
    images = [ImageFile(path) for path in image or ()]
    request: str | list[dict[str, Any]]
    if raw:
        request = text if document is None else f"{document}\n\n{text}"
    else:
        request = [*chat.opening(), {"role": "user", "content": content(text, images, document)}]
    chat.check()
    sampling.check()
    prepared: list[Answer] = []

    def prepare(prompts: "Prompts", synthetic: bool) -> None:
        for each in images:
            each.check(prompts.config)
        checked = prompts.options(sampling.for_engine(synthetic=synthetic) | scores)
        prepared.append(prompts.prepare(request, checked, **chat.for_engine()))

    from rorqual.api.inside import Inside

    with options.start(prepare) as engine:
        for each in images:  # A checkpoint without an index shows only as it loads that it has no vision encoder.
            each.check(engine.info.config)
        pieces = answers.with_progress(engine, Inside(engine).stream(prepared.pop()))
        if as_json:
            output = next(piece.output for piece in pieces if piece.output is not None)
            terminal.write_json(_document(output, engine.info))
        else:
            output = answers.Printer().show(pieces)
    terminal.notice(answers.summary(output))


def _texts(prompt: str | None, file: str | None, *, raw: bool, has_images: bool) -> tuple[str | None, str]:
    """The document, if there is one beside the prompt, and the prompt."""
    piped = prompt is None and file is None and sys.stdin is not None and not sys.stdin.isatty()
    file = "-" if piped else file
    if file is None:
        if not prompt and not has_images:
            raise RequestError("There is no prompt. Give one, or --file FILE, or pipe text in.")
        return None, prompt or ""
    # Editors and echo end a text with a line break that its writer did not mean as part of it.
    text = read_text(file, may_be_empty=piped and has_images)
    text = text.removesuffix("\n") if raw else text.lstrip("\n").rstrip()
    return (text, prompt) if prompt else (None, text)


def _document(output: "Output", info: "EngineInfo") -> dict[str, Any]:
    return dataclasses.asdict(output) | {
        "prefill_tokens_per_second": answers.prefill_rate(output),
        "decode_tokens_per_second": answers.decode_rate(output),
        "model": info.model,
        "synthetic": info.synthetic,
        "device": info.device,
        "kernels": info.kernels,
        "cache": {
            "tokens": info.cache_tokens,
            "pool_bytes": info.pool_bytes,
            "page_table_bytes": info.page_table_bytes,
            "bytes_per_token": (info.pool_bytes + info.page_table_bytes) / info.cache_tokens,
        },
    }
