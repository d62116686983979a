"""What to time. Defaults shrink to fit the device and the engine's limits; what a user asked for never does."""

from dataclasses import dataclass
from typing import NamedTuple

from rorqual.api.results import EngineInfo
from rorqual.cache.paged import Layout
from rorqual.errors import RequestError
from rorqual.quantities import whole_number

PARTS = "decode", "prefill", "long", "kernels", "start"
SETTLING_STEPS = 2
"""Whole-batch steps that go untimed at each end of a run, where the host's other work can delay a time stamp."""


class _Defaults(NamedTuple):
    batches: tuple[int, ...]
    prompt_tokens: tuple[int, ...]
    context_tokens: int
    steps: int
    long_tokens: int


_GPU = _Defaults((1, 16, 64), (8192, 65536), 1024, 64, 1 << 20)
_CPU = _Defaults((1, 8), (512,), 64, 16, 4096)


class DecodeCase(NamedTuple):
    batch: int
    context_tokens: int
    steps: int

    def answer_tokens(self, info: EngineInfo) -> int:
        """Enough for the whole batch to decode together, though its first sequences start while others prefill."""
        head_start = self.batch * self.context_tokens // (info.max_num_batched_tokens - self.batch + 1) + 1
        return 1 + (head_start if self.batch > 1 else 0) + self.steps + 2 * SETTLING_STEPS

    def obstacle(self, info: EngineInfo) -> str | None:
        if self.batch > min(info.max_num_seqs, info.max_num_batched_tokens):
            return f"the engine runs at most {info.max_num_seqs:,} sequences. Lower --batch or raise --max-num-seqs"
        tokens = self.context_tokens + self.answer_tokens(info)
        if tokens > info.max_model_len:
            return f"it needs {tokens:,} tokens, but the limit is {info.max_model_len:,}. Lower --context or --steps"
        layout = Layout(info.config, slots=1, pages=0, context_tokens=tokens, step_tokens=1)
        if self.batch * layout.pages_for(tokens) * layout.page_tokens > info.cache_tokens:
            return f"the cache holds only {info.cache_tokens:,} tokens. Lower --batch or --context"
        return None


@dataclass(frozen=True)
class Cases:
    """Giving `batches`, `prompt_tokens` or `long_tokens` chooses their part. If none is chosen, all run."""

    batches: tuple[int, ...] = ()
    prompt_tokens: tuple[int, ...] = ()
    context_tokens: int | None = None
    steps: int | None = None
    repeats: int = 2
    long_tokens: int | None = None
    parts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for flag, values in (
            ("--batch", self.batches),
            ("--prompt-tokens", self.prompt_tokens),
            ("--context", [self.context_tokens]),
            ("--steps", [self.steps]),
            ("--repeats", [self.repeats]),
            ("--long-context", [self.long_tokens]),
        ):
            for value in values:
                whole_number(flag, value, 1)
        for part in self.parts:
            if part not in PARTS:
                raise RequestError(f"--part must be one of {', '.join(PARTS)}, not {part!r:.80}.")

    def runs(self, part: str) -> bool:
        sizes = {"decode": self.batches, "prefill": self.prompt_tokens, "long": self.long_tokens}
        chosen = {*self.parts, *(name for name, given in sizes.items() if given)}
        if chosen == {"prefill"} and (self.context_tokens or self.steps):
            chosen.add("decode")
        return part in (chosen or PARTS)

    def context(self, info: EngineInfo) -> int:
        return self.context_tokens or min(_defaults(info).context_tokens, max(1, info.max_model_len // 4))

    def decode(self, info: EngineInfo) -> list[DecodeCase]:
        if not self.runs("decode"):
            return []
        defaults, context, steps = _defaults(info), self.context(info), self._steps(info)
        if self.batches:
            cases = [DecodeCase(batch, context, steps) for batch in self.batches]
        else:
            first, *others = (DecodeCase(batch, context, steps) for batch in defaults.batches)
            cases = [first, *(case for case in others if case.obstacle(info) is None)]
        for case in cases:
            if obstacle := case.obstacle(info):
                raise RequestError(f"A batch of {case.batch:,} can't be timed: {obstacle}.")
        return cases

    def prefill(self, info: EngineInfo) -> list[int]:
        longest = info.max_model_len - 1
        if (most := max(self.prompt_tokens, default=0)) > longest:
            raise RequestError(f"--prompt-tokens is {most:,}, but the longest prompt that fits is {longest:,}.")
        if self.prompt_tokens or not self.runs("prefill"):
            return list(self.prompt_tokens)
        return sorted({min(tokens, longest) for tokens in _defaults(info).prompt_tokens})

    def long(self, info: EngineInfo) -> DecodeCase | None:
        """One sequence whose prompt and answer together fill the long context."""
        if not self.runs("long"):
            return None
        tokens = self.long_tokens or min(_defaults(info).long_tokens, info.max_model_len)
        answer = (case := DecodeCase(1, 0, self._steps(info))).answer_tokens(info)
        if tokens > info.max_model_len:
            raise RequestError(f"--long-context is {tokens:,}, but the limit is {info.max_model_len:,}.")
        if tokens <= answer:
            raise RequestError(f"A long context of {tokens:,} tokens has no room for a prompt. Lower --steps.")
        return case._replace(context_tokens=tokens - answer)

    def _steps(self, info: EngineInfo) -> int:
        return self.steps or min(_defaults(info).steps, max(1, info.max_model_len // 4))


def _defaults(info: EngineInfo) -> _Defaults:
    return _GPU if info.device.startswith("cuda") else _CPU
