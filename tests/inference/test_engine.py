"""A policy does live what its record predicts: with many positions, users' signals and fitted gates."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.toy import Toy, inputs

import haltwise as hw
from haltwise.core import readouts as builtin
from haltwise.core.readouts import READOUTS

EXAMPLES = Path(__file__).parents[2] / "examples"


def recorded(positions, seed=0, **options):
    model, given = hw.Model(Toy()), inputs(120, positions, seed)
    labels = model.predict(given).answers
    return model, given, model.record(given, labels=labels, **options)


def halfway(record, readout):
    """A policy whose threshold lies between two recorded values, clear of rounding."""
    values = np.unique(record.signal(readout)[:, :-1])
    values = values[np.isfinite(values)]
    middle = values[len(values) // 3 :][:8]
    return hw.Policy(readout, float(middle[np.diff(middle).argmax() :][:2].mean()))


def assert_live_equals_replay(model, given, record, policy):
    depths = policy.depths(record)
    assert len(set(depths)) > 1
    for batch_size in (7, None):
        live = model.predict(given, policy=policy, batch_size=batch_size)
        assert np.array_equal(live.depths, depths)
        assert np.array_equal(live.answers, record.predictions[np.arange(len(record)), depths - 1])


@pytest.mark.parametrize("name", READOUTS)
def test_many_positions(name):
    model, given, record = recorded(3)
    assert record.predictions.shape == (120, 5, 3)
    assert_live_equals_replay(model, given, record, halfway(record, name))


def test_many_positions_go_through_the_analysis():
    val, test = (recorded(3, seed, hidden_bytes=0)[2] for seed in range(2))
    assert hw.compare(val, test).forced_exits.accuracy[-1] == 1
    assert hw.diagnose(val, test).evidence.oracles.settled.accuracy == 1
    assert hw.calibrate(val, max_drop=0.2).calibration["certified"]


@pytest.mark.parametrize(("positions", "kind"), [(None, "linear"), (3, "mlp")])
def test_a_fitted_gate_is_saved_with_its_policy_and_runs_live(positions, kind, tmp_path):
    gate = hw.fit_gate(recorded(positions, seed=1)[2], kind=kind)
    model, given, record = recorded(positions)
    policy = halfway(record, gate)
    policy.save(tmp_path / "policy.json")
    loaded = hw.Policy.load(tmp_path / "policy.json")
    assert loaded == policy
    assert_live_equals_replay(model, given, record, loaded)


def test_the_lowest_index_wins_a_tie_live():
    module = Toy().requires_grad_(False)
    module.head.weight.zero_()
    module.head.bias.copy_(torch.tensor([0, 1, 1, 1]))
    assert set(hw.Model(module).predict(inputs(9), policy=hw.Policy("margin", 0)).answers) == {1}


def test_a_policy_refuses_another_model_unless_forced():
    model, given, record = recorded(None)
    policy = hw.calibrate(record, max_drop=0.2)
    model.module.requires_grad_(False).head.bias.add_(1)
    with pytest.raises(hw.InputError, match="calibrated for the model"):
        model.predict(given, policy=policy)
    assert len(model.predict(given, policy=policy, force=True)) == 120


@pytest.fixture
def forget(monkeypatch):
    """Work in the examples' folder. Calling this unloads their signals, as a new process would."""

    def unload():
        sys.modules.pop("my_signals", None)
        monkeypatch.setattr(builtin, "_USERS", {})

    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", [*sys.path])
    unload()
    yield unload
    sys.modules.pop("my_signals", None)


def test_a_users_signal_is_recorded_stored_and_live_but_never_imported_by_a_file(forget, tmp_path):
    sys.path.append(str(EXAMPLES))
    moved = builtin.import_readout("my_signals:total_variation")
    model, given, record = recorded(None, readouts=[moved])
    p = torch.from_numpy(record.logits).softmax(-1).numpy()
    np.testing.assert_allclose(record.signal(moved)[:, 1:], np.abs(np.diff(p, axis=1)).sum(-1) / 2, atol=1e-6)
    policy = halfway(record, moved)
    assert_live_equals_replay(model, given, record, policy)
    record.save(tmp_path / "record.safetensors")
    policy.save(tmp_path / "policy.json")

    forget()
    stored, loaded = (
        hw.Trajectories.load(tmp_path / "record.safetensors"),
        hw.Policy.load(tmp_path / "policy.json"),
    )
    assert np.array_equal(loaded.depths(stored), policy.depths(record))
    with pytest.raises(hw.InputError, match="never causes an import"):
        model.predict(given, policy=loaded)
    assert "my_signals" not in sys.modules


def test_commands_take_signals_by_name(cli, forget, tmp_path):
    paths = [tmp_path / "val.safetensors", tmp_path / "test.safetensors"]
    for seed, path in enumerate(paths):
        recorded(None, seed)[2].save(path)
    assert (
        "my_signals:gini" in cli("compare", *paths, "--signal", "my_signals:gini", "--json").json["frontiers"]
    )
    out, chosen = tmp_path / "policy.json", ("--signal", "my_signals:gini", "--readout", "my_signals:gini")
    assert cli("calibrate", paths[0], *chosen, "--mean-depth", 2.5, "--out", out).code == 0
    assert json.loads(out.read_text(encoding="utf-8"))["readout"] == "my_signals:gini"

    forget()
    refused = cli("audit", paths[1], "--policy", out)
    assert (refused.code, "--signal my_signals:gini" in refused.err) == (2, True)
    assert "my_signals" not in sys.modules
    for name in ("my_signals:hw", "no_such_module:gini", "gini"):
        assert cli("compare", *paths, "--signal", name).code == 2


def test_analysis_computes_a_signal_that_the_records_lack(forget):
    sys.path.append(str(EXAMPLES))
    gini = builtin.import_readout("my_signals:gini")
    val, test = (recorded(None, seed)[2] for seed in range(2))
    assert hw.diagnose(val, test, readout=gini).examined.readout == "my_signals:gini"
    assert hw.calibrate(val, readouts=[gini], mean_depth=2.5).name == "my_signals:gini"


def test_a_signal_must_give_one_number_for_each_row(forget):
    @hw.readout(stops="above")
    def total(logits):
        return logits.sum()

    with pytest.raises(hw.InputError, match="one number for each row"):
        recorded(None, readouts=[total])
