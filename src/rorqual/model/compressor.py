"""The compressor of a Full layer: one latent for each group of `ratio` tokens."""

from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.formats import Matrix, Storage
from rorqual.model.norm import Gain


class Compressor(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer, self.ratio = layer, config.ratio(layer)
        self.wkv = Matrix(Storage.BF16, config.head_dim, config.hidden_size)
        self.wgate = Matrix(Storage.BF16, config.head_dim, config.hidden_size) if self.ratio > 1 else None
        self.norm = Gain(config.head_dim)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, width] to [tokens, head_dim]. Only the rows of tokens that end a group mean anything."""
        ops = step.ops
        if self.wgate is None:
            latent = ops.linear(x, self.wkv)
        else:
            # A group may have begun in an earlier step, so the projections go through a ring.
            ring, projections = step.memory.rings.group, step.memory.projections[self.layer]
            projections[ring.first_fresh : ring.first_fresh + len(x)] = ops.linear(x, self.wkv, self.wgate, wide=True)
            latent = ops.pool_groups(projections, ops.look_back(ring, step.tokens, self.ratio), x.dtype)
        return ops.norm(latent, self.norm.weight, step.config.rms_norm_eps)
