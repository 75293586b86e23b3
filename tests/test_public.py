"""What is public has to keep working, so nothing becomes public by accident."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import haltwise as hw
from haltwise.cli import COMMANDS
from haltwise.inference.language import LanguageModel

FLAGS = Path(__file__).with_name("released-flags.txt").read_text(encoding="utf-8")
ADDED_FLAGS = {
    "study": "--import",
    "train": "--import",
    "evaluate": "--baseline --by-position --import --mean-depth --sbatch --slurm --workers",
    "finetune": "--answer-column --classes --confidence --device --dry-run --dtype --heads-only --import "
    "--json --max-drop --out --pair-column --revision --sbatch --set --slurm --task --test --text-column "
    "--workers",
    "export": "--import --int8 --json --out --policy --signal",
    "record": "--import",
    "predict": "--import --readout --show-confidence --threshold",
    "generate": "--readout --threshold",
    "calibrate-generation": "--batch-size --chat --confidence --device --difference --dtype --exits --file "
    "--json --loops --max-difference --max-new-tokens --out --readout --revision --signal --state-seed "
    "--stop --system --thinking",
    "bench": "--baseline --import",
    "compare": "--by-position",
    "diagnose": "--by-position --no-refit --policy",
    "calibrate": "--against --by-position --max-class-drop",
    "audit": "--against --by-position",
    "report": "--by-position --confidence --max-drop --out --signal",
}
SHARED_FLAGS = {
    "--verbose": "audit bench calibrate compare diagnose evaluate finetune report study",
    "--encoding": "bench calibrate-generation evaluate finetune generate predict record",
    "--shuffle-choices": "bench evaluate predict record",
}
VALUES = np.random.default_rng(0).normal(size=(40, 3, 4))
RECORD = hw.Trajectories.from_arrays(logits=VALUES, labels=np.arange(40) % 4, hidden=VALUES)


@hw.readout(stops="below")
def lowest(logits):
    return logits.amin(-1)


def members(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def test_the_packages_names():
    assert members(hw) == (
        "InputError LoopedModel Model Policy Trajectories audit calibrate calibrate_generation check_adapter "
        "compare diagnose evaluate evidence export finetune fit_gate load losses readout report study train"
    )
    assert all(getattr(hw, name) for name in hw.__all__)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            lambda: hw.Policy.fixed(1),
            "calibrated_for calibration depths fixed load max_depth name readout save threshold",
        ),
        (
            lambda: RECORD,
            "agrees class_names correct difficulty from_arrays gate_logits groups hidden hidden_rows ids "
            "labelled labels load logits loops loss mask origin predictions readouts save show signal stops "
            "take to_pandas tokens with_signals",
        ),
        (lambda: hw.Model, "bench loops module predict record"),
        (
            lambda: LanguageModel,
            "bench bench_generation generate loops measure_exits module predict record record_text score",
        ),
    ],
)
def test_members(make, names):
    assert members(make()) == names


def test_the_public_members_of_readouts():
    """Their other fields are for the package itself."""
    assert (lowest.first_loop, lowest.reads, lowest.stops) == (1, "logits", "below")
    assert lowest.name.endswith(":lowest") and lowest.function.__name__ == "lowest"
    assert hw.fit_gate(RECORD).name.startswith("fitted_")


@pytest.mark.parametrize(
    "line",
    [*FLAGS.splitlines(), "calibrate-generation", "export", "finetune"],
    ids=lambda line: line.split()[0],
)
def test_a_commands_flags(cli, line):
    command, *released = line.split()
    flags = [*released, *ADDED_FLAGS.get(command, "").split()]
    flags = sorted(
        [*flags, *(flag for flag, commands in SHARED_FLAGS.items() if command in commands.split())]
    )
    assert sorted(re.findall(r"^[│ ]{1,3}(--[a-z][a-z0-9-]*)", cli(command, "--help").out, re.M)) == flags


@pytest.mark.parametrize(
    "name",
    [
        "audit",
        "bench",
        "calibrate",
        "compare",
        "diagnose",
        "evaluate",
        "finetune",
        "generate",
        "report",
        "study",
    ],
)
def test_a_command_has_its_functions_defaults(name):
    """They are written twice, so that --help need not import PyTorch."""
    command = getattr(import_module(f"haltwise.cli.{COMMANDS[name][0]}"), name)
    flags = inspect.signature(command).parameters
    options = inspect.signature(getattr(hw, name, None) or getattr(LanguageModel, name)).parameters
    shared = [key for key, option in options.items() if key in flags and option.default is not option.empty]
    assert shared
    assert [flags[key].default or None for key in shared] == [options[key].default or None for key in shared]


def test_a_record_takes_a_readout_wherever_it_takes_its_name():
    assert RECORD.stops(lowest) == RECORD.stops(lowest.name) == "below"
    assert np.array_equal(RECORD.signal(lowest), RECORD.signal(lowest.name))


def test_evidence_describes_one_record():
    assert hw.evidence(RECORD).forced_exits.accuracy == tuple(RECORD.correct.mean(0))
