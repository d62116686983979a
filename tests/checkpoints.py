"""Small models with awkward shapes, and a writer of checkpoints in the released layout."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from rorqual.config import Config, RopeScaling, VisionConfig
from rorqual.model.ngrams import table_sizes
from rorqual.weights.schema import tensor_specs
from rorqual.weights.source import Source

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_CHECKPOINT = GOLDEN / "checkpoint"
INDEX = "model.safetensors.index.json"

_STORED_AS = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "I8": torch.int8}


def odd_config(**overrides) -> Config:
    """A model that shares the golden tokenizer, and almost no size with the golden or the released model.

    layer   0  1  2  3  4  5  6  7  8  9  10  11  12
    ratio   0  3  3  3  4  4  0  1  1  1  1   1   1
    role    W  F  u  i  F  u  W  F  u  i  u   u   i      (Window, Full, reindex, reuse; layer 7 builds the pool)
    """
    values = {
        "hidden_size": 96,
        "num_hidden_layers": 13,
        "num_attention_heads": 3,
        "head_dim": 128,
        "qk_rope_head_dim": 24,
        "q_lora_rank": 64,
        "o_lora_rank": 32,
        "o_groups": 3,
        "sliding_window": 5,
        "rope_theta": 5000,
        "compress_rope_theta": 40000,
        "rope_scaling": RopeScaling(factor=8, beta_fast=16, beta_slow=2, original_max_position_embeddings=512),
        "compress_ratios": (0, 3, 3, 3, 4, 4, 0, 1, 1, 1, 1, 1, 1),
        "kv_source_layer_ids": (1, 4, 7),
        "index_source_layer_ids": (1, 3, 4, 7, 9, 12),
        "index_n_heads": 5,
        "index_head_dim": 32,
        "index_topk": 7,
        "candidate_source_layer_id": 7,
        "candidate_topk_blocks": 5,
        "candidate_block_size": 3,
        "moe_intermediate_size": 64,
        "n_routed_experts": 7,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.25,
        "swiglu_limit": 2.0,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 7,
        "engram_layer_ids": (0, 2, 5),
        "engram_max_ngram_size": 3,
        "engram_vocab_size": 50,
        "engram_n_heads": 3,
        "engram_head_dim": 32,
        "num_nextn_predict_layers": 2,
        "dspark_block_size": 3,
        "dspark_target_layer_ids": (10, 12),
        "dspark_markov_rank": 32,
        "dspark_n_routed_experts": 5,
        "dspark_num_experts_per_tok": 1,
        "vision": VisionConfig(
            num_hidden_layers=1,
            hidden_size=32,
            num_attention_heads=2,
            intermediate_size=64,
            patch_size=8,
            rope_theta=1000,
            downsample_ratio=2,
            max_image_tokens=20,
            min_pixels=1024,
        ),
    } | overrides
    golden = Config.from_file(GOLDEN_CHECKPOINT / "config.json")
    config = replace(golden, **{"engram_num_embeddings": (1,) * len(values["engram_layer_ids"])} | values)
    if "engram_num_embeddings" in overrides:
        return config
    return replace(config, engram_num_embeddings=table_sizes(config))


def write_checkpoint(source: Source, directory: Path) -> Path:
    """Write a source with the golden tokenizer, a shard to a layer, and return the directory.

    The copy of a synthetic source has the same tensors, but its Engram classes are the tokenizer's.
    """
    directory.mkdir(parents=True, exist_ok=True)
    specs = tensor_specs(source.config)
    groups = {}
    for name in specs:
        parts = name.split(".")
        groups.setdefault(tuple(parts[:2]) if parts[0] in ("layers", "mtp") else (), []).append(name)
    shard_of = {}
    for number, names in enumerate(groups.values(), start=1):
        shard = f"model-{number:05}-of-{len(groups):05}.safetensors"
        tensors = {
            name: source.read(name, "cpu").view(_STORED_AS.get(specs[name].dtype, specs[name].torch_dtype))
            for name in names
        }
        save_file(tensors, directory / shard, metadata={"format": "pt"})
        shard_of |= dict.fromkeys(names, shard)
    total_size = sum(spec.nbytes for spec in specs.values())
    (directory / INDEX).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": shard_of}))
    (directory / "config.json").write_text(json.dumps(source.config.to_dict(), indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(GOLDEN_CHECKPOINT / name, directory / name)
    return directory
