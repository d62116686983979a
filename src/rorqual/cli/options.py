"""The flags that commands share. Each is a field here, under the name of the library's option.

None leaves the choice to the library, which also checks the values.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rorqual
from rorqual.cli import terminal

if TYPE_CHECKING:
    from rorqual.api.prompts import Prompts

SYNTHETIC_MAX_TOKENS = 128
"""Random weights hardly ever write a stop token, so they would go on to the end of the context."""


def flag(metavar: str, text: str, *names: str) -> Any:
    """The metavar must not spell the flag's own name: some versions of Typer would then name the flag in capitals."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@dataclass(frozen=True)
class EngineFlags:
    model: Annotated[
        str | None,
        flag("M", "A checkpoint directory, a Hugging Face id or synthetic:SPEC. Default: the small bundled model."),
    ] = None
    tokenizer: Annotated[str | None, flag("PATH", "A tokenizer.json, or its directory, to use instead.")] = None
    device: Annotated[str | None, flag("NAME", "cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None
    numerics: Annotated[str, flag("MODE", "fast (the default), or exact for fp32.")] = "fast"
    prefill: Annotated[
        str, flag("MODE", "replay (the default) runs the decoder on the prompt's last window; full is exact.")
    ] = "replay"
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Give a seeded request the same bits whatever else runs. Slower.")
    ] = False
    max_model_len: Annotated[int | None, flag("N", "The most tokens in a prompt and its answer together.")] = None
    max_num_seqs: Annotated[int | None, flag("N", "The most sequences in a step.")] = None
    max_num_batched_tokens: Annotated[int | None, flag("N", "The most tokens in a step.")] = None
    gpu_memory: Annotated[str | None, flag("SIZE", "The budget of GPU memory, such as 70GiB.")] = None
    ram: Annotated[str | None, flag("SIZE", "The budget of RAM, such as 24GiB.")] = None
    cache_dir: Annotated[str | None, flag("DIR", "Keep conversations' caches in this directory.")] = None
    cache_url: Annotated[str | None, flag("URL", "Share them through this Valkey or Redis server.")] = None
    cache_ram: Annotated[str | None, flag("SIZE", "The budget of the cache in RAM.")] = None
    cache_disk: Annotated[str | None, flag("SIZE", "The budget of --cache-dir.")] = None
    exact_resume: Annotated[
        bool, typer.Option("--exact-resume", help="Compute a prompt again sooner than resume it approximately.")
    ] = False
    speculate: Annotated[
        bool | None,
        typer.Option(help="Draft tokens ahead and verify them. Default: where it pays.", show_default=False),
    ] = None
    tensor_parallel_size: Annotated[
        int | None, flag("N", "Split the model among N processes, each with a GPU. Default: 1, unless it needs more.")
    ] = None

    def under_torchrun(self) -> "EngineFlags":
        """The command goes on only in the first of torchrun's processes. The others serve as its ranks, and exit."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:  # Asking properly would import PyTorch.
            return self
        from rorqual.parallel.ranks import torchrun_place
        from rorqual.parallel.serving import follow_torchrun

        if (place := torchrun_place()) is None:
            return self
        size = place.size if self.tensor_parallel_size is None else self.tensor_parallel_size
        follow_torchrun(self.device, size)
        return dataclasses.replace(self, tensor_parallel_size=size)

    def start(
        self, before_load: Callable[["Prompts", bool], object] | None = None, *, measuring: bool = False
    ) -> "rorqual.Engine":
        engine = rorqual.Engine(**dataclasses.asdict(self), _before_load=before_load, _measuring=measuring)
        if self.model is None:
            terminal.notice("This is the small bundled model, which knows little. Give --model to run another.")
        if engine.info.synthetic:
            terminal.notice("The weights are synthetic: random numbers, good for timing. Their text means nothing.")
        return engine


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[
        int | None,
        flag("N", f"The longest answer. Default: what fits, or {SYNTHETIC_MAX_TOKENS} with synthetic weights."),
    ] = None
    temperature: Annotated[
        float | None, flag("X", "0 always takes the likeliest token. Default: the model's, or 1.")
    ] = None
    top_p: Annotated[float | None, flag("X", "Draw from the likeliest tokens that hold this much probability.")] = None
    top_k: Annotated[int | None, flag("N", "Draw from this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, flag("X", "Leave out tokens below this share of the best's probability.")] = None
    frequency_penalty: Annotated[float | None, flag("X", "Lower a logit for each use in the answer: -2 to 2.")] = None
    presence_penalty: Annotated[float | None, flag("X", "Lower a logit once it is in the answer: -2 to 2.")] = None
    repetition_penalty: Annotated[float | None, flag("X", "Above 1, avoid the prompt's and answer's tokens.")] = None
    seed: Annotated[int | None, flag("N", "Make the draws repeatable.")] = None
    stop: Annotated[list[str] | None, flag("TEXT", "End the answer before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, flag("ID", "End the answer at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-sentence token.")] = False

    def check(self) -> None:
        """Finds what mistakes it can before a model is loaded."""
        from rorqual.chat.stops import StopMatcher
        from rorqual.engine.sampling import Sampling
        from rorqual.quantities import whole_number

        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        Sampling(**{name: value for name, value in given.items() if value is not None})
        whole_number("max_tokens", self.max_tokens, 1)
        StopMatcher(self.stop)

    def for_engine(self, *, synthetic: bool) -> dict[str, Any]:
        unbounded = synthetic and self.max_tokens is None
        return dataclasses.asdict(self) | ({"max_tokens": SYNTHETIC_MAX_TOKENS} if unbounded else {})


@dataclass(frozen=True)
class ChatFlags:
    system: Annotated[str | None, flag("TEXT", "The system message.")] = None
    thinking: Annotated[bool, typer.Option(help="Reason before answering. The reasoning goes to stderr.")] = False
    reasoning_effort: Annotated[str | None, flag("LEVEL", "With --thinking: low, high, xhigh or max.")] = None

    def check(self) -> None:
        """Finds what mistakes it can before a model is loaded."""
        from rorqual.chat.messages import build_conversation

        messages = [*self.opening(), {"role": "user", "content": ""}]
        build_conversation(messages, None, self.thinking, self.reasoning_effort)

    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def for_engine(self) -> dict[str, Any]:
        return {"thinking": self.thinking, "reasoning_effort": self.reasoning_effort}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each parameter of `command` that is one of the classes above as its fields."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (EngineFlags, SamplingFlags, ChatFlags):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            # With workers, torchrun's other processes are those, and not parts of one model.
            if group is EngineFlags and not (values.get("prefill_workers") or values.get("image_workers")):
                values[name] = values[name].under_torchrun()
        command(**values)

    signature = inspect.Signature([each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters])
    flat.__signature__ = signature  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
