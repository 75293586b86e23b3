"""Code outside the package adds an objective, a readout, a task and a model family."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import tiny
from helpers.page import text_of

import haltwise as hw
from haltwise.experiments import workers
from haltwise.training.objectives import OBJECTIVES

ROOT = Path(__file__).parents[1]
EXTENSION, RECIPE = (ROOT / "examples" / f"extension.{suffix}" for suffix in ("py", "toml"))


def haltwise(*arguments, stdin=None):
    """In a process of its own, so that this one's registries stay as they are."""
    command = [sys.executable, "-m", "haltwise", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_each_extension_goes_through_a_study_to_the_report(tmp_path):
    done = haltwise("study", RECIPE, "--import", EXTENSION, "--out", tmp_path, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    (experiment,) = json.loads(done.stdout)["experiments"]
    assert (experiment["task"], experiment["difficulty_name"]) == ("largest", "digits")
    assert experiment["settings"]["model"]["name"] == "convolution"
    fixed, focal = experiment["variants"]
    assert (fixed["kind"], focal["kind"]) == ("fixed", "focal")
    assert fixed["training"]["accuracy"] != focal["training"]["accuracy"]
    for variant in (fixed, focal):
        first, *_, last = (loop["mean"] for loop in variant["forced_exits"])
        assert first < 0.7 and last > 0.9  # one loop sees only two of the digits
        assert variant["readouts"]["extension:gini"]["timing"]["speedup"]["n"] == 1
    page = text_of(tmp_path)
    assert all(name in page for name in ("focal", "extension:gini", "largest"))
    assert "digits" in (tmp_path / "figures" / "exits-by-difficulty.svg").read_text(encoding="utf-8").lower()

    run = tmp_path / "focal-uniform-seed0"
    asked = ("predict", run, "--policy", run / "policy.json", "--json")
    answers = json.loads(haltwise(*asked, "--import", EXTENSION, stdin="3 7 1\n9 2\n").stdout)
    assert [row["answer"] for row in answers] == [7, 9]
    without = haltwise(*asked, stdin="3 7 1\n")  # a stored file never causes an import
    assert without.returncode == 2 and "--import" in without.stderr
    assert haltwise("report", tmp_path).returncode == 0  # a page needs none of the code


def test_every_objective_goes_through_a_study_to_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "launch_locally", tiny.in_this_process)
    (tmp_path / "all.toml").write_text(tiny.RECIPE, encoding="utf-8")
    elsewhere = ("distil", "auto", "random")  # for encoders, and for positions
    kinds = {kind: each for kind, each in OBJECTIVES.items() if kind not in elsewhere}
    grid = {"grid.objective.kind": list(kinds)}
    summary = hw.study(tmp_path / "all.toml", out=tmp_path / "out", overrides=grid, device="cpu")
    assert [(run.status, run.error) for run in summary.runs] == [("finished", None)] * len(kinds)
    variants = summary.experiments[0].variants
    assert [each.kind for each in variants] == list(kinds)
    assert len({each.objective for each in variants}) == len({each.name for each in variants}) == len(kinds)
    page = text_of(tmp_path / "out")
    for variant, objective in zip(variants, kinds.values(), strict=True):
        assert variant.objective in page
        assert objective.own_readout in (None, variant.readout)
        assert ("gate" in variant.readouts) == objective.needs_gate


def private_names_of_others(tree):
    """The private names that a module imports or reaches through an attribute, but does not define."""
    nodes = list(ast.walk(tree))
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = imported | ({node.attr for node in attributes} - own)
    return {name for name in used if name.startswith("_") and not name.startswith("__")}


def test_no_module_uses_the_private_names_of_another():
    assert private_names_of_others(ast.parse("from a import _b\nx._c\nself._d = self._d")) == {"_b", "_c"}
    of_libraries = {"_replace", "_asdict", "_exit", "_version"}  # of a named tuple, of os, and of a tensor
    of_libraries |= {"_linear_pointwise", "_reorder_linear_weight"}  # oneDNN's, which have no public form
    found = {
        str(file.relative_to(ROOT)): names
        for file in (ROOT / "src").rglob("*.py")
        if (names := private_names_of_others(ast.parse(file.read_text(encoding="utf-8"))) - of_libraries)
    }
    assert found == {}


@pytest.mark.slow
def test_a_study_compares_every_objective_that_has_labels(tmp_path):
    (recipe := tmp_path / "all.toml").write_text(
        'task = {name = "mano", modulus = 5, difficulty = [1, 2], harder = [3, 3], validation_examples = 60, '
        "test_examples = 60}\nmodel = {layers = 1, width = 8, loops = 3}\ntrain = {steps = 3, batch = 16}\n"
        "analysis.fit_gates = false\nobjective.sampling = 0.7\n"
        '[[grid]]\nobjective.kind = ["fixed", "last", "halt"]\n'
        '[[grid]]\nobjective.kind = "act"\nobjective.tau = [0.01, 0.1]\n',
        encoding="utf-8",
    )
    summary = hw.study(recipe, out=tmp_path / "out", workers=1, device="cpu")
    assert [run.error for run in summary.runs] == [None] * 5
    readouts = {variant.name: variant.readout for variant in summary.experiments[0].variants}
    assert (readouts["halt-linear-uniform"], readouts["act-linear-tau0.1"]) == ("halt", "act")
    assert isinstance(hw.load(tmp_path / "out" / "act-linear-tau0.1-seed0").module, hw.losses.ACT)
