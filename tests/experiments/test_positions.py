"""A study of positions that stop apart."""

from types import SimpleNamespace

import numpy as np
import pytest

import haltwise as hw
from haltwise.experiments.methods import compare_methods
from haltwise.experiments.results import PositionResults, RuleRuns, RunPoints
from haltwise.experiments.variants import AnalysedRun, Experiment, Variant
from haltwise.reporting.page import page_of
from haltwise.reporting.pieces import Figure
from haltwise.tasks.mano import Mano
from haltwise.training.objectives import OBJECTIVES

pytestmark = pytest.mark.slow

RECIPE = """
[task]
name = "mano"
modulus = 3
difficulty = [1, 2]
harder = [3, 3]
targets = "each"
validation_examples = 300
test_examples = 300

[model]
loops = 3
layers = 1
width = 16

[objective]
per_position = true

[train]
steps = 60
batch = 32
warmup = 0
lr = 0.02

[analysis]
max_drop = 0.2
"""


def study(folder, text=RECIPE, **overrides):
    (folder / "recipe.toml").write_text(text, encoding="utf-8")
    return hw.study(folder / "recipe.toml", out=folder / "out", overrides=overrides, workers=1)


def test_each_token_of_mano_has_its_sub_expressions_value_and_size():
    examples = Mano(modulus=7, difficulty=(1, 5), targets="each", test_examples=50).split("test")
    for row, length in enumerate(examples.lengths):
        stack, expected = [], []
        for token in examples.tokens[row, : length - 1].tolist():
            stack.append((token, 0))
            while len(stack) > 2 and stack[-1][0] < 7 and stack[-2][0] < 7:
                (operator, _), (a, first), (b, second) = stack[-3:]
                stack[-3:] = [([a + b, a - b, a * b][operator - 7] % 7, first + second + 1)]
            expected.append(stack[-1])
        found = zip(examples.targets[row, :length], examples.position_difficulty[row], strict=False)
        assert list(found) == [*expected, expected[-1]]


def test_a_run_leaves_a_certified_policy_that_does_what_its_report_says(tmp_path):
    summary = study(tmp_path)
    folder = tmp_path / "out/fixed-uniform-positions-seed0"
    policy, found = hw.Policy.load(folder / "position-policy.json"), summary.positions
    assert policy.per_position and found.statement in summary.finding
    task = Mano(modulus=3, difficulty=(1, 2), harder=(3, 3), targets="each", test_examples=300)
    examples = task.split("test")
    out = hw.load(folder).predict(examples, policy=policy)
    right = ((out.answers == examples.targets) | ~out.mask).all(1)
    assert found.certified.accuracy == pytest.approx([right.mean()], abs=1e-4)
    assert found.certified.work == pytest.approx([np.average(out.work, weights=examples.lengths)], abs=1e-3)
    assert found.training_work < 60 * 32 * 3
    assert "coloured by each position" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_study_of_several_methods_leads_with_their_comparison(tmp_path):
    grid = '[[grid]]\nobjective.kind = ["fixed", "random"]\n'
    summary = study(tmp_path, RECIPE + grid)
    page = page_of(summary)
    first = next(each for part in page.parts for each in part.pieces() if isinstance(each, Figure))
    assert first.name == "methods" and "random depths, per position" in summary.headline
    assert "fixed-uniform-positions" in (tmp_path / "out/figures/method-rules.csv").read_text(
        encoding="utf-8"
    )


def test_positions_need_an_answer_at_each_token(tmp_path):
    with pytest.raises(hw.InputError, match='targets = "each"'):
        study(tmp_path, **{"task.targets": "all"})


def test_a_text_model_trains_and_is_measured_per_position(tmp_path):
    words = np.random.default_rng(0).choice(["a", "red", "fox", "runs", "far"], (12, 300))
    (tmp_path / "text.txt").write_text("\n".join(map(" ".join, words)), encoding="utf-8")
    task = '[task]\nname = "text"\npath = "text.txt"\nvocabulary = 270\nheld_out_texts = 2\n'
    rest = RECIPE[RECIPE.index("[model]") :]
    found = study(tmp_path, task + rest, **{"model.block": 16, "train.steps": 20, "train.batch": 8})
    rules = found.positions.rules
    assert rules["top1"].test.work[0] == 3 and rules["top1"].test.work[-1] < 2
    assert rules["top1"].test.accuracy[0] == pytest.approx(found.accuracy, abs=2e-3)


def variant(kind, name, own, per_position=False, **rules):
    """Each rule is a list of (work, accuracy)."""

    def runs(points):
        work, accuracy = zip(*points, strict=True)
        measured = RunPoints(work=work, accuracy=accuracy, error=(0.001,) * len(work))
        return RuleRuns(validation=measured, test=measured)

    measured = {rule: runs(points) for rule, points in ({"fixed": [(1, 0.5)]} | rules).items()}
    analysis = SimpleNamespace(loops=4, positions=PositionResults(own=own, rules=measured, training_work=1))
    objective = OBJECTIVES[kind](per_position=per_position)
    settings = SimpleNamespace(objective=objective, model=SimpleNamespace(method=""))
    return Variant([AnalysedRun(name, "", name, settings, analysis)])


def test_methods_are_diagnosed_at_the_baselines_budget():
    good, poor = [(2, 0.9), (4, 0.9)], [(4, 0.9)]
    variants = [
        variant("fixed", "baseline", "top1", per_position=True, top1=good),
        variant("oracle", "bad rule", "halt", halt=poor, top1=good),
        variant("oracle", "worse rule", "halt", halt=[(4, 0.6)], top1=good),
        variant("gate", "bad trajectory", "gate", gate=poor, top1=poor),
    ]
    found = compare_methods(Experiment("", "", variants))
    assert found.budget == pytest.approx(2.2)
    verdicts = {each.variant: each.bottleneck for each in found.methods}
    assert verdicts == {"baseline": "none", "bad rule": "readout", "bad trajectory": "trajectory"}
    assert found.methods[1].own.mean == pytest.approx(0.5 + 0.4 * 1.2 / 3)


def test_a_method_that_needs_more_than_the_budget_is_shown_as_it_runs():
    variants = [
        variant("fixed", "baseline", "top1", per_position=True, top1=[(1.5, 0.9)]),
        variant("act", "stops too soon", "act", act=[(1.2, 0.7)]),
        variant("act", "accurate", "act", act=[(4, 0.9), (2.5, 0.895), (2.2, 0.8)]),
    ]
    _, act = compare_methods(Experiment("", "", variants)).methods
    assert (act.variant, act.needs.mean, act.reaches.mean) == ("accurate", 2.5, 0.895)
    assert act.own.mean == pytest.approx(0.5 + 0.395 * 0.65 / 1.5)
