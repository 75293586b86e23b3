"""Each p-value is valid at the boundary: where the true drop is just the limit, P(p ≤ level) ≤ level.

A unit's drop takes three values, so every outcome can be listed, and those chances are exact.
"""

import numpy as np
import pytest
from scipy import stats

from haltwise.analysis.risk import BETS, betting_p_value, p_value

LIMIT, UNITS = 0.05, 150
LEVELS = (0.001, 0.01, 0.05, 0.1, 0.2, 0.5)


def outcomes(values, chances):
    """Each sample's drops [UNITS] and its chance. The third value is 0."""
    assert np.dot(values, chances) == pytest.approx(LIMIT)
    counts = np.array([(a, b, UNITS - a - b) for a in range(UNITS + 1) for b in range(UNITS + 1 - a)])
    weights = stats.multinomial.pmf(counts, UNITS, [*chances, 1 - sum(chances)])
    likely = weights > 1e-12
    return [np.repeat([*values, 0], each) for each in counts[likely]], weights[likely]


def assert_valid(test, values, chances):
    """Returns the chance of a false certificate at the usual level."""
    samples, weights = outcomes(values, chances)
    p_values = np.array([test(drops) for drops in samples])
    for level in LEVELS:
        assert weights[p_values <= level].sum() <= level
    return weights[p_values <= 0.05].sum()


def test_the_count_of_harmful_rows():
    def test(drops):
        return p_value(drops.mean(), UNITS, LIMIT, grouped=False)

    assert assert_valid(test, (1, 0), (LIMIT, 0)) > 0.01  # and it is not needlessly strict


@pytest.mark.parametrize(
    ("values", "chances"), [((1, 0), (0.05, 0)), ((1, 0.1), (0.03, 0.2)), ((0.5, 0.05), (0.06, 0.4))]
)
def test_the_mean_harm_of_groups(values, chances):
    assert_valid(lambda drops: p_value(drops.mean(), UNITS, LIMIT, grouped=True), values, chances)


NET_DROPS = [
    ((1, -1), (0.05, 0)),
    ((1, -1), (0.15, 0.1)),
    ((1, -0.1), (0.08, 0.3)),
    ((0.25, -1), (0.4, 0.05)),
]


@pytest.mark.parametrize(("values", "chances"), NET_DROPS)
@pytest.mark.parametrize("bets", [BETS[[5]], BETS[[-1]], BETS], ids=["small", "largest", "an audit's"])
def test_the_bet_on_the_net_drop(values, chances, bets):
    assert_valid(lambda drops: betting_p_value(drops, LIMIT, bets), values, chances)


@pytest.mark.parametrize(("values", "chances"), NET_DROPS)
def test_an_audits_bet_that_the_policy_is_broken(values, chances):
    assert_valid(lambda drops: betting_p_value(-drops, -LIMIT, BETS / (1 + LIMIT)), values, chances)


@pytest.mark.parametrize("grouped", [False, True])
def test_an_audits_count_that_the_policy_is_broken(grouped):
    assert_valid(
        lambda drops: p_value(1 - drops.mean(), UNITS, 1 - LIMIT, grouped=grouped), (1, 0), (LIMIT, 0)
    )


def test_a_p_value_that_is_too_small_would_be_caught():
    with pytest.raises(AssertionError):
        assert_valid(lambda drops: p_value(drops.mean(), UNITS, LIMIT, grouped=False) / 3, (1, 0), (LIMIT, 0))
