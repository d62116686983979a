"""Every tensor that a checkpoint stores for a config: its name, its safetensors dtype and its stored shape."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from rorqual.config import Config, Role, VisionConfig
from rorqual.config.rules import GROUP

# Quantised values and scales are handed over as plain bytes: only `rorqual.formats` knows their bits.
TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.uint8,
    "F8_E8M0": torch.uint8,
    "I8": torch.uint8,
    # Only the state of a training run has these.
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "BOOL": torch.bool,
}


class TensorSpec(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]  # as stored: FP4 has half its columns

    @property
    def torch_dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def check_rows(self, start: int, stop: int, out: torch.Tensor) -> None:
        """Assert that `out` can take rows start … stop − 1 as they are stored."""
        assert 0 <= start <= stop <= self.shape[0], (self, start, stop)
        assert out.shape == (stop - start, *self.shape[1:]) and out.dtype == self.torch_dtype, (self, out.shape)
        assert out.is_contiguous()


def tensor_specs(config: Config) -> dict[str, TensorSpec]:
    """The stored tensors by name, `.scale` siblings included, in the order of the forward pass."""
    return dict(_all_specs(config))


@functools.lru_cache(maxsize=2)
def _all_specs(config: Config) -> dict[str, TensorSpec]:
    """The released model has 96,000, and planning asks several times."""
    return {spec.name: spec for spec in _model(config)}


def is_drafter_tensor(name: str) -> bool:
    return name.startswith("mtp.")


def is_vision_tensor(name: str) -> bool:
    return name.startswith(("vision.", "aligner."))


def is_image_only_tensor(name: str) -> bool:
    """The language model's own tensors that text never reads."""
    return name in ("image_start", "image_end", "image_newline") or name.endswith(".gate.bias_vl")


def _model(config: Config) -> Iterator[TensorSpec]:
    d = config.hidden_size
    if config.vision is not None:
        yield from _vision(config.vision, d)
    yield _bf16("embed.weight", config.vocab_size, d)
    for layer in range(config.num_hidden_layers):
        if layer in config.engram_layer_ids:
            yield from _engram(config, f"layers.{layer}.engram", layer)
        yield from _layer(config, f"layers.{layer}", config.n_routed_experts)
        yield from _global_attention(config, f"layers.{layer}.attn", layer)
    yield _bf16("norm.weight", d)
    yield _bf16("head.weight", config.vocab_size, d)
    if config.has_drafter:
        yield from _drafter(config)


def _layer(config: Config, prefix: str, experts: int) -> Iterator[TensorSpec]:
    d, n, f = config.hidden_size, config.hc_mult, config.moe_intermediate_size
    for sublayer in ("attn", "ffn"):
        yield _f32(f"{prefix}.hc_{sublayer}_fn", n * (n + 2), n * d)
        yield _f32(f"{prefix}.hc_{sublayer}_base", n * (n + 2))
        yield _f32(f"{prefix}.hc_{sublayer}_scale", 3)
        yield _bf16(f"{prefix}.{sublayer}_norm.weight", d)
    yield from _attention(config, f"{prefix}.attn")
    yield _bf16(f"{prefix}.ffn.gate.weight", experts, d)
    yield _f32(f"{prefix}.ffn.gate.bias", experts)
    yield _f32(f"{prefix}.ffn.gate.bias_vl", experts)
    maps = (("w1", f, d), ("w2", d, f), ("w3", f, d))
    for name, rows, columns in maps:
        yield from _fp8(f"{prefix}.ffn.shared_experts.{name}", rows, columns)
    for expert in range(experts):
        for name, rows, columns in maps:
            yield from _fp4(f"{prefix}.ffn.experts.{expert}.{name}", rows, columns)


def _attention(config: Config, prefix: str) -> Iterator[TensorSpec]:
    d, heads_width = config.hidden_size, config.num_attention_heads * config.head_dim
    output_rank = config.o_groups * config.o_lora_rank
    yield _f32(f"{prefix}.attn_sink", config.num_attention_heads)
    yield from _fp8(f"{prefix}.wq_a", config.q_lora_rank, d)
    yield _bf16(f"{prefix}.q_norm.weight", config.q_lora_rank)
    yield from _fp8(f"{prefix}.wq_b", heads_width, config.q_lora_rank)
    yield from _fp8(f"{prefix}.wkv", config.head_dim, d)
    yield _bf16(f"{prefix}.kv_norm.weight", config.head_dim)
    yield from _fp8(f"{prefix}.wo_a", output_rank, heads_width // config.o_groups)
    yield from _fp8(f"{prefix}.wo_b", d, output_rank)


def _global_attention(config: Config, prefix: str, layer: int) -> Iterator[TensorSpec]:
    d, c, role = config.hidden_size, config.head_dim, config.role(layer)
    if role is Role.FULL:
        yield _bf16(f"{prefix}.compressor.wkv.weight", c, d)
        if config.ratio(layer) > 1:
            yield _bf16(f"{prefix}.compressor.wgate.weight", c, d)
        yield _bf16(f"{prefix}.compressor.norm.weight", c)
        yield _bf16(f"{prefix}.indexer.wk.weight", config.index_head_dim, c)
        yield _bf16(f"{prefix}.indexer.k_norm.weight", config.index_head_dim)
    if role in (Role.FULL, Role.REINDEX):
        yield from _fp8(f"{prefix}.indexer.wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        yield _bf16(f"{prefix}.indexer.weights_proj.weight", config.index_n_heads, d)


def _engram(config: Config, prefix: str, layer: int) -> Iterator[TensorSpec]:
    d, n, width = config.hidden_size, config.hc_mult, config.engram_head_dim
    rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
    yield TensorSpec(f"{prefix}.embed.weight", "F8_E4M3", (rows, width))
    yield TensorSpec(f"{prefix}.embed.scale", "F8_E8M0", (rows, width // GROUP))
    yield from _fp8(f"{prefix}.wkv", (n + 1) * d, config.engram_columns * width)
    yield _bf16(f"{prefix}.q_weight", n, d)
    yield _bf16(f"{prefix}.k_weight", n, d)


def _drafter(config: Config) -> Iterator[TensorSpec]:
    d, rank, last = config.hidden_size, config.dspark_markov_rank, f"mtp.{config.num_nextn_predict_layers - 1}"
    yield from _fp8("mtp.0.main_proj", d, len(config.dspark_target_layer_ids) * d)
    yield _bf16("mtp.0.main_norm.weight", d)
    for stage in range(config.num_nextn_predict_layers):
        yield from _layer(config, f"mtp.{stage}", config.dspark_n_routed_experts)
    yield _bf16(f"{last}.norm.weight", d)
    yield _bf16(f"{last}.markov_head.embed.weight", config.vocab_size, rank)
    yield _bf16(f"{last}.markov_head.head.weight", config.vocab_size, rank)
    yield _bf16(f"{last}.confidence_head.proj.weight", 1, d + rank)


def _vision(vision: VisionConfig, d: int) -> Iterator[TensorSpec]:
    width = vision.hidden_size
    yield from _biased("vision.patch_embed.proj", width, 3 * vision.patch_size**2)
    for block in range(vision.num_hidden_layers):
        prefix = f"vision.blocks.{block}"
        yield _bf16(f"{prefix}.norm1.weight", width)
        yield from _biased(f"{prefix}.attn.wqkv", 3 * width, width)
        yield from _biased(f"{prefix}.attn.wo", width, width)
        yield _bf16(f"{prefix}.norm2.weight", width)
        yield _bf16(f"{prefix}.mlp.w1.weight", 2 * vision.intermediate_size, width)
        yield _bf16(f"{prefix}.mlp.w2.weight", width, vision.intermediate_size)
    yield _bf16("vision.norm.weight", width)
    yield from _biased("aligner.w1", d, width * vision.downsample_ratio**2)
    yield from _biased("aligner.w2", d, d)
    for name in ("image_start", "image_end", "image_newline"):
        yield _bf16(name, d)


def _bf16(name: str, *shape: int) -> TensorSpec:
    return TensorSpec(name, "BF16", shape)


def _f32(name: str, *shape: int) -> TensorSpec:
    return TensorSpec(name, "F32", shape)


def _biased(prefix: str, rows: int, columns: int) -> Iterator[TensorSpec]:
    yield _bf16(f"{prefix}.weight", rows, columns)
    yield _bf16(f"{prefix}.bias", rows)


def _fp8(prefix: str, rows: int, columns: int) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{prefix}.weight", "F8_E4M3", (rows, columns))
    yield TensorSpec(f"{prefix}.scale", "F8_E8M0", (math.ceil(rows / GROUP), math.ceil(columns / GROUP)))


def _fp4(prefix: str, rows: int, columns: int) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{prefix}.weight", "I8", (rows, columns // 2))
    yield TensorSpec(f"{prefix}.scale", "F8_E8M0", (rows, columns // GROUP))
