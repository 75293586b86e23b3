"""`Inputs`, which is all that a `Runner` knows of a kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.core.arrays import describe_rows
from haltwise.core.labels import Labels, as_numbers
from haltwise.core.policy import Policy
from haltwise.core.readouts import Readout
from haltwise.core.record_format import Provenance
from haltwise.core.recorder import Recorder
from haltwise.core.tasks import LossName
from haltwise.inference.engine import Batches
from haltwise.inference.exits import Exits
from haltwise.inference.predictions import Predictions
from haltwise.inference.recording import Recording
from haltwise.tasks.base import Dataset, as_rows, split_dataset
from haltwise.tasks.options import FileOptions, TableOptions
from haltwise.tasks.tables import formats
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.reader import Table, read_parts, read_table
from haltwise.utils.config import Settings, check_apply, given
from haltwise.utils.errors import InputError, error_context, log, unknown

SPLITS = ("validation", "test", "all")
# A batch's tokens times the model's width. On a CPU this keeps a layer's activations in the cache.
BATCH_VALUES = {"cpu": 2**19, "cuda": 2**26, "mps": 2**22}


class Part(NamedTuple):
    """Some of a file's rows, to be answered."""

    data: Dataset
    # The rows that `data` lacks, as they have no input: each one's id, by index.
    empty: Mapping[int, str] = {}


class Inputs(ABC):
    """A kind of input, for one model. A new kind defines `from_table` and `batches`; the rest has defaults.

    One that parses its cells also defines `from_program`, through which a program's inputs come.
    Methods that take `options` get an instance of this kind's own class, which `accept` makes.
    """

    options: ClassVar[type[FileOptions]] = TableOptions
    unit: ClassVar[str] = "example"  # what a row is, in messages and in a record's origin
    timed_rows: ClassVar[int | None] = 256  # what `bench` and `evaluate` time, unless they are told otherwise
    answers_empty: ClassVar[bool] = False  # whether the model can be run on an empty input
    reads_in_parts: ClassVar[bool] = True

    answer_names: tuple[str, ...] | None = None  # with these, a program gets its answers as names
    joins_copies = True  # whether inputs that the model cannot tell apart share a group
    counts_tokens = True  # whether a batch's lengths are the model's own counts, and not a guess

    loss: LossName | None = None  # its own score, where that is not accuracy
    readouts: tuple[str, ...] | None = None  # the only ones that may stop its rows

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """In the order of the logits."""
        return self.answer_names

    @property
    def graph_names(self) -> tuple[str, ...] | None:
        """The class names that an exported graph carries."""
        return self.class_names

    @abstractmethod
    def from_table(self, table: Table, options: Any, policy: Policy | None) -> Dataset:
        """A table's rows. `tables.labels.read_labels` gives their classes."""

    @abstractmethod
    def batches(self, data: Dataset, batch_size: int | None = None) -> Batches:
        """The inputs as the module's `start` takes them, in batches."""

    def layout(self, options: Any, policy: Policy | None) -> Layout:
        """The columns that it reads."""
        return Layout()

    def from_file(self, path: Path, options: Any, *, analysed: bool) -> Dataset | None:
        """The rows of a file in a format of this kind's own. None leaves the file to the table reader."""
        return None

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        """A dataset of a program's inputs, which `data` holds as they were given."""
        return replace(data, inputs=as_rows(data.inputs), labels=Labels.read(labels, self.answer_names))

    def for_baseline(self, data: Dataset) -> Any:
        """The inputs in the form that a program would give them."""
        return data.inputs

    def record_rows(self, data: Dataset) -> Dataset:
        """The rows that the model runs on and a record has, where an input has several."""
        return data

    def by_input(self, data: Dataset, exits: Exits) -> Exits:
        """One exit for each input, from those of its `record_rows`."""
        return exits

    def predictions(self, exits: Exits) -> Predictions:
        return Predictions.of(exits, self.answer_names)

    def own_logits(self, logits: NDArray) -> NDArray:
        """Those that the model gives, without any that were added for its signals."""
        return logits

    def other_metrics(self, data: Dataset, logits: NDArray, depths: NDArray[np.int64]) -> dict[str, float]:
        """What else a report says of the `record_rows`' logits at these depths."""
        return {}

    def for_plain_text(self, window: int | None) -> "Inputs":
        """The kind that reads a plain text file. To most models, such a file lists inputs."""
        if window is not None:
            raise InputError("--window applies only to a language model; leave it out")
        return self

    @classmethod
    def accept(cls, options: Settings) -> Any:
        """A command's options as this kind's own. Any other that was given is refused."""
        values = given(options)
        check_apply(values, cls.options.model_fields, "to this kind of model")
        return cls.options.parse(values)

    def limited(self, data: Dataset, options: Any) -> Dataset:
        return data.sample(options.limit, options.seed)

    def read(self, path: Path, options: Any, policy: Policy | None = None) -> Dataset:
        """All of a file's complete rows, for analysis."""
        data = self.from_file(path, options, analysed=True)
        if data is not None:
            return data
        table = read_table(path, self.layout(options, policy), options)
        with error_context(table):
            return self.from_table(table, options, policy)

    def parts(self, path: Path | None, options: Any, policy: Policy | None) -> Iterator[Part]:
        """Every row of a file or of standard input, for answering. A limit samples from the whole file."""
        data = self.from_file(path, options, analysed=False) if path else None
        if data is not None:
            data = self.limited(data, options)
            yield from map(Part, [data] if options.limit else data.parts(formats.PART_ROWS))
            return
        whole = bool(options.limit) or not self.reads_in_parts
        for table in read_parts(path, self.layout(options, policy), options, whole=whole):
            with error_context(table):
                yield self._part(table, options, policy)

    def splits(self, task: str, options: Any) -> dict[str, Dataset]:
        """A task's validation and test split."""
        splits = split_dataset(
            self.held_out(Path(task), options), options.validation_fraction or 0.5, options.seed
        )
        return {name: self.limited(data, options) for name, data in splits.items()}

    def held_out(self, path: Path, options: Any) -> Dataset:
        """Those of a file's rows that may choose or test a policy."""
        return self.read(path, options)

    def task(
        self, task: str | None, split: str | None, options: Any, policy: Policy | None, *, timed: bool = False
    ) -> Dataset:
        """What a command's --task and --split name. By default, all of a file."""
        if task is None:
            raise InputError("this model needs --task: a table, or a file with one input on each line")
        if split not in (None, *SPLITS):
            raise unknown("split", str(split), SPLITS)
        if split not in (None, "all"):
            return self.splits(task, options)[str(split)]
        if timed:  # its labels and other columns need not be complete
            return next(self.parts(Path(task), options, policy)).data
        return self.limited(self.read(Path(task), options, policy), options)

    def recording(
        self,
        module: Any,
        data: Dataset,
        origin: Provenance,
        readouts: Sequence[Readout],
        batch_size: int | None,
        hidden_bytes: float,
    ) -> Recording:
        """A recording of the data, in which nothing has been run yet."""
        inputs = data.without_placeholders()
        batches = self.batches(inputs, batch_size)
        data = self.record_rows(inputs)
        labels = data.labels.numbers
        if not len(batches):
            raise InputError("there are no inputs to record")
        if labels is not None and labels.shape[:1] != (len(batches),):
            raise InputError(f"there are {len(batches)} inputs, but labels has shape {list(labels.shape)}")
        tokens = batches.tokens if self.counts_tokens else None
        columns = {"ids": data.ids, "groups": data.groups, "difficulty": data.difficulty, "tokens": tokens}
        described = describe_rows(len(batches), columns, data.mask)
        if data.trained_on is not None and data.trained_on.any():
            described["trained_on"] = data.trained_on
            log.warning(
                f"the model was trained on {data.trained_on.sum():,} of these {len(data):,} rows, which "
                "certificates and test figures leave out"
            )
        recorder = Recorder(described, data.labels, readouts=readouts, hidden_bytes=hidden_bytes)
        return Recording(module, inputs, batches, recorder, origin)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def _part(self, table: Table, options: Any, policy: Policy | None) -> Part:
        has_input = table.has_input()
        ids = table.column("id")
        empty = {row: ids[row] for row, has in enumerate(has_input) if not has}
        if empty:
            outcome = "whose answers mean nothing" if self.answers_empty else "which get no answer"
            first = table.rows[min(empty)].place
            log.warning(f"{table}: empty inputs, {outcome}: {len(empty):,}, the first at {first}")
        if self.answers_empty:
            empty = {}
        else:
            table = table.where(has_input)
        data = self.from_table(table, options, policy) if len(table) else Dataset(inputs=[])
        if "id" in table.columns:
            data = replace(data, given_ids=table.column("id"))
        return Part(self.limited(data, options), {} if options.limit else empty)


def checked_mask(data: Dataset) -> NDArray[np.bool_] | None:
    """[N, P]: the positions that count, if the data says."""
    if data.mask is None:
        return None
    mask = as_numbers("mask", data.mask)
    if mask.ndim != 2 or len(mask) != len(data) or not np.isin(mask, (0, 1)).all():
        raise InputError("mask must be [rows, positions], true or 1 where a position counts and 0 elsewhere")
    return mask.astype(bool)
