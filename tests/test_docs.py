"""The manual's quick commands and snippets run as they are printed."""

import json
import os
import re
import runpy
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
from helpers.tiny_encoder import TOPICS, drawn, write_encoder, write_table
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


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a page's blocks in order, with the Python ones sharing their names.

    `edit` may shorten a block, or drop it. Where output follows a block, its headings must be printed.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run_page(page, edit=lambda code: code, **given):
        names, printed = {"__name__": "snippet", **given}, ""
        for language, code in blocks(page):
            if language == "text" and printed:
                assert set(headings(code)) <= set(headings(printed)), printed
            capfd.readouterr()
            if language == "python":
                exec(edit(code), names)
            elif language == "sh":
                subprocess.run(["sh", "-ec", edit(code)], check=True)
            printed = capfd.readouterr().out
        return names

    return run_page


def headings(output):
    """The words of the line above each table's rule."""
    return [tuple(line.split()) for line in re.findall(r"^(.*)\n ?─+ ?$", output, re.M)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_page_of_options_is_what_the_code_describes():
    page = runpy.run_path(str(ROOT / "docs/make_options.py"))["page"]()
    assert page == (ROOT / "docs/options.md").read_text(encoding="utf-8"), "run python docs/make_options.py"
    flags = re.findall(r"--\S+", (ROOT / "tests/flags.txt").read_text(encoding="utf-8"))
    keys = [key.rpartition(".")[2] for key in dotted_keys(RunSettings) if "." in key]
    assert [name for name in (*flags, *keys) if f"| `{name}` |" not in page] == []


def test_the_manuals_grid_is_a_recipe(tmp_path):
    grid = next(code for language, code in blocks("studies.md") if language == "toml")
    (tmp_path / "grid.toml").write_text(grid, encoding="utf-8")
    assert len(plan_runs(read_recipe(str(tmp_path / "grid.toml")))) == 3 * 2 * (1 + 2)


@pytest.mark.slow
def test_the_page_on_studies(run, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shorter = "examples/extension.py --set train.steps=20"
    # Its one block of Python is an excerpt of that example.
    run(
        "studies.md",
        lambda code: code.replace("examples/extension.py", shorter) if "haltwise" in code else "",
    )
    assert (tmp_path / "runs/extension/report.html").exists()


@pytest.mark.slow
def test_the_tutorial(run, tmp_path):
    short = "study quick --set train.steps=20 --set task.validation_examples=400 --set task.test_examples=400"
    names = run("tutorial.md", lambda code: code.replace("study quick", short))
    assert len(names["test"]) == 400
    assert (tmp_path / "harder.safetensors").exists()


@pytest.mark.slow
def test_the_page_on_your_own_model(run, tmp_path):
    shutil.copy(ROOT / "examples" / "my_signals.py", tmp_path)
    old, new = toy.inputs(600).split(300)
    given = {"module": toy.Toy(), "inputs": old, "labels": old[:, :4].argmax(1)}
    names = run("your-model.md", **given, new_inputs=new, new_labels=new[:, :4].argmax(1))
    assert names["log"].step[-1] == 200 and len(names["predictions"].depths) == 300
    out = names["model"].predict(names["bits"][:500], policy=names["policy"])
    assert (out.answers == names["bits"][:500].cumsum(1).numpy() % 2).all(1).mean() > 0.97
    assert out.work.mean() < 0.8 * out.depths.mean()
    assert "snippet:total_variation" in names["val"].readouts
    assert (tmp_path / "policy.json").exists()


def test_the_page_on_extending_quotes_its_example():
    example = (ROOT / "examples" / "extension.py").read_text(encoding="utf-8").splitlines()
    quoted = [line for kind, code in blocks("studies.md") if kind == "python" for line in code.splitlines()]
    assert quoted and set(quoted) <= set(example)


def test_the_readouts_page(run, tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 60, 4, 3))
    val, test = (hw.Trajectories.from_arrays(each, labels=np.arange(60) % 3, hidden=each) for each in values)
    names = run("readouts.md", val=val, test=test)
    assert names["gate"].name in names["comparison"].frontiers


def test_the_readmes_snippet(tmp_path, monkeypatch):
    (code,) = (code for language, code in blocks("../README.md") if language == "python")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["policy"].calibration["certified"]
    assert names["policy"].depths(names["test"]).mean() < 4 and names["test"].correct[:, -1].mean() > 0.9
    assert (tmp_path / "runs/mine/report.html").exists()


@pytest.mark.slow
def test_the_readmes_way_from_a_csv_to_an_exported_classifier(run, tmp_path):
    def only_that_block(code):
        shortened = code.replace("--out runs/tickets", "--out runs/tickets --set train.steps=20")
        return shortened + "haltwise predict tickets-onnx tickets.csv > answers" if "tickets" in code else ""

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run("../README.md", only_that_block)
    rows, answers = ((tmp_path / name).read_text(encoding="utf-8") for name in ("tickets.csv", "answers"))
    assert answers.count("\n") == rows.count("\n")


def test_the_page_on_tables_shows_what_is_printed(write, tmp_path, monkeypatch):
    (_, table), (_, printed) = blocks("tables.md")
    monkeypatch.chdir(tmp_path)
    task = Classification(path=write("tickets.csv", table).name)
    assert printed == f"haltwise: {describe_rows(task.table, task.table.labels())}\n"


def test_both_example_files_of_questions_are_the_same_questions(tmp_path):
    posed = []
    for language, code in (each for each in blocks("language-models.md") if each[0] in ("csv", "json")):
        (file := tmp_path / f"questions.{language}").write_text(code, encoding="utf-8")
        posed.append(
            [(q.prompt(), q.choices, q.answer) for q in format_whole_file(file, QuestionOptions()).questions]
        )
    assert posed[0] == posed[1]
    assert [answer for *_, answer in posed[0]] == [1, 1]


@pytest.mark.slow
def test_the_generation_page(run, tmp_path):
    names = run("generation.md")
    assert names["answer"].depths[0] == 6
    assert names["record"].loss.mean(0).argmin() == 5


@pytest.mark.slow
def test_the_page_on_language_models_with_a_tiny_one_and_made_up_questions(run, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", "ouro", max_position_embeddings=2048)
    write_arc(tmp_path / "data")
    write_questions(tmp_path / "questions.csv")
    write_questions(tmp_path / "new.csv", 3, labelled=False)

    def local(code):
        if "exits=[" in code:  # from here on, the page needs a Llama
            return code
        code = code.replace("--task arc_easy", "--task arc_easy --data data").replace(
            "arc_easy,mmlu", "arc_easy"
        )
        return code.replace(SMOLLM2, "checkpoint")

    names = run("language-models.md", local)
    assert names["scores"].shape[1] == 2
    assert len((tmp_path / "answers.csv").read_text(encoding="utf-8").splitlines()) == 1 + 3
    assert all((tmp_path / "runs" / name / "report.html").exists() for name in ("arc", "mine", "paper-ouro"))


@pytest.mark.slow
def test_the_pages_on_fine_tuning_and_deployment_with_a_tiny_model(run, tmp_path):
    write_encoder(tmp_path / "bare", "bert", "AutoModel", spread=0.1)
    write_encoder(tmp_path / "classifier", "bert")
    rows = drawn(400)
    write_table(tmp_path / "train.csv", rows[:300])
    write_table(tmp_path / "test.csv", rows[300:])
    for name in ("sentences.txt", "texts.txt"):
        (tmp_path / name).write_text("\n".join(text for text, _ in rows), encoding="utf-8")

    def local(code):
        code = re.sub(r"sentence-transformers/\S+", "bare --set train.steps=20", code)
        code = re.sub(r"distilbert/\S+", "classifier --set train.steps=20", code)
        return re.sub(r'"(tokenizer.json|model.onnx)"', r'"tickets-onnx/\1"', code)

    assert run("finetune.md", local)["out"].answers[0] in TOPICS
    assert sorted(run("deploy.md", local)["classes"]) == sorted(TOPICS)


def test_the_page_on_deployment_quotes_an_exported_readme():
    (code,) = (code for language, code in blocks("deploy.md") if language == "python")
    assert code == TEXTS.substitute(example='"A first text", "Another"', types="", show=code.splitlines()[-1])


@pytest.mark.slow
def test_the_page_on_speeding_up_with_a_few_made_up_inputs(run, write, tmp_path):
    texts = [f"Ada paid {number} pounds in Paris" for number in range(30)]
    write("reviews.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    write("queries.jsonl", "\n".join(json.dumps({"query": text, "documents": texts[:7]}) for text in texts))
    write("sentences.txt", "\n".join(texts))
    run("speedup.md")
    assert hw.pipeline("fast")("It was lovely")[0]["label"] == "POSITIVE"
    assert hw.pipeline("ranker").rank("Who wrote Emma?", ["No.", "Austen wrote Emma."])[0]["corpus_id"] == 1
    found = hw.pipeline("tagger")("Ada lives in Paris", aggregation_strategy="simple")
    assert [each["entity_group"] for each in found] == ["PER", "LOC"]
    assert hw.pipeline("router")("I was charged twice")["labels"][0] == "billing"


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
