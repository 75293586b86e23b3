"""Studies of pretrained models, and the claim C7."""

import csv
import json
import re
from types import SimpleNamespace

import pytest
from helpers.made_up import write_arc

from haltwise.analysis.compare import Lead
from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe
from haltwise.experiments.settings import EvaluationSettings
from haltwise.paper.ouro import TABLE_3, claim, published
from haltwise.reporting.files import write_page

pytestmark = pytest.mark.slow


def test_the_papers_recipe_lists_its_twelve_pairs_and_fetches_nothing(cli, monkeypatch):
    for name in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", lambda *_, **__: pytest.fail("downloaded"))
    runs = cli("study", "paper-ouro", "--dry-run", "--json").json["runs"]
    assert sorted((run["model"], run["task"]) for run in runs) == sorted(
        (f"ByteDance/{model}", task) for model, tasks in TABLE_3.items() for task in tasks
    )
    assert len(runs) == 12 and {len(run["revision"]) for run in runs} == {40}
    assert {run["task"]: run["shots"] for run in runs}["arc_challenge"] == 25
    for run in plan_runs(read_recipe("paper-ouro")):
        assert published(run.experiment, run.settings.task, run.settings).departures == ()
    assert "evaluate.limit" in cli("study", "paper-ouro", "--set", "evaluate.limt=3", "--dry-run").err


def test_a_failed_pair_spoils_no_other_and_is_taken_up_again(cli, folders, tmp_path, scored, monkeypatch):
    monkeypatch.setattr("haltwise.analysis.diagnose.fit_gates", lambda record: [])
    monkeypatch.setattr(
        "haltwise.commands.write_page", lambda page, folder: folder == out and write_page(page, folder)
    )
    data, out = write_arc(tmp_path / "data"), tmp_path / "out"
    overrides = {"model": folders["ouro"], "data": data, "shots": 0}
    command = ["study", "paper-ouro", "--out", out, "--set", "grid.evaluate.task=[arc_challenge,arc_easy]"]
    command += [part for key, value in overrides.items() for part in ("--set", f"evaluate.{key}={value}")]
    first = cli(*command, "--json")
    assert first.code == 1 and len(scored) == 2 * 24
    assert [run["status"] for run in json.loads(first.out)["runs"]] == ["failed", "finished"] * 2
    write_arc(data, "arc_challenge")
    summary = cli(*command, "--json").json
    assert len(scored) == 4 * 24 and not list(out.glob("*/error.txt"))
    coverage, unlike = summary["claims"][0]["notes"]
    assert re.search(r"\b4\D+12\b", coverage)
    assert unlike.endswith(": model, shots")
    assert cli("report", out).code == 0
    with (out / "figures" / "table-3.csv").open(encoding="utf-8-sig") as file:
        row = list(csv.DictReader(file))[1]
    gate = summary["runs"][1]["table"]["gate"]
    assert (row["Run"], row["Paper's gate"]) == ("Ouro-1.4B-arc_easy", "82.9 / 2.72")
    assert row["Gate"] == f"{100 * gate['accuracy']:.1f} / {gate['depth']:.2f}"


def planted(leads, reach, accuracy=0.8):
    """Six tasks on each model, with these leads in points, each within `reach` at 95%."""
    pairs = [(model, task) for model, tasks in TABLE_3.items() for task in tasks]
    return [
        SimpleNamespace(
            task=task,
            labelled=True,
            accuracy=accuracy,
            evidence=SimpleNamespace(majority_rate=0.25),
            paper=published(model, task, EvaluationSettings(model=f"ByteDance/{model}", task=task)),
            lead_over_gate=Lead(lead / 100, (lead - reach) / 100, (lead + reach) / 100, "margin", 2),
        )
        for (model, task), lead in zip(pairs, leads, strict=False)
    ]


@pytest.mark.parametrize(
    ("runs", "competitive", "off_frontier", "status"),
    [
        (planted([2.5, *[0] * 11], 0.5), "holds", "holds", "holds"),
        (planted([0] * 12, 0.5), "holds", "does not hold", "does not hold"),
        (planted([4] * 12, 0.5), "does not hold", "holds", "does not hold"),
        # Alone, this pair's interval would clear the margin; as the greatest of twelve, it does not.
        (planted([2.1, *[0] * 11], 1), "holds", "inconclusive", "inconclusive"),
        (planted([0], 2), "inconclusive", "inconclusive", "inconclusive"),
        (planted([4] * 12, 0.5, accuracy=0.25), "inconclusive", "inconclusive", "inconclusive"),
        ([], "not run", "not run", "not run"),
    ],
)
def test_c7_follows_the_results(runs, competitive, off_frontier, status):
    found = claim(runs)
    assert [each.status for each in (*found.checks, found)] == [competitive, off_frontier, status]
