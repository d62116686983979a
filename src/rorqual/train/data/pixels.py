"""Patches as one byte a value. Each of the 256 levels has its own bf16 value, so nothing is lost."""

import numpy as np
import numpy.typing as npt
import torch

_BITS_OF_LEVEL = ((torch.arange(256, device="cpu").float() / 255 - 0.5) / 0.5).bfloat16().view(torch.uint16).numpy()
_LEVEL_OF_BITS = np.zeros(2**16, np.uint8)
_LEVEL_OF_BITS[_BITS_OF_LEVEL] = np.arange(256)


def to_pixels(patches: torch.Tensor) -> npt.NDArray[np.uint8]:
    """From the bf16 patches of `preprocess_image`, in their shape."""
    return _LEVEL_OF_BITS.take(patches.view(torch.uint16).numpy())


def to_patches(pixels: npt.NDArray[np.uint8]) -> torch.Tensor:
    return torch.from_numpy(_BITS_OF_LEVEL.take(pixels)).view(torch.bfloat16)
