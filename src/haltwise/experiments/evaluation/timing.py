"""An evaluation's time: a policy's, measured on a sample, and the whole job's, estimated."""

import random
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from haltwise.analysis.compare import policy_at
from haltwise.core.policy import Policy
from haltwise.experiments.evaluation.recording import Recording
from haltwise.inference.language import LanguageModel
from haltwise.tasks.multiple_choice.questions import QuestionSet, sample
from haltwise.utils.devices import describe
from haltwise.utils.errors import log
from haltwise.utils.storage import Json, read_json, write_json

REPEATS = 3
PASSES = 3 + 2 * REPEATS  # over the sample: two warm-ups, one to time the loops, and both sides in turn
SHARE = 0.1  # of the recording's work
FEWEST_TIMED = 4
PROBE_SECONDS = 5


def timed_sample(validation: QuestionSet, test: QuestionSet) -> QuestionSet:
    count = round(SHARE * (len(validation.questions) + len(test.questions)) / PASSES)
    return replace(test, questions=sample(test.questions, max(count, FEWEST_TIMED), test.seed))


def worth_timing(policy: Policy, results: Json) -> tuple[Policy, bool]:
    """The policy; or, where that is full depth, Table 3's cheapest point. Also whether it is certified."""
    cheapest = min(filter(None, results["table"].values()), key=lambda point: point["validation_cost"])
    if policy != Policy.fixed(results["loops"]) or cheapest["validation_cost"] >= results["loops"]:
        return policy, True
    return policy_at(cheapest["readout"], cheapest), False


def measure(
    model: LanguageModel, questions: QuestionSet, policy: Policy, file: Path, batch_size: int | None
) -> Json:
    """Kept in `file` until the policy, the hardware or the batch size changes."""
    asked = {"policy": str(policy), "hardware": describe(model._device), "batch_size": batch_size}
    if file.exists() and asked.items() <= (stored := read_json(file, "summary")).items():
        return stored
    log.info("timing %s on a sample of %d", policy, len(questions.questions))
    timing = asdict(model.bench(questions, policy=policy, batch_size=batch_size, repeats=REPEATS)) | asked
    write_json(file, "summary", timing)
    return timing


def estimate_recording(recordings: Sequence[Recording]) -> float:
    """Seconds for all that remains, from a few of its batches, which are much alike in size."""
    batches = [(each, rows) for each in recordings for rows, _ in each.batches]
    random.Random(0).shuffle(batches)
    seconds: list[float] = []
    for recording, rows in batches:
        start = time.perf_counter()
        recording.record(rows)
        seconds.append(time.perf_counter() - start)
        if sum(seconds[1:]) > PROBE_SECONDS:
            break
    warm = seconds[1:] or seconds  # the first also warms up
    return len(batches) * sum(warm) / max(len(warm), 1)
