"""Dense products. cuBLAS does the work; what is here keeps it in bf16 and away from copies of the activations."""

from typing import Any

import torch
from torch import Tensor

from rorqual.formats import Matrix


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices of one dtype, not rounded from fp32. Autograd can't pass through it."""
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return wide_product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_out, (needs_x, needs_weight) = d_out.to(x.dtype), ctx.needs_input_grad
        return d_out @ weight if needs_x else None, d_out.T @ x if needs_weight else None


def _each_group(x: Tensor, blocks: Tensor) -> Tensor:
    """[tokens, groups, a] times [groups, a, b], written straight into a contiguous [tokens, groups, b]."""
    out = x.new_empty(*x.shape[:2], blocks.shape[2])
    torch.bmm(x.transpose(0, 1), blocks, out=out.transpose(0, 1))
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: Tensor) -> Tensor:
        ctx.save_for_backward(x, blocks)
        return _each_group(x, blocks.mT)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, blocks = ctx.saved_tensors
        needs_x, needs_blocks = ctx.needs_input_grad
        d_blocks = torch.bmm(d_out.permute(1, 2, 0), x.transpose(0, 1)) if needs_blocks else None
        return _each_group(d_out, blocks) if needs_x else None, d_blocks


def linear(x: Tensor, *matrices: Matrix, wide: bool = False) -> Tensor:
    weights = [matrix.values().to(x.dtype) for matrix in matrices]
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)  # Far smaller than the products.
    return _WideLinear.apply(x, weight) if wide else torch.nn.functional.linear(x, weight)


def grouped_linear(x: Tensor, matrix: Matrix) -> Tensor:
    return _GroupedLinear.apply(x, matrix.values().to(x.dtype).unflatten(0, (x.shape[1], -1))).flatten(1)
