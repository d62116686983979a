"""Engram's tables left in the checkpoint's files, behind a cache of rows.

All rows of a step are asked for straight after hashing, and each table's are waited for at its layer. They land in a
staging table, in the order of the tokens, which the kernels read in place of the real one.

The staging tables have two lanes, so that small steps can run between the layers of a large one. A step that finds its
lane taken all the same asks for its rows again.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from rorqual.cache.step import Step
from rorqual.config import Config
from rorqual.errors import CapacityError, ModelError
from rorqual.formats import Q8, Matrix, Storage
from rorqual.kernels.pauses import pause
from rorqual.model.engram import Engram, NgramHasher
from rorqual.model.transformer import Transformer
from rorqual.offload.files import ALIGNMENT, ShardFiles
from rorqual.offload.queues import Bytes, aligned_bytes
from rorqual.offload.reader import Reader, room
from rorqual.offload.row_cache import WAYS, RowCache, set_bytes
from rorqual.offload.row_lanes import Lane, LaneShape, Stored, Table, refuse_damaged_scales
from rorqual.weights.placement import gibibytes, host_table
from rorqual.weights.shards import Extent

SMALL_STEP_TOKENS = 1024
SMALL_BATCH_ROWS, LARGE_BATCH_ROWS = 512, 1024
"""Larger batches need the GIL less often, but the reads that AIO may hold are limited for the whole machine."""
USEFUL_CACHE_ROWS = 1 << 22
"""Of each table. At the released shapes they are the rows of 175,000 tokens that share no n-gram."""


class RamNeeds(NamedTuple):
    least: int
    """For staging. Nearly every row then takes two reads."""
    with_scales: int
    """From here on all scales are in RAM, and a row takes one read."""
    useful: int
    """With a good cache besides."""


class Counts(NamedTuple):
    rows: int
    """The distinct rows of each step."""
    reads: int


@dataclass(frozen=True)
class StagedRows:
    """Stands for a step's rows of a table on their way from the hasher to its layer. It too is indexed by token."""

    places: Tensor
    """int64 [tokens, columns]: where the rows will be in the staging table."""
    wait: Callable[[], None]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, tokens: Tensor | slice) -> "StagedRows":
        return StagedRows(self.places[tokens], self.wait)


class StagingHasher(NgramHasher):
    stage: Callable[[list[Tensor], Step], list[StagedRows]]
    """Starts to bring each table's rows."""

    def forward(self, token_ids: Tensor, step: Step) -> dict[int, StagedRows]:  # type: ignore[override]
        rows = super().forward(token_ids, step)
        return dict(zip(rows, self.stage(list(rows.values()), step), strict=True))


class _StagedEngram(Engram):
    def forward(self, streams: Tensor, rows: StagedRows, step: Step) -> Tensor:  # type: ignore[override]
        rows.wait()
        return super().forward(streams, rows.places, step)


def table_names(config: Config) -> list[str]:
    """The tensors that the loader leaves out, and whose extents `attach` needs."""
    return [_name(layer, part) for layer in config.engram_layer_ids for part in ("weight", "scale")]


def ram_needs(config: Config, step_tokens: int) -> RamNeeds:
    if not config.engram_layer_ids:
        return RamNeeds(0, 0, 0)
    tables, each_set = config.engram_num_embeddings, set_bytes(_record_bytes(config))
    least = sum(shape.nbytes for shape in _lane_shapes(config, step_tokens)) + len(tables) * each_set
    with_scales = least + sum(room(rows * config.engram_head_dim // Q8.group) for rows in tables)
    cache = len(tables) * (min(max(tables), USEFUL_CACHE_ROWS) // WAYS) * each_set
    return RamNeeds(least, with_scales, with_scales + cache)


def attach(model: Transformer, extents: Mapping[str, Extent], ram_bytes: int, step_tokens: int) -> "RowSupply":
    """Serve a model's tables from `extents`, in at most `ram_bytes`, to steps of at most `step_tokens`."""
    assert model.hasher is not None, "the model has no Engram"
    supply = RowSupply(model.config, extents, ram_bytes, step_tokens, model.device)
    for layer, staging in zip(model.config.engram_layer_ids, supply.staging, strict=True):
        engram = model.layers[layer].engram
        assert isinstance(engram, Engram)
        engram.__class__, engram.embed = _StagedEngram, staging
    model.hasher.__class__ = StagingHasher
    cast(StagingHasher, model.hasher).stage = supply.stage
    return supply


class RowSupply:
    """Steps must come from one thread at a time, and on one CUDA stream."""

    def __init__(
        self, config: Config, extents: Mapping[str, Extent], ram_bytes: int, step_tokens: int, device: torch.device
    ) -> None:
        if (spare := ram_bytes - (least := ram_needs(config, step_tokens).least)) < 0:
            raise CapacityError(
                f"Reading Engram's rows from disk needs {gibibytes(least)} of RAM for steps of {step_tokens:,} tokens, "
                f"but {gibibytes(ram_bytes)} is left for it. Raise ram (--ram)."
            )
        self._step_tokens, self._closed = step_tokens, False
        self._holders: dict[Lane, Tensor] = {}
        """The rows that each lane was last asked for."""
        shapes, width = _lane_shapes(config, step_tokens), config.engram_head_dim
        self.staging = [
            _staging(sum(each.step_rows for each in shapes), width, device) for _ in config.engram_layer_ids
        ]
        with contextlib.ExitStack() as stack:
            files = stack.enter_context(contextlib.closing(ShardFiles()))
            tables = self._tables(config, extents, files, spare)
            self._lanes = [
                stack.enter_context(contextlib.closing(Lane(tables, shape, first, direct=files.direct)))
                for shape, first in zip(shapes, (0, shapes[0].step_rows), strict=False)
            ]
            self._opened = stack.pop_all()

    @property
    def counts(self) -> Counts:
        total = sum((lane.counts for lane in self._lanes), Counter[str]())
        return Counts(total["rows"], total["reads"])

    def stage(self, rows: list[Tensor], step: Step) -> list[StagedRows]:
        return self.ask(torch.stack(rows).masked_fill_(step.tokens.position[:, None] < 0, -1))

    def ask(self, wanted: Tensor) -> list[StagedRows]:
        """Start to stage `wanted`, int64 [tables, tokens, columns], where -1 is no row."""
        _, tokens, columns = wanted.shape
        if tokens > self._step_tokens:
            raise CapacityError(f"A step has {tokens:,} tokens, but Engram's rows have room for {self._step_tokens:,}.")
        lane = next(lane for lane in self._lanes if tokens * columns <= lane.shape.step_rows)
        places = torch.arange(lane.first_place, lane.first_place + tokens * columns, device=wanted.device)
        pause(functools.partial(self._start, lane, wanted))
        waits = (functools.partial(self._wait, lane, wanted, table) for table in range(len(wanted)))
        return [StagedRows(places.view(tokens, columns), functools.partial(pause, wait)) for wait in waits]

    def close(self) -> None:
        self._closed = True
        self._holders.clear()
        self._opened.close()

    def _tables(self, config: Config, extents: Mapping[str, Extent], files: ShardFiles, spare: int) -> list[Table]:
        """Scales have the first claim on the `spare` bytes, since they halve the reads of every miss."""
        width, record, parts = config.engram_head_dim, _record_bytes(config), []
        for layer in config.engram_layer_ids:
            weight, scale = extents[_name(layer, "weight")], extents[_name(layer, "scale")]
            codes = Stored(files.open(weight.path), weight.start, width)
            scales: Stored | Bytes = Stored(files.open(scale.path), scale.start, width // Q8.group)
            if room(scale.nbytes) <= spare:
                scales, spare = _read_scales(scale).reshape(-1, width // Q8.group), spare - room(scale.nbytes)
            parts.append((codes, scales))
        sets, tables = 1 + spare // len(parts) // set_bytes(record), []
        for (codes, scales), rows, staging in zip(parts, config.engram_num_embeddings, self.staging, strict=True):
            assert staging.scale is not None
            cache = RowCache(min(sets, -(-rows // WAYS)), record)
            tables.append(Table(codes, scales, cache, staging.weight.numpy(), staging.scale.numpy()))
        return tables

    def _start(self, lane: Lane, wanted: Tensor) -> None:
        if self._closed:
            raise ModelError("The files of this model's Engram tables have been closed. Load the model again.")
        # This copy waits for the stream, and so for every queued kernel that could still read the lane's last rows.
        rows = wanted.cpu().numpy().reshape(len(wanted), -1)
        self._holders[lane] = wanted
        lane.start(rows)

    def _wait(self, lane: Lane, wanted: Tensor, table: int) -> None:
        if self._holders.get(lane) is not wanted:
            self._start(lane, wanted)
        lane.wait(table)


def _name(layer: int, part: str) -> str:
    return f"layers.{layer}.engram.embed.{part}"


def _record_bytes(config: Config) -> int:
    return config.engram_head_dim + config.engram_head_dim // Q8.group


def _lane_shapes(config: Config, step_tokens: int) -> list[LaneShape]:
    lanes = [(min(step_tokens, SMALL_STEP_TOKENS), SMALL_BATCH_ROWS)]
    if step_tokens > SMALL_STEP_TOKENS:
        lanes.append((step_tokens, LARGE_BATCH_ROWS))
    columns, tables = config.engram_columns, config.engram_num_embeddings
    return [LaneShape(n * columns, min(n * columns, batch), tables, config.engram_head_dim) for n, batch in lanes]


def _staging(rows: int, width: int, device: torch.device) -> Matrix:
    """A place that a step leaves alone, as for padding, holds zeros or an earlier step's sound row."""
    with torch.device("meta"):
        table = Matrix(Storage.FP8_ROW, rows, width)
    table.set_packed(host_table((rows, width), device), host_table((rows, width // Q8.group), device))
    return table


def _read_scales(extent: Extent) -> Bytes:
    memory = aligned_bytes(room(extent.nbytes))
    with contextlib.closing(Reader()) as reader:
        reader.read([extent], [memory.ctypes.data]).wait()
    scales = memory[extent.start % ALIGNMENT :][: extent.nbytes]
    refuse_damaged_scales(scales, extent.path)
    return scales
