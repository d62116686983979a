"""DeepSeek-V4.1, top to bottom. "The report" in this folder is its technical report, arXiv 2609.19969.

Training, the CPU and the GPU all run `Transformer.run`. They differ only in the step that it is handed, which brings
the kernels and the memory. A step with a `tail` runs the decoder only on a prompt's end, which is bounded replay
(report §3.2.2).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rorqual.cache.memory import Memory, Unpacked
from rorqual.cache.paged import Layout, PagedCache
from rorqual.cache.step import Run, Step
from rorqual.config import Config, Role
from rorqual.formats import Matrix, Storage
from rorqual.kernels.lookup import lookup
from rorqual.kernels.table import Kernels
from rorqual.model.drafter import Draft, Drafter
from rorqual.model.engram import NgramHasher
from rorqual.model.images import Image
from rorqual.model.inputs import check_ids, find_spans
from rorqual.model.layer import Layer
from rorqual.model.norm import Gain
from rorqual.model.streams import Streams
from rorqual.model.vision import Aligner, VisionTransformer


class Transformer(nn.Module):
    def __init__(self, config: Config, token_classes: Tensor | None, dtype: torch.dtype, ops: Kernels) -> None:
        """A model with unset weights, whose activations are `dtype`. `token_classes` is Engram's; see `ngrams.py`."""
        super().__init__()
        self.config, self.dtype, self.ops = config, dtype, ops
        width, experts = config.hidden_size, (config.n_routed_experts, config.num_experts_per_tok)
        self.embed = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, width), freeze=False)
        self.hasher = None if token_classes is None else NgramHasher(config, token_classes)
        self.layers = nn.ModuleList(Layer(config, index, *experts) for index in range(config.num_hidden_layers))
        self.norm = Gain(width)
        self.head = Matrix(Storage.BF16, config.vocab_size, width)
        self.mtp = Drafter(config) if config.has_drafter else None
        if config.vision is not None:
            self.vision, self.aligner = VisionTransformer(config.vision), Aligner(config.vision, width)
            self.image_start, self.image_newline, self.image_end = (nn.Parameter(torch.empty(width)) for _ in range(3))

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    def run(self, token_ids: Tensor, step: Step, image_embeddings: Tensor | None = None) -> Tensor:
        """Take one step. Returns the input of the head, [tokens, width], for the tokens that the decoder ran.

        `token_ids` is [tokens]. `image_embeddings` has a row for each of them that lies in an image span.
        """
        config, encoder = self.config, step
        embeddings = self.embed_tokens(token_ids)
        if image_embeddings is not None:
            row = (step.tokens.is_image.cumsum(0) - 1).clamp(min=0)
            embeddings = torch.where(step.tokens.is_image[:, None] != 0, lookup(image_embeddings, row), embeddings)
        streams = Streams(embeddings, step)
        engram_rows = {} if self.hasher is None else self.hasher(token_ids, step)
        drafter = self.mtp if len(step.memory.windows) > config.num_hidden_layers else None
        means = []

        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            if layer.engram is not None:
                streams.values = layer.engram(streams.values, engram_rows.pop(index), step)
            x = streams.read(layer.attn_norm)
            if drafter is not None and index in config.dspark_target_layer_ids:
                means.append(streams.values.mean(1).to(self.dtype))
            if layer.attn.role is Role.FULL:
                layer.attn.write_entries(x, step)
            if encoder.tail is not None and index == config.decoder_start:
                # The decoder's only global memory is the entries just written, so most of a prompt ends here.
                kept, step = encoder.tail
                streams.narrow(kept)
                x, means = x[kept], [mean[kept] for mean in means]
                engram_rows = {later: rows[kept] for later, rows in engram_rows.items()}
                step.pool = None if encoder.pool is None else encoder.pool[kept]
                if not len(step):
                    break
            layer(x, streams, step)
        else:
            x = streams.read(self.norm)
            if drafter is not None:
                drafter.write_context(means, step)
        step.memory.keep(encoder.tokens, step.tokens)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] to fp32 [tokens, vocabulary]."""
        return self.ops.linear(hidden, self.head, wide=True)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        return lookup(self.embed.weight, token_ids).to(self.dtype)

    def embed_image(self, image: Image) -> Tensor:
        """The embeddings [span, width] of an image's span."""
        return self.embed_patches(image.patches[None].to(self.device), image.grid)[0]

    def embed_patches(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        """[images, patches, pixels] to [images, span, width]: a start, rows of cells that end in a newline, an end."""
        cells = self.aligner(self.vision(patches.to(self.dtype), grid))
        start, newline, end = (mark.to(self.dtype) for mark in (self.image_start, self.image_newline, self.image_end))
        rows = torch.cat((cells, newline.expand(*cells.shape[:2], 1, -1)), 2).flatten(1, 2)
        return torch.cat((start.expand(len(rows), 1, -1), rows, end.expand(len(rows), 1, -1)), 1)

    def draft(self, anchors: Tensor, step: Step, choose: Callable[[Tensor], Tensor] | None = None) -> Draft:
        """Propose the tokens after `anchors` [sequences], each chosen but not yet run. Nothing is remembered.

        The step has a run of one block for each sequence, from the anchor's position. `choose` picks tokens from
        logits; the default is greedy.
        """
        assert self.mtp is not None
        return self.mtp.forward(anchors, step, self.embed_tokens, self.head, choose or (lambda row: row.argmax(-1)))

    def forward(self, token_ids: Tensor, *, images: Sequence[Image] = ()) -> Tensor:
        """Run every layer on every token: ids [batch, tokens] to fp32 logits [batch, tokens, vocabulary].

        `images` come from `preprocess_image`, in the order in which their spans stand in `token_ids`. Every position of
        a span has the id `config.image_token_id`.
        """
        return self.run_whole(token_ids, self.whole_step(token_ids, images), images)

    def whole_step(self, token_ids: Tensor, images: Sequence[Image]) -> Step:
        """One that runs each row from position 0, in a memory of its own."""
        check_ids(token_ids, self.config)
        (batch, length), spans = token_ids.shape, find_spans(token_ids, images, self.config)
        return Step.of(self._memory(batch, length), [Run(row, 0, length, 0, spans[row]) for row in range(batch)])

    def run_whole(self, token_ids: Tensor, step: Step, images: Sequence[Image]) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.ops.tuned):
            image_embeddings = torch.cat([self.embed_image(image) for image in images]) if images else None
            hidden = self.run(token_ids.to(self.device).flatten(), step, image_embeddings)
            return self.logits(hidden).view(*token_ids.shape, -1)

    def _memory(self, batch: int, length: int) -> Memory:
        """A memory for one pass. The tuned kernels read only packed entries, and have no backward pass."""
        if not self.ops.tuned:
            return Unpacked.of(self.config, batch, length, self.dtype, self.device)
        layout = Layout(self.config, slots=batch, pages=0, context_tokens=length, step_tokens=batch * length)
        return PagedCache.mapped(layout, self.ops, self.dtype, self.device)
