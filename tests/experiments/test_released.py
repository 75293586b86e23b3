"""Released weights and real questions, against lm-evaluation-harness's own tasks and model class."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import haltwise as hw
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS, read_split
from haltwise.tasks.options import QuestionOptions

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M"
SUBJECT = "abstract_algebra"  # MMLU's first
# The harness reads a prompt anew for each choice, and these two have the longest.
QUESTIONS = dict.fromkeys(BENCHMARKS, 2) | {"arc_challenge": 1, "hellaswag": 1}


@pytest.fixture(scope="module")
def models(test_data):
    from lm_eval.models.huggingface import HFLM

    return hw.load(MODEL, device="cpu", dtype="float32"), HFLM(MODEL, device="cpu", dtype="float32")


@pytest.mark.parametrize("name", BENCHMARKS)
def test_prompts_equal_the_harnesss_and_scores_agree(name, models, test_data):
    (ours, theirs), data, count = models, test_data / "data" / "hub", QUESTIONS[name]
    benchmark, harness = (
        BENCHMARKS[name],
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/harness_tasks.py")),
    )
    task = harness["harness_task"](
        name, data, shots=benchmark.shots, subject=SUBJECT if name == "mmlu" else None
    )
    requests = harness["harness_requests"](task, limit=count)

    # The harness takes the file's first questions, which here may lie in either split.
    splits = load_task(name, QuestionOptions(data=data))
    scored = [
        *(splits.validation.questions if benchmark.scored_split == "validation" else ()),
        *splits.test.questions,
    ]
    by_id = {question.id: question for question in scored}
    first = read_split(benchmark, benchmark.scored_split, data)[:count]
    formatted = replace(splits.test, questions=tuple(by_id[item.id] for item in first))
    assert [[(q.prompt(), choice) for choice in q.choices] for q in formatted.questions] == requests

    record = ours.record(formatted)
    sums = record._columns["choice_sums"][:, -1]
    expected = [total for total, _ in theirs.loglikelihood(task.instances, disable_tqdm=True)]
    print(f"{name}: the greatest difference is {np.abs(sums[np.isfinite(sums)] - expected).max():.1e}")
    np.testing.assert_allclose(sums[np.isfinite(sums)], expected, rtol=0, atol=1e-3)
