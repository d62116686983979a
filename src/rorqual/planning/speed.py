"""An estimate of one stream's speed with the tuned kernels, as a pure function of a plan and a machine's rates.

It counts no drafts. Misses fall evenly on the experts that the GPU lacks, and no n-gram of a prompt repeats.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rorqual.cache.step import replay_start
from rorqual.loading import Loader
from rorqual.offload.form import Form, find_stacks
from rorqual.offload.placement import SHORT_TOKENS
from rorqual.offload.rows import ram_needs
from rorqual.parallel import estimate as resident
from rorqual.weights.work import Work

PROMPT_TOKENS = 32768
"""The length at which a prompt token's arithmetic is counted. It grows by a third up to a million."""
PAUSE_SECONDS = 18e-6
"""Measured for talking to the host in each layer of a decode step, when experts are offloaded."""
FURTHER_TOKEN_SHARE = 0.12
"""What each token after the first adds to an expert's time on the CPU, as measured on 15 Xeon cores."""
EAGER_LAYER_SECONDS = 1e-3
"""Assumed as the least for a layer of a prompt's step, whose kernels Python starts one by one."""
ROW_LATENCY_SECONDS = 0.37e-3
"""With 48 reads at the default rate it makes the 0.85 ms that one token's rows were measured to take."""


@dataclass(frozen=True)
class Rates:
    """In a second. The defaults are of an H100 with 16 Xeon cores and an SSD. Ranks share all but the first."""

    gpu_bytes: float = 3.11e12
    bus_bytes: float = 54e9
    """Copied from pinned RAM to the GPU."""
    cpu_bytes: float = 86e9
    """Of experts computed on the CPU, for one token."""
    disk_bytes: float = 2.5e9
    disk_reads: float = 100e3
    """Small ones, at random places."""


class Tiers(NamedTuple):
    """Routed experts, by the fastest place that has them."""

    gpu: int
    ram: int
    disk: int


def count_experts(loader: Loader) -> Tiers:
    """While decoding. RAM also has copies of those whose slots a prompt may borrow."""
    total, places = len(find_stacks(loader.specs())[1]), loader.experts
    if places is None:
        return Tiers(total, 0, 0) if loader.device.type == "cuda" else Tiers(0, total, 0)
    gpu, kept = places.rack_slots or 0, (places.rack_slots or 0) - places.lendable_slots
    disk = 0 if loader.source.synthetic else max(0, total - max(gpu, kept + places.shelf_slots))
    return Tiers(gpu, total - gpu - disk, disk)


def reads_for_a_row(loader: Loader) -> int:
    """From disk: none, one for its values, or another for its scales."""
    if loader.rows is None:
        return 0
    return 1 if loader.rows.ram_bytes >= ram_needs(loader.source.config, loader.rows.step_tokens).with_scales else 2


class Speed:
    def __init__(self, loader: Loader, step_tokens: int, rates: Rates, ranks: int = 1) -> None:
        """`loader` and `step_tokens` are from `choose_plan`: with several ranks, for one of them."""
        self._config = config = loader.source.config
        self._places, self._step_tokens, self._rates, self._ranks = loader.experts, step_tokens, rates, ranks
        self._tiers, self._work, gpu = count_experts(loader), Work(config), resident.Rates(rates.gpu_bytes)
        self._expert_bytes, self._total = sum(Form(config).sizes), sum(self._tiers)
        self._table_seconds = config.engram_columns * reads_for_a_row(loader) / rates.disk_reads
        """For one token's rows of one table."""
        whole = resident.estimate(config, ranks, gpu, prompt_tokens=PROMPT_TOKENS)
        self._step_seconds = whole.step_seconds
        self._token_seconds = 1 / whole.prefill_tokens_per_second / config.decoder_start
        """In one layer."""
        products = 6 * config.num_experts_per_tok * config.moe_intermediate_size * config.hidden_size
        self._product_seconds = products / ranks / gpu.prefill_flops
        """The routed experts' part of that."""

    @property
    def uniform_hit_rate(self) -> float:
        return self._tiers.gpu / self._total

    def decode_seconds(self, hit_rate: float) -> float:
        """For a token, if the GPU has that share of the experts that it asks for."""
        config, rates, seconds = self._config, self._rates, self._step_seconds
        if self._table_seconds:
            seconds += ROW_LATENCY_SECONDS + len(config.engram_layer_ids) * self._table_seconds
        if self._places is not None:
            missed = (1 - hit_rate) * config.num_hidden_layers * config.num_experts_per_tok * self._expert_bytes
            from_disk = missed * self._tiers.disk / max(1, self._tiers.ram + self._tiers.disk)
            seconds += config.num_hidden_layers * PAUSE_SECONDS
            seconds += missed / self._ram_rate(1) + from_disk / rates.disk_bytes
        return seconds

    def prompt_seconds(self, tokens: int, cached_tokens: int = 0) -> float:
        """Until the first token of the answer, for `tokens` new ones, with uniform routing and decoder replay."""
        end = cached_tokens + tokens
        decoder_from, seconds = replay_start(self._config, end, exact=False), 0.0
        for start in range(cached_tokens, end, self._step_tokens):
            stop = min(end, start + self._step_tokens)
            seconds += self._prompt_step(stop - start, max(0, stop - max(start, decoder_from)))
        return seconds

    def _prompt_step(self, tokens: int, decoder_tokens: int) -> float:
        """Engram's tables are read in turn from the start of the step, whenever experts leave the disk free."""
        config, seconds, unread = self._config, 0.0, 0.0
        encoder, decoder = self._layer(tokens, tokens), self._layer(decoder_tokens, tokens)
        for layer in range(config.num_hidden_layers if decoder_tokens else config.decoder_start):
            if layer in config.engram_layer_ids:
                unread += tokens * self._table_seconds
                seconds, unread = seconds + max(0, unread), min(0, unread)
            busy, on_disk = encoder if layer < config.decoder_start else decoder
            seconds, unread = seconds + busy, unread - (busy - on_disk)
        return seconds

    def _layer(self, tokens: int, step_tokens: int) -> tuple[float, float]:
        """Its seconds, and those of the disk. Fetching starts after routing, so it overlaps only experts' products."""
        if not tokens:
            return 0, 0
        config, rates, tiers, experts = self._config, self._rates, self._tiers, self._work.expected_experts(tokens)
        used, lent = experts * self._expert_bytes, 0 if self._places is None else self._places.lent(step_tokens)
        missed = used * (1 - (tiers.gpu - lent) / self._total)
        rate = self._ram_rate(tokens * config.num_experts_per_tok / experts)
        on_disk = used * tiers.disk / self._total / rates.disk_bytes
        products = max(tokens * self._product_seconds, used / self._ranks / rates.gpu_bytes)
        fetching = max(missed / (rate if tokens <= SHORT_TOKENS else rates.bus_bytes), on_disk)
        others = tokens * (self._token_seconds - self._product_seconds)
        return max(EAGER_LAYER_SECONDS, others + max(products, fetching)), on_disk

    def _ram_rate(self, tokens_each: float) -> float:
        """The bus and the CPU share the work, but read the same RAM, so together they are no faster than the better."""
        bus, cpu = self._rates.bus_bytes, self._rates.cpu_bytes
        return min(max(bus, cpu), bus + cpu / (1 + FURTHER_TOKEN_SHARE * (tokens_each - 1)))
