"""`python -m recipes.teacher --model ID_OR_DIR --topics FILE --out DIR --seconds 110`."""

import argparse
import itertools
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from recipes.teacher import plain, workers
from recipes.teacher.decoding import Slots, disagreement
from recipes.teacher.llama import Llama
from recipes.teacher.prompts import Prompts
from recipes.teacher.scripts import CAPACITY, END, START
from recipes.teacher.shards import Shards

STEPS_A_VISIT = 4
MAX_SLOTS = 4096
SPARE_GPU_BYTES = 26 << 30
CHECK_TEXT = (
    f"{START}user\nWhat is a whale?{END}\n{START}assistant\nA whale is a large mammal that lives in the sea. It"
    " breathes air through a hole on top of its head, feeds its young on milk, and keeps warm under a layer of fat."
    " Some whales hunt fish and squid, while others strain tiny animals from the water."
)


def load(folder: Path) -> tuple[Llama, int]:
    """The model on the best device there is, and the number of slots that suits it."""
    if not torch.cuda.is_available():
        return Llama(folder, plain, torch.device("cpu"), torch.float32, CAPACITY), 48
    from recipes.teacher import fused

    model = Llama(folder, fused, torch.device("cuda"), torch.bfloat16, CAPACITY)
    free, total = torch.cuda.mem_get_info()
    room = min(total - min(SPARE_GPU_BYTES, total // 3), free * 0.85)
    slot_bytes = sum(layer.nbytes for layer in model.new_cache(1))
    return model, max(128, min(MAX_SLOTS, int(room / slot_bytes) // 128 * 128))


def check(model: Llama, folder: Path) -> None:
    reference = Llama(folder, plain, model.embedding.device, torch.float32, CAPACITY)
    divergence, draws = disagreement(model, reference, workers.load_tokenizer(folder).encode(CHECK_TEXT).ids)
    print(f"check: KL from the plain path {divergence:.5f} nats; {draws:.2%} of draws differ", flush=True)
    # Rounding to bf16 costs a few thousandths of a nat; a wrong position or head costs tenths at least.
    if not (divergence < 0.02 and draws < 0.02):
        sys.exit("the fast path disagrees with the plain one")


def generate(slots: Slots, shards: Shards, pool: Executor, folder: Path, args: argparse.Namespace) -> None:
    """The device waits only between `collect` and `advance`; all else here overlaps its steps."""
    count, seeds = len(slots.busy), (f"{args.seed}/{batch}" for batch in itertools.count())
    orders = (pool.submit(workers.write_scripts, folder, args.topics, seed, count // 4 + 1) for seed in seeds)
    ordered, readings = deque(itertools.islice(orders, 10)), deque()
    waiting, left, finished = ordered.popleft().result(), args.conversations, 0
    began = reported = time.monotonic()

    def report() -> None:
        (tokens, sampled), seconds = slots.tokens_done.tolist(), time.monotonic() - began
        kept = ", ".join(f"{n:,} {kind} ({shards.text_bytes[kind] / 1e6:.1f} MB)" for kind, n in shards.records.items())
        rates = f"{tokens / seconds:,.0f} tokens/s, {sampled / seconds:,.0f} sampled"
        print(f"{seconds:.0f} s: {rates}; of {finished:,} scripts kept {kept or 'none'}", flush=True)

    try:
        while (left or slots.busy.any()) and time.monotonic() - began < args.seconds and not shards.full:
            rows = slots.collect()
            if time.monotonic() - reported > 5:
                report()
                reported = time.monotonic()
            wanted = min(left, int((~slots.busy).sum()))
            while len(waiting) < wanted:
                waiting = np.concatenate([waiting, ordered.popleft().result()])
                ordered.append(next(orders))
            slots.start(waiting[:wanted])
            slots.advance(STEPS_A_VISIT)
            waiting, left, finished = waiting[wanted:], left - wanted, finished + len(rows)
            if len(rows):
                readings.append(pool.submit(workers.read_records, folder, rows))
            while readings and readings[0].done():
                shards.add(readings.popleft().result())
        for reading in readings:
            shards.add(reading.result())
        report()
    finally:
        shards.close()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.teacher", description="Write a corpus with a teacher.")
    parser.add_argument("--model", required=True, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--topics", type=Path, required=True, help="as written by recipes.teacher.topics")
    parser.add_argument("--out", type=Path, required=True)
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--seconds", type=float, default=math.inf, help="time to generate for, after start-up")
    amount.add_argument("--conversations", type=int, default=sys.maxsize, help="scripts to run, prose included")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", action="store_true", help="first compare the fast path with the plain one")
    args = parser.parse_args(argv)
    if args.seconds <= 0 or args.conversations <= 0:
        parser.error("--seconds and --conversations must be positive")

    try:
        Prompts(args.topics)
        shards, folder = Shards(args.out), Path(args.model)
        if not folder.is_dir():
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "model.safetensors"]))
        model, count = load(folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    torch.manual_seed(args.seed)
    if args.check:
        check(model, folder)
    slots = Slots(model, workers.load_tokenizer(folder), min(count, args.conversations))
    print(f"{len(slots.busy)} slots on {slots.device}", flush=True)
    processes = min(8, max(1, (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), workers.prepare) as pool:
        generate(slots, shards, pool, folder, args)
    if shards.full:
        print("stopped because the files are full")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is buffered is still written.
    main()
