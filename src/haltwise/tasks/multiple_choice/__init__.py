"""Multiple-choice tasks: load a task's splits, or format new questions with a task's stored prompt."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from haltwise.tasks.multiple_choice import benchmarks, files
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS, BenchmarkPrompt
from haltwise.tasks.multiple_choice.questions import (
    Normalisation,
    QuestionOptions,
    QuestionSet,
    Splits,
)
from haltwise.tasks.table import Source
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import PathLike

_FOR_BOTH = {"shots", "limit", "seed", "validation_fraction", "normalisation"}
_FOR_BENCHMARKS = {"data", "extra_validation"}


def load_task(task: PathLike, options: QuestionOptions | None = None) -> Splits:
    """Load the splits of a benchmark, given its name, or of a file of questions."""
    options = options or QuestionOptions()
    given = options.model_dump(exclude_defaults=True).keys()
    if benchmark := BENCHMARKS.get(str(task).lower().replace("-", "_")):
        _refuse(given - _FOR_BOTH - _FOR_BENCHMARKS, f"your own files, not for {benchmark.name}")
        return benchmarks.load_benchmark(benchmark, options)
    if Path(task).is_dir():
        raise InputError(f"{task}: is a folder; give a file, or a benchmark's name with the folder as --data")
    if not Path(task).suffix and not Path(task).exists():
        raise unknown("benchmark or file", str(task), BENCHMARKS)
    _refuse(given & _FOR_BENCHMARKS, f"benchmarks, not for {task}")
    if options.classes and options.choice_columns:
        raise InputError("give --classes or --choice-columns, not both")
    return files.load_file(task, options)


def format_questions(
    path: Source,
    prompt: dict[str, Any],
    normalisation: Normalisation,
    options: QuestionOptions | None = None,
) -> QuestionSet:
    """Format every question of a file, in order, with the stored `prompt` of another question set.

    Any question may lack an answer. `options` say only how the file and a benchmark's shots are read.
    """
    with error_context("the policy's prompt"):
        settings = BenchmarkPrompt.parse(prompt) if "benchmark" in prompt else files.FilePrompt.parse(prompt)
    if isinstance(settings, BenchmarkPrompt):
        questions = benchmarks.format_like_benchmark(path, settings, options or QuestionOptions())
    else:
        questions = files.format_file(path, settings, options or QuestionOptions())
    return QuestionSet(tuple(questions), Path(str(path)).name, "new", 0, prompt, normalisation)


def _refuse(options: Collection[str], purpose: str) -> None:
    if options:
        raise InputError(f"--{min(options).replace('_', '-')} is for {purpose}; leave it out")
