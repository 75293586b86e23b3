"""What is public has to keep working, so nothing becomes public by accident."""

import re
from pathlib import Path

import numpy as np
import pytest

import haltwise as hw
from haltwise.cli import COMMANDS
from haltwise.inference.language import LanguageModel

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
FLAGS = {
    command: flags
    for command, *flags in map(
        str.split, Path(__file__).with_name("flags.txt").read_text("utf-8").splitlines()
    )
}
VALUES = np.random.default_rng(0).normal(size=(40, 3, 4))
RECORD = hw.Trajectories.from_arrays(logits=VALUES, labels=np.arange(40) % 4, hidden=VALUES)


@hw.readout(stops="below")
def lowest(logits):
    return logits.amin(-1)


def test_the_packages_names():
    assert " ".join(name for name in dir(hw) if not name.startswith("_")) == (
        "InputError LoopedModel Model Policy Trajectories audit calibrate calibrate_generation "
        "calibrate_positions check_adapter compare diagnose evaluate evidence export finetune fit_gate load "
        "losses pipeline readout report speedup study train"
    )
    assert all(getattr(hw, name) for name in hw.__all__)


def test_the_manual_shows_just_those_names():
    assert set(re.findall(r"\bhw\.([A-Za-z]\w*)", MANUAL)) == set(hw.__all__) - {"__version__"}


def test_a_model_has_every_method_that_the_manual_calls():
    called = set(re.findall(r"`model\.(\w+)\(", MANUAL))
    assert "predict" in called
    assert [name for name in called if not hasattr(LanguageModel, name)] == []


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            lambda: hw.Policy.fixed(1),
            "calibrated_for calibration certificate depths fixed load max_depth name per_position readout "
            "save threshold",
        ),
        (
            lambda: RECORD,
            "agrees class_names correct difficulty from_arrays gate_logits groups hidden hidden_rows ids "
            "labelled labels load logits loops loss mask origin position_depths position_difficulty "
            "predictions readouts save show signal stops take to_pandas tokens with_signals work",
        ),
        (lambda: hw.Model, "bench loops module predict record"),
        (
            lambda: LanguageModel,
            "bench bench_generation generate loops measure_exits module predict record record_text score",
        ),
    ],
)
def test_released_members_stay(make, names):
    """A class may gain others, which are internal until the manual shows them."""
    assert set(names.split()) <= set(dir(make()))


def test_the_public_members_of_readouts():
    """Their other fields are for the package itself."""
    assert (lowest.first_loop, lowest.reads, lowest.stops) == (1, "logits", "below")
    assert lowest.name.endswith(":lowest") and lowest.function.__name__ == "lowest"
    assert hw.fit_gate(RECORD).name.startswith("fitted_")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_flags(cli, command):
    """A new flag is added to flags.txt on purpose. One that was released is never taken out."""
    shown = re.findall(r"^[│ ]{1,3}(--[a-z][a-z0-9-]*)", cli(command, "--help").out, re.M)
    assert sorted(shown) == sorted(FLAGS[command])


def test_a_record_takes_a_readout_wherever_it_takes_its_name():
    assert RECORD.stops(lowest) == RECORD.stops(lowest.name) == "below"
    assert np.array_equal(RECORD.signal(lowest), RECORD.signal(lowest.name))


def test_evidence_describes_one_record():
    assert hw.evidence(RECORD).forced_exits.accuracy == tuple(RECORD.correct.mean(0))
