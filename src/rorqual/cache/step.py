"""A step: a ragged batch of runs of tokens, and where in memory each token reads and writes.

A prefill chunk, one decoded token and a block of drafts are all runs. Whatever follows from the tokens' positions is
worked out on the device, once for all layers and without waiting for it, so a CUDA graph can hold a whole step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rorqual.cache.memory import Memory
from rorqual.cache.transfers import to_device
from rorqual.config import Config
from rorqual.formats import Matrix
from rorqual.kernels import rotary
from rorqual.kernels.attention import Entries
from rorqual.kernels.indexer import Columns
from rorqual.kernels.rings import Tokens


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence. A step has at most one run for each slot."""

    slot: int
    start: int
    length: int
    decoder_from: int = 0
    """The decoder skips the positions before this one, and its windows are cut here."""
    image_spans: Sequence[range] = ()
    """The positions of the sequence that lie in images."""
    replay: range = range(0)
    """Positions whose entries are cached, and that run again only for their windows, which are cut at the first."""

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def floor(self) -> int:
        """The first position that the decoder sees."""
        return max(self.decoder_from, self.replay.start)

    @property
    def decoded(self) -> int:
        """How many of its tokens, the last ones, the decoder runs."""
        return max(0, self.stop - max(self.start, self.decoder_from))


def replay_start(config: Config, prompt_tokens: int, *, exact: bool) -> int:
    """The first position of a prompt that the decoder must run.

    Bounded replay runs the last window, which is an approximation. But each layer reaches back less than a window,
    so a window for each decoder layer gives exactly the result of running them on every token.
    """
    layers = config.num_hidden_layers - config.decoder_start
    if not layers:  # Without a KV source there is no decoder, and nothing to skip.
        return 0
    return max(0, prompt_tokens - (layers if exact else 1) * (config.sliding_window - 1) - 1)


def encoder_replay(config: Config, cached_tokens: int) -> range:
    """The positions that run again after a hit that has pages but no resume point. This is an approximation."""
    return range(max(0, cached_tokens - config.sliding_window), cached_tokens)


def describe(runs: Sequence[Run], padded_to: int = 0) -> npt.NDArray[np.int32]:
    """The fields of `Tokens`, [6, tokens], with the decoder's floor."""
    slot, start, length, floor = np.array([(r.slot, r.start, r.length, r.floor) for r in runs]).T
    first = np.cumsum(length) - length
    run = np.repeat(np.arange(len(runs)), length)
    before = np.arange(len(run)) - first[run]
    fields = np.zeros((len(Tokens._fields), max(len(run), padded_to)), np.int32)
    fields[0] = -1
    fields[:5, : len(run)] = start[run] + before, slot[run], before, length[run] - 1 - before, floor[run]
    for at, r in zip(first, runs, strict=True):
        for span in r.image_spans:
            low, high = max(span.start, r.start), min(span.stop, r.stop)
            if low < high:
                fields[5, at + low - r.start : at + high - r.start] = 1
    return fields


class Observer(Protocol):
    """Is shown the choices that a pass makes. No gradient passes through a choice, so training needs to see them."""

    def indexed(self, step: "Step", layer: int, queries: Tensor, head_weights: Tensor, columns: Columns) -> None:
        """`step.selection` was chosen among `columns`. The `queries` [tokens, heads, width] are not yet rotated."""

    def attended(self, step: "Step", layer: int, queries: Tensor, sink: Tensor, window: Entries, main: Entries) -> None:
        """A layer with main entries ran `attend` on these."""

    def routed(self, step: "Step", gate: Matrix, logits: Tensor, chosen: Tensor) -> None:
        """A router ran `route`."""


class Step:
    def __init__(self, memory: Memory, tokens: Tokens, longest: int, *, decoding: bool = False) -> None:
        """No sequence may be longer than `longest`. With `decoding`, every run is one token."""
        self.memory, self.ops, self.config = memory, memory.ops, memory.config
        self.tokens, self.longest, self.decoding = tokens, longest, decoding
        self.observer: Observer | None = None
        self.tail: tuple[Tensor | slice, Step] | None = None
        """If the decoder skips some tokens: the indices of the others, and their own step."""
        self.selection: Tensor | None = None
        """int32 [tokens, top-k]: the rows of main entries that the latest index source chose."""
        self.pool: Tensor | None = None
        """int32 [tokens, blocks]: the candidate pool, once its layer has run."""
        self.replayed: Tensor | None = None
        """bool [tokens]: if any token's entries are cached already, which."""
        self.probe: Tensor | None = None
        """[tokens]: a value that is finite only if all of the token's entries are, once they have been written."""
        self._turns: dict[tuple[bool, int], Tensor] = {}
        self._columns: dict[int, Columns] = {}
        self._closing: dict[int, Tensor] = {}

    @classmethod
    def of(cls, memory: Memory, runs: Sequence[Run]) -> "Step":
        def upload(array: npt.NDArray[np.int32]) -> Tensor:
            return to_device(torch.from_numpy(np.ascontiguousarray(array)), memory.page_table.device)

        fields = describe(runs)
        position, _, before, _, floor, _ = fields
        longest, decoding = max(run.stop for run in runs), len(position) == len(runs)
        # A floor matters only while it cuts the window; after that both halves can share one step.
        tail = None
        if np.any((floor > 0) & (position - floor < memory.config.sliding_window - 1)):
            (kept,) = np.nonzero(position >= floor)
            np.minimum(before, position - floor, out=(cut := before.copy()))
            decoder = Tokens(*upload(fields[:, kept]))._replace(before=upload(cut[kept]))
            tail = upload(kept.astype(np.int32)), cls(memory, decoder, longest, decoding=decoding)
        lengths = [run.length for run in runs]
        floor[:] = np.repeat([run.replay.start for run in runs], lengths)
        step = cls(memory, Tokens(*upload(fields)), longest, decoding=decoding)
        step.tail = tail
        if any(run.start < run.replay.stop for run in runs):
            stops = np.array([run.replay.stop for run in runs], np.int32)
            step.replayed = step.tokens.position < upload(np.repeat(stops, lengths))
        return step

    def __len__(self) -> int:
        return self.tokens.position.shape[0]

    def turns(self, ratio: int, back: int = 0) -> Tensor:
        """The rotation of a layer with this ratio, at `back` positions before each token."""
        key = ratio > 0, back
        if key not in self._turns:
            position = self.tokens.position - back if back else self.tokens.position
            self._turns[key] = self.ops.turns_at(position, rotary.frequencies(self.config, ratio > 0, position.device))
        return self._turns[key]

    @property
    def uncut_tokens(self) -> Tokens:
        """Engram hashes the true earlier tokens, even where replay cuts the windows."""
        return self.tokens if self.replayed is None else self.tokens._replace(floor=self.tokens.floor * 0)

    @cached_property
    def fresh_rows(self) -> Tensor:
        """int32 [tokens]: where each token writes its window entry."""
        first = self.memory.rings.window.first_fresh
        return torch.arange(first, first + len(self), dtype=torch.int32, device=self.tokens.position.device)

    @cached_property
    def query_rows(self) -> Tensor:
        """int32 [tokens * heads]: where an indexer writes its queries."""
        count = len(self) * self.config.index_n_heads
        return torch.arange(count, dtype=torch.int32, device=self.tokens.position.device)

    @cached_property
    def window_rows(self) -> Tensor:
        """int32 [tokens, window]"""
        return self.ops.look_back(self.memory.rings.window, self.tokens, self.config.sliding_window)

    def block_rows(self, block: int) -> Tensor:
        """int32 [tokens, window + block], for runs of `block` drafts: each sees the window before its run, and all of
        the run, with no causal mask. That is what the run's last token finds by looking back further."""
        rows = self.ops.look_back(self.memory.rings.window, self.tokens, self.config.sliding_window + block)
        return rows[block - 1 :: block, None].expand(-1, block, -1).flatten(0, 1).contiguous()

    @cached_property
    def _lengths(self) -> Tensor:
        return self.tokens.position + 1

    def columns(self, ratio: int) -> Columns:
        """The entries that each token sees. An entry exists once its group's last token has, which already sees it."""
        if ratio not in self._columns:
            table, per_page = self.memory.page_table, self.memory.page_tokens // ratio
            count, width = self._lengths // ratio if ratio > 1 else self._lengths, max(1, self.longest // ratio)
            self._columns[ratio] = Columns(table, per_page, self.tokens.slot, count, width, self.decoding)
        return self._columns[ratio]

    @cached_property
    def pool_columns(self) -> Columns:
        """The visible entries of each token's pool. Only its last block, the newest, can be partly visible."""
        config = self.config
        whole = self.columns(config.ratio(config.candidate_source_layer_id))
        block, size = config.candidate_block_size, config.candidate_block_size * config.candidate_topk_blocks
        count = torch.minimum(whole.count, size - -whole.count % block)
        return whole._replace(count=count, width=min(whole.width, size), pool=self.pool, block=block)

    def closing_rows(self, ratio: int) -> Tensor:
        """int32 [tokens]: the row of the entry whose group each token ends, or -1."""
        if ratio not in self._closing:
            columns, newest = self.columns(ratio), self.tokens.position
            if ratio > 1:
                newest = (group := newest // ratio).masked_fill_(group == columns.count, -1)
            if self.replayed is not None:  # Other sequences may be reading those entries.
                newest = newest.masked_fill(self.replayed, -1)
            self._closing[ratio] = self.ops.locate(newest[:, None], columns)[:, 0]
        return self._closing[ratio]
