"""The job that trains a lens for each exit of a frozen Llama-style model, by distilling its last layer."""

from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.policy import Policy
from haltwise.experiments.text import TextJob
from haltwise.experiments.training import Setup
from haltwise.inference.loading import locate_language_model
from haltwise.inference.timing import seconds_of
from haltwise.models import hub
from haltwise.models.lm.checkpoint import build, load_tokenizer, load_weights, save_lenses
from haltwise.models.lm.llama import Llama
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.models.registry import PretrainedDecoder
from haltwise.training.batching import Batch, window_batch
from haltwise.training.loss_modules import LossModule
from haltwise.training.objectives import Objective
from haltwise.training.trainer import Step
from haltwise.utils.distributed import Distributed
from haltwise.utils.storage import Json


class LensJob(TextJob):
    """Its model is a copy of the checkpoint with the lenses beside it, so full depth stays as it was."""

    @property
    def model(self) -> PretrainedDecoder:
        assert isinstance(self.settings.model, PretrainedDecoder)
        return self.settings.model

    @cached_property
    def source(self) -> Path:
        return locate_language_model(self.model.source, self.model.revision)

    @property
    def files(self) -> list[Path]:
        return [*super().files, *hub.weight_files(self.source)]

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.source)

    def setup(self, distributed: Distributed) -> Setup:
        batches, module = self.batches(distributed), self._module(distributed.device)
        return module, batches, partial(save_lenses, module.network.layers, module.llama.exits, self.source)

    def time(self) -> None:
        """A policy of full depth has nothing to time, and generating with a real model is slow."""
        if Policy.load(self.folder.policy) != Policy.fixed(self.model.loops):
            super().time()

    def cost(self, flops_per_second: float) -> Json:
        """From two real steps. A recorded token is taken to cost as much as a trained one."""
        train, block, device = self.settings.train, self.model.block, self.placement["device"]
        module = self._module(device)
        step = Step(module.to(device), train, self.placement["dtype"])
        batch = window_batch(torch.randint(len(module.llama.embeddings), (train.batch, block + 1)).numpy())
        *_, seconds = (seconds_of(partial(step, number, batch), device) for number in range(2))
        held_out = self.tokenizer().encode(
            [text for name in self.split_names for text in self.task.split(name)]
        )
        parameters = sum(weight.numel() for weight in module.llama.model.layers.parameters())
        tokens, head = train.steps * train.batch * block, module.llama.embeddings.numel()
        return {
            "parameters": parameters,
            "tokens": tokens,
            "flops": 2.0 * tokens * (parameters + (2 * self.model.loops - 1) * head),
            "seconds": seconds * (train.steps + sum(map(len, held_out)) / (train.batch * block)),
        }

    def caution(self, has_ordinary: bool) -> str:
        return (
            "These accuracies are for next tokens in the held-out texts. To certify the model for questions, "
            "give this folder to haltwise evaluate; for generation, to haltwise calibrate-generation."
        )

    def _module(self, device: torch.device) -> "LensLossModule":
        llama = build(self.source / "config.json", exits=self.model.exits)
        assert isinstance(llama, Llama)
        load_weights(llama, self.source, device, torch.float32)
        return LensLossModule(llama.requires_grad_(False), self.settings.objective)


class _Lenses(nn.Module):
    """All that the trainer trains and saves."""

    def __init__(self, lenses: nn.ModuleList) -> None:
        super().__init__()
        self.layers = lenses

    def compile_loop(self) -> None:
        """No gradient passes through the block."""


class LensLossModule(LossModule):
    """Each exit's cross-entropy against the last layer's probabilities, weighted by the prior."""

    llama: Llama

    def __init__(self, llama: Llama, objective: Objective) -> None:
        super().__init__(_Lenses(llama.new_lenses()), objective, llama.loops)
        vars(self)["llama"] = llama  # not a submodule, so that it stays out of the saved state

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        llama = self.llama
        with torch.no_grad():
            *early, last = (state.flatten(0, 1) for state in llama(batch.tokens))
            at_last = llama.head(llama.hidden(last)).float()
        states = [lens(state) for lens, state in zip(self.network.layers, early, strict=True)]
        logits = [*(llama.head(llama.hidden(state)).float() for state in states), at_last]  # each [M, V]
        teacher = at_last.softmax(-1)
        each = torch.stack([F.cross_entropy(at, teacher, reduction="none") for at in logits], 1)  # [M, T]
        correct = torch.stack([at.argmax(-1) == batch.targets for at in logits], 1)
        measures = torch.stack([each.detach(), correct, self.prior.expand_as(each)])
        return each @ self.prior @ batch.weights, batch.weights @ measures
