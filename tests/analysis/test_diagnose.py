import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.planted import gradual, planted, planted_arrays, shaped, split
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import InputError, Policy, Trajectories
from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.diagnose import diagnose
from haltwise.analysis.evidence import evidence
from haltwise.analysis.probe import RIDGES, ridge
from haltwise.core.record_format import Provenance

PLANTED = {
    "a noise gate on a good trajectory": ({"gate": "noise"}, "readout"),
    "a good gate on a capped trajectory": ({"ceiling": 0.75}, "trajectory"),
    "a gate stuck at loop 1": ({"gate": "first"}, "readout"),
    "a gate stuck at T": ({"gate": "last"}, "readout"),
    "both bad": ({"gate": "noise", "ceiling": 0.75}, "both"),
    "both good": ({}, "none"),
    "no gate": ({"gate": None}, "readout"),
    "too few examples": ({"rows": 20}, "inconclusive"),
    "too few examples, a little short": ({"rows": 30, "ceiling": 0.94}, "inconclusive"),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("case", PLANTED)
def test_planted_faults_are_found(case, seed):
    faults, expected = PLANTED[case]
    assert diagnose(*split(seed, **faults), target=0.95).bottleneck == expected


@pytest.mark.parametrize(("case", "seed"), [("both good", 0), ("both bad", 1), ("too few examples", 2)])
def test_refitted_gates_do_not_upset_the_verdict(case, seed):
    faults, expected = PLANTED[case]
    diagnosis = diagnose(*split(seed, width=4, **faults), target=0.95)
    assert (diagnosis.bottleneck, len(diagnosis.refitted_gates)) == (expected, 4)


def test_the_budget_never_depends_on_the_gate():
    budgets = {diagnose(*split(0, gate=gate)).budget for gate in ("good", "noise", "first", "last", None)}
    assert len(budgets) == 1
    assert budgets.pop() == pytest.approx(1.1 * 2.5, abs=0.1)


def test_fixed_depth_mixes_the_neighbours_of_the_budget():
    val, test = gradual(0, 2000), gradual(1, 2000)
    diagnosis = diagnose(val, test, readout="fixed", budget=2.25, target=0.9)
    accuracy = test.correct.mean(0)
    assert diagnosis.examined.policies == ("fixed depth 2", "fixed depth 3")
    assert diagnosis.examined.accuracy == pytest.approx(0.75 * accuracy[1] + 0.25 * accuracy[2])
    assert diagnosis.best.depth == pytest.approx(2.25, abs=0.1)
    assert diagnosis.readout_gap.value == pytest.approx(diagnosis.best.accuracy - diagnosis.examined.accuracy)
    assert diagnosis.trajectory_gap.value == pytest.approx(0.9 - diagnosis.best.accuracy)


def test_a_reference_sets_the_budget_and_the_trajectory_gap():
    slow, quick = split(0, latest=6), split(0, latest=2)
    diagnosis = diagnose(*slow, reference=quick)
    assert diagnosis.bottleneck == "trajectory"
    assert diagnosis.budget == diagnose(*quick).budget
    assert diagnosis.trajectory_gap.value == pytest.approx(
        diagnosis.reference.accuracy - diagnosis.best.accuracy
    )
    assert "Allow more loops" in str(diagnosis)
    assert diagnose(*quick, reference=slow).bottleneck == "none"


def test_without_a_target_only_the_readout_is_judged():
    diagnosis = diagnose(*split(0, ceiling=0.5))
    assert (diagnosis.bottleneck, diagnosis.trajectory_gap) == ("none", None)
    assert re.search(r"trajectory.*not judged", diagnosis.verdict)
    assert json.loads(json.dumps(diagnosis.to_json(), allow_nan=False)) == diagnosis.to_json()


@pytest.mark.parametrize(("gate", "loop"), [("first", 1), ("last", 6), ("good", None), ("noise", None)])
def test_a_collapsed_gate_is_named(gate, loop):
    diagnosis = diagnose(*split(0, 300, gate=gate))
    assert diagnosis.evidence.gate.collapsed_at == loop
    assert ("collapsed" in str(diagnosis)) == (loop is not None)


def test_a_plain_language_model_is_told_why_early_exit_is_poor():
    def record(seed):
        rng = np.random.default_rng(seed)
        labels, logits = rng.integers(30, size=3000), rng.normal(size=(3000, 8, 30))
        logits += np.eye(30)[labels][:, None] * np.array([0, 0, 0, 0, 0, 0.3, 1, 2.5])[:, None]
        made = Trajectories.from_arrays(logits, labels=labels, groups=np.arange(3000) // 30)
        return replace(made, origin=Provenance(unit="token"))

    diagnosis = diagnose(record(0), record(1))
    assert diagnosis.examined.readout == "fixed"
    assert re.search(r"loop 6 .*chance", str(diagnosis))
    assert "loss at every exit" in str(diagnosis)
    assert "near chance" not in str(diagnose(*split(0, 300, latest=2)))


def test_intervals_count_groups_not_rows():
    def repeated(seed, grouped):
        arrays = {name: a.repeat(40, 0) for name, a in planted_arrays(seed, 60, ceiling=0.9).items()}
        return Trajectories.from_arrays(**arrays, groups=np.arange(2400) // (40 if grouped else 1))

    gaps = [diagnose(repeated(0, g), repeated(1, g), target=0.95).trajectory_gap for g in (False, True)]
    assert gaps[1].high - gaps[1].low > 4 * (gaps[0].high - gaps[0].low)


def test_evidence_by_hand():
    answers = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 1], [1, 1, 0]])
    sureness = np.array([4, 3, 2, 1])[:, None, None]
    record = Trajectories.from_arrays(
        np.eye(2)[answers] * sureness, labels=[0] * 4, difficulty=[1, 1, 2, 3], gate_logits=np.zeros((4, 3))
    )
    found = evidence(record, policy=Policy("margin", 3.5))  # depths 1, 3, 3, 3
    assert found.overthinking == 0.25
    assert [(level.label, level.rows) for level in found.by_difficulty] == [("1", 2), ("2", 1), ("3", 1)]
    assert found.by_difficulty[0].accuracy == (0.5, 1, 1)
    assert found.by_difficulty[0].signals["margin"] == (3.5, 3.5, 3.5)
    assert found.by_difficulty[2].exit_mass == pytest.approx((0.5, 0.25, 0.25))
    assert [found.ordering[name] for name in ("margin", "entropy", "gate")] == pytest.approx([1, 1, None])
    (null,) = found.nulls
    assert (null.accuracy, null.depth) == (0.75, 2.5)
    assert (null.mixed, null.shuffled) == pytest.approx(((0.5 + 0.75) / 2, 0.25 * 0.5 + 0.75 * 0.75))
    assert found.to_json()["by_difficulty"][0]["signals"]["kl"][0] is None


def test_continuous_difficulty_is_binned_and_a_reversed_one_orders_backwards():
    record = gradual(0, 2000)
    found = evidence(record)
    assert [level.rows for level in found.by_difficulty] == [200] * 10
    assert found.ordering["entropy"] > 0.9
    assert evidence(gradual(0, 2000, difficulty=-record.difficulty)).ordering["margin"] < -0.9


def test_what_cannot_be_diagnosed_is_refused():
    val, test = split(0, 50, gate=None)
    one_loop = [Trajectories.from_arrays(r.logits[:, :1], labels=r.labels) for r in (val, test)]
    refusals = {
        "one loop": lambda: diagnose(*one_loop),
        "same rows": lambda: diagnose(val, val),
        "other ids": lambda: diagnose(val, test, reference=(val, test.take(slice(None, None, -1)))),
        "other labels": lambda: diagnose(val, test, reference=(val, planted(9, 50))),
        "as a pair": lambda: diagnose(val, test, reference=test),
        "reads gate_logits": lambda: diagnose(val, test, readout="gate"),
        "did you mean 'margin'": lambda: diagnose(val, test, readout="margn"),
        "from 1 to 6": lambda: diagnose(val, test, budget=0.5),
        "fraction": lambda: diagnose(val, test, target=95),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()


# For the gates good, noise, stuck at loop 1 and stuck at T.
TRUTH = {
    "rising": ("none", "readout", "readout", "readout"),
    "flat": ("none", "none", "none", "readout"),
    "overthinking": ("none", "readout", "readout", "readout"),
    "last loop only": ("trajectory", "trajectory", "both", "trajectory"),
}
GATES = ("good", "noise", "first", "last")


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("shape", TRUTH)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), target=st.sampled_from([None, 0.6, 0.85]))
def test_the_verdict_is_the_planted_truth_and_its_advice_agrees(shape, gate, seed, target):
    val, test = (shaped(2 * seed + split, shape, gate) for split in (0, 1))
    found, truth = diagnose(val, test, target=target), TRUTH[shape][GATES.index(gate)]
    advice = " ".join(found.next_steps)
    assert found.bottleneck == truth
    assert all("up to depth 6" in policy and "gate" in policy for policy in found.examined.policies)
    assert found.verdict.startswith("No early exit") == (shape == "last loop only")
    assert ("Keep the gate" in advice) == (truth == "none")
    assert ("fixed prior" in advice) == (shape == "last loop only")
    assert "Record more" not in advice and "Improve the model" not in advice
    policy = calibrate(val, against="best" if shape == "overthinking" else "last")
    assert (f"stop with {policy}," in advice) == (shape != "last loop only")


def test_a_stuck_gate_scores_what_it_really_does():
    val, test = (shaped(seed, "rising", "first") for seed in (0, 1))
    examined = diagnose(val, test).examined
    assert (examined.accuracy, examined.depth) == pytest.approx((test.correct[:, 0].mean(), 1))


def test_a_readout_over_the_budget_has_no_gap_if_nothing_within_it_is_as_accurate():
    found = diagnose(*split(0, gate="last"), budget=1.2)
    assert (found.over_budget, found.readout_gap.status) == (True, "absent")
    assert "Keep the gate" not in str(found)


def test_the_advice_follows_the_policy_that_is_given():
    val, test = (shaped(seed, "overthinking") for seed in (0, 1))
    assert "--against best" in " ".join(diagnose(val, test, policy=calibrate(val)).next_steps)
    few = diagnose(*split(0, 300))
    assert re.search(r"certificate\D+399", " ".join(few.next_steps))
    dear = [replace(each, origin=Provenance(logits_cost=3)) for each in split(0, gate=None, latest=6)]
    assert "cost 3 loops" in " ".join(diagnose(*dear).next_steps)


@pytest.mark.parametrize("hidden_from", [1, 6])
def test_a_probe_tells_an_unread_answer_from_an_absent_one(hidden_from):
    def record(seed):
        made = shaped(seed, "last loop only", rows=600)
        hidden = np.random.default_rng(seed).normal(size=(600, 6, 12))
        hidden[:, hidden_from - 1 :, :5] += 4 * np.eye(5)[made.labels][:, None]
        return Trajectories.from_arrays(made.logits, labels=made.labels, hidden=hidden)

    found, unread = diagnose(record(0), record(1)), hidden_from == 1
    assert found.probe.unread == ((1, 2, 3, 4, 5) if unread else ())
    assert ("--heads-only" in " ".join(found.next_steps)) == unread
    assert ("The answer is absent" in " ".join(found.findings)) != unread
    assert "haltwise finetune" in " ".join(found.next_steps)
    quick = diagnose(record(0), record(1), refit=False)
    assert (quick.probe, quick.refitted_gates, quick.bottleneck) == (None, (), "trajectory")


@pytest.mark.parametrize("width", [5, 60])
def test_the_ridge_is_the_one_with_the_least_error_on_rows_left_out(width):
    torch.manual_seed(0)
    features = torch.randn(30, width, dtype=torch.float64) * 3 + 1
    targets = features[:, :2] + torch.randn(30, 2, dtype=torch.float64)
    x = torch.cat([(features - features.mean(0)) / features.std(0, correction=0), torch.ones(30, 1)], 1)

    def solve(rows, strength):
        penalty = torch.diag(torch.tensor([float(strength)] * width + [0]))
        return torch.linalg.solve(x[rows].T @ x[rows] + penalty, x[rows].T @ targets[rows])

    def error(strength):
        return sum(
            (x[i] @ solve(torch.arange(30) != i, strength) - targets[i]).square().sum() for i in range(30)
        )

    weights, bias = ridge(features, targets)
    torch.testing.assert_close(features @ weights + bias, x @ solve(..., min(RIDGES * 30, key=error)))


def test_class_shares_that_clearly_differ_are_warned_of(caplog):
    val, test = split(0)
    diagnose(val, test)
    assert "class shares" not in caplog.text
    found = diagnose(val, test.take((test.labels != 3) | (test.ids % 4 == 0)))
    assert "class shares (3 is" in caplog.text
    assert "class shares" in " ".join(found.findings)


def test_a_policy_with_another_promise_does_not_hide_a_model_that_cannot_stop():
    val, test = (shaped(seed, "last loop only") for seed in (0, 1))
    policy = calibrate(val, against=Trajectories.from_arrays(val.logits[:, :2]))
    assert policy.calibration["certified"] and policy.calibration["depth"] < 3
    assert diagnose(val, test, policy=policy).bottleneck == "trajectory"


def test_a_target_that_is_met_early_is_pointed_out_though_the_best_accuracy_takes_every_loop():
    val, test = split(0, latest=6, telling=False, gate=None)
    found = diagnose(val, test, target=0.3)
    assert found.cannot_stop and re.search(r"target.*mean depth.*only", " ".join(found.next_steps))
