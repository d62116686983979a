"""The CPU's FP4 experts, against their twin in fp32."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import threading
import time

import numpy as np
import pytest
import torch

from rorqual.formats import Matrix, Storage
from rorqual.kernels.experts import SwiGLU, expert
from rorqual.kernels.host import HostExperts, cores, native, products
from rorqual.kernels.host.lookout import Choices, Offer

WIDTH, HIDDEN, LIMIT = 416, 224, 2.0  # Whole records, and then one block and three.
# An activation is rounded to 15 bits of its lane's largest, twice on the way: 2^-15 each time, and a margin of three.
FP32_ERROR = 2e-4
# Rounding to bf16 changes no value by more than 2^-8, and a row by about 0.4 of that.
BF16_ERROR = 2**-9 * 1.2


def misaligned(size):
    return np.empty(size + 1, np.uint8)[1:]


def before_a_hole(size):
    """Memory whose next byte can't be read."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    return memory[pages - size : pages]


class Stack:
    """Random experts, as the twin and the kernel each take them."""

    def __init__(self, width=WIDTH, hidden=HIDDEN, limit=LIMIT, count=3, allocate=misaligned):
        random, matrices, self.parts = np.random.default_rng(0), [], []
        for rows, columns in (hidden, width), (hidden, width), (width, hidden):
            scale = 124 - round(np.log2(columns) / 2)  # Products come out near the size of their inputs.
            for per_byte, low, high in (2, 0, 256), (32, scale - 1, scale + 4):
                part = allocate(count * rows * columns // per_byte).reshape(count, rows, -1)
                part[:] = random.integers(low, high, part.shape, np.uint8)
                self.parts.append(part)
            with torch.device("meta"):
                matrices.append(Matrix(Storage.FP4, rows, columns, count))
            matrices[-1].set_packed(*map(torch.from_numpy, self.parts[-2:]))
        self.twin = SwiGLU(*matrices, limit)
        self.addresses = np.array([[part[index].ctypes.data for part in self.parts] for index in range(count)])


class Call:
    def __init__(self, stack, counts=(1, 19, 4), dtype=torch.float32):
        generator = torch.Generator().manual_seed(1)
        self.stack, self.experts = stack, np.repeat(np.arange(len(counts)), counts)
        self.x = torch.randn(7, stack.twin.gate.columns, generator=generator).to(dtype)
        self.tokens = np.arange(len(self.experts), dtype=np.int32) * 3 % 7
        self.weights = torch.rand(len(self.experts), generator=generator).numpy() + 0.1

    def arguments(self, pairs=slice(None)):
        x = self.x.view(torch.uint16).numpy() if self.x.dtype == torch.bfloat16 else self.x.numpy()
        tokens, addresses = self.tokens[pairs], self.stack.addresses[self.experts[pairs]]
        out = np.full((len(tokens), x.shape[1]), 77, x.dtype)
        return {"x": x, "tokens": tokens, "weights": self.weights[pairs], "addresses": addresses, "out": out}

    def run(self, host, pairs=slice(None)):
        arguments = self.arguments(pairs)
        host.start(**arguments)
        host.wait()
        return torch.from_numpy(arguments["out"]).view(self.x.dtype).float()

    def error(self, host):
        """The worst pair's, relative to the twin."""
        x, weights = self.x.float()[self.tokens], torch.from_numpy(self.weights)[:, None]
        masks = {int(e): self.experts == e for e in self.experts}
        expected = torch.cat([expert(x[own], self.stack.twin, e, weights[own]) for e, own in masks.items()]).double()
        return ((self.run(host) - expected).norm(dim=1) / expected.norm(dim=1)).max()


def opened(width=WIDTH, hidden=HIDDEN, limit=LIMIT, threads=2):
    return contextlib.closing(HostExperts(width, hidden, limit, threads))


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("rorqual-experts")}


@pytest.fixture(scope="module")
def stack():
    return Stack()


@pytest.fixture(scope="module")
def host():
    with opened() as host:
        yield host


@pytest.fixture(params=products.VARIANTS, ids=lambda variant: variant.name)
def variant(request, monkeypatch):
    if request.param not in products.supported_variants():
        pytest.skip(f"this CPU can't run {request.param.name}")
    monkeypatch.setattr(products, "supported_variants", lambda: [request.param])
    return request.param


@pytest.mark.parametrize(("width", "hidden", "limit"), [(WIDTH, HIDDEN, LIMIT), (32, 64, 0.0)])
def test_each_variant_equals_the_twin_and_reads_nothing_past_a_matrix(variant, width, hidden, limit):
    stack = Stack(width, hidden, limit, allocate=before_a_hole)
    with opened(width, hidden, limit) as host:
        assert host.describe() == f"{variant.name}, 2 threads"
        assert Call(stack).error(host) < FP32_ERROR


def test_every_variant_gives_the_same_bits(host, stack, variant):
    with opened() as other:
        assert torch.equal(Call(stack).run(other), Call(stack).run(host))


def test_the_released_shape_equals_the_twin():
    with opened(5120, 2304, 10.0) as host:
        assert Call(Stack(5120, 2304, 10.0, count=1), (2,), torch.bfloat16).error(host) < BF16_ERROR


def test_bf16_is_the_fp32_result_rounded_once(host, stack):
    narrow, wide = Call(stack, dtype=torch.bfloat16), Call(stack)
    wide.x = narrow.x.float()
    assert torch.equal(narrow.run(host), wide.run(host).bfloat16().float())


def look_out(host, stack, flag, places, slots, shares):
    """For a token that chooses experts 2, none, 0 and 1."""
    x, out = Call(stack).x.numpy(), np.full((4, WIDTH), 77, np.float32)
    choices = Choices(flag, np.int32([2, -1, 0, 1]), np.float32([0.3, 9, 0.5, 0.7]), np.full(5, 9, np.int32))
    offer = Offer(np.array(places), np.array(slots), stack.addresses[::-1].copy(), np.array(shares))
    count = host.start_on_choices(x, choices, offer, out)
    host.wait()
    return count, x, choices, out


@pytest.mark.parametrize(
    ("places", "slots", "shares", "taken"),
    [
        ([0, 0, 0], [2, 1, 0], [0, 1, 2, 3, 4], [0, 2, 3]),
        ([5, 0, 0], [2, 1, 0], [0, 1, 2, 0, 0], [0, 3]),
        ([0, 0, 0], [2, 1, -1], [0, 1, 2, 1, 4], [2]),
        ([5, 5, 5], [2, 1, 0], [4, 4, 4, 4, 4], []),
    ],
    ids=["all", "those that the device lacks", "a share of those on offer", "none"],
)
def test_the_crew_starts_by_itself_on_a_tokens_misses(host, stack, places, slots, shares, taken):
    count, x, choices, out = look_out(host, stack, np.ones(1, np.int64), places, slots, shares)
    assert count == len(taken) and choices.pairs[: 1 + count].tolist() == [count or 9, *taken]
    expected = np.full_like(out, 77)
    addresses = stack.addresses[choices.chosen[taken]]
    host.start(x, np.zeros(count, np.int32), choices.weights[taken], addresses, expected[:count])
    host.wait()
    assert np.array_equal(out, expected)


def test_choices_that_do_not_come_are_left_to_the_caller(host, stack):
    count, _, choices, out = look_out(host, stack, np.zeros(1, np.int64), [0, 0, 0], [2, 1, 0], [0, 1, 2, 3, 4])
    assert count == 0 and (choices.pairs == 9).all() and (out == 77).all()


def test_outliers_that_the_weights_ignore_do_not_drown_the_rest(host):
    call = Call(Stack(), dtype=torch.bfloat16)
    call.x[:, [10, 300]] = 300.0
    for codes in call.stack.parts[0], call.stack.parts[2]:
        codes[:, :, [5, 150]] &= 0xF0
    assert call.error(host) < 4e-3


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_accuracy_does_not_depend_on_the_size_of_x(size):
    call = Call(Stack(limit=0.0))
    call.x[:, :8] = torch.tensor([2 - 2**-23, -2 + 2**-23]).repeat(4)  # These round to 2^15, which int16 lacks.
    call.x *= 2.0 ** round(np.log2(size))
    call.x[:, 8:40] = 0
    with opened(limit=0.0) as host:
        assert call.error(host) < FP32_ERROR


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_input_spoils_its_own_pairs_and_no_others(host, stack, dtype, value):
    call = Call(stack, dtype=dtype)
    clean = call.run(host)
    call.x[3, -1], call.weights[2] = value, value
    spoilt = (call.tokens == 3) | (np.arange(len(clean)) == 2)
    out = call.run(host)
    assert not out[spoilt].isfinite().any()
    assert torch.equal(out[~spoilt], clean[~spoilt])


@pytest.mark.parametrize("part", [1, 3, 5])
def test_a_scale_that_is_not_a_number_is_not_clamped_away(host, part):
    call = Call(Stack())
    call.stack.parts[part - 1][:, 5], call.stack.parts[part][:, 5, 0] = 0x22, 255
    call.x.abs_()
    assert not call.run(host)[:, 5].isfinite().any()


@pytest.mark.parametrize("threads", [1, 7])
def test_a_result_depends_neither_on_the_threads_nor_on_the_other_pairs(host, stack, threads):
    call, random = Call(stack), np.random.default_rng(2)
    expected = call.run(host)
    with opened(threads=threads) as other:
        for turn in range(200):
            pairs = random.permutation(len(expected))[: random.integers(0, 6)]
            assert torch.equal(call.run(other, pairs), expected[pairs])
            if turn % 10 == 0:
                time.sleep(random.random() * 0.005)  # Around the time at which workers fall asleep.


def test_workers_finish_a_call_alone_and_then_use_no_cpu(host, stack):
    def cpu_seconds(threads):
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)

    def settles(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    def asleep():
        before = cpu_seconds(own)
        time.sleep(0.05)
        return cpu_seconds(own) == before

    others, expected, arguments = workers(), Call(stack).run(host).numpy(), Call(stack).arguments()
    with opened(threads=7) as other:
        own = workers() - others
        assert len(own) == 6 and settles(asleep)
        signal = np.array([~24], np.int32)
        other.start(**arguments, signal=signal.ctypes.data)
        assert settles(lambda: signal[0] == 24) and np.array_equal(arguments["out"], expected)
        assert settles(asleep)


def test_starting_again_and_closing_complete_the_call_before(host, stack):
    first, second, others = Call(stack).arguments(), Call(stack).arguments(), workers()
    with opened(threads=3) as other:
        other.start(**first)
        other.start(**second)
    assert np.array_equal(first["out"], Call(stack).run(host)) and np.array_equal(first["out"], second["out"])
    assert workers() == others
    other.close()
    with pytest.raises(ValueError, match="closed"):
        other.start(**first)


def test_forgotten_experts_end_their_threads(stack):
    others = workers()
    HostExperts(WIDTH, HIDDEN, LIMIT, 3).start(**Call(stack).arguments())
    assert workers() == others


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.astype(np.float64), "x must be float32"),
        ("x", lambda x: x[:, :32], "x must be"),
        ("x", lambda x: x[:6], "x has 6 rows"),
        ("tokens", lambda tokens: tokens - 1, "from -1"),
        ("tokens", lambda tokens: tokens.astype(np.int64), "tokens must be int32"),
        ("weights", lambda weights: weights[1:], "weights must be"),
        ("addresses", lambda addresses: addresses[:, :3], "addresses must be"),
        ("out", lambda out: out.astype(np.uint16), "out must be float32"),
        ("out", np.asfortranarray, "contiguous"),
    ],
)
def test_a_bad_array_is_refused_by_name(host, stack, name, change, message):
    arguments = Call(stack).arguments()
    with pytest.raises(ValueError, match=message):
        host.start(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(("sizes", "message"), [((48, 32, 0.0), "multiples of 32"), ((32, 32, 0.0, 0), "one thread")])
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        HostExperts(*sizes)


def test_a_variant_that_fails_its_check_gives_way_with_a_notice(monkeypatch, caplog, stack):
    broken, usual = products.PORTABLE._replace(name="broken"), products.compile_product
    monkeypatch.setattr(products, "supported_variants", lambda: [broken, products.PORTABLE])
    monkeypatch.setattr(products, "compile_product", lambda v, columns: usual(v, 32 if v == broken else columns))
    with opened() as host:
        assert host.describe().startswith("portable") and Call(stack).error(host) < FP32_ERROR
    assert "broken kernel for experts fails its check" in caplog.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target as the native one")
def test_a_variant_compiles_to_its_own_instructions_and_no_later_ones():
    marks = "vpdpwssd", "zmm", "ymm"
    for index, variant in enumerate(products.VARIANTS):
        text = products.assembly(variant, 128)
        assert not any(mark in text for mark in marks[:index])
        assert all(mark in text for mark in marks[index : index + 1])


def increment(value):
    return value + 1


def test_compiled_code_is_cached_and_a_damaged_cache_is_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not native.entry(increment, 0).stats.cache_hits
    assert native.entry(increment, 0).stats.cache_hits
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert native.entry(increment, 0)(4) == 5
    assert "Can't use the cache" in caplog.text


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "800000 100000"}, 2.5),
        ("3:cpuset:/\n2:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups(tmp_path, groups, files, expected):
    write_files(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": files[name] for name in files})
    assert cores.quota_cores(tmp_path) == expected


def test_threads_follow_the_physical_cores_within_the_quota(tmp_path, monkeypatch):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {name.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)) - {0, 8, 9}, raising=False)
    monkeypatch.setattr(cores, "physical_cores", functools.partial(cores.physical_cores, tmp_path))
    for quota, threads in (float("inf"), 6), (4.5, 4), (0.5, 1):
        monkeypatch.setattr(cores, "quota_cores", lambda quota=quota: quota)
        assert cores.default_threads() == threads
