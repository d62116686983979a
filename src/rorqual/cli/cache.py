"""`rorqual cache`: look into a cache directory, check it, shrink it, and move conversations between machines."""

import contextlib
import datetime
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rorqual.cli import terminal
from rorqual.cli.options import flag
from rorqual.errors import CacheError, RequestError
from rorqual.quantities import byte_size

if TYPE_CHECKING:
    from rorqual.stores.directory import CacheDirectory

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage a cache directory.")

Directory = Annotated[Path, flag("DIR", "The cache directory.", "--cache-dir")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AGE = re.compile(r"\s*(\d{1,18}(?:\.\d{1,9})?)\s*([smhd])\s*", re.ASCII)


@app.command("list")
def list_conversations(*, directory: Directory, as_json: Json = False) -> None:
    """List the conversations, the most recently used first."""
    from rorqual.stores.conversations import conversations

    with _existing(directory) as cache:
        found, totals = conversations(cache), _totals(cache)
    listed: list[dict[str, Any]] = [
        {
            "id": each.id,
            "model": each.origin.model,
            "weights": each.origin.weights,
            "numerics": each.origin.numerics,
            "tokens": each.tokens,
            "bytes": each.disk_bytes,
            "exact": each.exact,
            "complete": each.complete,
            "last_used": datetime.datetime.fromtimestamp(each.used_ns // 10**9, datetime.UTC).isoformat(),
        }
        for each in found
    ]
    if as_json:
        terminal.write_json({"conversations": listed, **totals})
    else:
        terminal.write(f"{_table(listed)}Conversations: {len(listed):,}. {_in_words(totals)}\n")


@app.command()
def verify(
    *,
    directory: Directory,
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Check every entry. The exit status is 1 if there was any damage."""
    from rorqual.stores.disk import in_parallel

    with _existing(directory) as cache:
        names = sorted(cache.files.names())
        causes = zip(names, in_parallel(cache.threads, cache.damage, names), strict=True)
        # An engine may have evicted some since they were listed.
        damage = {name: cause for name, cause in causes if cause and cache.files.exists(name)}
        if repair and damage:
            cache.drop_if_damaged(list(damage))
    damaged = [{"file": cache.files.path(name), "cause": cause} for name, cause in damage.items()]
    findings = cache.catalog.findings
    if as_json:
        terminal.write_json({"checked": len(names), "damaged": damaged, "dropped": repair, "index": findings})
    else:
        lines = [f"{each['file']}: {each['cause']}\n" for each in damaged]
        remedy = "" if not damaged else " They have been dropped." if repair else " --repair drops them."
        terminal.write(f"{''.join(lines)}Entries checked: {len(names):,}. Damaged: {len(damaged):,}.{remedy}\n")
    if damaged or findings:
        raise typer.Exit(1)


@app.command()
def prune(
    *,
    directory: Directory,
    max_size: Annotated[str | None, flag("SIZE", "Drop the least recently used until this is left, as 20GiB.")] = None,
    older_than: Annotated[str | None, flag("AGE", "Drop what has been unused this long: 90m, 72h or 30d.")] = None,
    conversation: Annotated[str | None, flag("ID", "Drop this conversation, but not the pages it shares.")] = None,
    as_json: Json = False,
) -> None:
    """Drop entries by size, by age or by conversation."""
    from rorqual.stores.conversations import find, forget

    most_bytes, seconds = byte_size("--max-size", max_size), _seconds(older_than)
    if most_bytes is None and seconds is None and conversation is None:
        raise RequestError("Say what to drop, with --max-size, --older-than or --conversation.")
    with _existing(directory) as cache:
        before = _totals(cache)
        if conversation is not None:
            forget(cache, find(cache, conversation))
        if seconds is not None:
            cache.shrink(before["bytes"], unused_since_ns=time.time_ns() - seconds * 10**9)
        if most_bytes is not None:
            cache.shrink(most_bytes)
        after = _totals(cache)
    freed = max(0, before["bytes"] - after["bytes"])
    if as_json:
        terminal.write_json({"freed_bytes": freed, **after})
    else:
        terminal.write(f"Freed {_size(freed)}. {_in_words(after)}\n")


@app.command("export")
def export_conversation(
    conversation: Annotated[str, typer.Argument(metavar="ID", help="An id from `list`, or its start.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that does not exist yet.")],
    *,
    directory: Directory,
    as_json: Json = False,
) -> None:
    """Write a conversation to one file."""
    from rorqual.stores.conversations import find
    from rorqual.stores.exports import export

    with _existing(directory) as cache:
        if file.resolve().is_relative_to(cache.path.resolve()):
            raise CacheError(f"{file} is inside the cache directory, which must hold no other files.")
        found = find(cache, conversation)
        size = export(cache, found, file)
    if as_json:
        terminal.write_json({"id": found.id, "file": str(file), "tokens": found.tokens, "bytes": size})
    else:
        terminal.write(f"Exported {found.tokens:,} tokens to {file} ({_size(size)}).\n")


@app.command("import")
def import_conversation(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file from `export`.")],
    *,
    directory: Directory,
    model: Annotated[str | None, flag("M", "The model that will resume it. Default: the small bundled model.")] = None,
    device: Annotated[str | None, flag("NAME", "cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    numerics: Annotated[str, flag("MODE", "fast (the default), or exact for fp32.")] = "fast",
    deterministic: Annotated[bool, typer.Option("--deterministic", help="It is for an engine with this flag.")] = False,
    as_json: Json = False,
) -> None:
    """Add an exported conversation, if it is whole and this model made it."""
    from rorqual.stores.directory import CacheDirectory
    from rorqual.stores.exports import Export

    exported = Export(file)

    from rorqual.api.origin import origin_of

    exported.require(origin_of(model, device=device, numerics=numerics, deterministic=deterministic))
    with CacheDirectory(directory) as cache, cache.insisting():
        exported.add_to(cache)
    if as_json:
        terminal.write_json({"tokens": exported.tokens, "pages": exported.pages, "points": exported.points})
    else:
        terminal.write(f"Imported {exported.tokens:,} tokens into {directory}.\n")


@contextlib.contextmanager
def _existing(path: Path) -> Iterator["CacheDirectory"]:
    from rorqual.stores.directory import CacheDirectory

    if not os.path.lexists(os.path.expanduser(path)):
        raise CacheError(f"The cache directory {path} does not exist.")
    with CacheDirectory(path) as cache, cache.insisting():
        yield cache


def _seconds(age: str | None) -> int | None:
    if age is None:
        return None
    if not (match := _AGE.fullmatch(age.lower())):
        raise RequestError(f"--older-than must be an age such as 90m, 72h or 30d, not {age!r:.80}.")
    return int(float(match[1]) * _SECONDS[match[2]])


def _totals(cache: "CacheDirectory") -> dict[str, int]:
    pages, points, size = cache.catalog.query(lambda index: (*index.counts(), index.total_bytes()))
    return {"pages": pages, "points": points, "bytes": size}


def _in_words(totals: Mapping[str, int]) -> str:
    return f"Pages: {totals['pages']:,}. Resume points: {totals['points']:,}. On disk: {_size(totals['bytes'])}."


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def _table(listed: list[dict[str, Any]]) -> str:
    if not listed:
        return ""
    rows = [("Id", "Tokens", "Size", "Resume", "Complete", "Last used", "Model")]
    rows += [
        (
            each["id"],
            f"{each['tokens']:,}",
            _size(each["bytes"]),
            "exact" if each["exact"] else "approximate",
            "yes" if each["complete"] else "no",
            f"{datetime.datetime.fromisoformat(each['last_used']).astimezone():%Y-%m-%d %H:%M}",
            each["model"],
        )
        for each in listed
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows) + "\n"
