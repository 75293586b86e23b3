"""What a user would run in place of an export: the model in transformers, and its plain int8 graph."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from haltwise.inference.export.builder import Builder
from haltwise.inference.export.runner import CPU
from haltwise.inference.export.session import Session, import_runtime
from haltwise.inference.export.tracing import call, quietly, trace
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Rival, interleave
from haltwise.models.encoder.checkpoint import in_transformers
from haltwise.models.encoder.exits import padded
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import log
from haltwise.utils.progress import progress

TRANSFORMERS = "transformers"
PLAIN_INT8 = "plain int8"
BATCH = 32
MOST_ALONE = 48  # rows that are timed one at a time
REPEATS = 3
_OWN = "export"

Forward = Callable[[Mapping[str, NDArray]], NDArray]  # from a padded batch to its logits


def race(
    export: Runner[TextInputs], forwards: Mapping[str, Forward], data: Dataset, repeats: int = REPEATS
) -> tuple[Rival, ...]:
    """Time an export by turns with its rivals, tokenising included: alone, and in length-sorted batches."""
    tokenizer = export.inputs.tokenizer
    order = np.argsort([len(each) for each in tokenizer.encode([*map(str, data.inputs)])[0]], kind="stable")
    spaced = order[:: -(-len(order) // MOST_ALONE)]
    found = []
    for size, rows in ((1, spaced), (min(BATCH, len(order)), order)):
        batches = [data.take(rows[start : start + size]) for start in range(0, len(rows), size)]
        sides = {name: partial(_run, forward, export.inputs, batches) for name, forward in forwards.items()}
        sides[_OWN] = partial(_run_export, export, batches)
        with progress(f"timing batches of {size}", (1 + repeats) * len(sides)) as advance:
            interleave(sides, 1, CPU, advance)  # the warm-up
            seconds = interleave(sides, repeats, CPU, advance)
        own = seconds.pop(_OWN)
        for name, theirs in seconds.items():
            ratios = np.divide(theirs, own)
            spread = float(ratios.min()), float(ratios.max())
            found.append(Rival(name, size, median(theirs) / len(rows), median(theirs) / median(own), spread))
    return tuple(found)


def float_graph(model: Any, tokenizer: EncoderTokenizer) -> onnx.ModelProto:
    """A model of transformers' as PyTorch's exporter gives it, with fused attention."""
    example = _inputs(model, padded(tokenizer.encode(["a " * count for count in (9, 5, 3)])[0]))

    def logits(*given: torch.Tensor) -> torch.Tensor:
        return model(**dict(zip(example, given, strict=True))).logits

    traced = trace("the original", logits, list(example.values()), [[0, 1]] * len(example))
    g = Builder()
    g.named(call(g, traced, list(example))[0], "logits")
    inputs: Any = dict.fromkeys(example, (onnx.TensorProto.INT64, ["N", "L"]))
    return g.model(inputs, {"logits": (onnx.TensorProto.FLOAT, None)})


def plain_int8(
    graph: onnx.ModelProto, operators: Sequence[str] = ("MatMul", "Gather"), **options: Any
) -> Forward:
    """A graph through ONNX Runtime's own dynamic quantiser, with all of its optimisations."""
    import_runtime()
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder, quietly():
        file = Path(folder, "model.onnx")
        quantize_dynamic(graph, file, list(operators), **options)
        session = Session(file.read_bytes())
    return lambda batch: session.run(batch)[0]


def usual_rivals(original: Path, tokenizer: EncoderTokenizer) -> dict[str, Forward]:
    model = in_transformers(original)

    @torch.inference_mode()
    def forward(batch: Mapping[str, NDArray]) -> NDArray:
        return model(**_inputs(model, batch)).logits.numpy()

    try:
        return {TRANSFORMERS: forward, PLAIN_INT8: plain_int8(float_graph(model, tokenizer))}
    except Exception as error:  # the export is written by now, and a rival that fails must not hide that
        log.info(f"plain int8 is not timed, since this model does not convert to it ({error!s:.200})")
        return {TRANSFORMERS: forward}


def _inputs(model: Any, batch: Mapping[str, NDArray]) -> dict[str, torch.Tensor]:
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    return {name: torch.from_numpy(each) for name, each in batch.items() if has_types or "type" not in name}


def _run(forward: Forward, inputs: TextInputs, batches: Sequence[Dataset]) -> None:
    """The many pairs of a query or of a text's labels are themselves sorted and batched."""
    for batch in batches:
        tokens = sorted(inputs.tokenizer.encode(inputs.model_inputs(batch))[0], key=len)
        for start in range(0, len(tokens), BATCH):
            forward(padded(tokens[start : start + BATCH]))


def _run_export(export: Runner, batches: Sequence[Dataset]) -> None:
    for batch in batches:
        export.predict(batch)
