"""Seconds for `haltwise --help` and a command's help, beside a Python that does nothing."""

import statistics
import subprocess
import sys
from functools import partial

import torch

from haltwise.inference.timing import interleave

COMMANDS = ("-c pass", "-m haltwise --help", "-m haltwise study --help")

if __name__ == "__main__":
    sides = {
        command: partial(subprocess.run, [sys.executable, *command.split()], check=True, capture_output=True)
        for command in COMMANDS
    }
    for command, seconds in interleave(sides, 9, torch.device("cpu")).items():
        print(
            f"python {command}: {statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"
        )
