"""The choices that a forward pass makes: selections, the pool, routing and Engram's gates.

The model knows nothing of tracing. Its step is handed a copy of the kernel table in which three operations take notes.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rorqual.cache.step import Step
from rorqual.config import Role
from rorqual.errors import RequestError
from rorqual.kernels.attention import Entries
from rorqual.kernels.engram import gate_streams
from rorqual.model.images import Image
from rorqual.model.transformer import Transformer

GATE_TILE_TOKENS = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerTrace:
    """What one layer chose for each token. Lists of entries and blocks are in increasing order, padded with -1."""

    role: str
    """One of "window", "full", "reindex" and "reuse"."""
    ratio: int
    """Main entry j stands for this many positions, from `j * ratio` on. It is 0 in a window layer."""
    selection: Tensor | None
    """int64 [batch, tokens, index_topk]: the main entries that were attended to. None in a window layer."""
    pool: Tensor | None
    """int64 [batch, tokens, candidate_topk_blocks]: the blocks of entries that later layers select from. Only the layer
    that builds the pool has it."""
    experts: Tensor
    """int64 [batch, tokens, num_experts_per_tok]: the routed experts, the router's first choice first."""
    expert_weights: Tensor
    """fp32, of the same shape: what each one's output was multiplied by."""
    engram_gates: Tensor | None
    """fp32 [batch, tokens, hc_mult]: how much of Engram's value each stream took, from 0 to 1. None without Engram."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    logits: Tensor
    """fp32 [batch, tokens, vocabulary]"""
    layers: tuple[LayerTrace, ...]


@torch.no_grad()
def trace(model: Transformer, token_ids: Tensor, *, images: Sequence[Image] = ()) -> Trace:
    """Run `model(token_ids, images=images)` without gradients, and return its logits with each layer's choices."""
    if not isinstance(model, Transformer):
        raise RequestError(f"trace takes a model from rorqual.load_model, not {type(model).__name__}.")
    config, step = model.config, model.whole_step(token_ids, images)
    notes = _Notes(step)
    logits = model.run_whole(token_ids, step, images)

    def by_sequence(values: Tensor) -> Tensor:
        return values.unflatten(0, token_ids.shape)

    pool = None if step.pool is None else by_sequence(step.pool.long())
    layers = tuple(
        LayerTrace(
            role=config.role(layer).value,
            ratio=config.ratio(layer),
            selection=None if config.role(layer) is Role.WINDOW else by_sequence(notes.selections[layer]),
            pool=pool if layer == config.candidate_source_layer_id else None,
            experts=by_sequence(chosen),
            expert_weights=by_sequence(weights),
            engram_gates=by_sequence(notes.gates[layer]) if layer in notes.gates else None,
        )
        for layer, (chosen, weights) in enumerate(notes.routes)
    )
    return Trace(logits=logits, layers=layers)


class _Notes:
    """Watches a step of whole sequences, each of which has consecutive pages."""

    def __init__(self, step: Step) -> None:
        self.selections: dict[int, Tensor] = {}
        self.gates: dict[int, Tensor] = {}
        self.routes: list[tuple[Tensor, Tensor]] = []
        # Holding the step would make a cycle, which keeps its memory until the next garbage collection.
        self._ops, self._config, self._page_tokens = step.ops, step.config, step.memory.page_tokens
        self._first_page = step.memory.page_table[step.tokens.slot, :1].long()
        step.ops = copy.copy(step.ops)
        vars(step.ops).update(gate_streams=self._gate_streams, attend=self._attend, score_and_route=self._route)

    @property
    def _layer(self) -> int:
        """Routing is the last of the three in every layer."""
        return len(self.routes)

    def _gate_streams(self, streams: Tensor, memory: Tensor, gains: Any, is_image: Tensor, eps: float) -> Tensor:
        tiles = zip(*(values.split(GATE_TILE_TOKENS) for values in (streams, memory, is_image)), strict=True)
        self.gates[self._layer] = torch.cat([_gates(x, keys, gains, image, eps) for x, keys, image in tiles])
        return self._ops.gate_streams(streams, memory, gains, is_image, eps)

    def _attend(self, queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries | None) -> Tensor:
        layer = self._layer
        if self._config.role(layer) is Role.REUSE:
            self.selections[layer] = self.selections[max(self.selections)]
        elif main is not None:
            first_row = self._first_page * (self._page_tokens // self._config.ratio(layer))
            self.selections[layer] = (main.rows - first_row).masked_fill(main.rows < 0, -1)
        return self._ops.attend(queries, turns, sink, window, main)

    def _route(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits, chosen, weights = self._ops.score_and_route(*arguments)
        self.routes.append((chosen.long(), weights.to(torch.float32, copy=True)))
        return logits, chosen, weights


def _gates(streams: Tensor, memory: Tensor, gains: tuple[Tensor, Tensor], is_image: Tensor, eps: float) -> Tensor:
    """No kernel returns its gates, but they are what the twin adds for a value of one. In fp64 nothing is lost."""
    streams, memory = streams.double(), memory.to(torch.float64, copy=True)
    memory[:, -1] = 1
    return (gate_streams(streams, memory, gains, is_image, eps) - streams)[..., 0].float()
