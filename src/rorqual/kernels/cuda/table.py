"""The set of tuned operations, and the devices and shapes that it covers."""

import torch

from rorqual.config import Config
from rorqual.kernels.table import Kernels


class TunedKernels(Kernels):
    tuned = True


def why_not_tuned(config: Config, device: torch.device) -> str | None:
    return "they are not written yet"
