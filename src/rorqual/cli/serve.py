"""`rorqual serve`: the OpenAI and Anthropic APIs, and a web page."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from rorqual.cli import terminal
from rorqual.cli.options import EngineFlags, flag
from rorqual.errors import RequestError
from rorqual.quantities import whole_number

if TYPE_CHECKING:
    from rorqual.api.engine import Engine
    from rorqual.api.prompts import Prompts
    from rorqual.workers.team import Team

_KEY = typer.Option(
    metavar="KEY",
    envvar="RORQUAL_API_KEY",
    show_default=False,
    help="The key that clients must send. Prefer the variable: other users can read a command line.",
)


def serve(
    *,
    host: Annotated[str, flag("ADDRESS", "Where to listen. Default: 127.0.0.1.")] = "127.0.0.1",
    port: Annotated[int, flag("N", "Default: 8000. 0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, _KEY] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Listen beyond loopback even without a key.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None, flag("NAME", "A DNS name of this server, or of a proxy in front of it. Repeatable.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, flag("NAME", "Fetch image URLs from this host, or with * from any public one. Repeatable.")
    ] = None,
    served_model_name: Annotated[str | None, flag("NAME", "The model's name in replies. Default: --model.")] = None,
    max_queued: Annotated[int, flag("N", "The most sequences that wait before 429 is sent. Default: 1024.")] = 1024,
    shutdown_timeout: Annotated[int, flag("SECONDS", "How long requests may go on after SIGTERM. Default: 20.")] = 20,
    no_cache_dir: Annotated[
        bool, typer.Option("--no-cache-dir", help="Keep no caches on disk. Default: in ~/.cache/rorqual/store.")
    ] = False,
    prefill_workers: Annotated[
        int, flag("N", "Run long prompts in N more processes, each with a GPU and the encoder. Default: 0.")
    ] = 0,
    image_workers: Annotated[
        int, flag("N", "Embed images in N more processes, each with a GPU and the vision tower. Default: 0.")
    ] = 0,
    options: EngineFlags,
) -> None:
    """Serve the OpenAI and Anthropic APIs, and a web page."""
    whole_number("--port", port, 0, 65535)
    whole_number("--max-queued", max_queued, 0)
    whole_number("--shutdown-timeout", shutdown_timeout, 0)
    whole_number("--prefill-workers", prefill_workers, 0)
    whole_number("--image-workers", image_workers, 0)
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise RequestError("The API key must be ASCII letters, digits and punctuation, without spaces.")
    if no_api_key and api_key is not None:
        raise RequestError("--no-api-key is given, but so is a key, as --api-key or RORQUAL_API_KEY. Drop one.")
    if no_cache_dir and options.cache_dir is not None:
        raise RequestError("--no-cache-dir and --cache-dir are both given. Drop one.")
    if options.deterministic and (prefill_workers or image_workers):
        raise RequestError("--deterministic can't be used with --prefill-workers or --image-workers. Drop one.")

    from rorqual.kernels.cuda.compile import cache_directory
    from rorqual.server.lifetime import listen, serve_until_signalled
    from rorqual.server.settings import Settings
    from rorqual.workers.team import Team, follow, is_follower

    team = Team(prefill_workers, image_workers) if prefill_workers or image_workers else None
    if team is not None and is_follower():
        follow(team, dataclasses.asdict(options))
        return
    settings = Settings(
        api_key=api_key,
        allowed_hosts=frozenset(name.lower() for name in allowed_host or ()),
        media_hosts=frozenset(name.lower() for name in allowed_media_domains or ()),
        model_name=served_model_name or options.model,
        max_queued=max_queued,
        drain_seconds=shutdown_timeout,
    )
    if options.cache_dir is None and not no_cache_dir:
        options = dataclasses.replace(options, cache_dir=str(cache_directory() / "store"))
    with (
        listen(host, port, loopback_only=api_key is None and not no_api_key) as listener,
        _start(options, team) as engine,
    ):
        if team is not None and engine.info.synthetic:
            terminal.notice("The weights are synthetic, so their text means nothing.")
        if options.cache_dir is not None:
            terminal.notice(f"Conversations' caches are kept in {options.cache_dir}.")
        serve_until_signalled(engine, settings, listener)


def _start(options: EngineFlags, team: "Team | None") -> contextlib.AbstractContextManager["Engine"]:
    from rorqual.workers.team import lead

    return options.start(_need_text) if team is None else lead(team, dataclasses.asdict(options), _need_text)


def _need_text(prompts: "Prompts", synthetic: bool) -> None:
    if prompts.tokenizer is None:
        raise RequestError("This model has no tokenizer, which a server needs. Give --tokenizer.")
