"""The runner, which reads a model's inputs, and records, runs and times it. `Model` is a facade over one.

This class serves any LoopedModel. A kind of model that has its own inputs, such as questions, subclasses it.
"""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.core.arrays import describe_rows
from haltwise.core.labels import PLACEHOLDERS, Labels, as_numbers, check_class_names, whole_numbers
from haltwise.core.policy import Policy, check_is_policy, depth_cap, live_readout
from haltwise.core.protocols import LoopedModel, check_protocol, modules_of, optional_method
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import HIDDEN_BYTES, Recorder
from haltwise.inference.engine import FEWEST_ROWS, Batches, Exits, LivePolicy, run
from haltwise.inference.recording import Recording
from haltwise.inference.timing import Timing, time_policies
from haltwise.tasks.arrays import read_dataset, split_dataset
from haltwise.tasks.base import Dataset, by_position, pick
from haltwise.tasks.file_task import TABLES
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.tasks.stream import PART_ROWS, InputFile, Stream, StreamEnded
from haltwise.utils.errors import InputError, log, unknown
from haltwise.utils.result import data_frame
from haltwise.utils.storage import Json, digest

BATCH_ROWS = 256  # of the mean length
CPU_BATCH_VALUES = 2**18  # in a batch's state. Beyond this, a layer's activations fall out of a CPU's cache
MOST_PADDING = 1.2
SPLITS = ("validation", "test", "all")
_SAMPLED_WEIGHTS = 4096
_PROBED_WEIGHTS = 16

Baseline = Callable[[Any], object]


class Prediction(NamedTuple):
    answer: Any
    depth: int


@dataclass(frozen=True, eq=False)
class Predictions:
    """Each input's answer and depth, in input order: as arrays, or one `Prediction` at a time."""

    answers: NDArray  # [N] or [N, P]
    depths: NDArray[np.int64]
    confidence: NDArray[np.float32]  # the answer's probability; with many positions, the least of them
    mask: NDArray[np.bool_] | None = None  # [N, P]: the positions that count, where only some do

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, row: int) -> Prediction:
        return Prediction(self.answers[row : row + 1 or None].tolist()[0], int(self.depths[row]))

    def __iter__(self) -> Iterator[Prediction]:
        return map(Prediction, self.answers.tolist(), self.depths.tolist())

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each input."""
        return data_frame(
            {"answer": self.answers.tolist(), "depth": self.depths, "confidence": self.confidence}
        )


class Runner:
    """Runs a LoopedModel on datasets."""

    row_name = "example"  # what a row is, in messages and in a record's origin
    own_policy: Policy | None = None  # the one that is built into an exported model
    timed_rows: int | None = 256  # what `bench` and `evaluate` time, unless they are told otherwise

    def __init__(self, module: LoopedModel, class_names: Sequence[str] | None = None) -> None:
        check_protocol(module)
        self.module: Any = module
        self.answer_names = check_class_names(class_names)  # with these, `predict` answers by name
        self._fingerprint = _Fingerprint()
        self._warned: set[str] = set()

    @property
    def loops(self) -> int:
        return self.module.loops

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in _weights(self.module)), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        return next((tensor.dtype for tensor in _weights(self.module)), torch.float32)

    @property
    def fingerprint(self) -> str | None:
        """A hash of the weights as they are now: a user's module may still be training."""
        return self._fingerprint.of(list(_weights(self.module)))

    @property
    def class_names(self) -> tuple[str, ...] | None:
        try:
            return self.answer_names or check_class_names(getattr(self.module, "class_names", None))
        except InputError as error:
            self.warn_once(f"{error}; classes are shown by number")
            return None

    @property
    def logits_cost(self) -> float:
        """The work of computing the logits once, in loops."""
        cost = getattr(self.module, "logits_cost", 0.0)
        return float(cost) if isinstance(cost, Real) else 0.0

    @property
    def reads_tables_in_parts(self) -> bool:
        """Whether a table can be read in parts. Without class names, all of its labels decide the classes."""
        return self.class_names is not None

    def work(self, depth: int) -> float:
        """What it takes to reach this depth, in loops of the mean size."""
        return depth

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    # From what a user gives to a dataset.

    def dataset(self, inputs: Any, *, labels: Any = None, **columns: Any) -> Dataset:
        """A dataset of a program's inputs. `columns` are its difficulty, ids and groups."""
        return Dataset(inputs=by_position(inputs), labels=Labels.read(labels, self.class_names), **columns)

    def read_file(self, file: InputFile, options: QuestionOptions, policy: Policy | None) -> Dataset:
        """The rows of a file, or of standard input, read as they were for the policy where that matters."""
        return read_dataset(file, options, self.class_names).sample(options.limit, options.seed)

    def read_parts(
        self, file: Path | None, options: QuestionOptions, policy: Policy | None
    ) -> Iterator[Dataset]:
        """`read_file`, a part at a time. A limit samples from the whole file, which is then read at once."""
        suffix = file.suffix.lower() if file else ""
        if options.limit or suffix == ".npz" or (suffix in TABLES and not self.reads_tables_in_parts):
            yield from self.read_file(file, options, policy).parts(PART_ROWS)
            return
        stream = Stream(file)
        with suppress(StreamEnded):
            while True:
                yield self.read_file(stream, options, policy)

    def read_splits(self, task: str, options: QuestionOptions) -> dict[str, Dataset]:
        """A task's validation and test split."""
        return split_dataset(read_dataset(Path(task), options, self.class_names), options)

    def read(
        self, task: str | None, split: str | None, options: QuestionOptions, policy: Policy | None
    ) -> Dataset:
        """What a command's --task and --split name. By default, all of a file."""
        if task is None:
            raise InputError("your own model needs --task: a table, or an .npz file with inputs")
        if split not in (None, *SPLITS):
            raise unknown("split", str(split), SPLITS)
        if split in (None, "all"):
            return self.read_file(Path(task), options, policy)
        return self.read_splits(task, options)[str(split)]

    def for_plain_text(self, window: int | None) -> "Runner":
        """The runner for a plain text file. To most models, such a file lists inputs."""
        if window is not None:
            raise InputError("--window applies only to a language model; leave it out")
        return self

    # From a dataset to results.

    def origin(self, data: Dataset, *, with_model: bool = True) -> Provenance:
        known = {"unit": self.row_name, "logits_cost": self.logits_cost, **data.source}
        return Provenance.parse(known | {"model": self.fingerprint if with_model else None})

    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        """The inputs as the module's `start` takes them, in batches."""
        lengths = _lengths(self.module, data.inputs)
        mean, rows = int(lengths.sum()) // len(lengths) if len(lengths) else 1, BATCH_ROWS
        if batch_size is None and len(lengths) > FEWEST_ROWS and self.device.type == "cpu":
            with torch.inference_mode():
                typical = self.module.start(pick(data.inputs, np.abs(lengths - mean).argsort()[:1]))
            rows = min(max(CPU_BATCH_VALUES // max(_values_in(typical), 1), FEWEST_ROWS), BATCH_ROWS)
        mask = None if data.mask is None else _checked_mask(data.mask)
        return Batches.sized(
            data.inputs, lengths, rows * mean, batch_size, most_padding=MOST_PADDING, mask=mask
        )

    def resolve(self, policy: Policy | None, data: Dataset, *, force: bool = False) -> LivePolicy:
        """A policy as the engine follows it, after checking that it is for this model and such data."""
        policy = policy or Policy.fixed(self.loops)
        check_is_policy(policy)
        origin = self.origin(data, with_model=not force and policy.calibrated_for.model is not None)
        readout, cap = live_readout(policy), depth_cap(policy, self.loops, origin, force=force)
        return LivePolicy(readout if readout and readout.first_loop < cap else None, policy.threshold, cap)

    def exits(self, data: Dataset, policy: Policy | None, batch_size: int | None, force: bool) -> Exits:
        live = self.resolve(policy, data, force=force)
        exits = run(self.module, self.batches(data, batch_size), live)
        if len(unsound := np.flatnonzero(np.isnan(exits.confidence))):
            log.warning(
                f"inputs whose logits have a NaN: {len(unsound):,}, the first at index {unsound[0]}. Their "
                "answers mean nothing; in float16, try bfloat16 or float32"
            )
        return exits

    def predictions(self, exits: Exits) -> Predictions:
        if self.answer_names is None:
            return Predictions(*exits)
        if exits.answers.max(initial=0) >= len(self.answer_names):
            raise InputError(f"the model has more classes than its {len(self.answer_names)} class names")
        return Predictions(np.array(self.answer_names)[exits.answers], *exits[1:])

    def answer_rows(self, data: Dataset, exits: Exits) -> list[Json]:
        """The table that `haltwise predict` prints."""
        rows, labels = [], data.labels.numbers
        if labels is not None and labels.shape != exits.answers.shape:
            raise InputError(f"each label has shape {list(labels.shape[1:])}, unlike the model's answers")
        for row, (answer, depth) in enumerate(zip(exits.answers, exits.depths.tolist(), strict=True)):
            mask = None if exits.mask is None else exits.mask[row]
            named = data.answer(row, answer, mask) if data.labels.class_names or answer.ndim else int(answer)
            rows.append({"input": data.text(row), "answer": named, "depth": depth})
            if labels is not None:
                counted = ~np.isin(labels[row], PLACEHOLDERS) & (True if mask is None else mask)
                rows[-1]["correct"] = bool((answer == labels[row])[counted].all()) if counted.any() else None
        return rows

    def recording(
        self,
        data: Dataset,
        readouts: Sequence[Readout] = (),
        batch_size: int | None = None,
        hidden_bytes: float = HIDDEN_BYTES,
    ) -> Recording:
        data = data.without_placeholders()
        batches, labels = self.batches(data, batch_size), data.labels.numbers
        if not len(batches):
            raise InputError("there are no inputs to record")
        if labels is not None and labels.shape[:1] != (len(batches),):
            raise InputError(f"there are {len(batches)} inputs, but labels has shape {list(labels.shape)}")
        tokens = batches.tokens if self.knows_tokens else None
        columns = {"ids": data.ids, "groups": data.groups, "difficulty": data.difficulty, "tokens": tokens}
        described = describe_rows(len(batches), columns)
        recorder = Recorder(described, data.labels, readouts=readouts, hidden_bytes=hidden_bytes)
        return Recording(self.module, data, batches, recorder, self.origin(data))

    @property
    def knows_tokens(self) -> bool:
        """Whether the batches' lengths are the model's own counts. A guess only orders the batches."""
        return optional_method(self.module, "lengths") is not None

    def time(
        self,
        data: Dataset,
        policies: Sequence[Policy],
        *,
        batch_size: int | None = None,
        repeats: int = 5,
        force: bool = False,
        baseline: Baseline | None = None,
    ) -> list[Timing]:
        """Time each policy in turns with full depth, and with a `baseline` that is called on the inputs."""
        if baseline is not None and not callable(baseline):
            raise InputError(
                f"the baseline must be a function of the inputs, not a {type(baseline).__name__}"
            )
        live = [self.resolve(policy, data, force=force) for policy in policies]
        given = self.plain_inputs(data) if baseline else None
        return time_policies(
            self.module,
            self.batches(data, batch_size),
            live,
            device=self.device,
            repeats=repeats,
            work=self.work,
            baseline=(lambda: baseline(given)) if baseline else None,
        )

    def plain_inputs(self, data: Dataset) -> Any:
        """The inputs in the form that a user would give them, for a baseline."""
        return data.inputs


def _lengths(module: LoopedModel, inputs: Any) -> NDArray[np.int64]:
    """[N]: the module's own `lengths`, or else each input's `len`. All 1 where nothing tells them apart."""
    if (own := optional_method(module, "lengths")) and len(inputs):
        lengths = whole_numbers("lengths", own(inputs))
        if lengths.shape != (len(inputs),):
            raise InputError(f"lengths must give one number for each of the {len(inputs)} inputs")
        return lengths.clip(min=1)
    if isinstance(inputs, list | tuple) or (isinstance(inputs, np.ndarray) and inputs.dtype.kind in "UOT"):
        sizes = [
            len(each) if isinstance(each, Sized) and getattr(each, "ndim", None) != 0 else 1
            for each in inputs
        ]
        if len(set(sizes)) > 1:
            return np.array(sizes, np.int64).clip(min=1)
    return np.ones(len(inputs), np.int64)


def _values_in(state: object, levels: int = 4) -> int:
    """The size of the tensors in a state, which may be nested in tuples, lists, dicts and objects."""
    if isinstance(state, Tensor):
        return state.numel()
    if not levels or isinstance(state, nn.Module):
        return 0
    parts = state if isinstance(state, tuple | list | dict) else getattr(state, "__dict__", {}).values()
    return sum(
        _values_in(part, levels - 1) for part in (parts.values() if isinstance(parts, dict) else parts)
    )


def _checked_mask(mask: Any) -> NDArray[np.bool_]:
    mask = as_numbers("mask", mask)
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        raise InputError("mask must be [rows, positions], true or 1 where a position counts and 0 elsewhere")
    return mask.astype(bool)


def _weights(module: object) -> Iterator[Tensor]:
    """The parameters of a module, or of the modules that an adapter holds."""
    return chain.from_iterable(part.parameters() for part in modules_of(module))


class _Fingerprint:
    """A hash of evenly spaced samples of some weights, which is taken again only when they may have changed.

    PyTorch counts each tensor's changes in place, but not those made through `.data`.
    So a few values are compared too: all of a small tensor's, and `_PROBED_WEIGHTS` of a large one's.
    """

    def __init__(self) -> None:
        self.versions: list[tuple[int, int]] | None = None
        self.views: dict[torch.device, list[Tensor]] = {}
        self.probed: list[Tensor] = []
        self.value: str | None = None

    def of(self, weights: list[Tensor]) -> str | None:
        versions = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
        if versions != self.versions or not all(map(torch.equal, self._probe(), self.probed)):
            samples = [
                each.detach().flatten()[:: max(1, each.numel() // _SAMPLED_WEIGHTS)] for each in weights
            ]
            self.versions, self.views = versions, {}
            for weight, sample in zip(weights, samples, strict=True):
                stride = 1 if weight.numel() <= _SAMPLED_WEIGHTS else len(sample) // _PROBED_WEIGHTS + 1
                self.views.setdefault(weight.device, []).append(sample[::stride])
            self.probed = self._probe()
            arrays = (sample.float().numpy(force=True).tobytes() for sample in samples)
            self.value = digest(*arrays) if samples else None
        return self.value

    def _probe(self) -> list[Tensor]:
        return [torch.cat(views) for views in self.views.values()]
