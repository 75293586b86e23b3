"""Multiple-choice tasks: load a task's splits, or format new questions with a task's stored prompt."""

from pathlib import Path
from typing import Any

from haltwise.tasks.multiple_choice.benchmarks import (
    BENCHMARKS,
    BenchmarkPrompt,
    benchmark_name,
    load_benchmark,
)
from haltwise.tasks.multiple_choice.files import FilePrompt, load_file
from haltwise.tasks.multiple_choice.questions import Splits
from haltwise.tasks.options import QuestionOptions
from haltwise.utils.config import check_apply, given
from haltwise.utils.errors import InputError, error_context, unknown
from haltwise.utils.storage import PathLike

_FOR_BENCHMARKS = {"data", "extra_validation"}
_FOR_BOTH = {"shots", "limit", "seed", "validation_fraction", "normalisation"}


def load_task(task: PathLike, options: QuestionOptions | None = None) -> Splits:
    """Load the splits of a benchmark, given its name, or of a file of questions."""
    options = options or QuestionOptions()
    if benchmark := BENCHMARKS.get(benchmark_name(task)):
        check_apply(given(options), _FOR_BOTH | _FOR_BENCHMARKS, f"to the benchmark {benchmark.name}")
        return load_benchmark(benchmark, options)
    if Path(task).is_dir():
        raise InputError(f"{task}: is a folder; give a file, or a benchmark's name with the folder as --data")
    if not Path(task).suffix and not Path(task).exists():
        raise unknown("benchmark or file", str(task), BENCHMARKS)
    for_files = QuestionOptions.model_fields.keys() - _FOR_BENCHMARKS
    check_apply(given(options), for_files, f"to {task}, which is not a benchmark")
    if options.classes and options.choice_columns:
        raise InputError("give --classes or --choice-columns, not both")
    return load_file(Path(task), options)


def parse_prompt(stored: dict[str, Any]) -> BenchmarkPrompt | FilePrompt:
    """The prompt that a policy stores, which formats new questions as the policy's own were."""
    with error_context("the policy's prompt"):
        return BenchmarkPrompt.parse(stored) if "benchmark" in stored else FilePrompt.parse(stored)
