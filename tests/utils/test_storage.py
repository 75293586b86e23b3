"""Files on a machine that is shared, and where jobs get killed."""

import os
import subprocess
import sys

import numpy as np
import pytest

import haltwise as hw
from haltwise.utils.storage import atomic, locked, read_text, write_text

KILLED = """
import os, sys
from haltwise.utils.storage import atomic
with atomic(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os._exit(9)
"""
LOCKING = """
import pathlib, sys
from haltwise.utils.storage import locked
with locked(pathlib.Path(sys.argv[1])):
    pass
"""


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_every_kind_of_file_follows_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        hw.Trajectories.from_arrays(np.arange(24.0).reshape(4, 3, 2)).save(tmp_path / "record.safetensors")
        hw.Policy.fixed(2).save(tmp_path / "policy.json")
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [mode, mode]


@pytest.mark.parametrize("name", ["answers [1].csv", "figures/lead.svg", "scratch/model/model.safetensors"])
def test_taking_a_folders_lock_removes_what_a_kill_left(tmp_path, name):
    path = tmp_path / name
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == 9
    assert not path.exists() and list(tmp_path.rglob("*.draft"))
    with locked(tmp_path):
        assert not list(tmp_path.rglob("*.draft"))


def test_taking_a_folders_lock_spares_a_live_writer_and_the_users_files(tmp_path):
    path = tmp_path / "test.parts" / "part"
    notes = tmp_path / ".notes.draft"
    notes.mkdir()
    with atomic(path) as temporary:
        temporary.write_text("whole", encoding="utf-8")
        subprocess.run([sys.executable, "-c", LOCKING, tmp_path], check=True)
    assert read_text(path) == "whole"
    assert notes.exists()


def test_two_writers_of_one_file_both_succeed(tmp_path):
    with atomic(path := tmp_path / "lock") as temporary:
        temporary.write_text("slow", encoding="utf-8")
        write_text(path, "quick")
    assert read_text(path) == "slow"
    assert list(tmp_path.iterdir()) == [path]


def test_an_encoding_is_named_and_never_guessed(tmp_path):
    (path := tmp_path / "a.txt").write_text("café\r\n", encoding="utf-16", newline="")
    assert read_text(path, "UTF-16") == "café\n"
    with pytest.raises(hw.InputError, match=r"not UTF-8 text.*--encoding"):
        read_text(path, "UTF-8")
    for name in ("utf-99", "rot13"):
        with pytest.raises(hw.InputError, match="unknown encoding"):
            read_text(path, name)
