"""Times the trainer's optimizer step, on random tokens and from random initial weights.

    python benchmarks/training.py [--preset NAME ...] [--peer] [--profile FILE] [--json]

Without --preset it runs `small`, `large`, and one step of `large` on a single document of 65,536 tokens.
The time includes making the batches, both passes and the optimizer. The documents are drawn and packed beforehand.
Each case runs in a child process, so one that fails or hangs leaves the others alone.
"""

import argparse
import collections
import dataclasses
import faulthandler
import json
import math
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import torch
import training_peer
from training_cases import Case, peak_memory, start_afresh, synchronise

from rorqual.bench.limits import measure_limits
from rorqual.errors import RorqualError, TrainingError
from rorqual.train.initialise import new_model, training_numerics
from rorqual.train.plan import page_tokens
from rorqual.train.recipe_files import load_recipe
from rorqual.train.stepper import Stepper, new_masters
from rorqual.weights.numerics import choose_device

DEFAULT_CASES = (
    {"preset": "small"},
    {"preset": "large"},
    {"preset": "large", "stage": "extend", "batches": 1, "steps": 1},
)
TIMED_TOKENS, MOST_STEPS = 1 << 19, 16
PROFILE_LINES = 45


def make_case(preset, stage="pretrain", length=None, tokens=None, batches=None, steps=None, document_tokens=None):
    recipe = load_recipe(preset)
    stages = {each.name: each for each in recipe.stages if each.kind == "language"}
    if recipe.model is None:
        raise TrainingError(f"{preset} has no [model]. Use a preset such as small.")
    if stage not in stages:
        raise TrainingError(f"{preset} has no language stage {stage}. Give --stage one of {', '.join(stages)}.")
    own, page, limit = stages[stage], page_tokens(recipe.model), recipe.model.max_position_embeddings
    length = length or own.length
    if length % page or not 2 <= length <= limit:
        raise TrainingError(f"--length is {length}, but it must be a multiple of {page}, from 2 to {limit}.")
    if tokens and tokens % length:
        raise TrainingError(f"--tokens is {tokens}, but it must be a multiple of the length, {length}.")
    if document_tokens and not 2 <= document_tokens <= length:
        raise TrainingError(f"--document-tokens is {document_tokens}, but it must be from 2 to the length, {length}.")
    timed = dataclasses.replace(
        own,
        length=length,
        sequences=max(1, (tokens or own.length * own.sequences) // length),
        batches=batches or own.batches,
        # As the trainer does when its data has no images.
        rates={part: rate for part, rate in own.rates.items() if part not in ("vision", "aligner")},
    )
    steps = steps or min(max(1, TIMED_TOKENS // (length * timed.sequences * timed.batches)), MOST_STEPS)
    return Case(preset, recipe, timed, steps, document_tokens)


def measure_machine(device_name: str | None) -> dict:
    device = choose_device(device_name)
    limits = measure_limits(device)
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "peak_flops": limits.product_flops,
        "peak_dtype": limits.product_dtype,
    }


def measure(case: Case, device: torch.device, profile: Path | None = None) -> dict:
    start_afresh(device)
    began, numerics, random = time.perf_counter(), training_numerics(device), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        model = new_model(case.config, case.write_tokenizer(Path(directory)), numerics, device, case.recipe.seed)
    stepper = Stepper(model, new_masters(model, case.recipe.optimizer), case.stage)
    size = case.stage.sequences * case.stage.batches
    rows = case.rows(size * case.steps, random)

    # The first step is eager and the second captures the graphs. One batch is enough for both: the number of batches
    # enters a graph only as a factor on the auxiliary losses.
    one_batch = stepper.batches(rows[:size], random)[:1]
    for _ in range(2):
        stepper.step(one_batch, case.rate)
    synchronise(device)

    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        made = thread.map(lambda first: stepper.batches(rows[first : first + size], random), range(0, len(rows), size))
        measures = [stepper.step(batches, case.rate) for batches in made]
    synchronise(device)
    seconds = time.perf_counter() - start

    lengths = [len(document) for row in rows for document in row]
    result = {
        "tokens_per_second": sum(lengths) / seconds,
        "step_seconds": seconds / case.steps,
        "steps": case.steps,
        "tokens": sum(lengths),
        "start_seconds": start - began,
        "loss": float(measures[-1]["loss"]),
        "skipped_steps": int(sum(each["skipped"] for each in measures)),
        "backends": f"{type(numerics.ops).__name__}, {str(numerics.dtype).removeprefix('torch.')}",
        "flops": case.flops(lengths),
    } | peak_memory(device)
    if profile is not None:
        print(f"Profiling, after {result['tokens_per_second']:,.0f} tokens/s.", file=sys.stderr, flush=True)
        parts = {
            "One batch and one update": lambda: stepper.step(one_batch, case.rate),
            "The update alone": lambda: stepper.masters.step(case.rate),
        }
        with profile.open("a", encoding="utf-8") as file:
            for title, call in parts.items():
                print(f"{case}. {title}.", *kernel_table(call, device), "", sep="\n", file=file, flush=True)
    return result


def kernel_table(call: Callable[[], object], device: torch.device) -> Iterator[str]:
    """Kernels on side streams overlap, so their sum can exceed the step's time. A CPU has operators instead."""
    on_gpu, activities = device.type == "cuda", torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CUDA if on_gpu else activities.CPU]) as profiler:
        call()
        synchronise(device)
    times, counts = collections.Counter(), collections.Counter()
    for event in profiler.events():
        if not on_gpu or event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            counts[event.name] += 1
    yield f"{'µs':>10}{'share':>7}{'count':>7}  kernel\n{times.total():10.0f}{1:7.1%}{counts.total():7}  all"
    for name, spent in times.most_common(PROFILE_LINES):
        short = name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
        yield f"{spent:10.0f}{spent / (times.total() or 1):7.1%}{counts[name]:7}  {short[:150]}"


class Child:
    """Calls functions in another process, which is replaced after a failure."""

    def __init__(self, seconds: int) -> None:
        self._seconds, self._pool = seconds, None

    def call(self, function: Callable[..., dict], *arguments) -> dict:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            result = self._pool.submit(_guarded, self._seconds, function, *arguments).result()
        except BrokenProcessPool:
            result = {"error": f"its process crashed, or passed the limit of {self._seconds} s"}
        if "error" in result:
            self.close()
        return result

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _guarded(seconds: int, function: Callable[..., dict], *arguments) -> dict:
    faulthandler.dump_traceback_later(seconds, exit=True)
    sys.stdout = sys.stderr  # A library's chatter would spoil the JSON.
    try:
        return function(*arguments)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {str(error)[:300]}"}
    finally:
        faulthandler.cancel_dump_traceback_later()


def describe(result: dict, case: Case) -> Iterator[str]:
    yield f"\n{result['trainer']}, {case}"
    if "tokens_per_second" not in result:
        yield f"  failed: {result['error']}" if "error" in result else "  does not fit"
    else:
        flops, config = result["flops"], case.config
        memory = [f"{result[key] / 2**30:.1f} GiB {key[:-6]}" for key in result if key.endswith("_bytes")]
        speed = f"{result['tokens_per_second']:,.0f} tokens/s", f"{result['share_of_peak']:.1%} of peak"
        yield "  " + ", ".join([*speed, *memory])
        yield (
            f"  {result['steps']} x {result['step_seconds']:.3f} s after {result['start_seconds']:.0f} s to start, "
            f"loss {result['loss']:.2f}; {result['backends']}"
        )
        yield (
            f"  {flops['total'] / 1e6:,.1f} MFLOP a token = 6 x {flops['active_matrix_parameters']:,} parameters"
            f" + 12 x {config.num_attention_heads} x {config.head_dim} x {flops['attended_entries']:,.0f} entries"
            f" + 2 x {config.index_n_heads} x {config.index_head_dim} x {flops['scored_keys']:,.0f} index keys"
        )
        if result.get("skipped_steps") or not math.isfinite(result["loss"]):
            yield "  The loss or a gradient was not finite, so this is not the speed of training."
    yield from (f"  {note}" for note in result.get("notes", ()))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", nargs="+", help="presets or recipe files")
    parser.add_argument("--stage", help="a language stage (default: pretrain)")
    parser.add_argument("--length", type=positive, help="tokens in a row")
    parser.add_argument("--tokens", type=positive, help="tokens in a batch")
    parser.add_argument("--batches", type=positive, help="batches in a step")
    parser.add_argument("--steps", type=positive, help="timed steps")
    parser.add_argument("--document-tokens", type=positive, help="the mean length of documents (default: a whole row)")
    parser.add_argument("--peer", nargs="?", const="too", choices=("too", "only"), help="time NeMo AutoModel")
    parser.add_argument("--profile", type=Path, help="write the time of each kernel to this file")
    parser.add_argument("--seconds", type=positive, default=300, help="the time limit of a case (default: 300)")
    parser.add_argument("--device")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    options = parser.parse_args(arguments)
    if options.peer and options.document_tokens:
        parser.error("The peer is timed on whole rows only. Leave out --document-tokens or --peer.")
    names = "stage", "length", "tokens", "batches", "steps", "document_tokens"
    given = {name: value for name in names if (value := getattr(options, name))}
    chosen = [{"preset": preset} for preset in options.preset] if options.preset else DEFAULT_CASES
    try:
        cases = [make_case(**each | given) for each in chosen]
        if options.profile:
            options.profile.write_text("")
    except (RorqualError, OSError) as error:
        parser.error(str(error))
    return options, cases


def main(arguments: list[str] | None = None) -> int:
    options, cases = parse(arguments)
    child, failed = Child(options.seconds), False
    machine = child.call(measure_machine, options.device)
    if "error" in machine:
        sys.exit(machine["error"])
    device, peak = torch.device(machine["device"]), machine["peak_flops"]
    # With --json the words go to stderr.
    words = sys.stderr if options.json else sys.stdout
    print(f"{machine['name']}, torch {machine['torch']}, random weights and tokens", file=words)
    print(f"Measured peak: {peak / 1e12:,.2f} TFLOP/s in {machine['peak_dtype']}", file=words, flush=True)

    def report(trainer: str, case: Case, result: dict) -> None:
        nonlocal failed
        failed |= "error" in result
        result = {"trainer": trainer, "case": str(case), **result, "machine": machine}
        if "tokens_per_second" in result:
            result["share_of_peak"] = result["tokens_per_second"] * result["flops"]["total"] / peak
        print(*describe(result, case), sep="\n", file=words, flush=True)
        if options.json:
            print(json.dumps(result), flush=True)

    for case in cases if options.peer != "only" else ():
        report("rorqual", case, child.call(measure, case, device, options.profile))
        child.close()  # So that each case's peak memory is its own.
    for case in cases if options.peer else ():  # These share a process, since the peer is slow to import.
        report("NeMo AutoModel", case, child.call(training_peer.measure, case, device))
    child.close()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
