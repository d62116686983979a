"""The whole model on the tuned kernels. Every test asserts which kernels ran, so that a fallback can't pass."""

import statistics

import pytest
import torch

from checkpoints import GOLDEN_CHECKPOINT, odd_config
from rorqual.cache.step import Step, describe
from rorqual.engine.graphs import Graphs
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.table import TunedKernels, why_not_tuned
from rorqual.kernels.rings import Tokens
from rorqual.kernels.table import Kernels
from rorqual.loading import Loader
from rorqual.weights.numerics import EXACT, RELEASED, TUNED
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource
from stepping import CASES, Feed, Stepper, golden_feed, golden_values, load, median_error, random_ids, stepped

MODEL_KERNELS = {
    *(
        "gemv",
        "gemm",
        "sort_pairs",
        "route",
        "rms_norm",
        "mix_coefficients",
        "mix_streams",
        "look_back",
        "keep_vectors",
        "store",
    ),
    *("gemv_experts", "gemv_route", "gemv_latents", "write_streams"),
    *("pool_groups", "index_scores", "top_k", "block_scores", "locate", "attend"),
    *("hash_ngrams", "fetch_rows", "gate_streams"),
}


def test_every_operation_has_a_tuned_version():
    operations = {name for name, value in vars(Kernels).items() if isinstance(value, staticmethod)}
    assert operations == {name for name, value in vars(TunedKernels).items() if isinstance(value, staticmethod)}


def test_shapes_that_the_tuned_kernels_lack_are_named(tuned_device):
    assert why_not_tuned(odd_config(), tuned_device) is None
    assert "head_dim" in why_not_tuned(odd_config(head_dim=1024), tuned_device)


def test_the_golden_sentences_and_drafts_come_out(tuned_device):
    model = load(GOLDEN_CHECKPOINT, TUNED, tuned_device)
    launches.clear()
    stepper = Stepper(model, [golden_feed("text", 30, 29, 1, 1, 3), golden_feed("image", 17)])
    for name, logits in zip(("text", "image"), stepper.finish(), strict=True):
        case, exact = CASES[name], golden_values("exact")[f"{name}.logits"]
        assert logits[case["prompt_len"] - 1 : -1].argmax(-1).tolist() == case["greedy_ids"]
        assert median_error(logits, exact) <= 1.1 * median_error(golden_values("released")[f"{name}.logits"], exact)
    assert launches.keys() >= MODEL_KERNELS

    # The last tokens can be taken back, so the last drafts can be made afterwards.
    drafts = torch.cat([stepper.draft({0: t + 1}).logits[:, 0] for t in CASES["dspark"]["positions"][-7:]])
    exact, released = (golden_values(name)["dspark.logits"][-7:, 0] for name in ("exact", "released"))
    assert median_error(drafts, exact) <= 1.1 * median_error(released, exact)


@pytest.mark.slow
def test_other_shapes_are_as_accurate_as_the_released_arithmetic(tuned_device):
    errors = {TUNED: [], RELEASED: []}
    for seed in range(5):
        source, ids = SyntheticSource(odd_config(), seed), random_ids(40, seed)
        with torch.no_grad():
            exact = load(source, EXACT, tuned_device)(torch.tensor([ids]))[0]
            errors[RELEASED].append(median_error(load(source, RELEASED, tuned_device)(torch.tensor([ids]))[0], exact))
        launches.clear()
        errors[TUNED].append(median_error(stepped(load(source, TUNED, tuned_device), Feed(ids, [38, 1]))[0], exact))
        assert launches.keys() >= MODEL_KERNELS
    assert statistics.median(errors[TUNED]) <= 1.1 * statistics.median(errors[RELEASED])


def graph_decoder(stepper, ids):
    """Steps of the given tokens through the engine's graphs."""
    model, graphs = stepper.model, Graphs(stepper.model.device)

    def decode(fields):
        tokens = Tokens(*fields)
        step = Step(stepper.cache, tokens, stepper.cache.layout.context_tokens, decoding=True)
        hidden = model.run(ids[tokens.position.clamp(min=0)], step)
        return model.logits(hidden)

    return graphs, lambda run: graphs.run(decode, 1, describe([run])).clone()


@pytest.mark.gpu
@torch.no_grad()
def test_a_full_width_model_past_the_pool_is_as_accurate_as_the_released_arithmetic(hopper_device):
    """Six layers, one of every role. Only rows past 16,384 tokens count, where both top-k and the pool prune."""
    prompt, total, compared = 20_000, 20_064, 256
    errors = {(numerics, part): [] for numerics in ("released", "fast") for part in ("prefill", "decode")}
    for seed in range(5):
        source = open_source(f"synthetic:released,layers=6,experts=16,engram_rows=100000,seed={seed}")
        ids = torch.randint(source.config.vocab_size, (total,), generator=torch.Generator().manual_seed(seed))
        feed, logits = Feed(ids.tolist(), [8192], decoder_from=prompt - 1024), {}
        for name, numerics in {"exact": EXACT, "released": RELEASED, "fast": TUNED}.items():
            model = Loader(source, hopper_device, numerics, drafter=False).load()
            stepper = Stepper(model, [feed], least_page_tokens=256)
            launches.clear()
            if numerics is TUNED:
                rows = [stepper.step(stepper.run(0, at, min(8192, prompt - at)))[0] for at in range(0, prompt, 8192)]
                graphs, decode = graph_decoder(stepper, ids.to(hopper_device))
                rows += [decode(stepper.run(0, at, 1)) for at in range(prompt, total)]
                assert launches.keys() >= MODEL_KERNELS and graphs.replays == total - prompt
            else:
                rows = stepper.finish()
                assert not launches
            rows = torch.cat(rows)
            del model, stepper
            logits[name] = {"prefill": rows[1024 - compared : 1024].cpu(), "decode": rows[1024:].cpu()}
        for (name, part), values in errors.items():
            values.append(median_error(logits[name][part], logits["exact"][part]))
    medians = {key: statistics.median(values) for key, values in errors.items()}
    print("Median relative errors against exact mode:", medians)
    for part in "prefill", "decode":
        assert medians["fast", part] <= 1.1 * medians["released", part]
