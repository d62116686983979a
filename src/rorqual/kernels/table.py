"""The set of operations that a model is handed."""

from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels.attention import attend, attention_mass
from rorqual.kernels.compressor import pool_groups
from rorqual.kernels.cross_entropy import cross_entropy
from rorqual.kernels.engram import fetch_rows, gate_streams, hash_ngrams
from rorqual.kernels.experts import experts
from rorqual.kernels.ferry import collect, post
from rorqual.kernels.indexer import index_scores, locate, selected_scores
from rorqual.kernels.linear import grouped_linear, linear
from rorqual.kernels.norm import norm
from rorqual.kernels.rings import keep, look_back
from rorqual.kernels.rotary import turns_at
from rorqual.kernels.routing import route
from rorqual.kernels.sampling import sample
from rorqual.kernels.speculation import accept_drafts, lay_out_round
from rorqual.kernels.store import Window, store
from rorqual.kernels.streams import read_streams, write_streams
from rorqual.kernels.topk import block_scores, top_k


class Kernels:
    """The twins. `cuda.table.TunedKernels` overrides every one."""

    tuned = False
    """Whether the operations never wait for the device, so that a CUDA graph can hold them."""
    invariant = False
    """Whether a token's results have the same bits in every step, whatever its size and its other tokens."""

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

    # These two are made of the others. The tuned kernels do each in one launch, for a few tokens.

    def latents(
        self, x: Tensor, matrices: tuple[Matrix, Matrix], gains: tuple[Tensor, Tensor], window: Window, eps: float
    ) -> Tensor:
        """Two normalised products: the queries' latent, which is returned, and the entry that goes into the window."""
        latent, entry = self.linear(x, *matrices).split_with_sizes([matrix.rows for matrix in matrices], 1)
        self.store(window.records, window.rows, entry, window.turns, gains[1], eps)
        return self.norm(latent, gains[0], eps)

    def score_and_route(
        self, x: Tensor, matrix: Matrix, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The router's logits, and then what `route` makes of them."""
        logits = self.linear(x, matrix, wide=True)
        return logits, *self.route(logits, biases, is_image, k, total)


class TrainingKernels(Kernels):
    """The twins, with the operations that only the losses need. `triton.table.FusedKernels` overrides the slow ones."""

    fused = False
    """Whether neither pass ever waits for the device, so that a CUDA graph can hold both."""

    attention_mass = staticmethod(attention_mass)
    selected_scores = staticmethod(selected_scores)
    cross_entropy = staticmethod(cross_entropy)
