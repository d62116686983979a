"""RMS normalisation. The twin is `kernels/norm.py`."""

from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import in_vectors, row_threads


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """bf16 [tokens, width], with any aligned row stride, to the same, contiguous."""
    tokens, width = x.shape
    assert in_vectors(x) and in_vectors(gain) and gain.shape == (width,)
    out, threads = x.new_empty(tokens, width), row_threads(width)
    kernel("norm", "rms_norm", WIDTH=width, THREADS=threads)(tokens, threads, x, x.stride(0), gain, float(eps), out)
    return out
