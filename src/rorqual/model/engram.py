"""Engram: a large table of n-gram embeddings, added to the streams before a layer's attention.

The table is FP8 (report §3.1.3). Unlike the original Engram, it is followed by no convolution.
"""

import torch
from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.formats import Matrix, Storage
from rorqual.kernels.engram import IMAGE_CLASS
from rorqual.model.ngrams import hash_constants


class NgramHasher(nn.Module):
    """From token ids to table rows. None of its constants is in the checkpoint; see `ngrams.py`."""

    classes: Tensor
    multipliers: Tensor
    primes: Tensor
    offsets: Tensor

    def __init__(self, config: Config, classes: Tensor) -> None:
        super().__init__()
        self.pad_class = int(classes[config.engram_pad_token_id])
        self.register_buffer("classes", classes, persistent=False)
        with torch.device(classes.device):
            constants = zip(*(hash_constants(config, layer) for layer in config.engram_layer_ids), strict=True)
        for name, by_layer in zip(("multipliers", "primes", "offsets"), constants, strict=True):
            self.register_buffer(name, torch.stack(by_layer).to(classes.device), persistent=False)

    def classes_of(self, token_ids: Tensor, is_image: Tensor) -> Tensor:
        return self.classes.index_select(0, token_ids).masked_fill_(is_image != 0, IMAGE_CLASS)

    def forward(self, token_ids: Tensor, step: Step) -> dict[int, Tensor]:
        """For each Engram layer, the rows that each token reads: int64 [tokens, columns]."""
        ring, history = step.memory.rings.history, step.memory.history
        history[ring.first_fresh : ring.first_fresh + len(step)] = self.classes_of(token_ids, step.tokens.is_image)
        recent = step.ops.look_back(ring, step.uncut_tokens, step.config.engram_max_ngram_size)
        constants = zip(self.multipliers, self.primes, self.offsets, strict=True)
        rows = [step.ops.hash_ngrams(history, recent, layer, self.pad_class) for layer in constants]
        return dict(zip(step.config.engram_layer_ids, rows, strict=True))


class Engram(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
        streams, width = config.hc_mult, config.hidden_size
        self.embed = Matrix(Storage.FP8_ROW, rows, config.engram_head_dim)
        self.wkv = Matrix(Storage.FP8, (streams + 1) * width, config.engram_columns * config.engram_head_dim)
        self.q_weight = nn.Parameter(torch.ones(streams, width))
        self.k_weight = nn.Parameter(torch.ones(streams, width))

    def forward(self, streams: Tensor, rows: Tensor, step: Step) -> Tensor:
        """[tokens, streams, width] to the same."""
        ops, gains = step.ops, (self.q_weight, self.k_weight)
        memory = ops.linear(ops.fetch_rows(self.embed, rows, streams.dtype), self.wkv)
        memory = memory.unflatten(1, (-1, streams.shape[-1]))
        return ops.gate_streams(streams, memory, gains, step.tokens.is_image, step.config.rms_norm_eps)
