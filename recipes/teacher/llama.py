"""A Llama with tied embeddings that takes one token a slot, each at its own position, over a static cache."""

import json
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor


class Llama:
    """`ops` is the module `plain` or `fused`."""

    def __init__(self, folder: Path, ops: ModuleType, device: torch.device, dtype: torch.dtype, capacity: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] != "llama" or not config["tie_word_embeddings"] or config.get("rope_scaling"):
            raise ValueError(f"{folder} must hold a Llama with tied embeddings and unscaled rotary positions")
        self.ops, self.capacity = ops, capacity
        self.eps, self.groups = config["rms_norm_eps"], config["num_key_value_heads"]
        self.dim = config["hidden_size"] // config["num_attention_heads"]
        weights = load_file(folder / "model.safetensors")

        def join(prefix: str, *names: str) -> Tensor:
            return torch.cat([weights[f"model.{prefix}{name}.weight"].to(device, dtype) for name in names])

        self.embedding, self.norm = join("", "embed_tokens"), join("", "norm")
        self.layers = [
            (
                join(f"layers.{i}.", "input_layernorm"),
                join(f"layers.{i}.self_attn.", "q_proj", "k_proj", "v_proj"),
                join(f"layers.{i}.self_attn.", "o_proj"),
                join(f"layers.{i}.", "post_attention_layernorm"),
                join(f"layers.{i}.mlp.", "gate_proj", "up_proj"),
                join(f"layers.{i}.mlp.", "down_proj"),
            )
            for i in range(config["num_hidden_layers"])
        ]
        angles = torch.arange(capacity)[:, None] * config["rope_theta"] ** (-torch.arange(0, self.dim, 2) / self.dim)
        cos, sin = angles.cos(), angles.sin()
        self.rotary = torch.cat([cos, cos, -sin, sin], 1).view(capacity, 2, self.dim).to(device)

    def new_cache(self, slots: int) -> list[Tensor]:
        return [self.embedding.new_zeros(2, slots, self.groups, self.capacity, self.dim) for _ in self.layers]

    def __call__(self, tokens: Tensor, positions: Tensor, cache: list[Tensor]) -> Tensor:
        """tokens, positions [slots] int64 -> logits [slots, vocabulary]."""
        ops, update = self.ops, F.embedding(tokens, self.embedding)
        residual = torch.zeros_like(update, dtype=torch.float32)
        for (norm, qkv, out, mlp_norm, gate_up, down), past in zip(self.layers, cache, strict=True):
            x = ops.add_norm(residual, update, norm, self.eps)
            update = F.linear(ops.attend(F.linear(x, qkv), past, positions, self.rotary), out)
            x = ops.add_norm(residual, update, mlp_norm, self.eps)
            update = F.linear(ops.swiglu(F.linear(x, gate_up)), down)
        return F.linear(ops.add_norm(residual, update, self.norm, self.eps), self.embedding)
