"""The networks in examples/routers, and the study that compares them with the objectives."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import haltwise as hw
from haltwise.models.registry import MODELS
from haltwise.tasks.mano import Mano
from haltwise.training.objectives import OBJECTIVES

FOLDER = Path(__file__).parents[1] / "examples/routers"
NAMES = ["mod", "mor-expert", "mor-token", "loopformer"]


@pytest.fixture(autouse=True)
def methods(registered_routers):
    return registered_routers


def network(name, **settings):
    torch.manual_seed(0)
    sizes = {"loops": 5, "layers": 2, "width": 16, "heads": 2, "positions": "rope", "weight_std": 0.3}
    family = MODELS[name](**sizes, embedding_std=1, **settings)
    return family.build(vocabulary=9, classes=8, gate=None).eval()


def expressions():
    examples = Mano(modulus=5, difficulty=(2, 4), targets="each", test_examples=12).split("test")
    examples.tokens[:, 0] = 8  # two equal tokens at the start would tie in top-k
    return examples


def run(model, inputs, loops=5):
    state = model.start(inputs)
    for loop in range(1, loops + 1):
        state = model.step(state, loop)
    return model.observe(state, ("logits",))


def plain_block(model, index, x, taken):
    """One row's states [L, D] after a block that only the `taken` ones enter."""
    out = x[taken][None]
    for layer in model.layers_of(index) if taken.any() else ():
        rope = model.parts.rope_cos_sin[: len(x)][taken]
        out = layer.finish(out, layer.attend(layer.project(out), rope, None))
    return x.index_put((taken,), out[0])


def picked(model, scores, candidates, share):
    if not model.training:
        return candidates & (scores.sigmoid() >= 0.5)
    best = scores.where(candidates, -math.inf).topk(max(1, math.floor(share * len(scores) + 1e-6))).indices
    return torch.zeros_like(candidates).index_fill(0, best, True)


def plain_depths(model, x, everyone):
    for index in range(5):
        if index % 2 == 0:
            x = plain_block(model, index, x, everyone)
            yield x, everyone
            continue
        scores = model.routers[index // 2](x)[:, 0]
        taken = picked(model, scores, everyone, 0.125)
        x = x + scores.sigmoid()[:, None] * (plain_block(model, index, x, taken) - x)
        yield x, taken


def plain_expert(model, x, everyone):
    yield (x := plain_block(model, 0, x, everyone)), everyone
    taken = everyone
    for router, share in zip(model.routers, (1, 2 / 3, 1 / 3), strict=True):
        scores = router(x)[:, 0]
        taken = picked(model, scores, taken, share) if share < 1 else taken
        x = x + 0.1 * (taken * scores.sigmoid())[:, None] * plain_block(model, 1, x, taken)
        yield x, taken
    yield plain_block(model, 2, x, everyone), everyone


def plain_token(model, x, everyone):
    yield (first := plain_block(model, 0, x, everyone)), everyone
    weight, depth = model.router(first).softmax(-1).max(-1)
    x = first
    for recursion in range(3):
        x = plain_block(model, 1, x, depth >= recursion)
        yield x, depth >= recursion
    yield plain_block(model, 2, first + weight[:, None] * x, everyone), everyone


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "plain"), [("mod", plain_depths), ("mor-expert", plain_expert), ("mor-token", plain_token)]
)
def test_a_router_equals_its_description_run_a_row_at_a_time(name, plain, training):
    model, inputs = network(name).train(training), expressions()
    seen = run(model, inputs)
    for row, length in enumerate(inputs.lengths):
        x = model.parts.embedding(torch.tensor(inputs.tokens[row, :length]))
        states, taken = zip(*plain(model, x, torch.ones(length, dtype=torch.bool)), strict=True)
        torch.testing.assert_close(seen["logits"][row, :length], model.head(states[-1]), atol=1e-4, rtol=1e-4)
        assert seen["work"][row].item() == pytest.approx(torch.stack(taken).sum().item() / length)
    assert seen["work"].mean() < 5


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_later_token_cannot_change_an_earlier_output(name):
    def change(model):
        inputs = expressions()
        before = run(model, inputs)["logits"]
        inputs.tokens[:, 3:] = (inputs.tokens[:, 3:] + 1) % 9
        return (before - run(model, inputs)["logits"])[:, :3].abs().max()

    model = network(name)
    assert change(model) < 1e-4
    if name in ("mod", "mor-expert"):
        assert change(model.other_routes()["top-k, which sees later tokens"]) > 1e-2


def test_the_routers_losses(methods):
    scores, chosen = torch.tensor([[0, math.log(3), 9]]), torch.tensor([[True, False, False]])
    loss = methods.mixture_of_depths.imitation_loss(scores, chosen, torch.tensor([[True, True, False]]))
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2)
    # Both tokens choose the first of three depths, with chances of 1/2 and 3/4.
    logits = torch.tensor([[2.0, 1, 1], [6, 1, 1]]).log()
    loss = network("mor-token", balance=0.1, z_loss=1).router_loss(logits)
    assert loss.item() == pytest.approx(0.1 * 3 * 5 / 8 + (math.log(4) ** 2 + math.log(8) ** 2) / 2)


def test_each_of_loopformers_budgets_is_a_pass_of_its_own():
    model, inputs = network("loopformer"), expressions()
    state, seen = model.start(inputs), run(model, inputs, loops=2)
    halves, fifths = (model.head(model.run(state, [size, size])) for size in (1 / 2, 1 / 5))
    torch.testing.assert_close(seen["logits"][seen["mask"]], halves)
    assert not torch.allclose(halves, fifths, atol=1e-3) and seen["work"].tolist() == [2] * 12


def test_loopformers_short_pass_and_its_losses(methods):
    schedules = {tuple(round(4 * size) for size in methods.loopformer.short_schedule(4)) for _ in range(300)}
    assert schedules == {(4,), (1, 3), (2, 2), (3, 1), (1, 1, 2), (1, 2, 1), (2, 1, 1)}
    model, inputs = network("loopformer").train(), expressions()
    torch.manual_seed(1)
    steps, state = methods.loopformer.short_schedule(5), model.start(inputs)
    short, long = (model.hidden(model.run(state, each)) for each in (steps, [0.2] * 5))
    torch.manual_seed(1)
    seen = run(model, inputs, loops=1)
    torch.testing.assert_close(seen["logits"][seen["mask"]], model.parts.head(short))
    assert seen["extra_loss"][0].item() == pytest.approx(0.1 * (short - long).square().mean().item())
    given = methods.loopformer.Outputs(torch.tensor([[3.0, 3, 2]]), *[None] * 5)
    assert OBJECTIVES["shortcut"]().loss(given)[0].item() == pytest.approx(2.3)


TINY = {
    "grid.seed": [0],
    "task.difficulty": [1, 2],
    "task.validation_examples": 200,
    "task.test_examples": 200,
    "model.loops": 4,
    "model.width": 16,
    "model.inner": 16,
    "train.steps": 12,
    "train.batch": 16,
    "train.warmup": 0,
    "analysis.max_drop": 0.2,
}


@pytest.mark.slow
def test_a_family_that_the_command_imports_keeps_the_recipes_sizes(tmp_path):
    recipe = 'model.width = 16\ntask = { name = "mano", targets = "each" }\n[[grid]]\nmodel.name = "mod"'
    (tmp_path / "r.toml").write_text(recipe, encoding="utf-8")
    command = [
        "study",
        "r.toml",
        "--import",
        FOLDER / "methods.py",
        "--dry-run",
        "--json",
        "--set=train.batch=4",
    ]
    printed = subprocess.check_output([sys.executable, "-m", "haltwise", *command], cwd=tmp_path)
    assert json.loads(printed)["runs"][0]["parameters"] < 200_000


@pytest.mark.slow
def test_the_study_compares_every_method(tmp_path):
    summary = hw.study(FOLDER / "study.toml", out=tmp_path, overrides=TINY, workers=1)
    assert [run.error for run in summary.runs] == [None] * 22
    (experiment,) = summary.experiments
    found = {each.name.partition(", linear")[0]: each for each in experiment.positions.methods}
    assert len(found) == 11 and experiment.positions.baseline == "fixed prior, per position"
    rules = {"ACT": "act", "Depth-Adaptive": "halt", "LoopFormer": "fixed", "Mixture-of-Depths": "its router"}
    assert {name: found[name].rule for name in rules} == rules
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "against work, by method" in page and "Positions by difficulty" in page

    # With ACT, a model freezes each position where that halts, even without a policy.
    out = hw.load(tmp_path / "act-linear-tau0.01-positions-seed0").predict(["+ 1 * 2 3"])
    assert out.position_depths.shape == (1, 6 - 1) and out.work[0] < 4
    with pytest.raises(hw.InputError, match="only at a fixed depth"):
        hw.load(next(tmp_path.glob("loopformer*"))).predict(["+ 1 2"], policy=hw.Policy("top1", 0.5))
    assert np.isfinite(found["LoopFormer"].accuracy).all()
