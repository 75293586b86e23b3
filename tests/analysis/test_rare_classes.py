"""A bound on the mean lets a rare class bear all of the loss, unless the choice of policy sees to it."""

import numpy as np
import pytest

import haltwise as hw

NAMES = ["ok", "fraud"]


def rare(seed, rows, share=0.02):
    """A quarter of the rare class looks like the other until the third loop, though a little less surely."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(rows) < share).astype(int)
    is_subtle = labels.astype(bool) & (rng.random(rows) < 0.25)
    lead = (2 * labels - 1)[:, None] * (6 + rng.normal(size=(rows, 4)))
    lead[is_subtle, :2] = -2 + 0.5 * rng.normal(size=(is_subtle.sum(), 2))
    return hw.Trajectories.from_arrays(np.stack([0 * lead, lead], -1), labels=labels, class_names=NAMES)


def recall(policy, record):
    right = record.correct[np.arange(len(record)), policy.depths(record) - 1]
    return right[record.labels == 1].mean()


@pytest.mark.parametrize("seed", range(10))
def test_a_rare_class_keeps_its_recall_by_default(seed):
    val, new = rare(seed, 4000), rare(100, 50_000)
    assert recall(hw.calibrate(val, certify=False), new) < 0.85
    assert recall(hw.calibrate(val), new) > 0.9


def test_sparing_it_costs_little_depth_and_a_limit_of_ones_own_replaces_the_guard():
    val = rare(0, 20_000)
    assert hw.calibrate(val).calibration["depth"] < 1.2
    loose = hw.calibrate(val, max_class_drop=0.5)
    assert loose == hw.Policy.fixed(1)
    assert "loses most is fraud" in loose.calibration["statement"]


@pytest.mark.parametrize("seed", range(5))
def test_many_small_classes_that_share_the_loss_cost_no_depth(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(77, size=3000)
    answers = np.stack([(labels + (rng.random(3000) < 0.003)) % 77, labels], 1)
    record = hw.Trajectories.from_arrays(3 * np.eye(77)[answers], labels=labels)
    assert hw.calibrate(record, readouts=[]) == hw.Policy.fixed(1)


def test_a_class_that_only_the_certifying_rows_show_is_spared_and_named():
    found = [hw.calibrate(rare(seed, 1000), readouts=[]).calibration for seed in range(20)]
    assert {each["depth"] for each in found} <= {3, 4}
    assert any("falls hardest on the class fraud" in each["statement"] for each in found)
