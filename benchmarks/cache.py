"""Times the persistent cache through `Engine`, on random token ids.

    python benchmarks/cache.py [--model synthetic:released,experts=64] [--part resume agents full] [--json]

resume  Stores contexts, then times their next turns in a new engine with the files out of the page cache. It also gives
        their size on disk, and the time of a decode step with and without a cache directory. Three engine starts.
agents  Interleaved conversations in a device pool too small for them, with a cache directory and without. Two starts.
full    The time of a decode step with an empty directory, then with a full one that evicts for each write. One start.

The defaults suit an H100. Warm-up runs under its own salt and is not timed. A part that fails leaves the others to run.
The engines share one process, so a new one finds kernels compiled and host memory pinned.
"""

import argparse
import collections
import contextlib
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from rorqual import Engine
from rorqual.api.origin import origin_of
from rorqual.api.results import Output
from rorqual.engine.graphs import bucket_sizes
from rorqual.stores.conversations import conversations
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.files import NAME_BYTES
from rorqual.stores.index import Index, Row, disk_bytes

GREEDY = {"temperature": 0, "ignore_eos": True}
WARM = "warm-up"
TIERS = "device", "ram", "disk"
CHAIN_PAGES = 64
"""Of each conversation in a full directory."""


class Trial:
    """One part's options, random numbers and scratch directory."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.store = options, scratch, scratch / "store"
        self.random = np.random.default_rng(0)
        # This hashes a checkpoint now. An engine would do it in the background, and miss until then.
        self.origin = origin_of(options.model, device=options.device)
        self.setting: dict = {"start_seconds": []}

    @contextlib.contextmanager
    def engine(self, **settings: object) -> Iterator[Engine]:
        gc.collect()  # The last engine's weights must be gone before the next one plans its memory.
        start = time.perf_counter()
        with Engine(self.options.model, device=self.options.device, **settings) as engine:
            self.setting["start_seconds"].append(time.perf_counter() - start)
            self.setting |= {name: getattr(engine.info, name) for name in ("model", "synthetic", "device", "kernels")}
            yield engine

    def ids(self, engine: Engine, count: int) -> list[int]:
        config = engine.info.config
        ids = self.random.integers(config.vocab_size, size=count)
        return np.where(ids == config.image_token_id, 0, ids).tolist()

    def decode(self, engine: Engine) -> dict:
        """Every repeat has new prompts, whose pages and points are written while the batch decodes."""
        options = self.options

        def run(steps: int, salt: str | None) -> list[Output]:
            prompts = [self.ids(engine, options.prompt_tokens) for _ in range(options.batch)]
            return engine.generate_many(prompts, max_tokens=steps + 1, cache_salt=salt, **GREEDY)

        warm_graphs(self, engine, options.batch)
        run(min(options.steps, 8), WARM)
        repeats = [run(options.steps, None) for _ in range(options.repeats)]
        # The last prompt's answer is the one that shares no step with a prefill.
        steps_ms = [1000 * min(out.decode_seconds for out in outputs) / options.steps for outputs in repeats]
        step_ms = statistics.median(steps_ms)
        return {"step_ms": step_ms, "repeats_ms": steps_ms, "tokens_per_second": 1000 * options.batch / step_ms}


def warm_graphs(trial: Trial, engine: Engine, largest: int) -> None:
    for size in bucket_sizes(largest) if engine.info.device.startswith("cuda") else ():
        engine.generate_many([trial.ids(engine, 4) for _ in range(size)], max_tokens=8, cache_salt=WARM, **GREEDY)


def first_token(engine: Engine, prompt: list[int], salt: str | None = None) -> dict:
    """`seconds` is the whole call. The engine's own clock starts only once the ids have been checked and named."""
    start = time.perf_counter()
    out = engine.generate(prompt, max_tokens=1, cache_salt=salt, **GREEDY)
    return {
        "seconds": time.perf_counter() - start,
        "engine_seconds": out.first_token_seconds,
        "prompt_tokens": out.prompt_tokens,
        "cached_by_tier": out.cached_by_tier,
        "exact": out.exact_resume,
    }


def drop_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def allocated_bytes(directory: Path) -> int:
    return 512 * sum(path.stat().st_blocks for path in (directory, *directory.rglob("*")))


def size_on_disk(trial: Trial, tokens: int) -> dict:
    """Of a stored context, copied to a directory of its own so that the whole index counts and nothing else does."""
    with (
        tempfile.TemporaryDirectory(dir=trial.scratch) as path,
        CacheDirectory(trial.store) as source,
        CacheDirectory(path) as alone,
    ):
        conversation = next(each for each in conversations(source) if each.tokens == tokens)
        sizes = []
        for rows in conversation.pages, conversation.points:
            for start in range(0, len(rows), CHAIN_PAGES):
                read = [source.files.read(row.name) for row in rows[start : start + CHAIN_PAGES]]
                alone.put(conversation.origin, [(record.entry, data) for record, data in read], time.time_ns())
            sizes.append(allocated_bytes(Path(path)))
    return {
        "bytes_per_token": sizes[0] / tokens,
        "complete": conversation.complete,
        "points": len(conversation.points),
        "points_bytes": sizes[1] - sizes[0],
    }


def resume(trial: Trial) -> Iterator[dict]:
    options, new = trial.options, trial.options.new_tokens
    longest = max(max(options.context) + new, options.prompt_tokens + options.steps) + 2
    limits = {"max_model_len": longest, "max_num_seqs": options.batch}
    with trial.engine(cache_dir=trial.store, **limits) as engine:
        # Shorter than any context, which `size_on_disk` finds by its length.
        warm = trial.ids(engine, min(min(options.context) - 1, 2 * engine.info.max_num_batched_tokens + new))
        first_token(engine, warm, WARM)
        contexts, cold = {tokens: trial.ids(engine, tokens) for tokens in options.context}, {}
        for tokens, context in contexts.items():
            cold[tokens] = first_token(engine, context[:-new])
            first_token(engine, context)  # A short turn at this length compiles what the timed one will need.
    sizes = {tokens: size_on_disk(trial, tokens) for tokens in contexts}
    with trial.engine(cache_dir=trial.store, **limits) as engine:
        first_token(engine, warm + trial.ids(engine, new), WARM)
        for tokens, context in contexts.items():
            drop_from_page_cache(trial.store)
            resumed = first_token(engine, context + trial.ids(engine, new))
            yield {"context_tokens": tokens, "cold": cold[tokens], "resumed": resumed, "disk": sizes[tokens]}
        stored = trial.decode(engine)
    with trial.engine(**limits) as engine:
        plain = trial.decode(engine)
    yield {"decode_with_store": stored, "decode_without": plain, "slowdown": stored["step_ms"] / plain["step_ms"] - 1}


def converse(trial: Trial, engine: Engine, count: int, turns: int, salt: str | None) -> tuple[list[Output], float]:
    """Every conversation opens, and then idle ones go on in random order, `--batch` at a time."""
    options, system = trial.options, trial.ids(engine, trial.options.system_tokens)
    # Ids don't say where a system text ends, so this leaves a resume point there, as `chat` would. Unlike that one, it
    # lasts only in RAM, which needs room for over two points a running request or later openings are approximate.
    first_token(engine, system, salt)
    messages = [[trial.ids(engine, options.turn_tokens) for _ in range(turns)] for _ in range(count)]
    unopened, idle, running, outputs = [(system, each) for each in messages], [], {}, []
    sampling = {"max_tokens": options.answer_tokens, "cache_salt": salt, **GREEDY}
    start = time.perf_counter()
    with ThreadPoolExecutor(options.batch) as clients:
        while unopened or idle or running:
            while (unopened or idle) and len(running) < options.batch:
                history, (message, *later) = unopened.pop() if unopened else idle.pop(trial.random.integers(len(idle)))
                prompt = history + message
                running[clients.submit(engine.generate, prompt, **sampling)] = prompt, later
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                prompt, later = running.pop(future)
                outputs.append(out := future.result())
                if later:
                    idle.append((prompt + out.token_ids, later))
    return outputs, time.perf_counter() - start


def agents(trial: Trial) -> Iterator[dict]:
    options = trial.options
    own_tokens = options.turns * (options.turn_tokens + options.answer_tokens)
    # A pool is never larger than its slots can fill, so these limits are what keeps it small.
    limits = {"max_model_len": options.system_tokens + own_tokens, "max_num_seqs": options.batch}
    for directory in trial.store, None:
        trial.random = np.random.default_rng(0)
        with trial.engine(cache_dir=directory, cache_ram=options.cache_ram, **limits) as engine:
            warm_graphs(trial, engine, options.batch)
            converse(trial, engine, options.batch, min(2, options.turns), WARM)
            outputs, seconds = converse(trial, engine, options.conversations, options.turns, None)
        prompt_tokens = sum(out.prompt_tokens for out in outputs)
        cached = sum((collections.Counter(out.cached_by_tier) for out in outputs), collections.Counter())
        hits = [out.exact_resume for out in outputs if out.cached_tokens]
        openings = [out for out in outputs if out.prompt_tokens == options.system_tokens + options.turn_tokens]
        waits = [out.first_token_seconds for out in outputs]
        yield {
            "store": directory is not None,
            "requests": len(outputs),
            "pool_tokens": engine.info.cache_tokens,
            "distinct_tokens": options.system_tokens + options.conversations * own_tokens,
            "share_of_prompt_tokens": {tier: cached[tier] / prompt_tokens for tier in TIERS}
            | {"computed": 1 - cached.total() / prompt_tokens},
            "exact_share_of_hits": statistics.fmean(hits) if hits else None,
            "exact_share_of_openings": statistics.fmean(out.exact_resume for out in openings),
            "first_token_seconds": {f"p{rank}": float(np.percentile(waits, rank)) for rank in (50, 90, 99)},
            "requests_per_second": len(outputs) / seconds,
            "answer_tokens_per_second": sum(len(out.token_ids) for out in outputs) / seconds,
        }


def fill(trial: Trial, entry_bytes: int) -> set[bytes]:
    """Add old pages up to the budget. Each counts as a real one and is evicted as one, but its file is empty."""
    names, rows = [trial.random.bytes(NAME_BYTES) for _ in range(trial.options.entries)], []
    with CacheDirectory(trial.store) as directory:
        with directory.files.locked():
            for shard in directory.files.shards:
                shard.mkdir(0o700, exist_ok=True)
            for number, name in enumerate(names):
                chain, depth = divmod(number, CHAIN_PAGES)
                rows.append(Row(name, names[number - 1] if depth else None, depth, entry_bytes, 1 + chain, None, None))
                os.close(os.open(directory.files.path(name), os.O_CREAT | os.O_WRONLY, 0o600))
            directory.catalog.change(lambda index: index.add(rows))
        directory.shrink(len(names) * entry_bytes)
        return directory.catalog.query(Index.names)


def full(trial: Trial) -> Iterator[dict]:
    options, entry_bytes = trial.options, disk_bytes(trial.origin.page_bytes)
    limits = {"max_model_len": options.prompt_tokens + options.steps + 2, "max_num_seqs": options.batch}
    with trial.engine(cache_dir=trial.store, cache_disk=options.entries * entry_bytes, **limits) as engine:
        empty = trial.decode(engine)
        before = fill(trial, entry_bytes)
        evicting = trial.decode(engine)
    start = time.perf_counter()
    with CacheDirectory(trial.store) as directory:
        open_seconds, after = time.perf_counter() - start, directory.catalog.query(Index.names)
    yield {
        "entries": len(before),
        "evicted": len(before - after),
        "open_seconds": open_seconds,
        "decode_empty": empty,
        "decode_full": evicting,
        "slowdown": evicting["step_ms"] / empty["step_ms"] - 1,
    }


PARTS = {"resume": resume, "agents": agents, "full": full}
SIZES = {
    "new-tokens": (200, "resume: ids added to a stored context"),
    "batch": (32, "requests that run at once"),
    "prompt-tokens": (384, "resume, full: each prompt of a timed decode"),
    "steps": (256, "resume, full: timed decode steps"),
    "repeats": (3, "resume, full: timed decodes"),
    "conversations": (200, "agents: how many"),
    "turns": (4, "agents: of each conversation"),
    "system-tokens": (2048, "agents: the prefix that all share"),
    "turn-tokens": (512, "agents: new ids in each turn"),
    "answer-tokens": (32, "agents: generated in each turn"),
    "entries": (100_000, "full: pages in the directory"),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="default: the bundled model")
    parser.add_argument("--device")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--context", nargs="+", type=positive, default=[131_072, 1_000_000], help="resume: stored ids")
    for name, (default, meaning) in SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default:,})")
    parser.add_argument("--cache-ram", default="512MiB", help="agents: the RAM tier's budget (default: 512MiB)")
    parser.add_argument("--scratch", type=Path, help="a directory on the disk to measure (default: the temporary one)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each result")
    options = parser.parse_args(arguments)
    if min(options.context) <= options.new_tokens:
        parser.error("Each --context must be longer than --new-tokens.")
    return options


def words(value: object) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{name} {words(each)}" for name, each in value.items()) + ")"
    if isinstance(value, list):
        return " ".join(map(words, value))
    return f"{value:,.3f}" if isinstance(value, float) else str(value)


def main(arguments: list[str] | None = None) -> int:
    options, failed = parse(arguments), False

    def report(part: str, result: dict) -> None:
        lines = [part, *(f"  {name}: {words(value)}" for name, value in result.items())]
        print(json.dumps({"part": part, **result}) if options.json else "\n".join(lines), flush=True)

    for part in options.part:
        try:
            with tempfile.TemporaryDirectory(prefix="rorqual-benchmark-", dir=options.scratch) as scratch:
                trial = Trial(options, Path(scratch))
                for result in PARTS[part](trial):
                    report(part, result | {"setting": trial.setting})
        except Exception as error:
            traceback.print_exc()
            report(part, {"error": f"{type(error).__name__}: {str(error)[:300]}"})
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
