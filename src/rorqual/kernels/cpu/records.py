"""Packed records, read and written through lookup tables. The quantisers fill the tables, so the bits are theirs."""

import functools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rorqual.formats import PackedRecords, Quantiser, Records, floats
from rorqual.kernels import store as twins
from rorqual.kernels.cpu.arrays import Bytes, Floats, Integers, array
from rorqual.kernels.cpu.norm import normalised

PAIRED_BYTES = 1 << 14
"""Fewer codes don't repay bringing the larger table into the processor's cache."""
_INFINITY = 0x7F800000


class _Tables(NamedTuple):
    values: Floats
    """[256, 1 or 2]: what a byte of codes stands for."""
    pairs: Floats
    """[65536, 2 or 4]: likewise for two bytes."""
    scales: Floats
    """[256]"""
    codes: Bytes
    """[65536]: the code of an fp32, by its upper half. That half's last bit is set if any bit below it is."""
    edges: Integers
    """The bits of each largest magnitude at which a group's scale changes."""
    scale_codes: Bytes
    """The scale below the first edge, and from each edge on."""


@functools.cache
def _tables(quantiser: Quantiser) -> _Tables:
    def scale_code(bits: Integers) -> Bytes:
        return quantiser.encode_scale(torch.from_numpy(bits).view(torch.float32)).numpy()

    wanted, low, high = np.arange(256), np.zeros(256, np.int32), np.full(256, _INFINITY + 1, np.int32)
    for _ in range(31):  # Bisect for the least magnitude whose code is above each. NaN ends up with a step of its own.
        middle = low + (high - low) // 2
        above = scale_code(middle) > wanted
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    halves = torch.from_numpy(np.arange(1 << 16, dtype=np.uint32) << 16).view(torch.float32).split(1 << 13)
    if quantiser.bits == 8:
        values, codes = floats.decode_e4m3(byte[:, None]), [floats.encode_e4m3(part) for part in halves]
    else:
        values = floats.decode_e2m1(byte[:, None])
        codes = [floats.encode_e2m1(part.repeat_interleave(2)) & 15 for part in halves]
    pairs = array(values).take(np.arange(1 << 16, dtype=np.uint16).view(np.uint8), 0).reshape(1 << 16, -1)
    scale_codes = scale_code(np.insert(high, 0, 0))
    return _Tables(array(values), pairs, quantiser.decode_scale(byte).numpy(), np.concatenate(codes), high, scale_codes)


def read(records: Records, rows: Integers) -> Floats:
    """The values [n, width] of `rows` [n], none of which is -1."""
    if not isinstance(records, PackedRecords):
        return array(records.values).take(rows, 0)
    codes, scales = array(records.codes), array(records.scales)
    place = _place(rows, codes)
    return decode(records.quantiser, codes[place], scales[place])


def decode(quantiser: Quantiser, codes: Bytes, scales: Bytes) -> Floats:
    """[..., code_bytes] and [..., scale_bytes] to [records, width]."""
    tables = _tables(quantiser)
    values = tables.values.take(codes, 0) if codes.size < PAIRED_BYTES else tables.pairs.take(codes.view(np.uint16), 0)
    groups = values.reshape(-1, quantiser.group)
    groups *= tables.scales.take(scales).reshape(-1, 1)
    return groups.reshape(-1, scales.shape[-1] * quantiser.group)


def store(records: Records, rows: Tensor, x: Tensor, turns: Tensor, gain: Tensor | None = None, eps: float = 0) -> None:
    if not isinstance(records, PackedRecords):
        return twins.store(records, rows, x, turns, gain, eps)
    values = array(x).copy() if gain is None else normalised(array(x), gain, eps)
    rotate(values, as_complex(turns))
    targets, values = array(rows), values.reshape(-1, values.shape[-1])
    if -1 in targets.tolist():
        targets, values = targets[targets >= 0], values[targets >= 0]
    if len(targets):
        codes, scales = array(records.codes), array(records.scales)
        place = _place(targets, codes)
        codes[place], scales[place] = _encode(records.quantiser, values)


def as_complex(turns: Tensor) -> npt.NDArray[np.complex64]:
    """[tokens, pairs, 2] to [tokens, pairs]."""
    return array(turns).view(np.complex64)[..., 0]


def rotate(x: Floats, turns: npt.NDArray[np.complex64]) -> None:
    """Turn `x`, [tokens, width] or [tokens, heads, width], in place."""
    pairs = x.view(np.complex64)[..., x.shape[-1] // 2 - turns.shape[1] :]
    pairs *= turns if x.ndim == 2 else turns[:, None]


def _encode(quantiser: Quantiser, x: Floats) -> tuple[Bytes, Bytes]:
    tables, groups = _tables(quantiser), x.reshape(len(x), -1, quantiser.group)
    largest = np.maximum.reduce(np.abs(groups).view(np.int32), 2)
    places: npt.NDArray[np.intp] = np.asarray(tables.edges.searchsorted(largest, "right"))
    scales = tables.scale_codes.take(places)
    bits = (groups / tables.scales.take(scales)[..., None]).view(np.uint32).reshape(len(x), -1)
    codes = tables.codes.take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)
    return codes if quantiser.bits == 8 else np.bitwise_or(codes[:, 0::2], codes[:, 1::2] << 4), scales


def _place(rows: Integers, pages: Bytes) -> tuple[Any, Any]:
    if len(rows) == 1:
        page, record = divmod(rows.item(), pages.shape[1])
        return page, slice(record, record + 1)
    return (0, rows) if len(pages) == 1 else np.divmod(rows.astype(np.intp), pages.shape[1])
