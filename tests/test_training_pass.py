"""The training forward pass against the engine's, and each loss against the formula that defines it."""

import dataclasses
import functools
import gc
import itertools

import numpy as np
import PIL.Image
import pytest
import torch

from rorqual.cache.step import Step
from rorqual.kernels.rotary import rotate
from rorqual.kernels.table import TrainingKernels
from rorqual.model.images import preprocess_image
from rorqual.train.balance import Loads
from rorqual.train.batch import Batch
from rorqual.train.documents import Document
from rorqual.train.gradients import Gradients
from rorqual.train.objective import Objective, embed_images
from rorqual.train.steps import DraftStep, packed_step
from rorqual.train.switches import Switches
from stepping import Feed, Stepper, largest_difference, stepped
from trainables import random_batch, random_document, trainable

SERVED = Switches(quantised=True, pool=True)
LENGTHS, ROW = [[37, 5, 1, 30], [71]], 108
FP64 = 1e-9  # Sums of a few hundred terms, in another order.

shared_model = functools.cache(trainable)


@torch.no_grad()
def document_logits(model, rows, batch, switches):
    logits = model.logits(model.run(batch.ids, packed_step(model, batch, switches), embed_images(model, batch)))
    starts = (batch.fields[0] == 0).nonzero()[:, 0].tolist()
    return [logits[start:][: len(document)] for start, document in zip(starts, itertools.chain(*rows), strict=True)]


def gradients(model, switches, batches, teacher=None):
    model.zero_grad()
    loads = Loads(model)
    measures = Gradients(Objective(model, switches, teacher), loads, lambda: None, graphs=False)(batches)
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    return found, measures, loads


def with_images(config, sizes, seed):
    """A document of some text and a picture of each size."""
    random, tokens, images = np.random.default_rng(seed), [5, 6, 7], []
    for size in sizes:
        image = preprocess_image(
            PIL.Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)), config.vision
        )
        images.append((len(tokens), image))
        tokens += [config.image_token_id] * image.span_length + [8, 9]
    tokens = np.array(tokens, np.int32)
    return Document(tokens, (tokens != config.image_token_id) & (np.arange(len(tokens)) > 0), tuple(images))


def test_packed_documents_give_the_logits_that_the_engine_gives_each_alone():
    model = shared_model()
    rows, batch = random_batch(model.config, SERVED, LENGTHS, ROW)
    alone = stepped(model, *(Feed(document.tokens.tolist(), [17]) for document in itertools.chain(*rows)))
    for packed, expected in zip(document_logits(model, rows, batch, SERVED), alone, strict=True):
        assert largest_difference(packed, expected) < FP64


def test_pre_training_has_no_rounding_pool_or_yarn_and_still_masks_documents():
    model, plain = shared_model(), Switches(yarn=False)
    rows, batch = random_batch(model.config, plain, LENGTHS, ROW)
    packed = document_logits(model, rows, batch, plain)
    alone = Batch.of([rows[0][3:]], 36, model.config, plain, np.random.default_rng(0))
    assert largest_difference(packed[3], document_logits(model, [rows[0][3:]], alone, plain)[0]) < FP64
    for switch in "quantised", "pool", "yarn":
        other = document_logits(model, rows, batch, dataclasses.replace(plain, **{switch: True}))
        assert largest_difference(packed[-1], other[-1]) > 1e-3, switch


def test_packed_images_of_several_sizes_reach_their_own_spans():
    model = shared_model()
    rows = [[with_images(model.config, [(30, 60), (50, 20)], 0), with_images(model.config, [(30, 60)], 1)]]
    batch = Batch.of(rows, 240, model.config, SERVED, np.random.default_rng(0))
    assert len({image.grid for image in batch.images}) == 2
    for packed, document in zip(document_logits(model, rows, batch, SERVED), rows[0], strict=True):
        with torch.no_grad():
            alone = model(torch.from_numpy(document.tokens)[None], images=[image for _, image in document.images])
        assert largest_difference(packed, alone[0]) < FP64
    found, _, loads = gradients(model, SERVED, [batch])
    assert {"vision.patch_embed.proj.weight", "aligner.w2.weight", "image_start"} <= found.keys()
    spans, active = sum(image.span_length for image in batch.images), model.config.num_experts_per_tok
    assert loads.counts[model.layers[0].ffn.gate].sum(1).tolist() == [active * 12, active * spans]


def test_simulated_replay_is_the_engines_from_the_prompts_end_on():
    model, switches = shared_model(), dataclasses.replace(SERVED, replay=1)
    rows, window = [[random_document(model.config, 50, 0, prompt=31)]], model.config.sliding_window
    batch = Batch.of(rows, 60, model.config, switches, np.random.default_rng(0))
    (replayed,) = stepped(model, Feed(rows[0][0].tokens.tolist(), [31, 1], decoder_from=31 - window))
    assert largest_difference(document_logits(model, rows, batch, switches)[0][31 - window :], replayed) < FP64
    assert batch.weights.nonzero()[:, 0].tolist() == list(range(30, 49))


def test_replay_takes_no_loss_from_tokens_that_only_fill_the_cut_windows():
    config = shared_model().config
    _, batch = random_batch(config, Switches(replay=1), [[100]], 108, seed=3)
    cut = int(batch.fields[4].max())
    assert cut > 0
    assert (batch.weights[:99] == 0).nonzero()[:, 0].tolist() == list(range(cut, cut + config.sliding_window - 1))


@torch.no_grad()
def test_training_blocks_draft_what_the_engine_drafts():
    model, switches = shared_model(), dataclasses.replace(SERVED, draft_anchors=5)
    rows, batch = random_batch(model.config, switches, [[7, 30]], 48)
    batch = dataclasses.replace(batch, anchors=torch.tensor([3, 12 + 2, 12 + 21, 12 + 28, -1]))
    step = packed_step(model, batch, switches)
    model.run(batch.ids, step)
    trained = model.draft(batch.ids[batch.anchors], DraftStep(step, batch))
    for block, (document, at) in enumerate([(0, 3), (1, 2), (1, 21), (1, 28)]):
        stepper = Stepper(model, [Feed(rows[0][document].tokens.tolist())])
        stepper.step(stepper.run(0, 0, at))
        served = stepper.draft({0: at})
        assert largest_difference(trained.logits[block], served.logits[0]) < FP64
        assert largest_difference(trained.confidence[block], served.confidence[0]) < FP64
    valid = Objective(model, switches)(batch, None).slots.valid
    assert valid.sum(1).tolist() == [3, 3, 3, 1, 0]  # A block ends with its document.


def test_each_loss_reaches_only_its_own_parameters():
    model = shared_model()
    _, batch = random_batch(model.config, Switches(draft_anchors=4), LENGTHS, ROW)
    language, _, _ = gradients(model, Switches(indexer_weight=0), [batch])
    assert not any(".indexer." in name or name.startswith("mtp.") for name in language)
    everything, _, _ = gradients(model, Switches(draft_anchors=4), [batch])
    assert all(largest_difference(everything[name], gradient) < FP64 for name, gradient in language.items())
    unreached = {name for name, _ in model.named_parameters()} - everything.keys()
    assert all(name.startswith(("vision.", "aligner.", "image_")) for name in unreached), unreached
    drafter, _, _ = gradients(model, Switches(backbone=False, draft_anchors=4), [batch])
    assert drafter.keys() == {name for name in everything if name.startswith("mtp.")}


@pytest.mark.parametrize("learning", [(".indexer.",), (".indexer.", "aligner.", "image_")], ids=["indexers", "aligner"])
def test_a_backward_pass_crosses_frozen_layers_only_if_images_learn(learning):
    model, crossed = trainable(), []
    batch = Batch.of([[with_images(model.config, [(30, 60)], 0)]], 120, model.config, SERVED, np.random.default_rng(0))
    everything, _, _ = gradients(model, SERVED, [batch])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in learning))
    model.layers[-1].attn.register_forward_pre_hook(lambda _, inputs: crossed.append(inputs[0].requires_grad))
    found, _, _ = gradients(model, SERVED, [batch])
    assert crossed == ["aligner." in learning]
    assert found.keys() == {name for name in everything if any(part in name for part in learning)}
    assert all(torch.equal(gradient, everything[name]) for name, gradient in found.items())


def test_recomputing_changes_no_gradient_and_counts_no_load_twice():
    model, switches = shared_model(), dataclasses.replace(SERVED, replay=1, draft_anchors=2)
    _, batch = random_batch(model.config, switches, LENGTHS, ROW)
    kept, _, loads = gradients(model, switches, [batch])
    again, _, loads_again = gradients(model, dataclasses.replace(switches, recompute=True), [batch])
    assert kept.keys() == again.keys() and all(torch.equal(kept[name], again[name]) for name in kept)
    assert all(torch.equal(loads.counts[gate], loads_again.counts[gate]) for gate in loads.counts)


def test_the_loss_is_the_mean_over_the_scored_tokens_of_all_batches():
    model = shared_model()
    documents = [random_document(model.config, 20, 0, prompt=15), random_document(model.config, 33, 1)]
    batches = [Batch.of([[document]], 36, model.config, SERVED, np.random.default_rng(0)) for document in documents]
    losses = []
    for document in documents:
        ids = torch.from_numpy(document.tokens).long()
        losses.append(torch.nn.functional.cross_entropy(model(ids[None])[0, :-1], ids[1:], reduction="none"))
    expected = torch.cat((losses[0][14:], losses[1])).mean()
    assert largest_difference(gradients(model, SERVED, batches)[1]["loss"], expected) < 1e-6  # The weights are fp32.


class Watched(TrainingKernels):
    """Keeps what the formulas below start from."""

    def __init__(self):
        self.routes, self.scores, self.attentions = [], [], []

    def route(self, logits, *rest):
        self.routes.append((logits, (result := super().route(logits, *rest))[0]))
        return result

    def index_scores(self, *arguments):
        self.scores.append(super().index_scores(*arguments))
        return self.scores[-1]

    def attend(self, queries, turns, sink, window, main):
        if main is not None:
            self.attentions.append((len(self.scores) - 1, queries, turns, sink, window, main))
        return super().attend(queries, turns, sink, window, main)


def watch(switches, lengths, row):
    model = trainable()
    model.ops = Watched()
    _, batch = random_batch(model.config, switches, lengths, row)
    with torch.no_grad():
        return model, Objective(model, switches)(batch, None, Loads(model))


@pytest.mark.parametrize("owner_only", [False, True])
def test_the_indexer_loss_is_the_kl_divergence_from_each_served_layers_attention(owner_only):
    model, losses = watch(Switches(indexer_owner_only=owner_only), [[36]], 36)
    by_indexer = [[] for _ in model.ops.scores]
    for indexer, queries, turns, sink, window, main in model.ops.attentions:
        queries, total = rotate(queries, turns), 0
        for token in range(36):
            near, chosen = (rows[token][rows[token] >= 0].long() for _, rows in (window, main))
            keys = torch.cat((window.records.values[near], main.records.values[chosen]))
            exponentials = (queries[token] @ keys.T / keys.shape[1] ** 0.5).exp()
            mass = (exponentials / (exponentials.sum(1) + sink.exp())[:, None])[:, len(near) :].sum(0)
            taught, scores = mass / mass.sum(), model.ops.scores[indexer][token, chosen]
            total += (taught * (taught.log() - scores.log_softmax(0))).sum()
        by_indexer[indexer].append(total / 36)
    expected = sum(layers[0] if owner_only else sum(layers) / len(layers) for layers in by_indexer)
    assert largest_difference(losses.measures["indexer_kl"], expected) < FP64


def test_a_selection_that_holds_every_entry_has_full_recall_and_the_dense_loss():
    model = shared_model()
    with torch.no_grad():
        short, long = (random_batch(model.config, Switches(), [[n, n]], 120)[1] for n in (7, 60))
        sparse, dense = (Objective(model, Switches(indexer_dense=dense))(short, None) for dense in (False, True))
        assert largest_difference(sparse.measures["indexer_kl"], dense.measures["indexer_kl"]) < FP64
        assert float(sparse.measures["indexer_recall"]) == pytest.approx(1)
        assert 0.1 < Objective(model, Switches())(long, None).measures["indexer_recall"] < 0.9


def test_the_balance_loss_is_taken_for_each_row_without_its_padding():
    model, losses = watch(Switches(indexer_weight=0, balance_weight=1), [[20], [33]], 36)
    experts, active, expected = model.config.n_routed_experts, model.config.num_experts_per_tok, 0
    for logits, chosen in model.ops.routes:
        for tokens in slice(0, 20), slice(36, 69):
            scores = torch.nn.functional.softplus(logits[tokens]).sqrt()
            taken = chosen[tokens].flatten().bincount(minlength=experts).double() * experts / (active * len(scores))
            expected += (taken * (scores / scores.sum(1, keepdim=True)).mean(0)).sum() / 2
    assert largest_difference(losses.backbone - losses.measures["loss"], expected) < FP64


def test_biases_move_against_their_own_modalitys_load():
    model = trainable()
    loads, router, idle = Loads(model), model.layers[1].ffn.gate, model.layers[2].ffn.gate
    before = [bias.clone() for bias in (router.bias, router.bias_vl, idle.bias)]
    loads.counts[router][0] = torch.tensor([8, 0, 2, 2, 2, 0, 0])
    assert float(loads.rebalance(0.25)["peak_load_text"]) == 4
    assert (router.bias - before[0]).tolist() == pytest.approx([-0.25, 0.25, 0, 0, 0, 0.25, 0.25])
    assert torch.equal(router.bias_vl, before[1]) and torch.equal(idle.bias, before[2])
    assert not loads.counts[router].any()


def test_distillation_takes_the_reverse_kl_divergence():
    model, teacher = shared_model(), trainable(seed=1)
    (row,), batch = random_batch(model.config, SERVED, [[24]], 24)
    with torch.no_grad():
        own, taught = (m(torch.from_numpy(row[0].tokens)[None])[0, :-1].log_softmax(-1) for m in (model, teacher))
    expected = (own.exp() * (own - taught)).sum(1).mean()
    assert largest_difference(gradients(model, SERVED, [batch], teacher)[1]["loss"], expected) < 1e-6
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_a_pass_frees_its_steps_without_the_garbage_collector():
    model, switches = shared_model(), dataclasses.replace(SERVED, replay=1, draft_anchors=2, recompute=True)
    _, batch = random_batch(model.config, switches, [[20]], 24)
    gradients(model, switches, [batch])  # The first use of a checkpoint imports modules, whose frames hold a step.
    gc.collect()
    gc.disable()
    try:
        before = sum(type(thing) in (Step, DraftStep) for thing in gc.get_objects())
        gradients(model, switches, [batch])
        assert sum(type(thing) in (Step, DraftStep) for thing in gc.get_objects()) == before
    finally:
        gc.enable()
