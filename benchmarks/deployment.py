"""An exported classifier against ONNX Runtime at fixed depths and against transformers, tokenising included.

python benchmarks/deployment.py RUN test.csv
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from finetuning import in_transformers
from tokenizers import Tokenizer
from transformers import AutoModel

import haltwise as hw
from haltwise.cli.output import show
from haltwise.inference.export.builder import quietly
from haltwise.inference.export.runner import Session
from haltwise.inference.timing import interleave
from haltwise.reporting.pieces import Table
from haltwise.tasks.classification import Classification
from haltwise.utils.devices import describe

CPU = torch.device("cpu")


def in_runtime(graph: Path, tokenizer: Tokenizer) -> Callable[[list[str]], list]:
    session = Session(graph).session

    def run(texts: list[str]) -> list:
        batch = tokenizer.encode_batch(texts)
        ids, mask = (np.array([getattr(text, name) for text in batch]) for name in ("ids", "attention_mask"))
        return session.run(None, {"input_ids": ids, "attention_mask": mask})

    return run


def export_the_usual_way(model: Path, graph: Path) -> None:
    """transformers' backbone through PyTorch's exporter, which spares this side the head."""
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    shapes = {name: {0: "N", 1: "L"} for name in inputs}
    with quietly():
        backbone = AutoModel.from_pretrained(model).eval()
        torch.onnx.export(backbone, (), graph, kwargs=inputs, dynamic_shapes=shapes, verbose=False)


def main(run: Path, test: Path, /, *, batches: int = 10, requests: int = 256, repeats: int = 5) -> None:
    """The timed `batches` of 32 and single `requests` are evenly spaced among the texts, sorted by length."""
    policy, val = hw.Policy.load(run / "policy.json"), hw.Trajectories.load(run / "validation.safetensors")
    kept = val.correct[np.arange(len(val)), policy.depths(val) - 1].mean()
    equal = int(np.argmax(val.correct.mean(0) >= min(kept, val.correct.mean(0).max()))) + 1
    never = hw.Policy(policy.readout, np.inf if val.stops(policy.readout) == "above" else -np.inf)
    exports = {
        "full depth": {"policy": hw.Policy.fixed(val.loops)},
        "depth 1": {"policy": hw.Policy.fixed(1)},
        "the policy": {},
        "the policy, int8": {"int8": True},
        f"depth {equal}, as accurate on validation rows": {"policy": hw.Policy.fixed(equal)},
        "a policy that never exits": {"policy": never},
    }
    data = Classification(path=str(test)).read()
    labels = np.array(data.labels.class_names)[data.labels.numbers]
    sides, rows = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in exports.items():
            made = hw.export(run, out=(folder := Path(scratch, "export")), **options)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            sides[name] = in_runtime(folder / "model.onnx", tokenizer)
            rows[name] = [name, "", "", f"{made.megabytes:.0f}"]
            if name.startswith("the policy"):
                print(made.statement)
                found = hw.load(folder).predict(data.inputs)
                rows[name][1:3] = (
                    f"{np.mean(found.answers == labels):.1%}",
                    f"{found.depths.mean():.2f}",
                )
        export_the_usual_way(run / "model", usual := Path(scratch, "usual.onnx"))
        sides["transformers' model, exported"] = in_runtime(usual, tokenizer)
    sides["transformers"] = in_transformers(run / "model", CPU)
    lengths = [len(each.ids) for each in map(tokenizer.encode, data.inputs)]
    ordered = [data.inputs[row] for row in np.argsort(lengths, kind="stable")]
    for size, count in ((1, requests), (32, batches)):
        starts = ((np.arange(count) + 0.5) / count * (len(ordered) - size)).astype(int)
        timed = [ordered[start : start + size] for start in starts]
        turns = {name: partial(lambda side: [*map(side, timed)], side) for name, side in sides.items()}  # noqa: B023
        interleave(turns, 1, CPU)
        seconds = {name: statistics.median(each) for name, each in interleave(turns, repeats, CPU).items()}
        for name, own in seconds.items():
            row = rows.setdefault(name, [name, "", "", ""])
            row += [f"{1000 * own / size / count:.2f}", f"{seconds['full depth'] / own:.2f}×"]
        depths = np.concatenate([sides["the policy"](batch)[1] for batch in timed])
        depth = np.average(
            depths, weights=[len(tokenizer.encode(text).ids) for batch in timed for text in batch]
        )
        possible = (seconds["full depth"] - seconds["depth 1"]) * (val.loops - depth) / (val.loops - 1)
        realised = (seconds["full depth"] - seconds["the policy"]) / possible
        print(f"batch {size}: token-weighted depth {depth:.2f}, realised saving {realised:.0%}")
    header = ["side", "accuracy", "depth", "MB", "ms alone", "speed-up", "ms a text, batch 32", "speed-up"]
    show(Table(describe(CPU), header, list(rows.values())))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
