"""Training through a LoopedModel's methods, and sampled depth, against a plain loop."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import toy

from haltwise.core import losses
from haltwise.inference.engine import unroll
from haltwise.training.batching import RowBatch, RowBatches
from haltwise.training.loss_modules import LoopedLossModule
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
    module.gate = losses.Gate("linear", 6, 0)
    gate_logits = torch.stack([module.gate(seen["hidden"]) for seen in unroll(module, INPUTS, ["hidden"])], 1)
    module.observe = lambda state, fields: {"logits": 5 * module.head(state[1]), "hidden": state[1]}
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
        return RowBatches(range(30), np.arange(30), 6, 1, shard, lambda row, rng: (row, rng.random()))

    epochs = np.concatenate([batches()(step).labels for step in range(10)]).reshape(2, 30)
    assert (np.sort(epochs) == np.arange(30)).all() and (epochs[0] != epochs[1]).any()
    whole, halves = batches()(7), [batches(rank, 2)(7) for rank in (0, 1)]
    assert [each.inputs for each in halves] == [whole.inputs[::2], whole.inputs[1::2]]
    assert torch.equal(halves[1].draws, whole.draws[1::2]) and halves[1].weight == whole.weight == 1 / 6
