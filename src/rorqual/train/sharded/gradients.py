"""The forward and backward passes of an optimizer step, when each rank runs some of its rows."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.checkpoint import set_checkpoint_early_stop

from rorqual.train.balance import Loads
from rorqual.train.batch import Batch
from rorqual.train.dealing import Deal
from rorqual.train.gradients import Gradients
from rorqual.train.objective import Objective, embed_images


class DealtGradients(Gradients):
    """An exchange of tokens waits for their counts, so no CUDA graph can hold a pass."""

    def __init__(self, objective: Objective, loads: Loads, accumulate: Callable[[], None], deal: Deal) -> None:
        super().__init__(dataclasses.replace(objective, whole=deal.whole), loads, accumulate, graphs=False)
        self._deal = deal

    def __call__(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        model, total = self._model, max(sum(float(batch.weights.sum()) for batch in batches), 1e-9)
        sums: dict[str, Tensor] = {}
        for batch, reports in self._deal.rounds(batches):
            batch = dataclasses.replace(batch, weights=batch.weights / total).to(model.device)
            given = images = embed_images(model, batch)
            if images is None and self._sight_learns:
                # A backward pass must go as deep here as on a rank with images, even through frozen layers.
                given = model.embed.weight.new_zeros(1, model.config.hidden_size)
            with set_checkpoint_early_stop(False):  # FSDP2 must see the end of a layer that runs again.
                measures, image_gradient = self._differentiate(batch, given, 1 / len(batches))
            if images is not None and image_gradient is not None:
                images.backward(image_gradient)
            self._accumulate()
            sums = {name: value * reports + sums.get(name, 0) for name, value in measures.items()}
        self._loads.add_up(self._deal.team)
        return self._deal.team.sum_each(sums)
