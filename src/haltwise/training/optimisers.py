"""Training settings, the learning-rate schedule, and the optimisers: AdamW, and Muon for the block."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import product
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from haltwise.utils.config import Settings

# These say how a run is watched and sped up, not what it learns, so they may change between invocations.
FREE_TO_CHANGE = ("compile", "log_every", "checkpoint_seconds", "tensorboard")

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    """The `[train]` section of a recipe. The defaults are the paper's."""

    steps: PositiveInt = 40_000
    """The number of optimiser steps."""
    epochs: PositiveFloat | None = None
    """In fine-tuning, the passes over the training rows, in place of `steps`."""
    batch: int = Field(1024, ge=1, le=1_000_000)
    """The examples in a step, over all processes."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """`adamw`, or `muon` for the block's matrices and AdamW for the rest."""
    lr: PositiveFloat = 5e-4
    """AdamW's learning rate."""
    head_lr: PositiveFloat | None = None
    """In fine-tuning, the learning rate of the new heads and the gate."""
    muon_lr: PositiveFloat = 6e-3
    """Muon's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """AdamW's two decay rates."""
    weight_decay: NonNegativeFloat = 0.1
    """Only matrices get it."""
    clip: PositiveFloat = 1.0
    """The largest norm of a gradient."""
    warmup: NonNegativeInt = 2_000
    """The steps over which the learning rate rises."""
    decay: Literal["cosine", "linear"] = "cosine"
    """The shape of its decay, `cosine` or `linear`."""
    decay_share: Fraction = 1.0
    """It decays over this last fraction of the steps."""
    final_lr_share: Fraction = 0.1
    """It ends at this fraction of its peak."""
    compile: bool | Literal["auto"] = "auto"
    """`auto` compiles the block on CUDA, for 10,000 steps or more, if Triton and gcc are installed."""
    log_every: PositiveInt = 100
    """The steps between the lines of `log.jsonl`."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """The time between saves of the training state."""
    tensorboard: bool = False
    """Whether to write TensorBoard's logs too, which needs that package."""


def schedule(settings: TrainSettings, step: int) -> float:
    """Return the fraction of the peak learning rate at a step, counted from 0: warm-up, plateau, decay."""
    if step < settings.warmup:
        return (step + 1) / settings.warmup
    start = max(settings.warmup, settings.steps * (1 - settings.decay_share))
    done = max(0.0, step - start) / max(1.0, settings.steps - start)
    remaining = 1 - done if settings.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.final_lr_share + (1 - settings.final_lr_share) * remaining


class Muon(torch.optim.Optimizer):
    """The Muon optimiser (Jordan et al. 2024), which orthogonalises updates with Nesterov momentum.

    `torch.optim.Muon` always orthogonalises in bfloat16, which is very slow on most CPUs.
    """

    MOMENTUM = 0.95
    QUINTIC = (3.4445, -4.7750, 2.0315)
    ITERATIONS = 5

    def __init__(self, matrices: Iterable[Tensor], *, lr: Tensor, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in (each for each in group["params"] if each.grad is not None):
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - self.MOMENTUM)
            update = self._orthogonalise(matrix.grad.lerp(momentum, self.MOMENTUM))
            scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.sub_(group["lr"] * (scale * update + group["weight_decay"] * matrix))

    def _orthogonalise(self, update: Tensor) -> Tensor:
        """Bring every singular value close to 1 with Newton-Schulz iterations."""
        tall = update.shape[0] > update.shape[1]
        x = (update.T if tall else update).to(torch.bfloat16 if update.is_cuda else torch.float32)
        x = x / x.norm().clamp(min=1e-7)
        a, b, c = self.QUINTIC
        for _ in range(self.ITERATIONS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.T if tall else x


class Optimiser:
    """AdamW and Muon as one optimiser. Learning rates are tensors, so CUDA graphs follow the schedule."""

    def __init__(
        self, model: nn.Module, block: nn.Module, settings: TrainSettings, heads: Collection[Tensor] = ()
    ) -> None:
        """`heads` are the parameters that learn at `head_lr`."""
        self.settings = settings
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        device = next(model.parameters()).device
        matrices = [weight for weight in block.parameters() if weight.ndim == 2 and weight.requires_grad]
        for_muon = matrices if settings.optimiser == "muon" else []
        others = [weight for weight in self.names if weight.requires_grad and weight not in set(for_muon)]
        lr, head_lr, muon_lr = (torch.zeros((), device=device) for _ in range(3))
        self.rates = [
            (lr, settings.lr),
            (head_lr, settings.head_lr or settings.lr),
            (muon_lr, settings.muon_lr),
        ]
        groups: list[dict[str, Any]] = [
            {
                "params": weights,
                "lr": head_lr if new else lr,
                "weight_decay": settings.weight_decay if matrix else 0.0,
            }
            for new, matrix in product((False, True), (True, False))
            if (weights := [each for each in others if (each in set(heads), each.ndim >= 2) == (new, matrix)])
        ]
        adamw = torch.optim.AdamW(groups, lr, settings.betas, fused=True, capturable=device.type == "cuda")
        self.optimisers: list[torch.optim.Optimizer] = [adamw]
        if for_muon:
            self.optimisers.append(Muon(for_muon, lr=muon_lr, weight_decay=settings.weight_decay))

    def prepare(self, step: int) -> None:
        """Set the learning rates for this step."""
        for rate, peak in self.rates:
            rate.fill_(peak * schedule(self.settings, step))

    def step(self) -> None:
        for optimiser in self.optimisers:
            optimiser.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimisers' state, with each tensor named `parameter/key`."""
        return {
            f"{self.names[parameter]}/{key}": tensor
            for optimiser in self.optimisers
            for parameter, state in optimiser.state.items()
            for key, tensor in state.items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for optimiser in self.optimisers:
            for parameter in (parameter for group in optimiser.param_groups for parameter in group["params"]):
                prefix = f"{self.names[parameter]}/"
                optimiser.state[parameter] = {
                    name.removeprefix(prefix): tensor.to(parameter.device, copy=True)
                    for name, tensor in tensors.items()
                    if name.startswith(prefix)
                }
