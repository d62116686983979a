"""The kernels for other cards than Hopper, as an RTX 3090 runs them. With `--as-if`, all other tests run them too."""

import logging

import pytest
import torch

import test_experts
import test_store
from checkpoints import odd_config
from rorqual.errors import RequestError
from rorqual.formats import Q4M, Q8, Storage
from rorqual.kernels.cuda import Target, launch, launches, self_check, target, targets
from rorqual.kernels.cuda.gemv import few_tokens
from rorqual.kernels.cuda.table import TunedKernels, why_not_tuned
from rorqual.weights import numerics
from test_attention import check_attention
from test_index_scores import check_scores
from test_linear import check_linear


@pytest.fixture(autouse=True)
def portable():
    with targets.as_if(86):
        yield


@pytest.mark.parametrize(
    ("storage", "rows", "columns", "token_counts"),
    [(Storage.FP8, (160, 72), 416, [7, 17, 300]), (Storage.BF16, (13,), 1296, [1, 300])],
)
def test_products_match(tuned_device, storage, rows, columns, token_counts):
    check_linear(storage, rows, columns, token_counts, tuned_device, wide=True)


def test_inputs_too_wide_for_a_copy_in_every_block_take_the_other_product(tuned_device):
    assert few_tokens(15360, tuned_device) == 1
    check_linear(Storage.FP8, (16,), 15360, [1, 2], tuned_device, wide=True)


def test_a_part_of_the_experts_gives_its_own_terms_and_zeros(tuned_device):
    """The self-check, below, compares whole experts with their twin."""
    test_experts.test_a_part_of_the_experts_gives_its_own_terms_and_zeros(tuned_device, 21)


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "rotary", "window", "main"), [(1, 3, 96, 40, 70, 130), (3, 64, 512, 64, 128, 512)]
)
def test_attention_matches(tuned_device, tokens, heads, width, rotary, window, main):
    check_attention(tokens, heads, width, rotary, window, main, tuned_device)


def test_index_scores_match_when_only_one_pass_fits(tuned_device):
    check_scores(70, 256, 16, [range(5), [130]], tuned_device)


@pytest.mark.parametrize("quantiser", [Q8, Q4M], ids=lambda quantiser: quantiser.name)
def test_e4m3_is_rounded_like_the_twin_without_its_instruction(tuned_device, quantiser):
    test_store.test_every_finite_bf16_is_quantised_like_the_twin(tuned_device, quantiser)


def test_a_list_of_candidates_that_does_not_fit_is_named(tuned_device):
    config = odd_config(candidate_topk_blocks=20_000)
    assert "candidate_topk_blocks to be at most 16384" in why_not_tuned(config, tuned_device)


@pytest.fixture
def choose(emulated_device, monkeypatch, caplog):
    """Chooses numerics for a pretended GPU of some capability, whose self-check runs on the emulator."""

    def choose(major, minor):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, minor))
        for cached in targets._own_target, numerics._why_not_portable:
            cached.cache_clear()
        launches.clear()
        with targets.as_if(10 * major + minor):
            return numerics.choose_numerics("fast", odd_config(), torch.device("cuda", 0))

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(launch, "known_capabilities", lambda: {75, 80, 86, 90})
    monkeypatch.setattr(launch.backend, "supported", launch.Gpu().supported)
    monkeypatch.setattr(numerics, "find_fault", lambda config, _: self_check.find_fault(config, emulated_device))
    caplog.set_level(logging.WARNING)
    yield choose
    for cached in targets._own_target, numerics._why_not_portable:
        cached.cache_clear()


def test_a_card_that_passes_the_self_check_gets_the_portable_kernels_and_is_told(choose, caplog):
    chosen = choose(8, 6)
    assert launches.keys() >= {"gemv_experts", "gemm", "attend", "index_scores"}
    assert launches.keys() >= {"gemv_latents", "gemv_route", "write_streams"}
    assert (chosen.describe(), chosen.family) == ("portable sm_86 kernels in bfloat16", "portable")
    assert "only on Hopper" in caplog.text and "--numerics exact" in caplog.text


def test_hopper_keeps_its_names_and_has_no_self_check(choose, caplog):
    chosen = choose(9, 0)
    assert (chosen.describe(), chosen.family) == ("tuned Hopper kernels in bfloat16", "hopper")
    assert not launches and not caplog.text


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((13, 0), torch.bfloat16)])
def test_a_card_too_old_or_too_new_for_the_compiler_keeps_the_twins(choose, caplog, capability, dtype):
    chosen = choose(*capability)
    assert (chosen.family, chosen.dtype) == ("plain", dtype) and "a card ({}.{})".format(*capability) in caplog.text


def refuse(*args, **options):
    raise RuntimeError("CUDA failed with CUDA_ERROR_INVALID_IMAGE")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda queries, *rest: queries, "attention differs"),
        (lambda queries, *rest: queries * torch.nan, "attention differs"),
        (refuse, "INVALID_IMAGE"),
    ],
)
def test_a_failed_self_check_falls_back_with_a_warning(choose, caplog, monkeypatch, broken, message):
    monkeypatch.setattr(TunedKernels, "attend", staticmethod(broken))
    assert choose(8, 6).family == "plain" and message in caplog.text


def test_a_fault_that_stops_the_gpu_names_the_way_round(choose, monkeypatch):
    monkeypatch.setattr(TunedKernels, "experts", staticmethod(refuse))
    monkeypatch.setattr(torch, "ones", refuse)
    with pytest.raises(RequestError, match=r"INVALID_IMAGE.*--numerics exact"):
        choose(8, 6)


def test_an_h100_runs_another_cards_code_within_that_cards_memory(choose):
    choose(9, 0)
    forced = target(torch.device("cuda", 0))
    assert forced == Target(90, 99 * 1024, hopper=False) and forced.architecture == "sm_90"
