"""Streams, threads, cancellation, failures and closing."""

import asyncio
import copy
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rorqual
from engines import CHECKPOINT, IMAGE_MESSAGES, PROMPT, TEXT, assert_idle, golden_model, make_engine, record_steps

ENDLESS = {"ignore_eos": True}
FIRST_THREE = {"max_tokens": 3, "temperature": 0}


@pytest.fixture
def engine():
    """With one slot, a request that is not cancelled holds up the next one for a thousand steps."""
    with make_engine(slots=1, pages=32, context=1024) as engine:
        yield engine


def assert_cancelled(engine, steps):
    assert_idle(engine)
    assert len(steps) < 100


def test_pieces_add_up_to_the_output(engine):
    stream = engine.stream(TEXT["messages"], max_tokens=4, temperature=0, stop=" France!")
    *pieces, last = stream
    assert [piece.text for piece in (*pieces, last)] == ["The", " capital", " of", "", " France"]
    assert [piece.token_ids for piece in pieces] == [[token] for token in last.output.token_ids]
    assert all(piece.output is None for piece in pieces)
    assert (last.output.text, last.output.finish_reason) == ("The capital of France", "length")
    assert list(stream) == []


def test_prefill_progress_and_steps_can_be_watched():
    with make_engine(chunk=25) as engine:
        made, seen = threading.Event(), []
        engine._observe_steps(lambda step: made.wait() and seen.append((step.prefill_tokens, stream._prefill_progress)))
        stream = engine.stream(PROMPT, max_tokens=2)
        made.set()
        list(stream)
    assert seen == [(25, (25, 59)), (25, (50, 59)), (9, (59, 59)), (0, (59, 59))]


def test_closing_or_dropping_a_stream_cancels_it(engine):
    steps = record_steps(engine)
    running, waiting = engine.stream([5], **ENDLESS), engine.stream([5], **ENDLESS)
    next(running)
    del waiting
    running.close()
    assert list(running) == []
    for _ in engine.stream([5], **ENDLESS):
        break
    assert_cancelled(engine, steps)


def test_an_interrupt_cancels_a_blocking_call(engine):
    steps = []

    def interrupt_once(step):
        steps.append(step)
        if len(steps) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    engine._observe_steps(interrupt_once)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate_many([[5], [6]], **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_cancelled(engine, steps)


def test_threads_share_batches():
    with make_engine(slots=3) as engine, ThreadPoolExecutor(5) as pool:
        steps = record_steps(engine)
        outputs = list(pool.map(lambda n: engine.generate(TEXT["input_ids"][:n], **FIRST_THREE), range(59, 64)))
    assert [output.token_ids for output in outputs] == [TEXT["input_ids"][n : n + 3] for n in range(59, 64)]
    assert max(step.decode_rows for step in steps) > 1


def test_coroutines_stream_without_threads_and_cancel_with_their_task(engine):
    async def read(**options):
        return [piece.text async for piece in engine.astream(PROMPT, **options)]

    async def main():
        threads = threading.active_count()
        endless = asyncio.create_task(read(**ENDLESS))
        others = asyncio.gather(read(**FIRST_THREE), read(**FIRST_THREE))
        await asyncio.sleep(0.05)
        assert threading.active_count() <= threads
        endless.cancel()
        assert await others == [["The", " capital", " of", ""]] * 2

    steps = record_steps(engine)
    asyncio.run(main())
    assert_cancelled(engine, steps)


def test_a_stream_outlives_its_event_loop(engine):
    stream = engine.astream(PROMPT, **FIRST_THREE)

    async def first():
        return await anext(stream)

    async def rest():
        return [piece.text async for piece in stream]

    assert asyncio.run(first()).text == "The"
    assert_idle(engine)
    assert asyncio.run(rest()) == [" capital", " of", ""]


def test_a_sequence_with_nan_logits_fails_alone():
    model, poisoned = copy.copy(golden_model()), 7
    assert poisoned not in TEXT["input_ids"]
    model.embed_tokens = lambda ids: golden_model().embed_tokens(ids).masked_fill(ids[:, None] == poisoned, math.nan)
    with make_engine(model) as engine:
        steps = record_steps(engine)
        good = engine.stream(PROMPT, max_tokens=8, temperature=0)
        for options in {}, {"prompt_logprobs": True}:
            with pytest.raises(rorqual.ModelError, match="not finite"):
                engine.generate([5, poisoned, 6], **options)
        assert list(good)[-1].output.token_ids == TEXT["greedy_ids"][:8]
        assert max(step.decode_rows for step in steps) == 2
        # These take over the slot and the page that were filled with NaN.
        assert [out.text for out in engine.generate_many([PROMPT] * 2, **FIRST_THREE)] == ["The capital of"] * 2


@pytest.mark.parametrize(
    ("cause", "kind"), [(ZeroDivisionError("broken"), RuntimeError), (torch.OutOfMemoryError(), rorqual.CapacityError)]
)
def test_a_step_that_raises_fails_its_requests_and_the_next_succeeds(cause, kind):
    model, calls = copy.copy(golden_model()), []

    def logits(hidden):
        calls.append(None)
        if len(calls) == 2:
            raise cause
        return golden_model().logits(hidden)

    model.logits = logits
    with make_engine(model, slots=1) as engine:
        failing, waiting = engine.stream(PROMPT, temperature=0), engine.stream(PROMPT, **FIRST_THREE)
        assert next(failing).text == "The"
        with pytest.raises(kind) as raised:
            next(failing)
        assert raised.value.__cause__ is cause
        assert list(waiting)[-1].output.text == "The capital of"
        assert_idle(engine)


@pytest.mark.parametrize(
    ("cause", "kind"), [(ZeroDivisionError, RuntimeError), (torch.OutOfMemoryError, rorqual.CapacityError)]
)
def test_an_image_that_fails_to_encode_ends_its_own_request_alone(cause, kind):
    def embed_image(image):
        raise cause

    model = copy.copy(golden_model())
    model.embed_image = embed_image
    with make_engine(model) as engine:
        cache, steps = weakref.ref(engine._loop.runner.cache), record_steps(engine)
        bad, good = (engine._prepare(prompt, engine._options(FIRST_THREE)) for prompt in (IMAGE_MESSAGES, PROMPT))
        engine._submit([bad, good])
        assert good.output().text == "The capital of"
        assert steps[0].prefill_tokens == bad.sequence.prompt_tokens + len(PROMPT)
        with pytest.raises(kind) as raised:
            bad.output()
        assert isinstance(raised.value.__cause__, cause) and not bad.sequence.token_ids
        assert_idle(engine)
    assert cache() is None


def test_closing_ends_every_request_and_frees_the_cache(engine):
    cache = weakref.ref(engine._loop.runner.cache)
    streams = [engine.stream([5], **ENDLESS) for _ in range(2)]
    next(streams[0])
    engine.close()
    engine.close()
    assert cache() is None
    for stream in streams:
        with pytest.raises(rorqual.RequestError, match="closed before"):
            list(stream)
    with pytest.raises(rorqual.RequestError, match="is closed"):
        engine.generate([5])


def test_an_engine_that_is_dropped_lives_as_long_as_its_streams():
    engine = make_engine()
    thread, stream = engine._loop._thread, engine.stream(PROMPT, **FIRST_THREE)
    del engine
    gc.collect()
    assert list(stream)[-1].output.text == "The capital of"
    del stream
    assert not thread.is_alive()


def test_importing_is_light_and_a_busy_engine_lets_python_exit():
    script = (
        "import sys, rorqual\n"
        "assert 'torch' not in sys.modules\n"
        "assert all(hasattr(rorqual, name) for name in rorqual.__all__)\n"
        f"stream = rorqual.Engine({str(CHECKPOINT)!r}, device='cpu').stream([5], ignore_eos=True)\n"
        "next(stream)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=environment
    )
    assert (result.returncode, result.stderr) == (0, "")
