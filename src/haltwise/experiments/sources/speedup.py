"""The source that speeds up an encoder: it gets exits, and ships in float32 or in int8.

Its own weights stay as they are, and its answers are the reference. Each arithmetic is calibrated by itself,
with its own share of the chance of being wrong, so the certificate holds whichever is then taken.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from haltwise.analysis.losses import default_reference
from haltwise.core.certificate import Calibration
from haltwise.core.policy import Policy, is_certified
from haltwise.core.readouts import READOUTS
from haltwise.core.tasks import ENCODER_TASKS
from haltwise.core.trajectories import Trajectories, labelled_by
from haltwise.experiments.analyse import Records, calibrate_record
from haltwise.experiments.export import as_exported, ship
from haltwise.experiments.results import Analysis, Outlook, Shipping, read_result, write_result
from haltwise.experiments.rivals import race, usual_rivals
from haltwise.experiments.settings import AnalysisSettings, RunOptions, RunSettings
from haltwise.experiments.shipping import Shipment
from haltwise.experiments.sources.cached_exits import CachedExits
from haltwise.experiments.sources.finetuning import Finetuning
from haltwise.experiments.sources.finetuning_defaults import MOST_HELD_OUT
from haltwise.experiments.sources.scoring_heads import fit_scoring_heads
from haltwise.experiments.speedup_finding import ORIGINAL
from haltwise.inference.export.exportable import Exportable
from haltwise.inference.export.folder import is_export_of
from haltwise.inference.export.runner import CPU, exported_runner
from haltwise.inference.inputs.candidates import CandidateInputs
from haltwise.inference.inputs.encoders import text_inputs
from haltwise.inference.inputs.texts import TextInputs, tokenise
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing, interleave
from haltwise.models.encoder.checkpoint import exits_of, locate_encoder, read_encoder, unsupported_head
from haltwise.models.encoder.exits import WithExits
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.registry import Pretrained
from haltwise.tasks.base import Dataset
from haltwise.tasks.tables.columns import NO_COLUMN
from haltwise.tasks.tables.labels import describe_rows
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import Json

# Of the chance of being wrong. They are fixed in advance, and favour int8, which is usually much the faster.
SHARES = {"int8": 0.8, "float32": 0.2}
FOR_VALIDATION = 0.65
FOR_TEST = 0.1
MOST_TEST_ROWS = 2000
HEADS = {"steps": 1000, "batch": 64, "head_lr": 1e-3}
HEAD_WIDTH = 128
ENOUGH_TO_TRAIN = 3000  # texts; fewer are made up with parts of them
MOST_PARTS = 4  # of each text
LOOSER = (2, 5)  # the multiples of the budget for which the gain is estimated


class Speedup(Finetuning):
    """Its folder lies in the export's."""

    ranks = True

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        model = given["model"]
        exits = _own_exits(model["source"], locate_encoder(model["source"], model["revision"]))
        kind = exits.with_options(Pretrained.parse(model)).task
        # Only a reranker's labels are read, and only to report its nDCG.
        task = given["task"] | {"kind": kind} | ({} if kind == "reranking" else {"answer_column": NO_COLUMN})
        heads = {"frozen": True, "head_width": 0 if ENCODER_TASKS[kind].is_contest else HEAD_WIDTH}
        given = given | {"model": model | heads, "task": task, "train": HEADS}
        settings = super().complete(given, folder)
        count = len(set(cls(settings, folder, RunOptions()).joined_rows.groups))
        held_out = {
            "validation_examples": math.ceil(
                min(FOR_VALIDATION * count, MOST_HELD_OUT * (4 if kind == "classification" else 1))
            ),
            "test_examples": math.ceil(min(FOR_TEST * count, MOST_TEST_ROWS)),
        }
        return settings.model_copy(update={"task": settings.task.model_copy(update=held_out)})

    @property
    def out(self) -> Path:
        return self.folder.path.parent

    @property
    def keeps_texts(self) -> bool:
        return self.options.embed_texts  # the export's folder is likely to be shipped whole

    def train(self, distributed: Distributed) -> None:
        super().train(distributed)
        if not self.folder.policy.exists():
            self._choose()

    def fit(self, distributed: Distributed) -> Callable[[Path], None]:
        inputs = self._inputs
        if not isinstance(inputs, CandidateInputs):
            return super().fit(distributed)
        checkpoint = self.starting_point()
        data = self.cacheable_rows(checkpoint.network, checkpoint.network.loops)
        exits = CachedExits(checkpoint.network, tokenise(checkpoint.tokenizer, inputs.model_inputs(data)))
        fit_scoring_heads(exits, np.diff([0, *inputs.ends(data)]).tolist(), inputs.exits.score_column)
        return partial(self.save, checkpoint)

    @property
    def training_rows(self) -> int:
        return len(self._inputs.model_inputs(self.splits["train"]))

    @property
    def items_in_a_row(self) -> float:
        return super().items_in_a_row * self.training_rows / len(self.splits["train"])

    def original_record(self, test: Trajectories) -> Trajectories:
        return self._record("float32", "test")

    def load(self) -> Runner:
        return self._runner_in(self._shipping.arithmetic)

    def certify(self, records: Records) -> Policy:
        return calibrated(records[0], self.analysis)

    def describe_data(self) -> str:
        return describe_rows(self.task.table, None)

    def described(self, analysis: Analysis, records: Records) -> Analysis:
        return replace(super().described(analysis, records), shipping=self._shipping)

    def export(self, policy: Policy) -> None:
        if not is_export_of(self.out, as_exported(policy)):
            log.info("exporting")
            shipment = Shipment(self._exportable, None, policy.calibrated_for.dtype == "int8")
            ship(shipment, policy, self.out, self.splits["validation"])

    def time(self, policy: Policy, kept: Timing | None) -> Timing | None:
        if kept:
            return kept
        log.info("timing the export against transformers and plain int8")
        export = exported_runner(self.out)
        data = self.splits["test"].sample(self._inputs.timed_rows, 0)
        (timing,) = export.time(data, [as_exported(policy)], repeats=3)
        rivals = race(export, usual_rivals(self.source, export.inputs.tokenizer), data)
        return replace(timing, rivals=rivals, policy=str(policy), certified=is_certified(policy))

    def _training_rows(self, network: WithExits) -> Dataset:
        """The classifier labels any text, so parts of the few that there are teach its heads too."""
        data = super()._training_rows(network)
        rng = np.random.default_rng(self.settings.seed)
        texts = [each for each in data.inputs if isinstance(each, str) and self.task.kind != "tagging"]
        parts = [_part(text, rng) for text in texts * min(ENOUGH_TO_TRAIN // len(data), MOST_PARTS)]
        return Dataset(inputs=[*dict.fromkeys([*data.inputs, *parts])])

    @cached_property
    def _inputs(self) -> TextInputs:
        assert self.own
        return text_inputs(self.tokenizer, self.own, 1, 1)

    @property
    def _shipping(self) -> Shipping:
        return read_result(self.folder.choice, Shipping)

    @cached_property
    def _exportable(self) -> Exportable:
        return Exportable(self.open_model(CPU, torch.float32))

    def _runner_in(self, arithmetic: str) -> Runner:
        if arithmetic == "float32":
            return self._exportable.runner
        readouts = self._inputs.readouts
        return self._exportable.quantised(READOUTS[readouts[0]].reads if readouts else "logits")

    def _record(self, arithmetic: str, split: str) -> Trajectories:
        """Each is kept, so another budget needs no new recording."""
        file = self.folder.path / arithmetic / self.folder.record(split).name
        if file.exists():
            return Trajectories.load(file)
        log.info(f"recording the {split} rows in {arithmetic}")
        recording = self._runner_in(arithmetic).recording(self.splits[split], hidden_bytes=0)
        recording.resume(file)
        return recording.finish(file)

    def _against_the_original(self, arithmetic: str, split: str) -> Trajectories:
        """In int8, the original's answers are the labels. In float32, they are its own last depth."""
        record = self._record(arithmetic, split)
        if arithmetic == "float32":
            return record
        answers = self._record("float32", split).predictions[:, -1]
        return labelled_by(record, answers, self._original_fingerprint)

    @cached_property
    def _original_fingerprint(self) -> str | None:
        return read_encoder(self.source, options=self.model).fingerprints.model

    def _choose(self) -> None:
        """Take the faster of the certified ones, and make its records the job's."""
        # A model that is too large even in int8 gets the export's own refusal.
        names = [name for name in SHARES if name == "int8" or self._exportable.fits(int8=False)]
        records = {name: self._against_the_original(name, "validation") for name in names}
        policies = {name: calibrated(records[name], self.analysis) for name in names}
        seconds = self._seconds(policies)
        chosen = min(names, key=lambda name: (not _is_safe(policies[name], name), seconds[name]))
        for split in self.split_names:
            self._against_the_original(chosen, split).save(self.folder.record(split))
        # A depth's seconds in each arithmetic, over the seconds of what ships.
        rates = {name: seconds[name] / seconds[chosen] / _found(policies[name]).token_depth for name in names}
        shipping = Shipping(
            arithmetic=chosen,
            int8_changes=1 - (_found(policies["int8"]).full_depth_accuracy or 0),
            int8_certified=is_certified(policies["int8"]),
            outlook=tuple(_outlook(records, self.analysis, rates)),
        )
        write_result(self.folder.choice, shipping)
        vars(self).pop("runner", None)

    def _seconds(self, policies: dict[str, Policy]) -> dict[str, float]:
        """Of each arithmetic's graph under its policy, on training rows."""
        data = self.splits["train"].sample((self._inputs.timed_rows or 0) // 4, 0)
        sides = {}
        for name, policy in policies.items():
            backend = self._exportable.backend(policy, int8=name == "int8")
            sides[name] = partial(Runner(backend, self._exportable.runner.inputs).predict, data)
            sides[name]()  # the warm-up
        return {name: median(each) for name, each in interleave(sides, 3, CPU).items()}


def _own_exits(name: str, folder: Path) -> ExitsHeader:
    exits = exits_of(folder)
    if exits and (exits.heads or exits.gate):
        raise InputError(f"{name} has exits already; ship it with haltwise export, and --int8")
    if exits is None:
        found = unsupported_head(folder)
        lacks = f"has {found}, which is not supported" if found else "has no head to answer with"
        raise InputError(f"{name} {lacks}. Give a classifier, or train one with haltwise finetune")
    return exits


def calibrated(validation: Trajectories, settings: AnalysisSettings) -> Policy:
    reference = replace(default_reference(validation), name=ORIGINAL)
    return calibrate_record(validation, settings, reference, share=SHARES[str(validation.origin.dtype)])


def _found(policy: Policy) -> Calibration:
    assert isinstance(policy.certificate, Calibration)
    return policy.certificate


def _is_safe(policy: Policy, arithmetic: str) -> bool:
    """With too few rows, float32 runs at full depth, which is the original itself."""
    return is_certified(policy) or arithmetic == "float32"


def _outlook(
    records: dict[str, Trajectories], settings: AnalysisSettings, rates: dict[str, float]
) -> Iterator[Outlook]:
    """What looser budgets would certify on these rows, and what these rows suggest that more would."""
    looser: list[Json] = [
        {"max_drop": round(each * settings.max_drop, 6)} for each in LOOSER if each * settings.max_drop < 0.5
    ]
    for change in (*looser, {"certify": False}):
        other = settings.model_copy(update=change)
        options = []
        for name, record in records.items():
            found = _found(calibrated(record, other))
            is_within = found.certified if other.certify else (found.drop or 0) <= other.max_drop
            if is_within or name == "float32":
                gain = 1 / (rates[name] * found.token_depth)
                about: Json = {
                    "max_drop": other.max_drop,
                    "more_rows": not other.certify,
                    "depth": found.depth,
                }
                options.append(Outlook(**about, arithmetic=name, gain=gain))
        if options:
            yield max(options, key=lambda each: each.gain)


def _part(text: str, rng: np.random.Generator) -> str:
    """A run of from a quarter to four fifths of a text's words."""
    words = text.split()
    count = max(round(len(words) * rng.uniform(0.25, 0.8)), 1)
    start = rng.integers(max(len(words) - count, 0) + 1)
    return " ".join(words[start : start + count])
