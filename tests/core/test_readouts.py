from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial, special, stats

from haltwise import InputError, Policy, Trajectories
from haltwise.core.readouts import READOUTS


def arrays(seed, rows=20, loops=5, choices=4):
    rng = np.random.default_rng(seed)
    return {
        "logits": 2 * rng.normal(size=(rows, loops, choices)).cumsum(1),
        "hidden": rng.normal(size=(rows, loops, 3)),
        "gate_logits": 2 * rng.normal(size=(rows, loops)),
        "labels": rng.integers(choices, size=rows),
    }


def by_definition(name, z, r, g, t):
    """One row's signal at loop t + 1, in float64 and with SciPy."""
    p, e, norm = special.softmax(z, 1), special.expit(g), np.linalg.norm
    answers = z[: t + 1].argmax(1)[::-1]
    first_loop, value = {
        "entropy": (1, lambda: stats.entropy(p[t])),
        "top1": (1, lambda: max(p[t])),
        "margin": (1, lambda: sorted(z[t])[-1] - sorted(z[t])[-2]),
        "kl": (2, lambda: stats.entropy(p[t], p[t - 1])),
        "logit_change": (2, lambda: norm(z[t] - z[t - 1])),
        "hidden_l2": (2, lambda: norm(r[t] - r[t - 1])),
        "hidden_rms": (2, lambda: np.mean((r[t] - r[t - 1]) ** 2) ** 0.5),
        "hidden_cosine": (2, lambda: spatial.distance.cosine(r[t], r[t - 1])),
        "patience": (2, lambda: len(list(takewhile(lambda answer: answer == answers[0], answers))) - 1),
        "acceleration": (3, lambda: norm(r[t] - 2 * r[t - 1] + r[t - 2])),
        "gate": (1, lambda: 1 if t == len(e) - 1 else sum(e[s] * np.prod(1 - e[:s]) for s in range(t + 1))),
        "act": (1, lambda: sum(e[: t + 1])),
        "residual": (2, lambda: norm(r[t] - r[t - 1]) / norm(r[t])),
        "halt": (1, lambda: e[t]),
    }[name]
    return value() if t + 1 >= first_loop else np.nan


@pytest.mark.parametrize("name", READOUTS)
def test_each_signal_equals_its_definition(name):
    given = arrays(0)
    rows = zip(given["logits"], given["hidden"], given["gate_logits"], strict=True)
    expected = [[by_definition(name, *row, loop) for loop in range(5)] for row in rows]
    record = Trajectories.from_arrays(**given)
    np.testing.assert_allclose(record.signal(name), expected, rtol=1e-4, atol=1e-5)
    above = name in ("top1", "margin", "patience", "gate", "halt", "act")
    assert record.stops(name) == ("above" if above else "below")


def test_loss_and_correctness():
    given = arrays(0)
    record, rows = Trajectories.from_arrays(**given), np.arange(20)
    expected = -special.log_softmax(given["logits"], -1)[rows, :, given["labels"]]
    np.testing.assert_allclose(record.loss, expected, rtol=1e-4, atol=1e-6)
    assert np.array_equal(record.correct, given["logits"].argmax(-1) == given["labels"][:, None])


def test_depths_by_hand():
    margins = np.array([[3, 0, 0, 0], [1, 2, 5, 0], [0, 1, 1, 1]])
    record = Trajectories.from_arrays(np.stack([margins, 0 * margins], -1))
    assert Policy("margin", 2).depths(record).tolist() == [1, 2, 4]
    assert Policy("margin", 2, max_depth=3).depths(record).tolist() == [1, 2, 3]
    assert Policy("margin", 4, max_depth=2).depths(record).tolist() == [2, 2, 2]
    assert Policy("logit_change", np.inf).depths(record).tolist() == [2, 2, 2]
    assert Policy.fixed(3).depths(record).tolist() == [3, 3, 3]


@given(st.integers(0, 99), st.sampled_from(list(READOUTS)), st.floats(0, 4), st.floats(0, 4))
def test_a_stricter_threshold_never_exits_earlier(seed, name, one, other):
    record = Trajectories.from_arrays(**arrays(seed))
    loose, strict = sorted((one, other), reverse=record.stops(name) == "below")
    depths = Policy(name, loose).depths(record)
    assert (Policy(name, strict).depths(record) >= depths).all()
    assert depths.min() >= READOUTS[name].first_loop


@given(st.integers(0, 99), st.integers(0, 4))
def test_a_choice_that_a_row_lacks_adds_nothing(seed, place):
    logits = arrays(seed)["logits"]
    plain, padded = map(Trajectories.from_arrays, (logits, np.insert(logits, place, -np.inf, -1)))
    for name in plain.readouts:
        np.testing.assert_allclose(padded.signal(name), plain.signal(name), rtol=1e-5, atol=1e-6)


def test_a_binary_head_is_explained():
    for logits in (np.ones((3, 2)), np.ones((3, 2, 1)), np.tile([0, -np.inf], (3, 2, 1))):
        with pytest.raises(InputError, match=r"\[0, z\]"):
            Trajectories.from_arrays(logits)


def test_the_lowest_index_wins_a_tie():
    assert Trajectories.from_arrays([[[0, 2, 2], [1, 1, 1]]]).predictions.tolist() == [[1, 0]]


def test_saturated_values_give_finite_signals_and_a_gate_threshold_of_one_runs_every_loop():
    given = arrays(0)
    record = Trajectories.from_arrays(
        1e4 * given["logits"], hidden=0 * given["hidden"], gate_logits=np.full((20, 5), 1e4)
    )
    assert all(np.isfinite(record.signal(name)[:, 2:]).all() for name in READOUTS)
    assert (Policy("gate", 1).depths(record) == 5).all()


@pytest.mark.parametrize(("loops", "count"), [(1, 0), (2, 6), (3, 13), (4, 14)])
def test_readouts_that_cannot_fire_before_the_last_loop_are_left_out(loops, count):
    assert len(Trajectories.from_arrays(**arrays(0, loops=loops)).readouts) == count


def test_a_row_of_many_positions_takes_its_worst_and_is_right_when_all_are():
    given = arrays(0, rows=60, choices=2)
    mask = np.random.default_rng(0).random((20, 3)) < [1, 0.5, 0.5]
    each = Trajectories.from_arrays(**given)
    many = {name: given[name].reshape(20, 3, *given[name].shape[1:]).copy() for name in given}
    for name, values in many.items():
        values[~mask] = -100 if name == "labels" else np.nan
    record = Trajectories.from_arrays(
        **{name: values if name == "labels" else values.swapaxes(1, 2) for name, values in many.items()},
        mask=mask,
    )

    def over_positions(values, reduce):
        return [reduce(row[counted], 0) for row, counted in zip(values.reshape(20, 3, 5), mask, strict=True)]

    for name in READOUTS:
        worst = np.max if record.stops(name) == "below" else np.min
        np.testing.assert_allclose(record.signal(name), over_positions(each.signal(name), worst), atol=1e-6)
    assert np.array_equal(record.correct, over_positions(each.correct, np.all))
    assert np.array_equal(record.agrees, over_positions(each.agrees, np.all))
    np.testing.assert_allclose(record.loss, over_positions(each.loss, np.mean), rtol=1e-5)
