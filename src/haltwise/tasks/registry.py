"""Tasks whose examples are short token sequences with one answer: MANO, parity, and the user's file."""

from haltwise.tasks.file_task import FileTask
from haltwise.tasks.mano import Mano
from haltwise.tasks.parity import Parity

SequenceTask = Mano | Parity | FileTask
