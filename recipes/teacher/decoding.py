"""Slots that follow their scripts, one token each a step. There is no prefill: a forced token is a step as well.

All state is on the device and changes in place, so that a step is one CUDA graph.
"""

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from recipes.teacher import plain
from recipes.teacher.llama import Llama
from recipes.teacher.scripts import END, HIDDEN, SCRIPT_LENGTH, STOP, STRETCHES


def _noise(logits: Tensor) -> Tensor:
    noise = torch.empty(len(logits), plain.noise_width(logits.shape[1]), device=logits.device)
    return noise.exponential_().clamp_(min=1e-20)


class Slots:
    def __init__(self, model: Llama, tokenizer: Tokenizer, count: int) -> None:
        self.model, self.cache = model, model.new_cache(count)
        self.device = device = model.embedding.device
        self.end = tokenizer.token_to_id(END)
        pieces = tokenizer.decode_batch([[token] for token in range(len(model.embedding))])
        self.special = torch.tensor([not piece for piece in pieces], device=device)
        self.ends_sentence = torch.tensor([any(mark in piece for mark in ".?!\n") for piece in pieces], device=device)
        self.stretches = torch.tensor(
            [[s.temperature, s.min_p, s.cap, s.haste, s.one_sentence] for s in STRETCHES.values()], device=device
        ).T.contiguous()

        self.scripts = torch.full((count, SCRIPT_LENGTH), STOP, dtype=torch.int32, device=device)
        self.history = torch.full((count, model.capacity), STOP, dtype=torch.int32, device=device)
        # The position of the token to feed, the place in the script of what follows it, and the length of the stretch.
        self.counters = torch.zeros(3, count, dtype=torch.int64, device=device)
        self.live = torch.zeros(count, dtype=torch.bool, device=device)
        self.tokens_done = torch.zeros(2, dtype=torch.int64, device=device)  # All of them, and the sampled ones.
        self.busy = np.zeros(count, bool)
        self.graph = None
        if device.type == "cuda":
            self._capture()

    def _capture(self) -> None:
        """No slot is live yet, so these steps change nothing."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self._step()

    def _step(self) -> None:
        def at(rows: Tensor, index: Tensor) -> Tensor:
            return rows.gather(1, index[:, None].clamp(max=rows.shape[1] - 1))[:, 0].long()

        position, cursor, run = self.counters
        live = self.live
        logits = self.model(at(self.history, position) % HIDDEN, position * live, self.cache)
        code = at(self.scripts, cursor)
        free = code < 0
        temperature, min_p, cap, haste, one_sentence = self.stretches.index_select(1, (~code).clamp(min=0))
        logits[:, self.end].add_((haste * run).to(logits.dtype))
        drawn = self.model.ops.sample(logits, temperature, min_p, _noise(logits))

        # When the teacher ends a stretch, the script's next token takes the place of the one that says so.
        ended = free & self.special[drawn]
        written = free & ~ended
        goes_on = written & ~(self.ends_sentence[drawn] & (one_sentence > 0))
        token = torch.where(ended, at(self.scripts, cursor + 1), torch.where(free, drawn, code))
        position += live
        kept = torch.where(live, token, at(self.history, position))
        self.history.scatter_(1, position[:, None], kept[:, None].int())
        cursor += live * ((~goes_on).long() + ended.long())
        run.copy_((run + 1) * goes_on)
        self.tokens_done += torch.stack([live, live & free]).sum(1)
        live &= (at(self.scripts, cursor) != STOP) & (run < cap) & (position < self.model.capacity - 1)

    def start(self, scripts: np.ndarray) -> None:
        """Puts scripts [n, SCRIPT_LENGTH], which begin with a forced token, in idle slots."""
        chosen = np.flatnonzero(~self.busy)[: len(scripts)]
        self.busy[chosen] = True
        index, rows = torch.from_numpy(chosen).to(self.device), torch.from_numpy(scripts).to(self.device)
        self.scripts[index] = rows
        self.history.index_fill_(0, index, STOP)
        self.history[:, 0].index_copy_(0, index, rows[:, 0])
        self.counters.index_fill_(1, index, 0)
        self.counters[1].index_fill_(0, index, 1)
        self.live.index_fill_(0, index, True)

    def advance(self, steps: int) -> None:
        """On a GPU this returns at once."""
        for _ in range(steps):
            if self.graph is None:
                self._step()
            else:
                self.graph.replay()

    def collect(self) -> np.ndarray:
        """Frees the slots that have finished and returns their tokens, int32 [n, capacity], padded with STOP."""
        finished = np.flatnonzero(self.busy & ~self.live.cpu().numpy())
        self.busy[finished] = False
        return self.history[torch.from_numpy(finished).to(self.device)].cpu().numpy()


def disagreement(model: Llama, reference: Llama, tokens: list[int]) -> tuple[float, float]:
    """Feeds both models `tokens` in 16 slots at staggered positions.

    Returns the mean KL divergence in nats, and the share of draws in which their samplers differ on the same logits.
    """
    device, slots = model.embedding.device, 16
    text, delay = torch.tensor(tokens, device=device), torch.arange(slots, device=device)
    temperature, min_p = torch.linspace(0.5, 1.5, slots, device=device), torch.full((slots,), 0.02, device=device)
    cache, reference_cache = model.new_cache(slots), reference.new_cache(slots)
    divergences, differences = [], []
    for step in range(len(tokens)):
        positions = (step - delay).clamp(min=0)
        logits = model(text[positions], positions, cache)
        expected = reference(text[positions], positions, reference_cache).log_softmax(1)
        divergences.append((expected.exp() * (expected - logits.float().log_softmax(1))).sum(1))
        draw = (logits, temperature, min_p, _noise(logits))
        differences.append(model.ops.sample(*draw) != reference.ops.sample(*draw))
    return torch.cat(divergences).mean().item(), torch.cat(differences).float().mean().item()
