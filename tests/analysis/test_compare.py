import json
from dataclasses import replace

import numpy as np
import pytest
from helpers.planted import gradual, gradual_arrays, planted_arrays, split
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from haltwise import InputError, Policy, Trajectories
from haltwise.analysis.compare import compare, held_out_losses, lead_over_gate, operating_policy
from haltwise.analysis.frontiers import Sweeper, grid
from haltwise.analysis.statistics import Groups
from haltwise.core.readouts import READOUTS
from haltwise.core.record_format import Provenance
from haltwise.core.trajectories import resolve


@pytest.fixture(scope="module")
def records():
    tokens = np.random.default_rng(0).integers(1, 20, 500)
    return gradual(0, 500, width=4, tokens=tokens), gradual(1, 500, width=4, tokens=tokens)


@pytest.fixture(scope="module")
def comparison(records):
    return compare(*records, targets=(0.8, 0.9, 1.0))


def naive(record, policy):
    depths, rows = policy.depths(record), np.arange(len(record))
    return [
        record.correct[rows, depths - 1].mean(),
        depths.mean(),
        np.average(depths, weights=record.tokens),
        record.loss[rows, depths - 1].mean(dtype=float),
    ]


def policy_at(name, point):
    if point.threshold is None:
        return Policy.fixed(point.max_depth)
    return Policy(name, point.threshold)


def test_every_point_equals_a_pass_with_its_own_policy(records, comparison):
    assert list(comparison.frontiers) == ["fixed", *READOUTS]
    for name, frontier in comparison.frontiers.items():
        for point in frontier.points:
            for record, found in zip(records, (point.validation, point.test), strict=True):
                expected = naive(record, policy_at(name, point))
                assert [found.accuracy, found.depth, found.token_depth, found.loss] == pytest.approx(expected)
        assert frontier.points[-1].test.depth == 6


@given(seed=st.integers(0, 1000), loops=st.integers(2, 5), name=st.sampled_from(["margin", "kl", "patience"]))
def test_sweeps_equal_policies_under_every_cap_despite_ties(seed, loops, name):
    rng = np.random.default_rng(seed)
    record = Trajectories.from_arrays(rng.integers(3, size=(12, loops, 3)), labels=rng.integers(3, size=12))
    sweep = Sweeper(record, accuracy=record.correct).sweep(resolve(record, name))
    for place in range(sweep.depth.size):
        expected = naive(record, sweep.policy(place))[:2]
        assert [sweep.means["accuracy"].flat[place], sweep.depth.flat[place]] == pytest.approx(expected)


def test_grids_come_from_validation_quantiles(records, comparison):
    expected = np.quantile(records[0].signal("kl")[:, 1:-1].astype(float), np.linspace(0.005, 0.995, 51))
    assert [p.threshold for p in comparison.frontiers["kl"].points[-2::-1]] == pytest.approx(
        expected, rel=1e-6
    )
    assert grid(records[0], READOUTS["patience"]).tolist() == [4, 3, 2, 1]
    assert grid(records[0], READOUTS["gate"])[[0, -1]] == pytest.approx([1, 0.01])


def test_choices_never_see_test_data(records, comparison):
    other = compare(records[0], gradual(7, 300, width=4))
    assert other.best_readout == comparison.best_readout
    for name, frontier in comparison.frontiers.items():
        assert other.frontiers[name].operating_point.validation == frontier.operating_point.validation


def test_operating_points_and_their_paired_differences(records, comparison):
    val, test = records
    gate = naive(test, policy_at("gate", comparison.frontiers["gate"].operating_point))
    for name, frontier in comparison.frontiers.items():
        chosen, least = frontier.operating_point, val.correct[:, -1].mean() - 0.01 - 1e-9
        depths = [p.validation.depth for p in frontier.points if p.validation.accuracy >= least]
        assert chosen.validation.accuracy >= least
        assert chosen.validation.depth == min(depths)
        lost = chosen.test.accuracy - test.correct[:, -1].mean()
        assert frontier.against_full_depth.accuracy.value == pytest.approx(lost)
        if name != "gate":
            assert frontier.against_gate.depth.value == pytest.approx(chosen.test.depth - gate[1])
    assert comparison.best_readout in ("entropy", "top1", "margin")


def test_forced_exits_oracles_and_depth_at_by_hand():
    answers = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 1], [1, 1, 1]])
    test = Trajectories.from_arrays(np.eye(2)[answers] * np.log(4), labels=np.zeros(5, int))
    val = Trajectories.from_arrays(np.eye(2)[1 - answers], labels=np.zeros(5, int))
    found = compare(val, test, targets=(0.6, 0.7))
    assert found.forced_exits.accuracy == pytest.approx([0.6, 0.4, 0.6])
    assert found.forced_exits.loss[0] == pytest.approx(-(3 * np.log(0.8) + 2 * np.log(0.2)) / 5)
    assert found.forced_exits.calibration_error == pytest.approx([0.2, 0.4, 0.2])
    assert found.oracles.to_json() == {
        "earliest_correct": {"accuracy": 0.8, "depth": (1 + 2 + 1 + 1 + 3) / 5},
        "settled": {"accuracy": 0.6, "depth": (1 + 2 + 3 + 2 + 1) / 5},
    }
    assert found.frontiers["fixed"].depth_at == (1, None)


def test_a_constant_signal_is_flagged_and_keeps_never_exit():
    arrays = [planted_arrays(seed, 200) for seed in range(2)]
    val, test = (Trajectories.from_arrays(**a | {"gate_logits": np.zeros((200, 6))}) for a in arrays)
    found = compare(val, test)
    assert [name for name, frontier in found.frontiers.items() if frontier.constant] == [
        "gate",
        "halt",
        "act",
    ]
    assert [point.threshold for point in found.frontiers["halt"].points] == [0.5, None]
    assert "Constant" in str(found)


def test_results_are_plain_json_and_readable(comparison):
    content = comparison.to_json()
    assert json.loads(json.dumps(content, allow_nan=False)) == content
    assert "with test labels" in str(comparison)
    assert "uncertified" in str(comparison)


def test_a_notebook_shows_tables_and_a_chart(comparison):
    page = comparison._repr_html_()
    assert "<table>" in page
    assert "<img" in page


def test_token_records_give_perplexity(records, comparison):
    found = compare(*(replace(record, origin=Provenance(unit="token")) for record in records))
    measures = found.frontiers["margin"].points[5].test
    assert measures.perplexity == pytest.approx(np.exp(measures.loss))
    assert comparison.frontiers["margin"].points[5].test.perplexity is None


def test_dear_logits_count_against_the_readouts_that_read_them(records):
    found = compare(*(replace(record, origin=Provenance(logits_cost=5)) for record in records))
    point = found.frontiers["margin"].points[20].test
    assert point.cost == pytest.approx(point.depth + 5 * (point.depth - 1))
    assert found.frontiers["margin"].operating_point.threshold is None
    assert found.best_readout.startswith("hidden")


def test_one_loop_compares_as_fixed_depth_alone():
    val, test = (gradual(seed, 50, logits=gradual_arrays(seed, 50)["logits"][:, :1]) for seed in range(2))
    assert list(compare(val, test).frontiers) == ["fixed"]


def test_records_that_do_not_belong_together_are_refused():
    val, test = split(0, 200)
    arrays = planted_arrays(0, 200)
    backwards = Trajectories.from_arrays(**{name: array[::-1] for name, array in arrays.items()})
    for same in (val, backwards, val.take(slice(50, 120))):
        with pytest.raises(InputError, match="same rows"):
            compare(val, same)
    compare(val.take(slice(100)), val.take(slice(100, 200)))
    with pytest.raises(InputError, match="no labels"):
        compare(val, Trajectories.from_arrays(arrays["logits"]))
    with pytest.raises(InputError, match=r"6 loops.*test\D+3"):
        compare(test, Trajectories.from_arrays(arrays["logits"][:, :3], labels=arrays["labels"]))
    with pytest.raises(InputError, match="the model 'b', not 'a'"):
        compare(replace(val, origin=Provenance(model="a")), replace(test, origin=Provenance(model="b")))
    with pytest.raises(InputError, match="fraction"):
        compare(val, test, targets=(95,))


def test_intervals_agree_with_scipy_resampling_whole_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), rng.integers(1, 30, 150))
    values = (rng.random(len(groups)) < rng.random(150)[groups]) - 0.25
    data = np.bincount(groups, values), np.bincount(groups)
    ratio = lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis)  # noqa: E731
    expected = stats.bootstrap(data, ratio, paired=True, method="percentile", rng=rng).confidence_interval
    found, by_row = Groups(groups).interval(values), Groups(np.arange(len(groups))).interval(values)
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.005)
    assert found.high - found.low > 2 * (by_row.high - by_row.low)


def test_a_few_equal_values_do_not_give_certainty():
    assert Groups(np.arange(30)).interval(np.zeros(30)).high == pytest.approx(0.1)
    assert Groups(np.arange(3000) % 30).interval(np.zeros(3000)).high == pytest.approx(0.1)
    assert Groups(np.zeros(1000, int)).interval(np.zeros(1000)).high > 1


def test_the_lead_over_a_gate_is_the_accuracy_that_the_gate_loses_at_the_same_depth():
    """Confidence stops each row as it is solved. A gate that never fires must stop rows at random."""

    def lead_of(val, test):
        return lead_over_gate(*held_out_losses(val, test, None))

    val, test = split(0, 4000, gate="last")
    lead = lead_of(val, test)
    by_depth = np.interp(lead.budget, [1, 6], test.correct.mean(0)[[0, -1]])
    assert lead.budget == pytest.approx(val.difficulty.mean(), abs=0.05)
    assert lead.low < lead.value == pytest.approx(0.99 - by_depth, abs=0.015) and lead.value > 0.3
    val, test = split(0, 4000, gate="first")
    assert lead_of(val, test).value == pytest.approx(0.99 - test.correct[:, 0].mean(), abs=0.015)
    assert abs(lead_of(*split(0, 4000, gate="good")).value) < 0.015
    assert lead_of(*split(0, 400, gate=None)) is None


def test_loops_after_convergence_do_not_coarsen_a_frontier():
    def padded(seed, loops):
        arrays = gradual_arrays(seed, 2000)
        still = np.random.default_rng(seed).normal(size=(2000, loops - 6, 5)) / 1000
        logits = np.concatenate([arrays["logits"], arrays["logits"][:, -1:] + still], 1)
        return Trajectories.from_arrays(logits, labels=arrays["labels"])

    few, many = (compare(padded(0, loops), padded(1, loops)).frontiers["entropy"] for loops in (8, 64))
    assert many.operating_point.test.depth <= 1.05 * few.operating_point.test.depth
    assert sum(p.test.depth < 4 for p in many.points) >= sum(p.test.depth < 4 for p in few.points)
    assert many.points[-1].test.depth == 64
    depths = operating_policy(many, 64).depths(padded(1, 64))
    assert depths.mean() == pytest.approx(many.operating_point.test.depth)


def test_default_targets_follow_the_accuracy():
    found = compare(*split(0, ceiling=0.93))
    full = found.forced_exits.accuracy[-1]
    assert found.targets == pytest.approx([0.95 * full, 0.98 * full, 0.99 * full], abs=1e-3)
    assert all(None not in frontier.depth_at for frontier in found.frontiers.values())
