"""The job that fine-tunes an encoder on a table of texts, or distils a classifier into its exits."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltwise.analysis.calibrate import warn_if_too_few
from haltwise.core.labels import Labels
from haltwise.experiments.training import REPEATS, Setup, TrainingJob
from haltwise.inference.encoder import EncoderRunner, tokenise
from haltwise.inference.engine import unroll
from haltwise.inference.timing import seconds_of
from haltwise.models import hub
from haltwise.models.encoder.checkpoint import (
    EXITS,
    EncoderCheckpoint,
    Exits,
    class_names_of,
    locate_encoder,
    read_encoder,
    save_encoder,
)
from haltwise.models.encoder.network import Tokens
from haltwise.models.registry import Pretrained
from haltwise.tasks.base import Dataset
from haltwise.tasks.classification import Classification, Texts
from haltwise.training.batching import RowBatches
from haltwise.training.objectives import LoopedLossModule
from haltwise.training.trainer import Step
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import Json

TIMED_TEXTS = 256
PROBED_STEPS = 6


class FinetuningJob(TrainingJob):
    """An encoder on a classification task. Without labels, the classifier that it starts from gives them."""

    timed_readouts = ("fixed",)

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
    def texts(self) -> Texts:
        return self.task.read()

    @cached_property
    def splits(self) -> dict[str, Dataset]:
        return self.task.splits(self.texts)

    @cached_property
    def runner(self) -> EncoderRunner:
        return EncoderRunner(read_encoder(self.folder.model), **self.placement)

    def dataset(self, split: str) -> Dataset:
        """Without labels, the original classifier's answers stand in, unless the last depth is still it."""
        data = self.splits[split]
        if data.labels.numbers is None and not self.model.frozen:
            original = self._original(**self.placement)
            labels = Labels(original.exits(data, None, None, False).answers, self.task.classes)
            source = data.source | {"labels_from": original.fingerprint}
            data = self.splits[split] = replace(data, labels=labels, source=source)
        return data

    def check(self) -> None:
        super().check()
        objective, analysis = self.settings.objective, self.settings.analysis
        if not self.texts.labelled and not objective.distils:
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
        if analysis.certify:
            rows = len(set(self.splits["validation"].groups))
            warn_if_too_few(rows, "text", analysis.max_drop, analysis.confidence)
        if overlap := self.overlap():
            log.warning(f"{overlap:.2%} of the test texts are also among the training rows")

    def setup(self, distributed: Distributed) -> Setup:
        settings, checkpoint, data = self.settings, self._starting_point(), self.splits["train"]
        perturb = partial(_drop_tokens, self.task.token_dropout, checkpoint.tokenizer.special_ids)
        tokens, labels = tokenise(checkpoint, data.inputs), data.labels.numbers
        batches = RowBatches(tokens, labels, settings.train.batch, settings.seed, distributed, perturb)
        # A frozen model is its own teacher, which spares a second forward pass.
        own = self.model.frozen and not settings.objective.sampling
        teacher = self._teacher(distributed.device) if settings.objective.distils and not own else None
        module = LoopedLossModule(checkpoint.network.train(), settings.objective, teacher)
        return module, batches, partial(save_encoder, checkpoint)

    def timed_rows(self) -> Dataset:
        return self.splits["test"].sample(TIMED_TEXTS, self.task.seed)

    def overlap(self) -> float:
        return float(np.isin(self.splits["test"].groups, self.splits["train"].groups).mean())

    def cost(self, flops_per_second: float) -> Json:
        """From a few real steps and forward passes. It includes the recording and the timing."""
        device, train = self.placement["device"], self.settings.train
        module, batches, _ = self.setup(Distributed(device))
        assert isinstance(module, LoopedLossModule)
        network, step = module.network, Step(module.to(device), train, self.placement["dtype"])
        steps = [seconds_of(partial(step, n, batches(n)), device) for n in range(PROBED_STEPS)]
        inputs = [each for n in range(PROBED_STEPS) for each in batches(n).inputs]
        with torch.inference_mode():
            per_row = seconds_of(lambda: list(unroll(network, inputs[:64])), device) / len(inputs[:64])
        recorded = sum(len(self.splits[name]) for name in self.split_names)
        rows = recorded * (1 if self.texts.labelled or self.model.frozen else 2)
        rows += 2 * (REPEATS + 1) * len(self.timed_rows())
        parameters = sum(weight.numel() for weight in network.layers.parameters() if weight.ndim > 1)
        tokens = round(train.steps * train.batch * statistics.fmean(map(len, inputs)))
        per_loop = parameters / network.config.groups * (2 if self.model.frozen else 6)
        return {
            "parameters": parameters,
            "tokens": tokens,
            "flops": per_loop * sum(module.reach) * tokens,
        } | {"seconds": train.steps * statistics.fmean(steps[1:]) + rows * per_row}

    def caution(self, has_ordinary: bool) -> str:
        if not self.texts.labelled:
            return (
                "These texts have no labels, so accuracy means agreement with the original classifier "
                "throughout."
            )
        if has_ordinary or (self.model.frozen and self._keeps_classes):
            return ""
        return (
            "The certificate compares early exits with this model's own full depth, which may be less "
            "accurate than ordinary fine-tuning. To measure that too, run with --set "
            "grid.objective.kind=[fixed,last]."
        )

    @property
    def _keeps_classes(self) -> bool:
        return class_names_of(self.source) == self.task.classes

    def _original(self, device: torch.device, dtype: torch.dtype) -> EncoderRunner:
        return EncoderRunner(read_encoder(self.source, longest=self.model.block), device=device, dtype=dtype)

    def _teacher(self, device: torch.device) -> Callable[[list[Tokens]], Tensor]:
        network = self._original(device, torch.float32).module

        @torch.no_grad()
        def probabilities(inputs: list[Tokens]) -> Tensor:
            *_, last = unroll(network, inputs, ("logits",))
            return last["logits"].softmax(-1)

        return probabilities

    def _starting_point(self) -> EncoderCheckpoint:
        """The checkpoint with the exits that this run trains. They start as its own, if those fit."""
        model, objective, keeps = self.model, self.settings.objective, self._keeps_classes
        checkpoint = read_encoder(self.source, loops=model.loops, longest=model.block)
        network = checkpoint.network
        old = list(network.heads) if keeps else []
        network.classifier = network.classifier if keeps else None
        heads = None if network.classifier and not objective.has_early_losses else model.heads
        network.add_exits(len(self.task.classes), heads, objective.gate_kind)
        for depth, head in enumerate(network.heads if old else ()):
            head.load_state_dict(old[-1 if heads == "shared" else min(depth, len(old) - 1)].state_dict())
        network.set_dropout(model.dropout)
        if model.frozen:
            last = [network.classifier or network.heads[-1]] if keeps else []
            for part in (network.embeddings, network.layers, *last):
                part.requires_grad_(False)
        checkpoint.exits = Exits(
            class_names=self.task.classes,
            heads=heads,
            gate=objective.gate_kind,
            longest=checkpoint.tokenizer.longest,
            columns=self.texts.columns,
        )
        return checkpoint


def _drop_tokens(rate: float, special: np.ndarray, tokens: Tokens, rng: np.random.Generator) -> Tokens:
    """A text without some of its tokens, but never its special ones, and never all of the others."""
    ordinary = ~np.isin(tokens[:, 0], special)
    dropped = ordinary & (rng.random(len(tokens)) < rate)
    return tokens[~dropped] if dropped.sum() < ordinary.sum() else tokens
