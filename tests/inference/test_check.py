import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers.toy import Toy, inputs

import haltwise as hw


@pytest.mark.parametrize("positions", [None, 3])
def test_a_right_adapter_passes(positions):
    assert "hidden_cosine" in hw.check_adapter(Toy(), inputs(30, positions))


def test_an_adapter_may_work_in_place_and_take_lists():
    class InPlace(Toy):
        def start(self, inputs):
            return super().start(torch.stack(inputs))

        def step(self, state, loop):
            state[1].copy_(super().step(state, loop)[1])
            return state

    assert "passed" in hw.check_adapter(InPlace(), list(inputs(8)))


def showing(change):
    """An `observe` whose logits are changed."""
    return lambda self, state, fields: {
        name: change(value, fields) if name == "logits" else value
        for name, value in Toy.observe(self, state, fields).items()
    }


def observe_in_place(self, state, fields):
    state[1].mul_(0.5)
    return Toy.observe(self, state, fields)


def select_forgetting_inputs(self, state, rows):
    return state[0][: len(rows)], state[1][rows]


def merge_backwards(self, states):
    return tuple(torch.cat(parts[::-1]) for parts in zip(*states, strict=True))


BROKEN = {
    "step returned None": {"step": lambda self, state, loop: None},
    "must return the new state": {"step": lambda self, state, loop: (state[0], state[0])},
    "dict of tensors": {"observe": lambda self, state, fields: self.head(state[1])},
    "did you mean 'logits'": {"observe": lambda self, state, fields: {"logit": self.head(state[1])}},
    r"gate_logits has shape \[16, 1\]": {
        "observe": lambda self, state, fields: {
            "logits": self.head(state[1]),
            "gate_logits": self.gate(state[1]),
        }
    },
    r"logits has shape \[4, 16\].*rows=16.*select": {"observe": showing(lambda logits, _: logits.T)},
    "NaN": {"observe": showing(lambda logits, _: logits.log())},
    "leave the softmax out": {"observe": showing(lambda logits, _: logits.softmax(-1))},
    "two runs agree.*dropout": {"observe": showing(lambda logits, _: F.dropout(logits, 0.1))},
    "observe has no side effects": {"observe": observe_in_place},
    "each field alone": {"observe": showing(lambda logits, fields: logits * (1 + ("hidden" in fields)))},
    "independent of their batch": {"observe": showing(lambda logits, _: logits - logits.mean(0))},
    "select keeps the right rows.*caches and inputs": {"select": select_forgetting_inputs},
    "raised RuntimeError.*select": {"select": lambda self, state, rows: (state[0], state[1][rows])},
    "merge joins the right rows": {"merge": merge_backwards},
    "loops must be": {"loops": 0},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_adapter_is_told_its_fault(message):
    with pytest.raises(hw.InputError, match=message):
        hw.check_adapter(type("Broken", (Toy,), BROKEN[message])(), inputs(30))


def test_missing_methods_and_too_few_inputs():
    with pytest.raises(hw.InputError, match="lacks loops, start"):
        hw.check_adapter(torch.nn.Linear(1, 1), inputs(8))
    with pytest.raises(hw.InputError, match="at least 4"):
        hw.check_adapter(Toy(), inputs(1))


def test_the_example_runs_from_adapter_to_live_exit():
    with torch.random.fork_rng(devices=[]):
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
    assert example["policy"].calibration["certified"]
    assert example["accuracy"] >= 0.98
    assert example["predictions"].depths.mean() < 0.7 * example["module"].loops
