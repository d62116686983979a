"""Everything that a pass through the model reads and writes besides its weights."""

import abc
from dataclasses import dataclass

import torch
from torch import Tensor

from rorqual.config import Config, Role
from rorqual.formats import Q4I, Q4M, Q8, FloatRecords, Records
from rorqual.kernels.rings import Ring, Tokens
from rorqual.kernels.table import Kernels


@dataclass(frozen=True)
class Rings:
    """The shapes of the three kinds of short-lived state."""

    window: Ring
    group: Ring
    history: Ring

    @classmethod
    def of(cls, config: Config, slots: int, spare: int) -> "Rings":
        """With `spare` extra rows, a sequence can take back that many of its last tokens and lose nothing."""
        ratio = max((config.ratio(layer) for layer in full_layers(config)), default=1)
        order = config.engram_max_ngram_size if config.engram_layer_ids else 1
        return cls(*(Ring(slots, needed + spare) for needed in (config.sliding_window, ratio, order)))


def full_layers(config: Config) -> list[int]:
    return [layer for layer in range(config.num_hidden_layers) if config.role(layer) is Role.FULL]


class Memory(abc.ABC):
    """Rows of `entries` and `keys` are found through the page table, and all other rows through a ring."""

    config: Config
    ops: Kernels
    rings: Rings
    page_tokens: int
    page_table: Tensor
    """int32 [slots, pages]"""
    windows: list[Records]
    """For each layer, and then for each drafter stage if the drafter's context is kept."""
    entries: dict[int, Records]
    """Main entries, for each Full layer."""
    keys: dict[int, Records]
    """Index keys, likewise."""
    projections: dict[int, Tensor]
    """fp32 [rows, 2 * head_dim]: the compressor's inputs, for each Full layer that pools several tokens."""
    history: Tensor
    """int32 [rows]: Engram's token classes."""

    @abc.abstractmethod
    def index_queries(self, rows: int) -> Records:
        """New, unwritten records of the same kind as `keys`."""

    @abc.abstractmethod
    def keep(self, encoder: Tokens, decoder: Tokens) -> None:
        """End a step, given the tokens that each half of the model ran."""


class Unpacked(Memory):
    """The memory of one pass over whole sequences, in floats that gradients pass through. Nothing outlives it."""

    def __init__(self, config: Config, sequences: int, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        """For `sequences` of `tokens` each. Each has one page."""
        self.config, self.ops, self.rings = config, Kernels(), Rings.of(config, slots=0, spare=0)
        self.page_tokens = tokens + max((config.ratio(layer) for layer in full_layers(config)), default=0)
        self.page_table = torch.arange(sequences, dtype=torch.int32, device=device)[:, None]
        self._like = torch.empty(0, dtype=dtype, device=device)
        rows, width = sequences * tokens, config.head_dim
        self.windows = [FloatRecords(Q8, self._like.new_zeros(rows, width)) for _ in range(config.num_hidden_layers)]
        self.entries, self.keys, self.projections = {}, {}, {}
        for layer in full_layers(config):
            entries = sequences * (self.page_tokens // config.ratio(layer))
            self.entries[layer] = FloatRecords(Q4M, self._like.new_zeros(entries, width))
            self.keys[layer] = self.index_queries(entries)
            if config.ratio(layer) > 1:
                wide = torch.promote_types(dtype, torch.float32)
                self.projections[layer] = self._like.new_zeros(rows, 2 * width, dtype=wide)
        self.history = self._like.new_zeros(rows, dtype=torch.int32)

    def index_queries(self, rows: int) -> Records:
        return FloatRecords(Q4I, self._like.new_zeros(rows, self.config.index_head_dim))

    def keep(self, encoder: Tokens, decoder: Tokens) -> None:
        """No later step will look back."""
