"""`rorqual bench`: prefill and decode speed beside the floor, a layer's kernels, and the time to start."""

import dataclasses
import gc
import io
from typing import TYPE_CHECKING, Annotated

import typer

from rorqual.cli import terminal
from rorqual.cli.options import EngineFlags, flag
from rorqual.errors import RequestError, RorqualError

if TYPE_CHECKING:
    from rorqual.bench.report import Report


def bench(
    *,
    part: Annotated[
        list[str] | None, flag("NAME", "Run only this: decode, prefill, long, kernels or start. Repeatable.")
    ] = None,
    batch: Annotated[
        list[int] | None, flag("N", "Time decoding at this batch size. Repeatable. Default on a GPU: 1, 16 and 64.")
    ] = None,
    prompt_tokens: Annotated[
        list[int] | None, flag("N", "Time prefill of this many tokens. Repeatable. Default on a GPU: 8192 and 65536.")
    ] = None,
    context: Annotated[int | None, flag("N", "Tokens in each prompt before decoding. Default on a GPU: 1024.")] = None,
    long_context: Annotated[
        int | None, flag("N", "Time one request that fills this context. Default on a GPU: 1048576.")
    ] = None,
    steps: Annotated[int | None, flag("N", "Timed decode steps in a run. Default on a GPU: 64.")] = None,
    repeats: Annotated[int, flag("N", "Timed runs of each case, after one to warm up. Default: 2.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")] = False,
    options: EngineFlags,
) -> None:
    """Measure prefill and decode speed beside the floor, a layer's kernels, and the time to start.

    With --part, --batch, --prompt-tokens or --long-context, only what is given is run.
    """
    from rorqual.bench.cases import Cases
    from rorqual.bench.limits import measure_limits
    from rorqual.bench.report import run_cases
    from rorqual.bench.start import time_starts
    from rorqual.parallel.ranks import torchrun_place
    from rorqual.weights.numerics import choose_device

    cases = Cases(
        tuple(batch or ()), tuple(prompt_tokens or ()), context, steps, repeats, long_context, tuple(part or ())
    )
    if options.speculate:
        raise RequestError("bench times steps of one token on random prompts, so it can't --speculate. Leave that out.")
    limits = measure_limits(choose_device(options.device))
    with dataclasses.replace(options, speculate=False).start(measuring=True) as engine:
        report = run_cases(engine, cases, limits, prefill=options.prefill)
    if (ranks := engine.info.tensor_parallel_size) > 1:
        report.notes.append(f"The model is split among {ranks} ranks, but the limits and floors are one device's.")
    if cases.runs("start") and torchrun_place() is not None:
        report.notes.append("Starts are not timed under torchrun.")
    elif cases.runs("start"):
        import torch

        gc.collect()  # The engine must have left the device.
        torch.cuda.empty_cache()
        try:
            cold, warm = time_starts(dataclasses.asdict(options), cases.context(engine.info))
            report = dataclasses.replace(report, cold_start_seconds=cold, warm_start_seconds=warm)
        except RorqualError as error:  # The other parts took minutes, and are still good.
            report.notes.append(f"Starts were not timed. {error}")
    if as_json:
        terminal.write_json(dataclasses.asdict(report))
    else:
        terminal.write(_text(report))


def _text(report: "Report") -> str:
    limits = report.limits
    blocks = [
        f"Model: {report.model}{' (synthetic weights)' if report.synthetic else ''}\n"
        f"Device: {report.device_name}, {report.kernels}\n"
        f"Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}\n"
        f"Measured limits: reads {limits.read_bytes_per_second / 1e9:,.0f} GB/s, "
        f"multiplies {limits.product_dtype} at {limits.product_flops / 1e12:,.2f} TFLOP/s\n"
    ]
    if report.decode:
        rows = [
            {
                "Decode batch": f"{case.batch:,}",
                "Context": f"{case.context_tokens:,}",
                "Step, ms": f"{case.step_seconds * 1e3:,.2f}",
                "Tokens/s": f"{case.tokens_per_second:,.1f}",
                "Floor": f"{case.floor_tokens_per_second:,.0f}",
                "Of floor": f"{case.tokens_per_second / case.floor_tokens_per_second:.1%}",
                "Experts seen": f"{case.experts_seen:.1f}",
                "If uniform": f"{case.experts_if_uniform:.1f}",
            }
            for case in report.decode
        ]
        blocks.append(_table(rows))
    if report.prefill:
        rows = [
            {
                "Prefill tokens": f"{case.prompt_tokens:,}",
                "First token, s": f"{case.first_token_seconds:,.3f}",
                "Tokens/s": f"{case.tokens_per_second:,.0f}",
                "Floor": f"{case.floor_tokens_per_second:,.0f}",
                "Of floor": f"{case.tokens_per_second / case.floor_tokens_per_second:.1%}",
            }
            for case in report.prefill
        ]
        blocks.append(_table(rows))
    lines = []
    if report.reuse_layer_kernels is not None:
        lines.append(f"Kernels in a Reuse layer, decoding one token: {report.reuse_layer_kernels}\n")
    if report.cold_start_seconds is not None:
        lines.append(
            f"Start to first token: {report.cold_start_seconds:.1f} s with empty compiler caches, "
            f"{report.warm_start_seconds:.1f} s with warm ones\n"
        )
    blocks += ["".join(lines)] if lines else []
    return "\n".join([*blocks, "".join(f"{note}\n" for note in report.notes)])


def _table(rows: list[dict[str, str]]) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, justify="right") for heading in rows[0]), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row.values())
    text = io.StringIO()
    Console(file=text, width=120, color_system=None).print(table)
    return text.getvalue()
