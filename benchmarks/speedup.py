"""An export of `speedup` against what a user would run in its place, on its job's test rows.

python benchmarks/speedup.py rivals DIR
python benchmarks/speedup.py rivals DIR --more   # needs openvino and nncf
python benchmarks/speedup.py profile DIR
python benchmarks/speedup.py shortcuts DIR --gain 1.5
python benchmarks/speedup.py traced DIR
python benchmarks/speedup.py sotaku puzzles.csv --threshold 0.79
"""

import csv
import json
import runpy
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import onnx
import torch
import tyro

import haltwise as hw
from haltwise.experiments import rivals as usual
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.sources.speedup import Speedup
from haltwise.experiments.sources.trained import stored_settings
from haltwise.inference.export.runner import CPU, exported_runner
from haltwise.inference.export.session import import_runtime
from haltwise.inference.inputs.candidates import CandidateInputs
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.timing import interleave
from haltwise.models.encoder import checkpoint
from haltwise.models.encoder.exits import padded
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.tasks.base import Dataset


def rivals(folder: Path, /, *, more: bool = False, repeats: int = 5) -> None:
    """`more` adds OpenVINO's int8, and int8 after ONNX Runtime's optimiser for Transformers."""
    job, export = _job(folder), exported_runner(folder)
    data, tokenizer = job.splits["test"], export.inputs.tokenizer
    forwards = usual.usual_rivals(job.source, tokenizer)
    if more:
        graph = usual.float_graph(checkpoint.in_transformers(job.source), tokenizer)
        texts = job.splits["train"].inputs[:300]
        forwards["OpenVINO int8"] = _openvino(graph, [padded([each]) for each in tokenizer.encode(texts)[0]])
        forwards["optimised int8"] = _optimised(job.source, tokenizer)
    timed = usual.race(export, forwards, data.sample(export.inputs.timed_rows, 0), repeats)
    for each in timed:
        low, high = each.speedup_range
        print(
            f"{each.name}, batches of {each.batch_size}: {1000 * each.seconds:.2f} ms an input; the "
            f"export is {each.speedup:.2f}× as fast ({low:.2f} to {high:.2f})"
        )
    if export.inputs.exits.task not in ("tagging", "multi-label"):
        answers = {name: _answers(forward, export.inputs, data) for name, forward in forwards.items()}
        answers["the export"] = export.predict(data).answers.reshape(len(data), -1)
        original = answers.pop(usual.TRANSFORMERS)
        for name, own in answers.items():
            print(f"{name} keeps {_kept(own, original):.1%} of the original's answers to {len(data)} inputs")


def profile(folder: Path, /) -> None:
    """The share of the graph's time that each kind of operator takes, in batches of 32."""
    export, runtime = exported_runner(folder), import_runtime()
    data = _job(folder).splits["test"].sample(export.inputs.timed_rows, 0)
    with tempfile.TemporaryDirectory() as scratch:
        options = runtime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        with mock.patch.object(runtime, "SessionOptions", return_value=options):
            export = exported_runner(folder)
        for batch in data.parts(usual.BATCH):
            export.predict(batch)
        events = json.loads(Path(export.backend.session.session.end_profiling()).read_bytes())
    times = Counter()
    for event in events:
        operator = event["args"].get("op_name")
        if operator not in (None, "If", "Loop"):  # whose times include their contents
            times[operator] += event["dur"]
    print(", ".join(f"{name} {each / times.total():.0%}" for name, each in times.most_common(8)))


def shortcuts(folder: Path, /, gain: float) -> None:
    """What a reranker keeps if it gets that `gain` from fewer candidates or layers. It is replayed.

    Both run in float32, and the shallow one has haltwise's trained head, which favours them.
    """
    record = hw.Trajectories.load(folder / "run/float32/test.safetensors")
    inputs = exported_runner(folder).inputs
    lists = np.split(record.logits[:, :, 0], inputs.ends(_job(folder).splits["test"])[:-1])  # each [n, T]

    def top(count: int | None, depth: int) -> np.ndarray:
        return np.concatenate([_top(each[None, :count, depth - 1], inputs.exits.top_k) for each in lists])

    original = top(None, record.loops)
    count, depth = round(median(map(len, lists)) / gain), round(record.loops / gain)
    print(f"the first {count} candidates keep {_kept(top(count, record.loops), original):.1%}")
    print(f"the first {depth} layers keep {_kept(top(None, depth), original):.1%}")


def traced(folder: Path, /, *, int8: bool = False, rows: int = 48, repeats: int = 3) -> None:
    """The graph that is built by hand against a traced one, for the same classifier and policy."""
    stored = hw.Policy.load(folder / "policy.json")
    policy, texts = hw.Policy(stored.readout, stored.threshold), _job(folder).splits["test"].inputs[:rows]
    with tempfile.TemporaryDirectory() as scratch:
        hw.export(folder / "run/model", out=Path(scratch, "built"), policy=policy, int8=int8)
        with mock.patch.object(checkpoint, "is_built_in", return_value=False):
            hw.export(folder / "run/model", out=Path(scratch, "traced"), policy=policy, int8=int8)
        models = {name: hw.load(Path(scratch, name)) for name in ("built", "traced")}
        print({name: f"{Path(scratch, name, 'model.onnx').stat().st_size / 1e6:.2f} MB" for name in models})
        for size in (1, 32):
            sides = {name: partial(model.predict, texts, batch_size=size) for name, model in models.items()}
            print(f"batches of {size}:", _against_the_first(sides, repeats))


def sotaku(puzzles: Path, /, threshold: float, *, count: int = 256, repeats: int = 3) -> None:
    """Sotaku's export in ONNX Runtime alone. examples/sotaku.py says where its weights are."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/sotaku.py"))
    with puzzles.open(encoding="utf-8", newline="") as file:
        texts = [row["puzzle"] for row in csv.DictReader(file)]
    texts = texts[:: len(texts) // count][:count]
    cells = torch.tensor([[int(digit) for digit in text] for text in texts])
    module, policy = example["load"](), hw.Policy("top1", threshold)
    with tempfile.TemporaryDirectory() as scratch:
        hw.export(module, out=scratch, policy=policy, inputs=cells[:8])
        session = import_runtime().InferenceSession(Path(scratch, "model.onnx"))

    def exported() -> np.ndarray:
        return np.concatenate([session.run(None, {"inputs": each.numpy()})[1] for each in cells.split(16)])

    live = partial(hw.Model(module).predict, texts, policy=policy)
    depths = exported()
    print(f"mean depth {depths.mean():.2f}; {np.sum(depths == live().depths)} of {count} equal predict's")
    plain = torch.inference_mode()(partial(example["plain_loop"], texts))
    print(_against_the_first({"the export": exported, "predict": live, "the plain loop": plain}, repeats))


def _job(folder: Path) -> Speedup:
    return Speedup(stored_settings(RunFolder(folder / "run")), folder / "run", RunOptions())


def _against_the_first(sides: dict[str, Callable], repeats: int) -> str:
    interleave(sides, 1, CPU)
    (first, own), *others = ((name, median(each)) for name, each in interleave(sides, repeats, CPU).items())
    return "; ".join(f"{first} is {seconds / own:.2f}× as fast as {name}" for name, seconds in others)


def _answers(forward: usual.Forward, inputs: TextInputs, data: Dataset) -> np.ndarray:
    """Each input's class or top candidates."""
    tokens = inputs.tokenizer.encode(inputs.model_inputs(data))[0]
    if not isinstance(inputs, CandidateInputs):
        return np.array([forward(padded([each])).argmax(1) for each in tokens])
    lists = (forward(padded(tokens[start:end])) for start, end in pairwise([0, *inputs.ends(data)]))
    return _top(np.stack([each[:, inputs.exits.score_column] for each in lists]), inputs.exits.top_k)


def _top(scores: np.ndarray, top_k: int) -> np.ndarray:
    return np.argsort(-scores, 1, kind="stable")[:, :top_k]


def _kept(own: np.ndarray, original: np.ndarray) -> float:
    return float(np.mean([np.isin(theirs, ours) for ours, theirs in zip(own, original, strict=True)]))


def _openvino(graph: onnx.ModelProto, examples: list[dict]) -> usual.Forward:
    """With NNCF's static quantisation for Transformers."""
    sys.modules["openvino_telemetry"] = None  # with which neither library can send anything
    import nncf
    import openvino

    core = openvino.Core()
    names = [each.name for each in graph.graph.input]
    feeds = nncf.Dataset([{name: each[name] for name in names} for each in examples])
    model = nncf.quantize(
        core.read_model(graph.SerializeToString()), feeds, model_type=nncf.ModelType.TRANSFORMER
    )
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    return lambda batch: compiled({name: batch[name] for name in names})[0]


def _optimised(source: Path, tokenizer: EncoderTokenizer) -> usual.Forward:
    """The optimiser knows the graphs of PyTorch's older exporter, with attention written out."""
    import_runtime()
    from onnxruntime.transformers.optimizer import optimize_model

    model = checkpoint.in_transformers(source)
    model.set_attn_implementation("eager")
    names = ["input_ids", "attention_mask"]
    example = padded(tokenizer.encode(["a a a", "a"])[0])
    with tempfile.TemporaryDirectory() as scratch:
        torch.onnx.export(
            model,
            tuple(torch.from_numpy(example[name]) for name in names),
            file := f"{scratch}/model.onnx",
            input_names=names,
            dynamic_axes={name: {0: "N", 1: "L"} for name in names},
            dynamo=False,
        )
        optimised = optimize_model(file)
    print("fused:", {name: n for name, n in optimised.get_fused_operator_statistics().items() if n})
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    return usual.plain_int8(optimised.model, ("MatMul", "Gather", "Attention"), extra_options=options)


if __name__ == "__main__":
    commands = rivals, profile, shortcuts, traced, sotaku
    tyro.extras.subcommand_cli_from_dict({each.__name__: each for each in commands})
