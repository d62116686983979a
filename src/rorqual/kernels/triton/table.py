"""The set of fused operations."""

from rorqual.kernels.table import TrainingKernels
from rorqual.kernels.triton.attention import attend, attention_mass
from rorqual.kernels.triton.compressor import pool_groups
from rorqual.kernels.triton.cross_entropy import cross_entropy
from rorqual.kernels.triton.engram import fetch_rows, gate_streams
from rorqual.kernels.triton.experts import experts
from rorqual.kernels.triton.indexer import block_scores, index_scores, locate, top_k
from rorqual.kernels.triton.linear import grouped_linear, linear
from rorqual.kernels.triton.norm import norm
from rorqual.kernels.triton.rings import look_back
from rorqual.kernels.triton.routing import route
from rorqual.kernels.triton.selected import selected_scores
from rorqual.kernels.triton.store import store
from rorqual.kernels.triton.streams import read_streams, write_streams


class FusedKernels(TrainingKernels):
    fused = True

    linear = staticmethod(linear)
    grouped_linear = staticmethod(grouped_linear)
    norm = staticmethod(norm)
    read_streams = staticmethod(read_streams)
    write_streams = staticmethod(write_streams)
    look_back = staticmethod(look_back)
    store = staticmethod(store)
    pool_groups = staticmethod(pool_groups)
    index_scores = staticmethod(index_scores)
    top_k = staticmethod(top_k)
    block_scores = staticmethod(block_scores)
    locate = staticmethod(locate)
    attend = staticmethod(attend)
    route = staticmethod(route)
    experts = staticmethod(experts)
    fetch_rows = staticmethod(fetch_rows)
    gate_streams = staticmethod(gate_streams)
    attention_mass = staticmethod(attention_mass)
    selected_scores = staticmethod(selected_scores)
    cross_entropy = staticmethod(cross_entropy)
