"""Arrays and stored files: the good ones just work, and the bad ones exit 2 with their name and the cause."""

import json
import re

import numpy as np
import pytest
import torch
from helpers.toy import Toy, inputs
from safetensors import safe_open
from safetensors.numpy import save_file

from haltwise import InputError, Model, Policy, Trajectories
from haltwise.core.losses import Gate
from haltwise.core.readouts import FittedGate


def good():
    rng = np.random.default_rng(0)
    shapes = {"logits": (12, 4, 3), "hidden": (12, 4, 5), "gate_logits": (12, 4), "difficulty": (12,)}
    arrays = {name: rng.integers(-40, 40, shape) / 8 for name, shape in shapes.items()}  # exact in bfloat16
    return arrays | {"labels": np.arange(12) % 3}


def with_value(array, place, value):
    array = array.astype(np.result_type(array, value))
    array[place] = value
    return array


def assert_refused(outcome, path, cause):
    assert (outcome.code, outcome.out) == (2, "")
    assert path.name in outcome.err
    assert re.search(cause, outcome.err)
    assert outcome.err.count("\n") == 1


CONVERSIONS = {
    "float16": lambda array: array.astype(np.float16),
    "big-endian": lambda array: array.astype(">f4"),
    "column-major": np.asfortranarray,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "lists": np.ndarray.tolist,
    "torch with gradients": lambda array: torch.tensor(array, dtype=torch.float32, requires_grad=True),
    "torch bfloat16": lambda array: torch.tensor(array, dtype=torch.bfloat16),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", CONVERSIONS)
def test_arrays_of_any_kind_give_the_same_record(kind, tmp_path):
    expected = Trajectories.from_arrays(**good())
    made = Trajectories.from_arrays(**{name: CONVERSIONS[kind](array) for name, array in good().items()})
    made.save(tmp_path / "record.safetensors")
    loaded = Trajectories.load(tmp_path / "record.safetensors")
    assert loaded._columns.keys() == expected._columns.keys()
    for name, column in expected._columns.items():
        np.testing.assert_array_equal(loaded._columns[name], column, strict=True)


def test_recording_in_chunks_changes_nothing(monkeypatch):
    whole = Trajectories.from_arrays(**good())
    monkeypatch.setattr("haltwise.core.arrays._CHUNK_VALUES", 5 * 16)
    for name, column in Trajectories.from_arrays(**good())._columns.items():
        np.testing.assert_allclose(column, whole._columns[name], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("logits", lambda a: with_value(a, (7, 1, 0), np.nan), "row 7 .*NaN"),
        ("logits", lambda a: with_value(a, (7, 1, 0), 1e300), r"row 7 .*\+inf"),
        ("logits", lambda a: with_value(a, (7, 1, 0), -np.inf), "some loops only"),
        ("logits", lambda a: with_value(a, np.s_[0, :, 0], -np.inf), "its row lacks it"),
        ("logits", lambda a: a.swapaxes(0, 1), "swapped"),
        ("logits", lambda a: a.swapaxes(1, 2), "swapped"),
        ("logits", lambda a: a[:, 0], r"logits .*\[rows, loops, choices\]"),
        ("logits", lambda a: a[:0], r"logits .*\[rows, loops, choices\]"),
        ("logits", lambda a: a.astype(str), "must hold numbers"),
        ("logits", lambda a: a.astype(complex), "must hold numbers"),
        ("logits", lambda a: a.astype(object), "pickled"),
        ("hidden", lambda a: with_value(a, (3, 0, 0), np.inf), "row 3 .*inf.* hidden"),
        ("hidden", lambda a: a.swapaxes(1, 2), "swapped"),
        ("gate_logits", lambda a: with_value(a, (3, 0), np.nan), "NaN in gate_logits"),
        ("gate_logits", lambda a: a.T, "swapped"),
        ("labels", lambda a: a + 1, "count from 0"),
        ("labels", lambda a: a - 1, "label -1.* none"),
        ("labels", lambda a: a - 5, "out of range"),
        ("labels", lambda a: a / 2, "whole numbers"),
        ("labels", lambda a: np.eye(3)[a], "labels has shape"),
        ("difficulty", lambda a: with_value(a, 0, np.nan), "difficulty has a NaN"),
        ("difficulty", lambda a: a[1:], "one for each row"),
        ("mask", lambda _: np.ones(12), "positions"),
        ("label", lambda _: np.zeros(12), "did you mean 'labels'"),
    ],
)
def test_bad_arrays(cli, tmp_path, name, spoil, cause):
    path = tmp_path / "bad.npz"
    np.savez(path, **good() | {name: spoil(good().get(name))})
    assert_refused(cli("calibrate", path), path, cause)


@pytest.fixture
def record(tmp_path):
    Trajectories.from_arrays(**good()).save(tmp_path / "record.safetensors")
    return tmp_path / "record.safetensors"


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_truncated_files(cli, tmp_path, record, kept):
    np.savez_compressed(tmp_path / "arrays.npz", **good())
    for path in (record, tmp_path / "arrays.npz"):
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
        assert_refused(cli("calibrate", path), path, "truncated")


def test_files_that_are_missing_or_something_else(cli, tmp_path):
    save_file({"weight": np.zeros(3)}, tmp_path / "model.safetensors")
    Policy.fixed(1).save(tmp_path / "policy.json")
    causes = {
        "policy.json": "not JSON",
        "absent.npz": "no such",
        "absent.safetensors": "no such",
        "model.safetensors": "not a haltwise record",
    }
    for name, cause in causes.items():
        assert_refused(cli("calibrate", tmp_path / name), tmp_path / name, cause)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("format_version", lambda version: version + 1, "upgrade haltwise"),
        ("signals", lambda signals: signals | {"margin": "sideways"}, "not 'sideways'"),
        ("signals", lambda signals: signals | {"os:system": "above"}, "is missing"),
        ("origin", lambda origin: origin | {"logits_cost": -1}, "logits_cost"),
        ("signal/margin", lambda a: with_value(a, (0, 0), np.nan), "has a NaN"),
        ("correct", lambda a: a.T.copy(), r"correct .*\[4, 12\]"),
        ("labels", lambda a: a + 7, "labels.* 3 choices"),
        ("tokens", lambda a: a - 1, "at least 1"),
        ("hidden_rows", lambda a: a + 1, "rows of this record"),
        ("hidden", lambda a: a[:, :, 0].copy(), r"hidden .*\[12, 4\]"),
        ("hidden", lambda a: a[1:], r"hidden .*\[11, 4, 5\]"),
        ("logits", lambda a: a[:, :, None], r"logits .*\[12, 4, 1, 3\]"),
        ("loss", lambda a: a.astype(np.float64), "'loss' is torch.float64"),
        ("hidden", lambda a: a * np.nan, "'hidden' has a NaN"),
    ],
)
def test_damaged_records(cli, record, name, spoil, cause):
    with safe_open(record, "numpy") as stored:
        header = json.loads(stored.metadata()["haltwise"])
        columns = {key: stored.get_tensor(key).copy() for key in stored.keys()}  # noqa: SIM118
    part = header if name in header else columns
    part[name] = spoil(part[name])
    path = record.with_name("damaged.safetensors")
    save_file(columns, path, {"haltwise": json.dumps(header)})
    assert_refused(cli("calibrate", path, "--fit-gates"), path, cause)


def test_a_recorded_gate_with_a_last_axis_of_size_1_still_loads(tmp_path):
    class Unsqueezed(Toy):
        def observe(self, state, fields):
            return {"logits": self.head(state[1]), "gate_logits": self.gate(state[1])}

    Model(Unsqueezed()).record(inputs(8)).save(tmp_path / "record.safetensors")
    assert len(Trajectories.load(tmp_path / "record.safetensors")) == 8


def test_a_nan_that_is_read_lazily_is_refused_when_it_is_read():
    record = Trajectories.from_arrays(**good())
    record.hidden[3, 1, 0] = np.nan
    with pytest.raises(InputError, match="'hidden' has a NaN"):
        record.signal(FittedGate("mine", Gate("linear", 5, 1)))


GATE = {"name": "mine", "weights": {"0.weight": [[1, 2, 3, 4, 5]], "0.bias": [0]}, "fitted_on": ""}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 99}, "upgrade haltwise"),
        ({"kind": "record"}, "not a haltwise policy"),
        ({"readout": "margn"}, "did you mean 'margin'"),
        ({"threshold": float("nan")}, "threshold"),
        ({"max_depth": 0}, "at least 1"),
        ({"readout": None, "max_depth": 9}, "beyond the full depth, 4"),
        ({"calibration": {"max_drop": "much"}}, "max_drop"),
        ({"calibration": {"changed_rate": 7}}, "changed_rate"),
        ({"readout": GATE | {"weights": {"0.weight": [[1]]}}}, "damaged"),
        ({"readout": GATE | {"fitted_on": "?"}}, "damaged"),
        ({"readout": GATE | {"weights": GATE["weights"] | {"0.bias": [1e99]}}}, "not all finite"),
    ],
)
def test_damaged_policies(cli, tmp_path, record, changes, cause):
    path = tmp_path / "policy.json"
    Policy("margin", 1).save(path)
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")
    assert_refused(cli("audit", record, "--policy", path), path, cause)


@pytest.mark.parametrize("policy", [Policy.fixed(2), Policy("kl", -np.inf), Policy("top1", 0.1, max_depth=3)])
def test_policies_survive_saving(policy, tmp_path):
    policy.save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json") == policy
