"""Wherever the experts and Engram's rows live, the answers are the golden ones."""

import contextlib
import gc
import math
import os
import random
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import rorqual
from engines import (
    CHECKPOINT,
    EXACT,
    IMAGE,
    IMAGE_MESSAGES,
    PROMPT,
    TEXT,
    TOLERANCE,
    assert_idle,
    make_engine,
    record_steps,
)
from replaying import ReplayedGraphs
from rorqual.loading import Loader
from rorqual.offload import experts, host, placement, rack
from rorqual.offload.experts import offload_of
from rorqual.offload.placement import ExpertPlaces, RowPlaces
from rorqual.offload.ranking import Seats
from rorqual.offload.rates import Rates
from rorqual.offload.reader import Pending
from rorqual.weights import numerics
from rorqual.weights.source import open_source
from stepping import load
from test_speculation import speculating

IDS, GREEDY = TEXT["input_ids"], {"temperature": 0, "logprobs": True}
CPU = torch.device("cpu")
COPY, COMPUTE, BOTH = Rates(0, 1, 0), Rates(math.inf, 1, 0), Rates(1, 0.7, 0.1)
PLACES = {
    "all in RAM": ({"shelf_slots": 1000}, COMPUTE),
    "all on disk": ({"shelf_slots": 0}, COMPUTE),
    "copied from RAM": ({"shelf_slots": 1000, "rack_slots": 20}, COPY),
    "copied from disk": ({"shelf_slots": 0, "rack_slots": 0}, COPY),
    "three tiers": ({"shelf_slots": 30, "rack_slots": 30, "lendable_slots": 20}, BOTH),
}


@pytest.fixture(autouse=True)
def small_steps_borrow(monkeypatch):
    """Steps beyond 32 tokens are long: they take slots from the rack, and the CPU has no part in them."""
    monkeypatch.setattr(placement, "SHORT_TOKENS", 32)
    monkeypatch.setattr(rack, "BLOCK_SLOTS", 4)


def offloaded(name="three tiers", kind=numerics.EXACT, device=CPU, path=CHECKPOINT, rows=True):
    slots, rates = PLACES[name]
    with contextlib.closing(open_source(path)) as source:
        places = {"experts": ExpertPlaces(256, 96, **slots), "rows": RowPlaces(256, 64 << 20) if rows else None}
        model = Loader(source, device, kind, **places).load()
    offload_of(model).rates = rates
    return model


def golden_logprobs(output):
    rows = EXACT["text.logits"][len(PROMPT) - 1 :].log_softmax(-1)
    return [rows[at, token].item() for at, token in enumerate(output.token_ids)]


def audit(offload):
    for seats in offload.seats, offload.shelf.seats:
        (slots,), (keys,) = np.nonzero(seats.key_in >= 0), np.nonzero(seats.slot_of >= 0)
        assert len(slots) == len(keys) and (seats.slot_of[seats.key_in[slots]] == slots).all()
        assert slots.max(initial=-1) < seats.open
    assert ((offload._address_of != 0) == (offload.seats.slot_of >= 0)).all()


@pytest.mark.parametrize("name", PLACES)
def test_the_golden_values_hold_for_every_placement(name):
    model = offloaded(name)
    with make_engine(model) as engine:
        text, image = engine.generate_many([PROMPT, IMAGE_MESSAGES], max_tokens=8, **GREEDY)
    assert (text.token_ids, image.token_ids) == (TEXT["greedy_ids"][:8], IMAGE["greedy_ids"][:8])
    assert text.logprobs == pytest.approx(golden_logprobs(text), abs=TOLERANCE)
    counts = offload_of(model).counts
    assert (counts.read > 0, counts.copied > 0) == ("RAM" not in name, "all" not in name)
    assert (counts.missed < counts.asked) == bool(PLACES[name][0].get("rack_slots"))
    audit(offload_of(model))


def test_drafts_a_resume_and_the_fp4_kernel_work_over_three_tiers():
    model = offloaded(kind=numerics.CPU)
    with speculating(model, prefill="replay", cache_ram=1 << 26) as engine:
        first = engine.generate(PROMPT, max_tokens=12, temperature=0)
        second = engine.generate(IDS[: len(PROMPT) + 14], max_tokens=8, temperature=0)
    assert first.token_ids + second.token_ids == TEXT["greedy_ids"][:12] + TEXT["greedy_ids"][14:22]
    assert first.accepted_tokens > 4 and second.exact_resume and second.cached_tokens == len(PROMPT) + 11
    counts = offload_of(model).counts
    assert counts.asked > counts.missed > counts.copied > 0 and counts.read and counts.seconds_each


@pytest.mark.parametrize("rates", [COPY, BOTH], ids=["copied", "shared with the CPU"])
@pytest.mark.slow
def test_the_tuned_kernels_replay_steps_that_pause_for_the_host(tuned_device, rates, monkeypatch):
    """An expert's terms have the same bits from any slot, so without the CPU the logprobs are the resident model's."""
    monkeypatch.setattr(host, "FEW_THREADS", 1)  # So the device waits for the CPU by itself.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    count = 4 if tuned_device.type == "cpu" else 30
    model, outputs = offloaded(kind=numerics.TUNED, device=tuned_device), []
    offload_of(model).rates = rates
    for each in (model, load(CHECKPOINT, numerics.TUNED, tuned_device))[: 1 + (rates is COPY)]:
        with (make_engine if rates is COPY else speculating)(each, prefill="replay") as engine:
            if tuned_device.type == "cpu":
                engine._loop.runner.graphs = ReplayedGraphs(CPU)
            outputs.append(engine.generate(PROMPT, max_tokens=count, **GREEDY))
            assert engine._loop.runner.graphs.replays
    assert outputs[0].token_ids == TEXT["greedy_ids"][:count] and outputs[0].logprobs == outputs[-1].logprobs
    counts = offload_of(model).counts
    assert counts.read and counts.copied and (counts.copied < counts.missed) == (rates is BOTH)


def test_the_order_in_which_experts_arrive_changes_no_bit(monkeypatch):
    rng, results = random.Random(0), []
    monkeypatch.setattr(Pending, "done", lambda self, done=Pending.done: done(self) and rng.random() < 0.5)
    for name in "copied from disk", "three tiers":
        with make_engine(offloaded(name)) as engine:
            results.append(engine.generate(PROMPT, max_tokens=3, prompt_logprobs=True, **GREEDY))
    assert (results[0].prompt_logprobs, results[0].logprobs) == (results[1].prompt_logprobs, results[1].logprobs)


def test_the_disk_overwrites_no_expert_that_is_in_use():
    shelf = offload_of(offloaded()).shelf
    held, absent = shelf.seats.key_in.tolist(), np.flatnonzero(shelf.seats.slot_of < 0).tolist()
    shelf.seats.begin_step()
    read = [each for ready in shelf.rounds(absent, lambda _: math.inf, 4, in_use=held[1:]) for each in ready]
    assert sorted(each.key for each in read) == absent and shelf.seats.key_in.tolist() == [absent[0], *held[1:]]


def test_decoding_starts_the_cpu_at_once_on_misses_that_earn_no_slot(monkeypatch):
    model, begun, earned = offloaded(kind=numerics.CPU), [], []
    offload = offload_of(model)

    def admit(keys, toll, usual=offload._admit):
        earned.extend(slots := usual(keys, toll))
        return slots

    def begin(keys, mailbox, active, usual=offload._begin_at_once):
        count, price = usual(keys, mailbox, active), offload.seats.price() + offload.rates.toll
        own = keys.start + mailbox.chosen[mailbox.pairs[1 : 1 + count]]
        begun.extend(offload._popularity.scores[own] + offload._popularity._own <= price + 1e-12)
        return count

    with make_engine(model) as engine:
        monkeypatch.setattr(offload, "_begin_at_once", begin)
        monkeypatch.setattr(offload, "_admit", admit)
        assert engine.generate(PROMPT, max_tokens=24, temperature=0).token_ids == TEXT["greedy_ids"][:24]
    assert len(begun) > 10 and all(begun) and earned
    audit(offload)


def test_a_long_step_borrows_slots_and_decoding_gets_them_back():
    model, sizes = offloaded(), []
    offload = offload_of(model)
    with make_engine(model, context=256) as engine:
        engine._observe_steps(lambda _: sizes.append(offload.seats.open))
        engine.generate((IDS * 3)[:250], max_tokens=3, ignore_eos=True)
    assert sizes == [10, 30, 30] and (offload.seats.key_in[10:] >= 0).all()
    audit(offload)


@pytest.mark.parametrize("drafts", [False, True])
def test_streams_go_on_in_the_middle_of_a_prompts_step(monkeypatch, drafts):
    model, steps = offloaded(kind=numerics.CPU), []
    with (speculating if drafts else make_engine)(model, prefill="replay", cache_ram=1 << 26) as engine:
        stream, cancelled = (engine.stream(PROMPT, temperature=0, max_tokens=24, cache_salt=salt) for salt in "ab")
        arrived = threading.Event()

        def observe(step):
            steps.append(step)
            if step.decode_rows == 2 and not arrived.is_set():
                monkeypatch.setattr(experts, "INTERLUDE_SECONDS", 0)
                images.append(engine.stream(IMAGE_MESSAGES, temperature=0, max_tokens=6))
                arrived.set()
            elif arrived.is_set():
                cancelled.close()

        images = []
        engine._observe_steps(observe)
        assert list(stream)[-1].output.token_ids == TEXT["greedy_ids"][:24]
        assert list(images[0])[-1].output.token_ids == IMAGE["greedy_ids"][:6]
        last_prompt = max(at for at, step in enumerate(steps) if step.prefill_tokens)
        assert sum(step.decode_rows > 0 for step in steps[:last_prompt]) >= (4 if drafts else 16)
        assert not any(step.prefill_tokens and step.decode_rows for step in steps)
        later = engine.generate(IDS[: len(PROMPT) + 24], temperature=0, max_tokens=2, cache_salt="a")
        assert later.exact_resume and later.cached_tokens == len(PROMPT) + 23
        assert later.token_ids == TEXT["greedy_ids"][24:26]
        assert_idle(engine)
    audit(offload_of(model))
    assert offload_of(model)._popularity._rates.max() <= 1  # No prompt's uses were taken for one token's.


def test_a_decode_step_is_queued_before_the_last_is_read_but_a_prompts_is_not():
    with make_engine(offloaded("copied from RAM", numerics.CPU)) as engine:
        loop, overlaps = engine._loop, []

        def launch(batch, previous, usual=loop._launch):
            overlaps.extend([previous is not None] * bool(batch.runs))
            return usual(batch, previous)

        loop._launch = launch
        assert engine.generate(PROMPT, max_tokens=5, temperature=0).token_ids == TEXT["greedy_ids"][:5]
    assert overlaps[-3:] == [True] * 3 and not any(overlaps[:-3])


def test_an_offloaded_decode_step_is_timed_as_it_ends_though_it_is_read_a_step_later():
    with make_engine(offloaded("copied from RAM", numerics.CPU)) as engine:
        runner, starts = engine._loop.runner, []
        runner._queues = True  # As on a GPU.
        runner.launch = lambda *arguments, usual=runner.launch: starts.append(time.perf_counter()) or usual(*arguments)
        steps = record_steps(engine)
        engine.generate(PROMPT, max_tokens=5, temperature=0)
    assert len(steps) == len(starts) >= 5
    assert all(step.finished_at < start for step, start in zip(steps, starts[1:], strict=False))


@pytest.mark.parametrize(
    ("owner", "failing", "tokens"),
    [
        (rack.Rack, "fill_terms", 2),
        (rack.Rack, "fill_terms", 1),
        (Seats, "rank", 1),
        (host.Host, "start_on_request", 1),
    ],
)
def test_a_request_that_was_posted_before_a_failure_is_withdrawn(monkeypatch, owner, failing, tokens):
    model = offloaded("copied from RAM", numerics.CPU)
    with monkeypatch.context() as patch, torch.no_grad(), pytest.raises(ZeroDivisionError):
        patch.setattr(owner, failing, lambda *_: 1 / 0)
        model(torch.tensor([IDS[:tokens]]))
    assert offload_of(model)._decoding.ready.item() == 0


def test_parking_and_interludes_lose_nothing_in_a_small_pool(monkeypatch):
    monkeypatch.setattr(experts, "INTERLUDE_SECONDS", 0.02)
    lengths = [62, 63, 64, 66, 70]
    with make_engine(offloaded("copied from RAM", numerics.CPU), pages=6, chunk=50) as engine:
        outputs = engine.generate_many([IDS[:length] for length in lengths], temperature=0, max_tokens=6)
        assert [output.token_ids for output in outputs] == [IDS[length : length + 6] for length in lengths]
        assert_idle(engine)


def test_a_damaged_file_fails_its_requests_and_leaves_the_tiers_sound(tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path / "model", copy_function=shutil.copyfile)
    with contextlib.closing(open_source(tmp_path / "model")) as source:
        source.open()
        path = source.extent("layers.3.ffn.experts.0.w1.weight").path
    model, stamp = offloaded(path=tmp_path / "model", rows=False), os.stat(path)
    with make_engine(model) as engine:
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns + 10**9))
        with pytest.raises(rorqual.ModelError, match=path.name):
            engine.generate(PROMPT, max_tokens=1)
        audit(offload_of(model))
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        assert engine.generate(PROMPT, max_tokens=3, temperature=0).token_ids == TEXT["greedy_ids"][:3]


def test_an_engine_that_is_made_in_inference_mode_can_write_to_its_buffers():
    with torch.inference_mode():
        offload = offload_of(offloaded())
    buffers = offload._table, offload._addresses, offload._desk.terms(1, 1), *offload._prompting.tensors.values()
    assert not any(buffer.is_inference() for buffer in buffers)


def test_a_budget_below_the_weights_offloads_and_closing_frees_the_threads():
    gc.collect()
    before = threading.active_count()
    limits = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with rorqual.Engine(CHECKPOINT, device="cpu", ram="18MiB", **limits) as engine:
        info, places = engine.info, engine._loop.runner.offload.places
        assert engine.generate(PROMPT, max_tokens=4, temperature=0).token_ids == TEXT["greedy_ids"][:4]
        used = engine._status().experts
    assert used["device"] == 0 < min(used["ram"], used["disk"])
    assert 0 < places.shelf_slots < 12 * info.config.num_hidden_layers
    assert info.weight_bytes + info.scratch_bytes + info.pool_bytes <= 18 << 20
    assert threading.active_count() <= before
