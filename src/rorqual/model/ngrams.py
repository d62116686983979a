"""What Engram's hashing needs and a checkpoint does not store: token classes, multipliers and primes.

A trained table means something only under exactly these values, so a mismatch with the config is an error.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers

from rorqual.config import Config
from rorqual.errors import ModelError

_SEED_PER_LAYER = 10007
_KEPT_SPACE = "\ue000"  # stands in for a lone space, so that trimming spares it
_SIEVE_SEGMENT = 1 << 16


class HashConstants(NamedTuple):
    """One Engram layer's constants, int64 on the CPU. Column i reads row `hash % primes[i] + offsets[i]`."""

    multipliers: torch.Tensor  # [engram_max_ngram_size]
    primes: torch.Tensor  # [engram_columns], by order and then by head
    offsets: torch.Tensor  # [engram_columns]


def token_classes(tokenizer: Tokenizer, config: Config) -> torch.Tensor:
    """int32 [vocab_size]: one class for the tokens that differ only in case, accents or surrounding white space.

    Ids that only pad the embedding beyond the tokenizer's last token get the class of `engram_pad_token_id`.
    """
    size = tokenizer.get_vocab_size(with_added_tokens=True)
    if size > config.vocab_size:
        raise ModelError(
            f"The tokenizer has {size:,} tokens, but vocab_size is {config.vocab_size:,}. "
            "Use the tokenizer that the model was trained with."
        )
    fold = _folding()
    numbers: dict[str, int] = {}
    classes = []
    for token in range(size):
        text = tokenizer.decode([token], skip_special_tokens=False)
        key = tokenizer.id_to_token(token) if "\ufffd" in text else fold.normalize_str(text)
        classes.append(numbers.setdefault(key or text, len(numbers)))
    if config.engram_layer_ids and len(numbers) != config.engram_compressed_vocab_size:
        raise ModelError(
            f"The tokenizer has {len(numbers):,} Engram classes, but engram_compressed_vocab_size is "
            f"{config.engram_compressed_vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    padding = classes[config.engram_pad_token_id] if 0 <= config.engram_pad_token_id < size else 0
    return torch.tensor(classes + [padding] * (config.vocab_size - size), dtype=torch.int32, device="cpu")


def hash_constants(config: Config, layer: int) -> HashConstants:
    """The constants of the Engram layer with the model index `layer`."""
    place = config.engram_layer_ids.index(layer)
    primes = _layer_primes(config)[place]
    if (rows := int(primes.sum())) != config.engram_num_embeddings[place]:
        raise ModelError(
            f"engram_num_embeddings[{place}] is {config.engram_num_embeddings[place]:,}, but the primes from "
            f"engram_vocab_size {config.engram_vocab_size:,} on give layer {layer} a table of {rows:,} rows."
        )
    # The bound keeps every class times every multiplier within int64.
    bound = max((2**63 - 1) // config.engram_compressed_vocab_size // 2, 1)
    draws = np.random.default_rng(_SEED_PER_LAYER * layer).integers(0, bound, config.engram_max_ngram_size, np.int64)
    arrays = (2 * draws + 1, primes, primes.cumsum() - primes)
    return HashConstants(*(torch.from_numpy(array) for array in arrays))


def table_sizes(config: Config) -> tuple[int, ...]:
    """The `engram_num_embeddings` that the config's other Engram values imply."""
    return tuple(int(primes.sum()) for primes in _layer_primes(config))


def _folding() -> normalizers.Normalizer:
    """The tokenizers library's own normalisers: Python's string methods differ from them on a few characters."""
    return normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
            normalizers.Replace(Regex(r"\A \z"), _KEPT_SPACE),
            normalizers.Strip(),
            normalizers.Replace(_KEPT_SPACE, " "),
        ]
    )


def _layer_primes(config: Config) -> np.ndarray:
    """int64 [Engram layers, columns]: consecutive primes, none used twice."""
    layers, columns = len(config.engram_layer_ids), config.engram_columns
    primes = _primes_from(config.engram_vocab_size, layers * columns) if layers else ()
    return np.array(primes, dtype=np.int64).reshape(layers, columns if layers else 0)


@functools.lru_cache(maxsize=8)
def _primes_from(start: int, count: int) -> tuple[int, ...]:
    """The first `count` primes that are at least `start`, by a segmented sieve."""
    primes: list[int] = []
    low = max(start, 2)
    while len(primes) < count:
        is_prime = np.ones(_SIEVE_SEGMENT, dtype=bool)
        for divisor in (2, *range(3, math.isqrt(low + _SIEVE_SEGMENT) + 1, 2)):
            is_prime[max(divisor * divisor - low, -low % divisor) :: divisor] = False
        primes += (np.flatnonzero(is_prime) + low).tolist()
        low += _SIEVE_SEGMENT
    return tuple(primes[:count])
