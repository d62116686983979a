"""A document: what the data readers make, and what a batch is packed from."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rorqual.model.images import Image


@dataclass(frozen=True, eq=False)
class Document:
    """A text or a conversation. No token sees another document."""

    tokens: npt.NDArray[np.int32]
    """From the start token on, with a whole span of `image_token_id` for each image."""
    scored: npt.NDArray[np.bool_]
    """Whether the loss asks for each token. It never asks for the first, or for one in an image span."""
    images: tuple[tuple[int, Image], ...] = ()
    """Each image after the position at which its span starts, in order."""
    weight: float = 1.0
    """How much each of its scored tokens counts."""

    def __len__(self) -> int:
        return len(self.tokens)


Row = list[Document]
"""Documents that share one sequence of a batch. Each takes its length rounded up to `cache.memory.group_tokens`."""
