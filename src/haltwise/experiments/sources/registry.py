"""Which source a job's settings ask for."""

from pathlib import Path

from haltwise.experiments.settings import EvaluationSettings, RunOptions, RunSettings
from haltwise.experiments.sources.base import Source
from haltwise.experiments.sources.existing import ExistingModel
from haltwise.experiments.sources.finetuning import Finetuning
from haltwise.experiments.sources.lenses import Lenses
from haltwise.experiments.sources.own_model import OwnModelTraining
from haltwise.experiments.sources.sequences import SequenceTraining
from haltwise.experiments.sources.staged import StagedFinetuning
from haltwise.experiments.sources.text import TextTraining
from haltwise.experiments.sources.trained import TrainedModel
from haltwise.utils.errors import InputError

TRAINED: list[type[TrainedModel]] = [Finetuning, StagedFinetuning, OwnModelTraining, TextTraining, Lenses]


def trained_source(model: object, task: object) -> type[TrainedModel]:
    """The source for a recipe's model.name and task.name. Any others are a sequence task and its model."""
    by_model = [each for each in TRAINED if each.model_name and each.model_name == model]
    by_task = [each for each in TRAINED if each.task_name == task]
    source = next(iter(by_model + by_task), SequenceTraining)
    if source.model_name not in (None, model) or source.task_name not in (None, task):
        raise InputError(
            f'task.name = "{source.task_name}" and model.name = "{source.model_name}" go together'
        )
    return source


def source_of(settings: RunSettings | EvaluationSettings, path: Path, options: RunOptions) -> Source:
    if isinstance(settings, EvaluationSettings):
        return ExistingModel(settings, path, options)
    return source_of_run(settings, path, options)


def source_of_run(settings: RunSettings, path: Path, options: RunOptions) -> TrainedModel:
    by_objective = (each for each in TRAINED if each.objective_kind == settings.objective.kind)
    return next(by_objective, trained_source(settings.model.name, settings.task.name))(
        settings, path, options
    )
