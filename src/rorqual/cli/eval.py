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
    from rorqual.evaluation.approximations import Cost
    from rorqual.evaluation.scores import Data, Score

_TITLES = {"encoder_replay": "Encoder replay", "decoder_replay": "Decoder replay", "fp4_kv": "FP4 KV"}


def evaluate(
    more: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="More data, as for --data.")] = None,
    *,
    data: Annotated[list[str], flag("PATH", "Text, JSON Lines or Parquet files, or folders of them.")],
    approximations: Annotated[
        bool, typer.Option("--approximations", help="Also measure what replay, FP4 KV and fast numerics cost.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    options: EngineFlags,
) -> None:
    """Measure bits per byte on texts and answers."""
    from rorqual.evaluation.scores import Data, passage_tokens, score, tokenizer_of

    checked = Data.of([Path(path) for path in (*data, *(more or ()))])
    with options.start(lambda prompts, _: prompts.need_tokenizer("text"), measuring=True) as engine:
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
        costs = _cache_costs(options, tokenizer, checked, most_tokens)
        report["approximations"] = {"numerics": numerics, **costs}
        if not as_json:
            terminal.write(_numerics_text(numerics) + "".join(_cost_text(*item) for item in costs.items()))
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


def _cache_costs(options: EngineFlags, tokenizer: "Tokenizer", data: "Data", most_tokens: int) -> dict[str, Any]:
    from rorqual.evaluation.approximations import measure
    from rorqual.loading import Loader
    from rorqual.weights.numerics import choose_device, choose_numerics
    from rorqual.weights.source import open_source

    gc.collect()
    device = choose_device(options.device)
    with contextlib.closing(open_source(options.model, tokenizer=options.tokenizer)) as source:
        model = Loader(source, device, choose_numerics(options.numerics, source.config, device), drafter=False).load()
    return {name: _cost_report(cost) for name, cost in measure(model, tokenizer, data, most_tokens).items()}


def _cost_report(cost: "Cost") -> dict[str, Any]:
    approximate, exact, text = cost.approximate.score, cost.exact.score, None
    if cost.cuts:
        text = {
            "kl": cost.divergence_nats / exact.tokens,
            "top1_agreement": cost.agreements / exact.tokens,
            "approximate": approximate.bits_per_byte,
            "exact": exact.bits_per_byte,
            "cost": approximate.bits_per_byte - exact.bits_per_byte,
            "cuts": cost.cuts,
            "bytes": exact.bytes,
            "tokens": exact.tokens,
        }
    recall = {
        place: {"approximate": cost.approximate.recalled[place], "exact": cost.exact.recalled[place], "facts": count}
        for place, count in cost.asked.items()
    }
    return {"text": text, "recall": recall or None}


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


def _numerics_text(numerics: dict[str, float] | None) -> str:
    if numerics is None:
        return "Fast numerics cost nothing here: on a CPU they are fp32 too.\n"
    return "Fast numerics cost {cost:+.5f} bits per byte: {fast:.5f} against {exact:.5f} exact.\n".format_map(numerics)


def _cost_text(name: str, cost: dict[str, Any]) -> str:
    lines = ["No text was scored: no prompt is longer than a window."]
    if cost["text"] is not None:
        forms = (
            "KL {kl:.5f} nats a token, top-1 agreement {top1_agreement:.1%}: {tokens:,} tokens after {cuts} cut(s).",
            "{cost:+.5f} bits per byte: {approximate:.5f} against {exact:.5f} exact.",
        )
        lines = [form.format_map(cost["text"]) for form in forms]
    if cost["recall"] is None:
        lines.append("No facts were planted: the context is too short for them.")
    for place, counts in (cost["recall"] or {}).items():
        lines.append(
            "Recalls {approximate} of {facts} {place} facts, against {exact} exact.".format(place=place, **counts)
        )
    return f"{_TITLES[name]}:\n" + "".join(f"  {line}\n" for line in lines)
