"""The public losses, against values that were worked out by hand."""

import math

import numpy as np
import pytest
import torch
from helpers import toy
from hypothesis import given
from hypothesis import strategies as st

import haltwise as hw
from haltwise import losses
from haltwise.inference.engine import unroll

LOSSES, PRIOR = torch.tensor([[3.0, 2.0, 1.0]]), torch.tensor([0.5, 0.25, 0.25])


def gates(*probabilities):
    return torch.tensor([probabilities]).logit()


def test_cross_entropy_is_the_mean_over_the_positions_that_count():
    logits = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1], [0.8, 0.2]]).log()[None, None]
    labels, mask = torch.tensor([[0, 1, -100, 1]]), torch.tensor([[1, 1, 1, 0]])
    assert losses.cross_entropy(logits, labels, mask).item() == pytest.approx(-math.log(0.5 * 0.75) / 2)
    assert losses.cross_entropy(logits[:, :, 3], labels[:, 3]).item() == pytest.approx(math.log(5))
    assert losses.is_correct(logits, labels, mask).item() and not losses.is_correct(logits, labels).item()
    with pytest.raises(hw.InputError, match=r"\[N, T, C\]"):
        losses.cross_entropy(logits, labels[:, 0])


def test_minus_one_is_no_label_and_fractions_are_refused():
    logits = torch.tensor([[0.5, 0.5], [0.25, 0.75]]).log()[None, None]
    assert losses.cross_entropy(logits, torch.tensor([[-1, 1]])).item() == pytest.approx(-math.log(0.75))
    assert losses.is_correct(logits, torch.tensor([[-1, 1]])).item()
    with pytest.raises(hw.InputError, match="integer dtype"):
        losses.cross_entropy(logits, torch.tensor([[0.5, 1]]))


def test_a_gate_of_an_unknown_kind_or_a_wrong_shape_is_refused():
    with pytest.raises(hw.InputError, match="did you mean 'linear'"):
        losses.Gate("Linear", 8)
    each, wrong, prior = torch.ones(3, 3), torch.ones(3, 3, 1), losses.prior("uniform", 3)
    for loss in (
        lambda: losses.ponder_loss(each, wrong, prior, 0.1),
        lambda: losses.halt_loss(each, wrong, each.bool(), prior),
        lambda: losses.marginal_utility_loss(each, wrong),
        lambda: losses.act_loss(torch.ones(3, 3, 2), wrong, torch.ones(3).long(), 0.1),
    ):
        with pytest.raises(hw.InputError, match=r"shape \[3, 3\], not \[3, 3, 1\]"):
            loss()


def test_the_priors_and_the_losses_that_weigh_loops():
    assert losses.prior(0.5, 3).tolist() == losses.prior(np.array([2, 1, 1]), 3).tolist() == PRIOR.tolist()
    assert losses.fixed_prior_loss(LOSSES, PRIOR).item() == 2.25
    # q is 0.2, 0.4 and 0.4.
    divergence = 0.2 * math.log(0.2 / 0.5) + 0.8 * math.log(0.4 / 0.25)
    assert losses.ponder_loss(LOSSES, gates(0.2, 0.5, 0.9), PRIOR, 0.1).item() == pytest.approx(
        1.8 + 0.1 * divergence
    )
    found = losses.halt_loss(LOSSES, gates(0.2, 0.5, 0.9), torch.tensor([[False, True, True]]), PRIOR)
    assert found.item() == pytest.approx(2.25 - math.log(0.8 * 0.5 * 0.9) / 6)
    for shape in ("geometric", [1, 2], 1.5, [1, -1, 1], [0, 0, 0]):
        with pytest.raises(hw.InputError):
            losses.prior(shape, 3)


def test_act_by_hand():
    gate_logits = gates(0.3, 0.8, 0.5).requires_grad_()
    logits = torch.tensor([[[1.0, 0, -math.inf], [0, 2, -math.inf], [9, 0, -math.inf]]])
    weights, cost = losses.act_weights(gate_logits)
    assert (*weights[0].tolist(), cost.item()) == pytest.approx((0.3, 0.7, 0, 2.7))
    loss = losses.act_loss(logits, gate_logits, torch.tensor([1]), 0.1)
    assert loss.item() == pytest.approx(math.log1p(math.exp(0.3 - 1.4)) + 0.27)
    slope = 3 / (1 + math.exp(1.1)) - 0.1  # in the first probability; N is constant
    assert torch.autograd.grad(loss, gate_logits)[0][0].tolist() == pytest.approx([slope * 0.3 * 0.7, 0, 0])
    assert losses.act_weights(gates(0.1, 0.1, 0.1))[0][0].tolist() == pytest.approx([0.1, 0.1, 0.8])


@given(st.lists(st.floats(-8, 8), min_size=1, max_size=8))
def test_acts_weights_sum_to_one_and_ignore_the_loops_after_the_halt(values):
    weights, cost = losses.act_weights(gate_logits := torch.tensor(values))
    halted_at = int(weights.nonzero().max()) + 1
    assert weights.sum().item() == pytest.approx(1) and weights.min() >= 0
    assert cost.item() == pytest.approx(halted_at + weights[halted_at - 1].item())
    gate_logits[halted_at:] += 5
    assert torch.equal(losses.act_weights(gate_logits)[0], weights)


def test_a_wrapped_model_answers_with_acts_mix_live_as_in_its_record():
    module, inputs = toy.Toy(), toy.inputs(40)
    with torch.no_grad():
        loops = list(unroll(module, inputs))
    logits, gate_logits = (
        torch.stack([seen[name] for seen in loops], 1) for name in ("logits", "gate_logits")
    )
    hw.check_adapter(wrapped := losses.ACT(module), inputs[:8])
    record = (model := hw.Model(wrapped)).record(inputs)
    for depth in range(1, 6):
        weights, cost = losses.act_weights(gate_logits[:, :depth])
        mixed = (weights[..., None] * logits[:, :depth]).sum(1)
        np.testing.assert_allclose(record.logits[:, depth - 1], mixed, atol=1e-5)
    live = model.predict(inputs, policy=hw.Policy("act", 0.99), batch_size=7)
    assert live.depths.tolist() == (cost.ceil() - 1).int().tolist() and len(set(live.depths)) > 1
    assert live.answers.tolist() == mixed.argmax(1).tolist()


@hw.readout(stops="above")
def total_confidence(logits, *, state=None):
    total = logits.softmax(-1).amax(-1) + (0 if state is None else state)
    return total, total


def test_a_signal_keeps_a_running_state_through_exits_and_merges():
    class Merging(toy.Toy):
        def merge(self, states):
            return tuple(map(torch.cat, zip(*states, strict=True)))

    model, inputs, policy = hw.Model(Merging()), toy.inputs(60), hw.Policy(total_confidence, 2.4)
    record = model.record(inputs, readouts=[total_confidence])
    np.testing.assert_allclose(record.signal(total_confidence), record.signal("top1").cumsum(1), rtol=1e-5)
    depths = model.predict(inputs, policy=policy, batch_size=8).depths
    assert depths.tolist() == policy.depths(record).tolist() and len(set(depths)) > 1
