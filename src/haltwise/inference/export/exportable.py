"""A loaded model on its way into graphs. It is traced once, however many policies are then built in."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from haltwise.core.policy import Policy
from haltwise.core.positions import PositionExits
from haltwise.core.protocols import modules_of
from haltwise.core.readouts import missing_field
from haltwise.core.revised import Revised
from haltwise.inference.engine import unroll
from haltwise.inference.export.encoder import EncoderGraph
from haltwise.inference.export.graph import GraphModel, exit_graph
from haltwise.inference.export.manifest import ArraySpec, Manifest
from haltwise.inference.export.revised import RevisedGraph
from haltwise.inference.export.runner import GraphBackend
from haltwise.inference.export.traced import TracedArrays, TracedTexts
from haltwise.inference.inputs.arrays import ArrayInputs
from haltwise.inference.inputs.puzzles import PuzzleInputs
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.models.encoder.network import Encoder
from haltwise.tasks.base import Dataset, pick
from haltwise.tasks.queries import Query
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json

MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF
CHECKED_TEXTS = 32


class Exportable:
    """`examples` are inputs of the model's. An encoder needs none."""

    def __init__(self, runner: Runner, examples: Dataset | None = None) -> None:
        check_exportable(runner)
        self.runner = runner
        self._quantised: dict[str, Runner] = {}
        if examples is None and not isinstance(runner.inputs, TextInputs):
            raise InputError("to trace this model, give some of its inputs, with --task or inputs=")
        self.examples = _random_texts(runner.inputs) if examples is None else examples

    def fits(self, *, int8: bool) -> bool:
        """Whether its weights fit into one file."""
        weights = (weight for part in modules_of(self.runner.backend.module) for weight in part.parameters())
        return sum(weight.numel() for weight in weights) * (1 if int8 else 4) < 0.98 * MOST_BYTES

    def backend(
        self, policy: Policy, *, int8: bool, shows: Collection[str] = (), metadata: Json | None = None
    ) -> GraphBackend:
        """The graph with this policy. A record of it also has the fields that it `shows`."""
        if not self.fits(int8=int8):
            raise InputError(f"an ONNX file holds at most 2 GB{'' if int8 else '; export it with --int8'}")
        runner = self.runner
        live = runner.resolve(policy, force=True)
        if live.readout and live.readout.reads not in self.model.example:
            raise missing_field(live.readout)
        wanted = {"logits", "mask", *shows, *([live.readout.reads] if live.readout else [])}
        fields = sorted(wanted & self.model.example.keys())
        graph = exit_graph(self.model, live, fields, int8=int8)
        for key, value in (metadata or {}).items():
            graph.metadata_props.add(key=key, value=value)
        manifest = Manifest(
            **self._about_the_inputs(),
            loops=runner.loops,
            int8=int8,
            never="-inf" if live.readout and live.readout.stops == "below" else "inf",
            fields=tuple(fields),
            step=runner.backend.info.step,
            logits_cost=runner.backend.logits_cost,
            fingerprints=runner.backend.info.fingerprints(),
        )
        return GraphBackend(graph.SerializeToString(), manifest, policy)

    def quantised(self, reads: str = "logits") -> Runner:
        """The model in int8, to be recorded, in the very arithmetic of a policy that reads this field."""
        if reads not in self._quantised:
            backend = self.backend(Policy.fixed(self.runner.loops), int8=True, shows=[reads])
            self._quantised[reads] = Runner(backend, self.runner.inputs)
        return self._quantised[reads]

    @cached_property
    def model(self) -> GraphModel:
        module = self.runner.backend.module
        inputs = self.runner.inputs
        if isinstance(inputs, TextInputs):
            return _encoder_graph(module, inputs)
        return TracedArrays(module, self._tensor)

    @cached_property
    def _tensor(self) -> Tensor:
        batch = pick(self.examples.inputs, np.arange(min(len(self.examples), 8)))
        if not isinstance(batch, Tensor | np.ndarray) or (
            isinstance(batch, np.ndarray) and batch.dtype.kind not in "biuf"
        ):
            raise InputError(
                f"{type(self.runner.backend.module).__name__}.start cannot be exported to ONNX: its input "
                "must be a tensor. Give a tensor as inputs=, or an .npz file as --task"
            )
        return torch.as_tensor(batch)

    def _about_the_inputs(self) -> dict[str, Any]:
        inputs = self.runner.inputs
        if isinstance(inputs, TextInputs):
            exits = inputs.exits.model_copy(update={"longest": inputs.tokenizer.longest})
            return {"exits": exits, "width": self.runner.backend.module.width}
        assert isinstance(inputs, ArrayInputs)
        array = {
            "dtype": str(self._tensor.numpy().dtype),
            "shape": self._tensor.shape[1:],
            "batch_rows": inputs.rows_that_fit(self._tensor[:1]),
            "class_names": inputs.class_names,
            "puzzles": inputs.sizes if isinstance(inputs, PuzzleInputs) else None,
        }
        return {"array": ArraySpec.parse(array)}


def check_exportable(runner: Runner) -> None:
    if runner.backend.info.own_policy:
        raise InputError("this is an export already; give the model that it was made from")
    if not isinstance(runner.inputs, TextInputs | ArrayInputs):
        raise InputError(
            "only an encoder, a TRM, an HRM or a model of your own can be exported, and not a language model "
            "or a sequence task's model"
        )
    if isinstance(runner.backend.module, PositionExits):
        raise InputError("a model whose positions stop apart cannot be exported")
    if runner.device.type != "cpu" or runner.dtype != torch.float32:
        raise InputError(f"the model is in {runner.dtype} on {runner.device}; export model.float().cpu()")


def _encoder_graph(module: Any, inputs: TextInputs) -> GraphModel:
    if isinstance(module, Revised):
        return RevisedGraph(_encoder_graph(module.module, inputs), module)
    if not isinstance(module, Encoder):
        return TracedTexts(module, inputs)
    with torch.no_grad():
        example = next(unroll(module, inputs.tokenizer.encode(["a " * count for count in (9, 5, 3)])[0]))
    return EncoderGraph(module, inputs, example)


def _random_texts(inputs: TextInputs) -> Dataset:
    rng = np.random.default_rng(0)
    backend = inputs.tokenizer.backend
    sizes = (4 + row % 12 for row in range(CHECKED_TEXTS))
    texts = [backend.decode(rng.integers(backend.get_vocab_size(), size=size).tolist()) for size in sizes]
    texts = [text or "a" for text in texts]
    if inputs.exits.task == "reranking":
        return Dataset(inputs=[Query(text, tuple(texts)) for text in texts[:3]])
    return Dataset(inputs=texts)
