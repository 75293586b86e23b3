"""The source that trains a lens for each exit of a frozen Llama-style model, by distilling its last layer."""

from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.policy import Policy
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.sources.text import TextTraining
from haltwise.experiments.sources.trained import Probe, Setup, local_or_hub
from haltwise.inference.loading import locate_language_model
from haltwise.inference.timing import Timing
from haltwise.models import hub
from haltwise.models.lm.checkpoint import build, load_tokenizer, load_weights, save_lenses
from haltwise.models.lm.llama import Llama
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.models.registry import PretrainedDecoder
from haltwise.training.batching import Batch
from haltwise.training.loss_modules import LossModule
from haltwise.training.objectives import Objective
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import Json

_DECIDED = {
    "task": ("tokenizer", "vocabulary"),
    "objective": ("sampling", "smoothing"),
    "train": ("head_lr", "epochs"),
}


class Lenses(TextTraining):
    """Its model is a copy of the checkpoint with the lenses beside it, so full depth stays as it was."""

    model_name = "decoder"

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        """This fetches the model."""
        with error_context("model"):
            model = PretrainedDecoder.parse(given["model"])
        decided = [f"model.{key}" for key in model.model_fields_set & {"loops", "layers", "width"}]
        if wrong := [
            key for key in ("task", "objective", "train") if not isinstance(given.get(key, {}), dict)
        ]:
            raise InputError(f"{wrong[0]}: give a table of settings, not {given[wrong[0]]!r:.80}")
        for table, keys in _DECIDED.items():
            decided += [f"{table}.{key}" for key in keys if key in given.get(table, ())]
        if decided or "start" in given:
            raise InputError(
                f"{min(decided or ['start'])} does not apply to a pretrained language model; leave it out"
            )
        source = local_or_hub(model.source, folder)
        defaults = _defaults(model.model_copy(update={"source": source}))
        whole = given | {key: values | given.get(key, {}) for key, values in defaults.items()}
        whole["model"] |= {"source": source, "exits": defaults["model"]["exits"]}
        settings = RunSettings.parse(whole)
        if not settings.objective.distils:
            raise InputError("a language model's lenses are distilled on text; leave objective.kind out")
        return settings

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
        batches = self.batches(distributed)
        module = self._module(distributed.device)
        return Setup(
            module, batches, partial(save_lenses, module.network.layers, module.llama.exits, self.source)
        )

    def probe(self, batch: int, distributed: Distributed) -> Probe:
        module = self._module(distributed.device)
        return self.probe_on_random_tokens(module, len(module.llama.embeddings), batch)

    def time(self, policy: Policy, kept: Timing | None) -> Timing | None:
        """A policy of full depth has nothing to time, and generating with a real model is slow."""
        return None if policy == Policy.fixed(self.model.loops) else super().time(policy, kept)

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


def _defaults(model: PretrainedDecoder) -> dict[str, Json]:
    """The default settings by table, for the lenses of a language model."""
    config = locate_language_model(model.source, model.revision) / "config.json"
    network = build(config)
    if not isinstance(network, Llama):
        raise InputError(
            f"{model.source} is a {type(network).__name__}, whose loops already share one trained head; only "
            f"a Llama-style model needs lenses. Use haltwise evaluate on it as it is"
        )
    network = build(config, exits=model.exits)
    if network.loops < 2 or model.block > network.context_length:
        raise InputError(
            f"lenses need an exit before the last layer, and a model.block of at most "
            f"{network.context_length:,}"
        )
    sizes = {"loops": network.loops, "exits": network.depths, "width": network.embeddings.shape[1]}
    rates = {"optimiser": "muon", "muon_lr": 0.03, "lr": 0.003, "weight_decay": 0.0, "warmup": 5}
    schedule = {"decay": "linear", "final_lr_share": 0.0, "compile": False, "log_every": 10}
    return {
        "task": {"held_out_texts": 32},
        "model": sizes | {"block": min(128, network.context_length)},
        "objective": {"kind": "distil"},
        "train": {"steps": 200, "batch": 2} | rates | schedule,
        "analysis": {"fit_gates": False},
    }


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
