"""Compressed sparse attention (CSA2). Every layer has its own queries and window; its role decides the rest:

| Role    | Main entries            | Selection  |
|---------|-------------------------|------------|
| window  | none                    | none       |
| Full    | writes its own          | makes one  |
| Reindex | the latest Full layer's | makes one  |
| Reuse   | the latest Full layer's | the latest |

Main entries are kept in FP4, rounded after their rotation (report §2.4.4).
"""

import torch
from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.config import Config, Role
from rorqual.formats import Matrix, Storage
from rorqual.kernels.attention import Entries
from rorqual.kernels.store import Window
from rorqual.model.compressor import Compressor
from rorqual.model.indexer import Indexer
from rorqual.model.norm import Gain


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer, self.ratio, self.role = layer, config.ratio(layer), config.role(layer)
        all_heads, outputs = config.num_attention_heads * config.head_dim, config.o_groups * config.o_lora_rank
        self.wq_a = Matrix(Storage.FP8, config.q_lora_rank, config.hidden_size)
        self.q_norm = Gain(config.q_lora_rank)
        self.wq_b = Matrix(Storage.FP8, all_heads, config.q_lora_rank)
        self.wkv = Matrix(Storage.FP8, config.head_dim, config.hidden_size)
        self.kv_norm = Gain(config.head_dim)
        self.attn_sink = nn.Parameter(torch.zeros(config.num_attention_heads))
        self.wo_a = Matrix(Storage.FP8, outputs, all_heads // config.o_groups)
        self.wo_b = Matrix(Storage.FP8, config.hidden_size, outputs)
        if self.role is Role.FULL:
            self.compressor = Compressor(config, layer)
        if self.role in (Role.FULL, Role.REINDEX):
            self.indexer = Indexer(config, layer)

    def write_entries(self, x: Tensor, step: Step) -> None:
        """In a Full layer, store a main entry and an index key for each group that ends in this step.

        This comes before `forward` and apart from it, because it is all that the decoder does for most of a prompt.
        """
        latent = self.compressor(x, step)
        step.probe = x[:, 0]  # A value that is not finite stays in the streams, and the norm spreads it.
        # An entry appears at its group's last token, but is rotated to the first.
        rows, turns = step.closing_rows(self.ratio), step.turns(self.ratio, back=self.ratio - 1)
        step.ops.store(step.memory.entries[self.layer], rows, latent, turns)
        self.indexer.write_keys(latent, rows, turns, step)

    def write_window(self, kv: Tensor, step: Step) -> None:
        """Store the window entries of tokens that do not attend, from their product with `wkv`."""
        records, rows, turns = self._fresh(step)
        step.ops.store(records, rows, kv, turns, self.kv_norm.weight, step.config.rms_norm_eps)

    def _fresh(self, step: Step) -> Window:
        return Window(step.memory.windows[self.layer], step.fresh_rows, step.turns(self.ratio))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, width] to the same."""
        ops, config, memory = step.ops, step.config, step.memory
        gains = self.q_norm.weight, self.kv_norm.weight
        latent = ops.latents(x, (self.wq_a, self.wkv), gains, self._fresh(step), config.rms_norm_eps)
        if self.role in (Role.FULL, Role.REINDEX):
            self.indexer(x, latent, step)

        window, main = Entries(memory.windows[self.layer], step.window_rows), None
        if self.role is not Role.WINDOW:
            assert step.selection is not None
            main = Entries(memory.entries[config.kv_source(self.layer)], step.selection)
        heads = ops.linear(latent, self.wq_b).view(x.shape[0], -1, config.head_dim)
        if step.observer is not None and main is not None:
            step.observer.attended(step, self.layer, heads, self.attn_sink, window, main)
        heads = ops.attend(heads, step.turns(self.ratio), self.attn_sink, window, main)
        # Heads and groups are counted from the matrices, since a rank has only some of them.
        return ops.linear(ops.grouped_linear(heads.view(x.shape[0], -1, self.wo_a.columns), self.wo_a), self.wo_b)
