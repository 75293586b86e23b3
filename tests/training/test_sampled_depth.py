"""Training through a LoopedModel's methods, and sampled depth, against a plain loop."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import toy

from haltwise.core import losses
from haltwise.inference.engine import unroll
from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.models.registry import SequenceNetwork, Transformer
from haltwise.tasks.mano import Mano
from haltwise.training.batching import PackedBatches, RowBatch, RowBatches, window_batch
from haltwise.training.loss_modules import LoopedLossModule, LossModule
from haltwise.training.objectives import Distillation, FixedPrior, LastLoop, LearnedGate
from haltwise.utils.distributed import Distributed

INPUTS, LABELS = toy.inputs(8), torch.arange(8) % 4


def gradient(module, loss):
    return torch.cat(
        [each.flatten() for each in torch.autograd.grad(loss, [module.block.weight, module.head.weight])]
    )


def ours(module, objective, draws=0.5, teacher=None):
    batch = RowBatch(INPUTS, LABELS, torch.full((8,), draws), 1 / 8, 0)
    return LoopedLossModule(module, objective, teacher)(batch)[0]


def by_loop(module, targets=LABELS, **options):
    """[N, T]."""
    loops = unroll(module, INPUTS)
    return torch.stack(
        [F.cross_entropy(seen["logits"], targets, reduction="none", **options) for seen in loops], 1
    )


def test_each_objective_equals_its_formula():
    module, teacher = toy.Toy(), torch.rand(8, 4).softmax(-1)
    gate_logits = torch.stack([seen["gate_logits"] for seen in unroll(module, INPUTS)], 1)
    heavy, uniform = torch.tensor([0.1, 0.1, 0.1, 0.1, 0.6]), torch.full((5,), 0.2)
    for objective, wanted in [
        (LastLoop(), by_loop(module)[:, -1]),
        (FixedPrior(last=0.5, smoothing=0.2), by_loop(module, label_smoothing=0.2) @ heavy),
        (Distillation(), by_loop(module, teacher) @ uniform),
        (LearnedGate(beta=0.3), losses.ponder_loss(by_loop(module), gate_logits, uniform, 0.3)),
    ]:
        found = ours(module, objective, teacher=lambda _: teacher)
        torch.testing.assert_close(gradient(module, found), gradient(module, wanted.mean()))


@pytest.mark.parametrize("exponent", [0.7, 1.0])
def test_sampled_depth_has_the_full_gradient_on_average(exponent):
    module, sampled = toy.Toy(), FixedPrior(prior=0.3, sampling=exponent)
    reach = (0.7 ** np.arange(5)) ** exponent
    np.testing.assert_allclose(losses.reach(sampled.prior_over(5), exponent), reach, rtol=1e-5)
    # A draw between two neighbouring values of the reach stops a row at one depth, so this is the exact mean.
    edges = np.append(reach, 0)
    mean = sum((high - low) * ours(module, sampled, (high + low) / 2) for high, low in pairwise(edges))
    torch.testing.assert_close(gradient(module, mean), gradient(module, ours(module, FixedPrior(prior=0.3))))


def test_rows_that_are_not_sampled_are_not_run():
    module, rows = toy.Toy(), []
    module.block.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    batches = RowBatches(list(toy.inputs(100)), np.zeros(100, int), 20, 0, Distributed("cpu"))
    batch = batches(3)
    LoopedLossModule(module, FixedPrior(sampling=1))(batch._replace(inputs=torch.stack(batch.inputs)))
    assert rows == [20, 16, 12, 8, 4]


def test_an_epoch_has_every_row_once_and_shards_make_up_the_batch():
    def batches(rank=0, world_size=1):
        shard = Distributed("cpu", rank, world_size)
        return RowBatches(list(range(30)), np.arange(30), 6, 1, shard, lambda row, rng: (row, rng.random()))

    epochs = np.concatenate([batches()(step).labels for step in range(10)]).reshape(2, 30)
    assert (np.sort(epochs) == np.arange(30)).all() and (epochs[0] != epochs[1]).any()
    whole, halves = batches()(7), [batches(rank, 2)(7) for rank in (0, 1)]
    assert [each.inputs for each in halves] == [whole.inputs[::2], whole.inputs[1::2]]
    assert torch.equal(halves[1].draws, whole.draws[1::2]) and halves[1].weight == whole.weight == 1 / 6


def packed_networks():
    torch.manual_seed(0)
    sizes = {"loops": 4, "layers": 1, "heads": 2, "width": 8, "positions": "rope", "inject": True}
    config = OuroConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    return [
        Transformer(**sizes).build(vocabulary=9, classes=9, gate=None),
        TrainableOuro(Ouro(config).initialise(), gated=False),
        SequenceNetwork(torch.nn.Linear(8, 8), Transformer(**sizes), vocabulary=9, classes=9, gate=None),
    ]


@pytest.mark.parametrize("network", packed_networks(), ids=lambda each: type(each).__name__)
def test_packed_rows_have_the_full_gradient_on_average(network):
    """Over all the rotations of a batch, each row takes each place once."""
    windows, weights = np.random.default_rng(0).integers(9, size=(7, 6)), list(network.layers.parameters())
    sampled = LossModule(network, FixedPrior(prior=0.4, sampling=1), 4)
    mean = sum(sampled(window_batch(np.roll(windows, shift, 0)))[0] for shift in range(7)) / 7
    full = LossModule(network, FixedPrior(prior=0.4), 4)(window_batch(windows))[0]
    assert sampled(window_batch(windows))[0] != full
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (mean, full)))


def test_shuffling_moves_whole_rows_and_keeps_the_loss():
    stream = Mano(modulus=5, difficulty=(1, 4), harder=(5, 6)).stream(40, 0)
    plain, shuffled = (
        PackedBatches(stream, gpu=False, static_shapes=False, shuffle=each)(3) for each in (False, True)
    )
    assert sorted(plain.tokens.tolist()) == sorted(shuffled.tokens.tolist()) != shuffled.tokens.tolist()
    assert not torch.equal(plain.tokens, shuffled.tokens)
    module = LossModule(
        Transformer(layers=1, width=8).build(vocabulary=16, classes=5, gate=None), FixedPrior(), 6
    )
    torch.testing.assert_close(module(plain), module(shuffled))
