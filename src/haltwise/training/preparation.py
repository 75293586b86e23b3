"""A user's own model and data as the trainer takes them, after refusing what would go wrong in training."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.core.labels import PLACEHOLDERS, as_numbers
from haltwise.core.losses import NO_LABEL
from haltwise.core.protocols import LoopedModel, check_has_logits, modules_of
from haltwise.core.shapes import check_observed_shapes, check_shapes
from haltwise.tasks.base import Dataset, pick
from haltwise.training.batching import RowBatches
from haltwise.training.loss_modules import LoopedLossModule, check_labels
from haltwise.training.objectives import Objective
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.devices import compiled, to_device, varying_shapes
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError, log

# PyTorch keeps their common base class private.
_BATCH_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
)

PROBED_ROWS = 2


def prepare_training(
    module: LoopedModel,
    data: Dataset,
    objective: Objective,
    settings: TrainSettings,
    seed: int,
    distributed: Distributed,
) -> tuple[LoopedLossModule, RowBatches]:
    """What the trainer takes, after checking that this model can be trained so."""
    network = _Trainable(module)
    inputs, labels = _labelled(data)
    _check_settings(network, objective, settings)
    probed = to_device(
        pick(inputs, np.arange(min(len(inputs), PROBED_ROWS))), next(network.parameters()).device
    )
    seen, norm_calls = _probe(network.eval(), probed)
    _check_observation(seen, labels, objective, network.gate)
    training = LoopedLossModule(network.train(), objective)
    _check_batch_norms(norm_calls, training.is_sampled)
    return training, RowBatches(inputs, labels, settings.batch, seed, distributed)


class _Trainable(nn.Module):
    """A LoopedModel, which need not be a module itself, as the trainer sees it."""

    def __init__(self, module: LoopedModel) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules_of(module))
        self.loops = module.loops
        self.start = module.start
        self.step = module.step
        self.observe = module.observe
        self.select = module.select
        self.freeze_positions = getattr(module, "freeze_positions", None)
        self._named = {name: getattr(module, name, None) for name in ("gate", "layers")}

    @property
    def gate(self) -> nn.Module | None:
        gate = self._named["gate"]
        return gate if isinstance(gate, nn.Module) else None

    @property
    def layers(self) -> nn.Module:
        layers = self._named["layers"]
        return layers if isinstance(layers, nn.Module) else nn.Identity()

    def train(self, mode: bool = True) -> Self:
        """A part whose weights are all frozen stays in eval mode, so that its statistics are frozen too."""
        super().train(mode)
        for part in self.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN passes no gradient through one in eval mode
                part.train(mode)
            elif {weight.requires_grad for weight in part.parameters()} == {False}:
                part.eval()
        return self

    def compile_loop(self) -> None:
        self.step = compiled(self.step, dynamic=True)


def _labelled(data: Dataset) -> tuple[Any, NDArray[np.int64]]:
    """The inputs that have a label, and their labels. Positions that the mask leaves out get none."""
    inputs = data.inputs
    labels = data.labels.numbers
    mask = data.mask
    if labels is None or labels.shape[:1] != (len(inputs),) or not len(inputs):
        raise InputError(
            f"training needs a label for each of the {len(inputs):,} inputs, and at least one input"
        )
    counts = ~np.isin(labels, PLACEHOLDERS)
    if mask is not None:
        mask = as_numbers("mask", mask)
        if mask.shape != labels.shape:
            raise InputError(
                f"the mask has the shape {list(mask.shape)}, but the labels have {list(labels.shape)}"
            )
        counts &= mask.astype(bool)
    rows = np.flatnonzero(counts.reshape(len(labels), -1).any(1))
    if not len(rows):
        raise InputError("there is nothing to train on: every label is -1 or -100, or is masked out")
    labels = np.where(counts, labels, NO_LABEL)
    return (inputs, labels) if len(rows) == len(inputs) else (pick(inputs, rows), labels[rows])


def _check_settings(network: _Trainable, objective: Objective, settings: TrainSettings) -> None:
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(
            "the model has no weights to train: it must be an nn.Module, or hold some as attributes, and "
            "they must require gradients"
        )
    if objective.distils or settings.epochs:
        raise InputError(
            "distil and epochs apply only to haltwise finetune; choose another objective, or give steps"
        )
    if settings.optimiser == "muon" and not list(network.layers.parameters()):
        raise InputError(
            "Muon trains the shared block, so the model must have that as a module called layers"
        )
    objective.check_loops(network.loops)


@torch.no_grad()
@varying_shapes()
def _probe(network: _Trainable, inputs: Any) -> tuple[Mapping[str, Tensor], Counter[nn.Module]]:
    """Run a few rows. Returns their last observation, and how often the loops called each batch norm."""
    state = network.start(inputs)
    calls = Counter[nn.Module]()
    with ExitStack() as hooks:
        for part in network.modules():
            if isinstance(part, _BATCH_NORMS):
                hooks.enter_context(part.register_forward_pre_hook(lambda norm, _: calls.update([norm])))
        for loop in range(1, network.loops + 1):
            state = network.step(state, loop)
            seen = network.observe(state, ("logits", "hidden", "gate_logits"))
    return seen, calls


def _check_observation(
    seen: Mapping[str, Tensor], labels: NDArray, objective: Objective, gate: nn.Module | None
) -> None:
    check_has_logits(seen)
    if objective.needs_gate and "gate_logits" not in seen:
        raise InputError(
            f'the objective {objective.kind} needs a gate, but observe gave no "gate_logits". '
            "Add one, such as hw.losses.Gate, or use the objective fixed"
        )
    if objective.detach_gate and (gate is None or "hidden" not in seen):
        raise InputError(
            "the objective detached applies the gate itself, so the model must have a module called gate, "
            'and give its input as "hidden"'
        )
    used = seen.keys() & {*objective.observed_fields, "mask"}
    check_observed_shapes({name: seen[name].shape for name in used}, min(len(labels), PROBED_ROWS))
    logits = seen["logits"]
    check_shapes({"logits": (len(labels), *logits.shape[1:]), "labels": labels.shape}, loops=None)
    if "mask" not in seen:  # else that may leave some out, so each batch is checked when it comes
        check_labels(torch.from_numpy(labels), logits.shape[-1])


def _check_batch_norms(calls: Counter[nn.Module], is_sampled: bool) -> None:
    live = [norm for norm in calls if norm.training]
    if live and is_sampled:
        raise InputError(
            "sampling gives the later loops only a few rows, which are too few for this model's BatchNorm; "
            "leave sampling out, or use LayerNorm or GroupNorm"
        )
    if any(calls[norm] > 1 and norm.track_running_stats for norm in live):
        log.warning(
            "the loops share a BatchNorm, which keeps one set of statistics for all of them, so the model "
            "may score far less in eval mode than in training; use LayerNorm, GroupNorm, or a BatchNorm for "
            "each loop"
        )
