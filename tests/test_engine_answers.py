"""What the engine answers: the golden values, however the work is chunked, batched, padded or pre-empted."""

import copy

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
    PaddedTwins,
    assert_idle,
    golden_model,
    make_engine,
    record_steps,
)
from rorqual.engine import runner
from rorqual.loading import Loader
from rorqual.weights.numerics import TUNED
from rorqual.weights.source import open_source

GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 5}


def assert_golden(output, logits):
    """`logits` begins with the row that predicts the first generated token."""
    expected = logits[: len(output.token_ids)].log_softmax(-1)
    assert output.token_ids == expected.argmax(-1).tolist()
    assert output.logprobs == pytest.approx(expected.amax(-1).tolist(), abs=TOLERANCE)
    for row, alternatives in zip(expected, output.top_logprobs, strict=True):
        assert list(alternatives.values()) == pytest.approx(row.topk(5).values.tolist(), abs=TOLERANCE)
        assert list(alternatives.values()) == pytest.approx(row[list(alternatives)].tolist(), abs=TOLERANCE)


def test_the_golden_prompts_give_their_sentences():
    with rorqual.Engine(CHECKPOINT, device="cpu", numerics="exact", cache_dir=None, speculate=False) as engine:
        prompts = [TEXT["prompt"], TEXT["messages"], IMAGE_MESSAGES]
        raw, chat, image = engine.generate_many(prompts, max_tokens=40, **GREEDY)
    for output, case in (raw, TEXT), (chat, TEXT), (image, IMAGE):
        assert (output.text, output.token_ids) == (case["greedy_text"], case["greedy_ids"])
        assert (output.finish_reason, output.prompt_tokens) == ("stop", case["prompt_len"])
        assert (output.cached_tokens, output.drafted_tokens, output.accepted_tokens) == (0, 0, 0)
        assert output.first_token_seconds > 0 and output.decode_seconds > 0
    assert_golden(raw, EXACT["replay.decoder_all.logits"][7:])


@pytest.mark.parametrize("chunk", [7, 9, 54])
def test_replay_does_not_depend_on_the_chunks(chunk):
    with make_engine(chunk=chunk, prefill="replay") as engine:
        assert_golden(engine.generate(PROMPT, max_tokens=3, **GREEDY), EXACT["replay.decoder_all.logits"][7:])


@pytest.mark.parametrize("chunk", [8, 25, 256])
def test_a_ragged_batch_of_text_and_images_matches_the_full_pass(chunk, monkeypatch):
    model, embedded = golden_model(), []
    embed = model.embed_image
    monkeypatch.setattr(model, "embed_image", lambda image: embedded.append(image) or embed(image))
    lengths = [1, 9, 33, 64]
    with make_engine(chunk=chunk) as engine:
        steps = record_steps(engine)
        image, *texts = engine.generate_many(
            [IMAGE_MESSAGES, *(TEXT["input_ids"][:length] for length in lengths)], max_tokens=3, **GREEDY
        )
        assert any(step.prefill_tokens and step.decode_rows for step in steps) or chunk == 256
        assert_idle(engine)
    assert len(embedded) == 2
    assert_golden(image, EXACT["image.logits"][54:])
    assert_golden(texts[-1], EXACT["text.logits"][63:])
    for output, length in zip(texts, lengths, strict=True):
        expected = EXACT["text.logits"][length - 1].log_softmax(-1).max().item()
        assert output.logprobs[0] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("chunk", [29, 256])
def test_prompt_logprobs_bypass_replay(chunk, monkeypatch):
    monkeypatch.setattr(runner, "TILE_LOGITS", 480 * 11)
    with make_engine(chunk=chunk, prefill="replay") as engine:
        outputs = engine.generate_many([PROMPT, IMAGE_MESSAGES, PROMPT[:1]], max_tokens=1, prompt_logprobs=True)
    for output, case, name in (outputs[0], TEXT, "text.logits"), (outputs[1], IMAGE, "image.logits"):
        targets = case["input_ids"][1 : case["prompt_len"]]
        expected = EXACT[name].log_softmax(-1)[range(len(targets)), targets]
        assert output.prompt_logprobs[0] is None and output.logprobs is None
        assert output.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert outputs[2].prompt_logprobs == [None]


def test_pre_emption_changes_no_answer():
    """Three sequences fill six pages, and each then needs a third."""
    with make_engine(pages=6) as engine:
        steps = record_steps(engine)
        outputs = engine.generate_many([PROMPT, TEXT["input_ids"][:62], IMAGE_MESSAGES], max_tokens=12, **GREEDY)
        assert sum(step.parked for step in steps) > 0
        assert_idle(engine)
    assert_golden(outputs[0], EXACT["text.logits"][58:])
    assert_golden(outputs[1], EXACT["text.logits"][61:])
    assert_golden(outputs[2], EXACT["image.logits"][54:])


def test_a_seed_and_penalties_survive_batching_and_pre_emption():
    options = {"max_tokens": 8, "temperature": 3.0, "frequency_penalty": -2.0, "repetition_penalty": 1.5}
    with make_engine(pages=4) as engine:
        alone = engine.generate(PROMPT, seed=7, **options)
        steps = record_steps(engine)
        _, parked = engine.generate_many([TEXT["input_ids"][:61], PROMPT], seed=7, **options)
        assert sum(step.parked for step in steps) == 1
        other = engine.generate(PROMPT, seed=8, **options)
        unseeded = engine.generate_many([PROMPT, PROMPT], max_tokens=5, temperature=50.0, ignore_eos=True)
    assert parked.token_ids == alone.token_ids != other.token_ids
    assert unseeded[0].token_ids != unseeded[1].token_ids


def test_every_bucket_of_padded_decode_steps_matches_the_golden_values():
    model = copy.copy(golden_model())
    model.ops = PaddedTwins()
    # The greedy sentence ends after 9, 8, … 1 more tokens, so the batch takes every size, and slot 0 stays to the end.
    lengths = range(80, 89)
    with make_engine(model, slots=12, pages=30, chunk=1024) as engine:
        steps = record_steps(engine)
        outputs = engine.generate_many([TEXT["input_ids"][:length] for length in lengths], **GREEDY)
        assert {step.decode_rows for step in steps} >= set(range(2, 10))
        assert sorted(size for _, size in engine._loop.runner.graphs.inputs) == [1, 2, 4, 8, 12]
    for output, length in zip(outputs, lengths, strict=True):
        assert output.token_ids == TEXT["input_ids"][length:]
        assert_golden(output, EXACT["text.logits"][length - 1 :])


def test_a_stop_string_ends_the_ids_at_the_token_that_completes_it():
    with make_engine() as engine:
        raw, chat = engine.generate_many([PROMPT, TEXT["messages"]], temperature=0, stop=["nce i", "never"])
        assert_idle(engine)
    for output in raw, chat:
        assert (output.text, output.finish_reason) == ("The capital of Fra", "stop")
        assert output.token_ids == TEXT["greedy_ids"][:5]


def test_stop_tokens_lengths_and_the_context_end_an_answer():
    almost = TEXT["input_ids"][:-2]
    with make_engine(context=91) as engine:
        stopped = engine.generate(PROMPT, temperature=0, stop_token_ids=[TEXT["greedy_ids"][2]])
        short = engine.chat(TEXT["messages"], temperature=0, max_completion_tokens=2)
        last = engine.generate(almost, temperature=0, max_tokens=2)
        full = engine.generate(almost, temperature=0, ignore_eos=True, max_tokens=10**30)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("The capital", TEXT["greedy_ids"][:3], "stop")
    assert (short.text, short.finish_reason) == ("The capital", "length")
    assert (last.text, last.finish_reason) == (".", "stop")
    assert (len(full.token_ids), full.finish_reason) == (4, "length")


def force_reply(engine, reply):
    """The real engine runs, but the sampler's choices are replaced."""
    ids = iter([*engine._prompts.tokenizer.encode(reply), 1, 1])
    engine._loop.runner.sampler.sample = lambda *_: (torch.tensor([next(ids)], dtype=torch.int32), torch.zeros(1))


def test_reasoning_and_tool_calls_are_taken_out_of_the_text():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    call = '<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n\n</｜DSML｜ invoke>\n</｜DSML｜ calls>'
    with make_engine(pages=64, context=2048, chunk=2048, prefill="replay") as engine:
        force_reply(engine, f"think</think>read\n\n{call}")
        pieces = list(engine.stream([{"role": "user", "content": "Hi"}], tools=tools, thinking=True))
    output = pieces[-1].output
    assert (output.reasoning, output.text, output.finish_reason) == ("think", "read", "tool_calls")
    assert [call["function"]["name"] for call in output.tool_calls] == ["f"]
    assert "".join(piece.reasoning for piece in pieces) == "think"


def test_ids_come_in_any_container_and_need_no_tokenizer():
    prompts = [PROMPT, tuple(PROMPT), np.array(PROMPT, np.uint16), torch.tensor(PROMPT)]
    with make_engine(text=False) as engine:
        outputs = engine.generate_many(prompts, max_tokens=1, temperature=0)
        for prompt, options in ("text", {}), (TEXT["messages"], {}), (PROMPT, {"stop": "."}):
            with pytest.raises(rorqual.RequestError, match="no tokenizer"):
                engine.stream(prompt, **options)
    assert [(output.text, output.token_ids) for output in outputs] == [("", TEXT["greedy_ids"][:1])] * 4


@pytest.mark.slow
def test_the_emulated_tuned_kernels_continue_the_golden_sentences(emulated_device):
    """Three sequences are padded to four, and one is parked."""
    model = Loader(open_source(CHECKPOINT), emulated_device, TUNED, drafter=False).load()
    with make_engine(model, pages=6, prefill="replay") as engine:
        steps = record_steps(engine)
        text, _, image = engine.generate_many(
            [PROMPT, TEXT["input_ids"][:63], IMAGE_MESSAGES], max_tokens=4, temperature=0
        )
    assert (text.token_ids, image.token_ids) == (TEXT["greedy_ids"][:4], IMAGE["greedy_ids"][:4])
    assert steps[1].decode_rows == 3 and sum(step.parked for step in steps) == 1


@pytest.mark.gpu
def test_decode_steps_are_graph_replays_on_the_tuned_kernels(hopper_device):
    with rorqual.Engine(CHECKPOINT, device=hopper_device, max_model_len=256, speculate=False) as engine:
        assert "tuned" in engine.info.kernels
        steps, graphs = record_steps(engine), engine._loop.runner.graphs
        warming = graphs.replays
        for copies in 1, 2, 20:
            prompts = [TEXT["messages"], IMAGE_MESSAGES, TEXT["prompt"]] * copies
            texts = [output.text for output in engine.generate_many(prompts, max_tokens=40, **GREEDY)]
            assert texts == [TEXT["greedy_text"], IMAGE["greedy_text"], TEXT["greedy_text"]] * copies
        assert_idle(engine)
        assert graphs.replays - warming == sum(not step.prefill_tokens for step in steps) > 0
        model = engine._loop.runner.model
    with make_engine(model, pages=6) as engine:
        steps = record_steps(engine)
        outputs = engine.generate_many([PROMPT] * 3, max_tokens=40, temperature=0)
    assert [output.text for output in outputs] == [TEXT["greedy_text"]] * 3
    assert sum(step.parked for step in steps) > 0
