"""Which arithmetic a model runs in, on which device."""

import functools
import logging
from dataclasses import dataclass, replace

import torch

from rorqual.config import Config
from rorqual.errors import RequestError
from rorqual.kernels.by_token import by_token
from rorqual.kernels.cpu.table import CpuKernels
from rorqual.kernels.cuda import Target, target
from rorqual.kernels.cuda.self_check import find_fault
from rorqual.kernels.cuda.table import InvariantKernels, TunedKernels, why_not_tuned
from rorqual.kernels.table import Kernels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Numerics:
    dtype: torch.dtype
    """Of activations and residual streams. The caches' quantisers are on in every mode."""
    ops: Kernels
    quantises_inputs: bool = False

    @property
    def family(self) -> str:
        """Stored entries are named after it, so it must never change."""
        if isinstance(self.ops, TunedKernels):
            return "hopper" if self.ops.target.hopper else "portable"
        return "cpu" if isinstance(self.ops, CpuKernels) else "plain"

    def describe(self) -> str:
        if isinstance(self.ops, TunedKernels):
            kind = "tuned Hopper" if self.ops.target.hopper else f"portable {self.ops.target.architecture}"
        else:
            kind = "NumPy and PyTorch" if isinstance(self.ops, CpuKernels) else "PyTorch"
        return f"{'batch-invariant ' * self.ops.invariant}{kind} kernels in {str(self.dtype).removeprefix('torch.')}"

    def deterministic(self) -> "Numerics":
        """The same arithmetic, on kernels that give a token the same bits in every step."""
        ops = self.ops
        return replace(self, ops=InvariantKernels(ops.target) if isinstance(ops, TunedKernels) else by_token(ops))


EXACT = Numerics(torch.float32, Kernels())
RELEASED = Numerics(torch.bfloat16, Kernels(), quantises_inputs=True)
"""The arithmetic of DeepSeek's own code. `fast` must be as close to `EXACT` as this is."""
TUNED = Numerics(torch.bfloat16, TunedKernels())
CPU = Numerics(torch.float32, CpuKernels())
"""Few CPUs multiply bf16 faster than fp32."""


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise RequestError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    found = torch.cuda.device_count()
    wrapped = isinstance(device, str) and str(chosen) != device  # PyTorch keeps an index in one byte.
    if wrapped or not 0 <= (chosen.index or 0) < found:
        raise RequestError(f"There is no device {str(device)!r}: PyTorch sees {found} GPUs. Use device 'cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def choose_numerics(name: str, config: Config, device: torch.device) -> Numerics:
    if name not in ("exact", "fast"):
        raise RequestError(f"numerics must be 'fast' or 'exact', not {name!r}.")
    if name == "exact":
        return EXACT
    if device.type == "cpu":
        return CPU
    reason = why_not_tuned(config, device)
    if reason is None and target(device).hopper:
        return TUNED
    reason = reason or _why_not_portable(config, device, target(device))
    if reason is None:
        return Numerics(torch.bfloat16, TunedKernels(target(device)))
    log.warning("Using the plain PyTorch kernels, which are much slower than the tuned ones: %s.", reason)
    return Numerics(torch.bfloat16, Kernels()) if torch.cuda.get_device_capability(device)[0] >= 8 else EXACT


@functools.cache
def _why_not_portable(config: Config, device: torch.device, card: Target) -> str | None:
    if (fault := find_fault(config, device)) is not None:
        return f"the portable ones failed their self-check on this GPU ({fault})"
    log.warning(
        "This GPU runs the portable kernels for %s. They passed a short self-check just now, but their authors have "
        "run them only on Hopper, not on such a card. `--numerics exact` uses plain PyTorch instead.",
        card.architecture,
    )
    return None
