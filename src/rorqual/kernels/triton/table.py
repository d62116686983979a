"""The set of fused operations."""

from rorqual.kernels.table import TrainingKernels


class FusedKernels(TrainingKernels):
    fused = True
