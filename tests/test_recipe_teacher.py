"""The teacher recipe, on a tiny random Llama with a byte tokenizer."""

import json
import lzma
import random

import numpy as np
import pytest
import torch
from recipes.teacher import filters, plain, shards
from recipes.teacher.__main__ import main
from recipes.teacher.decoding import Slots, disagreement
from recipes.teacher.llama import Llama
from recipes.teacher.prompts import KINDS, Prompts
from recipes.teacher.scripts import DOCUMENT, END, START, STOP, STRETCHES, compile_scripts, transcript
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = [DOCUMENT, START, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(alphabet[:3])
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    shapes = {"input_layernorm": [96], "post_attention_layernorm": [96], "mlp.down_proj": [96, 40]}
    shapes |= {f"mlp.{name}_proj": [40, 96] for name in ("gate", "up")}
    shapes |= {f"self_attn.{name}_proj": [32 if name in "kv" else 96, 96] for name in "qkvo"}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()} | {"embed_tokens": [259, 96], "norm": [96]}
    weights = {f"model.{name}.weight": torch.randn(shape) * 0.1 + (len(shape) == 1) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 1e-5, "rope_theta": 100}
    config |= {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "topics.txt").write_text("tea\n" + "".join(f"a whale\t{kind}\n" for kind in KINDS))
    return folder


def test_fused_step_equals_plain_step(folder, fused_device):
    from recipes.teacher import fused

    torch.manual_seed(0)
    models = [Llama(folder, ops, fused_device, torch.float32, 80) for ops in (fused, plain)]
    cache = models[0].new_cache(5)[0].normal_()
    caches = [cache, cache.clone()]
    tokens, positions = torch.tensor([[5, 9, 200, 1, 77], [0, 1, 32, 33, 79]], device=fused_device)
    actual, expected = (model(tokens, positions, [cache]) for model, cache in zip(models, caches, strict=True))
    # On a GPU the kernel's products are TF32, with 10 bits of mantissa.
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2 if fused_device.type == "cuda" else 1e-4)
    torch.testing.assert_close(*caches)

    noise = torch.empty(8, plain.noise_width(2500)).exponential_()
    draw = [x.to(fused_device) for x in (torch.randn(8, 2500), torch.rand(8) + 0.5, torch.rand(8) * 0.1, noise)]
    assert torch.equal(fused.sample(*draw), plain.sample(*draw))


def test_check_notices_wrong_positions(folder):
    model, reference = (Llama(folder, plain, CPU, torch.float32, 32) for _ in range(2))
    assert disagreement(model, reference, list(range(30))) == (0, 0)
    model.rotary = model.rotary[:1].expand(32, -1, -1)
    assert disagreement(model, reference, list(range(30)))[0] > 0.02


def test_draws_follow_the_tempered_and_truncated_distribution():
    torch.manual_seed(0)
    count, tokens = 4000, [3, 3 + plain.LANES, 700, 9]
    logits = torch.full((count, 1100), -30.0)
    logits[:, tokens] = torch.tensor([0.5, 0.3, 0.2, 0.01]).log() / 2
    noise = torch.empty(count, plain.noise_width(1100)).exponential_()
    drawn = plain.sample(logits, torch.full((count,), 0.5), torch.full((count,), 0.05), noise)
    shares = [(drawn == token).float().mean().item() for token in tokens]
    assert shares[:3] == pytest.approx([0.5, 0.3, 0.2], abs=0.03)  # Four standard errors.
    assert shares[3] == 0


class Parrot(Llama):
    """After a colon says "ab?" and ends its turn; after an x says x for ever."""

    def __call__(self, tokens, positions, cache):
        return 1000 * torch.nn.functional.one_hot(self.successor[tokens], 259).float()


def test_slots_follow_their_scripts_and_are_reused(folder, tokenizer):
    model = Parrot(folder, plain, CPU, torch.float32, 48)
    model.successor = torch.full((259,), tokenizer.token_to_id(END))
    for before, after in (":a", "ab", "b?", "xx"):
        model.successor[tokenizer.token_to_id(before)] = tokenizer.token_to_id(after)
    cases = {
        f"«hint»U:<ask>«more»{END}A:<brief>{END}": f"U:ab?{END}A:ab?{END}",
        "x<ask>never": "x" * (1 + STRETCHES["ask"].cap),
        "1x<prose>never": "1" + "x" * 47,
        "no words<brief>!": "no words!",
        "forced": "forced",
    }
    slots, waiting, said = Slots(model, tokenizer, 2), compile_scripts(list(cases), tokenizer), []
    while len(waiting) or slots.busy.any():
        starting, waiting = np.split(waiting, [(~slots.busy).sum()])
        slots.start(starting)
        slots.advance(3)
        said += [transcript(row, tokenizer) for row in slots.collect()]
    assert sorted(said) == sorted(cases.values())


def test_every_script_is_well_formed(folder, tokenizer):
    prompts, rng = Prompts(folder / "topics.txt"), random.Random(0)
    scripts = [prompts.script(rng) for _ in range(5000)]
    for script in scripts:
        assert script.endswith(END) and f"user\n{END}" not in script
        assert not set("{}|¶") & set(script.replace(START, "").replace(END, "").replace(DOCUMENT, ""))
    for row in compile_scripts(scripts[:100], tokenizer):
        assert 0 <= row[0] < STOP
        assert "system" not in transcript(row[row >= 0], tokenizer)[:20]


def exchange(request, answer):
    return f"\n{START}user\n{request}{END}\n{START}assistant\n{answer}"


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Why?", f"Because.{END}"),
        ("What does the passage say?", f"It is about tea.{END}"),
        ("Who are you?", f"I am SmolLM.{END}"),
        ("What is tea?", "A drink."),
        ("What is tea?", f"A drink that{END}"),
        ("What is tea?", f"A dr\ufffdnk.{END}"),
        ("What is tea?", "Tea is a hot drink. " * 4 + END),
        ("Write a function.", f"```python\ndef f(:\n```{END}"),
    ],
)
def test_a_conversation_is_kept_up_to_its_first_bad_exchange(question, answer):
    good, bad, rng = exchange("Hi", f"Hello!{END}"), exchange(question, answer), random.Random(0)
    assert filters.record(bad, rng) is None
    assert [message["content"].lower() for message in filters.record(good + bad, rng)["messages"]] == ["hi", "hello!"]


def test_prose_is_cut_at_its_last_whole_sentence():
    text = " ".join(f"Room {i} holds {i + 50} chairs." for i in range(20))
    assert filters.record(f"{DOCUMENT}{text} Then Dr. Gray", random.Random(0)) == {"text": text}


def test_shards_drop_duplicates_and_stop_when_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "STREAM_BYTES", 1000)
    monkeypatch.setattr(shards, "MAX_FILE_BYTES", 2000)
    rng, out = random.Random(0), shards.Shards(tmp_path)
    lines = [rng.randbytes(150).hex().encode() + b"\n" for _ in range(100)]
    out.add([("chat", line) for line in lines for _ in range(2)])
    out.close()
    files = sorted(tmp_path.iterdir())
    assert out.full and len(files) == shards.MAX_FILES and all(file.stat().st_size < 2000 for file in files)
    read = b"".join(lzma.decompress(file.read_bytes()) for file in files).splitlines(keepends=True)
    assert read == lines[: len(read)]
    with pytest.raises(ValueError, match="already holds"):
        shards.Shards(tmp_path)


def test_the_command_runs_every_script(folder, tmp_path, capsys):
    main(f"--model {folder} --topics {folder}/topics.txt --out {tmp_path} --conversations 60 --check".split())
    assert "of 60 scripts" in capsys.readouterr().out
