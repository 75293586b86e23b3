"""The report on one model: what leads it, and what never gets into the files that people share."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers.page import text_of
from helpers.planted import planted
from helpers.tiny_encoder import LEARN_FLAGS, TOPICS, drawn, write_encoder, write_table

import haltwise as hw
from haltwise.experiments import timing
from haltwise.models.encoder.trained_on import trained_on
from haltwise.reporting.overview import shipped

pytestmark = pytest.mark.slow

FINETUNE = ("finetune", "base", "--task", "train.csv", "--out", "run", "--max-drop", 0.03, *LEARN_FLAGS)
NEW = drawn(3300)[2500:]


def noisy(rng, rows):
    """Two classes, whose later loops add next to nothing."""
    labels = rng.integers(2, size=rows)
    lead = 0.9 + rng.normal(size=(rows, 1)) + np.array([-0.2, -0.1, -0.05, 0, 0, 0])
    lead += rng.normal(size=(rows, 6)) * [0.5, 0.35, 0.25, 0.1, 0.05, 0]
    logits = np.stack([0 * lead, 2 * lead * (2 * labels[:, None] - 1)], -1)
    return hw.Trajectories.from_arrays(logits, labels=labels)


@pytest.mark.usefixtures("in_copy")
def test_the_first_screen_and_the_terminal_give_what_can_be_shipped(cli):
    printed = cli(*FINETUNE, "--verbose").out
    run = hw.report("run").runs[0]
    page = Path("run/report.html").read_text(encoding="utf-8")
    first_screen = text_of("run").partition("Policies")[0]
    test = run.policy.test
    for figure in (
        str(hw.Policy.load("run/policy.json")),
        f"{test.accuracy_interval.low:.1%} to {test.accuracy_interval.high:.1%}",
        "full depth; with 95% confidence",
        f"{run.timing.speedup:.2f}×",
        "Worst class",
        f"{run.training_rows:,} trained",
        f"{run.test_rows:,} tested",
    ):
        assert figure in printed and figure in first_screen
    lead = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    (mark,) = (row for row in lead["datasets"]["rows"] if "mark" in row)
    assert "certified policy" in mark["mark"] and f"{test.depth:.2f}" in mark["mark"]


@pytest.mark.parametrize("seed", range(4))
def test_the_headline_is_about_the_policy_that_validation_chose(seed, tmp_path, no_pages):
    rng = np.random.default_rng(seed)
    validation, test = noisy(rng, 798), noisy(rng, 250)
    depth = hw.calibrate(validation).depths(test).mean()
    summary = hw.report((validation, test), out=tmp_path)
    assert (f"{depth:.2f} of 6" if depth < 6 else "no early exit") in summary.headline
    assert "fixed depth" not in summary.finding


def test_a_high_confidence_is_not_rounded_to_certainty(tmp_path, no_pages):
    records = planted(0), planted(1)
    summary = hw.report(records, out=tmp_path, max_drop=0.05, confidence=0.999)
    (facts,) = shipped(summary.only_run)
    assert "with 99.9% confidence" in facts.values["Reference"]


@pytest.mark.usefixtures("in_copy")
def test_agreement_is_not_called_accuracy(cli):
    Path("texts.txt").write_text("\n".join(text for text, _ in NEW), encoding="utf-8")
    short = "--set=train.steps=2", "--set=analysis.fit_gates=false", "--max-drop", 0.05
    printed = cli(
        "finetune", "run", "--task", "texts.txt", "--heads-only", "--verbose", "--out", "out", *short
    ).out
    for text in (printed, text_of("out")):
        assert "Test agreement" in text and not re.search(r"\baccurate\b|Test accuracy|accuracy is \d", text)


@pytest.fixture
def with_mistakes(in_copy, cli):
    """An evaluation by absolute paths, whose policy stops too early. Every text has a secret."""
    rows = [(f"{text} secret{number}", label) for number, (text, label) in enumerate(NEW)]
    table = write_table(Path("new.csv"), rows).resolve()
    write_encoder(Path("model"), id2label=dict(enumerate(TOPICS)))
    return (
        "evaluate",
        Path("model").resolve(),
        "--task",
        table,
        "--out",
        Path("out").resolve(),
        "--mean-depth",
        1,
    )


def holding(folder, words):
    return {
        path.name
        for path in Path(folder).rglob("*")
        if path.is_file() and words.encode() in path.read_bytes()
    }


def test_only_one_named_file_holds_texts_and_a_flag_embeds_them(cli, with_mistakes):
    assert "mistakes.csv" in cli(*with_mistakes).out
    assert holding("out", "secret") == {"mistakes.csv"}
    assert not holding("out", str(Path.cwd()))
    with Path("out/mistakes.csv").open(encoding="utf-8-sig") as file:
        text = next(csv.DictReader(file))["input"]
    assert cli("report", "out", "--embed-texts").code == 0 and text in text_of("out")
    assert cli("report", "out").code == 0 and holding("out", "secret") == {"mistakes.csv"}


@pytest.mark.usefixtures("in_copy")
def test_a_model_and_its_export_hold_no_texts_hashes_or_paths(cli, fine_tuned):
    assert cli(*FINETUNE).code == cli("export", Path("run").resolve(), "--out", "onnx", "--int8").code == 0
    shared = [*Path("run/model").iterdir(), *Path("onnx").iterdir(), *Path("run/figures").iterdir()]
    shared += [Path("run", name) for name in ("report.html", "summary.json", "policy.json")]
    hashes = trained_on(Path("run/model"))
    assert len(hashes) > 1000
    secrets = [text.encode() for text, _ in drawn(2500) if len(text) > 30]
    secrets += [str(Path.cwd()).encode(), bytes(fine_tuned), hashes[:2].tobytes(), str(hashes[0]).encode()]
    for path in shared:
        content = path.read_bytes()
        assert not [secret for secret in secrets if secret in content], path


@pytest.mark.usefixtures("in_copy", "quick")
def test_timing_runs_a_small_share_of_a_slow_jobs_rows(cli, monkeypatch):
    monkeypatch.setattr(timing, "ALWAYS_AFFORDABLE", 0)
    monkeypatch.setattr("haltwise.experiments.sources.existing.FEWEST_TIMED_ROWS", 1)
    table = write_table(Path("new.csv"), NEW)
    found = cli("evaluate", "run", "--task", table, "--out", "out", "--max-drop", 0.05, "--json").json[
        "timing"
    ]
    assert 0 < found["rows"] * timing.passes(2, found["repeats"]) <= timing.SHARE * len(NEW)
