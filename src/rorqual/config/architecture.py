"""The sizes of a model, under the names of config.json. Every `Config` that exists has passed validation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from rorqual.config import layout, rules
from rorqual.config.jsonfile import read_object
from rorqual.errors import ModelError

MAX_CONFIG_BYTES = 4 << 20


class Role(Enum):
    """What a layer attends to beside its window."""

    WINDOW = "window"  # nothing
    FULL = "full"  # its own selection of the entries that it writes
    REINDEX = "reindex"  # its own selection of the latest Full layer's entries
    REUSE = "reuse"  # the latest selection of the latest Full layer's entries


@dataclass(frozen=True)
class RopeScaling:
    """The YaRN blend of every layer with a ratio above 0."""

    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        rules.normalise(self, "rope_scaling.")


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    patch_size: int
    rope_theta: float
    downsample_ratio: int
    max_image_tokens: int
    min_pixels: int
    max_wh_ratio: float | None = None

    def __post_init__(self) -> None:
        rules.normalise(self, "vision_config.")
        rules.check_vision(self)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys of `text_config` and the special ids. The defaults leave an optional part out; none is a guess."""

    bos_token_id: int
    eos_token_id: int
    pad_token_id: int
    image_token_id: int = -1  # may be negative only without vision

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    rms_norm_eps: float
    max_position_embeddings: int
    initializer_range: float = 0.02

    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    o_groups: int
    sliding_window: int
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: RopeScaling

    compress_ratios: tuple[int, ...]
    kv_source_layer_ids: tuple[int, ...]
    index_source_layer_ids: tuple[int, ...]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    candidate_source_layer_id: int = -1  # negative: no pool
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0

    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    routed_scaling_factor: float
    swiglu_limit: float

    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float

    engram_layer_ids: tuple[int, ...] = ()
    engram_num_embeddings: tuple[int, ...] = ()
    engram_max_ngram_size: int = 1
    engram_vocab_size: int = 0
    engram_n_heads: int = 0
    engram_head_dim: int = 0
    engram_pad_token_id: int = 0
    engram_compressed_vocab_size: int = 0

    num_nextn_predict_layers: int = 0
    dspark_block_size: int = 0
    dspark_noise_token_id: int = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: int = 0
    dspark_n_routed_experts: int = 0
    dspark_num_experts_per_tok: int = 0

    vision: VisionConfig | None = None

    def __post_init__(self) -> None:
        rules.normalise(self, "")
        rules.check(self)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Config:
        """Read the released layout, refusing by name whatever this implementation does not compute."""
        text = layout.text_fields(document, cls)
        text["rope_scaling"] = RopeScaling(**layout.rope_fields(text["rope_scaling"], RopeScaling))
        if (vision := document.get("vision_config")) is not None:
            text["vision"] = VisionConfig(**layout.vision_fields(vision, VisionConfig))
        return cls(**text)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Config:
        document = read_object(Path(path), MAX_CONFIG_BYTES)
        try:
            return cls.from_dict(document)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """The released layout, ready for `json.dump`."""
        return layout.document(asdict(self))

    def ratio(self, layer: int) -> int:
        """Tokens to a main entry; 0 for window-only layers. Drafter stage s is layer `num_hidden_layers + s`."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

    def role(self, layer: int) -> Role:
        if self.ratio(layer) == 0:
            return Role.WINDOW
        if layer in self.kv_source_layer_ids:
            return Role.FULL
        return Role.REINDEX if layer in self.index_source_layer_ids else Role.REUSE

    def kv_source(self, layer: int) -> int:
        """The latest Full layer at or below `layer`, which must have one."""
        return max(source for source in self.kv_source_layer_ids if source <= layer)

    @property
    def decoder_start(self) -> int:
        """The decoder's first layer: the last KV source."""
        return max(self.kv_source_layer_ids, default=self.num_hidden_layers)

    @property
    def has_drafter(self) -> bool:
        return self.num_nextn_predict_layers > 0

    @property
    def engram_columns(self) -> int:
        """Table rows that a token reads in each Engram layer."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    @property
    def bytes_per_token(self) -> float:
        """Global KV: FP4 main entries with a scale byte for 16 values, and FP4 index keys with one for 32."""
        entry_bytes = self.head_dim // 2 + self.head_dim // 16 + self.index_head_dim // 2 + self.index_head_dim // 32
        return sum((entry_bytes / self.ratio(layer) for layer in self.kv_source_layer_ids), 0.0)
