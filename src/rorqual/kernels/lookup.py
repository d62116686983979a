"""Rows of a float table."""

import torch
from torch import Tensor
from torch.nn import functional

MIN_ROWS = 4096
"""PyTorch adds an embedding's gradient with atomics if the table has only a few rows for each multiprocessor."""


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """[height, width] and [...] to [..., width], with a gradient that repeats bit for bit."""
    if len(table) < MIN_ROWS and table.is_cuda and table.requires_grad and torch.is_grad_enabled():
        table = functional.pad(table, (0, 0, 0, MIN_ROWS - len(table)))
    return functional.embedding(rows, table)
