"""What the decoder's bounded replay costs: the same continuations, scored after a full prefill and after a replay.

The engine never replays a prompt that it scores, so this steps the model itself. A continuation is the window of
tokens after a prompt's end, which are the ones that attend directly to what the replay approximated.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from rorqual.cache.paged import Layout, PagedCache
from rorqual.cache.step import Run, Step, replay_start
from rorqual.chat.tokenizer import Tokenizer
from rorqual.evaluation.passages import Passage, passages
from rorqual.evaluation.scores import Data, Score
from rorqual.model.transformer import Transformer

TEXT_WINDOWS = 16
"""A text is cut into passages of this many windows, each of which gives one prompt and its continuation."""
_STEP_TOKENS = 512


def replay_scores(model: Transformer, tokenizer: Tokenizer, data: Data, most_tokens: int) -> tuple[Score, Score]:
    """After a full prefill, and after a replay. `documents` counts the prompts: those long enough to be replayed."""
    config, window = model.config, model.config.sliding_window
    full, replayed = Score(), Score()
    for passage in passages(data.records("Replaying"), tokenizer, config, most_tokens, TEXT_WINDOWS * window):
        length = len(passage.ids)
        prompt_end = passage.prompt_tokens if passage.prompt_tokens > 1 else max(length - window, length // 2)
        if not replay_start(config, prompt_end, exact=False):
            continue
        shortened = dataclasses.replace(passage, ids=passage.ids[: prompt_end + window], prompt_tokens=prompt_end)
        for total, exact in (full, True), (replayed, False):
            logprobs = continuation_logprobs(model, shortened, replay_start(config, prompt_end, exact=exact))
            total.add(shortened.ids[prompt_end:], logprobs.tolist(), tokenizer)
            total.documents += 1
    return full, replayed


@torch.no_grad()
def continuation_logprobs(model: Transformer, passage: Passage, decoder_from: int) -> Tensor:
    """fp32 [scored tokens], when the decoder skips the positions before `decoder_from`."""
    ids, length = torch.tensor(passage.ids, device=model.device), len(passage.ids) - 1
    layout = Layout(model.config, slots=1, pages=0, context_tokens=length, step_tokens=_STEP_TOKENS)
    pages = layout.pages_for(length)
    cache = PagedCache(dataclasses.replace(layout, pages=pages), model.ops, model.dtype, model.device)
    cache.map_pages(0, 0, range(pages))
    spans = [range(start, start + image.span_length) for start, image in passage.images]
    pictured = np.array([position for span in spans for position in span], np.int64)
    embeddings = torch.cat([model.embed_image(image) for _, image in passage.images]) if spans else None
    hidden = []
    for start in range(0, length, _STEP_TOKENS):
        run = Run(0, start, min(_STEP_TOKENS, length - start), decoder_from, spans)
        first, stop = np.searchsorted(pictured, (run.start, run.stop))
        rows = embeddings[first:stop] if embeddings is not None and first < stop else None
        hidden.append(model.run(ids[run.start : run.stop], Step.of(cache, [run]), rows))
    targets = ids[passage.prompt_tokens :, None]
    return model.logits(torch.cat(hidden)[-len(targets) :]).log_softmax(-1).gather(1, targets)[:, 0]
