"""benchmarks/gpu.sh, with a stand-in for Python."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from haltwise.experiments.plan import plan_runs
from haltwise.experiments.recipe import read_recipe

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu.sh"
# The fixed prior's training needs two turns, and one benchmark fails.
STAND_IN = """#!/usr/bin/env bash
echo "${@@Q}" >> "$FOLDER/calls"
case "$*" in
  *kind=fixed*) [ -e "$FOLDER/state" ] || { touch "$FOLDER/state"; exec sleep 600; } ;;
  *training.py*) exit 1 ;;
esac
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU timeout")
def test_it_resumes_and_goes_on_past_a_failure(tmp_path):
    (python := tmp_path / "python").write_text(STAND_IN, encoding="utf-8")
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "FOLDER": str(tmp_path)}
    codes = [subprocess.run([SCRIPT], env=environment | {"LIMIT": each}).returncode for each in ("5", "600")]
    assert codes == [75, 1]
    assert [each.stem for each in tmp_path.glob("*.failed")] == ["training-speed"]
    assert len([*tmp_path.glob("*.done")]) == 6
    calls = [*map(shlex.split, (tmp_path / "calls").read_text(encoding="utf-8").splitlines())]
    assert sum("pytest" in each for each in calls) == 2
    fixed, again, both = (plan_runs(read_recipe(each[3], each[7::2])) for each in calls if "study" in each)
    assert [run.name for run in both] == ["fixed-lambda0.3-seed0", "linear-lambda0.3-beta0.1-seed0"]
    assert [run.settings for run in fixed] == [run.settings for run in again] == [both[0].settings]
