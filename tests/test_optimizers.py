"""The update rules against plain fp64 versions for one matrix, and the group of every parameter."""

import math
import re

import pytest
import torch
from torch import nn

from checkpoints import odd_config
from rorqual.errors import TrainingError
from rorqual.formats import Storage
from rorqual.kernels.table import TrainingKernels
from rorqual.model.transformer import Transformer
from rorqual.train.groups import Grouping
from rorqual.train.optimizers import AdamW, Muon, Pace, Sinkhorn, Stack
from rorqual.weights.schema import tensor_specs

RATE = 0.01


def plain_muon(weight, gradients, decay=0.1):
    momentum = torch.zeros_like(weight)
    for gradient in gradients:
        momentum = 0.95 * momentum + gradient
        x = 0.95 * momentum + gradient
        x = x / x.norm()
        for step in range(10):
            a, b, c = (3.4445, -4.7750, 2.0315) if step < 8 else (2, -1.5, 0.5)
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        weight = (1 - RATE * decay) * weight - RATE * 0.18 * math.sqrt(max(weight.shape)) * x
    return weight


def plain_sinkhorn(weight, gradients, speed):
    momentum = torch.zeros_like(weight)
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient
        u = 0.95 * momentum + 0.05 * gradient
        sizes = u.norm(dim=1)
        u[sizes <= 1e-3 * sizes.mean()] = 0
        for k in range(1, 12):
            u = u / (u.norm(dim=1 if k % 2 else 0, keepdim=True) + 1e-20)
        weight = weight - 0.18 * speed * RATE * math.sqrt(weight.shape[1]) * u
    return weight


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(rule, weights, gradients):
    """How far a rule moves `weights` [count, ...] with `gradients` [steps, count, ...]."""
    master, momentum, variance = weights.clone(), torch.zeros_like(weights), torch.zeros_like(weights)
    for step, gradient in enumerate(gradients, start=1):
        rule.update(Stack(master, gradient.clone(), momentum, variance), Pace(*torch.tensor([1.0, RATE, step])))
    return master - weights


def assert_same_move(found, wanted):
    # fp32 rounds weights of 0.02 to 1e-9, and Newton-Schulz magnifies its own roundings some hundreds of times.
    assert (found - wanted).norm() <= 5e-5 * wanted.norm()


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (1, 9)])
def test_stacked_muon_equals_the_plain_rule_for_each_block(shape):
    weights, gradients = 0.02 * random(3, *shape), random(4, 3, *shape, seed=1)
    gradients[:, 1] *= 1e-6
    for block, found in enumerate(moved(Muon(shape, 0.1), weights, gradients)):
        weight = weights[block].double()
        assert_same_move(found, plain_muon(weight, gradients[:, block].double()) - weight)


def test_fused_projections_are_cut_into_query_heads_key_heads_and_one_value():
    weights, gradients = 0.02 * random(2, 36, 20), random(2, 2, 36, 20, seed=1)
    found, cuts = moved(Muon((36, 20), 0.1, qkv_heads=3), weights, gradients)[1], [4] * 6 + [12]
    blocks = zip(weights[1].double().split(cuts), gradients[:, 1].double().split(cuts, 1), strict=True)
    assert_same_move(found, torch.cat([plain_muon(*block) for block in blocks]) - weights[1])


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_muon_moves_a_matrix_with_the_reported_rms(shape):
    move = moved(Muon(shape, 0.0), torch.zeros(1, *shape), random(1, 1, *shape))
    # The last two rounds leave singular values within about 0.1 % of 1.
    assert float(move.square().mean().sqrt()) == pytest.approx(0.18 * RATE, rel=2e-3)


def test_an_expert_without_a_gradient_only_decays():
    weights, gradients = random(2, 8, 16), random(1, 2, 8, 16, seed=1)
    gradients[:, 0] = 0
    move = moved(Muon((8, 16), 0.1), weights, gradients)
    torch.testing.assert_close(move[0], -0.1 * RATE * weights[0], rtol=0, atol=3e-7)  # One rounding of a weight.


def test_a_momentum_that_fades_away_never_gives_a_larger_update():
    gradients = random(1, 1, 8, 16) * torch.logspace(0, -44, 45)[:, None, None]
    rms = moved(Muon((8, 16), 0.0), torch.zeros(45, 8, 16), gradients).square().mean((1, 2)).sqrt()
    assert (rms <= 1.002 * 0.18 * RATE).all()  # The same slack as a full update's.


def test_stacked_sinkhorn_equals_the_plain_rule_for_each_table():
    weights, gradients = 0.02 * random(2, 50, 8), random(4, 2, 50, 8, seed=1)
    gradients[:, 1] *= 1e-5
    gradients[:, :, :5] *= 1e-5
    gradients[1:, :, 5:20] = 0
    for table, found in enumerate(moved(Sinkhorn((50, 8), 5.0), weights, gradients)):
        weight = weights[table].double()
        assert_same_move(found, plain_sinkhorn(weight, gradients[:, table].double(), 5.0) - weight)


def test_sinkhorn_moves_every_row_equally_or_not_at_all():
    gradients = random(1, 2, 30, 16) * torch.logspace(0, -2, 30)[:, None]
    gradients[0, 0, 3], gradients[0, 0, 4], gradients[0, 1] = 0, 1e-6, 0
    rms = moved(Sinkhorn((30, 16)), torch.zeros(2, 30, 16), gradients).square().mean(2).sqrt()
    wanted = torch.full((2, 30), 0.18 * RATE)
    wanted[0, 3:5], wanted[1] = 0, 0
    torch.testing.assert_close(rms, wanted, rtol=1e-6, atol=0)


def test_adamw_equals_pytorchs():
    weights, gradients = 0.02 * random(40), random(5, 40, seed=1) * torch.logspace(0, -12, 40)
    gradients[:, 0] = 0
    parameter = nn.Parameter(weights.double())
    optimizer = torch.optim.AdamW([parameter], 5 * RATE, (0.9, 0.95), 1e-20, 0.1)
    for gradient in gradients:
        parameter.grad = gradient.double()
        optimizer.step()
    assert_same_move(moved(AdamW(0.1, 5.0), weights, gradients), parameter.detach() - weights)


@pytest.fixture(scope="module")
def skeleton():
    with torch.device("meta"):
        return Transformer(odd_config(), None, torch.float32, TrainingKernels())


def first_match(table, name):
    return next(value for pattern, value in table.items() if re.search(pattern, name))


@pytest.mark.parametrize(("optimizer", "tables"), [("recipe", "sinkhorn"), ("whole_muon", "adamw")])
def test_every_parameter_has_the_recipes_rule(skeleton, optimizer, tables):
    groups, by_head = Grouping(optimizer=optimizer, tables=tables).of(skeleton), optimizer == "recipe"
    for name, parameter in skeleton.named_parameters():
        shape = tuple(parameter.shape[-2:])
        rules = {
            r"engram\.embed": Sinkhorn(shape, 5.0) if tables == "sinkhorn" else AdamW(0.0, 5.0),
            r"(^|\.)(embed|head)\.weight": Sinkhorn(shape),
            r"norm\d?\.weight|[qk]_weight": AdamW(0.1),
            r"_base|_scale|_sink|\.bias|^image_": AdamW(0.0),
            r"indexer\.wq_b": Muon((32 if by_head else 160, 64), 0.1),
            r"attn\.wq_b": Muon((128 if by_head else 384, 64), 0.1),
            r"wo_a": Muon((32, 128), 0.1),
            r"wqkv": Muon((96, 32), 0.1, qkv_heads=2 if by_head else 1),
            r"": Muon(shape, 0.1),
        }
        assert groups[name].rule == first_match(rules, name), name


def test_adamw_for_everything_keeps_each_groups_decay_and_rate(skeleton):
    recipe = Grouping().of(skeleton)
    for name, group in Grouping(optimizer="adamw").of(skeleton).items():
        assert group.rule == AdamW(getattr(recipe[name].rule, "decay", 0.0), getattr(recipe[name].rule, "speed", 1.0))


def test_every_parameter_has_its_part_and_the_checkpoints_format(skeleton):
    parts = {
        r"^mtp\.": "drafter",
        r"\.indexer\.": "indexers",
        r"^(aligner\.|image_|vision\.norm\.)": "aligner",
        r"^vision\.": "vision",
        r"": "backbone",
    }
    dtypes = {None: "F32", Storage.BF16: "BF16", Storage.FP4: "I8", Storage.FP8: "F8_E4M3", Storage.FP8_ROW: "F8_E4M3"}
    specs = tensor_specs(skeleton.config)
    for name, group in Grouping().of(skeleton).items():
        assert group.part == first_match(parts, name), name
        assert dtypes[group.storage] == specs[name.replace(".experts.", ".experts.0.")].dtype, name


def test_an_unknown_optimizer_is_refused():
    with pytest.raises(TrainingError, match="recipe, whole_muon, adamw, not 'sgd'"):
        Grouping(optimizer="sgd")
