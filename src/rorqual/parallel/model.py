"""A rank's model: the one `Transformer`, with smaller matrices and with kernels that put the ranks' results together.

The streams are the same on all ranks, bit for bit, so each computes the same cache, selections and routes.
"""

import copy

import torch
from torch import Tensor, nn

from rorqual.cache.memory import Memory
from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.formats import Matrix, Storage
from rorqual.kernels.experts import SwiGLU
from rorqual.kernels.lookup import lookup
from rorqual.kernels.sampling import Slots
from rorqual.kernels.table import Kernels
from rorqual.model.engram import Engram
from rorqual.model.experts import Experts, MixtureOfExperts
from rorqual.model.layer import Layer
from rorqual.model.transformer import Transformer
from rorqual.offload.rows import StagingHasher
from rorqual.parallel.group import Group
from rorqual.parallel.split import Split


class SomeColumns(Matrix):
    """The ranks' products add up to that of the whole matrix."""


class SomeRows(Matrix):
    """The ranks' products stand side by side."""

    def __init__(self, storage: Storage, own: range, all_rows: int, columns: int) -> None:
        super().__init__(storage, len(own), columns)
        self.own, self.all_rows = own, all_rows


class SomeOfTable(Matrix):
    """The stretch of an Engram table that a rank's hash columns point into."""

    def __init__(self, stretch: Matrix, first_row: int, own_columns: range) -> None:
        vars(self).update(vars(stretch))  # It takes over the weights, in whichever form they are.
        self.first_row, self.own_columns = first_row, own_columns


class RankTransformer(Transformer):
    def divide(self, group: Group) -> None:
        """Shrink an empty model to this rank's part."""
        config, split = self.config, Split(group.rank, group.size)
        self.ops, self._group, self._ids = _with_collectives(self.ops, group), group, split.own(config.vocab_size)
        self.embed = nn.Embedding.from_pretrained(torch.empty(len(self._ids), config.hidden_size), freeze=False)
        self.head = SomeRows(Storage.BF16, self._ids, config.vocab_size, config.hidden_size)
        for layer in [module for module in self.modules() if isinstance(module, Layer)]:
            _narrow(layer, config, split)

    def wrap_placed_weights(self) -> None:
        """After loading, since offloading puts modules of its own in the places of experts and tables."""
        for ffn in [module for module in self.modules() if isinstance(module, MixtureOfExperts)]:
            ffn.experts = SummedExperts(ffn.experts, ffn.gate.rows, self._group, self.device)
        if isinstance(self.hasher, StagingHasher):
            stage, columns = self.hasher.stage, self.config.engram_columns
            own = Split(self._group.rank, self._group.size).own(columns)
            others = torch.tensor([column not in own for column in range(columns)], device=self.device)
            self.hasher.stage = lambda tables, step: stage([rows.masked_fill(others, -1) for rows in tables], step)
            for engram in [module for module in self.modules() if isinstance(module, Engram)]:
                engram.embed = SomeOfTable(engram.embed, 0, own)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        row = token_ids - self._ids.start
        held = row.clamp(0, len(self._ids) - 1)
        return self._group.sum(lookup(self.embed.weight, held).to(self.dtype).masked_fill_((row != held)[:, None], 0))

    def _memory(self, batch: int, length: int) -> Memory:
        memory = super()._memory(batch, length)
        if memory.ops is not self.ops:
            memory.ops = _with_collectives(memory.ops, self._group)
        return memory


class SummedExperts(nn.Module):
    """Stands for all of a layer's experts. Every rank computes the shared one, but only rank 0's term counts."""

    places: Tensor

    def __init__(self, own: nn.Module, experts: int, group: Group, device: torch.device) -> None:
        super().__init__()
        self.own, self._group = own, group
        owned = Split(group.rank, group.size).own(experts)
        places = [expert - owned.start if expert in owned else -1 for expert in range(experts)]
        self.register_buffer("places", torch.tensor(places, dtype=torch.int32, device=device), persistent=False)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, shared: SwiGLU, step: Step) -> Tensor:
        """A single term, [tokens, 1, width]."""
        places = self.places.index_select(0, chosen.flatten()).view_as(chosen)
        terms = self.own.forward(x, places, weights, shared, step)
        return self._group.sum((terms[:, :-1] if self._group.rank else terms).sum(1, keepdim=True))


def _narrow(layer: Layer, config: Config, split: Split) -> None:
    attention, ffn = layer.attn, layer.ffn
    heads, outputs = config.num_attention_heads // split.size, attention.wo_a.rows // split.size
    attention.wq_b = Matrix(Storage.FP8, heads * config.head_dim, config.q_lora_rank)
    attention.attn_sink = nn.Parameter(torch.zeros(heads))
    attention.wo_a = Matrix(Storage.FP8, outputs, attention.wo_a.columns)
    attention.wo_b = SomeColumns(Storage.FP8, config.hidden_size, outputs)
    ffn.experts = stack = Experts(config, Storage.FP4, len(split.held(ffn.gate.rows)))
    stack.partial = True
    if layer.engram is not None:
        rows = split.table_rows(config, attention.layer)
        stretch = Matrix(Storage.FP8_ROW, len(rows), config.engram_head_dim)
        layer.engram.embed = SomeOfTable(stretch, rows.start, split.own(config.engram_columns))


def _with_collectives(alone: Kernels, group: Group) -> Kernels:
    """A copy of the same class, since stored caches are named after the kernels that made them."""

    def linear(x: Tensor, *matrices: Matrix, wide: bool = False) -> Tensor:
        product, matrix = alone.linear(x, *matrices, wide=wide), matrices[0]
        if isinstance(matrix, SomeRows):
            return group.join(product, matrix.own, matrix.all_rows)
        return group.sum(product) if isinstance(matrix, SomeColumns) else product

    def fetch_rows(table: Matrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(table, SomeOfTable):
            return alone.fetch_rows(table, rows, dtype)
        own, width = table.own_columns, table.columns
        part = rows.new_empty(len(rows), 0, dtype=dtype)
        if own:
            part = alone.fetch_rows(table, (rows[:, own.start : own.stop] - table.first_row).contiguous(), dtype)
        return group.join(part, range(own.start * width, own.stop * width), rows.shape[1] * width)

    def sample(
        logits: Tensor, slots: Tensor, positions: Tensor, depths: Tensor | None, state: Slots
    ) -> tuple[Tensor, Tensor]:
        """Rank 0 draws for all, so the others need no seeds, penalties or masks, and can't come to differ."""
        if group.rank:
            tokens, logprobs = slots.new_empty(len(logits), dtype=torch.int32), logits.new_zeros(len(logits))
        else:
            tokens, logprobs = alone.sample(logits, slots, positions, depths, state)
        return group.broadcast(tokens), logprobs

    ops = copy.copy(alone)
    vars(ops).update(linear=linear, fetch_rows=fetch_rows, sample=sample)
    return ops
