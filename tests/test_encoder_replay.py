"""Going on from cached pages alone, by running their last window again."""

import dataclasses

import pytest
import torch

from checkpoints import odd_config
from rorqual.cache.step import encoder_replay
from rorqual.weights.synthetic import SyntheticSource
from stepping import Feed, Stepper, golden_feed, golden_model, golden_values, largest_difference, load, random_ids


def replay(model, feed, hit, chunk, **layout):
    """The logits from `hit` on, after the sequence has lost all but its entries."""
    stepper, again = Stepper(model, [feed], **layout), encoder_replay(model.config, hit)
    stepper.step(stepper.run(0, 0, hit))
    cache, before = stepper.cache, stepper.cache.pool.clone()
    for name, value in ("windows", 255), ("groups", torch.nan), ("history", 2**30):
        cache.tensors[name].fill_(value)
    earlier = feed.ids[max(0, again.start - model.config.engram_max_ngram_size + 1) : again.start]
    cache.write_history(0, again.start, model.hasher.classes[list(earlier)])

    def run(start, stop):
        runs = (stepper.run(0, at, min(chunk, stop - at)) for at in range(start, stop, chunk))
        return [stepper.step(dataclasses.replace(each, replay=again))[0] for each in runs]

    if chunk > len(feed.ids):
        return run(again.start, len(feed.ids))[0][len(again) :]
    run(again.start, hit)
    assert torch.equal(cache.pool, before)
    return torch.cat(run(hit, len(feed.ids)))


@pytest.mark.parametrize("chunk", [1, 3, 8, 1000])
def test_the_golden_values_match_and_no_cached_entry_is_written(chunk):
    logits = replay(golden_model(), golden_feed("text"), 36, chunk)
    assert largest_difference(logits, golden_values("exact")["replay.resume.logits"]) < 2e-4  # The golden values' own.


def test_a_hit_within_the_first_window_loses_nothing():
    model = load(SyntheticSource(odd_config(sliding_window=12), 0))
    feed = Feed(random_ids(30, 0))
    with torch.no_grad():
        whole = model(torch.tensor([feed.ids]))[0, 12:]
    assert largest_difference(replay(model, feed, 12, 5), whole) < 1e-9
