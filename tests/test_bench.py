"""The floors against figures worked out separately for the released shapes, and the command on the golden model."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from commands import rorqual
from rorqual import Engine, RequestError, RorqualError
from rorqual.bench.cases import PARTS, Cases, DecodeCase
from rorqual.bench.launches import count_reuse_kernels
from rorqual.bench.start import time_starts
from rorqual.bench.timing import count_experts, time_decode
from rorqual.config import Role
from rorqual.kernels.cuda import launches
from rorqual.weights.numerics import TUNED
from rorqual.weights.synthetic_spec import parse_spec, released_config
from rorqual.weights.work import Work
from stepping import load

CHECKPOINT = Path(__file__).parent / "golden" / "checkpoint"
H100_BYTES, H100_FLOPS = 3.2e12, 711e12
SMALL = ["--batch", 1, "--batch", 3, "--context", 9, "--steps", 2, "--prompt-tokens", 40, "--repeats", 1]


@pytest.fixture(scope="module")
def released():
    return Work(released_config())


@pytest.fixture(scope="module")
def engine():
    with Engine(CHECKPOINT, device="cpu", max_model_len=128, max_num_seqs=6, max_num_batched_tokens=16) as engine:
        yield engine


def test_a_released_token_reads_13_gigabytes_and_its_cache(released):
    assert released.weight_bytes(released.expected_experts(1)) == pytest.approx(13.034e9, abs=4e6)  # Eight terms in MB.
    assert [round(released.cache_bytes(tokens) / 1e6) for tokens in (2**10, 2**16, 2**20)] == [9, 24, 191]


@pytest.mark.parametrize(("experts", "floors"), [(64, [248, 1100, 3590, 13900]), (384, [245, 700, 1060, 2780])])
def test_decode_floors_on_an_h100(experts, floors):
    work = Work(parse_spec(f"synthetic:released,experts={experts}")[0])
    speeds = [batch * H100_BYTES / work.decode_bytes(batch, 1024) for batch in (1, 16, 64, 256)]
    assert speeds == pytest.approx(floors, rel=5e-3)  # They have three digits.


def test_prefill_floors_on_an_h100(released):
    speeds = [H100_FLOPS / released.prefill_flops(tokens) for tokens in (2**13, 2**16, 2**20)]
    assert speeds == pytest.approx([40_800, 40_000, 29_900], rel=1e-2)  # From four terms rounded to 0.1 GFLOP.
    # The decoder's products and attention are 16.8 GFLOP. Its indexers score 32,768 keys, and four times 14,336.
    indexers = 2 * 32 * 128 * (32_768 + 4 * 14_336)
    decoder = released.prefill_flops(2**16, decoder=True) - released.prefill_flops(2**16)
    assert decoder - indexers == pytest.approx(16.8e9, abs=0.05e9)


def test_defaults_shrink_to_the_engine_but_requests_do_not(engine):
    gpu = dataclasses.replace(
        engine.info, device="cuda:0", max_model_len=2**20, max_num_seqs=256, max_num_batched_tokens=8192
    )
    roomy = dataclasses.replace(gpu, cache_tokens=2**21)
    assert Cases().decode(roomy) == [(1, 1024, 64), (16, 1024, 64), (64, 1024, 64)]
    assert Cases().prefill(roomy) == [8192, 65536]
    assert [case.batch for case in Cases().decode(dataclasses.replace(gpu, cache_tokens=30_000))] == [1, 16]
    assert (Cases().decode(engine.info), Cases().prefill(engine.info)) == ([(1, 32, 16)], [127])
    assert Cases(batches=(2,)).prefill(roomy) == Cases(prompt_tokens=(9,)).decode(roomy) == []
    for cases, cause in (Cases(batches=(7,)), "max-num-seqs"), (Cases(context_tokens=120), "Lower --context"):
        with pytest.raises(RequestError, match=cause):
            cases.decode(engine.info)
    with pytest.raises(RequestError, match="127"):
        Cases(prompt_tokens=(128,)).prefill(engine.info)


def test_every_part_runs_unless_some_are_chosen(engine):
    def parts(**given):
        return [part for part in PARTS if Cases(**given).runs(part)]

    assert parts() == parts(steps=3) == list(PARTS) and parts(parts=("start", "long")) == ["long", "start"]
    assert parts(batches=(1,), long_tokens=99, parts=("kernels",)) == ["decode", "long", "kernels"]
    gpu = dataclasses.replace(engine.info, device="cuda:0", max_model_len=2**20)
    for info in gpu, engine.info:
        case = Cases().long(info)
        assert case.batch == 1 and case.context_tokens + case.answer_tokens(info) == info.max_model_len
    for given, cause in ({"long_tokens": 129}, "128"), ({"long_tokens": 9}, "--steps"), ({"parts": ("all",)}, "--part"):
        with pytest.raises(RequestError, match=cause):
            Cases(**given).long(engine.info)


@pytest.mark.slow
def test_a_reuse_layers_kernels_are_counted_with_pytorchs(tuned_device):
    model, own = load(CHECKPOINT, TUNED, tuned_device), []
    config = model.config
    reusing = [at for at in range(config.num_hidden_layers) if config.role(at) is Role.REUSE]
    last = model.layers[reusing[-1]]
    last.register_forward_pre_hook(lambda *_: own.append(launches.total()))
    last.register_forward_hook(lambda *_: own.append(launches.total()))
    for at in reusing:  # Two of PyTorch's, and a view.
        model.layers[at].attn.register_forward_hook(lambda _, __, out: (out + 0).clone().view(out.shape))
    counted = count_reuse_kernels(model)
    # The streams are read before the layer is called.
    assert counted == own[1] - own[0] + 1 + 2 == 11 + 2


def test_by_default_the_whole_table_comes_out():
    limits = ["--max-model-len", 24, "--max-num-seqs", 2, "--steps", 2, "--repeats", 1, "--deterministic"]
    status, out, _ = rorqual("bench", "--model", CHECKPOINT, "--device", "cpu", *limits, "--json")
    report = json.loads(out)
    assert status == 0 and report["deterministic"] and report["prefill_mode"] == "full"
    assert [case["context_tokens"] for case in report["decode"]] == [6, 17]
    assert [case["prompt_tokens"] for case in report["prefill"]] == [23, 17]
    assert report["reuse_layer_kernels"] is None and any("Kernels are counted only" in note for note in report["notes"])
    assert min(report["cold_start_seconds"], report["warm_start_seconds"]) > report["decode"][0]["step_seconds"]


@pytest.mark.slow
def test_a_start_that_fails_says_why():
    with pytest.raises(RorqualError, match=r"no first token.*prefill must be"):
        time_starts({"prefill": "none"}, 4)


def test_a_batch_whose_prompts_take_many_steps_still_decodes_together(engine):
    case = DecodeCase(batch=6, context_tokens=21, steps=3)
    seconds, answers, _ = time_decode(engine, case, np.random.default_rng(0))
    assert seconds > 0 and answers.shape == (6, case.answer_tokens(engine.info))


def test_equal_answers_share_their_experts(engine):
    active, answers = engine.info.config.num_experts_per_tok, np.random.default_rng(0).integers(400, size=(4, 6))
    assert count_experts(engine, answers[[0, 0, 0]]) == active
    assert active < count_experts(engine, answers) <= 4 * active


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_json_puts_each_speed_beside_a_floor_from_the_same_run(device):
    status, out, _ = rorqual("bench", "--model", CHECKPOINT, *SMALL, "--device", device, "--json")
    report = json.loads(out)
    (_, decode), (prefill,), limits = report["decode"], report["prefill"], report["limits"]
    assert status == 0 and not report["synthetic"] and "torch" in report["versions"]
    assert decode["tokens_per_second"] == pytest.approx(3 * 2 / decode["run_seconds"][0])
    assert decode["floor_tokens_per_second"] == pytest.approx(
        3 * limits["read_bytes_per_second"] / decode["step_bytes"]
    )
    assert prefill["tokens_per_second"] == pytest.approx(40 / prefill["run_seconds"][0])
    assert prefill["floor_tokens_per_second"] == pytest.approx(limits["product_flops"] / prefill["flops_per_token"])


def test_the_tables_name_the_device_and_their_caveats():
    status, out, _ = rorqual("bench", "--model", CHECKPOINT, *SMALL, "--device", "cpu")
    assert status == 0
    for words in "CPU", "PyTorch kernels", "Decode batch", "Prefill tokens", "uniform routing", "flatter":
        assert words in out


def test_a_bad_size_is_refused_before_anything_is_measured():
    assert rorqual("bench", "--steps", 0) == (2, "", "Error: --steps must be a whole number of at least 1, not 0.\n")
