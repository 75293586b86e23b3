"""A new kind of input and a new loader, which touch no other file: a model of colours such as #ff8800."""

import numpy as np
import pytest
import torch
from torch import nn

import haltwise as hw
from haltwise.core.labels import Labels
from haltwise.inference import loading
from haltwise.inference.backend import ModelInfo, TorchBackend
from haltwise.inference.engine import Batches
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.runner import Runner
from haltwise.models.fingerprints import Fingerprints
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.labels import Classes, read_labels

CHANNELS = ("red", "green", "blue")
COLOURS = ["#" + bytes(each).hex() for each in np.random.default_rng(0).integers(256, size=(900, 3)).tolist()]
STRONGEST = [CHANNELS[np.argmax([*bytes.fromhex(colour[1:])])] for colour in COLOURS]


class Sharpen(nn.Module):
    loops = 3

    def start(self, inputs):
        return inputs / 50

    def step(self, state, loop):
        return 2 * state

    def observe(self, state, fields):
        return {"logits": state}

    def select(self, state, rows):
        return state[rows]


class ColourInputs(Inputs):
    answer_names = CHANNELS

    def layout(self, options, policy):
        return Layout(own_names={"text": ["colour"]})

    def from_table(self, table, options, policy):
        table, numbers = read_labels(table, Classes(CHANNELS), options.classes)
        colours = table.column("text")
        labels = Labels(numbers and np.array(numbers), CHANNELS)
        return Dataset(
            inputs=colours, labels=labels, ids=colours, groups=colours, source={"task": table.name}
        )

    def batches(self, data, batch_size=None):
        values = torch.tensor([[*bytes.fromhex(colour[1:])] for colour in data.inputs])
        return Batches.sized(values, np.ones(len(values), np.int64), 256, batch_size)


def load_palette(request):
    return hw.Model(
        Runner(
            TorchBackend(Sharpen(), ModelInfo(fingerprints=lambda: Fingerprints("sharpen"))), ColourInputs()
        )
    )


@pytest.fixture
def palette(write, monkeypatch):
    loader = loading.Loader("a palette", lambda request: request.has("palette.txt"), [], load_palette)
    monkeypatch.setattr(loading, "LOADERS", [loader, *loading.LOADERS])
    return write("palette/palette.txt", "").parent


def test_it_goes_through_every_command(palette, cli, write, tmp_path, quick):
    rows = [{"id": row, "colour": COLOURS[row], "label": name} for row, name in enumerate(STRONGEST)]
    file = write("colours.jsonl", rows)
    summary = cli("evaluate", palette, "--task", file, "--out", tmp_path / "out", "--json").json
    assert summary["accuracy"] == 1 and summary["policy"]["calibration"]["certified"]
    policy = ("--policy", tmp_path / "out/policy.json")
    answers = cli("predict", palette, file, *policy, "--json").json
    assert [(row["id"], row["answer"], row["depth"]) for row in answers[:2]] == [
        ("0", STRONGEST[0], 1),
        ("1", STRONGEST[1], 1),
    ]
    assert cli("bench", palette, "--task", file, *policy, "--repeats", 1, "--json").json["mean_depth"] == 1
    assert cli("record", palette, "--task", file, "--out", tmp_path / "r.safetensors").code == 0
    assert hw.load(palette).predict(COLOURS).answers.tolist() == STRONGEST


def test_options_that_it_lacks_are_refused(palette, cli, write):
    file = write("colours.txt", "#ff0000\n")
    for option in ("--loops", "--shots"):
        outcome = cli("predict", palette, file, option, 2)
        assert outcome.code == 2 and f"{option} does not apply" in outcome.err


def test_a_module_is_not_a_source():
    with pytest.raises(hw.InputError, match=r"haltwise\.Model"):
        hw.load(Sharpen())
