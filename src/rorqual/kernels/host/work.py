"""A call's arithmetic, cut into items that any thread may do. Numba compiles all of it.

There are three phases, and each needs the one before it to be complete:

0. a part of a pair's row of x becomes records (see products.py);
1. a few rows of an expert's gate and up products become records of the hidden activation, for all its pairs;
2. a few rows of its down product become output.

No sum is split between items, so a result depends neither on the threads nor on the other pairs.
"""

from typing import Any

import numpy as np

from rorqual.kernels.host.native import bits_of, call, compiled, float_of, pointer
from rorqual.kernels.host.products import (
    LANE_COLUMNS,
    LANES,
    MAX_ROWS,
    MAX_TOKENS,
    RECORD_BYTES,
    WEIGHT_BITS,
)

PHASES = 3
# One released expert gives 144 and 160 items, which 16 threads share evenly.
HIDDEN_ROWS, OUTPUT_ROWS = 16, MAX_ROWS
INPUT_COLUMNS = 8 * LANES * LANE_COLUMNS
RESULTS_BYTES = 4 * MAX_TOKENS * MAX_ROWS
SCRATCH_BYTES = 2 * RESULTS_BYTES
"""Of each thread."""

MATRIX = np.dtype([(name, np.int64) for name in ("product", "columns", "records", "token_bytes")])
"""A product's code and its input: the address of every pair's records."""
JOB = np.dtype(
    [(name, np.int64) for name in ("x", "tokens", "weights", "addresses", "out", "firsts")]
    + [(name, np.int64) for name in ("pairs", "experts", "is_bf16", "product_rows", "signal")]
    + [("limit", np.float64), ("inward", MATRIX), ("outward", MATRIX)]
)
"""It starts with the addresses of a call's arrays. `firsts` has each expert's first pair, and then `pairs`."""

Place = tuple[int, int]
"""The addresses of a row's codes and of its scales."""

_INFINITY = 0x7F800000
_NAN = np.float32("nan")


@compiled
def describe_job(job: Any, x: Any, tokens: Any, weights: Any, addresses: Any, out: Any) -> bool:
    """Whether every token is a row of `x`. That and `out` come as uint16, whichever they hold."""
    job.x, job.tokens, job.weights = x.ctypes.data, tokens.ctypes.data, weights.ctypes.data
    job.addresses, job.out = addresses.ctypes.data, out.ctypes.data
    job.pairs, job.experts, job.is_bf16 = len(tokens), 0, x.shape[1] == job.inward.columns
    firsts = pointer(job.firsts, np.int64)
    for pair in range(job.pairs):
        if not 0 <= tokens[pair] < len(x):
            return False
        differs = pair == 0
        for part in range(6):
            differs = differs or addresses[pair, part] != addresses[pair - 1, part]
        if differs:
            firsts[job.experts] = pair
            job.experts += 1
    firsts[job.experts] = job.pairs
    return True


@compiled
def count_items(job: Any, phase: int) -> int:
    if phase == 0:
        return job.pairs * -(-job.inward.columns // INPUT_COLUMNS)
    return job.experts * (job.outward.columns // HIDDEN_ROWS if phase == 1 else job.inward.columns // OUTPUT_ROWS)


@compiled
def do_item(job: Any, phase: int, item: int, scratch: int) -> None:
    if phase == 0:
        pair, part = divmod(item, count_items(job, phase) // job.pairs)
        _read_input(job, pair, part * INPUT_COLUMNS, scratch)
        return
    expert, part = divmod(item, count_items(job, phase) // job.experts)
    firsts = pointer(job.firsts, np.int64)
    # After an expert's first tokens, these rows of it are in the core's cache.
    for pair in range(firsts[expert], firsts[expert + 1], MAX_TOKENS):
        tokens = min(MAX_TOKENS, firsts[expert + 1] - pair)
        if phase == 1:
            _make_hidden(job, pair, tokens, part * HIDDEN_ROWS, scratch)
        else:
            _make_output(job, pair, tokens, part * OUTPUT_ROWS, scratch)


@compiled
def _read_input(job: Any, pair: int, first: int, scratch: int) -> None:
    width, step = job.inward.columns, LANES * LANE_COLUMNS
    start = pointer(job.tokens, np.int32)[pair] * width
    for column in range(first, min(width, first + INPUT_COLUMNS), step):
        count, values = min(step, width - column), job.x + 4 * (start + column)
        if job.is_bf16:
            halves, widened = pointer(job.x + 2 * (start + column), np.uint16), pointer(scratch, np.uint32)
            for index in range(count):
                widened[index] = halves[index] << 16
            values = scratch
        _write_records(job.inward, pair, column, values, count)


@compiled
def _make_hidden(job: Any, pair: int, tokens: int, row: int, scratch: int) -> None:
    gate, up = _locate(job, job.inward, pair, 0, row), _locate(job, job.inward, pair, 2, row)
    _multiply(job, job.inward, pair, tokens, gate, HIDDEN_ROWS, up, scratch)
    _multiply(job, job.inward, pair, tokens, up, HIDDEN_ROWS, up, scratch + RESULTS_BYTES)
    limit = np.float32(job.limit)
    for token in range(tokens):
        values = scratch + 4 * MAX_ROWS * token
        gates, ups = pointer(values, np.float32), pointer(values + RESULTS_BYTES, np.float32)
        weight = pointer(job.weights, np.float32)[pair + token]
        for index in range(HIDDEN_ROWS):
            g, u = min(gates[index], limit), max(min(ups[index], limit), -limit)
            finite = np.isfinite(gates[index]) and np.isfinite(ups[index])  # The clamps would hide an infinity.
            gates[index] = weight * (g / (np.float32(1) + np.exp(-g))) * u if finite else _NAN
        _write_records(job.outward, pair + token, row, values, HIDDEN_ROWS)


@compiled
def _make_output(job: Any, pair: int, tokens: int, row: int, scratch: int) -> None:
    down = _locate(job, job.outward, pair, 4, row)
    _multiply(job, job.outward, pair, tokens, down, OUTPUT_ROWS, down, scratch)
    for token in range(tokens):
        values = pointer(scratch + 4 * MAX_ROWS * token, np.uint32)
        start = (pair + token) * job.inward.columns + row
        if job.is_bf16:
            halves = pointer(job.out + 2 * start, np.uint16)
            for index in range(OUTPUT_ROWS):
                bits = np.int64(values[index])
                rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
                halves[index] = 0x7FC0 if bits & 0x7FFFFFFF > _INFINITY else rounded
        else:
            words = pointer(job.out + 4 * start, np.uint32)
            for index in range(OUTPUT_ROWS):
                words[index] = values[index]


@compiled
def _locate(job: Any, matrix: Any, pair: int, which: int, row: int) -> Place:
    addresses = pointer(job.addresses + 8 * (6 * pair + which), np.int64)
    return _advance(matrix, (addresses[0], addresses[1]), row)


@compiled
def _advance(matrix: Any, place: Place, rows: int) -> Place:
    return place[0] + rows * (matrix.columns // 2), place[1] + rows * (matrix.columns // 32)


@compiled
def _multiply(
    job: Any, matrix: Any, pair: int, tokens: int, first: Place, rows: int, then: Place, results: int
) -> None:
    """`then` is prefetched at the end. The rows after an item's last are another thread's, and are best left alone."""
    records, step = matrix.records + pair * matrix.token_bytes, job.product_rows
    for row in range(0, rows, step):
        codes, scales = _advance(matrix, first, row)
        next_codes, next_scales = _advance(matrix, first, row + step) if row + step < rows else then
        call(matrix.product, (codes, scales, records, tokens, results + 4 * row, next_codes, next_scales))


@compiled
def _write_records(matrix: Any, pair: int, column: int, values: int, count: int) -> None:
    """Quantises `count` fp32 values that belong to one record. A lane with a non-finite value gets NaN as its scale."""
    record, first_lane = divmod(column // LANE_COLUMNS, LANES)
    address = matrix.records + pair * matrix.token_bytes + record * RECORD_BYTES + 4 * first_lane
    words, scales = pointer(address, np.int16), pointer(address + 4 * 4 * LANES, np.float32)
    floats = pointer(values, np.float32)
    for lane in range(count // LANE_COLUMNS):
        exponent = np.int64(15 + WEIGHT_BITS)  # The least that leaves the scale a normal number.
        for index in range(LANE_COLUMNS):
            exponent = max(exponent, np.int64(bits_of(floats[LANE_COLUMNS * lane + index])) >> 23 & 0xFF)
        # A power of two, so that bf16 values within 2^7 of the lane's largest are kept exactly.
        factor = float_of((2 * 127 + 14 - exponent) << 23)
        scales[lane] = float_of((exponent - 14 - WEIGHT_BITS) << 23) if exponent < 0xFF else _NAN
        for index in range(LANE_COLUMNS):
            # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
            shifted = floats[LANE_COLUMNS * lane + index] * factor + np.float32(1.5 * 2**23)
            words[index % 4 * 2 * LANES + 2 * lane + index // 4] = min(np.int64(bits_of(shifted)), 0x4B407FFF)
