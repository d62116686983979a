"""One layer: attention, then experts, each between a read and a write of the streams."""

import torch
from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.kernels.streams import Connection
from rorqual.model.attention import Attention
from rorqual.model.engram import Engram
from rorqual.model.experts import MixtureOfExperts
from rorqual.model.norm import Gain
from rorqual.model.streams import Streams


class Layer(nn.Module):
    def __init__(self, config: Config, index: int, experts: int, active: int) -> None:
        super().__init__()
        self.engram = Engram(config, index) if index in config.engram_layer_ids else None
        self.attn_norm = Gain(config.hidden_size)
        self.attn = Attention(config, index)
        self.hc_attn_fn, self.hc_attn_scale, self.hc_attn_base = _connection(config)
        self.ffn_norm = Gain(config.hidden_size)
        self.ffn = MixtureOfExperts(config, experts, active)
        self.hc_ffn_fn, self.hc_ffn_scale, self.hc_ffn_base = _connection(config)

    def forward(self, x: Tensor, streams: Streams, step: Step) -> None:
        """Update `streams`. `x` is their read through `attn_norm`, which the caller may need as well."""
        streams.write(self.attn(x, step)[:, None], Connection(self.hc_attn_fn, self.hc_attn_scale, self.hc_attn_base))
        x = streams.read(self.ffn_norm)
        streams.write(self.ffn(x, step), Connection(self.hc_ffn_fn, self.hc_ffn_scale, self.hc_ffn_base))


def _connection(config: Config) -> tuple[nn.Parameter, nn.Parameter, nn.Parameter]:
    mixes = config.hc_mult * (config.hc_mult + 2)
    fn = torch.empty(mixes, config.hc_mult * config.hidden_size)
    return nn.Parameter(fn), nn.Parameter(torch.empty(3)), nn.Parameter(torch.empty(mixes))
