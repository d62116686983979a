"""Small trainable models and batches of random documents."""

import numpy as np
import torch

from checkpoints import odd_config
from rorqual.kernels.table import TrainingKernels
from rorqual.train.batch import Batch
from rorqual.train.documents import Document
from rorqual.weights.numerics import EXACT
from rorqual.weights.synthetic import SyntheticSource
from stepping import load


def trainable(config=None, seed=0, dtype=torch.float64):
    """Seeded random weights, as floats, on the twins."""
    model = load(SyntheticSource(config or odd_config(), seed), EXACT).to(dtype)
    model.dtype, model.ops = dtype, TrainingKernels()
    return model


def random_document(config, length, seed, prompt=1):
    tokens = np.random.default_rng(seed).integers(config.vocab_size, size=length, dtype=np.int32)
    return Document(tokens, np.arange(length) >= prompt)


def random_batch(config, switches, lengths, row_length, seed=0):
    """`lengths` has a list of document lengths for each row."""
    rows = [[random_document(config, n, (seed, r, d)) for d, n in enumerate(row)] for r, row in enumerate(lengths)]
    return rows, Batch.of(rows, row_length, config, switches, np.random.default_rng(seed))
