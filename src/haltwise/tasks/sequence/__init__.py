"""Tasks whose examples are short token sequences with one answer: MANO, parity, and the user's file."""

from haltwise.tasks.sequence.examples import NO_TARGET, Alphabet, Examples
from haltwise.tasks.sequence.listed import Listed
from haltwise.tasks.sequence.mano import Mano
from haltwise.tasks.sequence.parity import Parity

SequenceTask = Mano | Parity | Listed

__all__ = ["NO_TARGET", "Alphabet", "Examples", "Listed", "Mano", "Parity", "SequenceTask"]
