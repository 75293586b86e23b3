"""The cited methods' objectives, against values worked out by hand."""

import math
from itertools import product

import pytest
import torch

from haltwise import InputError
from haltwise.training.objectives import OBJECTIVES, Outputs


def outputs(right, losses):
    """One target for each row of `right`, under a gate that halts with chance a half."""
    right = torch.tensor(right, dtype=torch.bool)
    logits = torch.stack([right.float(), 1 - right.float()], -1)
    zeros = torch.zeros(right.shape)
    return Outputs(torch.tensor(losses), logits, zeros.long(), zeros, torch.full((3,), 1 / 3), right)


def test_the_oracle_takes_the_first_right_depth_or_else_the_first():
    given = outputs([[0, 1, 1], [0, 0, 0], [0, 0, 1]], [[3.0, 2, 1]] * 3)
    objective = OBJECTIVES["oracle"](alpha=2)
    assert objective.oracle(given).tolist() == [1, 0, 2]
    # The exits have the chances 1/2, 1/4 and 1/4.
    assert objective.loss(given)[0].tolist() == pytest.approx([2 + 2 * math.log(n) for n in (4, 2, 4)])


@pytest.mark.parametrize(("penalty", "depth"), [(0.01, 2), (0.1, 1), (2, 0)])
def test_the_likelihood_oracle_weighs_loss_against_depth(penalty, depth):
    objective = OBJECTIVES["oracle"](score="likelihood", penalty=penalty)
    assert objective.oracle(outputs([[0, 0, 0]], [[2, 0.5, 0.45]])).tolist() == [depth]


def test_layerskips_weights():
    # 0, 0.2 × 1, 0.2 × 3, and for the last 3 + 0.2 × 3.
    expected = [0, 0.2 / 4.4, 0.6 / 4.4, 3.6 / 4.4]
    assert OBJECTIVES["layerskip"](dropout=0).prior_over(4).tolist() == pytest.approx(expected)


def test_layerskips_prior_is_the_mean_over_every_way_to_drop_loops():
    weights = OBJECTIVES["layerskip"](dropout=0).prior_over(4)
    chances, expected = [0.3 * (2 ** (layer / 3) - 1) for layer in range(4)], torch.zeros(4)
    for kept in product([0, 1], repeat=4):
        chance = math.prod(1 - p if keep else p for p, keep in zip(chances, kept, strict=True))
        for exit_, weight in enumerate(weights):
            expected[sum(kept[: exit_ + 1]) - 1] += chance * weight
    torch.testing.assert_close(OBJECTIVES["layerskip"](dropout=0.3).prior_over(4), expected)


def test_the_fixed_depth_control_runs_no_later_loop():
    assert OBJECTIVES["depth"](depth=2).reach(4) == [1, 1, 0, 0]


@pytest.mark.parametrize("kind", ["oracle", "layerskip", "depth", "last"])
def test_an_objective_that_freezes_nothing_refuses_per_position(kind):
    with pytest.raises(InputError, match="leave per_position out"):
        OBJECTIVES[kind].parse({"per_position": True})
