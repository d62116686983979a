"""Times requests to an ordinary `Engine`. Every run has new random prompts, so that no cache can help it."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from rorqual.api.engine import Engine
from rorqual.api.inside import Inside
from rorqual.bench.cases import SETTLING_STEPS, DecodeCase
from rorqual.cache.step import Step
from rorqual.engine.loop import StepReport
from rorqual.model.experts import MixtureOfExperts

ROUTED_TOKENS = 16
"""How much of the end of each answer `count_experts` runs."""
MAX_ROUTED_TOKENS = 1024
"""Over the whole batch, because a forward pass keeps the logits of every token."""


class Decoded(NamedTuple):
    seconds: float
    """The wall time of the steps in which the whole batch decodes."""
    answers: npt.NDArray[np.int64]
    """[batch, tokens]"""
    first_token_seconds: float
    """Of the first sequence."""


def time_prefill(engine: Engine, prompt_tokens: int, random: np.random.Generator) -> float:
    """Seconds to the first token."""
    prompt = random.integers(engine.info.config.vocab_size, size=prompt_tokens)
    return engine.generate(prompt, max_tokens=1, temperature=0).first_token_seconds


def time_decode(engine: Engine, case: DecodeCase, random: np.random.Generator) -> Decoded:
    prompts = random.integers(engine.info.config.vocab_size, size=(case.batch, case.context_tokens))
    reports: list[StepReport] = []
    Inside(engine).observe_steps(reports.append)
    try:
        outputs = engine.generate_many(
            list(prompts), max_tokens=case.answer_tokens(engine.info), temperature=0, ignore_eos=True
        )
    finally:
        Inside(engine).observe_steps(None)
    first = next(index for index, report in enumerate(reports) if report.decode_rows == case.batch) + SETTLING_STEPS
    timed = reports[first : first + case.steps + 1]
    assert [(report.decode_rows, report.prefill_tokens) for report in timed] == [(case.batch, 0)] * (case.steps + 1)
    answers = np.array([output.token_ids for output in outputs])
    return Decoded(timed[-1].finished_at - timed[0].finished_at, answers, outputs[0].first_token_seconds)


def count_experts(engine: Engine, answers: npt.NDArray[np.int64]) -> float:
    """The distinct experts that a batch uses in a layer at one position, averaged over layers and positions.

    A graph can't be watched, so this is one forward pass over the ends of the answers. The engine must be idle.
    """
    model, batch = Inside(engine).model, len(answers)
    if batch == 1:
        return model.config.num_experts_per_tok
    ends = torch.from_numpy(answers[:, -max(1, min(ROUTED_TOKENS, MAX_ROUTED_TOKENS // batch)) :])
    counts: list[int] = []

    def record(layer: torch.nn.Module, inputs: tuple[torch.Tensor, Step]) -> None:
        assert isinstance(layer, MixtureOfExperts)
        (x, step), gate = inputs, layer.gate
        biases = gate.bias, gate.bias_vl
        _, chosen, _ = step.ops.score_and_route(x, gate, biases, step.tokens.is_image, layer.active, 1.0)
        by_position = chosen.cpu().view(*ends.shape, -1).unbind(1)
        counts.extend(len(experts.unique()) for experts in by_position[len(by_position) // 2 :])

    mixtures = [module for module in model.layers.modules() if isinstance(module, MixtureOfExperts)]
    hooks = [mixture.register_forward_pre_hook(record) for mixture in mixtures]
    try:
        with torch.no_grad(), torch.cuda.device(model.device if model.device.type == "cuda" else -1):
            model(ends)
    finally:
        for hook in hooks:
            hook.remove()
    return sum(counts) / len(counts)
