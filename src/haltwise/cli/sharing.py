"""How a command behaves on a machine whose cores other programs are using."""

import os
from pathlib import Path

LOAD = Path("/proc/loadavg")  # Linux's; its fourth field is "running/all" threads, at this moment


def share_the_cores() -> None:
    """Let OpenMP's threads sleep between operations, if the cores are busy. PyTorch must load later.

    They otherwise spin, on the core that the thread which they wait for needs. Sleeping halves the time on a
    busy machine, but costs up to a sixth on an idle one.
    """
    if not LOAD.exists():
        return
    others = int(LOAD.read_text(encoding="ascii").split()[3].partition("/")[0]) - 1
    if others + len(os.sched_getaffinity(0)) > (os.cpu_count() or 1):
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
