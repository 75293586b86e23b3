from math import exp, log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haltwise.core.losses as halting

# Gate logits for e = 1/2, 1/4 and anything, so that q = 1/2, 1/8, 3/8.
LOGITS = torch.tensor([0.0, -log(3), 7.0])
LOSSES = torch.tensor([2.0, 1.0, 0.99])


def test_priors():
    assert halting.prior("uniform", 4).tolist() == [0.25] * 4
    assert halting.prior(0.3, 4).tolist() == pytest.approx([0.3, 0.21, 0.147, 0.343])
    assert halting.prior([1, 3], 2).tolist() == [0.25, 0.75]
    assert halting.prior(0.3, 1).tolist() == [1]


def test_the_last_loop_takes_the_rest():
    assert halting.exit_log_probabilities(LOGITS).exp().tolist() == pytest.approx([1 / 2, 1 / 8, 3 / 8])


def test_fixed_prior_loss():
    assert halting.fixed_prior_loss(LOSSES, halting.prior(0.5, 3)).item() == pytest.approx(1 + 0.25 + 0.2475)


def test_the_ponder_loss_has_the_divergence_of_q_from_the_prior():
    divergence = log(3 / 2) / 2 + log(3 / 8) / 8 + 3 * log(9 / 8) / 8
    found = halting.ponder_loss(LOSSES, LOGITS, halting.prior("uniform", 3), beta=2)
    assert found.item() == pytest.approx(1 + 1 / 8 + 0.99 * 3 / 8 + 2 * divergence)


def test_marginal_utility_loss():
    go_on = 1 / (1 + exp(-50 * (0.01 - 0.005)))
    expected = (log(2) - go_on * log(3 / 4) - (1 - go_on) * log(1 / 4)) / 2
    assert halting.marginal_utility_loss(LOSSES, LOGITS).item() == pytest.approx(expected, rel=1e-4)


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=12))
def test_q_sums_to_one_and_gradients_stay_finite(values):
    logits = torch.tensor(values, requires_grad=True)
    assert halting.exit_log_probabilities(logits).exp().sum().item() == pytest.approx(1, abs=1e-5)
    halting.ponder_loss(torch.ones(len(values)), logits, halting.prior(0.3, len(values)), 0.1).backward()
    assert logits.grad.isfinite().all()
