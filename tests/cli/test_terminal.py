"""What commands print, and how they behave on a shared machine."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import haltwise as hw
from haltwise.cli import COMMANDS, output
from haltwise.experiments.settings import RunOptions

HALTWISE = [sys.executable, "-m", "haltwise"]


@pytest.fixture
def records(tmp_path, monkeypatch):
    """Of 32 loops, which grow surer of the right class."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("val.npz", "test.npz")):
        labels, noise = np.arange(300) % 3, np.random.default_rng(seed).normal(size=(300, 1, 3))
        logits = noise + np.linspace(0, 6, 32)[:, None] * np.eye(3)[labels][:, None]
        np.savez(name, logits=logits, labels=labels, difficulty=np.arange(300) % 2)
    return "val.npz", "test.npz"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whose_flags_it_lists(cli, name):
    outcome = cli(name, "--help")
    before, found, after = outcome.out.partition(f"For example: haltwise {name} ")
    example, _, flags = after.partition("\n\n")
    assert outcome.code == 0 and found and "output options" in flags
    assert set(re.findall(r"--[\w-]+", example)) <= set(re.findall(r"--[\w-]+", flags))
    assert not re.search(r"\b(STR|PATH)\b", before) and "default: None" not in flags


@pytest.mark.parametrize("width", [100, 60])
@pytest.mark.parametrize("command", ["compare", "diagnose"])
def test_32_loops_fit_the_width_with_every_figure_whole(cli, records, monkeypatch, command, width):
    wide = cli(command, *records, "--verbose").out
    monkeypatch.setattr(output, "WIDTH", width)
    short, whole = (cli(command, *records, *more).out for more in ([], ["--verbose"]))
    assert max(map(len, (short + whole).splitlines())) <= width
    assert sorted(re.findall(r"\d+\.\d+%?", whole)) == sorted(re.findall(r"\d+\.\d+%?", wide))
    assert len(short) < len(whole) / 2 and short.splitlines()[-1].startswith(
        "Next: haltwise calibrate val.npz"
    )


@pytest.mark.slow
def test_a_reader_that_leaves_loses_no_file_and_causes_no_error(records):
    command = [*HALTWISE, "calibrate", records[0], "--out", "policy.json", "--verbose"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Error" not in process.stderr.read()
    assert process.returncode == 0 and hw.Policy.load("policy.json").calibration


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_a_report_under_a_limit_on_the_address_space(records):
    limited = ["sh", "-c", 'ulimit -v 33554432 && exec "$@"', "sh", *HALTWISE]
    done = subprocess.run([*limited, "report", *records, "--out", "page"], capture_output=True, text=True)
    assert done.returncode == 0 and "Report: page/report.html" in done.stdout
    assert "<table" in Path("page/report.html").read_text(encoding="utf-8")
    # Whether the library starts under this limit depends on its build. It must warn just when it does not.
    assert Path("page/figures/lead.png").exists() != ("the chart library failed" in done.stderr)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
@pytest.mark.parametrize(
    ("failure", "cause"), [("kill -KILL $$", "ulimit -v"), ("echo no fonts >&2; exit 1", "(no fonts)")]
)
def test_a_report_whose_charts_fail_has_its_tables_and_a_warning(cli, records, monkeypatch, failure, cause):
    python = Path("python").absolute()
    python.write_text(f"#!/bin/sh\n{failure}\n", encoding="utf-8")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))  # of the process that draws
    outcome = cli("report", *records, "--out", "page")
    assert outcome.code == 0 and "Report: page/report.html" in outcome.out
    assert "the chart library failed" in outcome.err and cause in outcome.err
    assert "<table" in Path("page/report.html").read_text(encoding="utf-8")
    assert {file.suffix for file in Path("page/figures").iterdir()} == {".csv"}


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(90, 90), ("1:30", 2), ("24:00:00", 1440), ("2-12", 3600), ("1-0:30", 1470), ("0-1:00:01", 61)],
)
def test_slurms_forms_of_a_time_become_minutes(time, minutes):
    assert RunOptions(slurm={"time": time}).slurm == {"time": minutes}


def test_a_time_that_slurm_would_not_take_is_refused_at_once():
    with pytest.raises(hw.InputError, match="must be minutes"):
        RunOptions(slurm={"time": "2h"})
