import json
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import tiny
from safetensors.torch import load_file

import haltwise as hw
from haltwise.training.trainer import Step, read_log
from haltwise.utils.storage import read_tensors


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "tiny.toml").write_text(tiny.RECIPE, encoding="utf-8")
    return tmp_path / "tiny.toml"


def arguments(recipe, out, *overrides):
    sets = [part for override in overrides for part in ("--set", override)]
    return ["train", str(recipe), "--out", str(recipe.parent / out), "--device", "cpu", *sets]


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def at_step(monkeypatch, number, effect):
    """Do something just before a step, once."""
    step = Step.__call__

    def patched(self, now, batch):
        if now == number:
            monkeypatch.setattr(Step, "__call__", step)
            effect(self)
        return step(self, now, batch)

    monkeypatch.setattr(Step, "__call__", patched)


def test_training_learns_and_logs_each_loop(cli, recipe):
    settings = ("train.steps=150", "train.log_every=50", "task.difficulty=[1,1]", "train.batch=32")
    found = cli(
        *arguments(recipe, "run", *settings, "train.optimiser=muon", "train.muon_lr=0.02"), "--json"
    ).json
    assert found["validation"]["accuracy"][-1] > 0.9
    log = read_log(recipe.parent / "run" / "log.jsonl")
    assert [(entry["step"], len(entry["loss"]), len(entry["accuracy"])) for entry in log] == [
        (step, 3, 3) for step in (50, 100, 150)
    ]
    assert log[-1]["loss"][-1] < log[0]["loss"][-1] / 2


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "settings",
    [("train.optimiser=muon", "objective.kind=gate"), ("task.data=fixed", "task.train_examples=50")],
)
def test_an_interrupted_run_ends_with_the_same_weights(cli, recipe, monkeypatch, number, settings):
    assert cli(*arguments(recipe, "whole", *settings)).code == 0
    at_step(monkeypatch, 5, lambda _: signal.raise_signal(number))
    assert cli(*arguments(recipe, "stopped", *settings)).code == 130
    assert read_tensors(recipe.parent / "stopped" / "state.safetensors", "training state")[1]["step"] == 6
    at_step(monkeypatch, 2, lambda _: pytest.fail("a finished step was repeated"))
    assert cli(*arguments(recipe, "stopped", *settings)).code == 0
    torch.testing.assert_close(
        weights(recipe.parent / "stopped"), weights(recipe.parent / "whole"), rtol=0, atol=0
    )
    assert [entry["step"] for entry in read_log(recipe.parent / "stopped" / "log.jsonl")] == [4, 8, 12]


def test_a_nan_stops_the_run_and_keeps_the_last_good_state(cli, recipe, monkeypatch):
    at_step(monkeypatch, 5, lambda step: next(step.module.parameters()).data.fill_(torch.nan))
    outcome = cli(*arguments(recipe, "run", "train.checkpoint_seconds=0"))
    assert outcome.code == 2
    assert "NaN by step 8" in outcome.err
    tensors, header = read_tensors(recipe.parent / "run" / "state.safetensors", "training state")
    assert header["step"] == 5
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert not (recipe.parent / "run" / "model").exists()


def test_changed_settings_neither_reuse_nor_overwrite_a_run(cli, recipe):
    cli(*arguments(recipe, "run"))
    before = {path: path.read_bytes() for path in (recipe.parent / "run").rglob("[!.]*.*")}
    outcome = cli(*arguments(recipe, "run", "train.lr=0.02"))
    assert outcome.code == 2
    assert re.search(r"train\.lr .*0\.01.*0\.02.*another", outcome.err)
    assert before == {path: path.read_bytes() for path in before}
    assert cli(*arguments(recipe, "run", "train.log_every=1")).code == 0


def test_a_changed_task_file_is_not_the_same_run(cli, recipe, monkeypatch):
    rows = "input,target\n" + "".join(
        f"a{a} b{b},{'yes' if a > b else 'no'}\n" for a in range(5) for b in range(5)
    )
    (recipe.parent / "task.csv").write_text(rows, encoding="utf-8")
    command = arguments(recipe, "run")
    recipe.write_text(
        '[task]\nname = "file"\npath = "task.csv"\n[model]' + tiny.RECIPE.split("[model]")[1],
        encoding="utf-8",
    )
    assert cli(*command).code == 0
    assert hw.load(recipe.parent / "run").predict(["a1 b2"])[0].answer in ("yes", "no")
    record = "record", recipe.parent / "run", "--out", recipe.parent / "again.safetensors"
    (recipe.parent / "task.csv").write_text(rows, encoding="utf-8-sig", newline="\r\n")
    assert cli(*record).code == 0
    assert "recorded whole" in cli(*record, "--task", recipe.parent / "task.csv", "--split", "test").err
    (recipe.parent / "task.csv").write_text(rows + "a1 a1,no\n", encoding="utf-8")
    assert "has changed since" in cli(*record).err
    assert re.search(r"other data", cli(*command).err)
    alone = shutil.copytree(recipe.parent / "run" / "model", recipe.parent / "copies" / "model")
    monkeypatch.chdir(recipe.parent)  # a model's folder has only the file's name
    assert re.search(r"cannot tell .*changed", cli("record", alone, *record[2:]).err)


def test_two_processes_cannot_work_on_one_run(cli, recipe, monkeypatch):
    monkeypatch.setattr("haltwise.utils.storage.LOCK_PATIENCE", 0)
    with FileLock(recipe.parent / "run" / ".lock"):
        assert re.search(r"run: another process.*wait", cli(*arguments(recipe, "run")).err)


def test_a_full_disk_keeps_the_earlier_state_and_says_so(cli, recipe, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    at_step(monkeypatch, 5, lambda _: monkeypatch.setattr("safetensors.torch.save_file", full))
    outcome = cli(*arguments(recipe, "run", "train.checkpoint_seconds=0"))
    assert outcome.code == 1
    assert re.search(r"state\.safetensors: .*No space left.*intact", outcome.err)
    assert read_tensors(recipe.parent / "run" / "state.safetensors", "training state")[1]["step"] == 5
    assert not list((recipe.parent / "run").glob("*.draft"))


def test_tensorboard_gets_the_log(cli, recipe):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli(*arguments(recipe, "run", "train.tensorboard=true"))
    board = events.EventAccumulator(str(recipe.parent / "run" / "tensorboard")).Reload()
    log = read_log(recipe.parent / "run" / "log.jsonl")
    assert [event.value for event in board.Scalars("loss/loop 3")] == pytest.approx(
        [entry["loss"][2] for entry in log]
    )


@pytest.mark.slow
def test_a_run_killed_at_random_moments_resumes_to_identical_weights(recipe, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # A save at every step, so that many kills land in the middle of one.
    settings = ("train.steps=80", "train.log_every=1", "train.checkpoint_seconds=0", "train.optimiser=muon")
    haltwise, log, moments = (
        [sys.executable, "-m", "haltwise"],
        recipe.parent / "killed" / "log.jsonl",
        random.Random(0),
    )
    subprocess.run([*haltwise, *arguments(recipe, "whole", *settings)], check=True)
    for step in sorted(moments.sample(range(5, 60), 3)):
        with subprocess.Popen([*haltwise, *arguments(recipe, "killed", *settings)]) as process:
            while process.poll() is None and len(read_log(log)) < step:
                time.sleep(0.01)
            time.sleep(moments.uniform(0, 0.03))
            process.kill()
        assert process.returncode != 0
    subprocess.run([*haltwise, *arguments(recipe, "killed", *settings)], check=True)
    torch.testing.assert_close(
        weights(recipe.parent / "killed"), weights(recipe.parent / "whole"), rtol=0, atol=0
    )
    assert [entry["step"] for entry in read_log(log)] == list(range(1, 81))


@pytest.mark.slow
def test_two_torchrun_processes_match_one(cli, recipe, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    settings = ("objective.kind=gate", "train.batch=15", "train.optimiser=muon", "model.bias=false")
    cli(*arguments(recipe, "one", *settings))
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [
        *torchrun.split(),
        "--local-addr",
        "127.0.0.1",
        "-m",
        "--",
        "haltwise",
        *arguments(recipe, "two", *settings),
    ]
    shared = subprocess.run(
        [sys.executable, *command, "--json"], check=True, stdout=subprocess.PIPE, timeout=300
    )
    assert json.loads(shared.stdout)["run"].startswith("linear")  # printed once
    one, two = recipe.parent / "one", recipe.parent / "two"
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
    assert sorted(path.name for path in two.iterdir()) == sorted(path.name for path in one.iterdir())
    for split in ("validation", "test"):
        want, found = (hw.Trajectories.load(run / f"{split}.safetensors") for run in (one, two))
        for column in ("ids", "groups", "labels", "hidden_rows", "logits", "hidden"):
            np.testing.assert_allclose(getattr(found, column), getattr(want, column), atol=2e-3)
    np.testing.assert_allclose(*(read_log(run / "log.jsonl")[-1]["loss"] for run in (one, two)), atol=1e-4)


def test_a_hosts_own_signal_handler_stays_in_place(cli, recipe, monkeypatch):
    caught = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    at_step(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGINT))
    assert (cli(*arguments(recipe, "run")).code, caught) == (0, [signal.SIGINT])


STOPPED_IN_ONE_PROCESS = """
import os, signal, torch, haltwise as hw
from helpers import toy

class Stopped(toy.Toy):
    steps = 0

    def start(self, inputs):
        self.steps += 1
        if self.steps == 5 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        return super().start(inputs)

inputs = toy.inputs(64)
try:
    hw.train(module := Stopped(), inputs, inputs[:, :4].argmax(1), steps=50, batch_size=8, out="run")
except KeyboardInterrupt:
    # In one write, since the two processes share their output.
    os.write(1, f"{module.steps} {os.path.exists('run/state.safetensors')}".encode())
"""


@pytest.mark.slow
def test_a_signal_to_one_torchrun_process_stops_both_at_one_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (tmp_path / "train.py").write_text(STOPPED_IN_ONE_PROCESS, encoding="utf-8")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "train.py"]
    said = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=300)
    assert said.stdout.replace("\n", "").replace(" ", "") == "5True" * 2
