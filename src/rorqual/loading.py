"""From a source of tensors to a model: each tensor streams to its place, in the form that its kernels read.

Weights stay packed. On the tuned path their bits are rearranged into tiles as they enter the GPU. The one exception is
a model that is expanded to floats: that is the form that trains, and a small model on the twins runs quicker in it.
"""

import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rorqual.errors import ModelError
from rorqual.formats import Matrix, Storage
from rorqual.formats.matrix import dequantise
from rorqual.kernels.cuda import tiles
from rorqual.model.transformer import Transformer
from rorqual.offload.experts import Offload, Offloaded
from rorqual.offload.form import is_routed
from rorqual.offload.placement import ExpertPlaces, RowPlaces
from rorqual.offload.rows import attach
from rorqual.progress import Advance, progress_bar
from rorqual.weights.calibration import read_temperatures
from rorqual.weights.checkpoint import Checkpoint
from rorqual.weights.names import is_scale, parameter_name, scale_name
from rorqual.weights.numerics import Numerics, choose_device, choose_numerics
from rorqual.weights.placement import host_table, require_memory
from rorqual.weights.schema import TensorSpec, is_drafter_tensor, tensor_specs
from rorqual.weights.source import Source, open_source

EXPAND_BYTES = 1 << 30
"""A model is expanded if its floats take no more than this."""
TABLE_PIECE_BYTES = 1 << 28


def load_model(
    model: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device | None = None,
    numerics: str = "fast",
    tokenizer: str | os.PathLike[str] | None = None,
) -> Transformer:
    """Load a checkpoint directory, a Hugging Face id or `synthetic:SPEC` as a `torch.nn.Module`.

    `numerics` is "exact" (fp32) or "fast". The device is a GPU if there is one. The default model is the bundled one.
    `tokenizer` gives Engram its classes if the checkpoint has no tokenizer of its own.
    """
    chosen = choose_device(device)
    source = open_source(model, tokenizer=tokenizer)
    try:
        return Loader(source, chosen, choose_numerics(numerics, source.config, chosen)).load()
    finally:
        source.close()


@dataclass(frozen=True)
class Loader:
    source: Source
    device: torch.device
    numerics: Numerics
    drafter: bool = True
    """Whether to load the drafter, if there is one."""
    floats: bool = False
    """Whether to expand the model whatever its size."""
    experts: ExpertPlaces | None = None
    """For routed experts that are not all on the device."""
    rows: RowPlaces | None = None
    """For Engram tables that are not in RAM."""

    def footprint(self) -> tuple[int, int]:
        """The bytes that the weights will take on the device, and besides those in host memory. It needs no weights."""
        device, host = self._bytes(self._resident(self.specs()))
        host += 0 if self.rows is None else self.rows.ram_bytes
        if self.experts is not None:
            on_device, in_ram = self.experts.footprint(self.source.config, self.numerics)
            device, host = device + on_device, host + in_ram
        return (device + host, 0) if self.device.type == "cpu" else (device, host)

    def fixed_bytes(self) -> tuple[int, int]:
        """Those of the weights that can't be offloaded, and those of Engram's tables."""
        return self._bytes({name: spec for name, spec in self.specs().items() if not is_routed(name)}, packed=True)

    def load(self) -> Transformer:
        require_memory(self.source.name, self.device, *self.footprint())
        self.source.open()
        config, numerics = self.source.config, self.numerics
        classes = self.source.token_classes().to(self.device) if config.engram_layer_ids else None
        model = self.build(classes)
        if model.mtp is not None and isinstance(self.source, Checkpoint) and not self.floats:  # Training is unscaled.
            model.mtp.temperatures = read_temperatures(self.source.directory, config)
        specs = self._resident(everything := self.specs())
        expand, largest_scale = self._expands(specs), torch.zeros((), dtype=torch.uint8, device=self.device)
        with progress_bar("Loading", sum(spec.nbytes for spec in specs.values()), in_bytes=True) as advance:
            for name, stored in _by_parameter(specs).items():
                path, _, attribute = name.rpartition(".")
                owner = model.get_submodule(path)
                if not isinstance(owner, Matrix) or attribute != "weight":
                    self._fill_plain(owner, attribute, stored[0], expand, advance)
                    continue
                owner.quantises_input = numerics.quantises_inputs and owner.storage is not Storage.BF16
                if owner.storage is Storage.FP8_ROW and not expand:
                    owner.set_packed(*(self._read_table(spec, largest_scale, advance) for spec in stored))
                else:
                    self._fill_matrix(owner, self._read_matrices(stored, largest_scale, advance), expand)
        if int(largest_scale) > tiles.LARGEST_SCALE_BYTE:
            size = "NaN" if largest_scale == 255 else f"2^{int(largest_scale) - 127}"
            raise ModelError(f"{self.source.name} has a weight scale of {size}, so it is damaged. Fetch it again.")
        with torch.inference_mode(False):  # The caller's mode would make buffers that no other thread may write to.
            self._offload(model, everything)
        return model

    def _offload(self, model: Transformer, specs: dict[str, TensorSpec]) -> None:
        if self.rows is not None:
            assert isinstance(self.source, Checkpoint)
            extents = {name: self.source.extent(name) for name in specs if _is_table(name)}
            weakref.finalize(model, attach(model, extents, self.rows.ram_bytes, self.rows.step_tokens).close)
        if self.experts is not None:
            offload = Offload(self.source, specs, self.experts, self.numerics, self.device)
            for stack in offload.stacks:
                model.get_submodule(stack.path.removesuffix(".experts")).experts = Offloaded(offload, stack)

    def build(self, classes: Tensor | None) -> Transformer:
        """The model, with every weight on the meta device."""
        with torch.device("meta"):
            model = Transformer(self.source.config, classes, self.numerics.dtype, self.numerics.ops)
        if not self.drafter:
            model.mtp = None
        return model

    def specs(self) -> dict[str, TensorSpec]:
        """The tensors to load."""
        specs = tensor_specs(self.source.config)
        return {name: spec for name, spec in specs.items() if self.drafter or not is_drafter_tensor(name)}

    def _resident(self, specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {
            name: spec
            for name, spec in specs.items()
            if not ((self.experts is not None and is_routed(name)) or (self.rows is not None and _is_table(name)))
        }

    def _bytes(self, specs: dict[str, TensorSpec], *, packed: bool = False) -> tuple[int, int]:
        """On the device, and of the tables."""
        if not packed and self._expands(specs):
            return _expanded_bytes(specs, self.numerics.dtype), 0
        tables = sum(spec.nbytes for name, spec in specs.items() if _is_table(name))
        # A tile of FP8 repeats its scales, which costs a 64th.
        tiled = sum(spec.nbytes for name, spec in specs.items() if spec.dtype == "F8_E4M3" and not _is_table(name))
        return sum(spec.nbytes for spec in specs.values()) - tables + tiled // 64 * (self.device.type == "cuda"), tables

    def _expands(self, specs: dict[str, TensorSpec]) -> bool:
        if self.numerics.ops.tuned:
            assert not self.floats, "the tuned kernels read only tiles"
            return False
        if self.experts is not None:  # Memory is short.
            return False
        return self.floats or _expanded_bytes(specs, self.numerics.dtype) <= EXPAND_BYTES

    def _fill_plain(self, owner: nn.Module, attribute: str, spec: TensorSpec, expand: bool, advance: Advance) -> None:
        value = self.source.read(spec.name, self.device)
        if expand:
            value = value.to(torch.promote_types(value.dtype, self.numerics.dtype))
        is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
        setattr(owner, attribute, nn.Parameter(value, requires_grad=expand) if is_parameter else value)
        advance(spec.nbytes)

    def _read_matrices(
        self, stored: list[TensorSpec], largest_scale: Tensor, advance: Advance
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The weight and scale of a matrix, or of each expert in turn."""
        for spec in stored:
            if spec.name.endswith(".weight"):
                weight, scale = self.source.read(spec.name, self.device), None
                if spec.dtype != "BF16":
                    scale = self.source.read(scale_name(spec.name), self.device)
                    torch.maximum(largest_scale, scale.max(), out=largest_scale)
                yield weight, scale
            advance(spec.nbytes)

    def _fill_matrix(self, matrix: Matrix, parts: Iterator[tuple[Tensor, Tensor | None]], expand: bool) -> None:
        if self.numerics.ops.tuned:
            tiled = torch.empty(tiles.tiled_shape(matrix), dtype=torch.uint8, device=self.device)
            for out, (weight, scale) in zip(tiled, parts, strict=True):
                tiles.tile(matrix, weight, scale, out)
            matrix.set_tiled(tiled)
            return
        if expand:
            values = torch.empty(matrix.weight.shape, dtype=self.numerics.dtype, device=self.device)
            for out, (weight, scale) in zip(values.view(-1, matrix.rows, matrix.columns), parts, strict=True):
                _expand(matrix.storage, weight, scale, out)
            matrix.weight = nn.Parameter(values)
            return
        weights, scales = zip(*parts, strict=True)
        weight = torch.stack(weights) if matrix.count else weights[0]
        if matrix.storage is Storage.BF16:
            matrix.weight = nn.Parameter(weight, requires_grad=False)
        else:
            matrix.set_packed(weight, torch.stack(scales) if matrix.count else scales[0])

    def _read_table(self, spec: TensorSpec, largest_scale: Tensor, advance: Advance) -> Tensor:
        """An Engram table stays in host memory, from where a GPU reads the few rows that each token needs."""
        table = host_table(spec.shape, self.device)
        piece = TABLE_PIECE_BYTES // spec.shape[1]
        for start in range(0, len(table), piece):
            rows = table[start : start + piece]
            self.source.read_rows(spec.name, start, start + len(rows), rows)
            if is_scale(spec.name):
                largest_scale.clamp_(min=int(rows.max()))
            advance(rows.nbytes)
        return table


def _is_table(name: str) -> bool:
    return ".engram.embed." in name


def _expand(storage: Storage, weight: Tensor, scale: Tensor | None, out: Tensor) -> None:
    """Write one matrix's values into `out`. A table goes in pieces, because dequantising it makes fp32 copies."""
    if scale is None:
        out.copy_(weight)
        return
    piece = max(1, TABLE_PIECE_BYTES // (4 * out.shape[1])) if storage is Storage.FP8_ROW else len(out)
    for rows, codes, scales in zip(out.split(piece), weight.split(piece), scale.split(piece), strict=True):
        rows.copy_(dequantise(storage, codes, scales))


def _by_parameter(specs: dict[str, TensorSpec]) -> dict[str, list[TensorSpec]]:
    """The stored tensors behind each of the model's: a weight and its scale, for every expert of a stack."""
    groups: dict[str, list[TensorSpec]] = {}
    for name, spec in specs.items():
        groups.setdefault(parameter_name(name), []).append(spec)
    return groups


def _expanded_bytes(specs: dict[str, TensorSpec], dtype: torch.dtype) -> int:
    values = {"I8": 2, "F8_E8M0": 0}
    return sum(math.prod(spec.shape) * values.get(spec.dtype, 1) for spec in specs.values()) * dtype.itemsize
