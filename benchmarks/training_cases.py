"""What the training benchmark runs: a stage of a preset, its random documents, and the operations that they need."""

import dataclasses
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models

from rorqual.config import Config, Role
from rorqual.kernels.table import TrainingKernels
from rorqual.model.transformer import Transformer
from rorqual.train.data.packing import pack
from rorqual.train.documents import Document, Row
from rorqual.train.groups import Grouping
from rorqual.train.optimizers import Muon
from rorqual.train.plan import page_tokens
from rorqual.train.recipe import Recipe, Stage
from rorqual.weights.tokenizer import TOKENIZER

WARM_RATE = 0.01
"""Of the learning rate, as early in a warm-up. At the whole rate a new model's routing could collapse."""


@dataclass(frozen=True)
class Case:
    preset: str
    recipe: Recipe
    stage: Stage
    steps: int
    document_tokens: int | None
    """Their mean length. None fills each row with one document."""

    def __str__(self) -> str:
        stage = self.stage
        shape = f"{stage.batches} x {stage.sequences} x {stage.length:,} tokens a step"
        documents = f", documents of about {self.document_tokens:,}" if self.document_tokens else ""
        return f"{self.preset}, {stage.name}: {shape}{documents}{', recomputed' * stage.recompute}"

    @property
    def config(self) -> Config:
        """Fitted to the tokenizer of `write_tokenizer`."""
        return dataclasses.replace(self.recipe.model, engram_compressed_vocab_size=self.recipe.model.vocab_size)

    @property
    def rate(self) -> float:
        return WARM_RATE * self.recipe.optimizer.learning_rate

    def write_tokenizer(self, directory: Path) -> Path:
        """Engram needs one. Each token is a class of its own."""
        vocabulary = {str(token): token for token in range(self.config.vocab_size)}
        Tokenizer(models.WordLevel(vocabulary, "0")).save(str(directory / TOKENIZER))
        return directory / TOKENIZER

    def rows(self, count: int, random: np.random.Generator) -> list[Row]:
        length, config = self.stage.length, self.config

        def document(size: int) -> Document:
            return Document(random.integers(1, config.vocab_size, size, np.int32), np.arange(size) > 0)

        if self.document_tokens is None:
            return [[document(length)] for _ in range(count)]
        # Twice what is needed, because the last rows of a finite supply are not full.
        sizes, total = [], 0
        while total < 2 * count * length:
            sizes.append(min(1 + int(random.geometric(1 / (self.document_tokens - 1))), length))
            total += sizes[-1]
        return pack(map(document, sizes), length, page_tokens(config))[:count]

    def flops(self, lengths: Sequence[int]) -> dict[str, float]:
        """The mean operations for a token of documents of these lengths, in both passes.

        Recomputation, the indexers' loss and the optimizer do not count. A selection has no backward pass.
        """
        config = self.stage.apply(self.config)
        attended, scored = visible_entries(config, lengths)
        parameters = active_matrix_parameters(config)
        parts = {
            "matrices": 6 * parameters,
            "attention": 12 * config.num_attention_heads * config.head_dim * attended,
            "index_scores": 2 * config.index_n_heads * config.index_head_dim * scored,
        }
        counts = {"active_matrix_parameters": parameters, "attended_entries": attended, "scored_keys": scored}
        return {"total": sum(parts.values())} | parts | counts


def active_matrix_parameters(config: Config) -> int:
    """Those that one token of text is multiplied by: the head's too, but no row that it only looks up."""
    with torch.device("meta"):
        model = Transformer(config, None, torch.float32, TrainingKernels())
    groups, total = Grouping().of(model), config.vocab_size * config.hidden_size
    for name, parameter in model.named_parameters():
        if groups[name].part in ("backbone", "indexers") and isinstance(groups[name].rule, Muon):
            total += parameter[0].numel() * config.num_experts_per_tok if ".experts." in name else parameter.numel()
    return total


def visible_entries(config: Config, lengths: Sequence[int]) -> tuple[float, float]:
    """The entries that a mean token attends to, and the keys that it scores, added over the layers."""
    seen = np.arange(1, max(lengths) + 1)
    attended, scored = config.num_hidden_layers * np.minimum(seen, config.sliding_window), np.zeros_like(seen)
    for layer in filter(config.ratio, range(config.num_hidden_layers)):
        entries = seen // config.ratio(layer)
        if layer > config.candidate_source_layer_id >= 0:  # The pool's newest block is seen only in part.
            block = config.candidate_block_size
            entries = np.minimum(entries, block * config.candidate_topk_blocks - -entries % block)
        attended += np.minimum(entries, config.index_topk)
        if config.role(layer) is not Role.REUSE:
            scored += entries
    last = np.asarray(lengths) - 1
    return float(attended.cumsum()[last].sum() / sum(lengths)), float(scored.cumsum()[last].sum() / sum(lengths))


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def start_afresh(device: torch.device) -> None:
    """Make `device` the current one, free what is no longer used, and forget the peak of its memory."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # This also sets up the allocator, whose peak can't be reset before that.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> dict[str, int]:
    if device.type != "cuda":
        return {}
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated(device),
        "reserved_bytes": torch.cuda.max_memory_reserved(device),
    }
