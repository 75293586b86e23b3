"""Timing, under a fake clock that only the model's own calls advance."""

import pytest
import torch

import haltwise as hw

PLANNED = torch.tensor([1, 1, 2, 4])  # the loop at which each row turns certain
CERTAIN = hw.Policy("margin", 1.0)


class Metered:
    """For each row, `start` takes 2 seconds, a loop 1, and a look at the logits 0.5."""

    loops = 4

    def __init__(self):
        self.now, self.starts, self.delays = 0.0, 0, {}

    def start(self, inputs):
        self.starts += 1
        self.now += 2 * len(inputs) + self.delays.get(self.starts, 0)
        return inputs

    def step(self, left, loop):
        self.now += len(left)
        return left - 1

    def observe(self, left, fields):
        self.now += 0.5 * len(left)
        return {"logits": torch.stack([5.0 * (left <= 0), torch.zeros(len(left))], 1)}

    def select(self, left, rows):
        return left[rows]


@pytest.fixture
def metered(monkeypatch):
    module = Metered()
    monkeypatch.setattr("time.perf_counter", lambda: module.now)
    return module


def test_every_figure_of_a_timing(metered):
    timing = hw.Model(metered).bench(PLANNED, policy=CERTAIN, repeats=3).to_json()
    # Full depth: 8 to start, 16 in loops and 2 for the last logits. The policy: 8, then 8 loops and 8 looks.
    assert timing.pop("speedup_range") == pytest.approx((26 / 20, 26 / 20))
    assert timing.pop("hardware")
    assert timing == pytest.approx(
        {"full_seconds": 26, "policy_seconds": 20, "speedup": 26 / 20, "loop_seconds": 4, "fixed_seconds": 10}
        | {"ceiling": 26 / 18, "realised_saving": 6 / 8, "mean_depth": 2, "token_weighted_depth": 2}
        | {"loops": 4, "rows": 4, "repeats": 3}
    )


def test_long_rows_weigh_more_in_the_ceiling(metered, monkeypatch):
    monkeypatch.setattr(Metered, "lengths", lambda self, inputs: [1, 1, 1, 5], raising=False)
    timing = hw.Model(metered).bench(PLANNED, policy=CERTAIN, batch_size=4)
    assert (timing.mean_depth, timing.token_weighted_depth) == (2, 3)
    assert timing.ceiling == pytest.approx(26 / (10 + 3 * 4))


def test_warm_ups_do_not_count_and_one_slow_repeat_only_widens_the_range(metered):
    metered.delays = {1: 100, 2: 100, 5: 32}  # both warm-ups, and the policy's first repeat
    timing = hw.Model(metered).bench(PLANNED, policy=CERTAIN, repeats=3)
    assert (timing.full_seconds, timing.policy_seconds) == (26, 20)
    assert timing.speedup_range == pytest.approx((26 / 52, 26 / 20))


def test_a_faster_baseline_shows_that_the_exit_loses_time(metered):
    given = []

    def plain(inputs):
        given.append(inputs)
        metered.now += 16

    timing = hw.Model(metered).bench(PLANNED, policy=CERTAIN, repeats=3, baseline=plain)
    assert len(given) == 1 + 3 and all(each is PLANNED for each in given)
    assert (timing.speedup, timing.baseline.seconds, timing.baseline.speedup) == (1.3, 16, 0.8)
    assert timing.baseline.realised_saving == pytest.approx((1 - 20 / 16) / (1 - 18 / 26))
    assert "0.80×" in str(timing)
    with pytest.raises(hw.InputError, match="must be a function of the inputs"):
        hw.Model(metered).bench(PLANNED, policy=CERTAIN, baseline="plain")


def test_where_nothing_can_be_saved_there_is_no_realised_saving(metered):
    timing = hw.Model(metered).bench(PLANNED, policy=hw.Policy("margin", 9.0))
    assert (timing.ceiling, timing.realised_saving, timing.policy_seconds) == (1, None, 32)
