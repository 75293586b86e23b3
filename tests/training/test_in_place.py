"""`hw.train`, on a user's own model."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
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


class Normed(toy.Toy):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(self.block, nn.BatchNorm1d(6))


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


def test_act_with_a_gate_at_each_position_gives_the_public_loss():
    module, inputs, labels = toy.Toy(), toy.inputs(8, positions=3), torch.arange(24).reshape(8, 3) % 4
    loops = list(unroll(module, inputs))
    logits, gates = (torch.stack([seen[name] for seen in loops], 1) for name in ("logits", "gate_logits"))
    found, _ = LoopedLossModule(module, Act(tau=0.3))(RowBatch(inputs, labels, torch.zeros(8), 1 / 8, 0))
    torch.testing.assert_close(found, losses.act_loss(logits, gates, labels, 0.3, loops[0]["mask"]).mean())


def test_rows_without_a_label_are_left_out():
    labels = LABELS.where(torch.arange(256) % 2 == 0, -1)
    logs = [hw.train(toy.Toy(), *data, steps=5) for data in ((INPUTS, labels), (INPUTS[::2], LABELS[::2]))]
    assert logs[0].accuracy == logs[1].accuracy and logs[0].loss == logs[1].loss


def test_a_frozen_part_does_not_change():
    module = Normed().requires_grad_(False)
    module.gate.requires_grad_()
    hw.train(module, INPUTS, LABELS, objective="gate", steps=5)
    assert torch.equal(weights(module.block), weights(Normed().block))
    assert not torch.equal(weights(module.gate), weights(Normed().gate))
    with pytest.raises(hw.InputError, match="depends on no weight"):
        hw.train(module, INPUTS, LABELS, objective="fixed")


def test_a_batch_norm_that_the_loops_share_gets_a_warning(caplog):
    class OneEach(toy.Toy):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.BatchNorm1d(6) for _ in range(self.loops))

        def step(self, state, loop):
            return super().step((state[0], self.norms[loop - 1](state[1])), loop)

    hw.train(OneEach(), INPUTS, LABELS, steps=2)
    assert "BatchNorm" not in caplog.text
    hw.train(Normed(), INPUTS, LABELS, steps=2)
    assert re.search(r"BatchNorm.*use LayerNorm", caplog.text)
    with pytest.raises(hw.InputError, match=r"sampling.*BatchNorm.*LayerNorm"):
        hw.train(OneEach(), INPUTS, LABELS, sampling=0.7)


def test_a_lazy_batch_norm_gets_that_warning_too(caplog):
    module = toy.Toy()
    module.block = nn.Sequential(module.block, nn.LazyBatchNorm1d())
    hw.train(module, INPUTS, LABELS, steps=2)
    assert re.search(r"BatchNorm.*use LayerNorm", caplog.text)


def test_a_detached_gate_may_be_a_plain_layer_in_any_dtype():
    single, double = toy.Toy(), toy.Toy().double()
    hw.train(single, INPUTS, LABELS, objective="detached", steps=3)
    hw.train(double, INPUTS.double(), LABELS, objective="detached", steps=3)
    torch.testing.assert_close(weights(single), weights(double), atol=1e-4, rtol=0)
    assert not torch.equal(single.gate.weight, toy.Toy().gate.weight)


def test_a_prior_may_be_a_tensor():
    log = hw.train(toy.Toy(), INPUTS, LABELS, prior=losses.prior(0.5, 5), steps=1)
    assert log.exit_mass[0] == pytest.approx([0.5, 0.25, 0.125, 0.0625, 0.0625])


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


def test_a_folder_resumes_whose_manifest_lacks_settings_that_have_their_defaults(tmp_path):
    """Release 0.4.0 wrote these only where they were used."""
    trained = toy.Toy()
    hw.train(trained, INPUTS, LABELS, steps=2, out=tmp_path)
    file = tmp_path / "training.json"
    manifest = json.loads(file.read_bytes())
    for table, keys in {
        "objective": ("last", "sampling", "smoothing"),
        "train": ("epochs", "head_lr"),
    }.items():
        for key in keys:
            del manifest["settings"][table][key]
    file.write_text(json.dumps(manifest), encoding="utf-8")
    with pytest.raises(hw.InputError, match="other settings"):
        hw.train(toy.Toy(), INPUTS, LABELS, steps=2, out=tmp_path, smoothing=0.1)
    loaded = toy.Toy()
    hw.train(loaded, INPUTS, LABELS, steps=2, out=tmp_path)
    assert torch.equal(weights(loaded), weights(trained))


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
    deeper, undropped, frozen = Stopping(), Stopping(), Stopping()
    deeper.loops, undropped.dropout = 8, nn.Identity()
    frozen.head.requires_grad_(False)
    for message, changes in [
        ("other settings", {"lr": 0.1}),
        ("other settings", {"dtype": "bfloat16"}),
        ("other data", {"labels": LABELS.roll(1)}),
        *(("another model", {"module": each}) for each in (deeper, undropped, frozen)),
    ]:
        same = {"module": Stopping(), "inputs": INPUTS, "labels": LABELS} | options
        with pytest.raises(hw.InputError, match=f"with {message};"):
            hw.train(**same | changes, out=tmp_path)


def test_what_cannot_be_trained_is_refused():
    class Gateless(toy.Toy):
        def observe(self, state, fields):
            return super().observe(state, ["logits"])

    def observing(change):
        module = toy.Toy()
        module.observe = lambda state, fields: change(toy.Toy.observe(module, state, fields))
        return module

    unsqueezed = observing(lambda seen: seen | {"gate_logits": seen["gate_logits"][:, None]})
    lacking = observing(lambda seen: {"logits": nn.functional.pad(seen["logits"], (0, 1), value=-torch.inf)})
    refusals = {
        r"gate_logits has shape \[2, 1\]": (unsqueezed, LABELS, {"objective": "gate"}),
        "a dict of tensors": (observing(lambda seen: seen["logits"]), LABELS, {}),
        "an infinite loss": (lacking, LABELS, {"smoothing": 0.1}),
        "nothing to train on": (toy.Toy(), LABELS * 0 - 100, {}),
        "did you mean 'batch_size'": (toy.Toy(), LABELS, {"batch": 8}),
        "did you mean 'optimiser'": (toy.Toy(), LABELS, {"optimizer": "muon"}),
        "seed: ": (toy.Toy(), LABELS, {"seed": -1}),
        "your model's own": (toy.Toy(), LABELS, {"gate": "mlp"}),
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
    with pytest.raises(hw.InputError, match=r"label 4 .*range"):  # within the model's own mask
        hw.train(toy.Toy(), toy.inputs(8, positions=3), torch.full((8, 3), 4))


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


def unseeded(width=64):
    module = toy.Toy()
    module.block = nn.Sequential(nn.Linear(6, width), nn.LayerNorm(width), nn.Linear(width, 6))
    module.register_buffer("scale", torch.ones(3))
    return module


def frozen(module):
    module.block.requires_grad_(False)
    return module


def nudged(module):
    for weight in module.block[0].parameters():
        weight.data += 0.01 * torch.randn_like(weight)


def test_a_program_that_sets_no_seed_resumes(tmp_path):
    hw.train(first := unseeded(), INPUTS, LABELS, steps=2, out=tmp_path)
    for again in (*(unseeded() for _ in range(20)), first):
        hw.train(again, INPUTS, LABELS, steps=2, out=tmp_path)
        assert torch.equal(weights(again), weights(first))


@pytest.mark.parametrize(
    ("prepare", "change"),
    [
        (frozen, lambda module: module.block[0].reset_parameters()),
        (lambda module: module, lambda module: module.scale.mul_(2)),
        (lambda module: module, nudged),
        (lambda module: module, lambda module: nn.init.normal_(module.block[2].weight)),
        (lambda module: module, lambda module: hw.train(module, INPUTS, LABELS.roll(1), steps=2)),
    ],
    ids=["frozen part", "buffer", "fine-tuned", "pretrained", "trained on other labels"],
)
def test_another_models_weights_are_never_replaced(prepare, change, tmp_path):
    torch.manual_seed(0)
    first = prepare(unseeded())
    second = copy.deepcopy(first)
    change(second)
    own = weights(second).clone()
    hw.train(first, INPUTS, LABELS, steps=3, out=tmp_path)
    with pytest.raises(hw.InputError, match="another model"):
        hw.train(second, INPUTS, LABELS, steps=3, out=tmp_path)
    assert torch.equal(weights(second), own)


@pytest.mark.parametrize(
    "inputs",
    [
        np.c_[INPUTS.numpy(), INPUTS.numpy()][:, :6],
        np.asfortranarray(INPUTS.numpy()),
        INPUTS.bfloat16(),
        INPUTS.clone().requires_grad_(),
        [{"values": row} for row in INPUTS],
    ],
    ids=["slice", "column-major", "bfloat16", "requires_grad", "dicts"],
)
def test_a_folder_takes_any_input_that_training_takes(inputs, tmp_path):
    class Converting(toy.Toy):
        def start(self, rows):
            values = [row["values"] if isinstance(row, dict) else torch.as_tensor(row) for row in rows]
            return super().start(torch.stack(values).float())

    hw.train(plain := Converting(), inputs, LABELS, steps=2)
    for _ in range(2):
        hw.train(stored := Converting(), inputs, LABELS, steps=2, out=tmp_path)
        assert torch.equal(weights(stored), weights(plain))
