"""Exports that are traced: wrapped encoders, the user's own looped models, and the puzzle solvers."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.exported import assert_equal_to_pytorch, in_runtime, splitting, weights_of
from helpers.tiny_encoder import WRAPPED, drawn, oracle, write_encoder
from torch import nn

import haltwise as hw

pytestmark = pytest.mark.slow

TEXTS = [*(text for text, _ in drawn(70)), "the " * 60, ("a cat", "my old saw")]
INPUTS = torch.randn(60, 5, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", WRAPPED)
def test_a_wrapped_family_exports_and_equals_transformers(family, tmp_path):
    theirs = write_encoder(tmp_path / "model", family, num_hidden_layers=3)
    first = np.sort(hw.load(tmp_path / "model", device="cpu").record(TEXTS).signal("margin")[:, 0])[20:-20]
    policy = hw.Policy("margin", first[np.diff(first).argmax() :][:2].mean())
    assert len(set(assert_equal_to_pytorch(tmp_path / "model", policy, tmp_path / "out", TEXTS))) > 1
    last = hw.load(tmp_path / "out").record(TEXTS).logits[:, -1]
    np.testing.assert_allclose(last, [oracle(theirs, text).logits[0] for text in TEXTS], atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_int8_is_near_the_float_model_and_has_int8_embeddings(family, tmp_path):
    write_encoder(tmp_path / "model", family, spread=0.1, vocab_size=2000, num_hidden_layers=2)
    hw.export(tmp_path / "model", out=tmp_path / "out", policy=hw.Policy.fixed(2), int8=True)
    exact = hw.load(tmp_path / "model", device="cpu").predict(TEXTS).logits
    error = np.abs(hw.load(tmp_path / "out").predict(TEXTS).logits - exact).max()
    assert 1e-6 < error < 0.25 * exact.std(0).max()
    weights = weights_of(onnx.load(tmp_path / "out/model.onnx").graph)
    assert [each.data_type for each in weights if each.dims == [2000, 16]] == [onnx.TensorProto.INT8]
    assert not any(each.data_type == onnx.TensorProto.FLOAT and each.dims == [24, 16] for each in weights)
    assert np.isfinite(in_runtime(tmp_path / "out", TEXTS)[0]).all()


@dataclass
class State:
    x: torch.Tensor
    given: dict
    guess: torch.Tensor | None = None


class Solver(nn.Module):
    """It has many positions and a mask, takes `len` of a tensor, and treats its first loop apart."""

    loops = 5

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block, self.head = nn.Linear(3, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def start(self, inputs):
        inputs = torch.as_tensor(inputs)
        return State(torch.zeros(len(inputs), 5, 16), {"inputs": inputs})

    def step(self, state, loop):
        x = state.x + self.embed(state.given["inputs"])
        x += 0 if loop == 1 else state.guess.mean(-1, keepdim=True)
        x = x + self.block(x).tanh()
        return State(x, state.given, self.head(x))

    def observe(self, state, fields):
        mask = (state.given["inputs"][..., 0] > 0) | (torch.arange(5) == 0)
        return {"logits": state.guess, "hidden": state.x, "mask": mask}

    def select(self, state, rows):
        return State(state.x[rows], {"inputs": state.given["inputs"][rows]}, state.guess[rows])


def assert_same(model, policy, folder, inputs=INPUTS):
    expected = model.predict(inputs, policy=policy)
    found = hw.load(folder).predict(inputs)
    assert found.depths.tolist() == expected.depths.tolist() and len(set(found.depths)) > 1
    np.testing.assert_array_equal(found.answers, expected.answers)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-4)
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)
    return expected


@pytest.mark.parametrize("readout", ["top1", "hidden_cosine"])
def test_an_adapter_exports_with_its_weights_held_once(readout, tmp_path, monkeypatch):
    model = hw.Model(Solver(), class_names="abcd")
    record = model.record(INPUTS)
    policy = splitting(record, readout)
    hw.export(model, out=tmp_path, policy=policy, inputs=INPUTS[:2])
    expected = assert_same(model, policy, tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [each.name for each in (*session.get_inputs(), *session.get_outputs())] == [
        "inputs",
        "logits",
        "depth",
    ]
    for rows in (slice(None), slice(1), slice(2)):
        assert (
            session.run(None, {"inputs": INPUTS[rows].numpy()})[1].tolist() == expected.depths[rows].tolist()
        )
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert sum(each.dims == [16, 16] for each in weights_of(graph)) == 1
    assert sum(node.op_type == "Loop" for node in graph.node) == 1
    np.testing.assert_allclose(hw.load(tmp_path).record(INPUTS).logits, record.logits, atol=1e-4)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(encoding="utf-8"), re.S)[1])
    with pytest.raises(hw.InputError, match=r"rows of shape \[5, 3\]"):
        hw.load(tmp_path).predict(INPUTS[:, :4])


def test_the_command_keeps_a_certificate_that_covers_the_export_and_certifies_int8(cli, tmp_path):
    inputs = torch.randn(900, 5, 3, generator=torch.Generator().manual_seed(1))
    policy = hw.calibrate(hw.Model(Solver()).record(inputs), max_drop=0.3)
    policy.save(tmp_path / "policy.json")
    np.savez(tmp_path / "rows.npz", inputs=inputs[:300].numpy())
    command = "export", f"{__file__}:Solver", "--policy", tmp_path / "policy.json", "--json"
    made = cli(*command, "--task", tmp_path / "rows.npz", "--out", tmp_path / "float").json
    assert made["certified"] and made["statement"] == policy.certificate.statement
    made = cli(*command, "--task", tmp_path / "rows.npz", "--out", tmp_path / "int8", "--int8").json
    assert made["certified"] and "the float model's" in made["statement"]
    assert "with --task or inputs=" in cli(*command, "--out", tmp_path / "none").err


class Branching(Solver):
    def step(self, state, loop):
        return super().step(state, loop if state.x.sum() < 1e9 else 1)


class Growing(Solver):
    def step(self, state, loop):
        state.given[loop] = state.x
        return super().step(state, loop)


class Counting(Solver):
    def observe(self, state, fields):
        return {"logits": state.guess * torch.tensor([1.0 for _ in state.x])[:, None, None]}


class Listed(Solver):
    def start(self, inputs):
        return super().start(torch.stack(inputs))


class Dropping(Solver):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(self.block, nn.Dropout(0.5))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Branching, "Branching.step cannot be exported"),
        (Growing, "Growing.step cannot be exported.*must not grow"),
        (Counting, "Counting.observe cannot be exported.*as a Python number"),
        (Listed, "Listed.start cannot be exported.*must be a tensor"),
        (Dropping, r"call its eval\(\)"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(kind, message, tmp_path):
    with pytest.raises(hw.InputError, match=message):
        inputs = list(INPUTS) if kind is Listed else INPUTS
        hw.export(kind(), out=tmp_path / "out", policy=hw.Policy("top1", 0.5), inputs=inputs)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tiny-trm", "tiny-hrm"])
def test_a_puzzle_solver_exports(name, test_data, tmp_path):
    folder = test_data / "checkpoints" / name
    model = hw.load(folder, device="cpu")
    sizes = model._runner.inputs.sizes
    tokens = np.random.default_rng(0).integers(sizes.vocabulary, size=(20, sizes.positions or 16))
    policy = splitting(model.record(tokens), "halt", loops=1)
    hw.export(folder, out=tmp_path, policy=policy, inputs=tokens)
    assert_same(model, policy, tmp_path, tokens)


def test_sotaku_gives_the_depths_of_predict_in_onnx_runtime_alone(test_data, tmp_path, monkeypatch):
    monkeypatch.setenv("SOTAKU_WEIGHTS", str(test_data / "checkpoints/sotaku/model.safetensors"))
    module = runpy.run_path(str(Path(__file__).parents[2] / "examples/sotaku.py"))["load"]()
    lines = (test_data / "data/sudoku/puzzles.csv").read_text(encoding="utf-8").splitlines()[1:25]
    puzzles = [re.search(r"[\d.]{81}", line)[0].replace(".", "0") for line in lines]
    cells = torch.tensor([[int(digit) for digit in puzzle] for puzzle in puzzles])
    policy = hw.Policy("top1", 0.9)
    hw.export(module, out=tmp_path, policy=policy, inputs=cells[:8])
    _, depths = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": cells.numpy()})
    assert depths.tolist() == hw.Model(module).predict(puzzles, policy=policy).depths.tolist()
    assert len(set(depths)) > 2
