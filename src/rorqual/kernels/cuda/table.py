"""The set of tuned operations, and the devices and shapes that it covers."""

from functools import partial

import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.formats import Matrix, PackedRecords
from rorqual.kernels.cuda import Target, supported
from rorqual.kernels.cuda.attention import attend
from rorqual.kernels.cuda.compressor import pool_groups
from rorqual.kernels.cuda.engram import fetch_rows, gate_streams, hash_ngrams
from rorqual.kernels.cuda.experts import experts
from rorqual.kernels.cuda.ferry import collect, post
from rorqual.kernels.cuda.gemv import few_tokens
from rorqual.kernels.cuda.indexer import index_scores
from rorqual.kernels.cuda.latents import LATENT_CHANNELS, latents
from rorqual.kernels.cuda.linear import grouped_linear, linear
from rorqual.kernels.cuda.locate import locate
from rorqual.kernels.cuda.norm import norm
from rorqual.kernels.cuda.rings import keep, look_back
from rorqual.kernels.cuda.rotary import turns_at
from rorqual.kernels.cuda.routing import FUSED_TOKENS, route, score_and_route
from rorqual.kernels.cuda.sampling import sample
from rorqual.kernels.cuda.speculation import accept_drafts, lay_out_round
from rorqual.kernels.cuda.store import store
from rorqual.kernels.cuda.streams import read_streams, write_streams
from rorqual.kernels.cuda.targets import HOPPER
from rorqual.kernels.cuda.topk import block_scores, largest_k, top_k
from rorqual.kernels.store import Window
from rorqual.kernels.table import Kernels


class TunedKernels(Kernels):
    tuned = True

    linear = staticmethod(linear)
    grouped_linear = staticmethod(grouped_linear)
    norm = staticmethod(norm)
    read_streams = staticmethod(read_streams)
    write_streams = staticmethod(write_streams)
    turns_at = staticmethod(turns_at)
    look_back = staticmethod(look_back)
    keep = staticmethod(keep)
    store = staticmethod(store)
    pool_groups = staticmethod(pool_groups)
    index_scores = staticmethod(index_scores)
    top_k = staticmethod(top_k)
    block_scores = staticmethod(block_scores)
    locate = staticmethod(locate)
    attend = staticmethod(attend)
    route = staticmethod(route)
    experts = staticmethod(experts)
    post = staticmethod(post)
    collect = staticmethod(collect)
    hash_ngrams = staticmethod(hash_ngrams)
    fetch_rows = staticmethod(fetch_rows)
    gate_streams = staticmethod(gate_streams)
    sample = staticmethod(sample)
    lay_out_round = staticmethod(lay_out_round)
    accept_drafts = staticmethod(accept_drafts)

    def __init__(self, target: Target = HOPPER) -> None:
        self.target = target
        """It names the numerics. Each launch finds its own, from its tensors' device."""

    def latents(
        self, x: Tensor, matrices: tuple[Matrix, Matrix], gains: tuple[Tensor, Tensor], window: Window, eps: float
    ) -> Tensor:
        if len(x) and matrices[0].rows <= LATENT_CHANNELS and isinstance(window.records, PackedRecords):
            return latents(x, matrices, gains, window, eps, invariant=self.invariant)
        return super().latents(x, matrices, gains, window, eps)

    def score_and_route(
        self, x: Tensor, matrix: Matrix, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        other_bytes = 12 * matrix.rows + 2048  # The static arrays of routing.cuh, rounded up.
        fuses = not self.invariant and 0 < len(x) <= min(FUSED_TOKENS, few_tokens(x.shape[1], x.device, other_bytes))
        return (score_and_route if fuses else super().score_and_route)(x, matrix, biases, is_image, k, total)


class InvariantKernels(TunedKernels):
    """Only products, mHC and attention cut their sums by the size of the step. Here they take a long prompt's way."""

    invariant = True

    linear = staticmethod(partial(linear, invariant=True))
    grouped_linear = staticmethod(partial(grouped_linear, invariant=True))
    write_streams = staticmethod(partial(write_streams, invariant=True))
    attend = staticmethod(partial(attend, invariant=True))
    experts = staticmethod(partial(experts, invariant=True))


def why_not_tuned(config: Config, device: torch.device) -> str | None:
    """What keeps a model from the tuned kernels, if anything does."""
    if not supported(device):
        name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        needed = "an NVIDIA GPU of compute capability 8.0 or more that PyTorch's CUDA compiler (NVRTC) knows"
        return f"they need {needed}, and this is {name} ({major}.{minor})"
    multiples = dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank"), 32)
    multiples |= {"o_lora_rank": 16, "qk_rope_head_dim": 8, "dspark_markov_rank": 8}
    for name, step in multiples.items():
        if getattr(config, name) % step:
            return f"they need {name} to be a multiple of {step}"
    limits = {"hidden_size": 16384, "head_dim": 512, "index_head_dim": 256, "index_n_heads": 128, "hc_mult": 6}
    limits |= {"n_routed_experts": 2048, "dspark_n_routed_experts": 2048}
    limits |= dict.fromkeys(("index_topk", "candidate_topk_blocks"), largest_k(device))
    for name, limit in limits.items():
        if getattr(config, name) > limit:
            return f"they need {name} to be at most {limit}"
    return None
