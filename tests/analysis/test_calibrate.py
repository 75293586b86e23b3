import math
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers.planted import gradual, gradual_arrays, planted, planted_arrays, shaped
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from haltwise import InputError, Policy, Trajectories, audit
from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.candidates import chains
from haltwise.analysis.compare import compare
from haltwise.analysis.frontiers import Sweeper
from haltwise.analysis.risk import betting_p_value, fewest_units, most_harm, p_value
from haltwise.core.policy import certified_by
from haltwise.core.readouts import READOUTS
from haltwise.core.record_format import Provenance


@pytest.fixture(scope="module")
def val():
    return gradual(0, 4000, width=4)


def unlabelled(record):
    return Trajectories.from_arrays(record.logits)


@pytest.mark.slow
def test_every_kind_of_certificate_keeps_its_budget_and_the_uncertified_choice_does_not(populations):
    for name, population in populations.items():
        broken, depths = np.array(list(population.outcomes(1000, readouts=["top1"]))).T
        assert len(broken) == 200
        assert broken.sum() <= 18, name
        assert name.startswith("Just over") or depths.mean() < 5.5, name
    assert sum(broken for broken, _ in populations["Answers settle"].outcomes(1000, 60, certify=False)) > 18


def test_rescued_answers_earn_an_earlier_exit(populations):
    population = populations["Answers flip both ways"]
    policy = population.calibrated(np.arange(10_000))
    found = policy.calibration
    assert (found["test"], found["certified"]) == ("net drop", True)
    assert found["harm_rate"] > 0.02 > found["drop"]
    assert found["drop"] == pytest.approx((found["harmful_exits"] - found["rescued_exits"]) / 7500)
    assert found["depth"] < population.possible() + 0.4


@pytest.mark.parametrize("seed", range(3))
def test_a_larger_drop_never_certifies_a_much_deeper_policy(populations, seed):
    val = populations["Answers flip both ways"].table.take(slice(10_000 * seed, 10_000 * (seed + 1)))
    depths = [calibrate(val, max_drop=drop).calibration["depth"] for drop in (0.01, 0.02, 0.04, 0.08)]
    assert all(looser <= stricter + 0.05 for stricter, looser in pairwise(depths))


@given(
    drops=st.lists(st.sampled_from([-1, 0, 0, 0, 0.25, 1]), min_size=1, max_size=200),
    bet=st.floats(0.01, 0.95),
)
def test_the_betting_p_value_is_the_reciprocal_of_the_winnings(drops, bet):
    winnings = [math.prod(1 + each * (0.1 - drop) for drop in drops) for each in (bet, bet / 2)]
    assert betting_p_value(np.array(drops), 0.1, [bet]) == pytest.approx(min(1 / winnings[0], 1))
    assert betting_p_value(np.array(drops), 0.1, [bet, bet / 2]) == pytest.approx(min(2 / sum(winnings), 1))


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
    sweep = Sweeper(record).sweep(READOUTS["margin"])
    for chain in chains(*sweep.depth.shape):
        depths = [sweep.policy(place).depths(record) for place in chain]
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
    assert re.search(r"\b399\b", policy.calibration["statement"])
    assert calibrate(planted(0, 1)) == Policy.fixed(6)


def test_without_labels_any_changed_answer_is_harm(val):
    policy = calibrate(unlabelled(val), max_drop=0.02)
    depths = policy.depths(val)
    assert 0 < 1 - val.agrees[np.arange(len(val)), depths - 1].mean() <= 0.02
    found = policy.calibration
    assert (found["full_depth_accuracy"], found["test"]) == (None, "harmful exits")
    assert found["p_value"] == pytest.approx(stats.binom.cdf(found["harmful_exits"], 3000, 0.02))


def test_tokens_are_certified_by_text_and_not_for_generation():
    record = replace(gradual(0, 8000, groups=np.arange(8000) // 10), origin=Provenance(unit="token"))
    found = calibrate(record, max_drop=0.03).calibration
    assert (found["n"], found["rows"]) == (600, 6000)
    assert found["p_value"] <= 0.05 and "in 600 groups" in found["statement"]
    assert "does not cover generation" in found["statement"]
    assert "399 independent groups" in calibrate(record.take(slice(3000))).calibration["statement"]


def test_long_texts_with_steady_harm_get_the_test_that_can_pass():
    """Counting allows 2 of 150 groups' worth of harm, which is 1.33%. Only a bet certifies 1.5%."""
    rng = np.random.default_rng(0)
    labels, is_harmed = rng.integers(4, size=80_000), rng.random(80_000) < 0.015
    answers = np.stack([(labels + is_harmed) % 4, labels], 1)
    record = Trajectories.from_arrays(np.eye(4)[answers] * 3, labels=labels, groups=np.arange(80_000) // 400)
    policy = calibrate(record, max_drop=0.05, readouts=[])
    assert (policy, policy.calibration["test"]) == (Policy.fixed(1), "net drop")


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


def test_an_audit_uses_the_test_that_certified_the_policy(populations):
    table = populations["Answers flip both ways"].table
    policy, new = calibrate(table.take(slice(4000)), max_drop=0.03), table.take(slice(4000, None))
    found = audit(policy, new)
    assert (found.test, found.verdict) == ("net drop", "holds")
    assert found.harm_rate > 0.035
    assert audit(policy, new, max_drop=found.drop / 4).verdict == "broken"
    stored_before = replace(policy.certificate, test=None)
    assert audit(replace(policy, certificate=stored_before), new).verdict == "broken"


def test_an_overthinking_model_is_held_to_its_best_depth(populations):
    table = populations["Against the best fixed depth"].table
    val, new = table.take(slice(4000)), table.take(slice(4000, None))
    weak, strong = calibrate(val), calibrate(val, against="best")
    assert "weak reference" in weak.calibration["statement"]
    assert strong.calibration["reference_depth"] in (3, 4)
    best = new.correct.mean(0).max()
    found = audit(strong, new)
    assert audit(weak, new).accuracy < best - 0.05 < best - 0.01 < found.accuracy
    assert (found.verdict, found.reference_accuracy) == ("holds", pytest.approx(best, abs=0.003))
    assert audit(certified_by(weak, strong.certificate), new).verdict == "broken"


def test_the_last_loop_stays_the_best_depth_unless_another_clearly_beats_it(val):
    assert calibrate(val, against="best").calibration["reference_depth"] == 6


@pytest.mark.parametrize("strip", [lambda record: record, unlabelled])
def test_another_model_can_be_the_reference(strip):
    ours, equal, better = (
        [strip(planted(seed, ceiling=ceiling)) for seed in (0, 1)] for ceiling in (0.9, 0.9, 1)
    )
    policy = calibrate(ours[0], against=equal[0])
    assert policy.calibration["certified"] and policy.calibration["depth"] < 3
    assert audit(policy, ours[1], against=equal[1]).verdict == "holds"
    assert audit(policy, ours[1], against=better[1]).verdict == "broken"
    assert audit(policy, ours[1], against="last").verdict == "holds"
    with pytest.raises(InputError, match="give that model's record"):
        audit(policy, ours[1])
    behind = calibrate(ours[0], against=better[0]).calibration
    assert not behind["certified"]
    assert "More data would not help" in behind["statement"]
    uncertified = calibrate(ours[0], against=better[0], certify=False).calibration
    assert "since none is within" in uncertified["statement"]


def test_a_reference_that_cannot_be_used_is_refused(val):
    refusals = {
        "other ids": (val, val.take(slice(None, None, -1))),
        "other labels": (val, gradual(1, 4000)),
        "needs true labels": (unlabelled(val), "best"),
        "Trajectories.load": (val, "other.safetensors"),
    }
    for message, (record, against) in refusals.items():
        with pytest.raises(InputError, match=message):
            calibrate(record, against=against)


def with_rare_class(seed, rows=12_000, classes=40):
    """Only the last loop can tell the last class, which is under 1% of the rows."""
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random(rows) < 0.006, classes - 1, rng.integers(classes - 1, size=rows))
    answers = np.stack([labels % (classes - 1)] * 2 + [labels], 1)
    logits = np.eye(classes)[answers] * np.where(answers == labels[:, None], 5, 3)[..., None]
    return Trajectories.from_arrays(logits, labels=labels, class_names=[f"c{n}" for n in range(classes)])


def test_a_class_that_loses_its_accuracy_is_named_and_can_be_bounded():
    val, new = with_rare_class(0), with_rare_class(1)
    careless, careful = calibrate(val, certify=False), calibrate(val, max_class_drop=0.1)
    assert careless == Policy.fixed(1)
    assert re.search(r"c39\D+100.0%\D+0.0%", careless.calibration["statement"])
    assert [each["label"] for each in careless.calibration["worst_classes"]] == ["c39"]
    assert "c39" in str(audit(careless, new))
    assert (careful.depths(new) == np.where(new.labels == 39, 3, 1)).all()
    assert "Warning" not in careful.calibration["statement"]
    assert audit(careful, new).verdict == "holds"
    assert "in class c39" in audit(certified_by(careless, careful.certificate), new).statement
    too_strict = calibrate(val, max_class_drop=0.02)
    assert too_strict == Policy.fixed(3)
    assert re.search(r"c39 .*too few", too_strict.calibration["statement"])


def test_more_data_is_advised_only_where_it_could_help():
    def said(record, **options):
        return calibrate(record, **options).calibration["statement"]

    for rows in (200, 4000):
        hopeless = said(shaped(0, "last loop only", rows=rows))
        assert "More data would not help" in hopeless and "Record more" not in hopeless
    assert "more data may certify" in said(planted(0, 300))
    dear = replace(planted(0, gate=None), origin=Provenance(logits_cost=3))
    assert calibrate(dear) == Policy.fixed(4)
    late = replace(planted(0, gate=None, latest=6), origin=Provenance(logits_cost=3))
    assert calibrate(late) == Policy.fixed(6)
    assert "cost 3 loops" in said(late)


def test_an_audit_says_when_full_depth_itself_has_collapsed():
    policy = calibrate(planted(0))
    same, harder = (audit(policy, planted(1, ceiling=ceiling)) for ceiling in (1, 0.5))
    assert "Warning" not in same.statement
    assert harder.verdict == "holds" and re.search(r"at calibration.*full depth\D+100\.0%", harder.statement)


def test_an_audit_says_when_the_best_depth_has_collapsed():
    policy, new = calibrate(shaped(0, "overthinking"), against="best"), shaped(1, "last loop only")
    assert re.search(r"at calibration.*reference", audit(policy, new).statement)
