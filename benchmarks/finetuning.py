"""Fine-tuned runs against transformers: accuracy, depth and time, in float32 and with tokenising.

python benchmarks/finetuning.py test.csv RUN...

Speed-ups are over the first run's backbone at full depth in transformers. Validation data chose each policy.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from transformers import AutoModel, AutoTokenizer

import haltwise as hw
from haltwise.analysis.compare import operating_policy
from haltwise.cli.output import show
from haltwise.experiments.analyse import with_labels
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.results import Analysis, read_result
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.timing import interleave
from haltwise.reporting.pieces import Table
from haltwise.tasks.classification import TextLayout
from haltwise.tasks.options import TextOptions
from haltwise.tasks.tables.reader import read_table
from haltwise.utils.devices import choose_device, describe

BATCH = 32


def in_transformers(folder: Path, device: torch.device) -> Callable[[list[str]], object]:
    """The backbone alone, which spares this side the head."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder).to(device)
    encode = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    return torch.inference_mode()(lambda texts: model(**encode(texts).to(device)))


def policies(folder: RunFolder) -> Iterator[tuple[str, hw.Policy]]:
    """The exit rules that are worth showing for a run's objective."""
    objective, analysis = stored_settings(folder).objective, read_result(folder.analysis, Analysis)
    yield "certified", hw.Policy.load(folder.policy)
    readouts = [objective.own_readout or analysis.best_readout]
    if objective.is_baseline:
        yield "best fixed depth", hw.Policy.fixed(analysis.policy.best_fixed.depth)
        readouts.append("patience")
    for name in readouts:
        yield "uncertified", operating_policy(analysis.frontiers[name], analysis.loops)


def main(
    texts: Path,
    runs: tuple[Path, ...],
    /,
    *,
    batches: int = 6,
    requests: int = 24,
    repeats: int = 5,
    device: str = "auto",
) -> None:
    """The timed `batches` and single `requests` are evenly spaced among the texts, sorted by length."""
    where, sides, rows = choose_device(device), [], []
    for run in runs:
        folder, model = RunFolder(run), hw.load(run, device=where, dtype="float32")
        test = with_labels(folder.records())[1]
        sides.append(in_transformers(folder.model, where))
        rows.append(
            [run.name, "full depth, in transformers", f"{test.correct[:, -1].mean():.1%}", test.loops]
        )
        for name, policy in policies(folder):
            depths = policy.depths(test)
            accuracy = test.correct[np.arange(len(test)), depths - 1].mean()
            sides.append(partial(model.predict, policy=policy, batch_size=BATCH))
            rows.append([run.name, f"{name}: {policy}", f"{accuracy:.1%}", f"{depths.mean():.2f}"])
    tokenizer = AutoTokenizer.from_pretrained(RunFolder(runs[0]).model)
    table = read_table(texts, TextLayout(), TextOptions())
    ordered = sorted(table.column("text"), key=lambda text: len(tokenizer(text)["input_ids"]))
    for size, count in ((BATCH, batches), (1, requests)):
        starts = ((np.arange(count) + 0.5) / count * (len(ordered) - size)).astype(int)
        seconds = np.zeros((len(sides), repeats))
        for number, start in enumerate(starts):  # the sides take turns on every batch
            calls = {index: partial(side, ordered[start : start + size]) for index, side in enumerate(sides)}
            if not number:
                interleave(calls, 1, where)
            seconds += list(interleave(calls, repeats, where).values())
        for row, own in zip(rows, seconds, strict=True):
            ratios = seconds[0] / own
            row.append(f"{1000 * statistics.median(own) / size / count:.1f}")
            row.append(f"{np.median(ratios):.1f}× ({ratios.min():.1f} to {ratios.max():.1f})")
    header = [
        "run",
        "rule",
        "accuracy",
        "depth",
        f"ms a text, batch {BATCH}",
        "speed-up",
        "ms alone",
        "speed-up",
    ]
    show(Table(describe(where), header, rows))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
