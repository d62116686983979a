"""NeMo AutoModel's `deepseek_v41`, for `training.py --peer`. Written for version 0.7.0.

    pip install transformers && pip install --no-deps nemo-automodel==0.7.0

It has our config and row length. A step is one batch, with as many of our rows as fit, and fused AdamW in bf16.
"""

import contextlib
import importlib.metadata
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from training_cases import Case, peak_memory, start_afresh, synchronise

MOST_STEPS = 3
FAST = {"rope": "triton", "experts": "torch_mm", "compile_router_weight": True}
PLAIN = {"rope": "torch", "experts": "torch", "compile_router_weight": False}
ATTENTION = "sdpa", "eager"
CAVEAT = (
    "Its TileLang, Transformer Engine and DeepEP kernels did not run, and may be much faster: without TileLang its "
    "attention is dense. It always rounds its caches, and does not train its indexers."
)


def measure(case: Case, device: torch.device) -> dict:
    """The fastest result among the backends that run. There is no speed in it if not even one row fits."""
    began = time.perf_counter()
    torch.set_float32_matmul_precision("high")  # Its head, its mHC and its dense attention multiply in fp32.
    notes = [f"Version {importlib.metadata.version('nemo_automodel')}. {CAVEAT}"]
    result = None
    if device.type == "cuda":
        try:
            result = _best(case, device, FAST, notes)
        except Exception as error:
            traceback.print_exc()
            notes.append(f"{_words(FAST)} failed, so nothing is compiled: {type(error).__name__}: {str(error)[:200]}")
    if result is None:
        with torch.compiler.set_stance("force_eager"):
            result = _best(case, device, PLAIN, notes)
    if result:
        result["start_seconds"] = time.perf_counter() - began - result["steps"] * result["step_seconds"]
        result["flops"] = case.flops([case.stage.length])
    return result | {"notes": notes}


def _best(case: Case, device: torch.device, backends: dict, notes: list[str]) -> dict:
    start_afresh(device)
    model, results = _build(case, device, backends), []
    for attention in ATTENTION:
        model.backend.attn, rows, result = attention, case.stage.sequences, None
        while rows and result is None:
            with contextlib.suppress(torch.OutOfMemoryError):
                result = _time(model, case, rows, device)
            model.zero_grad()
            start_afresh(device)
            if result is None:
                notes.append(f"attn={attention}, {rows} x {case.stage.length:,} tokens: out of memory")
                rows //= 2
        if result is not None:
            shape = f"{rows} x {case.stage.length:,} tokens"
            notes.append(f"attn={attention}, {shape}: {result['tokens_per_second']:,.0f} tokens/s")
            results.append(result | {"backends": f"{shape} a step, {_words({'attn': attention} | backends)}, TF32"})
    return max(results, key=lambda result: result["tokens_per_second"], default={})


def _build(case: Case, device: torch.device, backends: dict) -> torch.nn.Module:
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.deepseek_v41.attention import use_triton_rope
    from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
    from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from transformers import PreTrainedTokenizerFast

    # No image is shown, and without this key it would build the released vision transformer.
    document = case.stage.apply(case.config).to_dict() | {"vision_config": {"num_hidden_layers": 0}}
    backend = BackendConfig(attn=ATTENTION[0], linear="torch", dispatcher="torch", **backends)
    use_triton_rope(backend.rope == "triton")  # The choice outlives a model.
    with tempfile.TemporaryDirectory() as directory:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(case.write_tokenizer(Path(directory))))
    with torch.device("meta"):
        model = DeepseekV41ForCausalLM(DeepseekV41Config(**document), backend=backend, tokenizer=tokenizer)
    torch.manual_seed(case.recipe.seed)
    model.to_empty(device=device).initialize_weights(device, torch.bfloat16)
    if case.stage.recompute:
        for name, layer in list(model.model.layers.items()):
            model.model.layers[name] = checkpoint_wrapper(layer)
    return model.train()


def _time(model: torch.nn.Module, case: Case, rows: int, device: torch.device) -> dict:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], case.rate, fused=True)
    random, steps = np.random.default_rng(0), min(case.steps + 1, MOST_STEPS)

    def step() -> torch.Tensor:
        ids = torch.from_numpy(np.stack([row[0].tokens for row in case.rows(rows, random)])).to(device, torch.int64)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(2):  # The second is the first that has the optimizer's state in memory.
        step()
    synchronise(device)
    start = time.perf_counter()
    losses = [step() for _ in range(steps)]
    synchronise(device)
    seconds, tokens = time.perf_counter() - start, steps * rows * case.stage.length
    return {
        "tokens_per_second": tokens / seconds,
        "step_seconds": seconds / steps,
        "steps": steps,
        "tokens": tokens,
        "loss": float(losses[-1]),
    } | peak_memory(device)


def _words(backends: dict) -> str:
    return ", ".join(f"{name}={value}" for name, value in backends.items())
