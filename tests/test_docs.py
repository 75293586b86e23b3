"""The manual's quick commands and snippets run as they are printed."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import toy
from helpers.made_up import write_arc, write_questions
from helpers.questions import format_whole_file
from helpers.tiny_lm import write_checkpoint

import haltwise as hw
from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe
from haltwise.experiments.settings import RunSettings
from haltwise.inference.export.readme import TEXTS
from haltwise.tasks.classification import Classification
from haltwise.tasks.options import QuestionOptions
from haltwise.tasks.tables.labels import describe_rows
from haltwise.utils.config import dotted_keys

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def blocks(page):
    return re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S
    )


def run(page, folder, monkeypatch, edit=lambda code: code, **given):
    """In order, with the Python blocks sharing their names. `edit` may shorten a block, or drop it."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    names = {"__name__": "snippet", **given}
    for language, code in blocks(page):
        if language == "python":
            exec(edit(code), names)
        elif language == "sh":
            subprocess.run(["sh", "-ec", edit(code)], check=True)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    listed = set()
    for table, text in re.findall(r"^### (?:Top level|`\[(\w+)\]`)\n(.*?)(?=^#|\Z)", manual, re.M | re.S):
        keys = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", text, re.M)))
        listed |= {table, *(f"{table}.{key}" for key in keys)} if table else set(keys)
    assert listed == {*dotted_keys(RunSettings), "description", "extends", "paper"}


def test_the_manuals_grid_is_a_recipe(tmp_path):
    grid = next(code for language, code in blocks("recipes.md") if language == "toml")
    (tmp_path / "grid.toml").write_text(grid, encoding="utf-8")
    assert len(plan_runs(read_recipe(str(tmp_path / "grid.toml")))) == 3 * 2 * (1 + 2)


def test_the_manuals_dry_run(cli):
    command = next(code for language, code in blocks("recipes.md") if language == "sh")
    runs = cli(*shlex.split(command)[1:], "--json").json["runs"]
    assert [run["steps"] for run in runs] == [2000] * 6


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    short = "study quick --set train.steps=20 --set task.validation_examples=400 --set task.test_examples=400"
    names = run("tutorial.md", tmp_path, monkeypatch, lambda code: code.replace("study quick", short))
    assert len(names["test"]) == 400
    assert (tmp_path / "harder.safetensors").exists()


@pytest.mark.slow
def test_your_own_arrays_and_signal(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "my_signals.py", tmp_path)
    # The adapter's block is an excerpt of an example, which has a test of its own.
    names = run("your-model.md", tmp_path, monkeypatch, lambda code: "" if "check_adapter" in code else code)
    assert "snippet:total_variation" in names["val"].readouts
    assert (tmp_path / "policy.json").exists()


def test_the_page_on_extending_quotes_its_example():
    example = (ROOT / "examples" / "extension.py").read_text(encoding="utf-8").splitlines()
    quoted = [line for kind, code in blocks("extending.md") if kind == "python" for line in code.splitlines()]
    assert quoted and set(quoted) <= set(example)


def test_the_readouts_page(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(2, 60, 4, 3))
    val, test = (hw.Trajectories.from_arrays(each, labels=np.arange(60) % 3, hidden=each) for each in values)
    names = run("readouts.md", tmp_path, monkeypatch, val=val, test=test)
    assert names["gate"].name in names["comparison"].frontiers


def test_the_readmes_snippet(tmp_path, monkeypatch):
    (code,) = (code for language, code in blocks("../README.md") if language == "python")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["policy"].calibration["certified"]
    assert names["policy"].depths(names["test"]).mean() < 4 and names["test"].correct[:, -1].mean() > 0.9
    assert (tmp_path / "runs/mine/report.html").exists()


@pytest.mark.slow
def test_the_readmes_way_from_a_csv_to_an_exported_classifier(tmp_path, monkeypatch):
    def only_that_block(code):
        shortened = code.replace("--out runs/tickets", "--out runs/tickets --set train.steps=20")
        return shortened + "haltwise predict tickets-onnx tickets.csv > answers" if "tickets" in code else ""

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run("../README.md", tmp_path, monkeypatch, only_that_block)
    rows, answers = ((tmp_path / name).read_text(encoding="utf-8") for name in ("tickets.csv", "answers"))
    assert answers.count("\n") == rows.count("\n")


def test_the_page_on_tables_shows_what_is_printed(write, tmp_path, monkeypatch):
    (_, table), (_, printed) = blocks("tables.md")
    monkeypatch.chdir(tmp_path)
    task = Classification(path=write("tickets.csv", table).name)
    assert printed == f"haltwise: {describe_rows(task.table, task.table.labels())}\n"


def test_both_example_files_of_questions_are_the_same_questions(tmp_path):
    posed = []
    for language, code in blocks("questions.md"):
        (file := tmp_path / f"questions.{language}").write_text(code, encoding="utf-8")
        posed.append(
            [(q.prompt(), q.choices, q.answer) for q in format_whole_file(file, QuestionOptions()).questions]
        )
    assert posed[0] == posed[1]
    assert [answer for *_, answer in posed[0]] == [1, 1]


@pytest.mark.slow
def test_the_pretrained_page(tmp_path, monkeypatch):
    names = run("pretrained.md", tmp_path, monkeypatch)
    assert names["scores"].shape == (4, 2)
    assert names["depth"] == hw.Policy("margin", 1.0).depths(names["record"])[-1]


@pytest.mark.slow
def test_the_generation_page(tmp_path, monkeypatch):
    names = run("generation.md", tmp_path, monkeypatch)
    assert names["answer"].depths[0] == 6
    assert names["record"].loss.mean(0).argmin() == 5


@pytest.mark.slow
def test_the_evaluate_page_with_a_tiny_model_and_made_up_questions(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "checkpoint", "ouro", max_position_embeddings=2048)
    write_arc(tmp_path / "data")
    write_questions(tmp_path / "questions.csv")
    write_questions(tmp_path / "new.csv", 3, labelled=False)

    def local(code):
        if "--out runs/paper-ouro" in code:
            return code.splitlines()[0]  # the next line downloads Ouro
        code = code.replace("--task arc_easy", "--task arc_easy --data data").replace(
            "arc_easy,mmlu", "arc_easy"
        )
        return code.replace(SMOLLM2, "checkpoint")

    run("evaluate.md", tmp_path, monkeypatch, local)
    assert len((tmp_path / "answers.csv").read_text(encoding="utf-8").splitlines()) == 1 + 3
    assert all((tmp_path / "runs" / name / "report.html").exists() for name in ("arc", "mine", "paper-ouro"))


def test_the_reproductions_verdicts_are_its_summarys():
    summary = json.loads((ROOT / "docs" / "laptop-summary.json").read_text(encoding="utf-8"))
    page = (ROOT / "docs" / "reproduction.md").read_text(encoding="utf-8")
    verdicts = {
        experiment["name"]: {claim["id"]: claim["status"] for claim in experiment["claims"]}
        for experiment in summary["experiments"]
    }
    main = verdicts.pop("mano") | {"C9": verdicts["parity"]["C9"]}
    assert dict(re.findall(r"^\| (C\d) \|.*\| ([a-z ]+) \|$", page, re.M)) == main
    for name, found in verdicts.items():
        assert f"| {name} | {' | '.join(found[f'C{number}'] for number in '1234568')} |" in page


def test_the_page_on_deployment_quotes_an_exported_readme():
    (code,) = (code for language, code in blocks("deploy.md") if language == "python")
    assert code == TEXTS.substitute(example='"A first text", "Another"', types="", show=code.splitlines()[-1])


@pytest.mark.slow
def test_the_page_on_speeding_up_with_a_few_made_up_inputs(write, tmp_path, monkeypatch):
    texts = [f"Ada paid {number} pounds in Paris" for number in range(30)]
    write("reviews.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    write("queries.jsonl", "\n".join(json.dumps({"query": text, "documents": texts[:7]}) for text in texts))
    write("sentences.txt", "\n".join(texts))
    run("speedup.md", tmp_path, monkeypatch)
    assert hw.pipeline("fast")("It was lovely")[0]["label"] == "POSITIVE"
    assert hw.pipeline("ranker").rank("Who wrote Emma?", ["No.", "Austen wrote Emma."])[0]["corpus_id"] == 1
    found = hw.pipeline("tagger")("Ada lives in Paris", aggregation_strategy="simple")
    assert [each["entity_group"] for each in found] == ["PER", "LOC"]
    assert hw.pipeline("router")("I was charged twice")["labels"][0] == "billing"


def test_the_page_on_positions(tmp_path, monkeypatch):
    names = run("positions.md", tmp_path, monkeypatch)
    out = names["model"].predict(names["bits"][:500], policy=names["policy"])
    assert (out.answers == names["labels"][:500].numpy()).all(1).mean() > 0.97
    assert out.work.mean() < 0.8 * out.depths.mean()


def test_the_page_on_training(tmp_path, monkeypatch):
    inputs = toy.inputs(200)
    given = {"module": toy.Toy(), "inputs": inputs, "labels": inputs[:, :4].argmax(1)}
    names = run(
        "training.md", tmp_path, monkeypatch, lambda code: code.replace("steps=200", "steps=3"), **given
    )
    assert names["log"].step == (3,) and names["logits"].grad.any()


@pytest.mark.slow
def test_the_equilibrium_example_reaches_torchdeqs_fixed_point():
    torchdeq = pytest.importorskip("torchdeq")
    example = runpy.run_path(str(ROOT / "examples" / "equilibrium.py"))
    module, (points, _) = example["module"], example["rings"](200)
    solver = torchdeq.get_deq(f_solver="broyden", f_max_iter=100, f_tol=1e-6).eval()
    with torch.no_grad():
        injected, start = module.start(points)
        (*_, theirs), _ = solver(lambda z: module.step((injected, z), 0)[1], start)
    module.loops = 150
    record = hw.Model(module).record(points)
    np.testing.assert_allclose(record.hidden[:, -1], theirs, atol=1e-3)
    assert record.signal("residual")[:, -1].max() < 1e-4
