"""Multiple-choice questions: the six benchmarks, and the user's own files."""

from haltwise.tasks.choice.benchmarks import BENCHMARKS
from haltwise.tasks.choice.load import load_task, pose
from haltwise.tasks.choice.options import AnswerForm, QuestionOptions
from haltwise.tasks.choice.question import Question, QuestionSet
from haltwise.tasks.choice.splits import Splits

__all__ = [
    "BENCHMARKS",
    "AnswerForm",
    "Question",
    "QuestionOptions",
    "QuestionSet",
    "Splits",
    "load_task",
    "pose",
]
