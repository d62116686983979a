"""Which part of each stored tensor a rank holds. It follows from the config alone.

| Split                                       | By                                           |
|---------------------------------------------|----------------------------------------------|
| `wq_b`, `attn_sink`, `wo_a`, `wo_b`         | whole output groups, so that `wo_a` is local |
| routed experts                              | consecutive experts                          |
| embedding and head                          | consecutive ids                              |
| Engram's tables                             | whole hash columns, each a stretch of rows   |

The drafter's layers are split like the others. Rank 0 alone has the vision encoder, and every rank has the rest.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rorqual.config import Config
from rorqual.config.rules import GROUP
from rorqual.errors import RequestError
from rorqual.model.ngrams import hash_constants
from rorqual.weights.names import expert_number
from rorqual.weights.schema import TensorSpec, is_drafter_tensor, is_vision_tensor

_HEADS = re.compile(r"\.attn\.(wq_b|wo_a|wo_b|attn_sink)\b")
_TABLE = re.compile(r"layers\.(\d+)\.engram\.embed\.")


class Cut(NamedTuple):
    axis: int
    kept: range

    def shape(self, whole: TensorSpec) -> tuple[int, ...]:
        return *whole.shape[: self.axis], len(self.kept), *whole.shape[self.axis + 1 :]


def allowed_sizes(config: Config) -> list[int]:
    """The numbers of ranks that can share a model. A rank's groups must end where a block of scales does."""
    groups = config.o_groups
    divisors = (size for size in range(2, groups + 1) if groups % size == 0)
    return [1, *(size for size in divisors if groups // size * config.o_lora_rank % GROUP == 0)]


def check_size(config: Config, size: int) -> None:
    if size in (allowed := allowed_sizes(config)):
        return
    reason = f"does not divide the model's {config.o_groups} output groups (o_groups), by which its heads are split"
    if config.o_groups % size == 0:
        reason = f"would cut the model's output groups (o_groups, o_lora_rank) inside a block of {GROUP} FP8 weights"
    choices = " or ".join(filter(None, (", ".join(map(str, allowed[:-1])), str(allowed[-1]))))
    raise RequestError(f"tensor_parallel_size is {size}, which {reason}. Use {choices}.")


@dataclass(frozen=True)
class Split:
    rank: int
    size: int

    def own(self, count: int) -> range:
        """This rank's stretch of `count` things. It may be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def held(self, count: int) -> range:
        """No kernel takes an empty stack or table, so a rank that owns nothing holds one, and never uses it."""
        return self.own(count) or range(1)

    def table_rows(self, config: Config, layer: int) -> range:
        columns, constants = self.own(config.engram_columns), hash_constants(config, layer)
        if not columns:
            return range(1)
        first = int(constants.offsets[columns.start])
        return range(first, first + int(constants.primes[columns.start : columns.stop].sum()))

    def cut(self, config: Config, spec: TensorSpec) -> Cut | None:
        """Of a whole tensor. None if the rank takes all of it, or nothing."""
        if heads := _HEADS.search(spec.name):
            axis = int(heads[1] == "wo_b")
            return Cut(axis, self.own(spec.shape[axis]))
        if table := _TABLE.match(spec.name):
            return Cut(0, self.table_rows(config, int(table[1])))
        return Cut(0, self.own(config.vocab_size)) if spec.name in ("embed.weight", "head.weight") else None

    def specs(self, config: Config, whole: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        """The tensors that this rank holds, under their stored names and with the shapes of its parts."""
        experts = self.held(config.n_routed_experts), self.held(config.dspark_n_routed_experts)
        specs = {}
        for name, spec in whole.items():
            if (expert := expert_number(name)) is not None:
                if expert in experts[is_drafter_tensor(name)]:
                    specs[name] = spec
            elif cut := self.cut(config, spec):
                specs[name] = spec._replace(shape=cut.shape(spec))
            elif not (self.rank and is_vision_tensor(name)):
                specs[name] = spec
        return specs
