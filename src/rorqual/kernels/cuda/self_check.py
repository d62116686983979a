"""A short trial of the kernels that differ most from Hopper's, on the card at hand, against their twins on the CPU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.errors import RequestError
from rorqual.formats import Q4I, Q4M, Q8, Matrix, PackedRecords, Storage
from rorqual.formats.matrix import quantise
from rorqual.formats.quantisers import Quantiser
from rorqual.kernels.attention import Entries
from rorqual.kernels.cuda import tiles
from rorqual.kernels.cuda.table import TunedKernels
from rorqual.kernels.experts import SwiGLU
from rorqual.kernels.indexer import Columns
from rorqual.kernels.store import Window
from rorqual.kernels.streams import Connection
from rorqual.kernels.table import Kernels

TOLERANCE = 2.0**-6
"""Of a row's norm. Either side rounds to bf16 up to three times, each time by about a tenth of this."""
WIDTH, INNER = 1376, 96
"""Of the experts. Rings of buffers go round, and the last tiles are part empty."""
CPU = torch.device("cpu")


class _Operands(NamedTuple):
    """Makes the same random operands, each time it is given the same generator, for the twins or the tuned kernels."""

    ops: Kernels
    device: torch.device
    generator: torch.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=CPU).to(self.device, torch.bfloat16)

    def rows(self, tokens: int, count: int, among: int) -> Tensor:
        return torch.randint(-1, among, (tokens, count), generator=self.generator, device=CPU).int().to(self.device)

    def matrix(self, storage: Storage, rows: int, columns: int, count: int | None) -> Matrix:
        with torch.device("meta"):
            matrix = Matrix(storage, rows, columns, count)
        values = self.normal(count or 1, rows, columns).cpu() * columns**-0.5
        codes, scale = (part.to(self.device) for part in quantise(storage, values))
        if self.ops.tuned:
            out = codes.new_empty(tiles.tiled_shape(matrix), dtype=torch.uint8)
            for parts in zip(codes, scale, out, strict=True):
                tiles.tile(matrix, *parts)
            matrix.set_tiled(out)
        else:
            matrix.set_packed(codes if count else codes[0], scale if count else scale[0])
        return matrix

    def swiglu(self, storage: Storage, count: int | None = None) -> SwiGLU:
        gate, up = (self.matrix(storage, INNER, WIDTH, count) for _ in range(2))
        return SwiGLU(gate, up, self.matrix(storage, WIDTH, INNER, count), limit=10.0)

    def records(self, quantiser: Quantiser, count: int, width: int) -> PackedRecords:
        codes, scales = quantiser.encode(self.normal(count, width).cpu())
        return PackedRecords(quantiser, codes[None].to(self.device), scales[None].to(self.device))


def find_fault(config: Config, device: torch.device) -> str | None:
    """What is wrong with the tuned kernels on this device, if anything is."""
    try:
        with torch.no_grad():
            tuned, twins = _results(TunedKernels(), config, device), _results(Kernels(), config, CPU)
            for (name, got), (_, expected) in zip(tuned, twins, strict=True):
                error = ((got.cpu().float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)).max().item()
                if not error < TOLERANCE:
                    return f"{name} differs from its twin by {error:.1%}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as fault:
        _require_usable(device, fault)
        return str(fault).strip()
    return None


def _results(ops: Kernels, config: Config, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    make = _Operands(ops, device, torch.Generator().manual_seed(0))
    routed, shared = make.swiglu(Storage.FP4, 3), make.swiglu(Storage.FP8)
    for tokens in 1, 20:
        x, chosen, weights = make.normal(tokens, WIDTH), make.rows(tokens, 1, 3).abs(), make.normal(tokens, 1).float()
        yield f"a product of {tokens} tokens", ops.experts(x, chosen, weights, routed, shared)

    turns, sink = ops.turns_at(make.rows(2, 1, 999)[:, 0], make.normal(32).float()), make.normal(24).float()
    yield from _fused_results(make, config, turns)

    window = Entries(make.records(Q8, 50, 512), make.rows(2, 30, 50))
    for main in None, Entries(make.records(Q4M, 50, 512), make.rows(2, 500, 50)):  # Whole, and then in splits.
        yield "attention", ops.attend(make.normal(2, 24, 512), turns, sink, window, main)

    zeros = torch.zeros(3, dtype=torch.int32, device=device)
    columns = Columns(zeros[None], 100, zeros, zeros + 100, 100, decoding=False)
    queries, keys = make.records(Q4I, 3 * 32, 128), make.records(Q4I, 100, 128)
    yield "the indexer", ops.index_scores(queries, make.normal(3, 32), keys, columns)


def _fused_results(make: _Operands, config: Config, turns: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The kernels whose last block goes on with what follows them."""
    ops, x, zeros = make.ops, make.normal(2, WIDTH), torch.zeros(2, dtype=torch.int32, device=make.device)
    matrices = make.matrix(Storage.FP8, INNER, WIDTH, None), make.matrix(Storage.FP8, 128, WIDTH, None)
    window = Window(make.records(Q8, 2, 128), zeros.new_tensor([1, 0]), turns)
    yield "the queries' latent", ops.latents(x, matrices, (make.normal(INNER), make.normal(128)), window, 1e-6)

    bias = 100 * make.normal(INNER).float()  # Which leaves no near ties.
    _, _, weights = ops.score_and_route(x, matrices[0], (bias, bias), zeros, 4, 1.0)
    yield "the router", weights

    streams, mixes = make.normal(2, config.hc_mult, WIDTH), config.hc_mult * (config.hc_mult + 2)
    parts = make.normal(mixes, streams[0].numel()) / 64, make.normal(3), make.normal(mixes)
    connection = Connection(*(part.float() for part in parts))
    yield "mHC", ops.write_streams(streams, x[:, None], connection, make.normal(WIDTH), config)[0]


def _require_usable(device: torch.device, fault: RuntimeError) -> None:
    """After some faults, such as a bad address, CUDA refuses all further work of the process."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        remedy = "Start again with numerics 'exact' (--numerics exact), which does not use them"
        raise RequestError(f"The portable kernels stopped {device}: {fault}. {remedy}.") from fault
