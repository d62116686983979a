"""Tensors as NumPy arrays and back, without copies.

`Tensor.numpy` costs as much as three operations, and a step would call it 700 times. So a tensor remembers its view.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Floats = npt.NDArray[np.float32]
Integers = npt.NDArray[np.int32]
Bytes = npt.NDArray[np.uint8]


def array(source: Tensor) -> npt.NDArray[Any]:
    """Moving or casting a model gives its parameters other memory, which the address shows."""
    address, view = source.__dict__.get("_view", (None, None))
    if address != source.data_ptr():
        if source.dtype is torch.bfloat16:  # The gains of a packed model, which are only read.
            return source.float().numpy()
        view = source.numpy()
        source.__dict__["_view"] = source.data_ptr(), view
    return view


def tensor(view: npt.NDArray[Any]) -> Tensor:
    result = torch.from_numpy(view)
    result.__dict__["_view"] = result.data_ptr(), view
    return result
