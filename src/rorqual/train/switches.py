"""What a stage of training switches on in the forward pass, and which losses it takes."""

import dataclasses
from dataclasses import dataclass

from rorqual.config import Config


@dataclass(frozen=True, kw_only=True)
class Switches:
    """The defaults are pre-training's. docs/training.md says which values are DeepSeek's and which are our choice."""

    quantised: bool = False
    """Round the caches as the engine does. `MasterWeights` rounds the weights."""
    pool: bool = False
    yarn: bool = True
    replay: float = 0.0
    """The share of documents in which the decoder's windows are cut, as bounded replay cuts them."""

    backbone: bool = True
    """Take the next-token loss, or the distillation loss if there is a teacher."""
    indexer_weight: float = 1.0
    indexer_dense: bool = False
    """Teach the indexers on every visible entry, not only the selected ones. Memory then grows with length squared."""
    indexer_owner_only: bool = False
    """Teach each indexer from its own layer alone, not from all the layers that reuse its selection."""
    balance_weight: float = 1e-4

    draft_anchors: int = 0
    """The blocks that the drafter trains on, for each sequence. Zero leaves the drafter out."""
    draft_decay: float = 4.0
    """Slot k of a block, from 0, counts exp(-k / draft_decay)."""

    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""

    def apply(self, config: Config) -> Config:
        """The config that a step follows."""
        if not self.pool:
            config = dataclasses.replace(config, candidate_source_layer_id=-1)
        if not self.yarn:
            config = dataclasses.replace(config, rope_scaling=dataclasses.replace(config.rope_scaling, factor=1.0))
        return config
