"""Recording all depths on 8-shot ARC-Easy, against lm-evaluation-harness scoring one. Both in float32.

python benchmarks/scoring.py DATA
"""

import statistics
import time
from pathlib import Path

import numpy as np
import tyro
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import haltwise as hw
from haltwise.cli.output import show
from haltwise.core.trajectories import columns_of
from haltwise.inference.timing import interleave
from haltwise.reporting.pieces import Table
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.options import QuestionOptions
from haltwise.utils.devices import choose_device, describe


def main(
    data: Path,
    /,
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    questions: int = 12,
    harness_batches: tuple[int, ...] = (1, 8),
    repeats: int = 3,
    device: str = "auto",
) -> None:
    """Time both sides in turns, tokenisation included, and check that their scores agree.

    Args:
        data: A folder with ARC-Easy's rows, as `haltwise evaluate --data` takes it.
        model: A Llama-style model, since transformers has to run it too.
        questions: The size of the seeded sample of the test split.
        harness_batches: The harness's batch sizes. The comparison is with the fastest.
        repeats: Turns for each side, after one to warm up.
        device: Where both run.
    """
    where = choose_device(device)
    asked = load_task("arc_easy", QuestionOptions(data=data, shots=8, limit=questions)).test
    pairs = [(question.prompt(), choice) for question in asked.questions for choice in question.choices]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    ours = hw.load(model, device=where, dtype="float32")
    sides = {f"haltwise, {ours.loops} depths": lambda: ours.record(asked)}
    for size in harness_batches:
        theirs = HFLM(model, device=str(where), dtype="float32", batch_size=size)
        sides[f"lm-eval, batch {size}"] = lambda lm=theirs: lm.loglikelihood(requests, disable_tqdm=True)
    results, cpu = [], []
    for side in sides.values():
        start = time.process_time()
        results.append(side())
        cpu.append(time.process_time() - start)
    sums = columns_of(results[0])["choice_sums"][:, -1]
    difference = np.abs(sums[np.isfinite(sums)] - [total for total, _ in results[1]]).max()
    medians = [statistics.median(seconds) for seconds in interleave(sides, repeats, where).values()]
    header = ("side", "seconds a question", "CPU seconds a question, first run")
    rows = [
        (name, f"{median / questions:.3f}", f"{first / questions:.3f}")
        for name, median, first in zip(sides, medians, cpu, strict=True)
    ]
    show(
        Table(f"{model}, {questions} questions, {describe(where)}", header, rows),
        f"haltwise is {min(medians[1:]) / medians[0]:.2f}× as fast. Scores agree to {difference:.1e}.",
    )


if __name__ == "__main__":
    tyro.cli(main)
