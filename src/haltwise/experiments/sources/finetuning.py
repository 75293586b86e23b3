"""The source that fine-tunes an encoder on a table of texts, or distils a classifier into its exits."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.analysis.calibrate import warn_if_too_few
from haltwise.core.losses import NO_LABEL
from haltwise.core.tasks import ENCODER_TASKS
from haltwise.experiments.folder import RUN
from haltwise.experiments.privacy import save_validation_texts
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.sources.cached_exits import CachedExits
from haltwise.experiments.sources.finetuning_defaults import with_defaults
from haltwise.experiments.sources.trained import Probe, Setup, TrainedModel
from haltwise.experiments.timing import SHARE
from haltwise.inference.engine import unroll
from haltwise.inference.inputs.encoders import encoder_runner
from haltwise.inference.inputs.tags import with_token_tags
from haltwise.inference.inputs.texts import check_pairs, hashes_of, tokenise, with_copies_joined
from haltwise.inference.runner import Runner
from haltwise.inference.timing import seconds_of
from haltwise.models import hub
from haltwise.models.encoder.checkpoint import (
    EXITS,
    EncoderCheckpoint,
    exits_of,
    locate_encoder,
    read_encoder,
    replace_classifier,
    save_encoder,
    tokenizer_of,
    unsupported_head,
)
from haltwise.models.encoder.exits import Tokens, WithExits
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.models.encoder.trained_on import save_trained_on, trained_on
from haltwise.models.registry import Pretrained
from haltwise.tasks.base import Dataset
from haltwise.tasks.classification import Classification
from haltwise.tasks.tables.labels import Classes, describe_rows
from haltwise.tasks.texts import is_among
from haltwise.training.batching import RowBatches
from haltwise.training.loss_modules import LoopedLossModule
from haltwise.utils.devices import autocast
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.folders import stored_manifest
from haltwise.utils.storage import Json

PROBED_TEXTS = 32
TOKENS_FOR_A_ROW = 8  # in a batch of a frozen tagger's heads
OF_THE_TASK = {"task", "top_k", "candidate_labels", "hypothesis_template", "raw_scores"}
UNSEEN = "The certificate holds only if the original model was not trained on these texts."
MOST_CACHED_VALUES = 2**28  # of a frozen model's hidden states: 1 GiB


class Finetuning(TrainedModel):
    """An encoder on a classification task. Without labels, the classifier that it starts from gives them."""

    model_name = "encoder"
    task_name = "classification"
    special_settings = (
        "distillation",
        'objective.kind = "auto"',
        "analysis.against, as a model or a column,",
        "train.head_lr",
        "train.epochs",
    )
    lasting_settings = ("copies", "validation_examples", "test_examples")
    timed_readouts = ("fixed",)
    ranks: ClassVar[bool] = False  # whether it can give exits to a model that ranks candidates

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        return super().complete(with_defaults(given, folder), folder)

    @property
    def task(self) -> Classification:
        assert isinstance(self.settings.task, Classification)
        return self.settings.task

    @property
    def model(self) -> Pretrained:
        assert isinstance(self.settings.model, Pretrained)
        return self.settings.model

    @cached_property
    def source(self) -> Path:
        return locate_encoder(self.model.source, self.model.revision)

    @property
    def files(self) -> list[Path]:
        return [*super().files, *hub.weight_files(self.source), *self.source.glob(EXITS)]

    @cached_property
    def own(self) -> ExitsHeader | None:
        """The exits that the checkpoint comes with, if it can classify."""
        exits = exits_of(self.source)
        return exits and exits.with_options(self.model)

    @property
    def classes(self) -> tuple[str, ...]:
        """In the order of the logits, which is the checkpoint's own where its head is kept."""
        given = self.task.classes
        if not (self.own and self._keeps_classes):
            return given
        own = Classes(self.own.class_names)
        return own.renamed(given).names

    @cached_property
    def rows(self) -> Dataset:
        return self.task.read(self.classes)

    @property
    def labelled(self) -> bool:
        return self.rows.labels.numbers is not None

    @property
    def training_passes(self) -> float:
        return len(self.splits["train"]) if self.model.frozen else super().training_passes

    @property
    def extra_passes(self) -> float:
        """Any further work of the job, as the number of rows that could have been run instead."""
        return 0

    @property
    def joined_rows(self) -> Dataset:
        return with_copies_joined(self.rows, self.tokenizer) if self.task.copies == "tokens" else self.rows

    def read_splits(self) -> dict[str, Dataset]:
        rows = self.joined_rows
        known = trained_on(self.source)
        seen = is_among(hashes_of(rows, self.tokenizer), known) if len(known) else np.zeros(len(rows), bool)
        splits = self.task.splits(rows, seen)
        if self.task.kind == "tagging":
            splits = {name: with_token_tags(data, self.tokenizer) for name, data in splits.items()}
        return splits

    def open_model(self, device: torch.device, dtype: torch.dtype) -> Runner:
        return encoder_runner(read_encoder(self.folder.model), device=device, dtype=dtype)

    def dataset(self, split: str) -> Dataset:
        """Without labels, the original classifier's answers stand in, unless the last depth is still it."""
        data = self.splits[split]
        if data.labels.numbers is None and not self.model.frozen:
            original = self._original(**self.placement)
            found = original.predict(data)
            answers = found.answers if found.mask is None else np.where(found.mask, found.answers, NO_LABEL)
            labels = replace(data.labels, numbers=answers)
            source = data.source | {"labels_from": original.fingerprint}
            data = self.splits[split] = replace(data, labels=labels, source=source)
        return data

    def read_column(self, column: str) -> Iterable[Dataset]:
        return self.task.with_labels_from(column, self.classes)

    def describe_data(self) -> str:
        numbers = self.rows.labels.numbers
        if numbers is not None and numbers.ndim > 1:
            numbers = numbers.nonzero()[1] if self.rows.position_names else numbers[numbers != NO_LABEL]
        labels = None if numbers is None else [self.classes[number] for number in numbers]
        return describe_rows(self.task.table, labels)

    def check(self) -> None:
        super().check()
        self._check_head()
        if ENCODER_TASKS[self.task.kind].is_contest and not self.ranks:
            raise InputError(
                "a model that ranks candidates is not fine-tuned. haltwise speedup keeps its head and gives "
                "it exits; to train a classifier in its place, add --new-head"
            )
        if self.task.kind == "tagging" and (self.task.token_dropout or self.settings.objective.gate_kind):
            raise InputError("a tagger takes neither task.token_dropout nor an objective with a gate")
        objective = self.settings.objective
        analysis = self.settings.analysis
        if not self.labelled and not objective.distils:
            raise InputError(f'{self.task.path} has no labels, so objective.kind must be "distil"')
        if objective.distils and not self._keeps_classes:
            raise InputError(
                f"{self.model.source} does not classify into these classes, so there is nothing to distil. "
                "Fine-tune it first, and then start from that run's folder"
            )
        if self.model.frozen and self._keeps_classes and not objective.has_early_losses:
            raise InputError(
                "--heads-only leaves the last depth as it is, so a loss there alone trains nothing"
            )
        if self.settings.model.loops < 2:
            raise InputError("with a depth of 1 there is no earlier exit; model.loops must be at least 2")
        if analysis.certify:
            rows = len(set(self.splits["validation"].groups))
            unit = "group" if "group" in self.task.table.columns else "text"
            warn_if_too_few(rows, unit, analysis.max_drop, analysis.confidence)
        if self.present and not self.labelled and not self.model.frozen:
            raise InputError(
                "a distilled model is held to its original; leave out --against, or add --heads-only"
            )
        self.check_reference()
        if self._has_unknown_past:
            log.warning(UNSEEN)
        test = hashes_of(self.splits["test"], self.tokenizer)
        if is_among(test, self._trained_on()).all():
            raise InputError(f"{self.task.test}: all of its texts train the model; give others, or no --test")
        if self.task.test and (shared := is_among(test, self._hashes("validation")).mean()):
            log.warning(f"{shared:.2%} of the test texts are also validation rows, which choose the policy")

    def setup(self, distributed: Distributed) -> Setup:
        checkpoint = self.starting_point()
        rows = self._training_rows(checkpoint.network)
        module, batches = self._training(checkpoint, rows, self.settings.train.batch, distributed)
        return Setup(module, batches, partial(self.save, checkpoint))

    def save(self, checkpoint: EncoderCheckpoint, folder: Path) -> None:
        save_trained_on(self.folder.path, self._trained_on())
        save_encoder(checkpoint, folder)

    def probe(self, batch: int, distributed: Distributed) -> Probe:
        """Its other work is the recording, and reading the training texts if the model is frozen."""
        checkpoint = self.starting_point()
        frozen = self.model.frozen
        network = checkpoint.network.to(distributed.device)
        data = self._training_rows(checkpoint.network)
        probed = data.sample(max(PROBED_TEXTS, batch), 0)
        inputs = tokenise(checkpoint.tokenizer, probed.inputs)
        by_length = sorted(inputs, key=len)
        with torch.inference_mode():
            per_row = seconds_of(lambda: list(unroll(network, by_length)), distributed.device) / len(inputs)
        recorded = sum(len(self.splits[name]) for name in self.split_names)
        passes: float = recorded * (1 if self.labelled or frozen else 2) + (len(data) if frozen else 0)
        passes += self.extra_passes
        module, batches = self._training(checkpoint, probed, batch, distributed)
        return Probe(module, batches, fmean(map(len, inputs)), passes * per_row * (1 + SHARE))

    def keep_rows(self) -> None:
        save_validation_texts(self.folder, self.splits["validation"])

    def overlap(self) -> float:
        """With the validation rows too, since those choose the policy."""
        test = hashes_of(self.splits["test"], self.tokenizer)
        return float(is_among(test, np.r_[self._hashes("train"), self._hashes("validation")]).mean())

    def caution(self, has_ordinary: bool) -> str:
        said = []
        keeps_full_depth = self.model.frozen and self._keeps_classes
        if self.labelled and not (has_ordinary or keeps_full_depth or self.analysis.is_against_present_model):
            said.append(
                "The reference is this model itself, which may be less accurate than an ordinarily "
                "fine-tuned one. By default, haltwise finetune trains that too, and certifies against it."
            )
        return " ".join([*said, *([UNSEEN] if self._has_unknown_past else [])])

    @property
    def _has_unknown_past(self) -> bool:
        """Whether it starts from a classifier that was trained elsewhere, on texts that nobody noted."""
        return self.own is not None and not len(trained_on(self.source))

    @cached_property
    def tokenizer(self) -> EncoderTokenizer:
        return tokenizer_of(self.source, self.model.block)

    def _hashes(self, split: str) -> np.ndarray:
        return hashes_of(self.splits[split], self.tokenizer).ravel()

    def _trained_on(self) -> np.ndarray:
        return np.r_[trained_on(self.source), self._hashes("train")]

    @property
    def _keeps_classes(self) -> bool:
        if self.model.new_head is None:
            return self.own is not None and (self.own.class_names, self.own.task) == (
                self.task.classes,
                self.task.kind,
            )
        return not self.model.new_head

    def _check_head(self) -> None:
        """Refuse to drop the checkpoint's own head unasked, or to give it inputs of the other kind."""
        source = self.model.source
        if self.own and self._keeps_classes:
            with error_context(self.task.path):
                check_pairs(self.own, are_pairs="pair" in self.task.table.columns)
            return
        if self.model.new_head or stored_manifest(self.folder.path, RUN):
            return  # a run that has begun goes on as it began
        if self.own and self.own.task != self.task.kind:
            raise InputError(
                f"{source} is {ENCODER_TASKS[self.own.task].model}, and these labels are for "
                f"{ENCODER_TASKS[self.task.kind].model}. To replace its head, add --new-head"
            )
        if self.own:
            raise InputError(
                f"{source} has a head for the classes {', '.join(self.own.class_names):.200}, and these are "
                f"{', '.join(self.task.classes):.200}. To keep it, write its names in the file, give "
                "--classes for labels that are numbers, or ignore the labels with --answer-column none. To "
                "replace it, add --new-head"
            )
        if found := unsupported_head(self.source):
            raise InputError(f"{source} has {found}, which is not supported. To replace it, add --new-head")

    def _original(self, device: torch.device, dtype: torch.dtype) -> Runner:
        return encoder_runner(read_encoder(self.source), device=device, dtype=dtype)

    def _training_rows(self, network: WithExits) -> Dataset:
        return self.cacheable_rows(network, network.loops) if self.model.frozen else self.splits["train"]

    def cacheable_rows(self, network: WithExits, depths: int) -> Dataset:
        """The training rows, or as many as have room for their states at this many depths."""
        data = self.splits["train"]
        most = int(MOST_CACHED_VALUES / (depths * network.features_width * self.items_in_a_row))
        if len(data) > most:
            log.warning(f"the heads are trained on a sample of {most:,} of the {len(data):,} training rows")
        return data.sample(most, self.task.seed)

    @property
    def items_in_a_row(self) -> float:
        """How many states the heads read of a training row, on average."""
        if self.task.kind != "tagging":
            return 1
        return fmean(map(len, self.tokenizer.encode(self.splits["train"].inputs)[0]))

    def _training(
        self, checkpoint: EncoderCheckpoint, data: Dataset, size: int, distributed: Distributed
    ) -> tuple[LoopedLossModule, RowBatches]:
        settings = self.settings
        network = checkpoint.network
        labels = data.labels.numbers
        tokens = tokenise(checkpoint.tokenizer, data.inputs)
        last = None if self._keeps_classes else network.output_layer
        new = nn.ModuleList(filter(None, [network.heads, network.gate, last])).parameters()
        if self.model.frozen:
            with autocast(distributed.device, self.placement["dtype"]):
                exits = CachedExits(network.to(distributed.device), tokens)
            if self.task.kind == "tagging":  # whose tokens are its rows
                labels = None if labels is None else labels[labels != NO_LABEL]
                size *= TOKENS_FOR_A_ROW
            batches = RowBatches(list(range(len(exits))), labels, size, settings.seed, distributed)
            return LoopedLossModule(exits, settings.objective, exits.last_probabilities, new), batches
        perturb = partial(drop_tokens, self.task.token_dropout, checkpoint.tokenizer.special_ids)
        batches = RowBatches(tokens, labels, size, settings.seed, distributed, perturb)
        teacher = self._teacher(distributed.device) if settings.objective.distils else None
        return LoopedLossModule(network.train(), settings.objective, teacher, new), batches

    def _teacher(self, device: torch.device) -> Callable[[list[Tokens]], Tensor]:
        network = self._original(device, torch.float32).backend.module

        @torch.no_grad()
        def probabilities(inputs: list[Tokens]) -> Tensor:
            *_, last = unroll(network, inputs, ("logits",))
            return last["logits"].softmax(-1)

        return probabilities

    def starting_point(self) -> EncoderCheckpoint:
        """The checkpoint with the exits that this run trains. They start as its own, if those fit."""
        model = self.model
        objective = self.settings.objective
        keeps = self._keeps_classes
        sizes: Json = {"loops": model.loops, "longest": model.block}
        checkpoint = read_encoder(
            self.source, **sizes, options=model, new_task=None if keeps else self.task.kind
        )
        network = checkpoint.network
        old = list(network.heads) if keeps else []
        if not keeps:
            replace_classifier(checkpoint, len(self.classes) if model.classifier else 0)
        heads = None if network.output_layer and not objective.has_early_losses else model.heads
        head_width = self.own.head_width if self.own and old else model.head_width
        network.add_exits(len(self.classes), heads, objective.gate_kind, head_width)
        for depth, head in enumerate(network.heads if old else ()):
            head.load_state_dict(old[-1 if heads == "shared" else min(depth, len(old) - 1)].state_dict())
        network.set_dropout(model.dropout)
        if model.frozen and old and not network.output_layer:
            network.heads[-1].requires_grad_(False)  # the head of an earlier run's last depth
        classes = self.task.remembered(self.classes)
        if self.own and keeps and not any(classes.labels):
            classes = Classes(classes.names, self.own.numbered, self.own.labels)
        columns = self.task.table.columns
        is_by_name = classes.labels == classes.names
        checkpoint.exits = ExitsHeader(
            numbered=classes.numbered or bool(is_by_name and self.own and keeps and self.own.numbered),
            class_names=classes.names,
            labels=classes.labels,
            heads=heads,
            head_width=head_width,
            gate=objective.gate_kind,
            longest=checkpoint.tokenizer.longest,
            columns={f"{role}_column": name for role, name in columns.items() if role != "group"},
            act=objective.mixes_loops,
            **(self.own.model_dump(include=OF_THE_TASK) if self.own and keeps else {"task": self.task.kind}),
        )
        return checkpoint


def drop_tokens(rate: float, special: np.ndarray, tokens: Tokens, rng: np.random.Generator) -> Tokens:
    """A text without some of its tokens, but never its special ones, and never all of the others."""
    ordinary = ~np.isin(tokens[:, 0], special)
    dropped = ordinary & (rng.random(len(tokens)) < rate)
    return tokens[~dropped] if dropped.sum() < ordinary.sum() else tokens
