"""`rorqual eval`: bits per byte on the user's data."""

import contextlib
import dataclasses
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rorqual.cli import terminal
from rorqual.cli.options import EngineFlags, flag

if TYPE_CHECKING:
    from rorqual.api.results import EngineInfo
    from rorqual.chat.tokenizer import Tokenizer
    from rorqual.evaluation.scores import Data, Score


def evaluate(
    more: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="More data, as for --data.")] = None,
    *,
    data: Annotated[list[str], flag("PATH", "Text, JSON Lines or Parquet files, or folders of them.")],
    approximations: Annotated[
        bool, typer.Option("--approximations", help="Also measure what fast numerics and decoder replay cost.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    options: EngineFlags,
) -> None:
    """Measure bits per byte on texts and answers."""
    from rorqual.evaluation.scores import Data, passage_tokens, score, tokenizer_of

    checked = Data.of([Path(path) for path in (*data, *(more or ()))])
    with options.start(lambda prompts, _: prompts._need_tokenizer("text"), measuring=True) as engine:
        total = score(engine, checked)
        info, tokenizer, most_tokens = engine.info, tokenizer_of(engine), passage_tokens(engine)
    del engine
    report = {
        "bits_per_byte": total.bits_per_byte,
        **{name: getattr(total, name) for name in ("bytes", "tokens", "documents", "documents_in_pieces")},
        **{name: getattr(info, name) for name in ("max_model_len", "model", "synthetic", "device", "kernels")},
    }
    if not as_json:
        terminal.write(_summary(total, info))
    if approximations:
        numerics = _numerics_cost(options, info, checked, total)
        replay = _replay_cost(options, tokenizer, checked, most_tokens)
        report["approximations"] = {"numerics": numerics, "replay": replay}
        if not as_json:
            terminal.write(_costs(numerics, replay))
    if as_json:
        terminal.write_json(report)


def _numerics_cost(options: EngineFlags, info: "EngineInfo", data: "Data", total: "Score") -> dict[str, float] | None:
    from rorqual.evaluation.scores import score

    if info.device == "cpu":  # Both modes are fp32 there, and differ only in the order of their sums.
        return None
    other = "exact" if options.numerics == "fast" else "fast"
    gc.collect()  # The engine before must have left the device.
    again = dataclasses.replace(options, model=info.model, numerics=other, max_model_len=info.max_model_len)
    with again.start(measuring=True) as engine:
        bits = {options.numerics: total.bits_per_byte, other: score(engine, data).bits_per_byte}
    return {**bits, "cost": bits["fast"] - bits["exact"]}


def _replay_cost(options: EngineFlags, tokenizer: "Tokenizer", data: "Data", most_tokens: int) -> dict[str, Any] | None:
    from rorqual.evaluation.replay import replay_scores
    from rorqual.weights.load import Loader
    from rorqual.weights.numerics import choose_device, choose_numerics
    from rorqual.weights.source import open_source

    gc.collect()
    device = choose_device(options.device)
    with contextlib.closing(open_source(options.model, tokenizer=options.tokenizer)) as source:
        model = Loader(source, device, choose_numerics(options.numerics, source.config, device), drafter=False).load()
    full, replayed = replay_scores(model, tokenizer, data, most_tokens)
    if not full.documents:
        return None
    bits = {"full": full.bits_per_byte, "replay": replayed.bits_per_byte}
    counts = {"prompts": full.documents, "bytes": full.bytes, "tokens": full.tokens}
    return {**bits, "cost": bits["replay"] - bits["full"], **counts}


def _summary(total: "Score", info: "EngineInfo") -> str:
    text = (
        f"{total.bits_per_byte:.4f} bits per byte over {total.bytes:,} bytes, {total.tokens:,} tokens "
        f"and {total.documents:,} document(s).\n"
    )
    if total.documents_in_pieces:
        text += (
            f"{total.documents_in_pieces:,} document(s) did not fit in the context of {info.max_model_len:,} tokens, "
            "and were scored in pieces.\n"
        )
    return text


def _costs(numerics: dict[str, float] | None, replay: dict[str, Any] | None) -> str:
    text = "Fast numerics cost nothing here: on a CPU they are fp32 too.\n"
    if numerics is not None:
        text = "Fast numerics cost {cost:+.5f} bits per byte: {fast:.5f} against {exact:.5f} exact.\n".format_map(
            numerics
        )
    if replay is None:
        return text + "Decoder replay costs nothing here: no prompt is long enough to be replayed.\n"
    return text + (
        "Decoder replay costs {cost:+.5f} bits per byte: {replay:.5f} against {full:.5f} after a full prefill, "
        "on the {bytes:,} bytes that follow {prompts:,} prompt(s).\n"
    ).format(**replay)
