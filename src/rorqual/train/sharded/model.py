"""A model whose working weights are divided among the ranks. No rank ever holds all of them.

FSDP2 gathers a layer's large dense matrices for as long as it runs. It would do the same with a stack of experts or a
table, which at the released shapes no GPU has room for, so those stay where they are (`trips.py`).

The other weights are whole on every rank. They are read outside the `forward` of their modules, or only for some
batches, so FSDP2 could at best gather them for a whole pass, which would save nothing.
"""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from rorqual.config import Config
from rorqual.errors import ModelError
from rorqual.formats import Storage
from rorqual.formats.matrix import dequantise
from rorqual.model.experts import MixtureOfExperts
from rorqual.model.transformer import Transformer
from rorqual.train.banks import PIECE_VALUES
from rorqual.train.groups import Group, Grouping
from rorqual.train.initialise import GATHERED, RESIDENT, FirstWeights, working_dtype
from rorqual.train.sharded.trips import DividedExperts, fetch_rows
from rorqual.train.team import Team
from rorqual.weights.names import expert_name, scale_name
from rorqual.weights.numerics import Numerics
from rorqual.weights.schema import tensor_specs
from rorqual.weights.source import Source

Fill = Callable[[str, Group | None, torch.Size, int, Tensor], None]
"""Writes rows of the tensor that has this name, group and whole shape, from this row on. A buffer has no group."""


def divide(own: Tensor, shape: torch.Size) -> DTensor:
    """This rank's rows, as a view that knows the whole's shape."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        own, _mesh(distributed.group.WORLD, own.device.type), [Shard(0)], shape=shape, stride=stride
    )


@functools.cache
def _mesh(group: distributed.ProcessGroup, device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(group, device_type)


class _Divided(Transformer):
    def settle(self, _: None) -> None:
        """FSDP2 fixes the dtype of its sums in the first pass, from what trains then. This is an empty one.

        On a GPU, older versions of it need a pass to have an argument.
        """


def new_model(
    config: Config, classes: Tensor | None, numerics: Numerics, device: torch.device, seed: int, team: Team
) -> Transformer:
    return _build(config, classes, numerics, device, team, FirstWeights(config, device, seed).fill)


def load_model(source: Source, numerics: Numerics, device: torch.device, team: Team) -> Transformer:
    source.open()
    classes = source.token_classes().to(device) if source.config.engram_layer_ids else None
    return _build(source.config, classes, numerics, device, team, _Reader(source).fill)


def release(model: nn.Module) -> None:
    """Drop what FSDP2 still has gathered. It leaves a frozen layer so if a backward pass only ran that again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _build(
    config: Config, classes: Tensor | None, numerics: Numerics, device: torch.device, team: Team, fill: Fill
) -> Transformer:
    ops = copy.copy(numerics.ops)
    ops.fetch_rows = functools.partial(fetch_rows, team)
    with torch.device("meta"):
        model = _Divided(config, classes, numerics.dtype, ops)
        for ffn in [module for module in model.modules() if isinstance(module, MixtureOfExperts)]:
            ffn.experts = DividedExperts(config, ffn.gate.rows, team)
    groups, shapes = Grouping().of(model), {name: empty.shape for name, empty in model.state_dict().items()}

    def place(name: str) -> None:
        group, shape, (path, _, attribute) = groups.get(name), shapes[name], name.rpartition(".")
        rows = team.rows(shape[0]) if RESIDENT.search(name) else slice(0, shape[0])
        dtype = torch.float32 if group is None else working_dtype(group, numerics.dtype)
        values = torch.empty(rows.stop - rows.start, *shape[1:], dtype=dtype, device=device)
        fill(name, group, shape, rows.start, values)
        values = divide(values, shape) if RESIDENT.search(name) else values
        setattr(model.get_submodule(path), attribute, values if group is None else nn.Parameter(values))

    units: dict[str, list[str]] = {}
    for name in shapes:
        if unit := GATHERED.match(name):
            units.setdefault(unit[1], []).append(name)
        else:
            place(name)
    shard = functools.partial(
        fully_shard,
        mesh=_mesh(distributed.group.WORLD, device.type),
        reshard_after_forward=True,
        mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32),
        ignored_params={parameter for name, parameter in model.named_parameters() if not GATHERED.match(name)},
    )
    for path, names in units.items():
        for name in names:
            place(name)
        sharded = shard(model.get_submodule(path))
        # Each rank's loss is already its part of the step's mean, so gradients are only added.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    shard(model)
    for method in "run", "settle":
        register_fsdp_forward_method(model, method)
    model.settle(None)
    team.share()  # Some may read for longer than a collective would wait.
    return model


class _Reader:
    """Reads only the experts and the rows of a table that are asked for."""

    def __init__(self, source: Source) -> None:
        self._source, self._specs = source, tensor_specs(source.config)

    def fill(self, name: str, group: Group | None, shape: torch.Size, first: int, out: Tensor) -> None:
        storage = None if group is None else group.storage
        for target, stored, rows in self._pieces(name, storage, first, out):
            values = self._read(stored, rows, out.device)
            if storage not in (None, Storage.BF16):
                values = dequantise(storage, values, self._read(scale_name(stored), rows, out.device))
            if not target.copy_(values).isfinite().all():
                raise ModelError(f"{self._source.name} is damaged: {stored} is not finite. Fetch it again.")

    def _pieces(
        self, name: str, storage: Storage | None, first: int, out: Tensor
    ) -> Iterator[tuple[Tensor, str, range | None]]:
        if storage is Storage.FP4:
            for number, expert in enumerate(out.unbind(), first):
                yield expert, expert_name(name, number), None
        elif storage is Storage.FP8_ROW:
            piece = max(1, PIECE_VALUES // out.shape[1])
            for start in range(0, len(out), piece):
                yield out[start : start + piece], name, range(first + start, first + min(start + piece, len(out)))
        else:
            yield out, name, None

    def _read(self, name: str, rows: range | None, device: torch.device) -> Tensor:
        if rows is None:
            return self._source.read(name, device)
        spec = self._specs[name]
        values = torch.empty(len(rows), *spec.shape[1:], dtype=spec.torch_dtype, device=device)
        self._source.read_rows(name, rows.start, rows.stop, values)
        return values
