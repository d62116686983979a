"""Pays at the start for what a first request on a GPU would: loading kernels, capturing a graph, and pinning memory.

A made-up conversation runs under a scheduler and a RAM tier of its own, so nothing of it can be found or counted.
"""

import gc

import numpy as np
import torch

from rorqual.cache.hits import Want
from rorqual.cache.names import Names
from rorqual.cache.paged import STAGED_BYTES, STAGES
from rorqual.cache.step import Run, Step, replay_start
from rorqual.cache.transfers import upload
from rorqual.engine.reuse import Reuse
from rorqual.engine.runner import Runner
from rorqual.engine.scheduler import Scheduler
from rorqual.engine.sequence import Request, Sequence
from rorqual.kernels.cuda.launch import rehearsal
from rorqual.kernels.pauses import splitting
from rorqual.kernels.rings import Tokens

TURN_TOKENS = 16, 64, 256
"""A product has a kernel for each size of step. Longer prompts take long enough to hide the loading of theirs."""
_REHEARSED_TOKENS = *TURN_TOKENS, 32, 128, 384, 512, 1024, 2048, 4096
_RAM_BYTES = 1 << 30


def warm_up(runner: Runner) -> None:
    """On the engine's thread, which has scratch memory of its own, before any request. Only tuned kernels need it."""
    if runner.graphs is None:
        return
    if runner.device.type == "cuda" and runner.can_step_alone:
        compile_ahead(runner)
    _converse(runner)
    if runner.offload is not None:
        runner.offload.forget()
    gc.collect()  # Or the first long prompt might set off a collection of all that the start has made.


def compile_ahead(runner: Runner) -> None:
    """The kernels of the usual steps, which would otherwise be compiled one by one as they are met."""
    layout, model = runner.layout, runner.model
    longest = min(layout.step_tokens, layout.context_tokens)
    if runner.offload is not None:  # A long step needs memory that the experts must first give up.
        longest = min(longest, TURN_TOKENS[-1])
    lengths = {min(length, longest) for length in (2, 1 + layout.drafts, *_REHEARSED_TOKENS, longest)}
    with rehearsal(runner.device), splitting(lambda _: None), torch.no_grad():
        runner.decode(upload([[-1], *[[0]] * (len(Tokens._fields) - 1)], runner.device))
        for length in lengths:
            run = Run(0, 0, length, replay_start(layout.config, length, exact=False))
            model.run(upload([0] * length, runner.device), Step.of(runner.cache, [run]))


def _converse(runner: Runner) -> None:
    layout = runner.layout
    scheduler = Scheduler(layout, 0, 0)
    reuse = Reuse(runner.cache, scheduler.pages, _RAM_BYTES, None)
    scheduler.find = reuse.find
    # Decoding comes first, without drafts and with.
    turns = [(TURN_TOKENS[0], 2 + drafts) for drafts in sorted({0, layout.drafts})]
    turns += [(sum(TURN_TOKENS[: turn + 1]) - turn, 1) for turn in range(len(TURN_TOKENS))]  # Each reruns one token.
    for prompt_tokens, max_tokens in turns:
        if prompt_tokens + max_tokens <= layout.context_tokens:
            prompt = np.zeros(prompt_tokens, np.int32)
            decoder_from = replay_start(layout.config, prompt_tokens, exact=False)
            want = Want(Names(prompt, {}, str(max_tokens), layout.page_tokens, "replay"), decoder_from, True)
            scheduler.add(sequence := Sequence(Request(prompt, max_tokens, decoder_from=decoder_from, want=want)))
            while (batch := scheduler.schedule()).runs:
                runner.launch(batch, reuse).wait()
                reuse.publish(reuse.ripe())
            scheduler.remove(sequence)
    pages = min(layout.pages, STAGES * STAGED_BYTES // max(1, layout.page_bytes))
    runner.cache.load_pages(range(pages), [bytes(layout.page_bytes)] * pages)
