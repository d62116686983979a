"""With `deterministic`, a request's tokens and log-probabilities have the same bits whatever else the engine does."""

import dataclasses
import random
import threading

import pytest
import torch

import rorqual
from checkpoints import odd_config
from commands import rorqual as command
from engines import CHECKPOINT, IMAGE_MESSAGES, PROMPT, TEXT, make_engine, record_steps
from rorqual.engine.launched import Alternatives
from rorqual.kernels.cuda import launches
from rorqual.loading import Loader
from rorqual.offload.experts import offload_of
from rorqual.offload.placement import ExpertPlaces
from rorqual.offload.rates import Rates
from rorqual.weights.numerics import CPU, EXACT, TUNED
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource
from stepping import Feed, load, median_error, random_ids, stepped

SEEDED = {"seed": 7, "temperature": 1, "frequency_penalty": 0.5, "top_logprobs": 3, "ignore_eos": True}
INVARIANT = TUNED.deterministic()
SMALL = odd_config(
    num_hidden_layers=5,
    compress_ratios=(0, 3, 1, 1, 1),
    kv_source_layer_ids=(1, 2),
    index_source_layer_ids=(1, 2, 4),
    candidate_source_layer_id=2,
    dspark_target_layer_ids=(3, 4),
    engram_layer_ids=(),
    engram_num_embeddings=(),
)


def among(engine, prompt, others, salt, **options):
    """The answer to a prompt that comes after half of the `others`. One more arrives with each of its tokens."""
    options, half = SEEDED | options, -(-len(others) // 2)
    rest = {"max_tokens": options["max_tokens"] + 2, "ignore_eos": True, "top_logprobs": 5, "cache_salt": salt}
    streams, late, arrived = [], list(others[half:]), threading.Event()

    def arrive(_):  # In the engine's thread, so that no timing decides who meets whom.
        arrived.wait()
        if late and own._answer.sequence.token_ids:
            streams.append(engine.stream(late.pop(), **rest))

    engine._observe_steps(arrive)
    try:
        streams += [engine.stream(other, **rest) for other in others[:half]]
        own = engine.stream(prompt, **options, cache_salt=salt)
    finally:
        arrived.set()
    output = list(own)[-1].output
    engine._observe_steps(None)
    for stream in streams:
        stream.close()
    return output


@pytest.mark.parametrize("numerics", [CPU, pytest.param(EXACT, marks=pytest.mark.slow)], ids=["fast", "exact"])
def test_on_a_cpu_logits_do_not_depend_on_chunks_or_neighbours(numerics):
    source, ids = SyntheticSource(odd_config(), 0), random_ids(20, 0)
    model, usual = load(source, numerics.deterministic()), load(source, numerics)
    (alone,) = stepped(model, Feed(ids))
    mixed = stepped(model, Feed(random_ids(5, 1), [1]), Feed(ids, [7, 1, 2, 1, 9]))[1]
    assert torch.equal(mixed, alone)
    # These are the usual kernels' sums in another order, which may tip the rounding of a cached value.
    assert 0 < median_error(alone, stepped(usual, Feed(ids))[0]) < 0.02


def test_a_request_is_the_same_alone_in_company_with_drafts_and_from_the_cache(tmp_path):
    prompt, options = PROMPT[:24], {"device": "cpu", "deterministic": True, "max_model_len": 64}
    with rorqual.Engine(CHECKPOINT, **options, cache_dir=tmp_path) as engine:
        assert engine.info.kernels.startswith("batch-invariant")
        alone = engine.generate(prompt, **SEEDED, max_tokens=5)
        longer = [*prompt, *alone.token_ids, 9]
        resumed = engine.generate(longer, **SEEDED, max_tokens=2)
        assert resumed.cached_tokens == len(longer) - 2
    with rorqual.Engine(CHECKPOINT, **options, max_num_batched_tokens=19, speculate=True) as engine:
        engine._loop.runner.budget.choose = lambda slots, offered: 6 * (any(offered) and len(slots) <= 3)
        mixed = among(engine, prompt, [random_ids(count, count) for count in (3, 7, 2)], "", max_tokens=5)
        cold = engine.generate(longer, **SEEDED, max_tokens=2, cache_salt="other")
        assert (mixed, cold, cold.cached_tokens) == (alone, resumed, 0) and engine._status().totals.drafted
    with rorqual.Engine(CHECKPOINT, device="cpu", prefill="full", max_model_len=64, cache_dir=tmp_path) as engine:
        assert engine.generate(longer, max_tokens=1).cached_tokens == 0, "entries of other kernels are kept apart"


def test_alternatives_that_tie_come_in_the_order_of_their_ids():
    logprobs = torch.zeros(2, 300)
    logprobs[1, 200] = 1
    for count in 3, 100:
        found = Alternatives.of(logprobs, count, invariant=True).read(slice(None), 3)
        assert [list(row) for row in found] == [[0, 1, 2], [200, 0, 1]]


def test_what_cannot_be_deterministic_is_refused_by_name():
    with pytest.raises(rorqual.RequestError, match="deterministic needs a tensor_parallel_size of 1"):
        rorqual.Engine(CHECKPOINT, deterministic=True, tensor_parallel_size=2)
    with pytest.raises(rorqual.RequestError, match="deterministic must be True or False"):
        rorqual.Engine(CHECKPOINT, deterministic="yes")
    status, _, err = command("serve", "--deterministic", "--prefill-workers", 1)
    assert status == 2 and "--deterministic can't be used with --prefill-workers" in err


def test_experts_on_a_cpu_are_refused(monkeypatch):
    def offloading(loader, limits, speculate, usual=rorqual.api.engine.choose_plan):
        loader, plan = usual(loader, limits, speculate)
        return dataclasses.replace(loader, experts=ExpertPlaces(64, 8, 0, None)), plan

    monkeypatch.setattr("rorqual.api.engine.choose_plan", offloading)
    with pytest.raises(rorqual.RequestError, match="deterministic needs a GPU's fast numerics"):
        rorqual.Engine(CHECKPOINT, device="cpu", deterministic=True)


def test_tuned_logits_do_not_depend_on_chunks_or_neighbours(tuned_device):
    source, ids = SyntheticSource(SMALL, 0), random_ids(20, 0)
    model = load(source, INVARIANT, tuned_device)
    launches.clear()
    (alone,) = stepped(model, Feed(ids))
    mixed = stepped(model, Feed(random_ids(18, 1), [17, 1]), Feed(ids, [16, 3, 1]))[1]
    assert torch.equal(mixed, alone) and alone.isfinite().all()
    assert "gemm" in launches and not launches.keys() & {"join_splits", "write_streams"}
    assert not any(name.startswith("gemv") for name in launches)


@pytest.mark.slow
def test_offloaded_experts_give_the_resident_bits_even_where_the_cpu_is_quicker(tuned_device):
    places, outputs = ExpertPlaces(256, 24, 30, 30, 20), []
    model = Loader(open_source(CHECKPOINT), tuned_device, INVARIANT, experts=places).load()
    offload_of(model).rates = Rates(1, 0.1, 0)
    for each in model, load(CHECKPOINT, INVARIANT, tuned_device):
        with make_engine(each) as engine:
            outputs.append(engine.generate(PROMPT[:9], **SEEDED, max_tokens=3))
    counts = offload_of(model).counts
    assert outputs[0] == outputs[1] and counts.copied == counts.missed > 0


@pytest.mark.gpu
def test_on_a_gpu_text_and_images_are_the_same_among_drafts(hopper_device):
    with rorqual.Engine(CHECKPOINT, device=hopper_device, deterministic=True, speculate=True) as engine:
        greedy = engine.generate(PROMPT, temperature=0, max_tokens=len(TEXT["greedy_ids"]))
        assert greedy.token_ids == TEXT["greedy_ids"] and greedy.accepted_tokens
        for prompt in PROMPT, IMAGE_MESSAGES:
            alone = among(engine, prompt, [], "alone", max_tokens=12)
            for count in 3, 20:
                others = [random_ids(5 + 3 * each, each) for each in range(count)]
                assert among(engine, prompt, others, str(count), max_tokens=12) == alone


@pytest.mark.gpu
def test_at_the_released_width_a_request_is_the_same_in_every_batch(hopper_device):
    """Six layers, one of every role. The prompt is long enough for top-k and the pool to prune."""
    model, rng = "synthetic:released,layers=6,experts=16,engram_rows=100000", random.Random(0)

    def ids(count):
        return rng.choices(range(129_000), k=count)

    options = {"deterministic": True, "gpu_memory": "24GiB", "max_model_len": 32768}
    with rorqual.Engine(model, device=hopper_device, **options) as engine:
        prompt, short, steps = ids(17_000), ids(40), record_steps(engine)
        alone = engine.generate(prompt, **SEEDED, max_tokens=12)
        scored = engine.generate(short, **SEEDED, max_tokens=12, prompt_logprobs=True)
        assert max(step.decode_rows for step in steps) == 1
        for count in 2, 30, 200:
            others = [ids(rng.choice((3, 50, 300))) for _ in range(count - 1)] + [ids(3000)]
            assert among(engine, prompt, others, str(count), max_tokens=12) == alone
            assert among(engine, short, others, f"short {count}", max_tokens=12, prompt_logprobs=True) == scored
        longer = [*prompt, *alone.token_ids, *ids(5)]
        resumed, cold = (engine.generate(longer, **SEEDED, max_tokens=4, cache_salt=salt) for salt in ("", "cold"))
        assert resumed == cold and resumed.cached_tokens > len(prompt) and not cold.cached_tokens
