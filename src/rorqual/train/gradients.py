"""The forward and backward passes of an optimizer step. With the fused kernels each batch is one CUDA graph."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.train.balance import Loads
from rorqual.train.batch import Batch
from rorqual.train.objective import Objective, embed_images


class Results(NamedTuple):
    measures: dict[str, Tensor]
    image_gradient: Tensor | None


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    image_embeddings: Tensor | None
    results: Results


class Gradients:
    """For one stage: its switches, what requires a gradient, and the shape and number of its batches never change."""

    def __init__(self, objective: Objective, loads: Loads, accumulate: Callable[[], None], *, graphs: bool) -> None:
        """`accumulate` takes each parameter's `.grad`, if it has one, and leaves None, without waiting."""
        self._objective, self._loads, self._accumulate = objective, loads, accumulate
        self._model, self._graphs = objective.model, graphs
        model = self._model
        sight = () if model.config.vision is None else (*model.vision.parameters(), *model.aligner.parameters())
        self._sight_learns = objective.switches.backbone and any(parameter.requires_grad for parameter in sight)
        """If not, images take no gradient, which would draw a backward pass through every frozen layer."""
        self._captured: _Captured | None = None
        self._warm = False

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Accumulate the gradient of the mean loss over `batches`, which are on the CPU. Returns measures."""
        total = max(sum(float(batch.weights.sum()) for batch in batches), 1e-9)
        sums: dict[str, Tensor] = {}
        for batch in batches:
            batch = dataclasses.replace(batch, weights=batch.weights / total).to(self._model.device)
            # The number and sizes of images vary, so the vision transformer stays outside the graph.
            images = embed_images(self._model, batch)
            run = self._replay if self._graphs else self._passes
            measures, image_gradient = run(batch, None if images is None else images.detach(), 1 / len(batches))
            if images is not None and image_gradient is not None:
                images.backward(image_gradient[: len(images)])
                self._accumulate()
            sums = {name: value + sums.get(name, 0) for name, value in measures.items()}
        return sums

    def _passes(self, batch: Batch, images: Tensor | None, share: float) -> Results:
        results = self._differentiate(batch, images, share)
        self._accumulate()
        return results

    def _differentiate(self, batch: Batch, images: Tensor | None, share: float) -> Results:
        if images is not None:
            images = images.detach().requires_grad_(self._sight_learns)
        losses = self._objective(batch, images, self._loads, share)
        if losses.draft is not None:
            assert self._model.mtp is not None
            losses.draft.backward(inputs=[p for p in self._model.mtp.parameters() if p.requires_grad])
        if losses.backbone is not None and losses.backbone.requires_grad:
            losses.backbone.backward()
        return Results(losses.measures, None if images is None else images.grad)

    def _replay(self, batch: Batch, images: Tensor | None, share: float) -> Results:
        if not self._warm:  # Kernels are compiled as they first run, and that can't be captured.
            self._warm = True
            return self._passes(batch, self._room_for(images, batch), share)
        if self._captured is None:
            gc.collect()  # Whatever is left of the first pass would tie the parameters' gradients to its stream.
            graph, room = torch.cuda.CUDAGraph(), self._room_for(None, batch)
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._captured = _Captured(graph, batch, room, self._passes(batch, room, share))
        graph, inputs, room, results = self._captured
        for held, new in zip(inputs.tensors, batch.tensors, strict=True):
            held.copy_(new)
        if room is not None and images is not None:
            room[: len(images)] = images
        graph.replay()
        return results

    def _room_for(self, images: Tensor | None, batch: Batch) -> Tensor | None:
        """`images`, with rows enough for a batch that is all images."""
        if self._model.config.vision is None:
            return None
        room = batch.weights.new_zeros(len(batch.ids), self._model.config.hidden_size, dtype=self._model.dtype)
        if images is not None:
            room[: len(images)] = images
        return room
