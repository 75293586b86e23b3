"""The claims, on planted results that hold, fail and are unsettled."""

import re
from types import SimpleNamespace as Planted

import numpy as np
import pytest
from scipy import stats

from haltwise.analysis.frontiers import Curve
from haltwise.experiments.findings import finding
from haltwise.experiments.results import Analysis, Points
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.variants import AnalysedRun, experiments
from haltwise.paper.checks import Value, check
from haltwise.paper.claims import cheapest, judge, saving

HOLDS, FAILS, OPEN, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
PONDER, UTILITY = "fitted_mlp_ponder", "fitted_mlp_marginal_utility"


def frontier(depth, end, start=0.4):
    """It needs exactly `depth` loops to come within a point of its `end`."""
    points = Points(depth=(1, depth, 6), accuracy=(start, end - 0.01, end))
    return Planted(validation=points, test=points)


def run(kind="fixed", seed=0, *, end=0.99, forced=None, ordering=0.9, beyond=0.9, speedup=2, **more):
    """The paper's pattern, unless told otherwise. Other keywords give the depth that a readout needs."""
    task, objective = more.pop("task", "mano"), {"kind": kind} | more.pop("objective", {})
    if kind == "fixed":
        depths = {"margin": 2, "kl": 3, PONDER: 2.2, UTILITY: 3} | more
        forced = forced or [0.4, 0.4 + 0.5 * (end - 0.4), end - 0.05, end - 0.01, end, end]
    else:
        depths = {"margin": 4, "gate": 4, PONDER: 4} | more
        forced = forced or [0.4, 0.4, 0.4, end - 0.1, end - 0.01, end]
    exits = Points(depth=(1, 2, 3, 4, 5, 6), accuracy=forced)
    frontiers = {name: frontier(depth, forced[-1], forced[0]) for name, depth in depths.items() if depth}
    signals = ("entropy", "top1", "margin", "gate")
    analysis = Analysis(
        **dict.fromkeys(["validation_rows", "test_rows", "targets", "best_readout"]),
        policy=Planted(calibration=Planted(task_loss=None), test=Planted(other_metrics=None)),
        loops=6,
        frontiers=frontiers | {"fixed": Planted(validation=exits, test=exits)},
        evidence=Planted(forced_exits=exits, majority_rate=0.2, ordering=dict.fromkeys(signals, ordering)),
        harder=beyond and Planted(ordering=dict.fromkeys(signals, beyond)),
    )
    settings = RunSettings.parse({"seed": seed, "task": {"name": task}, "objective": objective})
    timing = speedup and Planted(speedup=speedup, mean_depth=2, loops=6)
    return AnalysedRun("", "", str(objective), settings, analysis, timing)


def claims(*runs):
    (experiment,) = experiments(runs)
    return {claim.id: claim.to_json() for claim in judge(experiment)}


def test_the_papers_pattern_holds():
    found = claims(*(run(kind, seed) for kind in ("fixed", "gate") for seed in range(3)))
    assert {name: claim["status"] for name, claim in found.items()} == {
        **dict.fromkeys(["C1", "C2", "C3", "C4", "C5", "C6", "C8"], HOLDS),
        **dict.fromkeys(["C7", "C9"], NOT_RUN),
    }
    assert [each["mean"] for each in found["C1"]["checks"]] == pytest.approx([1 - 2 / 4, 1 - 2 / 3])
    assert found["C1"]["notes"] == []
    assert found["C3"]["notes"] == ["partly run"]  # there is no MLP gate


SAME_TRAJECTORY = run().forced_exits


@pytest.mark.parametrize(
    ("claim", "fixed", "gate"),
    [
        ("C1", {"margin": 3.9, "kl": 5}, {}),
        ("C1", {"kl": 2}, {}),
        ("C2", {"ordering": 0.3}, {}),
        ("C2", {"beyond": -0.5}, {}),
        ("C3", {}, {"gate": 1.5}),
        ("C4", {}, {"forced": SAME_TRAJECTORY}),
        ("C4", {}, {"ordering": None}),
        ("C5", {PONDER: 4, UTILITY: 5}, {}),
        ("C5", {UTILITY: 2}, {}),
        ("C6", {}, {PONDER: 3}),
        ("C6", {}, {"gate": 2, PONDER: 2}),
        ("C8", {"speedup": 0.9}, {}),
        ("C9", {"task": "parity"}, {"task": "parity", "gate": 2}),
    ],
)
def test_each_part_can_fail(claim, fixed, gate):
    found = claims(run(**fixed), run("gate", **gate))[claim]
    assert found["status"] == FAILS
    assert [each["status"] for each in found["checks"]].count(FAILS) == 1
    assert "rests on one seed" in found["notes"]


def test_parity_can_hold():
    assert claims(run(task="parity"), run("gate", task="parity"))["C9"]["status"] == HOLDS


def test_seeds_that_disagree_settle_nothing():
    gates = [run("gate", seed, gate=depth) for seed, depth in enumerate([1.8, 2.5, 4])]
    found = claims(*(run(seed=seed) for seed in range(3)), *gates)["C3"]
    assert found["checks"][0]["mean"] > 0.05
    assert found["status"] == OPEN


def test_noise_between_seeds_is_no_change_of_trajectory():
    shifted = [[0.4, SAME_TRAJECTORY[1] + shift, *SAME_TRAJECTORY[2:]] for shift in (0.1, -0.1, 0.08)]
    gates = [run("gate", seed, forced=forced) for seed, forced in enumerate(shifted)]
    assert claims(*(run(seed=seed) for seed in range(3)), *gates)["C4"]["status"] == OPEN


@pytest.mark.parametrize(
    ("fixed", "gate", "status"),
    [
        ({"end": 0.7}, {"end": 0.7}, HOLDS),  # every D@X is N/A
        ({}, {"end": 0.76}, HOLDS),
        ({"end": 0.9}, {}, OPEN),
        ({"margin": 5}, {"end": 0.76, "gate": 1.2}, OPEN),
        ({"end": 0.9}, {"gate": 1.5}, FAILS),
    ],
)
def test_models_that_end_at_other_accuracies(fixed, gate, status):
    found = claims(run(**fixed), run("gate", **gate))["C3"]
    assert found["status"] == status
    assert ("more accurate" in str(found["checks"][0]["notes"])) == (status == OPEN)


def test_nothing_learnt_settles_nothing():
    found = claims(run(forced=[0.21] * 6), run("gate", forced=[0.21] * 6))
    assert {claim["status"] for name, claim in found.items() if name not in ("C7", "C9")} == {OPEN}


def test_a_task_solved_in_one_loop_has_nothing_to_save():
    assert claims(run(forced=[0.99] * 6))["C1"]["status"] == OPEN


def test_what_was_not_run_says_so():
    found = claims(run(beyond=None, speedup=None, **{PONDER: None}), run("detached"))
    assert {found[name]["status"] for name in ("C3", "C4", "C5", "C6", "C8")} == {NOT_RUN}
    assert "partly run" in found["C2"]["notes"]


def test_bounds_are_students_over_seeds_of_means_over_priors():
    means = [0.2, 0.3, 0.35]
    values = [Value(p, seed, m + d) for seed, m in enumerate(means) for p, d in (("a", 0.25), ("b", -0.25))]
    found = check("", values, 0.05, "share").to_json()
    assert (found["low"], found["high"]) == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval(0.9)
    )
    (note,) = found["notes"]
    assert re.search("other side.*prior b$", note)
    assert (found["status"], check("", values, 0.05, "share", below=True).status) == (HOLDS, FAILS)


def test_depths_mix_neighbouring_points_and_loop_one():
    curve = Curve(np.array([1.0, 3, 4, 5, 6]), np.array([0.4, 0.8, 0.7, 1.0, 0.91]))
    assert curve.depth_needed(0.3) == 1
    assert curve.depth_needed(0.6) == pytest.approx(2)
    assert curve.depth_needed() == pytest.approx(4)  # half way from 3 to 5: the dip at 4 is passed over
    assert curve.area() == pytest.approx((2 * 0.6 + 2 * 0.9 + 1) / 5, abs=0.002)
    assert saving(curve, curve) == 0
    late = run("gate").analysis
    late.frontiers["gate"].test = Points(depth=(3, 6), accuracy=(0.8, 0.99))
    assert late.curve("gate", "test").depth_needed(0.6) == pytest.approx(2)


def test_readouts_and_beta_are_chosen_on_validation_data():
    fixed = run(entropy=3)
    fixed.analysis.frontiers["entropy"].test = frontier(1.1, 0.99).test
    assert cheapest(fixed.analysis, ["entropy", "margin"]).depth_needed() == pytest.approx(2)
    good, lucky = (run("gate", gate=depth, objective={"beta": beta}) for depth, beta in ((3, 0.1), (4, 0.2)))
    lucky.analysis.frontiers["gate"].test = frontier(1.1, 0.99).test
    collapsed = run("gate", gate=1.01, end=0.6, objective={"beta": 0.3})
    (experiment,) = experiments([fixed, lucky, collapsed, good])
    assert [variant.objective.beta for variant in experiment.of_kind("gate")] == [0.1]


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([run(), run("gate")], r"fixed-prior.* earlier .*learned-gate\D+99\.0%\D+99\.0%\D+2\.00"),
        ([run(), run("gate")], r"4\.00\D+gate"),
        ([run(), run("gate", gate=1.5)], "learned-gate.* earlier .*fixed-prior"),
        ([run(), run("gate", gate=2.05)], "exits about as early as"),
        ([run(end=0.9), run("gate")], "but ends less accurate"),
        ([run(), run("gate", forced=[0.2] * 6)], "only the fixed-prior.* learnt"),
        ([run(forced=[0.2] * 6), run("gate", forced=[0.2] * 6)], "nothing.* learnt"),
        ([run(), run(seed=1), run("gate"), run("gate", 1, gate=1.9)], "in 1 of 2 seeds"),
    ],
)
def test_the_finding_follows_the_numbers(runs, words):
    assert re.search(words, finding(*experiments(runs)).text)


def test_the_findings_depths_are_for_one_point_under_full_depth():
    marks = finding(*experiments([run(), run("gate")])).marks
    assert [mark.accuracy for mark in marks] == pytest.approx([0.98, 0.98])
