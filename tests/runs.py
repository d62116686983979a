"""A few KB of data of every kind, and a recipe that runs every kind of stage in seconds."""

import json
import random

import PIL.Image
from safetensors.torch import load_file

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}

MICRO = """
extend = "tiny"

[model]
vocab_size = 300
hidden_size = 32
num_hidden_layers = 2
num_attention_heads = 1
o_groups = 1
sliding_window = 4
compress_ratios = [2, 1]
kv_source_layer_ids = [0, 1]
index_source_layer_ids = [0, 1]
candidate_source_layer_id = 1
hc_mult = 2
hc_sinkhorn_iters = 2
n_routed_experts = 3
engram_vocab_size = 20
engram_n_heads = 1
dspark_target_layer_ids = [1]
dspark_block_size = 3
dspark_n_routed_experts = 3

[run]
held_out = 0.1
log_steps = 2
validation_batches = 1

[defaults]
length = 64
sequences = 1
pairs = 8
sample_tokens = 4
sample_steps = 2
"""


def micro_recipe(path, *stages, extra=""):
    """Each stage is a name and its keys as TOML. Only those stages run."""
    order = json.dumps([name for name, _ in stages])
    tables = "".join(f'[[stage]]\nname = "{name}"\n{keys.replace("; ", chr(10))}\n' for name, keys in stages)
    path.write_text(f"order = {order}\n{MICRO.replace('[run]', '[run]' + chr(10) + extra)}\n{tables}")
    return path


def write_data(directory):
    """text.txt, chat.jsonl, and pictures.jsonl with pictures of two shapes."""
    draw = random.Random(0)
    animals, deeds = ["whale", "seal", "crab", "gull"], ["swims", "dives", "sleeps", "eats"]
    sentences = [f"The {draw.choice(animals)} {draw.choice(deeds)} in the sea." for _ in range(150)]
    (directory / "text.txt").write_text(" ".join(sentences))

    def line(question, answer):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": turns}) + "\n"

    asked = [draw.choice(animals) for _ in range(40)]
    (directory / "chat.jsonl").write_text("".join(line(f"Where is the {a}?", f"The {a} is at sea.") for a in asked))
    pictures = []
    for number in range(60):
        name = list(COLOURS)[number % 3]
        shade = tuple(value + draw.randrange(-25, 25) for value in COLOURS[name])
        PIL.Image.new("RGB", (28, 28) if number % 4 else (56, 14), shade).save(directory / f"{number}.png")
        pictures.append(line([{"type": "image_url", "image_url": {"url": f"{number}.png"}}], f"It is {name}."))
    (directory / "pictures.jsonl").write_text("".join(pictures))
    return directory


def checkpoints(run):
    return sorted((run / "checkpoints").glob("stage-*"))


def state(run, place=-1):
    return {name: tensor.clone() for name, tensor in load_file(checkpoints(run)[place] / "state.safetensors").items()}


def files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
