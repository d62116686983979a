"""The gain of an RMS norm. Most norms run inside a neighbouring kernel, which is handed the gain."""

import torch
from torch import nn


class Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
