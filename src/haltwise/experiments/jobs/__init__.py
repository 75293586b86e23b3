"""What differs between the two kinds of run: one on a sequence task, and one on text."""

from haltwise.experiments.jobs.sequence import SequenceJob
from haltwise.experiments.jobs.text import TextJob
from haltwise.experiments.plan import RunSettings
from haltwise.tasks.text import Text


def job_for(settings: RunSettings) -> SequenceJob | TextJob:
    task = settings.task
    return TextJob(settings, task) if isinstance(task, Text) else SequenceJob(settings, task)
