"""Readouts: each signal's one definition, shared by the recorder and the live runtime."""

from haltwise.readouts.builtin import BUILT_IN, PAPER, check_readouts, find, import_readout, readout
from haltwise.readouts.fitted import FittedGate
from haltwise.readouts.watch import Direction, Field, Observation, Readout, Watch, should_stop

__all__ = [
    "BUILT_IN",
    "PAPER",
    "Direction",
    "Field",
    "FittedGate",
    "Observation",
    "Readout",
    "Watch",
    "check_readouts",
    "find",
    "import_readout",
    "readout",
    "should_stop",
]
