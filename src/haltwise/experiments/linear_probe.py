"""The cheap baseline of a fine-tuning: a linear head on the untouched encoder."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

PENALTIES = (1e-1, 1e-2, 1e-3)  # on the squared weights; each fit starts from the one before
ITERATIONS = 60


def linear_probe(
    states: Mapping[str, Tensor], labels: Mapping[str, NDArray[np.int64]], classes: int
) -> NDArray[np.int64]:
    """A logistic regression's test answers, from states [N, D] by split. Validation chooses its penalty."""
    mean = states["train"].mean(0)
    spread = states["train"].std(0, correction=0) + 1e-6
    inputs = {split: ((each - mean) / spread).cpu() for split, each in states.items()}
    targets = torch.from_numpy(labels["train"])
    weight = torch.zeros(classes, len(mean), requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)

    def answers(split: str) -> NDArray[np.int64]:
        return F.linear(inputs[split], weight, bias).argmax(1).numpy()

    fits = []
    for penalty in PENALTIES:
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

        def loss(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            total = F.cross_entropy(F.linear(inputs["train"], weight, bias), targets)
            total = total + penalty / 2 * weight.square().sum()
            total.backward()
            return total

        optimiser.step(loss)
        fits.append((np.mean(answers("validation") == labels["validation"]), answers("test")))
    return max(fits, key=lambda fit: fit[0])[1]
