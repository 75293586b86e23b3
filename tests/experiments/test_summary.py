"""From planted run folders to summary.json."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import planted
from helpers.fabricated import PAIR, SEEDS, fabricate, job, late_gates, record, study, summarise_in

from haltwise.analysis.statistics import Interval
from haltwise.core.policy import Policy
from haltwise.core.record_format import Provenance
from haltwise.core.trajectories import Trajectories
from haltwise.experiments import analyse
from haltwise.experiments.analyse import analyse_records, certify_record
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.settings import AnalysisSettings
from haltwise.reporting.overview import against_fixed_depth
from haltwise.utils.storage import read_json


def test_a_runs_analysis_matches_its_records(tmp_path):
    _, (run,) = fabricate(tmp_path, '[[grid]]\ntask.data = "fixed"\n', lambda run: {"ceiling": 0.9})
    folder = RunFolder(tmp_path / run.name)
    stored, test = read_json(folder.analysis, "summary"), Trajectories.load(folder.record("test"))
    depths = Policy.load(folder.policy).depths(test)
    assert stored["policy"]["test"]["depth"] == pytest.approx(depths.mean())
    assert stored["policy"]["test"]["accuracy"] == test.correct[np.arange(len(test)), depths - 1].mean()
    assert [level["label"] for level in stored["harder"]["by_difficulty"]] == ["5", "6"]
    assert stored["harder"]["ordering"]["margin"] == pytest.approx(1)
    assert 0.25 <= stored["overlap"] < 1  # every one-operation expression is in the training set

    folder.record("test").unlink()
    job(tmp_path, run).analyse()  # done already, so it reads nothing
    assert read_json(folder.analysis, "summary") == stored


def test_the_training_curve_is_thinned_and_keeps_its_end(tmp_path):
    _, (run,) = fabricate(tmp_path, "")
    folder = RunFolder(tmp_path / run.name)
    entries = [{"step": step, "seconds": 1, "loss": [1], "accuracy": [1]} for step in range(1, 401)]
    folder.log.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
    folder.analysis.unlink()
    job(tmp_path, run).analyse()
    steps = [entry["step"] for entry in read_json(folder.analysis, "summary")["training"]]
    assert 20 <= len(steps) <= 40
    assert steps == sorted(steps)
    assert steps[-1] == 400


def test_token_records_keep_perplexity():
    val, test = (
        replace(record(split, 0), origin=Provenance(unit="token")) for split in ("validation", "test")
    )
    found = analyse_records((val, test), AnalysisSettings(), None)
    assert found.frontiers["fixed"].test.perplexity == pytest.approx(np.exp(test.loss.mean(0)), rel=1e-4)


def test_seeds_are_averaged_and_each_gate_is_held_to_its_own_seed(tmp_path):
    summary = study(
        tmp_path, SEEDS, lambda run: late_gates(run) | {"ceiling": [1, 1, 0.8][run.settings.seed]}
    ).to_json()
    assert summary == read_json(tmp_path / "summary.json", "summary")
    fixed = summary["experiments"][0]["variants"][0]
    ends = [
        Trajectories.load(tmp_path / f"fixed-uniform-seed{s}/test.safetensors").correct[:, -1].mean()
        for s in range(3)
    ]
    assert fixed["forced_exits"][-1] == pytest.approx(
        {"mean": np.mean(ends), "sd": np.std(ends, ddof=1), "n": 3}, rel=1e-4
    )
    assert fixed["readouts"]["fixed"]["depth_at"][0] == {"mean": 4, "sd": 0, "n": 2}
    assert fixed["readouts"]["margin"]["frontier"]["accuracy"][-1] == pytest.approx(np.mean(ends), rel=1e-4)
    for run in summary["runs"]:
        gated = run["variant"] != "fixed-uniform"
        assert run["diagnosis"]["against"] == (f"fixed-uniform-seed{run['seed']}" if gated else None)
        assert not gated or run["diagnosis"]["trajectory_gap"]["status"] == "present"


def test_failed_unfinished_and_damaged_runs_spoil_nothing(tmp_path):
    recipe, runs = fabricate(
        tmp_path, SEEDS, lambda run: {} if run.settings.seed == 0 else None, speedup=None
    )
    for name, text in (("seed1/error.txt", "NaN\n\nTraceback"), ("seed2/analysis.json", '{"kind": "summ')):
        (file := tmp_path / f"fixed-uniform-{name}").parent.mkdir()
        file.write_text(text, encoding="utf-8")
    summary = summarise_in(tmp_path, recipe, runs).to_json()
    statuses = [run["status"] for run in summary["runs"]]
    assert statuses == ["finished", "failed", "failed", "finished", "unfinished", "unfinished"]
    assert summary["runs"][1]["error"] == "NaN"
    assert "analysis.json: truncated" in summary["runs"][2]["error"]
    assert "one seed" in summary["finding"]


def test_a_diagnosis_is_kept_until_its_reference_changes(tmp_path, monkeypatch):
    recipe, runs = fabricate(tmp_path, PAIR)
    first, calls, diagnose = summarise_in(tmp_path, recipe, runs), [], analyse.diagnose
    monkeypatch.setattr(analyse, "diagnose", lambda *a, **k: calls.append(1) or diagnose(*a, **k))
    assert summarise_in(tmp_path, recipe, runs) == first
    assert not calls

    RunFolder(tmp_path / runs[0].name).analysis.unlink()
    fabricate(tmp_path, PAIR, lambda run: {"delay": 2} if run == runs[0] else None)
    assert summarise_in(tmp_path, recipe, runs).runs[1].diagnosis.trajectory_gap.status != "present"
    assert len(calls) == 2


def test_grids_that_cannot_share_a_table_are_kept_apart(tmp_path):
    summary = study(tmp_path, '[[grid]]\n[[grid]]\nobjective.kind = "gate"\nmodel.loops = 5\n').to_json()
    assert [experiment["name"] for experiment in summary["experiments"]] == ["(1)", "(2)"]
    assert [run["diagnosis"]["against"] for run in summary["runs"]] == [None, None]


def test_the_report_says_whether_adaptivity_adds_anything():
    def said(latest):
        records, settings = planted.split(0, 2000, latest=latest), AnalysisSettings()
        analysis = analyse_records(records, settings, certify_record(records, settings))
        return analysis.policy, against_fixed_depth(analysis.policy)

    policy, text = said(latest=4)
    assert (policy.best_fixed.depth, policy.best_fixed.accuracy, policy.cheap_fixed.depth) == (4, 1, 2)
    assert (
        policy.cheap_fixed.lead.value == pytest.approx(0.5, abs=0.03)
        and "Adaptivity beats fixed depth 2" in text
    )
    tied = replace(policy, cheap_fixed=replace(policy.cheap_fixed, lead=Interval(0.001, -0.003, 0.005)))
    assert "Adaptivity adds nothing" in against_fixed_depth(tied)
    assert "Adaptivity adds nothing" in said(latest=1)[1]


def test_default_targets_are_reached_by_every_seed_of_the_best_variant(tmp_path):
    (found,) = study(tmp_path, SEEDS, lambda run: {"ceiling": 0.9}, targets=None).experiments
    assert 0.8 < min(found.analysis.targets) < max(found.analysis.targets) < 0.92
    best = max(found.variants, key=lambda variant: variant.forced_exits[-1].mean)
    assert [each.n for each in best.readouts["margin"].depth_at] == [3, 3, 3]
