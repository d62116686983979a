"""Seeded random weights for any config, made where they will be used.

A tensor depends only on the seed and its name: not on the order of reading, the rows asked for, or the device.
Each chunk of it combines two stretches of fixed noise, whose places are a hash of the seed, the name and the chunk.
That takes from one to four kernels a chunk, and unlike torch's generators it gives the same bits on a CPU and a GPU.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rorqual.config import Config
from rorqual.weights.names import expert_name, expert_number, weight_name
from rorqual.weights.schema import TensorSpec, tensor_specs
from rorqual.weights.tokenizer import read_tokenizer

_CHUNK = 1 << 22  # elements; each kind of noise is two chunks long
_ALIGNMENT = 16  # elements, so that kernels use their widest loads
_FP4_RMS = math.sqrt(sum(value**2 for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)
_FP8_STD = 64  # the largest code is then 192, well inside E4M3's range
_FP8_SIGN = 0x80
_E8M0_BIAS = 127

# By the end of a tensor's name: the mean and standard deviation of those that are not linear maps.
_MOMENTS = {
    ("norm.weight", "norm1.weight", "norm2.weight", "q_weight", "k_weight"): (1.0, 0.1),
    ("embed.weight", "attn_sink", "image_start", "image_end", "image_newline"): (0.0, 1.0),
    ("bias", "bias_vl"): (0.0, 0.01),  # small, or the routers would favour a few experts
    ("hc_attn_base", "hc_ffn_base"): (0.0, 0.5),
    ("hc_attn_scale", "hc_ffn_scale"): (0.5, 0.1),
}
# A linear map multiplies its input's root mean square by its gain, which is 1 unless it is here. Sublayers write
# less than they read, so that the streams grow slowly and what tokens have in common does not take them over.
_GAINS = {
    "markov_head.head.weight": 0.5,
    "head.weight": 2.0,  # the logits' standard deviation
    "attn.wq_b.weight": 1.5,  # the attention scores' standard deviation
    "wo_b.weight": 0.5,
    "w2.weight": 0.6,
}


class _Noise(NamedTuple):
    first_bytes: torch.Tensor  # uint8, uniform
    second_bytes: torch.Tensor
    bits: torch.Tensor  # uint8, 0 or 1
    fp8_codes: torch.Tensor  # uint8, E4M3 codes of a normal distribution
    fp8_signs: torch.Tensor  # uint8, a random sign bit
    normal: torch.Tensor  # fp32
    signs: torch.Tensor  # fp32, ±1


_Fill = Callable[[_Noise, slice, slice, torch.Tensor], object]


class SyntheticSource:
    """A `Source` whose activations stay of order 1 at any depth. Its answers are noise."""

    synthetic = True

    def __init__(
        self,
        config: Config,
        seed: int = 0,
        *,
        name: str = "synthetic",
        tokenizer_path: Path | None = None,
        distinct: int | None = None,
    ) -> None:
        self.name = name
        self.config = config
        self.seed, self.distinct = seed, distinct
        self.tokenizer_path = tokenizer_path
        self._noise: dict[torch.device, _Noise] = {}

    @functools.cached_property
    def _specs(self) -> dict[str, TensorSpec]:
        return tensor_specs(self.config)

    def open(self) -> None:
        if self.tokenizer_path is not None:
            read_tokenizer(self.tokenizer_path, self.config)

    def token_classes(self) -> torch.Tensor:
        classes = self.config.engram_compressed_vocab_size if self.config.engram_layer_ids else 1
        return torch.arange(self.config.vocab_size, dtype=torch.int32, device="cpu") % classes

    def read(self, name: str, device: torch.device | str = "cpu") -> torch.Tensor:
        spec = self._specs[name]
        out = torch.empty(spec.shape, dtype=spec.torch_dtype, device=device)
        self.read_rows(name, 0, spec.shape[0], out)
        return out

    def read_rows(self, name: str, start: int, stop: int, out: torch.Tensor) -> None:
        spec = self._specs[name]
        spec.check_rows(start, stop, out)
        if out.device not in self._noise:
            self._noise[out.device] = _Noise(*(kind.to(out.device) for kind in _host_noise()))
        noise, fill, flat = self._noise[out.device], self._filler(spec), out.detach().view(-1)
        origin, done = start * math.prod(spec.shape[1:]), 0
        while done < flat.numel():
            chunk, skipped = divmod(origin + done, _CHUNK)
            count = min(_CHUNK - skipped, flat.numel() - done)
            first, second = (
                slice(place + skipped, place + skipped + count) for place in self._places(self.stored_as(name), chunk)
            )
            fill(noise, first, second, flat[done : done + count])
            done += count

    def stored_as(self, name: str) -> str:
        """The first name with the same values. It differs only for an expert that repeats an earlier one."""
        if self.distinct is None or (number := expert_number(name)) is None:
            return name
        return expert_name(name, number % self.distinct)

    def close(self) -> None:
        self._noise.clear()

    def _places(self, name: str, chunk: int) -> tuple[int, int]:
        digest = int.from_bytes(hashlib.blake2b(f"{self.seed} {name} {chunk}".encode(), digest_size=8).digest())
        mask = _CHUNK - _ALIGNMENT
        return digest & mask, (digest >> 32) & mask

    def _filler(self, spec: TensorSpec) -> _Fill:
        match spec.dtype:
            case "I8":
                return _fill_fp4
            case "F8_E4M3":
                return _fill_fp8
            case "F8_E8M0":
                weight = self._specs[weight_name(spec.name)]
                code_rms = _FP4_RMS if weight.dtype == "I8" else _FP8_STD
                return functools.partial(_fill_scales, _moments(weight)[1] / code_rms)
            case _:
                return functools.partial(_fill_normal, *_moments(spec))


def _moments(spec: TensorSpec) -> tuple[float, float]:
    """The mean and standard deviation of a tensor's real values."""
    for endings, moments in _MOMENTS.items():
        if spec.name.endswith(endings):
            return moments
    gain = next((gain for ending, gain in _GAINS.items() if spec.name.endswith(ending)), 1.0)
    inputs = spec.shape[1] * (2 if spec.dtype == "I8" else 1)
    return 0.0, gain / math.sqrt(inputs)


def _fill_fp4(noise: _Noise, first: slice, second: slice, out: torch.Tensor) -> None:
    torch.bitwise_xor(noise.first_bytes[first], noise.second_bytes[second], out=out)


def _fill_fp8(noise: _Noise, first: slice, second: slice, out: torch.Tensor) -> None:
    torch.bitwise_xor(noise.fp8_codes[first], noise.fp8_signs[second], out=out)


def _fill_scales(rms: float, noise: _Noise, first: slice, second: slice, out: torch.Tensor) -> None:
    """Powers of two with this root mean square: a base, doubled on a fair coin and again on a weighted one."""
    mean_square = rms**2 / 2.5  # The fair coin multiplies it by (1 + 4) / 2.
    exponent = math.floor(math.log2(mean_square) / 2)
    chance = (mean_square / 4.0**exponent - 1) / 3
    torch.add(noise.bits[second], noise.first_bytes[first] < min(round(256 * chance), 255), out=out)
    out.add_(exponent + _E8M0_BIAS)


def _fill_normal(mean: float, std: float, noise: _Noise, first: slice, second: slice, out: torch.Tensor) -> None:
    # One rounding an operation: a fused multiply-add would differ between devices.
    values = (noise.normal[first] * noise.signs[second]).mul_(std)
    out.copy_(values.add_(mean) if mean else values)


@functools.cache
def _host_noise() -> _Noise:
    generator = np.random.default_rng(0)
    first, second = generator.integers(0, 256, (2, 2 * _CHUNK), np.uint8)
    quantiles = torch.special.ndtri((torch.arange(256, dtype=torch.float32, device="cpu") + 0.5) / 256)
    fp8_codes = (quantiles * _FP8_STD).to(torch.float8_e4m3fn).view(torch.uint8).numpy()[first]
    normal = generator.standard_normal(2 * _CHUNK, np.float32)
    signs = (second & 2).astype(np.float32) - 1
    arrays = (first, second, second & 1, fp8_codes, second & _FP8_SIGN, normal, signs)
    return _Noise(*(torch.from_numpy(array) for array in arrays))
