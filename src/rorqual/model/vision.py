"""The vision transformer, and the aligner that turns its patches into the language model's embeddings.

Nothing here is quantised or cached, so it is plain PyTorch on every device. No image sees another.
The transformer is first trained without this language model (report §4.2.2).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rorqual.config import VisionConfig
from rorqual.formats.floats import widen
from rorqual.kernels.norm import norm
from rorqual.model.norm import Gain

EPS = 1e-6


class Linear(nn.Linear):
    """Works in the input's dtype, whatever the weights are kept in."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class PatchEmbedding(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.proj = Linear(3 * config.patch_size**2, config.hidden_size)


class PatchAttention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.wqkv = Linear(config.hidden_size, 3 * config.hidden_size)
        self.wo = Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        """Every patch of `x` [images, patches, width] attends to its image. `angles` is [patches, head width / 2]."""
        q, k, v = self.wqkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v)
        return self.wo.forward(heads.transpose(1, 2).flatten(2))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Unlike the language model, this pairs each channel with the one half a head away."""
    (u, v), cos, sin = widen(x).chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat((u * cos - v * sin, u * sin + v * cos), -1).to(x.dtype)


class PatchMLP(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.w1 = Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.w2 = Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1(x).chunk(2, -1)
        return self.w2.forward(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1, self.attn = Gain(config.hidden_size), PatchAttention(config)
        self.norm2, self.mlp = Gain(config.hidden_size), PatchMLP(config)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attn.forward(norm(x, self.norm1.weight, EPS), angles)
        return x + self.mlp.forward(norm(x, self.norm2.weight, EPS))


class VisionTransformer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = PatchEmbedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = Gain(config.hidden_size)

    def forward(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        """[images, rows * columns, pixels] to [images, rows, columns, width]."""
        head = self.config.hidden_size // self.config.num_attention_heads
        omega = 1 / self.config.rope_theta ** (4 * torch.arange(head // 4, dtype=torch.float32) / head)
        row_and_column = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
        angles = (row_and_column[:, :, None] * omega).flatten(1).to(patches.device, non_blocking=True)
        x = self.patch_embed.proj(patches)
        for block in self.blocks:
            x = block(x, angles)
        return norm(x, self.norm.weight, EPS).unflatten(1, grid)


class Aligner(nn.Module):
    def __init__(self, config: VisionConfig, width: int) -> None:
        super().__init__()
        self.cell = config.downsample_ratio
        self.w1 = Linear(config.hidden_size * self.cell**2, width)
        self.w2 = Linear(width, width)

    def forward(self, patches: Tensor) -> Tensor:
        """[images, rows, columns, vision width] to the same with one embedding for each square cell of patches."""
        cell = self.cell
        padded = functional.pad(patches, (0, 0, 0, -patches.shape[2] % cell, 0, -patches.shape[1] % cell))
        cells = padded.unfold(1, cell, cell).unfold(2, cell, cell).flatten(3)  # Channel, then row, then column.
        return self.w2.forward(functional.gelu(self.w1(cells)))
