"""The values that a config may take. Every refusal names its key.

The upper limits lie far above the released sizes. They only keep a damaged file from hanging the loader.
"""

from __future__ import annotations

import json
from dataclasses import fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rorqual.errors import ModelError

if TYPE_CHECKING:
    from rorqual.config.architecture import Config, VisionConfig

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 20
MAX_HEADS = 4096
MAX_POSITIONS = 1 << 30
MAX_VOCABULARY = 1 << 24
MAX_TOTAL_EXPERTS = 1 << 18
GROUP = 32  # values that share a scale

_FP32_MIN, _FP32_MAX = 1.2e-38, 3.4e38
_ABOVE_ONE = (1.001, _FP32_MAX)  # a rotary base, whose logarithm is a divisor

# Inclusive limits by field name. A field that is not here is checked only if its part of the model is present.
_LIMITS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), (1, MAX_WIDTH)),
    **dict.fromkeys(("q_lora_rank", "o_lora_rank", "sliding_window"), (1, MAX_WIDTH)),
    **dict.fromkeys(("num_attention_heads", "o_groups"), (1, MAX_HEADS)),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), (1, MAX_POSITIONS)),
    **dict.fromkeys(("rope_theta", "compress_rope_theta"), _ABOVE_ONE),
    **dict.fromkeys(("factor", "beta_fast", "beta_slow", "routed_scaling_factor"), (_FP32_MIN, _FP32_MAX)),
    **dict.fromkeys(("swiglu_limit", "initializer_range"), (0, _FP32_MAX)),
    "vocab_size": (1, MAX_VOCABULARY),
    "num_hidden_layers": (1, MAX_LAYERS),
    "num_nextn_predict_layers": (0, 64),
    "qk_rope_head_dim": (2, MAX_WIDTH),
    "n_routed_experts": (1, 1 << 14),
    "rms_norm_eps": (_FP32_MIN, 1),
    "hc_eps": (0, 1),
    "hc_mult": (1, 64),
    "hc_sinkhorn_iters": (1, 1000),
    "patch_size": (1, 256),
    "downsample_ratio": (1, 64),
    "max_image_tokens": (4, 1 << 20),  # the shortest span: start, one cell, newline, end
    "min_pixels": (0, 1 << 28),
    "max_wh_ratio": (_FP32_MIN, _FP32_MAX),
}


def show(value: object) -> str:
    """A value as the file spells it, cut to fit in a message."""
    try:
        text = json.dumps(value, default=repr)
    except (RecursionError, TypeError, ValueError):
        return f"an unprintable {type(value).__name__}"
    return text if len(text) <= 80 else text[:77] + "..."


def normalise(section: Any, prefix: str) -> None:
    """Give each number and list of a frozen dataclass its declared type, and check its limits."""
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if field.type == "int":
            value = _integer(key, value)
        elif field.type == "float" or (field.type == "float | None" and value is not None):
            value = _real(key, value)
        elif field.type == "tuple[int, ...]":
            if not isinstance(value, list | tuple):
                raise ModelError(f"{key} must be a list of whole numbers, not {show(value)}.")
            value = tuple(_integer(f"{key}[{place}]", item) for place, item in enumerate(value))
        if field.name in _LIMITS and value is not None:
            _within(key, value, *_LIMITS[field.name])
        object.__setattr__(section, field.name, value)


def check(config: Config) -> None:
    """Refuse values that are each in range but do not make a model together."""
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        _token_id(config, key)
    if config.vision is not None:
        _token_id(config, "image_token_id")
    _check_widths(config)
    _check_roles(config)
    _within("num_experts_per_tok", config.num_experts_per_tok, 1, config.n_routed_experts)
    if config.n_routed_experts * config.num_hidden_layers > MAX_TOTAL_EXPERTS:
        raise ModelError(f"n_routed_experts times num_hidden_layers must be at most {MAX_TOTAL_EXPERTS:,}.")
    if config.index_source_layer_ids:
        _check_indexer(config)
    if config.candidate_source_layer_id >= 0:
        _check_pool(config)
    if config.engram_layer_ids:
        _check_engram(config)
    if config.has_drafter:
        _check_drafter(config)


def check_vision(vision: VisionConfig) -> None:
    reason = "each of the num_attention_heads heads rotates pairs of channels by row and by column"
    _multiple("vision_config.hidden_size", vision.hidden_size, 4 * vision.num_attention_heads, reason)


def _check_widths(config: Config) -> None:
    for key in ("hidden_size", "moe_intermediate_size", "head_dim"):
        _grouped(config, key)
    _multiple("qk_rope_head_dim", config.qk_rope_head_dim, 2, "channels are rotated in pairs")
    _fits_rotation(config, "head_dim")
    _multiple("num_attention_heads", config.num_attention_heads, config.o_groups, "they are split into o_groups")


def _check_roles(config: Config) -> None:
    layers, ratios = config.num_hidden_layers, config.compress_ratios
    if len(ratios) < layers:
        raise ModelError(f"compress_ratios has {len(ratios)} entries, but num_hidden_layers is {layers}.")
    if any(ratios[layers:]):
        raise ModelError(f"compress_ratios must be 0 after the first num_hidden_layers ({layers}) entries.")
    for key in ("kv_source_layer_ids", "index_source_layer_ids"):
        for layer in _layer_ids(config, key):
            if ratios[layer] == 0:
                raise ModelError(f"{key} has layer {layer}, which is window-only: compress_ratios[{layer}] is 0.")
    for layer in config.kv_source_layer_ids:
        if layer not in config.index_source_layer_ids:
            raise ModelError(f"Layer {layer} is in kv_source_layer_ids, so it must be in index_source_layer_ids too.")
    for layer, ratio in enumerate(ratios[:layers]):
        _within(f"compress_ratios[{layer}]", ratio, 0, 1024)
        if ratio == 0:
            continue
        if layer < min(config.kv_source_layer_ids, default=layers):
            raise ModelError(
                f"compress_ratios[{layer}] is {ratio}, but kv_source_layer_ids has no layer at or below it."
            )
        if ratio != ratios[source := config.kv_source(layer)]:
            raise ModelError(
                f"compress_ratios[{layer}] is {ratio}, but that layer reads the entries of layer {source} "
                f"(kv_source_layer_ids), whose ratio is {ratios[source]}."
            )


def _check_indexer(config: Config) -> None:
    _within("index_n_heads", config.index_n_heads, 1, MAX_HEADS)
    _within("index_topk", config.index_topk, 1, MAX_WIDTH)
    _grouped(config, "index_head_dim")
    _fits_rotation(config, "index_head_dim")


def _check_pool(config: Config) -> None:
    source, blocks, size = config.candidate_source_layer_id, config.candidate_topk_blocks, config.candidate_block_size
    if source not in config.index_source_layer_ids:
        raise ModelError(f"candidate_source_layer_id is {source}, which is not in index_source_layer_ids.")
    _within("candidate_topk_blocks", blocks, 1, MAX_WIDTH)
    _within("candidate_block_size", size, 1, 1 << 16)
    for layer in config.index_source_layer_ids:
        if layer > source and config.ratio(layer) != config.ratio(source):
            raise ModelError(
                f"Layer {layer} selects from the pool of candidate_source_layer_id {source}, "
                f"but their compress_ratios differ: {config.ratio(layer)} and {config.ratio(source)}."
            )
    if (smallest := (blocks - 1) * size + 1) < config.index_topk:
        raise ModelError(
            f"candidate_topk_blocks {blocks} of candidate_block_size {size} may hold only {smallest} entries, "
            f"fewer than index_topk {config.index_topk}."
        )


def _check_engram(config: Config) -> None:
    layers, tables = _layer_ids(config, "engram_layer_ids"), config.engram_num_embeddings
    if len(tables) != len(layers):
        raise ModelError(f"engram_num_embeddings has {len(tables)} entries, but engram_layer_ids has {len(layers)}.")
    for place, rows in enumerate(tables):
        _within(f"engram_num_embeddings[{place}]", rows, 1, 1 << 48)
    _within("engram_max_ngram_size", config.engram_max_ngram_size, 2, 32)
    _within("engram_n_heads", config.engram_n_heads, 1, 256)
    _within("engram_vocab_size", config.engram_vocab_size, 1, 1 << 34)
    _within("engram_compressed_vocab_size", config.engram_compressed_vocab_size, 1, config.vocab_size)
    _grouped(config, "engram_head_dim")
    _token_id(config, "engram_pad_token_id")


def _check_drafter(config: Config) -> None:
    if not _layer_ids(config, "dspark_target_layer_ids"):
        raise ModelError("dspark_target_layer_ids is empty, but num_nextn_predict_layers asks for a drafter.")
    _within("dspark_block_size", config.dspark_block_size, 1, 1024)
    _within("dspark_markov_rank", config.dspark_markov_rank, 1, MAX_WIDTH)
    _within("dspark_n_routed_experts", config.dspark_n_routed_experts, 1, 4096)
    _within("dspark_num_experts_per_tok", config.dspark_num_experts_per_tok, 1, config.dspark_n_routed_experts)
    _token_id(config, "dspark_noise_token_id")


def _integer(key: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise ModelError(f"{key} must be a whole number, not {show(value)}.")
    return value


def _real(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= _FP32_MAX:
        raise ModelError(f"{key} must be a finite number, not {show(value)}.")
    return float(value)


def _within(key: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ModelError(f"{key} is {show(value)}, but it must be from {low:,} to {high:,}.")


def _multiple(key: str, value: int, unit: int, reason: str) -> None:
    if value % unit:
        raise ModelError(f"{key} is {value}, but it must be a multiple of {unit}, because {reason}.")


def _grouped(config: Config, key: str) -> None:
    _within(key, getattr(config, key), 1, MAX_WIDTH)
    _multiple(key, getattr(config, key), GROUP, "that many values share a scale")


def _fits_rotation(config: Config, key: str) -> None:
    if config.qk_rope_head_dim > (width := getattr(config, key)):
        raise ModelError(f"qk_rope_head_dim is {config.qk_rope_head_dim}, more than the {key} ({width}) it is part of.")


def _token_id(config: Config, key: str) -> None:
    if not 0 <= (token := getattr(config, key)) < config.vocab_size:
        raise ModelError(f"{key} is {show(token)}, which is not an id of the {config.vocab_size} in vocab_size.")


def _layer_ids(config: Config, key: str) -> tuple[int, ...]:
    layers: tuple[int, ...] = getattr(config, key)
    for place, layer in enumerate(layers):
        _within(f"{key}[{place}]", layer, 0, config.num_hidden_layers - 1)
    if any(low >= high for low, high in pairwise(layers)):
        raise ModelError(f"{key} is {show(layers)}, but it must be in increasing order, without repeats.")
    return layers
