"""Tuned sparse attention, for prefill and decode alike."""

import ctypes

import torch
from torch import Tensor

from rorqual.kernels.attention import Entries
from rorqual.kernels.cuda import kernel, multiprocessors, target
from rorqual.kernels.cuda.records import RecordsArgument, argument

MOST_SPLITS = 16
JOINED_PARTS = 8


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "turns", "sink", "window_rows", "main_rows", "out", "logs")),
        ("window", RecordsArgument),
        ("main", RecordsArgument),
        ("tokens", ctypes.c_int),
        ("scale", ctypes.c_float),
    )


def attend(
    queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries | None, *, invariant: bool = False
) -> Tensor:
    tokens, heads, width = queries.shape
    counts = window.rows.shape[1], 0 if main is None else main.rows.shape[1]
    hopper = target(queries.device).hopper
    file, tile_heads, tile_entries, resident = ("attention", 64, 64, 1) if hopper else ("portable_attention", 16, 32, 2)
    room, jobs = resident * multiprocessors(queries.device), tokens * -(-heads // tile_heads)
    splits = 1 if invariant else choose_splits(sum(-(-count // tile_entries) for count in counts), room // jobs)
    out = torch.empty_like(queries)
    parts = out if splits == 1 else queries.new_empty(tokens, splits, heads, width)
    logs = sink if splits == 1 else sink.new_empty(tokens, splits, heads)
    tensors = queries, turns, sink, window.rows, (main or window).rows, parts, logs
    assert all(tensor.is_contiguous() for tensor in tensors)
    records = argument(window.records), argument((main or window).records)
    arguments = _Arguments(*(tensor.data_ptr() for tensor in tensors), *records, tokens, width**-0.5)

    sizes = {"HEADS": heads, "WIDTH": width, "ROTARY": 2 * turns.shape[1], "WINDOW": counts[0], "MAIN": counts[1]}
    blocks, threads = (min(jobs * splits, room), 384) if hopper else (jobs * splits, 128)
    joined = max(1, JOINED_PARTS // splits)
    sizes |= {"SPLITS": splits, "JOINED": joined}
    kernel(file, "attend", **sizes)(blocks, threads, arguments, out, shared=_shared_bytes(width, hopper))
    if splits > 1:
        kernel(file, "join_splits", **sizes)(-(-tokens * -(-heads // joined) * width // 1024), 128, arguments, out)
    return out


def _shared_bytes(width: int, hopper: bool) -> int:
    """The size of each kernel's `Shared`."""
    if hopper:
        return 3 * 64 * (64 if width <= 64 else -(-width // 128) * 128) * 2 + 2 * 5 * 128 * 16 + 128
    return 32 * -(-width // 64) * 64 * 2 + 4 * 16 * 32 * 4 + 16


def choose_splits(tiles: int, room: int) -> int:
    """The fewest splits that make the longest as short as it can be, with `room` blocks for each token."""
    longest = -(-tiles // max(1, min(room, MOST_SPLITS)))
    return -(-tiles // longest)
