import os
import subprocess
import sys

import pytest

from haltwise.cli import sharing


@pytest.mark.parametrize(
    ("running", "ours", "given", "policy"),
    [(1, 8, None, None), (2, 8, None, "PASSIVE"), (5, 4, None, None), (2, 8, "ACTIVE", "ACTIVE")],
)
def test_threads_sleep_only_when_the_cores_are_busy(tmp_path, monkeypatch, running, ours, given, policy):
    (tmp_path / "load").write_text(f"9.50 9.00 8.00 {running}/300 4242\n", encoding="ascii")
    monkeypatch.setattr(sharing, "LOAD", tmp_path / "load")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(ours), raising=False)
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": given} if given else {})
    sharing.share_the_cores()
    assert os.environ.get("OMP_WAIT_POLICY") == policy


def test_that_is_settled_before_pytorch_loads():
    code = "import sys, haltwise.cli as cli\ncli.share_the_cores = lambda: sys.exit('torch' in sys.modules)\n"
    assert subprocess.run([sys.executable, "-c", code + "cli.main(['predict'])"]).returncode == 0
