"""A model's masters in the released formats, in memory: for writing a checkpoint, or for serving without one."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from rorqual.formats import Storage
from rorqual.formats.matrix import quantise
from rorqual.model.transformer import Transformer
from rorqual.train.banks import PIECE_VALUES
from rorqual.train.groups import Group
from rorqual.train.lending import Lent
from rorqual.weights.names import expert_name, expert_number, parameter_name, scale_name, weight_name
from rorqual.weights.schema import tensor_specs


class _Weights:
    """What is the same in both of these `Source`s."""

    name = "the trained model"
    synthetic = False

    def __init__(self, model: Transformer, tokenizer_path: Path | None) -> None:
        self.config, self.tokenizer_path = model.config, tokenizer_path
        self._specs = tensor_specs(model.config)
        self._classes = None if model.hasher is None else model.hasher.classes

    def open(self) -> None:
        pass

    def token_classes(self) -> Tensor:
        if self._classes is None:
            return torch.zeros(self.config.vocab_size, dtype=torch.int32, device="cpu")
        return self._classes.to("cpu", copy=True)

    def close(self) -> None:
        pass


class StoredWeights(_Weights):
    """A copy of all of them."""

    def __init__(
        self,
        model: Transformer,
        masters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        tokenizer_path: Path | None,
    ) -> None:
        super().__init__(model, tokenizer_path)
        self._tensors = {name: buffer.clone() for name, buffer in model.named_buffers() if name in self._specs}
        for name, master in masters.items():
            self._tensors.update(_stored(name, groups[name].storage, master))
        assert self._tensors.keys() == self._specs.keys()

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        return self._tensors[name].to(device, copy=True)

    def read_rows(self, name: str, start: int, stop: int, out: Tensor) -> None:
        self._specs[name].check_rows(start, stop, out)
        out.detach().copy_(self._tensors[name][start:stop])


class LentWeights(_Weights):
    """Fetches and rounds only what is read: a matrix, an expert or some rows of a table."""

    def __init__(
        self,
        model: Transformer,
        masters: Mapping[str, Tensor | Lent],
        groups: Mapping[str, Group],
        tokenizer_path: Path | None,
    ) -> None:
        """`masters` has the router biases too."""
        super().__init__(model, tokenizer_path)
        self._masters, self._groups = masters, groups
        self._last: dict[str, Tensor] = {}
        """A matrix's scale is read just after its weight."""

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        out = torch.empty(self._specs[name].shape, dtype=self._specs[name].torch_dtype, device=device)
        self.read_rows(name, 0, len(out), out)
        return out

    def read_rows(self, name: str, start: int, stop: int, out: Tensor) -> None:
        self._specs[name].check_rows(start, stop, out)
        weight, parameter, out = weight_name(name), parameter_name(name), out.detach()
        master, storage = (
            self._masters[parameter],
            self._groups[parameter].storage if parameter in self._groups else None,
        )
        if storage in (Storage.FP8, Storage.FP4):
            if name not in self._last:
                expert = expert_number(name)
                matrix = master[:] if expert is None else master[expert : expert + 1][0]
                self._last = dict(_stored(weight, storage, matrix))
            out.copy_(self._last[name][start:stop])
            return
        piece = max(1, PIECE_VALUES // master.shape[1:].numel())
        for first in range(start, stop, piece):
            rows = master[first : min(first + piece, stop)]
            out[first - start :][:piece] = dict(_stored(weight, storage, rows))[name]


def _stored(name: str, storage: Storage | None, master: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's tensors for one parameter."""
    if storage is None or storage is Storage.BF16:
        yield name, master.to(torch.float32 if storage is None else torch.bfloat16, copy=True)
        return
    piece = len(master) if storage is Storage.FP8 else max(1, PIECE_VALUES // master[0].numel())
    pieces = zip(*(quantise(storage, rows) for rows in master.split(piece)), strict=True)
    for stored, parts in zip((name, scale_name(name)), pieces, strict=True):
        whole = torch.cat(parts)
        if master.dim() == 2:
            yield stored, whole
        else:
            yield from ((expert_name(stored, number), expert) for number, expert in enumerate(whole))
