"""A default fine-tuning beside what a user would run instead: test accuracy, and time with tokenising.

    python benchmarks/finetuning.py RUN [--cut CUT]

CUT is an ordinary fine-tuning with fewer layers and `model.classifier`. The ordinary models run in
transformers, and every model in float32.
TF-IDF has words and letters, and a linear SVM that is trained on the run's training rows.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import haltwise as hw
from haltwise.core.trajectories import untrained_rows
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.sources.finetuning import Finetuning
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.timing import interleave
from haltwise.tasks.base import Dataset
from haltwise.utils.devices import describe

BATCH = 32
CPU = torch.device("cpu")

Classify = Callable[[list[Any]], Any]


def in_transformers(run: Path, longest: int) -> Classify:
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForSequenceClassification.from_pretrained(run / "model")
    encode = partial(tokenizer, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    return torch.inference_mode()(lambda texts: model(**encode(texts)).logits.argmax(-1))


def tf_idf(train: Dataset) -> Classify:
    def joined(texts: Sequence[Any]) -> list[str]:
        return [text if isinstance(text, str) else " ".join(text) for text in texts]

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, letters), LinearSVC(random_state=0))
    model.fit(joined(train.inputs), train.labels.numbers)
    return lambda texts: model.predict(joined(texts))


def seconds_per_text(
    sides: dict[str, Classify], texts: list[Any], batches: int, repeats: int
) -> dict[str, float]:
    """On batches that are evenly spaced among the texts, which are sorted by length. The sides take turns."""
    starts = ((np.arange(batches) + 0.5) / batches * (len(texts) - BATCH)).astype(int)
    totals = dict.fromkeys(sides, 0.0)
    for start in starts:
        calls = {name: partial(side, texts[start : start + BATCH]) for name, side in sides.items()}
        if start == starts[0]:
            interleave(calls, 1, CPU)
        for name, seconds in interleave(calls, repeats, CPU).items():
            totals[name] += statistics.median(seconds) / BATCH / batches
    return totals


def main(run: Path, /, *, cut: Path | None = None, batches: int = 6, repeats: int = 3) -> None:
    settings, policy = stored_settings(RunFolder(run)), hw.Policy.load(run / "policy.json")
    splits = Finetuning(settings, run, RunOptions()).splits
    test = hw.Trajectories.load(run / "test.safetensors")
    rows, texts = untrained_rows(test), splits["test"].inputs
    sides: dict[str, Classify] = {}
    right, depths = {}, {}
    for name, folder in {"ordinary": run / "ordinary", "cut": cut}.items():
        if folder:
            record = hw.Trajectories.load(folder / "test.safetensors")
            sides[name] = in_transformers(folder, settings.model.block)
            right[name], depths[name] = record.correct[:, -1], record.loops
    exits = policy.depths(test)
    sides["default"] = partial(
        hw.load(run, device="cpu").predict, policy=policy, batch_size=BATCH, force=True
    )
    right["default"], depths["default"] = test.correct[np.arange(len(test)), exits - 1], exits[rows].mean()
    sides["TF-IDF"] = tf_idf(splits["train"])
    right["TF-IDF"], depths["TF-IDF"] = sides["TF-IDF"](texts) == test.labels, 0
    seconds = seconds_per_text(sides, [texts[row] for row in test.tokens.argsort()], batches, repeats)
    print(f"{run.name}, {len(rows):,} test rows, {describe(CPU)}")
    for name, each in seconds.items():
        speed = f"{1000 * each:.2f} ms a text, {seconds['ordinary'] / each:.1f}×"
        print(f"  {name}: {right[name][rows].mean():.1%} at depth {depths[name]:.2f}; {speed}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
