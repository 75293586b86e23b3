"""Stop a deep equilibrium model's solver as soon as its answer is safe, and not at a hand-picked tolerance.

Such a model's state is the fixed point of z = f(z, x). Each iteration of the solver is a loop, and the usual
stopping rule, the relative residual, is the readout `residual`.

    python examples/equilibrium.py
"""

import torch
from torch import nn

import haltwise as hw

WIDTH = 32


class Equilibrium(nn.Module):
    """z = tanh(Wz + Ux), with W's norm under 1 so that plain iteration converges. The state is (Ux, z)."""

    loops = 24

    def __init__(self) -> None:
        super().__init__()
        self.inject, self.head = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 2)
        self.mix = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH, bias=False))

    def start(self, points: torch.Tensor) -> tuple:
        injected = self.inject(points)
        return injected, torch.zeros_like(injected)

    def step(self, state: tuple, loop: int) -> tuple:
        injected, z = state
        return injected, (0.9 * self.mix(z) + injected).tanh()

    def observe(self, state: tuple, fields: tuple) -> dict:
        return {"hidden": state[1], "logits": self.head(state[1])}

    def select(self, state: tuple, rows: torch.Tensor) -> tuple:
        return tuple(part[rows] for part in state)


def rings(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in the plane, and whether each lies in an odd ring around the origin."""
    points = torch.randn(count, 2)
    return points, points.norm(dim=1).long() % 2


torch.manual_seed(0)
module = Equilibrium()
hw.train(
    module, *rings(20_000), objective="last", steps=500, batch_size=128, lr=0.03
)  # only the fixed point counts

model = hw.Model(module)
val, test = (model.record(points, labels=labels) for points, labels in (rings(4000), rings(4000)))
print(f"All {module.loops} iterations: {test.correct[:, -1].mean():.1%} right")
for policy in (hw.Policy("residual", 1e-3), hw.calibrate(val, readouts=["residual"]), hw.calibrate(val)):
    found = hw.audit(policy, test)
    print(f"{policy}: {found.accuracy:.1%} right in {found.depth:.2f} iterations")
