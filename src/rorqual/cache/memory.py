"""Everything that a pass through the model reads and writes besides its weights."""

import abc
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rorqual.config import Config, Role
from rorqual.formats import Q4I, Q4M, Q8, FloatRecords, Quantiser, Records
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


def group_tokens(config: Config) -> int:
    """The shortest stretch of tokens that is a whole number of groups in every layer."""
    return math.lcm(*(config.ratio(layer) for layer in full_layers(config)))


class Unpacked(Memory):
    """The memory of one pass over whole sequences, in floats that gradients pass through. Nothing outlives it.

    A sequence's pages are consecutive, so entry j of slot s is row `page_table[s, 0] * per_page + j`.
    """

    def __init__(
        self,
        config: Config,
        ops: Kernels,
        page_table: Tensor,
        page_tokens: int,
        tokens: int,
        dtype: torch.dtype,
        *,
        quantised: bool = True,
    ) -> None:
        """For a step of up to `tokens`, whose pages cover no more than that."""
        self.config, self.ops, self.rings = config, ops, Rings.of(config, slots=0, spare=0)
        self.page_table, self.page_tokens = page_table, page_tokens
        self._dtype, self._quantised = dtype, quantised
        wide = torch.promote_types(dtype, torch.float32)  # Many layers read an entry, and their gradients add up in it.
        self.windows = [self.new_window(tokens) for _ in range(config.num_hidden_layers)]
        self.entries, self.keys, self.projections = {}, {}, {}
        for layer in full_layers(config):
            entries = tokens // config.ratio(layer)
            self.entries[layer] = self._records(Q4M, entries, config.head_dim, wide)
            self.keys[layer] = self._records(Q4I, entries, config.index_head_dim, wide)
            if config.ratio(layer) > 1:
                self.projections[layer] = page_table.new_zeros(tokens, 2 * config.head_dim, dtype=wide)
        self.history = page_table.new_zeros(tokens)

    @classmethod
    def of(cls, config: Config, sequences: int, tokens: int, dtype: torch.dtype, device: torch.device) -> "Unpacked":
        """For the twins, and `sequences` of `tokens` each. Each has one page."""
        page_tokens = tokens + -tokens % group_tokens(config)
        page_table = torch.arange(sequences, dtype=torch.int32, device=device)[:, None]
        return cls(config, Kernels(), page_table, page_tokens, sequences * page_tokens, dtype)

    def new_window(self, rows: int) -> Records:
        return self._records(Q8, rows, self.config.head_dim, self._dtype)

    def index_queries(self, rows: int) -> Records:
        return self._records(Q4I, rows, self.config.index_head_dim, self._dtype)

    def keep(self, encoder: Tokens, decoder: Tokens) -> None:
        """No later step will look back."""

    def _records(self, quantiser: Quantiser, rows: int, width: int, dtype: torch.dtype) -> Records:
        return FloatRecords(quantiser if self._quantised else None, self.page_table.new_zeros(rows, width, dtype=dtype))
