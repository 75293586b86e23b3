"""The record: a table of rows by loops."""

from haltwise.trajectories.arrays import as_ids, describe_rows
from haltwise.trajectories.origin import Origin
from haltwise.trajectories.record import Trajectories, check_is_record
from haltwise.trajectories.recorder import HIDDEN_BYTES, Recorder

__all__ = ["HIDDEN_BYTES", "Origin", "Recorder", "Trajectories", "as_ids", "check_is_record", "describe_rows"]
