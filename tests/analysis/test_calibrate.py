import math
import runpy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers.planted import gradual, gradual_arrays, planted, planted_arrays
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from haltwise import InputError, Policy, Trajectories
from haltwise.analysis.audit import audit
from haltwise.analysis.calibrate import calibrate, chains, harm_sweeper
from haltwise.analysis.compare import compare
from haltwise.analysis.statistics import fewest_units, most_harm, p_value
from haltwise.core.readouts import READOUTS
from haltwise.core.record_format import Provenance


@pytest.fixture(scope="module")
def val():
    return gradual(0, 4000, width=4)


def unlabelled(record):
    return Trajectories.from_arrays(record.logits)


def test_the_certified_choice_keeps_its_budget_and_the_uncertified_one_does_not():
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "certificate.py"))
    table, budget = simulation["population"](), simulation["MAX_DROP"]
    drops, depths = np.array(list(simulation["outcomes"](table, 1000, certify=True))).T
    assert len(drops) == 200
    assert (drops > budget).sum() <= 18
    assert depths.mean() < 0.6 * table.loops
    drops, _ = np.array(list(simulation["outcomes"](table, 1000, certify=False))).T
    assert (drops > budget).sum() > 18


def test_groups_that_fail_together_do_not_fool_the_certificate():
    """Loop 1 is wrong throughout 3% of texts, which a budget of 2% must almost never let through."""
    passed = {True: 0, False: 0}
    for seed in range(40):
        texts = np.arange(250).repeat(20)
        wrong = (np.random.default_rng(seed).random(250) < 0.03)[texts]
        logits = np.eye(2)[np.stack([wrong, np.zeros_like(wrong)], 1).astype(int)]
        for grouped in passed:
            record = Trajectories.from_arrays(logits, groups=texts if grouped else None)
            passed[grouped] += calibrate(record, max_drop=0.02).max_depth == 1
    assert passed[True] <= 1 < passed[False]


@given(count=st.integers(1, 5000), share=st.floats(0, 0.2), limit=st.floats(0.001, 0.3))
def test_p_values_agree_with_scipy(count, share, limit):
    harmful = int(share * count)
    expected = stats.binomtest(harmful, count, limit, alternative="less").pvalue
    assert p_value(harmful / count, count, limit, grouped=False) == pytest.approx(expected, rel=1e-6)
    rate = (harmful + 0.3) / count
    capped = min(rate, limit)
    hoeffding = math.exp(-count * stats.entropy([capped, 1 - capped], [limit, 1 - limit]))
    bentkus = math.e * stats.binom.cdf(harmful + 1, count, limit)
    assert p_value(rate, count, limit, grouped=True) == pytest.approx(min(hoeffding, bentkus), rel=1e-6)


def test_known_sample_sizes():
    assert fewest_units(0.01, 0.05) == 299
    assert [most_harm(n, 0.01, 0.05, grouped=False) for n in (298, 299, 1000)] == [-1, 0, 4]


def test_the_certificate_states_what_was_counted(val, tmp_path):
    policy = calibrate(replace(val, origin=Provenance(model="a")), max_drop=0.02)
    found = policy.calibration
    assert (found["certified"], found["n"], found["chance_warning"]) == (True, 3000, False)
    assert found["p_value"] == pytest.approx(stats.binom.cdf(found["harmful_exits"], 3000, 0.02))
    assert found["p_value"] <= 0.05
    assert found["depth"] < found["fixed_depth"] - 1
    for slices in (found["by_class"], found["by_difficulty"]):
        drop = sum(each["drop"] * each["rows"] for each in slices) / 3000
        assert drop == pytest.approx(found["full_depth_accuracy"] - found["accuracy"])
    policy.save(tmp_path / "policy.json")
    loaded = Policy.load(tmp_path / "policy.json")
    assert (loaded, loaded.calibration, loaded.calibrated_for.model) == (policy, found, "a")


def test_no_candidate_exits_a_row_later_than_the_one_before(val):
    record = val.take(slice(100))
    for chain in chains(harm_sweeper(record).sweep(READOUTS["margin"])):
        depths = [chain.sweep.policy(place).depths(record) for place in chain.indices]
        assert (depths[0] == 6).all()
        assert all((later <= earlier).all() for earlier, later in pairwise(depths))


def test_the_walk_stops_at_the_first_failure_though_a_later_candidate_would_pass():
    logits = np.eye(2)[np.tile([0, 1, 0, 0], (1000, 1))]
    policy = calibrate(Trajectories.from_arrays(logits), readouts=[])
    assert (policy, policy.calibration["fixed_depth"]) == (Policy.fixed(3), 3)


@pytest.mark.parametrize("seed", range(5))
def test_fixed_depth_wins_where_the_signals_say_nothing(seed):
    assert calibrate(planted(seed, 1000, gate="noise", telling=False, latest=2)) == Policy.fixed(2)


@pytest.mark.parametrize("seed", range(5))
def test_a_clean_signal_certifies_with_the_fewest_examples(seed):
    record = planted(seed, 399)
    assert calibrate(record).depths(record).mean() < 4


def test_too_few_examples_give_full_depth_and_say_how_many():
    policy = calibrate(planted(0, 398))
    assert policy == Policy.fixed(6)
    assert (policy.calibration["certified"], policy.calibration["examples_needed"]) == (False, 399)
    assert "at least 399 examples" in policy.calibration["statement"]
    assert calibrate(planted(0, 1)) == Policy.fixed(6)


def test_without_labels_any_changed_answer_is_harm(val):
    policy = calibrate(unlabelled(val), max_drop=0.02)
    depths = policy.depths(val)
    assert 0 < 1 - val.agrees[np.arange(len(val)), depths - 1].mean() <= 0.02
    assert policy.calibration["full_depth_accuracy"] is None


def test_tokens_are_certified_by_text_and_not_for_generation():
    record = replace(gradual(0, 8000, groups=np.arange(8000) // 10), origin=Provenance(unit="token"))
    found = calibrate(record, max_drop=0.03).calibration
    assert (found["n"], found["rows"]) == (600, 6000)
    assert found["p_value"] == pytest.approx(p_value(found["harmful_exits"] / 6000, 600, 0.03, grouped=True))
    assert "does not cover generation" in found["statement"]
    assert "399 groups" in calibrate(record.take(slice(3000))).calibration["statement"]


def test_accuracy_at_chance_is_warned_of():
    found = calibrate(planted(0, 500, ceiling=0.15)).calibration
    assert found["chance_warning"]
    assert "commonest label" in found["statement"]


def test_the_uncertified_options_are_best_on_validation_and_labelled(val):
    frontiers = compare(val, gradual(1, 50, width=4)).frontiers.values()
    cheapest = calibrate(val, certify=False).calibration
    assert cheapest["depth"] <= min(frontier.operating_point.validation.depth for frontier in frontiers)
    assert cheapest["accuracy"] >= cheapest["full_depth_accuracy"] - 0.01 - 1e-9
    budgeted = calibrate(val, mean_depth=2).calibration
    rivals = [p.validation.accuracy for f in frontiers for p in f.points if p.validation.depth <= 2]
    assert budgeted["depth"] <= 2
    assert budgeted["accuracy"] >= max(rivals)
    for found in (cheapest, budgeted):
        assert not found["certified"]
        assert found["statement"].startswith("Uncertified")


@pytest.mark.parametrize("certify", [True, False])
def test_dear_logits_move_the_choice_to_another_readout(val, certify):
    dear = replace(val, origin=Provenance(logits_cost=2))
    assert calibrate(val, certify=certify).name in ("entropy", "top1", "margin")
    assert calibrate(dear, certify=certify).name in ("gate", "halt", "hidden_cosine")


def test_impossible_settings_are_refused(val):
    for options in (
        {"max_drop": 0},
        {"max_drop": 1},
        {"confidence": 95},
        {"mean_depth": 7},
        {"readouts": ["x"]},
    ):
        with pytest.raises(InputError):
            calibrate(val, **options)
    with pytest.raises(InputError, match="one loop"):
        calibrate(Trajectories.from_arrays(val.logits[:, :1]))


def shifted(seed, rows):
    """As sure as ever at loop 1, but about another row's answer."""
    arrays = gradual_arrays(seed, rows)
    arrays["logits"][:, 0] = 3 * np.roll(arrays["logits"][:, 0], 1, 0)
    return Trajectories.from_arrays(**arrays)


@pytest.mark.parametrize("strip", [lambda record: record, unlabelled])
def test_an_audit_tells_holds_from_broken_from_too_few(val, strip):
    policy = calibrate(strip(val), max_drop=0.02, readouts=["top1"])
    assert audit(policy, strip(gradual(1, 5000)), max_drop=0.03).verdict == "holds"
    assert audit(policy, strip(shifted(1, 1000))).verdict == "broken"
    few = audit(policy, strip(gradual(1, 40)))
    assert few.verdict == "inconclusive"
    assert "at least 149" in str(few)


def test_harmless_changes_of_answer_do_not_break_a_labelled_certificate():
    def record(seed, share):
        arrays = planted_arrays(seed, 2000, gate=None, latest=1)
        changing = int(share * 2000)  # these rows are wrong at every loop, but not in the same way
        arrays["logits"][:changing] = np.roll(arrays["logits"][:changing], 1, -1)
        arrays["logits"][:changing, -1] = np.roll(arrays["logits"][:changing, -1], 1, -1)
        return Trajectories.from_arrays(**arrays)

    policy = calibrate(record(0, 0.1))
    assert policy == Policy.fixed(1)
    assert audit(policy, record(1, 0.1)).verdict == "holds"
    assert "needs labels" in audit(policy, unlabelled(record(1, 0.1))).statement
    assert audit(policy, unlabelled(record(1, 0.3))).verdict == "broken"


def test_an_audit_refuses_another_model_unless_forced(val):
    policy = calibrate(replace(val, origin=Provenance(model="a")))
    other = replace(gradual(1, 50, width=4), origin=Provenance(model="b"))
    with pytest.raises(InputError, match="calibrated for the model 'a'"):
        audit(policy, other)
    assert audit(policy, other, force=True).rows == 50
    assert audit(Policy.fixed(6), other).verdict == "holds"
