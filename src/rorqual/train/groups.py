"""For each parameter: the part that it belongs to, the rule that updates it, and how a checkpoint stores it.

These follow from the modules' types and not from their names, so the model's pieces can train in another module too.
Any other layer belongs to the backbone.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import nn

from rorqual.errors import TrainingError
from rorqual.formats import Matrix, Storage
from rorqual.model.attention import Attention
from rorqual.model.drafter import Drafter, MarkovHead
from rorqual.model.engram import Engram
from rorqual.model.indexer import Indexer
from rorqual.model.layer import Layer
from rorqual.model.norm import Gain
from rorqual.model.transformer import Transformer
from rorqual.model.vision import Aligner, PatchAttention, VisionTransformer
from rorqual.train.optimizers import AdamW, Muon, Rule, Sinkhorn

Part = Literal["backbone", "indexers", "aligner", "vision", "drafter"]
"""Engram is in the backbone. The aligner has the image marks and the vision transformer's final norm."""
Optimizer = Literal["recipe", "whole_muon", "adamw"]
"""The report's three rules; the same without cutting queries and keys into heads; or AdamW for everything."""
Tables = Literal["sinkhorn", "adamw"]
"""The rule of Engram's tables."""
PARTS: tuple[Part, ...] = get_args(Part)

_PART_OF_TYPE: dict[type, Part] = {
    Indexer: "indexers",
    Aligner: "aligner",
    VisionTransformer: "vision",
    Drafter: "drafter",
}


class Group(NamedTuple):
    part: Part
    rule: Rule
    storage: Storage | None
    """None for fp32."""


@dataclass(frozen=True)
class Grouping:
    weight_decay: float = 0.1
    engram_rate: float = 5.0
    optimizer: Optimizer = "recipe"
    tables: Tables = "sinkhorn"

    def __post_init__(self) -> None:
        for name, kind in (("optimizer", Optimizer), ("tables", Tables)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise TrainingError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")

    def of(self, module: nn.Module) -> dict[str, Group]:
        groups = {}
        for name, parameter in module.named_parameters():
            *path, attribute = name.split(".")
            owners = [module.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
            parent = owners[-2] if path else None
            rule = self._rule(parent, owners[-1], attribute, parameter)
            groups[name] = Group(_part(owners), rule, _storage(owners[-1]))
        return groups

    def _rule(self, parent: nn.Module | None, owner: nn.Module, attribute: str, parameter: nn.Parameter) -> Rule:
        if isinstance(owner, Gain | Engram | nn.RMSNorm | nn.LayerNorm) and attribute != "bias":
            return AdamW(self.weight_decay)
        if parameter.dim() < 2:
            return AdamW(0.0)
        rows, columns = len(parameter), parameter.numel() // len(parameter)
        adamw = self.optimizer == "adamw"
        if isinstance(parent, Engram) and owner is parent.embed:
            adamw = adamw or self.tables == "adamw"
            return AdamW(0.0, self.engram_rate) if adamw else Sinkhorn((rows, columns), self.engram_rate)
        is_head = isinstance(parent, Transformer | MarkovHead) and owner is parent.head
        if is_head or isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            return AdamW(0.0) if adamw else Sinkhorn((rows, columns))
        if adamw:
            return AdamW(self.weight_decay)
        if isinstance(parent, PatchAttention) and owner is parent.wqkv:
            return Muon((rows, columns), self.weight_decay, parent.heads if self.optimizer == "recipe" else 1)
        if isinstance(owner, Matrix):
            rows, columns = owner.rows // self._blocks(parent, owner), owner.columns
        return Muon((rows, columns), self.weight_decay)

    def _blocks(self, parent: nn.Module | None, matrix: Matrix) -> int:
        """How many heads or groups Muon cuts a matrix's rows into."""
        if isinstance(parent, Attention) and matrix is parent.wo_a:
            return parent.wq_b.rows // matrix.columns
        if self.optimizer == "recipe" and isinstance(parent, Attention | Indexer) and matrix is parent.wq_b:
            return len(parent.attn_sink) if isinstance(parent, Attention) else parent.weights_proj.rows
        return 1


def _part(owners: list[nn.Module]) -> Part:
    """`owners` go from the outermost module to the parameter's own."""
    if isinstance(owners[-1], Transformer):  # The image marks.
        return "aligner"
    for owner in owners:
        if isinstance(owner, VisionTransformer) and owners[-1] is owner.norm:
            return "aligner"
        for kind, part in _PART_OF_TYPE.items():
            if isinstance(owner, kind):
                return part
    return "backbone"


def _storage(owner: nn.Module) -> Storage | None:
    if isinstance(owner, Layer | Attention):  # mHC and the sinks.
        return None
    return owner.storage if isinstance(owner, Matrix) else Storage.BF16
