"""`hw.train`, on a user's own model."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import toy
from torch import nn

import haltwise as hw
from haltwise import losses
from haltwise.inference.engine import unroll
from haltwise.training.batching import RowBatch
from haltwise.training.loss_modules import LoopedLossModule
from haltwise.training.objectives import Act, FixedPrior, Halt, LearnedGate

INPUTS = toy.inputs(256)
LABELS = INPUTS[:, :4].argmax(1)


class Gated(toy.Toy):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate = losses.Gate("linear", 6)

    def observe(self, state, fields):
        seen = super().observe(state, ["logits", "hidden"])
        return seen | {"gate_logits": self.gate(seen["hidden"])}


def weights(module):
    return torch.cat([each.flatten().float() for each in module.state_dict().values()])


@pytest.mark.parametrize("objective", ["fixed", "last", "gate", "detached", "halt", "act"])
def test_every_objective_trains_in_place(objective):
    log = hw.train(module := Gated(), INPUTS, LABELS, objective=objective, steps=120, lr=0.03, log_every=60)
    model, policy = hw.Model(losses.ACT(module) if objective == "act" else module), None
    if objective == "gate":  # it trains only the loops that it exits at
        policy = hw.Policy("gate", 0.5)
    assert (model.predict(INPUTS, policy=policy).answers == LABELS.numpy()).mean() > 0.8
    assert torch.equal(module.gate[0].bias, Gated().gate[0].bias) == (objective in ("fixed", "last"))
    assert not module.training and log.step == (60, 120) and len(log.to_pandas()) == 10
    assert "120 steps" in str(log)


@pytest.mark.parametrize(
    "objective", [FixedPrior(), LearnedGate(), Halt(), Act()], ids=lambda each: each.kind
)
def test_many_positions_give_the_public_losses(objective):
    class OneGate(toy.Toy):
        def observe(self, state, fields):
            seen = super().observe(state, fields)
            return seen | ({"gate_logits": seen["gate_logits"][:, 0]} if "gate_logits" in fields else {})

    module, inputs = OneGate(), toy.inputs(8, positions=3)
    labels = torch.arange(24).reshape(8, 3) % 4
    labels[0, 1] = -100
    loops = list(unroll(module, inputs))
    logits, gates = (torch.stack([seen[name] for seen in loops], 1) for name in ("logits", "gate_logits"))
    mask, prior = loops[0]["mask"], losses.prior("uniform", 5)
    each = losses.cross_entropy(logits, labels, mask)
    wanted = {
        "fixed": losses.fixed_prior_loss(each, prior),
        "gate": losses.ponder_loss(each, gates, prior, 0.1),
        "halt": losses.halt_loss(each, gates, losses.is_correct(logits, labels, mask), prior),
        "act": losses.act_loss(logits, gates, labels, 0.01, mask),
    }[objective.kind]
    found, _ = LoopedLossModule(module, objective)(RowBatch(inputs, labels, torch.zeros(8), 1 / 8, 0))
    torch.testing.assert_close(found, wanted.mean())


def test_a_mask_hides_labels_and_an_adapter_need_not_be_a_module():
    class Adapter:
        loops = 5

        def __init__(self):
            self.net = net = toy.Toy()
            self.start, self.step, self.observe, self.select = net.start, net.step, net.observe, net.select

    inputs, labels = toy.inputs(32, positions=3), torch.arange(96).reshape(32, 3) % 4
    mask = torch.tensor([True, False, True]).expand(32, 3)
    trained = [Adapter(), Adapter()]
    for adapter, given in zip(trained, (labels, labels.where(mask, 99)), strict=True):
        hw.train(adapter, inputs, given, mask=mask, steps=5, objective="gate")
    assert torch.equal(*(weights(each.net) for each in trained))
    assert not torch.equal(weights(trained[0].net), weights(toy.Toy()))


def test_a_stopped_training_resumes_exactly_and_a_finished_one_loads(tmp_path):
    class Stopping(toy.Toy):
        def __init__(self, stop_at=None):
            super().__init__()
            self.norm, self.dropout, self.calls, self.stop_at = nn.BatchNorm1d(6), nn.Dropout(0.2), 0, stop_at

        def start(self, inputs):
            if (calls := self.calls + 1) == self.stop_at:
                raise KeyboardInterrupt
            self.calls = calls
            return super().start(self.dropout(self.norm(inputs)))

    options = {"steps": 12, "sampling": 0.5, "checkpoint_seconds": 0}
    hw.train(whole := Stopping(), INPUTS, LABELS, **options)
    with pytest.raises(KeyboardInterrupt):
        hw.train(Stopping(stop_at=7), INPUTS, LABELS, out=tmp_path, **options)
    for most_calls in (8, 1):
        hw.train(resumed := Stopping(), INPUTS, LABELS, out=tmp_path, **options)
        assert torch.equal(weights(resumed), weights(whole)) and resumed.calls == most_calls
    for message, changes in {"other settings": {"lr": 0.1}, "other data": {"labels": LABELS.roll(1)}}.items():
        with pytest.raises(hw.InputError, match=message):
            hw.train(Stopping(), INPUTS, **{"labels": LABELS} | options | changes, out=tmp_path)


def test_what_cannot_be_trained_is_refused():
    class Gateless(toy.Toy):
        def observe(self, state, fields):
            return super().observe(state, ["logits"])

    refusals = {
        "needs a gate": (Gateless(), LABELS, {"objective": "halt"}),
        "no weights to train": (toy.Toy().requires_grad_(False), LABELS, {}),
        "lacks loops": (nn.Linear(1, 1), LABELS, {}),
        "a label for each": (toy.Toy(), LABELS[1:], {}),
        "out of range": (toy.Toy(), LABELS + 1, {}),
        "lists 2 weights": (toy.Toy(), LABELS, {"prior": [1, 2]}),
        "did you mean 'fixed'": (toy.Toy(), LABELS, {"objective": "fixd"}),
        "momentum": (toy.Toy(), LABELS, {"momentum": 0.9}),
        "called layers": (toy.Toy(), LABELS, {"optimiser": "muon"}),
    }
    for message, (module, labels, options) in refusals.items():
        with pytest.raises(hw.InputError, match=message):
            hw.train(module, INPUTS, labels, **options)


@pytest.mark.slow
def test_two_processes_learn_what_one_does(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        "import haltwise as hw\nfrom helpers import toy\ninputs = toy.inputs(256)\n"
        f"hw.train(toy.Toy(), inputs, inputs[:, :4].argmax(1), steps=6, sampling=0.5, "
        f"out={str(tmp_path / 'out')!r})\n",
        encoding="utf-8",
    )
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script],
        check=True,
    )
    hw.train(shared := toy.Toy(), INPUTS, LABELS, steps=6, sampling=0.5, out=tmp_path / "out")
    hw.train(alone := toy.Toy(), INPUTS, LABELS, steps=6, sampling=0.5)
    torch.testing.assert_close(weights(shared), weights(alone), atol=1e-5, rtol=0)
