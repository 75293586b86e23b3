"""A network with its objective, as one module from a batch to the loss."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core import losses
from haltwise.core.positions import PositionExits, position_readout
from haltwise.training.batching import RowBatch
from haltwise.training.objectives import Objective, Outputs
from haltwise.utils.errors import InputError


class LossModule(nn.Module):
    """A `Trainable` with its objective, as one module from a batch to the loss, which DDP can wrap."""

    static_shapes = True  # its batches can be replayed as a CUDA graph, and every parameter has a gradient

    prior: Tensor

    def __init__(self, network: Any, objective: Objective, loops: int) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self.register_buffer("prior", objective.prior_over(loops), persistent=False)
        self.reach = objective.reach(loops)
        self.is_sampled = min(self.reach) < 1

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The loss, and for the log [3, T]: each loop's cross-entropy, accuracy and exit mass."""
        # Under sampled depth, the first rows of a batch in random order run each loop.
        count, length = batch.tokens.shape
        rows = [max(math.ceil(count * share), 1) for share in self.reach] if self.is_sampled else []
        hidden = self.network.unroll(batch.tokens, batch.positions, batch.target_indices, rows)  # [M, T, D]
        logits = self.network.head(hidden)
        targets = batch.targets[:, None].expand(hidden.shape[:2])
        each = self.cross_entropy(logits.flatten(0, 1), targets.flatten()).view_as(targets)
        accuracy = correct = logits.argmax(-1) == targets
        if rows:
            inverse = torch.stack([(batch.target_indices < n * length) * (count / n) for n in rows], 1)
            each = each * inverse
            accuracy = correct * inverse
        loss, exit_mass = self.objective.loss(
            Outputs(each, logits, targets, self._gate_logits(hidden), self.prior, correct)
        )
        with torch.no_grad():
            weights = batch.weights[:, None]
            answers = batch.answers[:, None]
            measures = each * weights, accuracy * answers, exit_mass * answers
        return (loss * batch.weights).sum(), torch.stack(measures).sum(1)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(
            logits.float(), targets, reduction="none", label_smoothing=self.objective.smoothing
        )

    def new_parameters(self) -> list[nn.Parameter]:
        """Those that were added to a pretrained model, and so learn at a rate of their own."""
        return []

    def clipped_together(self) -> list[list[nn.Parameter]]:
        """The groups of parameters whose gradients are clipped as one. A detached gate is its own group."""
        if not self.objective.detach_gate:
            return [list(self.parameters())]
        gate = list(self.network.gate.parameters())
        return [[parameter for parameter in self.parameters() if parameter not in set(gate)], gate]

    def _gate_logits(self, hidden: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self.objective.needs_gate:
            return hidden.new_empty(0)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.network.gate((hidden.detach() if self.objective.detach_gate else hidden).to(dtype))


class LoopedLossModule(LossModule):
    """The same for a `LoopedModel`, which it runs loop by loop. Under sampled depth, rows drop out early.

    `teacher` gives the probabilities [N, C] that an objective which distils takes as its targets. `new` are
    the parameters that were added to a pretrained model.
    """

    static_shapes = False

    def __init__(
        self,
        network: Any,
        objective: Objective,
        teacher: Callable[[Any], Tensor] | None = None,
        new: Iterable[nn.Parameter] = (),
    ) -> None:
        super().__init__(network, objective, network.loops)
        self.teacher = teacher
        self.new = list(new)
        self.frozen: Any = None
        if objective.per_position:
            self.frozen = PositionExits(network, position_readout(objective.exit_rule), objective.freezes_at)

    def forward(self, batch: RowBatch) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng([self.prior.device] if self.prior.is_cuda else []):
            torch.manual_seed(batch.seed)
            seen, reached = self._unroll(batch)
        targets = (self.teacher and self.teacher(batch.inputs)) if self.objective.distils else batch.labels
        assert targets is not None
        if "mask" in seen and targets.ndim > 1:  # a model that masks its padding may trim it too
            targets = targets[:, : seen["mask"].shape[2]]
        labels = targets.argmax(-1) if self.objective.distils else targets
        mask = seen["mask"][:, 0].bool() if "mask" in seen and labels.ndim == 2 else None
        correct = losses.is_correct(seen["logits"], labels, mask)
        # Every position that counts is a target, and a row's targets share its weight.
        counted = labels != losses.NO_LABEL if mask is None else mask & (labels != losses.NO_LABEL)
        places = counted.nonzero(as_tuple=True)
        rows = places[0]
        weights = batch.weight / counted.reshape(len(counted), -1).sum(1)[rows]
        logits = seen["logits"].movedim(1, -2)[places]  # [M, T, C]
        check_labels(labels[places], logits.shape[-1])
        if self.objective.smoothing and logits.isneginf().any():
            raise InputError("smoothing gives a class whose logit is -inf an infinite loss; leave it out")
        of_rows = reached / reached.new_tensor(self.reach, dtype=torch.float32).clamp(min=1e-12)
        inverse = of_rows[rows]
        each = torch.stack([self.cross_entropy(at, targets[places]) for at in logits.unbind(1)], 1) * inverse
        gates = seen.get("gate_logits")
        if self.objective.detach_gate:  # a user's gate may be in any dtype, and keep a last axis of size 1
            hidden = seen["hidden"]
            dtype = next(self.network.gate.parameters()).dtype
            gates = self._gate_logits(hidden, dtype).reshape(hidden.shape[:-1])
        gate_logits = (
            each.new_empty(0) if gates is None else gates.movedim(1, -1)[places[: gates.ndim - 1]].float()
        )
        answers = labels[places][:, None].expand_as(each)
        is_right = logits.argmax(-1) == answers if self.objective.per_position else correct[rows]
        loss, exit_mass = self.objective.loss(
            Outputs(each, logits, answers, gate_logits, self.prior, is_right)
        )
        if "extra_loss" in seen:
            loss = loss + (seen["extra_loss"] * of_rows)[rows, -1]
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError(
                f"the loss of the objective {self.objective.kind} depends on no weight that requires a "
                "gradient; unfreeze some, or choose an objective that trains the gate"
            )
        measures = [each, correct[rows] * inverse, exit_mass.expand_as(each)]
        if "work" in seen:
            measures.append(seen["work"].cummax(1).values[rows])  # a row that has left keeps its last
        return (loss * weights).sum(), (torch.stack(measures).detach() * weights[:, None]).sum(1)

    def new_parameters(self) -> list[nn.Parameter]:
        return self.new

    def _unroll(self, batch: RowBatch) -> tuple[dict[str, Tensor], Tensor]:
        """Each field [N, T, ...], which is zero at the loops that a row did not run, and which those were."""
        network = self.frozen or self.network
        fields = self.objective.observed_fields
        reached = batch.draws[:, None] < batch.draws.new_tensor(self.reach)
        reached[:, 0] = True
        state = network.start(batch.inputs)
        rows = torch.arange(len(reached), device=reached.device)
        seen: dict[str, list[Tensor]] = {field: [] for field in fields}
        for loop in range(1, network.loops + 1):
            going = reached[rows, loop - 1].nonzero()[:, 0]
            if 0 < len(going) < len(rows):
                state = network.select(state, going)
            rows = rows[going]
            if len(rows):
                state = network.step(state, loop)
                shown = network.observe(state, fields)
            if loop == 1:
                seen |= {name: [] for name in ("mask", "work", "extra_loss") if name in shown}
            for field, loops in seen.items():
                values = shown[field][: len(rows)]
                whole = values.new_zeros(len(reached), *(loops[0] if loops else values).shape[1:])
                whole[(rows, *map(slice, values.shape[1:]))] = values
                loops.append(whole)
        return {field: torch.stack(loops, 1) for field, loops in seen.items()}, reached


def check_labels(labels: Tensor, classes: int) -> None:
    outside = labels[(labels != losses.NO_LABEL) & ((labels < 0) | (labels >= classes))]
    if len(outside):
        raise InputError(
            f"the label {int(outside[0])} is out of range for {classes} classes; labels count from 0, and "
            f"{losses.NO_LABEL} is no label"
        )
