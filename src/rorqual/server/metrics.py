"""What the server counts, in a registry of its own. The engine's figures are read as they are scraped."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rorqual.api.engine import Engine
from rorqual.api.inside import Inside
from rorqual.engine.sequence import Sequence

_SECONDS = tuple(float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 5))


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.prompt_tokens, self.cached_tokens = 0, collections.Counter[str]()
        self._requests = Counter("rorqual_requests", "Requests answered.", ["route", "status"], registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From submission to a sequence's first token.")
        self._per_token = self._histogram("time_per_output_token", "A sequence's mean, after its first token.")
        self._whole = self._histogram("sequence_duration", "From submission to a sequence's last token.")
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_sequence(self, sequence: Sequence) -> None:
        """Once, as its request ends in any way. One that was never given a token does not count."""
        if not (tokens := len(sequence.token_ids)):
            return
        self.prompt_tokens += sequence.prompt_tokens
        self.cached_tokens.update(sequence.cached_tokens)
        self._first_token.observe(sequence.first_token_at - sequence.submitted_at)
        self._whole.observe(sequence.last_token_at - sequence.submitted_at)
        if tokens > 1:
            self._per_token.observe((sequence.last_token_at - sequence.first_token_at) / (tokens - 1))

    def collect(self) -> Iterator[Metric]:
        status = Inside(self._engine).status()
        totals, tiers = status.totals, status.tiers
        for name, text, value in (
            ("prompt", "Tokens of prompts, cached or not.", self.prompt_tokens),
            ("prefilled", "Tokens of prompts that were run.", totals.prefilled),
            ("prefilled_by_workers", "Of those, the tokens that prefill workers ran.", totals.prefilled_by_workers),
            ("generated", "Tokens of answers.", totals.generated),
            ("drafted", "Drafts that were verified.", totals.drafted),
            ("accepted", "Drafts that were accepted.", totals.accepted),
        ):
            yield CounterMetricFamily(f"rorqual_{name}_tokens", text, value)
        yield GaugeMetricFamily("rorqual_healthy", "1 while the engine can answer.", status.fault is None)
        yield GaugeMetricFamily("rorqual_held_tokens", "Room in the pages of running sequences.", status.held_tokens)
        sequences = GaugeMetricFamily("rorqual_sequences", "Sequences in the engine.", labels=["state"])
        for state in "running", "waiting", "parked":
            sequences.add_metric([state], getattr(status, state))
        cached = CounterMetricFamily("rorqual_cached_tokens", "Tokens of prompts from the cache.", labels=["tier"])
        for tier in "device", "ram", "disk", "shared":
            cached.add_metric([tier], self.cached_tokens[tier])
        used = GaugeMetricFamily("rorqual_cache_used_bytes", "What a tier of the cache holds.", labels=["tier"])
        budget = GaugeMetricFamily("rorqual_cache_budget_bytes", "What a tier may hold.", labels=["tier"])
        for tier, usage in tiers.items():
            used.add_metric([tier], usage.used_bytes)
            if usage.budget_bytes is not None:
                budget.add_metric([tier], usage.budget_bytes)
        experts = CounterMetricFamily("rorqual_experts", "Offloaded experts that layers have used.", labels=["tier"])
        for tier, count in status.experts.items():
            experts.add_metric([tier], count)
        yield from (sequences, cached, used, budget, experts)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"rorqual_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
