"""The manual's quick commands and snippets run as they are printed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from haltwise.study.plan import RunSettings, plan_runs
from haltwise.study.recipe import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S
    )


def run(page, folder, monkeypatch, edit=lambda code: code):
    """In order, with the Python blocks sharing their names. `edit` may shorten a block, or drop it."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    names = {"__name__": "snippet"}
    for language, code in blocks(page):
        if language == "python":
            exec(edit(code), names)
        else:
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
    sections = RunSettings.model_json_schema()["$defs"].values()
    assert [
        key for section in sections for key in section["properties"] if not re.search(rf"\b{key}\b", manual)
    ] == []


def test_the_manuals_grid_is_a_recipe(tmp_path):
    grid = next(code for language, code in blocks("recipes.md") if language == "toml")
    (tmp_path / "grid.toml").write_text(grid, encoding="utf-8")
    assert len(plan_runs(read_recipe(str(tmp_path / "grid.toml")))) == 3 * 2 * (1 + 2)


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


def test_the_reproductions_summary_is_of_the_whole_laptop_recipe():
    summary = json.loads((ROOT / "docs" / "laptop-summary.json").read_text(encoding="utf-8"))
    planned = plan_runs(read_recipe("laptop"))
    assert [(run["name"], run["status"]) for run in summary["runs"]] == [
        (r.name, "finished") for r in planned
    ]
    for experiment in summary["experiments"]:
        settings = next(run.settings for run in planned if run.experiment == experiment["name"])
        assert experiment["settings"] == settings.model_dump(mode="json", exclude={"seed", "objective"})
