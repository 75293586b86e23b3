"""The runner of an exported folder, whose graph exits early by itself in ONNX Runtime."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from haltwise.core.policy import Policy
from haltwise.inference.backend import Backend, ModelInfo
from haltwise.inference.engine import Batches, Exits, LivePolicy
from haltwise.inference.export.folder import GRAPH, POLICY, Manifest, foreign_file, open_export, statement_of
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing, check_timing, interleave, summarise_timing
from haltwise.models.encoder.network import Tokens
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.models.fingerprints import Fingerprints
from haltwise.utils.errors import InputError, error_context, import_extra
from haltwise.utils.progress import progress
from haltwise.utils.storage import latest_files

CPU = torch.device("cpu")
THRESHOLD, PAST_CAP = "threshold", "past_cap"  # the graph's two constants that hold its policy


class Session:
    """A graph in ONNX Runtime, on the CPU and with as many threads as PyTorch has."""

    def __init__(self, graph: Path | bytes) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Otherwise idle threads spin, and take the cores from the tokenizer and from other sessions.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no narrower class
            raise InputError(f"ONNX Runtime cannot open the graph ({error}); export it again") from None

    def run(self, batches: Batches) -> list[NDArray]:
        """Each of the graph's outputs, for all the inputs in their own order."""
        rows, outputs = zip(
            *((rows, self.session.run(None, padded(inputs))) for rows, inputs in batches), strict=True
        )
        order = np.concatenate(rows).argsort()
        return [np.concatenate(parts)[order] for parts in zip(*outputs, strict=True)]


def padded(texts: Sequence[Tokens]) -> dict[str, NDArray[np.int64]]:
    lengths = np.array([len(each) for each in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(texts)[:, 0]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def exported_runner(folder: Path) -> Runner[TextInputs]:
    """It predicts and is timed like the classifier that it was made from, always under its own policy."""
    folder = latest_files(folder)
    manifest, policy = open_export(folder)
    tokenizer = EncoderTokenizer(folder, manifest.exits.longest)
    inputs = TextInputs(tokenizer, manifest.exits, BATCH_VALUES["cpu"] // manifest.width)
    return Runner(GraphBackend(folder, manifest, policy), inputs)


class GraphBackend(Backend):
    """An exported graph, which holds its policy."""

    def __init__(self, folder: Path, manifest: Manifest, policy: Policy) -> None:
        self.folder = folder
        self.manifest = manifest
        self.info = ModelInfo(fingerprints=Fingerprints, placement=(CPU, torch.float32), own_policy=policy)
        with error_context(folder / GRAPH):
            self.session = Session(folder / GRAPH)
        if self.session.session.get_modelmeta().custom_metadata_map.get("certificate") != statement_of(
            policy
        ):
            raise foreign_file(folder / POLICY)

    @property
    def module(self) -> NoReturn:
        raise InputError(
            f"{self.folder}: an exported model shows only the depth at which it exits, so it cannot be "
            "recorded or evaluated; use the run that it was exported from"
        )

    @property
    def loops(self) -> int:
        return self.manifest.loops

    def run(self, batches: Batches, policy: LivePolicy) -> Exits:
        if not len(batches):
            return Exits.empty()
        logits, depths = self.session.run(batches)
        return Exits(logits.argmax(1), depths, softmax(logits, 1).max(1), classes=logits.shape[1])

    def time(
        self,
        batches: Batches,
        policies: Sequence[LivePolicy],
        repeats: int,
        baseline: Callable[[], object] | None,
    ) -> list[Timing]:
        """Full depth is the same graph with a threshold that is never met, so it computes the signal too."""
        check_timing(len(batches), repeats)
        sessions = {
            "policy": self.session,
            "first": self._variant(deepest=False),
            "full": self._variant(deepest=True),
        }
        sides: dict[str, Any] = {name: partial(each.run, batches) for name, each in sessions.items()}
        sides |= {"baseline": baseline} if baseline else {}
        (_, depths), (_, first), *_ = [side() for side in sides.values()]  # also the warm-up
        with progress("timing", repeats * len(sides)) as advance:
            seconds = interleave(sides, repeats, CPU, advance)
        saved = 1 - median(seconds["first"]) / median(seconds["full"])
        looping = saved * self.loops / max(self.loops - first.mean(), 1)
        timing = summarise_timing(
            seconds["full"],
            seconds["policy"],
            seconds.get("baseline"),
            looping=float(np.clip(looping, 0, 1)),
            work=np.arange(1, self.loops + 1),
            depths=depths,
            tokens=batches.tokens,
            device=CPU,
        )
        return [timing] * len(policies)

    def _variant(self, *, deepest: bool) -> Session:
        """The graph with every row running to full depth, or else stopping as soon as it can."""
        onnx = import_extra("onnx", "onnx")
        model = onnx.load(self.folder / GRAPH, load_external_data=False)
        threshold = float(self.manifest.never) * (1 if deepest else -1)
        values = {THRESHOLD: np.array(threshold, np.float32), PAST_CAP: np.array(deepest)}
        for constant in filter(lambda each: each.name in values, model.graph.initializer):
            constant.CopyFrom(onnx.numpy_helper.from_array(values[constant.name], constant.name))
        return Session(model.SerializeToString())
