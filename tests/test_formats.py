"""The number formats, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from checkpoints import GOLDEN_CHECKPOINT
from rorqual.formats import Q4I, Q4M, Q8, FloatRecords, PackedRecords, Storage, floats
from rorqual.formats.matrix import dequantise
from rorqual.weights.source import open_source
from stepping import golden_values

PROPERTY = settings(max_examples=40, deadline=None, derandomize=True, database=None)
FORMULAS = {Q8: reference.q8, Q4I: reference.q4i, Q4M: reference.q4m}
BYTES = torch.arange(256, dtype=torch.uint8)
each_quantiser = pytest.mark.parametrize("quantiser", FORMULAS, ids=lambda quantiser: quantiser.name)


@st.composite
def vectors(draw):
    """fp32 [4, 64] of any size: bell-shaped, or on a coarse grid that is full of ties, with some chosen values."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = generator.integers(-48, 49, 256) / 8 if draw(st.booleans()) else generator.standard_normal(256)
    chosen = draw(st.lists(st.floats(-8, 8, width=32), max_size=8))
    values[: len(chosen)] = chosen
    return torch.tensor(values * 2.0 ** draw(st.integers(-20, 14) | st.integers(-140, 100))).float().view(4, 64)


@pytest.mark.parametrize(("name", "quantiser"), [("fp8", Q8), ("fp4_index", Q4I), ("fp4_main", Q4M)])
def test_quantisers_give_the_golden_values_codes_and_scales(name, quantiser):
    x, output, *stored = (
        golden_values("units")[f"{name}.{part}"] for part in ("input", "output", "codes", "scale_bytes")
    )
    assert all(map(torch.equal, quantiser.encode(x), stored))
    assert torch.equal(quantiser.decode(*stored), output)
    assert torch.equal(quantiser(x), output)
    assert np.array_equal(FORMULAS[quantiser](x.numpy()), output.numpy())


@pytest.mark.parametrize(
    ("name", "storage", "rows"),
    [
        ("layers.0.attn.wkv", Storage.FP8, ""),
        ("layers.0.ffn.experts.0.w2", Storage.FP4, ""),
        ("layers.1.engram.embed", Storage.FP8_ROW, "[:16]"),
    ],
)
def test_each_storage_dequantises_to_the_golden_values(name, storage, rows):
    source, expected = open_source(GOLDEN_CHECKPOINT), golden_values("units")[f"dequant.{name}.weight{rows}"]
    values = dequantise(storage, source.read(f"{name}.weight"), source.read(f"{name}.scale"))
    assert torch.equal(values[: len(expected)], expected)


def test_every_byte_decodes_to_its_value_and_encodes_back():
    numbers = BYTES[BYTES & 127 != 127]
    assert floats.decode_e4m3(numbers).tolist() == [*reference.E4M3, *-reference.E4M3]
    assert torch.equal(floats.encode_e4m3(floats.decode_e4m3(numbers)), numbers)
    assert floats.decode_e2m1(torch.tensor([0xF1], dtype=torch.uint8)).tolist() == [0.5, -6]
    assert torch.equal(floats.encode_e2m1(floats.decode_e2m1(BYTES)), BYTES)
    assert floats.decode_e8m0(BYTES[:255]).tolist() == [2.0 ** (code - 127) for code in range(255)]
    assert torch.equal(floats.encode_e8m0(floats.decode_e8m0(BYTES[1:255])), BYTES[1:255])
    assert floats.decode_e8m0(BYTES[255:]).isnan().all() and floats.decode_e4m3(BYTES[127::128]).isnan().all()


@each_quantiser
@PROPERTY
@given(x=vectors())
def test_a_quantiser_follows_its_formula_and_is_exact_in_bf16(quantiser, x):
    rounded = quantiser(x)
    assert np.array_equal(rounded.numpy(), FORMULAS[quantiser](x.numpy()))
    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert torch.equal(quantiser(-x), -rounded)


@each_quantiser
@PROPERTY
@given(x=vectors(), rows=st.permutations([-1, -1, 0, 2, 3, 6]))
def test_packed_and_float_records_hold_the_same_numbers_and_skip_row_minus_one(quantiser, x, rows):
    rows = torch.tensor(rows[:4], dtype=torch.int32)
    data = torch.full((7, PackedRecords.row_bytes(quantiser, 64)), 0xFF, dtype=torch.uint8)
    for records in PackedRecords.in_rows(quantiser, 64, data), FloatRecords(quantiser, torch.full((7, 64), torch.nan)):
        records.write(rows, x)
        assert torch.equal(records.read(rows), quantiser(x) * (rows >= 0)[:, None])
        assert records.read(torch.tensor([row for row in range(7) if row not in rows])).isnan().all()


@each_quantiser
def test_the_gradient_passes_straight_through(quantiser):
    x, upstream = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0))
    rounded = quantiser(x.requires_grad_())
    assert torch.equal(rounded, quantiser(x.detach()))
    assert torch.equal(torch.autograd.grad(rounded, x, upstream)[0], upstream)
