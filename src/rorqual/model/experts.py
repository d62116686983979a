"""The mixture of experts: a few routed experts for each token, and one that all tokens share.

A router selects with a bias, one for text and one for images, and weighs the experts without it (report §2.1.1).
"""

import torch
from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.formats import Matrix, Storage
from rorqual.kernels.experts import SwiGLU


class Router(Matrix):
    """The matrix that scores the experts, and the biases that balance their load for text and for images."""

    bias: Tensor
    bias_vl: Tensor

    def __init__(self, experts: int, width: int) -> None:
        super().__init__(Storage.BF16, experts, width)
        self.register_buffer("bias", torch.zeros(experts))
        self.register_buffer("bias_vl", torch.zeros(experts))


class Experts(nn.Module):
    """One expert, or a stack of `count`."""

    def __init__(self, config: Config, storage: Storage, count: int | None = None) -> None:
        super().__init__()
        self.limit, self.partial = config.swiglu_limit, False
        self.w1 = Matrix(storage, config.moe_intermediate_size, config.hidden_size, count)
        self.w3 = Matrix(storage, config.moe_intermediate_size, config.hidden_size, count)
        self.w2 = Matrix(storage, config.hidden_size, config.moe_intermediate_size, count)

    @property
    def swiglu(self) -> SwiGLU:
        return SwiGLU(gate=self.w1, up=self.w3, down=self.w2, limit=self.limit, partial=self.partial)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, shared: SwiGLU, step: Step) -> Tensor:
        """For a stack. Offloading and sharding put modules of their own in its place."""
        return step.ops.experts(x, chosen, weights, self.swiglu, shared)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Config, experts: int, active: int) -> None:
        super().__init__()
        self.active = active
        self.gate = Router(experts, config.hidden_size)
        self.experts: nn.Module = Experts(config, Storage.FP4, experts)
        self.shared_experts = Experts(config, Storage.FP8)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, width] to the terms of the output, [tokens, active + 1, width]."""
        biases, total = (self.gate.bias, self.gate.bias_vl), step.config.routed_scaling_factor
        logits, chosen, weights = step.ops.score_and_route(
            x, self.gate, biases, step.tokens.is_image, self.active, total
        )
        if step.observer is not None:
            step.observer.routed(step, self.gate, logits, chosen)
        return self.experts.forward(x, chosen, weights, self.shared_experts.swiglu, step)
