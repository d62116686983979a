"""The residual streams of a step's tokens (single-pass mHC).

A sublayer reads a weighted sum of the streams, with weights that the sublayer *before* it chose. It writes its output
to all of them, and mixes them. A write is held back until the next read, so that both are one kernel.
"""

import torch
from torch import Tensor

from rorqual.cache.step import Step
from rorqual.kernels.streams import Connection, collapse
from rorqual.model.norm import Gain


class Streams:
    def __init__(self, embeddings: Tensor, step: Step) -> None:
        """Every stream starts as the token's embedding, [tokens, width], and the first read takes stream 0."""
        self._ops, self._config = step.ops, step.config
        self._values = embeddings[:, None].repeat(1, step.config.hc_mult, 1)
        wide = torch.promote_types(embeddings.dtype, torch.float32)
        self._weights = torch.eye(1, step.config.hc_mult, dtype=wide, device=embeddings.device).repeat(len(step), 1)
        self._held: tuple[Tensor, Connection] | None = None

    def read(self, gain: Gain) -> Tensor:
        """A sublayer's normalised input, [tokens, width]."""
        x = self._settle(gain.weight)
        if x is None:
            x = self._ops.read_streams(self._values, self._weights, gain.weight, self._config.rms_norm_eps)
        return x

    def write(self, terms: Tensor, connection: Connection) -> None:
        """Take a sublayer's output, as terms [tokens, terms, width] that add up to it."""
        assert self._held is None
        self._held = terms, connection

    @property
    def values(self) -> Tensor:
        """[tokens, streams, width]"""
        self._settle(None)
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        assert self._held is None
        self._values = values

    def collapsed(self) -> Tensor:
        """What the next read would normalise."""
        return collapse(self.values, self._weights)

    def narrow(self, tokens: Tensor | slice) -> None:
        """Go on with these tokens only."""
        self._values = self.values[tokens]
        self._weights = self._weights[tokens]

    def _settle(self, gain: Tensor | None) -> Tensor | None:
        if self._held is None:
            return None
        self._values, self._weights, x = self._ops.write_streams(self._values, *self._held, gain, self._config)
        self._held = None
        return x
